"""What a run records: rows of variables at each sample, and lists of spikes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.paths import select
from pcdyn.core.result import TIMES
from pcdyn.core.slices import population_of, units_of
from pcdyn.spiking.engine.cells import Units
from pcdyn.spiking.engine.stages import AbstractPlace, Loop, Stage

LENGTH = " length"
"""Ends the key of the number of entries that a list has been given."""

_USUAL_RATE = 0.1  # Spikes per ms, which lists have room for by default.


class Recorded(NamedTuple):
    """A variable's key, and the units to keep of it if not all."""

    key: str
    units: range | None = None

    def of(self, values: Any) -> Any:
        return values if self.units is None else values[self.units.start : self.units.stop]


def choose(
    patterns: tuple[str, ...], keys: list[str], populations: Mapping[str, Units]
) -> tuple[dict[str, Recorded], dict[str, Recorded]]:
    """By path: the variables to sample, and the populations whose spikes to list."""
    sampled, listed = {}, {}
    for pattern in patterns:
        owner, dot, rest = pattern.partition(".")
        name, units = population_of(owner), None
        if name != owner:
            if name not in populations:
                raise unknown("population", name, populations)
            units = units_of(owner, populations[name].size)
        # A wildcard does not ask for lists, since they can overflow under jit.
        is_list = pattern.endswith((TIMES, TIMES[:-1]))  # The second gets a hint.
        known = [x + TIMES for x in populations] if is_list else keys
        for key in select(name + dot + rest, known, "recording"):
            path = key if units is None else owner + key.removeprefix(name)
            (listed if is_list else sampled)[path] = Recorded(key.removesuffix(TIMES), units)
    return sampled, listed


def listing(path: str, population: Units, units: range | None) -> Stage:
    """The stage that adds an entry to a list for each unit that fires: its step, unit and count."""
    units = units or range(population.size)

    def note(at: AbstractPlace) -> None:
        is_chosen = (at.number() >= units.start) & (at.number() < units.stop)
        count = jnp.where(is_chosen, jnp.ceil(at.count()), 0)
        at.append(path, (at.clock(), at.number() - units.start, count))

    return Stage(Loop("appending", population.size, population.train), note)


def room(given: int | None, size: int, steps: int, dt: float) -> int:
    """The length of a list that must be fixed in advance."""
    length = min(given or max(math.ceil(_USUAL_RATE * size * steps * dt), 2**16), size * steps)
    if length > 2**28:
        raise InputError("Under jit, a list of spikes has room for at most 2²⁸. Give max_spikes.")
    return length
