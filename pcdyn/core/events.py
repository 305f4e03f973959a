"""Inputs made of events: lists of them, Poisson trains and pulses."""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from pcdyn.core.arrays import as_doubles, as_numbers
from pcdyn.core.counts import as_seed, as_size, stream
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.hashing import MAX_PER_STEP, largest_count, poisson, uniform
from pcdyn.core.inputs import (
    NEVER,
    AbstractInput,
    Constant,
    Sampler,
    as_input,
    has_passed,
    require_resolved,
)
from pcdyn.core.parameters import Numbers, as_floats, parameter

# An event less than this share of a step before the step's start is taken to be rounding error.
_ROUNDING = 1e-4
_LONGEST_PULSE = 2_000_000_000  # Steps. No run is longer.


class AbstractEventInput(AbstractInput):
    """An input that counts events per step on `size` channels, as a `SpikeSource` takes."""

    def __call__(self, t: Float[Array, ""]) -> Array:
        raise InputError(
            f"{type(self).__name__} has no value between its events. Send it to a SpikeSource, "
            "or make currents with Pulses(Events(...), width=...)."
        )

    @property
    def event_channels(self) -> int:
        return self.size  # pyright: ignore[reportAttributeAccessIssue]

    def probe(self) -> None:
        return None

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        return []


