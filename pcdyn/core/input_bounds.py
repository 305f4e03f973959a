"""How large an input can get, where its parameters show that."""

import math
from typing import Any

import numpy as np

from pcdyn.core.faults import is_traced
from pcdyn.core.inputs import AbstractInput, Combined, Constant
from pcdyn.core.steps import Counted, Sampled, Step


def largest_magnitude(given: AbstractInput) -> float:
    """A bound on an input's absolute value, at any time and unit. It is infinite if unknown."""
    # Only exact types are taken apart, since a subclass may have values of its own.
    source: Any = given.source if type(given) is Counted else given
    kind = type(source)
    if kind is Constant:
        return _largest(source.value)
    if kind is Step:
        return _largest(source.baseline) + _largest(source.amplitude)
    if kind is Sampled:
        return _largest(source.values)
    if kind is Combined:
        bounds = [largest_magnitude(part) for part in source.parts.values()]
        if math.inf not in bounds:
            return sum(bounds) if source.operation == "sum" else math.prod(bounds)
    return math.inf


def _largest(values: Any) -> float:
    return math.inf if is_traced(values) else float(np.abs(np.asarray(values)).max())
