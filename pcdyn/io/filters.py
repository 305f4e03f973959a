"""The filters that a recording went through, so that a model can go through them too."""

import abc
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

import numpy as np
from jaxtyping import Float, Int

from pcdyn.core.errors import InputError, option_error, unknown

Kind = Literal["butterworth", "causal", "bessel", "fir", "unknown"]
KINDS = get_args(Kind)
_DESCRIPTIONS = {
    "butterworth": "zero-phase Butterworth of order {}",
    "causal": "causal Butterworth of order {}",
    "bessel": "Bessel of order {}",
    "fir": "zero-phase FIR",
    "unknown": "of unknown kind",
}
_MAX_ORDER = 16
# A slower filter is designed at this many samples in a period of its cutoff, and interpolated.
_MAX_SAMPLES_PER_PERIOD = 10_000
# A transient of a unit step's response has ended once it is below this.
_NEGLIGIBLE_TRANSIENT = 1e-9

# MNE's default FIR filter is a sinc under a Hamming window. Its transition band is a share of the
# cutoff, but at least 2 Hz wide, and its length is so many periods of that width.
_FIR_TRANSITION_SHARE = 0.25
_MIN_FIR_TRANSITION = 2
_FIR_LENGTH = 3.3


class _TransitionBand(NamedTuple):
    """The frequencies between an FIR filter's passband and its stopband, in the cutoff's unit."""

    width: float
    centre: float


