"""Frames with the addresses of their arrays filled in, for each member of a batch."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from pcdyn.spiking.engine.kernel import cache
from pcdyn.spiking.engine.kernel.jobs import NUMBERS, Copy, Job
from pcdyn.spiking.engine.kernel.layout import FrameSpec
from pcdyn.spiking.engine.kernel.runtime import frames
from pcdyn.spiking.engine.step.keys import Key

HostArrays = dict[Key, np.ndarray]
SlotValue = int | Int[np.ndarray, " members"]
"""A number or an address: one for all the members of a batch, or one for each."""

_CACHE_LINE_BYTES = 64
_SLOT_BYTES = 8
_BYTES_PER_VISIT = 16  # Copying so many counts as much work as visiting one place.
_STAGE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # A call releases the GIL.


def function_address(call: str) -> int:
    """The address of a function of the runtime, which is given as the source of a call of it."""
    return cache.address(f"@compiled\ndef stage(run, step, thread, n_threads):\n    {call}\n")


def callable_from_python(call: str) -> Any:
    """That function itself."""
    return _STAGE(function_address(call))


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that JAX takes them without a copy."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + _CACHE_LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE_BYTES
    return raw[start : start + n_bytes].view(dtype).reshape(shape)


def slot_values(arrays: HostArrays, batch: tuple[int, ...] = ()) -> dict[Key, SlotValue]:
    """What each key stands for in a frame. The caller must keep the arrays alive.

    Args:
        arrays: Contiguous arrays, which start with the batch's axes. One that members share has
            length 1 there.
        batch: The lengths of those axes.
    """
    values: dict[Key, SlotValue] = {}
    for key, array in arrays.items():
        if key in NUMBERS:
            numbers = np.maximum(array, NUMBERS[key], dtype=np.int64)
            values[key] = np.broadcast_to(numbers, batch).ravel()
        else:
            values[key] = addresses_of(array, batch)
    return values


def addresses_of(array: np.ndarray, batch: tuple[int, ...]) -> SlotValue:
    """Where each member of a batch has its part of an array."""
    own_batch = array.shape[: len(batch)]
    n_copies = math.prod(own_batch)
    if n_copies == 1:
        return array.ctypes.data
    addresses = array.ctypes.data + np.arange(n_copies) * (array.nbytes // n_copies)
    if own_batch == batch:
        return addresses
    return np.broadcast_to(addresses.reshape(own_batch), batch).ravel()


def of_members(values: Mapping[Key, SlotValue], members: Any) -> dict[Key, SlotValue]:
    """The values for some members, which are given as a slice or by their numbers."""
    return {key: x if isinstance(x, int) else x[members] for key, x in values.items()}


class Frames(NamedTuple):
    """A routine's frames, with a row for each of several runs.

    Attributes:
        addresses: Where each run has the driver's own frame.
        own: Those frames.
        of_jobs: The frames of each job.
    """

    addresses: Int[np.ndarray, " runs"]
    own: Int[np.ndarray, "runs slots"]
    of_jobs: list[Int[np.ndarray, "runs slots"]]


class Routine:
    """All the frames that a driver needs, laid out in one row of slots. It holds no arrays.

    Args:
        own: Slots of the driver's own frame.
        samples: The copies at a sample.
        resets: The copies at a reset.
        jobs: The jobs of a step. Those that are not compiled yet are compiled now.
    """

    def __init__(
        self,
        own: FrameSpec,
        samples: Sequence[Copy] = (),
        resets: Sequence[Copy] = (),
        jobs: Sequence[Job] = (),
    ) -> None:
        self.jobs = jobs
        program = [*(copy.frame() for copy in [*samples, *resets]), *map(_with_function, jobs)]
        own = own | {
            frames.Run.RESETS_START: len(samples),
            frames.Run.JOBS_START: len(samples) + len(resets),
            frames.Run.PROGRAM_END: len(program),
            frames.Run.RESET_WORK: sum(copy.n_bytes for copy in resets) // _BYTES_PER_VISIT,
        }

        # The row starts with the program, which is the address of each frame but the driver's.
        row = _whole_lines(len(program))
        starts = []
        self._slots_by_key: dict[Key, list[int]] = defaultdict(list)
        for frame in [*program, own]:
            start = len(row)
            starts.append(start)
            is_copy = len(starts) <= len(samples) + len(resets)
            row += _whole_lines(max(*frame, 0 if is_copy else frames.FIRST_OPERAND) + 1)
            for slot, value in frame.items():
                if isinstance(value, Key):
                    self._slots_by_key[value].append(start + slot)
                else:
                    row[start + slot] = value

        *frame_starts, self._own_start = starts
        self._job_starts = frame_starts[len(program) - len(jobs) :]
        row[: len(program)] = [start * _SLOT_BYTES for start in frame_starts]
        # These hold addresses within the row, counted from its start.
        self._relative_slots = [*range(len(program)), self._own_start + frames.Run.PROGRAM]
        self._row = np.array(row, np.int64)
        self._key_slots = [slot for slots in self._slots_by_key.values() for slot in slots]
        self._n_slots_by_key = [len(slots) for slots in self._slots_by_key.values()]

    def filled(self, values: Mapping[Key, SlotValue], n_runs: int) -> Frames:
        """New frames for some runs, in which each key is replaced by what it stands for."""
        by_key = np.empty((len(self._slots_by_key), n_runs), np.int64)
        for number, key in enumerate(self._slots_by_key):
            by_key[number] = values[key]

        rows = aligned_zeros((n_runs, len(self._row)), np.int64)
        rows[:] = self._row
        rows[:, self._key_slots] = by_key.repeat(self._n_slots_by_key, axis=0).T
        row_addresses = rows.ctypes.data + self._row.nbytes * np.arange(n_runs)
        rows[:, self._relative_slots] += row_addresses[:, None]
        return Frames(
            addresses=row_addresses + self._own_start * _SLOT_BYTES,
            own=rows[:, self._own_start :],
            of_jobs=[rows[:, start:] for start in self._job_starts],
        )


def _whole_lines(n_slots: int) -> list[int]:
    """At least so many empty slots. Threads write to some frames, so none share a cache line."""
    slots_per_line = _CACHE_LINE_BYTES // _SLOT_BYTES
    return [0] * (math.ceil(n_slots / slots_per_line) * slots_per_line)


def _with_function(job: Job) -> FrameSpec:
    if job.source is None:
        return job.frame
    return job.frame | {frames.Job.FUNCTION: cache.address(job.source)}


def as_calls(function: int, *arguments: Any) -> Int[np.ndarray, "*calls 5"]:
    """Calls of the function at an address. Its four arguments are broadcast against each other."""
    return np.stack(np.broadcast_arrays(function, *arguments), axis=-1)


def call_in_turn(calls: Int[np.ndarray, "calls 5"], stop: np.ndarray | None = None) -> int:
    """Call compiled functions, without returning to Python in between.

    Threads that did return after each short call would spend their time waiting for the GIL.

    Args:
        calls: For each, its address and then its four arguments.
        stop: One integer. The calls end early after any that sets it.

    Returns:
        How many were made.
    """
    calls = np.ascontiguousarray(calls, np.int64)
    stop = np.zeros(1, np.int64) if stop is None else stop
    frame = np.zeros(len(frames.Calls), np.int64)
    frame[frames.Calls.TABLE] = calls.ctypes.data
    frame[frames.Calls.COUNT] = len(calls)
    frame[frames.Calls.STOP] = stop.ctypes.data
    callable_from_python("driver.call_in_turn(run)")(frame.ctypes.data, 0, 0, 1)
    return int(frame[frames.Calls.N_MADE])
