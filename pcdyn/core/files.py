"""Writing files so that a failure or Ctrl-C loses nothing."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pcdyn.core.errors import InputError

_MARKER = ".pcdyn"
_REPORT = ("report.html", "results.json")
_BY = "report by "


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


def claim_folder(path: str | os.PathLike[str], *names: str, report_by: str | None = None) -> Path:
    """Make an output folder, unless that would replace `names` that pcdyn did not write there.

    A hidden file in the folder lists the names that are pcdyn's, and the command of its report.
    Without `names` this claims the report, for the command `report_by`, unless it is another's.
    """
    folder, names = Path(path), names or _REPORT
    marker = folder / _MARKER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ours = set(marker.read_text("utf-8", "replace").splitlines()) if marker.exists() else set()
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
    if report_by:
        lines = {line for line in ours if line.startswith(_BY)}
        owner = min(lines).removeprefix(_BY) if lines else _unmarked_owner(folder)
        if owner not in (None, report_by) and any((folder / name).exists() for name in _REPORT):
            raise InputError(
                f"{folder} holds the report of pcdyn {owner}, which this would replace. "
                "Choose another folder, or move report.html and results.json."
            )
        ours = ours - lines | {_BY + report_by}
    with atomic_write(marker) as file:
        file.write("\n".join(sorted(ours | set(names))).encode())
    return folder


@contextmanager
def output_folder(
    path: str | os.PathLike[str] | None, *names: str, report_by: str | None = None
) -> Iterator[None]:
    """Make a folder, if `path` is not None, for work that writes `names`, or else a report.

    It is refused at once if that would replace files that pcdyn did not write, or the report of a
    command other than `report_by`. Work that fails before it writes anything leaves nothing.
    """
    if path is None:
        yield
        return
    marker = Path(path, _MARKER)
    made = [x for x in (marker, *marker.parents) if not os.path.lexists(x)]
    before = set(claim_folder(path, *names, report_by=report_by).iterdir())
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if made and set(marker.parent.iterdir()) == before:
                marker.unlink()
                for folder in made[1:]:
                    folder.rmdir()
        raise


def _unmarked_owner(folder: Path) -> str | None:
    """The command of a report from pcdyn 0.1, which only the keys of its results show."""
    commands = {"criteria": "reproduce", "verdict": "fit", "spikes": "encode"}
    with suppress(OSError, TypeError, ValueError):
        results = json.loads((folder / "results.json").read_bytes())
        return next((commands[key] for key in commands if key in results), None)
