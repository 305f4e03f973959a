"""Compiled functions, kept in memory and in the user's cache folder by the hash of their source.

Each has a folder, which is filled under another name and then renamed, so that concurrent jobs
never see half of one. It is used only while its files match their digest, since Numba would run
damaged machine code. Once in each process that compiles, those used least recently are deleted.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import shutil
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite.binding
import numba
import platformdirs

_HEADER = """import math

import numba
import numpy as np

from pcdyn.spiking.engine.kernel.runtime import driver, loops, reverse, tape
from pcdyn.spiking.engine.kernel.runtime.machine import STAGE, accumulate, array, select

# Numba can cache a function only if its source is in a file.
compiled = numba.cfunc(STAGE, cache="__file__" in globals(), **loops.OPTIONS)
"""
_COMPILED: dict[str, Any] = {}
_LOCK = threading.Lock()
_MAX_KEPT = 2000  # A function takes about 50 kB, and a circuit has ten or twenty.
_MAX_DRAFT_SECONDS = 24 * 3600  # An older draft was left by a process that was killed.


def address(source: str) -> int:
    """The address of the function `stage` that some source defines."""
    with _LOCK:
        if source not in _COMPILED:
            _COMPILED[source] = _compiled(f"{_HEADER}\n\n{source}")
    return _COMPILED[source].address


def folder() -> Path:
    """Where kernels are kept."""
    return Path(os.environ.get("PCDYN_CACHE") or platformdirs.user_cache_dir("pcdyn")) / "kernels"


def _compiled(source: str) -> Any:
    """The function `stage` of some source, through the cache folder if that can be used."""
    name = "pcdyn_" + hashlib.sha256(_toolchain() + source.encode()).hexdigest()[:32]
    home = folder() / name
    with contextlib.suppress(OSError):
        home.parent.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(home.parent):
            return _load(name, home) or _compile_and_keep(name, source, home)
    module = ModuleType(name)
    exec(source, vars(module))
    return module.stage


def _load(name: str, home: Path) -> Any:
    """The function in a folder, or None if there is none. A damaged folder is deleted."""
    if not home.exists():
        return None
    with contextlib.suppress(OSError):
        if (home / "digest").read_bytes() == _digest(home):
            os.utime(home)  # Its time says when it was last used.
            return _imported(name, home)
    shutil.rmtree(home)
    return None


def _compile_and_keep(name: str, source: str, home: Path) -> Any:
    _prune(home.parent)
    with tempfile.TemporaryDirectory(
        prefix="draft_", dir=home.parent, ignore_cleanup_errors=True
    ) as temporary:
        draft = Path(temporary) / name
        draft.mkdir()
        (draft / "stage.py").write_text(source, encoding="utf-8")
        stage = _imported(name, draft)
        with contextlib.suppress(OSError):  # Another process may have got there first.
            (draft / "digest").write_bytes(_digest(draft))
            draft.rename(home)
    return stage


def _imported(name: str, home: Path) -> Any:
    """Run the source in a folder, which has Numba compile it or load its machine code."""
    spec: Any = importlib.util.spec_from_file_location(name, home / "stage.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # Numba looks for it there.
    with _machine_code_beside_source():
        exec(compile((home / "stage.py").read_bytes(), spec.origin, "exec"), vars(module))
    return module.stage


@contextlib.contextmanager
def _machine_code_beside_source() -> Iterator[None]:
    """`NUMBA_CACHE_DIR` would put it where neither the digest nor the test of privacy sees it."""
    config: Any = numba.config  # pyright: ignore[reportAttributeAccessIssue, reportPrivateImportUsage]
    config.reload_config()  # Or Numba would read a changed environment while it compiles.
    before = config.CACHE_LOCATOR_CLASSES
    config.CACHE_LOCATOR_CLASSES = "InTreeCacheLocator"
    try:
        yield
    finally:
        config.CACHE_LOCATOR_CLASSES = before


@functools.cache
def _prune(kernels: Path) -> None:
    """Delete abandoned drafts, and all but the functions that were used most recently."""
    with contextlib.suppress(OSError):  # Another process may be pruning too.
        used = {path: path.stat().st_mtime for path in kernels.glob("pcdyn_*")}
        surplus = sorted(used, key=used.__getitem__)[:-_MAX_KEPT]
        oldest_draft = time.time() - _MAX_DRAFT_SECONDS
        abandoned = [x for x in kernels.glob("draft_*") if x.stat().st_mtime < oldest_draft]
        for path in surplus + abandoned:
            shutil.rmtree(path, ignore_errors=True)


def _is_private(path: Path) -> bool:
    """Whether nobody else can put code there."""
    if sys.platform == "win32":
        return True
    status = path.stat()
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == os.getuid() and not others_can_write


def _digest(home: Path) -> bytes:
    """A hash of a folder's source and machine code."""
    files = [home / "stage.py", *sorted(home.glob("__pycache__/*"))]
    changed = str((home / "stage.py").stat().st_mtime).encode()  # Numba's own test of staleness.
    return hashlib.sha256(b"".join([changed, *map(Path.read_bytes, files)])).digest()


@functools.cache
def _toolchain() -> bytes:
    """All else that the machine code depends on."""
    runtime = sorted((Path(__file__).parent / "runtime").glob("*.py"))
    processor = llvmlite.binding.get_host_cpu_name()
    features = llvmlite.binding.get_host_cpu_features().flatten()
    optimisation = os.environ.get("NUMBA_OPT")
    versions = repr((sys.version, numba.__version__, optimisation, processor, features))
    return b"".join([versions.encode(), *(path.read_bytes() for path in runtime)])
