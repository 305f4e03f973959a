"""A step for tiny masses, on which diffrax's implicit solvers fail in float32 and are slow."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from pcdyn.core.continuous.flat import Field, Flat, Scalar, Vector
from pcdyn.core.derivatives import constant
from pcdyn.core.model import AbstractDampedModel, AbstractModel

MAX_DENSE_VARIABLES = 32
# A nonlinear transient that is slowed down lasts so many of the clock's rounding units.
_MIN_TICKS = 8
# How far from the first variables a model is tried, to see which of its decays are nonlinear.
_SHIFTS = (0.0, 0.37, -0.37)

InertialField = Callable[[Vector], tuple[Vector, Vector]]
"""f and the diagonal of M in M ẏ = f, from the variables."""


class Implicit(NamedTuple):
    """What a step treats implicitly.

    Attributes:
        multiply: The linear map A.
        inverse: For a given dt, the map (M − dt A)⁻¹, without a derivative.
    """

    multiply: Field
    inverse: Callable[[Scalar], Field]


def implicit_order() -> int:
    """The order of `LinearlyImplicit`. Higher ones would amplify float32's rounding."""
    return 6 if jnp.result_type(float) == jnp.float64 else 4


class LinearlyImplicit(diffrax.AbstractAdaptiveSolver):
    """Linearly implicit Euler steps with 1, 2, … substeps, extrapolated to infinitely many.

    The order holds for any approximation A of the Jacobian (Hairer and Wanner, section IV.9). The
    interpolation is linear, so the steps must land on every sample.

    Attributes:
        slope: The terms' equations as f and M, which keep the derivative by a tiny mass.
        implicit: A. By default, the Jacobian itself.
        slowed_decays: For each variable, a rate of decay that is slowed wherever the clock could
            not follow it, or 0. The derivative by a time constant is made in the transient, and
            for a nonlinear one it depends on its shape, but hardly on its length.
    """

    slope: Callable[[Scalar, Vector, Any], tuple[Vector, Vector]]
    implicit: Implicit | None
    slowed_decays: Vector | float = 0.0
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def order(self, terms: Any) -> int:
        return implicit_order()

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        order = self.order(terms)
        counts = jnp.arange(1, order + 1, dtype=y0.dtype)
        tick = jnp.finfo(y0.dtype).eps * abs(jax.lax.stop_gradient(t0))
        added_inertia = jnp.maximum(self.slowed_decays * _MIN_TICKS * tick - 1, 0)

        def field_at(t: Scalar) -> InertialField:
            def field(y: Vector) -> tuple[Vector, Vector]:
                slope, inertia = self.slope(t, y, args)
                return slope, inertia + added_inertia

            return field

        implicit = self.implicit or _jacobian(field_at(t0), y0)
        is_rebalanced = self.implicit is None and y0.dtype != jnp.float64

        def change_after(count: Scalar) -> Vector:
            h = (t1 - t0) / count
            euler = _EulerStep(h, implicit.multiply, implicit.inverse(h))

            def substep(change: Vector, index: Scalar) -> tuple[Vector, None]:
                field = field_at(t0 + jnp.minimum(index, count) * h)
                move = euler.move(field, y0 + change, is_rebalanced)
                return jnp.where(index <= count, change + move, change), None

            return jax.lax.scan(substep, jnp.zeros_like(y0), counts)[0]

        changes = jax.vmap(change_after)(counts)
        best, second = (_limit(changes[n:], range(n + 1, order + 1)) for n in (0, 1))
        # An error that the next step damps does not accumulate, so it may be 100 times larger.
        error, dt = jax.lax.stop_gradient((best - second, t1 - t0))
        # But that would let a step leap over a transient whose shape a derivative needs.
        allowance = jnp.where(self.slowed_decays > 0, 1, 100)
        error = jnp.maximum(abs(implicit.inverse(dt)(error)), abs(error) / allowance)
        return y0 + best, error, {"y0": y0, "y1": y0 + best}, None, diffrax.RESULTS.successful

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)


