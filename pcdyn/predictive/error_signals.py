"""Errors that take time: conduction delays, and explicit error neurons.

With a delay d, the error forms at the level below, against the prediction of d ago. It pushes that
level at once, and reaches the predicting layer d later. Error neurons hold the error as a variable,
whose past can be read. Without them, the error of d ago is computed again from the past states.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.model import Lag
from pcdyn.predictive import wiring
from pcdyn.predictive.adaptation import with_values
from pcdyn.predictive.layers import AbstractLayer, Below, Units
from pcdyn.predictive.wiring import Layers
from pcdyn.predictive.wrappers import ExternalErrorLayer

Past = Mapping[str, tuple[dict[str, Array], Any]]
"""For each lag by name, the variables of that moment by path, and the input then."""


class ErrorSignals(NamedTuple):
    """The errors of one moment that are not simply those of the present states."""

    layers: dict[str, ExternalErrorLayer]
    """A wrapper for each layer with a delay or error neurons."""
    neuron_slopes: dict[str, Array]
    """The time derivative of each error neuron, by path."""


def errors(layer: AbstractLayer, state: Units, levels: Sequence[Below]) -> tuple[Below, ...]:
    """The errors of the predictions from this state."""
    return tuple(map(layer.error, levels, layer.predictions(state)))


def error_paths(name: str, below: Sequence[str]) -> list[str]:
    """The path of each of a layer's errors. Where it has several, they end in the level's name."""
    if len(below) == 1:
        return [f"{name}.error"]
    return [f"{name}.error.{level}" for level in below]


def initial_error_neurons(
    name: str, layer: AbstractLayer, below: Sequence[str]
) -> dict[str, Array]:
    """A layer's error neurons at 0, by path, if it has any."""
    if layer.error_time is None:
        return {}
    shapes = dict(zip(error_paths(name, below), layer.prediction_shapes(), strict=True))
    if layer.prior is not None:
        shapes[_prior_error_path(name)] = layer.size
    return {path: jnp.zeros(shape) for path, shape in shapes.items()}


def layer_lags(
    layers: Layers, name: str, below: Sequence[str], adapting: Sequence[str]
) -> dict[str, Lag]:
    """What a layer reads of one delay ago, and of two, given the paths of all that adapts."""
    layer = layers[name]
    if layer.delay is None or not below:
        return {}

    own_state = _state_path(name)
    if layer.error_time is not None:
        return {_one_delay(name): Lag(layer.delay, (own_state, *error_paths(name, below)))}

    # The error of one delay ago needs the levels below and the parameters as they were then, and
    # the state whose prediction was arriving then.
    states_below = [_state_path(level) for level in below if level in layers]
    predicts_input = any(level not in layers for level in below)
    adapted = [path for path in adapting if path.startswith((f"{name}.predict", f"{name}.sigma"))]
    paths = (own_state, *states_below, *adapted)
    return {
        _one_delay(name): Lag(layer.delay, paths, reads_input=predicts_input),
        _two_delays(name): Lag(2 * layer.delay, (own_state,)),
    }


def signals_at(
    layers: Layers, flow: Mapping[str, Any], levels: Mapping[str, Sequence[Below]], past: Past
) -> ErrorSignals:
    """The errors as they stand, given the present values of the `levels` below each layer."""
    wrapped = {}
    neuron_slopes = {}
    for name, below in wiring.levels_below(layers).items():
        layer = layers[name]
        if layer.error_time is not None:
            wrapped[name], slopes = _from_neurons(name, layer, below, flow, levels[name], past)
            neuron_slopes |= slopes
        elif _two_delays(name) in past:
            wrapped[name] = _from_past_states(layers, name, below, levels[name], past)
    return ErrorSignals(wrapped, neuron_slopes)


def _from_past_states(
    layers: Layers, name: str, below: Sequence[str], levels: Sequence[Below], past: Past
) -> ExternalErrorLayer:
    """A layer with a delay and no error neurons."""
    layer = layers[name]
    one_delay_ago, past_drive = past[_one_delay(name)]
    two_delays_ago, _ = past[_two_delays(name)]

    source = one_delay_ago[_state_path(name)]
    present_errors = errors(layer, source, levels)
    corrections = _corrections(layer, source, levels, present_errors)

    past_inputs = {} if past_drive is None else wiring.inputs_by_name(layers, past_drive)
    past_levels = [
        past_inputs[level] if level in past_inputs else one_delay_ago[_state_path(level)]
        for level in below
    ]
    past_layer = with_values(layer, one_delay_ago, prefix=f"{name}.")
    past_errors = errors(past_layer, two_delays_ago[_state_path(name)], past_levels)

    return ExternalErrorLayer(
        layer,
        errors_below=present_errors,
        errors_here=past_errors,
        prior_error=None,
        corrections=corrections,
    )


def _from_neurons(
    name: str,
    layer: AbstractLayer,
    below: Sequence[str],
    flow: Mapping[str, Any],
    levels: Sequence[Below],
    past: Past,
) -> tuple[ExternalErrorLayer, dict[str, Array]]:
    """A layer with error neurons, and the time derivatives of those neurons by path."""
    state = flow[name].state
    paths = error_paths(name, below)
    activities = tuple(flow[path] for path in paths)

    if _one_delay(name) in past:
        one_delay_ago, _ = past[_one_delay(name)]
        source = one_delay_ago[_state_path(name)]
        arriving = tuple(one_delay_ago[path] for path in paths)
    else:
        source = state
        arriving = activities

    # Each neuron relaxes towards the error that it stands for.
    present_errors = errors(layer, source, levels)
    corrections = _corrections(layer, source, levels, present_errors)
    targets = dict(zip(paths, present_errors, strict=True))
    if layer.prior is not None:
        targets[_prior_error_path(name)] = jax.grad(layer.prior_energy)(state)
    slopes = {path: (target - flow[path]) / layer.error_time for path, target in targets.items()}

    wrapper = ExternalErrorLayer(
        layer,
        errors_below=activities,
        errors_here=arriving,
        prior_error=flow.get(_prior_error_path(name)),
        corrections=corrections,
    )
    return wrapper, slopes


def _corrections(
    layer: AbstractLayer, source: Units, levels: Sequence[Below], layer_errors: Sequence[Below]
) -> tuple[Below | float, ...]:
    """For each level below, ∂F/∂level minus the error, for the predictions from `source`."""
    if type(layer).energy is AbstractLayer.energy:
        return (0.0,) * len(layer_errors)

    corrections = []
    predictions = layer.predictions(source)
    for level, prediction, error in zip(levels, predictions, layer_errors, strict=True):
        # An input may be one number for all units, and each unit needs a slope of its own.
        broadcast_level = level + jnp.zeros_like(prediction)
        corrections.append(jax.grad(layer.energy)(broadcast_level, prediction) - error)
    return tuple(corrections)


def _state_path(name: str) -> str:
    return f"{name}.state"


def _prior_error_path(name: str) -> str:
    return f"{name}.prior_error"


def _one_delay(name: str) -> str:
    """The name of a layer's lag of one delay."""
    return f"{name}.once"


def _two_delays(name: str) -> str:
    """The name of a layer's lag of two delays."""
    return f"{name}.twice"
