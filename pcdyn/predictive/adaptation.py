"""Parameters that descend the free energy during a run."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.errors import InputError
from pcdyn.core.parameters import Component, Numbers, parameter, parameters
from pcdyn.core.paths import path_of, select
from pcdyn.predictive.layers import AbstractLayer, broadcasts_to
from pcdyn.predictive.priors import Cauchy, Gaussian

T = TypeVar("T")


class Adaptation(Component):
    """One parameter's motion: θ̇ = −rate ∂F/∂θ."""

    rate: Float[Numbers, "..."] = parameter(at_least=0)


def adaptations(layers: Mapping[str, AbstractLayer], rates: Any) -> dict[str, Adaptation]:
    """An `Adaptation` for each parameter of F that a pattern matches."""
    if not isinstance(rates, Mapping):
        raise InputError('Give rates by path, such as {"u1.predict.*": 0.01, "*.sigma": 0.001}.')
    known = parameters(layers)
    in_energy = [path for path in known if path.split(".")[1] in ("predict", "sigma", "prior")]
    chosen = {}
    for pattern, rate in rates.items():
        matches = select([pattern], known, "parameter")
        if not (paths := [path for path in matches if path in in_energy]):
            raise InputError(
                f"{matches[0]} is not in the free energy, so it cannot descend it. "
                "Predictions, sigmas and priors can."
            )
        for path in paths:
            chosen[path] = Adaptation(rate)
            if not broadcasts_to(chosen[path].rate.shape, known[path].shape):
                raise InputError(
                    f"{path} takes one rate, or an array of shape {known[path].shape}."
                )
    return chosen


def having(tree: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """A model or a layer with those of these values that it has paths for. Nothing is checked."""
    if not values:
        return tree
    return jax.tree.map_with_path(lambda keys, x: values.get(prefix + path_of(keys), x), tree)


def log_scales(layers: Mapping[str, AbstractLayer], paths: Iterable[str]) -> Float[Array, ""]:
    """The terms log σ of the widths that adapt, without which they would grow without end."""
    total = jnp.zeros(())
    for path in paths:
        name, _, field = path.partition(".")
        layer = layers[name]
        if field == "sigma":
            shapes, width = layer.prediction_shapes(), layer.sigma
        elif field in ("prior.sigma", "prior.scale") and isinstance(layer.prior, Gaussian | Cauchy):
            shapes, width = [layer.size], getattr(layer.prior, field.removeprefix("prior."))
        else:
            continue
        # The root leaves no derivative below 0, so a run cannot step through the pole at 0.
        log = 2 * jnp.log(jnp.sqrt(width))
        total += sum(jnp.sum(jnp.broadcast_to(log, shape)) for shape in shapes)
    return total
