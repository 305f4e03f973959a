"""The filters that a model goes through, and how much of its response they need."""

import math
from dataclasses import dataclass

from pcdyn.core.errors import option_error
from pcdyn.io.filters import AbstractFilter, HighPass, LowPass

MAX_CUTOFF = 10
"""In sampling rates. A low-pass above this leaves no trace in the samples."""
_SAMPLES_PER_PERIOD = 32  # With this many in a period of its cutoff, a low-pass is as if analog.
_MAX_OVERSAMPLING = 32  # The cost of evaluating a model grows in proportion.
_REACH = 4  # How far a filter sees, in periods of its cutoff.


@dataclass(frozen=True)
class Filters:
    """The filters that a model goes through.

    Attributes:
        decimated: Whether the low-pass ran at a much higher rate than the samples now have, as an
            amplifier's does. It then stopped a sharp onset from being aliased.
    """

    lowpass: LowPass | None = None
    highpass: HighPass | None = None
    decimated: bool = False

    def __post_init__(self) -> None:
        if self.lowpass and self.highpass and self.highpass.cutoff >= self.lowpass.cutoff:
            raise option_error(
                "A high-pass at {:g} and a low-pass at {:g} leave nothing. "
                "Give a highpass= that is below the lowpass=.",
                self.highpass.cutoff,
                self.lowpass.cutoff,
            )

    def __bool__(self) -> bool:
        return bool(self.lowpass or self.highpass)

    def require_trace_at(self, rate: float) -> None:
        """Refuse a low-pass that is so high that its cutoff must be in another unit."""
        if self.lowpass and self.lowpass.cutoff > MAX_CUTOFF * rate:
            raise option_error(
                "A low-pass at {:g} leaves no trace at a sampling rate of {:g}. Give lowpass= in "
                "cycles per unit of time, or leave it out.",
                self.lowpass.cutoff,
                rate,
            )

    def acting(self, rate: float) -> list[AbstractFilter]:
        """Those that change a series at this rate, with the longest first."""
        found: list[AbstractFilter] = [self.highpass] if self.highpass else []
        if self.lowpass and self.lowpass.cutoff < rate / 2:
            found.append(self.lowpass)
        return found

    def oversampling(self, rate: float) -> int:
        """At how many times in each sampling interval a model must be evaluated."""
        if not (self.decimated and self.lowpass):
            return 1
        if self.lowpass.cutoff > MAX_CUTOFF * rate:
            return 1
        needed = math.ceil(_SAMPLES_PER_PERIOD * self.lowpass.cutoff / rate)
        return min(needed, _MAX_OVERSAMPLING)

    def is_above_nyquist(self, rate: float) -> bool:
        """Whether the low-pass can only have run before the samples were decimated."""
        return bool(self.decimated and self.lowpass and self.lowpass.cutoff >= rate / 2)

    def look_ahead(self, rate: float) -> int:
        """How many samples after the recording's end reach into it through a zero-phase filter."""
        cutoffs = [each.cutoff for each in self.acting(rate) if not each.is_causal]
        return _samples_reached(cutoffs, rate)

    def reach(self, rate: float) -> int:
        """How many samples before the recording's start reach into it."""
        cutoffs = [each.cutoff for each in (self.lowpass, self.highpass) if each]
        return _samples_reached(cutoffs, rate)


def _samples_reached(cutoffs: list[float], rate: float) -> int:
    """How far the slowest of some filters sees."""
    if not cutoffs:
        return 0
    return math.ceil(_REACH * rate / min(cutoffs))
