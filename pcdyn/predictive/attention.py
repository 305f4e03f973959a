"""A layer's sigma as an input, so that the precision of its errors can change during a run."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput, as_input
from pcdyn.core.parameters import Domain, as_floats

if TYPE_CHECKING:
    from pcdyn.predictive.layers import AbstractLayer


class InputName(eqx.Module):
    """The name of one of a model's inputs. As bare text it would be a leaf, which JAX refuses."""

    name: str = eqx.field(static=True)

    def __repr__(self) -> str:
        return repr(self.name)


def sigma_parameter() -> Any:
    """Declare a layer's sigma: numbers above 0, an input, or the name of one."""
    metadata = {"domain": Domain(0, strict=True)}
    return eqx.field(converter=_as_sigma, default=1.0, metadata=metadata)


def _as_sigma(sigma: Any) -> Any:
    if isinstance(sigma, InputName):
        return sigma
    if isinstance(sigma, str):
        if not sigma.isidentifier():
            raise InputError(f"sigma must be a number, an input or an input's name, not {sigma!r}.")
        return InputName(sigma)
    return as_input(sigma) if callable(sigma) else as_floats(sigma)


def sigma_input(name: str, layer: "AbstractLayer") -> str | None:
    """The name under which a layer's sigma is among the inputs, or None if it is a parameter."""
    if isinstance(layer.sigma, InputName):
        return layer.sigma.name
    if isinstance(layer.sigma, AbstractInput):
        return f"{name}.sigma"
    return None


def own_sigmas(layers: Mapping[str, "AbstractLayer"]) -> dict[str, AbstractInput]:
    """The inputs that layers hold as their sigmas, by path."""
    inputs = {}
    for name, layer in layers.items():
        sigma = layer.sigma
        if not isinstance(sigma, AbstractInput):
            continue
        path = f"{name}.sigma"
        inputs[path] = sigma.aimed(path, sigma_shape([layer])) if sigma.is_random else sigma
    return inputs


def sigma_shape(layers: Iterable["AbstractLayer"]) -> tuple[int, ...]:
    """The shape of a sigma for these layers: that of their predictions, if all have the same."""
    shapes = {shape for layer in layers for shape in layer.prediction_shapes()}
    return shapes.pop() if len(shapes) == 1 else ()


def sigma_value(name: str, layer: "AbstractLayer", inputs: Mapping[str, Array]) -> Array | None:
    """The value of a layer's sigma among those of the inputs, or None if it is a parameter."""
    key = sigma_input(name, layer)
    if key is None:
        return None
    if key not in inputs:
        raise InputError(
            f"The sigma of {name} is an input, but its value was not given, as happens inside a "
            f"model of your own. Join the two with a System, or put {key!r} in the drive."
        )
    return jnp.asarray(inputs[key], float)


def with_sigma(name: str, layer: "AbstractLayer", inputs: Mapping[str, Array]) -> "AbstractLayer":
    """The layer with a sigma that is a plain array, given the values of the inputs."""
    sigma = sigma_value(name, layer, inputs)
    if sigma is None:
        return layer
    layer.check_sigma_shape(sigma.shape)
    # F has only σ², so a run would go on with a negative σ. NaN stops it, and `sigma_faults` says
    # why.
    return eqx.tree_at(lambda layer: layer.sigma, layer, jnp.where(sigma > 0, sigma, jnp.nan))


def sigma_faults(name: str, layer: "AbstractLayer", inputs: Mapping[str, Array]) -> list[Fault]:
    """Whether a sigma that is an input has left its domain."""
    sigma = sigma_value(name, layer, inputs)
    if sigma is None:
        return []
    cause = f"The sigma of {name} must be above 0 at all times"
    remedy = f"Give the input {sigma_input(name, layer)} a baseline or an offset above 0."
    return [Fault(sigma <= 0, cause, remedy, "it reaches {:g}", (sigma.min(),), InputError)]
