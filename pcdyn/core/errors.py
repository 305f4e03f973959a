"""The two errors that pcdyn raises, and helpers that word them."""

import difflib
import importlib
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """An argument or a file cannot be used. The message gives the cause and the remedy."""


class SimulationError(RuntimeError):
    """A run failed or became unstable. The message gives the cause and the remedy."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest match or the choices."""
    known = list(known)
    if close := difflib.get_close_matches(str(name), known, n=1):
        hint = f"Did you mean {close[0]!r}?"
    elif known:
        hint = f"Choose from {', '.join(known[:20])}{', …' if len(known) > 20 else '.'}"
    else:
        hint = "There are none."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def returned_dict(method: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Call a method that users write, which must return values by name."""
    values = method(*args)
    if not isinstance(values, Mapping):
        raise InputError(
            f"{method.__name__} must return a dictionary of values by name, "
            f"but gave {'None' if values is None else 'a bare value'}."
        )
    return dict(values)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {module}, which is not installed. "
            f'In pcdyn\'s source folder, run: pip install ".[{extra}]"'
        ) from error
