"""The two errors that pcdyn raises, and helpers that word them."""

import difflib
import importlib
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, LiteralString, Self

_MAX_CHOICES_SHOWN = 20


class InputError(ValueError):
    """An argument or a file cannot be used. The message gives the cause and the remedy."""


class SimulationError(RuntimeError):
    """A run failed or became unstable. The message gives the cause and the remedy."""


class Message(str):
    """An error's text that remembers the `str.format` template that it was made from.

    The template names Python's arguments, such as `sweep=`, and the command line rewrites those as
    its own flags. It never rewrites the values, so a user's text, such as a file name, goes there.
    """

    template: str
    values: tuple[Any, ...]

    def __new__(cls, template: LiteralString, *values: Any) -> Self:
        self = super().__new__(cls, template.format(*values))
        self.template = template
        self.values = values
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        """What `pickle` gives to `__new__`, as when an error comes from a worker process."""
        return self.template, *self.values


def option_error(template: LiteralString, *values: Any) -> InputError:
    """The error for input that another choice of arguments can put right. See `Message`."""
    return InputError(Message(template, *values))


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest match or the choices."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    if nearest:
        hint = f"Did you mean {nearest[0]!r}?"
    elif len(known) > _MAX_CHOICES_SHOWN:
        hint = f"Choose from {', '.join(known[:_MAX_CHOICES_SHOWN])}, …"
    elif known:
        hint = f"Choose from {', '.join(known)}."
    else:
        hint = "There are none."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def returned_dict(method: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Call a method that users write, which must return values by name."""
    values = method(*args)
    if not isinstance(values, Mapping):
        given = "None" if values is None else "a bare value"
        raise InputError(
            f"{method.__name__} must return a dictionary of values by name, but gave {given}."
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
