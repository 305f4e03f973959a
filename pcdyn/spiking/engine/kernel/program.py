"""The program of one circuit: the jobs of a step, and what to copy at a sample and at a reset."""

from typing import NamedTuple

import jax

from pcdyn.spiking.engine.kernel.barriers import Access, Sharing, place_barriers
from pcdyn.spiking.engine.kernel.layout import FrameSpec, Layouts, LoopLayout, spike_slots
from pcdyn.spiking.engine.kernel.operands import Inventory, Operand
from pcdyn.spiking.engine.kernel.runtime import frames
from pcdyn.spiking.engine.kernel.source import StageBody
from pcdyn.spiking.engine.kernel.tracing import TracedStage, trace_stage
from pcdyn.spiking.engine.step.keys import Arrays, Key, Kind
from pcdyn.spiking.engine.step.schedule import Schedule
from pcdyn.spiking.engine.step.stages import SpikeBuffer

# The arrays that control one call of the kernel.
FIRST_STEP = Key(Kind.CONTROL, name="first step")
LAST_STEP = Key(Kind.CONTROL, name="last step")
RESET_PERIOD = Key(Kind.CONTROL, name="reset period")
SAMPLE_STEPS = Key(Kind.CONTROL, name="sample steps")
NEXT_SAMPLE = Key(Kind.CONTROL, name="next sample")
FAILURE = Key(Kind.CONTROL, name="failure")  # Why a call from compiled JAX failed, or 0.

_ALL_BITS = -1


class Job(NamedTuple):
    """One thing that the driver does in each step.

    Attributes:
        source: The source of a stage, or None for the driver's own listing of spikes.
        frame: Its frame.
        accesses: The arrays that it uses.
        spike_list: The key of the spike list that it appends to, if any.
    """

    source: str | None
    frame: FrameSpec
    accesses: list[Access]
    spike_list: Key | None = None


class SampleCopy(NamedTuple):
    """What a recording copies: from which array, from which entry on, and in what shape."""

    key: Key
    first_entry: int
    row: jax.ShapeDtypeStruct


