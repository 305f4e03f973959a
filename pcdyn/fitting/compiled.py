"""Compiled functions that a search can call thousands of times at little cost."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax

# So many compiled functions are kept. Each structure of a model and its input needs a few.
_MAX_KEPT = 128


class Compiled:
    """``function(*fixed, *arrays)`` under `jax.jit`, as a function of the arrays alone.

    `equinox.filter_jit` takes a model apart at every call, which costs more than a small model's
    evaluation. Here that is done once. All instances with the same function and the same structure
    share compiled code.

    Args:
        function: One defined at the top of a module.
        *fixed: Any pytrees. What is not an array in them is static, and must be hashable.
    """

    def __init__(self, function: Callable[..., Any], *fixed: Any) -> None:
        leaves, structure = jax.tree.flatten(fixed)
        self._function = function
        self._fixed = fixed
        self._arrays, statics = eqx.partition(leaves, eqx.is_array)
        # 1, 1.0 and True are equal, but may trace differently.
        kinds = tuple(map(type, statics))
        self._jitted = _jitted(function, structure, tuple(statics), kinds)

    def __call__(self, *arrays: Any) -> Any:
        return self._jitted(self._arrays, *arrays)

    def shapes(self, *arrays: Any) -> Any:
        """The result's shapes. This traces the function, and a later call reuses that trace."""
        return self._jitted.eval_shape(self._arrays, *arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function, *self._fixed)


@functools.lru_cache(_MAX_KEPT)
def _jitted(
    function: Callable[..., Any], structure: Any, statics: tuple[Any, ...], _: Hashable
) -> Any:
    def call(fixed_arrays: list[Any], *arrays: Any) -> Any:
        leaves = eqx.combine(fixed_arrays, list(statics))
        return function(*jax.tree.unflatten(structure, leaves), *arrays)

    return jax.jit(call)
