"""Checks for spike counts and for their labels."""

import numpy as np
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError


def as_counts(counts: ArrayLike) -> Float[np.ndarray, "..."]:
    """Spike counts, or rates in any unit, as floats that are finite and not negative."""
    counts = as_doubles(counts, "counts", "any")
    is_valid = np.isfinite(counts) & (counts >= 0)
    if not is_valid.all():
        raise InputError(f"Counts must be finite and at least 0, but got {counts[~is_valid][0]:g}.")
    return counts


def as_trials(
    counts: ArrayLike, labels: ArrayLike
) -> tuple[Float[np.ndarray, "trials *cells"], Shaped[np.ndarray, " trials"]]:
    """Counts with one row, and one label, for each trial."""
    if np.ma.is_masked(labels):
        raise InputError("A label is masked. Leave out the trials that have no label.")

    counts = as_counts(counts)
    labels = np.asarray(labels)
    if labels.ndim != 1 or counts.shape[:1] != labels.shape or not counts.size:
        raise InputError(
            f"Got counts of shape {counts.shape} and labels of shape {labels.shape}. "
            "Give counts as [trials, *cells], and one label for each trial."
        )
    # Only NaN differs from itself. Unlike np.isnan, this test takes labels of any type.
    if any(label is None or label != label for label in labels.tolist()):
        raise InputError("A label is NaN or missing. Leave out the trials that have no label.")
    return counts, labels
