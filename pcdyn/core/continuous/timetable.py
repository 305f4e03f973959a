"""The edges of an input in order, for a solver to land on one after another."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.derivatives import is_differentiated

Cursor = Int[Array, ""]
Times = Float[Array, " times"]


class Window(NamedTuple):
    """What the terms know of a solver step.

    Attributes:
        cursor: The next edge.
        history: Any `History` before the step.
        origin: The variables at its start, if the solver works with their change since then.
    """

    cursor: Cursor
    history: Any = None
    origin: Vector | None = None

    def variables(self, y: Vector) -> Vector:
        """The model's variables, from the solver's."""
        return y if self.origin is None else self.origin + y


class Between(NamedTuple):
    """For each place in a timetable, the edges of one source on either side, on its own clock.

    Attributes:
        earliest: The last edge that has passed.
        latest: The last time before the next.
        edge: The number of the one that has passed, or -1.
    """

    earliest: Times
    latest: Times
    edge: Int[Array, " times"]


class Timetable(NamedTuple):
    """Sorted times at which steps end. The last is infinity.

    A step that ends on an edge carries its derivative. So where edges are differentiated, one at
    the start of the run, or tied with another, gets a step of no length to itself.

    Attributes:
        times: The edges, each as late as it acts.
        following: The next to land on after each.
        first: The first to land on.
        sources: Where each source of edges stands at each.
    """

    times: Times
    following: Int[Array, " times"]
    first: Cursor
    sources: list[Between]

    @classmethod
    def of(cls, sources: Sequence[tuple[Times, Any]], stops: Times, start: Scalar) -> "Timetable":
        """From sources of edges, each with the lag after which they act, and any other stops."""
        listed = [edges + lag for edges, lag in sources]
        listed = jnp.concatenate([*listed, stops, jnp.array([jnp.inf])]).astype(start.dtype)
        order, each = jnp.argsort(jax.lax.stop_gradient(listed)), is_differentiated(listed)
        times, index = listed[order], jnp.arange(listed.size)
        distinct = each | (times != jnp.roll(times, 1))
        following = jax.lax.cummin(jnp.where(distinct, index, index[-1]), reverse=True)
        first = jnp.sum(jnp.where(each, times < start, times <= start))
        offsets = accumulate((edges.size for edges, _ in sources), initial=0)
        sides = [_between(x, order - n) for (x, _), n in zip(sources, offsets, strict=False)]
        return cls(times, jnp.roll(following, -1), first, sides)

    def after(self, cursor: Cursor, t: Scalar) -> Cursor:
        """The next edge, once a step towards the edge at `cursor` has reached `t`."""
        return jnp.where(self.times[cursor] <= t, self.following[cursor], cursor)

    def inside(self, source: int, cursor: Cursor, t: Scalar) -> tuple[Scalar, Int[Array, ""]]:
        """`t` on a source's clock, kept between its edges, and the one that has passed.

        A stage that read the level beyond an edge would cut any solver to first order.
        """
        earliest, latest, edge = (x[cursor] for x in self.sources[source])
        return t + jax.lax.stop_gradient(jnp.maximum(jnp.minimum(t, latest), earliest) - t), edge


def _between(edges: Times, numbers: Int[Array, " times"]) -> Between:
    """`numbers` gives, for each place, the number of the edge there if it is one of these."""
    edges = jnp.append(jax.lax.stop_gradient(edges), jnp.inf).astype(float)
    is_own, index = (numbers >= 0) & (numbers < edges.size - 1), jnp.arange(numbers.size)
    own = edges[jnp.where(is_own, numbers, -1)]
    passed = jnp.append(-1, jax.lax.cummax(jnp.where(is_own, index, -1))[:-1])
    coming = jax.lax.cummin(own, reverse=True)
    earliest = jnp.where(passed < 0, -jnp.inf, own[passed])
    return Between(earliest, just_before(coming), jnp.where(passed < 0, -1, numbers[passed]))


def just_before(times: Times) -> Times:
    """The nearest earlier times that the clock can hold."""
    limits = jnp.finfo(times.dtype)
    margin = 0.6 * limits.eps * jnp.minimum(abs(times), limits.max)
    return times - jnp.maximum(margin, limits.tiny)
