"""The kernel's loops. Each finds the places that a stage visits, and does no arithmetic.

``visit(frame, step, source, target, synapse, weight, feature, spike)`` is the stage's traced
function, and those are its indices into each kind of array. A unit's index is `target`. A thread
visits only its own share of the units or targets, and in the same order as a single thread would.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from pcdyn.spiking.engine import frames as f
from pcdyn.spiking.engine.machine import SPARE, array, prefetch, spare

OPTIONS: dict[str, Any] = {"error_model": "numpy", "forceinline": True}
inlined: Any = register_jitable(**OPTIONS)
# Fusing products and sums rounds differently. Only `units` treats each unit alike on any threads.
fused: Any = register_jitable(**OPTIONS, fastmath={"contract", "nsz"})
_MAX_PREFETCHED = 128


@inlined
def share(frame: Any, thread: int, threads: int) -> tuple[int, int]:
    """The range of a thread's units. No two ranges meet inside a cache line."""
    size = frame[f.SIZE]
    if threads == 1:
        return 0, size
    each = (size + 64 * threads - 1) // (64 * threads) * 64
    return min(each * thread, size), min(each * (thread + 1), size)


@inlined
def listed(frame: Any, step: int, lag: int) -> tuple[int, int]:
    """Where in the ring the spikes that arrive after one of the lags start and end."""
    slot = (step - frame[f.LAG] - array(frame, f.LATER, np.int32)[lag]) & frame[f.MASK]
    start = slot * frame[f.UNITS]
    return start, start + array(frame, f.LENGTHS, np.int64)[slot]


