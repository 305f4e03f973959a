"""Choosing conditions of EEG and MEG by name, tag, pattern, event code or position.

As in MNE, a name such as "tone/left" is made of the tags "tone" and "left".
"""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from pcdyn.core.errors import import_extra, option_error
from pcdyn.core.labels import folded
from pcdyn.io.responses.choosing import Choice, listing, split_choice
from pcdyn.io.responses.eeg.block import Block

# An event's code: as MNE names it, as it spells EEGLAB's, or a BrainVision marker.
_CODE = re.compile(r"(?:stimulus/s ?)?(\d+)(?:\.0)?")


class Condition(NamedTuple):
    """One of a block's conditions. `key` is its name in that block."""

    block: Block
    key: str

    @property
    def name(self) -> str:
        """Its name in the file. A MATLAB variable is one more tag."""
        tags = [tag for tag in (self.block.variable, self.key) if tag]
        return "/".join(dict.fromkeys(tags))

    @property
    def trials(self) -> list[int]:
        """The positions of its trials in the block."""
        return self.block.conditions[self.key]

    @property
    def codes(self) -> set[int]:
        """The event codes that make up its name. EEGLAB joins all of an epoch's, as in "11/20"."""
        if not self.block.has_events:
            return set()
        name = folded(self.key)
        matches = [_CODE.fullmatch(tag) for tag in name.split("/")]
        if not all(matches):
            matches = [_CODE.fullmatch(name)]
        return {int(match[1]) for match in matches if match}


def choose_conditions(conditions: list[Condition], choice: Choice | None) -> list[Condition]:
    """The conditions that `choice` selects. Without one, the only condition that has trials."""
    if choice is None:
        with_trials = [condition for condition in conditions if condition.trials]
        if len(with_trials) != 1:
            raise option_error("Choose with condition=: {}.", _listing(conditions))
        return with_trials

    chosen = []
    for part in split_choice(choice, [condition.name for condition in conditions]):
        matches = _matching(conditions, part)
        if not matches:
            raise option_error(
                "condition={!r} names none of these: {}.", part, _listing(conditions)
            )
        if not any(condition.trials for condition in matches):
            raise option_error(
                "All epochs of {!r} were dropped. Choose another with condition=.", matches[0].name
            )
        chosen += matches
    return chosen


def _matching(conditions: list[Condition], part: Choice) -> list[Condition]:
    """The conditions that one code, name, tag, position or pattern selects."""
    text = str(part)
    if text.isdecimal() and _are_coded(conditions):
        return [condition for condition in conditions if int(text) in condition.codes]

    if isinstance(part, str):
        # The spelling as given comes first, since events called "a" and "A" are not the same.
        named = _with_name_or_tags(conditions, text, normalise=str)
        named = named or _with_name_or_tags(conditions, text, normalise=folded)
        if named:
            return named

    if text.isdecimal():
        position = int(text)
        return [conditions[position - 1]] if 1 <= position <= len(conditions) else []

    pattern = folded(text)
    return [condition for condition in conditions if fnmatchcase(folded(condition.name), pattern)]


def _with_name_or_tags(
    conditions: list[Condition], wanted: str, normalise: Callable[[str], str]
) -> list[Condition]:
    """The conditions that have a name, or all the tags in it. All are compared as normalised."""
    wanted = normalise(wanted)
    by_name = [condition for condition in conditions if normalise(condition.name) == wanted]
    with_events = [condition for condition in conditions if condition.block.has_events]
    names_an_average = bool(by_name) and by_name[0].block.is_average
    if names_an_average or not with_events:
        return by_name

    mne = import_extra("mne", "eeg")
    event_names = [normalise(condition.name) for condition in with_events]
    tagged_names = mne.event.match_event_names(event_names, [wanted], on_missing="ignore")
    by_tags = [condition for condition in with_events if normalise(condition.name) in tagged_names]
    return [condition for condition in conditions if condition in by_name or condition in by_tags]


def _are_coded(conditions: list[Condition]) -> bool:
    """Whether conditions are named by event codes, so that a number is a code and no position."""
    return any(condition.codes for condition in conditions)


def _listing(conditions: list[Condition]) -> str:
    names = [condition.name for condition in conditions]
    return listing(names, numbered=not _are_coded(conditions))
