"""From the evidence to a verdict that claims no more than the data show, and its reason."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from pcdyn.inertia.rivals import BUILT_IN
from pcdyn.inertia.thresholds import EXCLUDED

if TYPE_CHECKING:
    from pcdyn.inertia.evidence import Evidence

Verdict = Literal[
    "massive", "massive-or-delayed", "massive-or-deeper", "delayed", "massless", "undecided"
]

HEADLINES: dict[Verdict, str] = {
    "massive": "The response has mass",
    "delayed": "The response comes from a delayed loop, without mass",
    "massive-or-delayed": "The response has mass or a delayed loop, and the data cannot say which",
    "massive-or-deeper": "The response has a second time scale, which need not come from mass",
    "massless": "The response needs neither mass nor a delayed loop",
    "undecided": "These data do not settle whether the response has mass",
}

CHALLENGERS = "massive", "delayed"
"""The built-in models that add something to the massless one, which is their limit."""

_MODEL_NAMES = {
    "massless": "the massless model",
    "massive": "the massive model",
    "delayed": "the delayed loop",
}


def decide(evidence: "Evidence", is_overdamped: bool) -> tuple[Verdict, str]:
    """The verdict and its reason. See `Evidence.judge`."""
    users_rivals = [name for name in evidence.scores if name not in BUILT_IN]
    standing = _standing(evidence)
    if not standing:
        return _without_challenger(evidence, users_rivals)

    # First, mass against the loop. If both stand, the verdict is worded from the side of mass.
    leader = standing[0]
    other = "delayed" if leader == "massive" else "massive"
    lead = _beats_massless(evidence, leader)
    against_other = _against(evidence, leader, other)
    if leader == "massive" and not evidence.beats("delayed", "massive"):
        verdict, reason = _with_massive_leading(evidence, is_overdamped)
    elif leader == "delayed" and evidence.beats("delayed", "massive"):
        verdict = "delayed"
        reason = f"{lead} and {against_other}: both are ruled out."
    else:
        return "undecided", (
            f"{lead} but not {against_other}, which does not itself beat the "
            "massless model. More trials or less noise may settle it."
        )

    # What is faster than the recording resolves may be the work of the sampling or of a filter.
    fastest = min(evidence.time_scales[name] for name in standing)
    if fastest < evidence.resolved_above:
        return "undecided", (
            f"{lead}, but the difference lies within {fastest:.2g} sampling intervals, where "
            f"only {evidence.resolved_above:.2g} are resolved. Sample faster, or filter less."
        )

    # Last, each of the user's own rivals must lose to a model that stands.
    for rival in users_rivals:
        if not any(evidence.beats(model, rival) for model in standing):
            return "undecided", f"{lead} but not {_against(evidence, leader, rival)}."
        reason += " " + _capitalised(f"{_named(rival)} is ruled out too.")
    return verdict, reason


def _standing(evidence: "Evidence") -> list[str]:
    """The challengers that beat the massless model. If both do, not one that the other beats."""
    helping = [name for name in CHALLENGERS if evidence.beats(name, "massless")]
    return [
        name
        for name in helping
        if not any(evidence.beats(other, name) for other in helping if other != name)
    ]


def _with_massive_leading(evidence: "Evidence", is_overdamped: bool) -> tuple[Verdict, str]:
    """For a massive model that beats the massless one, and does not lose to the loop."""
    lead = _beats_massless(evidence, "massive")
    loop = _against(evidence, "massive", "delayed")
    beats_loop = evidence.beats("massive", "delayed")
    if beats_loop:
        lead += f" and {loop}."
    else:
        lead += f", but not {loop}, which remains possible."

    # Massless stages give a second time scale too, so only ringing speaks for mass.
    cascade = f"a cascade of massless stages (z = {evidence.cascade_z:.1f})"
    if evidence.rings:
        verdict = "massive" if beats_loop else "massive-or-delayed"
        return verdict, f"{lead} The response rings: ζ is below 1, and mass beats {cascade}."

    if is_overdamped:
        doubt = "the whole interval of ζ lies above 1"
    elif evidence.damping_limit >= 1:
        doubt = "ζ may be 1 or more"
    elif evidence.cascade_z > evidence.ringing_above:
        doubt = f"mass differs from {cascade} by only {evidence.cascade_gap:.2%} of the range"
    else:
        doubt = f"mass does not beat {cascade}"
    return "massive-or-deeper", f"{lead} The response is not shown to ring, since {doubt}."


def _without_challenger(evidence: "Evidence", users_rivals: list[str]) -> tuple[Verdict, str]:
    """For a massless model that neither mass nor the loop beats."""
    for rival in users_rivals:
        if evidence.beats(rival, "massless"):
            lead = _beats_massless(evidence, rival)
            return "undecided", f"{lead}, where mass and the delayed loop do not."

    mass_score = _score(evidence, "massive", "massless")
    loop_score = _score(evidence, "delayed", "massless")
    lead = (
        f"Neither mass ({mass_score}) nor a delayed loop ({loop_score}) clearly improves on the "
        "massless model"
    )

    # Finding no mass is not enough: the data must be good enough to rule it out.
    bound = f"{np.floor(10 * evidence.excluded) / 10:g}"  # Rounding up would claim too much.
    if evidence.excluded >= EXCLUDED:
        return "massless", f"{lead}, and every damping ratio up to {bound} is ruled out."

    remaining = "any damping ratio is" if bound == "0" else f"damping ratios above {bound} remain"
    return "undecided", (
        f"{lead}, but {remaining} possible. To call it massless, all up to {EXCLUDED:g} must be "
        "ruled out. More trials, less noise or faster sampling may settle it."
    )


def _beats_massless(evidence: "Evidence", model: str) -> str:
    """Such as "The delayed loop beats the massless model (z = 7.2)"."""
    return _capitalised(f"{_named(model)} beats {_against(evidence, model, 'massless')}")


def _against(evidence: "Evidence", model: str, other: str) -> str:
    """The other model with the score against it, such as "the massless model (z = 7.2)"."""
    return f"{_named(other)} ({_score(evidence, model, other)})"


def _score(evidence: "Evidence", model: str, other: str) -> str:
    """Such as "z = 7.2", with the gap if that is why a significant score does not count."""
    z = evidence.scores[model][other]
    if z > evidence.significant_above and not evidence.beats(model, other):
        return f"z = {z:.1f}, but by only {evidence.gaps[model][other]:.2%} of the range"
    return f"z = {z:.1f}"


def _named(model: str) -> str:
    return _MODEL_NAMES.get(model, f"the rival {model!r}")


def _capitalised(text: str) -> str:
    """Unlike `str.capitalize`, this keeps the capitals in a rival's name."""
    return text[0].upper() + text[1:]
