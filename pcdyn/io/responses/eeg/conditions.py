"""Choosing conditions of EEG and MEG by name, tag, pattern, event code or position.

As in MNE, a name such as "tone/left" is made of the tags "tone" and "left".
"""

import re
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from pcdyn.core.errors import InputError, import_extra, option_error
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


class _Match(NamedTuple):
    """The conditions that a choice selects, and the tag or code by which it does, if any."""

    conditions: list[Condition]
    tag: str = ""


def choose_conditions(conditions: list[Condition], choice: Choice | None) -> list[Condition]:
    """The conditions that `choice` selects. Without one, the only condition that has trials."""
    if choice is None:
        with_trials = [condition for condition in conditions if condition.trials]
        if len(with_trials) != 1:
            raise option_error("Choose with condition=: {}.", _listing(conditions))
        return with_trials

    return [condition for match in _matches(conditions, choice) for condition in match.conditions]


def label_conditions(conditions: list[Condition], choice: Choice | None) -> dict[Condition, str]:
    """The chosen conditions that have trials, in the file's order, each with a label.

    Epochs that were chosen by one tag or event code share it as their label.
    """
    matches = [_Match(conditions)] if choice is None else _matches(conditions, choice)
    own_labels = _own_labels(conditions)
    labels: dict[Condition, str] = {}
    for match in matches:
        for condition in match.conditions:
            # Averages are not trials of one another, so they stay apart.
            is_pooled = bool(match.tag) and not condition.block.is_average
            label = match.tag if is_pooled else own_labels[condition]
            if condition.trials and labels.setdefault(condition, label) != label:
                raise option_error(
                    "The epochs of {!r} are in both {!r} and {!r}, and would count twice. "
                    "Give condition= tags that do not overlap.",
                    condition.name,
                    labels[condition],
                    label,
                )
    if not labels:
        raise InputError("All its epochs were dropped. Save it with some left.")
    return {condition: labels[condition] for condition in conditions if condition in labels}


def _own_labels(conditions: list[Condition]) -> dict[Condition, str]:
    """Each condition's name. Averages that share theirs are told apart by their positions."""
    counts = Counter(condition.name for condition in conditions)
    labels = {}
    for position, condition in enumerate(conditions, 1):
        is_shared = condition.block.is_average and counts[condition.name] > 1
        labels[condition] = f"{condition.name} {position}".strip() if is_shared else condition.name
    return labels


def _matches(conditions: list[Condition], choice: Choice) -> list[_Match]:
    """What each part of a choice selects."""
    chosen = []
    for part in split_choice(choice, [condition.name for condition in conditions]):
        match = _matching(conditions, part)
        matches = match.conditions
        if not matches:
            raise option_error(
                "condition={!r} names none of these: {}.", part, _listing(conditions)
            )
        if not any(condition.trials for condition in matches):
            raise option_error(
                "All epochs of {!r} were dropped. Choose another with condition=.", matches[0].name
            )
        chosen.append(match)
    return chosen


def _matching(conditions: list[Condition], part: Choice) -> _Match:
    """The conditions that one code, name, tag, position or pattern selects."""
    text = str(part)
    if text.isdecimal() and _are_coded(conditions):
        coded = [condition for condition in conditions if int(text) in condition.codes]
        return _Match(coded, tag=str(int(text)))

    if isinstance(part, str):
        # The spelling as given comes first, since events called "a" and "A" are not the same.
        named = _with_name_or_tags(conditions, text, normalise=str)
        named = named or _with_name_or_tags(conditions, text, normalise=folded)
        if named:
            return _Match(named, tag=_as_spelt_in(named[0].name, text))

    if text.isdecimal():
        position = int(text)
        return _Match([conditions[position - 1]] if 1 <= position <= len(conditions) else [])

    pattern = folded(text)
    return _Match([found for found in conditions if fnmatchcase(folded(found.name), pattern)])


def _as_spelt_in(name: str, typed_tags: str) -> str:
    """Tags that were typed in any letter case, as a condition's name spells them."""
    tags = name.split("/")
    spellings = {folded(tag): tag for tag in tags} | {tag: tag for tag in tags}
    typed = typed_tags.split("/")
    return "/".join(spellings.get(tag) or spellings.get(folded(tag), tag) for tag in typed)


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
