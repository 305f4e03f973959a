"""The directions in which a fit was free to move, and so to absorb noise."""

import numpy as np

from pcdyn.fitting.noise.cosines import Rows, Series

# Unit vectors whose Gram matrix has a smaller eigenvalue are dependent, up to rounding.
_MIN_EIGENVALUE = 1e-10


def orthonormal(tangents: Rows) -> Rows:
    """An orthonormal basis of their span. It has fewer rows if some are zero or dependent."""
    lengths = np.linalg.norm(tangents, axis=1, keepdims=True)
    units = tangents / np.where(lengths > 0, lengths, 1)
    eigenvalues, axes = np.linalg.eigh(units @ units.T)
    kept = eigenvalues > _MIN_EIGENVALUE
    return (axes[:, kept] / np.sqrt(eigenvalues[kept])).T @ units


def project_out(series: Series, basis: Rows) -> Series:
    """What a least-squares fit along an orthonormal `basis` leaves of `series`."""
    return series - (basis @ series) @ basis
