"""A value for each synapse, from any of the forms in which users give weights and delays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.arrays import as_numbers
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, diagnose, is_traced
from pcdyn.spiking.connectivity import is_sparse
from pcdyn.spiking.neuron_checks import check_time
from pcdyn.spiking.wiring import Wiring

# Each source has a group of rows for each different delay, and a step visits every delay.
_MAX_DELAYS = 4096
_MAX_GROUPS = 250_000_000
# Delays that agree to this many decimals of a ms are one, as 3 × 0.1 and 0.3 are.
_DELAY_DECIMALS = 6
# Rounding them is slow, so it is tried only if there are at most this many before it.
_MAX_UNROUNDED_DELAYS = 8 * _MAX_DELAYS


class Delays(NamedTuple):
    """The delays of a projection.

    Attributes:
        distinct: The different delays in ms, from the shortest.
        of_synapse: For each synapse, the index of its delay among those. None if there is only one.
    """

    distinct: tuple[float, ...]
    of_synapse: np.ndarray | None


def drawn(given: Any, wiring: Wiring) -> Any:
    """The flat values that a function or a sparse matrix gives. Anything else stays as it is."""
    if is_sparse(given):
        if given.shape != dense_shape(wiring):
            raise InputError(
                f"Its sparse matrix must have shape {dense_shape(wiring)}, not {given.shape}."
            )
        sources, targets = wiring.pairs(np)
        return np.ravel(given.tocsr()[targets, sources])
    return given(wiring.weights.size) if callable(given) else given


def weights_per_synapse(weight: Array, wiring: Wiring) -> Float[Array, " weights"]:
    """The flat weights, from one number, a flat array, a dense matrix or shared kernels."""
    _check_shape(weight, wiring, "weight")
    if weight.shape == dense_shape(wiring):
        return _from_dense(weight, wiring)
    xp: Any = jnp if is_traced(weight) else np
    return xp.broadcast_to(weight, wiring.weights.size)


def same_both_ways(weight: Array, wiring: Wiring) -> Float[Array, " weights"]:
    """The flat weights of a symmetric wiring, where both synapses of a pair have the first's."""
    sources, targets = wiring.pairs(np)
    pair = np.minimum(sources, targets).astype(np.int64) * wiring.n_targets
    pair += np.maximum(sources, targets)
    _, first_of_pair, pair_of_synapse = np.unique(pair, return_index=True, return_inverse=True)
    return weight[first_of_pair[pair_of_synapse]]


def refuse_diagonal(weight: Float[Array, "_ _"], offset: int) -> Float[Array, "_ _"]:
    """Refuse a matrix with weights from neurons to themselves, which would be dropped.

    Source i is the same neuron as target i + `offset`. Use the matrix that is returned, since
    under `jit` it carries the check.
    """
    xp = jnp if is_traced(weight) else np
    dropped = Fault(
        xp.diagonal(weight, -offset) != 0,
        "The weight matrix has a diagonal, but no neuron connects to itself",
        "Keep it with connectivity=AllToAll(self_connections=True), or set it to 0.",
        error=InputError,
    )
    return diagnose([dropped]).enforce(weight)


def delays_per_synapse(given: Any, wiring: Wiring, n_sources: int) -> Delays:
    """The delays, from any form that weights take. `n_sources` counts the whole population."""
    given = drawn(given, wiring)
    if is_traced(given):
        raise InputError("Delays are whole steps, so they cannot be traced. Pass plain numbers.")
    if np.ndim(given) == 0:
        check_time(given, "delay")
        return Delays((float(given),), None)
    if wiring.kernels is not None:
        raise InputError("Shared kernels take one delay.")

    delays = np.asarray(as_numbers(given, "delay", "ms"))
    _check_shape(delays, wiring, "delay")
    if delays.shape == dense_shape(wiring):
        sources, targets = wiring.pairs(np)
        delays = delays[targets, sources]
    if not 0 <= delays.min() <= delays.max() < np.inf:
        raise InputError("Each delay must be a finite number of ms, at least 0.")
    return _distinct_delays(delays, n_sources)


def _distinct_delays(delays: np.ndarray, n_sources: int) -> Delays:
    """Find the different values among the delays of all synapses, apart from rounding."""
    import pandas as pd

    # Hashing finds the few different values without sorting them all.
    unrounded_index, unrounded = pd.factorize(delays)

    # By way of its text, a float32 becomes the decimal that was meant, as 100.1 for 100.099998.
    rounded = [round(float(str(x)), _DELAY_DECIMALS) for x in unrounded[:_MAX_UNROUNDED_DELAYS]]
    distinct, index_of_unrounded = np.unique(rounded, return_inverse=True)

    max_distinct = min(_MAX_DELAYS, _MAX_GROUPS // n_sources)
    if len(unrounded) > _MAX_UNROUNDED_DELAYS or len(distinct) > max_distinct:
        raise InputError(
            f"It has {len(unrounded):,} different delays. The most is {_MAX_DELAYS:,}, and "
            f"{_MAX_GROUPS:,} over the number of sources. Round them to whole steps of dt."
        )

    of_synapse = None
    if len(distinct) > 1:
        of_synapse = index_of_unrounded.astype("uint16")[unrounded_index]
    return Delays(tuple(distinct.tolist()), of_synapse)


def dense_shape(wiring: Wiring) -> tuple[int, ...]:
    """(targets, sources) or, for shared kernels, (features, height, width, channels)."""
    if wiring.kernels is None:
        return (wiring.n_targets, wiring.n_sources)
    return (wiring.width, *(wiring.kernel_shape or ()))


def _check_shape(values: Array | np.ndarray | None, wiring: Wiring, name: str) -> None:
    count = wiring.weights.size
    dense = dense_shape(wiring)
    shape = None if values is None else values.shape
    if shape not in ((), (count,), dense):
        raise InputError(
            f"Its {name} must be one number, {count} values, or an array of shape {dense}, "
            f"but has shape {shape}."
        )


@jax.jit
def _from_dense(weight: Array, wiring: Wiring) -> Float[Array, " weights"]:
    """The entries of a dense matrix, or of shared kernels, for the synapses that exist."""
    if wiring.kernels is not None:
        column_per_feature = weight.reshape(wiring.width, -1).T
        return wiring.kernels.unpack(column_per_feature.ravel())
    sources, targets = wiring.pairs()
    return weight[targets, sources]
