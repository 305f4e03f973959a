"""What lies between a model's units and their samples: a gain, an offset and white noise.

A fit's own values are followed by nuisance values: the variance of each signal's noise, unless
that is known, and the weight and the baseline of each `Readout`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from pcdyn.core.errors import InputError
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.free import SCALING
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.signals import Signal


class Sensor(NamedTuple):
    """Where a signal's settings lie among all values, in one condition. None is a fixed one."""

    gain: int | None
    offset: int | None
    noise: int | None


class Sensors:
    """Those of all signals.

    Args:
        count: The number of the fit's own values.
        known: The standard deviation of the noise, for the signals where it is known.

    Attributes:
        scales: Each signal's standard deviation. Its noise's variance is a share of that squared.
        is_variance: Which of the nuisance values are a noise's.
    """

    def __init__(self, problem: Problem, count: int, known: Mapping[str, float]) -> None:
        self.scales = {signal.name: _scale(signal) for signal in problem.signals}
        self._known = known
        self._by_piece: dict[tuple[str, int], Sensor] = {}

        is_variance = []
        for signal in problem.signals:
            noise = None
            if signal.name not in known:
                noise = count + len(is_variance)
                is_variance += [True]
            weight = count + len(is_variance)
            if signal.has_readout:
                _check_readout(problem, signal)
                is_variance += [False, False]
            for piece in signal.pieces:
                scaling = (weight, weight + 1) if signal.has_readout else (piece.gain, piece.offset)
                self._by_piece[signal.name, piece.condition] = Sensor(*scaling, noise)
        self.is_variance: Bool[np.ndarray, " nuisances"] = np.array(is_variance, bool)

    def of(self, name: str, condition: int) -> Sensor:
        """That of a signal in a condition."""
        return self._by_piece[name, condition]

    def settings(self, name: str, condition: int, values: Values) -> tuple[float, float, float]:
        """The gain, the offset and the noise's variance, from all values."""
        gain, offset, noise = self.of(name, condition)
        return (
            1.0 if gain is None else values[gain],
            0.0 if offset is None else values[offset],
            (self._known[name] / self.scales[name]) ** 2 if noise is None else values[noise],
        )


def _scale(signal: Signal) -> float:
    if not np.ptp(signal.data):
        raise InputError(f"The observed {signal.name} is flat, so it has no spectrum to fit.")
    return float(signal.data.std())


def _check_readout(problem: Problem, signal: Signal) -> None:
    recorder = problem.recorders[signal.pieces[0].condition]
    is_function = recorder.sources[signal.name].paths[0].startswith(SCALING)
    terms = len(recorder.term_names(signal.name))
    channels = np.prod(signal.pieces[0].shape, dtype=int)
    if is_function or terms > 1 or channels > 1:
        raise InputError(
            f"For a spectrum, the Readout of {signal.name} must take one unit by its path to one "
            'channel, as Readout("u1.state") does. Give each channel a signal of its own. With a '
            "stimulus, you can also fit the mean response, by leaving the temperature out of free."
        )
