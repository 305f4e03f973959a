"""Conventions that several studies follow: units, seeds, orientations and settings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

MS_PER_SECOND = 1000

Seed = int | Sequence[int]
"""A seed for NumPy. Each of a study's stimuli has its own stream of numbers: [seed, stream]."""

ORIENTATIONS = 8
"""How many orientations a column is shown, evenly spaced over half a turn."""

FIELD_SIDE = 7
"""The side of a simple cell's receptive field in the small column, in pixels."""


def orientation_labels(repeats: int) -> Int[np.ndarray, " trials"]:
    """The index of each test trial's orientation: all of them in turn, `repeats` times over."""
    return np.arange(ORIENTATIONS * repeats) % ORIENTATIONS


def orientation_angles(labels: Int[np.ndarray, "*trials"]) -> Float[np.ndarray, "*trials"]:
    """The angles in radians of the orientations with these indices."""
    return labels * np.pi / ORIENTATIONS


def keyword_defaults(run: Callable[..., Any]) -> dict[str, Any]:
    """The defaults of a run's keyword-only arguments, to serve as its study's settings."""
    return dict(run.__kwdefaults__ or {})
