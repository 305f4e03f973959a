"""A run on the masked engine."""

import dataclasses
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, UInt32

from pcdyn.core.result import SpikeList, check_size
from pcdyn.core.stepping import Outcome, Plan
from pcdyn.spiking.engine.masked.time_loop import TimeLoop
from pcdyn.spiking.engine.outcome import Ending, KernelFailure, Simulation, batched_with, conclude
from pcdyn.spiking.engine.step.keys import Key, Kind, spike_list_key, spike_list_length_key
from pcdyn.spiking.engine.step.recording import RASTER_STEPS, list_capacities
from pcdyn.spiking.engine.step.schedule import Schedule
from pcdyn.spiking.engine.step.stages import SPIKE_LIST_COLUMNS
from pcdyn.spiking.engine.step.states import first_variables

Rasters = dict[str, UInt32[Array, "rows neurons"]]
"""For each population of neurons, a bit for each step of a run: whether a neuron fired."""


def run_masked(simulation: Simulation, plan: Plan, rasters: Rasters | None = None) -> Outcome:
    """Run a circuit. With `rasters`, its neurons fire as those say, and not by their thresholds."""
    # The loop samples at every stride. The chosen rows are an argument, so that other times with
    # the same stride do not compile again.
    chosen_rows = None if plan.chosen is None else plan.chosen // plan.stride
    stepping = dataclasses.replace(plan.stepping, masked=True)
    regular = dataclasses.replace(plan, stepping=stepping, chosen=None)
    return _compiled_run(simulation, rasters, chosen_rows, regular)


@eqx.filter_jit
def _compiled_run(
    simulation: Simulation, rasters: Rasters | None, chosen_rows: np.ndarray | None, plan: Plan
) -> Outcome:
    schedule = simulation.schedule(plan.stepping)
    if rasters is not None:
        for name, neurons in schedule.neurons.items():
            neurons.replayed = Key(Kind.TABLE, name, "replayed")
            schedule.tables[neurons.replayed] = partial(_fired, rasters[name], schedule.first_step)
    schedule.settle_dither()

    variables = first_variables(schedule)
    list_sizes = schedule.list_sizes()
    capacities = list_capacities(list_sizes, plan)
    values = schedule.fixed_weights | variables
    recorded = schedule.recordings.sampled
    check_size(plan.rows, {path: x.row(values[x.key]) for path, x in recorded.items()})
    for path, capacity in capacities.items():
        variables[spike_list_key(path)] = jnp.zeros((capacity, SPIKE_LIST_COLUMNS), "int32")
        variables[spike_list_length_key(path)] = jnp.int32(0)

    variables, samples = TimeLoop(schedule, plan).run(variables)
    samples = {path: _kept_rows(schedule, path, x, chosen_rows) for path, x in samples.items()}

    ending = Ending(variables, samples, schedule.first_step + plan.steps, capacities)
    outcome = conclude(simulation, schedule, ending, KernelFailure.NONE)
    lists = {
        path: SpikeList(variables[spike_list_key(path)], schedule.first_step, n_units)
        for path, n_units in list_sizes.items()
    }
    return batched_with(simulation, outcome._replace(spikes=lists))


def _fired(
    raster: UInt32[Array, "rows neurons"], run_start: Array, first_step: Array, n_steps: int
) -> Bool[Array, "steps neurons"]:
    """Which neurons fired in some steps."""
    steps = first_step - run_start + jnp.arange(n_steps, dtype="int32")
    row, step_in_row = jnp.divmod(steps, RASTER_STEPS)
    shift = RASTER_STEPS - 1 - step_in_row.astype("uint32")
    bit = (raster[row] >> shift[:, None]) & 1
    return bit > 0


def _kept_rows(schedule: Schedule, path: str, rows: Array, chosen: np.ndarray | None) -> Array:
    """The chosen rows of a recording, or by default all but that at the start."""
    if chosen is None:
        return rows[1:]
    if schedule.recordings.sampled[path].key not in schedule.summed:
        return rows[chosen]
    # Spikes in the rows between go to the next that is kept.
    next_chosen = jnp.searchsorted(chosen, jnp.arange(len(rows)))
    return jax.ops.segment_sum(rows, next_chosen, len(chosen), indices_are_sorted=True)
