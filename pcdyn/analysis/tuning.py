"""Tuning curves and orientation selectivity."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from pcdyn.analysis.trials import as_counts, as_trials
from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError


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
    total = curves.sum(axis=0)
    return np.abs(np.tensordot(np.exp(2j * angles), curves, 1)) / np.where(total > 0, total, 1)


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
    spacings = 1, np.pi / len(orientations), 180 / len(orientations)
    if labels.dtype.kind not in "iuf" or not any(
        np.allclose(np.diff(orientations), spacing, rtol=0.02) for spacing in spacings
    ):
        raise InputError(
            f"The orientations {orientations} are not evenly spaced over half a turn. "
            "Use osi(tuning_curves(counts, labels), angles)."
        )
    indices = osi(tuning_curves(counts, labels))[counts.mean(axis=0) >= least]
    return (float(np.median(indices)) if indices.size else None), indices.size
