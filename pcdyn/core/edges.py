"""An input's edges, which are its discontinuities: their order, their steps and their rounding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault

MAX_BLUR = 0.005
"""The largest share by which rounding may change the time between two edges."""


def has_passed(
    times: ArrayLike, indices: Array | np.ndarray, t: ArrayLike, last_passed: Array | int
) -> Bool[Array, "..."]:
    """Whether each edge has passed at time `t`. Those at exactly `t` pass in order of index.

    Args:
        times: The times of the edges.
        indices: Their places in the input's `edges()`.
        t: The present time.
        last_passed: Of the edges at exactly `t`, the index of the last that has passed.
    """
    return jnp.less(times, t) | (jnp.equal(times, t) & (indices <= last_passed))


def step_of(times: Any, dt: float) -> Any:
    """The step in which an edge at each time takes effect: the first whose middle is not before it.

    This is ceil(times / dt - 0.5), in operators that work on NumPy's and JAX's arrays alike.
    """
    return -((0.5 - times / dt) // 1)


def require_resolved(starts: Any, ends: Any, importance: Any = 1.0) -> None:
    """Refuse stretches of time whose lengths JAX's precision would change by over `MAX_BLUR`.

    Args:
        starts: The edge at the start of each stretch.
        ends: The edge at its end.
        importance: A factor from 0 to 1 on each one's error. A stretch that would vanish
            altogether is refused whatever its importance.
    """
    precision = np.dtype(jax.dtypes.canonicalize_dtype(float))
    starts, ends = np.broadcast_arrays(np.asarray(starts, float), np.asarray(ends, float))
    # `replace` may have let through edges that are not finite, for the run to report.
    with np.errstate(invalid="ignore"):
        lengths = ends - starts
        rounded = ends.astype(precision).astype(float) - starts.astype(precision)
        error = importance * abs(rounded - lengths)

    is_distorted = error > MAX_BLUR * lengths
    vanishes = rounded == 0
    is_bad = (lengths > 0) & (is_distorted | vanishes)
    if is_bad.any():
        raise InputError(
            f"The input has edges {lengths[is_bad][0]:g} apart at t = {starts[is_bad][0]:g}, which "
            f"a {precision} clock would put {rounded[is_bad][0]:g} apart. Use float64, with "
            "jax.enable_x64(), or start the clock nearer to them."
        )


def lost_stretch_fault(occurred: ArrayLike, dt: float) -> Fault:
    """The fault of two edges in one step, so that no step sees the value between them."""
    cause = f"An input changes twice in one step of dt = {dt:g}, so part of it would be lost"
    return Fault(occurred, cause, "Use a smaller dt, or lengthen its briefest part.")
