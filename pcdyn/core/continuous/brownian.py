# pyright: reportIncompatibleMethodOverride=false
"""A Brownian path for all time, so that a run that is split in pieces stays on it."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pcdyn.core.continuous.branching import only_if
from pcdyn.core.continuous.flat import Scalar, Vector

# A step that covers more than this share of a block is the whole of it, but for rounding.
_NEARLY_WHOLE = 0.999
# This keeps rounding from giving the tree one more level than the resolution needs.
_RESOLUTION_MARGIN = 1.01


class _Increment(NamedTuple):
    """The change W of a Brownian motion over an interval, and its space-time Lévy area H."""

    change: Vector
    area: Vector


class BlockBrownianPath(diffrax.AbstractBrownianPath):
    """diffrax's Brownian motion, drawn in blocks of time that each have their own key.

    So the path does not depend on where a run starts or ends. A step that is a whole block costs
    one draw. Only part of one needs a virtual Brownian tree.

    Attributes:
        seed: Picks the path.
        block: About how long a block is: it is `dt` times a power of two. So halving `dt` keeps
            the path.
        dt: The step, whose multiples no step may cross.
        resolution: The path is smooth over times shorter than this.
        size: The number of independent motions.
    """

    seed: Int[Array, ""]
    block: Scalar
    dt: Scalar
    resolution: Scalar
    size: int
    levy_area: ClassVar = diffrax.SpaceTimeLevyArea

    @property
    def t0(self) -> float:
        return -jnp.inf

    @property
    def t1(self) -> float:
        return jnp.inf

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        """The change from `t0` to `t1`, which lie in one block, with its area if `use_levy`."""
        start, end, dt = jax.lax.stop_gradient((t0, t1, self.dt))
        length = dt * power_of_two(jnp.maximum(self.block / dt, 1))
        # The middle tells the block, since rounding may put either end in the next.
        number = jnp.floor((start + end) / (2 * length))
        key = jax.random.fold_in(jax.random.key(self.seed), number.astype("int32"))

        # From here on, the block is the interval from 0 to 1.
        a = jnp.clip((start - number * length) / length, 0, 1)
        b = jnp.clip((end - number * length) / length, 0, 1)
        one_draw = diffrax.UnsafeBrownianPath((self.size,), key, self.levy_area)
        drawn: Any = one_draw.evaluate(jnp.zeros_like(a), jnp.ones_like(a), use_levy=True)
        whole = _Increment(drawn.W, drawn.H)

        def part() -> _Increment:
            return self._part_of_block(key, whole, a, b, length)

        # Under vmap, a member that has ended takes steps of no length. They must not make all the
        # others pay for a tree at every step.
        has_length = b > a
        whole_or_none = jax.tree.map(lambda x: jnp.where(has_length, x, 0), whole)
        increment = only_if(has_length & (b - a <= _NEARLY_WHOLE), part, whole_or_none)
        change = jnp.sqrt(length) * increment.change
        area = jnp.sqrt(length) * increment.area
        return diffrax.SpaceTimeLevyArea(t1 - t0, change, area) if use_levy else change

    def _part_of_block(
        self, key: Array, whole: _Increment, a: Scalar, b: Scalar, length: Scalar
    ) -> _Increment:
        """The increment from `a` to `b` of a path on [0, 1], given that over the `whole`.

        A tree gives a path whose own increment over the block is another. Adding the parabola
        W s + 6 H s (1 − s), for the differences W and H between the two, makes it the right one.
        """
        tolerance = _RESOLUTION_MARGIN * self.resolution / length
        tree = diffrax.VirtualBrownianTree(0.0, 1.0, tolerance, (self.size,), key, self.levy_area)
        # One call for both intervals compiles the tree once.
        over_each = jax.vmap(lambda start, end: tree.evaluate(start, end, use_levy=True))
        both: Any = over_each(jnp.array([a, 0]), jnp.array([b, 1]))
        trees_part = _Increment(both.W[0], both.H[0])
        trees_whole = _Increment(both.W[1], both.H[1])

        missing_change = whole.change - trees_whole.change
        missing_area = whole.area - trees_whole.area
        mean_slope = missing_change + 6 * missing_area * (1 - a - b)
        return _Increment(
            change=trees_part.change + (b - a) * mean_slope,
            area=trees_part.area + (b - a) ** 2 * missing_area,
        )


def refined(terms: diffrax.AbstractTerm, resolution: Scalar) -> diffrax.AbstractTerm:
    """The terms, with a Brownian path that is rough down to `resolution` at least."""

    def is_path(node: Any) -> bool:
        return isinstance(node, BlockBrownianPath)

    def refine(node: Any) -> Any:
        if not is_path(node):
            return node
        finest = jnp.finfo(node.dt.dtype).eps * node.dt  # The tree would not end for 0.
        return dataclasses.replace(node, resolution=jnp.clip(resolution, finest, node.resolution))

    return jax.tree.map(refine, terms, is_leaf=is_path)


def power_of_two(time: Scalar) -> Scalar:
    """The largest that is not above `time`. A slight change in the model then changes no step."""
    _, exponent = jnp.frexp(time)
    return jnp.ldexp(jnp.ones_like(time), exponent - 1)
