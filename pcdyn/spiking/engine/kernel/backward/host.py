"""The backward pass of a batch, on NumPy's arrays.

Members that share a parameter add to one gradient. Each block of members sums its own, and the
blocks' sums are added in order. The blocks do not depend on the threads, so nor does the sum.
"""

from typing import Any

import numpy as np

from pcdyn.spiking.engine.kernel import host
from pcdyn.spiking.engine.kernel.backward.adjoints import sums_in_float64
from pcdyn.spiking.engine.kernel.backward.reversal import Reversal
from pcdyn.spiking.engine.kernel.backward.sweep import Sweep
from pcdyn.spiking.engine.kernel.batch import Batch, split
from pcdyn.spiking.engine.kernel.bookkeeping import first_bookkeeping
from pcdyn.spiking.engine.kernel.callbacks import Shapes
from pcdyn.spiking.engine.kernel.jobs import FAILURE, FIRST_STEP
from pcdyn.spiking.engine.kernel.memory import (
    HostArrays,
    SlotValue,
    addresses_of,
    aligned_zeros,
)
from pcdyn.spiking.engine.step.keys import Key

# Each block has its own sum of a shared gradient, and at most this many threads can help.
_MAX_BLOCKS = 8


def pull_back(
    reversal: Reversal, wanted: Shapes, arrays: HostArrays, outer: tuple[int, ...]
) -> HostArrays:
    """The gradient of a call of the kernel.

    Args:
        reversal: What to run.
        wanted: The shape of each gradient, by the key of its array. It starts with the axes of a
            `vmap` inside the derivative, and has length 1 along those over which it is a sum.
        arrays: The call's arguments, and the cotangents of the results that the loss uses.
        outer: The axes of a `vmap` outside the derivative, whose members have their own gradients.
    """
    n_axes = arrays[FIRST_STEP].ndim
    shape = np.broadcast_shapes(*(array.shape[:n_axes] for array in arrays.values()))
    # If the spikes in flight have a gradient, nothing says which of them had a slope.
    bookkeeping = first_bookkeeping(reversal.program, arrays, all_near=wanted)
    batch = Batch(reversal.program, arrays | bookkeeping, shape)
    changing = [*reversal.program.variables, *bookkeeping]

    blocks = split(batch.size, _MAX_BLOCKS)
    sums = {}
    addresses = {}
    for key, given in wanted.items():
        is_wide = sums_in_float64(key, reversal.program.shapes[key].shape)
        dtype = np.float64 if is_wide else given.dtype
        sums[key], addresses[key.tangent] = _new_sums((*outer, *given.shape), dtype, batch, blocks)

    def run(members: range) -> None:
        sweeps: dict[frozenset[Key], Sweep] = {}
        for group, switched_on in batch.groups(members, len(members)):
            if switched_on not in sweeps:
                routines = reversal.routines(switched_on)
                sweeps[switched_on] = Sweep(routines, batch, changing, reversal.active, addresses)
            sweeps[switched_on].run(group)

    # A thread takes whole blocks.
    shares = split(len(blocks), host.cores())
    parts = [range(blocks[share[0]].start, blocks[share[-1]].stop) for share in shares]
    batch.share_out(run, parts, host.cores())

    gradients = {FAILURE: np.zeros(outer, "int32")}
    for key, by_block in sums.items():
        total = by_block[0, ...]
        for block_sum in by_block[1:]:
            total += block_sum
        gradients[key] = total.astype(wanted[key].dtype, copy=len(by_block) > 1)
    return gradients


def _new_sums(
    shape: tuple[int, ...], dtype: Any, batch: Batch, blocks: list[range]
) -> tuple[np.ndarray, SlotValue]:
    """Zeros for a gradient, after an axis of blocks, and the address that each member adds to."""
    is_shared = shape[: len(batch.shape)] != batch.shape
    sums = aligned_zeros((len(blocks) if is_shared else 1, *shape), dtype)
    addresses = addresses_of(sums[0, ...], batch.shape)
    if is_shared:
        block_of_member = np.repeat(np.arange(len(blocks)), list(map(len, blocks)))
        addresses = addresses + block_of_member * sums[0, ...].nbytes
    return sums, addresses
