"""Arithmetic on pytrees of arrays, such as the states of all layers, as if each were one vector."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree

Scalar = Float[Array, ""]
Tree = TypeVar("Tree")


def float_info() -> Any:
    """The limits of JAX's default float type."""
    return jnp.finfo(jnp.result_type(float))


def zeros_like(tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, tree)


def subtract(first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.subtract, first, second)


def add_scaled(base: Tree, scale: Scalar, change: Tree) -> Tree:
    """base + scale × change."""
    return jax.tree.map(lambda x, dx: x + scale * dx, base, change)


def dot(first: Tree, second: Tree) -> Scalar:
    """The inner product."""
    products = jax.tree.map(jnp.multiply, first, second)
    return jnp.asarray(optax.tree.sum(products), float)


def norm(tree: PyTree[Array]) -> Scalar:
    """The Euclidean length, as a measurement that takes no part in derivatives."""
    tree = jax.lax.stop_gradient(tree)
    return jnp.sqrt(dot(tree, tree))


def safe_divide(
    numerator: Scalar, denominator: Scalar, where: Bool[Array, ""], otherwise: float = 0.0
) -> Scalar:
    """The quotient where a condition holds. Elsewhere, no NaN enters it or its derivative."""
    return jnp.where(where, numerator / jnp.where(where, denominator, 1), otherwise)
