"""Arrays whose first row is a value, and whose other rows are its derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

WithTangents = Inexact[np.ndarray, "rows ..."]


def with_tangents(
    function: Callable[[Array], Array], values: Float[Array, " values"]
) -> Float[Array, "rows ..."]:
    """A function's result, and then its derivative by each value."""

    def along(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(function, (values,), (direction,))

    directions = jnp.eye(values.size, dtype=values.dtype)
    result, tangents = jax.vmap(along, out_axes=(None, 0))(directions)
    return jnp.concatenate([result[None], tangents])


def product(
    left: WithTangents, right: WithTangents, multiply: Callable[..., np.ndarray] = np.multiply
) -> WithTangents:
    """The product rule, for any bilinear function that broadcasts over the first axis."""
    result = multiply(left, right[:1])
    result[1:] += multiply(left[:1], right[1:])
    return result


def power(base: WithTangents, exponent: int) -> WithTangents:
    """A whole power of numbers that are not 0."""
    value = base[:1] ** exponent
    return np.concatenate([value, base[1:] * (exponent * value / base[:1])])
