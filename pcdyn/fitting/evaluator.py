"""What the fitter needs of anything that can compute a model's response."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

Values = Float[np.ndarray, " values"]
"""Free numbers, in their natural units."""

Rows = Float[np.ndarray, "1+values units times"]
"""A recording, and then its derivative by each value. Its axes after time are flattened."""


class Response(NamedTuple):
    """A model's response in one condition.

    Attributes:
        signals: By recording path.
        effort: The share of its budget of steps that the evaluator used. It is infinite if the
            evaluation failed, and the signals then mean nothing.
    """

    signals: dict[str, Rows]
    effort: float


class Evaluator(Protocol):
    """One condition's response, as a function of that condition's values."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one sample of each signal."""
        ...

    def __call__(self, values: Values) -> Response: ...

    def finer(self) -> "Evaluator | None":
        """One that is more exact and slower, if there is any."""
        ...
