"""A user's model, conditions and readouts, and the `Problem` that they pose."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from pcdyn.core.compiling import trace_hash
from pcdyn.core.continuous.timing import span
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import collected
from pcdyn.core.model import AbstractModel, AbstractSteppedModel, State
from pcdyn.core.paths import select
from pcdyn.core.result import Result
from pcdyn.core.simulate import probe
from pcdyn.core.stepping import step_size
from pcdyn.fitting.acquisition import Acquisition, EvenGrid, Times
from pcdyn.fitting.compiled import Compiled
from pcdyn.fitting.conditions import Condition, signal_names
from pcdyn.fitting.evaluator import Evaluator, Values
from pcdyn.fitting.family import AbstractFamily, Family, observables
from pcdyn.fitting.filter_kinds import possible_kinds
from pcdyn.fitting.filters import Filters
from pcdyn.fitting.free import SCALING, FreeValues, Places
from pcdyn.fitting.poles.evaluator import poles_evaluator
from pcdyn.fitting.poles.fourier import fourier_evaluator
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.readout import Readout
from pcdyn.fitting.recorder import Recorder, Source
from pcdyn.fitting.signals import Observation, Signal, direct_signal, signal_with_readout
from pcdyn.fitting.solver import Simulation, SolverEvaluator, terms_of
from pcdyn.fitting.spikes.firing import firing_of
from pcdyn.fitting.spikes.trains import Clock, Spikes
from pcdyn.fitting.temperature import temperatures, without_noise

MAX_VALUES = 500
"""The most free numbers for which a whole Jacobian is computed."""
MAX_JACOBIAN = 10**8
"""The most entries that it may have."""
_LONG_HISTORY = 8192  # In steps, for a delay that the usual history is too short for.


@dataclass(frozen=True)
class Experiment:
    """What was done and seen, and which models may explain it.

    Attributes:
        readouts: For the signals that have one.
        weights: The factor of each signal's loss, where it is not 1.
        options: The user's options for `simulate`.
        x64: Whether runs are in float64.
        spikes: Those to impose in each condition, if spike times were observed.
    """

    model: Any
    conditions: list[Condition]
    free: FreeValues
    readouts: dict[str, Readout]
    weights: Mapping[str, float]
    options: dict[str, Any]
    x64: bool
    spikes: list[Spikes] = dataclasses.field(default_factory=list)

    @cached_property
    def has_room_for_jacobian(self) -> bool:
        """Whether every residual's derivative by every value is affordable."""
        samples = sum(data.size for one in self.conditions for data in one.observed.values())
        samples += sum(own.cell_steps for own in self.spikes)
        count = len(self.free.start)
        return count <= MAX_VALUES and count * samples <= MAX_JACOBIAN

    @property
    def is_circuit(self) -> bool:
        return isinstance(self.model, AbstractSteppedModel)

    @cached_property
    def temperature_places(self) -> Places:
        """Those of the free values that are a layer's temperature."""
        paths = temperatures(self.model)
        chosen = [free for free in self.free.parameters if paths.keys() & set(free.paths)]
        return np.concatenate([np.zeros(0, int), *(free.places.ravel() for free in chosen)])

    @property
    def is_warm(self) -> bool:
        """Whether a temperature moves the model along a path that is not known."""
        if self.options.get("seed") is not None:
            return False
        has_temperature = any(np.any(x) for x in temperatures(self.model).values())
        return has_temperature or self.temperature_places.size > 0

    @cached_property
    def family(self) -> Family:
        """The models, whatever the input."""
        state = self.options.get("state")
        if self.is_circuit and isinstance(state, State) and state.dt is not None:
            # A circuit counts its steps while it is traced, so its clock must be a constant.
            state = dataclasses.replace(state, clock=int(state.clock))
        keeps_noise = self.options.get("seed") is not None
        return Family(self.model, state, self.free.slots, keeps_noise=keeps_noise)

    def problem(self) -> Problem:
        """The data, with the fastest evaluator for each condition."""
        places = [self.free.places_in(number) for number in range(len(self.conditions))]
        filters = [self._first_filters(one.observed, one.ts) for one in self.conditions]
        acquisitions = [
            self.acquisition(one.ts, own) for one, own in zip(self.conditions, filters, strict=True)
        ]
        names = signal_names(self.conditions)
        firing = firing_of(self.model, self.spikes, names)
        unsampled = tuple(each.path for each in firing)

        runs = Runs(self, self.family, acquisitions, self.has_room_for_jacobian, unsampled)
        with jax.enable_x64(self.x64):
            recorders = []
            for number, condition in enumerate(self.conditions):
                inputs = condition.inputs
                if self.spikes:
                    inputs = self.spikes[number].imposed_on(self.model, inputs)
                example = self.free.start[places[number]]
                recorders.append(runs.recorder(number, inputs, example, filters[number]))
            signals = [self._signal(name, recorders) for name in names]
        return Problem(signals, recorders, places, self.x64, tuple(firing))

    def acquisition(self, ts: Times, filters: Mapping[str, Filters]) -> Acquisition:
        """The times at which to evaluate a run for these samples."""
        if self.spikes:
            return Clock.of(ts, self.options).acquisition()
        start = span(self.options.get("state"), None, None, ts).start
        return Acquisition.of(ts, float(start), filters.values())

    def _first_filters(self, observed: Mapping[str, Any], ts: Times) -> dict[str, Filters]:
        """Each signal's, with the first kind that a filter of unknown kind may be."""
        found = {}
        for name in observed:
            stated = self.readouts[name].filters if name in self.readouts else Filters()
            lowpass = possible_kinds(stated.lowpass)[0]
            found[name] = Filters(lowpass, possible_kinds(stated.highpass)[0])
        return {name: at_rate_of(ts, filters) for name, filters in found.items()}

    def _signal(self, name: str, recorders: list[Recorder]) -> Signal:
        observations = {
            number: Observation(one.observed[name], len(one.ts))
            for number, one in enumerate(self.conditions)
            if name in one.observed
        }
        weight = float(self.weights.get(name, 1.0))
        if name in self.readouts:
            signal = signal_with_readout(name, observations, weight)
            gaps = np.concatenate([np.diff(self.conditions[number].ts) for number in observations])
            interval = float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0
            max_share = 2 * self.readouts[name].max_frequency * interval
            return dataclasses.replace(signal, max_share=max_share)

        shape = recorders[min(observations)].shapes[name]
        signal = direct_signal(name, observations, shape, weight)
        pieces = [
            piece._replace(
                gain=self.free.scaling_place(name, "gain", piece.condition),
                offset=self.free.scaling_place(name, "offset", piece.condition),
            )
            for piece in signal.pieces
        ]
        return dataclasses.replace(signal, pieces=pieces)


