"""Dotted paths, such as "u1.mass", which name parameters, state variables and recordings."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax

from pcdyn.core.errors import InputError, unknown

# Fields that only group named things, so that users write "u1.mass" and not "parts.u1.mass".
_GROUPING_FIELDS = {jax.tree_util.GetAttrKey(name) for name in ("parts", "flow", "held")}


def path_of(keys: Iterable[Any]) -> str:
    """The dotted form of a JAX key path."""
    shown = tuple(key for key in keys if key not in _GROUPING_FIELDS)
    return jax.tree_util.keystr(shown, simple=True, separator=".")


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """Every leaf of a pytree under its dotted path."""
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def listed(patterns: Any) -> list[Any]:
    """One pattern or several, as a list."""
    if isinstance(patterns, Mapping):
        raise InputError(
            f"Expected a list of paths, but got a dictionary, whose values would be ignored. "
            f"Give the paths alone: {list(patterns)[:4]}."
        )
    are_several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    return list(patterns) if are_several else [patterns]


def select(patterns: str | Iterable[str], known: Iterable[str], kind: str) -> list[str]:
    """The paths that match any of `patterns`, where `*` is a wildcard. Each must match one.

    `kind` is what an error calls a path, such as "parameter".
    """
    known = list(known)
    chosen = []
    for pattern in listed(patterns):
        if not isinstance(pattern, str):
            raise InputError(f'A {kind} is named by a string like "u1.state", not {pattern!r}.')
        matches = [path for path in known if fnmatchcase(path, pattern)]
        if not matches:
            raise unknown(kind, pattern, known)
        chosen += matches
    return list(dict.fromkeys(chosen))  # Each once, in the order of the patterns.
