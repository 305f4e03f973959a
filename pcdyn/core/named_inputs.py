"""The inputs of a continuous model that knows each by a name."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import is_traced
from pcdyn.core.inputs import AbstractInput, Combined, Constant, as_input


def named_inputs(
    inputs: Any,
    names: Sequence[str],
    shapes: Callable[[], Mapping[str, tuple[int, ...]]],
    hint: Callable[[], str],
) -> dict[str, AbstractInput]:
    """An input for each name, in that order.

    Args:
        inputs: What the user gave: a dictionary, or a bare input for the only name.
        names: The model's inputs.
        shapes: Gives the shape of each. That takes a trace, and only random inputs need it.
        hint: Gives the sentence with which an error says what the model takes.
    """
    if isinstance(inputs, Mapping):
        for name in inputs:
            if name not in names:
                raise unknown("input", name, names)
        for name in names:
            if name not in inputs:
                raise InputError(f"No input is given for {name}. {hint()}")
        by_name = OrderedDict((name, as_input(inputs[name])) for name in names)
    else:
        single = as_input(inputs)
        if isinstance(single, Combined) and single.operation == "named":
            return single.parts  # They have been through here before, as a fit's have.
        # A plain 0 is the default of many functions, and serves for any number of inputs.
        if len(names) != 1 and not _is_zero(single):
            raise InputError(f"This model takes a dictionary of inputs. {hint()}")
        by_name = OrderedDict.fromkeys(names, single)

    if any(given.is_random for given in by_name.values()):
        # Each unit, and each of several inputs, gets draws of its own.
        for name, shape in shapes().items():
            stream = None if len(names) == 1 else name
            by_name[name] = by_name[name].aimed(stream, shape)
    return by_name


def refuse_other_case(name: str, known: Sequence[str], kind: str, usage: str) -> None:
    """Refuse the name of an input that is one of `known` but for its letter case.

    Any name that a model does not know is an input, so such a slip would cut a connection.

    Args:
        name: The input.
        known: The names of the model's own parts.
        kind: What those are called, such as "layer".
        usage: Where the name was given, with {} in its place.
    """
    for meant in known:
        if name != meant and name.casefold() == meant.casefold():
            raise InputError(
                f"{usage.format(repr(name))} differs from the {kind} {meant} only in letter case. "
                "Spell them alike, or give the input another name."
            )


def _is_zero(drive: AbstractInput) -> bool:
    return isinstance(drive, Constant) and not is_traced(drive) and not np.any(drive.value)
