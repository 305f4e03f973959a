"""The data of `relax` and `learn`, checked against a model."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from pcdyn.core.arrays import as_numbers
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import Fault
from pcdyn.predictive import wiring
from pcdyn.predictive.attention import sigma_input
from pcdyn.predictive.coordinates import rests_as_its_values_do
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.inference.clamping import Clamps
from pcdyn.predictive.inference.starts import prior_mean

Data = ArrayLike | Sequence[Any] | Mapping[str, Any]
Shape = tuple[int, ...]
Argument = Literal["bottom", "top", "known", "start"]


class Batch(NamedTuple):
    """Data in which every array has the same first axis of samples."""

    clamps: Clamps
    had_batch_axis: bool
    """Whether any array was given with that axis. If none was, the batch is one sample."""


class _Given(NamedTuple):
    """One array of the user's."""

    array: Any
    sample_shape: Shape
    label: str
    """What an error calls it, such as "bottom" or "top['u2']"."""

    @property
    def has_batch_axis(self) -> bool:
        return self.array.ndim > len(self.sample_shape)


def as_batch(
    model: Hierarchy,
    bottom: Data | None,
    top: Data | None,
    known: Data | None,
    start: Mapping[str, ArrayLike] | None,
) -> Batch:
    """Check the data, which `relax` documents, and give every array the same batch axis."""
    _check_can_be_clamped(model)
    input_shapes = wiring.input_shapes(model.parts)
    layer_sizes = {name: layer.size for name, layer in model.parts.items()}

    has_prior = any(layer.prior is not None for layer in model.parts.values())
    if bottom is None and top is None and not has_prior:
        raise InputError("Clamp at least one end, with bottom=... or top=....")
    if not isinstance(start, Mapping | None):
        raise InputError("start must map layer names to states, as an earlier result's .states.")

    given = Clamps(
        bottom=_by_name("bottom", bottom, input_shapes),
        top=_by_name("top", top, layer_sizes),
        known=_by_name("known", known, input_shapes),
        start=_by_name("start", start, layer_sizes),
    )
    if given.known.keys() - given.bottom.keys():
        raise InputError("known=... marks which values of bottom=... to clamp. Give both.")

    count = _sample_count([x for argument in given for x in argument.values()])
    clamps = Clamps(*(_broadcast(argument, count or 1) for argument in given))
    clamps = clamps._replace(start=_starts_of_free_layers(model, clamps))
    return Batch(clamps, had_batch_axis=count is not None)


def has_data_on_top(model: Hierarchy, top: Data | None, had_batch_axis: bool) -> bool:
    """Whether each sample has data of its own for every layer that nothing predicts.

    A number, or one state for a whole batch, says nothing of a sample's causes.
    """
    if top is None:
        return False
    given: Any = top if isinstance(top, Mapping) else {list(model.parts)[-1]: top}

    with_data = set()
    for name, value in given.items():
        axes_of_data = len(model.parts[name].size) + 1 if had_batch_axis else 1
        if np.ndim(value) >= axes_of_data:
            with_data.add(name)

    predicted = {level for below in model.below.values() for level in below}
    topmost = model.parts.keys() - predicted
    return bool(with_data) and topmost <= with_data


def as_floating(clamps: Clamps) -> Clamps:
    """The same data in JAX's default float type, except for the flags of `known`."""
    numbers = clamps._replace(known={})
    floating = jax.tree.map(lambda x: jnp.asarray(x, float), numbers)
    return floating._replace(known=clamps.known)


def is_finite(clamps: Clamps) -> Bool[Array, ""]:
    """Whether every value that is used is finite. An unknown one may be NaN."""
    used_bottom = {
        name: jnp.where(clamps.known.get(name, True), values, 0)
        for name, values in clamps.bottom.items()
    }
    arrays = jax.tree.leaves((used_bottom, clamps.top, clamps.start))
    return jnp.array([jnp.isfinite(array).all() for array in arrays]).all()


def data_fault(finite: Bool[Array, ""]) -> Fault:
    """The fault of data that `is_finite` has rejected."""
    remedy = "Remove those samples, or mark missing values of the bottom with known=...."
    return Fault(~finite, "The data hold NaN or infinity, or are masked", remedy, error=InputError)


