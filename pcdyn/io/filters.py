"""The low-pass filter that a recording went through, so that a model can go through it too."""

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pcdyn.core.errors import InputError, option_error, unknown

KINDS = "butterworth", "causal", "bessel", "fir", "unknown"


@dataclass(frozen=True)
class LowPass:
    """A low-pass filter.

    Attributes:
        cutoff: In cycles per unit of time, so in Hz for a file.
        kind: "butterworth" runs forwards and backwards, as SciPy's `filtfilt` does. "causal" runs
            only forwards. "bessel" is an amplifier's, also causal. "fir" is MNE's default, a
            windowed sinc whose passband ends at the cutoff. "unknown" is for a file that states a
            cutoff and not its kind.
        order: That of one pass. "fir" has none.
    """

    cutoff: float
    kind: Literal["butterworth", "causal", "bessel", "fir", "unknown"] = "butterworth"
    order: int = 4

    def __post_init__(self) -> None:
        if not (isinstance(self.cutoff, numbers.Real) and 0 < self.cutoff < math.inf):
            raise option_error("lowpass= must be a frequency above 0, not {!r}.", self.cutoff)
        if self.kind not in KINDS:
            raise unknown("filter", self.kind, KINDS)
        if not (isinstance(self.order, numbers.Integral) and 1 <= self.order <= 16):
            raise InputError(f"A filter's order must be from 1 to 16, not {self.order!r}.")

    def at_rate(self, rate: float) -> Callable[[np.ndarray], np.ndarray]:
        """The filter for series along a last axis, which keep their end values beyond the ends."""
        from scipy import signal

        if self.cutoff >= rate / 2:
            raise option_error(
                "A low-pass at {:g} is above half the sampling rate of {:g}. Give lowpass= in "
                "cycles per unit of time, or leave it out.",
                self.cutoff,
                rate,
            )
        if self.kind in ("fir", "unknown"):  # MNE's rules for the transition band and the length.
            band = min(max(self.cutoff / 4, 2), rate / 2 - self.cutoff)
            taps = signal.firwin(round(3.3 * rate / band) | 1, self.cutoff + band / 2, fs=rate)
        else:
            design: Any = signal.bessel if self.kind == "bessel" else signal.butter
            options = {"norm": "mag"} if self.kind == "bessel" else {}
            sections = design(self.order, self.cutoff, fs=rate, output="sos", **options)
            reach = round((2 + self.order) * rate / min(self.cutoff, rate / 2 - self.cutoff))
            taps: Any = signal.sosfilt(sections, np.eye(1, 2 * reach + 1, reach)[0])
            taps = signal.sosfilt(sections, taps[::-1]) if self.kind == "butterworth" else taps
        return functools.partial(_convolved, taps)

    def __str__(self) -> str:
        names = {"butterworth": "zero-phase Butterworth", "causal": "causal Butterworth"}
        if self.kind == "unknown":
            return "of unknown kind"
        order = f" of order {self.order}"
        return "zero-phase FIR" if self.kind == "fir" else names.get(self.kind, "Bessel") + order


@dataclass(frozen=True)
class HighPass:
    """A high-pass filter, with the attributes of `LowPass`."""

    cutoff: float
    kind: Literal["butterworth", "causal", "bessel", "fir", "unknown"] = "unknown"
    order: int = 4

    def __post_init__(self) -> None:
        if not (isinstance(self.cutoff, numbers.Real) and 0 < self.cutoff < math.inf):
            raise option_error("highpass= must be a frequency above 0, not {!r}.", self.cutoff)
        if self.kind not in KINDS:
            raise unknown("filter", self.kind, KINDS)
        if not (isinstance(self.order, numbers.Integral) and 1 <= self.order <= 16):
            raise InputError(f"A filter's order must be from 1 to 16, not {self.order!r}.")


def _convolved(taps: np.ndarray, series: np.ndarray) -> np.ndarray:
    from scipy import signal

    lead = series.ndim - 1
    padded = np.pad(series, [(0, 0)] * lead + [(len(taps) // 2,) * 2], "edge")
    return signal.fftconvolve(padded, taps[(None,) * lead], "valid", axes=-1)


def as_lowpass(given: "float | LowPass | None") -> LowPass | None:
    """A filter from its cutoff alone, with 0 for none."""
    return (
        given if given is None or isinstance(given, LowPass) else LowPass(given) if given else None
    )
