"""The backward pass of networks, in memory that grows with the square root of a run's length.

A run is cut into *segments*. A first pass keeps a checkpoint at the start of each. Then, from the
last segment to the first, each is run again from its checkpoint while it writes the tapes, and at
once backwards while it reads them. A short run is one segment, and needs no first pass.

All this is a list of calls of compiled functions, which is made up here and run by `call_in_turn`.
"""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from pcdyn.spiking.engine.kernel import host
from pcdyn.spiking.engine.kernel.backward.reversal import Routines
from pcdyn.spiking.engine.kernel.backward.taping import HAS_DROPPED, MARK_MASK
from pcdyn.spiking.engine.kernel.batch import Batch
from pcdyn.spiking.engine.kernel.jobs import FIRST_STEP, LAST_STEP, SAMPLE_STEPS, Copy
from pcdyn.spiking.engine.kernel.memory import (
    Frames,
    HostArrays,
    Routine,
    SlotValue,
    aligned_zeros,
    as_calls,
    call_in_turn,
    function_address,
    of_members,
    slot_values,
)
from pcdyn.spiking.engine.kernel.runtime import frames
from pcdyn.spiking.engine.step.keys import Key, Kind

Calls = Int[np.ndarray, "*calls 5"]
Addresses = Mapping[Key, SlotValue]

_DRIVE_BACK = "reverse.drive_back(run, step, first_step=thread, is_start=n_threads)"
_TRANSFER = "reverse.transfer(run, is_backwards=step)"
# Tapes of up to this size stay in the processor's cache, so shorter segments would gain nothing.
_MIN_TAPE_BYTES = 2**23
# A tape gets this many times the room that it is expected to need. Unused memory costs nothing.
_SPARE_ROOM = 2
# After segments that write about this much, Python gets a turn, which lets Ctrl-C in.
_BYTES_BETWEEN_PAUSES = 2**26
_MAX_LISTED_SEGMENTS = 256  # Those of several members may share one list of calls.
_CALLS_PER_SEGMENT = 3  # Restore its checkpoint, write the tapes, and go back.


class Sweep:
    """Runs members of a batch backwards, one after another, on one set of working arrays.

    Args:
        routines: What to run.
        batch: The members, with the first value of each changing array, and the last cotangents
            that are not 0.
        changing: The keys of the arrays that a run changes, and so a checkpoint keeps.
        active: The keys of the arrays that have cotangents.
        gradients: Where to add up each gradient, by the key of its cotangent.

    Attributes:
        state: The working arrays for those that change.
        cotangents: The working arrays for their cotangents.
    """

    def __init__(
        self,
        routines: Routines,
        batch: Batch,
        changing: list[Key],
        active: Collection[Key],
        gradients: Addresses,
    ) -> None:
        def working(key: Key) -> np.ndarray:
            first = batch.arrays[key]
            return aligned_zeros(first.shape[len(batch.shape) :], first.dtype)

        self.routines = routines
        self.batch = batch
        self.state = {key: working(key) for key in changing}
        self.cotangents = {key.tangent: working(key) for key in changing if key in active}
        self.gradients = gradients
        self.values = {**batch.values, **gradients, **slot_values(self.state | self.cotangents)}

        n_steps = int(np.max(np.subtract(batch.values[LAST_STEP], batch.values[FIRST_STEP])))
        checkpoint_bytes = sum(array.nbytes for array in self.state.values())
        step_bytes = max(sum(x.usual_bytes_per_step for x in routines.tapes.values()), 1)
        # At this length, the checkpoints and the tapes take least memory together.
        balanced = math.sqrt(n_steps * checkpoint_bytes / step_bytes)
        self.segment_steps = min(math.ceil(max(balanced, _MIN_TAPE_BYTES / step_bytes)), n_steps)
        self.n_segments = math.ceil(n_steps / self.segment_steps)
        self.between_pauses = math.ceil(_BYTES_BETWEEN_PAUSES / (step_bytes * self.segment_steps))

        # The first segment starts from the first values, and needs no checkpoint.
        self.checkpoints = {
            key: np.empty((self.n_segments - 1, *x.shape), x.dtype) for key, x in self.state.items()
        }
        self.has_dropped = np.zeros(1, np.int64)
        self.capacities = {
            tape.capacity: math.ceil(_SPARE_ROOM * tape.usual_per_step * self.segment_steps)
            for tape in routines.tapes.values()
        }
        self._allocate_tapes()

    def _allocate_tapes(self) -> None:
        n_marks = 2 ** (self.segment_steps - 1).bit_length()
        self.tape_arrays = {HAS_DROPPED: self.has_dropped}
        for tape in self.routines.tapes.values():
            length = self.capacities[tape.capacity] + tape.max_per_step
            self.tape_arrays |= {key: np.empty(length, x) for key, x in tape.columns.items()}
            self.tape_arrays[tape.marks] = np.empty(n_marks, np.int64)
        self.values |= slot_values(self.tape_arrays) | self.capacities | {MARK_MASK: n_marks - 1}

    def run(self, members: range) -> None:
        """Take the cotangents from the end of each member's run to its start, and add them up."""
        n_together = math.ceil(_MAX_LISTED_SEGMENTS / self.n_segments)
        for first in range(0, len(members), n_together):
            self._run_together(members[first : first + n_together])

    def _run_together(self, members: range) -> None:
        schedule = _CallList(self, members)
        n_made = 0
        while n_made < len(schedule.calls) and not self.batch.stopped.is_set():
            until_pause = schedule.calls[n_made:][: _CALLS_PER_SEGMENT * self.between_pauses]
            n_made += call_in_turn(until_pause, stop=self.has_dropped)
            if self.has_dropped[0]:
                self._lengthen_tapes(schedule.taped)
                schedule = _CallList(self, members)
                n_made -= 2  # Restore that segment's checkpoint, and write its tapes again.

    def _lengthen_tapes(self, taped: Frames) -> None:
        for number, tape in self.routines.tapes.items():
            frame = taped.of_jobs[number]
            needed = int((frame[:, frames.Tape.DROPPED] + frame[:, frames.Tape.CURSOR]).max())
            capacity = self.capacities[tape.capacity]
            self.capacities[tape.capacity] = max(capacity, _SPARE_ROOM * needed)
        self.has_dropped[0] = 0
        self._allocate_tapes()


