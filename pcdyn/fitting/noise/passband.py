"""The frequencies that a low-pass filter has left in a recording.

Whitening would amplify what is left in a stopband, which tells more about the filter than about
the response. The smoothest model would win there, right or wrong.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view

from pcdyn.fitting.noise.cosines import TINY, CosineTransform, Rows, Series

FLAT_SHARE = 0.8  # A filter's gain is nearly even up to this share of its cutoff.
_MIN_COSINES = 16  # A run keeps so many under any filter, or a fit would absorb them all.

_SEGMENTS = 6  # With so many to a run, most miss the transients of a response.
_MIN_SEGMENT = 32  # A shorter one has too few frequencies to show a plateau and a fall.
_MAX_SEGMENT = 4096  # A longer one would add time, and only find cutoffs that are hardly used.
_MIN_EDGE_BIN = 6  # The octave below a lower bin holds the window's leakage from the response.
_EDGE_RATIO = 1.03  # The power at a cutoff is the mean up to this multiple of it.

# In log power, from the plateau: the octave below a candidate for the cutoff.
_MAX_TILT = 1.2  # Between its halves. A random walk has 0.7, and a window's leakage over 2.
_MAX_RISE = 2.0  # From the frequencies below it, which scatter by less.
_EDGE = 1.0  # The fall at the cutoff.
_CLIFF = 4.5  # The fall an octave above. A random walk has 2, and a filter of order four has 6.
_STOPBAND = 1.5, 2.5  # Where that fall is measured, in cutoffs.
_SHEER_CLIFF = 8.0  # The step response of a second-order system falls by 6.
_SHEER_DEPTH = 12.0  # The fall in all. A smooth response mostly meets the noise sooner.


class Passband:
    """An orthonormal map from series to shorter ones, which have only the passband's cosines.

    Args:
        data: The recording, run after run.
        runs: The sample times of each run.
        cutoff: That of a known filter, as a share of Nyquist's frequency. A lower one that shows
            in the data overrides it.

    Attributes:
        top: The passband's end, as a share of Nyquist's frequency.
        transform: That of the shorter series.
    """

    def __init__(self, data: Series, runs: Sequence[np.ndarray], cutoff: float | None) -> None:
        self._full = CosineTransform(runs)
        lowest = min(cutoff or np.inf, apparent_cutoff(self._full.split(data)))
        self.top = min(FLAT_SHARE * lowest, 1.0)

        lengths = self._full.lengths
        counts = np.clip(np.ceil(self.top * lengths).astype(int), _MIN_COSINES, lengths)
        self._is_kept = np.concatenate(
            [np.arange(length) < count for length, count in zip(lengths, counts, strict=True)]
        )
        self.transform = CosineTransform([np.arange(count) for count in counts])

    def __call__(self, rows: Rows) -> Float[np.ndarray, "*rows m"]:
        if self._is_kept.all():
            return rows
        return self.transform.inverse(self._full(rows)[..., self._is_kept])


def apparent_cutoff(runs: Sequence[Series]) -> float:
    """The share of Nyquist's frequency where the power falls as behind a filter, or infinity."""
    longest = max(map(len, runs))
    if longest < _MIN_SEGMENT:
        return np.inf

    # Short segments show the noise without the response, so a moderate fall is enough.
    steady = _Edges(runs, int(np.clip(longest // _SEGMENTS, _MIN_SEGMENT, _MAX_SEGMENT)))
    ends_plateau = (abs(steady.tilt) < _MAX_TILT) & (steady.fall > _CLIFF)

    # Only long ones resolve a low cutoff. There the fall must be more than a response makes.
    fine = _Edges(runs, min(longest, _SEGMENTS * _MAX_SEGMENT))
    is_sheer = (fine.fall > _SHEER_CLIFF) & (fine.depth > _SHEER_DEPTH)
    return min(steady.first(ends_plateau), fine.first(is_sheer))


class _Edges:
    """The candidates for a cutoff, and how log power falls from the octave below each.

    Attributes:
        tilt: The fall between the halves of that octave.
        fall: That to the stopband, about an octave above the candidate.
        depth: That to the highest frequencies.
    """

    def __init__(self, runs: Sequence[Series], segment: int) -> None:
        log_power = np.log(_median_periodogram(runs, segment) + TINY)
        count = len(log_power)
        bins = np.arange(_MIN_EDGE_BIN, count - 2)
        self._frequencies = 2 * bins / segment

        # Sums from the start give the mean over any range of bins, for all candidates at once.
        sums = np.r_[0, np.cumsum(log_power)]

        def mean(start: np.ndarray | int, stop: np.ndarray) -> np.ndarray:
            return (sums[stop] - sums[start]) / (stop - start)

        plateau = mean(bins // 2, bins)
        self.tilt = mean(bins // 2, 3 * bins // 4) - mean(3 * bins // 4, bins)
        start = np.minimum(_STOPBAND[0] * bins, (bins + count) / 2).astype(int)
        stop = np.minimum(_STOPBAND[1] * bins, count).astype(int)
        self.fall = plateau - mean(start, stop)
        self.depth = plateau - np.median(log_power[count // 2 :])

        at_edge = mean(bins, np.minimum(np.ceil(_EDGE_RATIO * bins).astype(int), count))
        # A low-pass filter passes what is slower too, whereas power is low below a sinusoid.
        passes_slower = mean(1, bins // 2) > plateau - _MAX_RISE
        self._is_edge = passes_slower & (at_edge < plateau - _EDGE)

    def first(self, is_cliff: Bool[np.ndarray, " candidates"]) -> float:
        """The lowest edge of those cliffs as a share of Nyquist's frequency, or infinity."""
        return float(self._frequencies[is_cliff & self._is_edge].min(initial=np.inf))


def _median_periodogram(runs: Sequence[Series], length: int) -> Float[np.ndarray, " bins"]:
    """Welch's, with the median over segments, which steady noise sets and transients do not."""
    long_runs = [run for run in runs if len(run) >= length]
    segments = np.vstack([sliding_window_view(run, length)[:: length // 2] for run in long_runs])
    centred = segments - segments.mean(axis=1, keepdims=True)
    return np.median(abs(np.fft.rfft(centred * np.hanning(length))) ** 2, axis=0)
