"""The one storage layout of synapses.

The targets are cut into *blocks* of `width` neighbours that hear much the same sources. A *row*
holds the synapses from one source onto one block. All-to-all wiring is a single block, a
receptive field has a block for each position, and a sparse graph has blocks of one. Rows are
stored by source if they are narrow, so that a spike reads memory in order, and by block if they
are wide, so that a target's synapses form a column.

Users never see rows. They see one flat array, with an entry for each synapse that exists.
"""

import dataclasses
import zlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from pcdyn.core.errors import InputError

MAX_SYNAPSES = 300_000_000


def check_synapses(count: float) -> None:
    """Refuse a projection that is too large, before building it."""
    if count > MAX_SYNAPSES:
        raise InputError(
            f"A projection may have {MAX_SYNAPSES:,} synapses, but this has about {count:,.0f}. "
            "Connect it more sparsely, or use smaller populations."
        )


class Layout(eqx.Module):
    """Where the entries of a flat array lie among rows.

    Attributes:
        shape: (rows, width).
        position: The place of each entry among the rows, or None if they fill the rows in order.
        present: Which places hold an entry, or None if all do.
    """

    shape: tuple[int, int] = eqx.field(static=True)
    position: Int[Array, " entries"] | None = None
    present: Bool[Array, "rows width"] | None = None

    @classmethod
    def of(cls, shape: tuple[int, int], position: np.ndarray | None) -> "Layout":
        """The layout that puts each entry at its `position`. No two may share one."""
        if position is None:
            return cls(shape)
        if len(position) == shape[0] * shape[1]:
            return cls(shape, None if _is_sorted(position) else _indices(position))
        present = np.zeros(shape, bool)
        present.flat[position] = True
        return cls(shape, _indices(position), jax.device_put(present))

    @property
    def places(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def size(self) -> int:
        return self.places if self.position is None else len(self.position)

    def pack(self, flat: Float[Array, " entries"]) -> Float[Array, " places"]:
        if self.position is None:
            return flat
        return jnp.zeros(self.places, flat.dtype).at[self.position].set(flat, unique_indices=True)

    def unpack(self, packed: Float[Array, "*batch places"]) -> Float[Array, "*batch entries"]:
        return packed if self.position is None else packed[..., self.position]


class Grouping(eqx.Module):
    """The rows of each source, or of each block.

    Attributes:
        starts: Group i runs from `starts[i]` up to the next start.
        rows: The row at each of those places, or None if the rows are stored in this order.
    """

    starts: Int[Array, " groups+1"]
    rows: Int[Array, " rows"] | None

    @classmethod
    def of(cls, owner: np.ndarray, count: int) -> "Grouping":
        rows = None if _is_sorted(owner) else owner.argsort(kind="stable")
        ordered = owner if rows is None else owner[rows]
        starts = np.append(ordered.searchsorted(np.arange(count, dtype=owner.dtype)), len(owner))
        return cls(_indices(starts), None if rows is None else _indices(rows))

    def owners(self, count: int, xp: Any = jnp) -> Int[Array, " rows"]:
        """The group of each of the `count` rows. `xp` may be NumPy."""
        groups, lengths = xp.arange(len(self.starts) - 1, dtype="int32"), xp.diff(self.starts)
        ordered = xp.repeat(groups, lengths, **{} if xp is np else {"total_repeat_length": count})
        return ordered if self.rows is None else ordered[xp.argsort(xp.asarray(self.rows))]


class Wiring(eqx.Module):
    """Which synapses exist.

    With several delays, source i stands for the `lags` groups of rows from i × lags on.

    Attributes:
        block: The block of each row.
        by_source: The rows of each source.
        synapses: The layout of per-synapse variables.
        n_blocks: The number of blocks.
        lags: The number of different delays.
        is_scattered: Whether each row is one synapse, in the order of sources and then targets.
        is_one_to_one: Whether, moreover, each source reaches just the target of its own number.
        kernel_row: With shared kernels, the row of weights that each row uses.
        kernels: The layout of the weights, if kernels are shared.
        kernel_shape: A receptive field's (height, width, channels).
        delay_checksum: With several delays, a checksum of which synapse has which.
        by_block: The rows of each block. Only rules need this, and `indexed` adds it.
        source_by_block: The source of each row in that order.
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
        """Index the rows between populations of the given `sizes`."""
        if len(source) == 0 or (position is not None and len(position) == 0):
            raise InputError("It has no synapses. Connect it more densely, or leave it out.")
        synapses, kernels = Layout.of((len(source), width), position), None
        if kernel_row is not None and kernel_shape is not None:
            used = np.zeros((int(np.prod(kernel_shape)), width), bool)
            used[kernel_row] = True if synapses.present is None else synapses.present
            kernels = Layout.of(used.shape, np.flatnonzero(used))
        is_scattered = width == 1 and kernels is None and _is_sorted(source, block)
        is_diagonal = is_scattered and len(source) == sizes[0] == sizes[1] and lags == 1
        n_blocks = sizes[1] // width
        block = block.astype(index_type(n_blocks), copy=False)
        by_source = Grouping.of(source.astype("int32", copy=False), sizes[0] * lags)
        return cls(
            block=jax.device_put(block),
            by_source=by_source,
            synapses=synapses,
            n_blocks=n_blocks,
            lags=lags,
            is_scattered=is_scattered,
            is_one_to_one=is_diagonal
            and bool(((source == block) & (source == np.arange(sizes[0]))).all()),
            kernel_row=None if kernel_row is None else _indices(kernel_row),
            kernels=kernels,
            kernel_shape=kernel_shape,
            delay_checksum=_checksum(by_source.starts, block) if lags > 1 else None,
        )

    @classmethod
    def of_pairs(
        cls, sources: np.ndarray, targets: np.ndarray, sizes: tuple[int, int], lags: int = 1
    ) -> "Wiring":
        """The wiring of a list of synapses, whose weights keep its order. Pairs may repeat."""
        position, targets = None, targets.astype(index_type(sizes[1]), copy=False)
        if not _is_sorted(sources, targets):
            sources, targets, position = _sorted(sources, targets, (sizes[0] * lags, sizes[1]))
        is_filled = 4 * len(sources) >= sizes[0] * sizes[1] and lags == 1 and sizes[1] > 1
        if not is_filled or repeated(sources, targets).any():
            return cls.build(sources, targets, sizes, 1, position, lags=lags)
        # A well-filled graph is faster as whole rows with gaps.
        rows, row = np.unique(sources, return_inverse=True)
        places = row * sizes[1] + targets
        return cls.build(
            rows, 0 * rows, sizes, sizes[1], places if position is None else places[position]
        )

    def indexed(self) -> "Wiring":
        """A copy that can also find the synapses onto a target."""
        if self.by_block is not None:
            return self
        by_block, sources = Grouping.of(np.asarray(self.block), self.n_blocks), self.sources(np)
        sources = sources if by_block.rows is None else sources[np.asarray(by_block.rows)]
        return dataclasses.replace(self, by_block=by_block, source_by_block=_indices(sources))

    def in_stored_order(self, values: Any) -> tuple["Wiring", Any]:
        """With rows of one synapse, a copy that numbers them as stored, and values to match.

        That saves an index for each, and a shuffle of the weights in each run.
        """
        if (position := self.synapses.position) is None:
            return self, values
        order = np.empty_like(position)
        order[np.asarray(position)] = np.arange(len(order), dtype=order.dtype)
        return dataclasses.replace(self, synapses=Layout(self.synapses.shape)), values[order]

    @property
    def weights(self) -> Layout:
        return self.synapses if self.kernels is None else self.kernels

    @property
    def width(self) -> int:
        return self.synapses.shape[1]

    @property
    def n_groups(self) -> int:
        return len(self.by_source.starts) - 1

    @property
    def n_sources(self) -> int:
        return self.n_groups // self.lags

    @property
    def n_targets(self) -> int:
        return self.n_blocks * self.width

    def sources(self, xp: Any = jnp) -> Any:
        """The source of each row."""
        if self.source_by_block is not None and self.by_block and self.by_block.rows is None:
            return xp.asarray(self.source_by_block)
        return self.by_source.owners(len(self.block), xp)

    def fan_in(self) -> np.ndarray:
        """The number of synapses onto each target, or of weights in each shared kernel."""
        present = self.weights.present
        present = np.broadcast_to(True if present is None else present, self.weights.shape)
        if self.kernels is not None:
            return present.sum(0)
        counts = np.zeros((self.n_blocks, self.width), int)
        np.add.at(counts, np.asarray(self.block), present)
        return counts.ravel()

    def pairs(self, xp: Any = jnp) -> tuple[Any, Any]:
        """The source and the target of each synapse."""
        sources = xp.repeat(self.sources(xp) // self.lags, self.width)
        firsts = xp.asarray(self.block, "int32")[:, None] * self.width
        targets = (firsts + xp.arange(self.width, dtype="int32")).ravel()
        return self.synapses.unpack(sources), self.synapses.unpack(targets)


class Rows:
    """A wiring as masked code uses it, with every synapse at once."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring = wiring
        self.source = wiring.sources()
        self.block = wiring.block.astype("int32")

    def spread(self, weight: Float[Array, " places"]) -> Float[Array, "rows width"]:
        """The weight of every synapse, repeating shared kernels."""
        weight, kernel_row = weight.reshape(-1, self.wiring.width), self.wiring.kernel_row
        return weight if kernel_row is None else weight[kernel_row]

    def from_sources(self, values: Float[Array, " sources"]) -> Float[Array, "rows 1"]:
        """The value of each row's source."""
        one_each = self.wiring.n_blocks == 1 and len(self.source) == len(values)
        is_same = one_each and self.wiring.width > 1 and self.wiring.by_source.rows is None
        return (values if is_same else values[self.source])[:, None]

    def from_targets(self, values: Float[Array, " targets"]) -> Float[Array, "#rows width"]:
        """The value of each synapse's target."""
        blocks = values.reshape(-1, self.wiring.width)
        return blocks if len(blocks) == 1 else blocks[self.block]

    def sum_to_targets(self, values: Float[Array, "rows width"]) -> Float[Array, " targets"]:
        """The sum over each target's synapses."""
        if self.wiring.n_blocks == 1:
            return values.sum(0)
        return jax.ops.segment_sum(values, self.block, self.wiring.n_blocks).ravel()

    def sum_to_sources(self, values: Float[Array, "rows width"]) -> Float[Array, " sources"]:
        """The sum over each source's synapses."""
        return jax.ops.segment_sum(values.sum(1), self.source, self.wiring.n_groups)


def index_type(count: int) -> str:
    """The type for indices below `count`. A spike then has less memory to read."""
    return "uint16" if count <= 2**16 else "int32"


def repeated(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Which of some sorted pairs equal the next."""
    return (sources[1:] == sources[:-1]) & (targets[1:] == targets[:-1])


def _checksum(*arrays: Any) -> UInt32[Array, ""]:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return jax.device_put(np.uint32(checksum))


def _indices(values: np.ndarray) -> Int[Array, " n"]:
    return jax.device_put(values.astype(np.int32, copy=False))


def _is_sorted(first: np.ndarray, second: np.ndarray | None = None) -> bool:
    if not (first[1:] >= first[:-1]).all():
        return False
    return second is None or bool(((first[1:] > first[:-1]) | (second[1:] >= second[:-1])).all())


def _sorted(sources: np.ndarray, targets: np.ndarray, shape: tuple[int, int]) -> tuple[Any, ...]:
    """The pairs in order, and the new place of each. SciPy sorts by counting, in little memory."""
    from scipy.sparse import coo_array, csr_array

    numbers = np.arange(len(sources), dtype="int32")
    coordinates = sources.astype("int32", copy=False), numbers
    grouped: Any = coo_array((targets, coordinates), (shape[0], len(numbers))).tocsr()
    grouped = csr_array((grouped.indices, grouped.data.astype("int32"), grouped.indptr), shape)
    grouped.sort_indices()
    position = np.empty_like(numbers)
    position[grouped.data] = numbers
    sources = np.repeat(np.arange(shape[0], dtype="int32"), np.diff(grouped.indptr))
    return sources, grouped.indices.astype(targets.dtype), position
