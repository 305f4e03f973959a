"""Lists of the few neurons that fired, found without a branch for each that did not."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from pcdyn.core.in_place import Add, Arrays, Edits, Put, after, apart, get, put, sweep
from pcdyn.core.native import isolated

T = TypeVar("T")
Index = Int[Array, ""]
Flags = Callable[[slice], Bool[Array, " part"]]
"""Gives the flags of any slice of the neurons, so that they need not be stored."""


class History(NamedTuple):
    """A population's recent spikes. Step k is in row k modulo the number of rows.

    Attributes:
        fired: Each row starts with the indices of the neurons that fired.
        lengths: How many neurons fired in each row.
        counts: The spikes of every unit, where that can be more than one.
    """

    fired: Int[Array, "steps neurons"]
    lengths: Int[Array, " steps"]
    counts: Float[Array, "steps neurons"] | None

    @classmethod
    def empty(cls, steps: int, neurons: int, counted: bool) -> "History":
        counts = jnp.zeros((steps, neurons)) if counted else None
        return cls(jnp.zeros((steps, neurons), "int32"), jnp.zeros(steps, "int32"), counts)

    def with_step(self, step: Index, counts: Array) -> "History":
        """List a step's spikes from their counts."""
        dense = None if self.counts is None else put(self.counts, counts, self._row(step))
        return self.listed(step, lambda part: counts[part] > 0)._replace(counts=dense)

    def listed(self, step: Index, flags: Flags, event: ArrayLike = 0) -> "History":
        """List the flagged neurons. The step's row is overwritten only after `event`."""
        row, size = self._row(step), self.fired.shape[1]

        def note(neuron: Index, found: tuple[Array, Index]) -> tuple[Array, Index]:
            return put(found[0], neuron, row, found[1]), found[1] + 1

        start = (self.fired, after(event, jnp.int32(0)))
        fired, length = apart(lambda start: _for_each_true(flags, size, note, start), start)
        return History(fired, put(self.lengths, length, row), self.counts)

    def thinned(self, step: Index, kept: Bool[Array, " neurons"]) -> "History":
        """Drop from a step's list the neurons that are not `kept`."""
        row = self._row(step)

        def keep(k: Index, arrays: Arrays) -> Edits:
            neuron = get(arrays["fired"], row, k)
            return {"fired": Put(neuron, (row, arrays["length"])), "length": Add(get(kept, neuron))}

        start = {"fired": self.fired, "length": jnp.int32(0)}
        end = isolated(lambda: sweep(jnp.int32(0), get(self.lengths, row), keep, start))
        return History(end["fired"], put(self.lengths, end["length"], row), self.counts)

    def at(self, step: Index) -> "Spikes":
        return Spikes(self, self._row(step), get(self.lengths, self._row(step)))

    def cleared(self) -> "History":
        return self._replace(lengths=jnp.zeros_like(self.lengths))

    def _row(self, step: Index) -> Index:
        return step % len(self.lengths) if len(self.lengths) > 1 else jnp.int32(0)


class Spikes(NamedTuple):
    """A population's spikes in one step: the first `length` of a row of its history."""

    history: History
    row: Index
    length: Index

    def neuron(self, k: Index) -> Index:
        return get(self.history.fired, self.row, k)

    def for_each(self, body: Callable[[Index, Array, T], T], start: T) -> T:
        """Fold ``body(neuron, count, carry)`` over the neurons that fired."""
        counts = self.history.counts

        def visit(k: Index, carry: T) -> T:
            neuron = self.neuron(k)
            return body(
                neuron, jnp.ones(()) if counts is None else get(counts, self.row, neuron), carry
            )

        return isolated(lambda start: lax.fori_loop(jnp.int32(0), self.length, visit, start), start)

    @property
    def counts(self) -> Float[Array, " neurons"]:
        """The spikes of every neuron. This is not for use inside a native loop."""
        fired, counts = self.history.fired[self.row], self.history.counts
        listed = jnp.where(jnp.arange(len(fired)) < self.length, fired, len(fired))
        spiked = jnp.zeros(len(fired)).at[listed].set(1, mode="drop")
        return spiked if counts is None else spiked * counts[self.row]

    @property
    def total(self) -> Float[Array, ""]:
        if self.history.counts is None:
            return self.length.astype(float)
        return self.for_each(lambda _, count, so_far: so_far + count, jnp.zeros(()))


def _for_each_true(flags: Flags, size: int, body: Callable[[Index, T], T], start: T) -> T:
    """Fold ``body(index, carry)`` over the true flags, peeling them off packed words."""
    words = _pack(flags, size)

    def from_word(k: Index, carry: T) -> T:
        def peel(both: tuple[Array, T]) -> tuple[Array, T]:
            word, carry = both
            lowest = lax.population_count(~word & (word - 1)).astype("int32")
            return word & (word - 1), body(lowest * len(words) + k, carry)

        return lax.while_loop(lambda both: both[0] != 0, peel, (get(words, k), carry))[1]

    if len(words) > 32:
        return _for_each_true(lambda part: words[part] != 0, len(words), from_word, start)
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(words)), from_word, start)


def _pack(flags: Flags, size: int) -> UInt32[Array, " words"]:
    """One bit per neuron. Bit b of word k is neuron b × words + k, so packing is vectorised."""
    n_words = math.ceil(size / 32)
    words = jnp.zeros(n_words, "uint32")
    for bit, start in enumerate(range(0, size, n_words)):
        part = jnp.where(flags(slice(start, start + n_words)), jnp.uint32(1 << bit), jnp.uint32(0))
        words |= lax.pad(part, jnp.uint32(0), [(0, n_words - len(part), 0)])
    return words
