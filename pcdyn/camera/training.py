"""`train`: a PCL column learns from event recordings, and saves as it goes."""

import dataclasses
import math
import numbers
import time
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import pcdyn as pc
from pcdyn.camera import arguments, checkpoints, sizing
from pcdyn.camera.checkpoints import Checkpoint
from pcdyn.camera.trainer import Trainer
from pcdyn.core.counts import as_seed
from pcdyn.core.errors import option_error, unknown
from pcdyn.core.progress import ProgressOption, reporting
from pcdyn.io.events.recording import EventRecording
from pcdyn.io.reading import FilePath
from pcdyn.spiking.column import build

if TYPE_CHECKING:
    import pandas as pd

ColumnSize = Literal["auto", "paper", "small"]

# These keep a column within about 100 million synapses, which take 4 GB while they learn.
_MAX_PIXELS = {"auto": 346 * 260, "paper": 150 * 150, "small": 346 * 260}
_MAX_PIXELS_BY_DEFAULT = 5_000  # About as many as the paper's 66 × 66.
_MAX_EPOCHS = 2**31 - 1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Training:
    """What `train` returns.

    Attributes:
        column: The column, with the weights that it learned.
        recordings: How many recordings it learned from.
        events: How many events it was shown, over all passes.
        downsample: The factor by which the recordings were downsampled.
        resumed: Whether it continued from a saved file.
    """

    column: pc.Circuit
    recordings: int
    events: int
    downsample: int
    resumed: bool

    def summary(self) -> dict[str, Any]:
        """The column's width and height in pixels, and the other attributes, as plain values."""
        height, width = arguments.input_sensor(self.column)
        return {
            "width": width,
            "height": height,
            "recordings": self.recordings,
            "events": self.events,
            "downsample": self.downsample,
            "resumed": self.resumed,
        }

    def to_pandas(self) -> "pd.DataFrame":
        """The summary as a table of one row."""
        import pandas as pd

        return pd.DataFrame([self.summary()])

    def __repr__(self) -> str:
        height, width = arguments.input_sensor(self.column)
        verb = "Resumed" if self.resumed else "Trained"
        downsampling = f", downsampled by {self.downsample}" if self.downsample > 1 else ""
        return (
            f"{verb} a column of {width}x{height} pixels{downsampling}.\n"
            f"Recordings: {self.recordings:,}. Events shown, over all passes: {self.events:,}."
        )


def train(
    recordings: arguments.Recordings,
    save: FilePath | None = None,
    *,
    column: Literal["auto", "paper", "small"] | pc.Circuit = "auto",
    epochs: int = 1,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    save_every: float = 30.0,
    progress: ProgressOption = None,
    **reading: Any,
) -> Training:
    """Train a PCL column on event recordings.

    In the first phase the features learn, without the predictive inhibition. In the second, only
    that inhibition learns. The cells start each recording at rest.

    Args:
        recordings: Event files, folders of them, or structured arrays.
        save: The file to save to, while training and at the end.
        column: "auto" scales a LIF column's fields to the sensor, and its input weights to the
            density of the events. "paper" and "small" are those of `column`. Or give your own
            circuit. To resume, "auto" stands for whichever of the three the file has.
        epochs: The passes over the recordings in each phase. Each pass has its own random order.
        seed: Draws the first weights and those orders.
        resume: Continue from `save` if it exists. The weights come out exactly as if training
            had never stopped.
        overwrite: Start again although `save` exists.
        save_every: The seconds of wall time between saves. An error or Ctrl-C saves too.
        progress: True for a bar, or a function to call with the recordings shown so far and their
            total over all passes.
        **reading: Options of `read_events`. Without `crop` or `downsample`, a large sensor is
            downsampled to at most 5,000 pixels, about as many as the paper's.
    """
    if not isinstance(epochs, int | np.integer) or not 1 <= epochs <= _MAX_EPOCHS:
        raise option_error("epochs= must be a whole number from 1, but got {!r}.", epochs)
    epochs = int(epochs)
    seed = int(as_seed(seed))
    if not (isinstance(save_every, numbers.Real) and save_every >= 0):
        raise option_error("save_every= must be at least 0 seconds, but got {!r}.", save_every)
    resumed = checkpoints.should_resume(save, resume, overwrite)
    resume_from = save if resumed else None

    sources = arguments.as_sources(recordings)
    if isinstance(column, str):  # A circuit of the user's has its size already.
        reading = _with_default_downsampling(reading, sources[0])
    opened = [pc.read_events(source, **reading) for source in sources]
    settings = {
        "column": _column_name(column, resume_from),
        "epochs": epochs,
        "seed": seed,
        "sensor": opened[0].full_sensor,
        "crop": opened[0].crop,
        "downsample": opened[0].downsample,
        "time_unit": reading.get("time_unit"),
        "camera": reading.get("camera"),
        "recordings": [arguments.recording_digest(source) for source in sources],
    }

    if resume_from is None:
        trainer = Trainer(Checkpoint(_untrained(column, opened, seed)), opened, epochs, seed)
    else:
        trainer = Trainer(checkpoints.load(resume_from, settings), opened, epochs, seed)
    arguments.require_sensor(opened, arguments.input_sensor(trainer.checkpoint.column))

    _run_and_save(trainer, save, settings, save_every, progress)
    end = trainer.checkpoint
    if end.events == 0:
        raise option_error("The recordings hold no events. Check them, and crop=.")
    return Training(end.column, len(opened), end.events, opened[0].downsample, resumed)


