"""A model's equations as functions of arrays, with a row for the present and one for each lag."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.algebraic import Algebraic
from pcdyn.core.continuous.flat import Vector, flatten, inertial_slope
from pcdyn.core.model import AbstractModel, Recalled, instantly

Level = Any
"""The value of an input at one moment: an array or, for named inputs, a dictionary of arrays.

Where the model reads an input's time derivatives, a `Jet` takes the place of the array.
"""

Variables = Float[Array, "times variables"]


class Lagged:
    """A model's equations, given its flat variables `ys` and its input `levels` at each of `times`.

    Args:
        model: A model, or a population of neurons.
        flow: Any values of its variables.

    Attributes:
        flat: `flow` as one vector, with the vector field on such vectors.
        lags: The model's lags, by name.
        times: How long ago each row is: 0, and then the time of each lag.
        algebraic: The variables that follow the others at once, if any.
    """

    def __init__(self, model: Any, flow: PyTree[Array]) -> None:
        self.model = model
        self.flow = flow
        self.flat = flatten(model, flow)
        self.lags = model.lags() if isinstance(model, AbstractModel) else {}
        lag_times = [lag.time for lag in self.lags.values()]
        self.times = jnp.array([0.0, *lag_times])
        self.algebraic = Algebraic.of(model, self.flat)

    def slope(self, ys: Variables, levels: Level) -> Vector:
        """The time derivative ẏ."""
        return self.flat.slope(ys[0], self._drive(ys, levels))

    def inertial_slope(self, ys: Variables, levels: Level) -> tuple[Vector, Vector]:
        """`slope` as f and the diagonal of M in M ẏ = f.

        In this form, the derivative by a tiny mass stays accurate.
        """
        equations = inertial_slope(self.model, self.flow)
        slope, inertia = equations(ys[0], self._drive(ys, levels))
        if self.algebraic is not None:
            inertia = jnp.where(self.algebraic.mask, 0, inertia)
        return slope, inertia

    def observables(self, ys: Variables, levels: Level) -> Mapping[str, Array]:
        """What can be recorded, by path."""
        flow = self.flat.unravel(ys[0])
        if isinstance(self.model, AbstractModel):
            return self.model.observables(flow, self._drive(ys, levels))
        return flow

    def _drive(self, ys: Variables, levels: Level) -> Level | Recalled:
        """What the model takes beside its variables: the input now, and what each lag reads."""

        def level_at(row: int) -> Level:
            return jax.tree.map(operator.itemgetter(row), levels)

        past = {}
        for row, (name, lag) in enumerate(self.lags.items(), start=1):
            flow = self.flat.unravel(ys[row])
            past |= instantly({name: lag}, flow, level_at(row))
        now = level_at(0)
        return Recalled(now, past) if past else now
