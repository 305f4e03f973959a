"""The keys under which an engine holds the arrays of a run."""

import enum
from typing import NamedTuple

from jaxtyping import Array


class Kind(enum.StrEnum):
    """What an array is for."""

    # What stages use.
    VARIABLE = enum.auto()
    """Users can see it, in a state or a recording."""
    SCRATCH = enum.auto()
    """Only the stages of a run see it."""
    TABLE = enum.auto()
    """An input that was sampled in advance, with a row for each step."""
    SPIKES = enum.auto()
    """The counts in a `SpikeBuffer`."""

    # What a run gives back. The key's name is the path that the user asked for.
    RECORDING = enum.auto()
    """A row for each sample."""
    SPIKE_LIST = enum.auto()
    """A row for each spike: its step, its unit and its count."""
    SPIKE_LIST_LENGTH = enum.auto()
    """How many rows a spike list has been given, which can be more than it holds."""

    # What only the kernel needs.
    CONSTANT = enum.auto()
    """A parameter or a wiring's indices, which no stage changes."""
    CONTROL = enum.auto()
    """Where a call starts and stops, when it samples and resets, and whether it failed."""
    FIRED_FLAGS = enum.auto()
    """For a spike buffer: whether each unit fired in this step."""
    FIRED_LISTS = enum.auto()
    """For each row of a spike buffer: the numbers of the units that fired."""
    FIRED_LENGTHS = enum.auto()
    """For each row of a spike buffer: how many units fired."""
    NEXT_EVENT = enum.auto()
    """For a list of events: the first that has not been visited."""
    TAPE = enum.auto()
    """Values that a run keeps for its backward pass, one for each place that a stage visits."""
    TAPE_MARKS = enum.auto()
    """Where each step starts on a tape."""


class Key(NamedTuple):
    """Names one array. It is a tuple so that JAX can sort a dictionary of them.

    Attributes:
        kind: What the array is for.
        part: The name of the population, projection or modulator that owns it, if any does.
        name: Its name there.
        detail: Tells apart arrays of one name, such as one for each variable of a modulator.
        is_tangent: Whether it is a derivative of the array that the rest names: its tangent, or
            in a backward pass its cotangent.
    """

    kind: Kind
    part: str = ""
    name: str = ""
    detail: str = ""
    is_tangent: bool = False

    @property
    def path(self) -> str:
        """What users call a variable, such as "cells.v"."""
        return f"{self.part}.{self.name}"

    @property
    def tangent(self) -> "Key":
        """The key of this array's derivative."""
        return self._replace(is_tangent=True)

    @property
    def primal(self) -> "Key":
        """The key of the array itself, even if this one names its derivative."""
        return self._replace(is_tangent=False)

    def companion(self, kind: Kind) -> "Key":
        """The key of an array of another kind that goes with this one."""
        return Key(kind, self.part, self.name, self.detail)


Arrays = dict[Key, Array]


def recording_key(path: str) -> Key:
    """The key of the samples that a user asked for under this path."""
    return Key(Kind.RECORDING, name=path)


def spike_list_key(path: str) -> Key:
    """The key of the spike times that a user asked for under this path."""
    return Key(Kind.SPIKE_LIST, name=path)


def spike_list_length_key(path: str) -> Key:
    """The key of the number of those."""
    return Key(Kind.SPIKE_LIST_LENGTH, name=path)
