"""A random input."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pcdyn.core.arrays import as_doubles
from pcdyn.core.counts import as_seed, as_shape, stream
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.inputs import AbstractInput, Sampler, require_resolved
from pcdyn.core.parameters import Numbers, parameter

_MAX_INTERVALS = 2**25


def _as_interval(value: Any) -> float:
    if is_traced(value) or (time := as_doubles(value, "interval")).ndim or not 0 < time < np.inf:
        raise InputError(f"Noise's interval must be a plain number above 0, not {value!r}.")
    return float(time)


class Noise(AbstractInput):
    """Gaussian noise, drawn anew at each multiple of `interval` and held in between.

    The draws depend only on the seed, the time and the name of what gets them. So a run split in
    two equals the whole run, and no solver or step changes them.

    Args:
        mean: One number, or one per unit.
        std: The standard deviation of each draw.
        seed: An integer. It may be traced, to `vmap` over seeds.
        interval: The time between draws, in the model's unit. Noise is nearly white up to the
            frequency 1 / (4 interval), with a power of 2 std² interval.
        size: The shape of a draw. By default each unit has its own; with `()` all share one.
    """

    mean: Float[Numbers, "..."] = parameter(0.0)
    std: Float[Numbers, "..."] = parameter(1.0, at_least=0)
    seed: Int[Array, ""] = eqx.field(default=0, converter=as_seed)
    interval: float = eqx.field(static=True, default=1.0, kw_only=True, converter=_as_interval)
    size: Any = eqx.field(
        static=True, default=None, kw_only=True, converter=lambda x: x if x is None else as_shape(x)
    )
    covered: Int[Numbers, " intervals"] | None = eqx.field(default=None, kw_only=True, repr=False)
    """The numbers of the intervals in a run, which `over` sets."""

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        # The edges are these very products, which the quotient may miss by a rounding unit.
        near = jnp.round(jax.lax.stop_gradient(t) / self.interval)
        return self._draw((near - (near * self.interval > t)).astype("int32"))

    def edges(self) -> Float[Array, " edges"]:
        return (
            jnp.zeros(0)
            if self.covered is None
            else jnp.asarray(self.covered, float) * self.interval
        )

    def check(self) -> None:
        try:
            _ = self.shape
        except ValueError:
            raise InputError(
                f"Noise's mean, std and size do not fit: they have shapes {self.mean.shape}, "
                f"{self.std.shape} and {self.size or ()}. Give one number, or one for each unit."
            ) from None

    @property
    def is_stepwise(self) -> bool:
        return True

    @property
    def is_random(self) -> bool:
        return True

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a value."""
        return np.broadcast_shapes(self.size or (), self.mean.shape, self.std.shape)

    def power(self, frequency: Any) -> Float[Array, "..."]:
        """The one-sided power spectrum of each unit."""
        power = 2 * self.std**2 * self.interval * jnp.sinc(frequency * self.interval) ** 2
        return jnp.broadcast_to(power, self.shape)

    def aimed(self, name: str | None, shape: tuple[int, ...]) -> AbstractInput:
        if self.size is not None and self.covered is not None:
            return self
        own = np.broadcast_shapes(self.mean.shape, self.std.shape)
        is_flat = own == (np.prod(shape),)
        if not is_flat and any(
            a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)
        ):
            raise InputError(f"Noise has shape {own}, but goes to units of shape {shape}.")
        size = self.size if self.size is not None else self.shape if is_flat else shape
        return dataclasses.replace(self, seed=stream(self.seed, name), size=size)

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        if self.covered is not None:
            return self
        if duration is None:
            raise InputError(
                "With Noise, the length of a run must be known before it is traced. "
                "Give duration, or until or ts from a known start, as plain numbers."
            )
        if (count := duration / self.interval + 3) > _MAX_INTERVALS:
            raise InputError(
                f"A run may hold {_MAX_INTERVALS:,} draws of Noise. Use a longer interval, or "
                "run in pieces with state=...."
            )
        if not is_traced(start):
            last = (float(start) + duration) // self.interval - np.arange(8)
            require_resolved(last * self.interval, (last + 1) * self.interval, importance=0.1)
        # Runs of similar length share compiled code.
        numbers = np.arange(1 << int(count).bit_length(), dtype="int32")
        xp: Any = jnp if is_traced(start) else np
        return dataclasses.replace(
            self, covered=numbers + xp.asarray(start // self.interval, "int32")
        )

    def sampler(self, dt: float) -> Sampler:
        steps = round(self.interval / dt)
        if not steps or abs(self.interval / dt - steps) > 1e-6 * steps:
            raise InputError(
                f"Noise's interval, {self.interval:g}, is not a whole number of steps of "
                f"dt = {dt:g}. Change one of them."
            )

        def sample(first: Array, count: int) -> Array:
            draws = jax.vmap(self._draw)(
                first // steps + jnp.arange((count + 2 * steps - 2) // steps)
            )
            return draws[(first % steps + jnp.arange(count)) // steps]

        return sample

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        return []

    def _draw(self, number: Int[Array, ""]) -> Float[Array, "..."]:
        key = jax.random.fold_in(jax.random.key(self.seed), number)
        shape = self.shape if self.size is None else self.size
        # Drawn in float32, so that a seed gives the same noise in either precision.
        return self.mean + self.std * jax.random.normal(key, shape, "float32")
