"""The index arrays that a `Wiring` is made of, and the sorting that builds them.

`pcdyn.spiking.wiring` says what rows and blocks are.
"""

from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


class Layout(eqx.Module):
    """Where the entries of a flat array lie in a table of rows, which may have gaps.

    A *place* is a cell of that table, numbered row by row. Users see the entries, one for each
    synapse that exists. The engines compute on the places.

    Attributes:
        shape: (rows, width).
        position: The place of each entry, or None if they fill the rows in order.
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

        has_gaps = len(position) != shape[0] * shape[1]
        if has_gaps:
            present = np.zeros(shape, bool)
            present.flat[position] = True
            return cls(shape, as_indices(position), jax.device_put(present))
        if is_sorted(position):
            return cls(shape)
        return cls(shape, as_indices(position))

    @property
    def places(self) -> int:
        """The number of places, with the gaps."""
        return self.shape[0] * self.shape[1]

    @property
    def size(self) -> int:
        """The number of entries."""
        return self.places if self.position is None else len(self.position)

    def pack(self, flat: Float[Array, " entries"], in_gaps: Any = 0) -> Float[Array, " places"]:
        """Put each entry in its place, and one number in the gaps."""
        if self.position is None:
            return flat
        places = jnp.full(self.places, in_gaps, flat.dtype)
        return places.at[self.position].set(flat, unique_indices=True)

    def unpack(self, packed: Float[Array, "*batch places"]) -> Float[Array, "*batch entries"]:
        """Take the entries from their places: the inverse of `pack`."""
        return packed if self.position is None else packed[..., self.position]


class Grouping(eqx.Module):
    """The rows of each source, or of each block, as in a compressed sparse row (CSR) matrix.

    Attributes:
        starts: Group i has `rows[starts[i] : starts[i + 1]]`.
        rows: The numbers of the rows, group by group, or None if they are stored in this order.
    """

    starts: Int[Array, " groups+1"]
    rows: Int[Array, " rows"] | None

    @classmethod
    def of(cls, group_of_row: np.ndarray, n_groups: int) -> "Grouping":
        """Collect the rows of each group."""
        if is_sorted(group_of_row):
            rows = None
            sorted_groups = group_of_row
        else:
            rows = group_of_row.argsort(kind="stable")
            sorted_groups = group_of_row[rows]

        firsts = sorted_groups.searchsorted(np.arange(n_groups, dtype=group_of_row.dtype))
        starts = np.append(firsts, len(group_of_row))
        return cls(as_indices(starts), None if rows is None else as_indices(rows))

    def group_of_rows(self, n_rows: int, xp: ModuleType = jnp) -> Int[Array, " rows"]:
        """The group of each row: the inverse of `of`. `xp` is NumPy or `jax.numpy`."""
        groups = xp.arange(len(self.starts) - 1, dtype="int32")
        lengths = xp.diff(self.starts)
        if xp is np:
            sorted_groups = xp.repeat(groups, lengths)
        else:  # Under `jit`, the length of the result must be known.
            sorted_groups = xp.repeat(groups, lengths, total_repeat_length=n_rows)

        if self.rows is None:
            return sorted_groups
        return sorted_groups[xp.argsort(xp.asarray(self.rows))]


def as_indices(values: np.ndarray) -> Int[Array, " n"]:
    """Indices as the engines read them: 32 bits each, in a JAX array."""
    return jax.device_put(values.astype(np.int32, copy=False))


def index_type(count: int) -> str:
    """The narrower type that holds indices below `count`. A spike then has less memory to read."""
    return "uint16" if count <= 2**16 else "int32"


def is_sorted(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def are_sorted_pairs(sources: np.ndarray, targets: np.ndarray) -> bool:
    """Whether pairs are in the order of their sources, and for each source of their targets."""
    if not is_sorted(sources):
        return False
    starts_new_source = sources[1:] > sources[:-1]
    return bool((starts_new_source | (targets[1:] >= targets[:-1])).all())


def equals_next_pair(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each pair but the last, whether the next is the same. In sorted pairs, the repeats."""
    return (sources[1:] == sources[:-1]) & (targets[1:] == targets[:-1])


class SortedPairs(NamedTuple):
    """Pairs in the order of their sources, and then of their targets.

    Attributes:
        position: Where each of the original pairs has gone, or None if none has moved.
    """

    sources: np.ndarray
    targets: np.ndarray
    position: np.ndarray | None


def sort_pairs(sources: np.ndarray, targets: np.ndarray, sizes: tuple[int, int]) -> SortedPairs:
    """Sort the pairs between so many sources and targets.

    SciPy's conversion to CSR does the work, since it is a counting sort and needs little memory.
    """
    if are_sorted_pairs(sources, targets):
        return SortedPairs(sources, targets, None)

    from scipy.sparse import coo_array, csr_array

    # Group by source. Each pair has a column of its own, or SciPy would sum those that repeat.
    n_sources = sizes[0]
    numbers = np.arange(len(sources), dtype="int32")
    coordinates = (sources.astype("int32", copy=False), numbers)
    matrix: Any = coo_array((targets, coordinates), (n_sources, len(numbers))).tocsr()

    # Swap values and columns, so that sorting each row by target carries the pairs' numbers along.
    matrix = csr_array((matrix.indices, matrix.data.astype("int32"), matrix.indptr), sizes)
    matrix.sort_indices()

    position = np.empty_like(numbers)
    position[matrix.data] = numbers
    return SortedPairs(
        sources=repeated_sources(np.diff(matrix.indptr)),
        targets=matrix.indices.astype(targets.dtype),
        position=position,
    )


def repeated_sources(counts: np.ndarray) -> np.ndarray:
    """The source of each synapse, in order, given how many synapses each source has."""
    return np.repeat(np.arange(len(counts), dtype="int32"), counts)