class _CallList:
    """The calls that run some members backwards. It keeps their frames alive.

    Attributes:
        calls: The calls, in order.
        taped: The frames that write the tapes, with a row for each segment of each member.
    """

    def __init__(self, sweep: Sweep, members: range) -> None:
        self._frames: list[Frames] = []
        self.shape = (len(members), sweep.n_segments)
        member, segment = np.indices(self.shape).reshape(2, -1)
        member += members.start
        given = of_members(sweep.batch.values, member)
        values = of_members(sweep.values, member)
        start = values[FIRST_STEP] + segment * sweep.segment_steps
        end = values[LAST_STEP] = np.minimum(start + sweep.segment_steps, values[LAST_STEP])

        checkpoints = given
        if sweep.n_segments > 1:
            checkpoints = {}
            for key, rows in sweep.checkpoints.items():
                row_address = rows.ctypes.data + (segment - 1) * rows[0].nbytes
                checkpoints[key] = np.where(segment == 0, given[key], row_address)
        restore = self._copies(sweep.state, checkpoints, values)
        self.taped = self._filled(sweep.routines.taped, values)
        write_tapes = self._calls(host.DRIVE, self.taped, start, 0, 1)
        backward = self._filled(sweep.routines.backward, values)
        backward.own[:, frames.Run.N_SAMPLES] = sweep.batch.arrays[SAMPLE_STEPS].shape[-1]
        go_back = self._calls(_DRIVE_BACK, backward, end, start, segment == 0)

        # Each of these has the axes (member, call, 5).
        parts = [self._copies(sweep.cotangents, given, values)[:, :1]]
        if sweep.n_segments > 1:
            go_on = self._calls(host.DRIVE, self._filled(sweep.routines.plain, values), start, 0, 1)
            keep = self._copies(sweep.state, values, checkpoints)
            parts += [restore[:, :1], _alternating(go_on[:, :-1], keep[:, 1:])]
        parts.append(_alternating(restore[:, ::-1], write_tapes[:, ::-1], go_back[:, ::-1]))
        # Transposed, copying the first values adds their cotangents to the gradients.
        wanted = {key: x for key, x in sweep.cotangents.items() if key in sweep.gradients}
        gradients = of_members(sweep.gradients, member)
        parts.append(self._copies(wanted, gradients, values, is_transposed=True)[:, :1])
        self.calls = np.concatenate(parts, axis=1).reshape(-1, frames.CALL_COLUMNS)

    def _filled(self, routine: Routine, values: Addresses) -> Frames:
        self._frames.append(routine.filled(values, math.prod(self.shape)))
        return self._frames[-1]

    def _calls(self, function: str, filled: Frames, *arguments: Any) -> Calls:
        """A call for each member and segment."""
        calls = as_calls(function_address(function), filled.addresses, *arguments)
        return calls.reshape(*self.shape, -1)

    def _copies(
        self,
        like: HostArrays,
        sources: Addresses,
        destinations: Addresses,
        is_transposed: bool = False,
    ) -> Calls:
        """Calls that copy arrays like these. Those that have no source are filled with zeros."""
        values = {key: destinations[key] for key in like}
        values |= {_source_of(key): sources.get(key, 0) for key in like}
        routine = _copying(tuple((key, x.shape, x.dtype) for key, x in like.items()))
        return self._calls(_TRANSFER, self._filled(routine, values), is_transposed, 0, 1)


def _alternating(*parts: Calls) -> Calls:
    """For each member, the first call of every part, then the second of each, and so on."""
    return np.stack(parts, axis=2).reshape(len(parts[0]), -1, frames.CALL_COLUMNS)


def _source_of(key: Key) -> Key:
    return key._replace(kind=Kind.CONTROL, detail=f"source of {key.kind} {key.detail}")


@functools.lru_cache(maxsize=128)
def _copying(arrays: tuple[tuple[Key, tuple[int, ...], np.dtype], ...]) -> Routine:
    shapes = {key: jax.ShapeDtypeStruct(shape, dtype) for key, shape, dtype in arrays}
    return Routine({}, samples=[Copy(_source_of(key), key, x) for key, x in shapes.items()])
