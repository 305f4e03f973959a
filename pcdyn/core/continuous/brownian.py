"""A Brownian path for all time, and the step with which to follow it."""

from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pcdyn.core.continuous.flat import Scalar

# Steps times the fastest rate. ShARK's variances are then within about 0.3 %.
USUAL_STEP = 1 / 8
_LEVELS = 10


class Endless(diffrax.AbstractBrownianPath):
    """One of diffrax's Brownian trees for each block of time, so the path ignores where runs end.

    Blocks are a power of two times `dt`, and about 1 long unless that would take over ten levels
    or fewer than one. So halving `dt` keeps the path. No step may cross a multiple of `dt`.
    """

    seed: Int[Array, ""]
    dt: Scalar
    size: int
    t0: ClassVar = -jnp.inf
    t1: ClassVar = jnp.inf
    levy_area: ClassVar = diffrax.SpaceTimeLevyArea

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        start, end, dt = jax.lax.stop_gradient((t0, t1, self.dt))
        levels = (-jnp.frexp(dt)[1]) % _LEVELS + 1
        length = jnp.ldexp(dt, levels)
        block = jnp.floor((start + end) / (2 * length))
        key = jax.random.fold_in(jax.random.key(self.seed), block.astype("int32"))
        tolerance = jnp.ldexp(1.01, -levels).astype(dt.dtype)
        tree = diffrax.VirtualBrownianTree(0.0, 1.0, tolerance, (self.size,), key, self.levy_area)
        shares = (jnp.clip((t - block * length) / length, 0, 1) for t in (start, end))
        change: Any = tree.evaluate(*shares, use_levy=True)
        motion, area = jnp.sqrt(length) * change.W, jnp.sqrt(length) * change.H
        return diffrax.SpaceTimeLevyArea(end - start, motion, area) if use_levy else motion


def power_of_two(time: Scalar) -> Scalar:
    """The largest that is not above `time`. A slight change in the model then changes no step."""
    return jnp.ldexp(jnp.ones_like(time), jnp.frexp(time)[1] - 1)
