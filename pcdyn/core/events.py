"""Inputs made of events: lists of them, Poisson trains and pulses."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pcdyn.core.arrays import as_doubles, as_numbers
from pcdyn.core.bisection import count_below, count_leading, padded_length
from pcdyn.core.counts import as_seed, as_size, seed_for
from pcdyn.core.edges import has_passed, require_resolved
from pcdyn.core.errors import InputError
from pcdyn.core.event_lists import as_channels, as_tables, batch_length, check_events, stored
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.hashing import MAX_PER_STEP, largest_count, poisson, poisson_tails, uniform
from pcdyn.core.input_bounds import largest_magnitude
from pcdyn.core.inputs import NEVER, AbstractInput, Constant, Sampler, as_input
from pcdyn.core.parameters import Domain, Numbers, as_floats, internal_fields, parameter

_MS_PER_SECOND = 1000
# An event less than this share of a step before the step's start is taken to be rounding error.
_ROUNDING = 1e-4
# A step is taken for a fraction with at most this denominator, if it is within this share of one.
_MAX_TICKS_PER_MS = 10_000
_FRACTION_TOLERANCE = 1e-7
_MAX_DRAWN_EVENTS = 1e9  # Each takes 12 bytes or more.
_MAX_PULSE_STEPS = 2_000_000_000  # No run is longer, and this fits in an int32.
# By this share, a pulse's width may miss a whole number of steps.
_WIDTH_TOLERANCE = 1e-3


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

    def probe(self) -> Any:
        return self._probe_sampler()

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

    # A time is kept as its whole ms and the rest, since float32 could not hold a late one. Events
    # are sorted by time, and padded with NEVER so that lists of similar length share compiled code.
    whole: Int[Array, " events"]
    fraction: Float[Array, " events"]
    channels: Int[Array, " events"]
    size: int = eqx.field(static=True)

    def __init__(self, times: Any, channels: Any = 0, size: int | None = None) -> None:
        are_traced = is_traced(times, channels)
        xp: Any = jnp if are_traced else np  # NumPy keeps float64, whatever JAX's precision.
        times = xp.asarray(as_numbers(times, "times", "ms"), dtype=float).ravel()
        channels = as_channels(channels, times.shape, xp)
        if size is None:
            if is_traced(channels) and channels.size:
                raise InputError("Events built under jit or grad need size=....")
            size = int(channels.max(initial=0)) + 1
        self.size = as_size(size)
        if not are_traced:
            check_events(times, channels, self.size)

        arrays = stored(times, channels, padded_length(times.size), xp)
        self.whole, self.fraction, self.channels = jax.device_put(arrays)

    @classmethod
    def batch(cls, times: Any, channels: Any, size: int, capacity: int | None = None) -> "Events":
        """The events of several runs, for `jax.vmap` to map over.

        Args:
            times: A list of times in ms for each run. The lists may differ in length. Or give an
                array with a row for each run, and infinity where an event does not happen.
            channels: The unit of each event, in the same form. One flat list may serve all runs.
            size: The number of units.
            capacity: The most events that a run may have. Batches of one capacity share compiled
                code. By default it is the first of 1,024, 4,096, 16,384 and so on that fits.
        """
        times, channels = as_tables(times, channels)
        happens = times != np.inf
        check_events(times[happens], channels[happens], as_size(size))
        length = batch_length(int(happens.sum(axis=1).max()), capacity)
        return cls._of_runs(stored(times, np.where(happens, channels, 0), length, np), size)

    @classmethod
    def stack(cls, runs: Sequence["Events"], capacity: int | None = None) -> "Events":
        """The same as `batch`, from the `Events` of each run, such as recordings' `to_input()`."""
        runs = list(runs) if np.iterable(runs) else []
        are_events = all(isinstance(x, Events) and x.whole.ndim == 1 for x in runs)
        if not runs or not are_events or is_traced(runs):
            raise InputError("Events.stack needs a list with the Events of each run, outside jit.")
        sizes = sorted({run.size for run in runs})
        if len(sizes) > 1:
            raise InputError(f"The runs have the sizes {sizes}. Give all their Events one size.")

        counts = [np.count_nonzero(np.asarray(run.whole) != NEVER) for run in runs]
        shape = (len(runs), batch_length(int(max(counts)), capacity))
        whole = np.full(shape, NEVER, "int32")
        fraction = np.zeros(shape, runs[0].fraction.dtype)
        channels = np.zeros(shape, "int32")
        for row, (run, count) in enumerate(zip(runs, counts, strict=True)):
            whole[row, :count] = np.asarray(run.whole)[:count]
            fraction[row, :count] = np.asarray(run.fraction)[:count]
            channels[row, :count] = np.asarray(run.channels)[:count]
        return cls._of_runs((whole, fraction, channels), sizes[0])

    @classmethod
    def _of_runs(cls, arrays: tuple[Any, Any, Any], size: int) -> "Events":
        """A batch, which the constructor would flatten."""
        empty = cls([], [], size)
        return eqx.tree_at(
            lambda x: (x.whole, x.fraction, x.channels), empty, jax.device_put(arrays)
        )

    @classmethod
    def poisson(cls, rate_hz: Any, size: int, until: float, seed: int = 0) -> "Events":
        """Independent Poisson trains up to `until` ms, drawn in advance.

        `rate_hz` is in events per second, and may differ between units.
        """
        checked = Poisson(rate_hz, size, seed)  # Its constructor checks these arguments.
        end = as_doubles(until, "until", "ms")
        if end.ndim or not 0 <= end < NEVER:
            raise InputError(f"until must be one time from 0 to {NEVER:.1e} ms.")
        mean_counts = np.broadcast_to(np.ravel(rate_hz), checked.size) * end / _MS_PER_SECOND
        if mean_counts.sum() > _MAX_DRAWN_EVENTS:
            raise InputError("That gives over 1e9 events. Use Poisson, which draws during the run.")

        # Given their number, the times of a Poisson process are independent and uniform.
        rng = np.random.default_rng(seed)
        channels = np.repeat(np.arange(size), rng.poisson(mean_counts))
        return cls(rng.uniform(0, end, channels.size), channels, size)

    def __repr__(self) -> str:
        if not isinstance(self.whole, jax.Array) or is_traced(self.whole):
            return super().__repr__()
        count = np.sum(np.asarray(self.whole) != NEVER)
        runs = f" in {len(self.whole):,} runs" if self.whole.ndim > 1 else ""
        return f"Events({count:,} times{runs}, size={self.size})"

    def times(self, index: Any = ...) -> Float[Array, " events"]:
        """The times in JAX's precision, padded with infinity."""
        whole = self.whole[index]
        return jnp.where(whole == NEVER, jnp.inf, whole + self.fraction[index])

    def steps(self, dt: float) -> Int[Array, " events"]:
        """The step of each event. With dt = p/q this is integer arithmetic, exact at any time."""
        if self.whole.ndim > 1:
            raise InputError("These Events are a batch. Map the run over them with jax.vmap.")
        # A tick is 1/q ms, so a step is p ticks, and a block of p ms is q steps.
        p, q = Fraction(dt).limit_denominator(_MAX_TICKS_PER_MS).as_integer_ratio()
        if abs(p / q - dt) > _FRACTION_TOLERANCE * dt or p * q > NEVER // 2:
            raise InputError(f"Events need a dt that is a multiple of 0.0001 ms, not {dt}.")

        # A whole time in ticks could overflow an int32, so whole blocks are counted apart.
        blocks = self.whole // p
        fraction_ticks = jnp.floor(self.fraction * q + _ROUNDING * p).astype("int32")
        ticks_into_block = self.whole % p * q + fraction_ticks
        steps = blocks * q + ticks_into_block // p

        is_padding = self.whole == NEVER
        overflows = blocks >= NEVER // q - 2
        return jnp.where(is_padding | overflows, NEVER, steps)

    def sampler(self, dt: float) -> Sampler:
        steps = self.steps(dt)

        def sample(first: Array, count: int) -> Array:
            def add_event(event: Array, counts: Array) -> Array:
                return counts.at[steps[event] - first, self.channels[event]].add(1)

            begin = count_below(steps, first)
            end = count_below(steps, first + count)
            return lax.fori_loop(begin, end, add_event, jnp.zeros((count, self.size)))

        return sample