def _check_can_be_clamped(model: Any) -> None:
    if not isinstance(model, Hierarchy):
        raise InputError(f"Expected a Hierarchy, not a {type(model).__name__}.")
    if type(model).vector_field is not Hierarchy.vector_field:
        raise InputError(
            f"{type(model).__name__} has a vector_field of its own, which cannot be clamped. "
            "Put the change in its free_energy, or in a layer's vector_field."
        )
    for name, layer in model.parts.items():
        if sigma_input(name, layer) is not None:
            raise InputError(
                f"The sigma of {name} is an input, and clamped data have no time. Give it a "
                "number, or use simulate."
            )
        if layer.has_dynamics:
            raise InputError(
                f"{name} has dynamics, a belief about motion, and clamped data have none. Use "
                "simulate, with model.adapting(...) to learn."
            )
    if not rests_as_its_values_do(model.parts):
        raise InputError(
            "Relaxation compares only values. From order 3 on, derivatives move the point of rest "
            "too, unless all layers have one order and smoothness, and any priors are Gaussian. "
            "Pass model.massless(), or use simulate."
        )


def _by_name(
    argument: Argument, data: Data | None, shapes: Mapping[str, Shape]
) -> dict[str, _Given]:
    """The arrays in one argument, by the name of their layer or input, whose `shapes` are given."""
    if data is None:
        return {}

    if not isinstance(data, Mapping):
        # A bare array is for the last layer, or for the only input.
        if argument != "top" and len(shapes) != 1:
            raise InputError(f"{argument} must be a dictionary, with keys among {list(shapes)}.")
        name = list(shapes)[-1]
        return {name: _checked(argument, argument, data, shapes[name])}

    arrays = {}
    for name, value in data.items():
        if name not in shapes:
            raise unknown("layer" if argument in ("top", "start") else "input", name, shapes)
        arrays[name] = _checked(argument, f"{argument}[{name!r}]", value, shapes[name])
    return arrays


def _checked(argument: Argument, label: str, value: Any, shape: Shape) -> _Given:
    """A value as an array, which must be one sample of this shape or a batch of them."""
    array = as_numbers(value, label, gaps=argument == "bottom")
    if argument == "known" and array.dtype != bool:
        raise InputError(f"known must hold True and False, not {array.dtype}.")

    is_sample_or_batch = shape in (array.shape, array.shape[1:])
    is_number_for_all_units = argument == "top" and array.ndim == 0
    if not (is_sample_or_batch or is_number_for_all_units):
        raise InputError(
            f"{label} has shape {array.shape}, but the model needs {shape} for one sample, "
            "or a batch of those along a first axis."
        )
    return _Given(array, shape, label)


def _sample_count(arrays: Sequence[_Given]) -> int | None:
    """The length of the batch axis, or None if no array has one."""
    counts = {x.label: len(x.array) for x in arrays if x.has_batch_axis}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        found = ", ".join(f"{label} has {count}" for label, count in counts.items())
        raise InputError(f"Give equally many samples of each kind, and at least one: {found}.")
    return next(iter(counts.values()), None)


def _broadcast(arrays: Mapping[str, _Given], count: int) -> dict[str, Any]:
    """Each array as a batch of `count` samples."""
    batches = {}
    for name, given in arrays.items():
        array = given.array
        shape = (count, *given.sample_shape)
        if array.shape != shape:
            # NumPy's arrays stay NumPy's, so that a large data set is not copied into JAX.
            array = array.__array_namespace__().broadcast_to(array, shape)
        batches[name] = array
    return batches


def _starts_of_free_layers(model: Hierarchy, clamps: Clamps) -> dict[str, Any]:
    """The given starts, without those of clamped layers."""
    starts = {name: state for name, state in clamps.start.items() if name not in clamps.top}
    if clamps.bottom or clamps.top or starts:
        return starts

    # With priors alone there are no data, and `vmap` needs an array to count the samples by.
    # This is where the last layer would start anyway.
    name, layer = list(model.parts.items())[-1]
    return {name: jnp.zeros((1, *layer.size)) + prior_mean(layer)}
