"""Error against cost, for several solvers on one model."""

import functools
import math
import timeit
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import ArrayLike

from pcdyn.core.arrays import as_doubles
from pcdyn.core.continuous.stiff import implicit_order
from pcdyn.core.errors import InputError, SimulationError
from pcdyn.core.model import AbstractModel, AbstractSteppedModel
from pcdyn.core.paths import leaves_by_path
from pcdyn.core.result import Result
from pcdyn.core.simulate import simulate
from pcdyn.core.trains import populations, trains_of

Solvers = Mapping[str, diffrax.AbstractSolver | None]

SOLVERS: Solvers = {
    "default": None,
    "Euler": diffrax.Euler(),
    "Heun": diffrax.Heun(),
    "Tsit5": diffrax.Tsit5(),
    "Dopri8": diffrax.Dopri8(),
    "Kvaerno5": diffrax.Kvaerno5(),
}


def compare_solvers(
    model: AbstractModel | AbstractSteppedModel,
    inputs: Any = None,
    *,
    until: float,
    solvers: Solvers | None = None,
    tolerances: Iterable[float] | None = None,
    dts: Iterable[float] | None = None,
    exact: Callable[[np.ndarray], Mapping[str, ArrayLike]] | None = None,
    max_steps: int = 200_000,
) -> pd.DataFrame:
    """Measure the error and the cost of each solver on your model, in JAX's present precision.

    Each solver compiles once, and for a circuit once per step, so this takes some seconds.

    Args:
        model: A hierarchy, a circuit, or your own model.
        inputs: As for `simulate`.
        until: The time at which to stop.
        solvers: diffrax solvers by name, where None is the default one. Unless given: the default,
            Euler, Heun, Tsit5, Dopri8 and Kvaerno5, or for a circuit Euler and Heun.
        tolerances: The values of `rtol` to try with adaptive solvers.
        dts: The steps to try with the other solvers, and with all of a circuit's.
        exact: A function from the sample times to the true recordings by path. Unless given, the
            truth is a much finer run. A circuit's truth is always such a run.
        max_steps: A hierarchy's run that needs more steps counts as a failure.

    Returns:
        A row for each run, with its `solver`, `rtol` or `dt`, `error`, warm `seconds` and `steps`.
        A hierarchy's error is the largest in any variable at any sample, and its rows count
        `evaluations` of the vector field (NaN for an implicit solver, whose iterations vary). A
        circuit's is the mean shift of a spike in ms, matching
        each neuron's spikes in order, and its rows count `unmatched_spikes`. A run that failed
        has no error, and the message under `failure`.
    """
    if solvers is not None and not (isinstance(solvers, Mapping) and solvers):
        raise InputError('solvers must name at least one, as in {"Heun": diffrax.Heun()}.')
    if isinstance(model, AbstractSteppedModel):
        if exact is not None or tolerances is not None:
            raise InputError("exact and tolerances apply only to hierarchies. Leave them out.")
        solvers = solvers or {"Euler": None, "Heun": diffrax.Heun()}
        steps = _positive("dts", (0.5, 0.1, 0.02) if dts is None else dts)
        return pd.DataFrame(_spiking_rows(model, inputs, until, solvers, steps))

    if tolerances is None:
        tolerances = 10.0 ** -np.arange(2, 13 if jnp.result_type(float) == np.float64 else 8, 2)
    settings = {
        "rtol": _positive("tolerances", tolerances),
        "dt": _positive("dts", _usual_steps(model, until) if dts is None else dts),
    }
    rows = _continuous_rows(model, inputs, until, solvers or SOLVERS, settings, exact, max_steps)
    columns = ["solver", "rtol", "dt", "error", "seconds", "steps", "evaluations", "failure"]
    return pd.DataFrame(rows, columns=pd.Index(columns))


def _usual_steps(model: AbstractModel, until: float) -> list[float]:
    """Four steps or, with delays, up to two that are no longer than any: those runs are slow."""
    steps = [until / count for count in (1e2, 1e3, 1e4, 1e5)]
    if not (delays := [float(lag.time) for lag in model.lags().values() if lag.time > 0]):
        return steps
    return [x for x in steps if x <= min(delays)][:2] or [min(delays)]


