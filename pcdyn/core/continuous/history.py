"""The latest steps of a run, kept so that delays can read the past between them.

Each step is a quartic through five points, which is differentiable in the time at which it is read
and as accurate as Tsit5's own interpolation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from pcdyn.core.continuous.branching import where_tree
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

# Each step copies the history, so by default it holds about so many numbers for each node, within
# limits on its steps.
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

    def at(self, t: Scalar) -> "Moment":
        """The past at one time."""
        later = jnp.searchsorted(
            self.starts, jax.lax.stop_gradient(t), "right", method="scan_unrolled"
        )
        step = jnp.maximum(later - 1, 0)
        share = (t - self.starts[step]) / (self.ends[step] - self.starts[step])
        weights = jnp.polyval(jnp.asarray(_LAGRANGE_COEFFICIENTS, t.dtype), 2 * share - 1)
        return Moment(self, step, weights)

    def with_step(
        self, start: Scalar, end: Scalar, values: Float[Array, "5 remembered"], jumped: Array
    ) -> "History":
        """The history with this step in place of its oldest. A step of no length is left out."""

        def shifted(rows: Array, new_row: Array) -> Array:
            return jnp.concatenate([rows[1:], new_row[None]])

        longer = jax.tree.map(shifted, self, History(start, end, values, jumped))
        return where_tree(end > start, longer, self)

    def grown_to(self, capacity: int) -> "History":
        """The history with at least this capacity. The steps that it gains repeat its oldest."""
        missing = max(capacity - self.capacity, 0)
        rows = np.concatenate([np.zeros(missing, int), np.arange(self.capacity)])
        return jax.tree.map(lambda field: jnp.asarray(field)[rows], self)


class Moment(NamedTuple):
    """A time in a history: its step, and the weight of each of that step's nodes but the first."""

    history: History
    step: Array
    weights: Float[Array, " 4"]

    def read(self, columns: slice) -> Float[Array, " columns"]:
        """Some of what is remembered, at this time."""
        corner = self.step, jnp.zeros_like(self.step), jnp.full_like(self.step, columns.start)
        shape = 1, NODES.size, columns.stop - columns.start
        (at_nodes,) = jax.lax.dynamic_slice(self.history.values, corner, shape)
        # In this form, a constant is read back exactly.
        changes = at_nodes[1:] - at_nodes[0]
        return at_nodes[0] + jnp.sum(self.weights[:, None] * changes, axis=0)


def default_capacity(remembered: int) -> int:
    """The steps that a history starts with, if it remembers so many numbers at each node."""
    return int(np.clip(_DEFAULT_NUMBERS // remembered, _MIN_DEFAULT_STEPS, _MAX_DEFAULT_STEPS))
