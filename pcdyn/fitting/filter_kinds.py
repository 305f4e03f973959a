"""What a recording's filters may have been, where its description leaves that open."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from pcdyn.fitting.filters import Filters
from pcdyn.io.filters import AbstractFilter

# The commonest kinds and orders, beside the Butterworth filter of the order that was given.
_USUAL_DESIGNS = {
    "lowpass": [("fir", 4), ("butterworth", 2), ("causal", 2), ("causal", 1), ("bessel", 4)],
    "highpass": [("fir", 4), ("butterworth", 2), ("causal", 1), ("causal", 2)],
}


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
    # A description does not say whether the low-pass ran before decimation, so both are tried.
    decimation_matters = replace(stated, decimated=True).oversampling(rate) > 1
    decimations = [False, True] if decimation_matters else [False]

    found = []
    for lowpasses, highpasses in product(_by_phase(stated.lowpass), _by_phase(stated.highpass)):
        starts = [Filters(lowpasses[0], highpass) for highpass in highpasses]
        changes = [{"highpass": highpass} for highpass in highpasses]
        for lowpass, decimated in product(lowpasses, decimations):
            changes.append({"lowpass": lowpass, "decimated": decimated})
        found.append(Reading(starts, changes))
    return found


def possible_kinds(stated: AbstractFilter | None) -> list[Any]:
    """The filters that it may be, with the zero-phase ones first."""
    return [each for group in _by_phase(stated) for each in group]


def _by_phase(stated: AbstractFilter | None) -> list[list[Any]]:
    """The zero-phase filters that it may be and the causal ones, or only itself."""
    if stated is None or stated.kind != "unknown":
        return [[stated]]

    designs = [
        *_USUAL_DESIGNS[stated.band],
        ("butterworth", stated.order),
        ("causal", stated.order),
    ]
    distinct = dict.fromkeys(designs)  # The stated order may be a usual one.
    options = [replace(stated, kind=kind, order=order) for kind, order in distinct]
    zero_phase = [option for option in options if not option.is_causal]
    causal = [option for option in options if option.is_causal]
    return [zero_phase, causal]
