"""Finished runs on disk, one file for each study and seed."""

import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcdyn.core.files import atomic_write, claim_folder
from pcdyn.core.plain import to_json
from pcdyn.studies.fingerprint import fingerprint
from pcdyn.studies.study import Run, Study


class Store:
    """Keeps runs under their study's fingerprint, so other settings or code never find them."""

    def __init__(self, folder: str | os.PathLike[str], studies: Sequence[Study]) -> None:
        self._fingerprints = {study.name: fingerprint(study) for study in studies}
        self._folder = claim_folder(folder, "runs") / "runs"
        self._folder.mkdir(exist_ok=True)

    def save(self, run: Run) -> None:
        """Write one run, whole or not at all."""
        record = {key: value for key, value in run.items() if key != "details"}
        details = {f"details/{name}": array for name, array in run["details"].items()}
        with atomic_write(self._path(run["study"], run["seed"])) as file:
            np.savez_compressed(file, record=to_json(record), **details)

    def load(self, name: str, seed: int) -> Run | None:
        """A saved run, or None if it is missing or damaged and must be made again."""
        try:
            with self._path(name, seed).open("rb") as file, np.load(file) as saved:
                details = {key.removeprefix("details/"): saved[key] for key in saved.files[1:]}
                return json.loads(saved["record"].item()) | {"details": details}
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None

    def _path(self, name: str, seed: int) -> Path:
        return self._folder / f"{name}.seed{seed}.{self._fingerprints[name][:16]}.npz"
