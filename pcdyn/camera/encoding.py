"""`encode`: the spikes of a trained column for event recordings, and what they say."""

import contextlib
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, cast

import numpy as np

import pcdyn as pc
from pcdyn.camera import scoring, streaming
from pcdyn.camera.training import training_notes
from pcdyn.core.errors import Message, option_error, unknown
from pcdyn.core.files import atomic_write, output_folder
from pcdyn.core.printing import aligned
from pcdyn.io.events.recording import EventRecording
from pcdyn.io.reading import FilePath
from pcdyn.spiking.projection import Synapses

if TYPE_CHECKING:
    import pandas as pd

SPIKE = np.dtype([("recording", np.int32), ("t", np.int64), ("cell", np.int32)])
_MAX_COUNTS = 500_000_000
_RUNS = {"none": 1, "without": 2, "all": 4}


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """What `encode` returns.

    Attributes:
        names: The recordings' names.
        labels: The class of each recording, if there are classes.
        counts: For "input" and each population, its spike counts as [recordings, *shape].
        controls: The populations' counts under each control, by its name. See `encode`.
        conditions: For "with" (the column as it is) and each control, the scores of each population
            and of "all cells": spikes, deleted, deleted_share, decoding, decoding_sd,
            decoding_folds, cost_points and cost_margin (95 %). Deletions and costs are counted from
            "without". Decoding is None without two classes of at least five recordings each.
        correct: Whether each recording is decoded rightly from all cells, if there is decoding.
        settings: How the recordings were read and, for a file from `train`, how it was trained.
        trained_on: How many of the recordings the column learned from. None if it is unknown.
        unfinished: Whether the column comes from training that stopped early.
    """

    names: list[str]
    labels: Sequence[Any] | None
    counts: scoring.Counts
    controls: dict[str, scoring.Counts]
    conditions: scoring.Scores
    correct: np.ndarray | None
    settings: dict[str, Any]
    trained_on: int | None
    unfinished: bool

    @property
    def decoding(self) -> float | None:
        """The cross-validated accuracy from the counts of all cells together."""
        return self.conditions["with"][scoring.ALL]["decoding"]

    @property
    def decoding_input(self) -> float | None:
        """The same from the counts of the input events."""
        return self.conditions["with"]["input"]["decoding"]

    @property
    def chance(self) -> float | None:
        """The accuracy of always naming the largest class, if there is decoding."""
        if self.decoding is None:
            return None
        return max(Counter(self.labels).values()) / len(self.names)

    @property
    def deleted(self) -> dict[str, int] | None:
        """How many fewer spikes each population fires than without the learned inhibition."""
        found = {n: self.conditions["with"][n]["deleted"] for n in self.controls.get("without", ())}
        return found or None

    def summary(self) -> dict[str, Any]:
        """The totals, the scores and the settings, as plain values."""
        totals = {name: int(counts.sum()) for name, counts in self.counts.items()}
        facts = "deleted decoding decoding_input chance conditions settings trained_on unfinished"
        return {
            "recordings": len(self.names),
            "events": totals.pop("input"),
            "spikes": totals,
            "classes": None if self.labels is None else dict(Counter(self.labels)),
            **{name: getattr(self, name) for name in facts.split()},
        }

    def sentences(self) -> list[str]:
        """The summary in words."""
        totals, cells = self.summary(), self.conditions["with"][scoring.ALL]
        spikes = ", ".join(f"{count:,} {name}" for name, count in totals["spikes"].items())
        lines = [
            f"Recordings: {len(self.names):,}. Events: {totals['events']:,}. Spikes: {spikes}."
        ]
        if (share := cells["deleted_share"]) is not None:
            lines.append(
                f"The learned inhibition {'deleted' if share >= 0 else 'added'} "
                f"{abs(cells['deleted']):,} spikes, or {abs(share):.1%} of those fired without it."
            )
        if self.decoding is not None:
            lines.append(
                f"Decoding {len(totals['classes'])} classes: {self.decoding:.1%} from the spike "
                f"counts, and {self.decoding_input:.1%} from the event counts. "
                f"Chance is {self.chance:.1%}."
            )
            if (cost := cells["cost_points"]) is not None:
                lines.append(
                    f"The inhibition {'costs' if cost >= 0 else 'gains'} {abs(cost):.1f} points of "
                    f"decoding, with a 95% margin of {cells['cost_margin']:.1f}."
                )
            if self.trained_on:
                lines.append(f"The column learned from {self.trained_on:,} of these recordings.")
        elif self.labels is not None:
            lines.append(f"Decoding needs two classes of at least {scoring.FOLDS} recordings each.")
        if self.unfinished:
            lines.append(Message("The column's training is unfinished. Continue with resume=True."))
        return lines

    def table(self) -> list[list[str]]:
        """The conditions' scores as rounded text: a row of headings, then one for each layer."""
        return scoring.table(self.conditions)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each recording, with any label, and each population's total count."""
        import pandas as pd

        totals = {name: x.reshape(len(x), -1).sum(1) for name, x in self.counts.items()}
        labels = {} if self.labels is None else {"label": list(self.labels)}
        return pd.DataFrame(labels | totals, index=pd.Index(self.names, name="recording"))

    def __repr__(self) -> str:
        return "\n".join([*self.sentences(), "", aligned(self.table(), gap=2, left=2)])


