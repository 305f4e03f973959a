"""A program loaded onto the arrays of one run: its frames, filled in with their addresses."""

import math
from typing import Any

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.spiking.engine.kernel import cache
from pcdyn.spiking.engine.kernel.layout import FrameSpec
from pcdyn.spiking.engine.kernel.program import (
    FIRST_STEP,
    LAST_STEP,
    NEXT_SAMPLE,
    RESET_PERIOD,
    SAMPLE_STEPS,
    Program,
)
from pcdyn.spiking.engine.kernel.runtime.frames import FIRST_OPERAND, Appending, Copy, Job, Run
from pcdyn.spiking.engine.kernel.runtime.machine import FLAGS_PER_WORD
from pcdyn.spiking.engine.outcome import OUT_OF_BOUNDS
from pcdyn.spiking.engine.step.keys import Key, Kind, recording_key, spike_list_key
from pcdyn.spiking.engine.step.stages import SPIKE_LIST_COLUMNS, SpikeBuffer

HostArrays = dict[Key, np.ndarray]

_CACHE_LINE_BYTES = 64
_BYTES_PER_VISIT = 16  # Copying so many counts as much work as visiting one place.


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that JAX takes them without a copy."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + _CACHE_LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE_BYTES
    return raw[start : start + n_bytes].view(dtype).reshape(shape)


