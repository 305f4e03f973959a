"""The two errors that pcdyn raises, and helpers that word them."""

import difflib
import importlib
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, LiteralString, Self


class InputError(ValueError):
    """An argument or a file cannot be used. The message gives the cause and the remedy."""


class SimulationError(RuntimeError):
    """A run failed or became unstable. The message gives the cause and the remedy."""


class Message(str):
    """Text that names arguments, as `sweep=` or `time_unit="ms"`, in a template for `str.format`.

    The command line rewords the template. All that may come from a user goes in the values.
    """

    template: str
    values: tuple[Any, ...]

    def __new__(cls, template: LiteralString, *values: Any) -> Self:
        self = super().__new__(cls, template.format(*values))
        self.template, self.values = template, values
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.template, *self.values


def option_error(template: LiteralString, *values: Any) -> InputError:
    """The error for input that another choice of arguments can put right. See `Message`."""
    return InputError(Message(template, *values))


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
