"""A Brownian path for all time."""

import dataclasses
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pcdyn.core.continuous.branching import only_if
from pcdyn.core.continuous.flat import Scalar


class Endless(diffrax.AbstractBrownianPath):
    """diffrax's Brownian motion, drawn block by block so that it ignores where runs end.

    A step that is a whole block costs one draw. Only part of one needs a Brownian tree.

    Attributes:
        seed: Picks the path.
        block: About how long a block is: it is `dt` times a power of two. So halving `dt` keeps
            the path.
        dt: The step, whose multiples no step may cross.
        grain: The path is smooth over times shorter than this.
        size: The number of independent motions.
    """

    seed: Int[Array, ""]
    block: Scalar
    dt: Scalar
    grain: Scalar
    size: int
    levy_area: ClassVar = diffrax.SpaceTimeLevyArea

    @property
    def t0(self) -> float:  # pyright: ignore[reportIncompatibleVariableOverride]
        return -jnp.inf

    @property
    def t1(self) -> float:  # pyright: ignore[reportIncompatibleVariableOverride]
        return jnp.inf

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        start, end, dt = jax.lax.stop_gradient((t0, t1, self.dt))
        length = dt * power_of_two(jnp.maximum(self.block / dt, 1))
        number = jnp.floor((start + end) / (2 * length))
        key = jax.random.fold_in(jax.random.key(self.seed), number.astype("int32"))
        a, b = (jnp.clip((t - number * length) / length, 0, 1) for t in (start, end))
        whole: Any = diffrax.UnsafeBrownianPath((self.size,), key, self.levy_area).evaluate(
            jnp.zeros_like(a), jnp.ones_like(a), use_levy=True
        )

        def part() -> tuple[Array, Array]:
            """A tree, plus the parabola that gives it the block's increment and Lévy area."""
            finest = 1.01 * self.grain / length
            tree = diffrax.VirtualBrownianTree(0.0, 1.0, finest, (self.size,), key, self.levy_area)
            evaluate = jax.vmap(lambda a, b: tree.evaluate(a, b, use_levy=True))
            own: Any = evaluate(jnp.array([a, 0]), jnp.array([b, 1]))
            rise, bulge = whole.W - own.W[1], whole.H - own.H[1]
            motion = own.W[0] + (b - a) * (rise + 6 * bulge * (1 - a - b))
            return motion, own.H[0] + (b - a) ** 2 * bulge

        motion, area = only_if(b - a <= 0.999, part, (whole.W, whole.H))
        motion, area = jnp.sqrt(length) * motion, jnp.sqrt(length) * area
        return diffrax.SpaceTimeLevyArea(t1 - t0, motion, area) if use_levy else motion


def no_coarser(terms: Any, grain: Scalar) -> Any:
    """The terms, with a Brownian path that is rough down to `grain` at least."""

    def is_motion(node: Any) -> bool:
        return isinstance(node, Endless)

    def refined(node: Any) -> Any:
        if not is_motion(node):
            return node
        finest = jnp.finfo(node.dt.dtype).eps * node.dt  # The tree would not end for 0.
        return dataclasses.replace(node, grain=jnp.clip(grain, finest, node.grain))

    return jax.tree.map(refined, terms, is_leaf=is_motion)


def power_of_two(time: Scalar) -> Scalar:
    """The largest that is not above `time`. A slight change in the model then changes no step."""
    return jnp.ldexp(jnp.ones_like(time), jnp.frexp(time)[1] - 1)
