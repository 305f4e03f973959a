"""`simulate` for models that take fixed steps: reading the arguments, and returning the result."""

import dataclasses
import math
import reprlib
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import diffrax
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from pcdyn.core.arrays import as_numbers
from pcdyn.core.compiling import trace_hash
from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Diagnosis, is_traced
from pcdyn.core.model import AbstractSteppedModel, State
from pcdyn.core.parameters import as_floats
from pcdyn.core.progress import QUIET, Bar, bar
from pcdyn.core.result import TIMES, Result, SpikeList

LAST_STEP = 2_000_000_000
# By the trace hash of users' code, why it needs the masked engine.
_OBSTACLES: dict[Hashable, str | None] = {None: None}


@jax.tree_util.register_static
class Engine(str):
    """An engine's name. JAX passes it through `jit` and `vmap`, which take no plain text."""


class Outcome(NamedTuple):
    """What a run gives."""

    recordings: dict[str, Array]
    spikes: dict[str, SpikeList]
    state: State
    diagnosis: Diagnosis


@dataclasses.dataclass(frozen=True)
class Stepping:
    """All that a step's code depends on, besides the model.

    Attributes:
        dt: The step.
        solver: Takes it.
        record: Patterns for the paths to record.
        masked: Whether to visit all synapses, and not only those of neurons that fired.
        code: The trace hash of users' code.
    """

    dt: float
    solver: diffrax.AbstractSolver
    record: tuple[str, ...]
    masked: bool
    code: Hashable


@dataclasses.dataclass(frozen=True)
class Plan:
    """The shape of a run, in steps.

    Attributes:
        stepping: How to take one.
        steps: The length of the run.
        stride: Samples fall on its multiples, or on the end.
        chosen: The steps of the samples, unless they are all of those.
        period: The steps between resets, if any.
        needs_kernel: Whether to refuse what only the masked engine can run.
        max_spikes: The room in a list of spikes whose length must be fixed in advance, if given.
        report: Counts the steps taken.
    """

    stepping: Stepping
    steps: int
    stride: int
    chosen: Int[np.ndarray, " samples"] | None
    period: int | None
    needs_kernel: bool
    max_spikes: int | None
    report: Bar

    @property
    def rows(self) -> int:
        return math.ceil(self.steps / self.stride) if self.chosen is None else len(self.chosen)

    def samples(self) -> Int[np.ndarray, " samples"]:
        """The steps of the samples."""
        if self.chosen is not None:
            return self.chosen
        return np.minimum(np.arange(1, self.rows + 1) * self.stride, self.steps)


def integrate(
    model: AbstractSteppedModel,
    inputs: Any,
    *,
    state: State | None,
    until: ArrayLike | None,
    duration: ArrayLike | None,
    ts: Any,
    every: float | None,
    record: tuple[str, ...] | None,
    dt: float | None,
    solver: diffrax.AbstractSolver | None,
    reset_every: float | None,
    surrogate: float | None,
    engine: str,
    progress: bool,
    max_spikes: int | None,
) -> Result:
    """Run a stepped model. `simulate` documents the arguments."""
    dt = _step_size(dt, state)
    if engine not in ("auto", "events", "masked"):
        raise unknown("engine", engine, ("auto", "events", "masked"))
    solver = diffrax.Euler() if solver is None else solver
    if not issubclass(type(solver), diffrax.Euler | diffrax.AbstractERK):
        raise InputError(
            f"A circuit cannot use {type(solver).__name__}. It needs an explicit solver: "
            "diffrax.Euler(), or a Runge-Kutta one such as diffrax.Heun()."
        )
    if surrogate is not None and not is_traced(surrogate):
        _positive(surrogate, "surrogate")

    first = 0 if state is None else None if is_traced(state.clock) else int(state.clock)
    if duration is not None:
        steps, samples = whole_steps(duration, dt, "duration"), None
    elif first is None:
        raise InputError("The state's time is traced, so give duration=... and not until or ts.")
    else:
        samples = None if ts is None else _sample_steps(ts, dt, first)
        steps = int(samples[-1]) if samples is not None else 0
        if until is not None:
            last_sample, steps = steps, whole_steps(until, dt, "until") - first
            if steps < max(last_sample, 1):
                raise InputError(
                    f"until = {until} is not after the state's time, or is before the last of ts. "
                    "Give a later time, or duration=...."
                )
    if steps < 1 or steps + (first or 0) > LAST_STEP:
        raise InputError(f"A run must end after 1 to {LAST_STEP:,} steps, not {steps:,.10g}.")

    if samples is not None:
        stride = int(np.gcd.reduce(samples)) or steps
    else:
        is_sampled = not all(path.endswith(TIMES) for path in record or ())
        stride = (1 if is_sampled else steps) if every is None else _interval(every, dt, "every")
    inputs = {name: given.counted(dt) for name, given in model.as_inputs(inputs).items()}
    code = trace_hash(probe, model, inputs)
    if code not in _OBSTACLES:
        _OBSTACLES[code] = model.needs_masks()
    masked = engine == "masked" or (engine == "auto" and jax.default_backend() != "cpu")
    if _OBSTACLES[code] and not masked:
        pass_over_kernel(_OBSTACLES[code], needs_kernel=engine == "events")
        masked = True
    plan = Plan(
        Stepping(dt, solver, record or (), masked, code),
        steps=steps,
        stride=min(stride, steps),
        chosen=samples,
        period=None if reset_every is None else _interval(reset_every, dt, "reset_every"),
        needs_kernel=engine == "events",
        max_spikes=None if max_spikes is None else as_count(max_spikes, "max_spikes"),
        report=bar(steps) if progress else QUIET,
    )
    try:
        (*found, diagnosis), ran = model.advance(inputs, state, as_floats(surrogate), plan)
        recordings, spikes, end = diagnosis.enforce(found)
    finally:
        plan.report.close()
    start = state.clock if first is None and state is not None else first
    stats = {"steps": steps, "engine": Engine(ran)}
    return Result((start + plan.samples()) * dt, recordings, end, stats, spikes)


