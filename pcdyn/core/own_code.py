"""Telling users' code from that of libraries, which never changes while a program runs."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

_LIBRARIES = {"builtins", "collections", "diffrax", "equinox", "functools", "jax", "optax", "pcdyn"}


def is_from_library(code: Any) -> bool:
    """Whether pcdyn, or a library that it stands on, defines this class or function."""
    module = getattr(code, "__module__", None) or ""
    return module.partition(".")[0] in _LIBRARIES


def own_code(tree: Any) -> tuple[Any, ...]:
    """The classes and functions in a pytree that are not a library's."""
    leaves, structure = jax.tree.flatten(tree)
    return _search(structure, *filter(callable, leaves))


@functools.lru_cache(1024)  # Every call of `simulate` asks, mostly about the same structure.
def _search(*roots: Any) -> tuple[Any, ...]:
    """The users' code that can be reached from these structures of pytrees and these callables."""
    pending = list(roots)
    seen = {}  # Holding each item keeps its id from being used again.
    found = []
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item

        if isinstance(item, jax.tree_util.PyTreeDef):
            pending += item.children()
            # A node's data are its class and its static fields.
            pending += filter(callable, jax.tree.leaves(item.node_data()))
        elif not is_from_library(item):
            found.append(item)
        else:
            # A library's function may wrap a user's, as an optimiser does its schedule, or hold a
            # user's array, as `partial(jnp.dot, weights)` does.
            held = jax.tree.leaves(_held_by(item), is_leaf=callable)
            pending += filter(callable, held)
            if any(isinstance(value, np.ndarray) for value in held):
                found.append(item)
    return tuple(found)


def _held_by(function: Any) -> list[Any]:
    """What a partial has bound, a closure has captured, or a callable object keeps."""
    if isinstance(function, type):
        return []
    if isinstance(function, functools.partial):
        return [function.func, function.args, function.keywords]
    held = list(getattr(function, "__dict__", {}).values())
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The variable may never have been assigned.
            held.append(cell.cell_contents)
    return held
