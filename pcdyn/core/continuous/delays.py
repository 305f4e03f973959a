"""Delay equations, which diffrax lacks, by the method of steps.

No step is longer than the shortest lag, so all that it reads is already in the `History`. The input
is remembered there too, for the signals that a later run will find in flight.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from pcdyn.core.continuous.branching import where_tree
from pcdyn.core.continuous.discontinuities import (
    PRESENT_INPUT,
    Cursor,
    Discontinuities,
    EdgeSource,
    InputPosition,
    Times,
    just_before,
)
from pcdyn.core.continuous.flat import Flat, Scalar, Vector
from pcdyn.core.continuous.history import NODES, History, Moments, default_capacity
from pcdyn.core.continuous.memory import Memory
from pcdyn.core.continuous.wrappers import StepContext
from pcdyn.core.derivatives import is_differentiated
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.internals import used_arguments
from pcdyn.core.jets import held_still
from pcdyn.core.model import Lag, Recalled, instantly
from pcdyn.core.model_input import without_earlier_draws

Past = dict[str, tuple[dict[str, Array], Any]]
"""For each lag by name, the variables that it reads by path, and the input's level or None."""

# The start of the step that stands for all time before a run. Infinity would give NaN in its share.
_LONG_AGO = -1e30
# With more kinks than this, steps end only on those of the start. The error control finds the rest.
_MAX_KINKS = 4096
# A fixed step may exceed the shortest delay by this share, which is rounding.
_STEP_MARGIN = 1e-6
# Sums of times that should be equal lie within so many rounding units of the clock.
_KINK_WIDTH = 32
# Ties are moved apart by so many rounding units of the clock, or this share of its reading.
_TIE_BREAKING_UNITS = 8
_TIE_BREAKING_SHARE = 1e-11


