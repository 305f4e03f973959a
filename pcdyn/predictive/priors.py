"""Energies on a layer's own state. Any other module or function of the state serves too."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn.core.parameters import Component, Numbers, parameter


class Gaussian(Component):
    """The prior (u − mean)² / (2 sigma²) on each unit, which pulls it towards `mean`."""

    mean: Float[Numbers, "*#units"] = parameter(0.0)
    sigma: Float[Numbers, "*#units"] = parameter(1.0, above=0)

    def __call__(self, state: Float[Array, "*units"]) -> Float[Array, "*units"]:
        return (state - self.mean) ** 2 / (2 * self.sigma**2)


class Cauchy(Component):
    """The prior log(1 + u² / scale²) on each unit, which keeps most near 0 and lets a few grow."""

    scale: Float[Numbers, "*#units"] = parameter(1.0, above=0)

    def __call__(self, state: Float[Array, "*units"]) -> Float[Array, "*units"]:
        return jnp.log1p((state / self.scale) ** 2)