class Raster(AbstractEventInput):
    """The counts of events in each step from time 0, and none after. An array becomes one."""

    counts: Float[Numbers, "steps ..."] = parameter(at_least=0)

    @property
    def size(self) -> int:
        return self.counts[0].size

    def sampler(self, dt: float) -> Sampler:
        counts = jnp.reshape(self.counts, (len(self.counts), -1))

        def sample(first: Array, count: int) -> Array:
            def padded() -> Array:
                return counts.at[first + jnp.arange(count)].get(mode="fill", fill_value=0)

            def sliced() -> Array:
                return lax.dynamic_slice_in_dim(counts, first, count)

            # A slice is far quicker than a gather, and one of the whole raster is no work at all.
            if count > len(counts):
                return padded()
            return lax.cond(first + count <= len(counts), sliced, padded)

        return sample


@internal_fields("varying", "most")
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
    # The rate if it was given as an input. `rate_hz` is then None.
    varying: AbstractInput | None = None
    # A bound on the count in a step. A draw's cost grows with it, so `counted` lowers it.
    most: int = eqx.field(static=True, default=0, repr=False)

    def __init__(
        self, rate_hz: Any, size: int = 1, seed: Any = 0, *, varying: Any = None, most: int = 0
    ) -> None:
        if callable(rate_hz):
            varying = as_input(rate_hz)
            rate_hz = None
        self.rate_hz = as_floats(rate_hz, "rate_hz")
        self.varying = varying
        self.size = as_size(size)
        self.seed = as_seed(seed)
        self.most = most or largest_count(MAX_PER_STEP)

    def check(self) -> None:
        if self.rate_hz is None:
            if self.varying is None or self.varying.event_channels:
                raise InputError("Poisson's rate_hz must be a number, or a signal such as a Step.")
        elif self.rate_hz.size not in (1, self.size):
            raise InputError(
                f"Poisson has size {self.size} but {self.rate_hz.size} rates. Set size to match."
            )

    @property
    def rate(self) -> AbstractInput:
        """The rate as an input, in events per second."""
        if self.varying is not None:
            return self.varying
        return Constant(jnp.ravel(self.rate_hz))  # pyright: ignore[reportArgumentType]

    @property
    def is_random(self) -> bool:
        return True

    def probe(self) -> Any:
        of_rate = None if self.varying is None else self.varying.probe()
        return super().probe(), of_rate

    def aimed(self, name: str | None, shape: tuple[int, ...]) -> AbstractInput:
        varying = None if self.varying is None else self.varying.aimed(name, shape)
        # The constructor would refuse a rate that `replace` has left for the run to report.
        values = as_seed(seed_for(self.seed, name)), varying
        return eqx.tree_at(lambda x: (x.seed, x.varying), self, values, is_leaf=lambda x: x is None)

    def counted(self, dt: float) -> AbstractInput:
        if self.varying is not None:
            most = largest_count(largest_magnitude(self.varying) * dt / _MS_PER_SECOND)
            return dataclasses.replace(self, varying=self.varying.counted(dt), most=most)
        if is_traced(self.rate_hz):
            return self
        rates = np.asarray(self.rate_hz)
        if not Domain(low=0).contains(rates).all():
            return self  # `replace` let it through, and the run reports it.
        largest_mean = np.max(rates) * dt / _MS_PER_SECOND
        return dataclasses.replace(self, most=largest_count(largest_mean))

    def counts(
        self, rate_hz: Array, step: Array, unit: Array, dt: float, tails: list[Array] | None = None
    ) -> Float[Array, "..."]:
        """The events of some units in some steps, at `rate_hz` events per second.

        Give that rate's `tails` if they are known.
        A varying rate that is out of range gives NaN, since it cannot be checked before the run.
        """
        counts = poisson(uniform(self.seed, step, unit), tails or self.tails(rate_hz, dt))
        if self.varying is None:
            return counts
        mean = rate_hz * (dt / _MS_PER_SECOND)
        is_valid = (mean >= 0) & (mean <= MAX_PER_STEP)
        return jnp.where(is_valid, counts, jnp.nan)

    def tails(self, rate_hz: Array, dt: float) -> list[Array]:
        """The chances of at least 1, 2, … events in a step."""
        return poisson_tails(lax.stop_gradient(rate_hz) * (dt / _MS_PER_SECOND), self.most)

    def sampler(self, dt: float) -> Sampler:
        sample_rates = self.rate.sampler(dt)

        def sample(first: Array, count: int) -> Array:
            steps = first + jnp.arange(count)[:, None]
            rates = sample_rates(first, count).reshape(count, -1)
            if rates.shape[1] not in (1, self.size):
                raise InputError(f"Poisson has size {self.size} but {rates.shape[1]} rates.")
            if self.varying is None:
                rates = rates[:1]  # Its probabilities are then worked out once for all steps.
            return self.counts(rates, steps, jnp.arange(self.size), dt)

        return sample

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        if self.rate_hz is None:
            return self.rate.sampling_faults(first, last, dt)
        is_too_fast = self.rate_hz * (dt / _MS_PER_SECOND) > MAX_PER_STEP
        cause = f"A Poisson rate gives over {MAX_PER_STEP} events in a step"
        return [Fault(is_too_fast, cause, "Use a smaller dt, or a current.", error=InputError)]


