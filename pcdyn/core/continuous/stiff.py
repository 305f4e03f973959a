# pyright: reportIncompatibleMethodOverride=false
"""A step for tiny masses, on which diffrax's implicit solvers fail in float32 and are slow.

The equations are taken as M ẏ = f, with a diagonal M that is 1 but for its derivatives: see
`structure.with_inertia`. A variable's *decay* is minus its entry on the Jacobian's diagonal.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.continuous.flat import Field, Flat, Scalar, Vector, ravel
from pcdyn.core.continuous.wrappers import StepContext, StepResult
from pcdyn.core.derivatives import constant
from pcdyn.core.model import AbstractDampedModel, AbstractModel

MAX_DENSE_VARIABLES = 32
"""A model with up to so many variables is *small*: its whole Jacobian is cheap. Others are wide."""

# A nonlinear transient that is slowed down lasts so many of the clock's rounding units.
_SLOWED_TRANSIENT_TICKS = 8
# An error that the next step damps does not accumulate, so it may be larger by this factor.
_DAMPED_ERROR_ALLOWANCE = 100
# The highest order of derivative that a step gives exactly.
_DERIVATIVE_ORDERS = 2
# How far from the first variables a model is tried, to see which of its decays are nonlinear.
_TRIAL_SHIFTS = (0.0, 0.37, -0.37)

InertialField = Callable[[Vector], tuple[Vector, Vector]]
"""f and the diagonal of M, from the variables."""


class ImplicitPart(NamedTuple):
    """The linear map A that a step treats implicitly, in place of the Jacobian.

    Attributes:
        multiply: Applies A.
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
    interpolation is linear, so a step must end on every sample.

    Attributes:
        slope: The terms' equations as f and M, which keep the derivative by a tiny mass.
        implicit_part: A, or None for the Jacobian itself.
        slowed_decays: For each variable, a rate of decay that is slowed wherever the clock could
            not follow it, or 0. The derivative by a time constant is made in the transient, and
            for a nonlinear one it depends on its shape, but hardly on its length.
    """

    slope: Callable[[Scalar, Vector, StepContext], tuple[Vector, Vector]]
    implicit_part: ImplicitPart | None
    slowed_decays: Vector | float = 0.0
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def order(self, terms: diffrax.AbstractTerm) -> int:
        return implicit_order()

    def init(self, terms: Any, t0: Scalar, t1: Scalar, y0: Vector, args: StepContext) -> None:
        return None

    def func(self, terms: diffrax.AbstractTerm, t0: Scalar, y0: Vector, args: Any) -> Vector:
        return terms.vf(t0, y0, args)

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        args: StepContext,
        solver_state: None,
        made_jump: Any,
    ) -> StepResult:
        tick = jnp.finfo(y0.dtype).eps * abs(jax.lax.stop_gradient(t0))
        added_inertia = jnp.maximum(self.slowed_decays * _SLOWED_TRANSIENT_TICKS * tick - 1, 0)

        def field_at(t: Scalar) -> InertialField:
            def field(y: Vector) -> tuple[Vector, Vector]:
                slope, inertia = self.slope(t, y, args)
                return slope, inertia + added_inertia

            return field

        implicit_part = self.implicit_part or _full_jacobian(field_at(t0), y0)
        changes = self._euler_changes(field_at, implicit_part, t0, t1, y0)

        # The error is that of an extrapolation of one order less.
        change = _extrapolated(changes, fewest_substeps=1)
        rougher_change = _extrapolated(changes[1:], fewest_substeps=2)
        error = self._lasting_error(change - rougher_change, implicit_part, t1 - t0)

        y1 = y0 + change
        dense = {"y0": y0, "y1": y1}
        return StepResult(y1, error, dense, state=None, result=diffrax.RESULTS.successful)

    def _euler_changes(
        self,
        field_at: Callable[[Scalar], InertialField],
        implicit_part: ImplicitPart,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
    ) -> Float[Array, "order variables"]:
        """The change in the variables from `t0` to `t1`, by 1, 2, … equal Euler steps."""
        one_to_order = jnp.arange(1, implicit_order() + 1, dtype=y0.dtype)
        has_true_jacobian = self.implicit_part is None
        differentiates_after_move = has_true_jacobian and y0.dtype != jnp.float64

        def change_by(substeps: Scalar) -> Vector:
            dt = (t1 - t0) / substeps
            euler = _EulerStep(dt, implicit_part.multiply, implicit_part.inverse(dt))

            # All counts share one loop under vmap, so those with fewer substeps idle at its end.
            def substep(change: Vector, number: Scalar) -> tuple[Vector, None]:
                field = field_at(t0 + jnp.minimum(number, substeps) * dt)
                move = euler.move(field, y0 + change, differentiates_after_move)
                return jnp.where(number <= substeps, change + move, change), None

            change, _ = jax.lax.scan(substep, jnp.zeros_like(y0), one_to_order)
            return change

        return jax.vmap(change_by)(one_to_order)

    def _lasting_error(self, error: Vector, implicit_part: ImplicitPart, dt: Scalar) -> Vector:
        """The size of an error, discounted as far as another step of `dt` would damp it."""
        error, dt = jax.lax.stop_gradient((error, dt))
        damped = implicit_part.inverse(dt)(error)
        # A discount would let a step leap over a transient whose shape a derivative needs.
        allowance = jnp.where(self.slowed_decays > 0, 1, _DAMPED_ERROR_ALLOWANCE)
        return jnp.maximum(abs(damped), abs(error) / allowance)


class _EulerStep(NamedTuple):
    """One linearly implicit Euler step, which solves (M − dt A) move = dt f.

    Attributes:
        dt: Its length.
        multiply: Applies A.
        invert: Applies (M − dt A)⁻¹, which has no derivative of its own.
    """

    dt: Scalar
    multiply: Field
    invert: Field

    def move(self, field: InertialField, y: Vector, differentiates_after_move: bool) -> Vector:
        """The change in the variables, with the derivative that the step's equation implies.

        While the fast variables are out of balance, that derivative is the small difference of
        large terms. So it can be taken after the move, as in one more Newton iteration. That serves
        a fast rate which is not in M, such as a tiny σ gives. It needs A to be the true Jacobian.
        """
        slope, inertia = field(y)
        move = jax.lax.stop_gradient(self.invert(self.dt * slope))

        # The equation is M move = dt (f + A ahead), where `ahead` is the way from the point at
        # which f is taken to the end of the step.
        ahead = move
        if differentiates_after_move:
            slope, inertia = field(y + move)
            ahead = self.invert(jax.lax.stop_gradient(self.dt * slope - inertia * move))

        # Iterative refinement on that equation. Each round makes one more order of derivative
        # exact. The correction itself stays 0.
        correction = jnp.zeros_like(move)
        for _ in range(_DERIVATIVE_ORDERS):
            impulse = self.dt * (slope + self.multiply(ahead + correction))
            residual = impulse - inertia * (move + correction)
            correction += _only_derivative(self.invert(residual))
        return move + correction


@jax.custom_jvp
def _only_derivative(x: Vector) -> Vector:
    """0, with the derivative of `x`. Without a derivative, the work on `x` is compiled away."""
    return jnp.where(False, x, 0)  # Under vmap, it must be batched as its derivative is.


@_only_derivative.defjvp
def _pass_derivative(primals: tuple[Vector], tangents: tuple[Vector]) -> tuple[Vector, Vector]:
    return _only_derivative(primals[0]), tangents[0]


def _extrapolated(changes: Float[Array, "counts variables"], fewest_substeps: int) -> Vector:
    """Richardson's extrapolation of the changes that rising numbers of substeps give.

    That is the value at 0 of the polynomial in 1 / substeps that passes through them.
    """
    counts = range(fewest_substeps, fewest_substeps + len(changes))

    def lagrange_weight(count: int) -> float:
        return math.prod(count / (count - other) for other in counts if other != count)

    # The weights are large and sum to 1, so they are applied to differences, which round less.
    weights = jnp.array([lagrange_weight(count) for count in counts])
    finest = changes[-1]
    return finest + jnp.sum(weights[:, None] * (changes - finest), axis=0)


def _full_jacobian(field: InertialField, y: Vector) -> ImplicitPart:
    """What a small model treats implicitly: its Jacobian at `y`."""
    jacobian, inertia = jax.jacfwd(field, has_aux=True)(y)

    def multiply(vector: Vector) -> Vector:
        return jnp.sum(jacobian * vector, axis=1)

    def inverse(dt: Scalar) -> Field:
        matrix = jnp.linalg.inv(jax.lax.stop_gradient(jnp.diag(inertia) - dt * jacobian))
        return lambda vector: jnp.sum(matrix * vector, axis=1)

    return ImplicitPart(multiply, inverse)


def implicit_friction(model: AbstractDampedModel, flat: Flat) -> ImplicitPart:
    """What a wide model treats implicitly: its friction, at a cost that is linear in its width."""
    arrays, static = eqx.partition(model, eqx.is_array)
    constant_model = eqx.combine(jax.lax.stop_gradient(arrays), static)

    def multiply(vector: Vector) -> Vector:
        return ravel(constant_model.coasting(flat.unravel(vector)))

    def inverse(dt: Scalar) -> Field:
        dt = jax.lax.stop_gradient(dt)
        return lambda vector: ravel(constant_model.coast(flat.unravel(vector), dt))

    return ImplicitPart(multiply, inverse)


def fastest_decay(model: AbstractModel, flat: Flat, level: Any) -> Scalar | None:
    """The fastest decay at `flat.y`, among those that `LinearlyImplicit` would treat implicitly.

    It is None for a wide model without friction, which that solver cannot help.
    """
    if flat.y.size <= MAX_DENSE_VARIABLES:
        return jnp.max(_decays(flat, flat.y, level), initial=0)
    return model.fastest_decay() if isinstance(model, AbstractDampedModel) else None


def nonlinear_decays(flat: Flat, level: Any) -> Vector:
    """For each variable of a small model, about its rate of decay if that varies, or else 0."""

    def decays_at(shift: Scalar) -> Vector:
        return _decays(flat, flat.y + shift, level)

    def highest_where_varying() -> Vector:
        decays = jax.vmap(decays_at)(jnp.array(_TRIAL_SHIFTS))
        highest = jnp.nanmax(decays, axis=0)
        return jnp.where(highest > jnp.nanmin(decays, axis=0), highest, 0)

    return constant(highest_where_varying)


def _decays(flat: Flat, y: Vector, level: Any) -> Vector:
    return -jnp.diag(jax.jacfwd(flat.slope)(y, level))
