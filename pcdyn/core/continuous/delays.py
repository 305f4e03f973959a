# pyright: reportIncompatibleMethodOverride=false
"""Delay equations, which diffrax lacks, by the method of steps.

No step is longer than the shortest lag, so all that it reads is already in the `History`. The input
is remembered there too, for the signals that a later run will find in flight.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from pcdyn.core.continuous.branching import where_tree
from pcdyn.core.continuous.discontinuities import (
    PRESENT_INPUT,
    Cursor,
    Discontinuities,
    EdgeSource,
    Times,
    just_before,
)
from pcdyn.core.continuous.flat import Flat, Scalar, Vector, ravel
from pcdyn.core.continuous.history import NODES, History, Moment, default_capacity
from pcdyn.core.continuous.wrappers import (
    AbstractWrapper,
    Interpolant,
    InterpolatedByStepping,
    StepContext,
    StepResult,
)
from pcdyn.core.derivatives import is_differentiated
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput, Constant, is_term
from pcdyn.core.model import Lag, instantly
from pcdyn.core.paths import leaves_by_path

Past = dict[str, tuple[dict[str, Array], Any]]
"""For each lag by name, the variables that it reads by path, and the input's level or None."""

HISTORY_OVERFLOW = diffrax.RESULTS.max_steps_rejected
"""The result of a step that pushed out of the history something that will still be read.

diffrax has no result for this, so it borrows one that no solver here returns.
"""

# The start of the step that stands for all time before a run. Infinity would give NaN in its share.
_LONG_AGO = -1e30
# With more kinks than this, steps end only on those of the start. The error control finds the rest.
_MAX_KINKS = 4096
# A fixed step may exceed the shortest delay by this share, which is rounding.
_STEP_MARGIN = 1e-6