def _run_and_save(
    trainer: Trainer,
    path: FilePath | None,
    settings: dict[str, Any],
    save_every: float,
    progress: ProgressOption,
) -> None:
    """Run the trainer. Given a path, save every so many seconds, and however the run ends."""
    saved_at = time.monotonic()
    saved_position = trainer.checkpoint.position

    def save_if_new(checkpoint: Checkpoint) -> None:
        nonlocal saved_at, saved_position
        # Until an event has been shown, there is nothing worth replacing an earlier file with.
        if path is None or checkpoint.events == 0 or checkpoint.position == saved_position:
            return
        checkpoints.save(path, checkpoint, settings, trainer.total)
        saved_at = time.monotonic()
        saved_position = checkpoint.position

    with reporting(progress) as report:

        def on_checkpoint(checkpoint: Checkpoint) -> None:
            if time.monotonic() - saved_at >= save_every:
                save_if_new(checkpoint)
            report(checkpoint.shown, trainer.total)

        try:
            trainer.run(on_checkpoint)
        finally:
            save_if_new(trainer.checkpoint)


def _with_default_downsampling(
    reading: dict[str, Any], first_source: arguments.FileOrArray
) -> dict[str, Any]:
    """The options of `read_events`. Unless they crop or downsample, a large sensor is shrunk."""
    if reading.get("crop") is not None or reading.get("downsample") is not None:
        return reading
    height, width = pc.read_events(first_source, **reading).known_sensor()
    factor = math.ceil(math.sqrt(height * width / _MAX_PIXELS_BY_DEFAULT))
    return reading | {"downsample": factor}


def _untrained(
    column: ColumnSize | pc.Circuit, recordings: list[EventRecording], seed: int
) -> pc.Circuit:
    """The user's own circuit, or a new column of the named size for these recordings."""
    if not isinstance(column, str):
        return column

    height, width = recordings[0].known_sensor()
    max_pixels = _MAX_PIXELS[column]
    if height * width > max_pixels:
        cause = f"The {column} column takes up to {max_pixels:,} pixels, not {width}x{height}."
        raise option_error("{} Use downsample= or crop=.", cause)

    if column == "auto":
        return build(sizing.blueprint(recordings), seed)
    try:
        return pc.column("lif", column, sensor=(height, width), seed=seed)
    except pc.InputError as error:  # The sensor is too small for its fields.
        raise option_error('{} Downsample less, or use column="auto".', str(error)) from None


def _column_name(column: ColumnSize | pc.Circuit, resume_from: FilePath | None) -> str:
    """What a saved file calls the column: its size, or a digest of a user's own circuit."""
    if not isinstance(column, str):
        arguments.input_sensor(column)  # This refuses anything but a column.
        return arguments.column_digest(column)
    if column not in _MAX_PIXELS:
        raise unknown("column", column, _MAX_PIXELS)

    # On resuming, the default stands for whichever size the file has.
    if column == "auto" and resume_from is not None:
        saved = checkpoints.read_notes(resume_from).settings.get("column")
        if isinstance(saved, str) and saved in _MAX_PIXELS:
            return saved
    return column
