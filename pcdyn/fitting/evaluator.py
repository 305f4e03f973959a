"""What the fitter needs of anything that can compute a model's response."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Complex, Float

Values = Float[np.ndarray, " values"]
"""Free numbers, in their natural units."""

Rows = Float[np.ndarray, "1+values units times"]
"""A recording, and then its derivative by each value. Its axes after time are flattened."""


# A mode is visible if it has this share of the largest amplitude, and negligible below this one.
_VISIBLE_SHARE = 0.1
_NEGLIGIBLE_SHARE = 1e-4


class Poles(NamedTuple):
    """A linear model's response to a unit step: steady_gain + Re Σ amplitude · exp(rate · age)."""

    rates: Complex[np.ndarray, " modes"]
    amplitudes: Complex[np.ndarray, " modes"]
    steady_gain: float

    def dominant_rate(self) -> float:
        """That of the fastest mode that plays a visible part."""
        return float(abs(self._above(_VISIBLE_SHARE).rates).max())

    def dominant_frequency(self) -> float:
        """The highest at which a visible mode rings, in radians per unit of time."""
        return float(abs(np.imag(self._above(_VISIBLE_SHARE).rates)).max())

    def without_negligible(self) -> "Poles":
        """Without the modes that hardly change the response."""
        return self._above(_NEGLIGIBLE_SHARE)

    def step_response(self, ages: Float[np.ndarray, " ages"]) -> Float[np.ndarray, "2 ages"]:
        """The response and its slope."""
        weights = np.array([self.amplitudes, self.amplitudes * self.rates])
        # Subnormal numbers are slow to multiply, so no mode decays that far.
        exponents = np.maximum(np.outer(np.real(self.rates), ages), -100)
        phases = np.outer(np.imag(self.rates), ages)
        response = np.real(weights @ np.exp(exponents + 1j * phases))
        response[0] += self.steady_gain
        return response

    def _above(self, share: float) -> "Poles":
        # A ringing mode stands for a conjugate pair, and so has twice the amplitude of each.
        sizes = abs(self.amplitudes) / (1 + (np.imag(self.rates) != 0))
        kept = sizes >= share * sizes.max()
        return self._replace(rates=self.rates[kept], amplitudes=self.amplitudes[kept])


class Response(NamedTuple):
    """A model's response in one condition.

    Attributes:
        signals: By recording path.
        effort: The share of its budget of steps that the evaluator used. It is infinite if the
            evaluation failed, and the signals then mean nothing.
        poles: Those of the first signal, if the evaluator gives them.
    """

    signals: dict[str, Rows]
    effort: float
    poles: Poles | None = None


class Evaluator(Protocol):
    """One condition's response, as a function of that condition's values."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one sample of each signal."""
        ...

    def __call__(self, values: Values, /) -> Response: ...

    def finer(self) -> "Evaluator | None":
        """One that is more exact and slower, if there is any."""
        ...
