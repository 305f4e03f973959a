"""`encode`: the spikes of a trained column for event recordings, and what they say."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

import pcdyn as pc
from pcdyn.camera import streaming
from pcdyn.camera.training import training_notes
from pcdyn.core.errors import Message
from pcdyn.core.files import atomic_write, output_folder
from pcdyn.io.events.recording import EventRecording
from pcdyn.io.reading import FilePath

if TYPE_CHECKING:
    import pandas as pd

SPIKE = np.dtype([("recording", np.int32), ("t", np.int64), ("cell", np.int32)])
_MOST_COUNTS = 500_000_000
_FOLDS = 5


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """What `encode` returns.

    Attributes:
        names: The recordings' names.
        labels: The class of each recording, if there are classes.
        counts: For "input" and each population, its spike counts as [recordings, *shape].
        decoding: The cross-validated accuracy from the counts of all cells together. None without
            two classes of at least five recordings each.
        decoding_input: The same from the counts of the input events.
        trained_on: How many of the recordings the column learned from. None if it is unknown.
        unfinished: Whether the column comes from training that stopped early.
    """

    names: list[str]
    labels: Sequence[Any] | None
    counts: dict[str, np.ndarray]
    decoding: float | None
    decoding_input: float | None
    trained_on: int | None
    unfinished: bool

    def summary(self) -> dict[str, Any]:
        """The totals and the accuracies, as plain values."""
        totals = {name: int(counts.sum()) for name, counts in self.counts.items()}
        return {
            "recordings": len(self.names),
            "events": totals.pop("input"),
            "spikes": totals,
            "classes": None if self.labels is None else dict(Counter(self.labels)),
            "decoding": self.decoding,
            "decoding_input": self.decoding_input,
            "trained_on": self.trained_on,
            "unfinished": self.unfinished,
        }

    def sentences(self) -> list[str]:
        """The summary in words."""
        totals = self.summary()
        spikes = ", ".join(f"{count:,} {name}" for name, count in totals["spikes"].items())
        lines = [
            f"Recordings: {len(self.names):,}. Events: {totals['events']:,}. Spikes: {spikes}."
        ]
        if self.decoding is not None:
            lines.append(
                f"Decoding {len(totals['classes'])} classes: {self.decoding:.1%} from the spike "
                f"counts, and {self.decoding_input:.1%} from the event counts."
            )
            if self.trained_on:
                lines.append(f"The column learned from {self.trained_on:,} of these recordings.")
        elif self.labels is not None:
            lines.append(f"Decoding needs two classes, and {_FOLDS} recordings of each class.")
        if self.unfinished:
            lines.append(Message("The column's training is unfinished. Continue with resume=True."))
        return lines

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each recording, with any label, and each population's total count."""
        import pandas as pd

        totals = {name: x.reshape(len(x), -1).sum(1) for name, x in self.counts.items()}
        labels = {} if self.labels is None else {"label": list(self.labels)}
        return pd.DataFrame(labels | totals, index=pd.Index(self.names, name="recording"))

    def __repr__(self) -> str:
        return "\n".join(self.sentences())


