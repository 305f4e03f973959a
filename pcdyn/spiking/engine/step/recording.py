"""What a run records: rows of variables at each sample, and lists of spikes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.paths import select
from pcdyn.core.result import TIMES
from pcdyn.core.slices import population_of, units_of
from pcdyn.core.stepping import Plan
from pcdyn.spiking.engine.step.keys import Key, spike_list_key
from pcdyn.spiking.engine.step.populations import PopulationPart
from pcdyn.spiking.engine.step.stages import AbstractContext, Loop, Stage

RASTER_STEPS = 32
"""How many steps a row of a neuron's raster holds: one in each bit, the earliest at the top."""

MAX_LIST_LENGTH = 2**30
"""The length of a spike list stops counting here, so that it cannot overflow."""

# By default a spike list holds this many spikes per ms and unit, and never fewer than the minimum.
_DEFAULT_RATE = 0.1
_MIN_DEFAULT_CAPACITY = 2**16
_MAX_CAPACITY = 2**28


class Sampled(NamedTuple):
    """A variable to record at each sample, and the units to keep of it if not all."""

    key: Key
    units: range | None = None

    def row(self, values: Any) -> Any:
        """What to keep of the variable's values."""
        return values if self.units is None else values[self.units.start : self.units.stop]


class Listed(NamedTuple):
    """The units of a population whose spike times are recorded."""

    population: PopulationPart
    units: range

    def stage(self, path: str) -> Stage:
        """The stage that adds a row to the list under this path for each of them that fires."""

        def append(at: AbstractContext) -> None:
            unit = at.unit_number()
            is_chosen = (unit >= self.units.start) & (unit < self.units.stop)
            count = jnp.where(is_chosen, jnp.ceil(at.count()), 0)
            at.append(spike_list_key(path), at.clock(), unit - self.units.start, count)

        return Stage(Loop("appending", self.population.size, self.population.spikes), append)


class Recordings(NamedTuple):
    """All that a run records, by the path that the user will ask for."""

    sampled: dict[str, Sampled]
    listed: dict[str, Listed]


def choose_recordings(
    patterns: tuple[str, ...], recordable: list[Key], populations: Mapping[str, PopulationPart]
) -> Recordings:
    """What the patterns of `record=` ask for, such as "*.v" or "cells[:10].spike_times"."""
    variables = {key.path: key for key in recordable}
    lists = {name + TIMES: population for name, population in populations.items()}
    chosen = Recordings(sampled={}, listed={})
    for pattern in patterns:
        owner, dot, variable = pattern.partition(".")
        name = population_of(owner)
        units = None
        if name != owner:
            if name not in populations:
                raise unknown("population", name, populations)
            units = units_of(owner, populations[name].size)

        # Lists can overflow under jit, so a wildcard does not ask for them. A pattern that lacks
        # only the last letter is looked up among them too, so that the error can suggest one.
        is_list = pattern.endswith((TIMES, TIMES[:-1]))
        for match in select(name + dot + variable, lists if is_list else variables, "recording"):
            path = match if units is None else owner + match.removeprefix(name)
            if is_list:
                population = lists[match]
                chosen.listed[path] = Listed(population, units or range(population.size))
            else:
                chosen.sampled[path] = Sampled(variables[match], units)
    return chosen


def list_capacities(sizes: Mapping[str, int], plan: Plan) -> dict[str, int]:
    """The rows to allow each spike list where it cannot grow, given how many units it has."""
    capacities = {}
    for path, n_units in sizes.items():
        expected = math.ceil(_DEFAULT_RATE * n_units * plan.steps * plan.stepping.dt)
        wanted = plan.max_spikes or max(expected, _MIN_DEFAULT_CAPACITY)
        capacities[path] = min(wanted, n_units * plan.steps)
        if capacities[path] > _MAX_CAPACITY:
            raise InputError(
                "Under jit, a list of spikes has room for at most 2²⁸. Give max_spikes."
            )
    return capacities
