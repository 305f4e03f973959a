"""Running a kernel on NumPy arrays: its memory, its threads, and the pauses that let Ctrl-C in."""

import ctypes
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numba
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.spiking.engine import cache
from pcdyn.spiking.engine import frames as f
from pcdyn.spiking.engine.kernel import CALL_COST, FIRST, Frame, Kernel
from pcdyn.spiking.engine.recording import LENGTH
from pcdyn.spiking.engine.tracing import TANGENT

Numpy = dict[str, np.ndarray]
ROWS = " rows"
"""Ends the key of a recording."""
OUT_OF_BOUNDS = "A synapse or an event lies outside its population"

_DRIVER = """@compiled
def stage(run, step, thread, threads):
    driver.drive(run, step, thread, threads)
"""
_STAGE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # A call releases the GIL.
_BUDGET = 2**24  # Visits between pauses: from 3 to 100 ms.
_UNITS_PER_THREAD = 1500
_MAX_THREADS = 8
_BETWEEN_TRIALS = 32


class Call(NamedTuple):
    """A stretch of a run.

    Attributes:
        kernel: The kernel.
        active: The keys of the arrays that have derivatives.
        report: Called with each number of steps that have just been taken.
        room: The length of each list of spikes, or None for as long as it needs.
    """

    kernel: Kernel
    active: frozenset[str]
    report: Callable[[float], Any]
    room: dict[str, int] | None

    def results(self, rows: int) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape and the type of each array that it changes."""
        shapes = {key: (x.shape, x.dtype) for key, x in self.kernel.variables.items()}
        for path, (*_, x) in self.kernel.recorded.items():
            shapes[path + ROWS] = (rows, *x.shape), x.dtype
        for path in self.kernel.listed:
            shapes[path] = ((self.room or {}).get(path, 0), 3), np.dtype("int32")
            shapes[path + LENGTH] = (), np.dtype("int32")
        shapes["row"] = (), np.dtype("int32")
        return shapes | {key + TANGENT: x for key, x in shapes.items() if key in self.active}


def cores() -> int:
    """How many threads to use. joblib's workers are given their share through this setting."""
    return numba.config.NUMBA_NUM_THREADS  # pyright: ignore[reportAttributeAccessIssue, reportPrivateImportUsage]


def advance(call: Call, arrays: Numpy, batch: tuple[int, ...] = ()) -> Numpy:
    """Take the steps from "first" to "last". Leading `batch` axes may have length 1.

    `arrays` also has the "period" of resets, the steps of the "samples" and the next "row".
    """
    results = {}
    for key, (shape, dtype) in call.results(arrays["samples"].shape[-1]).items():
        results[key] = _aligned((*batch, *shape), dtype)
        if key in arrays and (call.room is not None or key not in call.kernel.listed):
            results[key][...] = arrays[key]
    members, stopped = list(np.ndindex(batch)), threading.Event()

    def run(member: tuple[int, ...], threads: int) -> None:
        own = {}
        for key, x in (arrays | results).items():
            place = (min(k, size - 1) for k, size in zip(member, x.shape, strict=False))
            own[key] = np.asarray(x[*place, ...], order="C")
        shared = call._replace(report=lambda steps: call.report(steps / len(members)))
        for path, entries in _Machine(shared, own).run(threads, stopped).items():
            if call.room is None:
                results[path] = np.concatenate([(results | arrays)[path], *entries])
                continue
            length, found = int(own[path + LENGTH]), np.concatenate(entries)
            own[path][length : length + len(found)] = found[: max(len(own[path]) - length, 0)]
            own[path + LENGTH][...] = min(length + len(found), 2**30)

    if len(members) == 1 or cores() == 1:
        for member in members:
            run(member, cores())
        return results
    with ThreadPoolExecutor(cores()) as pool:
        try:
            list(pool.map(lambda member: stopped.is_set() or run(member, 1), members))
        finally:
            stopped.set()
    return results


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that JAX takes them without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


