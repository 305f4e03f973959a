"""From two fits to a verdict that claims no more than the data show."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pcdyn.fitting.noise import CRITICAL, Noise
from pcdyn.inertia.landscape import Candidate, Landscape
from pcdyn.inertia.propagator import poles
from pcdyn.inertia.recording import Recording

SIGNIFICANT = 3.0
"""The z-score of a significant gain. It exceeds 1.96 because mass can take any time scale."""
RESOLVED = 0.5
"""The shortest time scale that matters, in sampling intervals."""
VISIBLE = 0.005
"""The least change that matters, as a share of the response's range."""
NEGLIGIBLE = 0.001
"""A gain in R² that is too small to care about."""
NEGLIGIBLE_SHARE = 0.005
"""The same as a share of the transients, since long plateaus make every gain in R² small."""
DETECTED = 5.0
"""The z-score of a response that is not just noise, which a free delay is good at fitting."""
POOR = 0.75
"""The least share of the explainable variance that a good fit explains."""


@dataclass(frozen=True)
class Evidence:
    """The figures behind a verdict.

    Attributes:
        gain: The massive fit's R² minus the massless one's.
        gain_limit: The largest gain that the data leave room for, at 95 % confidence.
        negligible: The gain below which mass does not matter for this response.
        z: The gain in standard deviations of the noise, allowing for its correlation.
        effect: The largest gap between the two fits, as a share of the response's range.
        fastest: The massive fit's shortest time scale, in sampling intervals.
        explained: The massive fit's share of the variance that is not sample-to-sample noise.
        response_z: How far the massive fit stands out from a flat line, as a z-score.
    """

    gain: float
    gain_limit: float
    negligible: float
    z: float
    effect: float
    fastest: float
    explained: float
    response_z: float

    @property
    def significant(self) -> bool:
        """Whether mass improves the fit visibly, and by more than noise would."""
        return self.z > SIGNIFICANT and self.effect >= VISIBLE

    @property
    def poor_fit(self) -> bool:
        """Whether the models miss much of the response, or find none."""
        return self.explained < POOR or self.response_z < DETECTED

    def judge(self) -> tuple[Literal["massive", "massless", "undecided"], str]:
        """The verdict and its reason."""
        gain = f"Mass raises R² by {self.gain:.2g} (z = {self.z:.1f})"
        if self.significant and self.fastest >= RESOLVED:
            return "massive", f"{gain}, more than the noise can explain."
        if self.significant:
            return "undecided", (
                f"{gain}, but it acts within {self.fastest:.2g} of a sampling interval. "
                "Sample faster to resolve it."
            )
        if self.gain_limit < self.negligible:
            return "massless", (
                "The massless model does as well, and mass could raise R² by no more than "
                f"{self.gain_limit:.2g}."
            )
        return "undecided", (
            f"{gain}, which noise can explain, but the data leave room for up to "
            f"{self.gain_limit:.2g}. More trials or less noise would settle it."
        )


def weigh(landscape: Landscape, massless: Candidate, massive: Candidate, noise: Noise) -> Evidence:
    """Measure what mass gains against the noise."""
    data = landscape.recording
    total = float(data.weight.sum())

    def per_unit(direction: np.ndarray, z: float) -> float:
        return noise.deviation(direction, z) / (float(np.linalg.norm(direction)) + 1e-300) + 1e-300

    improvement = np.sqrt(massless.cost - massive.cost)
    change = massless.residuals - massive.residuals
    # A mass that the fit missed would show on the time scale of the response itself.
    hidden = max(per_unit(change, CRITICAL), per_unit(massless.tangents[1], CRITICAL))
    mass, friction = np.exp(massive.point[:2, None])
    rates, _ = poles(mass, friction, landscape.layers)
    signal = max(total - massive.cost, 0)
    white = float(np.sum(np.diff(massive.residuals) ** 2)) / 2
    curve = data.response * data.root_weight - massive.residuals
    return Evidence(
        gain=float(improvement**2 / total),
        gain_limit=float((improvement + CRITICAL * hidden) ** 2 / total),
        negligible=min(NEGLIGIBLE, NEGLIGIBLE_SHARE * _transients(data, massless) / total + 1e-8),
        z=float(improvement / per_unit(change, SIGNIFICANT)),
        effect=float(
            abs(change / data.root_weight).max() / (np.ptp(curve / data.root_weight) + 1e-300)
        ),
        fastest=0.0 if massive.massless else float(1 / abs(rates).max()),
        explained=signal / max(total - white, signal, 1e-300),
        response_z=float(np.sqrt(signal) / per_unit(curve, SIGNIFICANT)),
    )


def _transients(data: Recording, fit: Candidate) -> float:
    """The sum of squares by which a fit departs from its own settled levels."""
    level = data.steps.level[data.steps.latest(data.time - fit.point[2])]
    settled = (fit.gains[0] + fit.gains[1] * level) * data.root_weight
    return float(np.sum((fit.gains @ fit.features - settled) ** 2))


def notes(evidence: Evidence, lowest_ratio: float, highest_ratio: float) -> list[str]:
    """The other explanations that a reader of this result should know, given ζ's interval."""
    said = []
    if evidence.poor_fit:
        said.append(
            "Neither model describes this response, so do not rely on the estimates or the "
            "verdict. Look at the residuals, and try another readout."
        )
    if evidence.judge()[0] == "massless":
        return said
    if highest_ratio >= 1:
        said.append(
            "A response with ζ ≥ 1 is a sum of decays, which a deeper massless hierarchy can also "
            "produce."
        )
    if lowest_ratio < 1:
        said.append(
            "Ringing (ζ < 1) does not prove mass: transmission delays in a feedback loop can also "
            "ring."
        )
    return said
