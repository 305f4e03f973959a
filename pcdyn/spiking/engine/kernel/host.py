"""Running a program on NumPy's arrays: the members of a batch, and the threads of one network.

The driver returns to Python after each *stretch* of steps. That lets Ctrl-C in, empties the spike
lists, and moves the progress bar.
"""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numba
import numpy as np

from pcdyn.spiking.engine.kernel.batch import Batch, split
from pcdyn.spiking.engine.kernel.bookkeeping import first_bookkeeping
from pcdyn.spiking.engine.kernel.jobs import (
    FIRST_STEP,
    LAST_STEP,
    NEXT_SAMPLE,
    RESET_PERIOD,
    SAMPLE_STEPS,
    tangent_copies,
)
from pcdyn.spiking.engine.kernel.layout import MIN_WORK, FrameSpec
from pcdyn.spiking.engine.kernel.memory import (
    Frames,
    HostArrays,
    Routine,
    aligned_zeros,
    as_calls,
    call_in_turn,
    callable_from_python,
    function_address,
    of_members,
    slot_values,
)
from pcdyn.spiking.engine.kernel.program import Program
from pcdyn.spiking.engine.kernel.runtime.frames import Appending, Run
from pcdyn.spiking.engine.step.keys import (
    Key,
    Kind,
    spike_list_key,
    spike_list_length_key,
)
from pcdyn.spiking.engine.step.recording import MAX_LIST_LENGTH
from pcdyn.spiking.engine.step.stages import SPIKE_LIST_COLUMNS

DRIVE = "driver.drive(run, step, thread, n_threads)"

_BUDGET = 2**24  # Visits in a stretch, which take from 3 to 100 ms.
_UNITS_PER_THREAD = 1500  # With fewer, a thread's waits cost more than its help is worth.
_SWEPT_PER_THREAD = 15_000  # The same for synapses that every step visits.
_MAX_THREADS = 8
_BETWEEN_TRIALS = 32  # Stretches, after which the slower number of threads is tried again.
_TRIAL_SHORTENING = 8  # A trial is this many times shorter than other stretches.
_PAST_EVERY_BARRIER = 2**62
_MAX_GROUP = 256  # Members whose frames are made together.
_PARTS_PER_CORE = 2  # Of a batch's members. With several, no core waits long for the others.
_CACHE_LINE_WORDS = 8


class Call(NamedTuple):
    """All but the arrays of one call of the kernel.

    Attributes:
        program: What to run.
        perturbed: The keys of the arrays that have derivatives.
        report: Called with each number of steps that have just been taken.
        capacities: The rows of each spike list by path, or None for as many as it needs.
    """

    program: Program
    perturbed: frozenset[Key]
    report: Callable[[float], Any]
    capacities: dict[str, int] | None

    def result_shapes(self, n_samples: int) -> dict[Key, jax.ShapeDtypeStruct]:
        """The shape of each array that the call changes."""
        counter = jax.ShapeDtypeStruct((), np.int32)
        shapes = self.program.variables | {NEXT_SAMPLE: counter}
        for copy in self.program.recordings.values():
            shape = (n_samples, *copy.shape.shape)
            shapes[copy.destination] = jax.ShapeDtypeStruct(shape, copy.shape.dtype)
        for path in self.program.list_sizes:
            shape = (0 if self.capacities is None else self.capacities[path], SPIKE_LIST_COLUMNS)
            shapes[spike_list_key(path)] = jax.ShapeDtypeStruct(shape, np.int32)
            shapes[spike_list_length_key(path)] = counter
        return shapes | {key.tangent: shapes[key] for key in shapes if key in self.perturbed}


def cores() -> int:
    """How many threads to use. joblib's workers are given their share through this setting."""
    return numba.config.NUMBA_NUM_THREADS  # pyright: ignore[reportAttributeAccessIssue, reportPrivateImportUsage]


