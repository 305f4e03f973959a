"""The members of a `vmap`, and how threads share them out."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from pcdyn.spiking.engine.kernel.bookkeeping import check_bounds
from pcdyn.spiking.engine.kernel.memory import HostArrays, slot_values
from pcdyn.spiking.engine.kernel.program import Program
from pcdyn.spiking.engine.step.keys import Key

T = TypeVar("T")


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
        self._switches = {key: self.numbers(key) for key in program.switches}

    def numbers(self, key: Key) -> list[int]:
        """Each member's value of an array that is one number."""
        return np.broadcast_to(self.arrays[key], self.shape).ravel().tolist()

    def switched_on(self, member: int) -> frozenset[Key]:
        """The switches that are on for a member."""
        return frozenset([key for key, is_on in self._switches.items() if is_on[member]])

    def own(self, key: Key, member: int) -> np.ndarray:
        """A member's part of an array that none of them share, as a view to write into."""
        array = self.arrays[key]
        return array.reshape(self.size, *array.shape[len(self.shape) :])[member, ...]

    def in_blocks(
        self, new_worker: Callable[[], Callable[[range], T]], max_blocks: int, n_threads: int
    ) -> Iterator[T]:
        """Cut the members into blocks, and give the result for each block in order.

        Each thread makes one worker, and calls it with the blocks that it takes.
        """
        n_blocks = min(max_blocks, self.size)
        blocks = [
            range(k * self.size // n_blocks, (k + 1) * self.size // n_blocks)
            for k in range(n_blocks)
        ]
        if n_blocks == 1 or n_threads == 1:
            yield from map(new_worker(), blocks)
            return

        own = threading.local()

        def work(block: range) -> T:
            if not hasattr(own, "worker"):
                own.worker = new_worker()
            return own.worker(block)

        with ThreadPoolExecutor(n_threads) as pool:
            try:
                yield from pool.map(work, blocks)
            finally:
                self.stopped.set()  # After Ctrl-C or an error, the other members must not run on.
