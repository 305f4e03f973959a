"""What the driver is given to do, as frames that still name their arrays by key."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np

from pcdyn.spiking.engine.kernel.barriers import Access, Sharing
from pcdyn.spiking.engine.kernel.layout import FrameSpec, LoopLayout
from pcdyn.spiking.engine.kernel.operands import Operand, SpikeLists
from pcdyn.spiking.engine.kernel.runtime import frames
from pcdyn.spiking.engine.kernel.source import StageBody
from pcdyn.spiking.engine.step.keys import Key, Kind
from pcdyn.spiking.engine.step.stages import SpikeBuffer

# The arrays that control one call of the kernel.
FIRST_STEP = Key(Kind.CONTROL, name="first step")
LAST_STEP = Key(Kind.CONTROL, name="last step")
RESET_PERIOD = Key(Kind.CONTROL, name="reset period")
SAMPLE_STEPS = Key(Kind.CONTROL, name="sample steps")
NEXT_SAMPLE = Key(Kind.CONTROL, name="next sample")
FAILURE = Key(Kind.CONTROL, name="failure")  # Why a call from compiled JAX failed, or 0.

NUMBERS = {FIRST_STEP: 0, LAST_STEP: 0, RESET_PERIOD: 1, NEXT_SAMPLE: 0}
"""The keys that stand for a number in a frame, and the least that each may be."""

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


class Copy(NamedTuple):
    """What the driver does at a sample or at a reset.

    Attributes:
        source: The array to copy from, or None to write zeros.
        destination: A variable, or a recording, which gets its next row.
        shape: The shape and type of what is copied.
        first_entry: Where in the source that starts.
    """

    source: Key | None
    destination: Key
    shape: jax.ShapeDtypeStruct
    first_entry: int = 0

    @property
    def n_bytes(self) -> int:
        return self.shape.size * np.dtype(self.shape.dtype).itemsize

    def frame(self) -> FrameSpec:
        """Its frame."""
        item_bytes = np.dtype(self.shape.dtype).itemsize
        is_recording = self.destination.kind == Kind.RECORDING
        return {
            frames.Copy.SOURCE: self.source or 0,
            frames.Copy.DESTINATION: self.destination,
            frames.Copy.N_BYTES: self.n_bytes,
            frames.Copy.ROW_BYTES: self.n_bytes if is_recording else 0,
            frames.Copy.FIRST_BYTE: self.first_entry * item_bytes,
            frames.Copy.ITEM_BYTES: item_bytes,
        }


def tangent_copies(copies: list[Copy], perturbed: Collection[Key]) -> list[Copy]:
    """The same copies of the derivatives, where the arrays with these keys have any."""
    found = []
    for copy in copies:
        if copy.destination in perturbed:
            # A source that is not perturbed has a derivative of 0.
            source = copy.source.tangent if copy.source and copy.source in perturbed else None
            found.append(copy._replace(source=source, destination=copy.destination.tangent))
    return found


def stage_job(
    body: StageBody,
    layout: LoopLayout,
    spike_buffers: Mapping[Key, SpikeBuffer],
    switched_on: Collection[Key],
    is_adjoint: bool = False,
) -> Job:
    """The job that applies a stage's function in a loop."""
    source = body.source(layout.function, layout.block_type, switched_on, is_adjoint)
    written = body.operands_written()
    # Where threads could write to the same entry, one thread does it all.
    is_serial = any(operand.role not in layout.owned_roles for operand in written)

    def sharing(operand: Operand) -> Sharing:
        if is_serial:
            return "first thread"
        if operand.role not in layout.owned_roles:
            return "any thread"
        return "by synapse" if layout.splits_synapses else layout.size

    frame = dict(layout.frame)
    frame[frames.Job.IS_SERIAL] = is_serial
    accesses = []
    if layout.lists is not None:
        # Even for a serial job, every thread counts the spikes.
        lists = layout.lists.key(Kind.FIRED_LISTS)
        accesses.append(Access(lists, writes=False, sharing="any thread"))
    for operand, slot in source.slots.items():
        frame[slot + frames.Operand.ADDRESS] = operand.key
        if operand.role in ("step_unit", "step_shared"):
            row = _row_slots(operand, layout, spike_buffers)
            frame |= {slot + offset: value for offset, value in row.items()}
        if operand.role == "weight":
            frame[frames.Synapses.WEIGHTS] = operand.key
        accesses.append(Access(operand.key, operand in written, sharing(operand)))

    spike_lists = [operand.key for operand in written if operand.role == "list_row"]
    return Job(source.text, frame, accesses, spike_lists[0] if spike_lists else None)


def _row_slots(
    operand: Operand, layout: LoopLayout, spike_buffers: Mapping[Key, SpikeBuffer]
) -> FrameSpec:
    """How an operand finds this step's row."""
    slots: FrameSpec = {frames.Operand.ROW_WIDTH: layout.size if operand.role == "step_unit" else 1}
    if operand.key.kind == Kind.TABLE:
        # A table's rows count from the first step of the call, and do not wrap round.
        slots[frames.Operand.LAG] = FIRST_STEP
        slots[frames.Operand.ROW_MASK] = _ALL_BITS
    else:
        slots[frames.Operand.LAG] = operand.lag
        slots[frames.Operand.ROW_MASK] = spike_buffers[operand.key.primal].depth - 1
    return slots


def listing_jobs(body: StageBody, followed: Collection[SpikeLists]) -> list[Job]:
    """The jobs that must follow a stage, to make lists of any of these whose flags it sets."""
    written = {operand.key for operand in body.operands_written()}
    return [_listing_job(lists) for lists in followed if lists.key(Kind.FIRED_FLAGS) in written]


def _listing_job(lists: SpikeLists) -> Job:
    flags = lists.key(Kind.FIRED_FLAGS)
    frame = lists.slots()
    frame[frames.Job.FUNCTION] = frames.LIST_SPIKES
    frame[frames.Listing.FLAGS] = flags
    accesses = [
        Access(flags, writes=False, sharing="first thread"),
        Access(lists.key(Kind.FIRED_LISTS), writes=True, sharing="first thread"),
    ]
    return Job(None, frame, accesses)
