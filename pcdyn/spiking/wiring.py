"""The one storage layout of synapses, a block-sparse matrix.

The targets are cut into *blocks* of `width` neighbours that hear much the same sources. A *row*
holds the synapses from one source onto one block, and has gaps where there are none.

    Connectivity       Blocks                     Width
    all to all         one                        all the targets
    receptive field    one for each position      the features at a position
    sparse graph       one for each target        1, so a row is a single synapse

Rows are stored by source if they are narrow, so that a spike reads memory in order, and by block
if they are wide, so that a target's synapses form a column.

Users never see rows. They see one flat array, with an entry for each synapse that exists.
"""

import dataclasses
import math
import zlib
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from pcdyn.core.errors import InputError
from pcdyn.spiking.layout import (
    Grouping,
    Layout,
    are_sorted_pairs,
    as_indices,
    equals_next_pair,
    index_type,
    sort_pairs,
)

MAX_SYNAPSES = 300_000_000

MIN_DENSE_SHARE = 0.25
"""A graph that joins this share of all pairs runs faster as whole rows with gaps."""


def check_synapses(count: float) -> None:
    """Refuse a projection that is too large, before building it."""
    if count > MAX_SYNAPSES:
        raise InputError(
            f"A projection may have {MAX_SYNAPSES:,} synapses, but this has about {count:,.0f}. "
            "Connect it more sparsely, or use smaller populations."
        )


