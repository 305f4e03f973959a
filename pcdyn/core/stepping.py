"""`simulate` for models that take fixed steps: reading the arguments, and returning the result."""

import dataclasses
import math
import reprlib
from collections.abc import Hashable
from functools import partial
from typing import Any, TypeVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.arrays import as_numbers
from pcdyn.core.compiling import stamp
from pcdyn.core.derivatives import undefined
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Diagnosis, Fault, diagnose, is_traced
from pcdyn.core.model import AbstractSteppedModel, State
from pcdyn.core.parameters import as_floats, domain_faults
from pcdyn.core.result import Result
from pcdyn.core.step_loop import Plan, advance

T = TypeVar("T")
MAX_STEPS = 2_000_000_000
# By the stamp of users' code, why it needs the masked engine.
_OBSTACLES: dict[Hashable, str | None] = {None: None}
Run = tuple[AbstractSteppedModel, Any, State | None, Array | None]
Outcome = tuple[dict[str, Array], State, Diagnosis]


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
    if steps < 1 or steps + (first or 0) > MAX_STEPS:
        raise InputError(f"A run must end after 1 to {MAX_STEPS:,} steps, not {steps:,.10g}.")

    if samples is not None:
        stride = int(np.gcd.reduce(samples)) or steps
    else:
        stride = (1 if record else steps) if every is None else _interval(every, dt, "every")
    inputs = {name: given.counted(dt) for name, given in model.as_inputs(inputs).items()}
    code = stamp(probe, model, inputs)
    if code not in _OBSTACLES:
        _OBSTACLES[code] = model.needs_masks()
    if (obstacle := _OBSTACLES[code]) and engine == "events":
        raise InputError(f'{obstacle}, so it cannot run with engine="events". Leave engine out.')
    plan = Plan(
        steps=steps,
        stride=min(stride, steps),
        period=None if reset_every is None else _interval(reset_every, dt, "reset_every"),
        record=record or (),
        masked=bool(obstacle)
        or engine == "masked"
        or (engine == "auto" and jax.default_backend() != "cpu"),
        initial_sample=samples is not None,
    )
    rows = None if samples is None else samples // plan.stride
    width = as_floats(surrogate)
    recordings, end, diagnosis = _run(model, inputs, state, width, rows, solver, dt, plan, code)
    recordings, end = diagnosis.enforce((recordings, end))
    if samples is None:
        samples = np.minimum(np.arange(1, plan.rows + 1) * plan.stride, steps)
    start = state.clock if first is None and state is not None else first
    stats = {"steps": steps}
    return Result((start + samples) * dt, recordings, end, stats)


def probe(model: Any, inputs: Any) -> Any:
    """All that users may have defined of a model and its inputs."""
    return model.probe(), [given.probe() for given in inputs.values()]


@eqx.filter_jit
def _run(
    model: AbstractSteppedModel,
    inputs: Any,
    state: State | None,
    surrogate: Float[Array, ""] | None,
    rows: ArrayLike | None,
    solver: diffrax.AbstractSolver,
    dt: float,
    plan: Plan,
    code: Hashable,
) -> Outcome:
    run = (model, inputs, state, surrogate)
    recordings, end, diagnosis = _solve(run, solver=solver, dt=dt, plan=plan)
    if rows is not None:
        recordings = {path: _pick(path, x, jnp.asarray(rows)) for path, x in recordings.items()}
    return recordings, end, jax.lax.stop_gradient(diagnosis)


def _steps(run: Run, *, solver: diffrax.AbstractSolver, dt: float, plan: Plan) -> Outcome:
    model, inputs, state, surrogate = run
    stepper = model.stepper(inputs, dt, solver, surrogate, plan.masked)
    first = jnp.int32(0) if state is None else state.clock
    carry, recordings = advance(stepper, stepper.start(state), first, plan)
    recordings = {path: stepper.publish(path, x) for path, x in recordings.items()}
    end = stepper.finish(carry, first + plan.steps, state)

    faults = domain_faults(model) + domain_faults(inputs, "The input's ")
    for path, value in ({} if state is None else state.variables()).items():
        if path.endswith(".weight"):
            cause, remedy = f"The state's {path} is negative", "Give magnitudes, without a sign."
            faults.append(Fault(value < 0, cause, remedy, error=InputError))
    faults += stepper.faults(carry, first, end.clock)
    for path, value in [*end.variables().items(), *recordings.items()]:
        remedy = "Check the inputs and the parameters that drive it, or use a smaller dt."
        faults.append(Fault(~jnp.isfinite(value.sum()), f"{path} became NaN or infinite", remedy))
    recordings, flow, held, diagnosis = _batched_with(
        run, (recordings, end.flow, end.held, diagnose(faults))
    )
    return recordings, State(flow, held, end.clock, end.dt), diagnosis


def _batched_with(inputs: Any, outputs: T) -> T:
    """`outputs`, which `vmap` then batches along their first axis if it batches any input.

    JAX assumes that a function and its custom derivative batch their outputs alike. The two
    engines do not, so `grad` of `vmap` would mix up axes. XLA removes these selects.
    """
    arrays = jax.lax.stop_gradient(eqx.filter(inputs, eqx.is_array))
    either = sequential_vmap(lambda _: jnp.array(True))(jax.tree.leaves(arrays))
    return jax.tree.map(lambda x: jax.lax.select(either, x, x), outputs)


_solve = eqx.filter_custom_jvp(_steps)


@_solve.def_jvp
def _differentiate(primals: tuple[Run], tangents: tuple[Run], *, plan: Plan, **options: Any) -> Any:
    # Loops whose length depends on the spikes cannot be reversed.
    masked = dataclasses.replace(plan, masked=True)
    outcome, slopes = eqx.filter_jvp(partial(_steps, plan=masked, **options), primals, tangents)
    model, *_, surrogate = primals[0]
    if surrogate is None:
        for path in slopes[0].keys() & model.thresholded():
            slopes[0][path] = undefined(path, outcome[0][path], tangents)
    return outcome, slopes


def _pick(path: str, recording: Array, rows: Array) -> Array:
    """Keep some rows. Spikes in the rows between go to the next that is kept."""
    if not path.endswith(".spikes"):
        return recording[rows]
    owner = jnp.searchsorted(rows, jnp.arange(len(recording)))
    return jax.ops.segment_sum(recording, owner, len(rows), indices_are_sorted=True)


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
    return min(steps, MAX_STEPS)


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
