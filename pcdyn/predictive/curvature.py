"""The curvature of the free energy along each unit, which sets the unit's damping ratio."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.predictive.layers import Units

States = Mapping[str, Units]


def curvature(
    forces: Callable[[States], States], states: States, name: str, coupled: bool
) -> Units:
    """k = ∂²F/∂u² for each unit of the layer `name`, without forming the Hessian.

    One product with it serves all units, unless they are `coupled` by what they predict.
    """
    state = states[name]
    _, restoring = jax.linearize(lambda u: -forces({**states, name: u})[name], state)
    if not coupled:
        return restoring(jnp.ones_like(state))

    def along(unit: Array) -> Array:
        return restoring(jax.nn.one_hot(unit, state.size).reshape(state.shape)).ravel()[unit]

    return jax.lax.map(along, jnp.arange(state.size), batch_size=64).reshape(state.shape)
