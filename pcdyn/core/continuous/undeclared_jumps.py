"""Finds a jump in a user's function of time that is not among its edges.

The derivative of the function shows nothing of such a jump, so a model that reads it would miss the
impulse. The search takes the interval whose change the slopes at its ends explain least, and keeps
halving that. Only a jump survives down to the resolution of the clock.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pcdyn.core.continuous.discontinuities import just_before
from pcdyn.core.continuous.flat import Scalar
from pcdyn.core.derivatives import constant
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model_input import differentiated, differentiated_parts, edge_margin, users_terms

EVEN_TIMES = 1001
"""An input is checked at so many times, as often as a solver reads a bare function."""
TIMES_PER_BATCH = 64
"""It is read at so many at once, which bounds the memory."""

# So many halvings take any interval down to the resolution of float64.
_BISECTIONS = 56

Table = Float[Array, "terms values"]
"""A jet, with a row for each term."""


class _Interval(NamedTuple):
    start: Array
    end: Array


def undeclared_jumps(drive: AbstractInput, start: Scalar, end: Scalar) -> list[Fault]:
    """A fault for each of a user's functions whose derivatives a model reads."""
    return [
        _fault(differentiated(term, part.order), start, end)
        for part in differentiated_parts(drive)
        for term in users_terms(part)
    ]


def find_jump(signal: AbstractInput, start: Scalar, end: Scalar) -> tuple[Bool[Array, ""], Scalar]:
    """Whether any term of a jet but the highest jumps away from the signal's edges, and when."""

    def table_at(t: Scalar) -> Table:
        return jnp.stack([term.ravel() for term in signal(t).terms])

    return _search(table_at, _between_edges(signal.edges(), start, end), end - start)


def _fault(signal: AbstractInput, start: Scalar, end: Scalar) -> Fault:
    has_jump, time = constant(lambda: find_jump(signal, start, end))
    return Fault(
        has_jump,
        "The model reads the derivatives of an input that jumps or bends sharply at a time which "
        "is not among its edges",
        "Use a Step, or declare the time, as in Function(f, edges=[1.0]).",
        "t = {:g}",
        (time,),
        InputError,
    )


def _search(
    table_at: Callable[[Scalar], Table], intervals: _Interval, duration: Scalar
) -> tuple[Bool[Array, ""], Scalar]:
    """Whether any term but the highest jumps within any of these stacked intervals, and when."""
    sizes = _sizes(table_at, intervals.end, duration)[:-1, None]

    def unexplained(interval: _Interval) -> Scalar:
        """How far the trapezium rule misses the change in any term, as a share of its size."""
        first, last = map(table_at, interval)
        explained = (interval.end - interval.start) * (first[1:] + last[1:]) / 2
        miss = abs(last[:-1] - first[:-1] - explained) / sizes
        counts = jnp.isfinite(miss) & (interval.end > interval.start)
        return jnp.max(miss, where=counts, initial=0)

    def worse_half(interval: _Interval, _: None) -> tuple[_Interval, Scalar]:
        middle = (interval.start + interval.end) / 2
        first = _Interval(interval.start, middle)
        second = _Interval(middle, interval.end)
        is_first = unexplained(first) > unexplained(second)
        return jax.tree.map(lambda a, b: jnp.where(is_first, a, b), first, second), middle

    worst = jax.lax.map(unexplained, intervals, batch_size=TIMES_PER_BATCH).argmax()
    interval = _Interval(intervals.start[worst], intervals.end[worst])
    interval, middles = jax.lax.scan(worse_half, interval, length=_BISECTIONS)

    # A steep rise may lie between the even times. Its derivatives, and so their rounding, are then
    # far larger than those times showed.
    sizes_seen = jnp.maximum(sizes, _sizes(table_at, middles, duration)[:-1, None])

    # Where the function is only steep, its slopes bound its change over a few ticks of the clock.
    first, last = map(table_at, interval)
    span = interval.end - interval.start + edge_margin(interval.end)
    bound = span * jnp.maximum(abs(first[1:]), abs(last[1:]))
    excess = (abs(last[:-1] - first[:-1]) - bound) / sizes_seen
    beyond_rounding = jnp.sqrt(jnp.finfo(excess.dtype).eps)
    return (interval.end > interval.start) & (excess > beyond_rounding).any(), interval.end


def _sizes(
    table_at: Callable[[Scalar], Table], times: Array, duration: Scalar
) -> Float[Array, " terms"]:
    """The largest size of each term at these times."""

    def sizes_at(t: Scalar) -> Array:
        table = table_at(t)
        return jnp.max(abs(table), axis=1, where=jnp.isfinite(table), initial=0)

    value, *derivatives = jax.lax.map(sizes_at, times, batch_size=TIMES_PER_BATCH).max(axis=0)
    # A derivative may be nothing but rounding, so it has a floor from the term before it.
    sizes = [value]
    for size in derivatives:
        sizes.append(jnp.maximum(size, sizes[-1] / duration))
    return jnp.stack(sizes)


def _between_edges(edges: Array, start: Scalar, end: Scalar) -> _Interval:
    """Short intervals that cover a run and cross none of these edges, stacked."""
    edges = edges.astype(start.dtype)
    # A function may jump at the very start, so the first interval begins just before that.
    even = jnp.linspace(start, end, EVEN_TIMES).at[0].add(-edge_margin(start))
    times = jnp.sort(jnp.append(even, jnp.clip(edges, even[0], end)))

    # An interval that ends on an edge would read the value after it.
    ends = jnp.where(jnp.isin(times, edges, method="binary_search"), just_before(times), times)
    return _Interval(times[:-1], ends[1:])
