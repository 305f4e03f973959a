"""What a recording's filters do to each frequency."""

import functools
import math

import numpy as np
from jaxtyping import Bool, Complex, Float

from pcdyn.fitting.filters import Filters
from pcdyn.io.filters import AbstractFilter

Frequencies = Float[np.ndarray, " frequencies"]
Gains = Complex[np.ndarray, " frequencies"]

# Nearer to a cutoff than these multiples of it, the gain depends much on the filter's kind.
_LOWPASS_EDGE = 0.8
_HIGHPASS_EDGE = 2.0
_ANALOG_RATE = 64  # In cutoffs. At this rate a digital filter stands for an amplifier's.
_REACH = 20  # An impulse response is followed for so many periods of the cutoff,
_MIN_REACH = 2048  # and so many samples, since a cutoff near Nyquist's frequency rings long.
_PADDING = 4  # Its transform is this much finer than it need be, and can be interpolated.


def gain_before_sampling(filters: Filters, frequencies: Frequencies) -> Gains:
    """That of a low-pass that ran before the samples were taken, and so also on their aliases."""
    if not (filters.decimated and filters.lowpass):
        return np.ones(len(frequencies), complex)
    return _gain(filters.lowpass, _ANALOG_RATE * filters.lowpass.cutoff, frequencies)


def gain_after_sampling(filters: Filters, rate: float, frequencies: Frequencies) -> Gains:
    """That of the filters that ran on the samples."""
    gains = np.ones(len(frequencies), complex)
    for acting in filters.acting(rate):
        gains *= _gain(acting, rate, frequencies)
    return gains


def passband(filters: Filters, rate: float) -> tuple[float, float]:
    """The lowest and the highest frequency that a fit can trust."""
    lowpass = filters.lowpass if filters.lowpass in filters.acting(rate) else None
    low = _HIGHPASS_EDGE * filters.highpass.cutoff if filters.highpass else 0.0
    return low, _LOWPASS_EDGE * lowpass.cutoff if lowpass else np.inf


def is_passed(
    filters: Filters, rate: float, frequencies: Frequencies
) -> Bool[np.ndarray, " frequencies"]:
    """Which frequencies lie in the `passband`."""
    low, high = passband(filters, rate)
    return (low <= frequencies) & (frequencies <= high)


def _gain(which: AbstractFilter, rate: float, frequencies: Frequencies) -> Gains:
    known, gains = _table(which, rate)
    found = np.interp(abs(frequencies), known, gains, right=0)
    return np.where(frequencies < 0, found.conj(), found)


@functools.lru_cache(16)
def _table(which: AbstractFilter, rate: float) -> tuple[Frequencies, Gains]:
    reach = max(math.ceil(_REACH * rate / which.cutoff), _MIN_REACH)
    lags = np.arange(-reach, reach + 1)
    taps = np.zeros(2 * _PADDING * reach)
    taps[lags[1:]] = np.diff(which.step_response(rate, lags))
    return np.fft.rfftfreq(len(taps), 1 / rate), np.fft.rfft(taps)