class LoadedProgram:
    """The frames of one call. It keeps alive all the memory that they point into.

    Args:
        program: The program.
        perturbed: The keys of the arrays that have derivatives.
        arrays: Those that the program reads, and those that it changes in place.
        list_capacity: The most rows that a spike list gets before `take_spikes` empties it.

    Attributes:
        run_frame: The driver's frame.
        barrier_count: How many times any thread has come to a barrier.
    """

    def __init__(
        self, program: Program, perturbed: frozenset[Key], arrays: HostArrays, list_capacity: int
    ) -> None:
        _check_bounds(program, arrays)
        self.program = program
        self.perturbed = perturbed
        self.arrays = dict(arrays)
        for buffer in program.spike_buffers.values():
            self.arrays |= _fired_lists(buffer, arrays[buffer.key])
        for path in program.list_sizes:
            rows = np.empty((list_capacity, SPIKE_LIST_COLUMNS), np.int32)
            self.arrays[spike_list_key(path)] = rows

        # What each key stands for in a frame.
        self._slot_values = {key: array.ctypes.data for key, array in self.arrays.items()}
        self._slot_values[FIRST_STEP] = int(arrays[FIRST_STEP])

        self._appending_frames: dict[Key, np.ndarray] = {}
        samples = self._sample_frames()
        resets = self._reset_frames()
        self._frames = samples + resets + self._job_frames()
        self._frame_addresses = np.array([frame.ctypes.data for frame in self._frames], np.int64)
        self._sample_steps = arrays[SAMPLE_STEPS].astype(np.int64)
        # It has a cache line to itself, since all threads keep reading it.
        self.barrier_count = aligned_zeros((_CACHE_LINE_BYTES // 8,), np.int64)

        reset_bytes = sum(int(frame[Copy.N_BYTES]) for frame in resets)
        self.run_frame = self._filled(
            {
                Run.PROGRAM: self._frame_addresses.ctypes.data,
                Run.RESETS_START: len(samples),
                Run.JOBS_START: len(samples) + len(resets),
                Run.PROGRAM_END: len(self._frames),
                Run.LAST_STEP: int(arrays[LAST_STEP]),
                Run.RESET_PERIOD: max(int(arrays[RESET_PERIOD]), 1),
                Run.RESET_WORK: reset_bytes // _BYTES_PER_VISIT,
                Run.SAMPLE_STEPS: self._sample_steps.ctypes.data,
                Run.N_SAMPLES: len(self._sample_steps),
                Run.BARRIER_COUNT: self.barrier_count.ctypes.data,
                Run.NEXT_STEP: FIRST_STEP,
                Run.NEXT_SAMPLE: max(int(arrays[NEXT_SAMPLE]), 0),
            }
        )

    def take_spikes(self) -> HostArrays:
        """Empty each spike list, and give its rows. Those of units that were not chosen are cut."""
        taken = {}
        for key, frame in self._appending_frames.items():
            rows = self.arrays[key][: frame[Appending.LENGTH]]
            taken[key] = rows.compress(rows[:, -1] > 0, axis=0)
            frame[Appending.LENGTH] = 0
        return taken

    def _job_frames(self) -> list[np.ndarray]:
        switched_on = frozenset(key for key in self.program.switches if self.arrays[key])
        frames = []
        for job in self.program.jobs(self.perturbed, switched_on):
            frame = self._filled(job.frame)
            if job.source is not None:
                frame[Job.FUNCTION] = cache.address(job.source)
            if job.spike_list is not None:
                self._appending_frames[job.spike_list] = frame
            frames.append(frame)
        return frames

    def _sample_frames(self) -> list[np.ndarray]:
        """Copy a row into each recording, and then clear what is summed between samples."""
        frames = []
        for path, copied in self.program.sample_copies.items():
            frames += self._copy_frames(copied.key, recording_key(path), copied.first_entry)
        for key in self.program.summed:
            frames += self._copy_frames(None, key)
        return frames

    def _reset_frames(self) -> list[np.ndarray]:
        """Restore the variables, and forget the spikes in flight."""
        frames = []
        for key, source in self.program.reset_sources.items():
            frames += self._copy_frames(source, key)
        for key in self.program.spike_buffers:
            frames += self._copy_frames(None, key.companion(Kind.FIRED_LENGTHS))
        return frames

    def _copy_frames(
        self, source: Key | None, destination: Key, first_entry: int = 0
    ) -> list[np.ndarray]:
        """The frames that copy an array, or zeros for None, and its derivative if it has one."""
        frames = [self._copy_frame(source, destination, first_entry)]
        if destination in self.perturbed:
            # A source that is not perturbed has a derivative of 0.
            tangent = source.tangent if source is not None and source in self.perturbed else None
            frames.append(self._copy_frame(tangent, destination.tangent, first_entry))
        return frames

    def _copy_frame(self, source: Key | None, destination: Key, first_entry: int) -> np.ndarray:
        array = self.arrays[destination]
        frame: FrameSpec = {Copy.DESTINATION: destination, Copy.N_BYTES: array.nbytes}
        if destination.kind == Kind.RECORDING:
            row_bytes = array.nbytes // len(array)
            frame[Copy.N_BYTES] = row_bytes
            frame[Copy.ROW_BYTES] = row_bytes
        if source is not None:
            frame[Copy.SOURCE] = self._slot_values[source] + first_entry * array.itemsize
        return self._filled(frame)

    def _filled(self, frame: FrameSpec) -> np.ndarray:
        """A frame with each key replaced by what it stands for, and 0 in every other slot."""
        slots = [0] * (max(*frame, FIRST_OPERAND) + 1)
        for slot, value in frame.items():
            slots[slot] = self._slot_values[value] if isinstance(value, Key) else value
        return np.array(slots, np.int64)


def _check_bounds(program: Program, arrays: HostArrays) -> None:
    for key, bound in program.bounds.items():
        # Read as unsigned, a negative index is very large, so one pass finds both kinds of fault.
        indices = arrays[key].view(f"u{arrays[key].itemsize}")
        if indices.max() >= bound:
            raise InputError(f"{OUT_OF_BOUNDS}.")


def _fired_lists(buffer: SpikeBuffer, counts: np.ndarray) -> HostArrays:
    """The arrays that list the units that fired in each row of a spike buffer."""
    rows, units = np.divmod(np.flatnonzero(counts > 0), buffer.size)
    lengths = np.bincount(rows, minlength=buffer.depth)
    spikes_before_row = np.cumsum(lengths) - lengths
    positions = np.arange(len(rows)) - spikes_before_row[rows]
    lists = np.zeros((buffer.depth, buffer.size), np.int32)
    lists[rows, positions] = units
    flags = aligned_zeros((buffer.size + FLAGS_PER_WORD,), np.uint8)
    return {
        buffer.key.companion(Kind.FIRED_LISTS): lists,
        buffer.key.companion(Kind.FIRED_LENGTHS): lengths.astype(np.int64),
        buffer.key.companion(Kind.FIRED_FLAGS): flags,
    }
