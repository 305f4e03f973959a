"""The kernel's loops. Each finds the places that a stage visits, and does no arithmetic.

Every loop takes the same arguments:

- `visit`, the stage's function, which it calls at each place as
  ``visit(frame, step, source, target, synapse, weight, feature, spike)``. The last six are that
  place's indices into each kind of array, or 0 where it has none. A unit's index is `target`.
- `frame`, with the layouts of `frames.py`, and `step`, the number of the step.
- `low` and `high`, the range of units or targets that belong to this thread. It visits them in the
  order that a single thread would, so results do not depend on the number of threads.
- `block_type`, the integer type of the wiring's blocks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from pcdyn.spiking.engine.kernel.runtime.frames import (
    Appending,
    Events,
    Job,
    SharedWeights,
    Spikes,
    Synapses,
)
from pcdyn.spiking.engine.kernel.runtime.machine import (
    STACK_ARRAY_SIZE,
    array,
    prefetch,
    select,
    stack_array,
)

Frame = Any
Visit = Callable[..., None]

# A division by 0 gives infinity, as in JAX, and every call is inlined into one function.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "forceinline": True}
inlined: Any = register_jitable(**OPTIONS)
# Fusing products and sums rounds differently. Only `units` treats each unit alike on any threads.
fused: Any = register_jitable(**OPTIONS, fastmath={"contract", "nsz"})

_SHARE_MULTIPLE = 64  # Units. Even flags of one byte then fill whole cache lines.
_FLOATS_PER_CACHE_LINE = 16
_MAX_PREFETCHED = 128  # Synapses of one source.
_QUEUED_TOGETHER = 8  # Synapses.
_NEVER = 2**31


@inlined
def share(frame: Frame, thread: int, n_threads: int) -> tuple[int, int]:
    """The range of a thread's units. No two threads write to one cache line."""
    size = frame[Job.SIZE]
    if n_threads == 1:
        return 0, size
    per_round = _SHARE_MULTIPLE * n_threads
    each = (size + per_round - 1) // per_round * _SHARE_MULTIPLE
    return min(each * thread, size), min(each * (thread + 1), size)


@inlined
def spike_range(frame: Frame, step: int, lag: int) -> tuple[int, int]:
    """Where `Spikes.LISTS` has the units whose spikes arrive after the lag with this number.

    The range starts where its row of the buffer does, so a unit's count is at ``start + unit``.
    """
    fired_at = step - frame[Spikes.SHORTEST_LAG] - array(frame, Spikes.EXTRA_LAGS, np.int32)[lag]
    row = fired_at & frame[Spikes.ROW_MASK]
    start = row * frame[Spikes.N_UNITS]
    return start, start + array(frame, Spikes.LENGTHS, np.int64)[row]


@inlined
def delayed_source(frame: Frame, unit: int, lag: int) -> int:
    """A unit's index among a projection's sources, of which it is one for each lag."""
    return unit * frame[Spikes.N_LAGS] + lag


# Loops over units and events.


@inlined
def units(visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type) -> None:
    """Every unit. In a one-to-one projection, its index is also that of its source and synapse."""
    for unit in range(low, high):
        visit(frame, step, unit, unit, unit, unit, 0, 0)


@inlined
def fired(visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type) -> None:
    """The units whose spikes arrive."""
    lists = array(frame, Spikes.LISTS, np.int32)
    for lag in range(frame[Spikes.N_LAGS]):
        start, stop = spike_range(frame, step, lag)
        for k in range(start, stop):
            unit = lists[k]
            source = delayed_source(frame, unit, lag)
            if low <= source < high:
                visit(frame, step, source, source, 0, 0, 0, start + unit)


@inlined
def appending(visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type) -> None:
    """The units that fired. In place of a synapse, each has the next row of a spike list."""
    lists = array(frame, Spikes.LISTS, np.int32)
    start, stop = spike_range(frame, step, 0)
    for k in range(start, stop):
        unit = np.int64(lists[k])
        row = frame[Appending.LENGTH] + k - start
        visit(frame, step, unit, unit, row, 0, 0, start + unit)
    frame[Appending.LENGTH] += stop - start


@inlined
def events(visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type) -> None:
    """The events up to this step that have not been visited. Each has the place of a synapse."""
    steps = array(frame, Events.STEPS, np.int32)
    next_event = array(frame, Events.NEXT, np.int64)
    event = next_event[0]
    while event < frame[Events.COUNT] and steps[event] <= step:
        unit = np.int64(array(frame, Events.UNITS, np.int32)[event])
        visit(frame, step, 0, unit, event, 0, 0, 0)
        event += 1
    next_event[0] = event
    frame[Job.IDLE_UNTIL] = steps[event] if event < frame[Events.COUNT] else _NEVER