class Program:
    """All that the host needs to know of a `Schedule`. It holds no arrays, only their keys.

    Raises:
        UntranslatableError: If a stage needs something that the kernel lacks.

    Attributes:
        variables: The shape of each array that a run changes.
        spike_buffers: The spike buffers, by key.
        n_units: The number of units in all of those, as a measure of the circuit's size.
        bounds: For each array of indices, the number that all must be below.
        sample_copies: For each recording, by path, what a sample copies.
        summed: The variables that are cleared after each sample.
        list_sizes: For each spike list, by path, the number of units that it covers.
        reset_sources: For each variable that a reset restores, the key of its first value, or None
            for zeros.
        switches: The keys of the Booleans that the stages' source depends on.
    """

    def __init__(self, schedule: Schedule, variables: Arrays, inventory: Inventory) -> None:
        self.variables = {key: inventory.shapes[key] for key in variables}
        self.spike_buffers = {buffer.key: buffer for buffer in schedule.spike_buffers}
        self.n_units = sum(buffer.size for buffer in schedule.spike_buffers)
        self.sample_copies = _sample_copies(schedule, inventory)
        self.summed = schedule.summed
        self.list_sizes = schedule.list_sizes()
        self.reset_sources = {
            key: None if value is None else inventory.constant(value)
            for key, value in schedule.reset_values.items()
        }
        self._optional = {key for part in schedule.parts.values() for key in part.optional}

        layouts = Layouts(inventory)
        self._stages: list[TracedStage] = []
        self._layouts: list[LoopLayout] = []
        self.switches: set[Key] = set()
        for stage in schedule.stages:
            traced = trace_stage(stage, inventory)
            if traced.stores:
                self._stages.append(traced)
                self._layouts.append(layouts.of(stage.loop))
                self.switches |= {x.key for x in traced.operands_read() if x.role == "switch"}
        self.bounds = layouts.bounds
        # The spike buffers that some loop follows, and so needs listed, by the key of their flags.
        self._followed = {
            layout.spikes.key.companion(Kind.FIRED_FLAGS): layout.spikes
            for layout in self._layouts
            if layout.spikes is not None
        }

        self._bodies: dict[frozenset[Key], list[StageBody]] = {}
        self._jobs: dict[tuple[frozenset[Key], frozenset[Key]], list[Job]] = {}
        self.translate(perturbed=frozenset())

    def translate(self, perturbed: frozenset[Key]) -> None:
        """Prepare the stages, with the derivatives of the arrays with these keys.

        This calls JAX, so it cannot wait for `jobs`, which may run inside one of JAX's callbacks.
        """
        if perturbed in self._bodies:
            return
        bodies = [StageBody(stage.with_tangents(perturbed)) for stage in self._stages]
        unread = self._unread(bodies)
        for body in bodies:
            body.drop_writes(unread)
        self._bodies[perturbed] = bodies

    def _unread(self, bodies: list[StageBody]) -> set[Key]:
        """The arrays that no stage reads, and that the run's results do not need either."""
        candidates = set(self._optional)
        for key, buffer in self.spike_buffers.items():
            flags = key.companion(Kind.FIRED_FLAGS)
            if flags not in self._followed:
                candidates.add(flags)
            if buffer.depth == 1:  # The last state keeps the spikes of any deeper one.
                candidates.add(key)
        read = {key.primal for body in bodies for key in body.keys_read()}
        return candidates - read

    def jobs(self, perturbed: frozenset[Key], switched_on: frozenset[Key]) -> list[Job]:
        """One step, once `translate` has prepared it for these derivatives."""
        if (perturbed, switched_on) in self._jobs:
            return self._jobs[perturbed, switched_on]
        jobs = []
        for body, layout in zip(self._bodies[perturbed], self._layouts, strict=True):
            written = body.operands_written()
            if written:
                jobs.append(self._stage_job(body, layout, switched_on))
            for operand in written:
                if operand.key in self._followed:
                    jobs.append(_listing_job(self._followed[operand.key]))

        for number in place_barriers([job.accesses for job in jobs]):
            jobs[number].frame[frames.Job.NEEDS_BARRIER] = True
        self._jobs[perturbed, switched_on] = jobs
        return jobs

    def _stage_job(self, body: StageBody, layout: LoopLayout, switched_on: frozenset[Key]) -> Job:
        source = body.source(layout.function, layout.block_type, switched_on)
        written = body.operands_written()
        # Where threads could write to the same entry, one thread does it all.
        is_serial = any(operand.role not in layout.owned_roles for operand in written)

        def sharing(operand: Operand) -> Sharing:
            if is_serial:
                return "first thread"
            return layout.size if operand.role in layout.owned_roles else "any thread"

        frame = dict(layout.frame)
        frame[frames.Job.IS_SERIAL] = is_serial
        accesses = []
        if layout.spikes is not None:
            # Even for a serial job, every thread counts the spikes.
            lists = layout.spikes.key.companion(Kind.FIRED_LISTS)
            accesses.append(Access(lists, writes=False, sharing="any thread"))
        for operand, slot in source.slots.items():
            frame |= self._operand_slots(operand, slot, layout)
            accesses.append(Access(operand.key, operand in written, sharing(operand)))
            if operand.role == "weight":
                frame[frames.Synapses.WEIGHTS] = operand.key

        spike_lists = [operand.key for operand in written if operand.role == "list_row"]
        return Job(source.text, frame, accesses, spike_lists[0] if spike_lists else None)

    def _operand_slots(self, operand: Operand, slot: int, layout: LoopLayout) -> FrameSpec:
        frame: FrameSpec = {slot + frames.Operand.ADDRESS: operand.key}
        if operand.role not in ("step_unit", "step_shared"):
            return frame
        frame[slot + frames.Operand.ROW_WIDTH] = layout.size if operand.role == "step_unit" else 1
        if operand.key.kind == Kind.TABLE:
            # A table's rows count from the first step of the call, and do not wrap round.
            frame[slot + frames.Operand.LAG] = FIRST_STEP
            frame[slot + frames.Operand.ROW_MASK] = _ALL_BITS
        else:
            frame[slot + frames.Operand.LAG] = operand.lag
            frame[slot + frames.Operand.ROW_MASK] = self.spike_buffers[operand.key.primal].depth - 1
        return frame


def _sample_copies(schedule: Schedule, inventory: Inventory) -> dict[str, SampleCopy]:
    copies = {}
    for path, sampled in schedule.recordings.sampled.items():
        key = sampled.key
        if key in schedule.fixed_weights:
            key = inventory.constant(schedule.fixed_weights[key])
        first_entry = 0 if sampled.units is None else sampled.units.start
        row = jax.eval_shape(sampled.row, inventory.shapes[key])
        copies[path] = SampleCopy(key, first_entry, row)
    return copies


def _listing_job(spikes: SpikeBuffer) -> Job:
    """The job that lists the units that fired, after the stage that has set their flags."""
    flags = spikes.key.companion(Kind.FIRED_FLAGS)
    lists = spikes.key.companion(Kind.FIRED_LISTS)
    frame = spike_slots(spikes)
    frame[frames.Job.FUNCTION] = frames.LIST_SPIKES
    frame[frames.Listing.FLAGS] = flags
    accesses = [
        Access(flags, writes=False, sharing="first thread"),
        Access(lists, writes=True, sharing="first thread"),
    ]
    return Job(None, frame, accesses)
