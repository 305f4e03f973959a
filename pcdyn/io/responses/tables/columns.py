"""Which columns of a table are the time, the stimulus, the response and the labels."""

from typing import LiteralString, NamedTuple

import numpy as np

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.responses.choosing import Choice, choose, choose_one, listing
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.tables.column_names import Role, are_repeats, is_trial_label, role_of
from pcdyn.io.responses.tables.table import Table


class Columns(NamedTuple):
    """The columns to read, by position.

    Attributes:
        time: That of the times.
        responses: Those of the responses.
        stimuli: For each response, that of its stimulus, or None if a step was given.
        labels: Those of the group, the condition and the trial, in this order, where there is one.
    """

    time: int
    responses: list[int]
    stimuli: list[int | None]
    labels: list[int]


def find_columns(table: Table, options: Options, by: str | None) -> Columns:
    """The columns that the options name, and for the other roles those whose names tell."""
    names = table.names
    times = [] if options.time is None else [choose_one(options.time, names, "time=")]
    stimuli = [] if options.stimulus is None else choose(options.stimulus, names, "stimulus=")
    responses = [] if options.response is None else choose(options.response, names, "response=")
    labels = label_columns(names, by, options.condition)

    chosen = labels + times + stimuli + responses
    if len(set(chosen)) < len(chosen):
        raise option_error(
            "time=, stimulus=, response=, by= and condition= must name different columns."
        )
    free = [column for column in range(len(names)) if column not in chosen]

    trial_labels = [n for n in free if is_trial_label(names[n]) and table.has_values(n)]
    free = [column for column in free if column not in trial_labels]
    if len(trial_labels) == 1:
        labels += trial_labels

    times = times or _named_for("time", free, names)
    if len(times) != 1:
        raise _unclear("time", names)

    stimuli = stimuli or _named_for("stimulus", free, names)
    is_stimulus_known = bool(stimuli) or not options.needs_stimulus
    responses = responses or _find_responses(table, free, is_stimulus_known)
    paired_stimuli = _stimulus_per_response(stimuli, len(responses), names, options)

    if options.response is None and not are_repeats([names[column] for column in responses]):
        raise _unclear("response", names, " (several for trials)")
    return Columns(times[0], responses, paired_stimuli, labels)


def label_columns(names: list[str], by: str | None, condition: Choice | None) -> list[int]:
    """The columns of the groups and the conditions. "dose=2" names the column dose."""
    columns = []
    if by is not None:
        columns.append(choose_one(by, names, "by="))
    if condition is not None:
        name, _ = split_condition(condition, names)
        columns.append(choose_one(name, names, "condition="))
    return columns


def split_condition(condition: Choice, names: list[str]) -> tuple[str, str]:
    """The column and the value in "dose=2". The value is "" if only a column is named."""
    text = str(condition)
    if text in names:  # The column's own name may have an equals sign.
        return text, ""
    name, _, value = text.partition("=")
    return name, value


def _named_for(role: Role, columns: list[int], names: list[str]) -> list[int]:
    return [column for column in columns if role_of(names[column]) == role]


def _find_responses(table: Table, free: list[int], is_stimulus_known: bool) -> list[int]:
    """Among the `free` columns, those named as responses, or else all the numbers that are left."""
    named = _named_for("response", free, table.names)
    if named:
        # A trial that was never filled in is no trial.
        return [column for column in named if table.has_values(column)] or named
    if not is_stimulus_known:  # Any of the columns that are left could be the stimulus.
        return []

    left = [n for n in free if role_of(table.names[n]) is None and table.has_values(n)]
    with_numbers = [n for n in left if not np.isnan(table.numbers_or_nan(n)).all()]
    return with_numbers or left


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
    raise _unclear("stimulus", names, ", or give its times in seconds with on= and off=")


def _unclear(role: Role, names: list[str], other_remedy: LiteralString = "") -> InputError:
    """The error for a role that no column has, or that several could have."""
    cause = f"Cannot tell which column is the {role}."
    remedy = f"Choose with {role}={other_remedy}."
    return option_error(cause + " " + remedy + " The columns are {}.", listing(names))
