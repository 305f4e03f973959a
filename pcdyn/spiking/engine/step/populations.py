"""What all populations have, and the stages of one that only emits its input."""

import abc
from collections.abc import Collection
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.spiking.engine.step.inputs import InputSource
from pcdyn.spiking.engine.step.keys import Arrays, Key
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, SpikeBuffer, Stage
from pcdyn.spiking.neurons import AbstractPopulation


class PopulationPart(Part, abc.ABC):
    """What all populations have.

    Attributes:
        spikes: Its recent spikes.
        spike_counts: The key under which they are summed between samples, if they are recorded.
        events: The input that says when its units fire, if any does.
        invalid: The key of whether that has given a unit an impossible count, if it can.
        kept_spikes: The key of the table that says whose spikes are kept, if it is thinned.
    """

    def __init__(self, name: str, population: AbstractPopulation, spikes: SpikeBuffer) -> None:
        super().__init__(name)
        self.shape = population.shape
        self.size = population.size
        self.spikes = spikes
        self.spike_counts = self.key("spikes")
        self.events: InputSource | None = None
        self.invalid: Key | None = None
        self.kept_spikes: Key | None = None

    def attach(self, source: InputSource) -> None:
        """Give it an input."""
        self.events = source
        if source.may_be_invalid:
            self.invalid = self.add_scratch("invalid", self.size, bool)

    def loggable(self) -> dict[Key, int]:
        return {self.spike_counts: self.size}

    def stages(self, logged: Collection[Key]) -> list[Stage]:
        """Its step, given which of the `loggable` variables exist."""
        fired = Loop("fired", self.size, self.spikes)
        return [*self._emitting_stages(logged), Stage(fired, partial(self._after_spike, logged))]

    @abc.abstractmethod
    def _emitting_stages(self, logged: Collection[Key]) -> list[Stage]:
        """The stages that advance each unit, and emit its spikes."""

    def _after_spike(self, logged: Collection[Key], at: AbstractContext) -> None:
        if self.spike_counts in logged:
            at.unit.add(self.spike_counts, at.count())

    def _read_events(self, at: AbstractContext) -> Array:
        if self.events is None:
            return jnp.zeros(())
        count = self.events.read(at)
        if self.invalid is not None:
            # Written so, NaN is invalid too. That is how an input marks a rate that is too high.
            at.unit[self.invalid] |= ~(count >= 0)
        return count

    def _thinned(self, at: AbstractContext, count: Array) -> Array:
        return count if self.kept_spikes is None else count * at.table(self.kept_spikes)

    def unpack(self, key: Key, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], *self.shape)

    def faults(self, variables: Arrays) -> list[Fault]:
        if self.invalid is None:
            return []
        fault = Fault(
            variables[self.invalid],
            f'The input to "{self.name}" has a count or a rate that is negative, NaN or too high',
            "Keep it from 0 to 50 events a step.",
            error=InputError,
        )
        return [fault]


class SpikeSourcePart(PopulationPart):
    """A population that emits the events of its input."""

    def _emitting_stages(self, logged: Collection[Key]) -> list[Stage]:
        def emit(at: AbstractContext) -> None:
            at.emit(self.spikes, self._thinned(at, self._read_events(at)))

        return [Stage(Loop("units", self.size), emit)]
