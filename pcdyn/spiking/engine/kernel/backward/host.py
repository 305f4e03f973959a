"""The backward pass of a batch, on NumPy's arrays.

Members that share a parameter add to one gradient. Each block of members sums its own, and the
blocks' sums are added in order. The blocks do not depend on the threads, so nor does the sum.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from pcdyn.spiking.engine.kernel import host
from pcdyn.spiking.engine.kernel.backward.adjoints import sums_in_float64
from pcdyn.spiking.engine.kernel.backward.reversal import Reversal
from pcdyn.spiking.engine.kernel.backward.sweep import Sweep
from pcdyn.spiking.engine.kernel.batch import Batch
from pcdyn.spiking.engine.kernel.bookkeeping import Bookkeeping
from pcdyn.spiking.engine.kernel.callbacks import Shapes
from pcdyn.spiking.engine.kernel.jobs import FAILURE, FIRST_STEP, LAST_STEP, Copy
from pcdyn.spiking.engine.kernel.memory import (
    HostArrays,
    Routine,
    SlotValue,
    aligned_zeros,
    compiled,
    slot_values,
)
from pcdyn.spiking.engine.step.keys import Key, Kind

_MAX_BLOCKS = 8
_TRANSFER = "reverse.transfer(run, is_backwards=step)"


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
    batch = Batch(reversal.program, arrays, shape)

    gradients = {}
    for key, given in wanted.items():
        is_wide = sums_in_float64(key, reversal.program.shapes[key].shape)
        gradients[key] = aligned_zeros(
            (*outer, *given.shape), np.float64 if is_wide else given.dtype
        )

    def new_worker() -> Callable[[range], HostArrays]:
        return _Worker(reversal, batch, gradients).run

    for sums in batch.in_blocks(new_worker, _MAX_BLOCKS, host.cores()):
        for key, block_sum in sums.items():
            gradients[key] += block_sum
    found = {key: gradients[key].astype(x.dtype, copy=False) for key, x in wanted.items()}
    return found | {FAILURE: np.zeros(outer, "int32")}


class _Worker:
    """One thread's working arrays: a network's variables, their cotangents and a block's sums."""

    def __init__(self, reversal: Reversal, batch: Batch, gradients: HostArrays) -> None:
        self.reversal = reversal
        self.batch = batch
        program = reversal.program
        self.transfer = compiled(_TRANSFER)
        self.steps = list(map(range, batch.numbers(FIRST_STEP), batch.numbers(LAST_STEP)))

        # A gradient that no members share is written in place.
        shared = [key for key, x in gradients.items() if x.shape[: len(batch.shape)] != batch.shape]
        self.sums = {
            key: aligned_zeros(gradients[key].shape, gradients[key].dtype) for key in shared
        }
        of_gradients = slot_values(gradients | self.sums, batch.shape)

        # The spikes in flight at the start have a gradient, and nothing says which had a slope.
        self.bookkeeping = Bookkeeping(program, batch.arrays, batch.shape, all_near=gradients)
        variables = {key: aligned_zeros(x.shape, x.dtype) for key, x in program.variables.items()}
        active = [key for key in variables if key in reversal.active]
        self.cotangents = {
            key.tangent: aligned_zeros(variables[key].shape, variables[key].dtype) for key in active
        }
        self.state = variables | self.bookkeeping.arrays
        self.values = (
            batch.values
            | {key.tangent: value for key, value in of_gradients.items()}
            | slot_values(self.state | self.cotangents)
        )

        self.first_values = self._copies({key: batch.values[key] for key in variables})
        self.last_cotangents = self._copies({key: batch.values.get(key) for key in self.cotangents})
        # Transposed, these add the cotangents of the first values to their gradients.
        self.first_cotangents = self._copies(
            {key.tangent: of_gradients[key] for key in active if key in gradients}
        )
        self._sweeps: dict[frozenset[Key], Sweep] = {}

    def _copies(self, sources: Mapping[Key, SlotValue | None]) -> Routine:
        """What fills working arrays from these addresses, or with zeros for None."""
        values = dict(self.values)
        copies = []
        for key, address in sources.items():
            source = None
            if address is not None:
                source = Key(Kind.CONTROL, name="source", detail=str(len(copies)))
                values[source] = address
            copies.append(Copy(source, key, self.reversal.program.shapes[key.primal]))
        return Routine(values, own={}, samples=copies)

    def run(self, members: range) -> HostArrays:
        """Run a block of members backwards, and give its sums of the gradients that they share."""
        for member in members:
            self._carry_out(self.last_cotangents, member)
            self._sweep(member).run(member, self.steps[member], partial(self._start_over, member))
            self._carry_out(self.first_cotangents, member, is_backwards=True)

        sums = {key: block_sum.copy() for key, block_sum in self.sums.items()}
        for block_sum in self.sums.values():
            block_sum.fill(0)
        return sums

    def _start_over(self, member: int) -> None:
        self._carry_out(self.first_values, member)
        self.bookkeeping.start(member)

    def _carry_out(self, copies: Routine, member: int, is_backwards: bool = False) -> None:
        copies.select(member)
        self.transfer(copies.address, is_backwards, 0, 1)

    def _sweep(self, member: int) -> Sweep:
        switched_on = self.batch.switched_on(member)
        if switched_on not in self._sweeps:
            n_steps = max(map(len, self.steps))
            sweep = Sweep(self.reversal, self.batch, switched_on, self.values, self.state, n_steps)
            self._sweeps[switched_on] = sweep
        return self._sweeps[switched_on]