# Loops over the synapses of any wiring.


@inlined
def row_at(frame: Frame, position: int) -> int:
    """The row at a position in the order of the groups."""
    return array(frame, Synapses.ROWS, np.int32)[position] if frame[Synapses.ROWS] else position


@inlined
def weight_row_of(frame: Frame, row: int) -> int:
    """The row of weights that a row of synapses uses."""
    return array(frame, Synapses.WEIGHT_ROWS, np.int32)[row] if frame[Synapses.WEIGHT_ROWS] else row


@inlined
def from_source(
    visit: Visit,
    frame: Frame,
    step: int,
    low: int,
    high: int,
    block_type: type,
    source: int,
    spike: int,
) -> None:
    """The synapses of one source."""
    starts = array(frame, Synapses.STARTS, np.int32)
    width = frame[Synapses.WIDTH]
    for position in range(starts[source], starts[source + 1]):
        row = row_at(frame, position)
        weight_row = weight_row_of(frame, row)
        first_target = array(frame, Synapses.BLOCKS, block_type)[row] * width
        for column in range(max(low - first_target, 0), min(high - first_target, width)):
            synapse = row * width + column
            weight = weight_row * width + column
            visit(frame, step, source, first_target + column, synapse, weight, column, spike)


@inlined
def outgoing(visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type) -> None:
    """The synapses at which spikes arrive."""
    lists = array(frame, Spikes.LISTS, np.int32)
    for lag in range(frame[Spikes.N_LAGS]):
        start, stop = spike_range(frame, step, lag)
        for k in range(start, stop):
            unit = lists[k]
            source = delayed_source(frame, unit, lag)
            from_source(visit, frame, step, low, high, block_type, source, start + unit)


@inlined
def all_synapses(
    visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type
) -> None:
    """Every synapse."""
    for source in range(frame[Synapses.N_GROUPS]):
        from_source(visit, frame, step, low, high, block_type, source, 0)


@inlined
def all_incoming(
    visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type
) -> None:
    """Every synapse of a wiring whose rows are single synapses, target by target."""
    starts = array(frame, Synapses.STARTS, np.int32)
    sources = array(frame, Synapses.SOURCES, np.int32)
    for target in range(low, high):
        for position in range(starts[target], starts[target + 1]):
            synapse = np.int64(row_at(frame, position))
            weight = weight_row_of(frame, synapse)
            visit(frame, step, np.int64(sources[position]), target, synapse, weight, 0, 0)


@inlined
def incoming(visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type) -> None:
    """The synapses onto the targets that fired."""
    starts = array(frame, Synapses.STARTS, np.int32)
    width = frame[Synapses.WIDTH]
    start, stop = spike_range(frame, step, 0)
    for k in range(start, stop):
        target = np.int64(array(frame, Spikes.LISTS, np.int32)[k])
        if not low <= target < high:
            continue
        block, column = divmod(target, width)
        for position in range(starts[block], starts[block + 1]):
            row = row_at(frame, position)
            source = np.int64(array(frame, Synapses.SOURCES, np.int32)[position])
            synapse = row * width + column
            weight = weight_row_of(frame, row) * width + column
            visit(frame, step, source, target, synapse, weight, column, start + target)


@inlined
def shared_weights(
    visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type
) -> None:
    """Every weight that positions share."""
    n_features = frame[SharedWeights.N_FEATURES]
    for row in range(frame[SharedWeights.N_ROWS]):
        for feature in range(n_features):
            visit(frame, step, 0, 0, 0, row * n_features + feature, feature, 0)


@inlined
def outgoing_dense(
    visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type
) -> None:
    """A quicker form of `outgoing`, where row i is that of source i and reaches every target."""
    lists = array(frame, Spikes.LISTS, np.int32)
    width = frame[Synapses.WIDTH]
    start, stop = spike_range(frame, step, 0)
    for k in range(start, stop):
        source = np.int64(lists[k])
        for target in range(low, high):
            synapse = source * width + target
            visit(frame, step, source, target, synapse, synapse, target, start + source)


# Quicker forms of `outgoing` for a sparse wiring. Each of its rows is one synapse, and so a block
# is one target. The synapses lie in the order of their sources, and then of their targets.


