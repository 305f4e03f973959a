"""A step for tiny masses, on which diffrax's implicit solvers fail in float32 and are slow."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from pcdyn.core.continuous.flat import Field, Flat, Scalar, Vector
from pcdyn.core.model import AbstractDampedModel, AbstractModel

MAX_DENSE_VARIABLES = 32


class LinearlyImplicit(diffrax.AbstractAdaptiveSolver):
    """Linearly implicit Euler steps with 1, 2, … substeps, extrapolated to infinitely many.

    The order holds for any approximation A of the Jacobian (Hairer and Wanner, section IV.9). The
    interpolation is linear, so the steps must land on every sample.

    Attributes:
        damp: Given dt, the map (1 − dt A)⁻¹. By default A is the Jacobian itself.
    """

    damp: Callable[[Scalar], Field] | None = None
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def order(self, terms: Any) -> int:
        # Higher orders amplify float32's rounding.
        return 6 if jnp.result_type(float) == jnp.float64 else 4

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        order = self.order(terms)
        counts = jnp.arange(1, order + 1, dtype=y0.dtype)
        damp = self.damp or _dense(lambda y: terms.vf(t0, y, args), y0)

        def change_after(count: Scalar) -> Vector:
            h = (t1 - t0) / count
            solve = damp(h)

            def substep(change: Vector, index: Scalar) -> tuple[Vector, None]:
                slope = terms.vf(t0 + jnp.minimum(index, count) * h, y0 + change, args)
                return jnp.where(index <= count, change + solve(h * slope), change), None

            return jax.lax.scan(substep, jnp.zeros_like(y0), counts)[0]

        changes = jax.vmap(change_after)(counts)
        best, second = (_limit(changes[n:], range(n + 1, order + 1)) for n in (0, 1))
        # An error that the next step damps does not accumulate, so it may be 100 times larger.
        error, dt = jax.lax.stop_gradient((best - second, t1 - t0))
        error = jnp.maximum(abs(damp(dt)(error)), abs(error) / 100)
        return y0 + best, error, {"y0": y0, "y1": y0 + best}, None, diffrax.RESULTS.successful

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)


def stiffness(
    model: AbstractModel, flat: Flat, level: Any
) -> tuple[Scalar, LinearlyImplicit] | None:
    """The fastest decay of any variable at the start, and a solver that does not mind it.

    A small model is stepped with its Jacobian, and a wide one with its friction, if it has any.
    """
    if flat.y.size <= MAX_DENSE_VARIABLES:
        jacobian = jax.jacfwd(flat.slope)(flat.y, level)
        return jnp.max(-jnp.diag(jacobian), initial=0), LinearlyImplicit()
    if isinstance(model, AbstractDampedModel):
        coast = lambda dt: lambda y: ravel_pytree(model.coast(flat.unravel(y), dt))[0]  # noqa: E731
        return model.fastest_decay(), LinearlyImplicit(coast)
    return None


def _dense(field: Field, y: Vector) -> Callable[[Scalar], Field]:
    jacobian = jax.jacfwd(field)(y)

    def damp(dt: Scalar) -> Field:
        matrix = jnp.eye(y.size) - dt * jacobian
        # Its derivative sharpens that for a tiny mass, but is lost in float32's rounding.
        inverse = jnp.linalg.inv(matrix if y.dtype == "float64" else jax.lax.stop_gradient(matrix))
        return lambda change: jnp.sum(inverse * change, axis=1)

    return damp


def _limit(values: Array, counts: range) -> Vector:
    """The value at 0 of the polynomial in 1/count through `values`."""
    weights = [math.prod(j / (j - i) for i in counts if i != j) for j in counts]
    return values[-1] + jnp.sum(jnp.array(weights)[:, None] * (values - values[-1]), axis=0)
