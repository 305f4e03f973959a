"""`train`: a PCL column learns from event recordings, and saves as it goes."""

import dataclasses
import hashlib
import itertools
import json
import math
import numbers
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import equinox as eqx
import numpy as np

import pcdyn as pc
from pcdyn.camera import sizing, streaming
from pcdyn.core.counts import as_seed
from pcdyn.core.errors import option_error, unknown
from pcdyn.io.events.recording import EventRecording
from pcdyn.io.reading import FilePath
from pcdyn.spiking.column import build

if TYPE_CHECKING:
    import pandas as pd

# These keep a column within about 100 million synapses, which take 4 GB while they learn.
_MAX_PIXELS = {"auto": 346 * 260, "paper": 150 * 150, "small": 346 * 260}
_USUAL_PIXELS = 5_000
_COUNTERS = ("shown", "blocks", "events")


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
        height, width = streaming.input_sensor(self.column)
        facts = {key: value for key, value in vars(self).items() if key != "column"}
        return {"width": width, "height": height, **facts}

    def to_pandas(self) -> "pd.DataFrame":
        """The summary as a table of one row."""
        import pandas as pd

        return pd.DataFrame([self.summary()])

    def __repr__(self) -> str:
        height, width = streaming.input_sensor(self.column)
        shrunk = f", downsampled by {self.downsample}" if self.downsample > 1 else ""
        return (
            f"{'Resumed' if self.resumed else 'Trained'} a column of {width}x{height} pixels"
            f"{shrunk}.\nRecordings: {self.recordings:,}. "
            f"Events shown, over all passes: {self.events:,}."
        )


class _Place(NamedTuple):
    """How far training has come. With the plan, it is all that is needed to go on.

    Attributes:
        shown: The recordings that are finished, over all passes.
        blocks: The blocks of the next recording that are finished.
    """

    column: pc.Circuit
    state: pc.State | None = None
    shown: int = 0
    blocks: int = 0
    events: int = 0


