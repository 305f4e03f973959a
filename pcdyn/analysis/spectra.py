"""Power spectra by Welch's method."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.signal import welch

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError
from pcdyn.core.result import Result

_MS_PER_SECOND = 1000
# Samples count as evenly spaced if their gaps differ by no more than this share of the mean gap.
_MAX_UNEVENNESS = 0.5
# By default a run is so many segments long. More give a smoother spectrum, with coarser steps.
_SEGMENTS_PER_RUN = 16


def power_spectrum(
    signal: ArrayLike, dt: float, *, segment: int = 256
) -> tuple[Float[np.ndarray, " frequencies"], Float[np.ndarray, "frequencies *channels"]]:
    """Frequencies in Hz, and the power per Hz at each.

    Segments overlap by half, lose their mean, and pass through a Hann window.

    Args:
        signal: Samples, as [time, *channels].
        dt: The time between samples, in ms.
        segment: The number of samples in a segment.
    """
    signal = np.atleast_1d(as_doubles(signal, "The signal", "any"))
    dt = float(as_doubles(dt, "dt", "ms"))
    if not 0 < dt < np.inf:
        raise InputError(f"dt must be finite and above 0 ms, but got {dt}.")
    if not 2 <= segment <= len(signal):
        raise InputError(
            f"Cannot cut segments of {segment} samples from a signal of shape {signal.shape}. "
            "Put time on the first axis, and choose a segment that fits."
        )
    if not np.isfinite(signal).all():
        raise InputError("The signal has NaN or infinite samples. Remove or fill them.")
    return welch(signal, fs=_MS_PER_SECOND / dt, nperseg=segment, axis=0)


def measured_spectrum(
    run: Result, path: str, *, segment: int | None = None
) -> tuple[Float[np.ndarray, " frequencies"], Float[np.ndarray, "frequencies *units"]]:
    """Frequencies in cycles per unit of the model's time, and a recording's power at each.

    Compare it with `predicted_spectrum`. See `power_spectrum` for the method.

    Args:
        run: A run with evenly spaced samples. They must be close enough to resolve its fastest
            motion, which otherwise folds back into lower frequencies.
        path: The recording.
        segment: The number of samples in a segment. By default, a sixteenth of the run.
    """
    ts = np.asarray(run.ts, float)
    if not _is_evenly_spaced(ts):
        raise InputError("A spectrum needs one run with evenly spaced samples. Use every=....")
    if segment is None:
        segment = max(ts.size // _SEGMENTS_PER_RUN, 2)

    # With the model's unit of time taken for a second, Hz are cycles per that unit.
    dt = _MS_PER_SECOND * np.diff(ts).mean()
    return power_spectrum(run[path], dt, segment=segment)


def _is_evenly_spaced(ts: np.ndarray) -> bool:
    """Whether these are the sample times of a single run, at about equal gaps."""
    if ts.ndim != 1 or ts.size < 2:
        return False
    gaps = np.diff(ts)
    return bool(np.ptp(gaps) <= _MAX_UNEVENNESS * gaps.mean())


def band_power(
    signal: ArrayLike, dt: float, band: tuple[float, float], *, segment: int = 256
) -> Float[np.ndarray, " *channels"]:
    """The power between two frequencies in Hz, inclusive. See `power_spectrum` for the rest."""
    frequencies, density = power_spectrum(signal, dt, segment=segment)
    limits = as_doubles(band, "band")
    if limits.shape != (2,):
        raise InputError(f"band must be the lowest and the highest frequency, not {band!r}.")

    low, high = limits
    resolution = frequencies[1]  # They rise in equal steps from 0.
    in_band = (frequencies >= low) & (frequencies <= high)
    if not in_band.any():
        raise InputError(
            f"No frequency lies between {low:g} and {high:g} Hz: the spectrum has steps of "
            f"{resolution:g} Hz up to {frequencies[-1]:g} Hz. Widen the band or the segment."
        )
    return density[in_band].sum(axis=0) * resolution
