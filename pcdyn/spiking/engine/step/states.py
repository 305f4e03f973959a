"""From a `State` to the variables that an engine starts with, and from its last ones back."""

from collections import defaultdict
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pcdyn.core.model import State
from pcdyn.spiking.engine.step.continuing import IN_FLIGHT, EarlierRun
from pcdyn.spiking.engine.step.keys import Arrays
from pcdyn.spiking.engine.step.learning import LearningPart
from pcdyn.spiking.engine.step.neurons import NeuronPart
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.schedule import Schedule
from pcdyn.spiking.engine.step.stages import SpikeBuffer


def first_variables(schedule: Schedule) -> Arrays:
    """All the arrays that stages change, as a run starts."""
    variables = schedule.logs | _first_spike_buffers(schedule)
    for source in schedule.input_sources:
        variables |= source.scratch
    for part in schedule.parts.values():
        variables |= part.scratch
        variables |= _continued_variables(part, schedule.earlier)
        if isinstance(part, LearningPart):
            variables[part.weight_key] = part.packed_weights
    for modulator in schedule.modulators.values():
        variables |= modulator.outputs(variables, schedule.logs)
    return variables


def _continued_variables(part: Part, earlier: EarlierRun) -> Arrays:
    """A part's variables from the state. What the state lacks starts afresh, except neurons."""
    needs_flow = earlier.state is not None and isinstance(part, NeuronPart)
    variables = {}
    for key, first in (part.flow | part.held).items():
        shape = jax.eval_shape(partial(part.unpack, key), first).shape
        kept = earlier.variable(key.path, shape, is_required=needs_flow and key in part.flow)
        variables[key] = first if kept is None else part.pack(key, kept.astype(first.dtype))
    return variables


def _first_spike_buffers(schedule: Schedule) -> Arrays:
    """The spike buffers, which are empty but for the spikes that the state has in flight."""
    buffers = {}
    for buffer in schedule.spike_buffers:
        dtype = float if buffer.holds_floats or schedule.stepping.masked else bool
        buffers[buffer.key] = jnp.zeros((buffer.depth, buffer.size), dtype)

    for name, population in schedule.populations.items():
        in_flight = schedule.earlier.in_flight(name)
        longest_lag = schedule.longest_lags[name]
        if in_flight is None or not longest_lag:
            continue
        recent = in_flight[:longest_lag].reshape(-1, population.size)
        rows = _rows_before(population.spikes, schedule.first_step, len(recent))
        empty = buffers[population.spikes.key]
        buffers[population.spikes.key] = empty.at[rows].set(recent.astype(empty.dtype))
    return buffers


def _rows_before(buffer: SpikeBuffer, step: Array, count: int) -> Int[Array, " count"]:
    """The rows of a spike buffer that hold the steps before this one, the latest first."""
    return (step - 1 - jnp.arange(count, dtype="int32")) % buffer.depth


def last_state(schedule: Schedule, variables: Arrays, clock: Int[Array, ""]) -> State:
    """The state that a run ends in."""
    flow: dict[str, dict[str, Array]] = defaultdict(dict)
    held: dict[str, dict[str, Array]] = defaultdict(dict)
    origin: dict[str, Any] = dict(schedule.origin)
    _carry_absent_parts(schedule, flow, held, origin)

    for name, part in schedule.parts.items():
        for key in part.flow:
            flow[name][key.name] = part.unpack(key, variables[key])
        for key in part.held:
            held[name][key.name] = part.unpack(key, variables[key])

    for name, population in schedule.populations.items():
        if schedule.longest_lags[name]:
            spikes = population.spikes
            recent = variables[spikes.key][_rows_before(spikes, clock, schedule.longest_lags[name])]
            held[name][IN_FLIGHT] = population.unpack(spikes.key, recent.astype(float))

    for name, projection in schedule.projections.items():
        key = projection.weight_key
        if key in schedule.fixed_weights:
            held[name]["weight"] = projection.first_weights
        else:
            held[name]["weight"] = projection.unpack(key, variables[key])

    for name, part in schedule.parts.items():
        if part.learned:
            learned = dict.fromkeys(sorted(key.name for key in part.learned))
            origin[name] = origin.get(name, {}) | {"learned": learned}
    return State(dict(flow), dict(held), clock, schedule.dt, origin, schedule.is_dithered)


def _carry_absent_parts(
    schedule: Schedule, flow: dict[str, Any], held: dict[str, Any], origin: dict[str, Any]
) -> None:
    """Add what was learned by the parts that the earlier state has, and this circuit leaves out."""
    state = schedule.earlier.state
    if state is None:
        return
    for name, variables in state.held.items():
        if name not in schedule.parts and "weight" in variables:
            held[name] = {"weight": variables["weight"]}
    for name, old in schedule.earlier.origin.items():
        if name in schedule.parts:
            continue
        origin[name] = old
        if name in state.flow and "learned" in old:
            flow[name] = {variable: state.flow[name][variable] for variable in old["learned"]}
