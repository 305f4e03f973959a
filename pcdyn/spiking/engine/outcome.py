"""What both engines are given, and how both end a run."""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.containment import batched_like
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, diagnose
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import State
from pcdyn.core.parameters import domain_faults
from pcdyn.core.stepping import LAST_STEP, Outcome, Stepping
from pcdyn.core.surrogates import AbstractSurrogate
from pcdyn.spiking.engine.step.keys import Arrays, Kind, spike_list_length_key
from pcdyn.spiking.engine.step.learning import LearningPart
from pcdyn.spiking.engine.step.schedule import Schedule
from pcdyn.spiking.engine.step.states import last_state
from pcdyn.spiking.engine.step.weighted_sums import gap_faults
from pcdyn.spiking.pooling import Pooling

OUT_OF_BOUNDS = "A synapse or an event lies outside its population"


class KernelFailure(enum.IntEnum):
    """Why the kernel stopped in a callback."""

    NONE = 0
    DAMAGED = 1
    INTERRUPTED = 2
    CRASHED = 3


class Simulation(NamedTuple):
    """All the arrays that a run depends on, and so all that it can be differentiated by.

    Attributes:
        circuit: The `Circuit`.
        inputs: Its inputs, by the name of the part that takes each.
        state: The state to continue, if any.
        surrogate: The slope of its thresholds, if they are given one.
        seed: Picks the draws of its neurons, if one is given.
        poolings: Quicker forms of some projections' weights, by name.
    """

    circuit: Any
    inputs: dict[str, AbstractInput]
    state: State | None
    surrogate: AbstractSurrogate | None
    seed: Array | None
    poolings: dict[str, Pooling]

    def schedule(self, stepping: Stepping) -> Schedule:
        """Its step. This makes arrays, so each compiled function needs its own."""
        return Schedule(
            self.circuit.parts,
            self.inputs,
            self.state,
            self.surrogate,
            self.seed,
            self.poolings,
            stepping,
        )


class Ending(NamedTuple):
    """Where an engine stopped.

    Attributes:
        variables: The last variables, with the length of each spike list.
        samples: The rows of each recording, by path, as the engine holds them.
        step: The step that it reached.
        capacities: The rows of each spike list, or None if the lists grew as they needed.
    """

    variables: Arrays
    samples: dict[str, Array]
    step: Array
    capacities: Mapping[str, int] | None


def conclude(
    simulation: Simulation, schedule: Schedule, ending: Ending, failure: Array | KernelFailure
) -> Outcome:
    """The outcome of a run, but for its spike lists, which each engine adds in its own way."""
    recordings = {path: _unpacked(schedule, path, rows) for path, rows in ending.samples.items()}
    state = last_state(schedule, ending.variables, ending.step)

    # The first fault that has occurred is reported, so causes come before their effects.
    faults = domain_faults(simulation.circuit)
    faults += domain_faults(simulation.inputs, "The input's ")
    faults += domain_faults(simulation.surrogate, "The surrogate's ")
    faults += _kernel_faults(failure)
    faults += _start_faults(schedule, ending.step)
    faults += _stepping_faults(simulation, schedule, ending)
    faults += _overflow_faults(ending)
    for path, value in [*state.variables().items(), *recordings.items()]:
        remedy = "Check the inputs and the parameters that drive it, or use a smaller dt."
        faults.append(Fault(~jnp.isfinite(value.sum()), f"{path} became NaN or infinite", remedy))
    return Outcome(recordings, {}, state, jax.lax.stop_gradient(diagnose(faults)))


def _unpacked(schedule: Schedule, path: str, rows: Array) -> Array:
    """A recording in the shape that users see. A slice of a population stays flat."""
    key, units = schedule.recordings.sampled[path]
    if key.kind != Kind.VARIABLE or units is not None:
        return rows
    return schedule.parts[key.part].unpack(key, rows)


def _kernel_faults(failure: Array | KernelFailure) -> list[Fault]:
    """The masked engine lists these too, since a run and its derivative must return alike."""
    # Each stops a whole batch, and none is the failure of one member.
    fatal = functools.partial(Fault, is_fatal=True)
    damaged = failure == KernelFailure.DAMAGED
    interrupted = failure == KernelFailure.INTERRUPTED
    crashed = failure == KernelFailure.CRASHED
    return [
        fatal(damaged, OUT_OF_BOUNDS, "Build it again.", error=InputError),
        fatal(interrupted, "The run was interrupted", "Start it again."),
        fatal(crashed, "The kernel failed", 'The log has the cause. Try engine="masked".'),
    ]


def _start_faults(schedule: Schedule, last_step: Array) -> list[Fault]:
    """What may be wrong with the state that the run continued."""
    has_wrapped = last_step < schedule.first_step
    too_late = Fault(
        has_wrapped | (last_step > LAST_STEP),
        f"A run must end within {LAST_STEP:,} steps of time 0",
        "Start afresh from circuit.learned(state).",
        error=InputError,
    )
    faults = [too_late, *schedule.earlier.conflicts]
    for projection in schedule.projections.values():
        path = projection.weight_key.path
        if projection.synapses.sign is not None and path in schedule.earlier.variables:
            is_negative = projection.first_weights.min() < 0
            cause = f"The state's {path} is negative"
            remedy = "Give magnitudes, without a sign."
            faults.append(Fault(is_negative, cause, remedy, error=InputError))
    return faults


def _stepping_faults(simulation: Simulation, schedule: Schedule, ending: Ending) -> list[Fault]:
    """What may have gone wrong in the steps."""
    faults = []
    for projection in schedule.projections.values():
        if isinstance(projection, LearningPart):
            faults += projection.clock_faults(ending.step)
    for given in simulation.inputs.values():
        faults += given.sampling_faults(schedule.first_step, ending.step, schedule.dt)
    for modulator in schedule.modulators.values():
        faults += modulator.stability_faults(ending.variables, ending.step - schedule.first_step)
    for part in schedule.parts.values():
        faults += part.faults(ending.variables)
    return faults + gap_faults(schedule.projections.values(), ending.variables)


def _overflow_faults(ending: Ending) -> list[Fault]:
    faults = []
    for path, capacity in (ending.capacities or {}).items():
        length = ending.variables[spike_list_length_key(path)]
        cause = f"{path} has room for {capacity:,} spikes, and there were more"
        faults.append(Fault(length > capacity, cause, "Give a larger max_spikes."))
    return faults


def batched_with(simulation: Simulation, outcome: Outcome) -> Outcome:
    """The outcome, `batched_like` the simulation, since the two engines would batch it unalike."""
    batched = batched_like(simulation, outcome)
    # The members of a batch keep one clock.
    state = dataclasses.replace(batched.state, clock=outcome.state.clock)
    return batched._replace(state=state)