class _EulerStep(NamedTuple):
    """One linearly implicit Euler step, which solves (M − dt A) move = dt f."""

    dt: Scalar
    multiply: Field
    invert: Field

    def move(self, field: InertialField, y: Vector, is_rebalanced: bool) -> Vector:
        """The change in the variables.

        Where the fast variables are out of balance, a derivative is the small difference of large
        terms. If `is_rebalanced`, it is taken after the move, as in one more Newton iteration. That
        serves a fast rate which is not in M, such as a tiny σ gives. It needs the true Jacobian.
        """
        slope, inertia = field(y)
        move = jax.lax.stop_gradient(self.invert(self.dt * slope))
        rest = move
        if is_rebalanced:
            slope, inertia = field(y + move)
            rest = self.invert(jax.lax.stop_gradient(self.dt * slope - inertia * move))

        # `invert` has no derivative. Each round of iterative refinement supplies one order of it.
        derivative = jnp.zeros_like(move)
        for _ in range(2):
            pushed = self.dt * (slope + self.multiply(rest + derivative))
            derivative += _only_derivative(self.invert(pushed - inertia * (move + derivative)))
        return move + derivative


@jax.custom_jvp
def _only_derivative(x: Vector) -> Vector:
    """0, with the derivative of `x`. Without a derivative, the work on `x` is compiled away."""
    return jnp.where(False, x, 0)  # Under vmap, it must be batched as its derivative is.


_only_derivative.defjvp(lambda primals, tangents: (_only_derivative(*primals), *tangents))


def fastest_decay(model: AbstractModel, flat: Flat, level: Any) -> Scalar | None:
    """The fastest decay of any variable at the start, if `LinearlyImplicit` would not mind it.

    A small model is stepped with its Jacobian, and a wide one with its friction, if it has any.
    """
    if flat.y.size <= MAX_DENSE_VARIABLES:
        return jnp.max(_decays(flat, flat.y, level), initial=0)
    return model.fastest_decay() if isinstance(model, AbstractDampedModel) else None


def nonlinear_decays(flat: Flat, level: Any) -> Vector:
    """For each variable of a small model, about its rate of decay if that varies, or else 0."""

    def find() -> Vector:
        decays = jax.vmap(lambda shift: _decays(flat, flat.y + shift, level))(jnp.array(_SHIFTS))
        highest = jnp.nanmax(decays, axis=0)
        return jnp.where(highest > jnp.nanmin(decays, axis=0), highest, 0)

    return constant(find)


def implicit_friction(model: AbstractDampedModel, flat: Flat) -> Implicit:
    """What a wide model treats implicitly, at a cost that is linear in its width."""
    arrays, rest = eqx.partition(model, eqx.is_array)
    fixed = eqx.combine(jax.lax.stop_gradient(arrays), rest)

    def multiply(y: Vector) -> Vector:
        return ravel_pytree(fixed.coasting(flat.unravel(y)))[0]

    def inverse(dt: Scalar) -> Field:
        dt = jax.lax.stop_gradient(dt)
        return lambda y: ravel_pytree(fixed.coast(flat.unravel(y), dt))[0]

    return Implicit(multiply, inverse)


def _decays(flat: Flat, y: Vector, level: Any) -> Vector:
    return -jnp.diag(jax.jacfwd(flat.slope)(y, level))


def _jacobian(field: InertialField, y: Vector) -> Implicit:
    jacobian, inertia = jax.jacfwd(field, has_aux=True)(y)

    def inverse(dt: Scalar) -> Field:
        matrix = jnp.linalg.inv(jax.lax.stop_gradient(jnp.diag(inertia) - dt * jacobian))
        return lambda change: jnp.sum(matrix * change, axis=1)

    return Implicit(lambda change: jnp.sum(jacobian * change, axis=1), inverse)


def _limit(values: Array, counts: range) -> Vector:
    """The value at 0 of the polynomial in 1/count through `values`."""
    weights = [math.prod(j / (j - i) for i in counts if i != j) for j in counts]
    return values[-1] + jnp.sum(jnp.array(weights)[:, None] * (values - values[-1]), axis=0)
