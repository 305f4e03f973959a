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
from pcdyn.spiking.projection import Synapses

Origin = dict[str, Any]
"""A projection's "first_weights", its "longest_lag" and its "delay_checksum". That of a modulator
has the names of the variables that it has "learned"."""


def lags_of(name: str, parts: Mapping[str, Any], dt: float) -> tuple[int, ...]:
    """For each of a projection's delays, the steps from a spike to its arrival."""
    synapses = parts[name]
    # Jumps land before neurons fire, so a neuron's spike can only make one a step later.
    waits = synapses.filter is None and isinstance(parts[synapses.source], AbstractNeuron)
    wait = 1 if waits else 0
    return tuple(wait + whole_steps(delay, dt, f"{name}.delay") for delay in synapses.delays)


def origin_of(synapses: Synapses, lags: tuple[int, ...]) -> Origin:
    """What a state keeps of a projection."""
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
        if not isinstance(part, Synapses) or first is None or first.shape != part.weight.shape:
            continue
        if held.get(name, {}).get("weight") is first:
            held[name] = {key: x for key, x in held[name].items() if key != "weight"}
    return dataclasses.replace(state, held=held)


def continued_weights(
    name: str, synapses: Synapses, in_state: Float[Array, " weights"], origin: Origin
) -> tuple[Float[Array, " weights"], Fault]:
    """The weights to go on with: the circuit's, unless the state's were learned or edited."""
    first = origin["first_weights"]
    is_own = (in_state != first).any()
    # The difference is 0 where it is used. It gives the state's weights their derivative.
    weights = jnp.where(is_own, in_state, synapses.weight + (in_state - first))

    # With a rule, the circuit's weights are only where learning starts.
    is_replaced = (synapses.weight != first).any() & (synapses.weight != in_state).any()
    conflict = Fault(
        is_own & is_replaced & (synapses.rule is None),
        f"Both the circuit and the state have new values for {name}.weight",
        f'Set the ones that you mean in the state: pc.replace(state, {{"{name}.weight": ...}}).',
        error=InputError,
    )
    return weights, conflict


def changed_delay(name: str, old: Origin, new: Origin, in_flight: Array) -> Fault:
    """Whether a new delay would lose spikes or deliver them twice. Row j was j + 1 steps ago."""
    reach = jnp.maximum(old["longest_lag"], new["longest_lag"])
    has_spikes = in_flight.reshape(len(in_flight), -1).any(axis=1)
    is_affected = has_spikes & (jnp.arange(len(in_flight)) < reach)
    return Fault(
        (old["delay_checksum"] != new["delay_checksum"]) & is_affected.any(),
        f'The delays of "{name}" have changed, while the state has spikes of its source in flight',
        "Keep the delays, or start afresh from circuit.learned(state).",
        error=InputError,
    )
