"""Errors that take time: conduction delays, and explicit error neurons.

With a delay d, the error forms at the level below, against the prediction of d ago. It pushes that
level at once, and reaches the predicting layer d later. Error neurons hold the error as a variable,
whose past can be read. Without them, the error of d ago is computed again from the past states.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.jets import terms_of
from pcdyn.core.model import Lag
from pcdyn.predictive import wiring
from pcdyn.predictive.adaptation import with_values
from pcdyn.predictive.attention import sigma_input, with_sigma
from pcdyn.predictive.coordinates import error_counts, term_paths
from pcdyn.predictive.layers import AbstractLayer, Below, Motion, Terms
from pcdyn.predictive.wiring import Layers
from pcdyn.predictive.wrappers import ExternalErrorLayer

Past = Mapping[str, tuple[dict[str, Array], Any]]
"""For each lag by name, the variables of that moment by path, and the input then."""
Counts = Mapping[str, int]
"""For each level that a layer predicts, the number of terms of its error."""


class ErrorSignals(NamedTuple):
    """The errors of one moment that are not simply those of the present states."""

    layers: dict[str, ExternalErrorLayer]
    """A wrapper for each layer with a delay or error neurons."""
    neuron_slopes: dict[str, Array]
    """The time derivative of each error neuron, by path."""


def errors(layer: AbstractLayer, state: Terms, levels: Sequence[Terms]) -> tuple[Terms, ...]:
    """The errors of the predictions from this state."""
    pairs = zip(levels, layer.predicted_terms(state), strict=True)
    return tuple(_for_each_term(layer, layer.error, level, predicted) for level, predicted in pairs)


def error_paths(name: str, counts: Counts) -> list[list[str]]:
    """The paths of each error's terms. With several errors, they end in the level's name."""
    return [
        term_paths(f"{name}.error" if len(counts) == 1 else f"{name}.error.{level}", count)
        for level, count in counts.items()
    ]


def initial_error_neurons(name: str, layer: AbstractLayer, counts: Counts) -> dict[str, Array]:
    """A layer's error neurons at 0, by path, if it has any."""
    if layer.error_time is None:
        return {}
    shapes = {}
    for paths, shape in zip(error_paths(name, counts), layer.prediction_shapes(), strict=True):
        shapes |= dict.fromkeys(paths, shape)
    if layer.prior is not None:
        shapes |= dict.fromkeys(_prior_error_paths(name, layer), layer.size)
    return {path: jnp.zeros(shape) for path, shape in shapes.items()}


def layer_lags(
    layers: Layers, name: str, counts: Counts, adapting: Sequence[str]
) -> dict[str, Lag]:
    """What a layer reads of one delay ago, and of two, given the paths of all that adapts."""
    layer = layers[name]
    if layer.delay is None or not counts:
        return {}

    own_state = _state_paths(name, layer.term_count)
    if layer.error_time is not None:
        neurons = [path for paths in error_paths(name, counts) for path in paths]
        return {_one_delay(name): Lag(layer.delay, (*own_state, *neurons))}

    # The error of one delay ago needs the levels below and the parameters as they were then, and
    # the state whose prediction was arriving then.
    paths = list(own_state)
    for level, count in counts.items():
        if level in layers:
            paths += _remembered_paths(level, layers[level], count)
    paths += [path for path in adapting if path.startswith((f"{name}.predict", f"{name}.sigma"))]

    predicts_input = any(level not in layers for level in counts)
    reads_input = predicts_input or sigma_input(name, layer) is not None
    return {
        _one_delay(name): Lag(layer.delay, tuple(paths), reads_input),
        _two_delays(name): Lag(2 * layer.delay, tuple(own_state)),
    }


def past_inputs(layers: Layers, name: str, past: Past) -> dict[str, Array] | None:
    """The values of the inputs one delay of a layer ago, if it reads them."""
    _, drive = past.get(_one_delay(name), ({}, None))
    return None if drive is None else wiring.inputs_by_name(layers, drive)


def signals_at(
    layers: Layers,
    flow: Mapping[str, Any],
    states: Mapping[str, Terms],
    levels: Mapping[str, Sequence[Terms]],
    inputs: Mapping[str, Array],
    past: Past,
) -> ErrorSignals:
    """The errors as they stand, given each layer's present state and `levels`, and the inputs."""
    wrapped = {}
    neuron_slopes = {}
    for name, counts in error_counts(layers).items():
        layer = with_sigma(name, layers[name], inputs)
        if layer.error_time is not None:
            present = states[name], levels[name]
            wrapped[name], slopes = _from_neurons(name, layer, counts, flow, *present, past)
            neuron_slopes |= slopes
        elif _two_delays(name) in past:
            past_errors = _errors_one_delay_ago(layers, name, counts, past)
            wrapped[name] = _from_past_states(name, layer, levels[name], past_errors, past)
    return ErrorSignals(wrapped, neuron_slopes)


def _from_past_states(
    name: str,
    layer: AbstractLayer,
    levels: Sequence[Terms],
    past_errors: tuple[Terms, ...],
    past: Past,
) -> ExternalErrorLayer:
    """A layer with a delay and no error neurons."""
    one_delay_ago, _ = past[_one_delay(name)]
    source = _read(one_delay_ago, _state_paths(name, layer.term_count))
    return ExternalErrorLayer(
        layer,
        errors_below=errors(layer, source, levels),
        errors_here=past_errors,
        prior_error=None,
        corrections=_corrections(layer, source, levels),
    )


