"""Frames with the addresses of their arrays filled in, for each member of a batch."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from pcdyn.spiking.engine.kernel import cache
from pcdyn.spiking.engine.kernel.jobs import NUMBERS, Copy, Job
from pcdyn.spiking.engine.kernel.runtime import frames
from pcdyn.spiking.engine.step.keys import Key

HostArrays = dict[Key, np.ndarray]
SlotValue = int | Int[np.ndarray, " members"]
"""A number or an address: one for all the members of a batch, or one for each."""
Slots = Mapping[int, SlotValue | Key]

_CACHE_LINE_BYTES = 64
_SLOTS_PER_LINE = _CACHE_LINE_BYTES // 8
_BYTES_PER_VISIT = 16  # Copying so many counts as much work as visiting one place.
_STAGE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # A call releases the GIL.


def compiled(call: str) -> Any:
    """A function of the runtime, given as the source of a call, made callable from Python."""
    source = f"@compiled\ndef stage(run, step, thread, n_threads):\n    {call}\n"
    return _STAGE(cache.address(source))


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
        own_batch = array.shape[: len(batch)]
        n_copies = math.prod(own_batch)
        if key in NUMBERS:
            found = np.maximum(array, NUMBERS[key], dtype=np.int64)
        elif n_copies == 1:
            found = array.ctypes.data
        else:
            offsets = np.arange(n_copies).reshape(own_batch) * (array.nbytes // n_copies)
            found = array.ctypes.data + offsets
        values[key] = (
            int(np.ravel(found)[0]) if n_copies == 1 else np.broadcast_to(found, batch).ravel()
        )
    return values


class Routine:
    """All the frames that a driver needs, in one block of memory.

    Args:
        values: What each key stands for.
        own: Slots of the driver's own frame.
        samples: The copies at a sample.
        resets: The copies at a reset.
        jobs: The jobs of a step.

    Attributes:
        frame: The driver's own frame.
        address: Its address.
        job_frames: The frame of each job.
        appending_frames: Those of the jobs that add to a spike list, by its key.
    """

    def __init__(
        self,
        values: Mapping[Key, SlotValue],
        own: Slots,
        samples: Sequence[Copy] = (),
        resets: Sequence[Copy] = (),
        jobs: Sequence[Job] = (),
    ) -> None:
        steps = [*(copy.frame() for copy in [*samples, *resets]), *map(_with_function, jobs)]
        self._program = np.zeros(len(steps), np.int64)
        own = {
            frames.Run.PROGRAM: self._program.ctypes.data,
            frames.Run.RESETS_START: len(samples),
            frames.Run.JOBS_START: len(samples) + len(resets),
            frames.Run.PROGRAM_END: len(steps),
            frames.Run.RESET_WORK: sum(copy.n_bytes for copy in resets) // _BYTES_PER_VISIT,
            **own,
        }

        # Each frame has its own cache lines, since threads write to some.
        shared: list[int] = []
        varying: dict[int, np.ndarray] = {}
        starts = []
        for slots in [*steps, own]:
            start = len(shared)
            starts.append(start)
            n_lines = max(*slots, frames.FIRST_OPERAND) // _SLOTS_PER_LINE + 1
            shared += [0] * (n_lines * _SLOTS_PER_LINE)
            for slot, given in slots.items():
                value = values[given] if isinstance(given, Key) else given
                if isinstance(value, np.ndarray):
                    varying[start + slot] = value
                else:
                    shared[start + slot] = value

        self._shared = np.array(shared, np.int64)
        self._varying_slots = np.array(list(varying), np.intp)
        self._varying = np.stack(list(varying.values()), axis=1) if varying else None
        self._block = aligned_zeros(self._shared.shape, np.int64)
        addresses = self._block.ctypes.data + self._block.itemsize * np.array(starts)
        self._program[:] = addresses[:-1]
        self.address = int(addresses[-1])
        self.frame = self._block[starts[-1] :]
        self.job_frames = [self._block[start:] for start in starts[len(steps) - len(jobs) : -1]]
        self.appending_frames = {
            job.spike_list: frame
            for job, frame in zip(jobs, self.job_frames, strict=True)
            if job.spike_list is not None
        }

    def select(self, member: int) -> None:
        """Set every slot to its first value for a member of the batch, counted in row order."""
        self._block[:] = self._shared
        if self._varying is not None:
            self._block[self._varying_slots] = self._varying[member]


def _with_function(job: Job) -> Slots:
    if job.source is None:
        return job.frame
    return job.frame | {frames.Job.FUNCTION: cache.address(job.source)}
