"""A cascade of real poles: what any number of massless stages can do, without ringing."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.model import AbstractModel
from pcdyn.inertia.rivals import Quantity, Rival, Shape

# Equal poles are slow to evaluate, so each stage is at least this much faster than the one before.
# That changes a response by far less than is visible.
_MIN_RATIO = 1.15
_FAST_STAGES = 4


class Cascade(AbstractModel):
    """Stages τ u̇ = x − u. The input drives the last, and each other one is driven by the next."""

    time_constants: Float[Array, " stages"]

    def initial_flow(self) -> Float[Array, " stages"]:
        return jnp.zeros_like(self.time_constants)

    def vector_field(self, flow: Array, drive: Any) -> Float[Array, " stages"]:
        return (jnp.append(flow[1:], drive) - flow) / self.time_constants

    def observables(self, flow: Array, drive: Any) -> dict[str, Array]:
        return {"state": flow[0], "velocity": self.vector_field(flow, drive)[0]}


def _cascade(values: Float[Array, " 3"]) -> Cascade:
    """The two slowest stages have their own time constants, and the rest share a third.

    With the onset delay, those stand for all that is faster.
    """
    fast = values[2] / _MIN_RATIO ** np.arange(_FAST_STAGES)
    return Cascade(jnp.append(values[:2], fast))


# The logs are those of the slowest time constant, and of each later one over the one before it.
_SHAPES = [(1, 0.8, 0.8), (1, 0.8, 0.05), (1, 0.2, 0.3)]
CASCADE = Rival(
    build=_cascade,
    quantities={
        "first": Quantity(1, (1, 0, 0)),
        "second": Quantity(1, (1, 1, 0)),
        "third": Quantity(1, (1, 1, 1)),
    },
    stretch=np.array([1.0, 0, 0]),
    low=np.log([1e-2, 1e-4, 1e-3]),
    high=np.log([100, 1 / _MIN_RATIO, 1 / _MIN_RATIO]),
    shapes=[Shape(np.log(shape), ratio=2.0) for shape in _SHAPES],
    paths=("state", "velocity"),
)
