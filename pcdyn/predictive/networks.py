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

MAX_WEIGHTS = 500_000_000
_NAMED = {name: getattr(jax.nn, name) for name in ("relu", "tanh", "gelu", "silu", "identity")}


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
        function = _NAMED[self.activation] if isinstance(self.activation, str) else self.activation
        rate = state if function is None else function(state)
        return rate @ self.weight + self.bias

    def check(self) -> None:
        if self.weight.ndim != 2 or self.bias.shape != self.weight.shape[1:]:
            raise InputError(
                "Dense takes a weight [units, below] and a bias [below], but got shapes "
                f"{self.weight.shape} and {self.bias.shape}."
            )
        if isinstance(self.activation, str):
            if self.activation not in _NAMED:
                raise unknown("activation", self.activation, _NAMED)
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
        activation: Applied to every state but the top layer's. None gives a linear network.
        seed: Seeds the weights.

    Example:
        >>> classifier = dense_hierarchy([784, 300, 300, 10], jax.nn.relu)
    """
    if np.ndim(sizes) != 1 or len(sizes) < 2:
        raise InputError(f"sizes must list at least the top and the bottom width, not {sizes!r}.")
    widths = [as_count(size, "Each size") for size in sizes]
    if (count := sum(a * b for a, b in itertools.pairwise(widths))) > MAX_WEIGHTS:
        raise InputError(
            f"These sizes need {count:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "Use narrower layers."
        )
    random = np.random.default_rng(seed)
    layers = []
    for units, below in itertools.pairwise(widths):
        weight = _orthogonal(units, below, random)
        predict = Dense(
            as_floats(weight), as_floats(np.zeros(below)), activation if layers else None
        )
        layers.append(Massive(mass=as_floats(1), size=units, predict=predict))
    return Hierarchy(**{f"u{level}": layer for level, layer in enumerate(layers[::-1], start=1)})


def _orthogonal(rows: int, columns: int, random: np.random.Generator) -> np.ndarray:
    # JAX's initialiser would compile a QR decomposition for each shape.
    q, r = np.linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T