def pass_over_kernel(reason: str | None, needs_kernel: bool) -> None:
    """Say why a circuit that would run in the kernel cannot."""
    if needs_kernel:
        raise InputError(f'{reason}, so it cannot run with engine="events". Leave engine out.')
    warnings.warn(
        f"{reason}, so this circuit runs on the masked engine, which can be a hundred times "
        'slower. If you accept that, pass engine="masked".',
        stacklevel=2,
    )


def probe(model: Any, inputs: Any) -> Any:
    """All that users may have defined of a model and its inputs."""
    return model.probe(), [given.probe() for given in inputs.values()]


def whole_steps(time: Any, dt: float, name: str) -> Any:
    """A time in steps of `dt`. Rounding it would silently change the model, so it is refused."""
    if is_traced(time):
        raise InputError(f"{name} sets the number of steps, so it cannot be traced. Pass a number.")
    given = np.asarray(as_numbers(time, name, "ms"))
    if given.dtype.kind == "b" or not np.isfinite(given).all():
        raise InputError(f"{name} must be a finite number, but got {reprlib.repr(time)}.")
    with np.errstate(over="ignore"):
        exact = np.clip(given.astype(float) / dt, -(2**62), 2**62)
    steps = np.round(exact)
    precision = np.finfo(given.dtype if given.dtype.kind == "f" else float).eps
    if (off := abs(exact - steps) > 1e-3 + 2 * precision * abs(exact)).any():
        raise InputError(
            f"{name} = {given[off].flat[0]:g} is not a whole number of steps of dt = {dt:g}. "
            "Change one of them."
        )
    if given.ndim and name != "ts":
        raise InputError(f"{name} must be one number, but has shape {given.shape}.")
    return steps.astype(int) if given.ndim else int(steps)


def _interval(time: Any, dt: float, name: str) -> int:
    if (steps := whole_steps(time, dt, name)) < 1:
        raise InputError(f"{name} must be at least dt = {dt:g}, but got {time}.")
    return min(steps, LAST_STEP)


def _sample_steps(ts: Any, dt: float, first: int) -> np.ndarray:
    samples = np.atleast_1d(whole_steps(ts, dt, "ts")) - first
    if samples.ndim != 1 or not samples.size or samples[0] < 0 or (np.diff(samples) <= 0).any():
        raise InputError("ts must be a list of increasing times, from the start of the run on.")
    return samples


def _positive(value: Any, name: str) -> float:
    value = as_numbers(value, name, "ms" if name == "dt" else None)
    if is_traced(value) or value.ndim or value.dtype.kind == "b":
        raise InputError(f"{name} must be a plain number, but got {value!r}.")
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be finite and above 0, but got {value}.")
    # Through its shortest decimal, a float32 0.1 becomes the 0.1 that was meant.
    return float(str(np.asarray(value)))


def _step_size(dt: float | None, state: State | None) -> float:
    if state is not None and state.dt is None:
        raise InputError("This state comes from a hierarchy. Pass a state of this circuit.")
    if dt is None:
        if state is None or state.dt is None:
            raise InputError("A circuit needs a time step in ms, such as dt=0.1.")
        return state.dt
    dt = _positive(dt, "dt")
    if state is not None and state.dt != dt:
        raise InputError(
            f"The state counts steps of {state.dt:g}, but dt = {dt:g}. Keep dt, or start afresh "
            "from circuit.learned(state)."
        )
    return dt
