"""How long a step may be, from the fastest motions of the linearised model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, PyTree

from pcdyn.core.continuous.flat import Field, Scalar, Vector, flatten
from pcdyn.core.continuous.stiff import MAX_DENSE_VARIABLES, ImplicitPart
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractModel

RateAt = Callable[[Scalar, Vector], Scalar]
"""The model's fastest rate, at a time and its variables."""

Stepper = Callable[[Field], Field]
"""From a linear vector field, the linear map that one step of a solver makes of it."""

EXPLICIT_STABILITY_LIMIT = 3.0
"""Tsit5 is stable while its step, times the fastest rate, is below about this."""

RESTING_STEP_LIMIT = 0.5
"""While nothing moves, a step that is differentiated is at most this over the fastest rate."""

USUAL_ITERATIONS = 16
"""The power iterations that `fastest_rate` takes by default."""

ROUGH_ITERATIONS = 4
"""So many give a rate that is mostly within a factor of 2."""

# A partly implicit step is sought among so many halvings of the run, by so many bisections. That
# finds it to within 14 %.
_STEP_OCTAVES = 24
_STEP_BISECTIONS = 7

# A wide model is projected on the last few of so many power iterates of its step.
_SUBSPACE_ITERATIONS = 32
_SUBSPACE_SIZE = 6
# The iteration starts from the slope, with this much of every other motion mixed in.
_START_SCATTER = 1e-3
# So that a projection's error is not blamed on the step, a factor is discounted by so many times
# its residual. A pole counts only if it is so many times its own.
_FACTOR_MARGIN = 10
_POLE_MARGIN = 5

# A step is unstable if it amplifies a motion by the first factor at once, or by the second over
# the run. Growth of up to so many rounding units in a step is not counted.
_MAX_GROWTH_PER_STEP = 1.5
_MAX_GROWTH_PER_RUN = 2
_ROUNDING_UNITS = 32


@eqx.filter_custom_jvp
def resting_step(
    model: AbstractModel, flow: PyTree[Array], level: Any, drive: AbstractInput
) -> Scalar:
    """The longest step to take while nothing moves: infinite, unless an argument is differentiated.

    A solver sizes its steps by the error in the trajectory. Where that is flat, as under an input
    of zero, its derivative may still move, and long steps would get it wrong. JAX calls the rule
    below in place of this function just when there is a derivative. `drive` is an argument only so
    that a derivative by the input counts too.
    """
    # Under vmap, JAX needs this to be batched whenever the rule below would batch it. An empty sum
    # over each array is a zero that is.
    arrays = jax.tree.leaves(eqx.filter((model, flow, level), eqx.is_inexact_array))
    batched_zero = sum(jnp.sum(jnp.ravel(array)[:0]) for array in arrays)
    return jnp.inf + jnp.asarray(batched_zero, float)


@resting_step.def_jvp
def _differentiated_resting_step(primals: tuple[Any, ...], tangents: Any) -> tuple[Scalar, None]:
    """A share of the model's shortest time scale. It has no derivative itself."""
    arrays, static = eqx.partition(primals[:3], eqx.is_array)
    model, flow, level = eqx.combine(jax.lax.stop_gradient(arrays), static)
    flat = flatten(model, flow)
    step = RESTING_STEP_LIMIT / fastest_rate(lambda y: flat.slope(y, level), flat.y)

    # It is finite even for a rate of 0, since that is how a controller knows of the derivative.
    longest = jnp.finfo(flat.y.dtype).max
    return jnp.where(step > 0, jnp.minimum(step, longest), longest), None


