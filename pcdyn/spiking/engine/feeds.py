"""Inputs as stages read them: worked out for each unit, or from a table sampled in advance."""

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
from pcdyn.spiking.engine.stages import AbstractPlace, Arrays, Loop, Stage

Level = Callable[[AbstractPlace], Array]


class Feed:
    """The input to one part of a circuit.

    Attributes:
        level: Gives its value at a unit. One stage must call it, once.
        tables: A sampler for each table that `level` reads.
        variables: Its working arrays.
        stages: What must run before `level`.
        is_unchecked: Whether only a run can show that its counts of events are valid.
    """

    def __init__(
        self, name: str, shape: tuple[int, ...], given: AbstractInput, dt: float, masked: bool
    ) -> None:
        self.name, self.dt, self.size = name, dt, math.prod(shape)
        self.tables: dict[str, Sampler] = {}
        self.variables: Arrays = {}
        self.stages: list[Stage] = []
        given = given.aimed(name, shape)
        self.is_unchecked = type(given) is not Events and not (
            type(given) is Poisson and given.varying is None
        )
        found = jax.eval_shape(lambda: given.sampler(dt)(jnp.int32(0), 1)).shape[1:]
        if found not in ((), (1,), (self.size,), shape):
            raise InputError(
                f'The input to "{name}" has shape {found}, but the population has shape {shape}. '
                "Give one value, or one for each neuron."
            )
        key = f"{name}:input"
        self.level = self._tabulated(key, given) if masked else self._level(key, given)

    def _level(self, key: str, given: Any) -> Level:
        """Only exact types are taken apart, since a subclass may sample in its own way."""
        kind = type(given)
        if kind is Combined:
            parts = [self._level(f"{key}.{n}", part) for n, part in given.parts.items()]
            return lambda at: given.joined([part(at) for part in parts])
        if kind is Events:
            return self._events(key, given)
        if kind is Pulses and given.onsets.size == self.size:
            return self._pulses(key, given)
        if kind is Poisson:
            rate = self._level(f"{key}.rate", given.rate)
            return lambda at: given.counts(rate(at), at.clock(), at.number(), self.dt)
        if kind is Constant or (kind is Counted and type(given.source) is Step):
            shape = jnp.broadcast_shapes(*(x.shape for x in jax.tree.leaves(given)))
            flat = jax.tree.map(
                lambda x: jnp.broadcast_to(x, shape).ravel() if x.size > 1 else x.reshape(()), given
            )
            return lambda at: at.unit(flat)(at.clock())
        return self._tabulated(key, given)

    def _tabulated(self, key: str, given: AbstractInput) -> Level:
        sample = given.sampler(self.dt)
        width = jax.eval_shape(lambda: sample(jnp.int32(0), 1)).size

        def table(first: Array, count: int) -> Array:
            if (rows := sample(first, count)).size != count * width:
                raise InputError(f'The sampler for "{self.name}" must give a row for each step.')
            return rows.reshape(count, width).astype(float)

        self.tables[key] = table
        return lambda at: at.table(key)

    def _events(self, key: str, events: Events) -> Level:
        steps = events.steps(self.dt)

        def tally(at: AbstractPlace) -> None:
            at.unit.add(key, at.synapse(steps) == at.clock())

        def level(at: AbstractPlace) -> Array:
            at.unit[key] = 0
            return at.unit[key]

        self.variables[key] = jnp.zeros(self.size)
        self.stages.append(Stage(Loop("events", self.size, events=(steps, events.channels)), tally))
        return level

    def _pulses(self, key: str, pulses: Pulses) -> Level:
        events = (pulses.onsets.steps(self.dt), pulses.onsets.channels)
        length = pulses.length(self.dt)
        amplitude = (
            pulses.amplitude.ravel() if pulses.amplitude.size > 1 else pulses.amplitude.sum()
        )

        def note(at: AbstractPlace) -> None:
            at.unit[key] = at.synapse(events[0])

        self.variables[key] = jnp.full(self.size, -NEVER, "int32")  # Each unit's latest onset.
        self.stages.append(Stage(Loop("events", self.size, events=events), note))
        return lambda at: jnp.where(at.unit[key] > at.clock() - length, at.unit(amplitude), 0)
