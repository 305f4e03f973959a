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
from pcdyn.spiking.projection import Synapses


def description_from_format_1(node: Any, known: Mapping[str, Any]) -> Any:
    """A model's description, with the fields that keep its old equations."""
    if isinstance(node, list):
        return [description_from_format_1(item, known) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: description_from_format_1(value, known) for key, value in node.items()}
    kind = known.get(node.get("class", "")) if "fields" in node else None
    if not isinstance(kind, type):
        return node
    fields = node["fields"]
    if issubclass(kind, Synapses):
        fields["stepwise"] = fields["tau"] is not None or fields.get("synapse") is not None
    if issubclass(kind, Surprise):
        fields["from_silence"] = True
    return node


def state_from_format_1(model: Any, state: State | None) -> State | None:
    """A state with what a circuit's state now holds besides. It may be a stack of states."""
    if state is None or state.dt is None:
        return state
    parts = model.parts if isinstance(model, Circuit) else {}
    flow = dict(state.flow)
    origin = {}
    for name, part in parts.items():
        if isinstance(part, Surprise) and "fast" in flow.get(name, {}):
            whole = jnp.ones_like(flow[name]["fast"])
            flow[name] = flow[name] | {"fast_seen": whole, "slow_seen": whole}
        if isinstance(part, Synapses) and f"{name}.weight" in state:
            origin |= _origin(name, parts, state)
    return dataclasses.replace(state, flow=flow, origin=origin, dithered=False)


def _origin(name: str, parts: Mapping[str, Any], state: State) -> dict[str, Any]:
    """A projection's origin by name, or nothing if the state cannot be one of this circuit."""
    stack = jnp.shape(state.clock)
    if state.dt is None or state[f"{name}.weight"].shape != stack + parts[name].weight.shape:
        return {}
    try:
        origin = origin_of(parts[name], lags_of(name, parts, state.dt))
    except InputError:  # Its delays are not whole steps, which `simulate` will say.
        return {}
    return {name: jax.tree.map(lambda x: jnp.broadcast_to(x, stack + x.shape), origin)}
