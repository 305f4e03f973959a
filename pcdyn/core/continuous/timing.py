"""When a continuous run starts and ends, and where its samples fall."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from pcdyn.core.arrays import as_numbers
from pcdyn.core.continuous.flat import Scalar
from pcdyn.core.continuous.method import MAX_STEPS, as_number
from pcdyn.core.edges import MAX_BLUR
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import State
from pcdyn.core.run_times import RunTimes

DEFAULT_SAMPLES = 501

# This share of `every` keeps a last sample that rounding puts just past the end.
_LAST_SAMPLE_MARGIN = 1e-3
# An infinite count could not become an integer. One this large is refused later, for its size.
_MAX_COUNT = 2**62


class Span(NamedTuple):
    """When a run starts, and how long it is. The length is None if it is traced."""

    start: Any
    length: float | None


class Timing(NamedTuple):
    """A run's `RunTimes` as arrays, with its start and its number of samples."""

    start: Float[ArrayLike, ""]
    until: Scalar | None
    duration: Scalar | None
    every: Scalar | None
    ts: Float[Array, " samples"] | None
    samples: int


class SampledRun(NamedTuple):
    """A run's end and its sample times. If they are at fault, the run is cut to no length."""

    end: Scalar
    ts: Float[Array, " samples"]
    faults: list[Fault]


def read_times(times: RunTimes, state: State | None, drive: AbstractInput) -> tuple[Timing, Span]:
    """Check what can be checked of a run's times before compiled code."""
    until = as_number("until", times.until)
    duration = as_number("duration", times.duration)
    every = as_number("every", times.every)
    ts = None if times.ts is None else _as_sample_times(times.ts)

    if ts is not None:
        samples = ts.size
    elif every is None:
        samples = DEFAULT_SAMPLES
    elif until is None:
        samples = _count_samples(0, duration, every)
    else:
        samples = _count_samples(0 if state is None else state.time, until, every)

    # Noise needs to know the length of the run, so traced times cannot move its start.
    ignores_ts = state is None and drive.is_random and until is not None and is_traced(ts)
    extent = span(state, until, duration, None if ignores_ts else ts)
    start = extent.start if isinstance(extent.start, jax.Array) else np.asarray(extent.start, float)
    return Timing(start, until, duration, every, ts, samples), extent


def span(state: State | None, until: Any, duration: Any, ts: Any) -> Span:
    """The span of a run with these arguments of `simulate`."""
    start = _first_time(ts) if state is None else state.time
    if duration is None:
        if is_traced(start, ts if until is None else until):
            return Span(start, None)
        end = np.asarray(ts)[-1] if until is None else until
        duration = float(end) - float(start)
    if is_traced(duration):
        return Span(start, None)
    return Span(start, max(float(duration), 0))


def sampled_run(start: Scalar, timing: Timing, dt: Scalar | None) -> SampledRun:
    """Work out the end and the sample times inside compiled code, and check them."""
    if timing.duration is not None:
        end = start + timing.duration
    elif timing.until is not None:
        end = timing.until
    else:
        end = jnp.asarray(timing.ts, float)[-1]
    ts = _even_samples(start, end, timing) if timing.ts is None else timing.ts
    ts = ts.astype(float)

    faults = _faults(start, end, ts, timing.duration, dt)
    is_at_fault = jnp.array([fault.occurred for fault in faults]).any()
    return SampledRun(jnp.where(is_at_fault, start, end), jnp.where(is_at_fault, start, ts), faults)


def _as_sample_times(ts: Any) -> Any:
    is_ready = isinstance(ts, jax.Array) and ts.dtype.kind == "f"
    if not is_ready:
        ts = as_numbers(ts, "ts")
        # Compiled code takes a NumPy array sooner than one can be converted for it.
        ts = jnp.asarray(ts, float) if is_traced(ts) else np.array(ts, jnp.result_type(float))
    if ts.ndim != 1 or ts.size == 0:
        raise InputError(f"ts must be a list of times, but has shape {ts.shape}.")
    return ts


def _first_time(ts: Any) -> Any:
    """Where a run without a state starts: at 0, or at its first sample if that is earlier."""
    if ts is None:
        return 0.0
    if is_traced(ts):
        return jnp.where(jnp.isfinite(ts[0]) & (ts[0] < 0), ts[0], 0)
    first = float(np.asarray(ts)[0])
    return first if -np.inf < first < 0 else 0.0


def _count_samples(start: Any, end: Any, every: Any) -> int:
    """How many samples there are from `start` to `end`, with one at `start`."""
    if is_traced(start, end, every):
        raise InputError(
            "With every=..., the number of samples must be known before the run is traced. "
            "Give every and duration as plain numbers, or give ts=...."
        )
    intervals = max(end - float(start), 0) / every + _LAST_SAMPLE_MARGIN
    return int(min(intervals, _MAX_COUNT)) + 1


def _even_samples(start: Scalar, end: Scalar, timing: Timing) -> Float[Array, " samples"]:
    """Samples that are `every` apart or, by default, run from the start to the very end."""
    numbers = jnp.arange(timing.samples, dtype=float)
    if timing.every is not None:
        ts = start + timing.every * numbers
        return jnp.where(ts > end, end, ts)

    ts = start + (end - start) / max(timing.samples - 1, 1) * numbers
    is_last = jnp.arange(timing.samples) == timing.samples - 1
    return jnp.where(is_last | (ts > end), end, ts)


def _faults(
    start: Scalar,
    end: Scalar,
    ts: Float[Array, " samples"],
    duration: Scalar | None,
    dt: Scalar | None,
) -> list[Fault]:
    """What can be wrong with a run's times. Each test is put so that NaN fails it."""

    def unless(holds: Bool[Array, ""], cause: str, remedy: str) -> Fault:
        return Fault(~holds, cause, remedy, "from {:g} to {:g}", (start, end), InputError)

    bad_end = unless(
        (start <= end) & (end < jnp.inf),
        "The run must end at a finite time, and not before it starts",
        "until is a time on the state's clock. To run on for a while, use duration=....",
    )
    bad_samples = unless(
        (jnp.diff(ts, prepend=start, append=end) >= 0).all(),
        "ts must increase and lie within the run",
        "Sort them, and drop those outside it. A run with a state starts at that state's "
        "time, which State(state.flow, clock=...) sets.",
    )
    faults = [bad_end, bad_samples]

    if duration is not None:
        rounded_duration = unless(
            abs(end - start - duration) <= MAX_BLUR * duration,
            f"This duration is too short to add to a {ts.dtype} clock",
            "Use float64, or start the clock nearer to 0.",
        )
        faults.append(rounded_duration)

    if dt is not None:
        tiny_step = unless(
            dt >= jnp.maximum(shortest_fixed_step(start, end), (end - start) / MAX_STEPS),
            f"dt is too small for a {ts.dtype} clock, or for the limit of {MAX_STEPS:,} steps",
            "Use a larger dt, a shorter run, or float64.",
        )
        faults.append(tiny_step)
    return faults


def shortest_fixed_step(start: Scalar, end: Scalar) -> Scalar:
    """Two of the clock's rounding units, at the end of a run where those are larger."""
    return 2 * jnp.finfo(start.dtype).eps * jnp.maximum(abs(start), abs(end))