def advance(call: Call, arrays: HostArrays, shape: tuple[int, ...] = ()) -> HostArrays:
    """Take the steps of one call, and give new copies of the arrays that it changes.

    Args:
        call: What to run.
        arrays: Its variables, constants and tables, and the arrays that control it. Results that
            are not among them start as zeros.
        shape: The leading axes of a `vmap`. An array that all members share has length 1 there.
    """
    results = _first_results(call, arrays, shape)
    batch = Batch(call.program, arrays | results | first_bookkeeping(call.program, results), shape)

    def keep_spikes(member: int, key: Key, pieces: list[np.ndarray]) -> None:
        if call.capacities is None:  # Then nothing is traced, so there is only one member.
            results[key] = np.concatenate([arrays.get(key, results[key]), *pieces])
        else:
            length = batch.own(key.companion(Kind.SPIKE_LIST_LENGTH), member)
            _append_spikes(batch.own(key, member), length, pieces)

    # Members need no barriers, so the cores share them out and each network gets one thread.
    max_team = cores() if batch.size == 1 else 1
    wanted = call.program.n_units / _UNITS_PER_THREAD + call.program.n_swept / _SWEPT_PER_THREAD
    team_size = max(min(max_team, int(wanted), _MAX_THREADS), 1)
    with ThreadPoolExecutor(team_size) as team:

        def run(members: range) -> None:
            _Runner(call, batch, keep_spikes, team, team_size).run(members)

        batch.share_out(run, split(batch.size, _PARTS_PER_CORE * cores()), cores())
    return results


def _first_results(call: Call, arrays: HostArrays, batch: tuple[int, ...]) -> HostArrays:
    """New memory for each array that a call changes, with its first values."""
    results = {}
    for key, shape in call.result_shapes(arrays[SAMPLE_STEPS].shape[-1]).items():
        results[key] = aligned_zeros((*batch, *shape.shape), shape.dtype)
        is_growing_list = key.kind == Kind.SPIKE_LIST and call.capacities is None
        if key in arrays and not is_growing_list:
            results[key][...] = arrays[key]
    return results


def _append_spikes(spike_list: np.ndarray, length: np.ndarray, pieces: list[np.ndarray]) -> None:
    """Add rows to a spike list of fixed capacity. Those that do not fit are still counted."""
    rows = np.concatenate(pieces)
    free = spike_list[int(length) :]
    free[: len(rows)] = rows[: len(free)]
    length[...] = min(int(length) + len(rows), MAX_LIST_LENGTH)


@functools.lru_cache(maxsize=32)
def _routine(program: Program, perturbed: frozenset[Key], switched_on: frozenset[Key]) -> Routine:
    own: FrameSpec = {
        Run.NEXT_STEP: FIRST_STEP,
        Run.LAST_STEP: LAST_STEP,
        Run.RESET_PERIOD: RESET_PERIOD,
        Run.SAMPLE_STEPS: SAMPLE_STEPS,
        Run.NEXT_SAMPLE: NEXT_SAMPLE,
    }
    samples = program.samples + tangent_copies(program.samples, perturbed)
    resets = program.resets + tangent_copies(program.resets, perturbed)
    return Routine(own, samples, resets, program.jobs(perturbed, switched_on))