class Wiring(eqx.Module):
    """Which synapses exist.

    The rows of one source that share a delay form a *group*. With one delay, a group is just a
    source. With several, source i has group i × `lags` + k for the k-th delay, so that a spike that
    arrives after that delay finds its synapses together.

    Attributes:
        block: The block of each row.
        by_source: The rows of each group.
        synapses: The layout of per-synapse variables.
        n_blocks: The number of blocks.
        lags: The number of different delays.
        is_scattered: Whether each row is one synapse, in the order of sources and then targets.
        is_one_to_one: Whether, moreover, each source reaches just the target of its own number.
        kernel_row: With shared kernels, the row of weights that each row uses.
        kernels: The layout of the weights, if kernels are shared.
        kernel_shape: A receptive field's (height, width, channels).
        delay_checksum: With several delays, a checksum of which synapse has which.
        by_block: The rows of each block. Only rules and weighted sums need this. `indexed` adds it.
        source_by_block: The group of each row, in that order.
    """

    block: Int[Array, " rows"]
    by_source: Grouping
    synapses: Layout
    n_blocks: int = eqx.field(static=True)
    lags: int = eqx.field(static=True)
    is_scattered: bool = eqx.field(static=True)
    is_one_to_one: bool = eqx.field(static=True)
    kernel_row: Int[Array, " rows"] | None
    kernels: Layout | None
    kernel_shape: tuple[int, ...] | None = eqx.field(static=True)
    delay_checksum: UInt32[Array, ""] | None = None
    by_block: Grouping | None = None
    source_by_block: Int[Array, " rows"] | None = None

    @classmethod
    def build(
        cls,
        source: np.ndarray,
        block: np.ndarray,
        sizes: tuple[int, int],
        width: int,
        position: np.ndarray | None = None,
        kernel_row: np.ndarray | None = None,
        kernel_shape: tuple[int, ...] | None = None,
        lags: int = 1,
    ) -> "Wiring":
        """The wiring of some rows, which are stored in the order given.

        Args:
            source: The source of each row or, with several delays, its group.
            block: The block of each row.
            sizes: The numbers of sources and of targets.
            width: The number of targets in a block.
            position: The place of each synapse among the rows. By default they fill them in order.
            kernel_row: With shared kernels, the row of weights that each row uses.
            kernel_shape: A receptive field's (height, width, channels).
            lags: The number of different delays.
        """
        n_sources, n_targets = sizes
        n_rows = len(source)
        if n_rows == 0 or (position is not None and len(position) == 0):
            raise InputError("It has no synapses. Connect it more densely, or leave it out.")

        synapses = Layout.of((n_rows, width), position)
        kernels = None
        if kernel_row is not None and kernel_shape is not None:
            kernels = _kernel_layout(synapses, kernel_row, kernel_shape)

        is_scattered = width == 1 and kernels is None and are_sorted_pairs(source, block)
        is_one_to_one = is_scattered and lags == 1 and _is_diagonal(source, block, sizes)

        n_blocks = n_targets // width
        block = block.astype(index_type(n_blocks), copy=False)
        by_source = Grouping.of(source.astype("int32", copy=False), n_sources * lags)
        return cls(
            block=jax.device_put(block),
            by_source=by_source,
            synapses=synapses,
            n_blocks=n_blocks,
            lags=lags,
            is_scattered=is_scattered,
            is_one_to_one=is_one_to_one,
            kernel_row=None if kernel_row is None else as_indices(kernel_row),
            kernels=kernels,
            kernel_shape=kernel_shape,
            delay_checksum=_checksum(by_source.starts, block) if lags > 1 else None,
        )

    @classmethod
    def of_pairs(
        cls, sources: np.ndarray, targets: np.ndarray, sizes: tuple[int, int], lags: int = 1
    ) -> "Wiring":
        """The wiring of a list of synapses, whose weights keep its order. Pairs may repeat.

        With several delays, `sources` holds the group of each synapse.
        """
        n_sources, n_targets = sizes
        targets = targets.astype(index_type(n_targets), copy=False)
        sources, targets, position = sort_pairs(sources, targets, (n_sources * lags, n_targets))

        is_dense = len(sources) >= MIN_DENSE_SHARE * n_sources * n_targets
        wants_whole_rows = is_dense and lags == 1 and n_targets > 1
        # A whole row has one place for each target, and so no room for a repeated pair.
        if not wants_whole_rows or equals_next_pair(sources, targets).any():
            return cls.build(sources, targets, sizes, width=1, position=position, lags=lags)

        source_of_row, row_of_pair = np.unique(sources, return_inverse=True)
        places = row_of_pair * n_targets + targets
        if position is not None:
            places = places[position]  # Back into the order of the list.
        one_block = np.zeros_like(source_of_row)
        return cls.build(source_of_row, one_block, sizes, width=n_targets, position=places)

    def indexed(self) -> "Wiring":
        """A copy that can also find the synapses onto a target, as a rule must when it spikes."""
        if self.by_block is not None:
            return self

        by_block = Grouping.of(np.asarray(self.block), self.n_blocks)
        sources = self.sources(np)
        if by_block.rows is not None:
            sources = sources[np.asarray(by_block.rows)]
        return dataclasses.replace(self, by_block=by_block, source_by_block=as_indices(sources))

    def stored_by_block(self, weights: Float[Array, " places"]) -> tuple["Wiring", Array]:
        """An `indexed` wiring of single synapses, with those onto each target side by side.

        It comes with its weights, and serves only to add them up at the targets.
        """
        assert self.by_block is not None
        order = self.by_block.rows
        if self.width > 1 or self.kernels is not None or order is None:
            return self, weights
        by_block = Grouping(self.by_block.starts, rows=None)
        return dataclasses.replace(self, block=self.block[order], by_block=by_block), weights[order]

    def in_stored_order(self, values: Array) -> tuple["Wiring", Array]:
        """A copy that numbers its synapses as they are stored, and their `values` in that order.

        That saves an index for each synapse, and a shuffle of the weights in each run. The rows
        must have no gaps.
        """
        position = self.synapses.position
        if position is None:
            return self, values

        synapse_at_place = np.empty_like(position)
        synapse_at_place[np.asarray(position)] = np.arange(len(position), dtype=position.dtype)
        renumbered = dataclasses.replace(self, synapses=Layout(self.synapses.shape))
        return renumbered, values[synapse_at_place]

    @property
    def weights(self) -> Layout:
        """The layout of the weights: one for each synapse, unless kernels are shared."""
        return self.synapses if self.kernels is None else self.kernels

    @property
    def width(self) -> int:
        """The number of targets in a block."""
        return self.synapses.shape[1]

    @property
    def n_groups(self) -> int:
        """The number of sources times the number of delays."""
        return len(self.by_source.starts) - 1

    @property
    def n_sources(self) -> int:
        return self.n_groups // self.lags

    @property
    def n_targets(self) -> int:
        return self.n_blocks * self.width

    @property
    def is_one_row_per_source(self) -> bool:
        """Whether row i is known to belong to group i, without reading any array."""
        # A group has at most one wide row in a block. Rows of one synapse may repeat.
        rows_are_distinct = self.n_blocks == 1 and self.width > 1
        is_stored_by_source = self.by_source.rows is None
        return rows_are_distinct and is_stored_by_source and len(self.block) == self.n_groups

    def sources(self, xp: ModuleType = jnp) -> Any:
        """The source of each row or, with several delays, its group, as an array of `xp`."""
        is_stored_by_block = self.by_block is not None and self.by_block.rows is None
        if is_stored_by_block and self.source_by_block is not None:
            return xp.asarray(self.source_by_block)
        return self.by_source.group_of_rows(len(self.block), xp)

    def fan_in(self) -> np.ndarray:
        """The number of synapses onto each target, or of weights in each shared kernel."""
        layout = self.weights
        present = np.broadcast_to(True if layout.present is None else layout.present, layout.shape)
        if self.kernels is not None:
            return present.sum(axis=0)

        counts = np.zeros((self.n_blocks, self.width), int)
        np.add.at(counts, np.asarray(self.block), present)
        return counts.ravel()

    def pairs(self, xp: ModuleType = jnp) -> tuple[Any, Any]:
        """The source and the target of each synapse, as arrays of `xp`: NumPy or `jax.numpy`."""
        source_at_place = xp.repeat(self.sources(xp) // self.lags, self.width)
        first_target = xp.asarray(self.block, "int32")[:, None] * self.width
        target_at_place = (first_target + xp.arange(self.width, dtype="int32")).ravel()
        return self.synapses.unpack(source_at_place), self.synapses.unpack(target_at_place)


class Rows:
    """Moves values between neurons and synapses, for code that visits every synapse at once.

    Attributes:
        source: The source of each row or, with several delays, its group.
        block: The block of each row.
    """

    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.source = wiring.sources()
        self.block = wiring.block.astype("int32")

    def spread(self, weight: Float[Array, " places"]) -> Float[Array, "rows width"]:
        """The weight of every synapse, repeating shared kernels."""
        weight_rows = weight.reshape(-1, self.wiring.width)
        if self.wiring.kernel_row is None:
            return weight_rows
        return weight_rows[self.wiring.kernel_row]

    def from_sources(self, values: Float[Array, " sources"]) -> Float[Array, "rows 1"]:
        """The value of each row's source."""
        if self.wiring.is_one_row_per_source:
            return values[:, None]
        return values[self.source][:, None]

    def from_targets(self, values: Float[Array, " targets"]) -> Float[Array, "#rows width"]:
        """The value of each synapse's target. A single block is left to broadcast over the rows."""
        blocks = values.reshape(-1, self.wiring.width)
        return blocks if len(blocks) == 1 else blocks[self.block]

    def sum_to_targets(self, values: Float[Array, "rows width"]) -> Float[Array, " targets"]:
        """The sum over each target's synapses."""
        if self.wiring.n_blocks == 1:
            return values.sum(axis=0)
        return jax.ops.segment_sum(values, self.block, self.wiring.n_blocks).ravel()

    def sum_to_sources(self, values: Float[Array, "rows width"]) -> Float[Array, " sources"]:
        """The sum over each source's synapses."""
        return jax.ops.segment_sum(values.sum(axis=1), self.source, self.wiring.n_groups)

    def as_matrix(self, weight: Float[Array, " places"]) -> Float[Array, "groups targets"]:
        """The weights as a dense matrix. Several synapses between one pair give their sum."""
        wiring = self.wiring
        weight_rows = self.spread(weight)
        if wiring.is_one_row_per_source:
            return weight_rows
        blocks = jnp.zeros((wiring.n_groups, wiring.n_blocks, wiring.width), weight.dtype)
        return blocks.at[self.source, self.block].add(weight_rows).reshape(wiring.n_groups, -1)


def _kernel_layout(
    synapses: Layout, kernel_row: np.ndarray, kernel_shape: tuple[int, ...]
) -> Layout:
    """The layout of shared weights, which has gaps for those that no synapse uses.

    It has a row for each entry of the window, and a column for each feature.
    """
    width = synapses.shape[1]
    is_used = np.zeros((math.prod(kernel_shape), width), bool)
    is_used[kernel_row] = True if synapses.present is None else synapses.present
    return Layout.of(is_used.shape, np.flatnonzero(is_used))


def _is_diagonal(sources: np.ndarray, targets: np.ndarray, sizes: tuple[int, int]) -> bool:
    """Whether the pairs are (0, 0), (1, 1) and so on, through both populations."""
    if not len(sources) == sizes[0] == sizes[1]:
        return False
    return np.array_equal(sources, targets) and np.array_equal(sources, np.arange(sizes[0]))


def _checksum(*arrays: Array | np.ndarray) -> UInt32[Array, ""]:
    """The CRC-32 of the arrays' bytes, one after the other."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return jax.device_put(np.uint32(checksum))