def _errors_one_delay_ago(
    layers: Layers, name: str, counts: Counts, past: Past
) -> tuple[Terms, ...]:
    """The errors that are reaching a layer without error neurons, as they were formed."""
    one_delay_ago, past_drive = past[_one_delay(name)]
    two_delays_ago, _ = past[_two_delays(name)]

    levels = []
    for level, count in counts.items():
        if level in layers:
            levels.append(_remembered_terms(level, layers[level], count, one_delay_ago))
        else:
            signal = wiring.signals_by_name(layers, past_drive)[level]
            levels.append(terms_of(signal, count, level))

    layer = with_values(layers[name], one_delay_ago, prefix=f"{name}.")
    layer = with_sigma(name, layer, past_inputs(layers, name, past) or {})
    return errors(layer, _read(two_delays_ago, _state_paths(name, layer.term_count)), levels)


def _remembered_paths(name: str, layer: AbstractLayer, count: int) -> list[str]:
    """The variables of a layer that give so many terms of its state."""
    if layer.is_generalised or count == 1:
        return _state_paths(name, count)
    return [f"{name}.state", f"{name}.velocity"]


def _remembered_terms(
    name: str, layer: AbstractLayer, count: int, variables: Mapping[str, Array]
) -> Terms:
    """So many terms of a layer's state, from its `_remembered_paths`."""
    remembered = _read(variables, _remembered_paths(name, layer, count))
    if layer.is_generalised or count == 1:
        return remembered
    # With inertia, how fast the state changes does not depend on the force.
    motion = Motion(*remembered)
    return motion.state, layer.vector_field(motion, jnp.zeros(layer.size)).state


def _from_neurons(
    name: str,
    layer: AbstractLayer,
    counts: Counts,
    flow: Mapping[str, Any],
    state: Terms,
    levels: Sequence[Terms],
    past: Past,
) -> tuple[ExternalErrorLayer, dict[str, Array]]:
    """A layer with error neurons, and the time derivatives of those neurons by path."""
    paths_by_level = error_paths(name, counts)
    activities = tuple(_read(flow, paths) for paths in paths_by_level)

    if _one_delay(name) in past:
        one_delay_ago, _ = past[_one_delay(name)]
        source = _read(one_delay_ago, _state_paths(name, layer.term_count))
        arriving = tuple(_read(one_delay_ago, paths) for paths in paths_by_level)
    else:
        source = state
        arriving = activities

    # Each neuron relaxes towards the error that it stands for.
    targets = {}
    for paths, error in zip(paths_by_level, errors(layer, source, levels), strict=True):
        targets.update(zip(paths, error, strict=True))
    prior_error = None
    if layer.prior is not None:
        paths = _prior_error_paths(name, layer)
        targets.update(zip(paths, _prior_error(layer, state), strict=True))
        prior_error = _read(flow, paths)
    slopes = {path: (target - flow[path]) / layer.error_time for path, target in targets.items()}

    wrapper = ExternalErrorLayer(
        layer,
        errors_below=activities,
        errors_here=arriving,
        prior_error=prior_error,
        corrections=_corrections(layer, source, levels),
    )
    return wrapper, slopes


def _prior_error(layer: AbstractLayer, state: Terms) -> Terms:
    """The derivative of the prior's energy by each term of the state."""

    def energy(state: Terms) -> Array:
        return layer.prior_energy(state[0]) + layer.higher_prior_energy(state)

    return jax.grad(energy)(state)


def _corrections(
    layer: AbstractLayer, source: Terms, levels: Sequence[Terms]
) -> tuple[tuple[Below | float, ...], ...]:
    """For each level below, ∂F/∂level minus the error, for the predictions from `source`."""
    if type(layer).energy is AbstractLayer.energy:
        return tuple((0.0,) * len(level) for level in levels)

    def correction(level: Below, prediction: Below) -> Below:
        # An input may be one number for all units, and each unit needs a slope of its own.
        broadcast_level = level + jnp.zeros_like(prediction)
        return jax.grad(layer.energy)(broadcast_level, prediction) - layer.error(level, prediction)

    pairs = zip(levels, layer.predicted_terms(source), strict=True)
    return tuple(_for_each_term(layer, correction, level, predicted) for level, predicted in pairs)


def _for_each_term(
    layer: AbstractLayer, slope: Callable[[Below, Below], Below], level: Terms, predicted: Terms
) -> Terms:
    """A derivative of the energy by each term, from `slope`, which gives it for a single one.

    The energy is a sum over the decorrelated terms, so the chain rule leads back from those.
    """
    if len(level) < 2:
        return tuple(map(slope, level, predicted))
    mixed, transposed = jax.vjp(layer.decorrelated, predicted[: len(level)])
    (slopes,) = transposed(tuple(map(slope, layer.decorrelated(level), mixed)))
    return slopes


def _read(variables: Mapping[str, Any], paths: Sequence[str]) -> Terms:
    return tuple(variables[path] for path in paths)


def _state_paths(name: str, count: int) -> list[str]:
    return term_paths(f"{name}.state", count)


def _prior_error_paths(name: str, layer: AbstractLayer) -> list[str]:
    return term_paths(f"{name}.prior_error", layer.term_count)


def _one_delay(name: str) -> str:
    """The name of a layer's lag of one delay."""
    return f"{name}.once"


def _two_delays(name: str) -> str:
    """The name of a layer's lag of two delays."""
    return f"{name}.twice"
