"""Dense predictions, and hierarchies made of them."""

import itertools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.parameters import Component, Numbers, as_floats, parameter
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import Massive

Activation = Callable[[Array], Array] | str

# 2 GB in float32. A larger request is refused before it can exhaust the memory.
MAX_WEIGHTS = 500_000_000

_ACTIVATIONS = {
    name: getattr(jax.nn, name) for name in ("relu", "tanh", "gelu", "silu", "identity")
}


class Dense(Component):
    """The prediction g(u) = activation(u) @ weight + bias.

    Args:
        weight: A matrix, [units, below].
        bias: One number for each predicted value.
        activation: An elementwise function of the state, or one of "relu", "tanh", "gelu", "silu"
            and "identity". A name can always be pickled. By default, none.
    """

    weight: Float[Numbers, "units below"] = parameter()
    bias: Float[Numbers, " below"] = parameter()
    activation: Activation | None = eqx.field(static=True, default=None)

    def __call__(self, state: Float[Array, " units"]) -> Float[Array, " below"]:
        if self.activation is None:
            rate = state
        elif isinstance(self.activation, str):
            rate = _ACTIVATIONS[self.activation](state)
        else:
            rate = self.activation(state)
        return rate @ self.weight + self.bias

    def check(self) -> None:
        if self.weight.ndim != 2 or self.bias.shape != self.weight.shape[1:]:
            raise InputError(
                "Dense takes a weight [units, below] and a bias [below], but got shapes "
                f"{self.weight.shape} and {self.bias.shape}."
            )
        if isinstance(self.activation, str):
            if self.activation not in _ACTIVATIONS:
                raise unknown("activation", self.activation, _ACTIVATIONS)
        elif not (self.activation is None or callable(self.activation)):
            raise InputError(
                f"activation must be a function such as jax.nn.tanh, not {self.activation!r}."
            )


def dense_hierarchy(
    sizes: Sequence[int], activation: Activation | None, *, seed: int = 0
) -> Hierarchy:
    """A stack of massive layers with `Dense` predictions, orthogonal weights and no bias.

    The layers are named u1, u2, … from the bottom up. Each has mass, friction and sigma 1.

    Args:
        sizes: The widths from the top down, as predictions flow. The last is the bottom's.
        activation: Applied to every state but the top layer's, which is where a classifier is
            given its data. None gives a linear network.
        seed: Seeds the weights.

    Example:
        >>> classifier = dense_hierarchy([784, 300, 300, 10], jax.nn.relu)
    """
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise InputError(f"sizes must list at least the top and the bottom width, not {sizes!r}.")
    widths = [as_count(size, "Each size") for size in sizes]
    shapes = list(itertools.pairwise(widths))

    count = sum(units * below for units, below in shapes)
    if count > MAX_WEIGHTS:
        raise InputError(
            f"These sizes need {count:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "Use narrower layers."
        )

    random = np.random.default_rng(seed)
    from_the_top = []
    for depth, (units, below) in enumerate(shapes):
        weight = as_floats(_random_orthogonal(units, below, random))
        bias = as_floats(np.zeros(below))
        predict = Dense(weight, bias, None if depth == 0 else activation)
        from_the_top.append(Massive(mass=as_floats(1), size=units, predict=predict))

    layers = {f"u{number}": layer for number, layer in enumerate(reversed(from_the_top), start=1)}
    return Hierarchy(**layers)


def _random_orthogonal(rows: int, columns: int, random: np.random.Generator) -> np.ndarray:
    """A uniformly random matrix with orthonormal rows or columns, whichever are fewer."""
    # JAX's initialiser would compile a QR decomposition for each shape.
    tall = random.standard_normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(tall)
    # QR's convention for signs would otherwise bias the draw.
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T
