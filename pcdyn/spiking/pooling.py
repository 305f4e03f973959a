"""A dense weighted sum in far fewer operations, where runs of sources have the same weights.

In a network of pools, such as Wang's (2002), each cell of a pool reaches a given target with the
same weight. The matrix is then a product: the sources are added up by pool, and each pool's total
is spread over the targets. What that gets wrong, such as the missing synapse from a cell to
itself, is put right by a sparse remainder.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.faults import is_traced
from pcdyn.core.model import State
from pcdyn.spiking.wired import Synapses
from pcdyn.spiking.wiring import Wiring

# A smaller matrix is summed about as quickly as the extra stages start.
_MIN_PLACES = 2**14
# Pooling is used if it leaves at most this share of the visits. Some are slower than dense ones.
_MAX_SHARE = 1 / 16
# Two neighbours in a pool differ where each lacks the synapse to itself.
_MAX_DIFFERENCES = 2


class Weighted(NamedTuple):
    """Synapses, and their weights in the wiring's rows. None stands for weights of 1."""

    wiring: Wiring
    weights: Float[Array, " places"] | None


class Pooling(NamedTuple):
    """A matrix as `spread` times `gather`, plus any `remainder`."""

    gather: Weighted
    spread: Weighted
    remainder: Weighted | None


def poolings(projections: Mapping[str, Synapses], state: State | None) -> dict[str, Pooling]:
    """A pooling for each projection that gains by one, in a run that goes on from this state."""
    found = {}
    for name, synapses in projections.items():
        if not _may_be_pooled(synapses):
            continue
        # Weights that JAX traces may each need a derivative, and a state's may have been edited.
        path = f"{name}.weight"
        in_state = state[path] if state is not None and path in state else synapses.weight
        if is_traced(synapses.weight, synapses.wiring, in_state):
            continue
        if in_state is synapses.weight or np.array_equal(in_state, synapses.weight):
            with jax.ensure_compile_time_eval():
                found[name] = _pooling(np.asarray(synapses.weight), synapses.wiring)
    return {name: pooling for name, pooling in found.items() if pooling is not None}


def _may_be_pooled(synapses: Synapses) -> bool:
    wiring = synapses.wiring
    has_whole_rows = wiring.n_blocks == 1 and wiring.width > 1 and wiring.kernels is None
    is_large = wiring.synapses.places >= _MIN_PLACES
    is_fixed = synapses.active_rule is None
    return synapses.sums_over_sources and is_fixed and has_whole_rows and is_large


def _pooling(weights: np.ndarray, wiring: Wiring) -> Pooling | None:
    rows = _in_rows(weights, wiring)
    n_targets = wiring.n_targets
    budget = _MAX_SHARE * rows.size

    starts_pool = np.count_nonzero(rows[1:] != rows[:-1], axis=1) > _MAX_DIFFERENCES
    pool_of_row = np.append(0, np.cumsum(starts_pool))
    n_pools = int(pool_of_row[-1]) + 1
    if n_pools * n_targets > budget:
        return None

    members = np.split(rows, np.flatnonzero(starts_pool) + 1)
    # Of three rows, at most one lacks any given synapse.
    typical = np.stack([np.median(x[:3], axis=0) if len(x) > 2 else x[0] for x in members])
    is_different = np.concatenate([x != row for x, row in zip(members, typical, strict=True)])
    wrong_rows, wrong_targets = np.divmod(np.flatnonzero(is_different), n_targets)
    if n_pools * n_targets + len(wrong_rows) > budget:
        return None

    sources = wiring.sources(np)
    n_sources = wiring.n_groups
    pools = np.arange(n_pools)
    gather = Wiring.build(sources, pool_of_row, (n_sources, n_pools), width=1)
    spread = Wiring.build(pools, np.zeros_like(pools), (n_pools, n_targets), width=n_targets)
    remainder = None
    if len(wrong_rows):
        errors = rows[wrong_rows, wrong_targets] - typical[pool_of_row[wrong_rows], wrong_targets]
        sparse = Wiring.build(sources[wrong_rows], wrong_targets, (n_sources, n_targets), width=1)
        remainder = Weighted(sparse.indexed(), jax.device_put(errors))
    return Pooling(
        gather=Weighted(gather.indexed(), None),
        spread=Weighted(spread, jax.device_put(typical.ravel())),
        remainder=remainder,
    )


def _in_rows(weights: np.ndarray, wiring: Wiring) -> Float[np.ndarray, "rows targets"]:
    """The weights, with 0 in the gaps."""
    layout = wiring.synapses
    if layout.position is None:
        return weights.reshape(layout.shape)
    places = np.zeros(layout.places, weights.dtype)
    places[np.asarray(layout.position)] = weights
    return places.reshape(layout.shape)
