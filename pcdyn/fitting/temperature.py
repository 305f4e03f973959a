"""Fitting models with noise of their own, whose path in the data is not known."""

from typing import Any

import equinox as eqx
import jax

from pcdyn.core.errors import InputError
from pcdyn.core.model import AbstractModel
from pcdyn.core.paths import path_of
from pcdyn.predictive.layers import AbstractLayer


def temperatures(model: Any) -> dict[str, Any]:
    """That of each layer that has one, by path."""
    return {
        f"{path_of(keys)}.temperature": node.temperature
        for keys, node in jax.tree.leaves_with_path(model, is_leaf=_is_layer)
        if _is_layer(node) and node.temperature is not None
    }


def check_noise(model: Any, has_seed: bool) -> None:
    """Refuse a model whose noise cannot be left out of its response."""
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