def encode(
    column: pc.Circuit | FilePath,
    recordings: streaming.Sources,
    out: FilePath | None = None,
    *,
    labels: Sequence[Any] | None = None,
    progress: streaming.OnProgress | None = None,
    **reading: Any,
) -> Encoding:
    """Run a column on event recordings, with learning off. The cells start each one at rest.

    Args:
        column: A circuit, or a saved one. A file from `train` brings its crop and downsampling,
            and its sensor size and time unit for recordings that state none.
        recordings: Event files, folders of them, or structured arrays.
        out: A folder for counts.npz, and for each population's spikes in NAME_spikes.npy. Those
            have the fields recording, t (µs, on the recording's clock) and cell (a flat index).
        labels: The class of each recording. By default, files in several folders are labelled
            with the name of the folder that holds each.
        progress: Called with the recordings done so far, and their total.
        **reading: Options of `read_events`.
    """
    training, done = {}, {}
    if isinstance(column, str | os.PathLike):
        model, state = pc.load(column)
        streaming.input_sensor(model)
        training, done = training_notes(column)
        column = model if state is None else model.learned(state)
    sensor = streaming.input_sensor(column)
    assert isinstance(column, pc.Circuit)
    sources = streaming.as_sources(recordings)
    opened = [_open(source, training, reading) for source in sources]
    streaming.require_sensor(opened, sensor)
    names = [recording.name for recording in opened]
    labels = _folders(sources) if labels is None else np.atleast_1d(labels).tolist()
    if labels is not None and len(labels) != len(names):
        raise pc.InputError(f"Got {len(labels)} labels for {len(names)} recordings. Give one each.")

    cells = {n: x for n, x in column.parts.items() if isinstance(x, pc.AbstractNeuron)}
    populations: dict[str, Any] = {"input": column.parts["input"], **cells}
    if len(names) * sum(x.size for x in populations.values()) > _MOST_COUNTS:
        raise pc.InputError(f"That needs over {_MOST_COUNTS:,} counts. Encode fewer at a time.")
    counts = {n: np.zeros((len(names), *x.shape), np.int32) for n, x in populations.items()}
    files = {name: f"{name}_spikes.npy" for name in cells}

    with output_folder(out, "counts.npz", *files.values()), contextlib.ExitStack() as stack:
        writers = {}
        if out is not None:
            writers = {n: stack.enter_context(_spike_file(Path(out, x))) for n, x in files.items()}
        frozen = column.freeze()
        for number, recording in enumerate(opened):
            _run(frozen, recording, number, counts, writers)
            if progress:
                progress(number + 1, len(opened))
        if out is not None:
            tables = {"names": names, **({} if labels is None else {"labels": labels}), **counts}
            with atomic_write(Path(out, "counts.npz")) as file:
                np.savez_compressed(file, **tables)

    known = set(training.get("recordings", ()))
    return Encoding(
        names,
        labels,
        counts,
        decoding=_decode([counts[name] for name in cells], labels),
        decoding_input=_decode([counts["input"]], labels),
        trained_on=sum(streaming.digest(x) in known for x in sources) if known else None,
        unfinished=done.get("shown") != done.get("of"),
    )


def _open(source: Any, training: dict[str, Any], reading: dict[str, Any]) -> EventRecording:
    """Read a recording as those for training were read, except where `reading` says otherwise."""
    options = {key: training[key] for key in ("crop", "downsample") if key in training} | reading
    recording = pc.read_events(source, **options)
    stated = {"sensor": recording.full_sensor, "time_unit": recording.time_unit}
    lacking = {key: training[key] for key in stated if not stated[key] and training.get(key)}
    return pc.read_events(source, **options | lacking) if lacking else recording


def _run(
    column: pc.Circuit,
    recording: EventRecording,
    number: int,
    counts: dict[str, np.ndarray],
    writers: dict[str, BinaryIO],
) -> None:
    cells = {name: totals for name, totals in counts.items() if name != "input"}
    state, record = None, [f"{name}.spikes" for name in cells]
    heard = counts["input"][number].reshape(-1)
    for block in streaming.blocks(recording):
        heard += np.bincount(block.channels, minlength=len(heard))
        every = streaming.DT if writers else block.duration
        run = streaming.present(column, block, state, record=record, every=every)
        state = run.state
        for name, totals in cells.items():
            fired = np.asarray(run[f"{name}.spikes"])
            totals[number] += fired.sum(axis=0).astype(np.int32)
            if name in writers:
                step, cell = np.divmod(np.flatnonzero(fired > 0), fired[0].size)
                t = block.start_us + (step + 1) * round(1000 * streaming.DT)
                spikes = np.rec.fromarrays([np.full(len(t), number), t, cell], SPIKE)
                writers[name].write(spikes.tobytes())


@contextlib.contextmanager
def _spike_file(path: Path) -> Iterator[BinaryIO]:
    """A .npy file that grows. NumPy pads its header so that the length can be filled in later."""
    with atomic_write(path) as file:

        def write_header(length: int) -> None:
            header = {"descr": SPIKE.descr, "fortran_order": False, "shape": (length,)}
            np.lib.format.write_array_header_1_0(file, header)

        write_header(0)
        start = file.tell()
        yield file
        length = (file.tell() - start) // SPIKE.itemsize
        file.seek(0)
        write_header(length)


def _folders(sources: list[Path | np.ndarray]) -> list[str] | None:
    names = [source.absolute().parent.name for source in sources if isinstance(source, Path)]
    return names if len(names) == len(sources) and len(set(names)) > 1 else None


def _decode(counts: list[np.ndarray], labels: Sequence[Any] | None) -> float | None:
    sizes = Counter(labels or ()).values()
    if len(sizes) < 2 or min(sizes) < _FOLDS:
        return None
    features = np.hstack([x.reshape(len(x), -1) for x in counts])
    return pc.analysis.decode(features, np.asarray(labels), folds=_FOLDS)