@inlined
def outgoing_sparse(
    visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type
) -> None:
    """The synapses at which spikes arrive, where each source has many."""
    lists = array(frame, Spikes.LISTS, np.int32)
    starts = array(frame, Synapses.STARTS, np.int32)
    targets = array(frame, Synapses.BLOCKS, block_type)
    weights = array(frame, Synapses.WEIGHTS, np.float32)

    # The sources lie far apart in memory. Asking for all at once lets the waits overlap.
    for lag in range(frame[Spikes.N_LAGS]):
        start, stop = spike_range(frame, step, lag)
        for k in range(start, stop):
            source = delayed_source(frame, lists[k], lag)
            first = starts[source]
            end = min(starts[source + 1], first + _MAX_PREFETCHED)
            for synapse in range(first, end, _FLOATS_PER_CACHE_LINE):
                prefetch(targets, synapse)
                prefetch(weights, synapse)

    for lag in range(frame[Spikes.N_LAGS]):
        start, stop = spike_range(frame, step, lag)
        for k in range(start, stop):
            unit = lists[k]
            source = delayed_source(frame, unit, lag)
            first = np.int64(starts[source])
            end = np.int64(starts[source + 1])
            if low > 0:
                first = bisect_left(targets, first, end, low)
            if high < frame[Job.SIZE]:
                end = bisect_left(targets, first, end, high)
            for synapse in range(first, end):
                target = np.int64(targets[synapse])
                visit(frame, step, source, target, synapse, synapse, 0, start + unit)


@inlined
def bisect_left(ordered: Any, first: int, end: int, value: int) -> int:
    """The first index in a range whose entry is not below `value`.

    This binary search has no branch on the entries, which the processor could not predict.
    """
    count = end - first
    while count > 1:
        half = count >> 1
        first += select(ordered[first + half - 1] < value, half, np.int64(0))
        count -= half
    is_below = count > 0 and ordered[first] < value
    return first + 1 if is_below else first


@inlined
def outgoing_queued(
    visit: Visit, frame: Frame, step: int, low: int, high: int, block_type: type
) -> None:
    """The synapses at which spikes arrive, where many delays leave a source only a few with each.

    The processor would mispredict the end of each loop so short. So the synapses go into a queue a
    fixed number at a time, and the queue is visited in one long loop. Without this, the benchmark
    with 50 delays takes 1.6 times as long.
    """
    lists = array(frame, Spikes.LISTS, np.int32)
    starts = array(frame, Synapses.STARTS, np.int32)
    synapses = stack_array(0)
    sources = stack_array(1)
    spikes = stack_array(2)
    queue = (synapses, sources, spikes, stack_array(3))
    n_queued = 0

    for lag in range(frame[Spikes.N_LAGS]):
        start, stop = spike_range(frame, step, lag)
        for k in range(start, stop):
            prefetch(starts, delayed_source(frame, lists[k], lag))
        for k in range(start, stop):
            unit = lists[k]
            source = delayed_source(frame, unit, lag)
            first = np.int64(starts[source])
            end = np.int64(starts[source + 1])
            prefetch(array(frame, Synapses.BLOCKS, block_type), first)
            prefetch(array(frame, Synapses.WEIGHTS, np.float32), first)
            while True:
                # Entries beyond the source's last synapse are not counted, and so get overwritten.
                for offset in range(_QUEUED_TOGETHER):
                    synapses[n_queued + offset] = first + offset
                    sources[n_queued + offset] = source
                    spikes[n_queued + offset] = start + unit
                n_queued += min(max(end - first, 0), _QUEUED_TOGETHER)
                first += _QUEUED_TOGETHER
                if n_queued > STACK_ARRAY_SIZE - _QUEUED_TOGETHER:
                    visit_queue(visit, frame, step, low, high, block_type, queue, n_queued)
                    n_queued = 0
                if first >= end:
                    break
    visit_queue(visit, frame, step, low, high, block_type, queue, n_queued)


@inlined
def visit_queue(
    visit: Visit,
    frame: Frame,
    step: int,
    low: int,
    high: int,
    block_type: type,
    queue: Any,
    n_queued: int,
) -> None:
    """Visit the queued synapses that reach this thread's targets."""
    synapses, sources, spikes, own_positions = queue
    targets = array(frame, Synapses.BLOCKS, block_type)

    # Every position is written, and only this thread's are counted, which again needs no branch.
    n_own = 0
    for position in range(n_queued):
        own_positions[n_own] = position
        target = targets[synapses[position]]
        is_own = (low <= target) & (target < high)
        n_own += select(is_own, np.int64(1), np.int64(0))

    for k in range(n_own):
        position = own_positions[k]
        synapse = np.int64(synapses[position])
        source = np.int64(sources[position])
        target = np.int64(targets[synapse])
        visit(frame, step, source, target, synapse, synapse, 0, spikes[position])
