"""The simplest prediction that a layer can make. Any other equinox module serves too."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float

from pcdyn.core.errors import InputError
from pcdyn.core.parameters import Component, Numbers, as_floats, parameter

Prediction = Callable[[Float[Array, "*units"]], Any] | tuple[Any, ...]
"""g, or a tuple with a g for each level below."""


class Gain(Component):
    """The prediction g(u) = θ u, with one θ or one per unit. ``predict=θ`` builds it."""

    theta: Float[Numbers, "*#units"] = parameter(1.0)

    def __call__(self, state: Float[Array, "*units"]) -> Float[Array, "*units"]:
        return self.theta * state


def as_prediction(predict: Any) -> Prediction | None:
    """A layer's `predict`, with any number, or array with one per unit, wrapped as a `Gain`."""
    if predict is None or callable(predict):
        return predict
    # A sequence with a function in it has a prediction for each level. One of numbers is a gain.
    if isinstance(predict, list | tuple) and any(map(callable, predict)):
        return tuple(map(as_prediction, predict))
    if isinstance(predict, numbers.Real | list | tuple) or eqx.is_array(predict):
        return Gain(as_floats(predict))
    raise InputError(
        f"predict must be a gain, an equinox module or a function of the state, not {predict!r}."
    )


def linearised(function: Callable[[Any], Any], terms: Sequence[Any]) -> list[Any]:
    """A function's value and time derivatives from its argument's, with its curvature left out."""
    value, *derivatives = terms
    changes = [jax.jvp(function, (value,), (derivative,))[1] for derivative in derivatives]
    return [function(value), *changes]
