"""Surrogates: the slope that a threshold is given when a run is differentiated."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.errors import InputError
from pcdyn.core.isolation import isolated
from pcdyn.core.parameters import Component, Numbers, parameter, require_scalars


class AbstractSurrogate(Component):
    """The derivative of a spike by how far a neuron is above its threshold."""

    has_short_reach: ClassVar[bool] = False
    """Whether the slope is known to be 0 at all but the few cells that are near threshold."""

    def check(self) -> None:
        require_scalars(self)

    @abc.abstractmethod
    def __call__(self, excess: Float[Array, "..."]) -> Float[Array, "..."]:
        """The slope, in spikes per mV, at so many mV above the threshold."""


class Triangle(AbstractSurrogate):
    """A surrogate whose slope is 0 beyond `width` of the threshold (Bellec et al. 2018).

    At a distance x, the slope is scale · max(0, 1 − |x| / width) / width. A gradient then visits
    only the synapses of the cells that are so near.

    Args:
        width: Its reach on either side, in mV.
        scale: The area under it, in spikes. Below 1, it damps gradients through long runs.
    """

    width: Float[Numbers, ""] = parameter(above=0)
    scale: Float[Numbers, ""] = parameter(1.0, above=0)

    has_short_reach: ClassVar = True

    def __call__(self, excess: Float[Array, "..."]) -> Float[Array, "..."]:
        height = 1 - abs(excess) * (1 / self.width)
        return jnp.where(height > 0, height, 0) * (self.scale / self.width)


class FastSigmoid(AbstractSurrogate):
    """The slope of Zenke and Ganguli (2018), with an area of one spike. A number becomes one."""

    width: Float[Numbers, ""] = parameter(above=0)

    def __call__(self, excess: Float[Array, "..."]) -> Float[Array, "..."]:
        return 1 / (2 * self.width * (1 + abs(excess) * (1 / self.width)) ** 2)


class OwnSurrogate(AbstractSurrogate):
    """A user's function of one neuron's distance above its threshold, which gives the slope."""

    function: Callable[[Float[Array, ""]], Any]

    def __init__(self, function: Callable[[Float[Array, ""]], Any]) -> None:
        # JAX refuses a bare function as a leaf, so it is wrapped. A module is a pytree already.
        is_leaf = jax.tree_util.all_leaves([function])
        self.function = jax.tree_util.Partial(function) if is_leaf else function

    def check(self) -> None:
        """A function that is a module may have parameters of any shape."""

    def __call__(self, excess: Float[Array, "..."]) -> Float[Array, "..."]:
        # It gets one number at a time, so it may be the `jax.grad` of a smooth step.
        return jnp.vectorize(self._slope)(excess)

    def _slope(self, excess: Float[Array, ""]) -> Float[Array, ""]:
        slope = isolated(self.function)(excess)
        if not eqx.is_array_like(slope) or jnp.ndim(slope):
            raise InputError("A surrogate must return one slope for the one distance that it gets.")
        return jnp.asarray(slope, float)


def as_surrogate(given: Any) -> AbstractSurrogate | None:
    """The argument `surrogate` of `simulate`: a width, a surrogate, a function or None."""
    if given is None or isinstance(given, AbstractSurrogate):
        return given
    if isinstance(given, type):
        raise InputError(f"surrogate is a class. Call it, as in {given.__name__}(0.5).")
    if callable(given):
        return OwnSurrogate(given)
    if isinstance(given, bool | str):
        raise InputError(f"surrogate must be a width, a Triangle or a function, not {given!r}.")
    try:
        return FastSigmoid(given)
    except InputError as error:
        raise InputError(str(error).replace("FastSigmoid's width", "surrogate")) from None
