"""The energy of the errors about a hierarchy's inputs: squared errors, or cross-entropies."""

from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.faults import is_traced
from pcdyn.predictive import wiring
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.inference.clamping import Clamps
from pcdyn.predictive.layers import AbstractLayer
from pcdyn.predictive.wrappers import CategoricalLayer

Loss = Literal["squared_error", "cross_entropy"]

# How far from 1 a sample's probabilities may sum, to allow for rounding.
_SUM_TOLERANCE = 1e-3


def with_loss(model: Hierarchy, loss: Loss, clamps: Clamps) -> Hierarchy:
    """The model with the energy that `loss` names on its inputs. Unsuitable data are refused."""
    if loss not in get_args(Loss):
        raise unknown("loss", loss, get_args(Loss))
    if loss == "squared_error":
        _check_free_inputs(model, clamps)
        return model

    categorical = _categorical_layers(model, clamps)
    for data in clamps.bottom.values():
        _check_probabilities(data)
    return model.with_layers(categorical)


def _categorical_layers(model: Hierarchy, clamps: Clamps) -> dict[str, CategoricalLayer]:
    """A wrapper for each layer that predicts an input."""
    input_shapes = wiring.input_shapes(model.parts)
    categorical = {}
    for name, below in model.below.items():
        inputs = [level for level in below if level in input_shapes]
        if not inputs:
            continue

        if len(below) > 1 or clamps.known or _has_one_class(input_shapes[inputs[0]]):
            raise InputError(
                f"For a cross-entropy, {name} must predict only one input, with two or more "
                "classes along its last axis, and known must be left out."
            )

        layer = model.parts[name]
        has_data = inputs[0] in clamps.bottom
        sigma = layer.sigma
        if not has_data and sigma.ndim > 0:
            # A sigma for each class is meant to weigh data. A free input follows its prediction and
            # should exert no force, which holds only if all classes have one precision: the mean.
            sigma = jnp.mean(sigma**-2, axis=-1, keepdims=True) ** -0.5
        categorical[name] = CategoricalLayer(layer, sigma, has_data)
    return categorical


def _has_one_class(shape: tuple[int, ...]) -> bool:
    return shape == () or shape[-1] == 1


def _check_probabilities(data: Any) -> None:
    if is_traced(data):
        return
    data = np.asarray(data)
    if data.min() < 0 or abs(data.sum(axis=-1) - 1).max() > _SUM_TOLERANCE:
        raise InputError(
            "For a cross-entropy, bottom must hold probabilities, such as one-hot rows."
        )


def _check_free_inputs(model: Hierarchy, clamps: Clamps) -> None:
    """Refuse a free input between layers of which one has an energy of its own.

    A free value rests at the weighted mean of its predictions only under squared errors.
    """
    for level in wiring.input_names(model.parts):
        predictors = [name for name, below in model.below.items() if level in below]
        if len(predictors) < 2 or clamps.is_fully_clamped(level):
            continue
        for name in predictors:
            kind = type(model.parts[name])
            if kind.energy is not AbstractLayer.energy or kind.term is not AbstractLayer.term:
                raise InputError(
                    f"{' and '.join(predictors)} predict {level}, and {name} has an energy of its "
                    f"own, so the free values of {level} have no known place of rest. Clamp all of "
                    f"it, or make it a layer: {level}=Massless(below=(), size=...)."
                )
