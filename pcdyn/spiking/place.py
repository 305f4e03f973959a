"""Where the event-driven engine is working: along a row of synapses, or down a column."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from pcdyn.core.in_place import get
from pcdyn.spiking.spike_list import Index
from pcdyn.spiking.wiring import RAGGED_WINDOW, Grouping, Wiring


class Place(NamedTuple):
    """Some neighbouring synapses, as indices into each kind of array.

    Attributes:
        shape: (width,) along a row, (window, 1) down a column, or () for one synapse.
        source: Their source, or one for each.
        target: The first of their targets, or one for each.
        synapse: Their corner among per-synapse variables, or their rows and their lane.
        weight: The same among the weights.
        exists: Which of them are real, or None if all are.
    """

    shape: tuple[int, ...]
    source: Int[Array, "..."]
    target: Index
    synapse: tuple[Index, Index]
    weight: tuple[Index, Index]
    exists: Bool[Array, "..."] | None

    @classmethod
    def of(
        cls, wiring: Wiring, shape: tuple[int, ...], source: Array, target: Index, *corner: Index
    ) -> "Place":
        row, lane = corner
        weight_row = row if wiring.kernel_row is None else get(wiring.kernel_row, row)
        present = wiring.synapses.present
        exists = None if present is None else get(present, row, lane, shape=shape)
        return cls(shape, source, target, (row, lane), (weight_row, lane), exists)

    @classmethod
    def of_row(cls, wiring: Wiring, row: Index, source: Index) -> "Place":
        shape = () if wiring.width == 1 else (wiring.width,)
        first = get(wiring.block, row) * wiring.width
        return cls.of(wiring, shape, source, first, row, jnp.int32(0))

    def at_synapse(self, array: Array) -> Array:
        return get(array, *self.synapse, shape=self.shape)

    def at_weight(self, array: Array) -> Array:
        return get(array, *self.weight, shape=self.shape)

    def at_source(self, array: Array) -> Array:
        return get(array, self.source)

    def at_target(self, array: Array) -> Array:
        return get(array, self.target, shape=self.shape if len(self.shape) == 1 else ())

    def only(self, value: ArrayLike, otherwise: ArrayLike = 0) -> Array:
        """`value` at the synapses that are real."""
        return (
            jnp.asarray(value) if self.exists is None else jnp.where(self.exists, value, otherwise)
        )


Places = tuple[Index, Index, Callable[[Index], Place]]
"""The start and the stop of a loop, and the place for each of its indices."""


def outgoing(wiring: Wiring, source: Index, one_by_one: bool = False) -> Places:
    """The places that cover a source's synapses: rows, or windows of rows if those are narrow."""
    grouping = wiring.by_source
    if one_by_one or wiring.width > 1 or wiring.kernel_row is not None:
        return *_span(grouping, source), lambda k: Place.of_row(wiring, _row(grouping, k), source)

    def place(k: Index, shape: tuple[int, ...]) -> Place:
        row = _row(grouping, k, shape)
        targets = _down(wiring.block, row, shape)
        return Place.of(wiring, shape, source, targets, row, jnp.int32(0))

    return _windows(grouping, source, min(RAGGED_WINDOW, len(wiring.source)), True, place)


def incoming(wiring: Wiring, target: Index, one_by_one: bool = False) -> Places:
    """The places that cover a target's synapses: windows down a column."""
    grouping, width = wiring.by_block, jnp.int32(wiring.width)
    block, lane = lax.div(target, width), lax.rem(target, width)

    def place(k: Index, shape: tuple[int, ...]) -> Place:
        sources = _down(wiring.source_by_block, k, shape)
        return Place.of(wiring, shape, sources, target, _row(grouping, k, shape), lane)

    if one_by_one or wiring.window == 1:
        return *_span(grouping, block), lambda k: place(k, ())
    return _windows(grouping, block, wiring.window, wiring.ragged, place)


def _windows(
    grouping: Grouping, group: Index, window: int, ragged: bool, place: Callable[..., Place]
) -> Places:
    """Cover a group's rows with windows. If `ragged`, the last may overhang, and is masked."""
    start, stop = _span(grouping, group)
    last = get(grouping.starts, len(grouping.starts) - 1) - window

    def nth(k: Index) -> Place:
        wanted = start + k * window
        first = jnp.minimum(wanted, last)
        column = place(first, (window, 1))
        if not ragged:
            return column
        covered = first + jnp.arange(window, dtype="int32")[:, None]
        return column._replace(exists=column.only((covered >= wanted) & (covered < stop), False))

    return jnp.int32(0), lax.div(stop - start + window - 1, jnp.int32(window)), nth


def _down(table: Int[Array, " rows"], row: Array, shape: tuple[int, ...]) -> Int[Array, "..."]:
    """A table's entries for a window of rows, given as its first row or as a column of them."""
    return get(table, row, shape=shape[:1]).reshape(shape)


def _span(grouping: Grouping, group: Index) -> tuple[Index, Index]:
    return get(grouping.starts, group), get(grouping.starts, group + 1)


def _row(grouping: Grouping, k: Index, shape: tuple[int, ...] = ()) -> Int[Array, "..."]:
    """The rows from `k` on: the first if they are stored in this order, and otherwise all."""
    return k if grouping.rows is None else _down(grouping.rows, k, shape)
