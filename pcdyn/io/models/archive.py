"""The container of a saved model: a zip file of one JSON document and .npy arrays."""

import contextlib
import functools
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.files import atomic_write
from pcdyn.io.npy import npy_header
from pcdyn.io.reading import NUMERIC_KINDS, FilePath, existing_file, reading

FORMAT = 2
MANIFEST = "pcdyn.json"

ARRAY_KINDS = NUMERIC_KINDS + "c"
"""NumPy's `dtype.kind` of the arrays that a file may hold: real and complex numbers."""

_ZIP_SIGNATURE = b"PK"
_ZIP_HEADER_BYTES = 30  # Those before the name of the first member, which is the manifest.
_MAX_MANIFEST_BYTES = 100_000_000


class Archive(NamedTuple):
    """An open file: its JSON document, and a function that reads an array by its number."""

    manifest: dict[str, Any]
    read_array: Callable[[int], np.ndarray]


def write_archive(path: FilePath, manifest: dict[str, Any], arrays: Sequence[Any]) -> None:
    """Write the manifest, and the arrays that it refers to by position."""
    text = json.dumps({"format": FORMAT, **manifest})
    if len(text) > _MAX_MANIFEST_BYTES:
        raise InputError(
            f"The notes and lists take over {_MAX_MANIFEST_BYTES / 1e6:.0f} MB. "
            "Use arrays for those."
        )

    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as zip_file:
        # A bare `ZipInfo` carries no date, so that equal models give equal files.
        zip_file.writestr(zipfile.ZipInfo(MANIFEST), text)
        for number, array in enumerate(arrays):
            entry = zipfile.ZipInfo(_array_name(number))
            with zip_file.open(entry, "w", force_zip64=True) as member:
                np.save(member, np.asarray(array, order="C"), allow_pickle=False)


@contextlib.contextmanager
def open_archive(path: FilePath) -> Iterator[Archive]:
    """Open a saved model. Nothing that is read from it is larger than the file itself."""
    path = existing_file(path)
    with reading(path, "a saved model"):
        if not is_saved_model(path):
            raise InputError("This is not a saved model. Give a file from pcdyn.save or train.")
        with zipfile.ZipFile(path) as zip_file:
            unpacked_bytes = sum(member.file_size for member in zip_file.infolist())
            if unpacked_bytes > path.stat().st_size:
                raise InputError("It was compressed after it was saved. Use the original file.")
            yield Archive(_read_manifest(zip_file), functools.partial(_read_array, zip_file))


def is_saved_model(path: Path) -> bool:
    """Whether a file starts as a saved model does, even if its end is cut off."""
    with path.open("rb") as file:
        head = file.read(_ZIP_HEADER_BYTES + len(MANIFEST))
    return head.startswith(_ZIP_SIGNATURE) and head.endswith(MANIFEST.encode())


def describe_saved(path: Path) -> dict[str, Any]:
    """What a saved model says of itself. This needs neither JAX nor the user's classes."""
    with open_archive(path) as (manifest, _):
        return {"format": manifest["format"], **manifest["summary"], "notes": {**manifest["notes"]}}


def _read_manifest(zip_file: zipfile.ZipFile) -> dict[str, Any]:
    if zip_file.getinfo(MANIFEST).file_size > _MAX_MANIFEST_BYTES:
        raise ValueError("its description is too long")
    manifest = json.loads(zip_file.read(MANIFEST))
    if manifest["format"] > FORMAT:
        raise InputError(
            f"It was saved in format {manifest['format']:d} by a later pcdyn, and this one "
            f"reads up to format {FORMAT}. Upgrade pcdyn."
        )
    return manifest


def _read_array(zip_file: zipfile.ZipFile, number: int) -> np.ndarray:
    """An array, once its header is known to declare just the numbers that follow it."""
    name = _array_name(number)
    with zip_file.open(name) as member:
        shape, dtype = npy_header(member)
        declared_bytes = math.prod(shape) * dtype.itemsize
        stored_bytes = zip_file.getinfo(name).file_size - member.tell()
        if dtype.kind not in ARRAY_KINDS or declared_bytes != stored_bytes:
            raise ValueError(f"{name} does not hold the numbers that it declares")
        member.seek(0)
        return np.lib.format.read_array(member)


def _array_name(number: int) -> str:
    return f"{number:d}.npy"
