"""`encode`: the spikes of a trained column for event recordings, and what they say."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import pcdyn as pc
from pcdyn.camera import arguments, checkpoints, counting, scoring, streaming
from pcdyn.camera.checkpoints import TrainingNotes
from pcdyn.camera.counting import Counts
from pcdyn.core.errors import Message, option_error, unknown
from pcdyn.core.files import atomic_write, output_folder
from pcdyn.core.printing import aligned
from pcdyn.core.progress import ProgressOption
from pcdyn.io.events.recording import EventRecording
from pcdyn.io.reading import FilePath

if TYPE_CHECKING:
    import pandas as pd

_MAX_COUNTS = 500_000_000  # They take 2 GB.
# For each choice of controls, the number of conditions whose counts are kept.
_CONDITION_COUNTS = {"none": 1, "without": 2, "all": 4}
_COUNTS_FILE = "counts.npz"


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
    counts: Counts
    controls: dict[str, Counts]
    conditions: scoring.Scores
    correct: np.ndarray | None
    settings: dict[str, Any]
    trained_on: int | None
    unfinished: bool

    @property
    def decoding(self) -> float | None:
        """The cross-validated accuracy from the counts of all cells together."""
        return self.conditions["with"][scoring.ALL_CELLS]["decoding"]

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
        populations = self.controls.get("without")
        if not populations:
            return None
        return {name: self.conditions["with"][name]["deleted"] for name in populations}

    def summary(self) -> dict[str, Any]:
        """The totals, the scores and the settings, as plain values."""
        totals = {name: int(counts.sum()) for name, counts in self.counts.items()}
        events = totals.pop("input")
        return {
            "recordings": len(self.names),
            "events": events,
            "spikes": totals,
            "classes": None if self.labels is None else dict(Counter(self.labels)),
            "deleted": self.deleted,
            "decoding": self.decoding,
            "decoding_input": self.decoding_input,
            "chance": self.chance,
            "conditions": self.conditions,
            "settings": self.settings,
            "trained_on": self.trained_on,
            "unfinished": self.unfinished,
        }

    def sentences(self) -> list[str]:
        """The summary in words."""
        summary = self.summary()
        spikes = ", ".join(f"{count:,} {name}" for name, count in summary["spikes"].items())
        lines = [
            f"Recordings: {len(self.names):,}. Events: {summary['events']:,}. Spikes: {spikes}."
        ]

        all_cells = self.conditions["with"][scoring.ALL_CELLS]
        share = all_cells["deleted_share"]
        if share is not None:
            verb = "deleted" if share >= 0 else "added"
            lines.append(
                f"The learned inhibition {verb} {abs(all_cells['deleted']):,} spikes, "
                f"or {abs(share):.1%} of those fired without it."
            )

        if self.decoding is not None:
            lines += self._decoding_sentences()
        elif self.labels is not None:
            lines.append(f"Decoding needs two classes of at least {scoring.FOLDS} recordings each.")

        if self.unfinished:
            lines.append(Message("The column's training is unfinished. Continue with resume=True."))
        return lines

    def _decoding_sentences(self) -> list[str]:
        classes = len(Counter(self.labels))
        lines = [
            f"Decoding {classes} classes: {self.decoding:.1%} from the spike counts, and "
            f"{self.decoding_input:.1%} from the event counts. Chance is {self.chance:.1%}."
        ]

        all_cells = self.conditions["with"][scoring.ALL_CELLS]
        cost = all_cells["cost_points"]
        if cost is not None:
            verb = "costs" if cost >= 0 else "gains"
            lines.append(
                f"The inhibition {verb} {abs(cost):.1f} points of decoding, "
                f"with a 95% margin of {all_cells['cost_margin']:.1f}."
            )
        if self.trained_on:
            lines.append(f"The column learned from {self.trained_on:,} of these recordings.")
        return lines

    def table(self) -> list[list[str]]:
        """The conditions' scores as rounded text: a row of headings, then one for each layer."""
        return scoring.table(self.conditions)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each recording, with any label, and each population's total count."""
        import pandas as pd

        columns = {}
        if self.labels is not None:
            columns["label"] = list(self.labels)
        for name, counts in self.counts.items():
            columns[name] = counts.reshape(len(counts), -1).sum(axis=1)
        return pd.DataFrame(columns, index=pd.Index(self.names, name="recording"))

    def __repr__(self) -> str:
        return "\n".join([*self.sentences(), "", aligned(self.table(), gap=2, left=2)])


