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
ExactSolution = Callable[[np.ndarray], Mapping[str, ArrayLike]]
Row = dict[str, Any]
"""One run's entries in the table, by column."""

SOLVERS: Solvers = {
    "default": None,
    "Euler": diffrax.Euler(),
    "Heun": diffrax.Heun(),
    "Tsit5": diffrax.Tsit5(),
    "Dopri8": diffrax.Dopri8(),
    "Kvaerno5": diffrax.Kvaerno5(),
}
_CIRCUIT_SOLVERS: Solvers = {"Euler": None, "Heun": diffrax.Heun()}
_CIRCUIT_DTS = (0.5, 0.1, 0.02)  # In ms.

# The default tolerances go down as far as each precision can follow.
_FLOAT32_TOLERANCES = 10.0 ** -np.array([2, 4, 6])
_FLOAT64_TOLERANCES = 10.0 ** -np.array([2, 4, 6, 8, 10, 12])
# The default fixed steps divide a run into so many.
_STEP_COUNTS = (1e2, 1e3, 1e4, 1e5)

# The run that stands for the truth has this tolerance, near the limit of float64. A circuit's has
# a step so many times shorter than the shortest that is compared.
_REFERENCE_RTOL = 1e-13
_REFERENCE_REFINEMENT = 20

_SAMPLES = 501  # The times at which a continuous run is compared with the truth.
_TIMED_RUNS = 3  # The quickest counts, since other work on the machine only ever adds time.
_COLUMNS = ["solver", "rtol", "dt", "error", "seconds", "steps", "evaluations", "failure"]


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
    max_spikes: int | None = None,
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
        max_spikes: For a circuit that runs on the masked engine, the room in each population's list
            of spikes, as for `simulate`.

    Returns:
        A row for each run, with its `solver`, `rtol` or `dt`, `error`, warm `seconds` and `steps`.
        A hierarchy's error is the largest in any variable at any sample, and its rows count
        `evaluations` of the vector field (NaN for an implicit solver, whose iterations vary). A
        circuit's is the mean shift of a spike in ms, matching each neuron's spikes in order, and
        its rows count `unmatched_spikes`. A run that failed has no error, and the message under
        `failure`.
    """
    if solvers is not None and not (isinstance(solvers, Mapping) and solvers):
        raise InputError('solvers must name at least one, as in {"Heun": diffrax.Heun()}.')

    if isinstance(model, AbstractSteppedModel):
        if exact is not None or tolerances is not None:
            raise InputError("exact and tolerances apply only to hierarchies. Leave them out.")
        dts = _positive_numbers(_CIRCUIT_DTS if dts is None else dts, "dts")
        solvers = solvers or _CIRCUIT_SOLVERS
        return _compare_on_circuit(model, inputs, until, solvers, dts, max_spikes)

    if max_spikes is not None:
        raise InputError("max_spikes applies only to circuits. Leave it out.")
    if tolerances is None:
        is_float64 = jnp.result_type(float) == np.float64
        tolerances = _FLOAT64_TOLERANCES if is_float64 else _FLOAT32_TOLERANCES
    tolerances = _positive_numbers(tolerances, "tolerances")
    if dts is None:
        dts = _default_dts(model, until)
    dts = _positive_numbers(dts, "dts")
    if not isinstance(model, AbstractModel):
        raise InputError(f"Give a Hierarchy or a Circuit, not a {type(model).__name__}.")
    return _compare_on_continuous_model(
        model, inputs, until, solvers or SOLVERS, tolerances, dts, exact, max_steps
    )


def _default_dts(model: AbstractModel, until: float) -> list[float]:
    """Four fixed steps to try.

    With delays, no step is longer than the shortest delay. Those runs are slow, so there are at
    most two.
    """
    dts = [until / count for count in _STEP_COUNTS]
    delays = [float(lag.time) for lag in model.lags().values() if lag.time > 0]
    if not delays:
        return dts

    shortest_delay = min(delays)
    short_enough = [dt for dt in dts if dt <= shortest_delay]
    return short_enough[:2] or [shortest_delay]


def _positive_numbers(given: Iterable[float] | float, name: str) -> list[float]:
    """The argument `name` as a list of one or more numbers above 0."""
    values: Any = list(given) if np.iterable(given) else given
    numbers = np.atleast_1d(as_doubles(values, name))
    if numbers.ndim != 1 or not numbers.size or not (numbers > 0).all():
        raise InputError(f"{name} must list numbers above 0, but got {given!r}.")
    return numbers.astype(float).tolist()


def _measure(run: Callable[[], Result], score: Callable[[Result], Row]) -> Row:
    """The scores of a run and its time once compiled, or the message with which it failed."""
    try:
        result = run()
    except SimulationError as error:
        return {"error": math.nan, "failure": str(error)}

    seconds = timeit.repeat(lambda: jax.block_until_ready(run()), number=1, repeat=_TIMED_RUNS)
    return score(result) | {"seconds": min(seconds), "failure": None}


def _compare_on_continuous_model(
    model: AbstractModel,
    inputs: Any,
    until: float,
    solvers: Solvers,
    tolerances: list[float],
    dts: list[float],
    exact: ExactSolution | None,
    max_steps: int,
) -> pd.DataFrame:
    """The table of each adaptive solver at each tolerance, and each other solver at each step."""
    # Every run gets the same sample times, rounded once to the present precision.
    ts = jax.device_put(np.linspace(0, until, _SAMPLES))
    truth = _reference_run(model, inputs, ts) if exact is None else exact(np.asarray(ts, float))

    def measure(
        solver: diffrax.AbstractSolver | None, rtol: float | None = None, dt: float | None = None
    ) -> Row:
        run = functools.partial(
            simulate,
            model,
            inputs,
            ts=ts,
            record=list(truth),
            solver=solver,
            rtol=rtol,
            dt=dt,
            max_steps=max_steps,
        )
        return _measure(run, lambda result: _score_samples(result, truth, solver))

    rows = []
    for name, solver in solvers.items():
        is_adaptive = solver is None or isinstance(solver, diffrax.AbstractAdaptiveSolver)
        if is_adaptive:
            for rtol in tolerances:
                rows.append({"solver": name, "rtol": rtol} | measure(solver, rtol=rtol))
        else:
            for dt in dts:
                rows.append({"solver": name, "dt": dt} | measure(solver, dt=dt))
    return pd.DataFrame(rows, columns=pd.Index(_COLUMNS))


def _reference_run(model: AbstractModel, inputs: Any, ts: ArrayLike) -> dict[str, np.ndarray]:
    """The model's variables by path, as accurately as float64 allows.

    If the model records none of its variables, this gives what it does record.
    """

    def in_float64(leaf: Any) -> Any:
        return np.asarray(leaf, float) if eqx.is_inexact_array(leaf) else leaf

    with jax.enable_x64():
        model, inputs, ts = jax.tree.map(in_float64, (model, inputs, ts))
        run = simulate(model, inputs, ts=ts, rtol=_REFERENCE_RTOL)
        variables = [path for path in leaves_by_path(run.state.flow) if path in run]
        paths = variables or run.recordings
        return {path: np.asarray(run[path]) for path in paths}


def _score_samples(
    run: Result, truth: Mapping[str, ArrayLike], solver: diffrax.AbstractSolver | None
) -> Row:
    """A continuous run's largest error in any sample, and the work that it took."""
    errors = []
    for path, true_values in truth.items():
        difference = np.asarray(run[path], float) - true_values
        errors.append(np.abs(difference).max())

    steps = int(run.stats["steps"])
    per_step = _evaluations_per_step(solver, is_stiff=bool(run.stats["stiff"]))
    return {"error": max(errors), "steps": steps, "evaluations": per_step * steps}