def _as_onsets(onsets: Any) -> Events:
    return onsets if isinstance(onsets, Events) else Events(onsets, channels=0, size=1)


class Pulses(AbstractInput):
    """Rectangular pulses. Those that overlap on one unit do not add.

    In a circuit, a pulse starts with the step that contains its onset and lasts whole steps.

    Args:
        onsets: The times at which pulses start, or `Events` to send them to several units.
        width: The duration of each pulse.
        amplitude: The height: one number, or one per unit.
    """

    onsets: Events = eqx.field(converter=_as_onsets)
    width: Float[Numbers, ""] = parameter(1.0, above=0)
    amplitude: Float[Numbers, "#size"] = parameter(1.0)

    _shortcuts = ("between_edges", "sampler", "sampling_faults")

    def check(self) -> None:
        if self.width.ndim:
            raise InputError(f"Pulses take one width, but got shape {self.width.shape}.")
        if self.onsets.size > 1 and self.amplitude.shape not in ((), (self.onsets.size,)):
            raise InputError(
                f"Pulses on {self.onsets.size} units take one amplitude or one for each, "
                f"but got shape {self.amplitude.shape}."
            )

    def __call__(self, t: Float[Array, ""]) -> Float[Array, "..."]:
        # Every edge at exactly `t` has passed. A subclass's `between_edges` may call this method.
        return Pulses.between_edges(self, t, NEVER)

    def edges(self) -> Float[Array, " edges"]:
        starts = self.onsets.times()
        return jnp.concatenate([starts, starts + self.width])

    def over(self, start: Any, duration: float | None) -> AbstractInput:
        if is_traced(self.onsets, self.width):
            return self
        whole = np.asarray(self.onsets.whole)
        fraction = np.asarray(self.onsets.fraction)
        onsets = (whole + fraction)[whole != NEVER]
        # A run adds the width to an onset that it has rounded to its own precision.
        starts = onsets.astype(fraction.dtype).astype(float)
        require_resolved(starts, starts + float(self.width))
        return self

    def between_edges(self, t: Float[Array, ""], edge: Any) -> Float[Array, "..."]:
        onsets, width, t = lax.stop_gradient((self.onsets, self.width, t))
        count = len(onsets.whole)

        # `edges()` lists the starts, and then the ends.
        def has_begun(pulse: Array) -> Array:
            return has_passed(onsets.times(pulse), pulse, t, edge)

        def has_ended(pulse: Array) -> Array:
            return has_passed(onsets.times(pulse) + width, count + pulse, t, edge)

        # All pulses have one width, so those that are on lie together, from `ended` to `begun`.
        ended = count_leading(count, has_ended)
        begun = count_leading(count, has_begun)
        if onsets.size == 1:
            return jnp.where(begun > ended, self.amplitude, 0)

        def switch_on(pulse: Array, is_on: Array) -> Array:
            return is_on.at[onsets.channels[pulse]].set(True)

        is_on = lax.fori_loop(ended, begun, switch_on, jnp.zeros(onsets.size, bool))
        return jnp.where(is_on, self.amplitude, 0)

    def length(self, dt: float) -> Int[Array, ""]:
        """The width in steps."""
        return jnp.minimum(jnp.round(self.width / dt), _MAX_PULSE_STEPS).astype("int32")

    def sampler(self, dt: float) -> Sampler:
        steps = self.onsets.steps(dt)
        length = self.length(dt)

        def sample(first: Array, count: int) -> Array:
            def note_onset(pulse: Array, onsets: Array) -> Array:
                row = jnp.maximum(steps[pulse] - first, 0)  # It may be on from before `first`.
                return onsets.at[row, self.onsets.channels[pulse]].set(steps[pulse])

            begin = count_below(steps, first - length + 1)
            end = count_below(steps, first + count)
            no_onsets = jnp.full((count, self.onsets.size), -NEVER, "int32")
            onsets = lax.fori_loop(begin, end, note_onset, no_onsets)

            # A unit is on while its latest onset is less than `length` steps ago.
            latest_onset = lax.cummax(onsets)
            is_on = latest_onset > first - length + jnp.arange(count)[:, None]
            return jnp.where(is_on, self.amplitude.ravel(), 0)

        return sample

    def sampling_faults(self, first: Array, last: Array, dt: float) -> list[Fault]:
        steps = self.width / dt
        fault = Fault(
            abs(steps - jnp.round(steps)) > _WIDTH_TOLERANCE * steps,
            f"The width of the pulses is not a whole number of steps of dt = {dt:g}",
            "Change the width or dt.",
            detail="it is {:g}",
            values=(self.width,),
            error=InputError,
        )
        return [fault]
