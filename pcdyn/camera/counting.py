"""One pass of a column over recordings: counting its spikes, and writing them to files."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from jaxtyping import Int

import pcdyn as pc
from pcdyn.camera import streaming
from pcdyn.core.files import atomic_write
from pcdyn.core.progress import ProgressOption, reporting
from pcdyn.io.events.recording import EventRecording

Counts = dict[str, Int[np.ndarray, "recordings *cells"]]
"""By population: how many spikes each cell fired in each recording."""

SPIKE = np.dtype([("recording", np.int32), ("t", np.int64), ("cell", np.int32)])
"""A spike in a file: its recording's number, its time in µs, and its cell's flat index."""

_STEP_US = round(streaming.US_PER_MS * streaming.DT)


def neuron_populations(column: pc.Circuit) -> dict[str, pc.AbstractNeuron]:
    """A column's populations of neurons, by name. Its input is not one of them."""
    parts = column.parts
    return {name: part for name, part in parts.items() if isinstance(part, pc.AbstractNeuron)}


def without_input(counts: Counts) -> Counts:
    """The counts of the neurons alone."""
    return {name: values for name, values in counts.items() if name != "input"}


def count_spikes(
    column: pc.Circuit,
    recordings: list[EventRecording],
    progress: ProgressOption,
    spike_files: Mapping[str, BinaryIO] | None = None,
) -> Counts:
    """The counts of the input and of each population of neurons.

    Args:
        column: The column to run, from rest for each recording.
        recordings: Its inputs.
        progress: Follows the recordings that are done.
        spike_files: By population, a file from `spike_file` to which to add every spike.
    """
    input_population = column.parts["input"]
    assert isinstance(input_population, pc.SpikeSource)
    populations = {"input": input_population, **neuron_populations(column)}
    counts = {
        name: np.zeros((len(recordings), *population.shape), np.int32)
        for name, population in populations.items()
    }

    with reporting(progress) as report:
        for number, recording in enumerate(recordings):
            _count_recording(column, recording, number, counts, spike_files or {})
            report(number + 1, len(recordings))
    return counts


def _count_recording(
    column: pc.Circuit,
    recording: EventRecording,
    number: int,
    counts: Counts,
    spike_files: Mapping[str, BinaryIO],
) -> None:
    """Run one recording, and add its spikes to row `number` of `counts` and to any files."""
    neuron_counts = without_input(counts)
    input_counts = counts["input"][number].reshape(-1)  # A view, with an entry for each channel.
    record = [f"{name}.spikes" for name in neuron_counts]

    state = None
    for block in streaming.blocks(recording):
        input_counts += np.bincount(block.channels, minlength=len(input_counts))
        run = pc.simulate(
            column,
            {"input": block.input},
            duration=block.duration,
            dt=streaming.DT,
            state=state,
            record=record,
            # A sample sums the spikes since the last, so only the files need one at every step.
            every=streaming.DT if spike_files else block.duration,
        )
        state = run.state

        for name, totals in neuron_counts.items():
            fired = np.asarray(run[f"{name}.spikes"])
            totals[number] += fired.sum(axis=0).astype(np.int32)
            if name in spike_files:
                spikes = _list_spikes(fired, number, block.start_us)
                spike_files[name].write(spikes.tobytes())


def _list_spikes(fired: np.ndarray, recording_number: int, start_us: int) -> np.ndarray:
    """An array of `SPIKE`, from a block's spikes as [steps, *cells]."""
    cell_count = fired[0].size
    steps, cells = np.divmod(np.flatnonzero(fired > 0), cell_count)

    spikes = np.empty(len(steps), SPIKE)
    spikes["recording"] = recording_number
    spikes["t"] = start_us + (steps + 1) * _STEP_US  # A spike is dated at the end of its step.
    spikes["cell"] = cells
    return spikes


@contextlib.contextmanager
def spike_file(path: Path) -> Iterator[BinaryIO]:
    """A .npy file to which the bytes of any number of `SPIKE`s can be written.

    Its length is filled in at the end. NumPy pads the header so that any length fits.
    """
    with atomic_write(path) as file:
        _write_header(file, length=0)
        header_bytes = file.tell()
        yield file

        length = (file.tell() - header_bytes) // SPIKE.itemsize
        file.seek(0)
        _write_header(file, length)


def _write_header(file: BinaryIO, length: int) -> None:
    header = {"descr": SPIKE.descr, "fortran_order": False, "shape": (length,)}
    np.lib.format.write_array_header_1_0(file, header)