class Events(AbstractEventInput):
    """A list of events. Each counts in the step that contains it, and several may share a step.

    Args:
        times: The time of each event in ms, in any order. Their precision is kept, even in
            float32 runs, so give float64 or integers.
        channels: The index of the unit that receives each event.
        size: The number of units. By default, one more than the largest channel.
    """

    whole: Int[Array, " events"]
    fraction: Float[Array, " events"]
    channels: Int[Array, " events"]
    size: int = eqx.field(static=True)

    def __init__(self, times: Any, channels: Any = 0, size: int | None = None) -> None:
        xp: Any = jnp if is_traced(times, channels) else np
        times = xp.asarray(as_numbers(times, "times", "ms"), dtype=float).ravel()
        channels = xp.ravel(xp.asarray(as_numbers(channels, "channels")))
        try:
            channels = xp.broadcast_to(channels, times.shape)
        except (TypeError, ValueError):
            raise InputError("Events needs a list of times, and a channel for each.") from None
        if channels.size and channels.dtype.kind not in "iu":
            raise InputError(f"Event channels must be integers, but they are {channels.dtype}.")
        if size is None:
            if is_traced(channels) and xp is jnp and channels.size:
                raise InputError("Events built under jit or grad need size=....")
            size = int(channels.max(initial=0)) + 1
        self.size = as_size(size)
        if xp is np:
            _check_events(times, channels, self.size)
        order = xp.argsort(times, stable=True)
        times, channels = times[order], channels[order]
        whole = xp.floor(times)
        # With padding, lists of similar length share compiled code.
        spare = (0, _padded_length(times.size) - times.size)
        self.whole = jax.device_put(xp.pad(whole.astype("int32"), spare, constant_values=NEVER))
        self.fraction = jax.device_put(xp.pad(times - whole, spare))
        self.channels = jax.device_put(xp.pad(channels.astype("int32"), spare))

    @classmethod
    def poisson(cls, rate_hz: Any, size: int, until: float, seed: int = 0) -> "Events":
        """Independent Poisson trains, drawn in advance. `rate_hz` may differ between units."""
        trains = Poisson(rate_hz, size, seed)  # pyright: ignore[reportArgumentType]
        if (end := as_doubles(until, "until", "ms")).ndim or not 0 <= end < NEVER:
            raise InputError(f"until must be one time from 0 to {NEVER:.1e} ms.")
        mean = np.broadcast_to(np.ravel(rate_hz), trains.size) * end / 1000
        if mean.sum() > 1e9:
            raise InputError("That gives over 1e9 events. Use Poisson, which draws during the run.")
        rng = np.random.default_rng(seed)
        channels = np.repeat(np.arange(size), rng.poisson(mean))
        return cls(rng.uniform(0, end, channels.size), channels, size)

    def __repr__(self) -> str:
        if not isinstance(self.whole, jax.Array) or is_traced(self.whole):
            return super().__repr__()
        return f"Events({np.sum(np.asarray(self.whole) != NEVER):,} times, size={self.size})"

    def times(self, index: Any = ...) -> Float[Array, " events"]:
        """The times in JAX's precision, padded with infinity."""
        whole = self.whole[index]
        return jnp.where(whole == NEVER, jnp.inf, whole + self.fraction[index])

    def steps(self, dt: float) -> Int[Array, " events"]:
        """The step of each event. With dt = p/q this is integer arithmetic, exact at any time."""
        p, q = Fraction(dt).limit_denominator(10_000).as_integer_ratio()
        if abs(p / q - dt) > 1e-7 * dt or p * q > NEVER // 2:
            raise InputError(f"Events need a dt that is a multiple of 0.0001 ms, not {dt}.")
        ticks = jnp.floor(self.fraction * q + _ROUNDING * p).astype("int32")
        steps = self.whole // p * q + (self.whole % p * q + ticks) // p
        never = (self.whole == NEVER) | (self.whole // p >= NEVER // q - 2)
        return jnp.where(never, NEVER, steps)

    def sampler(self, dt: float) -> Sampler:
        steps = self.steps(dt)

        def sample(first: Array, count: int) -> Array:
            def tally(k: Array, counts: Array) -> Array:
                return counts.at[steps[k] - first, self.channels[k]].add(1)

            span = _search(steps, first), _search(steps, first + count)
            return lax.fori_loop(*span, tally, jnp.zeros((count, self.size)))

        return sample


class Raster(AbstractEventInput):
    """The counts of events in each step from time 0, and none after. An array becomes one."""

    counts: Float[Numbers, "steps ..."] = parameter(at_least=0)

    @property
    def size(self) -> int:
        return self.counts[0].size

    def sampler(self, dt: float) -> Sampler:
        counts = jnp.reshape(self.counts, (len(self.counts), -1))
        return lambda first, n: counts.at[first + jnp.arange(n)].get(mode="fill", fill_value=0)


class Poisson(AbstractEventInput):
    """Independent Poisson trains, drawn during the run.

    The draws depend only on the seed, the step and the name of the population that gets them. So
    a run split in two equals the whole run, and different populations get independent trains.

    Args:
        rate_hz: Events per second: one rate, one per unit, or an input that gives either.
        size: The number of units.
        seed: An integer. It may be traced, to `vmap` over seeds.
    """

    rate_hz: Float[Numbers, "#size"] | None = parameter(None, at_least=0)
    size: int = eqx.field(static=True, default=1)
    seed: Int[Array, ""] = eqx.field(default=0)
    varying: AbstractInput | None = None
    most: int = eqx.field(static=True, default=0, repr=False)
    """A bound on the count in a step, which `counted` sets."""

    def __init__(
        self, rate_hz: Any, size: int = 1, seed: Any = 0, *, varying: Any = None, most: int = 0
    ) -> None:
        if callable(rate_hz):
            rate_hz, varying = None, as_input(rate_hz)
        self.rate_hz, self.varying = as_floats(rate_hz, "rate_hz"), varying
        self.size, self.seed = as_size(size), as_seed(seed)
        self.most = most or largest_count(MAX_PER_STEP)

    def check(self) -> None:
        if self.rate_hz is None and (self.varying is None or self.varying.event_channels):
            raise InputError("Poisson's rate_hz must be a number, or a signal such as a Step.")
        if self.rate_hz is not None and self.rate_hz.size not in (1, self.size):
            raise InputError(
                f"Poisson has size {self.size} but {self.rate_hz.size} rates. Set size to match."
            )

    @property
    def rate(self) -> AbstractInput:
        """The rate as an input."""
        return self.varying or Constant(jnp.ravel(self.rate_hz))  # pyright: ignore[reportArgumentType]

    @property
    def is_random(self) -> bool:
        return True

    def probe(self) -> Any:
        return self.varying and self.varying.probe()

    def aimed(self, name: str | None, shape: tuple[int, ...]) -> AbstractInput:
        varying = self.varying and self.varying.aimed(name, shape)
        return dataclasses.replace(self, seed=stream(self.seed, name), varying=varying)

    def counted(self, dt: float) -> AbstractInput:
        if self.varying is not None:
            return dataclasses.replace(self, varying=self.varying.counted(dt))
        if is_traced(self.rate_hz):
            return self
        return dataclasses.replace(
            self, most=largest_count(np.max(np.asarray(self.rate_hz)) * dt / 1000)
        )

    def counts(self, rate_hz: Array, step: Array, unit: Array, dt: float) -> Float[Array, "..."]:
        """The events of some units in some steps, or NaN for a rate that is out of range."""
        mean = lax.stop_gradient(rate_hz) * (dt / 1000)
        counts = poisson(uniform(self.seed, step, unit), mean, self.most)
        is_valid = (mean >= 0) & (mean <= MAX_PER_STEP)
        return counts if self.varying is None else jnp.where(is_valid, counts, jnp.nan)

    def sampler(self, dt: float) -> Sampler:
        rates = self.rate.sampler(dt)

        def sample(first: Array, count: int) -> Array:
            steps = first + jnp.arange(count)[:, None]
            given = rates(first, count).reshape(count, -1)
            if given.shape[1] not in (1, self.size):
                raise InputError(f"Poisson has size {self.size} but {given.shape[1]} rates.")
            return self.counts(
                given if self.varying else given[:1], steps, jnp.arange(self.size), dt
            )

        return sample

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        if self.rate_hz is None:
            return self.rate.sampling_faults(first, last, dt)
        cause = f"A Poisson rate gives over {MAX_PER_STEP} events in a step"
        too_fast = self.rate_hz * (dt / 1000) > MAX_PER_STEP
        return [Fault(too_fast, cause, "Use a smaller dt, or a current.", error=InputError)]


class Pulses(AbstractInput):
    """Rectangular pulses. Those that overlap on one unit do not add.

    In a circuit, a pulse starts with the step that contains its onset and lasts whole steps.

    Args:
        onsets: The times at which pulses start, or `Events` to send them to several units.
        width: The duration of each pulse.
        amplitude: The height: one number, or one per unit.
    """

    onsets: Events = eqx.field(converter=lambda x: x if isinstance(x, Events) else Events(x, 0, 1))
    width: Float[Numbers, ""] = parameter(1.0, above=0)
    amplitude: Float[Numbers, "#size"] = parameter(1.0)

    def check(self) -> None:
        if self.width.ndim:
            raise InputError(f"Pulses take one width, but got shape {self.width.shape}.")
        if self.onsets.size > 1 and self.amplitude.shape not in ((), (self.onsets.size,)):
            raise InputError(
                f"Pulses on {self.onsets.size} units take one amplitude or one for each, "
                f"but got shape {self.amplitude.shape}."
            )

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        return self.between_edges(t, NEVER)

    def between_edges(self, t: Float[Array, ""], edge: Any) -> Float[Array, "..."]:
        onsets, width, t = lax.stop_gradient((self.onsets, self.width, t))
        count = len(onsets.whole)
        # All pulses have one width, so those that are on lie together in the list.
        ended = _count(count, lambda k: has_passed(onsets.times(k) + width, count + k, t, edge))
        begun = _count(count, lambda k: has_passed(onsets.times(k), k, t, edge))
        if onsets.size == 1:
            return self.amplitude * (begun > ended)
        mark = lambda k, on: on.at[onsets.channels[k]].set(True)  # noqa: E731
        return self.amplitude * lax.fori_loop(ended, begun, mark, jnp.zeros(onsets.size, bool))

    def edges(self) -> Float[Array, " edges"]:
        return jnp.concatenate([self.onsets.times(), self.onsets.times() + self.width])

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        if not is_traced(self.onsets, self.width):
            whole, fraction = np.asarray(self.onsets.whole), np.asarray(self.onsets.fraction)
            starts = (whole + fraction)[whole != NEVER].astype(fraction.dtype).astype(float)
            require_resolved(starts, starts + float(self.width))
        return self

    def length(self, dt: float) -> Int[Array, ""]:
        """The width in steps."""
        return jnp.minimum(jnp.round(self.width / dt), _LONGEST_PULSE).astype("int32")

    def sampler(self, dt: float) -> Sampler:
        steps, channels, length = self.onsets.steps(dt), self.onsets.channels, self.length(dt)

        def sample(first: Array, count: int) -> Array:
            def note(k: Array, onsets: Array) -> Array:
                return onsets.at[jnp.maximum(steps[k] - first, 0), channels[k]].set(steps[k])

            span = _search(steps, first - length + 1), _search(steps, first + count)
            onsets = lax.fori_loop(
                *span, note, jnp.full((count, self.onsets.size), -NEVER, "int32")
            )
            return self.amplitude.ravel() * (
                lax.cummax(onsets) > first - length + jnp.arange(count)[:, None]
            )

        return sample

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        steps = self.width / dt
        return [
            Fault(
                (abs(steps - jnp.round(steps)) > 1e-3 * steps),
                f"The width of the pulses is not a whole number of steps of dt = {dt:g}",
                "Change the width or dt.",
                "it is {:g}",
                (self.width,),
                InputError,
            )
        ]


def _check_events(times: np.ndarray, channels: np.ndarray, size: int) -> None:
    if (bad := ~((times >= 0) & (times < NEVER))).any():
        raise InputError(
            f"Event times must lie between 0 and {NEVER:.1e} ms, but one is {times[bad][0]:g}. "
            "Count them from the start of the run."
        )
    if (bad := (channels < 0) | (channels >= size)).any():
        raise InputError(f"Event channel {channels[bad][0]} is outside 0 to {size - 1}. Set size.")


def _padded_length(length: int) -> int:
    return 1 << max(length - 1, 1).bit_length()


def _search(ordered: Int[Array, " n"], value: ArrayLike) -> Int[Array, ""]:
    return _count(len(ordered), lambda k: ordered[k] < value)


def _count(length: int, holds: Callable[[Array], Array]) -> Int[Array, ""]:
    """For how many indices something holds that holds for the first few, by bisection.

    Unlike `jnp.searchsorted`, it needs no array of the values. `length` is a power of two.
    """

    def halve(level: Array, low: Array) -> Array:
        middle = low + (jnp.int32(length) >> level.astype("int32"))
        return jnp.where(holds(middle - 1), middle, low)

    low = lax.fori_loop(1, length.bit_length(), halve, jnp.int32(0))
    return low + holds(low)
