"""The parameters of a projection's parts, laid out so that a stage can read each at its place."""

from collections.abc import Collection
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.spiking.engine.step.stages import AbstractContext, Indexer
from pcdyn.spiking.per_synapse import weights_per_synapse
from pcdyn.spiking.placement import Owner, map_arrays, owners_of
from pcdyn.spiking.wiring import Wiring

T = TypeVar("T")


class Placed(Generic[T]):
    """A rule, a kind of synapse, short-term plasticity or a bare array.

    Attributes:
        owners: Whose entries each of its arrays holds, by path.
        whole: The part, with each array flat and in the order in which the engines index it.
    """

    def __init__(self, part: T, wiring: Wiring) -> None:
        self.wiring = wiring
        self.owners = owners_of(part, wiring)
        self.whole = map_arrays(self._laid_out, part)

    def _laid_out(self, path: str, value: Array) -> Array:
        if self.owners[path] == "target":
            return value.ravel()
        if self.owners[path] == "source":
            return jnp.repeat(value.ravel(), self.wiring.lags)
        flat = jnp.asarray(weights_per_synapse(value, self.wiring))
        # A 0 in the gaps could be divided by, which would make derivatives NaN.
        return self.wiring.weights.pack(flat, in_gaps=flat[0])

    def only(self, owner: Owner) -> T:
        """The part for equations that use only one owner's arrays. The others are one number."""
        return map_arrays(lambda path, x: x if self.owners[path] == owner else x[0], self.whole)

    def at_synapse(self, at: AbstractContext, owners: Collection[Owner] | None = None) -> T:
        """The part as one synapse has it. If `owners` are given, only their arrays are read."""

        def entry(path: str, values: Array) -> Array:
            owner = self.owners[path]
            return getattr(at, owner)(values) if owners is None or owner in owners else jnp.ones(())

        return map_arrays(entry, self.whole)


def floats_at(indexer: Indexer, tree: Any) -> Any:
    """A tree with its arrays of floats read at one index. Any table of integers stays whole."""
    floats, others = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(indexer(floats), others)
