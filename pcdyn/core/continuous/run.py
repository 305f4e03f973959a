"""From `simulate`'s arguments to a result."""

import functools
import math
from typing import Any, Literal, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from pcdyn.core.continuous.flat import Scalar, starting_flow
from pcdyn.core.continuous.solve import MAX_STEPS, Method, solve
from pcdyn.core.continuous.stiffness import MAX_DENSE_VARIABLES
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Diagnosis, Fault, diagnose, is_traced
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractModel, State
from pcdyn.core.parameters import as_floats, domain_faults
from pcdyn.core.paths import select
from pcdyn.core.result import Result, check_size

DEFAULT_SAMPLES = 501
_ARRAYS = (jax.Array, np.ndarray)


class _Plan(NamedTuple):
    """All that is not an array, and so decides what is compiled."""

    structure: Any
    constants: tuple[Any, ...]
    names: tuple[str, ...]
    samples: int
    record: tuple[str, ...] | None
    mode: Literal["reverse", "forward"]


def integrate(
    model: AbstractModel,
    drive: AbstractInput,
    *,
    state: State | None,
    ts: Any,
    record: tuple[str, ...] | None,
    solver: diffrax.AbstractSolver | None,
    mode: Literal["reverse", "forward"],
    **options: Any,
) -> Result:
    """Run a continuous model. `options` are the arguments of `simulate` that are one number."""
    numbers = {name: _number(name, x) for name, x in options.items() if x is not None}
    _check_method(solver, mode, numbers)
    if ts is not None:
        ts = ts if isinstance(ts, jax.Array) and ts.dtype.kind == "f" else as_floats(ts)
        if ts.ndim != 1 or ts.size == 0:
            raise InputError(f"ts must be a list of times, but has shape {ts.shape}.")
    samples = _count_samples(state, numbers) if ts is None else ts.size

    # This is `equinox.filter_jit`, at a tenth of its cost per call.
    leaves, structure = jax.tree.flatten((model, drive, state, ts, solver))
    arrays = [x if isinstance(x, _ARRAYS) else None for x in leaves]
    constants = tuple(x if y is None else None for x, y in zip(leaves, arrays, strict=True))
    plan = _Plan(structure, constants, tuple(numbers), samples, record, mode)
    try:
        result, diagnosis, _ = _compiled(plan, arrays, list(numbers.values()))
    except TypeError as error:
        if "forward-mode autodiff" in str(error):
            error.add_note('Pass mode="forward" to simulate.')
        raise
    return diagnosis.enforce(result)


def _number(name: str, value: Any) -> Any:
    if not isinstance(value, float | int):
        value = as_floats(value)
        if value.ndim:
            raise InputError(f"{name} must be one number, but has shape {value.shape}.")
        if is_traced(value):
            return value
    value = float(value)
    if not math.isfinite(value):
        raise InputError(f"{name} must be finite, but got {value}.")
    if name in ("every", "dt", "atol", "max_steps") and value <= 0:
        raise InputError(f"{name} must be above 0, but got {value:g}.")
    if name in ("duration", "rtol") and value < 0:
        raise InputError(f"{name} must be at least 0, but got {value:g}.")
    if name == "max_steps" and value > MAX_STEPS:
        raise InputError(f"max_steps can be at most {MAX_STEPS:,}. Run in pieces with state=....")
    return value


def _check_method(solver: Any, mode: str, numbers: dict[str, Any]) -> None:
    if mode not in ("reverse", "forward"):
        raise unknown("mode", mode, ("reverse", "forward"))
    if solver is None:
        return
    if not isinstance(solver, diffrax.AbstractSolver):
        raise InputError(f"solver must be a diffrax solver, like diffrax.Heun(), not {solver!r}.")
    if "dt" not in numbers and not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise InputError(f"{type(solver).__name__} cannot adapt its step. Give one with dt=....")


def _count_samples(state: State | None, numbers: dict[str, Any]) -> int:
    if "every" not in numbers:
        return DEFAULT_SAMPLES
    start = 0 if state is None or "duration" in numbers else state.time
    end, every = numbers["duration" if "duration" in numbers else "until"], numbers["every"]
    if is_traced(start, end, every):
        raise InputError(
            "With every=..., the number of samples must be known before the run is traced. "
            "Give every and duration as plain numbers, or give ts=...."
        )
    # The margin keeps a last sample that rounding puts just past the end.
    return int(min(max(end - float(start), 0) / every + 1e-3, 2**62)) + 1