class _Machine:
    """The frames of one run, which point into its arrays."""

    def __init__(self, call: Call, arrays: Numpy) -> None:
        self.call, self.arrays, kernel = call, (arrays := dict(arrays)), call.kernel
        for key, bound in kernel.bounds.items():
            if arrays[key].view(f"u{arrays[key].itemsize}").max() >= bound:
                raise InputError(f"{OUT_OF_BOUNDS}.")
        for train in kernel.trains:
            slots, units = np.divmod(np.flatnonzero(arrays[train.key] > 0), train.size)
            lengths = np.bincount(slots, minlength=train.depth)
            lists = np.zeros((train.depth, train.size), np.int32)
            lists[slots, np.arange(len(slots)) - (np.cumsum(lengths) - lengths)[slots]] = units
            arrays[f"{train.key} lengths"] = lengths.astype(np.int64)
            arrays[f"{train.key} lists"] = lists
            arrays[f"{train.key} flags"] = _aligned((train.size + 64,), np.uint8)
        for path in kernel.listed:  # A stretch cannot fill this.
            arrays[path] = np.empty((_BUDGET // CALL_COST + kernel.units + 1, 3), np.int32)
        self.first, self.last = int(arrays["first"]), int(arrays["last"])
        self.addresses = {key: x.ctypes.data for key, x in arrays.items()}

        records = []
        for path, (key, first, _) in kernel.recorded.items():
            records += self._copying([(key, path + ROWS)], first)
        records += self._copying([(None, key) for key in kernel.summed])
        lengths = [(None, f"{train.key} lengths") for train in kernel.trains]
        resets = self._copying([(x, key) for key, x in kernel.restored.items()] + lengths)
        switched_on = frozenset(key for key in kernel.switches if arrays[key])
        steps = [
            job.frame | ({} if job.source is None else {f.FUNCTION: cache.address(job.source)})
            for job in kernel.jobs(call.active, switched_on)
        ]
        self.frames = [self._filled(frame) for frame in records + resets + steps]
        made = zip(steps, self.frames[len(records) + len(resets) :], strict=True)
        self.lists = {x: frame for step, frame in made for x in step.values() if x in kernel.listed}
        self.program = np.array([x.ctypes.data for x in self.frames], np.int64)
        self.samples, self.arrivals = arrays["samples"].astype(np.int64), _aligned((8,), np.int64)
        self.control = self._filled(
            {
                f.PROGRAM: self.program.ctypes.data,
                f.RESETS: len(records),
                f.STEPPING: len(records) + len(resets),
                f.END: len(self.frames),
                f.LAST: self.last,
                f.PERIOD: max(int(arrays["period"]), 1),
                f.SAMPLES: self.samples.ctypes.data,
                f.ROW: max(int(arrays["row"]), 0),
                f.N_ROWS: len(self.samples),
                f.ARRIVALS: self.arrivals.ctypes.data,
                f.REACHED: self.first,
                f.RESET_WORK: sum(frame[f.SIZE] for frame in resets) // 16,
            }
        )

    def _copying(self, pairs: list[tuple[str | None, str]], first: int = 0) -> list[Frame]:
        """Frames that copy arrays, or zeros for None, and their derivatives."""
        frames = []
        for origin, to in pairs:
            size = self.arrays[to].nbytes // (len(self.arrays[to]) if to.endswith(ROWS) else 1)
            for end in ("", TANGENT)[: 1 + (to in self.call.active)]:
                given = self.addresses.get(f"{origin}{end}", 0) if origin else 0
                given += given and first * self.arrays[to].itemsize
                stride = size * to.endswith(ROWS)
                frames.append({f.FROM: given, f.TO: to + end, f.SIZE: size, f.STRIDE: stride})
        return frames

    def _filled(self, frame: Frame) -> np.ndarray:
        slots = [0] * (max(*frame, f.OPERANDS) + 1)
        for slot, x in frame.items():
            slots[slot] = (
                self.first if x is FIRST else self.addresses[x] if isinstance(x, str) else x
            )
        return np.array(slots, np.int64)

    def run(self, most_threads: int, stopped: threading.Event) -> dict[str, list[np.ndarray]]:
        """Take the steps, and give the pieces of each list of spikes.

        Cores may be busy, so it uses one thread or a team, whichever was faster when last tried.
        """
        team = max(min(most_threads, self.call.kernel.units // _UNITS_PER_THREAD, _MAX_THREADS), 1)
        pace, turn = {team: 0.0, 1: 0.0}, 0
        pieces = {path: [np.zeros((0, 3), np.int32)] for path in self.lists}
        with ThreadPoolExecutor(team) as pool:
            while not stopped.is_set():
                is_trial = team > 1 and (turn < 2 or turn % _BETWEEN_TRIALS == 0)
                threads = (max if is_trial and turn >= 2 else min)(pace, key=pace.__getitem__)
                step = int(self.control[f.REACHED])
                pace[threads] = self._stretch(
                    pool, step, threads, _BUDGET // (8 if is_trial else 1)
                )
                for path, frame in self.lists.items():
                    entries, frame[f.CURSOR] = self.arrays[path][: frame[f.CURSOR]], 0
                    pieces[path].append(entries.compress(entries[:, 2] > 0, 0))
                self.call.report(int(self.control[f.REACHED]) - step)
                if self.control[f.REACHED] >= self.last:
                    break
                turn += 1
        self.arrays["row"][...] = self.control[f.ROW]
        return pieces

    def _stretch(self, pool: ThreadPoolExecutor, step: int, threads: int, budget: int) -> float:
        """Spend a budget of work. Gives the time for each visit."""
        drive, control = _STAGE(cache.address(_DRIVER)), self.control.ctypes.data
        self.control[f.BUDGET], self.arrivals[0], start = budget, 0, time.perf_counter()
        try:
            helpers = [pool.submit(drive, control, step, k, threads) for k in range(1, threads)]
            drive(control, step, 0, threads)
        except BaseException:
            self.arrivals[0] = 2**62  # Nobody may be left waiting for this thread.
            raise
        for helper in helpers:
            helper.result()
        return (time.perf_counter() - start) / max(self.control[f.SPENT], 1)
