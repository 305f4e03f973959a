"""The arrays that only the kernel's loops need, and the checks of the indices that they trust."""

from collections.abc import Collection

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.spiking.engine.kernel.memory import HostArrays, aligned_zeros
from pcdyn.spiking.engine.kernel.operands import SpikeLists
from pcdyn.spiking.engine.kernel.program import Program
from pcdyn.spiking.engine.kernel.runtime.machine import FLAGS_PER_WORD
from pcdyn.spiking.engine.outcome import OUT_OF_BOUNDS
from pcdyn.spiking.engine.step.keys import Key, Kind


def check_bounds(program: Program, arrays: HostArrays) -> None:
    """Refuse indices that would take compiled code outside its arrays."""
    for key, bound in program.bounds.items():
        # Read as unsigned, a negative index is very large, so one pass finds both kinds of fault.
        indices = arrays[key].view(f"u{arrays[key].itemsize}")
        if indices.max() >= bound:
            raise InputError(f"{OUT_OF_BOUNDS}.")


class Bookkeeping:
    """Who fired in recent steps, and how far each list of events has got, in one network.

    Args:
        program: The program.
        arrays: The first values of the variables, for all members of a batch.
        batch: The lengths of their leading axes.
        all_near: The keys of the spike buffers in which every unit starts as near threshold.

    Attributes:
        arrays: Its own arrays.
    """

    def __init__(
        self,
        program: Program,
        arrays: HostArrays,
        batch: tuple[int, ...],
        all_near: Collection[Key] = (),
    ) -> None:
        # All counters lie together, so that one call clears them.
        counters = dict.fromkeys(program.event_cursors, 1)
        counters |= {x.key(Kind.FIRED_LENGTHS): x.spikes.depth for x in program.spike_lists}
        ends = np.cumsum(list(counters.values()))
        self._counters = np.zeros(ends[-1], np.int64)
        self.arrays: HostArrays = {
            key: self._counters[end - size : end]
            for (key, size), end in zip(counters.items(), ends, strict=True)
        }

        self._batch = batch
        self._first_listed: dict[SpikeLists, np.ndarray] = {}
        for lists in program.spike_lists:
            key, size, depth, *_ = lists.spikes
            self.arrays[lists.key(Kind.FIRED_LISTS)] = np.zeros((depth, size), np.int32)
            flags = aligned_zeros((size + FLAGS_PER_WORD,), np.uint8)
            self.arrays[lists.key(Kind.FIRED_FLAGS)] = flags

            is_listed = np.True_ if lists.has_near and key in all_near else arrays[key] > 0
            if is_listed.any():
                self._first_listed[lists] = np.broadcast_to(is_listed, (*batch, depth, size))

    def start(self, member: int) -> None:
        """Get ready for a member of the batch, which may have spikes in flight."""
        self._counters.fill(0)
        for lists, is_listed in self._first_listed.items():
            own = is_listed[np.unravel_index(member, self._batch)] if self._batch else is_listed
            rows, units = np.divmod(np.flatnonzero(own), lists.spikes.size)
            lengths = np.bincount(rows, minlength=lists.spikes.depth)
            units_before_row = np.cumsum(lengths) - lengths
            positions = np.arange(len(rows)) - units_before_row[rows]
            self.arrays[lists.key(Kind.FIRED_LISTS)][rows, positions] = units
            self.arrays[lists.key(Kind.FIRED_LENGTHS)][:] = lengths
