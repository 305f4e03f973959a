"""The members of a `vmap`, and how threads share them out."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pcdyn.spiking.engine.kernel.bookkeeping import check_bounds
from pcdyn.spiking.engine.kernel.memory import HostArrays, slot_values
from pcdyn.spiking.engine.kernel.program import Program
from pcdyn.spiking.engine.step.keys import Key


class Batch:
    """The arrays of one call of the kernel. Members that share an array read one copy of it.

    Args:
        program: What will run on them.
        arrays: They start with the batch's axes. One that members share has length 1 there.
        shape: The lengths of those axes. Outside a `vmap` there are none, and one member.

    Attributes:
        size: The number of members, which are counted in row order.
        values: What each array's key stands for in a frame.
        stopped: Is set when the members that are still running should give up.
    """

    def __init__(self, program: Program, arrays: HostArrays, shape: tuple[int, ...]) -> None:
        self.arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
        check_bounds(program, self.arrays)
        self.shape = shape
        self.size = math.prod(shape)
        self.values = slot_values(self.arrays, shape)
        self.stopped = threading.Event()
        self._switches = {
            key: np.broadcast_to(arrays[key], shape).ravel() for key in program.switches
        }

    def groups(self, members: range, max_size: int) -> Iterator[tuple[range, frozenset[Key]]]:
        """Cut some members into groups that run the same code, with the switches that are on."""
        own = slice(members.start, members.stop)
        cuts = {*members[::max_size], members.stop}
        for is_on in self._switches.values():
            cuts.update((members.start + 1 + np.flatnonzero(np.diff(is_on[own]))).tolist())
        for start, stop in itertools.pairwise(sorted(cuts)):
            if self.stopped.is_set():
                return
            yield (
                range(start, stop),
                frozenset(x for x, is_on in self._switches.items() if is_on[start]),
            )

    def own(self, key: Key, member: int) -> np.ndarray:
        """A member's part of an array that none of them share, as a view to write into."""
        array = self.arrays[key]
        return array.reshape(self.size, *array.shape[len(self.shape) :])[member, ...]

    def share_out(self, work: Callable[[range], None], parts: list[range], n_threads: int) -> None:
        """Have threads call a function with each of some parts of the members."""
        if len(parts) == 1 or n_threads == 1:
            work(range(self.size))
            return
        with ThreadPoolExecutor(n_threads) as pool:
            try:
                list(pool.map(work, parts))
            finally:
                self.stopped.set()  # After Ctrl-C or an error, the other members must not run on.


def split(count: int, max_parts: int) -> list[range]:
    """Cut the numbers below a count into parts of about equal length, none of them empty."""
    n_parts = min(max_parts, count)
    return [range(k * count // n_parts, (k + 1) * count // n_parts) for k in range(n_parts)]
