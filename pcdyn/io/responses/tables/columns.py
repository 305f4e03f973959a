"""Which columns of a table are the time, the stimulus, the response and the labels."""

from typing import LiteralString, NamedTuple

import numpy as np

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.responses.channel_names import is_electrode, without_unit
from pcdyn.io.responses.choosing import Choice, choose, choose_one, listing
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.tables.column_names import (
    Role,
    are_channels,
    are_repeats,
    is_epoch_label,
    is_trial_label,
    role_of,
)
from pcdyn.io.responses.tables.table import Table


class Columns(NamedTuple):
    """The columns to read, by position.

    Attributes:
        time: That of the times.
        responses: Those of the responses.
        stimuli: For each response, that of its stimulus, or None if there is none to read.
        labels: Those of the group, the condition and the trial, in this order, where there is one.
        are_conditions: Whether each response is a condition, so that no label says which it is.
    """

    time: int
    responses: list[int]
    stimuli: list[int | None]
    labels: list[int]
    are_conditions: bool


def find_columns(table: Table, options: Options, by: str | None) -> Columns:
    """The columns that the options name, and for the other roles those whose names tell."""
    names = table.names
    times = [] if options.time is None else [choose_one(options.time, names, "time=")]
    stimuli = [] if options.stimulus is None else choose(options.stimulus, names, "stimulus=")
    responses = [] if options.response is None else choose(options.response, names, "response=")
    labels = label_columns(names, by, options)

    conditions = _condition_columns(table, options, times)
    if conditions:
        if responses:
            raise option_error("condition= names the columns to read, so leave out response=.")
        # They are in the file's order, unless each was given a stimulus in the user's.
        responses = conditions if len(stimuli) > 1 else sorted(conditions)
        labels = [] if by is None else labels[:1]
    are_responses_chosen = bool(responses)

    chosen = labels + times + stimuli + responses
    if len(set(chosen)) < len(chosen):
        raise option_error(
            "time=, stimulus=, response=, by= and condition= must name different columns."
        )
    free = [column for column in range(len(names)) if column not in chosen]

    trial_labels = [n for n in free if _labels_trials(names[n], options) and table.has_values(n)]
    free = [column for column in free if column not in trial_labels]
    if len(trial_labels) == 1:
        labels += trial_labels

    times = times or _named_for("time", free, names)
    if len(times) != 1:
        raise _unclear("time", names)

    stimuli = stimuli or _named_for("stimulus", free, names)
    is_stimulus_known = bool(stimuli) or not options.needs_stimulus
    responses = responses or _find_responses(table, free, is_stimulus_known, options)

    paired_stimuli: list[int | None]
    if options.is_evoked and not stimuli and not _may_hide_stimulus(table, free, responses):
        paired_stimuli = [None] * len(responses)
    else:
        paired_stimuli = _stimulus_per_response(stimuli, len(responses), names, options)

    if not are_responses_chosen:
        _require_alike([names[column] for column in responses], names, options)
    return Columns(times[0], responses, paired_stimuli, labels, bool(conditions))


def label_columns(names: list[str], by: str | None, options: Options) -> list[int]:
    """The columns of the groups and the conditions. "dose=2" names the column dose."""
    columns = []
    if by is not None:
        columns.append(choose_one(by, names, "by="))
    if options.condition is not None and len(_named_by_condition(names, options)) < 2:
        name, _ = split_condition(options.condition, names)
        columns.append(choose_one(name, names, "condition="))
    return columns


def split_condition(condition: Choice, names: list[str]) -> tuple[str, str]:
    """The column and the value in "dose=2". The value is "" if only a column is named."""
    text = str(condition)
    if text in names:  # The column's own name may have an equals sign.
        return text, ""
    name, _, value = text.partition("=")
    return name, value


def _named_by_condition(names: list[str], options: Options) -> list[int]:
    """The columns that `condition` names, if they could be conditions themselves."""
    if options.condition is None or not options.is_evoked:
        return []
    _, value = split_condition(options.condition, names)
    return [] if value else choose(options.condition, names, "condition=")


