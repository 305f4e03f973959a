"""From the rivals' fits to a verdict that claims no more than the data show."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pcdyn.fitting.noise.confidence import CRITICAL
from pcdyn.inertia.rivals import BUILT_IN

Verdict = Literal[
    "massive", "massive-or-delayed", "massive-or-deeper", "delayed", "massless", "undecided"
]

SIGNIFICANT = 3.0
"""The z-score of a significant gain. It exceeds 1.96 because a rival can take any time scale."""
RINGING = CRITICAL
"""The z-score by which mass must beat a cascade. That has more time scales, so it needs no more."""
VISIBLE = 0.005
"""The least change that matters, as a share of the response's range."""
RESOLVED = 0.5
"""The shortest time scale that matters, in sampling intervals."""
EXCLUDED = 3.0
"""The damping ratios that must be ruled out before a response is called massless."""
NEGLIGIBLE = 0.001
"""A gain in R² that is too small to care about."""
DETECTED = 5.0
"""The z-score of a response that is not just noise, which a free delay is good at fitting."""
POOR = 0.75
"""The least share of the explainable variance that a good fit explains."""

_MODELS = {
    "massless": "the massless model",
    "massive": "the massive model",
    "delayed": "the delayed loop",
}
HEADLINES: dict[Verdict, str] = {
    "massive": "The response has mass",
    "delayed": "The response comes from a delayed loop, without mass",
    "massive-or-delayed": "The response has mass or a delayed loop, and the data cannot say which",
    "massive-or-deeper": "The response has a second time scale, which need not come from mass",
    "massless": "The response needs neither mass nor a delayed loop",
    "undecided": "These data do not settle whether the response has mass",
}


