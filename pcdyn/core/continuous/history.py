"""The latest steps of a run, kept so that delays can read the past between them.

Each step is a quartic through five points, which is differentiable in the time at which it is read
and as accurate as Tsit5's own interpolation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.continuous.flat import Scalar

MIN_HISTORY = 2
MAX_HISTORY = 2**17
"""The fewest and the most steps that a history can hold."""

HISTORY_GROWTH = 8
"""The factor by which a history that was too short grows. Each new length compiles again."""

NODES = (1 - np.cos(np.linspace(0, np.pi, 5))) / 2
"""The Chebyshev-Lobatto points, as shares of a step."""

# A column for each node but the first: the coefficients, on [−1, 1], of the Lagrange polynomial
# that is 1 there and 0 at the others.
_LAGRANGE_COEFFICIENTS = np.linalg.inv(np.vander(2 * NODES - 1))[:, 1:]

# Each step passes over the whole history in reverse mode, under `vmap`, and if samples read it. So
# by default it holds about so many numbers for each node, within limits on its steps.
_DEFAULT_NUMBERS = 2**13
_MIN_DEFAULT_STEPS = 64
_MAX_DEFAULT_STEPS = 512


class History(NamedTuple):
    """The latest steps, oldest first. A `State` holds these fields by name.

    Attributes:
        starts: When each began.
        ends: When it ended.
        values: What is remembered, at each of its `NODES`.
        jumps: Whether it began on a discontinuity.
    """

    starts: Float[Array, " steps"]
    ends: Float[Array, " steps"]
    values: Float[Array, "steps 5 remembered"]
    jumps: Bool[Array, " steps"]

    @property
    def capacity(self) -> int:
        """The number of steps that it holds."""
        return len(self.starts)

    def grown_to(self, capacity: int) -> "History":
        """The history with at least this capacity. The steps that it gains repeat its oldest."""
        missing = max(capacity - self.capacity, 0)
        rows = np.concatenate([np.zeros(missing, int), np.arange(self.capacity)])
        return jax.tree.map(lambda field: jnp.asarray(field)[rows], self)


class Ring(NamedTuple):
    """A history during a run, as a ring buffer: each new step overwrites the oldest.

    Attributes:
        slots: The steps. They are in order from `oldest` to the last slot, and on from the first.
        oldest: The slot of the oldest step.
        earliest: When that step began.
    """

    slots: History
    oldest: Int[Array, ""]
    earliest: Scalar

    @classmethod
    def of(cls, history: History) -> "Ring":
        """A ring that holds this history."""
        return cls(history, oldest=jnp.int32(0), earliest=jax.lax.stop_gradient(history.starts[0]))

    def in_order(self) -> History:
        """The history that it holds."""
        order = self._slot(jnp.arange(self.slots.capacity, dtype=jnp.int32))
        return jax.tree.map(lambda field: _take(field, order), self.slots)

    def with_step(
        self, start: Scalar, end: Scalar, values: Float[Array, "5 remembered"], jumped: Array
    ) -> "Ring":
        """The ring with this step in place of its oldest. A step of no length is left out.

        diffrax then selects between the result and this ring, by whether it keeps the step. XLA
        turns that into a write of one slot, but only if nothing else reads the result's `slots`.
        """
        has_length = end > start
        # XLA copies an array if a read of it might come after the write. So what becomes the oldest
        # step is read together with the one to be overwritten, for which the write has to wait.
        two_oldest = self._slot(jnp.arange(2, dtype=jnp.int32))
        old = jax.tree.map(lambda field: _take(field, two_oldest), self.slots)

        def overwritten(field: Array, old_rows: Array, new_row: Array) -> Array:
            row = jnp.where(has_length, new_row, old_rows[0]).astype(field.dtype)
            return jax.lax.dynamic_update_index_in_dim(field, row, self.oldest, axis=0)

        slots = jax.tree.map(overwritten, self.slots, old, History(start, end, values, jumped))
        rank = jnp.where(has_length, 1, 0)
        return Ring(slots, two_oldest[rank], jax.lax.stop_gradient(old.starts[rank]))

    def at(self, times: Float[Array, " moments"], nearby: Float[Array, " moments"]) -> "Moments":
        """The past at several times, each from the step that holds its `nearby` time."""
        slots = self._slot(self._rank_at(jax.lax.stop_gradient(nearby)))
        starts = _take(self.slots.starts, slots)
        ends = _take(self.slots.ends, slots)
        shares = (times - starts) / (ends - starts)
        # Far outside its step, a polynomial would only enlarge its rounding.
        shares += jax.lax.stop_gradient(jnp.clip(shares, -1, 2) - shares)
        return Moments(self.slots.values, slots, shares)

    def _rank_at(self, times: Float[Array, " moments"]) -> Int[Array, " moments"]:
        """The rank of the last step that began by each time, or else 0, by binary search.

        `jnp.searchsorted` would need the starts copied into order.
        """
        rank = jnp.zeros(times.shape, jnp.int32)
        candidates = self.slots.capacity
        while candidates > 1:
            half = candidates // 2
            middle = _take(self.slots.starts, self._slot(rank + half))
            rank = jnp.where(middle <= times, rank + half, rank)
            candidates -= half
        return rank

    def _slot(self, rank: Int[Array, " steps"]) -> Int[Array, " steps"]:
        """The slots of some steps, given their ranks from the oldest, whose rank is 0."""
        return jax.lax.rem(self.oldest + rank, jnp.int32(self.slots.capacity))


class Moments(NamedTuple):
    """Times in a ring: its `values`, each time's slot, and its share of that step."""

    values: Float[Array, "steps 5 remembered"]
    slots: Int[Array, " moments"]
    shares: Float[Array, " moments"]

    def read(
        self, moments: Int[np.ndarray, " reads"], columns: Int[np.ndarray, " reads"], size: int
    ) -> Float[Array, "reads size"]:
        """At each of these `moments`, `size` remembered numbers from its entry in `columns` on."""

        def read_one(slot: Array, share: Scalar, column: Array) -> Float[Array, " size"]:
            corner = slot, jnp.zeros_like(slot), column
            shape = 1, NODES.size, size
            (at_nodes,) = jax.lax.dynamic_slice(
                self.values, corner, shape, allow_negative_indices=False
            )
            return _quartic(at_nodes, share)

        slots = _take(self.slots, moments)
        shares = _take(self.shares, moments)
        return jax.vmap(read_one)(slots, shares, jnp.asarray(columns, slots.dtype))


def _quartic(at_nodes: Float[Array, "5 size"], share: Scalar) -> Float[Array, " size"]:
    """The polynomial with these values at the `NODES`, at a share of its step."""
    first, *others = at_nodes
    x = 2 * share - 1
    # In this form, a constant is read back exactly. XLA fuses these few terms into one loop, which
    # it would not do with a sum over an axis.
    change = jnp.zeros_like(first)
    for value, coefficients in zip(others, _LAGRANGE_COEFFICIENTS.T, strict=True):
        change += jnp.polyval(jnp.asarray(coefficients, x.dtype), x) * (value - first)
    return first + change


def _take(rows: Array, indices: Array | np.ndarray) -> Array:
    """`rows[indices]`, without checks of indices that are known to be in range."""
    return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def default_capacity(remembered: int) -> int:
    """The steps that a history starts with, if it remembers so many numbers at each node."""
    return int(np.clip(_DEFAULT_NUMBERS // remembered, _MIN_DEFAULT_STEPS, _MAX_DEFAULT_STEPS))
