"""How the studies of re-learning time the reversal of their weights."""

import math

import numpy as np


def stays_positive_from(ts: np.ndarray, values: np.ndarray) -> float | None:
    """The earliest time from which the values stay above 0, or None if they end at or below it."""
    last_not_positive = np.flatnonzero(values <= 0).max(initial=-1)
    start = last_not_positive + 1
    return float(ts[start]) if start < len(ts) else None


def or_infinity(value: float | None) -> float:
    """A positive value, or else infinity. A run that never re-learns then counts as the slowest."""
    return value or math.inf
