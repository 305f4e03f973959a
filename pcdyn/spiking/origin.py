"""What a state remembers of its circuit, so that a continued run can tell what was changed since.

A projection's weights are in both the circuit and the state, and its spikes in flight were sent
with the old delays.
"""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.model import State
from pcdyn.core.stepping import whole_steps
from pcdyn.spiking.neurons import AbstractNeuron
from pcdyn.spiking.wired import Synapses

Origin = dict[str, Any]
"""What a state remembers of one part. The keys are part of the file format.

A projection has these:

- "first_weights": its weights in the circuit that was run.
- "longest_lag": the most steps that one of its spikes takes to arrive.
- "delay_checksum": a number that changes if the delay of any synapse does.

A modulator or a population that learns has "learned": the names of its variables that do, as the
keys of a dictionary. A population with noise has "seed".
"""


def lags_of(name: str, parts: Mapping[str, Any], dt: float) -> tuple[int, ...]:
    """For each of a projection's delays, the steps from a spike to its arrival."""
    synapses = parts[name]
    # Within a step, spike sources emit, then voltage jumps land, and then neurons fire. So a
    # neuron's spike comes too late for this step's jumps, and waits for the next.
    wait = 1 if synapses.makes_jumps and isinstance(parts[synapses.source], AbstractNeuron) else 0
    return tuple(wait + whole_steps(delay, dt, f"{name}.delay") for delay in synapses.delays)


def origin_of(synapses: Synapses, lags: tuple[int, ...]) -> Origin:
    """What a state keeps of a projection."""
    # One checksum covers the different delays, and the wiring's covers which synapse has which.
    checksum = jnp.uint32(zlib.crc32(repr(lags).encode()))
    if synapses.wiring.delay_checksum is not None:
        checksum += synapses.wiring.delay_checksum
    return {
        "first_weights": synapses.weight,
        "longest_lag": jnp.int32(max(lags)),
        "delay_checksum": checksum,
    }


def without_untouched_weights(state: State | None, parts: Mapping[str, Any]) -> State | None:
    """The state, less the weights that are the very arrays that its run began with.

    The circuit's weights then act, and no time goes to comparing them.
    """
    if state is None or not state.origin:
        return state

    held = dict(state.held)
    for name, origin in state.origin.items():
        part = parts.get(name)
        first = origin.get("first_weights")
        if not isinstance(part, Synapses) or first is None:
            continue
        if first.shape != part.weight.shape:
            continue  # The weights stay, so that the run refuses a state of another circuit.

        variables = held.get(name, {})
        if variables.get("weight") is first:
            held[name] = {key: value for key, value in variables.items() if key != "weight"}
    return dataclasses.replace(state, held=held)


def continued_weights(
    name: str, synapses: Synapses, in_state: Float[Array, " weights"], origin: Origin
) -> tuple[Float[Array, " weights"], Fault]:
    """The weights to go on with: the circuit's, unless the state's were learned or edited.

    The fault occurs if both have changed since the run that made the state, and disagree.
    """
    first = origin["first_weights"]
    in_circuit = synapses.weight
    state_has_changed = (in_state != first).any()
    # The difference is 0 where it is used. It gives the state's weights their derivative.
    weights = jnp.where(state_has_changed, in_state, in_circuit + (in_state - first))

    circuit_has_changed = (in_circuit != first).any()
    disagree = (in_circuit != in_state).any()
    # With a rule, the circuit's weights are only where learning starts.
    has_no_rule = synapses.rule is None
    conflict = Fault(
        state_has_changed & circuit_has_changed & disagree & has_no_rule,
        f"Both the circuit and the state have new values for {name}.weight",
        f'Set the ones that you mean in the state: pc.replace(state, {{"{name}.weight": ...}}).',
        error=InputError,
    )
    return weights, conflict


def changed_delay(name: str, old: Origin, new: Origin, in_flight: Array) -> Fault:
    """Whether a new delay would lose spikes or deliver them twice.

    Args:
        name: The projection's name.
        old: Its origin in the state.
        new: Its origin in the circuit that is to go on from that state.
        in_flight: The recent spikes of its source. Row j has those of j + 1 steps ago.
    """
    n_steps = len(in_flight)
    longest_lag = jnp.maximum(old["longest_lag"], new["longest_lag"])
    step_has_spikes = in_flight.reshape(n_steps, -1).any(axis=1)
    # Older spikes have arrived under either delay. They are kept for some other projection.
    is_affected = step_has_spikes & (jnp.arange(n_steps) < longest_lag)
    has_changed = old["delay_checksum"] != new["delay_checksum"]
    return Fault(
        has_changed & is_affected.any(),
        f'The delays of "{name}" have changed, while the state has spikes of its source in flight',
        "Keep the delays, or start afresh from circuit.learned(state).",
        error=InputError,
    )