class _Runner:
    """Runs members of a batch one after another, changing their arrays in place.

    Args:
        call: What to run.
        batch: The members.
        keep_spikes: Takes a member's number, the key of a spike list, and its new pieces.
        team: Threads that may help with one network.
        team_size: How many may work on it, with the caller's own.
    """

    def __init__(
        self,
        call: Call,
        batch: Batch,
        keep_spikes: Callable[[int, Key, list[np.ndarray]], None],
        team: ThreadPoolExecutor,
        team_size: int,
    ) -> None:
        self.call = call
        self.batch = batch
        self.keep_spikes = keep_spikes
        self.team = team
        self.choice = _ThreadChoice(team_size)
        # It has a cache line to itself, since all threads keep reading it.
        self.barrier_count = aligned_zeros((_CACHE_LINE_WORDS,), np.int64)
        # Each spike counts some work, so a stretch has no more than this, with its last step.
        capacity = _BUDGET // MIN_WORK + call.program.n_units + 1
        self.new_spikes = {
            spike_list_key(path): np.empty((capacity, SPIKE_LIST_COLUMNS), np.int32)
            for path in call.program.list_sizes
        }

    def run(self, part: range) -> None:
        """Run some members to their end."""
        for members, switched_on in self.batch.groups(part, _MAX_GROUP):
            own = slice(members.start, members.stop)
            values = of_members(self.batch.values, own) | slot_values(self.new_spikes)
            routine = _routine(self.call.program, self.call.perturbed, switched_on)
            frames = routine.filled(values, len(members))
            frames.own[:, Run.N_SAMPLES] = self.batch.arrays[SAMPLE_STEPS].shape[-1]
            frames.own[:, Run.BARRIER_COUNT] = self.barrier_count.ctypes.data

            if len(members) > 1 and not self.new_spikes:
                self._finish_together(frames)
            else:
                for row, member in enumerate(members):
                    for key, pieces in self._finish(routine, frames, row).items():
                        self.keep_spikes(member, key, pieces)
            self.batch.arrays[NEXT_SAMPLE].reshape(-1)[own] = frames.own[:, Run.NEXT_SAMPLE]

    def _finish_together(self, frames: Frames) -> None:
        """Take members to their ends. They share each stretch, so short runs need just one."""
        steps = frames.own[:, Run.NEXT_STEP]
        while not self.batch.stopped.is_set():
            unfinished = np.flatnonzero(steps < frames.own[:, Run.LAST_STEP])
            if not unfinished.size:
                return
            before = steps[unfinished]
            frames.own[:, Run.BUDGET] = _BUDGET // len(unfinished)
            call_in_turn(
                as_calls(function_address(DRIVE), frames.addresses[unfinished], before, 0, 1)
            )
            self.call.report(int((steps[unfinished] - before).sum()) / self.batch.size)

    def _finish(self, routine: Routine, frames: Frames, row: int) -> dict[Key, list[np.ndarray]]:
        """Take one member to its end. Gives the new pieces of each spike list."""
        frame = frames.own[row]
        pairs = zip(routine.jobs, frames.of_jobs, strict=True)
        appending = {job.spike_list: x[row] for job, x in pairs if job.spike_list is not None}
        spikes = {key: [rows[:0]] for key, rows in self.new_spikes.items()}

        while frame[Run.NEXT_STEP] < frame[Run.LAST_STEP] and not self.batch.stopped.is_set():
            first_step = int(frame[Run.NEXT_STEP])
            n_threads, budget = self.choice.next_stretch()
            self.choice.seconds_per_visit[n_threads] = self._run_stretch(frame, n_threads, budget)

            for key, job_frame in appending.items():
                rows = self.new_spikes[key][: job_frame[Appending.LENGTH]]
                # The rows of units that were not chosen have a count of 0.
                spikes[key].append(rows.compress(rows[:, -1] > 0, axis=0))
                job_frame[Appending.LENGTH] = 0
            self.call.report((int(frame[Run.NEXT_STEP]) - first_step) / self.batch.size)
        return spikes

    def _run_stretch(self, frame: np.ndarray, n_threads: int, budget: int) -> float:
        """Take steps until a budget of work is spent. Gives the seconds that each visit took."""
        drive = partial(callable_from_python(DRIVE), frame.ctypes.data, int(frame[Run.NEXT_STEP]))
        frame[Run.BUDGET] = budget
        self.barrier_count[0] = 0

        start = time.perf_counter()
        try:
            others = [self.team.submit(drive, k, n_threads) for k in range(1, n_threads)]
            drive(0, n_threads)
        except BaseException:
            self.barrier_count[0] = _PAST_EVERY_BARRIER  # Nobody may be left waiting for this one.
            raise
        for other in others:
            other.result()
        return (time.perf_counter() - start) / max(frame[Run.WORK_DONE], 1)


class _ThreadChoice:
    """Chooses one thread or a team for each stretch, whichever was faster when last tried.

    Other programs may be using the cores, and a team that must wait for one is slower than a single
    thread. The choice cannot change any result.
    """

    def __init__(self, team_size: int) -> None:
        self.team_size = team_size
        # Starting at 0, each looks the faster until it has been tried.
        self.seconds_per_visit = {team_size: 0.0, 1: 0.0}
        self._n_stretches = 0

    def next_stretch(self) -> tuple[int, int]:
        """The number of threads for the next stretch, and its budget of work."""
        number = self._n_stretches
        self._n_stretches += 1
        if self.team_size == 1:
            return 1, _BUDGET
        faster, slower = sorted(self.seconds_per_visit, key=self.seconds_per_visit.__getitem__)
        if number < len(self.seconds_per_visit):
            return faster, _BUDGET // _TRIAL_SHORTENING
        if number % _BETWEEN_TRIALS == 0:
            return slower, _BUDGET // _TRIAL_SHORTENING
        return faster, _BUDGET
