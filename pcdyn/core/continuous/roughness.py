"""Finds the place in a run where a fixed step is most likely to be unstable.

A nonlinear model's rates change on its way, and to work them out at each step would cost several
times the step. But unstable steps have large errors, one after another, and those are free. So
a run keeps a leaky sum of its errors, called its roughness, and notes where that was highest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.core.continuous.branching import where_tree
from pcdyn.core.continuous.flat import Scalar, Vector

# What is left of an error in the sum after one step. That spans a cycle of a slow ringing.
_FORGETTING_FACTOR = 0.99


class Segment(NamedTuple):
    """The steps since a discontinuity.

    Attributes:
        time: The middle of the latest.
        steps: How many there are.
        roughness: The leaky sum of their errors.
        centre: The mean of the variables, weighted as the errors are in that sum.
    """

    time: Scalar
    steps: Scalar
    roughness: Scalar
    centre: Vector


class RoughnessTracker(NamedTuple):
    """The errors of a run so far.

    Attributes:
        present: The steps since the last discontinuity.
        roughest: What `present` was when its roughness was highest.
        last_change: The last step's change, for a solver that does not estimate its error.
    """

    present: Segment
    roughest: Segment
    last_change: Vector

    @classmethod
    def starting(cls, time: Scalar, y: Vector) -> "RoughnessTracker":
        """The tracker before the first step."""
        zero = jnp.zeros((), y.dtype)
        empty = jax.lax.stop_gradient(Segment(time, steps=zero, roughness=zero, centre=y))
        return cls(present=empty, roughest=empty, last_change=jnp.zeros_like(y))

    def after_step(
        self,
        time: Scalar,
        y0: Vector,
        y1: Vector,
        error: Vector | None,
        ends_segment: Bool[Array, ""],
    ) -> "RoughnessTracker":
        """The tracker after a step from `y0` to `y1`, whose middle is at `time`."""
        time, y0, y1, error = jax.lax.stop_gradient((time, y0, y1, error))
        last_change = self.last_change
        if error is None:
            # The second difference stands in. It is large if the steps swing to and fro.
            change = y1 - y0
            error = change - last_change
            last_change = change
        assert error is not None
        error_size = jnp.sqrt(error @ error)
        error_size = jnp.where(error_size < jnp.inf, error_size, 0)  # That is a fault of its own.

        roughness = _FORGETTING_FACTOR * self.present.roughness + error_size
        weight = error_size / jnp.where(roughness > 0, roughness, 1)
        centre = self.present.centre + weight * (y0 - self.present.centre)
        present = Segment(time, self.present.steps + 1, roughness, centre)

        is_roughest = roughness > self.roughest.roughness
        roughest = where_tree(is_roughest, present, self.roughest)

        # After a discontinuity the input is another, and so are the rates.
        present = present._replace(
            steps=jnp.where(ends_segment, 0, present.steps),
            roughness=jnp.where(ends_segment, 0, roughness),
        )
        return RoughnessTracker(present, roughest, last_change)