@dataclass(frozen=True)
class AbstractFilter(abc.ABC):
    """What `LowPass` and `HighPass` share. `cutoff` is in cycles per unit of time."""

    cutoff: float
    kind: Kind
    order: int

    band: ClassVar[Literal["lowpass", "highpass"]]

    def __post_init__(self) -> None:
        if not (isinstance(self.cutoff, numbers.Real) and 0 < self.cutoff < math.inf):
            raise option_error(self.band + "= must be a frequency above 0, not {!r}.", self.cutoff)
        if self.kind not in KINDS:
            raise unknown("filter", self.kind, KINDS)
        if not (isinstance(self.order, numbers.Integral) and 1 <= self.order <= _MAX_ORDER):
            raise InputError(
                f"A filter's order must be from 1 to {_MAX_ORDER}, not {self.order!r}."
            )

    @classmethod
    def of(cls, given: Any) -> Self | None:
        """A filter from itself, or from its cutoff in cycles per unit of time. 0 is no filter."""
        if given is None or isinstance(given, cls):
            return given
        if isinstance(given, numbers.Real) and given == 0:
            return None
        return cls(given)  # pyright: ignore[reportCallIssue]

    @property
    def is_causal(self) -> bool:
        """Whether its output depends only on the past."""
        return self.kind in ("causal", "bessel")

    def at_rate(self, rate: float) -> Callable[[np.ndarray], np.ndarray]:
        """The filter for series along a last axis, which keep their end values beyond the ends.

        Args:
            rate: Their samples per unit of time, so in Hz if the cutoff is.
        """

        def apply(series: np.ndarray) -> np.ndarray:
            return Convolution([self], rate, series.shape[-1])(series)

        return apply

    def step_response(self, rate: float, lags: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Its output `lags` samples after a unit step, at `rate` samples per unit of time."""
        design_rate = min(rate, _MAX_SAMPLES_PER_PERIOD * self.cutoff)
        taps = self._taps(design_rate)
        middle = len(taps) // 2

        # A high-pass lets the jump itself through. Only the rest is smooth enough to interpolate.
        jump = 1.0 if self.band == "highpass" else 0.0
        taps[middle] -= jump

        # A running sum of taps is the integral up to half a sample after the last of them.
        design_times = (np.arange(len(taps)) - middle + 0.5) / design_rate
        smooth_part = np.interp((lags + 0.5) / rate, design_times, np.cumsum(taps))
        return smooth_part + np.where(lags >= 0, jump, 0.0)

    def _taps(self, rate: float) -> Float[np.ndarray, " taps"]:
        """The response to an impulse at the middle sample, at `rate` samples per unit of time."""
        if self.kind == "unknown":
            raise InputError('A filter of unknown kind cannot be run. Name its kind, as "causal".')
        if self.cutoff >= rate / 2:
            raise option_error(
                "A filter at {:g} is above half the sampling rate of {:g}. "
                "Give " + self.band + "= in cycles per unit of time, or leave it out.",
                self.cutoff,
                rate,
            )
        return self._fir_taps(rate) if self.kind == "fir" else self._iir_taps(rate)

    def _fir_taps(self, rate: float) -> Float[np.ndarray, " taps"]:
        """Those of MNE's windowed sinc, at `rate` samples per unit of time."""
        from scipy import signal

        transition = self._transition_band(rate)
        length = round(_FIR_LENGTH * rate / transition.width)
        if length % 2 == 0:  # A zero-phase filter needs a middle tap.
            length += 1

        lowpass_taps: Any = signal.firwin(length, transition.centre, fs=rate)
        if self.band == "lowpass":
            return lowpass_taps
        # Spectral inversion: a high-pass is what the low-pass leaves out.
        return signal.unit_impulse(length, "mid") - lowpass_taps

    def _iir_taps(self, rate: float) -> Float[np.ndarray, " taps"]:
        """Those of a Butterworth or Bessel filter, at `rate` samples per unit of time."""
        from scipy import signal

        if self.kind == "bessel":
            # With this norm the gain is −3 dB at the cutoff, as it is for a Butterworth filter.
            sections = signal.bessel(
                self.order, self.cutoff, self.band, fs=rate, output="sos", norm="mag"
            )
        else:
            sections = signal.butter(self.order, self.cutoff, self.band, fs=rate, output="sos")

        # It rings longer with a higher order, and with a cutoff nearer to 0 or to half the rate.
        distance_from_edge = min(self.cutoff, rate / 2 - self.cutoff)
        half_length = round((2 + self.order) * rate / distance_from_edge)
        taps: Any = signal.sosfilt(sections, signal.unit_impulse(2 * half_length + 1, "mid"))
        if not self.is_causal:
            # The pass backwards makes the taps symmetric, so they need not be reversed again.
            taps = signal.sosfilt(sections, taps[::-1])
        return taps

    @abc.abstractmethod
    def _transition_band(self, rate: float) -> _TransitionBand:
        """That of the FIR filter by MNE's rules, at `rate` samples per unit of time."""

    @property
    def _usual_transition_width(self) -> float:
        """The width of that band, where it has room between 0 and half the sampling rate."""
        return max(_FIR_TRANSITION_SHARE * self.cutoff, _MIN_FIR_TRANSITION)

    def __str__(self) -> str:
        return _DESCRIPTIONS[self.kind].format(self.order)


@dataclass(frozen=True)
class LowPass(AbstractFilter):
    """A low-pass filter.

    Attributes:
        cutoff: In cycles per unit of time, so in Hz for a file.
        kind: "butterworth" runs forwards and backwards, as SciPy's `filtfilt` does. "causal" runs
            only forwards. "bessel" is an amplifier's, also causal. "fir" is MNE's default, a
            windowed sinc whose passband ends at the cutoff. With "unknown", a verdict must hold
            both for a causal and for a zero-phase filter.
        order: That of one pass. "fir" has none.
    """

    cutoff: float
    kind: Kind = "butterworth"
    order: int = 4

    band: ClassVar = "lowpass"

    def _transition_band(self, rate: float) -> _TransitionBand:
        width = min(self._usual_transition_width, rate / 2 - self.cutoff)
        return _TransitionBand(width, centre=self.cutoff + width / 2)


@dataclass(frozen=True)
class HighPass(AbstractFilter):
    """A high-pass filter. An amplifier's AC coupling is ``HighPass(cutoff, "causal", 1)``.

    Attributes:
        cutoff: In cycles per unit of time, so in Hz for a file.
        kind: As for `LowPass`, but "unknown" by default: amplifiers' high-passes are causal, and
            those of analysis programs seldom are.
        order: That of one pass. "fir" has none.
    """

    cutoff: float
    kind: Kind = "unknown"
    order: int = 4

    band: ClassVar = "highpass"

    def _transition_band(self, rate: float) -> _TransitionBand:
        width = min(self._usual_transition_width, self.cutoff)
        return _TransitionBand(width, centre=self.cutoff - width / 2)


class Convolution:
    """Filters in series, for series of one length that keep their end values beyond the ends.

    Each change in a series adds a step response. So the work depends on the series's length, and
    not on the filters', which for a high-pass is often far greater.

    Args:
        filters: At least one.
        rate: The samples per unit of time, so in Hz if the cutoffs are.
        length: The number of samples in a series.
    """

    def __init__(self, filters: Sequence[AbstractFilter], rate: float, length: int) -> None:
        from scipy import fft

        first, *others = filters
        lags = np.arange(-length, length + 1)
        step_response = first.step_response(rate, lags)
        for other in others:
            step_response = other.at_rate(rate)(step_response)

        # The step response is a step of the steady gain, plus a transient that dies away.
        passes_constants = all(each.band == "lowpass" for each in filters)
        self._steady_gain = 1.0 if passes_constants else 0.0
        transient = step_response - np.where(lags >= 0, self._steady_gain, 0.0)

        lags_that_matter = lags[abs(transient) > _NEGLIGIBLE_TRANSIENT]
        self._max_lag = int(abs(lags_that_matter).max(initial=0))
        kernel = transient[length - self._max_lag : length + self._max_lag + 1]

        # The FFT's convolution is circular. At this size, nothing wraps into the part that is kept.
        self._fft_size = fft.next_fast_len(length + self._max_lag + 1, real=True)
        self._kernel_spectrum = np.fft.rfft(kernel, self._fft_size)

    def __call__(self, series: Float[np.ndarray, "*rows n"]) -> Float[np.ndarray, "*rows n"]:
        changes = np.diff(series, prepend=series[..., :1])
        spectrum = np.fft.rfft(changes, self._fft_size) * self._kernel_spectrum
        convolved = np.fft.irfft(spectrum, self._fft_size)

        # The kernel starts at a negative lag, which delays the result by as much.
        transients = convolved[..., self._max_lag : self._max_lag + series.shape[-1]]
        return self._steady_gain * series + transients
