"""Which layer predicts what, and the inputs that this calls for.

A *level* is anything that a layer predicts: another layer's state, or an input.
"""

import difflib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.inputs import AbstractInput, Combined
from pcdyn.core.jets import Jet, values_of
from pcdyn.core.model import INPUT
from pcdyn.core.named_inputs import named_inputs, refuse_other_case
from pcdyn.predictive.attention import InputName, sigma_shape
from pcdyn.predictive.layers import AbstractLayer, broadcasts_to

Layers = Mapping[str, AbstractLayer]

# By difflib's ratio, how like a layer's name an input's must be to count as a misspelling of it.
_MIN_LIKENESS = 0.8


def levels_below(layers: Layers) -> dict[str, tuple[str, ...]]:
    """For each layer, the names of what it predicts. By default, that is the layer before it."""
    below = {}
    previous = _default_input(layers)
    for name, layer in layers.items():
        below[name] = (previous,) if layer.below is None else layer.below
        previous = name
    return below


def input_names(layers: Layers) -> list[str]:
    """The levels that are no layers, in the order of their first mention. Then any named sigmas."""
    predicted = [level for below in levels_below(layers).values() for level in below]
    names = dict.fromkeys([*predicted, *_named_sigmas(layers)])
    return [name for name in names if name not in layers]


def has_only_default_input(layers: Layers) -> bool:
    """Whether the only input is the unnamed one, which users give without a dictionary."""
    return input_names(layers) == [_default_input(layers)]


def input_shapes(layers: Layers) -> dict[str, tuple[int, ...]]:
    """The shape of each input. Predictions that do not fit their levels are refused."""
    shapes: dict[str, tuple[int, ...]] = {}
    first_predictor: dict[str, str] = {}
    for name, below in levels_below(layers).items():
        for level, shape in zip(below, layers[name].prediction_shapes(), strict=True):
            if level in layers:
                if not layers[level].takes_cause:  # A cause may have any shape.
                    _check_predicts_layer(layers, name, below, level, shape)
            elif level not in shapes:
                shapes[level] = shape
                first_predictor[level] = name
            elif shape != shapes[level]:
                raise InputError(
                    f"{name} predicts shape {shape} for the input {level}, but "
                    f"{first_predictor[level]} predicts {shapes[level]}. Give them the same shape, "
                    "or an input each."
                )

    for sigma, users in _named_sigmas(layers).items():
        if sigma in layers:
            raise InputError(
                f"The sigma of {users[0]} names the layer {sigma}, but must name an input. To let "
                "a layer set a sigma, connect it to that input in a System."
            )
        shapes.setdefault(sigma, sigma_shape(layers[user] for user in users))
    return shapes


def refuse_slips_of_case(layers: Layers) -> None:
    """Refuse an input in any `below` whose name is a layer's but for its letter case."""
    for layer in layers.values():
        for level in getattr(layer, "below", None) or ():  # `check` refuses what is no layer.
            if level not in layers:
                refuse_other_case(level, list(layers), "layer", "below={}")


def as_inputs(layers: Layers, inputs: Any) -> AbstractInput:
    """The user's inputs as one, whose value is a dictionary unless there is only the default."""
    names = input_names(layers)
    parts = named_inputs(inputs, names, lambda: input_shapes(layers), lambda: _hint(layers, names))
    if names == [_default_input(layers)]:
        return parts[names[0]]
    return Combined(parts, "named")


def signals_by_name(layers: Layers, drive: Any) -> dict[str, Any]:
    """The value or the `Jet` of each input, from a dictionary of them or from one for all."""
    if not isinstance(drive, Mapping):
        drive = dict.fromkeys(input_names(layers), drive)
    # Beside the model's own inputs, the unnamed one is under the name that it has in any model.
    default = _default_input(layers)
    return {
        default if name == INPUT else name: x if isinstance(x, Jet) else jnp.asarray(x)
        for name, x in drive.items()
    }


def inputs_by_name(layers: Layers, drive: Any) -> dict[str, Array]:
    """The value of each input, without any derivatives."""
    return values_of(signals_by_name(layers, drive))


def check_input_values(layers: Layers, values: Mapping[str, Any]) -> None:
    """Refuse an input's value that does not broadcast to what is predicted of it."""
    for name, below in levels_below(layers).items():
        for index, level in enumerate(below):
            # One number always fits, which saves tracing the prediction for its shape.
            if level not in values or np.ndim(values[level]) == 0:
                continue

            given = np.shape(values[level])
            predicted = layers[name].prediction_shapes()[index]
            if not broadcasts_to(given, predicted):
                label = "The input" if has_only_default_input(layers) else f"The input {level}"
                raise InputError(
                    f"{label} has shape {given}, but {name} predicts {predicted}. Give an input of "
                    "that shape or one number, or change the layer's size."
                )


def _named_sigmas(layers: Layers) -> dict[str, list[str]]:
    """For each input that a layer names as its sigma, all the layers that do."""
    users: dict[str, list[str]] = {}
    for name, layer in layers.items():
        if isinstance(layer.sigma, InputName):
            users.setdefault(layer.sigma.name, []).append(name)
    return users


def _default_input(layers: Layers) -> str:
    """The name of what the first layer predicts by default. It must not be a layer's name."""
    return f"_{INPUT}" if INPUT in layers else INPUT


def _check_predicts_layer(
    layers: Layers, name: str, below: tuple[str, ...], level: str, shape: tuple[int, ...]
) -> None:
    """Refuse a prediction whose `shape` is not the size of the layer that it is for."""
    if shape == layers[level].size:
        return
    remedy = f"gives a tuple for {below}" if len(below) > 1 else "maps one to the other"
    raise InputError(
        f"{name} predicts shape {shape}, but {level} below it has size "
        f"{layers[level].size}. Give {name} a predict=... that {remedy}."
    )


def _hint(layers: Layers, names: list[str]) -> str:
    """Say which inputs a model takes. One of them may be a layer's name, misspelt in `below`."""
    if not names:
        return "It takes none."
    hint = f"Its layers predict {names}, which are not layers."
    if _named_sigmas(layers):
        hint = f"Its layers predict {names} or take them as a sigma, and they are not layers."
    for name in names:
        close = difflib.get_close_matches(name, layers, n=1, cutoff=_MIN_LIKENESS)
        if close:
            hint += f" Did you mean below={close[0]!r} for {name!r}?"
    return hint
