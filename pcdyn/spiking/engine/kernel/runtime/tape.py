"""Tapes: what a run keeps of each step, so that a backward pass can read it again.

A job that writes a tape, and the job that reads it, visit the same places in the same order. So
each entry needs no label, and a step needs only a mark where it starts.
"""

import numpy as np

from pcdyn.spiking.engine.kernel.runtime.frames import History, Spikes, Tape
from pcdyn.spiking.engine.kernel.runtime.loops import Frame, inlined
from pcdyn.spiking.engine.kernel.runtime.machine import array


@inlined
def start_writing(frame: Frame, step: int) -> None:
    """Mark where a step starts. A full tape starts again, and the host then brings a longer one."""
    if frame[Tape.CURSOR] > frame[Tape.LAST_START]:
        frame[Tape.DROPPED] += frame[Tape.CURSOR]
        array(frame, Tape.HAS_DROPPED, np.int64)[0] = 1
        frame[Tape.CURSOR] = 0
    array(frame, Tape.MARKS, np.int64)[step & frame[Tape.MARK_MASK]] = frame[Tape.CURSOR]


@inlined
def start_reading(frame: Frame, step: int) -> None:
    """Go to where a step starts."""
    frame[Tape.CURSOR] = array(frame, Tape.MARKS, np.int64)[step & frame[Tape.MARK_MASK]]


@inlined
def next_entry(frame: Frame) -> int:
    """The entry of the place that is being visited."""
    entry = frame[Tape.CURSOR]
    frame[Tape.CURSOR] = entry + 1
    return entry


# The spikes of earlier steps. Putting back what each step overwrote lets the backward pass follow
# spikes with the loops of the forward pass, in memory that grows only with their number.


@inlined
def rows_lost_after(frame: Frame, step: int) -> tuple[int, int]:
    """The range of a spike buffer's rows that the next step overwrites: one, or at a reset all."""
    if (step + 1) % frame[History.RESET_PERIOD] == 0:
        return 0, frame[Spikes.ROW_MASK] + 1
    row = (step + 1) & frame[Spikes.ROW_MASK]
    return row, row + 1


@inlined
def keep_spikes(frame: Frame, step: int, count_type: type) -> None:
    """At the end of a step, write the spikes that the next step will overwrite."""
    lists = array(frame, History.LISTS, np.int32)
    counts = array(frame, History.COUNTS, count_type)
    kept_units = array(frame, History.KEPT_UNITS, np.int32)
    kept_counts = array(frame, History.KEPT_COUNTS, count_type)

    start_writing(frame, step)
    first_row, end_row = rows_lost_after(frame, step)
    for row in range(first_row, end_row):
        start = row * frame[Spikes.N_UNITS]
        length = array(frame, History.LENGTHS, np.int64)[row]
        kept_units[next_entry(frame)] = length
        for k in range(start, start + length):
            entry = next_entry(frame)
            kept_units[entry] = lists[k]
            if frame[History.COUNTS]:
                kept_counts[entry] = counts[start + lists[k]]


@inlined
def restore_spikes(frame: Frame, step: int, count_type: type) -> None:
    """Before a step is run backwards, put back what `keep_spikes` wrote at its end."""
    lists = array(frame, History.LISTS, np.int32)
    counts = array(frame, History.COUNTS, count_type)
    kept_units = array(frame, History.KEPT_UNITS, np.int32)
    kept_counts = array(frame, History.KEPT_COUNTS, count_type)

    start_reading(frame, step)
    first_row, end_row = rows_lost_after(frame, step)
    for row in range(first_row, end_row):
        start = row * frame[Spikes.N_UNITS]
        length = kept_units[next_entry(frame)]
        array(frame, History.LENGTHS, np.int64)[row] = length
        for k in range(start, start + length):
            entry = next_entry(frame)
            lists[k] = kept_units[entry]
            if frame[History.COUNTS]:
                counts[start + kept_units[entry]] = kept_counts[entry]
