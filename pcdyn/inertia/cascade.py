"""A cascade of real poles: what any number of massless stages can do, without ringing."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from pcdyn.inertia.propagator import Systems
from pcdyn.inertia.rivals import Rival

# Equal poles have no amplitudes, so each stage is at least this much faster than the one before.
# That changes a response by far less than is visible.
_MIN_RATIO = 1.15
_FAST_STAGES = 4


@dataclass(frozen=True)
class Cascade(Rival):
    """Stages τ u̇ = x − u, each driven by the next. `build` gives their time constants.

    The two slowest have their own. The rest share a third, and with the onset delay they stand for
    all that is faster.
    """

    def systems(self, points: Float[np.ndarray, "batch free"], at: float = 0.0) -> Systems:
        rates = 1 / self.build(self.values(points))
        batch, stages = rates.shape
        own = np.arange(stages)
        systems = np.zeros((batch, 1, stages, stages + 2))
        systems[:, 0, own, own] = -rates
        systems[:, 0, own, own + 1] = rates  # For the last stage, that is the input's column.
        return systems


def _time_constants(values: Float[np.ndarray, "batch 3"]) -> Float[np.ndarray, "batch stages"]:
    fast = values[:, 2:] / _MIN_RATIO ** np.arange(_FAST_STAGES)
    return np.hstack([values[:, :2], fast])


# A point is the log of the slowest time constant, and of each later one over the one before it.
_SHAPES = [(1, 0.8, 0.8), (1, 0.8, 0.05), (1, 0.2, 0.3)]
CASCADE = Cascade(
    build=_time_constants,
    quantities={"first": (1, (1, 0, 0)), "second": (1, (1, 1, 0)), "third": (1, (1, 1, 1))},
    stretch=np.array([1.0, 0, 0]),
    low=np.log([1e-2, 1e-4, 1e-3]),
    high=np.log([100, 1 / _MIN_RATIO, 1 / _MIN_RATIO]),
    shapes=[(np.log(shape), 2.0) for shape in _SHAPES],
)
