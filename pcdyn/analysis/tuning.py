"""Tuning curves and orientation selectivity."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from pcdyn.analysis.trials import as_counts, as_trials
from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError

# The relative error allowed in the spacing of orientations, whose labels may have been rounded.
_SPACING_TOLERANCE = 0.02


def tuning_curves(counts: ArrayLike, labels: ArrayLike) -> Float[np.ndarray, "labels *cells"]:
    """Each cell's mean count for each distinct label, in the labels' sorted order.

    Args:
        counts: Spike counts, as [trials, *cells].
        labels: The stimulus of each trial.
    """
    counts, labels = as_trials(counts, labels)
    return np.stack([counts[labels == label].mean(axis=0) for label in np.unique(labels)])


def osi(curves: ArrayLike, angles: ArrayLike | None = None) -> Float[np.ndarray, " *cells"]:
    """The orientation selectivity index |Σ r exp(2iθ)| / Σ r. It is 0 for a silent cell.

    Args:
        curves: Mean responses r, as [orientations, *cells].
        angles: The orientations θ in radians. By default they divide half a turn evenly.
    """
    curves = np.atleast_1d(as_counts(curves))
    count = len(curves)
    angles = np.arange(count) * np.pi / count if angles is None else as_doubles(angles, "angles")
    if count < 2 or angles.shape != (count,) or not np.isfinite(angles).all():
        raise InputError(
            f"Got curves of shape {curves.shape} and angles of shape {angles.shape}. Give curves "
            "as [orientations, *cells], with 2 or more orientations and a finite angle for each."
        )

    # Orientations repeat after half a turn, so their angles are doubled.
    resultant = np.tensordot(np.exp(2j * angles), curves, 1)
    total = curves.sum(axis=0)
    return np.abs(resultant) / np.where(total > 0, total, 1)


def median_osi(
    counts: ArrayLike, labels: ArrayLike, *, least: float = 0.5
) -> tuple[float | None, int]:
    """The median OSI of the responsive cells, or None if there are none, and their number.

    Args:
        counts: Spike counts, as [trials, *cells].
        labels: The orientation of each trial, as an index, or in radians or degrees. The
            orientations must divide half a turn evenly. For others, call `osi` with their angles.
        least: The mean count per trial that makes a cell responsive.
    """
    counts, labels = as_trials(counts, labels)
    orientations = np.unique(labels)
    if not _divide_half_a_turn(orientations):
        raise InputError(
            f"The orientations {orientations} are not evenly spaced over half a turn. "
            "Use osi(tuning_curves(counts, labels), angles)."
        )

    is_responsive = counts.mean(axis=0) >= least
    selectivities = osi(tuning_curves(counts, labels))[is_responsive]
    if selectivities.size == 0:
        return None, 0
    return float(np.median(selectivities)), selectivities.size


def _divide_half_a_turn(orientations: np.ndarray) -> bool:
    """Whether sorted labels are consecutive indices, or angles spread evenly over half a turn."""
    if orientations.dtype.kind not in "iuf":
        return False

    gaps = np.diff(orientations)
    as_indices = 1
    in_radians = np.pi / len(orientations)
    in_degrees = 180 / len(orientations)
    return any(
        np.allclose(gaps, spacing, rtol=_SPACING_TOLERANCE)
        for spacing in (as_indices, in_radians, in_degrees)
    )
