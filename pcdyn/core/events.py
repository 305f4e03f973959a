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
from pcdyn.core.in_place import add, get, put
from pcdyn.core.inputs import NEVER, AbstractInput, Sampler, has_passed, require_resolved
from pcdyn.core.native import native
from pcdyn.core.parameters import Numbers, parameter

# An event less than this share of a step before the step's start is taken to be rounding error.
_ROUNDING = 1e-4
_MOST_PER_STEP = 50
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

        def count_events(first: Array, counts: Array) -> Array:
            def tally(k: Array, counts: Array) -> Array:
                return add(counts, 1, get(steps, k) - first, get(self.channels, k))

            end = first + len(counts)
            return lax.fori_loop(_search(steps, first), _search(steps, end), tally, counts)

        return lambda first, count: native(count_events, first, jnp.zeros((count, self.size)))


class Poisson(AbstractEventInput):
    """Independent Poisson trains, drawn during the run.

    The draws depend only on the seed, the step and the name of the population that gets them. So
    a run split in two equals the whole run, and different populations get independent trains.

    Args:
        rate_hz: Events per second: one rate, or one per unit.
        size: The number of units.
        seed: An integer. It may be traced, to `vmap` over seeds.
    """

    rate_hz: Float[Numbers, "#size"] = parameter(at_least=0)
    size: int = eqx.field(static=True, default=1, converter=as_size)
    seed: Int[Array, ""] = eqx.field(default=0, converter=as_seed)

    def check(self) -> None:
        if self.rate_hz.size not in (1, self.size):
            raise InputError(
                f"Poisson has size {self.size} but {self.rate_hz.size} rates. Set size to match."
            )

    def aimed(self, name: str | None, shape: tuple[int, ...]) -> AbstractInput:
        return dataclasses.replace(self, seed=stream(self.seed, name))

    def sampler(self, dt: float) -> Sampler:
        mean = lax.stop_gradient(self.rate_hz.ravel()) * (dt / 1000)

        def sample(first: Array, count: int) -> Array:
            # Walk up the distribution until it passes each draw. Counting from the top keeps
            # small rates accurate.
            def climb(carry: tuple[Array, ...]) -> tuple[Array, ...]:
                k, mass, tail, counts = carry
                mass = mass * mean / (k + 1)
                # A geometric series bounds the rest, which rounding could otherwise keep above 0.
                most = jnp.where(k + 2 > mean, mass * mean / (k + 2 - mean), 1)
                return k + 1, mass, jnp.clip(tail - mass, 0, most), counts + (draws < tail)

            def unfinished(carry: tuple[Array, ...]) -> Array:
                return (draws < carry[2]).any() & (carry[0] < 3 * _MOST_PER_STEP)

            draws = uniform_per_step(self.seed, first, count, self.size)
            draws = jnp.maximum(draws, jnp.finfo(draws.dtype).eps / 2)  # Nothing passes a 0.
            start = (jnp.zeros(()), jnp.exp(-mean), -jnp.expm1(-mean), jnp.zeros_like(draws))
            return lax.while_loop(unfinished, climb, start)[3]

        return sample

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        cause = f"A Poisson rate gives over {_MOST_PER_STEP} events in a step"
        too_fast = self.rate_hz * (dt / 1000) > _MOST_PER_STEP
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

    def sampler(self, dt: float) -> Sampler:
        steps, channels = self.onsets.steps(dt), self.onsets.channels
        length = jnp.minimum(jnp.round(self.width / dt), _LONGEST_PULSE).astype("int32")

        def mark_pulses(first: Array, on: Array) -> Array:
            def mark(k: Array, on: Array) -> Array:
                start, unit = get(steps, k) - first, get(channels, k)
                rows = jnp.maximum(start, 0), jnp.minimum(start + length, len(on))
                return lax.fori_loop(*rows, lambda row, on: put(on, True, row, unit), on)

            begun = _search(steps, first - length + 1), _search(steps, first + len(on))
            return lax.fori_loop(*begun, mark, on)

        def sample(first: Array, count: int) -> Array:
            on = native(mark_pulses, first, jnp.zeros((count, self.onsets.size), bool))
            return self.amplitude.ravel() * on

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


def uniform_per_step(
    seed: Int[Array, ""], first: Int[Array, ""], count: int, size: int
) -> Float[Array, "count size"]:
    """Uniform draws that depend only on the seed and on each step's number."""
    key = jax.random.key(seed)
    draw = lambda step: jax.random.uniform(jax.random.fold_in(key, step), (size,))  # noqa: E731
    return jax.vmap(draw)(first + jnp.arange(count, dtype="int32"))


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
    return _count(len(ordered), lambda k: get(ordered, k) < value)


def _count(length: int, holds: Callable[[Array], Array]) -> Int[Array, ""]:
    """For how many indices something holds that holds for the first few, by bisection.

    Unlike `jnp.searchsorted`, it needs no array of the values. `length` is a power of two.
    """

    def halve(level: Array, low: Array) -> Array:
        middle = low + (jnp.int32(length) >> level.astype("int32"))
        return jnp.where(holds(middle - 1), middle, low)

    low = lax.fori_loop(1, length.bit_length(), halve, jnp.int32(0))
    return low + holds(low)
