"""Running a program on NumPy's arrays: the members of a batch, and the threads of one network.

The driver returns to Python after each *stretch* of steps. That lets Ctrl-C in, empties the spike
lists, and moves the progress bar.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numba
import numpy as np

from pcdyn.spiking.engine.kernel import cache
from pcdyn.spiking.engine.kernel.layout import MIN_WORK
from pcdyn.spiking.engine.kernel.memory import HostArrays, LoadedProgram, aligned_zeros
from pcdyn.spiking.engine.kernel.program import NEXT_SAMPLE, SAMPLE_STEPS, Program
from pcdyn.spiking.engine.kernel.runtime.frames import Run
from pcdyn.spiking.engine.step.keys import (
    Key,
    Kind,
    recording_key,
    spike_list_key,
    spike_list_length_key,
)
from pcdyn.spiking.engine.step.recording import MAX_LIST_LENGTH
from pcdyn.spiking.engine.step.stages import SPIKE_LIST_COLUMNS

_DRIVER_SOURCE = """@compiled
def stage(run, step, thread, n_threads):
    driver.drive(run, step, thread, n_threads)
"""
_STAGE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # A call releases the GIL.

_BUDGET = 2**24  # Visits in a stretch, which take from 3 to 100 ms.
_UNITS_PER_THREAD = 1500  # With fewer, a thread's waits cost more than its help is worth.
_MAX_THREADS = 8
_BETWEEN_TRIALS = 32  # Stretches, after which the slower number of threads is tried again.
_TRIAL_SHORTENING = 8  # A trial is this many times shorter than other stretches.
_PAST_EVERY_BARRIER = 2**62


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
        for path, copied in self.program.sample_copies.items():
            shape = (n_samples, *copied.row.shape)
            shapes[recording_key(path)] = jax.ShapeDtypeStruct(shape, copied.row.dtype)
        for path in self.program.list_sizes:
            shape = (0 if self.capacities is None else self.capacities[path], SPIKE_LIST_COLUMNS)
            shapes[spike_list_key(path)] = jax.ShapeDtypeStruct(shape, np.int32)
            shapes[spike_list_length_key(path)] = counter
        return shapes | {key.tangent: shapes[key] for key in shapes if key in self.perturbed}


def cores() -> int:
    """How many threads to use. joblib's workers are given their share through this setting."""
    return numba.config.NUMBA_NUM_THREADS  # pyright: ignore[reportAttributeAccessIssue, reportPrivateImportUsage]


def advance(call: Call, arrays: HostArrays, batch: tuple[int, ...] = ()) -> HostArrays:
    """Take the steps of one call, and give new copies of the arrays that it changes.

    Args:
        call: What to run.
        arrays: Its variables, constants and tables, and the arrays that control it. Results that
            are not among them start as zeros.
        batch: The leading axes of a `vmap`. An array that all members share has length 1 there.
    """
    results = _first_results(call, arrays, batch)
    members = list(np.ndindex(batch))
    stop = threading.Event()

    def report(steps: float) -> None:
        call.report(steps / len(members))

    def run_member(member: tuple[int, ...], max_threads: int) -> None:
        if stop.is_set():
            return
        own = {key: _of_member(array, member) for key, array in (arrays | results).items()}
        spikes = _run(call._replace(report=report), own, max_threads, stop)
        for key, pieces in spikes.items():
            if call.capacities is None:  # Then nothing is traced, so there is only one member.
                earlier = arrays.get(key, results[key])
                results[key] = np.concatenate([earlier, *pieces])
            else:
                _append_spikes(own, key, pieces)

    if len(members) == 1 or cores() == 1:
        for member in members:
            run_member(member, max_threads=cores())
        return results
    # Members need no barriers, so the cores share them out and each network gets one thread.
    with ThreadPoolExecutor(cores()) as pool:
        try:
            list(pool.map(lambda member: run_member(member, max_threads=1), members))
        finally:
            stop.set()  # After Ctrl-C or an error, the other members must not run on.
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


def _of_member(array: np.ndarray, member: tuple[int, ...]) -> np.ndarray:
    """One member's part of a batched array. For a result, that is a view to write into."""
    index = [0 if size == 1 else k for k, size in zip(member, array.shape, strict=False)]
    return np.asarray(array[*index, ...], order="C")


def _append_spikes(arrays: HostArrays, key: Key, pieces: list[np.ndarray]) -> None:
    """Add rows to a spike list of fixed capacity. Those that do not fit are still counted."""
    length = arrays[key.companion(Kind.SPIKE_LIST_LENGTH)]
    rows = np.concatenate(pieces)
    free = arrays[key][int(length) :]
    free[: len(rows)] = rows[: len(free)]
    length[...] = min(int(length) + len(rows), MAX_LIST_LENGTH)


def _run(
    call: Call, arrays: HostArrays, max_threads: int, stop: threading.Event
) -> dict[Key, list[np.ndarray]]:
    """Run one network, changing its arrays in place. Gives the new pieces of each spike list."""
    # Each spike counts some work, so a stretch has no more than this, with its last step.
    list_capacity = _BUDGET // MIN_WORK + call.program.n_units + 1
    loaded = LoadedProgram(call.program, call.perturbed, arrays, list_capacity)
    frame = loaded.run_frame
    spikes = {key: [no_rows] for key, no_rows in loaded.take_spikes().items()}

    team_size = min(max_threads, call.program.n_units // _UNITS_PER_THREAD, _MAX_THREADS)
    choice = _ThreadChoice(max(team_size, 1))
    with ThreadPoolExecutor(choice.team_size) as pool:
        while not stop.is_set():
            first_step = int(frame[Run.NEXT_STEP])
            n_threads, budget = choice.next_stretch()
            choice.seconds_per_visit[n_threads] = _run_stretch(loaded, pool, n_threads, budget)

            for key, rows in loaded.take_spikes().items():
                spikes[key].append(rows)
            call.report(int(frame[Run.NEXT_STEP]) - first_step)
            if frame[Run.NEXT_STEP] >= frame[Run.LAST_STEP]:
                break
    arrays[NEXT_SAMPLE][...] = frame[Run.NEXT_SAMPLE]
    return spikes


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


def _run_stretch(
    loaded: LoadedProgram, pool: ThreadPoolExecutor, n_threads: int, budget: int
) -> float:
    """Take steps until a budget of work is spent. Gives the seconds that each visit took."""
    drive = _STAGE(cache.address(_DRIVER_SOURCE))
    frame = loaded.run_frame
    address = frame.ctypes.data
    step = int(frame[Run.NEXT_STEP])
    frame[Run.BUDGET] = budget
    loaded.barrier_count[0] = 0

    start = time.perf_counter()
    try:
        others = [pool.submit(drive, address, step, k, n_threads) for k in range(1, n_threads)]
        drive(address, step, 0, n_threads)
    except BaseException:
        loaded.barrier_count[0] = _PAST_EVERY_BARRIER  # Nobody may be left waiting for this thread.
        raise
    for other in others:
        other.result()
    return (time.perf_counter() - start) / max(frame[Run.WORK_DONE], 1)
