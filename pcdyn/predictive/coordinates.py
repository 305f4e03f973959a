"""Generalised coordinates in a hierarchy: where their terms are, and which of them meet.

Each term is an array of its own. That of order 0 has a plain path, such as "u.state" or "u.error",
and the others are "u.state_1", "u.state_2" and so on.

In the `states` that F takes, μ is under the layer's name and its derivatives are under their paths.
A plain layer that a generalised one predicts has its true velocity there too, as "u.state_1". That
is data: the force on it is not used.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.core.jets import terms_of
from pcdyn.predictive import wiring
from pcdyn.predictive.layers import AbstractLayer, Terms
from pcdyn.predictive.priors import Gaussian
from pcdyn.predictive.wiring import Layers

# A plain layer can give its state and its velocity. Its acceleration would depend on the errors of
# order 2, which would in turn depend on it.
_PLAIN_TERMS = 2


def term_paths(path: str, count: int) -> list[str]:
    """The paths of so many terms of a quantity. The order follows the second name in the path."""
    layer, quantity, *rest = path.split(".")
    names = [quantity if order == 0 else f"{quantity}_{order}" for order in range(count)]
    return [".".join([layer, name, *rest]) for name in names]


def derivative_paths(name: str, count: int) -> list[str]:
    """The paths of the derivatives among so many terms of a layer's state."""
    return term_paths(f"{name}.state", count)[1:]


def state_terms(states: Mapping[str, Array], name: str, count: int) -> Terms:
    """Up to `count` terms of a layer's state: as many as there are in `states`."""
    derivatives = [states[path] for path in derivative_paths(name, count) if path in states]
    return (states[name], *derivatives)


def error_counts(layers: Layers) -> dict[str, dict[str, int]]:
    """For each layer and each level below it, how many terms its error has.

    That is as many as both sides can give. A prediction that is a cause has no error.
    """
    counts: dict[str, dict[str, int]] = {}
    for name, below in wiring.levels_below(layers).items():
        own = layers[name].term_count
        counts[name] = {level: _error_count(own, layers.get(level)) for level in below}
    return counts


def _error_count(own: int, level: AbstractLayer | None) -> int:
    if level is None:  # An input has all derivatives.
        return own
    if level.takes_cause:
        return 0
    return min(own, level.term_count if level.is_generalised else _PLAIN_TERMS)


def input_orders(layers: Layers) -> dict[str, int]:
    """For each input whose derivatives are predicted, the number of its terms."""
    orders: dict[str, int] = {}
    for name, below in wiring.levels_below(layers).items():
        count = layers[name].term_count
        for level in below:
            if level not in layers and count > orders.get(level, 1):
                orders[level] = count
    return orders


def offered_velocities(layers: Layers) -> dict[str, str]:
    """For each plain layer whose velocity a generalised one predicts, the path of that velocity."""
    paths = {}
    for counts in error_counts(layers).values():
        for level, count in counts.items():
            if count > 1 and level in layers and not layers[level].is_generalised:
                (paths[level],) = derivative_paths(level, _PLAIN_TERMS)
    return paths


def level_terms(
    layers: Layers,
    levels: Mapping[str, Sequence[Array | None]],
    states: Mapping[str, Array],
    signals: Mapping[str, Any],
) -> dict[str, list[Terms]]:
    """The values of the `levels` below each layer, with the derivatives that it predicts."""

    def terms_of_level(level: str, value: Array | None, count: int) -> Terms:
        if value is None:
            return ()
        if level in layers:
            _, *derivatives = state_terms(states, level, count)
        else:
            _, *derivatives = terms_of(signals[level], count, level)
        return (value, *derivatives)

    found = {}
    for name, counts in error_counts(layers).items():
        # `states` may lack the derivatives, as in relaxation. Only values are then compared.
        available = len(state_terms(states, name, layers[name].term_count))
        found[name] = [
            terms_of_level(level, value, min(counts[level], available))
            for level, value in zip(counts, levels[name], strict=True)
        ]
    return found