def encode(
    column: pc.Circuit | FilePath,
    recordings: streaming.Sources,
    out: FilePath | None = None,
    *,
    labels: Sequence[Any] | None = None,
    controls: Literal["none", "without", "all"] = "without",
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
        controls: "without" also runs the column without its `PREDICTIVE` inhibition, if it has any.
            "all" adds two that delete as many of that run's spikes at random. In "random_during"
            no cell hears the deleted spikes, and matching their number takes several more passes.
            "random_after" thins each recording's finished counts by cell, as PCL's authors do.
        progress: Called with the recordings done so far in this pass, and their total.
        **reading: Options of `read_events`.
    """
    if controls not in _RUNS:
        raise unknown("choice of controls", controls, _RUNS)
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

    column, inhibition = column.freeze(), streaming.predictive(column)
    if controls == "all" and not inhibition:
        raise option_error('controls="all" needs {} in the column.', " or ".join(pc.PREDICTIVE))
    cells = _cells(column)
    each = 2 * sensor[0] * sensor[1] + _RUNS[controls] * sum(x.size for x in cells.values())
    if len(names) * each > _MAX_COUNTS:
        cause = f"That needs over {_MAX_COUNTS:,} counts."
        raise option_error('{} Encode fewer at a time, or use controls="none".', cause)
    files = {name: f"{name}_spikes.npy" for name in cells}

    with output_folder(out, "counts.npz", *files.values()), contextlib.ExitStack() as stack:
        writers = {}
        if out is not None:
            writers = {n: stack.enter_context(_spike_file(Path(out, x))) for n, x in files.items()}
        count = functools.partial(_count, recordings=opened, progress=progress)
        counts, others = count(column, writers=writers), {}
        if inhibition and controls != "none":
            bare = column.without(inhibition)
            others["without"] = without = count(bare)
            if controls == "all":
                target = cast(Synapses, column.parts[inhibition[0]]).target
                others |= scoring.random_controls(
                    counts, without, target, lambda keep: count(bare.thinned(target, keep))
                )
        others = {key: {name: x[name] for name in cells} for key, x in others.items()}
        if out is not None:
            tables = {"names": names, **({} if labels is None else {"labels": labels}), **counts}
            tables |= {f"{name}_{key}": x[name] for key, x in others.items() for name in cells}
            with atomic_write(Path(out, "counts.npz")) as file:
                np.savez_compressed(file, **tables)

    known = set(training.get("recordings", ()))
    settings = {key: training[key] for key in ("column", "epochs", "seed") if key in training}
    settings |= {"crop": opened[0].crop, "downsample": opened[0].downsample, "dt": streaming.DT}
    return Encoding(
        names,
        labels,
        counts,
        others,
        *scoring.scores({"with": counts} | others, labels),
        settings,
        trained_on=sum(streaming.digest(x) in known for x in sources) if known else None,
        unfinished=done.get("shown") != done.get("of"),
    )


def _cells(column: pc.Circuit) -> dict[str, pc.AbstractNeuron]:
    return {name: x for name, x in column.parts.items() if isinstance(x, pc.AbstractNeuron)}


def _count(
    column: pc.Circuit,
    recordings: list[EventRecording],
    progress: streaming.OnProgress | None,
    writers: dict[str, BinaryIO] | None = None,
) -> scoring.Counts:
    """One pass over the recordings."""
    populations: dict[str, Any] = {"input": column.parts["input"], **_cells(column)}
    counts = {n: np.zeros((len(recordings), *x.shape), np.int32) for n, x in populations.items()}
    for number, recording in enumerate(recordings):
        _run(column, recording, number, counts, writers or {})
        if progress:
            progress(number + 1, len(recordings))
    return counts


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
