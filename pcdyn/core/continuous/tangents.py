"""Extra care for runs that are being differentiated.

A solver sizes its steps by the error in the trajectory. Where that is flat, as under an input of
zero, its derivative may still move, and long steps would get it wrong. These functions tighten the
steps from within a derivative rule, so that ordinary runs pay nothing.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.flat import Scalar, Vector, flatten
from pcdyn.core.inputs import AbstractInput, Sampled
from pcdyn.core.model import AbstractModel


def edges_of(drive: AbstractInput) -> Float[Array, " edges"]:
    """The sorted edges. Every sample of a trace is one, if its values are differentiated."""
    edges = jnp.sort(drive.edges())
    if isinstance(drive, Sampled):
        return jnp.where(_is_differentiated(drive.values) > 0, drive.ts, edges)
    return edges


@jax.custom_jvp
def _is_differentiated(values: Array) -> Scalar:
    return jnp.zeros(())


_is_differentiated.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())))


@eqx.filter_custom_jvp
def resting_step(model: AbstractModel, flow: PyTree[Array], level: Any, drive: Any) -> Scalar:
    """The longest step to take while nothing moves: infinite, unless an argument is perturbed."""
    return jnp.full((), jnp.inf)


@resting_step.def_jvp
def _resting_step_jvp(primals: tuple[Any, ...], tangents: Any) -> tuple[Scalar, None]:
    """Half of the model's shortest time scale, which power iteration estimates."""
    arrays, rest = eqx.partition(primals[:3], eqx.is_array)
    model, flow, level = eqx.combine(jax.lax.stop_gradient(arrays), rest)
    y, _, slope = flatten(model, flow)
    _, multiply = jax.linearize(lambda y: slope(y, level), y)

    def iterate(direction: Vector, _: None) -> tuple[Vector, Scalar]:
        image = multiply(direction)
        return image / abs(image).max(), jnp.log(abs(image).max())

    first = jnp.asarray(np.random.default_rng(0).normal(size=y.size), y.dtype)
    step = jnp.exp(-jax.lax.scan(iterate, first, length=16)[1][4:].mean()) / 2
    return jnp.where(step > 0, step, jnp.inf), None
