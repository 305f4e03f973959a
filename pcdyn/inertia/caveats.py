"""The notes under a verdict: what else could explain it, and when not to rely on it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pcdyn.inertia.thresholds import NEGLIGIBLE, POOR
from pcdyn.io.filters import HighPass, LowPass

if TYPE_CHECKING:
    from pcdyn.inertia.evidence import Evidence

_IF_EVOKED = "For an evoked response in EEG or MEG, use pcdyn evoked, or fit_evoked in Python."


def evidence_notes(evidence: "Evidence") -> list[str]:
    """What a reader should know about the quality of the fit, and about its verdict."""
    verdict, _ = evidence.judge()
    notes = []
    if evidence.explained >= POOR and evidence.poor_fit:
        notes.append(
            "The response hardly stands out from slow noise, so do not rely on the estimates "
            "or the verdict. Record a longer baseline, or more trials. " + _IF_EVOKED
        )
    elif evidence.poor_fit:
        notes.append(
            "No model describes this response, so do not rely on the estimates or the verdict. "
            "Look at the residuals, and try another readout. " + _IF_EVOKED
        )

    if verdict == "massive-or-deeper":
        notes.append(
            "This shows that the massless model is too simple for the response. It does not "
            "show mass: more massless layers, adaptation (such as a cell's sag) or AC coupling "
            "can do as well, and the fitted mass then only restates their time constants. "
            "If the recording went through a high-pass filter, state it."
        )

    notes.append(
        "Slow error neurons cannot be told from mass: in a linear model, errors that lag by T "
        "act exactly as a mass of γT. Only a recording of the errors, or a nonlinear response, "
        "can separate the two."
    )

    if verdict == "massless":
        notes.append(
            "The bound on ζ is for a readout like the massless fit's. One whose velocity term "
            "cancelled a second time scale exactly could hide any ζ ≥ 1."
        )
        if evidence.gain_limit > NEGLIGIBLE:
            notes.append(f"Slow noise leaves room for a gain of {evidence.gain_limit:.2g} in R².")
    return notes


def filter_notes(filters: Iterable[LowPass | HighPass | None]) -> list[str]:
    """What a reader should know about the filters that the models went through."""
    distinct = [each for each in dict.fromkeys(filters) if each]
    if not distinct:
        return []

    names = []
    for each in distinct:
        band = each.band.replace("pass", "-pass")
        names.append(f"a {band} at {each.cutoff:.4g} ({each})")
    note = f"The models went through {' and '.join(names)}."
    if any(each.kind == "unknown" for each in distinct):
        note += (
            " The verdict holds both for causal and for zero-phase filters, and each z is the "
            "least of those. State the kind if you know it, which may settle more."
        )
    return [note]
