"""The times that no step may cross, in order, for a solver to step to one after another.

These are the input's edges, those edges as each delay reads them, and the kinks that they leave
in the delayed variables. A solver loses its order in a step that has any of them inside.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pcdyn.core.continuous.flat import Scalar
from pcdyn.core.derivatives import is_differentiated

Times = Float[Array, " times"]

Cursor = Int[Array, ""]
"""The index, in `Discontinuities.times`, of the next one that a run will reach."""

PRESENT_INPUT = 0
"""The number of the source that is the input as it is read without a delay."""

_NO_EDGE = -1

# Taking off this many times eps × |t| rounds to the next float below t, in any part of a binade.
_ONE_FLOAT_DOWN = 0.6


class EdgeSource(NamedTuple):
    """One reading of the input: its edges, and the delay after which the model meets them."""

    edges: Times
    delay: Scalar | float


class InputPosition(NamedTuple):
    """Where to read an input, as the arguments of `AbstractInput.between_edges`."""

    time: Scalar
    last_edge: Int[Array, ""]


class SmoothIntervals(NamedTuple):
    """For each value of the cursor, the interval between two edges that one source is in.

    The times are those of the input itself, without the source's delay.

    Attributes:
        earliest: The last edge that has passed.
        latest: The last time before the next edge.
        last_edge: The index of `earliest` among the source's edges, or -1 before the first.
    """

    earliest: Times
    latest: Times
    last_edge: Int[Array, " times"]


class Discontinuities(NamedTuple):
    """Sorted times at which steps must end. The last is infinity.

    The derivative by an edge enters a run through the length of the step that ends on it. So where
    the times are differentiated, each needs a step of its own, even if that has no length, as for
    an edge at the start of the run or one that ties with another. Otherwise those are skipped.

    Attributes:
        times: When the model meets each.
        successors: For each, the index of the next to step to.
        first: The index of the first to step to.
        intervals: The smooth intervals, with a row for each source.
    """

    times: Times
    successors: Int[Array, " times"]
    first: Cursor
    intervals: SmoothIntervals

    @classmethod
    def of(cls, sources: Sequence[EdgeSource], kinks: Times, start: Scalar) -> "Discontinuities":
        """Merge the edges of all sources with any `kinks`, for a run from `start`."""
        delayed_edges = [source.edges + source.delay for source in sources]
        unsorted = jnp.concatenate([*delayed_edges, kinks, jnp.array([jnp.inf])])
        unsorted = unsorted.astype(start.dtype)
        order = jnp.argsort(jax.lax.stop_gradient(unsorted))
        times = unsorted[order]

        keeps_ties = is_differentiated(unsorted)
        index = jnp.arange(times.size)
        is_first_of_ties = times != jnp.roll(times, 1)
        next_first = jax.lax.cummin(jnp.where(is_first_of_ties, index, index[-1]), reverse=True)
        # Chosen last, or XLA would take seconds to work out the running minimum of a constant.
        at_or_after = jnp.where(keeps_ties, index, next_first)
        successors = jnp.roll(at_or_after, -1)
        has_passed = jnp.where(keeps_ties, times < start, times <= start)

        intervals = []
        offset = 0
        for source in sources:
            intervals.append(_smooth_intervals(source.edges, order - offset))
            offset += source.edges.size
        stacked = jax.tree.map(lambda *rows: jnp.stack(rows), *intervals)
        return cls(times, successors, jnp.sum(has_passed), stacked)

    def advance(self, cursor: Cursor, t: Scalar) -> Cursor:
        """The cursor after a step that ends at `t`."""
        return jnp.where(self.is_reached(cursor, t), self.successors[cursor], cursor)

    def is_reached(self, cursor: Cursor, t: Scalar) -> Array:
        """Whether a step that ends at `t` ends on the discontinuity at `cursor`."""
        return self.times[cursor] <= t

    def position(self, source: int | np.ndarray, cursor: Cursor, t: Array) -> InputPosition:
        """Where a source reads the input for the time `t`, kept within its smooth interval.

        A Runge-Kutta stage at the very end of a step would otherwise read the level beyond an edge,
        which cuts any solver to first order. The time keeps its derivative.

        `source` may be an array, with a time for each.
        """
        interval = jax.tree.map(lambda field: field[:, cursor][source], self.intervals)
        clipped = jnp.maximum(jnp.minimum(t, interval.latest), interval.earliest)
        time = t + jax.lax.stop_gradient(clipped - t)
        return InputPosition(time, interval.last_edge)


def _smooth_intervals(edges: Times, edge_indices: Int[Array, " times"]) -> SmoothIntervals:
    """The intervals of the source that has these `edges`.

    `edge_indices` has the index in `edges` of each sorted discontinuity. It is out of range for
    those of other sources.
    """
    is_own = (edge_indices >= 0) & (edge_indices < edges.size)
    edges_then_infinity = jnp.append(jax.lax.stop_gradient(edges), jnp.inf).astype(float)
    own_times = edges_then_infinity[jnp.where(is_own, edge_indices, -1)]
    next_edge = jax.lax.cummin(own_times, reverse=True)

    # The discontinuity at the cursor has not passed yet, so the running maximum is shifted by one.
    own_cursors = jnp.where(is_own, jnp.arange(edge_indices.size), _NO_EDGE)
    last_own_cursor = jnp.append(_NO_EDGE, jax.lax.cummax(own_cursors)[:-1])
    is_before_first = last_own_cursor < 0
    return SmoothIntervals(
        earliest=jnp.where(is_before_first, -jnp.inf, own_times[last_own_cursor]),
        latest=just_before(next_edge),
        last_edge=jnp.where(is_before_first, _NO_EDGE, edge_indices[last_own_cursor]),
    )


def just_before(times: Times) -> Times:
    """The nearest earlier times that the clock can hold. Infinity stays as it is."""
    limits = jnp.finfo(times.dtype)
    margin = _ONE_FLOAT_DOWN * limits.eps * jnp.minimum(abs(times), limits.max)
    return times - jnp.maximum(margin, limits.tiny)
