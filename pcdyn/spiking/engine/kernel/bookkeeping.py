"""The arrays that only the kernel's loops need, and the checks of the indices that they trust."""

from collections.abc import Collection

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.spiking.engine.kernel.jobs import FAILURE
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
    # Groups that overlapped could visit more synapses in a step than a tape has room for.
    for key in program.group_starts:
        if (arrays[key][..., 1:] < arrays[key][..., :-1]).any():
            raise InputError(f"{OUT_OF_BOUNDS}.")


def first_bookkeeping(
    program: Program, variables: HostArrays, all_near: Collection[Key] = ()
) -> HostArrays:
    """Who has fired in recent steps, and how far each list of events has got, as a call starts.

    Args:
        program: The program.
        variables: Its first variables. The arrays that go with one get its axes of a batch.
        all_near: The keys of the spike buffers in which every unit starts as near threshold.
    """
    arrays = {
        key: np.zeros((*variables[FAILURE].shape, 1), np.int64) for key in program.event_cursors
    }
    for lists in program.spike_lists:
        counts = variables[lists.spikes.key]
        lists_all = lists.has_near and lists.spikes.key in all_near
        arrays |= _listed(lists, np.ones(counts.shape, bool) if lists_all else counts > 0)
    return arrays


def _listed(lists: SpikeLists, is_listed: np.ndarray) -> HostArrays:
    """The arrays that list these units, in each row of a spike buffer."""
    *batch, depth, size = is_listed.shape
    rows, units = np.divmod(np.flatnonzero(is_listed), size)
    lengths = np.bincount(rows, minlength=is_listed.size // size).astype(np.int64)
    units_before_row = np.cumsum(lengths) - lengths
    positions = np.arange(len(rows)) - units_before_row[rows]
    table = np.zeros((len(lengths), size), np.int32)
    table[rows, positions] = units
    return {
        lists.key(Kind.FIRED_LISTS): table.reshape(*batch, depth, size),
        lists.key(Kind.FIRED_LENGTHS): lengths.reshape(*batch, depth),
        lists.key(Kind.FIRED_FLAGS): aligned_zeros((*batch, size + FLAGS_PER_WORD), np.uint8),
    }
