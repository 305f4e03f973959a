"""From `simulate`'s arguments to a result."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.compiling import trace_hash
from pcdyn.core.continuous.flat import Scalar, as_drive, starting_flow
from pcdyn.core.continuous.method import MAX_HISTORY, MAX_STEPS, Method, as_number
from pcdyn.core.continuous.problem import InitialValueProblem
from pcdyn.core.continuous.solve import Shortfall, solve
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Diagnosis, Fault, diagnose, is_staged, is_traced
from pcdyn.core.inputs import MAX_BLUR, AbstractInput
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.parameters import as_floats, domain_faults
from pcdyn.core.paths import select
from pcdyn.core.result import Result, check_size

DEFAULT_SAMPLES = 501
_MAX_ATTEMPTS = 5


class _Timing(NamedTuple):
    start: Float[ArrayLike, ""]
    until: Scalar | None
    duration: Scalar | None
    every: Scalar | None
    ts: Float[Array, " samples"] | None
    samples: int


def integrate(
    model: AbstractModel,
    drive: AbstractInput,
    method: Method,
    state: State | None,
    record: tuple[str, ...] | None,
    ts: Any,
    **times: Any,
) -> Result:
    """Run a continuous model. `simulate` documents the arguments."""
    until, duration, every = (as_number(n, times[n]) for n in ("until", "duration", "every"))
    samples = DEFAULT_SAMPLES
    if ts is not None:
        ts = ts if isinstance(ts, jax.Array) and ts.dtype.kind == "f" else as_floats(ts, "ts")
        if ts.ndim != 1 or not (samples := ts.size):
            raise InputError(f"ts must be a list of times, but has shape {ts.shape}.")
    elif every is not None:
        start = 0 if state is None or until is None else state.time
        samples = _count_samples(start, duration if until is None else until, every)
    start, length = span(state, until, duration, ts)
    if state is None and drive.is_random and until is not None and is_traced(ts):
        # Noise needs to know the length of the run, so traced times cannot move its start.
        start, length = span(state, until, duration, None)
    drive = drive.over(start, length)
    start = start if isinstance(start, jax.Array) else np.asarray(start, float)
    timing = _Timing(start, until, duration, every, ts, samples)
    code = trace_hash(probe, model, drive)
    grows = method.history is None
    is_default = method.solver is None and method.is_adaptive and not model.is_stochastic
    if is_default and not is_staged(model, drive, method, state, timing):
        method = dataclasses.replace(method, stiff=False)  # Most runs then compile half as much.
    for _ in range(_MAX_ATTEMPTS):
        try:
            result, diagnosis, short = _run(model, drive, method, state, record, timing, code)
        except TypeError as error:
            if "forward-mode autodiff" in str(error):
                error.add_note('Pass mode="forward" to simulate.')
            raise
        if is_traced(short.forgot, short.stiff):
            if method.stiff is None:
                break
            method = dataclasses.replace(method, stiff=None)  # A jit had closed over everything.
        elif method.stiff is False and short.stiff:
            method = dataclasses.replace(method, stiff=True)
        elif result.state.held is None:
            break
        elif short.forgot and grows:
            steps = min(8 * len(result.state.held["past"]["starts"]), MAX_HISTORY)
            method = dataclasses.replace(method, history=steps)
        else:
            break
    return diagnosis.enforce(result)  # pyright: ignore[reportPossiblyUnboundVariable]


def span(state: State | None, until: Any, duration: Any, ts: Any) -> tuple[Any, float | None]:
    """When a run starts, and how long it is unless that is traced."""
    start = _first_time(ts) if state is None else state.time
    if duration is None and not is_traced(start, until, ts if until is None else None):
        duration = float(np.asarray(ts)[-1] if until is None else until) - float(start)
    return start, None if duration is None or is_traced(duration) else max(float(duration), 0)


def _first_time(ts: Any) -> Any:
    """Where a run without a state starts: at 0, or at its first sample if that is earlier."""
    if ts is None:
        return 0.0
    if is_traced(ts):
        return jnp.where(jnp.isfinite(ts[0]) & (ts[0] < 0), ts[0], 0)
    first = float(np.asarray(ts)[0])
    return first if -np.inf < first < 0 else 0.0


def probe(model: Any, drive: AbstractInput) -> Any:
    """All that users may have defined of a model and its input."""
    return drive.probe(), model.probe(drive(jnp.zeros(())))


def _count_samples(start: Any, end: Any, every: Any) -> int:
    if is_traced(start, end, every):
        raise InputError(
            "With every=..., the number of samples must be known before the run is traced. "
            "Give every and duration as plain numbers, or give ts=...."
        )
    # The margin keeps a last sample that rounding puts just past the end.
    return int(min(max(end - float(start), 0) / every + 1e-3, 2**62)) + 1


@eqx.filter_jit
def _run(
    model: AbstractModel,
    drive: AbstractInput,
    method: Method,
    state: State | None,
    record: tuple[str, ...] | None,
    timing: _Timing,
    code: Hashable,
) -> tuple[Result, Diagnosis, Shortfall]:
    flow = starting_flow(model, state)
    y0, unravel = ravel_pytree(flow)
    start = jnp.asarray(timing.start, float)
    observe = jax.jit(
        lambda y, x: dict(model.observables(unravel(y), as_drive(model, unravel(y), x)))
    )
    seen = jax.eval_shape(lambda: observe(y0, drive(start)))
    paths = select(model.default_record if record is None else record, seen, "observable")
    check_size(timing.samples, {"time": start} | {path: seen[path] for path in paths})

    def chosen(y: Array, level: Any) -> dict[str, Array]:
        return {path: x for path, x in observe(y, level).items() if path in wanted}

    wanted, held = set(paths), (state and state.held) or {}
    end, ts, timing_faults = _times(start, timing, method.dt)
    in_bulk = y0.size <= 2 * sum(seen[path].size for path in paths) or y0.size * ts.size < 2**22
    problem = InitialValueProblem(model, drive, flow, held, start, end, ts, chosen, in_bulk, method)
    solution = solve(problem)
    recordings = solution.observed

    overflow = Fault(
        ~jnp.isfinite(ravel_pytree(recordings)[0]),
        "A recording holds NaN or infinity",
        "Check that the input is finite at every sample, and of a size that can be squared.",
    )
    faults = domain_faults(model) + domain_faults(drive, "The input's ") + domain_faults(flow)
    faults += [*timing_faults, *solution.faults, overflow]
    final = State(unravel(solution.y), solution.held or None, end)
    return Result(ts, recordings, final, solution.stats), diagnose(faults), solution.shortfall


def _times(
    start: Scalar, timing: _Timing, dt: Scalar | None
) -> tuple[Scalar, Float[Array, " samples"], list[Fault]]:
    """The end and the sample times. If they are at fault, the run is cut to no length."""
    _, until, duration, every, ts, samples = timing
    if duration is not None:
        end = start + duration
    else:
        end = jnp.asarray(ts, float)[-1] if until is None else until
    if ts is None:
        spacing = (end - start) / max(samples - 1, 1) if every is None else every
        ts = start + spacing * jnp.arange(samples, dtype=float)
        is_last = (jnp.arange(samples) == samples - 1) & (every is None)
        ts = jnp.where(is_last | (ts > end), end, ts)
    ts = ts.astype(float)
    checks = [
        (
            (start <= end) & (end < jnp.inf),
            "The run must end at a finite time, and not before it starts",
            "until is a time on the state's clock. To run on for a while, use duration=....",
        ),
        (
            (jnp.diff(ts, prepend=start, append=end) >= 0).all(),
            "ts must increase and lie within the run",
            "Sort them, and drop those outside it. A run with a state starts at that state's "
            "time, which State(state.flow, clock=...) sets.",
        ),
    ]
    if duration is not None:
        is_kept = abs(end - start - duration) <= MAX_BLUR * duration
        cause = f"This duration is too short to add to a {ts.dtype} clock"
        checks.append((is_kept, cause, "Use float64, or start the clock nearer to 0."))
    if dt is not None:
        shortest = 2 * jnp.finfo(ts.dtype).eps * jnp.maximum(abs(start), abs(end))
        is_long = dt >= jnp.maximum(shortest, (end - start) / MAX_STEPS)
        cause = f"dt is too small for a {ts.dtype} clock, or for the limit of {MAX_STEPS:,} steps"
        checks.append((is_long, cause, "Use a larger dt, a shorter run, or float64."))
    where = "from {:g} to {:g}", (start, end), InputError
    valid = jnp.array([holds for holds, *_ in checks]).all()
    faults = [Fault(~holds, cause, remedy, *where) for holds, cause, remedy in checks]
    return jnp.where(valid, end, start), jnp.where(valid, ts, start), faults