class Delays:
    """What a run remembers for a model's lags, and how it reads that back.

    What is remembered of one time is a vector: the variables that any lag reads, and then the
    input's level if any lag reads that.

    Args:
        lags: The model's lags, by name.
        flat: Its first variables.
        drive: Its input.
        start: The start of the run.
        earlier_history: The fields of the `History` that an earlier run left, if any.
        capacity: The least number of steps to remember, or None for the default.
        is_noisy: Whether the steps are those of a `PinnedToPath` solver.

    Attributes:
        times: The length of each lag.
        first_history: The past at the start of the run.
    """

    def __init__(
        self,
        lags: Mapping[str, Lag],
        flat: Flat,
        drive: AbstractInput,
        start: Scalar,
        earlier_history: Mapping[str, Array] | None,
        capacity: int | None,
        is_noisy: bool,
    ) -> None:
        self.lags = lags
        self.flat = flat
        self.drive = drive
        self.start = start
        self.is_noisy = is_noisy
        self.is_continued = earlier_history is not None
        self.times = jnp.stack([lag.time for lag in lags.values()])
        self._input_lags = [name for name, lag in lags.items() if lag.reads_input]

        # Where each variable is in what is remembered.
        variables = leaves_by_path(flat.unravel(flat.y))
        paths = dict.fromkeys(path for lag in lags.values() for path in lag.paths)
        self._shapes = {path: variables[path].shape for path in paths}
        self._columns: dict[str, slice] = {}
        column = 0
        for path in paths:
            self._columns[path] = slice(column, column + variables[path].size)
            column += variables[path].size

        first_level = drive(start)
        width = self.remembered(flat.y, first_level).size
        self._input_columns = slice(column, width)
        _, self._unravel_level = ravel_pytree(first_level)
        self._flat_past, self._unravel_past = ravel_pytree(self._as_present(flat.y, first_level))

        capacity = capacity or default_capacity(width)
        if earlier_history is None:
            history = self._history_before_start(capacity)
        else:
            history = _checked_history(earlier_history, width)
        self.first_history = history.grown_to(capacity)

    @property
    def shortest(self) -> Scalar:
        """The shortest lag above 0."""
        return jax.lax.stop_gradient(jnp.min(self.times, where=self.times > 0, initial=jnp.inf))

    def remembered(self, y: Vector, level: Any) -> Float[Array, " remembered"]:
        """What to remember of a time with these variables and this level of input."""
        variables = leaves_by_path(self.flat.unravel(y))
        read_variables = [variables[path] for path in self._columns]
        read_level = level if self._input_lags else None
        return ravel((read_variables, read_level)).astype(y.dtype)

    def past(
        self,
        discontinuities: Discontinuities,
        context: StepContext,
        t: Scalar,
        y: Vector,
        level: Any,
    ) -> Past:
        """What each lag reads at the time `t`, whose variables are `y` and whose input `level`."""
        history = context.history
        assert history is not None
        if self.is_noisy:  # Its times keep their derivatives only for the edges of a later run.
            starts, ends = jax.lax.stop_gradient((history.starts, history.ends))
            history = history._replace(starts=starts, ends=ends)

        present = self._as_present(y, level)
        past = {}
        for name, lag in self.lags.items():
            then = self._read_lag(name, t - lag.time, history, discontinuities, context.cursor)
            past[name] = where_tree(lag.time == 0, present[name], then)
        return past

    def _read_lag(
        self,
        name: str,
        time: Scalar,
        history: History,
        discontinuities: Discontinuities,
        cursor: Cursor,
    ) -> tuple[dict[str, Array], Any]:
        """The variables and the input that one lag reads at an earlier time."""
        lag = self.lags[name]
        if not lag.reads_input:
            return self._read_variables(history.at(time), lag), None

        source = PRESENT_INPUT + 1 + self._input_lags.index(name)  # As `edge_sources` lists them.
        time, last_edge = discontinuities.position(source, cursor, time)
        moment = history.at(time)
        # Within this run the input itself is at hand, and it is exact.
        before_run = self._unravel_level(moment.read(self._input_columns))
        within_run = self.drive.between_edges(time, last_edge)
        level = where_tree(time < self.start, before_run, within_run)
        return self._read_variables(moment, lag), level

    def _read_variables(self, moment: Moment, lag: Lag) -> dict[str, Array]:
        return {
            path: moment.read(self._columns[path]).reshape(self._shapes[path]) for path in lag.paths
        }

    def _as_present(self, y: Vector, level: Any) -> Past:
        """What each lag would read if its length were 0."""
        return instantly(self.lags, self.flat.unravel(y), level)

    def edge_sources(self, input_edges: Times) -> list[EdgeSource]:
        """The input's edges as each lag reads them, with those that an earlier run left in flight.

        The start of the run counts as an edge, since the input may have been another before it.
        """
        edges = jnp.append(input_edges, self.start)
        if self.is_continued:
            history = self.first_history
            edges = jnp.append(edges, jnp.where(history.jumps, history.starts, jnp.inf))
        return [EdgeSource(edges, self.lags[name].time) for name in self._input_lags]

    def kinks(self, input_edges: Times) -> Times:
        """When each lag reads the kinks that the input's edges leave in the variables."""
        edges = jnp.append(input_edges, self.start)
        delayed_edges = [edges + self.lags[name].time for name in self._input_lags]
        left_at = jnp.concatenate([edges, *delayed_edges])
        if left_at.size * self.times.size > _MAX_KINKS:
            left_at = self.start[None]
        return (left_at[:, None] + self.times).ravel()

    def padded(self, y: Vector) -> Vector:
        """The variables, followed by zeros in place of the past. See `DelaySolver`."""
        return jnp.append(y, jnp.zeros_like(self._flat_past))

    def unpadded(self, padded: Vector) -> tuple[Vector, Past]:
        """The variables and the past at a saved sample."""
        y, past = jnp.split(padded, [self.flat.y.size])
        return y, self._unravel_past(past)

    def faults(self, dt: Scalar | None) -> list[Fault]:
        """What cannot be run. `dt` is the longest fixed step, if the steps are fixed."""
        furthest_back = self.start - self.times.max()
        return [
            Fault(
                is_differentiated(self.times) & (self.times == 0),
                "A delay of 0 has no derivative",
                "Start from a delay above 0, or leave the delay out.",
                error=InputError,
            ),
            Fault(
                dt is not None and dt > self.shortest * (1 + _STEP_MARGIN),
                "dt is longer than the shortest delay",
                "Use a smaller dt, or leave it out.",
                error=InputError,
            ),
            Fault(
                self.is_continued & (self.first_history.starts[0] > furthest_back),
                "This state does not remember as far back as the model's delays reach",
                "Continue with the delays that it ran with, or from State(state.flow, clock=...).",
                error=InputError,
            ),
        ]

    def _history_before_start(self, capacity: int) -> History:
        """The past of a new run: the variables at their first values, and the input as it was.

        Each edge that a lag reaches starts a step, so a jump at the start, or just before it,
        arrives as late as any other. The oldest step is constant, and has lasted for ever.
        """
        start = jax.lax.stop_gradient(self.start)
        drive = _without_earlier_draws(self.drive, self.start)
        edges = drive.edges() if self._input_lags else jnp.zeros(0)
        edges = jax.lax.stop_gradient(edges).astype(start.dtype)

        # The number of steps cannot depend on values. Those that no edge needs repeat the oldest.
        is_reached = (edges < start) & (edges > start - self.times.max())
        reached = jnp.where(is_reached, edges, -jnp.inf)
        latest_first, _ = jax.lax.top_k(reached, min(edges.size, capacity))
        starts = jnp.maximum(jnp.append(_LONG_AGO, latest_first[::-1]), _LONG_AGO)
        starts_on_edge = starts > _LONG_AGO
        end_of_oldest = jnp.min(starts, where=starts_on_edge, initial=start)
        ends = jnp.where(starts_on_edge, jnp.append(starts[1:], start), end_of_oldest)

        # No node may read the input beyond its step's end. All those of the oldest are just before.
        nodes = starts[:, None] + (ends - starts)[:, None] * jnp.asarray(NODES, start.dtype)
        nodes = jnp.where(starts_on_edge[:, None], nodes, jnp.inf)
        nodes = jnp.minimum(nodes, just_before(ends)[:, None])

        # A function such as a square root has no value before the start, so it keeps its first.
        values_at = jax.vmap(jax.vmap(lambda t: self.remembered(self.flat.y, drive(t))))
        is_defined = jnp.isfinite(jax.lax.stop_gradient(values_at(nodes))).all(axis=-1)
        values = values_at(jnp.where(is_defined, nodes, start))
        return History(starts, ends, values, jumps=starts_on_edge)


