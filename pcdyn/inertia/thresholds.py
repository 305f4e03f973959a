"""What the evidence is held against. `Comparison.thresholds` gives these by the same names."""

from pcdyn.fitting.noise.confidence import CRITICAL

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
