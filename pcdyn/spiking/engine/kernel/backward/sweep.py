"""One network's backward pass, in memory that grows with the square root of the run's length.

The run is cut into *segments*. A first pass keeps a checkpoint at the start of each. Then, from the
last segment to the first, each is run again from its checkpoint while it writes the tapes, and at
once backwards while it reads them. A short run is one segment, and needs no first pass.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from pcdyn.spiking.engine.kernel import host
from pcdyn.spiking.engine.kernel.backward.reversal import Reversal
from pcdyn.spiking.engine.kernel.backward.taping import TapedJob
from pcdyn.spiking.engine.kernel.batch import Batch
from pcdyn.spiking.engine.kernel.jobs import NEXT_SAMPLE, RESET_PERIOD, SAMPLE_STEPS, Job
from pcdyn.spiking.engine.kernel.memory import HostArrays, Routine, SlotValue, compiled, slot_values
from pcdyn.spiking.engine.kernel.runtime import frames
from pcdyn.spiking.engine.kernel.runtime.frames import Run
from pcdyn.spiking.engine.step.keys import Key

_DRIVE_BACK = "reverse.drive_back(run, step, first_step=thread, is_start=n_threads)"
# Tapes of up to this size stay in the processor's cache, so shorter segments would gain nothing.
_MIN_TAPE_BYTES = 2**23
# A tape gets this many times the room that it is expected to need. Unused memory costs nothing.
_SPARE_ROOM = 2
_BUDGET = 2**22  # Visits, after which the driver returns to Python, which lets Ctrl-C in.


class _Routines(NamedTuple):
    """A step as it is, one that writes the tapes, and one that goes backwards."""

    plain: Routine | None
    taped: Routine
    backward: Routine


class Sweep:
    """Runs networks backwards, one after another, on one set of working arrays.

    Args:
        reversal: What to run.
        batch: The networks.
        switched_on: The switches that are on for those that this is to run.
        values: What each key stands for, but for those of the tapes.
        state: The arrays that a run changes, and so a checkpoint keeps.
        n_steps: The length of the run.
    """

    def __init__(
        self,
        reversal: Reversal,
        batch: Batch,
        switched_on: frozenset[Key],
        values: Mapping[Key, SlotValue],
        state: HostArrays,
        n_steps: int,
    ) -> None:
        self.reversal = reversal
        self.batch = batch
        self.values = values
        self.state = list(state.values())
        self.drive = compiled(host.DRIVE)
        self.drive_back = compiled(_DRIVE_BACK)

        self.step = reversal.step(switched_on)
        self.tapes = [x.tape for x in self.step.taped if x.tape is not None]
        self.segment_steps = min(self._best_segment_steps(n_steps), n_steps)
        self.has_checkpoints = self.segment_steps < n_steps
        self.capacities = {
            tape.name: math.ceil(_SPARE_ROOM * tape.usual_per_step * self.segment_steps)
            for tape in self.tapes
        }
        self._make_tapes()

    def _best_segment_steps(self, n_steps: int) -> int:
        """The length at which the checkpoints and the tapes take least memory together."""
        checkpoint_bytes = sum(array.nbytes for array in self.state)
        tape_bytes = max(sum(tape.usual_bytes_per_step for tape in self.tapes), 1)
        balanced = math.sqrt(n_steps * checkpoint_bytes / tape_bytes)
        return math.ceil(max(balanced, _MIN_TAPE_BYTES / tape_bytes))

    def _make_tapes(self) -> None:
        """Allocate the tapes at their present capacities, and the frames that point into them."""
        n_marks = 2 ** (self.segment_steps - 1).bit_length()
        self._tape_arrays: HostArrays = {}
        for tape in self.tapes:
            length = self.capacities[tape.name] + tape.max_per_step
            self._tape_arrays |= {key: np.empty(length, x) for key, x in tape.columns.items()}
            self._tape_arrays[tape.marks] = np.empty(n_marks, np.int64)
        values = {**self.values, **slot_values(self._tape_arrays)}

        def with_tape(taped: TapedJob) -> Job:
            job, tape = taped
            if tape is None:
                return job
            slots = {
                frames.Tape.LAST_START: self.capacities[tape.name],
                frames.Tape.MARKS: tape.marks,
                frames.Tape.MARK_MASK: n_marks - 1,
            }
            return job._replace(frame=job.frame | slots)

        reversal = self.reversal
        program = reversal.program
        forwards = {Run.RESET_PERIOD: RESET_PERIOD, Run.BUDGET: _BUDGET}
        n_samples = self.batch.arrays[SAMPLE_STEPS].shape[-1]
        backwards = {
            Run.RESET_PERIOD: RESET_PERIOD,
            Run.SAMPLE_STEPS: SAMPLE_STEPS,
            Run.NEXT_SAMPLE: n_samples,
            Run.FIRST_SAMPLE: NEXT_SAMPLE,
        }
        plain = None
        if self.has_checkpoints:
            plain = Routine(values, forwards, [], program.resets, self.step.plain)
        taped_jobs = list(map(with_tape, self.step.taped))
        backward_jobs = list(map(with_tape, self.step.backward))
        self.routines = _Routines(
            plain=plain,
            taped=Routine(values, forwards, [], program.resets, taped_jobs),
            backward=Routine(values, backwards, reversal.samples, reversal.resets, backward_jobs),
        )
        pairs = zip(self.step.taped, self.routines.taped.job_frames, strict=True)
        self._writers = [(tape, frame) for (_, tape), frame in pairs if tape is not None]

    def run(self, member: int, steps: range, start_over: Callable[[], None]) -> None:
        """Take the cotangents from the end of a member's run to its start.

        Args:
            member: Its number in the batch.
            steps: The steps of its run.
            start_over: Puts its first values in the working arrays.
        """
        segments = [
            steps[k : k + self.segment_steps] for k in range(0, len(steps), self.segment_steps)
        ]
        restorers = [start_over]
        if self.routines.plain is not None:
            start_over()
            self.routines.plain.select(member)
            for segment in segments[:-1]:
                self._forwards(self.routines.plain, segment)
                restorers.append(self._checkpoint())

        self.routines.backward.select(member)
        for segment in reversed(segments):
            pauses = self._write_tapes(member, segment, restorers.pop())
            for end, start in itertools.pairwise(reversed(pauses)):
                self.drive_back(self.routines.backward.address, end, start, start == steps.start)

    def _checkpoint(self) -> Callable[[], None]:
        """A function that makes the working arrays as they are now."""
        copies = [array.copy() for array in self.state]

        def restore() -> None:
            for array, copy in zip(self.state, copies, strict=True):
                array[...] = copy

        return restore

    def _forwards(self, routine: Routine, steps: range) -> list[int]:
        """Take some steps. Gives those at which the driver started, paused and ended."""
        routine.frame[Run.LAST_STEP] = steps.stop
        pauses = [steps.start]
        while pauses[-1] < steps.stop and not self.batch.stopped.is_set():
            self.drive(routine.address, pauses[-1], 0, 1)
            pauses.append(routine.frame.item(Run.NEXT_STEP))
        return pauses

    def _write_tapes(self, member: int, steps: range, restore: Callable[[], None]) -> list[int]:
        """Run a segment from its checkpoint, and again with longer tapes if any overflowed."""
        while True:
            restore()
            self.routines.taped.select(member)
            pauses = self._forwards(self.routines.taped, steps)

            overflowed = [x for x in self._writers if x[1].item(frames.Tape.DROPPED)]
            if not overflowed:
                return pauses
            for tape, frame in overflowed:
                needed = frame.item(frames.Tape.DROPPED) + frame.item(frames.Tape.CURSOR)
                self.capacities[tape.name] = _SPARE_ROOM * needed
            self._make_tapes()
            self.routines.backward.select(member)
