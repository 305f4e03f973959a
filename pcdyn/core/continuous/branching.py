"""Branches that stay branches under `vmap`, which would otherwise do the work of both sides."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool


@jax.custom_batching.custom_vmap
def in_any_member(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The flag or, under `vmap`, whether any member has it."""
    return flag


@in_any_member.def_vmap
def _over_members(size: int, is_batched: Any, flags: Bool[Array, " members"]) -> tuple[Array, bool]:
    return in_any_member(flags.any()), False


def only_if(is_needed: Bool[Array, ""], work: Callable[[], Any], otherwise: Any) -> Any:
    """The result of `work` where it is needed. It is not done unless some member needs it."""

    def each_its_own() -> Any:
        return jax.tree.map(lambda a, b: jnp.where(is_needed, a, b), work(), otherwise)

    return jax.lax.cond(in_any_member(is_needed), each_its_own, lambda: otherwise)
