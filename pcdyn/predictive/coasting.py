"""A hierarchy's motion under friction and no force.

With a tiny mass or fast error neurons, this is the stiff part of the equations. It is linear, and
each unit moves on its own, so a solver can step it implicitly at little cost.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.predictive.coordinates import derivative_paths
from pcdyn.predictive.layers import AbstractLayer, Motion, Units
from pcdyn.predictive.wiring import Layers


def slopes(
    layers: Layers, adapting: Collection[str], flow: Mapping[str, Any]
) -> OrderedDict[str, Any]:
    """The time derivative of each variable, given the paths of the parameters that adapt."""
    result = OrderedDict()
    for key, value in flow.items():
        if key in layers:
            result[key] = _without_force(layers[key], layers[key].vector_field, value)
        else:
            # As in the vector field, the last operation divides by the time. See `with_inertia`.
            time = _error_time(layers, adapting, key)
            result[key] = jnp.zeros_like(value) if time is None else -value / time
    return result


def implicit_step(
    layers: Layers, adapting: Collection[str], flow: Mapping[str, Any], dt: Float[Array, ""]
) -> OrderedDict[str, Any]:
    """The variables after one implicit Euler step of `slopes`."""
    result = OrderedDict()
    for key, value in flow.items():
        if key in layers:
            layer = layers[key]
            step = partial(layer.step_about, jnp.zeros(layer.size), dt=dt)
            result[key] = _without_force(layer, step, value)
        else:
            time = _error_time(layers, adapting, key)
            result[key] = value if time is None else value / (1 + dt * (1 / time))
    return result


def _without_force(
    layer: AbstractLayer, move: Callable[[Motion, Units], Motion], motion: Motion
) -> Motion:
    """``move(motion, force)`` for no force, linearised about rest."""
    zero = jnp.zeros(layer.size)
    _, moved = jax.jvp(lambda x: move(x, zero), (layer.at_rest(zero),), (motion,))
    return moved


def _error_time(layers: Layers, adapting: Collection[str], path: str) -> Array | None:
    """The time constant of a variable that is no layer's motion, or None if it does not decay.

    Only error neurons decay by themselves.
    """
    name, _, _ = path.partition(".")
    if path in adapting or path in derivative_paths(name, layers[name].term_count):
        return None
    return layers[name].error_time
