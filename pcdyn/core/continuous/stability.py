"""How long a step may be, from the fastest motions of the linearised model."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.flat import Field, Scalar, Vector, flatten
from pcdyn.core.continuous.stiff import MAX_DENSE_VARIABLES
from pcdyn.core.faults import Fault
from pcdyn.core.model import AbstractModel

ROUGH_PRODUCTS = 4
"""So many products with the Jacobian give a `fastest_rate` that is mostly within a factor of 2."""

RESTING_PACE = 0.5
"""While nothing moves, a step that is differentiated is at most this over the fastest rate."""


@eqx.filter_custom_jvp
def resting_step(model: AbstractModel, flow: PyTree[Array], level: Any, drive: Any) -> Scalar:
    """The longest step to take while nothing moves: infinite, unless an argument is perturbed.

    A solver sizes its steps by the error in the trajectory. Where that is flat, as under an input
    of zero, its derivative may still move, and long steps would get it wrong.
    """
    # Under vmap, JAX needs this to be batched whenever the rule below would batch it.
    arrays = jax.tree.leaves(eqx.filter((model, flow, level), eqx.is_inexact_array))
    nothing = sum(jnp.sum(jnp.ravel(x)[:0]) for x in arrays)
    return jnp.inf + jnp.asarray(nothing, float)


@resting_step.def_jvp
def _a_share_of_the_shortest_time_scale(
    primals: tuple[Any, ...], tangents: Any
) -> tuple[Scalar, None]:
    arrays, rest = eqx.partition(primals[:3], eqx.is_array)
    model, flow, level = eqx.combine(jax.lax.stop_gradient(arrays), rest)
    y, _, slope = flatten(model, flow)
    step = RESTING_PACE / fastest_rate(lambda y: slope(y, level), y)
    longest = jnp.finfo(y.dtype).max  # Even without a rate, it tells that there is a derivative.
    return jnp.where(step > 0, jnp.minimum(step, longest), longest), None


def fastest_rate(field: Field, y: Vector, products: int = 16) -> Scalar:
    """About the size of the largest pole at `y`, by so many products with the Jacobian."""
    logs = _powers(jax.linearize(field, y)[1], _random(y), products)[1]
    # The first products still show where they began. An oscillator's alternate, so keep pairs.
    return jnp.exp(logs[max(products // 4, 2) :].mean())


def excess_growth(field: Field, y: Vector, step: Callable[[Field], Field], dt: Scalar) -> Scalar:
    """The log of the factor by which a step near `y` amplifies more than the model does."""
    by_step, by_model = growths(field, y, step, dt)
    return jnp.nan_to_num(by_step - by_model, nan=jnp.inf)


def growths(
    field: Field, y: Vector, step: Callable[[Field], Field], dt: Scalar
) -> tuple[Scalar, Scalar]:
    """The log of the most that a step near `y` amplifies a motion, and the model's, if above 0.

    `step` makes one step of a linear field. A wide model is projected on the motions that repeated
    steps bring out of its slope, which any that has grown during the run dominates.
    """
    slope, linear = jax.linearize(field, y)
    advance, basis = step(linear), jnp.eye(min(y.size, MAX_DENSE_VARIABLES))
    if y.size > MAX_DENSE_VARIABLES:
        first = jnp.nan_to_num(slope / abs(slope).max()) + 1e-3 * _random(y)
        basis = jnp.linalg.qr(_powers(advance, first, 32)[0][-6:].T)[0].T
    factors, doubts = _eigenvalues(advance, basis)
    poles, pole_doubts = _eigenvalues(linear, basis)
    true_rate = jnp.max(poles.real, where=pole_doubts <= abs(poles) / 5, initial=0)
    return jnp.log(jnp.max(abs(factors) - 10 * doubts, initial=0)), dt * true_rate


def instability(growths: Float[Array, " points"], dt: Scalar, steps: Scalar) -> Fault:
    """Slow growth counts only if it shows at every point, as a nonlinear model may pass by."""
    rounding = 32 * jnp.finfo(dt.dtype).eps
    return Fault(
        (growths.max() > np.log(1.5)) | ((growths.min() - rounding) * steps > np.log(2)),
        "The fixed step is unstable: it amplifies a motion that the model does not",
        "Use a smaller dt, or leave dt out so that the step adapts.",
        "by a factor {:.4g} in each step of {:g}",
        (jnp.exp(growths.max()), dt),
    )


def _eigenvalues(multiply: Field, basis: Float[Array, "few variables"]) -> tuple[Array, Array]:
    """Those of a linear map within an orthonormal basis, and how far each leads out of it."""
    images = jax.vmap(multiply)(basis).T
    within = jnp.matmul(basis, images, precision="highest")
    values, vectors = jnp.linalg.eig(within)
    return values, jnp.linalg.norm((images - basis.T @ within) @ vectors, axis=0)


def _powers(multiply: Field, first: Vector, count: int) -> tuple[Array, Array]:
    """The directions that repeated products pass through, and the log of each one's growth."""

    def iterate(direction: Vector, _: None) -> tuple[Vector, tuple[Vector, Scalar]]:
        image = multiply(direction)
        size = abs(image).max()
        direction = jnp.where(size > 0, image / size, direction)
        return direction, (direction, jnp.log(size))

    return jax.lax.scan(iterate, first, length=count)[1]


def _random(like: Vector) -> Vector:
    return jnp.sin(jnp.arange(1, like.size + 1, dtype=like.dtype) ** 1.5)
