"""The time loop of `driver.py`, run backwards on one thread.

Its program has the same three parts. The copies are those of the derivatives, and are transposed
here. The jobs are the stages' adjoints, which the host has put in reverse order.
"""

import numpy as np

from pcdyn.spiking.engine.kernel.runtime import driver, loops
from pcdyn.spiking.engine.kernel.runtime.frames import Copy, Job, Run
from pcdyn.spiking.engine.kernel.runtime.loops import Frame, inlined
from pcdyn.spiking.engine.kernel.runtime.machine import array, call, flush_denormals, frame_at


@inlined
def drive_back(run: Frame, step: int, first_step: int, is_start: int) -> None:
    """Go back from the start of this step to the start of an earlier one.

    A sample at that earlier moment is left to the next call, unless it is the start of the run.
    """
    program = array(run, Run.PROGRAM, np.int64)
    sample_steps = array(run, Run.SAMPLE_STEPS, np.int32)
    sample = loops.bisect_left(sample_steps, 0, run[Run.N_SAMPLES], step + 1)
    period = run[Run.RESET_PERIOD]
    last_reset = (step - 1) // period * period

    was_flushing = flush_denormals(True)
    while step > first_step or is_start:
        if sample > run[Run.FIRST_SAMPLE] and sample_steps[sample - 1] == step:
            sample -= 1
            copy_back(run, 0, run[Run.RESETS_START], sample)
        if step <= first_step:
            break

        step -= 1
        for k in range(run[Run.JOBS_START], run[Run.PROGRAM_END]):
            job = frame_at(program[k])
            if driver.count_spikes(job, step):
                call(job[Job.FUNCTION], job, step, 0, 1)
        if step == last_reset and step > 0:
            copy_back(run, run[Run.RESETS_START], run[Run.JOBS_START], 0)
            last_reset -= period

    flush_denormals(was_flushing)


@inlined
def copy_back(run: Frame, first: int, end: int, sample: int) -> None:
    """Transpose a range of the program's copies, from the last to the first."""
    program = array(run, Run.PROGRAM, np.int64)
    for k in range(end - 1, first - 1, -1):
        frame = frame_at(program[k])
        if frame[Copy.ITEM_BYTES] == 4:
            transpose_copy(frame, sample, np.float32)
        else:
            transpose_copy(frame, sample, np.float64)


@inlined
def transpose_copy(frame: Frame, sample: int, dtype: type) -> None:
    """The source gains the destination's cotangent. What the destination held before has none."""
    source = array(frame, Copy.SOURCE, dtype)
    destination = array(frame, Copy.DESTINATION, dtype)
    item_bytes = 4 if frame[Copy.ITEM_BYTES] == 4 else 8
    size = frame[Copy.N_BYTES] // item_bytes
    if frame[Copy.SOURCE]:
        first = frame[Copy.FIRST_BYTE] // item_bytes
        offset = sample * frame[Copy.ROW_BYTES] // item_bytes
        for k in range(size):
            source[first + k] += destination[offset + k]
    # A recording's cotangent belongs to the caller, and no row of it is read twice.
    if not frame[Copy.ROW_BYTES]:
        for k in range(size):
            destination[k] = 0


@inlined
def transfer(run: Frame, is_backwards: int) -> None:
    """Carry out the copies of a program that has nothing else, or transpose them."""
    if is_backwards:
        copy_back(run, 0, run[Run.PROGRAM_END], 0)
    else:
        for k in range(run[Run.PROGRAM_END]):
            driver.copy(frame_at(array(run, Run.PROGRAM, np.int64)[k]), 0)
