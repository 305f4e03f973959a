"""Writing files so that a failure or Ctrl-C loses nothing, and no one else's file is replaced.

An output folder has a hidden marker file. It has a line for each name that pcdyn wrote there, and
one such as "report by fit" for the command whose report the folder holds.
"""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pcdyn.core.errors import InputError

_MARKER = ".pcdyn"
_REPORT_FILES = ("report.html", "results.json")
_OWNER_PREFIX = "report by "
# The markers of pcdyn 0.1 name no command. A key in results.json shows which it was.
_COMMAND_BY_RESULT_KEY = {"criteria": "reproduce", "verdict": "fit", "spikes": "encode"}


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only once it is complete and on disk."""
    target = Path(path).resolve()
    # A rename is atomic only within one file system, so the draft lies beside its target.
    draft = target.parent / f".{uuid.uuid4().hex}.partial"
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

    Without `names` this claims the report, for the command `report_by`, unless it is another's.
    """
    folder = Path(path)
    names = names or _REPORT_FILES
    marker = folder / _MARKER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lines = _read_marker(marker)
    except OSError as error:
        raise InputError(
            f"Cannot use {folder} as a folder: {error.strerror}. Choose another."
        ) from error

    for name in sorted(names):
        if name not in lines and (folder / name).exists():
            raise InputError(
                f"{folder / name} exists, and pcdyn did not write it. "
                "Move it, or choose another folder."
            )
    lines.update(names)

    if report_by:
        owner_lines = {line for line in lines if line.startswith(_OWNER_PREFIX)}
        _refuse_other_report(folder, _report_owner(folder, owner_lines), report_by)
        lines -= owner_lines
        lines.add(_OWNER_PREFIX + report_by)

    with atomic_write(marker) as file:
        file.write("\n".join(sorted(lines)).encode())
    return folder


def _read_marker(marker: Path) -> set[str]:
    """The lines of a marker, if it exists. A damaged line matches no name."""
    if not marker.exists():
        return set()
    return set(marker.read_text("utf-8", errors="replace").splitlines())


def _report_owner(folder: Path, owner_lines: set[str]) -> str | None:
    """The command that wrote the folder's report, if that is known."""
    if owner_lines:
        return min(owner_lines).removeprefix(_OWNER_PREFIX)
    with suppress(OSError, TypeError, ValueError):
        results = json.loads((folder / "results.json").read_bytes())
        for key, command in _COMMAND_BY_RESULT_KEY.items():
            if key in results:
                return command
    return None


def _refuse_other_report(folder: Path, owner: str | None, command: str) -> None:
    if owner is None or owner == command:
        return
    # A command that failed may have claimed the folder, and written nothing.
    if any((folder / name).exists() for name in _REPORT_FILES):
        raise InputError(
            f"{folder} holds the report of pcdyn {owner}, which this would replace. "
            "Choose another folder, or move report.html and results.json."
        )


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
    is_marker_new = not os.path.lexists(marker)
    new_folders = [parent for parent in marker.parents if not os.path.lexists(parent)]
    folder = claim_folder(path, *names, report_by=report_by)
    contents = set(folder.iterdir())
    try:
        yield
    except BaseException:  # Ctrl-C too.
        with suppress(OSError):
            if is_marker_new and set(folder.iterdir()) == contents:
                marker.unlink()
                for new_folder in new_folders:  # The innermost comes first.
                    new_folder.rmdir()
        raise
