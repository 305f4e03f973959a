"""Finished runs on disk, one file for each study and seed."""

import hashlib
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdyn.studies.fingerprint import fingerprint
from pcdyn.studies.study import Run, Study
from pcdyn.support import atomic_write, to_json

_SEAL_BYTES = 32


class Store:
    """Keeps runs under their study's fingerprint, so other settings or code never find them."""

    def __init__(self, folder: str | os.PathLike[str], studies: Sequence[Study]) -> None:
        self._fingerprints = {study.name: fingerprint(study) for study in studies}
        self._folder = Path(folder, "runs")

    def save(self, run: Run) -> None:
        """Write one run, whole or not at all."""
        record = {key: value for key, value in run.items() if key != "details"}
        details = {f"details/{name}": array for name, array in run["details"].items()}
        path = self._path(run["study"], run["seed"])
        np.savez_compressed(archive := io.BytesIO(), record=to_json(record), **details)
        self._folder.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(_sealed(archive.getvalue(), path))

    def load(self, name: str, seed: int) -> Run | None:
        """A saved run, or None if it is missing or damaged and must be made again."""
        try:
            data = (path := self._path(name, seed)).read_bytes()
        except OSError:
            return None
        if data != _sealed(data[:-_SEAL_BYTES], path):
            return None
        with np.load(io.BytesIO(data)) as saved:
            details = {key.removeprefix("details/"): saved[key] for key in saved.files[1:]}
            return json.loads(saved["record"].item()) | {"details": details}

    def _path(self, name: str, seed: int) -> Path:
        return self._folder / f"{name}.seed{seed}.{self._fingerprints[name][:16]}.npz"


def _sealed(archive: bytes, path: Path) -> bytes:
    """An archive and then its hash. A zip's own checksums leave out its list of members."""
    return archive + hashlib.sha256(path.name.encode() + archive).digest()
