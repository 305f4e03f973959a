"""What the page is sent for each position of its controls: the curves, and texts about them."""

import base64
from typing import Any

import numpy as np

from pcdyn.explorer.curves import Columns, Curves, curves, regime
from pcdyn.explorer.program import program
from pcdyn.explorer.settings import Settings

_NO_PREDICTION = "At θ = 0 no layer predicts the stimulus, so it moves nothing"


def content(settings: Settings) -> dict[str, Any]:
    """The JSON that `draw` in page.js takes.

    "sources" has the columns of each of the plots' data sources, and "texts" has each text by the
    id of its element.
    """
    shown = curves(settings)
    # A logarithmic axis cannot show 0, and NaN leaves a gap in a line.
    gain = {name: np.where(column > 0, column, np.nan) for name, column in shown.gain.items()}
    sources = {"response": _encoded(shown.response), "gain": _encoded(gain)}
    return {"sources": sources, "texts": _texts(settings, shown)}


def _encoded(columns: Columns) -> dict[str, str]:
    """Each column as little-endian float32 in base 64, which unlike JSON's numbers can hold NaN."""
    encoded = {}
    for name, column in columns.items():
        encoded[name] = base64.b64encode(column.astype("<f4").tobytes()).decode()
    return encoded


def _texts(settings: Settings, shown: Curves) -> dict[str, str]:
    """Each text by the id of its element. An empty one clears what was there."""
    has_rival = "rival.u1.state" in shown.response
    ratios = " and ".join(f"{ratio:.4g}".replace("inf", "∞") for ratio in shown.modal_ratios)
    texts = {
        "likeness": _likeness(settings, shown, has_rival),
        "phase-note": "",
        "damping": f"ζ = {shown.local_ratio:.4f}: {regime(shown.local_ratio)}",
        "modal": f"The two layers move together in two modes, with ζ = {ratios}.",
        "gain-note": _highest_gain(shown),
        "code": program(settings, with_rival=has_rival),
    }
    if settings.theta == 0:
        texts["phase-note"] = f"{_NO_PREDICTION}: without noise, the states stay at 0. Raise θ."
        texts["gain-note"] = (
            f"{_NO_PREDICTION}: the gain is 0, which this axis cannot show. Raise θ."
        )
    return texts


def _highest_gain(shown: Curves) -> str:
    """A sentence on the peak of the massive u1's gain."""
    gain = shown.gain["massive.u1.state"]
    frequency = shown.gain["frequency"][gain.argmax()]
    return (
        f"With mass, the highest gain of u₁ here is {gain.max():.4g}, "
        f"at a frequency of {frequency:.3g}."
    )


def _likeness(settings: Settings, shown: Curves, has_rival: bool) -> str:
    """A sentence on how near the rival comes to the model with mass, or on why it is not drawn."""
    if settings.rival == "none":
        return ""
    if not has_rival:
        return (
            "This rival is unstable: its states grow without end, so it is not drawn. "
            "Shorten its delay, or raise its friction."
        )
    if settings.theta == 0:  # The state with mass stays at 0, and has no range to compare with.
        return ""

    massive = shown.response["massive.u1.state"]

    def largest_gap_in_percent(kind: str) -> float:
        gap = abs(shown.response[f"{kind}.u1.state"] - massive).max()
        return 100 * (gap / np.ptp(massive))

    return (
        f"The largest gap to u₁ with mass is {largest_gap_in_percent('rival'):.1f} % of its range "
        f"for the rival, and {largest_gap_in_percent('massless'):.1f} % for the massless twin."
    )
