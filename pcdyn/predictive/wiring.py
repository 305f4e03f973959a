"""Which layer predicts what, and the inputs that this calls for."""

import difflib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import is_traced
from pcdyn.core.inputs import AbstractInput, Combined, Constant, as_input
from pcdyn.core.model import INPUT
from pcdyn.predictive.layers import AbstractLayer, broadcasts_to

Layers = Mapping[str, AbstractLayer]


def levels_below(layers: Layers) -> dict[str, tuple[str, ...]]:
    """For each layer, the names of what it predicts."""
    pairs = zip(layers.items(), [INPUT, *layers], strict=False)
    if INPUT in layers:  # Such a layer must not be taken for the first one's input.
        pairs = zip(layers.items(), [f"_{INPUT}", *layers], strict=False)
    return {name: (last,) if x.below is None else x.below for (name, x), last in pairs}


def input_names(layers: Layers) -> list[str]:
    """The levels that are predicted and are no layers."""
    below = (level for levels in levels_below(layers).values() for level in levels)
    return [level for level in dict.fromkeys(below) if level not in layers]


def input_shapes(layers: Layers) -> dict[str, tuple[int, ...]]:
    """The shape of each input. Predictions that do not fit their levels are refused."""
    shapes, first = {}, {}
    for name, below in levels_below(layers).items():
        for level, shape in zip(below, layers[name].prediction_shapes(), strict=True):
            if level in layers and shape != layers[level].size:
                wanted = f"gives a tuple for {below}" if below[1:] else "maps one to the other"
                raise InputError(
                    f"{name} predicts shape {shape}, but {level} below it has size "
                    f"{layers[level].size}. Give {name} a predict=... that {wanted}."
                )
            if level not in layers and shapes.setdefault(level, shape) != shape:
                raise InputError(
                    f"{name} predicts shape {shape} for the input {level}, but {first[level]} "
                    f"predicts {shapes[level]}. Give them the same shape, or an input each."
                )
            first.setdefault(level, name)
    return shapes


def as_inputs(layers: Layers, inputs: Any) -> AbstractInput:
    """The user's inputs as one: bare for the usual input, and otherwise by name."""
    names = input_names(layers)
    if not isinstance(inputs, Mapping):
        given = as_input(inputs)
        if isinstance(given, Combined) and given.operation == "named":
            return given
        is_zero = isinstance(given, Constant) and not is_traced(given) and not np.any(given.value)
        if len(names) != 1 and not is_zero:
            raise InputError(f"This model takes a dictionary of inputs. {_wanted(layers, names)}")
        inputs = dict.fromkeys(names, given)
    for name in inputs.keys() - set(names):
        raise unknown("input", name, names)
    if missing := [name for name in names if name not in inputs]:
        raise InputError(f"No input is given for {missing[0]}. {_wanted(layers, names)}")
    parts = OrderedDict((name, as_input(inputs[name])) for name in names)
    if any(part.is_random for part in parts.values()):
        for name, shape in input_shapes(layers).items():
            parts[name] = parts[name].aimed(None if len(names) == 1 else name, shape)
    return parts[names[0]] if is_bare(layers) else Combined(parts, "named")


def check_values(layers: Layers, values: Mapping[str, Any]) -> None:
    """Refuse an input's value that does not broadcast to what is predicted of it."""
    for name, below in levels_below(layers).items():
        for index, level in enumerate(below):
            given = np.shape(values.get(level, 0))
            if given and not broadcasts_to(given, shape := layers[name].prediction_shapes()[index]):
                label = "The input" if is_bare(layers) else f"The input {level}"
                raise InputError(
                    f"{label} has shape {given}, but {name} predicts {shape}. Give an input of "
                    "that shape or one number, or change the layer's size."
                )


def is_bare(layers: Layers) -> bool:
    """Whether the only input is the usual one."""
    return input_names(layers) == [f"_{INPUT}" if INPUT in layers else INPUT]


def _wanted(layers: Layers, names: list[str]) -> str:
    text = f"Its layers predict {names}, which are not layers." if names else "It takes none."
    for name in names:
        if close := difflib.get_close_matches(name, layers, n=1, cutoff=0.8):
            text += f" Did you mean below={close[0]!r} for {name!r}?"
    return text
