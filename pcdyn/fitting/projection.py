"""Variable projection (Golub and Pereyra 1973): a readout's weights, solved at every point."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# A term that varies by less than this share of the largest one is constant, but for rounding.
_MIN_VARIATION = 1e-10
# Unit vectors whose Gram matrix has a smaller eigenvalue are dependent, but for rounding.
_MIN_EIGENVALUE = 1e-11


class Readouts(NamedTuple):
    """The weight of each term in each channel of a signal, and each channel's baseline."""

    weights: Float[np.ndarray, "channels terms"]
    baselines: Float[np.ndarray, " channels"]


class Explained(NamedTuple):
    """What a model makes of some channels of data.

    Attributes:
        residuals: The data less the prediction.
        jacobian: The prediction's derivatives, less what the readout can absorb of them.
        basis: Orthonormal directions in which the readout moves the prediction. The first is the
            baseline's.
        weights: Of each term in each channel.
        baselines: Of each channel.
        changes: The norm of each derivative before the readout absorbed any of it, if there is one.
    """

    residuals: Float[np.ndarray, "channels n"]
    jacobian: Float[np.ndarray, "values channels n"]
    basis: Float[np.ndarray, "directions n"]
    weights: Float[np.ndarray, "channels terms"]
    baselines: Float[np.ndarray, " channels"]
    changes: Float[np.ndarray, "values channels"] = np.zeros((0, 1))


def as_it_is(data: Float[np.ndarray, "1 n"], rows: Float[np.ndarray, "1+values 1 n"]) -> Explained:
    """For a signal that was observed with no readout."""
    no_basis = np.zeros((0, data.shape[1]))
    return Explained(data - rows[0], rows[1:], no_basis, np.ones((1, 1)), np.zeros(1))


def by_readout(
    data: Float[np.ndarray, "channels n"],
    rows: Float[np.ndarray, "1+values terms n"],
    constant: Float[np.ndarray, " n"],
) -> Explained:
    """With the least-squares weights of the terms, and of what a `constant` of 1 has become."""
    terms = rows[0]
    constant_norm = np.linalg.norm(constant)
    level = constant / constant_norm
    term_levels = terms @ level
    varying = terms - np.outer(term_levels, level)

    mixing = _orthonormalising(varying, np.linalg.norm(terms, axis=1).max())
    basis = np.vstack([level, mixing @ varying])
    data_levels = data @ level
    centred = data - np.outer(data_levels, level)
    coefficients = centred @ basis[1:].T
    weights = coefficients @ mixing
    baselines = (data_levels - weights @ term_levels) / constant_norm
    residuals = centred - coefficients @ basis[1:]

    # The weights are solved again at every point, so only the part of a change that they cannot
    # absorb moves the residuals. This is Kaufman's (1975) Jacobian, whose gradient is exact.
    changes = (weights @ rows[1:]).reshape(-1, data.shape[1])
    norms = np.sqrt(np.einsum("rn,rn->r", changes, changes)).reshape(len(rows) - 1, len(data))
    changes -= (changes @ basis.T) @ basis
    jacobian = changes.reshape(len(rows) - 1, *data.shape)
    return Explained(residuals, jacobian, basis, weights, baselines, norms)


def _orthonormalising(
    terms: Float[np.ndarray, "terms n"], largest_norm: float
) -> Float[np.ndarray, "rank terms"]:
    """The mixtures of the terms that are an orthonormal basis of their span."""
    gram = terms @ terms.T
    norms = np.sqrt(np.diag(gram))
    scales = 1 / np.where(norms > _MIN_VARIATION * largest_norm, norms, np.inf)
    eigenvalues, axes = np.linalg.eigh(scales[:, None] * gram * scales)
    kept = eigenvalues > _MIN_EIGENVALUE
    return (axes[:, kept] / np.sqrt(eigenvalues[kept])).T * scales
