"""Files of earlier formats, converted as they are read so that they go on exactly as they did.

Format 1 was written by pcdyn 0.1 and 0.2. Its synapses were stepwise, its `Surprise` started from
silence, and its states had no origin and no dither.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from pcdyn.core.errors import InputError
from pcdyn.core.model import State
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.modulators import Surprise
from pcdyn.spiking.origin import lags_of, origin_of
from pcdyn.spiking.wired import Synapses


def description_from_format_1(description: Any, known: Mapping[str, Any]) -> Any:
    """A model's description, with the fields that keep its old equations.

    `known` has the classes by name, so that the user's subclasses are converted too.
    """
    if isinstance(description, list):
        return [description_from_format_1(item, known) for item in description]
    if not isinstance(description, dict):
        return description

    converted = {key: description_from_format_1(value, known) for key, value in description.items()}
    if "class" in converted and "fields" in converted:
        cls = known.get(converted["class"])
        if isinstance(cls, type):
            _add_new_fields(cls, converted["fields"])
    return converted


def _add_new_fields(cls: type, fields: dict[str, Any]) -> None:
    if issubclass(cls, Synapses):
        makes_voltage_jumps = fields["tau"] is None and fields.get("synapse") is None
        fields["stepwise"] = not makes_voltage_jumps
    if issubclass(cls, Surprise):
        fields["from_silence"] = True


def state_from_format_1(model: Any, state: State | None) -> State | None:
    """A state, with what format 2 adds to that of a circuit. It may be a stack of states."""
    if state is None or state.dt is None:  # Only a circuit's state has a dt.
        return state

    parts = model.parts if isinstance(model, Circuit) else {}
    flow = dict(state.flow)
    origins = {}
    for name, part in parts.items():
        if isinstance(part, Surprise) and "fast" in flow.get(name, {}):
            # Starting from silence, the running means have seen the whole of their windows.
            whole_window = jnp.ones_like(flow[name]["fast"])
            flow[name] = flow[name] | {"fast_seen": whole_window, "slow_seen": whole_window}
        if isinstance(part, Synapses) and f"{name}.weight" in state:
            origin = _projection_origin(name, parts, state, state.dt)
            if origin is not None:
                origins[name] = origin
    return dataclasses.replace(state, flow=flow, origin=origins, dithered=False)


def _projection_origin(name: str, parts: Mapping[str, Any], state: State, dt: float) -> Any:
    """What a state would keep of a projection, or None if it cannot be a state of this circuit."""
    stack_shape = jnp.shape(state.clock)
    if state[f"{name}.weight"].shape != stack_shape + parts[name].weight.shape:
        return None
    try:
        origin = origin_of(parts[name], lags_of(name, parts, dt))
    except InputError:  # Its delays are not whole steps, which `simulate` will say.
        return None
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, stack_shape + leaf.shape), origin)
