# pyright: reportIncompatibleMethodOverride=false
"""Solvers that wrap another, each to add one thing to its steps.

From the outside in, a run's solver is `CursorKeeping`, then any `ImpulseSolver`, then any
`DelaySolver`, then any `InterpolatedByStepping` or `noisy_control.PinnedToPath`, then in float32
`KahanSummed`.

In diffrax, a step returns a dictionary of *dense* information. The solver's `interpolation_cls` is
called with its items and the step's times, and gives the variables between those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from pcdyn.core.continuous.discontinuities import Cursor, Discontinuities
from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.continuous.history import Ring


class StepContext(NamedTuple):
    """What the equations need to know of the step that calls them. It is diffrax's `args`.

    Attributes:
        cursor: The next discontinuity.
        history: The past before the step, if the model has delays.
        origin: The variables at its start, if the solver works with their change since then.
        middle: The time halfway through it, if the model has delays.
    """

    cursor: Cursor
    history: Ring | None = None
    origin: Vector | None = None
    middle: Scalar | None = None

    def variables(self, y: Vector) -> Vector:
        """The model's variables, from the solver's."""
        return y if self.origin is None else self.origin + y


class StepResult(NamedTuple):
    """What the `step` of a diffrax solver returns."""

    y1: Vector
    error: Vector | None
    dense: dict[str, Any]
    state: Any
    result: diffrax.RESULTS


class Interpolant(diffrax.AbstractLocalInterpolation):
    """Any function of time as the interpolation of a step."""

    t0: Scalar
    t1: Scalar
    function: Callable[[Scalar], Vector]

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> Vector:
        """The value at `t0` or, as diffrax has it, the change from `t0` to `t1`."""
        return self.function(t0) if t1 is None else self.function(t1) - self.function(t0)


def innermost(solver: Any) -> Any:
    """The solver inside any wrappers."""
    while isinstance(solver, diffrax.AbstractWrappedSolver):
        solver = solver.solver
    return solver


class AbstractWrapper(diffrax.AbstractWrappedSolver):
    """A solver that is the one inside it, but for what a subclass changes."""

    inner: diffrax.AbstractSolver

    @property
    def term_structure(self) -> Any:
        return self.inner.term_structure

    @property
    def term_compatible_contr_kwargs(self) -> Any:
        return self.inner.term_compatible_contr_kwargs

    @property
    def interpolation_cls(self) -> Callable[..., Any]:
        return self.inner.interpolation_cls

    # diffrax looks through only one wrapper for the kind of solver, so this skips all of ours. It
    # then reads the two properties below from the outermost.
    @property
    def solver(self) -> diffrax.AbstractSolver:
        return self.inner.solver if isinstance(self.inner, AbstractWrapper) else self.inner

    @property
    def scan_kind(self) -> Any:
        return innermost(self).scan_kind

    @property
    def root_finder(self) -> Any:
        return innermost(self).root_finder

    def error_order(self, terms: diffrax.AbstractTerm) -> Any:
        return self.inner.error_order(terms)

    def init(self, terms: Any, t0: Scalar, t1: Scalar, y0: Vector, args: StepContext) -> Any:
        return self.inner.init(terms, t0, t1, y0, args)

    def func(self, terms: Any, t0: Scalar, y0: Vector, args: StepContext) -> Vector:
        return self.inner.func(terms, t0, y0, args)

    def inner_step(self, *arguments: Any) -> StepResult:
        """The `step` of the solver inside, with names for its results."""
        return StepResult(*self.inner.step(*arguments))


class CursorState(NamedTuple):
    """The next discontinuity, and the inner solver's state."""

    cursor: Cursor
    inner: Any


