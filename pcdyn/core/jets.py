"""Signals that carry their time derivatives, for models that read those."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from pcdyn.core.errors import InputError

T = TypeVar("T")


class Jet(NamedTuple):
    """A signal at one moment: its value, and then its first, second, … time derivatives."""

    terms: tuple[Array, ...]


def is_jet(node: object) -> bool:
    """Whether a node of a pytree is a `Jet`."""
    return isinstance(node, Jet)


def values_of(tree: PyTree) -> PyTree:
    """The tree with each `Jet` replaced by its value."""
    return jax.tree.map(lambda x: x.terms[0] if is_jet(x) else x, tree, is_leaf=is_jet)


def held_still(tree: PyTree) -> PyTree:
    """The tree with 0 for every derivative of each `Jet`."""

    def still(jet: Jet) -> Jet:
        value, *derivatives = jet.terms
        return Jet((value, *map(jnp.zeros_like, derivatives)))

    return jax.tree.map(lambda x: still(x) if is_jet(x) else x, tree, is_leaf=is_jet)


def terms_of(signal: Jet | Array, order: int, name: str) -> tuple[Array, ...]:
    """The first `order` terms of the input of this name. A plain value has only one."""
    terms = signal.terms if isinstance(signal, Jet) else (signal,)
    if len(terms) < order:
        raise InputError(
            f"This model reads the time derivatives of {name}, but was given only its value, as "
            "happens inside a model of your own. Join the two with a System."
        )
    return terms[:order]


def derivative_along(function: Callable[[Any], T], motion: Sequence[PyTree[Array]]) -> T:
    """A time derivative of ``function(x(t))``, by the chain rule.

    `motion` is x and its first k derivatives, and the result is the k-th derivative.
    """
    if len(motion) == 1:
        return function(motion[0])

    def one_lower(motion: list[Any]) -> T:
        return derivative_along(function, motion)

    # Each term of the motion changes at the rate of the next.
    _, derivative = jax.jvp(one_lower, (list(motion[:-1]),), (list(motion[1:]),))
    return derivative
