"""The edges of an input in order, for a solver to land on one after another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pcdyn.core.continuous.flat import Scalar
from pcdyn.core.derivatives import is_differentiated
from pcdyn.core.inputs import AbstractInput

Cursor = Int[Array, ""]


class Window(NamedTuple):
    """One solver step, and which edge was the last to pass at its very start, or else -1."""

    start: Scalar
    end: Scalar
    edge: Int[Array, ""]

    def read(self, drive: AbstractInput, t: Scalar) -> Any:
        """The input at `t`, as seen from inside the step.

        A stage that read the level beyond an edge at either end would cut any solver to first
        order. So `t` moves inwards by a rounding unit, and keeps its derivative.
        """
        limits = jnp.finfo(t.dtype)
        first, last = (jnp.maximum(0.6 * limits.eps * abs(x), limits.tiny) for x in self[:2])
        moved = jnp.minimum(jnp.maximum(t, self.start + first), self.end - last)
        moved = jnp.where(self.edge < 0, moved, jnp.maximum(moved, self.start))
        return drive.between_edges(t + jax.lax.stop_gradient(moved - t), self.edge)


class Timetable(NamedTuple):
    """Sorted edges, which end with infinity.

    A step that ends on an edge carries its derivative. So where edges are differentiated, one at
    the start of the run, or tied with another, gets a step of no length to itself.

    Attributes:
        times: The edges.
        order: The place of each in the input's own list.
        following: The next edge to land on after each.
        first: The first to land on.
    """

    times: Float[Array, " edges"]
    order: Int[Array, " edges"]
    following: Int[Array, " edges"]
    first: Cursor

    @classmethod
    def of(cls, edges: Float[Array, " edges"], start: Scalar) -> "Timetable":
        edges = jnp.append(edges.astype(start.dtype), jnp.inf)
        order, each = jnp.argsort(jax.lax.stop_gradient(edges)), is_differentiated(edges)
        times, index = edges[order], jnp.arange(edges.size)
        distinct = each | (times != jnp.roll(times, 1))
        following = jax.lax.cummin(jnp.where(distinct, index, index[-1]), reverse=True)
        first = jnp.sum(jnp.where(each, times < start, times <= start))
        return cls(times, order, jnp.roll(following, -1), first)

    def after(self, cursor: Cursor, t: Scalar) -> Cursor:
        """The next edge, once a step towards the edge at `cursor` has reached `t`."""
        return jnp.where(self.times[cursor] <= t, self.following[cursor], cursor)

    def window(self, cursor: Cursor, t0: Scalar, t1: Scalar) -> Window:
        return Window(t0, t1, jnp.where(self.times[cursor - 1] == t0, self.order[cursor - 1], -1))