def at_rate_of(ts: Times, filters: Filters) -> Filters:
    """A low-pass above Nyquist's frequency can only have run before the samples were decimated."""
    grid = EvenGrid.of(ts) if filters.lowpass else None
    if grid is not None:
        filters.require_trace_at(1 / grid.interval)
    decimated = dataclasses.replace(filters, decimated=True)
    if grid is not None and decimated.is_above_nyquist(1 / grid.interval):
        return decimated
    return dataclasses.replace(filters, decimated=False)


class Runs:
    """Makes the recorders of some conditions, so that they share as much compiled code as can be.

    Args:
        acquisitions: One for each condition.
        has_derivatives: Whether the solver is to give derivatives too.
        unsampled: Paths to record beside the signals, at all times of the acquisitions.
    """

    def __init__(
        self,
        experiment: Experiment,
        family: Family,
        acquisitions: Sequence[Acquisition],
        has_derivatives: bool,
        unsampled: tuple[str, ...] = (),
    ) -> None:
        self._unsampled = unsampled
        self._experiment = experiment
        self._acquisitions = acquisitions
        self._has_derivatives = has_derivatives
        self._longest = max(len(acquisition.times) for acquisition in acquisitions)
        self._family = dataclasses.replace(family, span=self._span_of_own_draws())
        self._model_as_run = family.model if family.keeps_noise else without_noise(family.model)
        self._code_by_form: dict[Any, Any] = {}

        options = {name: x for name, x in experiment.options.items() if name != "state"}
        # As arrays, new tolerances need no new compilation.
        tolerances = {
            name: np.asarray(options[name]) for name in ("rtol", "atol") if options.get(name)
        }
        if experiment.is_circuit:  # Any of NumPy's numbers would be traced, and it counts steps.
            options["dt"] = step_size(options.get("dt"), experiment.options.get("state"))
        self._options = options | tolerances

    def recorder(
        self, number: int, inputs: Any, example: Values, filters: Mapping[str, Filters]
    ) -> Recorder:
        """That of one condition, for the signals in `filters`. `example` has any own values."""
        acquisition = self._acquisitions[number]
        if not self._experiment.is_circuit:  # In compiled code the times are traced.
            inputs = inputs.over(*self._span(acquisition))
        solver = self._solver(inputs, acquisition.times, example, list(filters))
        family = solver.simulation.family

        if self._experiment.is_circuit or solver.simulation.functions:
            known = solver.shapes
        else:
            known = Compiled(_observables, family, inputs).shapes(example)
        sources = {name: Source(self._paths(name, known), filters[name]) for name in filters}

        evaluators: list[Evaluator] = [solver]
        explicit = solver.explicit_if_possible(self._model_as_run)
        if explicit is not solver:
            evaluators.insert(0, explicit)
        if self._may_need_longer_history:
            simulation = solver.simulation
            options = simulation.options | {"history": _LONG_HISTORY}
            longer = dataclasses.replace(simulation, options=options)
            evaluators.append(dataclasses.replace(solver, simulation=longer))
        if self._may_use_poles(solver.simulation):
            paths = sorted({path for source in sources.values() for path in source.paths})
            poles = poles_evaluator(family, example, inputs, acquisition.times, paths)
            if poles is not None:
                evaluators.insert(0, poles)
                fourier = fourier_evaluator(poles, example)
                if fourier is not None:
                    evaluators.insert(0, fourier)
        return Recorder(sources, acquisition, tuple(evaluators), solver, self._unsampled)

    @property
    def _may_need_longer_history(self) -> bool:
        """`simulate` lengthens a history that runs out, but cannot inside compiled code."""
        model = self._model_as_run
        has_delays = isinstance(model, AbstractModel) and bool(model.lags())
        return has_delays and self._options.get("history") is None

    def _may_use_poles(self, simulation: Simulation) -> bool:
        """Any option of `simulate` but the state asks for a solver."""
        experiment = self._experiment
        asks_for_solver = any(option is not None for option in self._options.values())
        if experiment.is_circuit or simulation.functions or asks_for_solver:
            return False
        return experiment.has_room_for_jacobian

    def _solver(self, inputs: Any, ts: Times, example: Values, names: list[str]) -> SolverEvaluator:
        record = list(self._unsampled)
        functions = []
        for name in names:
            readout = self._experiment.readouts.get(name)
            if readout is None:
                record.append(name)
            elif callable(readout.paths):
                functions.append((SCALING + name, readout.paths))
            else:
                record += readout.paths

        is_circuit = self._experiment.is_circuit
        family = dataclasses.replace(self._family, code=self._code(inputs))
        fixed_ts = (ts.tobytes(), ts.dtype.str) if is_circuit else None
        simulation = Simulation(family, self._options, tuple(record), tuple(functions), fixed_ts)
        length = len(ts) if is_circuit else self._longest
        solver = SolverEvaluator(simulation, inputs, ts, example, length, self._has_derivatives)
        if not functions:
            return solver

        shapes = Compiled(_run, simulation, inputs).shapes(example, solver.padded_ts)
        run = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        code = tuple(trace_hash(terms_of, function, run) for _, function in functions)
        return dataclasses.replace(solver, simulation=dataclasses.replace(simulation, code=code))

    def _code(self, inputs: Any) -> Any:
        """The trace hash of the user's code. Inputs of one form share it, as tracing takes time."""
        leaves, structure = jax.tree.flatten(inputs)
        form = structure, tuple(getattr(leaf, "shape", leaf) for leaf in leaves)
        if form not in self._code_by_form:
            self._code_by_form[form] = trace_hash(probe, self._experiment.model, inputs)
        return self._code_by_form[form]

    def _paths(self, name: str, known: Mapping[str, Any]) -> tuple[str, ...]:
        """The recordings that are the terms of a signal."""
        recordings = [path for path in known if not path.startswith(SCALING)]
        readout = self._experiment.readouts.get(name)
        if readout is None:
            if name not in recordings:
                raise InputError(
                    f"{unknown('observable', name, recordings)} For a signal that the model does "
                    f'not record itself, pass readout={{"{name}": pcdyn.Readout(...)}}.'
                )
            return (name,)
        if callable(readout.paths):
            return (SCALING + name,)
        return tuple(select(readout.paths, recordings, "observable"))

    def _span(self, acquisition: Acquisition) -> tuple[Any, Any]:
        return span(self._experiment.options.get("state"), None, None, acquisition.times)

    def _span_of_own_draws(self) -> tuple[float, float] | None:
        """The `Family.span`."""
        model = self._experiment.model
        own_inputs = model.own_inputs() if isinstance(model, AbstractModel) else {}
        if not any(given.is_random for given in own_inputs.values()):
            return None
        start = min(float(self._span(each)[0]) for each in self._acquisitions)
        end = max(float(each.times[-1]) for each in self._acquisitions)
        return start, end - start


def _observables(family: AbstractFamily, inputs: Any, values: Values) -> dict[str, Any]:
    model, inputs, _ = family.realise(values, inputs)
    return observables(model, inputs)


def _run(simulation: Simulation, inputs: Any, values: Values, ts: Times) -> Result:
    with collected():
        return simulation.run(inputs, values, ts)
