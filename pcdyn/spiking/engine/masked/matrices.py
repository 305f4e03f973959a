"""Fixed weights as dense matrices, so that delivering spikes is one matrix product.

Under `vmap`, the members of a batch then share each read of a weight.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.spiking.engine.step.schedule import Schedule
from pcdyn.spiking.wiring import Rows, Wiring

# Gathering and scattering one synapse takes longer than so many entries of a product.
_MAX_ENTRIES_PER_SYNAPSE = 64
# A matrix may take more memory than the wiring's rows do only up to this many entries.
_MAX_PADDED_ENTRIES = 2**25


class Matrices:
    """A matrix for each projection whose weights are fixed, and whose wiring is dense enough.

    They are made once, outside the loop over steps.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._by_identity: dict[tuple[int, int], Array] = {}
        for projection in schedule.projections.values():
            wiring = projection.wiring
            if projection.weight_key not in schedule.fixed_weights or not suits_matrix(wiring):
                continue
            rows = Rows(wiring)
            weights = projection.packed_weights
            self._by_identity[id(wiring), id(weights)] = rows.as_matrix(weights)
            ones = wiring.weights.pack(jnp.ones(wiring.weights.size))
            self._by_identity[id(wiring), id(None)] = rows.as_matrix(ones)

    def find(self, wiring: Wiring, weights: Array | None) -> Float[Array, "sources targets"] | None:
        """The matrix of these weights, or with None of how many synapses join each pair."""
        return self._by_identity.get((id(wiring), id(weights)))


def suits_matrix(wiring: Wiring) -> bool:
    """Whether a matrix product is quicker than visiting the wiring's rows, and not too large."""
    entries = wiring.n_groups * wiring.n_targets
    places = wiring.synapses.places
    is_dense_enough = entries <= _MAX_ENTRIES_PER_SYNAPSE * places
    return is_dense_enough and entries <= max(places, _MAX_PADDED_ENTRIES)
