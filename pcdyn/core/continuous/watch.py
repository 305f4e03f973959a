"""Finds the place in a run where a fixed step is most likely to be unstable.

A nonlinear model's rates change on its way, and to work them out at each step would cost several
times the step. But unstable steps have large errors, one after another, and those are free.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.core.continuous.flat import Scalar, Vector

# What is left of an error in the running sum after one step. That spans a cycle of a slow ringing.
_FADING = 0.99


class Stretch(NamedTuple):
    """The steps since an edge.

    Attributes:
        time: The middle of the latest.
        steps: How many there are.
        roughness: A running sum of their errors.
        centre: The mean of the variables where those errors arose.
    """

    time: Scalar
    steps: Scalar
    roughness: Scalar
    centre: Vector


class Watch(NamedTuple):
    """The errors of a run so far.

    Attributes:
        present: The steps since the last edge.
        roughest: What that was when its roughness was highest.
        change: The last step's change, for a solver that does not estimate its error.
    """

    present: Stretch
    roughest: Stretch
    change: Vector

    @classmethod
    def starting(cls, time: Scalar, y: Vector) -> "Watch":
        zero = jnp.zeros((), y.dtype)
        first = jax.lax.stop_gradient(Stretch(time, zero, zero, y))
        return cls(first, first, jnp.zeros_like(y))

    def after(
        self,
        time: Scalar,
        y0: Vector,
        y1: Vector,
        error: Vector | None,
        is_at_edge: Bool[Array, ""],
    ) -> "Watch":
        """Take in a step. What follows an edge is another input's, so it starts a new stretch."""
        time, y0, y1, error = jax.lax.stop_gradient((time, y0, y1, error))
        miss = y1 - y0 - self.change if error is None else error
        size = jnp.sqrt(miss @ miss)
        size = jnp.where(size < jnp.inf, size, 0)  # That is a fault of its own.
        roughness = _FADING * self.present.roughness + size
        share = size / jnp.where(roughness > 0, roughness, 1)
        centre = self.present.centre + share * (y0 - self.present.centre)
        present = Stretch(time, self.present.steps + 1, roughness, centre)
        is_rougher = roughness > self.roughest.roughness
        roughest = jax.tree.map(lambda a, b: jnp.where(is_rougher, a, b), present, self.roughest)
        present = present._replace(
            steps=jnp.where(is_at_edge, 0, present.steps),
            roughness=jnp.where(is_at_edge, 0, roughness),
        )
        return Watch(present, roughest, y1 - y0 if error is None else self.change)
