"""Where the event-driven engine is working: along a row of synapses, or down a column."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from pcdyn.core.in_place import apart, get
from pcdyn.spiking.spike_list import Index
from pcdyn.spiking.wiring import Grouping, Wiring


class Place(NamedTuple):
    """Some neighbouring synapses, as indices into each kind of array.

    Attributes:
        shape: (width,) along a row, (window, 1) down a column, or () for one synapse.
        source: Their source, or down a column one for each.
        target: The first of their targets.
        synapse: Their corner among per-synapse variables.
        weight: Their corner among the weights.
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

    @classmethod
    def leaving(cls, wiring: Wiring, source: Index, k: Index) -> "Place":
        """The row at `k` in the span that `outgoing` gives."""
        return cls.of_row(wiring, _row(wiring.by_source, k), source)

    def at_synapse(self, array: Array) -> Array:
        return get(array, *self.synapse, shape=self.shape)

    def at_weight(self, array: Array) -> Array:
        return get(array, *self.weight, shape=self.shape)

    def at_source(self, array: Array) -> Array:
        return apart(_take, array, self.source) if self.source.ndim else get(array, self.source)

    def at_target(self, array: Array) -> Array:
        return get(array, self.target, shape=self.shape if len(self.shape) == 1 else ())

    def only(self, value: ArrayLike, otherwise: ArrayLike = 0) -> Array:
        """`value` at the synapses that are real."""
        return (
            jnp.asarray(value) if self.exists is None else jnp.where(self.exists, value, otherwise)
        )


def outgoing(wiring: Wiring, source: Index) -> tuple[Index, Index]:
    """The span of a source's rows."""
    return _span(wiring.by_source, source)


def incoming(
    wiring: Wiring, target: Index, one_by_one: bool = False
) -> tuple[Index, Callable[[Index], Place]]:
    """The number of windows that cover a target's synapses, and a function that gives each."""
    window = 1 if one_by_one else wiring.window
    block, lane = lax.div(target, jnp.int32(wiring.width)), lax.rem(target, jnp.int32(wiring.width))
    start, stop = _span(wiring.by_block, block)

    def place(k: Index) -> Place:
        if window == 1:
            row = _row(wiring.by_block, start + k)
            return Place.of(wiring, (), get(wiring.source, row), target, row, lane)
        first = start + k * window
        row = jnp.minimum(first, len(wiring.source) - window)
        sources = get(wiring.source, row, shape=(window,))[:, None]
        column = Place.of(wiring, (window, 1), sources, target, row, lane)
        if not wiring.ragged:
            return column
        rows = row + jnp.arange(window, dtype="int32")[:, None]
        return column._replace(exists=column.only((rows >= first) & (rows < stop), False))

    return lax.div(stop - start + window - 1, jnp.int32(window)), place


def _span(grouping: Grouping, group: Index) -> tuple[Index, Index]:
    return get(grouping.starts, group), get(grouping.starts, group + 1)


def _row(grouping: Grouping, k: Index) -> Index:
    return k if grouping.rows is None else get(grouping.rows, k)


def _take(array: Array, indices: Int[Array, "..."]) -> Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
