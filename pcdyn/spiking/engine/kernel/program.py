"""The program of one circuit: the jobs of a step, and what to copy at a sample and at a reset."""

import math
from functools import partial

import jax
import numpy as np

from pcdyn.spiking.engine.kernel.barriers import place_barriers
from pcdyn.spiking.engine.kernel.jobs import Copy, Job, listing_jobs, stage_job
from pcdyn.spiking.engine.kernel.layout import Layouts, LoopLayout
from pcdyn.spiking.engine.kernel.operands import Inventory, Operand, SpikeLists, lists_of
from pcdyn.spiking.engine.kernel.runtime import frames
from pcdyn.spiking.engine.kernel.source import StageBody
from pcdyn.spiking.engine.kernel.tracing import TracedStage, trace_stage
from pcdyn.spiking.engine.kernel.translation.lines import MAX_LINES
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind, recording_key
from pcdyn.spiking.engine.step.schedule import Schedule

UNPERTURBED: frozenset[Key] = frozenset()


class Program:
    """All that the host needs to know of a `Schedule`. It holds no arrays, only their keys.

    Raises:
        UntranslatableError: If a stage needs something that the kernel lacks.

    Attributes:
        shapes: The shape of each array that its stages use. A table has that of one step.
        variables: The same for those that a run changes.
        spike_buffers: The spike buffers, by key.
        n_units: The number of units in all of those.
        n_swept: The number of synapses that every step visits.
        spike_lists: All the lists of units that they have.
        followed: Those that some loop follows.
        stages: The stages that store anything.
        layouts: The loop of each.
        bounds: For each array of indices, the number that all must be below.
        group_starts: The keys of those that must not decrease.
        event_cursors: For each list of events, the key of the number of the next.
        recordings: For each recording, by path, the copy that gives it a row.
        samples: All the copies of a sample. After those, they clear what is summed between samples.
        resets: The copies of a reset, which restore variables and forget the spikes in flight.
        list_sizes: For each spike list, by path, the number of units that it covers.
        switches: The keys of the Booleans that the stages' source depends on.
    """

    def __init__(self, schedule: Schedule, variables: Arrays, inventory: Inventory) -> None:
        self.shapes = inventory.shapes
        self.variables = {key: inventory.shapes[key] for key in variables}
        self.spike_buffers = {buffer.key: buffer for buffer in schedule.spike_buffers}
        self.n_units = sum(buffer.size for buffer in schedule.spike_buffers)
        self.spike_lists = [x for buffer in schedule.spike_buffers for x in lists_of(buffer)]
        self.recordings = _recording_copies(schedule, inventory)
        cleared = [Copy(None, key, self.shapes[key]) for key in schedule.summed]
        self.samples = [*self.recordings.values(), *cleared]
        self.resets = _reset_copies(schedule, inventory, self.spike_lists)
        self.list_sizes = schedule.list_sizes()
        self._optional = {key for part in schedule.parts.values() for key in part.optional}

        layouts = Layouts(inventory)
        self.stages: list[TracedStage] = []
        self.layouts: list[LoopLayout] = []
        self.switches: set[Key] = set()
        for stage in schedule.stages:
            traced = trace_stage(stage, inventory)
            if traced.stores:
                self.stages.append(traced)
                self.layouts.append(layouts.of(stage.loop, partial(_needs_ends, traced)))
                self.switches |= {x.key for x in traced.operands_read() if x.role == "switch"}
        self.n_swept = layouts.n_swept
        self.bounds = layouts.bounds
        self.group_starts = layouts.group_starts
        self.event_cursors = layouts.event_cursors
        self.followed = list(dict.fromkeys(x.lists for x in self.layouts if x.lists is not None))

        self._bodies: dict[frozenset[Key], list[StageBody]] = {}
        self.translate(UNPERTURBED)

    def translate(self, perturbed: frozenset[Key]) -> list[StageBody]:
        """Each stage as Python, with the derivatives of the arrays with these keys.

        The first call calls JAX, so it cannot wait for `jobs`, which may run inside a callback.
        """
        if perturbed not in self._bodies:
            # Once the kernel has taken a function, it must take its derivative however long it is.
            max_lines = math.inf if perturbed else MAX_LINES
            bodies = [StageBody.of(x.with_tangents(perturbed), max_lines) for x in self.stages]
            unread = self._unread(bodies)
            for body in bodies:
                body.drop_writes(unread)
            self._bodies[perturbed] = bodies
        return self._bodies[perturbed]

    def _unread(self, bodies: list[StageBody]) -> set[Key]:
        """The arrays that no stage reads, and that the run's results do not need either."""
        candidates = set(self._optional)
        for key, buffer in self.spike_buffers.items():
            # The flags of the units near threshold always stay. A backward pass can then repeat
            # the run with the same machine code, which rounds alike and so gives the same spikes.
            fired = SpikeLists(buffer)
            if fired not in self.followed:
                candidates.add(fired.key(Kind.FIRED_FLAGS))
            if buffer.depth == 1:  # The last state keeps the spikes of any deeper one.
                candidates.add(key)
        read = {key.primal for body in bodies for key in body.keys_read()}
        return candidates - read

    def jobs(self, perturbed: frozenset[Key], switched_on: frozenset[Key]) -> list[Job]:
        """One step, once `translate` has prepared it for these derivatives."""
        jobs = []
        for body, layout in zip(self._bodies[perturbed], self.layouts, strict=True):
            if body.assignments:
                jobs.append(stage_job(body, layout, self.spike_buffers, switched_on))
            jobs += listing_jobs(body, self.followed)

        for number in place_barriers([job.accesses for job in jobs]):
            jobs[number].frame[frames.Job.NEEDS_BARRIER] = True
        return jobs


def _needs_ends(stage: TracedStage) -> bool:
    """Whether a stage over synapses uses anything of their sources or their targets."""
    body = StageBody.of(stage)
    arguments = [load.argument for load in body.needed_loads().values()]
    operands = [x for x in arguments if isinstance(x, Operand)] + body.operands_written()
    return any(operand.role in ("source", "target", "feature") for operand in operands)


def _recording_copies(schedule: Schedule, inventory: Inventory) -> dict[str, Copy]:
    copies = {}
    for path, sampled in schedule.recordings.sampled.items():
        key = sampled.key
        if key in schedule.fixed_weights:
            key = inventory.constant(schedule.fixed_weights[key])
        first_entry = 0 if sampled.units is None else sampled.units.start
        row = jax.eval_shape(sampled.row, inventory.shapes[key])
        copies[path] = Copy(key, recording_key(path), row, first_entry)
    return copies


def _reset_copies(
    schedule: Schedule, inventory: Inventory, spike_lists: list[SpikeLists]
) -> list[Copy]:
    copies = []
    for key, value in schedule.reset_values.items():
        source = None if value is None else inventory.constant(value)
        copies.append(Copy(source, key, inventory.shapes[key]))
    for lists in spike_lists:
        lengths = jax.ShapeDtypeStruct((lists.spikes.depth,), np.int64)
        copies.append(Copy(None, lists.key(Kind.FIRED_LENGTHS), lengths))
    return copies
