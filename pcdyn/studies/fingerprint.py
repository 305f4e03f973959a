"""A hash of all that a run depends on, so that a saved run is reused only when it still stands."""

import dis
import functools
import hashlib
import inspect
import io
import pickle
import platform
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from pcdyn.core.errors import InputError
from pcdyn.studies.study import Study

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("pcdyn", "jax", "jaxlib", "equinox", "diffrax", "numpy", "scipy", "scikit-learn")
_CACHED_FUNCTION = type(functools.cache(print))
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
        raise InputError(
            f"Cannot tell whether saved runs of {study.name!r} still stand, because it refers to "
            f"something that cannot be pickled ({error.args[0]}). Create that inside its run."
        ) from error


def _hash(thing: Any, seen: dict[int, tuple[int, Any]]) -> str:
    """The hash of a pickle that is the same in every process, and has the user's code in full."""

    class Hasher(pickle.Pickler):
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
    if isinstance(thing, CodeType):
        return thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames
    if isinstance(thing, FunctionType):
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        if _is_installed(thing.__globals__.get("__name__")):
            local = "<locals>" in thing.__qualname__ or not _is_installed(thing.__module__)
            return thing.__module__, thing.__qualname__, cells if local else None
        used = {name: thing.__globals__.get(name) for name in _names(thing.__code__)}
        return thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, used
    if isinstance(thing, ModuleType | type):
        module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
        if _is_installed(module):
            package = sys.modules.get(module.partition(".")[0])
            return module, thing.__name__, str(getattr(package, "__dict__", {}).get("__version__"))
        return getattr(thing, "__bases__", ()), {
            name: value
            for name, value in vars(thing).items()
            if not name.startswith(("__", "_abc_")) or inspect.isfunction(value)
        }
    if isinstance(thing, property):
        return (thing.fget,)
    if isinstance(thing, functools.cached_property):
        return (thing.func,)
    if isinstance(thing, staticmethod | classmethod | _CACHED_FUNCTION):
        return (thing.__wrapped__,)
    return dict(thing) if isinstance(thing, MappingProxyType) else thing


def _names(code: CodeType) -> Iterator[str]:
    """The global names that some code reads."""
    steps = dis.get_instructions(code)
    yield from (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_installed(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None:
        return module in sys.modules and module != "__main__"
    return any(Path(file).is_relative_to(folder) for folder in _INSTALLED)