def dynamics_errors(layers: Mapping[str, Any], states: Mapping[str, Array]) -> dict[str, Array]:
    """The precision-weighted errors of each layer's dynamics, by path."""
    errors = {}
    for name, residuals in dynamics_residuals(layers, states).items():
        paths = term_paths(f"{name}.dynamics_error", len(residuals))
        errors.update(zip(paths, jax.grad(layers[name].dynamics_energy)(residuals), strict=True))
    return errors


def dynamics_residuals(layers: Mapping[str, Any], states: Mapping[str, Array]) -> dict[str, Terms]:
    """D μ̃ − f̃ for each layer with dynamics."""
    residuals = {}
    for name, layer in layers.items():
        if layer.has_dynamics:
            cause = _cause_terms(layers, name, states) if layer.takes_cause else None
            state = state_terms(states, name, layer.term_count)
            residuals[name] = layer.dynamics_residuals(state, cause)
    return residuals


def _cause_terms(layers: Layers, name: str, states: Mapping[str, Array]) -> Terms:
    source, place = source_of_cause(layers, name)
    state = state_terms(states, source, layers[source].term_count)
    return state if place is None else layers[source].predicted_terms(state)[place]


def source_of_cause(layers: Layers, name: str) -> tuple[str, int | None]:
    """The layer that gives another its cause, and which prediction that is. None is its state."""
    below = wiring.levels_below(layers)
    predictors = [other for other in layers if name in below[other]]
    if len(predictors) == 1:
        (source,) = predictors
        return source, below[source].index(name)
    if predictors:
        raise InputError(
            f"The dynamics of {name} take one cause, but {' and '.join(predictors)} each predict "
            f"{name}. Let one layer hold all of its causes."
        )

    names = list(layers)
    later = names[names.index(name) + 1 :]
    if not later or below[later[0]]:
        raise InputError(
            f"The dynamics of {name} take a cause, but no layer predicts {name}. Add a layer above "
            "it, or give dynamics a single argument."
        )
    return later[0], None


def rests_as_its_values_do(layers: Mapping[str, Any]) -> bool:
    """Whether layers without dynamics rest, under constant inputs, where F of order 0 is least.

    V⁻¹ couples the value to the acceleration, so an error with three or more terms weighs more
    than one with fewer. That moves no minimum if every error has the same V.
    """
    if all(layer.term_count <= _PLAIN_TERMS for layer in layers.values()):
        return True
    if len({layer.term_count for layer in layers.values()}) > 1:
        return False
    if not all(isinstance(layer.prior, Gaussian | None) for layer in layers.values()):
        return False
    first, *others = [layer.smoothness for layer in layers.values()]
    return not others or (not is_traced(first, others) and all(np.equal(others, np.asarray(first))))


def check(layers: Layers) -> None:
    """Refuse causes that do not fit, and velocities that do not exist."""
    for name, layer in layers.items():
        if layer.takes_cause:
            _check_cause(layers, name)
    offered = offered_velocities(layers)
    for name, counts in error_counts(layers).items():
        for level, count in counts.items():
            if count > 1 and level in offered:
                _check_velocity(layers, name, level)


def _check_cause(layers: Layers, name: str) -> None:
    source, place = source_of_cause(layers, name)
    above = layers[source]
    if above.delay is not None or above.error_time is not None:
        raise InputError(
            f"{source} is the cause in the dynamics of {name}, whose errors act at once, so it "
            "cannot have a delay or error neurons. Leave those out."
        )
    generalised: Any = layers[name]
    generalised.check_dynamics(above.size if place is None else above.prediction_shapes()[place])


def _check_velocity(layers: Layers, name: str, level: str) -> None:
    """Refuse to predict the velocity of a plain layer that has none to give."""
    below = layers[level]
    if below.has_velocity:
        return
    if below.is_noisy:
        raise InputError(
            f"{name} predicts the velocity of {level}, which has none: noise without mass makes a "
            f"path too rough. Make {level} Massive or Generalised."
        )
    above = layers[name]
    if above.delay is not None and above.error_time is None:
        raise InputError(
            f"With its delay, {name} needs the earlier velocity of {level}, which a layer without "
            f"mass does not keep. Give {name} an error_time, or make {level} Massive or "
            "Generalised."
        )
