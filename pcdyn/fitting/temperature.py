"""Fitting models with noise of their own, whose path in the data is not known."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax

from pcdyn.core.errors import InputError
from pcdyn.core.model import AbstractModel
from pcdyn.core.paths import path_of
from pcdyn.predictive.layers import AbstractLayer


def check_noise(model: Any, free_paths: Iterable[str], has_seed: bool) -> None:
    """Refuse to fit the size of a model's noise, or a model whose noise cannot be left out."""
    temperatures = {
        f"{path_of(keys)}.temperature"
        for keys, node in jax.tree.leaves_with_path(model, is_leaf=_is_layer)
        if _is_layer(node)
    }
    for path in free_paths:
        if path in temperatures:
            raise InputError(
                f"{path} cannot be fitted: a simulated path of noise is not the one in the data, "
                "so least squares would always take it to 0. Leave it out. To estimate it, "
                "compare the residuals' spectrum with pcdyn.predicted_spectrum."
            )
    if isinstance(model, AbstractModel) and not has_seed and without_noise(model).is_stochastic:
        raise InputError(
            f"This {type(model).__name__} has a diffusion, and a simulated path of its noise is "
            "not the one in the data. Fit a model without it. If the data were simulated in "
            "float64, give their seed and dt."
        )


def without_noise(model: Any) -> Any:
    """The model with no temperature in any layer."""

    def cooled(node: Any) -> Any:
        if not _is_layer(node) or node.temperature is None:
            return node
        return eqx.tree_at(lambda layer: layer.temperature, node, None)

    return jax.tree.map(cooled, model, is_leaf=_is_layer)


def _is_layer(node: Any) -> bool:
    return isinstance(node, AbstractLayer)
