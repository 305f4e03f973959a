"""What a fitted model says about each observed signal, for the fit's conditions or new ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pcdyn.core.counts import as_seed
from pcdyn.core.errors import InputError, SimulationError
from pcdyn.core.parameters import parameters, replace
from pcdyn.core.trains import TIMES
from pcdyn.fitting.acquisition import Times
from pcdyn.fitting.conditions import is_spike_times
from pcdyn.fitting.estimation import Estimate
from pcdyn.fitting.evaluator import Response
from pcdyn.fitting.experiment import Experiment, Runs, at_rate_of
from pcdyn.fitting.family import is_x64
from pcdyn.fitting.signals import Piece
from pcdyn.fitting.spikes.observed import as_spikes
from pcdyn.fitting.spikes.trains import Clock

Signals = dict[str, np.ndarray]


def fitted_signals(estimate: Estimate) -> list[Signals]:
    """In each of the fit's own conditions."""
    responses = estimate.problem.responses(estimate.values)
    return [as_observed(estimate, response, number) for number, response in enumerate(responses)]


def new_signals(
    experiment: Experiment, estimate: Estimate, inputs: Any, ts: Times, condition: int | None
) -> Signals:
    """For any input and times, with the values of one condition or those that all share."""
    response = _new_response(experiment, estimate, inputs, ts, condition)
    return as_observed(estimate, response, condition or 0)


def new_signals_and_spikes(
    experiment: Experiment,
    estimate: Estimate,
    inputs: Any,
    ts: Times,
    condition: int | None,
    seed: Any,
    imposed: Any,
) -> dict[str, Any]:
    """The same for a fit to spike times. Cells fire by themselves, unless theirs are `imposed`."""
    circuit = experiment.model
    clock = Clock.of(ts, experiment.options)
    if imposed is not None:
        if not (isinstance(imposed, Mapping) and all(map(is_spike_times, imposed))):
            raise InputError('imposed takes spike times by path, as in {"cell.spike_times": t}.')
        inputs = as_spikes(circuit, inputs, imposed, clock).imposed_on(circuit, inputs)

    # With JAX's own precision, the cells fire as they do in `simulate`.
    options = experiment.options | ({} if seed is None else {"seed": as_seed(seed)})
    experiment = dataclasses.replace(experiment, options=options, x64=is_x64())
    trains = experiment.spikes[0].trains
    counts = tuple(f"{name}.spikes" for name in trains)
    response = _new_response(experiment, estimate, inputs, ts, condition, counts)

    found: dict[str, Any] = as_observed(estimate, response, condition or 0)
    for (name, train), path in zip(trains.items(), counts, strict=True):
        found[name + TIMES] = train.in_same_form(response.signals[path][0], clock.times)
    return found


def _new_response(
    experiment: Experiment,
    estimate: Estimate,
    inputs: Any,
    ts: Times,
    condition: int | None,
    unsampled: tuple[str, ...] = (),
) -> Response:
    number = condition or 0
    inputs = _with_fitted_values(experiment, estimate, inputs, condition)
    of_model = [free for free in experiment.free.parameters if free.is_of_model]
    free = dataclasses.replace(experiment.free, parameters=tuple(of_model))
    family = dataclasses.replace(experiment.family, slots=free.slots)
    values = estimate.values[free.places_in(number)]

    problem = estimate.problem
    filters = {signal.name: at_rate_of(ts, problem.filters(signal)) for signal in problem.signals}
    acquisitions = [experiment.acquisition(ts, filters)]
    runs = Runs(experiment, family, acquisitions, has_derivatives=False, unsampled=unsampled)
    with jax.enable_x64(experiment.x64):
        recorder = runs.recorder(0, inputs, values, filters)
        candidate = recorder
        while candidate is not None:
            # No data are at hand to check an approximation by, so only an exact evaluator will do.
            if candidate.finer() is None:
                response = candidate(values)
                if np.isfinite(response.effort):
                    return response
            candidate = candidate.sturdier()
        recorder.solver.raise_if_it_fails(values)
    raise SimulationError("The fitted model's response to this input is not finite.")


def as_observed(estimate: Estimate, response: Response, condition: int) -> Signals:
    """A response through the fitted readouts and scalings, in the shape of one trial's data."""
    found = {}
    for signal, readouts in zip(estimate.problem.signals, estimate.readouts, strict=True):
        if signal.name not in response.signals:
            continue
        piece = _piece_of(signal.pieces, condition)
        series = response.signals[signal.name][0].T  # [times, terms]
        if signal.has_readout:
            weights, baselines = signal.in_given_channels(readouts)
            series = series @ weights.T + baselines
        if piece.gain is not None:
            series = estimate.values[piece.gain] * series
        if piece.offset is not None:
            series = series + estimate.values[piece.offset]
        found[signal.name] = series.reshape(len(series), *piece.shape)
    return found


def _piece_of(pieces: list[Piece], condition: int) -> Piece:
    """That of a condition, or the first one if the signal was not observed in it."""
    return next((piece for piece in pieces if piece.condition == condition), pieces[0])


def _with_fitted_values(
    experiment: Experiment, estimate: Estimate, inputs: Any, condition: int | None
) -> Any:
    """The input, with the fitted value of each free parameter that still has its starting one.

    So the input that was given to `fit` gives the fitted response, and a new onset is kept.
    """
    given = parameters({"inputs": inputs})
    numbers = range(len(experiment.conditions)) if condition is None else [condition]
    starts = {n: parameters({"inputs": experiment.conditions[n].inputs}) for n in numbers}
    fitted = {}
    for free in experiment.free.parameters:
        for path in given.keys() & set(free.paths):
            alike = [n for n in numbers if np.array_equal(given[path], starts[n][path])]
            if len({free.places_in(n).tobytes() for n in alike}) > 1:
                raise InputError(f"{path} differs between conditions. Say which, as condition=0.")
            if alike:
                fitted[path] = estimate.values[free.places_in(alike[0])]
    with jax.enable_x64(experiment.x64):
        return replace({"inputs": inputs}, fitted)["inputs"]
