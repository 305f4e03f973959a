"""Telling users' code from that of libraries, which never changes while a program runs."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

_LIBRARIES = {"builtins", "collections", "diffrax", "equinox", "functools", "jax", "optax", "pcdyn"}


def is_from_library(thing: Any) -> bool:
    """Whether pcdyn, or a library that it stands on, defines this class or function."""
    module = getattr(thing, "__module__", None) or ""
    return module.partition(".")[0] in _LIBRARIES


def own_code(tree: Any) -> tuple[Any, ...]:
    """The classes and functions in a pytree that are not a library's."""
    leaves, structure = jax.tree.flatten(tree)
    return _own_code(structure, *filter(callable, leaves))


@functools.lru_cache(1024)
def _own_code(*roots: Any) -> tuple[Any, ...]:
    pending = list(roots)
    seen = {}  # Holding each thing keeps its id from being used again.
    own = []
    while pending:
        thing = pending.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, jax.tree_util.PyTreeDef):
            pending += thing.children()
            pending += filter(callable, jax.tree.leaves(thing.node_data()))
        elif not is_from_library(thing):
            own.append(thing)
        else:
            # A library's function may wrap a user's, as an optimiser does its schedule, or hold a
            # user's array, as `partial(jnp.dot, weights)` does.
            held = jax.tree.leaves(_held_by(thing), is_leaf=callable)
            pending += filter(callable, held)
            if any(isinstance(item, np.ndarray) for item in held):
                own.append(thing)
    return tuple(own)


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
