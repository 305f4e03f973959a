"""What a recording's filters may have been, where its description leaves that open."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from pcdyn.core.errors import option_error
from pcdyn.io.filters import AbstractFilter, HighPass, LowPass

MAX_CUTOFF = 10
"""In sampling rates. A low-pass above this leaves no trace in the samples."""
_SAMPLES_PER_PERIOD = 32  # With this many in a period of its cutoff, a low-pass is as if analog.
_MAX_OVERSAMPLING = 32
_REACH = 4  # How far a filter sees, in periods of its cutoff.
# The commonest kinds and orders, beside the Butterworth filter of the order that was given.
_USUAL = {
    "lowpass": [("fir", 4), ("butterworth", 2), ("causal", 2), ("causal", 1), ("bessel", 4)],
    "highpass": [("fir", 4), ("butterworth", 2), ("causal", 1), ("causal", 2)],
}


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

    def acting(self, rate: float) -> list[AbstractFilter]:
        """Those that change a series at this rate, with the longest first."""
        found: list[AbstractFilter] = [self.highpass] if self.highpass else []
        if self.lowpass and self.lowpass.cutoff < rate / 2:
            found.append(self.lowpass)
        return found

    def oversampling(self, rate: float) -> int:
        """At how many times in each sampling interval a model must be evaluated."""
        if not (self.decimated and self.lowpass and self.lowpass.cutoff <= MAX_CUTOFF * rate):
            return 1
        return min(math.ceil(_SAMPLES_PER_PERIOD * self.lowpass.cutoff / rate), _MAX_OVERSAMPLING)

    def is_above_nyquist(self, rate: float) -> bool:
        """Whether the low-pass can only have run before the samples were decimated."""
        return bool(self.decimated and self.lowpass and self.lowpass.cutoff >= rate / 2)

    def look_ahead(self, rate: float) -> int:
        """How many samples after the recording's end reach into it through a zero-phase filter."""
        cutoffs = [x.cutoff for x in self.acting(rate) if not x.is_causal]
        return math.ceil(_REACH * rate / min(cutoffs, default=math.inf))

    def reach(self, rate: float) -> int:
        """How many samples before the recording's start reach into it."""
        cutoffs = [each.cutoff for each in (self.lowpass, self.highpass) if each]
        return math.ceil(_REACH * rate / min(cutoffs, default=math.inf))


@dataclass(frozen=True)
class Reading:
    """One phase for each filter, causal or zero. A verdict must hold under every reading.

    Within a reading, each model takes the filters with which it fits best.

    Attributes:
        starts: The filters to search with, one for each high-pass.
        changes: Every choice for the fields of `Filters`, to try in turn.
    """

    starts: list[Filters]
    changes: list[dict[str, Any]]


def readings(stated: Filters, rate: float) -> list[Reading]:
    """One reading if the filters' kinds are known, and twice as many for each that is not."""
    could_be_decimated = replace(stated, decimated=True).oversampling(rate) > 1
    decimations = [False, True] if could_be_decimated else [False]
    found = []
    for lows, highs in product(_by_phase(stated.lowpass), _by_phase(stated.highpass)):
        changes = [{"highpass": x} for x in highs]
        changes += [{"lowpass": x, "decimated": d} for x, d in product(lows, decimations)]
        found.append(Reading([Filters(lows[0], x) for x in highs], changes))
    return found


def possible_kinds(stated: AbstractFilter | None) -> list[Any]:
    """The filters that it may be, with the zero-phase ones first."""
    return [each for group in _by_phase(stated) for each in group]


def _by_phase(stated: AbstractFilter | None) -> list[list[Any]]:
    """The zero-phase filters that it may be and the causal ones, or only itself."""
    if stated is None or stated.kind != "unknown":
        return [[stated]]
    designs = [*_USUAL[stated.band], ("butterworth", stated.order), ("causal", stated.order)]
    options = [replace(stated, kind=kind, order=order) for kind, order in dict.fromkeys(designs)]
    return [[x for x in options if not x.is_causal], [x for x in options if x.is_causal]]