def _evaluations_per_step(solver: diffrax.AbstractSolver | None, is_stiff: bool) -> float:
    """How often a step evaluates the vector field, or NaN if that is not known.

    Args:
        solver: The solver that was asked for. None is the default one.
        is_stiff: Whether the run took linearly implicit steps. Their Jacobian counts as one.
    """
    if is_stiff:
        return 1 + implicit_order() ** 2
    if solver is None:
        solver = diffrax.Tsit5()

    if isinstance(solver, diffrax.AbstractWrappedSolver):
        return math.nan
    if isinstance(solver, diffrax.AbstractERK):
        tableau = solver.tableau
        assert isinstance(tableau, diffrax.ButcherTableau)
        # "First same as last": such a method reuses the last stage of the step before.
        return tableau.num_stages - 1 if tableau.fsal else tableau.num_stages
    if isinstance(solver, diffrax.Euler):
        return 1
    return math.nan


def _compare_on_circuit(
    circuit: AbstractSteppedModel,
    inputs: Any,
    until: float,
    solvers: Solvers,
    dts: list[float],
    max_spikes: int | None,
) -> pd.DataFrame:
    """The table of each solver at each step."""
    run = functools.partial(
        simulate, circuit, inputs, until=until, record="*.spike_times", max_spikes=max_spikes
    )
    truth = _spike_trains(run(dt=min(dts) / _REFERENCE_REFINEMENT))
    score = functools.partial(_score_spikes, truth=truth)

    rows = []
    for name, solver in solvers.items():
        for dt in dts:
            measured = _measure(functools.partial(run, dt=dt, solver=solver), score)
            rows.append({"solver": name, "dt": dt} | measured)
    return pd.DataFrame(rows)


def _score_spikes(run: Result, truth: list[np.ndarray]) -> Row:
    """How far a circuit's spikes are from the true ones, which are matched to them in order."""
    shifts_by_neuron = []
    unmatched = 0
    for times, true_times in zip(_spike_trains(run), truth, strict=True):
        matched = min(times.size, true_times.size)
        shifts_by_neuron.append(abs(times[:matched] - true_times[:matched]))
        unmatched += abs(times.size - true_times.size)

    shifts = np.concatenate(shifts_by_neuron)
    return {
        "error": shifts.mean() if shifts.size else math.nan,
        "unmatched_spikes": unmatched,
        "steps": int(run.stats["steps"]),
    }


def _spike_trains(run: Result) -> list[np.ndarray]:
    """The spike times of each neuron, over all populations."""
    trains = []
    for name in populations(run):
        trains += trains_of(run, name).by_neuron()
    return trains
