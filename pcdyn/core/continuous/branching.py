"""Branches that stay branches under `vmap`, which would otherwise do the work of both sides."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

T = TypeVar("T")


def only_if(is_needed: Bool[Array, ""], work: Callable[[], T], otherwise: T) -> T:
    """The result of `work` if it is needed, or else `otherwise`.

    Under `vmap`, the work is done for all members if any needs it, and for none otherwise.
    """

    def work_and_select() -> T:
        return where_tree(is_needed, work(), otherwise)

    return jax.lax.cond(_in_any_member(is_needed), work_and_select, lambda: otherwise)


def where_tree(condition: Bool[Array, ""], if_true: T, if_false: T) -> T:
    """`jnp.where` for each leaf of two trees that have one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


@jax.custom_batching.custom_vmap
def _in_any_member(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The flag or, under `vmap`, whether any member has it. The result is never batched."""
    return flag


@_in_any_member.def_vmap
def _over_members(
    size: int, is_batched: list[bool], flags: Bool[Array, " members"]
) -> tuple[Bool[Array, ""], bool]:
    # Calling the function again serves any further vmap around this one.
    return _in_any_member(flags.any()), False
