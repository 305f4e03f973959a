"""The default diffrax solver, and a wrapper that shows any solver one level of the input."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from pcdyn.core.continuous.flat import Field, Scalar, Span, Vector

# Each stage's weight in the fourth-degree term of Tsit5's interpolant (Tsitouras 2011).
_TSIT5_QUARTIC = np.array(
    [
        -1.0530884977290216,
        0.1017,
        2.490627285651253,
        -16.548102889244902,
        47.37952196281928,
        -34.87065786149661,
        2.5,
    ]
)


def inside(t: Scalar, span: Span) -> Scalar:
    """`t`, moved off either end of a step by one rounding unit, with its derivative kept."""
    limits = jnp.finfo(t.dtype)
    first, last = (jnp.maximum(0.6 * limits.eps * abs(end), limits.tiny) for end in span)
    moved = jnp.minimum(jnp.maximum(t, span[0] + first), span[1] - last)
    return t + jax.lax.stop_gradient(moved - t)


class WithinStep(diffrax.AbstractWrappedSolver):
    """Passes each step's span to the vector field as `args`.

    A step may start or end on an edge of the input. A stage that read the level beyond that edge
    would cut any solver to first order.
    """

    solver: diffrax.AbstractSolver
    term_structure: ClassVar = diffrax.ODETerm

    @property
    def interpolation_cls(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.solver.interpolation_cls

    # diffrax reads these two to set up an implicit solver, and a Runge-Kutta one for forward mode.
    @property
    def scan_kind(self) -> Any:
        return self.solver.scan_kind  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def root_finder(self) -> Any:
        return self.solver.root_finder  # pyright: ignore[reportAttributeAccessIssue]

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.solver.init(terms, t0, t1, y0, (t0, t1))

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        return self.solver.step(terms, t0, t1, y0, (t0, t1), solver_state, made_jump)

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return self.solver.func(terms, t0, y0, args)


class _Quartic(diffrax.AbstractLocalInterpolation):
    """The chord of a step, plus a bend that vanishes at both ends."""

    t0: Scalar
    t1: Scalar
    y0: Vector
    y1: Vector
    bend: tuple[Vector, Vector, Vector]

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Vector:
        if t1 is not None:
            return self.evaluate(t1) - self.evaluate(t0)
        share = (t0 - self.t0) / jnp.where(self.t1 > self.t0, self.t1 - self.t0, 1)
        a, b, c = self.bend
        bend = (1 - share) * (a + share * (b + (1 - share) * c))
        return self.y0 + share * (self.y1 - self.y0 + bend)


class Automatic(diffrax.AbstractAdaptiveSolver):
    """Tsit5, or extrapolated linearly implicit Euler steps where `stiff` is set at run time.

    The implicit steps interpolate only linearly, so they must land on every sample. Unrolling
    the explicit stages pays only in a native loop.
    """

    stiff: Bool[Array, ""] | bool = False
    resolvent: Callable[[Field, Vector], Callable[[Scalar], Field]] | None = None
    unroll: bool = False
    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = _Quartic

    def order(self, terms: Any) -> int:
        return 5

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Vector:
        return jnp.zeros_like(y0)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        def field(t: Scalar, y: Vector) -> Vector:
            return terms.vf(t, y, args)

        slope = jax.lax.cond(_any_in_batch(made_jump), lambda: field(t0, y0), lambda: solver_state)
        # An explicit step of a stiff model could overflow, and put NaN in the gradient.
        *step, slope = _tsit5(field, t0, jnp.where(self.stiff, 0, t1 - t0), y0, slope, self.unroll)
        if (resolvent := self.resolvent) is not None:

            @jax.checkpoint
            def implicit(step: list[Array]) -> list[Array]:
                change, error = _extrapolate(field, resolvent, t0, t1 - t0, y0)
                taken = (y0 + change, error, 0, 0, 0)
                return [jnp.where(self.stiff, *pair) for pair in zip(taken, step, strict=True)]

            step = jax.lax.cond(_any_in_batch(self.stiff), implicit, lambda step: step, step)
        y1, error, *bend = step
        return (
            y1,
            error,
            {"y0": y0, "y1": y1, "bend": tuple(bend)},
            slope,
            diffrax.RESULTS.successful,
        )

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)


def evaluations_per_step(
    solver: diffrax.AbstractSolver | None, stiff: bool, dtype: Any
) -> int | None:
    """How often a step evaluates the vector field, with a Jacobian as once. None if that varies."""
    if solver is None:
        return 6 + stiff * (1 + sum(range(_implicit_order(dtype) + 1)))
    if isinstance(solver, diffrax.AbstractERK):
        return solver.tableau.num_stages - solver.tableau.fsal  # pyright: ignore[reportAttributeAccessIssue]
    return 1 if isinstance(solver, diffrax.Euler) else None


def _implicit_order(dtype: Any) -> int:
    return 6 if dtype == jnp.float64 else 4  # Higher orders amplify float32's rounding.


def _tsit5(
    field: Callable[[Scalar, Vector], Vector],
    t: Scalar,
    dt: Scalar,
    y: Vector,
    slope: Vector,
    unroll: bool,
) -> tuple[Vector, ...]:
    """One step by diffrax's Tsit5 tableau: the result, its error, the bend and the last slope."""
    tableau = diffrax.Tsit5.tableau

    def weigh(weights: Any, slopes: list[Vector]) -> Vector:
        return dt * sum(w * k for w, k in zip(weights, slopes, strict=True))

    def stage(slopes: list[Vector], row: Any) -> tuple[list[Vector], None]:
        weights, share = row
        return [*slopes[1:], field(t + share * dt, y + weigh(weights, slopes))], None

    # Slopes enter a list of fixed length from the right, so each row is padded on the left.
    rows = np.array([np.pad(row, (7 - row.size, 0)) for row in tableau.a_lower], y.dtype)
    first = [jnp.zeros_like(y)] * 6 + [slope]
    slopes, _ = jax.lax.scan(stage, first, (rows, tableau.c.astype(y.dtype)), unroll=unroll)
    change, error, quartic = (
        weigh(weights.tolist(), slopes)
        for weights in (tableau.b_sol, tableau.b_error, _TSIT5_QUARTIC)
    )
    lead = dt * slope - change
    return y + change, error, lead, change - dt * slopes[-1] - lead, quartic, slopes[-1]


