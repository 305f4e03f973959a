"""The kernel's time loop, which calls compiled stages in order. Each thread runs all of it."""

import numpy as np

from pcdyn.spiking.engine.kernel.runtime.frames import (
    CALL_COLUMNS,
    LIST_SPIKES,
    Calls,
    Copy,
    Job,
    Listing,
    Run,
    Spikes,
)
from pcdyn.spiking.engine.kernel.runtime.loops import Frame, inlined
from pcdyn.spiking.engine.kernel.runtime.machine import (
    FLAGS_PER_WORD,
    array,
    atomic_increment,
    atomic_read,
    call,
    flags_as_bits,
    flush_denormals,
    frame_at,
    lowest_bit,
    yield_core,
)

_MAX_SPINS = 20_000  # Reads of a barrier's count before a waiting thread offers its core to others.


@inlined
def drive(run: Frame, step: int, thread: int, n_threads: int) -> None:
    """Take steps from this one until the last, or until the budget of work is spent."""
    program = array(run, Run.PROGRAM, np.int64)
    sample_steps = array(run, Run.SAMPLE_STEPS, np.int32)
    sample = run[Run.NEXT_SAMPLE]
    # The first multiple of the period from this step on. Step 0 needs no reset.
    period = run[Run.RESET_PERIOD]
    next_reset = max((step + period - 1) // period, 1) * period
    # Every thread counts these for itself, and all must count alike, so that they stop together.
    work = 0
    n_barriers = 0

    was_flushing = flush_denormals(True)
    while True:
        is_over = step >= run[Run.LAST_STEP] or work > run[Run.BUDGET]
        takes_sample = sample < run[Run.N_SAMPLES] and sample_steps[sample] == step
        resets = step == next_reset and not is_over  # Otherwise the next call starts with it.
        if takes_sample or resets:
            n_barriers = barrier(run, n_barriers, n_threads)
            if thread == 0:
                first_copy = 0 if takes_sample else run[Run.RESETS_START]
                end = run[Run.JOBS_START] if resets else run[Run.RESETS_START]
                for k in range(first_copy, end):
                    copy(frame_at(program[k]), sample)
            n_barriers = barrier(run, n_barriers, n_threads)
        if takes_sample:
            sample += 1
        if resets:
            work += run[Run.RESET_WORK]
            next_reset += period
        if is_over:
            break

        for k in range(run[Run.JOBS_START], run[Run.PROGRAM_END]):
            job = frame_at(program[k])
            if job[Job.NEEDS_BARRIER]:
                n_barriers = barrier(run, n_barriers, n_threads)
            work += run_job(job, step, thread, n_threads)
        step += 1

    flush_denormals(was_flushing)
    barrier(run, n_barriers, n_threads)
    if thread == 0:
        run[Run.NEXT_STEP] = step
        run[Run.NEXT_SAMPLE] = sample
        run[Run.WORK_DONE] = work


@inlined
def run_job(job: Frame, step: int, thread: int, n_threads: int) -> int:
    """Do this thread's share of a job. Gives the work of all threads together."""
    if job[Job.FUNCTION] == LIST_SPIKES:
        if thread == 0:
            list_spikes(job, step)
        return 0

    n_spikes = count_spikes(job, step)
    work = n_spikes * job[Job.WORK]
    if n_spikes == 0:  # In a small circuit, most jobs end here.
        return work

    is_serial = job[Job.IS_SERIAL]
    has_share = thread == 0 or not is_serial
    # Only a serial job goes idle, so no other thread reads that slot while the first writes it.
    if has_share and step >= job[Job.IDLE_UNTIL]:
        call(job[Job.FUNCTION], job, step, thread, 1 if is_serial else n_threads)
    return work


@inlined
def barrier(run: Frame, n_passed: int, n_threads: int) -> int:
    """Wait until every thread has come here. Gives the new number of barriers passed.

    A step can take microseconds, which is too short to sleep in, so a waiting thread spins.
    """
    if n_threads > 1:
        count = array(run, Run.BARRIER_COUNT, np.int64)
        atomic_increment(count, 0)
        n_spins = 0
        while atomic_read(count, 0) < (n_passed + 1) * n_threads:
            n_spins += 1
            if n_spins > _MAX_SPINS:
                yield_core()
    return n_passed + 1


@inlined
def count_spikes(job: Frame, step: int) -> int:
    """How many spikes arrive for a job, or 1 if it follows none."""
    if not job[Spikes.LENGTHS]:
        return 1
    lengths = array(job, Spikes.LENGTHS, np.int64)
    latest = step - job[Spikes.SHORTEST_LAG]
    total = lengths[latest & job[Spikes.ROW_MASK]]
    for lag in range(1, job[Spikes.N_LAGS]):
        fired_at = latest - array(job, Spikes.EXTRA_LAGS, np.int32)[lag]
        total += lengths[fired_at & job[Spikes.ROW_MASK]]
    return total


@inlined
def list_spikes(job: Frame, step: int) -> None:
    """List the units that fired in this step, from their flags.

    The loop over neurons only sets flags, so that it can be vectorised. Few are set, so this reads
    them a word at a time. They are padded with zeros to a whole word.
    """
    flags = array(job, Listing.FLAGS, np.uint8)
    lists = array(job, Spikes.LISTS, np.int32)
    row = step & job[Spikes.ROW_MASK]
    start = row * job[Spikes.N_UNITS]
    end = start
    for first_unit in range(0, job[Spikes.N_UNITS], FLAGS_PER_WORD):
        word = flags_as_bits(flags, first_unit)
        while word:
            lists[end] = first_unit + lowest_bit(word)
            end += 1
            word &= word - 1  # This clears the lowest bit that is set.
    array(job, Spikes.LENGTHS, np.int64)[row] = end - start


@inlined
def copy(frame: Frame, sample: int) -> None:
    """Carry out a `Copy`."""
    source = array(frame, Copy.SOURCE, np.uint8)
    destination = array(frame, Copy.DESTINATION, np.uint8)
    if frame[Copy.SOURCE]:
        offset = sample * frame[Copy.ROW_BYTES]
        first = frame[Copy.FIRST_BYTE]
        for k in range(frame[Copy.N_BYTES]):
            destination[offset + k] = source[first + k]
    else:
        for k in range(frame[Copy.N_BYTES]):
            destination[k] = 0


@inlined
def call_in_turn(frame: Frame) -> None:
    """Make the `Calls`."""
    table = array(frame, Calls.TABLE, np.int64)
    stop = array(frame, Calls.STOP, np.int64)
    while frame[Calls.N_MADE] < frame[Calls.COUNT] and not stop[0]:
        k = CALL_COLUMNS * frame[Calls.N_MADE]
        call(table[k], frame_at(table[k + 1]), table[k + 2], table[k + 3], table[k + 4])
        frame[Calls.N_MADE] += 1
