"""The filters that a recording went through, so that a model can go through them too."""

import abc
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
from jaxtyping import Float, Int

from pcdyn.core.errors import InputError, option_error, unknown

Kind = Literal["butterworth", "causal", "bessel", "fir", "unknown"]
KINDS = get_args(Kind)
_NAMES = {
    "butterworth": "zero-phase Butterworth of order {}",
    "causal": "causal Butterworth of order {}",
    "bessel": "Bessel of order {}",
    "fir": "zero-phase FIR",
    "unknown": "of unknown kind",
}
# A slower filter is designed at this many samples in a period of its cutoff, and interpolated.
_MAX_SAMPLES_PER_PERIOD = 10_000
_FIR_LENGTH = 3.3  # A Hamming window's, in periods of the transition band's width.


@dataclass(frozen=True)
class AbstractFilter(abc.ABC):
    """What `LowPass` and `HighPass` share."""

    cutoff: float
    kind: Kind
    order: int

    band: ClassVar[Literal["lowpass", "highpass"]]

    def __post_init__(self) -> None:
        if not (isinstance(self.cutoff, numbers.Real) and 0 < self.cutoff < math.inf):
            raise option_error(self.band + "= must be a frequency above 0, not {!r}.", self.cutoff)
        if self.kind not in KINDS:
            raise unknown("filter", self.kind, KINDS)
        if not (isinstance(self.order, numbers.Integral) and 1 <= self.order <= 16):
            raise InputError(f"A filter's order must be from 1 to 16, not {self.order!r}.")

    @classmethod
    def of(cls, given: Any) -> Self | None:
        """A filter from itself or from its cutoff alone, with 0 for none."""
        if given is None or isinstance(given, cls):
            return given
        is_zero = isinstance(given, numbers.Real) and given == 0
        return None if is_zero else cls(given)  # pyright: ignore[reportCallIssue]

    @property
    def is_causal(self) -> bool:
        """Whether its output depends only on the past."""
        return self.kind in ("causal", "bessel")

    def at_rate(self, rate: float) -> Callable[[np.ndarray], np.ndarray]:
        """The filter for series along a last axis, which keep their end values beyond the ends."""
        return lambda series: Convolution([self], rate, series.shape[-1])(series)

    def step_response(self, rate: float, lags: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Its output so many samples after a unit step."""
        design_rate = min(rate, _MAX_SAMPLES_PER_PERIOD * self.cutoff)
        taps = self._taps(design_rate)
        middle = len(taps) // 2
        # A high-pass lets the jump itself through. Only the rest is smooth enough to interpolate.
        jump = self.band == "highpass"
        taps[middle] -= jump
        # A running sum of taps is the integral up to half a sample after the last of them.
        times = (np.arange(len(taps)) - middle + 0.5) / design_rate
        return np.interp((lags + 0.5) / rate, times, np.cumsum(taps)) + jump * (lags >= 0)

    def _taps(self, rate: float) -> Float[np.ndarray, " taps"]:
        """The response to an impulse at the middle sample."""
        from scipy import signal

        if self.kind == "unknown":
            raise InputError('A filter of unknown kind cannot be run. Name its kind, as "causal".')
        if self.cutoff >= rate / 2:
            raise option_error(
                "A filter at {:g} is above half the sampling rate of {:g}. "
                "Give " + self.band + "= in cycles per unit of time, or leave it out.",
                self.cutoff,
                rate,
            )
        if self.kind == "fir":
            width, edge = self._transition(rate)
            length = round(_FIR_LENGTH * rate / width) | 1
            smoothing: Any = signal.firwin(length, edge, fs=rate)
            impulse = signal.unit_impulse(length, "mid")
            return smoothing if self.band == "lowpass" else impulse - smoothing
        design: Any = signal.bessel if self.kind == "bessel" else signal.butter
        options = {"norm": "mag"} if self.kind == "bessel" else {}
        sections = design(self.order, self.cutoff, self.band, fs=rate, output="sos", **options)
        reach = round((2 + self.order) * rate / min(self.cutoff, rate / 2 - self.cutoff))
        taps: Any = signal.sosfilt(sections, signal.unit_impulse(2 * reach + 1, "mid"))
        if not self.is_causal:
            taps = signal.sosfilt(sections, taps[::-1])
        return taps

    @abc.abstractmethod
    def _transition(self, rate: float) -> tuple[float, float]:
        """The width and the middle of the FIR filter's transition band, by MNE's rules."""

    def __str__(self) -> str:
        return _NAMES[self.kind].format(self.order)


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

    def _transition(self, rate: float) -> tuple[float, float]:
        width = min(max(self.cutoff / 4, 2), rate / 2 - self.cutoff)
        return width, self.cutoff + width / 2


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

    def _transition(self, rate: float) -> tuple[float, float]:
        width = min(max(self.cutoff / 4, 2), self.cutoff)
        return width, self.cutoff - width / 2


class Convolution:
    """Filters in series, for series of one length that keep their end values beyond the ends.

    Each change in a series adds a step response. So the work depends on the series's length, and
    not on the filters', which for a high-pass is often far greater.
    """

    def __init__(self, filters: Sequence[AbstractFilter], rate: float, length: int) -> None:
        from scipy import fft

        first, *others = filters
        lags = np.arange(-length, length + 1)
        step = first.step_response(rate, lags)
        for other in others:
            step = other.at_rate(rate)(step)
        self._steady_gain = float(all(x.band == "lowpass" for x in filters))
        transient = step - self._steady_gain * (lags >= 0)
        self._reach = int(abs(lags[abs(transient) > 1e-9]).max(initial=0))
        kept = transient[length - self._reach : length + self._reach + 1]
        self._size = fft.next_fast_len(length + self._reach + 1, real=True)
        self._spectrum = np.fft.rfft(kept, self._size)

    def __call__(self, series: Float[np.ndarray, "*rows n"]) -> Float[np.ndarray, "*rows n"]:
        changes = np.diff(series, prepend=series[..., :1])
        spectrum = np.fft.rfft(changes, self._size) * self._spectrum
        transients = np.fft.irfft(spectrum, self._size)[..., self._reach :]
        return self._steady_gain * series + transients[..., : series.shape[-1]]
