"""A hash of all that a run depends on, so that a saved run is reused only when it still stands."""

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
from typing import Any

import cloudpickle

from pcdyn.studies.study import Study

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("pcdyn", "jax", "jaxlib", "equinox", "diffrax", "numpy", "scipy", "scikit-learn")
_INSTALLED = (
    _PACKAGE,
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


@functools.cache
def versions() -> dict[str, str]:
    """The versions of Python and the numerical libraries, and a hash of pcdyn's own source."""
    source = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py"), key=Path.as_posix):
        source.update(path.read_bytes())
    return {
        "python": ".".join(platform.python_version_tuple()[:2]),
        **{name: metadata.version(name) for name in _LIBRARIES},
        "source": source.hexdigest()[:16],
    }


def fingerprint(study: Study) -> str:
    """A hash of the versions, the settings, and the code and data that `study.run` refers to."""
    try:
        return _hash((versions(), sorted(study.settings.items()), study.x64, study.run), {})
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        warnings.warn(
            f"No saved run of {study.name!r} can be reused, because it refers to something that "
            f"cannot be pickled ({error}). Create that inside its run.",
            stacklevel=2,
        )
        return uuid.uuid4().hex


def _hash(thing: Any, seen: dict[int, tuple[int, Any]]) -> str:
    """The hash of a pickle that is the same in every process, and has the user's code in full."""

    class Hasher(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            if type(obj) is str:  # pickle would note which equal strings are one object.
                return int.from_bytes(b"\1" + obj.encode(errors="surrogatepass"))
            if id(obj) in seen:
                return "seen", seen[id(obj)][0]
            unordered = type(obj) in (set, frozenset)
            if (content := _content(obj)) is obj and not unordered:
                return None
            seen[id(obj)] = len(seen), obj
            return sorted(_hash(item, dict(seen)) for item in obj) if unordered else content

    Hasher(pickled := io.BytesIO()).dump(thing)
    return hashlib.sha256(pickled.getbuffer()).hexdigest()


def _content(thing: Any) -> Any:
    """What stands for a thing where cloudpickle would keep too little of it, or too much."""
    if isinstance(thing, CodeType) and thing.co_filename:  # Its place makes no difference.
        return (thing.replace(co_filename="", co_firstlineno=1),)
    if isinstance(thing, FunctionType):
        if _is_installed(module := thing.__globals__.get("__name__", "")):
            local = "<locals>" in thing.__qualname__ or not _is_installed(thing.__module__)
            return sys.modules[module], thing.__qualname__, thing.__closure__ if local else None
        used = {x: thing.__globals__[x] for x in _names(thing.__code__) if x in thing.__globals__}
        defaults = thing.__defaults__, thing.__kwdefaults__
        return thing.__code__, defaults, thing.__closure__, vars(thing), used
    if isinstance(thing, ModuleType | type):
        module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
        if _is_installed(module):
            package = sys.modules.get(module.partition(".")[0])
            return module, thing.__name__, str(getattr(package, "__dict__", {}).get("__version__"))
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        members = {
            name: value
            for name, value in vars(thing).items()
            if inspect.isfunction(value) or not (name.startswith("__") or name in vars(abc.ABC))
        }
        return getattr(thing, "__bases__", ()), members, [field.metadata for field in fields]
    if isinstance(thing, functools.cached_property):
        return (thing.func,)
    cached = hasattr(type(thing), "cache_info")
    return (vars(thing)["__wrapped__"],) if cached else thing


def _names(code: CodeType) -> Iterator[str]:
    """Every name that some code uses. Those of the globals that it reads are among them."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return module in sys.modules and module != "__main__"
    return any(Path(file).is_relative_to(folder) for folder in _INSTALLED)