class CursorKeeping(AbstractWrapper):
    """Tells the equations which discontinuity is next, so that no stage reads the input beyond it.

    The controller has a cursor too, but diffrax shows a solver nothing of the controller's state.
    """

    discontinuities: Discontinuities

    def init(
        self, terms: Any, t0: Scalar, t1: Scalar, y0: Vector, args: StepContext
    ) -> CursorState:
        return CursorState(self.discontinuities.first, self.inner.init(terms, t0, t1, y0, args))

    @eqx.filter_jit  # diffrax would trace it several times.
    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        args: StepContext,
        solver_state: CursorState,
        made_jump: Any,
    ) -> StepResult:
        # diffrax passes the same `args` to every step, so its cursor is out of date.
        context = StepContext(solver_state.cursor)
        step = self.inner_step(terms, t0, t1, y0, context, solver_state.inner, made_jump)
        cursor = self.discontinuities.advance(solver_state.cursor, t1)
        return step._replace(state=CursorState(cursor, step.state))


class KahanState(NamedTuple):
    """What rounding has dropped from the variables, and the inner solver's state."""

    remainder: Vector
    inner: Any


class KahanSummed(AbstractWrapper):
    """Adds up the steps by Kahan's compensated sum, so that no variable is too slow to move.

    The inner solver works with the change since the step's start. What rounding drops when that is
    added to the variables is kept in the state, and the next step's change begins with it.

    Attributes:
        first_remainder: What rounding had dropped before the first step.
    """

    first_remainder: Vector

    @property
    def interpolation_cls(self) -> Callable[..., Interpolant]:
        def interpolant(t0: Scalar, t1: Scalar, origin: Vector, inner: Any) -> Interpolant:
            change = self.inner.interpolation_cls(t0=t0, t1=t1, **inner)
            return Interpolant(t0, t1, lambda t: origin + change.evaluate(t))

        return interpolant

    def init(self, terms: Any, t0: Scalar, t1: Scalar, y0: Vector, args: StepContext) -> KahanState:
        return KahanState(self.first_remainder, self.inner.init(terms, t0, t1, y0, args))

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        args: StepContext,
        solver_state: KahanState,
        made_jump: Any,
    ) -> StepResult:
        remainder, inner_state = solver_state
        context = args._replace(origin=y0)
        initial_change = remainder
        step = self.inner_step(terms, t0, t1, initial_change, context, inner_state, made_jump)

        change = step.y1
        y1 = y0 + change
        # This is 0 but for rounding, so it has no derivative worth computing.
        remainder = jax.lax.stop_gradient(change - (y1 - y0))
        dense = {"origin": y0, "inner": step.dense}
        return step._replace(y1=y1, dense=dense, state=KahanState(remainder, step.state))


def compensated(
    solver: diffrax.AbstractSolver, y: Vector, remainder: Vector | None = None
) -> diffrax.AbstractSolver:
    """The solver, `KahanSummed` unless `y` is float64, where no run has enough steps to need it."""
    if y.dtype == jnp.float64:
        return solver
    return KahanSummed(solver, jnp.zeros_like(y) if remainder is None else remainder)


class InterpolatedByStepping(AbstractWrapper):
    """Reaches a time inside a step by a shorter step from its start.

    A straight line would be too rough for delays, and would shrink the variance of noise.

    Attributes:
        terms: The equations for those shorter steps.
    """

    terms: diffrax.AbstractTerm

    @property
    def interpolation_cls(self) -> Callable[..., Interpolant]:
        def interpolant(
            t0: Scalar, t1: Scalar, y0: Vector, context: StepContext, state: Any
        ) -> Interpolant:
            def step_to(t: Scalar) -> Vector:
                made_jump = True  # The step then reuses no slope from the one before it.
                return self.inner_step(self.terms, t0, t, y0, context, state, made_jump).y1

            return Interpolant(t0, t1, step_to)

        return interpolant

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        args: StepContext,
        solver_state: Any,
        made_jump: Any,
    ) -> StepResult:
        step = self.inner_step(terms, t0, t1, y0, args, solver_state, made_jump)
        # All that `interpolation_cls` needs to take the step again, to an earlier end.
        dense = {"y0": y0, "context": args, "state": solver_state}
        return step._replace(dense=dense)
