"""Running a program on NumPy's arrays: the members of a batch, and the threads of one network.

The driver returns to Python after each *stretch* of steps. That lets Ctrl-C in, empties the spike
lists, and moves the progress bar.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numba
import numpy as np

from pcdyn.spiking.engine.kernel.batch import Batch
from pcdyn.spiking.engine.kernel.bookkeeping import Bookkeeping
from pcdyn.spiking.engine.kernel.jobs import (
    FIRST_STEP,
    LAST_STEP,
    NEXT_SAMPLE,
    RESET_PERIOD,
    SAMPLE_STEPS,
    tangent_copies,
)
from pcdyn.spiking.engine.kernel.layout import MIN_WORK
from pcdyn.spiking.engine.kernel.memory import (
    HostArrays,
    Routine,
    aligned_zeros,
    compiled,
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
_MAX_THREADS = 8
_BETWEEN_TRIALS = 32  # Stretches, after which the slower number of threads is tried again.
_TRIAL_SHORTENING = 8  # A trial is this many times shorter than other stretches.
_PAST_EVERY_BARRIER = 2**62
_BLOCKS_PER_CORE = 8  # Of a batch's members. With several, no core waits long for the others.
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
    batch = Batch(call.program, arrays | results, shape)

    def run_members(runner: _Runner, members: range) -> None:
        for member in members:
            for key, pieces in runner.run(member).items():
                if call.capacities is None:  # Then nothing is traced, so there is only one member.
                    results[key] = np.concatenate([arrays.get(key, results[key]), *pieces])
                else:
                    length = batch.own(key.companion(Kind.SPIKE_LIST_LENGTH), member)
                    _append_spikes(batch.own(key, member), length, pieces)

    # Members need no barriers, so the cores share them out and each network gets one thread.
    max_team = cores() if batch.size == 1 else 1
    team_size = max(min(max_team, call.program.n_units // _UNITS_PER_THREAD, _MAX_THREADS), 1)
    with ThreadPoolExecutor(team_size) as team:

        def new_worker() -> Callable[[range], None]:
            return partial(run_members, _Runner(call, batch, team, team_size))

        list(batch.in_blocks(new_worker, _BLOCKS_PER_CORE * cores(), cores()))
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


class _Runner:
    """Runs members of a batch one after another, changing their arrays in place."""

    def __init__(self, call: Call, batch: Batch, team: ThreadPoolExecutor, team_size: int) -> None:
        self.call = call
        self.batch = batch
        self.team = team
        self.choice = _ThreadChoice(team_size)
        self.drive = compiled(DRIVE)
        self.bookkeeping = Bookkeeping(call.program, batch.arrays, batch.shape)
        self.next_samples = batch.arrays[NEXT_SAMPLE].reshape(-1)
        # It has a cache line to itself, since all threads keep reading it.
        self.barrier_count = aligned_zeros((_CACHE_LINE_WORDS,), np.int64)

        # Each spike counts some work, so a stretch has no more than this, with its last step.
        capacity = _BUDGET // MIN_WORK + call.program.n_units + 1
        self.new_spikes = {
            spike_list_key(path): np.empty((capacity, SPIKE_LIST_COLUMNS), np.int32)
            for path in call.program.list_sizes
        }
        self.values = batch.values | slot_values(self.bookkeeping.arrays | self.new_spikes)
        self._routines: dict[frozenset[Key], Routine] = {}

    def run(self, member: int) -> dict[Key, list[np.ndarray]]:
        """Run one network. Gives the new pieces of each spike list."""
        routine = self._routine(self.batch.switched_on(member))
        routine.select(member)
        self.bookkeeping.start(member)
        spikes = {key: [rows[:0]] for key, rows in self.new_spikes.items()}

        step = routine.frame.item(Run.NEXT_STEP)
        while not self.batch.stopped.is_set():
            first_step = step
            n_threads, budget = self.choice.next_stretch()
            seconds_per_visit = self._run_stretch(routine, step, n_threads, budget)
            self.choice.seconds_per_visit[n_threads] = seconds_per_visit

            for key, frame in routine.appending_frames.items():
                rows = self.new_spikes[key][: frame[Appending.LENGTH]]
                # The rows of units that were not chosen have a count of 0.
                spikes[key].append(rows.compress(rows[:, -1] > 0, axis=0))
                frame[Appending.LENGTH] = 0
            step = routine.frame.item(Run.NEXT_STEP)
            self.call.report((step - first_step) / self.batch.size)
            if step >= routine.frame.item(Run.LAST_STEP):
                break
        self.next_samples[member] = routine.frame[Run.NEXT_SAMPLE]
        return spikes

    def _routine(self, switched_on: frozenset[Key]) -> Routine:
        if switched_on not in self._routines:
            program, perturbed, *_ = self.call
            own = {
                Run.NEXT_STEP: FIRST_STEP,
                Run.LAST_STEP: LAST_STEP,
                Run.RESET_PERIOD: RESET_PERIOD,
                Run.SAMPLE_STEPS: SAMPLE_STEPS,
                Run.N_SAMPLES: self.batch.arrays[SAMPLE_STEPS].shape[-1],
                Run.NEXT_SAMPLE: NEXT_SAMPLE,
                Run.BARRIER_COUNT: self.barrier_count.ctypes.data,
            }
            samples = program.samples + tangent_copies(program.samples, perturbed)
            resets = program.resets + tangent_copies(program.resets, perturbed)
            jobs = program.jobs(perturbed, switched_on)
            self._routines[switched_on] = Routine(self.values, own, samples, resets, jobs)
        return self._routines[switched_on]

    def _run_stretch(self, routine: Routine, step: int, n_threads: int, budget: int) -> float:
        """Take steps until a budget of work is spent. Gives the seconds that each visit took."""
        routine.frame[Run.BUDGET] = budget
        self.barrier_count[0] = 0
        drive = partial(self.drive, routine.address, step)

        start = time.perf_counter()
        try:
            others = [self.team.submit(drive, k, n_threads) for k in range(1, n_threads)]
            drive(0, n_threads)
        except BaseException:
            self.barrier_count[0] = _PAST_EVERY_BARRIER  # Nobody may be left waiting for this one.
            raise
        for other in others:
            other.result()
        return (time.perf_counter() - start) / max(routine.frame.item(Run.WORK_DONE), 1)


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
