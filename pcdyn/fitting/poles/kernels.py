"""The step response of one route: from the input at one lag to the outputs at another."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int

from pcdyn.fitting.poles.modes import Modes
from pcdyn.fitting.poles.tangents import power, product


class Kernel(NamedTuple):
    """A step gives the real part of Σ amplitude · exp(rate · age), on top of its steady effect.

    Attributes:
        rates: The poles.
        amplitudes: For a unit step in each channel.
        steady: The Taylor series of the transfer function at 0. Once the modes have died away, the
            outputs are these coefficients times the input and its time derivatives.
    """

    rates: Complex[np.ndarray, "rows modes"]
    amplitudes: Complex[np.ndarray, "rows outputs channels modes"]
    steady: Float[np.ndarray, "rows outputs orders channels"]

    def without_tangents(self) -> "Kernel":
        return Kernel(self.rates[:1], self.amplitudes[:1], self.steady[:1])


def kernel_of(
    modes: Modes,
    direct: Float[np.ndarray, "rows outputs inputs"],
    outputs: slice,
    inputs: Int[np.ndarray, "terms channels"],
    lag_tangents: Float[np.ndarray, " values"],
    degree: int,
) -> Kernel:
    """The kernel of one route.

    Args:
        modes: The model's.
        direct: Its matrix D.
        outputs: Which of its outputs.
        inputs: Which of its inputs hold the signal, and each of the signal's time derivatives.
        lag_tangents: The derivatives of the route's whole lag.
        degree: The highest order of a jump in the signal.
    """
    rates = modes.rates
    to_outputs = modes.outputs[:, outputs, None]
    rows, size, _, count = to_outputs.shape
    amplitudes = np.zeros((rows, size, inputs.shape[1], count), complex)
    steady = np.zeros((rows, size, degree + 1, inputs.shape[1]))

    def times_rates(gains: np.ndarray, exponent: int) -> np.ndarray:
        return product(gains, power(rates, exponent)[:, None, None]) if exponent else gains

    # The n-th time derivative of the signal has its transfer function multiplied by sⁿ.
    for term, columns in enumerate(inputs):
        gains = product(to_outputs, modes.inputs[:, None, :, columns].swapaxes(2, 3))
        amplitudes -= times_rates(gains, term)
        for order in range(term, degree + 1):
            steady[:, :, order] += np.real(times_rates(gains, term - order)).sum(axis=3)
        if term <= degree:
            steady[:, :, term] += direct[:, outputs, columns]

    # The lag multiplies the transfer function by exp(−s · lag).
    if lag_tangents.any():
        lag_tangents = lag_tangents[:, None, None, None]
        amplitudes[1:] -= lag_tangents * (rates[0] * amplitudes[0])
        steady[1:, :, 1:] -= lag_tangents * steady[0, :, :-1]
    return Kernel(rates, amplitudes, steady)
