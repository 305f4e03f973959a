"""The kernel's time loop, which calls compiled stages in order. Each thread runs all of it."""

from typing import Any

import numpy as np

from pcdyn.spiking.engine import frames as f
from pcdyn.spiking.engine.loops import inlined
from pcdyn.spiking.engine.machine import (
    array,
    atomic_increment,
    atomic_read,
    bits,
    call,
    flush_denormals,
    frame_at,
    give_way,
    lowest_bit,
)

_PATIENCE = 20_000  # Reads of the counter before a waiting thread offers its core to others.


@inlined
def drive(run: Any, step: int, thread: int, threads: int) -> None:
    """Take steps from this one until the last, or until the budget of work is spent."""
    program, samples = array(run, f.PROGRAM, np.int64), array(run, f.SAMPLES, np.int64)
    period, row, work, meetings = run[f.PERIOD], run[f.ROW], 0, 0
    next_reset = max((step + period - 1) // period, 1) * period
    was_flushing = flush_denormals(True)
    while True:
        is_sampled = row < run[f.N_ROWS] and samples[row] == step
        is_over = step >= run[f.LAST] or work > run[f.BUDGET]
        is_reset = step == next_reset and not is_over
        if is_sampled or is_reset:
            meetings = meet(run, meetings, threads)
            if thread == 0:
                first = 0 if is_sampled else run[f.RESETS]
                for k in range(first, run[f.STEPPING if is_reset else f.RESETS]):
                    copy(frame_at(program[k]), row)
            meetings = meet(run, meetings, threads)
            work += is_reset * run[f.RESET_WORK]
            row, next_reset = row + is_sampled, next_reset + is_reset * period
        if is_over:
            break

        for k in range(run[f.STEPPING], run[f.END]):
            frame = frame_at(program[k])
            if frame[f.MEETS]:
                meetings = meet(run, meetings, threads)
            if frame[f.FUNCTION] == f.LIST:
                if thread == 0:
                    list_flags(frame, step)
                continue
            spikes = count_spikes(frame, step)
            work += spikes * frame[f.WORK]  # All threads must count alike, to stop together.
            if spikes and (thread == 0 or not frame[f.ALONE]) and is_awake(frame, step):
                call(frame[f.FUNCTION], frame, step, thread, 1 if frame[f.ALONE] else threads)
        step += 1

    flush_denormals(was_flushing)
    meet(run, meetings, threads)
    if thread == 0:
        run[f.REACHED], run[f.ROW], run[f.SPENT] = step, row, work


@inlined
def meet(run: Any, meetings: int, threads: int) -> int:
    """Wait until every thread has come here."""
    if threads > 1:
        arrivals, tries = array(run, f.ARRIVALS, np.int64), 0
        atomic_increment(arrivals, 0)
        while atomic_read(arrivals, 0) < (meetings + 1) * threads:
            tries += 1
            if tries > _PATIENCE:
                give_way()
    return meetings + 1


@inlined
def count_spikes(frame: Any, step: int) -> Any:
    """How many spikes arrive for a stage, or 1 if it has no train."""
    if not frame[f.LENGTHS]:
        return np.int64(1)
    lengths, latest = array(frame, f.LENGTHS, np.int64), step - frame[f.LAG]
    total = lengths[latest & frame[f.MASK]]
    for lag in range(1, frame[f.LAGS]):
        total += lengths[(latest - array(frame, f.LATER, np.int32)[lag]) & frame[f.MASK]]
    return total


@inlined
def is_awake(frame: Any, step: int) -> bool:
    """Whether a stage is not waiting for its next event. Only the first thread may ask that."""
    return frame[f.LENGTHS] != 0 or step >= frame[f.IDLE_UNTIL]


@inlined
def list_flags(frame: Any, step: int) -> None:
    """List the units that fired in this step. Their flags are padded to a multiple of 64."""
    flags, lists = array(frame, f.FLAGS, np.uint8), array(frame, f.LISTS, np.int32)
    slot = step & frame[f.MASK]
    end = start = slot * frame[f.UNITS]
    for first in range(0, frame[f.UNITS], 64):
        word = bits(flags, first)
        while word:
            lists[end] = first + lowest_bit(word)
            end, word = end + 1, word & (word - 1)
    array(frame, f.LENGTHS, np.int64)[slot] = end - start


@inlined
def copy(frame: Any, row: int) -> None:
    """Copy bytes to a row of a recording, or over a variable. With no origin, write zeros."""
    origin, to = array(frame, f.FROM, np.uint8), array(frame, f.TO, np.uint8)
    if frame[f.FROM]:
        for k in range(frame[f.SIZE]):
            to[row * frame[f.STRIDE] + k] = origin[k]
    else:
        for k in range(frame[f.SIZE]):
            to[k] = 0
