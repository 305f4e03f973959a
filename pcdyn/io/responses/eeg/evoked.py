"""Epochs and averages of EEG and MEG, and how their channels and conditions are chosen.

The rules are MNE's. They are applied to each object on its own, because two averages in one file
can differ in their channels, in which of those are bad, and in their filters.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import import_extra, option_error
from pcdyn.core.labels import folded
from pcdyn.io.responses.stated_filters import Stated
from pcdyn.io.responses.trials import Choice, Trial, listing, require_samples

# A tag that is an event's code: as MNE names it, as it spells EEGLAB's, or a BrainVision marker.
_CODE = re.compile(r"(?:stimulus/s ?)?(\d+)(?:\.0)?")


class Channel(NamedTuple):
    """A channel, with MNE's name for its kind. Its stored values times `scale` are in `unit`."""

    name: str
    kind: str
    unit: str
    scale: float = 1.0
    bad: bool = False


def is_ocular(name: str) -> bool:
    """Whether a channel records the eyes, by the rule of MNE's reader for EEGLAB."""
    return "EOG" in name.upper() or "EYE" in name.upper()


@dataclass(frozen=True, eq=False)
class Block:
    """Trials that share their channels and times: one `Epochs`, one `Evoked` or one ERPLAB bin.

    Attributes:
        conditions: By name, the positions of each condition's trials. One may have none left.
        read: From the positions of some trials and some channels to their stored values.
        filters: From the positions of some channels to the filters that they went through.
        is_average: Whether this is an average. Its whole name then comes before others' tags.
        has_events: Whether its conditions are named after events, and so have tags and codes.
        variable: The MATLAB variable that it came from, in a file with several.
    """

    conditions: dict[str, list[int]]
    channels: list[Channel]
    time: Float[np.ndarray, " n"]
    read: Callable[[list[int], list[int]], Float[np.ndarray, "trials channels n"]]
    filters: Callable[[list[int]], Stated]
    is_average: bool
    has_events: bool = True
    variable: str = ""


class _Condition(NamedTuple):
    block: Block
    own_name: str

    @property
    def name(self) -> str:
        """Its name in the file. A MATLAB variable is one more tag."""
        parts = [self.block.variable, self.own_name]
        return "/".join(dict.fromkeys(part for part in parts if part))

    @property
    def rows(self) -> list[int]:
        return self.block.conditions[self.own_name]

    @property
    def codes(self) -> set[int]:
        """The event codes that make up its name. EEGLAB joins all of an epoch's, as in "11/20"."""
        name = folded(self.own_name)
        matches = [_CODE.fullmatch(tag) for tag in name.split("/")]
        if not all(matches):
            matches = [_CODE.fullmatch(name)]
        return {int(match[1]) for match in matches if match and self.block.has_events}


