"""A hash of all that a run depends on, so that a saved run is reused only when it still stands.

The hash is that of a pickle, which is never loaded. An ordinary pickle will not do: it keeps only
the name of a function that can be imported, and its bytes can differ between two processes that
hold equal objects. So `_CanonicalPickler` replaces such objects with descriptions. The user's code
is described in full, and installed code by its name and version.
"""

import abc
import dataclasses
import functools
import hashlib
import inspect
import io
import pickle
import platform
import site
import sys
import sysconfig
import uuid
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from pcdyn.studies.study import Study

_PCDYN_FOLDER = Path(__file__).parents[1]
_LIBRARIES = ("pcdyn", "jax", "jaxlib", "equinox", "diffrax", "numpy", "scipy", "scikit-learn")
_SOURCE_HASH_DIGITS = 16

# Code in these folders is not the user's. pcdyn's own is covered by the hash in `versions`.
_INSTALLED_FOLDERS = (
    _PCDYN_FOLDER,
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


@functools.cache
def versions() -> dict[str, str]:
    """The versions of Python and the numerical libraries, and a hash of pcdyn's own source."""
    source_hash = hashlib.sha256()
    for path in sorted(_PCDYN_FOLDER.rglob("*.py"), key=Path.as_posix):
        source_hash.update(path.read_bytes())

    major, minor, _ = platform.python_version_tuple()
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {
        "python": f"{major}.{minor}",
        **libraries,
        "source": source_hash.hexdigest()[:_SOURCE_HASH_DIGITS],
    }


def fingerprint(study: Study) -> str:
    """A hash of the versions, the settings, and the code and data that `study.run` refers to.

    If those cannot be pickled, this warns and gives a random value, which no saved run matches.
    """
    try:
        dependencies = (versions(), sorted(study.settings.items()), study.x64, study.run)
        return _hash(dependencies, visited={})
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        warnings.warn(
            f"No saved run of {study.name!r} can be reused, because it refers to something that "
            f"cannot be pickled ({error}). Create that inside its run.",
            stacklevel=2,
        )
        return uuid.uuid4().hex


class _Visit(NamedTuple):
    """An object that has been described.

    Attributes:
        order: How many were described before it. This stands for it when it is met again.
        obj: The object, which is kept alive so that no other can take its `id`.
    """

    order: int
    obj: Any


def _hash(obj: Any, visited: dict[int, _Visit]) -> str:
    """The hash of an object's canonical pickle. `visited` has those described so far, by `id`."""
    buffer = io.BytesIO()
    _CanonicalPickler(buffer, visited).dump(obj)
    return hashlib.sha256(buffer.getbuffer()).hexdigest()


class _CanonicalPickler(cloudpickle.Pickler):
    """Writes a pickle that is the same in every process, and has the user's code in full."""

    def __init__(self, file: io.BytesIO, visited: dict[int, _Visit]) -> None:
        super().__init__(file)
        self._visited = visited

    def persistent_id(self, obj: Any) -> Any:
        """pickle's hook for every object: what to write in its place, or None to write it."""
        if type(obj) is str:
            # pickle would note which equal strings are one object, and does not for integers. The
            # first byte keeps any leading zero bytes from vanishing.
            return int.from_bytes(b"\1" + obj.encode(errors="surrogatepass"))

        if id(obj) in self._visited:
            # A function or a class can refer to itself, and describing it again would never end.
            return "seen", self._visited[id(obj)].order

        if type(obj) in (set, frozenset):
            # A set's order differs between processes. Each item is hashed from its own copy of
            # the visits, so that its hash does not depend on which items came before it.
            self._note_visit(obj)
            return sorted(_hash(item, dict(self._visited)) for item in obj)

        description = _describe(obj)
        if description is not None:
            self._note_visit(obj)
        return description

    def _note_visit(self, obj: Any) -> None:
        self._visited[id(obj)] = _Visit(len(self._visited), obj)


def _describe(obj: Any) -> tuple[Any, ...] | None:
    """What stands for an object of which cloudpickle would keep too little, or too much.

    It is None for any other object. The pickler goes on into the items of the description.
    """
    if isinstance(obj, CodeType) and obj.co_filename:
        # Code that has only moved is the same code. The copy has no file, so it is pickled as is.
        return (obj.replace(co_filename="", co_firstlineno=1),)
    if isinstance(obj, FunctionType):
        return _describe_function(obj)
    if isinstance(obj, ModuleType | type):
        return _describe_module_or_class(obj)
    if isinstance(obj, functools.cached_property):
        return (obj.func,)
    if hasattr(type(obj), "cache_info"):  # A function under `functools.cache` or `lru_cache`.
        return (vars(obj)["__wrapped__"],)
    return None


def _describe_function(function: FunctionType) -> tuple[Any, ...]:
    """An installed function's name, or the code of the user's with all the values that it uses."""
    defining_module = function.__globals__.get("__name__", "")
    if _is_installed(defining_module):
        # A library's inner function, such as a decorator's wrapper, may close over the user's
        # code or data. `functools.wraps` gives a wrapper the name and module of what it wraps.
        is_inner = "<locals>" in function.__qualname__
        wraps_user_code = not _is_installed(function.__module__)
        closure = function.__closure__ if is_inner or wraps_user_code else None
        return sys.modules[defining_module], function.__qualname__, closure

    globals_used = {
        name: function.__globals__[name]
        for name in _names_used(function.__code__)
        if name in function.__globals__
    }
    defaults = (function.__defaults__, function.__kwdefaults__)
    attributes = vars(function)
    return function.__code__, defaults, function.__closure__, attributes, globals_used


def _describe_module_or_class(obj: ModuleType | type) -> tuple[Any, ...]:
    """An installed one's name and version, or the members of the user's own."""
    module = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
    if _is_installed(module):
        return module, obj.__name__, _package_version(module)

    members = {}
    for name, value in vars(obj).items():
        is_bookkeeping = name.startswith("__") or name in vars(abc.ABC)
        if inspect.isfunction(value) or not is_bookkeeping:
            members[name] = value

    # equinox keeps a field's converter in its metadata, which is not among the members.
    fields = dataclasses.fields(obj) if dataclasses.is_dataclass(obj) else ()
    field_metadata = [field.metadata for field in fields]
    return getattr(obj, "__bases__", ()), members, field_metadata


def _package_version(module: str) -> str:
    """The `__version__` of the package that a module belongs to, or "None" if it has none."""
    package = sys.modules.get(module.partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__"))


def _names_used(code: CodeType) -> Iterator[str]:
    """Every name in some code and its inner functions. The globals that it reads are among them."""
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names_used(constant)


def _is_installed(module: str) -> bool:
    """Whether a module belongs to Python, to pcdyn or to a library, and not to the user."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        # Built-in modules have no file. Nor has `__main__` in a notebook, which is the user's.
        return module in sys.modules and module != "__main__"
    return any(Path(file).is_relative_to(folder) for folder in _INSTALLED_FOLDERS)
