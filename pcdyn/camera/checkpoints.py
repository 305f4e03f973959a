"""The file that `train` saves as it goes, and from which it resumes.

It is an ordinary saved model with two notes. "training" has the settings, which a resumed run must
share, and "progress" says how far training has come.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import pcdyn as pc
from pcdyn.core.errors import option_error
from pcdyn.io.reading import FilePath


class Checkpoint(NamedTuple):
    """How far training has come. With the settings, it is all that is needed to go on.

    Attributes:
        column: The column, with the weights that it has learned so far.
        state: The state of its cells within a recording, or None between recordings.
        shown: How many recordings are finished, over all passes.
        blocks: How many blocks of the next recording are finished.
        events: How many events have been presented, over all passes.
    """

    column: pc.Circuit
    state: pc.State | None = None
    shown: int = 0
    blocks: int = 0
    events: int = 0

    @property
    def position(self) -> tuple[int, int]:
        """The recording and the block that come next."""
        return self.shown, self.blocks


class TrainingNotes(NamedTuple):
    """The two notes of a file from `train`. For any other column, both are empty.

    Attributes:
        settings: The options of `train` and of `read_events`, and a digest of each recording.
        progress: The counters of a `Checkpoint`, and under "of" the last value of "shown".
    """

    settings: dict[str, Any]
    progress: dict[str, int]

    @property
    def is_unfinished(self) -> bool:
        """Whether training stopped early."""
        return self.progress.get("shown") != self.progress.get("of")


def read_notes(path: FilePath) -> TrainingNotes:
    """The notes that `train` left in a saved model. A user's own notes do not count."""
    match pc.io.describe(path).get("notes"):
        case {
            "training": {"recordings": list()} as settings,
            "progress": {"shown": int(), "blocks": int(), "events": int()} as progress,
        }:
            return TrainingNotes(dict(settings), dict(progress))
    return TrainingNotes({}, {})


def save(path: FilePath, checkpoint: Checkpoint, settings: dict[str, Any], total: int) -> None:
    """Save a checkpoint of training that will show `total` recordings in all."""
    progress = {
        "shown": checkpoint.shown,
        "blocks": checkpoint.blocks,
        "events": checkpoint.events,
        "of": total,
    }
    notes = {"training": settings, "progress": progress}
    pc.save(path, checkpoint.column, checkpoint.state, notes=notes)


def load(path: FilePath, settings: dict[str, Any]) -> Checkpoint:
    """The checkpoint in a file, which must have been trained with these settings."""
    notes = read_notes(path)
    if not notes.settings:
        raise pc.InputError(f"{path} was not written by train, so it cannot be resumed.")

    # The saved settings went through JSON, which turns tuples into lists.
    for key, value in json.loads(json.dumps(settings)).items():
        saved = notes.settings.get(key)
        if saved != value:
            change = "other recordings" if key == "recordings" else f"{key} {saved}, not {value}"
            raise pc.InputError(
                f"{path} was trained with {change}. Resume with the same recordings and options, "
                "or save to another file."
            )

    column, state = pc.load(path)
    progress = notes.progress
    return Checkpoint(column, state, progress["shown"], progress["blocks"], progress["events"])


def should_resume(path: FilePath | None, resume: bool, overwrite: bool) -> bool:
    """Whether to continue from the file at `path`.

    This also refuses, before any work is done, a path that cannot be written or that holds an
    earlier result.
    """
    if resume and (overwrite or path is None):
        raise option_error("resume=True needs save=, and cannot go with overwrite=True.")
    if path is None:
        return False

    folder = Path(path).resolve().parent
    can_write = folder.is_dir() and os.access(folder, os.W_OK)
    if Path(path).is_dir() or not can_write:
        raise pc.InputError(f"Cannot save to {path}. Name a file in a folder that you can write.")

    if not Path(path).exists():
        return False
    if not (resume or overwrite):
        raise option_error(
            "{} exists. Continue it with resume=True, replace it with overwrite=True, "
            "or save to another file.",
            path,
        )
    return resume
