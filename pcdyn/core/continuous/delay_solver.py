# pyright: reportIncompatibleMethodOverride=false
"""The solver wrapper that remembers each step, for the delays of later steps to read."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.continuous.algebraic import Algebraic
from pcdyn.core.continuous.delays import Delays
from pcdyn.core.continuous.discontinuities import PRESENT_INPUT, Cursor, Discontinuities
from pcdyn.core.continuous.flat import Scalar, Vector, ravel
from pcdyn.core.continuous.history import NODES, Ring
from pcdyn.core.continuous.wrappers import (
    AbstractWrapper,
    Interpolant,
    InterpolatedByStepping,
    StepContext,
    StepResult,
)
from pcdyn.core.model import Recalled

HISTORY_OVERFLOW = diffrax.RESULTS.max_steps_rejected
"""The result of a step that pushed out of the history something that will still be read.

diffrax has no result for this, so it borrows one that no solver here returns.
"""


class DelayState(NamedTuple):
    """The history so far, and the inner solver's state."""

    history: Ring
    inner: Any


class DelaySolver(AbstractWrapper):
    """Keeps a `History` of its steps, and gives it to the equations.

    What is observed at a sample may depend on the past, but diffrax shows a saved sample only the
    variables. So those are padded with room for the past, which is 0 between steps, and which the
    interpolation fills. The inner solver sees no padding, and neither do its `terms`, which are
    used in place of those that diffrax passes.

    Attributes:
        is_past_observed: Whether any recording depends on the past. If not, the room stays empty.
            If so, XLA copies the history at each step: diffrax's loop over the samples reads it,
            and nothing makes the write wait for that loop.
        algebraic: The variables that the inner solver holds still, if any.
    """

    terms: diffrax.AbstractTerm
    delays: Delays
    discontinuities: Discontinuities
    is_past_observed: bool
    algebraic: Algebraic | None

    @property
    def term_structure(self) -> Any:
        return diffrax.AbstractTerm

    @property
    def term_compatible_contr_kwargs(self) -> Any:
        return {}

    @property
    def interpolation_cls(self) -> Callable[..., Interpolant]:
        def interpolant(t0: Scalar, t1: Scalar, inner: Any, context: StepContext) -> Interpolant:
            def padded_with_past(t: Scalar) -> Vector:
                y = self.inner.interpolation_cls(t0=t0, t1=t1, **inner).evaluate(t)
                if not self.is_past_observed:
                    return self.delays.padded(y)
                past = self.delays.past(self.discontinuities, context, t, y, self.delays.drive(t))
                return jnp.append(y, ravel(past))

            return Interpolant(t0, t1, padded_with_past)

        return interpolant

    def init(self, terms: Any, t0: Scalar, t1: Scalar, y0: Vector, args: StepContext) -> DelayState:
        history = Ring.of(self.delays.first_history)
        context = StepContext(args.cursor, history)
        return DelayState(history, self.inner.init(self.terms, t0, t1, self.delays.flat.y, context))

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        args: StepContext,
        solver_state: DelayState,
        made_jump: Any,
    ) -> StepResult:
        delays = self.delays
        y0 = y0[: delays.flat.y.size]
        context = StepContext(args.cursor, solver_state.history, middle=(t0 + t1) / 2)
        step = self.inner_step(self.terms, t0, t1, y0, context, solver_state.inner, made_jump)

        times, ys = self._nodes(t0, t1, y0, step)
        levels = jax.vmap(self._level, (0, None))(times, args.cursor)
        if self.algebraic is not None:
            ys = jax.vmap(partial(self._settled, self.algebraic, context))(times, ys, levels)
            step = step._replace(y1=jnp.where(self.algebraic.mask, ys[-1], step.y1))
        values = jax.vmap(delays.memory.remembered)(ys, levels)
        history = solver_state.history.with_step(t0, t1, values, made_jump)
        has_overflowed = history.earliest > t1 - delays.times.max()

        return StepResult(
            y1=delays.padded(step.y1),
            error=None if step.error is None else delays.padded(step.error),
            dense={"inner": step.dense, "context": context},
            state=DelayState(history, step.state),
            result=diffrax.RESULTS.where(has_overflowed, HISTORY_OVERFLOW, step.result),
        )

    def _nodes(
        self, t0: Scalar, t1: Scalar, y0: Vector, step: StepResult
    ) -> tuple[Float[Array, " 5"], Float[Array, "5 variables"]]:
        """The times to remember of a step that was just taken, and the variables at those."""
        times = t0 + (t1 - t0) * jnp.asarray(NODES, y0.dtype)
        y1 = step.y1
        if self.delays.is_noisy:
            # Such a step keeps its place on its Brownian path, even if a derivative moves its ends.
            times = jax.lax.stop_gradient(times)
            y0 = step.dense["y0"]
            y1 = step.dense["y1"]

        inner = self.inner
        if isinstance(inner, InterpolatedByStepping):
            # Its own terms follow the samples, on whose spacing the past must not depend.
            inner = dataclasses.replace(inner, terms=self.terms)
        interpolant = inner.interpolation_cls(t0=t0, t1=t1, **step.dense)
        between = jax.vmap(interpolant.evaluate)(times[1:-1])
        return times, jnp.vstack([y0, between, y1])

    def _level(self, t: Scalar, cursor: Cursor) -> Any:
        """The input's level at a time within the step."""
        time, last_edge = self.discontinuities.position(PRESENT_INPUT, cursor, t)
        return self.delays.drive.between_edges(time, last_edge)

    def _settled(
        self, algebraic: Algebraic, context: StepContext, t: Scalar, y: Vector, level: Any
    ) -> Vector:
        past = self.delays.past(self.discontinuities, context, t, y, level)
        return algebraic.settled(y, Recalled(level, past))
