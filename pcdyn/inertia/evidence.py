"""The figures behind a verdict, and the tests that are made on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pcdyn.inertia import caveats, verdict
from pcdyn.inertia.thresholds import (
    DETECTED,
    NEGLIGIBLE,
    POOR,
    RESOLVED,
    RINGING,
    SIGNIFICANT,
    VISIBLE,
)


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
        """The gap between the massive and the massless fit."""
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
        is_significant = self.scores[model][other] > self.significant_above
        return is_significant and self.gaps[model][other] >= VISIBLE

    def is_idle(self, model: str) -> bool:
        """Whether a model adds mass or a loop to the massless one, and does not beat it."""
        return model in verdict.CHALLENGERS and not self.beats(model, "massless")

    def to_dict(self) -> dict[str, Any]:
        """All of these figures by name."""
        derived = "z", "effect", "fastest", "negligible", "rings"
        return {name: getattr(self, name) for name in derived} | vars(self)

    def judge(self, is_overdamped: bool = False) -> tuple[verdict.Verdict, str]:
        """The verdict, and in plain words what was ruled out or what stands in the way.

        Args:
            is_overdamped: Whether the whole interval of ζ is known to lie above 1. This changes
                only the words.
        """
        return verdict.decide(self, is_overdamped)

    def notes(self) -> list[str]:
        """The other explanations that a reader of this result should know."""
        return caveats.evidence_notes(self)
