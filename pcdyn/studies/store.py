"""Finished runs on disk, one file for each study and seed.

A file is a NumPy archive (.npz), followed by a checksum. The archive holds the run's numbers as
JSON, and each array of its "details".
"""

import hashlib
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdyn.studies.fingerprint import fingerprint
from pcdyn.studies.study import Run, Study, without_details
from pcdyn.support import atomic_write, to_json

_CHECKSUM_BYTES = 32  # The length of a SHA-256 hash.
_FINGERPRINT_DIGITS = 16  # So many hexadecimal digits of it go into a file's name.
_DETAILS_PREFIX = "details/"


class Store:
    """Keeps runs under their study's fingerprint, so other settings or code never find them."""

    def __init__(self, folder: str | os.PathLike[str], studies: Sequence[Study]) -> None:
        self._fingerprints = {study.name: fingerprint(study) for study in studies}
        self._folder = Path(folder, "runs")

    def save(self, run: Run) -> None:
        """Write one run, whole or not at all."""
        path = self._path(run["study"], run["seed"])
        archive = _pack(run)

        self._folder.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(archive + _checksum(archive, path))

    def load(self, name: str, seed: int) -> Run | None:
        """A study's saved run, or None if it is missing or damaged and must be made again."""
        path = self._path(name, seed)
        try:
            content = path.read_bytes()
        except OSError:
            return None

        archive = content[:-_CHECKSUM_BYTES]
        if content[-_CHECKSUM_BYTES:] != _checksum(archive, path):
            return None
        return _unpack(archive)

    def _path(self, name: str, seed: int) -> Path:
        short_fingerprint = self._fingerprints[name][:_FINGERPRINT_DIGITS]
        return self._folder / f"{name}.seed{seed}.{short_fingerprint}.npz"


def _pack(run: Run) -> bytes:
    """A run as the bytes of a compressed NumPy archive."""
    arrays = {_DETAILS_PREFIX + name: array for name, array in run["details"].items()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, record=to_json(without_details(run)), **arrays)
    return buffer.getvalue()


def _unpack(archive: bytes) -> Run:
    """The inverse of `_pack`."""
    with np.load(io.BytesIO(archive)) as members:
        record = json.loads(members["record"].item())
        details = {
            name.removeprefix(_DETAILS_PREFIX): members[name]
            for name in members.files
            if name.startswith(_DETAILS_PREFIX)
        }
    return record | {"details": details}


def _checksum(archive: bytes, path: Path) -> bytes:
    """A hash of the whole archive, since a zip's own checksums leave out its list of members.

    It covers the file's name too, so that a run under another run's name counts as damaged.
    """
    return hashlib.sha256(path.name.encode() + archive).digest()
