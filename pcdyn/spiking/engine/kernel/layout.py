"""For each `Loop`: the compiled loop that visits its places, and the frame that this reads."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.spiking.engine.kernel.operands import Inventory, SpikeLists
from pcdyn.spiking.engine.kernel.runtime.frames import Events, Job, SharedWeights, Spikes, Synapses
from pcdyn.spiking.engine.step.keys import Key, Kind
from pcdyn.spiking.engine.step.stages import EventTimes, Loop
from pcdyn.spiking.wiring import Grouping, Wiring

FrameSpec = dict[int, int | Key]
"""A frame before it has addresses. By slot: a number, or the key of an array.

A key stands for the array's address, except that one of `jobs.NUMBERS` stands for that number.
"""

MIN_WORK = 16
"""The work, in visits, that the driver counts for calling a stage or following a spike."""

# With fewer synapses than this for each source and delay, they are queued.
_MIN_UNQUEUED = 8
# In a loop over units, all these indices are the unit's own.
_ROLES_OF_UNITS = frozenset({"source", "target", "synapse", "weight", "step_unit"})


class LoopLayout(NamedTuple):
    """A `Loop` as the kernel runs it. It holds no arrays, so it can outlive a trace.

    Attributes:
        function: The name of a function in `runtime.loops`.
        size: The number of units or targets, which the threads share out.
        frame: The slots that this function and the driver read.
        owned_roles: The roles whose entries are each visited by only one thread.
        places: The most places that it can visit in a step.
        lists: The lists of units that it follows, if any.
        block_type: The integer type of the wiring's blocks.
        splits_synapses: Whether the threads share out synapses, and not units or targets.
    """

    function: str
    size: int
    frame: FrameSpec
    owned_roles: frozenset[str]
    places: int
    lists: SpikeLists | None = None
    block_type: str = "int32"
    splits_synapses: bool = False

    def following(self, lists: SpikeLists) -> "LoopLayout":
        """The same loop, over other lists of the same spike buffer."""
        return self._replace(frame=self.frame | lists.slots(), lists=lists)


class Layouts:
    """Lays out the loops of one circuit.

    Attributes:
        bounds: For each array of indices that they use, the number that all must be below. Compiled
            code trusts those, so the host checks them before each run.
        group_starts: The keys of those that must not decrease, so that no two groups overlap.
        event_cursors: For each list of events, the key of the number of the next.
        n_swept: The number of synapses that they visit in every step.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.bounds: dict[Key, int] = {}
        self.group_starts: set[Key] = set()
        self.event_cursors: list[Key] = []
        self.n_swept = 0

    def of(self, loop: Loop, needs_ends: Callable[[], bool]) -> LoopLayout:
        """The layout of a loop. `needs_ends` tells whether its stage uses a source or a target."""
        if loop.kind == "units":
            return LoopLayout(
                "units", loop.size, _job_slots(loop, loop.size), _ROLES_OF_UNITS, loop.size
            )
        if loop.events is not None:
            return self._over_events(loop, loop.events)
        if loop.wiring is None:
            frame = _job_slots(loop, 1) | self._followed_spikes(loop)
            return LoopLayout(
                loop.kind, loop.size, frame, _ROLES_OF_UNITS, loop.size, _lists_of(loop)
            )
        if loop.kind == "shared_weights":
            return self._over_shared_weights(loop, loop.wiring)
        if loop.wiring.n_targets != loop.size:
            raise _miswired()
        if loop.kind == "incoming":
            return self._by_target(loop, loop.wiring)
        if loop.spikes is None:
            return self._in_every_step(loop, loop.wiring, needs_ends())
        return self._by_source(loop, loop.wiring)

    def _in_every_step(self, loop: Loop, wiring: Wiring, needs_ends: bool) -> LoopLayout:
        """The quickest loop over all synapses."""
        places = wiring.synapses.places
        self.n_swept += places
        if not needs_ends and wiring.kernels is None:
            # They are then just an array, over which the compiler vectorises the loop.
            return self.of(Loop("units", places), lambda: False)._replace(splits_synapses=True)
        if wiring.width > 1:
            return self._by_source(loop, wiring)
        layout = self._by_target(loop, wiring)
        return layout._replace(
            function="all_incoming", frame=layout.frame | _job_slots(loop, places)
        )

    def _over_events(self, loop: Loop, events: EventTimes) -> LoopLayout:
        count = len(events.steps)
        frame = _job_slots(loop, 1)
        frame[Events.STEPS] = self._indices(events.steps, count, bound=None)
        frame[Events.UNITS] = self._indices(events.units, count, bound=loop.size)
        frame[Events.COUNT] = count
        self.event_cursors.append(Key(Kind.NEXT_EVENT, detail=str(len(self.event_cursors))))
        frame[Events.NEXT] = self.event_cursors[-1]
        return LoopLayout("events", loop.size, frame, owned_roles=frozenset(), places=count)

    def _over_shared_weights(self, loop: Loop, wiring: Wiring) -> LoopLayout:
        places = loop.size * wiring.width
        frame = _job_slots(loop, places) | self._followed_spikes(loop)
        frame[SharedWeights.N_ROWS] = loop.size
        frame[SharedWeights.N_FEATURES] = wiring.width
        return LoopLayout("shared_weights", loop.size, frame, frozenset(), places, _lists_of(loop))

    def _by_target(self, loop: Loop, wiring: Wiring) -> LoopLayout:
        assert wiring.by_block is not None
        n_rows, _ = wiring.synapses.shape
        frame = _job_slots(loop, n_rows // wiring.n_blocks) | self._followed_spikes(loop)
        frame |= self._wiring_slots(wiring, wiring.by_block, wiring.n_blocks)
        frame[Synapses.SOURCES] = self._indices(wiring.source_by_block, n_rows, wiring.n_groups)
        return _over_synapses("incoming", loop, wiring, frame)

    def _by_source(self, loop: Loop, wiring: Wiring) -> LoopLayout:
        n_rows, _ = wiring.synapses.shape
        if loop.kind == "all_synapses":
            function = "all_synapses"
            visits = wiring.synapses.places
        elif loop.spikes is not None and wiring.n_groups == loop.spikes.size * len(loop.lags):
            function = _outgoing_function(wiring)
            visits = wiring.synapses.places // wiring.n_groups
        else:
            raise _miswired()

        frame = _job_slots(loop, visits) | self._followed_spikes(loop)
        frame |= self._wiring_slots(wiring, wiring.by_source, wiring.n_groups)
        frame[Synapses.BLOCKS] = self._indices(
            wiring.block, n_rows, wiring.n_blocks, types=("int32", "uint16")
        )
        layout = _over_synapses(function, loop, wiring, frame)
        return layout._replace(block_type=wiring.block.dtype.name)

    def _followed_spikes(self, loop: Loop) -> FrameSpec:
        lists = _lists_of(loop)
        if lists is None:
            return {}
        shortest = loop.lags[0]
        extra_lags = np.subtract(loop.lags, shortest, dtype="int32")
        frame = lists.slots()
        frame[Spikes.N_LAGS] = len(loop.lags)
        frame[Spikes.SHORTEST_LAG] = shortest
        frame[Spikes.EXTRA_LAGS] = self.inventory.constant(extra_lags)
        return frame

    def _wiring_slots(self, wiring: Wiring, grouping: Grouping, n_groups: int) -> FrameSpec:
        n_rows, width = wiring.synapses.shape
        n_weight_rows, _ = wiring.weights.shape
        self.group_starts.add(self.inventory.constant(grouping.starts))
        return {
            Synapses.STARTS: self._indices(grouping.starts, n_groups + 1, bound=n_rows + 1),
            Synapses.ROWS: self._indices(grouping.rows, n_rows, bound=n_rows),
            Synapses.WEIGHT_ROWS: self._indices(wiring.kernel_row, n_rows, bound=n_weight_rows),
            Synapses.WIDTH: width,
            Synapses.N_GROUPS: n_groups,
        }

    def _indices(
        self,
        values: Array | None,
        length: int,
        bound: int | None,
        types: Collection[str] = ("int32",),
    ) -> Key | int:
        """The key of an array of indices that must have this length, or 0 if there is none."""
        if values is None:
            return 0
        if values.shape != (length,) or values.dtype.name not in types:
            raise InputError("The wiring or the events are damaged. Build them again.")
        key = self.inventory.constant(values)
        if bound is not None:
            self.bounds[key] = bound
        return key


def _job_slots(loop: Loop, visits: int) -> FrameSpec:
    return {Job.SIZE: loop.size, Job.WORK: visits + MIN_WORK}


def _lists_of(loop: Loop) -> SpikeLists | None:
    if loop.spikes is None:
        return None
    return SpikeLists(loop.spikes, has_near=loop.visits_near and loop.spikes.has_slopes)


def _over_synapses(function: str, loop: Loop, wiring: Wiring, frame: FrameSpec) -> LoopLayout:
    # A thread owns its targets and the synapses onto them, but no weight that is shared.
    roles = {"target", "synapse"}
    if wiring.kernels is None:
        roles.add("weight")
    places = wiring.synapses.places
    return LoopLayout(function, loop.size, frame, frozenset(roles), places, _lists_of(loop))


def _outgoing_function(wiring: Wiring) -> str:
    """The quickest loop over the synapses at which spikes arrive."""
    if wiring.is_one_row_per_source and wiring.lags == 1 and wiring.kernels is None:
        return "outgoing_dense"
    if not wiring.is_scattered:
        return "outgoing"
    has_few = wiring.synapses.places < _MIN_UNQUEUED * wiring.n_groups
    return "outgoing_queued" if wiring.lags > 1 and has_few else "outgoing_sparse"


def _miswired() -> InputError:
    return InputError("A projection was wired between populations of other sizes.")
