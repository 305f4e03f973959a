"""Finding the few neurons that fired, without a branch for each that did not."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from pcdyn.core.in_place import get, put

T = TypeVar("T")
Index = Int[Array, ""]


class Spikes(NamedTuple):
    """A population's spikes in one step.

    Attributes:
        counts: The spikes of each neuron.
        fired: Starts with the indices of the neurons that fired. The rest is scratch space.
        length: How many neurons fired.
    """

    counts: Float[Array, " neurons"]
    fired: Int[Array, " neurons"]
    length: Index

    def for_each(self, body: Callable[[Index, Array, T], T], start: T) -> T:
        """Fold ``body(neuron, count, carry)`` over the neurons that fired."""

        def visit(k: Index, carry: T) -> T:
            neuron = get(self.fired, k)
            return body(neuron, get(self.counts, neuron), carry)

        return lax.fori_loop(jnp.int32(0), self.length, visit, start)

    @property
    def total(self) -> Float[Array, ""]:
        return self.for_each(lambda _, count, so_far: so_far + count, jnp.zeros(()))


def gather(counts: Float[Array, " neurons"], scratch: Int[Array, " neurons"]) -> Spikes:
    """List the neurons that fired, reusing `scratch` for the list."""
    words = _pack(counts)

    def from_word(k: Index, found: tuple[Array, Index]) -> tuple[Array, Index]:
        def peel(carry: tuple[Array, Array, Index]) -> tuple[Array, Array, Index]:
            word, fired, length = carry
            lowest = lax.population_count(~word & (word - 1)).astype("int32")
            return word & (word - 1), put(fired, lowest * len(words) + k, length), length + 1

        return lax.while_loop(lambda carry: carry[0] != 0, peel, (get(words, k), *found))[1:]

    nothing = (scratch, jnp.int32(0))
    return Spikes(counts, *lax.fori_loop(jnp.int32(0), jnp.int32(len(words)), from_word, nothing))


def _pack(counts: Float[Array, " neurons"]) -> UInt32[Array, " words"]:
    """One bit per neuron. Bit b of word k is neuron b × words + k, so packing is vectorised."""
    n_words = math.ceil(len(counts) / 32)
    words = jnp.zeros(n_words, "uint32")
    for bit, start in enumerate(range(0, len(counts), n_words)):
        part = jnp.where(counts[start : start + n_words] > 0, jnp.uint32(1 << bit), jnp.uint32(0))
        words |= lax.pad(part, jnp.uint32(0), [(0, n_words - len(part), 0)])
    return words