class DelayState(NamedTuple):
    """The history so far, and the inner solver's state."""

    history: History
    inner: Any


class DelaySolver(AbstractWrapper):
    """Keeps a `History` of its steps, and gives it to the equations.

    What is observed at a sample may depend on the past, but diffrax shows a saved sample only the
    variables. So those are padded with room for the past, which is 0 between steps, and which the
    interpolation fills. The inner solver sees no padding, and neither do its `terms`, which are
    used in place of those that diffrax passes.
    """

    terms: diffrax.AbstractTerm
    delays: Delays
    discontinuities: Discontinuities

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
                past = self.delays.past(self.discontinuities, context, t, y, self.delays.drive(t))
                return jnp.append(y, ravel(past))

            return Interpolant(t0, t1, padded_with_past)

        return interpolant

    def init(self, terms: Any, t0: Scalar, t1: Scalar, y0: Vector, args: StepContext) -> DelayState:
        history = self.delays.first_history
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
        context = StepContext(args.cursor, solver_state.history)
        step = self.inner_step(self.terms, t0, t1, y0, context, solver_state.inner, made_jump)

        values = self._values_at_nodes(t0, t1, y0, step, args.cursor)
        history = solver_state.history.with_step(t0, t1, values, made_jump)
        has_overflowed = history.starts[0] > t1 - delays.times.max()

        return StepResult(
            y1=delays.padded(step.y1),
            error=None if step.error is None else delays.padded(step.error),
            dense={"inner": step.dense, "context": context},
            state=DelayState(history, step.state),
            result=diffrax.RESULTS.where(has_overflowed, HISTORY_OVERFLOW, step.result),
        )

    def _values_at_nodes(
        self, t0: Scalar, t1: Scalar, y0: Vector, step: StepResult, cursor: Cursor
    ) -> Float[Array, "5 remembered"]:
        """What to remember of a step that the inner solver has just taken."""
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

        def remembered(t: Scalar, y: Vector) -> Array:
            time, last_edge = self.discontinuities.position(PRESENT_INPUT, cursor, t)
            return self.delays.remembered(y, self.delays.drive.between_edges(time, last_edge))

        return jax.vmap(remembered)(times, jnp.vstack([y0, between, y1]))


def _checked_history(fields: Mapping[str, Array], width: int) -> History:
    """The history that a state holds, which must remember `width` numbers at each node."""
    if fields["values"].shape[2:] != (width,):
        raise InputError(
            "This state remembers other variables or inputs than the model's delays read. Pass "
            "the state of the same model, and inputs of the same shapes."
        )
    return History(**fields)


def _without_earlier_draws(drive: AbstractInput, start: Scalar) -> AbstractInput:
    """The input before a run. A random term begins with the run, and has its first value there."""

    def with_first_draw(term: Any) -> Any:
        return Constant(term(start)) if is_term(term) and term.is_random else term

    return jax.tree.map(with_first_draw, drive, is_leaf=is_term)
