"""Applying a stage to all the places of its loop at once.

In a loop over units, every value is an array with an entry for each. In a loop over synapses, it
has the wiring's shape, (rows, width), or broadcasts to that.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.spiking.engine.masked.matrices import Matrices
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.recording import MAX_LIST_LENGTH
from pcdyn.spiking.engine.step.stages import (
    AbstractContext,
    Emission,
    ListEntry,
    Loop,
    Role,
    Sent,
    Write,
)
from pcdyn.spiking.wiring import Rows

T = TypeVar("T")
_BEYOND_ANY_LIST = 2**31 - 1


def arriving_spikes(loop: Loop, variables: Arrays, step: Array) -> Array:
    """The spikes that a loop follows, with an entry for each unit and then each lag."""
    assert loop.spikes is not None
    buffer = variables[loop.spikes.key]
    if loop.spikes.depth == 1:
        return buffer.ravel()
    rows = (step - jnp.array(loop.lags, "int32")) % loop.spikes.depth
    if len(loop.lags) == 1:
        return buffer[rows[0]]  # A slice, which is quicker than a gather.
    return buffer[rows].T.ravel()


class ArrayContext(AbstractContext):
    """All the places of a loop.

    Args:
        loop: The loop.
        rows: Its synapses, or None if it visits units.
        matrices: The fixed weights that are kept as matrices.
        variables: The variables before the stage.
        tables: This step's row of each table.
        step: The number of the step.
    """

    def __init__(
        self,
        loop: Loop,
        rows: Rows | None,
        matrices: Matrices,
        variables: Arrays,
        tables: Arrays,
        step: Array,
    ) -> None:
        super().__init__()
        self.loop = loop
        self.rows = rows
        self.matrices = matrices
        self.variables = variables
        self.tables = tables
        self.step = step

    def read(self, role: Role, key: Key) -> Array:
        return self._spread(role, self.variables[key])

    def read_parameters(self, role: Role, parameters: T) -> T:
        def spread(leaf: Array) -> Array:
            return self._spread(role, leaf) if getattr(leaf, "ndim", 0) else leaf

        return jax.tree.map(spread, parameters)

    def table(self, key: Key) -> Array:
        return self.tables[key]

    def clock(self) -> Array:
        return self.step

    def unit_number(self) -> Array:
        return jnp.arange(self.loop.size, dtype="int32")

    def count(self) -> Array:
        role = "target" if self.loop.kind == "incoming" else "source"
        return self._spread(role, arriving_spikes(self.loop, self.variables, self.step))

    def exists(self) -> Array:
        present = None if self.rows is None else self.rows.wiring.synapses.present
        return jnp.array(True) if present is None else present

    def add_weighted(self, key: Key, sent: Sent, weights: Array | None) -> None:
        matrix = None if self.rows is None else self.matrices.find(self.rows.wiring, weights)
        if matrix is None:
            return super().add_weighted(key, sent, weights)
        # Without rows, a context gives an entry for each source.
        sources = ArrayContext(
            self.loop, None, self.matrices, self.variables, self.tables, self.step
        )
        # Only accelerators round a product's factors. On a CPU, asking JAX 0.12 for the highest
        # precision makes the product of one run ten times as slow.
        precision = None if jax.default_backend() == "cpu" else "highest"
        self.whole.add(key, jnp.matmul(sent(sources), matrix, precision=precision))

    def changed_variables(self) -> Arrays:
        """Carry out what the stage's function did. Gives the variables that it changed."""
        changed: Arrays = {}
        for effect in self.effects:
            if isinstance(effect, ListEntry):
                changed |= self._append(effect)
            elif isinstance(effect, Emission):
                changed[effect.spikes.key] = self._emit(effect)
            else:
                old = changed.get(effect.key, self.variables[effect.key])
                changed[effect.key] = self._write(effect, old)
        return changed

    def _write(self, write: Write, old: Array) -> Array:
        value = jnp.asarray(write.value, old.dtype)
        if write.keeps_largest:
            return jnp.maximum(old, value.max())
        if write.adds:
            return old + self._sum(write.role, value)
        if self.rows is None:
            return jnp.broadcast_to(value, old.shape)
        width = self.rows.wiring.width
        return jnp.broadcast_to(value, (old.size // width, width)).ravel()

    def _emit(self, emission: Emission) -> Array:
        spikes = emission.spikes
        buffer = self.variables[spikes.key]
        row = jnp.broadcast_to(jnp.asarray(emission.spike_count, buffer.dtype), spikes.size)
        return lax.dynamic_update_index_in_dim(buffer, row, self.step % spikes.depth, 0)

    def _append(self, entry: ListEntry) -> Arrays:
        length_key = entry.key.companion(Kind.SPIKE_LIST_LENGTH)
        length = self.variables[length_key]
        rows = jnp.stack(jnp.broadcast_arrays(*entry.columns), 1)
        has_spikes = rows[:, -1] > 0

        # The rows of silent units are sent out of range, where they are dropped.
        positions = jnp.where(has_spikes, length + jnp.cumsum(has_spikes) - 1, _BEYOND_ANY_LIST)
        longer = self.variables[entry.key].at[positions].set(rows.astype("int32"), mode="drop")
        new_length = jnp.minimum(length + has_spikes.sum(dtype="int32"), MAX_LIST_LENGTH)
        return {entry.key: longer, length_key: new_length}

    def _spread(self, role: Role, values: Array) -> Array:
        """From an array's entries to the one at each place."""
        if role == "shared":
            return values[0]
        if self.rows is None:
            return values
        if role == "source":
            return self.rows.from_sources(values)
        if role == "target":
            return self.rows.from_targets(values)
        if role == "weight" and self.loop.kind != "shared_weights":
            return self.rows.spread(values)
        return values.reshape(-1, self.rows.wiring.width)

    def _sum(self, role: Role, values: Array) -> Array:
        """The reverse: for each of an array's entries, the sum over the places that share it."""
        if self.rows is None or role == "whole":
            return values.sum() if role == "shared" else values
        wiring = self.rows.wiring
        visits_synapses = self.loop.kind != "shared_weights"
        places = wiring.synapses if visits_synapses else wiring.weights
        values = jnp.broadcast_to(values, places.shape)
        if role == "source":
            return self.rows.sum_to_sources(values)
        if role == "target":
            return self.rows.sum_to_targets(values)
        if role == "feature":
            return values.sum(0)
        if role == "weight" and visits_synapses and wiring.kernel_row is not None:
            values = jax.ops.segment_sum(values, wiring.kernel_row, wiring.weights.shape[0])
        return values.ravel()