@inlined
def units(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """Every unit."""
    for unit in range(low, high):
        visit(frame, step, unit, unit, unit, unit, 0, 0)


@inlined
def fired(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """The units whose spikes arrive. With several lags, each unit is one for each of them."""
    for lag in range(frame[f.LAGS]):
        start, stop = listed(frame, step, lag)
        for k in range(start, stop):
            neuron = array(frame, f.LISTS, np.int32)[k]
            unit = neuron * frame[f.LAGS] + lag
            if low <= unit < high:
                visit(frame, step, unit, unit, 0, 0, 0, start + neuron)


@inlined
def appending(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """The units that fired. `synapse` counts them, from where the host last emptied its list."""
    start, stop = listed(frame, step, 0)
    for k in range(start, stop):
        unit = np.int64(array(frame, f.LISTS, np.int32)[k])
        visit(frame, step, unit, unit, frame[f.CURSOR] + k - start, 0, 0, start + unit)
    frame[f.CURSOR] += stop - start


@inlined
def along_rows(
    visit: Any, frame: Any, step: int, low: int, high: int, index: Any, source: int, spike: int
) -> None:
    """The synapses of one source."""
    starts, width = array(frame, f.STARTS, np.int32), frame[f.WIDTH]
    for k in range(starts[source], starts[source + 1]):
        row = array(frame, f.ROWS, np.int32)[k] if frame[f.ROWS] else k
        shared = array(frame, f.KERNEL_ROWS, np.int32)[row] if frame[f.KERNEL_ROWS] else row
        first = array(frame, f.BLOCKS, index)[row] * width
        for lane in range(max(low - first, 0), min(high - first, width)):
            synapse, weight = row * width + lane, shared * width + lane
            visit(frame, step, source, first + lane, synapse, weight, lane, spike)


@inlined
def outgoing(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """The synapses at which spikes arrive."""
    for lag in range(frame[f.LAGS]):
        start, stop = listed(frame, step, lag)
        for k in range(start, stop):
            neuron = array(frame, f.LISTS, np.int32)[k]
            source = neuron * frame[f.LAGS] + lag
            along_rows(visit, frame, step, low, high, index, source, start + neuron)


@inlined
def everywhere(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """Every synapse."""
    for source in range(frame[f.GROUPS]):
        along_rows(visit, frame, step, low, high, index, source, 0)


@inlined
def scattered(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """`outgoing` for rows of one synapse, which lie in the order of their sources and targets."""
    neurons, starts = array(frame, f.LISTS, np.int32), array(frame, f.STARTS, np.int32)
    targets, weights = array(frame, f.BLOCKS, index), array(frame, f.WEIGHTS, np.float32)
    for lag in range(frame[f.LAGS]):
        start, stop = listed(frame, step, lag)
        for k in range(start, stop):
            source = neurons[k] * frame[f.LAGS] + lag
            first = starts[source]
            for ahead in range(first, min(starts[source + 1], first + _MAX_PREFETCHED), 16):
                prefetch(targets, ahead)
                prefetch(weights, ahead)
    for lag in range(frame[f.LAGS]):
        start, stop = listed(frame, step, lag)
        for k in range(start, stop):
            source = neurons[k] * frame[f.LAGS] + lag
            first, last = np.int64(starts[source]), np.int64(starts[source + 1])
            if low > 0:
                first = bisect(targets, first, last, low)
            if high < frame[f.SIZE]:
                last = bisect(targets, first, last, high)
            for synapse in range(first, last):
                target = np.int64(targets[synapse])
                visit(frame, step, source, target, synapse, synapse, 0, start + neurons[k])


@inlined
def staggered(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """`scattered` for many delays, which leave a source only a few synapses with each.

    Loops so short would mispredict their ends, so the synapses are queued eight at a time.
    """
    neurons, starts = array(frame, f.LISTS, np.int32), array(frame, f.STARTS, np.int32)
    queues, count = (spare(0), spare(1), spare(2), spare(3)), 0
    for lag in range(frame[f.LAGS]):
        start, stop = listed(frame, step, lag)
        for k in range(start, stop):
            prefetch(starts, neurons[k] * frame[f.LAGS] + lag)
        for k in range(start, stop):
            source = neurons[k] * frame[f.LAGS] + lag
            first, last = np.int64(starts[source]), np.int64(starts[source + 1])
            prefetch(array(frame, f.BLOCKS, index), first)
            prefetch(array(frame, f.WEIGHTS, np.float32), first)
            while True:
                for lane in range(8):
                    queues[0][count + lane], queues[1][count + lane] = first + lane, source
                    queues[2][count + lane] = start + neurons[k]
                count, first = count + min(max(last - first, 0), 8), first + 8
                if count > SPARE - 8:
                    count = queued(visit, frame, step, low, high, index, queues, count)
                if first >= last:
                    break
    queued(visit, frame, step, low, high, index, queues, count)


@inlined
def queued(
    visit: Any, frame: Any, step: int, low: int, high: int, index: Any, queues: Any, count: int
) -> int:
    """Visit the queued synapses that reach this thread's targets. Gives the new count, 0."""
    (synapses, sources, spikes, own), targets, kept = queues, array(frame, f.BLOCKS, index), 0
    for k in range(count):
        own[kept], target = k, targets[synapses[k]]
        kept += (low <= target) & (target < high)
    for k in range(kept):
        synapse, source = np.int64(synapses[own[k]]), np.int64(sources[own[k]])
        visit(frame, step, source, np.int64(targets[synapse]), synapse, synapse, 0, spikes[own[k]])
    return 0


@inlined
def bisect(ordered: Any, first: int, last: int, value: int) -> int:
    """The first index in a range whose entry is not below `value`."""
    count = last - first
    while count > 1:
        first += (ordered[first + (count >> 1) - 1] < value) * (count >> 1)
        count -= count >> 1
    return first + (count > 0 and ordered[first] < value)


@inlined
def incoming(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """The synapses onto the targets that fired."""
    starts, width = array(frame, f.STARTS, np.int32), frame[f.WIDTH]
    start, stop = listed(frame, step, 0)
    for spike in range(start, stop):
        target = np.int64(array(frame, f.LISTS, np.int32)[spike])
        if not low <= target < high:
            continue
        block, lane = divmod(target, width)
        for k in range(starts[block], starts[block + 1]):
            row = array(frame, f.ROWS, np.int32)[k] if frame[f.ROWS] else k
            shared = array(frame, f.KERNEL_ROWS, np.int32)[row] if frame[f.KERNEL_ROWS] else row
            source = np.int64(array(frame, f.SOURCES, np.int32)[k])
            synapse, weight = row * width + lane, shared * width + lane
            visit(frame, step, source, target, synapse, weight, lane, start + target)


@inlined
def kernels(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """Every weight of some shared kernels."""
    for row in range(frame[f.GROUPS]):
        for feature in range(frame[f.WIDTH]):
            visit(frame, step, 0, 0, 0, row * frame[f.WIDTH] + feature, feature, 0)


@inlined
def events(visit: Any, frame: Any, step: int, low: int, high: int, index: Any) -> None:
    """The events up to this step that have not been visited. Their index is `synapse`."""
    k = frame[f.CURSOR]
    while k < frame[f.GROUPS] and array(frame, f.STEPS, np.int32)[k] <= step:
        visit(frame, step, 0, np.int64(array(frame, f.CHANNELS, np.int32)[k]), k, 0, 0, 0)
        k += 1
    frame[f.CURSOR] = k
    frame[f.IDLE_UNTIL] = array(frame, f.STEPS, np.int32)[k] if k < frame[f.GROUPS] else 2**31