def _extrapolate(
    field: Callable[[Scalar, Vector], Vector],
    resolvent: Callable[[Field, Vector], Callable[[Scalar], Field]],
    t: Scalar,
    dt: Scalar,
    y: Vector,
) -> tuple[Vector, Vector]:
    """The change over one step, and its error, from 1, 2, … substeps extrapolated to infinity.

    The order holds for any approximation of the Jacobian.
    """
    order = _implicit_order(y.dtype)
    solve_for = resolvent(lambda y: field(t, y), y)

    def change_after(count: Scalar) -> Vector:
        h = dt / count
        solve = solve_for(h)

        def substep(change: Vector, index: Scalar) -> tuple[Vector, None]:
            def advance() -> Vector:
                return change + solve(h * field(t + (index + 1) * h, y + change))

            return jax.lax.cond(index < count, advance, lambda: change), None

        return jax.lax.scan(substep, jnp.zeros_like(y), jnp.arange(order, dtype=y.dtype))[0]

    changes = jax.lax.map(change_after, jnp.arange(1, order + 1, dtype=y.dtype))
    best, second = _limit(changes, range(1, order + 1)), _limit(changes[1:], range(2, order + 1))
    # An error that the next step damps does not accumulate, so it may be a hundred times larger.
    error = best - second
    return best, jnp.maximum(abs(solve_for(dt)(error)), abs(error) / 100)


def _limit(values: Array, counts: range) -> Vector:
    """The value at 0 of the polynomial in 1/count through `values`."""
    weights = [math.prod(j / (j - i) for i in counts if i != j) for j in counts]
    return values[-1] + sum(w * (x - values[-1]) for w, x in zip(weights, values, strict=True))


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """One flag for a whole `vmap`, under which a `cond` on the flag itself would run both arms."""
    return flag


@_any_in_batch.def_vmap
def _reduce_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(jnp.any(flags)), False
