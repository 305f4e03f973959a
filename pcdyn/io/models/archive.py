"""The container of a saved model: a zip file of one JSON document and .npy arrays."""

import contextlib
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.files import atomic_write
from pcdyn.io.npy import npy_header
from pcdyn.io.reading import FilePath, existing_file, reading

FORMAT = 2
MANIFEST = "pcdyn.json"
_ZIP_HEADER = 30  # Bytes before the name of the first member, which is the manifest.
_LARGEST_MANIFEST = 100_000_000


def write_archive(path: FilePath, manifest: dict[str, Any], arrays: Sequence[Any]) -> None:
    """Write the manifest, and the arrays that it refers to by position."""
    text = json.dumps({"format": FORMAT, **manifest})
    if len(text) > _LARGEST_MANIFEST:
        raise InputError(
            f"The notes and lists take over {_LARGEST_MANIFEST / 1e6:.0f} MB. Use arrays for those."
        )
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        # Members carry no date, so that equal models give equal files.
        archive.writestr(zipfile.ZipInfo(MANIFEST), text)
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.save(member, np.asarray(array, order="C"), allow_pickle=False)


@contextlib.contextmanager
def open_archive(path: FilePath) -> Iterator[tuple[dict[str, Any], Callable[[int], np.ndarray]]]:
    """The manifest, and a function that reads an array. Nothing is larger than the file itself."""
    path = existing_file(path)
    with reading(path, "a saved model"), _open_zip(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
            raise InputError("It was compressed after it was saved. Use the original file.")
        if archive.getinfo(MANIFEST).file_size > _LARGEST_MANIFEST:
            raise ValueError("its description is too long")
        manifest = json.loads(archive.read(MANIFEST))
        if manifest["format"] > FORMAT:
            raise InputError(
                f"It was saved in format {manifest['format']:d} by a later pcdyn, and this one "
                f"reads up to format {FORMAT}. Upgrade pcdyn."
            )

        def read_array(number: int) -> np.ndarray:
            with archive.open(f"{number:d}.npy") as member:
                shape, dtype = npy_header(member)
                size = archive.getinfo(member.name).file_size - member.tell()
                if dtype.kind not in "biufc" or math.prod(shape) * dtype.itemsize != size:
                    raise ValueError(f"{member.name} does not hold the numbers that it declares")
                member.seek(0)
                return np.lib.format.read_array(member)

        yield manifest, read_array


def is_saved_model(path: Path) -> bool:
    """Whether a file starts as a saved model does, even if its end is cut off."""
    with path.open("rb") as file:
        start = file.read(_ZIP_HEADER + len(MANIFEST))
    return start.startswith(b"PK") and start.endswith(MANIFEST.encode())


def _open_zip(path: Path) -> zipfile.ZipFile:
    if not is_saved_model(path):
        raise InputError("This is not a saved model. Give a file from pcdyn.save or train.")
    return zipfile.ZipFile(path)


def describe_saved(path: Path) -> dict[str, Any]:
    """What a saved model says of itself. This needs neither JAX nor the user's classes."""
    with open_archive(path) as (manifest, _):
        return {"format": manifest["format"], **manifest["summary"], "notes": {**manifest["notes"]}}
