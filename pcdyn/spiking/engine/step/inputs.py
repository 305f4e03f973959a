"""Inputs as stages read them: worked out at each unit, or from a table sampled in advance.

A table serves any input, but has an entry for each unit in each step. So for the kernel, the
common inputs are written as stages instead. The masked engine visits every unit anyway.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.events import Events, Poisson, Pulses
from pcdyn.core.inputs import NEVER, AbstractInput, Combined, Constant, Sampler
from pcdyn.core.steps import Counted, Step
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.poisson import PoissonByUnit
from pcdyn.spiking.engine.step.stages import AbstractContext, EventTimes, Loop, Stage

_MAX_KEPT_CHANCES = 2**25  # The most that `PoissonByUnit` may hold. That is 130 MB.

Reader = Callable[[AbstractContext], Array]
"""Gives an input's value at a unit, in this step."""


class InputSource:
    """The input to one part of a circuit.

    Attributes:
        read: Gives its value at a unit. One stage must call it, once, since it uses events up.
        tables: A sampler for each table that `read` needs.
        scratch: The first values of its own arrays.
        stages: What must run before `read`.
        may_be_invalid: Whether only a run can show that its counts of events are valid.
    """

    def __init__(
        self, name: str, shape: tuple[int, ...], given: AbstractInput, dt: float, masked: bool
    ) -> None:
        self.name = name
        self.dt = dt
        self.size = math.prod(shape)
        self.tables: dict[Key, Sampler] = {}
        self.scratch: Arrays = {}
        self.stages: list[Stage] = []

        given = given.aimed(name, shape)
        self._check_shape(given, shape)
        is_steady_poisson = type(given) is Poisson and given.varying is None
        self.may_be_invalid = not (type(given) is Events or is_steady_poisson)
        self.read = self._from_table(given) if masked else self._reader(given)

    def _check_shape(self, given: AbstractInput, shape: tuple[int, ...]) -> None:
        found = self._one_row(given).shape[1:]
        if found not in ((), (1,), (self.size,), shape):
            raise InputError(
                f'The input to "{self.name}" has shape {found}, but the population has shape '
                f"{shape}. Give one value, or one for each neuron."
            )

    def _one_row(self, given: AbstractInput) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(lambda: given.sampler(self.dt)(jnp.int32(0), 1))

    def _new_key(self, kind: Kind) -> Key:
        """A key for one more term of the input."""
        term = len(self.tables) + len(self.scratch)
        return Key(kind, self.name, "input", detail=str(term))

    def _reader(self, given: Any) -> Reader:
        # Only exact types are taken apart, since a subclass may sample in its own way.
        kind = type(given)
        if kind is Combined:
            terms = [self._reader(term) for term in given.parts.values()]
            return lambda at: given.joined([read(at) for read in terms])
        if kind is Events:
            return self._from_events(given)
        if kind is Pulses and given.onsets.size == self.size:
            return self._from_pulses(given)
        if kind is Poisson:
            return self._from_poisson(given)
        if kind is Constant or (kind is Counted and type(given.source) is Step):
            return self._from_formula(given)
        return self._from_table(given)

    def _from_formula(self, given: AbstractInput) -> Reader:
        """An input that is an elementwise function of its parameters and the step's number."""
        shape = jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(given)))

        def flatten(parameter: Array) -> Array:
            if parameter.size == 1:
                return parameter.reshape(())
            return jnp.broadcast_to(parameter, shape).ravel()

        flat = jax.tree.map(flatten, given)
        return lambda at: at.unit(flat)(at.clock())

    def _from_table(self, given: AbstractInput) -> Reader:
        sample = given.sampler(self.dt)
        width = self._one_row(given).size

        def sample_rows(first_step: Array, n_steps: int) -> Array:
            rows = sample(first_step, n_steps)
            if rows.size != n_steps * width:
                raise InputError(f'The sampler for "{self.name}" must give a row for each step.')
            return rows.reshape(n_steps, width).astype(float)

        key = self._new_key(Kind.TABLE)
        self.tables[key] = sample_rows
        return lambda at: at.table(key)

    def _from_poisson(self, given: Poisson) -> Reader:
        rate = self._reader(given.rate)
        if self._one_row(given.rate).size == 1 or given.most * self.size > _MAX_KEPT_CHANCES:
            return lambda at: given.counts(rate(at), at.clock(), at.unit_number(), self.dt)
        by_unit = PoissonByUnit(f"{self.name} {len(self.stages)}", given, rate, self.dt)
        self.scratch |= by_unit.scratch
        self.stages += by_unit.stages()
        return by_unit.read

    def _from_events(self, given: Events) -> Reader:
        events = EventTimes(given.steps(self.dt), given.channels)
        counts = self._new_key(Kind.SCRATCH)
        self.scratch[counts] = jnp.zeros(self.size)

        def tally(at: AbstractContext) -> None:
            # The first step of a continued run also visits all the events of earlier runs.
            is_now = at.synapse(events.steps) == at.clock()
            at.unit.add(counts, is_now)

        def take(at: AbstractContext) -> Array:
            count = at.unit[counts]
            at.unit[counts] = 0
            return count

        self.stages.append(Stage(Loop("events", self.size, events=events), tally))
        return take

    def _from_pulses(self, given: Pulses) -> Reader:
        onsets = EventTimes(given.onsets.steps(self.dt), given.onsets.channels)
        length = given.length(self.dt)
        amplitude = given.amplitude.reshape(-1 if given.amplitude.size > 1 else ())
        latest_onset = self._new_key(Kind.SCRATCH)
        self.scratch[latest_onset] = jnp.full(self.size, -NEVER, "int32")

        def note_onset(at: AbstractContext) -> None:
            at.unit[latest_onset] = at.synapse(onsets.steps)

        def level(at: AbstractContext) -> Array:
            is_on = at.unit[latest_onset] > at.clock() - length
            return jnp.where(is_on, at.unit(amplitude), 0)

        self.stages.append(Stage(Loop("events", self.size, events=onsets), note_onset))
        return level
