"""Tells early that a run will exceed `max_steps`, so that the rest of a `vmap` need not wait.

The steps are taken in *laps* of equal number. A run is *hopeless* if the time that its last lap
covered is too little, even if each further lap were to gain on the one before as much as this did.
That allowance is for ringing, whose steps grow as it dies away.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pcdyn.core.continuous.discontinuities import Cursor
from pcdyn.core.continuous.flat import Scalar

# A lap is this share of `max_steps`, within limits. A shorter one would take a brief burst of short
# steps for the pace of the run.
_LAPS_PER_RUN = 256
_MIN_LAP_STEPS = 2**10
_MAX_LAP_STEPS = 2**13


class Pace(NamedTuple):
    """How fast a run advances.

    Attributes:
        lap_start: The time at which the present lap began.
        lap_cursor: The next discontinuity at that time.
        last_advance: The time that the lap before it covered, or 0 if that tells nothing.
        is_hopeless: Whether the run should give up.
    """

    lap_start: Scalar
    lap_cursor: Cursor
    last_advance: Scalar
    is_hopeless: Bool[Array, ""]

    @classmethod
    def starting(cls, time: Scalar, cursor: Cursor) -> "Pace":
        time = jax.lax.stop_gradient(time)
        return cls(time, cursor, last_advance=jnp.zeros_like(time), is_hopeless=jnp.array(False))

    def after_step(
        self,
        time: Scalar,
        cursor: Cursor,
        steps: Int[Array, ""],
        end: Scalar,
        max_steps: Int[Array, ""],
    ) -> "Pace":
        """The pace once so many `steps` have led to `time`. It changes only when a lap ends."""
        time, end = jax.lax.stop_gradient((time, end))
        lap_steps = jnp.clip(max_steps // _LAPS_PER_RUN, _MIN_LAP_STEPS, _MAX_LAP_STEPS)
        laps_left = (max_steps - steps) / lap_steps

        # Steps between crowded discontinuities say nothing of those that come after them.
        advance = jnp.where(cursor == self.lap_cursor, time - self.lap_start, 0)
        can_judge = (advance > 0) & (self.last_advance > 0)

        # No lap to come would then cover more than the last of them.
        gain = jnp.maximum(advance / self.last_advance, 1)
        reach = laps_left * advance * gain**laps_left
        after_lap = Pace(time, cursor, advance, is_hopeless=can_judge & (reach < end - time))

        ends_lap = steps % lap_steps == 0
        return jax.tree.map(lambda new, old: jnp.where(ends_lap, new, old), after_lap, self)
