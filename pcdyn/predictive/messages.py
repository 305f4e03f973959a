"""Errors that take time: conduction delays, and explicit error neurons."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pcdyn.core.model import Lag
from pcdyn.predictive.layers import AbstractLayer, Below, Units
from pcdyn.predictive.stand_ins import Relayed


def error_paths(name: str, below: Sequence[str]) -> list[str]:
    """The path of each of a layer's errors. Where it has several, they end in the level's name."""
    return [f"{name}.error" + f".{level}" * (len(below) > 1) for level in below]


def error_neurons(name: str, layer: AbstractLayer, below: Sequence[str]) -> dict[str, Any]:
    """A layer's error neurons at 0, if it has any."""
    if layer.error_time is None:
        return {}
    shapes = dict(zip(error_paths(name, below), layer.prediction_shapes(), strict=True))
    shapes |= {} if layer.prior is None else {f"{name}.prior_error": layer.size}
    return {path: jnp.zeros(shape) for path, shape in shapes.items()}


def lags(
    name: str, layer: AbstractLayer, below: Sequence[str], layers: Any, adapting: Sequence[str]
) -> dict[str, Lag]:
    """What a layer reads of one delay ago, and of two."""
    if layer.delay is None or not below:
        return {}
    own = f"{name}.state"
    if layer.error_time is not None:
        return {f"{name}.once": Lag(layer.delay, (own, *error_paths(name, below)))}
    states = [f"{level}.state" for level in below if level in layers]
    learned = [path for path in adapting if path.startswith((f"{name}.predict", f"{name}.sigma"))]
    once = Lag(layer.delay, (own, *states, *learned), reads_input=len(states) < len(below))
    return {f"{name}.once": once, f"{name}.twice": Lag(2 * layer.delay, (own,))}


def errors(layer: AbstractLayer, state: Units, levels: Sequence[Below]) -> tuple[Below, ...]:
    """The errors of the predictions from this state."""
    return tuple(map(layer.error, levels, layer.predictions(state)))


def relayed(
    name: str,
    layer: AbstractLayer,
    below: Sequence[str],
    flow: Mapping[str, Any],
    levels: Sequence[Below],
    past: Mapping[str, Any],
    earlier: tuple[AbstractLayer, Sequence[Below]] | None,
) -> tuple[Relayed, dict[str, Any]]:
    """A layer with its errors as they stand, and the time derivatives of its error neurons.

    `earlier` is the layer and the levels below it one delay ago, if its errors need them.
    """
    state, paths, own = flow[name].state, error_paths(name, below), f"{name}.state"
    once = past[f"{name}.once"][0] if f"{name}.once" in past else None
    sent = errors(layer, source := state if once is None else once[own], levels)
    beyond: tuple[Any, ...] = (0.0,) * len(sent)
    if type(layer).energy is not AbstractLayer.energy:
        pairs = zip(levels, layer.predictions(source), sent, strict=True)
        beyond = tuple(jax.grad(layer.energy)(x + jnp.zeros_like(g), g) - e for x, g, e in pairs)
    if layer.error_time is None:
        then = earlier and errors(earlier[0], past[f"{name}.twice"][0][own], earlier[1])
        return Relayed(layer, sent, then or sent, None, beyond), {}

    goals = dict(zip(paths, sent, strict=True))
    if layer.prior is not None:
        goals[f"{name}.prior_error"] = jax.grad(layer.prior_energy)(state)
    slopes = {path: (goal - flow[path]) / layer.error_time for path, goal in goals.items()}
    sent, arrived = (tuple(values[path] for path in paths) for values in (flow, once or flow))
    return Relayed(layer, sent, arrived, flow.get(f"{name}.prior_error"), beyond), slopes