def encode(
    column: pc.Circuit | FilePath,
    recordings: arguments.Recordings,
    out: FilePath | None = None,
    *,
    labels: Sequence[Any] | None = None,
    controls: Literal["none", "without", "all"] = "without",
    progress: ProgressOption = None,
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
        progress: True for a bar in each pass, or a function to call with the recordings done so
            far in this pass and their total.
        **reading: Options of `read_events`.
    """
    if controls not in _CONDITION_COUNTS:
        raise unknown("choice of controls", controls, _CONDITION_COUNTS)
    column, notes = _load_column(column)
    sensor = arguments.input_sensor(column)
    column = column.freeze()

    sources = arguments.as_sources(recordings)
    opened = [_open_as_in_training(source, notes.settings, reading) for source in sources]
    arguments.require_sensor(opened, sensor)
    names = [recording.name for recording in opened]
    labels = _folder_labels(sources) if labels is None else np.atleast_1d(labels).tolist()
    if labels is not None and len(labels) != len(names):
        raise pc.InputError(f"Got {len(labels)} labels for {len(names)} recordings. Give one each.")

    if controls == "all" and not arguments.predictive_projections(column):
        raise option_error('controls="all" needs {} in the column.', " or ".join(pc.PREDICTIVE))
    _require_counts_fit(column, len(opened), _CONDITION_COUNTS[controls])

    file_names = {name: f"{name}_spikes.npy" for name in counting.neuron_populations(column)}
    # The spike files are finished last, so that a failure in any pass leaves none of them.
    with output_folder(out, _COUNTS_FILE, *file_names.values()), contextlib.ExitStack() as stack:
        spike_files = {}
        if out is not None:
            for name, file_name in file_names.items():
                spike_files[name] = stack.enter_context(counting.spike_file(Path(out, file_name)))

        counts = counting.count_spikes(column, opened, progress, spike_files)
        control_counts = _run_controls(controls, column, opened, counts, progress)
        if out is not None:
            _save_counts(Path(out, _COUNTS_FILE), names, labels, counts, control_counts)

    scored = scoring.score({"with": counts} | control_counts, labels)
    return Encoding(
        names=names,
        labels=labels,
        counts=counts,
        controls=control_counts,
        conditions=scored.conditions,
        correct=scored.correct,
        settings=_reported_settings(notes.settings, opened[0]),
        trained_on=_count_trained_on(sources, notes.settings),
        unfinished=notes.is_unfinished,
    )


def _load_column(column: pc.Circuit | FilePath) -> tuple[pc.Circuit, TrainingNotes]:
    """The circuit itself, or the one in a file with its latest weights and any notes on it."""
    if not isinstance(column, str | os.PathLike):
        return column, TrainingNotes({}, {})

    model, state = pc.load(column)
    arguments.input_sensor(model)  # This refuses any model but a column.
    notes = checkpoints.read_notes(column)
    if state is not None:
        model = model.learned(state)
    return model, notes


def _open_as_in_training(
    source: arguments.FileOrArray, training: dict[str, Any], reading: dict[str, Any]
) -> EventRecording:
    """Open a recording with the settings of training, except where `reading` says otherwise."""
    inherited = {key: training[key] for key in ("crop", "downsample") if key in training}
    options = inherited | reading
    recording = pc.read_events(source, **options)

    # Training's sensor and time unit only fill gaps, since a file that states others is right.
    gaps = {}
    if recording.full_sensor is None and training.get("sensor"):
        gaps["sensor"] = training["sensor"]
    if recording.time_unit is None and training.get("time_unit"):
        gaps["time_unit"] = training["time_unit"]
    if not gaps:
        return recording
    options |= gaps
    return pc.read_events(source, **options)


def _folder_labels(sources: list[arguments.FileOrArray]) -> list[str] | None:
    """The name of each file's folder, if all are files and those names differ."""
    folders = []
    for source in sources:
        if not isinstance(source, Path):
            return None
        folders.append(source.absolute().parent.name)
    return folders if len(set(folders)) > 1 else None


def _require_counts_fit(column: pc.Circuit, recordings: int, conditions: int) -> None:
    """Refuse work whose counts would not fit in memory."""
    height, width = arguments.input_sensor(column)
    neurons = sum(population.size for population in counting.neuron_populations(column).values())
    per_recording = 2 * height * width + conditions * neurons
    if recordings * per_recording > _MAX_COUNTS:
        cause = f"That needs over {_MAX_COUNTS:,} counts."
        raise option_error('{} Encode fewer at a time, or use controls="none".', cause)


def _run_controls(
    controls: str,
    column: pc.Circuit,
    recordings: list[EventRecording],
    counts: Counts,
    progress: ProgressOption,
) -> dict[str, Counts]:
    """The neurons' counts under each control, for a column whose own counts are `counts`."""
    inhibition = arguments.predictive_projections(column)
    if controls == "none" or not inhibition:
        return {}

    def count(circuit: pc.Circuit) -> Counts:
        return counting.without_input(counting.count_spikes(circuit, recordings, progress))

    uninhibited_column = column.without(inhibition)
    uninhibited = count(uninhibited_column)
    if controls == "without":
        return {"without": uninhibited}

    target = arguments.projections(column)[inhibition[0]].target

    def run_thinned(keep: float) -> Counts:
        return count(uninhibited_column.thinned(target, keep))

    return {
        "without": uninhibited,
        "random_during": scoring.random_during(counts, uninhibited, target, run_thinned),
        "random_after": scoring.random_after(counts, uninhibited),
    }


def _save_counts(
    path: Path,
    names: list[str],
    labels: Sequence[Any] | None,
    counts: Counts,
    control_counts: dict[str, Counts],
) -> None:
    """Write one .npz file, in which a control's arrays have names such as "simple_without"."""
    arrays: dict[str, Any] = {"names": names}
    if labels is not None:
        arrays["labels"] = labels
    arrays |= counts
    for control, populations in control_counts.items():
        for name, values in populations.items():
            arrays[f"{name}_{control}"] = values

    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)


def _reported_settings(training: dict[str, Any], recording: EventRecording) -> dict[str, Any]:
    """How the column was trained, as far as that is known, and how the recordings were read."""
    trained = {key: training[key] for key in ("column", "epochs", "seed") if key in training}
    read = {"crop": recording.crop, "downsample": recording.downsample, "dt": streaming.DT}
    return trained | read


def _count_trained_on(sources: list[arguments.FileOrArray], training: dict[str, Any]) -> int | None:
    """How many of the recordings the column learned from, or None if that is unknown."""
    trained_digests = set(training.get("recordings", ()))
    if not trained_digests:
        return None
    return len([x for x in sources if arguments.recording_digest(x) in trained_digests])