def fastest_rate(field: Field, y: Vector, iterations: int = USUAL_ITERATIONS) -> Scalar:
    """About the spectral radius of the Jacobian at `y`, by power iteration."""
    _, jacobian_product = jax.linearize(field, y)
    log_growths = _power_iteration(jacobian_product, _generic_vector(y), iterations).log_growths
    # The first iterations still show where they began. An oscillator's growth alternates between
    # two values, so an even number are averaged.
    skipped = max(iterations // 4, 2)
    return jnp.exp(log_growths[skipped:].mean())


def partly_implicit_step(
    field: Field, y: Vector, implicit_part: ImplicitPart, duration: Scalar
) -> Scalar:
    """About the longest stable step near `y`, if it takes only a part of the Jacobian implicitly.

    The rest of the Jacobian acts on the variables as they were before the step. That is stable
    while it moves none by more than its distance from balance, so that nothing overshoots.
    """
    _, jacobian_product = jax.linearize(field, y)

    def overshoots(dt: Scalar) -> Bool[Array, ""]:
        def explicit_move(displacement: Vector) -> Vector:
            slope = jacobian_product(displacement) - implicit_part.multiply(displacement)
            return implicit_part.inverse(dt)(dt * slope)

        return fastest_rate(explicit_move, y) > 1

    def bisect(_: int, bounds: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        stable, unstable = bounds
        middle = jnp.sqrt(stable) * jnp.sqrt(unstable)
        is_unstable = overshoots(middle)
        return jnp.where(is_unstable, stable, middle), jnp.where(is_unstable, middle, unstable)

    shortest = duration / 2**_STEP_OCTAVES
    stable, _ = jax.lax.fori_loop(0, _STEP_BISECTIONS, bisect, (shortest, duration))
    return stable


class Growth(NamedTuple):
    """The log of the largest factor by which a motion grows in the time of one step.

    Attributes:
        of_step: In the solver's step.
        of_model: In the model itself, or 0 if nothing grows there.
    """

    of_step: Scalar
    of_model: Scalar

    @property
    def excess(self) -> Scalar:
        """What the step adds to the model's own growth. It is infinite if that is not known."""
        return jnp.nan_to_num(self.of_step - self.of_model, nan=jnp.inf)


def growth(field: Field, y: Vector, stepper: Stepper, dt: Scalar) -> Growth:
    """How much a step of `dt`, and the model itself, amplify a motion near `y`.

    A small model's eigenvalues are all found. A wide one is projected on the motions that repeated
    steps bring out of its slope, which any that has grown during the run dominates.
    """
    slope, jacobian_product = jax.linearize(field, y)
    one_step = stepper(jacobian_product)
    if y.size <= MAX_DENSE_VARIABLES:
        basis = jnp.eye(y.size)
    else:
        first = jnp.nan_to_num(slope / abs(slope).max()) + _START_SCATTER * _generic_vector(y)
        iterates = _power_iteration(one_step, first, _SUBSPACE_ITERATIONS).directions
        orthonormal, _ = jnp.linalg.qr(iterates[-_SUBSPACE_SIZE:].T)
        basis = orthonormal.T

    factors = _ritz_values(one_step, basis)
    largest_factor = jnp.max(abs(factors.values) - _FACTOR_MARGIN * factors.residuals, initial=0)

    poles = _ritz_values(jacobian_product, basis)
    is_trusted = poles.residuals <= abs(poles.values) / _POLE_MARGIN
    growth_rate = jnp.max(poles.values.real, where=is_trusted, initial=0)
    return Growth(of_step=jnp.log(largest_factor), of_model=dt * growth_rate)


def excess_growth(field: Field, y: Vector, step: Stepper, dt: Scalar) -> Scalar:
    """The log of the factor by which a step near `y` amplifies more than the model does."""
    return growth(field, y, step, dt).excess


def instability(growths: Float[Array, " points"], dt: Scalar, steps: Scalar) -> Fault:
    """The fault of an unstable step, from its `excess_growth` at some points of so many `steps`.

    Slow growth counts only if it shows at every point, since a nonlinear model may just pass by.
    """
    rounding = _ROUNDING_UNITS * jnp.finfo(dt.dtype).eps
    grows_fast = growths.max() > np.log(_MAX_GROWTH_PER_STEP)
    grows_steadily = (growths.min() - rounding) * steps > np.log(_MAX_GROWTH_PER_RUN)
    return Fault(
        grows_fast | grows_steadily,
        "The fixed step is unstable: it amplifies a motion that the model does not",
        "Use a smaller dt, or leave dt out so that the step adapts.",
        "by a factor {:.4g} in each step of {:g}",
        (jnp.exp(growths.max()), dt),
    )


class _RitzValues(NamedTuple):
    """Estimates of eigenvalues, and how far the map takes each one's vector out of the subspace."""

    values: Complex[Array, " few"]
    residuals: Float[Array, " few"]


def _ritz_values(linear_map: Field, basis: Float[Array, "few variables"]) -> _RitzValues:
    """The Rayleigh-Ritz method: the eigenvalues of a map's projection on an orthonormal basis."""
    images = jax.vmap(linear_map)(basis).T
    projection = jnp.matmul(basis, images, precision="highest")
    values, vectors = jnp.linalg.eig(projection)
    outside = images - basis.T @ projection
    return _RitzValues(values, residuals=jnp.linalg.norm(outside @ vectors, axis=0))


class _Iterates(NamedTuple):
    """The directions that repeated products pass through, and the log of each one's growth."""

    directions: Float[Array, "iterations variables"]
    log_growths: Float[Array, " iterations"]


def _power_iteration(linear_map: Field, first: Vector, iterations: int) -> _Iterates:
    def iterate(direction: Vector, _: None) -> tuple[Vector, _Iterates]:
        image = linear_map(direction)
        size = abs(image).max()
        direction = jnp.where(size > 0, image / size, direction)
        return direction, _Iterates(direction, jnp.log(size))

    _, iterates = jax.lax.scan(iterate, first, length=iterations)
    return iterates


def _generic_vector(like: Vector) -> Vector:
    """A fixed vector without a pattern, so that it has some of every eigenvector in it."""
    return jnp.sin(jnp.arange(1, like.size + 1, dtype=like.dtype) ** 1.5)