@functools.partial(jax.jit, static_argnums=0)
def _compiled(plan: _Plan, arrays: list[Any], values: list[Any]) -> tuple[Result, Diagnosis, Any]:
    leaves = [x if y is None else y for x, y in zip(plan.constants, arrays, strict=True)]
    model, drive, state, ts, solver = jax.tree.unflatten(plan.structure, leaves)
    numbers = {name: jnp.asarray(x, float) for name, x in zip(plan.names, values, strict=True)}
    flow = starting_flow(model, state)
    y0, unravel = ravel_pytree(flow)
    start = jnp.asarray(0 if state is None else state.time, float)

    seen = jax.eval_shape(lambda: model.observables(flow, _first_level(drive, start)))
    paths = select(model.default_record if plan.record is None else plan.record, seen, "observable")
    check_size(plan.samples, {"time": start} | {path: seen[path] for path in paths})

    def observe(t: Scalar, y: Array) -> dict[str, Array]:
        seen = model.observables(unravel(y), drive(t))
        return {path: seen[path] for path in paths}

    end, ts, timing_faults = _timing(start, ts, numbers, plan.samples)
    # Observing all samples at once is faster, but needs every variable at each.
    in_bulk = y0.size <= 2 * sum(seen[path].size for path in paths) or y0.size * ts.size < 2**22
    method = Method(solver, *map(numbers.get, Method._fields[1:]))
    solution = solve(
        model, drive, flow, (start, end), ts, None if in_bulk else observe, method, plan.mode
    )
    recordings = jax.vmap(observe)(ts, solution.saved) if in_bulk else solution.saved

    finite = [jnp.isfinite(x).reshape(ts.size, -1).all(1) for x in recordings.values()]
    overflow = Fault(
        ~functools.reduce(jnp.logical_and, finite, jnp.array(True)),
        "A recording holds NaN or infinity",
        "Check that the input is finite at every sample, and of a size that can be squared.",
    )
    faults = domain_faults(model) + domain_faults(drive, "The input's ") + domain_faults(flow)
    faults += [*timing_faults, *solution.faults, overflow]
    final = State(solution.flow, clock=end)
    inline = _in_calling_thread() if y0.size <= MAX_DENSE_VARIABLES else None
    return Result(ts, recordings, final, solution.stats), diagnose(faults), inline


def _in_calling_thread() -> Array:
    """An output that keeps JAX from handing the run to another thread.

    Waking one takes longer than a small run does. JAX does without it for code that holds a
    callback, even one that is never called. Under the caller's `jit` this is dropped as unused.
    """
    flag = jnp.array(False)
    return jax.lax.cond(flag, lambda: jax.pure_callback(np.bool_, flag), lambda: flag)


def _first_level(drive: AbstractInput, start: Scalar) -> Any:
    try:
        return drive(start)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            "The input cannot be compiled. Write it with jax.numpy, using jnp.where in place of "
            "`if`, or pass its values as Sampled(ts, values)."
        ) from error


def _timing(
    start: Scalar, ts: Float[Array, " samples"] | None, numbers: dict[str, Scalar], samples: int
) -> tuple[Scalar, Float[Array, " samples"], list[Fault]]:
    """The end and the sample times. If they are at fault, the run is cut to no length."""
    if "duration" in numbers:
        end = start + numbers["duration"]
    else:
        end = numbers["until"] if "until" in numbers else jnp.asarray(ts, float)[-1]
    if ts is None:
        every = numbers.get("every", (end - start) / max(samples - 1, 1))
        ts = start + every * jnp.arange(samples, dtype=float)
        is_last = (jnp.arange(samples) == samples - 1) & ("every" not in numbers)
        ts = jnp.where(is_last | (ts > end), end, ts)
    ts = ts.astype(float)

    def refuse(occurred: Array, cause: str, remedy: str) -> Fault:
        return Fault(occurred, cause, remedy, "from {:g} to {:g}", (start, end), InputError)

    faults = [
        refuse(
            ~((start <= end) & (end < jnp.inf)),
            "The run must end at a finite time, and not before it starts",
            "until is a time on the state's clock. To run on for a while, use duration=....",
        ),
        refuse(
            ~(jnp.diff(ts, prepend=start, append=end) >= 0).all(),
            "ts must increase and lie within the run",
            "Sort them, and drop those outside it.",
        ),
    ]
    if "dt" in numbers:
        shortest = 2 * jnp.finfo(ts.dtype).eps * jnp.maximum(abs(start), abs(end))
        faults.append(
            refuse(
                ~(numbers["dt"] >= jnp.maximum(shortest, (end - start) / MAX_STEPS)),
                f"dt is too small for a {ts.dtype} clock, or for the limit of {MAX_STEPS:,} steps",
                "Use a larger dt, a shorter run, or float64.",
            )
        )
    valid = ~jnp.array([fault.occurred for fault in faults]).any()
    return jnp.where(valid, end, start), jnp.where(valid, ts, start), faults
