"""The confidence that every interval has."""

from scipy import special

LEVEL = 0.95
"""The confidence of every interval."""
CRITICAL = float(special.ndtri((1 + LEVEL) / 2))
"""The z-score at the ends of an interval."""
