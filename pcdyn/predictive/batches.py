"""The data of `relax` and `learn`, checked against a model."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcdyn.core.arrays import as_numbers
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import is_traced
from pcdyn.predictive import wiring
from pcdyn.predictive.clamping import Clamps
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import AbstractLayer
from pcdyn.predictive.stand_ins import Categorical


def as_batch(model: Any, bottom: Any, top: Any, known: Any, start: Any) -> tuple[Clamps, bool]:
    """Check data against a model, and give every array the same batch axis.

    Also returns whether any had a batch axis. If none had, the batch is one sample.
    """
    if not isinstance(model, Hierarchy):
        raise InputError(f"Expected a Hierarchy, not a {type(model).__name__}.")
    if type(model).vector_field is not Hierarchy.vector_field:
        raise InputError(
            f"{type(model).__name__} has a vector_field of its own, which cannot be clamped. "
            "Put the change in its free_energy, or in a layer's vector_field."
        )
    inputs, sizes = wiring.input_shapes(model.parts), {n: x.size for n, x in model.parts.items()}
    if bottom is None and top is None and all(x.prior is None for x in model.parts.values()):
        raise InputError("Clamp at least one end, with bottom=... or top=....")
    if not isinstance(start, Mapping | None):
        raise InputError("start must map layer names to states, as an earlier result's .states.")
    counts: dict[str, int] = {}

    def by_name(label: str, given: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        if given is None or isinstance(given, Mapping):
            named = {name: (f"{label}[{name!r}]", x) for name, x in (given or {}).items()}
        elif label == "top" or len(shapes) == 1:
            named = {list(shapes)[-1]: (label, given)}
        else:
            raise InputError(f"{label} must be a dictionary, with keys among {list(shapes)}.")
        arrays = {}
        for name, (text, value) in named.items():
            if name not in shapes:
                raise unknown("layer" if shapes is sizes else "input", name, shapes)
            arrays[name] = array = _as_array(label, text, value, shapes[name])
            if array.ndim > len(shapes[name]):
                counts[text] = len(array)
        return arrays

    shapes = Clamps(inputs, sizes, inputs, sizes)
    clamps = Clamps(*map(by_name, Clamps._fields, (bottom, top, known, start), shapes))
    if clamps.known.keys() - clamps.bottom.keys():
        raise InputError("known=... marks which values of bottom=... to clamp. Give both.")
    if len(set(counts.values())) > 1 or 0 in counts.values():
        found = ", ".join(f"{label} has {count}" for label, count in counts.items())
        raise InputError(f"Give equally many samples of each kind, and at least one: {found}.")
    count = next(iter(counts.values()), 1)
    for arrays, own in zip(clamps, shapes, strict=True):
        for name, array in arrays.items():
            if array.shape != (count, *own[name]):
                arrays[name] = array.__array_namespace__().broadcast_to(array, (count, *own[name]))
    moving = {name: state for name, state in clamps.start.items() if name not in clamps.top}
    if not (clamps.bottom or clamps.top or moving):  # A batch needs an array to count its samples.
        name, layer = list(model.parts.items())[-1]
        moving = {name: np.zeros((1, *layer.size))}
    return clamps._replace(start=moving), bool(counts)


def with_loss(model: Hierarchy, loss: str, clamps: Clamps) -> Hierarchy:
    """The model with the energy that `loss` names on its inputs."""
    if loss not in ("squared_error", "cross_entropy"):
        raise unknown("loss", loss, ("squared_error", "cross_entropy"))
    if loss == "squared_error":
        _check_free_inputs(model, clamps)
        return model
    inputs, lowest = wiring.input_shapes(model.parts), {}
    for name, below in model.below.items():
        if inputs.keys() & below:
            name_of_input, *others = below
            if others or clamps.known or math.prod(inputs[name_of_input][-1:]) == 1:
                raise InputError(
                    f"For a cross-entropy, {name} must predict only one input, with two or more "
                    "classes along its last axis, and known must be left out."
                )
            sigma = model.parts[name].sigma
            if name_of_input not in clamps.bottom and sigma.ndim:
                # Classes weigh data. Unequal weights would make a free input pull on its logits.
                sigma = jnp.mean(sigma**-2, axis=-1, keepdims=True) ** -0.5
            lowest[name] = Categorical(model.parts[name], sigma, name_of_input in clamps.bottom)
    for data in clamps.bottom.values():
        if is_traced(data):
            continue
        if (data := np.asarray(data)).min() < 0 or abs(data.sum(-1) - 1).max() > 1e-3:
            raise InputError(
                "For a cross-entropy, bottom must hold probabilities, such as one-hot rows."
            )
    return model.with_layers(lowest)


def _check_free_inputs(model: Hierarchy, clamps: Clamps) -> None:
    """A free value rests at the weighted mean of its predictions only under squared errors."""
    for level in wiring.input_names(model.parts):
        names = [name for name, below in model.below.items() if level in below]
        if len(names) < 2 or clamps.fixes(level):
            continue
        for name in names:
            kind = type(model.parts[name])
            if kind.energy is not AbstractLayer.energy or kind.term is not AbstractLayer.term:
                raise InputError(
                    f"{' and '.join(names)} predict {level}, and {name} has an energy of its own, "
                    f"so the free values of {level} have no known place of rest. Clamp all of it, "
                    f"or make it a layer: {level}=Massless(below=(), size=...)."
                )


def has_data_on_top(model: Hierarchy, top: Any, batched: bool) -> bool:
    """Whether each sample has data of its own for every layer that nothing predicts.

    A number, or one state for a whole batch, says nothing of a sample's causes.
    """
    if top is None:
        return False
    given = top if isinstance(top, Mapping) else {list(model.parts)[-1]: top}
    with_data = set()
    for name, value in given.items():
        axes_of_data = len(model.parts[name].size) + 1 if batched else 1
        if np.ndim(value) >= axes_of_data:
            with_data.add(name)
    predicted = {level for below in model.below.values() for level in below}
    return bool(with_data) and model.parts.keys() - predicted <= with_data


def as_floating(clamps: Clamps) -> Clamps:
    """The same data in JAX's default float type."""
    floating = jax.tree.map(lambda x: jnp.asarray(x, float), clamps._replace(known={}))
    return floating._replace(known=clamps.known)


def is_finite(clamps: Clamps) -> Array:
    """Whether every value that is used is finite. An unknown one may be NaN."""
    used = {n: jnp.where(clamps.known.get(n, True), x, 0) for n, x in clamps.bottom.items()}
    arrays = jax.tree.leaves((used, clamps.top, clamps.start))
    return jnp.array([jnp.isfinite(x).all() for x in arrays]).all()


def _as_array(label: str, text: str, value: Any, shape: tuple[int, ...]) -> Any:
    array = as_numbers(value, text, gaps=label == "bottom")
    if label == "known" and array.dtype != bool:
        raise InputError(f"known must hold True and False, not {array.dtype}.")
    if shape not in (array.shape, array.shape[1:]) and (array.ndim or label != "top"):
        raise InputError(
            f"{text} has shape {array.shape}, but the model needs {shape} for one sample, "
            "or a batch of those along a first axis."
        )
    return array
