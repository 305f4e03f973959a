"""`simulate` for models that take fixed steps: reading the arguments, and returning the result."""

import dataclasses
import math
import reprlib
import warnings
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pcdyn.core.arrays import as_numbers
from pcdyn.core.compiling import closes_over_tracers, trace_hash
from pcdyn.core.containment import blanked
from pcdyn.core.counts import as_count, as_seed
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Diagnosis, is_traced
from pcdyn.core.holding import holding
from pcdyn.core.inputs import AbstractInput, Function
from pcdyn.core.model import AbstractSteppedModel, State
from pcdyn.core.progress import ProgressOption, StepCounter
from pcdyn.core.result import Result
from pcdyn.core.run_progress import counting_steps
from pcdyn.core.run_times import RunTimes
from pcdyn.core.surrogates import AbstractSurrogate, as_surrogate
from pcdyn.core.trains import TIMES, SpikeList

LAST_STEP = 2_000_000_000
"""The highest that a state's clock may count, which it does in 32 bits."""

_ENGINES = ("auto", "events", "masked")
# A time may miss a whole number of steps by this share of one, beside its own rounding.
_STEP_TOLERANCE = 1e-3
# Counts of steps are clipped to this, so that they fit in 64 bits until they are refused.
_MAX_COUNT = 2**62

# By the trace hash of users' code, why it needs the masked engine, or None if it does not. The
# hash of a model without such code is None.
_KERNEL_OBSTACLES: dict[Hashable, str | None] = {None: None}


class SteppedOptions(NamedTuple):
    """The arguments of `simulate` that say how to run a circuit, as the user gave them."""

    dt: float | None
    solver: diffrax.AbstractSolver | None
    reset_every: float | None
    surrogate: Any
    seed: Any
    engine: str
    max_spikes: int | None
    progress: ProgressOption
    throw: bool


@jax.tree_util.register_static
class Engine(str):
    """An engine's name. JAX passes it through `jit` and `vmap`, which take no plain text."""


class Outcome(NamedTuple):
    """What an engine gives for a run: recordings and lists of spikes by path, and how it ended."""

    recordings: dict[str, Array]
    spikes: dict[str, SpikeList]
    state: State
    diagnosis: Diagnosis


@dataclasses.dataclass(frozen=True)
class Stepping:
    """All that a step's code depends on, besides the model.

    Attributes:
        dt: The step, in ms.
        solver: The solver that takes it.
        record: Patterns for the paths to record.
        masked: Whether to visit all synapses, and not only those of neurons that fired.
        code: The trace hash of users' code.
        records_raster: Whether to record just which neurons fired, for a replay of the run.
    """

    dt: float
    solver: diffrax.AbstractSolver
    record: tuple[str, ...]
    masked: bool
    code: Hashable
    records_raster: bool = False


@dataclasses.dataclass(frozen=True)
class Plan:
    """The shape of a run, in steps.

    Attributes:
        stepping: How to take one step.
        steps: The length of the run.
        stride: Every sample falls on a multiple of this, or on the end of the run.
        chosen: The steps of the samples. None stands for every multiple of `stride`, and the end.
        period: The steps between resets, if any.
        needs_kernel: Whether to refuse what only the masked engine can run.
        max_spikes: The room in a list of spikes whose length must be fixed in advance, if given.
        report: To be called with each number of steps that have just been taken.
        throw: Whether a failure will be raised. If not, its derivatives must be 0.
    """

    stepping: Stepping
    steps: int
    stride: int
    chosen: Int[np.ndarray, " samples"] | None
    period: int | None
    needs_kernel: bool
    max_spikes: int | None
    report: StepCounter
    throw: bool

    @property
    def rows(self) -> int:
        """The number of samples."""
        return math.ceil(self.steps / self.stride) if self.chosen is None else len(self.chosen)

    def samples(self) -> Int[np.ndarray, " samples"]:
        """The steps of the samples, counted from the start of the run."""
        if self.chosen is not None:
            return self.chosen
        return np.minimum(np.arange(1, self.rows + 1) * self.stride, self.steps)


class _Extent(NamedTuple):
    """A run's length in steps, and the steps of its samples if `ts` gives them."""

    steps: int
    samples: Int[np.ndarray, " samples"] | None


