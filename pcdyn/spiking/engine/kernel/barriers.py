"""Where in a step the threads must wait for each other."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pcdyn.spiking.engine.step.keys import Key

Sharing = int | Literal["first thread", "any thread", "by synapse"]
"""Which thread uses which entries of an array. A number says that they are shared out as that many
units are, so that in two jobs with the same number, each thread uses the same entries. So does
"by synapse", for a loop that cuts an array of synapses into equal stretches."""


class Access(NamedTuple):
    """One job's use of one array."""

    key: Key
    writes: bool
    sharing: Sharing

    def races_with(self, other: "Access") -> bool:
        """Whether one thread could write an entry while another uses it."""
        if self.key != other.key or not (self.writes or other.writes):
            return False
        return self.sharing == "any thread" or self.sharing != other.sharing


def place_barriers(jobs: Sequence[Sequence[Access]]) -> set[int]:
    """The numbers of the jobs that need a barrier before them, given each one's accesses.

    A job needs one if it could race with any job since the last barrier.
    """
    barriers = set()
    since_barrier: dict[Key, set[Access]] = {}
    # Going through the step twice shows what the end of one leaves to the start of the next.
    for number, accesses in 2 * list(enumerate(jobs)):
        for access in accesses:
            if any(map(access.races_with, since_barrier.get(access.key, ()))):
                barriers.add(number)
        if number in barriers:
            since_barrier = {}
        for access in accesses:
            since_barrier.setdefault(access.key, set()).add(access)
    return barriers
