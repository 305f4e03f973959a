"""What a model's lags need remembered of each time, and how all of them read it back at once.

A compiled step pays for each operation more than for each number. So the lags do not read one by
one: all reads of the same size are one operation, whichever lag and variable they are for.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from pcdyn.core.continuous.flat import Flat, Vector, ravel
from pcdyn.core.continuous.history import Moments
from pcdyn.core.model import Lag
from pcdyn.core.paths import leaves_by_path


class _Read(NamedTuple):
    """One variable as one lag reads it. `moment` is the lag's place among all lags."""

    lag: str
    moment: int
    path: str


class Memory:
    """The layout of what is remembered of one time.

    That is a vector: the variables that any lag reads, and then the input's level if any lag reads
    that.

    Args:
        lags: The model's lags, by name.
        flat: Its first variables.
        level: Any level of its input.

    Attributes:
        width: The size of the vector.
        input_lags: The places, among all lags, of those that read the input.
    """

    def __init__(self, lags: Mapping[str, Lag], flat: Flat, level: Any) -> None:
        self._names = list(lags)
        self._flat = flat
        self.input_lags = np.flatnonzero([lag.reads_input for lag in lags.values()])

        variables = leaves_by_path(flat.unravel(flat.y))
        paths = dict.fromkeys(path for lag in lags.values() for path in lag.paths)
        self._shapes = {path: variables[path].shape for path in paths}
        self._firsts_in_y = _first_indices(variables)
        self._first_columns = _first_indices({path: variables[path] for path in paths})
        self._input_column = sum(variables[path].size for path in paths)
        _, self._unravel_level = ravel_pytree(level)
        self.width = self.remembered(flat.y, level).size

        self._reads_by_size: dict[int, list[_Read]] = defaultdict(list)
        for moment, (name, lag) in enumerate(lags.items()):
            for path in lag.paths:
                self._reads_by_size[variables[path].size].append(_Read(name, moment, path))

    def remembered(self, y: Vector, level: Any) -> Float[Array, " remembered"]:
        """What to remember of a time with these variables and this level of input."""
        variables = leaves_by_path(self._flat.unravel(y))
        read_variables = [variables[path] for path in self._shapes]
        read_level = level if self.input_lags.size else None
        return ravel((read_variables, read_level)).astype(y.dtype)

    def variables(
        self, moments: Moments, y: Vector, is_instant: Bool[Array, " lags"]
    ) -> dict[str, dict[str, Array]]:
        """For each lag by name, the variables that it reads at its moment, by path.

        A lag that `is_instant` has the length 0, and reads the present variables `y`.
        """
        found: dict[str, dict[str, Array]] = {name: {} for name in self._names}
        for size, reads in self._reads_by_size.items():
            which = np.array([read.moment for read in reads])
            columns = np.array([self._first_columns[read.path] for read in reads])
            then = moments.read(which, columns, size)
            firsts_in_y = np.array([self._firsts_in_y[read.path] for read in reads])
            now = jax.vmap(partial(jax.lax.dynamic_slice_in_dim, y, slice_size=size))(firsts_in_y)
            rows = jnp.where(is_instant[which, None], now, then)
            for read, row in zip(reads, jnp.unstack(rows), strict=True):
                found[read.lag][read.path] = row.reshape(self._shapes[read.path])
        return found

    def levels(self, moments: Moments) -> list[Any]:
        """The input's level as it is remembered at the moment of each of the `input_lags`."""
        columns = np.full_like(self.input_lags, self._input_column)
        rows = moments.read(self.input_lags, columns, self.width - self._input_column)
        return [self._unravel_level(row) for row in jnp.unstack(rows)]


def _first_indices(arrays: Mapping[str, Array]) -> dict[str, int]:
    """Where each array begins, if all are flattened and joined."""
    firsts = {}
    index = 0
    for path, array in arrays.items():
        firsts[path] = index
        index += array.size
    return firsts
