"""Gaussian noise as an input, held between draws."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pcdyn.core.arrays import as_doubles
from pcdyn.core.counts import as_seed, as_shape, seed_for
from pcdyn.core.edges import require_resolved
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.inputs import AbstractInput, Sampler
from pcdyn.core.own_code import is_from_library
from pcdyn.core.parameters import Numbers, internal_fields, parameter

# A continuous run lists an edge for each interval, so this bounds its memory.
_MAX_INTERVALS = 2**25
# A run seldom starts or ends on an edge, and rounding may move either end into another interval.
_SPARE_INTERVALS = 3
# The clock is coarsest at the end of a run, so only this many last intervals are checked.
_CHECKED_INTERVALS = 8
# The lengths of intervals may be ten times less exact than that of a pulse.
_INTERVAL_IMPORTANCE = 0.1
# By this share, an interval may miss a whole number of a circuit's steps.
_WHOLE_STEPS_TOLERANCE = 1e-6


def _as_interval(value: Any) -> float:
    if not is_traced(value):
        interval = as_doubles(value, "interval")
        if interval.ndim == 0 and 0 < interval < np.inf:
            return float(interval)
    raise InputError(f"Noise's interval must be a plain number above 0, not {value!r}.")


def _as_optional_shape(size: Any) -> tuple[int, ...] | None:
    return None if size is None else as_shape(size)


@internal_fields("covered")
class Noise(AbstractInput):
    """Gaussian noise, drawn anew at each multiple of `interval` and held in between.

    The draws depend only on the seed, the time and the name of what gets them. So a run split in
    two equals the whole run, and no solver or step changes them.

    Args:
        mean: One number, or one per unit.
        std: The standard deviation of each draw.
        seed: An integer. It may be traced, to `vmap` over seeds.
        interval: The time between draws, in the model's unit. Noise is nearly white up to
            1 / (4 interval) cycles per unit of time, with a power of 2 std² interval.
        size: The shape of a draw. By default each unit has its own; with `()` all share one.
    """

    mean: Float[Numbers, "..."] = parameter(0.0)
    std: Float[Numbers, "..."] = parameter(1.0, at_least=0)
    seed: Int[Array, ""] = eqx.field(default=0, converter=as_seed)
    interval: float = eqx.field(static=True, default=1.0, kw_only=True, converter=_as_interval)
    size: Any = eqx.field(static=True, default=None, kw_only=True, converter=_as_optional_shape)
    # The indices of the intervals that a continuous run covers, which `over` sets.
    covered: Int[Numbers, " intervals"] | None = eqx.field(default=None, kw_only=True, repr=False)

    _shortcuts = ("is_stepwise", "sampler", "sampling_faults")

    def check(self) -> None:
        try:
            _ = self.shape
        except ValueError:
            raise InputError(
                f"Noise's mean, std and size do not fit: they have shapes {self.mean.shape}, "
                f"{self.std.shape} and {self.size or ()}. Give one number, or one for each unit."
            ) from None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a value."""
        return np.broadcast_shapes(self.size or (), self.mean.shape, self.std.shape)

    def power(self, frequency: Any) -> Float[Array, "..."]:
        """Each unit's one-sided power spectrum, at a frequency in cycles per unit of time."""
        if not is_from_library(type(self).__call__):
            raise InputError(
                f"{type(self).__name__} changes the values of Noise, so their spectrum is not "
                "known. Define its power(frequency), or measure the spectrum of a run."
            )
        power = 2 * self.std**2 * self.interval * jnp.sinc(frequency * self.interval) ** 2
        return jnp.broadcast_to(power, self.shape)

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        # floor(t / interval) may be off by one at an edge. So `t` is compared with the nearest
        # edge, worked out just as `edges` does.
        nearest = jnp.round(jax.lax.stop_gradient(t) / self.interval)
        index = jnp.where(nearest * self.interval > t, nearest - 1, nearest)
        return self._draw(index.astype("int32"))

    def edges(self) -> Float[Array, " edges"]:
        if self.covered is None:
            return jnp.zeros(0)
        return jnp.asarray(self.covered, float) * self.interval

    @property
    def is_stepwise(self) -> bool:
        return True

    @property
    def is_random(self) -> bool:
        return True

    def aimed(self, name: str | None, shape: tuple[int, ...]) -> AbstractInput:
        if self.size is not None and self.covered is not None:
            # It is ready for a run, as a fit's input is at each call. Its seed must not change.
            return self

        given = np.broadcast_shapes(self.mean.shape, self.std.shape)
        is_flat = given == (np.prod(shape),)
        trailing_axes = zip(given[::-1], shape[::-1], strict=False)
        broadcasts = all(length in (1, wanted) for length, wanted in trailing_axes)
        if not (is_flat or broadcasts):
            raise InputError(f"Noise has shape {given}, but goes to units of shape {shape}.")

        size = self.size
        if size is None:
            size = self.shape if is_flat else shape
        return dataclasses.replace(self, seed=seed_for(self.seed, name), size=size)

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        if self.covered is not None:
            return self
        if duration is None:
            raise InputError(
                "With Noise, the length of a run must be known before it is traced. "
                "Give duration, or until or ts from a known start, as plain numbers."
            )
        count = duration / self.interval + _SPARE_INTERVALS
        if count > _MAX_INTERVALS:
            raise InputError(
                f"A run may hold {_MAX_INTERVALS:,} draws of Noise. Use a longer interval, or "
                "run in pieces with state=...."
            )
        if not is_traced(start):
            last = (float(start) + duration) // self.interval - np.arange(_CHECKED_INTERVALS)
            require_resolved(last * self.interval, (last + 1) * self.interval, _INTERVAL_IMPORTANCE)

        # With the count rounded up to a power of two, runs of similar length share compiled code.
        padded_count = 1 << int(count).bit_length()
        xp: Any = jnp if is_traced(start) else np
        first = xp.asarray(start // self.interval, "int32")
        return dataclasses.replace(self, covered=np.arange(padded_count, dtype="int32") + first)

    def counted(self, dt: float) -> AbstractInput:
        self._steps_per_draw(dt)  # For its check, which a subclass's sampler may not make.
        return self

    def sampler(self, dt: float) -> Sampler:
        steps_per_draw = self._steps_per_draw(dt)

        def sample(first: Array, count: int) -> Array:
            # The steps reach into most intervals if the first is the last step of its own.
            max_draws = (count + 2 * steps_per_draw - 2) // steps_per_draw
            draws = jax.vmap(self._draw)(first // steps_per_draw + jnp.arange(max_draws))
            draw_of_step = (first % steps_per_draw + jnp.arange(count)) // steps_per_draw
            return draws[draw_of_step]

        return sample

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        return []  # `sampler` counts whole steps, so it loses nothing.

    def _steps_per_draw(self, dt: float) -> int:
        """The interval in steps, which must be a whole number."""
        steps = round(self.interval / dt)
        if steps == 0 or abs(self.interval / dt - steps) > _WHOLE_STEPS_TOLERANCE * steps:
            raise InputError(
                f"Noise's interval, {self.interval:g}, is not a whole number of steps of "
                f"dt = {dt:g}. Change one of them."
            )
        return steps

    def _draw(self, index: Int[Array, ""]) -> Float[Array, "..."]:
        """The value during the interval with this index."""
        key = jax.random.fold_in(jax.random.key(self.seed), index)
        shape = self.shape if self.size is None else self.size
        # Drawn in float32, so that a seed gives the same noise in either precision.
        return self.mean + self.std * jax.random.normal(key, shape, "float32")