@dataclass(frozen=True)
class Evidence:
    """The figures behind a verdict.

    Attributes:
        scores: ``scores[a][b]`` is how much better model a fits than model b, in standard
            deviations of the noise. Its square is a gain in deviance.
        gaps: Likewise, the largest gap between two fits, as a share of the response's range.
        time_scales: The massive and the delayed fit's shortest, in sampling intervals.
        excluded: The damping ratios up to this one are ruled out. It is 0 if a rival helps.
        gain: The massive fit's R² minus the massless one's.
        gain_limit: The largest such gain that the data leave room for, at 95 % confidence.
        explained: The best fit's share of the variance that is not sample-to-sample noise.
        response_z: How far the best fit stands out from a flat line, as a z-score.
        damping_limit: The upper end of the interval of ζ, if ζ is fitted below 1. Else infinite.
        cascade_z: The massive model's score against a cascade of real poles. With ζ ≥ 1 it is one
            itself, and this is 0.
        cascade_gap: The gap between those two.
        significant_above: The score at which one model beats another.
        ringing_above: The score at which mass beats the cascade.
        resolved_above: The shortest time scale that the sampling and any filter resolve.
    """

    scores: dict[str, dict[str, float]]
    gaps: dict[str, dict[str, float]]
    time_scales: dict[str, float]
    excluded: float
    gain: float
    gain_limit: float
    explained: float
    response_z: float
    damping_limit: float = np.inf
    cascade_z: float = 0.0
    cascade_gap: float = 0.0
    significant_above: float = SIGNIFICANT
    ringing_above: float = RINGING
    resolved_above: float = RESOLVED
    negligible = NEGLIGIBLE

    @property
    def z(self) -> float:
        """The massive model's score against the massless one."""
        return self.scores["massive"]["massless"]

    @property
    def effect(self) -> float:
        """The gap between those two."""
        return self.gaps["massive"]["massless"]

    @property
    def fastest(self) -> float:
        """The massive fit's shortest time scale."""
        return self.time_scales["massive"]

    @property
    def significant(self) -> bool:
        """Whether the massive model beats the massless one."""
        return self.beats("massive", "massless")

    @property
    def rings(self) -> bool:
        """Whether the response is shown to ring, which no massless stages can make it do."""
        beats_cascade = self.cascade_z > self.ringing_above and self.cascade_gap >= VISIBLE
        return self.damping_limit < 1 and beats_cascade

    @property
    def poor_fit(self) -> bool:
        """Whether the models miss much of the response, or find none."""
        return self.explained < POOR or self.response_z < DETECTED

    def beats(self, model: str, other: str) -> bool:
        """Whether a model fits visibly better than another, and by more than noise would."""
        score, gap = self.scores[model][other], self.gaps[model][other]
        return score > self.significant_above and gap >= VISIBLE

    def is_idle(self, model: str) -> bool:
        """Whether a model adds mass or a loop to the massless one, and does not beat it."""
        return model in BUILT_IN[1:] and not self.beats(model, "massless")

    def to_dict(self) -> dict[str, Any]:
        """All of these figures by name."""
        derived = "z", "effect", "fastest", "negligible", "rings"
        return {name: getattr(self, name) for name in derived} | vars(self)

    def judge(self, is_overdamped: bool = False) -> tuple[Verdict, str]:
        """The verdict, and in plain words what was ruled out or what stands in the way.

        Args:
            is_overdamped: Whether the whole interval of ζ is known to lie above 1. This changes
                only the words.
        """
        own = [name for name in self.scores if name not in BUILT_IN]
        helping = [name for name in BUILT_IN[1:] if self.beats(name, "massless")]
        standing = [a for a in helping if not any(self.beats(b, a) for b in helping if b != a)]
        if not helping:
            return self._judge_massless([name for name in own if self.beats(name, "massless")])
        first, second = sorted(BUILT_IN[1:], key=lambda name: name not in standing)
        lead = f"{_named(first)} beats {self._against(first, 'massless')}"
        if first == "massive" and not self.beats("delayed", "massive"):
            verdict, reason = self._judge_massive(is_overdamped)
        elif self.beats(first, second):
            verdict = "delayed"
            reason = f"{lead} and {self._against(first, second)}: both are ruled out."
        else:
            return "undecided", _sentence(
                f"{lead} but not {self._against(first, second)}, which does not itself beat the "
                "massless model. More trials or less noise may settle it."
            )
        if (fastest := min(self.time_scales[name] for name in standing)) < self.resolved_above:
            return "undecided", _sentence(
                f"{lead}, but the difference lies within {fastest:.2g} sampling intervals, where "
                f"only {self.resolved_above:.2g} are resolved. Sample faster, or filter less."
            )
        for name in own:
            if not any(self.beats(model, name) for model in standing):
                return "undecided", _sentence(f"{lead} but not {self._against(first, name)}.")
        others = [_sentence(f"{_named(name)} is ruled out too.") for name in own]
        return verdict, " ".join([_sentence(reason), *others])

    def notes(self) -> list[str]:
        """The other explanations that a reader of this result should know."""
        verdict, said = self.judge()[0], []
        if self.explained >= POOR and self.poor_fit:
            said.append(
                "The response hardly stands out from slow noise, so do not rely on the estimates "
                "or the verdict. Record a longer baseline, or more trials."
            )
        elif self.poor_fit:
            said.append(
                "No model describes this response, so do not rely on the estimates or the verdict. "
                "Look at the residuals, and try another readout."
            )
        if verdict == "massive-or-deeper":
            said.append(
                "This shows that the massless model is too simple for the response. It does not "
                "show mass: more massless layers, adaptation (such as a cell's sag) or AC coupling "
                "can do as well, and the fitted mass then only restates their time constants. "
                "If the recording went through a high-pass filter, state it."
            )
        said.append(
            "Slow error neurons cannot be told from mass: in a linear model, errors that lag by T "
            "act exactly as a mass of γT. Only a recording of the errors, or a nonlinear response, "
            "can separate the two."
        )
        if verdict == "massless":
            said.append(
                "The bound on ζ is for a readout like the massless fit's. One whose velocity term "
                "cancelled a second time scale exactly could hide any ζ ≥ 1."
            )
            if self.gain_limit > NEGLIGIBLE:
                said.append(f"Slow noise leaves room for a gain of {self.gain_limit:.2g} in R².")
        return said

    def _judge_massive(self, is_overdamped: bool) -> tuple[Verdict, str]:
        """For a massive model that beats the massless one, and does not lose to the loop."""
        lead = f"The massive model beats {self._against('massive', 'massless')}"
        loop = self._against("massive", "delayed")
        beats_loop = self.beats("massive", "delayed")
        lead += f" and {loop}." if beats_loop else f", but not {loop}, which remains possible."
        cascade = f"a cascade of massless stages (z = {self.cascade_z:.1f})"
        if self.rings:
            verdict = "massive" if beats_loop else "massive-or-delayed"
            return verdict, f"{lead} The response rings: ζ is below 1, and mass beats {cascade}."
        if is_overdamped:
            doubt = "the whole interval of ζ lies above 1"
        elif self.damping_limit >= 1:
            doubt = "ζ may be 1 or more"
        elif self.cascade_z > self.ringing_above:
            doubt = f"mass differs from {cascade} by only {self.cascade_gap:.2%} of the range"
        else:
            doubt = f"mass does not beat {cascade}"
        return "massive-or-deeper", f"{lead} The response is not shown to ring, since {doubt}."

    def _judge_massless(self, better: list[str]) -> tuple[Verdict, str]:
        if better:
            lead = f"{_named(better[0])} beats {self._against(better[0], 'massless')}"
            return "undecided", _sentence(f"{lead}, where mass and the delayed loop do not.")
        lead = (
            f"Neither mass ({self._z('massive', 'massless')}) nor a delayed loop "
            f"({self._z('delayed', 'massless')}) clearly improves on the massless model"
        )
        bound = f"{np.floor(10 * self.excluded) / 10:g}"
        if self.excluded >= EXCLUDED:
            return "massless", f"{lead}, and every damping ratio up to {bound} is ruled out."
        left = f"damping ratios above {bound} remain" if bound != "0" else "any damping ratio is"
        return "undecided", (
            f"{lead}, but {left} possible. To call it massless, all up to {EXCLUDED:g} must be "
            "ruled out. More trials, less noise or faster sampling may settle it."
        )

    def _z(self, model: str, other: str) -> str:
        hidden = self.scores[model][other] > self.significant_above and not self.beats(model, other)
        gap = f", but by only {self.gaps[model][other]:.2%} of the range"
        return f"z = {self.scores[model][other]:.1f}{gap * hidden}"

    def _against(self, model: str, other: str) -> str:
        return f"{_named(other)} ({self._z(model, other)})"


def _named(model: str) -> str:
    return _MODELS.get(model, f"the rival {model!r}")


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
