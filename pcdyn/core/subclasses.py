"""What is done to users' subclasses of pcdyn's parts.

Their methods are isolated when the class is defined: see `isolation.py`. A misspelt name of a
method, which Python would take for a new one, is refused when the first instance is built.
"""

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

# How alike two names must be, by difflib's ratio, for one to be a slip for the other. One wrong
# letter in five gives the first limit. With another first letter, a name is more often a word of
# its own, as `flags` is beside `lags`.
MIN_LIKENESS = 0.8
MIN_LIKENESS_WITH_OTHER_INITIAL = 0.9


def isolate_methods(cls: type) -> None:
    """Isolate each method or property that a user has put in the place of one of pcdyn's."""
    for name in _interface(cls):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property):
            if member.fget is not None and _needs_isolation(member.fget):
                setattr(cls, name, member.getter(isolated_method(member.fget)))
        elif isinstance(member, staticmethod | classmethod):
            if _needs_isolation(member.__func__):
                decorator = type(member)
                setattr(cls, name, decorator(isolated_method(member.__func__)))
        elif _needs_isolation(member):
            setattr(cls, name, isolated_method(member))


def _needs_isolation(function: Any) -> bool:
    """Whether this is a user's function, and no parent class has isolated it already."""
    is_users = inspect.isfunction(function) and not is_from_library(function)
    return is_users and not hasattr(function, "is_isolated")


@functools.lru_cache(1024)  # Each instance asks, and one check of its class is enough.
def refuse_misspellings(cls: type) -> None:
    """Refuse a member that was meant to replace one of pcdyn's, and would be ignored.

    A like name alone is not enough. It is the user's own if the class uses it, if the class has the
    right name too, or if it could not be called in the same way.
    """
    interface = _interface(cls)
    user_classes = [owner for owner in cls.__mro__ if not is_from_library(owner)]
    used = {name for owner in user_classes for name in _names_used(owner)}
    used.update(field.name for field in dataclasses.fields(cls))  # pyright: ignore[reportArgumentType]

    # Children come before their parents. A parent's right name does not excuse a child's wrong one.
    not_replaced = dict(interface)
    for owner in user_classes:
        for name in vars(owner):
            not_replaced.pop(name, None)
        for name, member in vars(owner).items():
            if name.startswith("_") or name in interface or name in used:
                continue
            meant = _meant_name(name, member, not_replaced)
            if meant is not None:
                raise InputError(
                    f"{owner.__name__} defines {name}, which nothing uses. Did you mean "
                    f"{meant}? If not, give it a less similar name, or start it with _."
                )


def _meant_name(name: str, member: Any, candidates: dict[str, Any]) -> str | None:
    """The name of the first of pcdyn's members for which this one could be a misspelling."""
    for meant, original in candidates.items():
        if _is_near_miss(name, meant) and _can_replace(member, original):
            return meant
    return None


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
        function = _undecorated(member)
        if function is not None:
            yield from _names_in(function.__code__)


def _names_in(code: CodeType) -> Iterator[str]:
    """The names in compiled code, with those in its nested functions and comprehensions."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _undecorated(member: Any) -> Any:
    """The plain function under any decorators of a member, if there is one."""
    if isinstance(member, property):
        member = member.fget
    function = inspect.unwrap(member)
    return function if inspect.isfunction(function) else None


def _is_near_miss(name: str, meant: str) -> bool:
    """Whether two names differ by a slip, apart from capitals and underscores."""
    name = name.lower().replace("_", "")
    meant = meant.lower().replace("_", "")
    threshold = MIN_LIKENESS if name[0] == meant[0] else MIN_LIKENESS_WITH_OTHER_INITIAL
    likeness = difflib.SequenceMatcher(None, name, meant).ratio()
    return abs(len(name) - len(meant)) <= 1 and likeness >= threshold


def _can_replace(member: Any, original: Any) -> bool:
    """Whether a member could stand in for another: as a value, or with the same arguments."""
    if not (callable(member) and callable(original)):
        return callable(member) == callable(original)
    count = len(inspect.signature(original).parameters)
    if isinstance(member, staticmethod):
        count -= 1  # It takes no `self`.
    try:
        inspect.signature(member).bind(*range(count))
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return False
    return True