def integrate(
    model: AbstractSteppedModel,
    inputs: Any,
    state: State | None,
    times: RunTimes,
    record: tuple[str, ...] | None,
    options: SteppedOptions,
) -> Result:
    """Run a stepped model. `simulate` documents the arguments."""
    dt = step_size(options.dt, state)
    if options.engine not in _ENGINES:
        raise unknown("engine", options.engine, _ENGINES)
    solver = _explicit_solver(options.solver)
    surrogate = as_surrogate(options.surrogate)
    seed = None if options.seed is None else as_seed(options.seed)

    first_step = _first_step(state)
    extent = _extent(times, dt, first_step)
    record = record or ()
    stride = _stride(extent, times.every, record, dt)

    inputs = {name: given.counted(dt) for name, given in model.as_inputs(inputs).items()}
    code = trace_hash(probe, model, inputs, surrogate)
    if closes_over_tracers(code):
        inputs = _with_closures_as_leaves(inputs)
    masked = _uses_masked_engine(model, options.engine, code)

    period = None
    if options.reset_every is not None:
        period = _interval(options.reset_every, dt, "reset_every")
    max_spikes = None
    if options.max_spikes is not None:
        max_spikes = as_count(options.max_spikes, "max_spikes")

    with counting_steps(options.progress, extent.steps) as counter:
        plan = Plan(
            stepping=Stepping(dt, solver, record, masked, code),
            steps=extent.steps,
            stride=min(stride, extent.steps),
            chosen=extent.samples,
            period=period,
            needs_kernel=options.engine == "events",
            max_spikes=max_spikes,
            report=counter,
            throw=options.throw,
        )
        outcome, engine = model.advance(inputs, state, surrogate, seed, plan)
        unchecked = outcome.recordings, outcome.spikes, outcome.state
        diagnosis = outcome.diagnosis
        if options.throw:
            recordings, spikes, last_state = diagnosis.enforce(unchecked)
        else:
            # All that such a run returns depends on its diagnosis, so that carries the check.
            diagnosis = diagnosis.enforce_if_fatal(diagnosis)
            recordings, spikes, last_state = unchecked

    ts = (first_step + plan.samples()) * dt
    stats = {"steps": extent.steps, "engine": Engine(engine)}
    result = Result(ts, recordings, last_state, stats, spikes)
    return result if options.throw else blanked(result, diagnosis)


def _with_closures_as_leaves(inputs: dict[str, AbstractInput]) -> dict[str, AbstractInput]:
    """Inputs whose functions hold what they close over. A run's derivative sees only its leaves."""

    def convert(node: Any) -> Any:
        if not isinstance(node, Function):
            return node
        converted = eqx.filter_closure_convert(lambda t: node.function(t), jnp.zeros(()))
        # Under `grad`, a traced value may stand for one of Python's numbers.
        converted = jax.tree.map(lambda x: jnp.array(x) if is_traced(x) else x, converted)
        return eqx.tree_at(lambda x: x.function, node, converted)

    return jax.tree.map(convert, inputs, is_leaf=lambda node: isinstance(node, Function))


def pass_over_kernel(reason: str | None, needs_kernel: bool) -> None:
    """Warn that a circuit cannot run in the kernel, or refuse it if the user asked for that."""
    if needs_kernel:
        raise InputError(f'{reason}, so it cannot run with engine="events". Leave engine out.')
    warnings.warn(
        f"{reason}, so this circuit runs on the masked engine, which can be a hundred times "
        'slower. If you accept that, pass engine="masked".',
        stacklevel=2,
    )


def probe(
    model: AbstractSteppedModel,
    inputs: dict[str, AbstractInput],
    surrogate: AbstractSurrogate | None = None,
) -> Any:
    """Call all that users may have defined of a model, its inputs and a surrogate."""
    # This refuses a model inside a part, if its delays or noise would be lost.
    with holding(model):
        of_model = model.probe()
    of_surrogate = None if surrogate is None else surrogate(jnp.zeros(()))
    return of_model, [given.probe() for given in inputs.values()], of_surrogate


def whole_steps(time: Any, dt: float, name: str, may_be_array: bool = False) -> Any:
    """The argument `name`, a time in ms, as a number of steps of `dt`.

    Rounding a time would silently change the model, so one that falls between steps is refused.
    """
    if is_traced(time):
        raise InputError(f"{name} sets the number of steps, so it cannot be traced. Pass a number.")
    given = np.asarray(as_numbers(time, name, "ms"))
    if given.dtype.kind == "b" or not np.isfinite(given).all():
        raise InputError(f"{name} must be a finite number, but got {reprlib.repr(time)}.")

    with np.errstate(over="ignore"):
        exact = np.clip(given.astype(float) / dt, -_MAX_COUNT, _MAX_COUNT)
    steps = np.round(exact)
    precision = np.finfo(given.dtype if given.dtype.kind == "f" else float).eps
    is_between_steps = abs(exact - steps) > _STEP_TOLERANCE + 2 * precision * abs(exact)
    if is_between_steps.any():
        raise InputError(
            f"{name} = {given[is_between_steps].flat[0]:g} is not a whole number of steps of "
            f"dt = {dt:g}. Change one of them."
        )

    if given.ndim == 0:
        return int(steps)
    if not may_be_array:
        raise InputError(f"{name} must be one number, but has shape {given.shape}.")
    return steps.astype(int)