def _condition_columns(table: Table, options: Options, times: list[int]) -> list[int]:
    """The columns of a wide table that each hold a condition. A long table has none."""
    columns = _named_by_condition(table.names, options)
    if len(columns) != 1:
        return columns

    others = [column for column in range(len(table.names)) if column not in columns]
    times = times or _named_for("time", others, table.names)
    has_response = options.response is not None or _named_for("response", others, table.names)
    if has_response or len(times) != 1 or not all(map(table.has_values, columns + times)):
        return []
    # From row to row, a label changes or time advances. Only a response does both most of the time.
    does_change = abs(np.diff(table.numbers_or_nan(columns[0]))) > 0
    does_advance = np.diff(table.numbers_or_nan(times[0])) > 0
    is_response = np.count_nonzero(does_change & does_advance) > len(does_change) / 2
    return columns if is_response else []


def _labels_trials(name: str, options: Options) -> bool:
    return is_trial_label(name) or (options.is_evoked and is_epoch_label(name))


def _named_for(role: Role | None, columns: list[int], names: list[str]) -> list[int]:
    return [column for column in columns if role_of(names[column]) == role]


def _find_responses(
    table: Table, free: list[int], is_stimulus_known: bool, options: Options
) -> list[int]:
    """Among the `free` columns, those named as responses, or else all the numbers that are left."""
    named = _named_for("response", free, table.names)
    if named:
        # A trial that was never filled in is no trial.
        return [column for column in named if table.has_values(column)] or named

    without_role = _named_for(None, free, table.names)
    filled = [column for column in without_role if table.has_values(column)]
    left = _with_numbers(table, filled) or filled
    if options.is_evoked:
        left = left or without_role  # A subject's file may have only empty cells.
        if are_channels([table.names[column] for column in left]):
            return left
    # Unless the stimulus is known, any of the columns that are left could be it.
    return left if is_stimulus_known else []


def _with_numbers(table: Table, columns: list[int]) -> list[int]:
    filled = [column for column in columns if table.has_values(column)]
    return [column for column in filled if not np.isnan(table.numbers_or_nan(column)).all()]


def _may_hide_stimulus(table: Table, free: list[int], responses: list[int]) -> bool:
    """Whether a column of numbers is left that has no role, and is not plainly another channel."""
    names = table.names
    response_names = [names[column] for column in responses]
    unused = [column for column in _named_for(None, free, names) if column not in responses]
    for column in _with_numbers(table, unused):
        is_like_responses = bool(responses) and are_channels([names[column], *response_names])
        if not (is_like_responses or is_electrode(without_unit(names[column]))):
            return True
    return False


def _require_alike(response_names: list[str], names: list[str], options: Options) -> None:
    """Refuse columns that were found as responses, but could be a mean and its error."""
    if not options.is_evoked:
        if not are_repeats(response_names):
            raise _unclear("response", names, " (several for trials)")
    elif not are_channels(response_names):
        remedy = " (several for channels), or with condition= if each is a condition"
        raise _unclear("response", names, remedy)


def _stimulus_per_response(
    stimuli: list[int], response_count: int, names: list[str], options: Options
) -> list[int | None]:
    """The stimulus column of each response: one for all of them, or one each in order."""
    if not options.needs_stimulus:
        return [None] * response_count
    if len(stimuli) == 1:
        return [stimuli[0]] * response_count

    belong_together = options.stimulus is not None or are_repeats([names[n] for n in stimuli])
    if len(stimuli) == response_count and belong_together:
        return list(stimuli)
    if options.is_evoked and response_count == 0:
        remedy = ", or if there is none, name the columns to read with response= or condition="
        raise _unclear("stimulus", names, remedy)
    raise _unclear("stimulus", names, ", or give its times in seconds with on= and off=")


def _unclear(role: Role, names: list[str], other_remedy: LiteralString = "") -> InputError:
    """The error for a role that no column has, or that several could have."""
    cause = f"Cannot tell which column is the {role}."
    remedy = f"Choose with {role}={other_remedy}."
    return option_error(cause + " " + remedy + " The columns are {}.", listing(names))