def train(
    recordings: streaming.Sources,
    save: FilePath | None = None,
    *,
    column: Literal["auto", "paper", "small"] | pc.Circuit = "auto",
    epochs: int = 1,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    save_every: float = 30.0,
    progress: streaming.OnProgress | None = None,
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
        progress: Called with the recordings shown so far, and their total.
        **reading: Options of `read_events`. Without `crop` or `downsample`, a large sensor is
            downsampled to at most 5,000 pixels, about as many as the paper's.
    """
    if not isinstance(epochs, int | np.integer) or not 1 <= epochs < 2**31:
        raise option_error("epochs= must be a whole number from 1, but got {!r}.", epochs)
    epochs, seed = int(epochs), int(as_seed(seed))
    if not (isinstance(save_every, numbers.Real) and save_every >= 0):
        raise option_error("save_every= must be at least 0 seconds, but got {!r}.", save_every)
    resumed = _is_resumed(save, resume, overwrite)
    sources = streaming.as_sources(recordings)
    opened = _open(sources, reading, shrink=isinstance(column, str))
    first = opened[0]
    plan = {
        "column": _column_name(column, save if resumed else None),
        "epochs": epochs,
        "seed": seed,
        "sensor": first.full_sensor,
        "crop": first.crop,
        "downsample": first.downsample,
        "time_unit": reading.get("time_unit"),
        "camera": reading.get("camera"),
        "recordings": [streaming.digest(source) for source in sources],
    }
    if resumed and save is not None:
        place = _restored(save, plan)
    else:
        place = _Place(_new_column(column, opened, seed) if isinstance(column, str) else column)
    streaming.require_sensor(opened, streaming.input_sensor(place.column))
    total = (2 if streaming.predictive(place.column) else 1) * epochs * len(opened)

    def checkpoint() -> float:
        if save is not None:
            done = {key: getattr(place, key) for key in _COUNTERS} | {"of": total}
            pc.save(save, place.column, place.state, notes={"training": plan, "progress": done})
        return time.monotonic()

    saved_at, saved = time.monotonic(), (place.shown, place.blocks)
    try:
        for place in _advance(place, opened, epochs, seed, total):  # noqa: B020
            if place.events and time.monotonic() - saved_at >= save_every:
                saved_at, saved = checkpoint(), (place.shown, place.blocks)
            if progress:
                progress(place.shown, total)
    finally:
        if place.events and saved != (place.shown, place.blocks):
            checkpoint()
    if not place.events:
        raise option_error("The recordings hold no events. Check them, and crop=.")
    return Training(place.column, len(opened), place.events, first.downsample, resumed)


def _advance(
    place: _Place, recordings: list[EventRecording], epochs: int, seed: int, total: int
) -> Iterator[_Place]:
    """Train, and give the place reached after each block and after each recording."""
    predictive = streaming.predictive(place.column)
    features = [name for name in streaming.projections(place.column) if name not in predictive]
    while place.shown < total:
        number, turn = divmod(place.shown, len(recordings))
        column = place.column
        learner = column.without(*predictive) if number < epochs else column.freeze(*features)
        for index in np.random.default_rng([seed, number]).permutation(len(recordings))[turn:]:
            for block in itertools.islice(streaming.blocks(recordings[index]), place.blocks, None):
                state = streaming.present(learner, block, place.state).state
                learner, column = _with_weights(state, learner, column)
                events = place.events + len(block.channels)
                yield (place := _Place(column, state, place.shown, place.blocks + 1, events))
            yield (place := _Place(column, None, place.shown + 1, 0, place.events))


def _with_weights(state: pc.State, learner: pc.Circuit, column: pc.Circuit) -> list[pc.Circuit]:
    """As `Circuit.learned`, without checking weights again, which costs more than a short run."""
    names, variables = streaming.projections(learner), state.variables()
    weights = [variables[f"{name}.weight"] for name in names]
    return [
        eqx.tree_at(lambda x: [x.parts[name].weight for name in names], circuit, weights)
        for circuit in (learner, column)
    ]


def _open(sources: list[Any], reading: dict[str, Any], shrink: bool) -> list[EventRecording]:
    if shrink and reading.get("crop") is None and reading.get("downsample") is None:
        pixels = math.prod(pc.read_events(sources[0], **reading).known_sensor())
        reading = reading | {"downsample": math.ceil(math.sqrt(pixels / _USUAL_PIXELS))}
    return [pc.read_events(source, **reading) for source in sources]


def _new_column(size: Any, recordings: list[EventRecording], seed: int) -> pc.Circuit:
    height, width = sensor = recordings[0].known_sensor()
    if height * width > _MAX_PIXELS[size]:
        cause = f"The {size} column takes up to {_MAX_PIXELS[size]:,} pixels, not {width}x{height}."
        raise option_error("{} Use downsample= or crop=.", cause)
    if size == "auto":
        return build(sizing.blueprint(recordings), seed)
    try:
        return pc.column("lif", size, sensor=sensor, seed=seed)
    except pc.InputError as error:
        raise option_error('{} Downsample less, or use column="auto".', str(error)) from None


def _column_name(column: str | pc.Circuit, resumed: FilePath | None) -> str:
    """What a saved file calls the column: its size, or a fingerprint of a user's own circuit."""
    if isinstance(column, str):
        if column not in _MAX_PIXELS:
            raise unknown("column", column, _MAX_PIXELS)
        saved = training_notes(resumed)[0].get("column") if resumed else None
        return str(saved) if column == "auto" and saved in tuple(_MAX_PIXELS) else column
    streaming.input_sensor(column)
    found = hashlib.sha256()
    for path, value in pc.parameters(column).items():
        found.update(path.encode() + np.asarray(value).tobytes())
    return found.hexdigest()[:16]


def _is_resumed(save: FilePath | None, resume: bool, overwrite: bool) -> bool:
    if resume and (overwrite or save is None):
        raise option_error("resume=True needs save=, and cannot go with overwrite=True.")
    if save is None:
        return False
    folder = Path(save).resolve().parent
    if Path(save).is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise pc.InputError(f"Cannot save to {save}. Name a file in a folder that you can write.")
    if not Path(save).exists():
        return False
    if not (resume or overwrite):
        raise option_error(
            "{} exists. Continue it with resume=True, replace it with overwrite=True, "
            "or save to another file.",
            save,
        )
    return resume


def _restored(save: FilePath, plan: dict[str, Any]) -> _Place:
    trained, done = training_notes(save)
    if not trained:
        raise pc.InputError(f"{save} was not written by train, so it cannot be resumed.")
    for key, value in json.loads(json.dumps(plan)).items():
        if (old := trained.get(key)) != value:
            change = "other recordings" if key == "recordings" else f"{key} {old}, not {value}"
            raise pc.InputError(
                f"{save} was trained with {change}. Resume with the same recordings and options, "
                "or save to another file."
            )
    column, state = pc.load(save)
    return _Place(column, state, *(done[key] for key in _COUNTERS))


def training_notes(path: FilePath) -> tuple[dict[str, Any], dict[str, int]]:
    """The plan and the progress in a file from `train`. A user's own notes give neither."""
    match pc.io.describe(path).get("notes"):
        case {
            "training": {"recordings": list()} as plan,
            "progress": {"shown": int(), "blocks": int(), "events": int()} as done,
        }:
            return dict(plan), dict(done)
    return {}, {}