class Evoked:
    """All that an EEG or MEG file holds."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = list(blocks)
        self._conditions = [_Condition(x, name) for x in blocks for name in x.conditions]

    @property
    def conditions(self) -> list[str]:
        """The names of the conditions, by position."""
        return [condition.name for condition in self._conditions]

    @property
    def channels(self) -> list[str]:
        """The names of the channels, by position."""
        return list(dict.fromkeys(x.name for block in self.blocks for x in block.channels))

    def trials(
        self, response: Choice | None, stimulus: Choice | None, condition: Choice | None
    ) -> list[Trial]:
        """A trial for each epoch or average, as the mean of the chosen channels."""
        if response is None and len(self.channels) > 1:
            raise option_error(
                "Choose a channel with response=: {}.", _channel_listing(self.channels)
            )
        responses = self._channel_names(1 if response is None else response)
        stimuli = [] if stimulus is None else self._channel_names(stimulus)

        # As in MNE, epochs stay in the order of their recording, and each is taken once.
        labels: dict[Block, dict[int, str]] = {}
        for chosen in self._chosen(condition):
            for number, row in enumerate(chosen.rows, 1):
                label = chosen.name + f", epoch {number}" * (len(chosen.rows) > 1)
                labels.setdefault(chosen.block, {})[row] = label
        return [x for block in labels for x in _trials(block, labels[block], responses, stimuli)]

    def _channel_names(self, choice: Choice) -> list[str]:
        """The names, kinds and patterns of a choice, with each position replaced by its name."""
        names = self.channels
        # Where channels are called 1, 2, 4, the text "3" is a missing channel, and not the third.
        numbered = any(name.isdecimal() for name in names)
        parts = []
        for part in _parts(choice, names):
            text = str(part)
            is_position = text.isdecimal() and not (numbered and isinstance(part, str))
            if is_position and 1 <= int(text) <= len(names):
                text = names[int(text) - 1]
            parts.append(text)
        return parts

    def _chosen(self, choice: Choice | None) -> list[_Condition]:
        """The conditions that `condition` selects, without those that have lost all epochs."""
        if choice is None:
            left = [x for x in self._conditions if x.rows]
            if len(left) != 1:
                raise option_error("Choose with condition=: {}.", self._listing())
            return left
        chosen = []
        for part in _parts(choice, self.conditions):
            matches = self._matching(part)
            if not matches:
                raise option_error("condition={!r} names none of these: {}.", part, self._listing())
            if not any(x.rows for x in matches):
                raise option_error(
                    "All epochs of {!r} were dropped. Choose another with condition=.",
                    matches[0].name,
                )
            chosen += matches
        return chosen

    def _matching(self, part: Any) -> list[_Condition]:
        """The conditions that one name, tag, pattern, code or position selects."""
        conditions, text = self._conditions, str(part)
        if text.isdecimal() and self._is_coded:
            return [x for x in conditions if int(text) in x.codes]
        if isinstance(part, str):
            # The spelling as given comes first, since events called "a" and "A" are not the same.
            for spelt in str, folded:
                if named := _named(conditions, text, spelt):
                    return named
        if text.isdecimal():
            return conditions[int(text) - 1 : int(text)] if int(text) else []
        return [x for x in conditions if fnmatchcase(folded(x.name), folded(text))]

    @property
    def _is_coded(self) -> bool:
        return any(condition.codes for condition in self._conditions)

    def _listing(self) -> str:
        return listing(self.conditions, numbered=not self._is_coded)


def _channel_listing(names: list[str]) -> str:
    return listing(names, numbered=not any(name.isdecimal() for name in names))


def _parts(choice: Choice, names: Sequence[str]) -> list[Any]:
    """The items of a list, or of text such as "Fz,Cz". A name may itself have a comma."""
    if isinstance(choice, list | tuple | range) and len(choice):
        return [part for item in choice for part in _parts(item, names)]
    if not isinstance(choice, str):
        return [choice]
    if folded(choice) in map(folded, names):
        return [choice.strip()]
    return [part.strip() for part in choice.split(",")]


def _named(conditions: list[_Condition], key: str, spelt: Callable[[str], str]) -> list[_Condition]:
    """The conditions with a name or with "/" tags, when all are `spelt` one way."""
    whole = [x for x in conditions if spelt(x.name) == spelt(key)]
    tagged = [x for x in conditions if x.block.has_events]
    if not tagged or (whole and whole[0].block.is_average):
        return whole
    names = [spelt(x.name) for x in tagged]
    mne = import_extra("mne", "eeg")
    matches = mne.event.match_event_names(names, [spelt(key)], on_missing="ignore")
    return [x for x in conditions if x in whole or (x in tagged and spelt(x.name) in matches)]


def _trials(
    block: Block, labels: dict[int, str], responses: list[str], stimuli: list[str]
) -> list[Trial]:
    """The trials of one block, whose `labels` are given by position."""
    rows = sorted(labels)
    picks = _picks(block, responses)
    kinds = sorted({block.channels[n].kind for n in picks})
    if len(kinds) > 1:
        raise option_error(
            "The channels are of several kinds, which cannot be averaged: {}. "
            "Give response= one of those kinds, or names.",
            ", ".join(kinds),
        )
    if len({block.channels[n].unit for n in picks}) > 1:
        raise option_error("The channels differ in unit. Give response= some that do not.")
    response, unit = _mean(block, rows, picks)

    stimulus, stimulus_unit = [None] * len(rows), ""
    if stimuli:
        drives = _picks(block, stimuli)
        if len(drives) > 1:
            raise option_error("stimulus= must name one channel, but matches {}.", len(drives))
        stimulus, stimulus_unit = _mean(block, rows, drives)

    filters = block.filters(picks)
    return [
        Trial(labels[row], block.time, values, unit, played, stimulus_unit, filters=filters)
        for row, values, played in zip(rows, response, stimulus, strict=True)
    ]


def _mean(block: Block, rows: list[int], picks: list[int]) -> tuple[np.ndarray, str]:
    """The mean over some channels in each trial, and its unit."""
    require_samples(len(rows) * len(picks) * len(block.time))
    scales = np.array([block.channels[n].scale for n in picks])
    values = block.read(rows, picks) * scales[:, None]
    return values.mean(axis=1), block.channels[picks[0]].unit


def _picks(block: Block, parts: list[str]) -> list[int]:
    """The channels that names, kinds and patterns select. Only a name selects a bad one."""
    channels = dict(enumerate(block.channels))
    picks = []
    for part in parts:
        named = [n for n, x in channels.items() if x.name == part]
        named = named or [n for n, x in channels.items() if folded(x.name) == folded(part)]
        of_kind = [n for n, x in channels.items() if x.kind == folded(part)]
        matching = [n for n, x in channels.items() if fnmatchcase(folded(x.name), folded(part))]
        group = of_kind or matching
        good = [n for n in group if not channels[n].bad]
        where = ", ".join(list(block.conditions)[:3])
        if not named and not group:
            names = _channel_listing([x.name for x in block.channels])
            raise option_error("{!r} names none of the channels of {!r}: {}.", part, where, names)
        if not named and not good:
            raise option_error(
                "All channels that {!r} selects are marked as bad in {!r}. Choose others, or name "
                "one to read it anyway.",
                part,
                where,
            )
        picks += named or good
    return list(dict.fromkeys(picks))