class Delays:
    """What a run remembers for a model's lags, and how it reads that back.

    Args:
        lags: The model's lags, by name.
        flat: Its first variables.
        drive: Its input.
        start: The start of the run.
        end: Its end.
        earlier_history: The fields of the `History` that an earlier run left, if any.
        capacity: The least number of steps to remember, or None for the default.
        is_noisy: Whether the steps are those of a `PinnedToPath` solver.
        has_jumping_variables: Whether the model has kicks or algebraic variables.

    Attributes:
        times: The length of each lag.
        is_differentiated: Whether a derivative moves any time: a lag, an edge or the start.
        reading_times: How long ago each lag reads. That is its length, but see `_untied`.
        memory: What is remembered of each time.
        first_history: The past at the start of the run.
    """

    def __init__(
        self,
        lags: Mapping[str, Lag],
        flat: Flat,
        drive: AbstractInput,
        start: Scalar,
        end: Scalar,
        earlier_history: Mapping[str, Array] | None,
        capacity: int | None,
        is_noisy: bool,
        has_jumping_variables: bool,
    ) -> None:
        self.lags = lags
        self.flat = flat
        self.drive = drive
        self.start = start
        self.is_noisy = is_noisy
        self.is_continued = earlier_history is not None
        self.times = jnp.stack([lag.time for lag in lags.values()])

        all_times = jnp.concatenate([self.times, drive.edges(), start[None]])
        self.is_differentiated = is_differentiated(all_times)
        self.reading_times = self.times
        if has_jumping_variables:
            untied = _untied(self.times, clock=jnp.maximum(abs(start), abs(end)))
            self.reading_times = jnp.where(self.is_differentiated, untied, self.times)

        first_level = drive(start)
        self.memory = Memory(lags, flat, first_level)
        self._flat_past, self._unravel_past = ravel_pytree(
            instantly(lags, flat.unravel(flat.y), first_level)
        )

        # The places, among all lags, of those that are an `EdgeSource`. The time that such a lag
        # reads is kept between two edges.
        every_lag = np.arange(len(lags))
        self._source_lags = every_lag if has_jumping_variables else self.memory.input_lags

        width = self.memory.width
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

    def past(
        self,
        discontinuities: Discontinuities,
        context: StepContext,
        t: Scalar,
        y: Vector,
        level: Any,
    ) -> Past:
        """What each lag reads at the time `t`, whose variables are `y` and whose input `level`."""
        ring = context.history
        assert ring is not None
        if self.is_noisy:  # Its times keep their derivatives only for the edges of a later run.
            starts, ends = jax.lax.stop_gradient((ring.slots.starts, ring.slots.ends))
            ring = ring._replace(slots=ring.slots._replace(starts=starts, ends=ends))

        positions = self._positions(discontinuities, context.cursor, t)
        nearby = self._positions(discontinuities, context.cursor, self._inside_step(t, context))
        moments = ring.at(positions.time, nearby.time)
        variables = self.memory.variables(moments, y, is_instant=self.times == 0)
        levels = self._levels(moments, positions, level)
        return {name: (variables[name], levels.get(place)) for place, name in enumerate(self.lags)}

    def _inside_step(self, t: Scalar, context: StepContext) -> Scalar:
        """`t`, moved a little towards the middle of its step, for the choice of a past step.

        A derivative by a delay reads the slope of the past. Where a step ends on a kink, rounding
        would decide which side's slope its last stage gets. It might even get that of a step
        between two nearly equal discontinuities, which is too short to have one.
        """
        if context.middle is None:
            return t
        clock = jnp.maximum(abs(t), self.times.max())
        margin = _KINK_WIDTH * jnp.finfo(clock.dtype).eps * clock
        moved = t + jnp.clip(context.middle - t, -margin, margin)
        return jnp.where(self.is_differentiated, moved, t)

    def _positions(
        self, discontinuities: Discontinuities, cursor: Cursor, t: Scalar
    ) -> InputPosition:
        """The earlier time that each lag reads. Only an `EdgeSource` has a true `last_edge`."""
        # `edge_sources` come after the present input, which stands in for each of the other lags.
        sources = np.full(len(self.lags), PRESENT_INPUT)
        sources[self._source_lags] = PRESENT_INPUT + 1 + np.arange(self._source_lags.size)
        times = t - self.reading_times
        kept = discontinuities.position(sources, cursor, times)
        return kept._replace(time=jnp.where(sources == PRESENT_INPUT, times, kept.time))

    def _levels(self, moments: Moments, positions: InputPosition, present: Any) -> dict[int, Any]:
        """The input's level for each lag that reads it, by the lag's place."""
        places = self.memory.input_lags.tolist()
        if not places:
            return {}
        levels = {}
        for place, before_run in zip(places, self.memory.levels(moments), strict=True):
            time = positions.time[place]
            # Within this run the input itself is at hand, and it is exact.
            within_run = self.drive.between_edges(time, positions.last_edge[place])
            level = where_tree(time < self.start, before_run, within_run)
            levels[place] = where_tree(self.times[place] == 0, present, level)
        return levels

    def edges(self, input_edges: Times) -> Times:
        """The input's edges, and then those that an earlier run left in flight.

        The start of the run counts as an edge, since the input may have been another before it.
        """
        edges = jnp.append(input_edges, self.start)
        if self.is_continued:
            history = self.first_history
            edges = jnp.append(edges, jnp.where(history.jumps, history.starts, jnp.inf))
        return edges

    def edge_sources(self, input_edges: Times) -> list[EdgeSource]:
        """The `edges` as each lag reads them, for a model whose variables do not jump."""
        edges = self.edges(input_edges)
        return [EdgeSource(edges, self.times[place]) for place in self._source_lags]

    def kinks(self, input_edges: Times) -> Times:
        """When each lag reads the kinks that the input's edges leave in the variables."""
        edges = jnp.append(input_edges, self.start)
        delayed_edges = [edges + self.times[place] for place in self.memory.input_lags]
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

    def is_read_by(self, observe: Callable[[Vector, Recalled], Any]) -> bool:
        """Whether a function of the variables and the drive depends on the past."""

        def observed(past: Vector) -> Any:
            return observe(self.flat.y, Recalled(self.drive(self.start), self._unravel_past(past)))

        (uses_past,) = used_arguments(jax.make_jaxpr(observed)(self._flat_past).jaxpr)
        return uses_past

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
        drive = without_earlier_draws(self.drive, self.start)
        edges = drive.edges() if self.memory.input_lags.size else jnp.zeros(0)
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

        def remembered(t: Scalar, follows_input: Array) -> Array:
            level = drive(t)
            level = where_tree(follows_input, level, held_still(level))
            return self.memory.remembered(self.flat.y, level)

        def values_at(times: Array) -> Array:
            return jax.vmap(jax.vmap(remembered, in_axes=(0, None)))(times, starts_on_edge)

        # A function such as a square root has no value before the start, so it keeps its first.
        is_defined = jnp.isfinite(jax.lax.stop_gradient(values_at(nodes))).all(axis=-1)
        values = values_at(jnp.where(is_defined, nodes, start))
        return History(starts, ends, values, jumps=starts_on_edge)


def _untied(delays: Times, clock: Scalar) -> Times:
    """The delays, each shortened by next to nothing on a clock that reads up to `clock`.

    The history holds one jump for each time, so it cannot give two jumps that meet their separate
    derivatives. With round numbers they often would meet, as 0 + 5 × 0.1 does an onset at 0.5.
    """
    share = max(_TIE_BREAKING_UNITS * float(jnp.finfo(delays.dtype).eps), _TIE_BREAKING_SHARE)
    # Random factors are in no simple ratio, so no sum of some is a sum of others.
    factors = np.random.default_rng(0).uniform(1, 2, delays.size).astype(delays.dtype)
    return jnp.maximum(delays - share * factors * jax.lax.stop_gradient(clock), 0)


def _checked_history(fields: Mapping[str, Array], width: int) -> History:
    """The history that a state holds, which must remember `width` numbers at each node."""
    if fields["values"].shape[2:] != (width,):
        raise InputError(
            "This state remembers other variables or inputs than the model's delays read. Pass "
            "the state of the same model, and inputs of the same shapes."
        )
    return History(**fields)
