"""The one storage layout of synapses.

The targets are cut into *blocks* of `width` neighbours that hear much the same sources. A *row*
holds the synapses from one source onto one block. All-to-all wiring is a single block, a
receptive field has a block for each position, and a sparse graph has blocks of one. Rows are
indexed by source for presynaptic spikes, and by block for postsynaptic ones. They are stored in
one of those orders: by source if they are narrow, so that a spike reads memory in order, and by
block if they are wide, so that a target's synapses form a column. Memory is proportional to the
number of synapses.

Users never see rows. They see one flat array, with an entry for each synapse that exists.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.errors import InputError
from pcdyn.core.native import LARGEST_REDUCTION

MAX_SYNAPSES = 300_000_000
RAGGED_WINDOW = 32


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
        """The layout that puts each entry at its `position`."""
        places = shape[0] * shape[1]
        if position is None or np.array_equal(position, np.arange(places)):
            return cls(shape)
        present = np.zeros(shape, bool)
        present.flat[position] = True
        return cls(shape, _indices(position), None if present.all() else jax.device_put(present))

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] if self.position is None else len(self.position)

    def pack(self, flat: Float[Array, " entries"]) -> Float[Array, "rows width"]:
        if self.position is not None:
            empty = jnp.zeros(self.shape[0] * self.shape[1], flat.dtype)
            flat = empty.at[self.position].set(flat, unique_indices=True)
        return flat.reshape(self.shape)

    def unpack(self, rows: Float[Array, "*batch rows width"]) -> Float[Array, "*batch entries"]:
        flat = rows.reshape(*rows.shape[:-2], -1)
        return flat if self.position is None else flat[..., self.position]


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
        starts = np.concatenate([[0], np.cumsum(np.bincount(owner, minlength=count))])
        in_order = (np.diff(owner) >= 0).all()
        return cls(_indices(starts), None if in_order else _indices(owner.argsort(kind="stable")))


class Wiring(eqx.Module):
    """Which synapses exist.

    Attributes:
        source: The source of each row.
        block: The block of each row.
        by_source: The rows of each source.
        by_block: The rows of each block.
        source_by_block: `source` in that order, which spares a scattered read for each synapse.
        kernel_row: With shared kernels, the row of weights that each row uses.
        synapses: The layout of per-synapse variables.
        kernels: The layout of the weights, if kernels are shared.
        kernel_shape: A receptive field's (height, width, channels).
        window: How many rows of a block a postsynaptic spike handles at once.
        ragged: Whether a block's last window may overhang it.
    """

    source: Int[Array, " rows"]
    block: Int[Array, " rows"]
    by_source: Grouping
    by_block: Grouping
    source_by_block: Int[Array, " rows"]
    kernel_row: Int[Array, " rows"] | None
    synapses: Layout
    kernels: Layout | None
    kernel_shape: tuple[int, ...] | None = eqx.field(static=True)
    window: int = eqx.field(static=True)
    ragged: bool = eqx.field(static=True)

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
    ) -> "Wiring":
        """Index the rows between populations of the given `sizes`."""
        if len(source) == 0 or (position is not None and len(position) == 0):
            raise InputError("It has no synapses. Connect it more densely, or leave it out.")
        synapses, kernels = Layout.of((len(source), width), position), None
        if kernel_row is not None and kernel_shape is not None:
            used = np.zeros((int(np.prod(kernel_shape)), width), bool)
            used[kernel_row] = True if synapses.present is None else synapses.present
            kernels = Layout.of(used.shape, np.flatnonzero(used))
        window, ragged = _window(block, kernel_row)
        sources, by_block = _indices(source), Grouping.of(block, sizes[1] // width)
        order = by_block.rows
        return cls(
            source=sources,
            block=_indices(block),
            by_source=Grouping.of(source, sizes[0]),
            by_block=by_block,
            source_by_block=sources if order is None else _indices(source[np.asarray(order)]),
            kernel_row=None if kernel_row is None else _indices(kernel_row),
            synapses=synapses,
            kernels=kernels,
            kernel_shape=kernel_shape,
            window=window,
            ragged=ragged,
        )

    @property
    def weights(self) -> Layout:
        return self.synapses if self.kernels is None else self.kernels

    @property
    def width(self) -> int:
        return self.synapses.shape[1]

    @property
    def n_blocks(self) -> int:
        return len(self.by_block.starts) - 1

    @property
    def n_sources(self) -> int:
        return len(self.by_source.starts) - 1

    @property
    def n_targets(self) -> int:
        return self.n_blocks * self.width

    def fan_in(self) -> np.ndarray:
        """The number of synapses onto each target, or of weights in each shared kernel."""
        present = self.weights.present
        present = np.broadcast_to(True if present is None else present, self.weights.shape)
        if self.kernels is not None:
            return present.sum(0)
        counts = np.zeros((self.n_blocks, self.width), int)
        np.add.at(counts, np.asarray(self.block), present)
        return counts.ravel()

    @jax.jit
    def pairs(self) -> tuple[Int[Array, " synapses"], Int[Array, " synapses"]]:
        """The source and the target of each synapse."""
        sources = jnp.broadcast_to(self.source[:, None], self.synapses.shape)
        targets = self.block[:, None] * self.width + jnp.arange(self.width, dtype="int32")
        return self.synapses.unpack(sources), self.synapses.unpack(targets)

    def spread(self, weight: Float[Array, "weight_rows width"]) -> Float[Array, "rows width"]:
        """The weight of every synapse, repeating shared kernels."""
        return weight if self.kernel_row is None else weight[self.kernel_row]

    def from_sources(self, values: Float[Array, " sources"]) -> Float[Array, "rows 1"]:
        """The value of each row's source."""
        one_each = self.n_blocks == 1 and len(self.source) == self.n_sources
        return (values if one_each and self.by_source.rows is None else values[self.source])[
            :, None
        ]

    def from_targets(self, values: Float[Array, " targets"]) -> Float[Array, "#rows width"]:
        """The value of each synapse's target."""
        blocks = values.reshape(self.n_blocks, self.width)
        return blocks if self.n_blocks == 1 else blocks[self.block]

    def sum_to_targets(self, values: Float[Array, "rows width"]) -> Float[Array, " targets"]:
        """The sum over each target's synapses."""
        if self.n_blocks == 1:
            return values.sum(0)
        return jax.ops.segment_sum(values, self.block, self.n_blocks).ravel()

    def sum_to_sources(self, values: Float[Array, "rows width"]) -> Float[Array, " sources"]:
        """The sum over each source's synapses."""
        return jax.ops.segment_sum(values.sum(1), self.source, self.n_sources)


def _indices(values: np.ndarray) -> Int[Array, " n"]:
    return jax.device_put(values.astype(np.int32))


def _window(block: np.ndarray, kernel_row: np.ndarray | None) -> tuple[int, bool]:
    lengths = np.bincount(block)
    longest = int(lengths.max())
    even = bool(np.isin(lengths, (0, longest)).all())
    divisor = max(n for n in range(1, min(longest, LARGEST_REDUCTION) + 1) if longest % n == 0)
    if kernel_row is not None:
        aligned = even and (np.diff(block) >= 0).all()
        aligned = aligned and (kernel_row.reshape(-1, longest) == np.arange(longest)).all()
        return divisor if aligned else 1, False
    if even and divisor >= min(longest, RAGGED_WINDOW):
        return divisor, False
    return min(longest, RAGGED_WINDOW), True