def step_size(dt: float | None, state: State | None) -> float:
    """The step in ms: the given one, which must be that of any state, or else the state's."""
    if state is not None and state.dt is None:
        raise InputError("This state comes from a hierarchy. Pass a state of this circuit.")
    states_dt = None if state is None else state.dt
    if dt is None:
        if states_dt is None:
            raise InputError("A circuit needs a time step in ms, such as dt=0.1.")
        return states_dt

    dt = _positive(dt, "dt", unit="ms")
    if states_dt is not None and states_dt != dt:
        raise InputError(
            f"The state counts steps of {states_dt:g}, but dt = {dt:g}. Keep dt, or start afresh "
            "from circuit.learned(state)."
        )
    return dt


def _explicit_solver(solver: diffrax.AbstractSolver | None) -> diffrax.AbstractSolver:
    if solver is None:
        return diffrax.Euler()
    if not issubclass(type(solver), diffrax.Euler | diffrax.AbstractERK):
        raise InputError(
            f"A circuit cannot use {type(solver).__name__}. It needs an explicit solver: "
            "diffrax.Euler(), or a Runge-Kutta one such as diffrax.Heun()."
        )
    return solver


def _first_step(state: State | None) -> int | Array:
    """The number of steps before the run. It is a plain integer unless it is traced."""
    if state is None:
        return 0
    return state.clock if is_traced(state.clock) else int(state.clock)


def _extent(times: RunTimes, dt: float, first_step: int | Array) -> _Extent:
    """Turn a run's times into steps from its start."""
    if times.duration is not None:
        extent = _Extent(whole_steps(times.duration, dt, "duration"), samples=None)
    elif isinstance(first_step, int):
        extent = _extent_from_clock_times(times, dt, first_step)
    else:
        raise InputError("The state's time is traced, so give duration=... and not until or ts.")

    steps_known_before = first_step if isinstance(first_step, int) else 0
    if extent.steps < 1 or steps_known_before + extent.steps > LAST_STEP:
        raise InputError(
            f"A run must end after 1 to {LAST_STEP:,} steps, not {extent.steps:,.10g}."
        )
    return extent


def _extent_from_clock_times(times: RunTimes, dt: float, first_step: int) -> _Extent:
    """The extent of a run that has `until`, `ts` or both."""
    samples = None if times.ts is None else _sample_steps(times.ts, dt, first_step)
    last_sample = 0 if samples is None else int(samples[-1])
    if times.until is None:
        return _Extent(last_sample, samples)

    steps = whole_steps(times.until, dt, "until") - first_step
    if steps < max(last_sample, 1):
        raise InputError(
            f"until = {times.until} is not after the state's time, or is before the last of ts. "
            "Give a later time, or duration=...."
        )
    return _Extent(steps, samples)


def _sample_steps(ts: Any, dt: float, first_step: int) -> Int[np.ndarray, " samples"]:
    samples = np.atleast_1d(whole_steps(ts, dt, "ts", may_be_array=True)) - first_step
    is_list = samples.ndim == 1 and samples.size > 0
    if not is_list or samples[0] < 0 or (np.diff(samples) <= 0).any():
        raise InputError("ts must be a list of increasing times, from the start of the run on.")
    return samples


def _stride(extent: _Extent, every: float | None, record: tuple[str, ...], dt: float) -> int:
    """A number of steps on whose multiples all the samples fall."""
    if extent.samples is not None:
        # The divisor is 0 if the only sample is at the start.
        return int(np.gcd.reduce(extent.samples)) or extent.steps
    if every is not None:
        return _interval(every, dt, "every")
    # A list of spike times needs no samples.
    needs_samples = not all(path.endswith(TIMES) for path in record)
    return 1 if needs_samples else extent.steps


def _uses_masked_engine(model: AbstractSteppedModel, engine: str, code: Hashable) -> bool:
    """Whether the user, the device or users' code rules out the kernel."""
    if code not in _KERNEL_OBSTACLES:
        _KERNEL_OBSTACLES[code] = model.needs_masks()
    if engine == "masked" or (engine == "auto" and jax.default_backend() != "cpu"):
        return True

    obstacle = _KERNEL_OBSTACLES[code]
    if not obstacle:
        return False
    pass_over_kernel(obstacle, needs_kernel=engine == "events")
    return True


def _interval(time: Any, dt: float, name: str) -> int:
    """The steps between things that recur, such as samples. There must be at least one."""
    steps = whole_steps(time, dt, name)
    if steps < 1:
        raise InputError(f"{name} must be at least dt = {dt:g}, but got {time}.")
    return min(steps, LAST_STEP)


def _positive(value: Any, name: str, unit: Literal["ms"] | None = None) -> float:
    """The argument `name` as a plain, finite number above 0."""
    value = as_numbers(value, name, unit)
    if is_traced(value) or value.ndim or value.dtype.kind == "b":
        raise InputError(f"{name} must be a plain number, but got {value!r}.")
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be finite and above 0, but got {value}.")
    # Through its shortest decimal, a float32 0.1 becomes the 0.1 that was meant.
    return float(str(np.asarray(value)))