def _positive(name: str, values: Any) -> list[float]:
    numbers = np.atleast_1d(as_doubles(list(values) if np.iterable(values) else values, name))
    if numbers.ndim != 1 or not numbers.size or not (numbers > 0).all():
        raise InputError(f"{name} must list numbers above 0, but got {values!r}.")
    return numbers.astype(float).tolist()


def _measure(
    run: Callable[[], Result], score: Callable[[Result], dict[str, Any]]
) -> dict[str, Any]:
    try:
        result = run()
    except SimulationError as error:
        return {"error": math.nan, "failure": str(error)}
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(run()), number=1, repeat=3))
    return {**score(result), "seconds": seconds, "failure": None}


def _continuous_rows(
    model: AbstractModel,
    inputs: Any,
    until: float,
    solvers: Solvers,
    settings: Mapping[str, list[float]],
    exact: Callable[[np.ndarray], Mapping[str, ArrayLike]] | None,
    max_steps: int,
) -> Iterable[dict[str, Any]]:
    if not isinstance(model, AbstractModel):
        raise InputError(f"Give a Hierarchy or a Circuit, not a {type(model).__name__}.")
    # Every run gets the same sample times, rounded once to the present precision.
    ts = jax.device_put(np.linspace(0, until, 501))
    truth = _fine_run(model, inputs, ts) if exact is None else exact(np.asarray(ts, float))

    def score(solver: Any, result: Result) -> dict[str, Any]:
        errors = [np.abs(np.asarray(result[path], float) - x).max() for path, x in truth.items()]
        steps = int(result.stats["steps"])
        each = _evaluations_per_step(solver, bool(result.stats["stiff"]))
        return {"error": max(errors), "steps": steps, "evaluations": each * steps}

    for name, solver in solvers.items():
        adapts = solver is None or isinstance(solver, diffrax.AbstractAdaptiveSolver)
        knob = "rtol" if adapts else "dt"
        for value in settings[knob]:
            options: dict[str, Any] = {knob: value, "solver": solver, "max_steps": max_steps}
            run = functools.partial(simulate, inputs=inputs, ts=ts, record=list(truth), **options)
            row = _measure(functools.partial(run, model), functools.partial(score, solver))
            yield {"solver": name, knob: value, **row}


def _fine_run(model: AbstractModel, inputs: Any, ts: ArrayLike) -> dict[str, np.ndarray]:
    """The model's variables in float64, near the limit of that precision."""
    with jax.enable_x64():
        widen = lambda x: np.asarray(x, float) if eqx.is_inexact_array(x) else x  # noqa: E731
        model, inputs, ts = jax.tree.map(widen, (model, inputs, ts))
        run = simulate(model, inputs, ts=ts, rtol=1e-13)
        variables = [path for path in leaves_by_path(run.state.flow) if path in run]
        return {path: np.asarray(run[path]) for path in variables or run.recordings}


def _evaluations_per_step(solver: Any, stiff: bool) -> float:
    """A Jacobian counts as one."""
    if stiff:
        return 1 + implicit_order() ** 2
    if isinstance(solver := solver or diffrax.Tsit5(), diffrax.AbstractWrappedSolver):
        return math.nan
    if isinstance(solver, diffrax.AbstractERK):
        return solver.tableau.num_stages - solver.tableau.fsal  # pyright: ignore[reportAttributeAccessIssue]
    return 1 if isinstance(solver, diffrax.Euler) else math.nan


def _spiking_rows(
    circuit: AbstractSteppedModel, inputs: Any, until: float, solvers: Solvers, dts: list[float]
) -> Iterable[dict[str, Any]]:
    run = functools.partial(simulate, circuit, inputs, until=until, record="*.spike_times")
    truth = _spike_times(run(dt=min(dts) / 20))

    def score(result: Result) -> dict[str, Any]:
        pairs = list(zip(_spike_times(result), truth, strict=True))
        shifts = np.concatenate([abs(a[: b.size] - b[: a.size]) for a, b in pairs])
        return {
            "error": shifts.mean() if shifts.size else math.nan,
            "unmatched_spikes": sum(abs(a.size - b.size) for a, b in pairs),
            "steps": int(result.stats["steps"]),
        }

    for name, solver in solvers.items():
        for dt in dts:
            row = _measure(functools.partial(run, dt=dt, solver=solver), score)
            yield {"solver": name, "dt": dt, **row}


def _spike_times(run: Result) -> list[np.ndarray]:
    return [own for name in populations(run) for own in trains_of(run, name).by_neuron()]
