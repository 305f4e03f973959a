"""What is done to users' subclasses of pcdyn's parts: misspelt names, and isolated methods."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from pcdyn.core.errors import InputError
from pcdyn.core.isolation import isolated_method
from pcdyn.core.own_code import is_from_library

# By difflib's ratio. One wrong letter in five gives the first. With another first letter, a name
# is more often a word of its own, as `flags` is beside `lags`.
MIN_LIKENESS = 0.8
MIN_LIKENESS_WITH_OTHER_INITIAL = 0.9


def isolate_methods(cls: type) -> None:
    """Isolate each method or property that a user has put in the place of one of pcdyn's."""
    for name in _interface(cls):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property) and _needs_isolation(member.fget):
            setattr(cls, name, member.getter(isolated_method(member.fget)))  # pyright: ignore[reportArgumentType]
        elif isinstance(member, staticmethod | classmethod) and _needs_isolation(member.__func__):
            setattr(cls, name, type(member)(isolated_method(member.__func__)))
        elif inspect.isfunction(member) and _needs_isolation(member):
            setattr(cls, name, isolated_method(member))


def _needs_isolation(function: Any) -> bool:
    is_own = inspect.isfunction(function) and not is_from_library(function)
    return is_own and not hasattr(function, "is_isolated")


@functools.lru_cache(1024)
def refuse_misspellings(cls: type) -> None:
    """Refuse a member that was meant to replace one of pcdyn's, and would be ignored.

    A like name alone is not enough. It is the user's own if the class uses it, if the class has the
    right name too, or if it could not be called in the same way.
    """
    interface = _interface(cls)
    own_classes = [owner for owner in cls.__mro__ if not is_from_library(owner)]
    used = {name for owner in own_classes for name in _names_used(owner)}
    used.update(field.name for field in dataclasses.fields(cls))  # pyright: ignore[reportArgumentType]
    defined: set[str] = set()
    for owner in own_classes:
        defined.update(vars(owner))
        for name, member in vars(owner).items():
            if name.startswith("_") or name in interface or name in used:
                continue
            for meant, original in interface.items():
                if meant not in defined and _is_like(name, meant) and _fits(member, original):
                    raise InputError(
                        f"{owner.__name__} defines {name}, which nothing uses. Did you mean "
                        f"{meant}? If not, give it a less similar name, or start it with _."
                    )


def _interface(cls: type) -> dict[str, Any]:
    """The public methods, properties and class settings that a class inherits from pcdyn."""
    members = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("pcdyn."):
            members.update(vars(owner))
    return {
        name: member
        for name, member in members.items()
        if name == "__call__" or not name.startswith("_")
    }


def _names_used(owner: type) -> Iterator[str]:
    """Every attribute and global that the methods of a class mention."""
    for member in vars(owner).values():
        function = _function(member)
        if function is not None:
            yield from _names_in(function.__code__)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _function(member: Any) -> Any:
    """The plain function under any decorators of a member, if there is one."""
    if isinstance(member, property):
        member = member.fget
    function = inspect.unwrap(member)
    return function if inspect.isfunction(function) else None


def _is_like(name: str, meant: str) -> bool:
    """Whether two names differ by a slip, apart from capitals and underscores."""
    name = name.lower().replace("_", "")
    meant = meant.lower().replace("_", "")
    least = MIN_LIKENESS if name[0] == meant[0] else MIN_LIKENESS_WITH_OTHER_INITIAL
    likeness = difflib.SequenceMatcher(None, name, meant).ratio()
    return abs(len(name) - len(meant)) <= 1 and likeness >= least


def _fits(member: Any, original: Any) -> bool:
    """Whether a member could stand in for another: as a value, or with the same arguments."""
    if not (callable(member) and callable(original)):
        return callable(member) == callable(original)
    count = len(inspect.signature(original).parameters)
    count -= isinstance(member, staticmethod)
    try:
        inspect.signature(member).bind(*range(count))
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return False
    return True
