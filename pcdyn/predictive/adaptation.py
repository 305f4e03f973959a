"""Parameters that descend the free energy during a run."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.errors import InputError
from pcdyn.core.parameters import Component, Numbers, parameter, parameters
from pcdyn.core.paths import path_of, select
from pcdyn.predictive.coordinates import error_counts
from pcdyn.predictive.layers import AbstractLayer, broadcasts_to
from pcdyn.predictive.priors import Cauchy, Gaussian

T = TypeVar("T")

# The fields of a layer that F depends on. The others only shape its motion.
_FIELDS_IN_ENERGY = ("predict", "sigma", "prior", "dynamics", "dynamics_sigma")


class Adaptation(Component):
    """One parameter's motion: θ̇ = −rate ∂F/∂θ, with `rate` per unit of the model's time."""

    rate: Float[Numbers, "..."] = parameter(at_least=0)


def adaptations(layers: Mapping[str, AbstractLayer], rates: Any) -> dict[str, Adaptation]:
    """An `Adaptation` for each parameter of F that a pattern matches."""
    if not isinstance(rates, Mapping):
        raise InputError('Give rates by path, such as {"u1.predict.*": 0.01, "*.sigma": 0.001}.')

    known = parameters(layers)
    chosen = {}
    for pattern, rate in rates.items():
        for path in _paths_in_energy(pattern, known):
            adaptation = Adaptation(rate)
            shape = known[path].shape
            if not broadcasts_to(adaptation.rate.shape, shape):
                raise InputError(f"{path} takes one rate, or an array of shape {shape}.")
            chosen[path] = adaptation
    return chosen


def with_values(tree: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """A model or a layer with some parameters replaced. Unlike `replace`, this checks nothing.

    Args:
        tree: The model or the layer.
        values: New values by path. Those for which the tree has no parameter are ignored.
        prefix: What the paths in `values` have in front of the tree's own, such as "u1.".
    """
    if not values:
        return tree

    def new_or_old(keys: tuple[Any, ...], old: Any) -> Any:
        return values.get(prefix + path_of(keys), old)

    return jax.tree.map_with_path(new_or_old, tree)


def log_normalisers(layers: Mapping[str, AbstractLayer], paths: Iterable[str]) -> Float[Array, ""]:
    """The terms log σ of the widths among `paths`, without which those would grow without end."""
    total = jnp.zeros(())
    for path in paths:
        name, _, field = path.partition(".")
        layer: Any = layers[name]
        # Each term of an error in generalised coordinates counts as an error of its own.
        state_shapes = [layer.size] * layer.term_count
        if field == "sigma":
            counts = error_counts(layers)[name].values()
            for shape, count in zip(layer.prediction_shapes(), counts, strict=True):
                total += _summed_log(layer.sigma, [shape] * count)
        elif field == "dynamics_sigma":
            total += _summed_log(layer.dynamics_sigma, state_shapes)
        elif field == "prior.sigma" and isinstance(layer.prior, Gaussian):
            total += _summed_log(layer.prior.sigma, state_shapes)
        elif field == "prior.scale" and isinstance(layer.prior, Cauchy):
            total += _summed_log(layer.prior.scale, [layer.size])
    return total


def _paths_in_energy(pattern: str, known: Iterable[str]) -> list[str]:
    """The parameters of F that a pattern matches. There must be at least one."""
    matches = select([pattern], known, "parameter")
    paths = [path for path in matches if _can_adapt(path)]
    if not paths:
        _, field, *_ = matches[0].split(".")
        if field == "sigma":
            raise InputError(
                f"{matches[0]} belongs to a sigma that is an input, so it cannot adapt. Give that "
                "layer a number for its sigma."
            )
        if field == "smoothness":
            raise InputError(f"{matches[0]} cannot adapt. Predictions, sigmas and priors can.")
        raise InputError(
            f"{matches[0]} is not in the free energy, so it cannot descend it. "
            "Predictions, sigmas and priors can."
        )
    return paths


def _can_adapt(path: str) -> bool:
    _, field, *inner = path.split(".")
    is_inside_an_input = field == "sigma" and bool(inner)
    return field in _FIELDS_IN_ENERGY and not is_inside_an_input


def _summed_log(width: Numbers, shapes: Iterable[tuple[int, ...]]) -> Float[Array, ""] | int:
    """log(width), counted once for each value of arrays of these shapes."""
    # The root leaves no derivative below 0, so a run cannot step through the pole at 0.
    log_width = 2 * jnp.log(jnp.sqrt(width))
    return sum(jnp.sum(jnp.broadcast_to(log_width, shape)) for shape in shapes)
