"""Writing files so that a failure or Ctrl-C loses nothing."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pcdyn.core.errors import InputError

_MARKER = ".pcdyn"


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only once it is complete and on disk."""
    target = Path(path).resolve()
    draft = target.parent.joinpath(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Nothing was changed. "
            "Check the folder, its permissions and the free space."
        ) from error
    finally:
        if draft.exists():
            draft.unlink()


def claim_folder(path: str | os.PathLike[str], *names: str) -> Path:
    """Make an output folder, unless that would replace `names` that pcdyn did not write there.

    A hidden file in the folder lists the names that are pcdyn's.
    """
    folder, names = Path(path), names or ("report.html", "results.json")
    marker = folder / _MARKER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ours = set(marker.read_text("utf-8").splitlines()) if marker.exists() else set()
    except OSError as error:
        raise InputError(
            f"Cannot use {folder} as a folder: {error.strerror}. Choose another."
        ) from error
    for name in sorted(set(names) - ours):
        if (folder / name).exists():
            raise InputError(
                f"{folder / name} exists, and pcdyn did not write it. "
                "Move it, or choose another folder."
            )
    with atomic_write(marker) as file:
        file.write("\n".join(sorted(ours | set(names))).encode())
    return folder
