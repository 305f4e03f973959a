"""What an adjoint needs of the forward run, and the jobs that keep it.

Parameters and tables are still there when the backward pass reads them, but variables have moved
on. So each value of a variable that an adjoint uses is written on a tape, by a job of its own just
before the stage. The stage itself stays as it is.
"""

from typing import NamedTuple

import numpy as np

from pcdyn.spiking.engine.kernel.jobs import RESET_PERIOD, Job
from pcdyn.spiking.engine.kernel.layout import FrameSpec, LoopLayout
from pcdyn.spiking.engine.kernel.operands import Operand, SpikeLists
from pcdyn.spiking.engine.kernel.runtime import frames
from pcdyn.spiking.engine.kernel.source import Assignment, Load, StageBody
from pcdyn.spiking.engine.kernel.tracing import Store
from pcdyn.spiking.engine.kernel.translation.lines import Term, type_name
from pcdyn.spiking.engine.step.keys import Key, Kind

HAS_DROPPED = Key(Kind.CONTROL, name="has dropped")
MARK_MASK = Key(Kind.CONTROL, name="mark mask")

# A guess at the share of units that fire in a step. A tape that proves too short is replaced.
_FIRING_SHARE = 0.02
_HISTORY_SOURCE = """@compiled
def stage(frame, step, thread, n_threads):
    tape.{function}(frame, step, {count_type})
"""


class Tape(NamedTuple):
    """Columns of values, with an entry for each place that one job visits.

    Attributes:
        name: Tells it from the other tapes.
        columns: The type of each column, by its key.
        max_per_step: The most entries that one step can need.
        usual_per_step: A guess at how many it does.
    """

    name: str
    columns: dict[Key, np.dtype]
    max_per_step: int
    usual_per_step: float

    @property
    def marks(self) -> Key:
        """The key of where each step starts."""
        return Key(Kind.TAPE_MARKS, detail=self.name)

    @property
    def capacity(self) -> Key:
        """The key that stands for the last entry at which a step may start."""
        return Key(Kind.CONTROL, name="capacity", detail=self.name)

    def used_by(self, job: Job) -> Job:
        """A job, with the slots that it needs to write or read this tape."""
        slots = {
            frames.Tape.LAST_START: self.capacity,
            frames.Tape.HAS_DROPPED: HAS_DROPPED,
            frames.Tape.MARKS: self.marks,
            frames.Tape.MARK_MASK: MARK_MASK,
        }
        return job._replace(frame=job.frame | slots)

    @property
    def usual_bytes_per_step(self) -> float:
        mark_bytes = np.dtype(np.int64).itemsize
        return mark_bytes + self.usual_per_step * sum(x.itemsize for x in self.columns.values())


def _usual_share(lists: SpikeLists | None) -> float:
    # Under some surrogates, every unit is near threshold.
    return 1.0 if lists is None or lists.has_near else _FIRING_SHARE


def put_on_tape(adjoint: StageBody, layout: LoopLayout, name: str) -> tuple[StageBody, Tape] | None:
    """Have an adjoint read the variables that it needs from a tape.

    Returns:
        The function that writes that tape, and the tape. None if it needs no variable.
    """
    writer = StageBody()
    columns = {}
    for term, load in adjoint.needed_loads().items():
        if not (isinstance(load.argument, Operand) and _moves_on(load.argument)):
            continue
        column = Operand("tape", Key(Kind.TAPE, name, detail=str(len(columns))))
        # With names of its own, a writer's source is shared by many stages.
        copied = Term(f"a{len(columns)}", term.dtype)
        writer.loads[copied] = load
        writer.assignments.append(Assignment(Store(column), copied))
        adjoint.loads[term] = Load(column, 0)
        columns[column.key] = term.dtype
    if not columns:
        return None
    return writer, Tape(name, columns, layout.places, layout.places * _usual_share(layout.lists))


def _moves_on(operand: Operand) -> bool:
    if operand.key.is_tangent or operand.key.kind in (Kind.CONSTANT, Kind.TABLE):
        return False
    return operand.role != "spike"  # `history_jobs` puts these back.


def history_jobs(lists: SpikeLists, count_type: np.dtype, name: str) -> tuple[Job, Job, Tape]:
    """The job that keeps some lists of units after a step, that which restores them, their tape."""
    spikes = lists.spikes
    units = Key(Kind.TAPE, name, "units")
    columns = {units: np.dtype(np.int32)}
    frame: FrameSpec = {
        frames.Job.WORK: 1,
        frames.Spikes.ROW_MASK: spikes.depth - 1,
        frames.Spikes.N_UNITS: spikes.size,
        frames.History.LISTS: lists.key(Kind.FIRED_LISTS),
        frames.History.LENGTHS: lists.key(Kind.FIRED_LENGTHS),
        frames.History.KEPT_UNITS: units,
        frames.History.RESET_PERIOD: RESET_PERIOD,
    }
    if spikes.holds_floats:
        counts = Key(Kind.TAPE, name, "counts")
        columns[counts] = count_type
        frame |= {frames.History.COUNTS: spikes.key, frames.History.KEPT_COUNTS: counts}
    # A row takes one more entry than it has units, for its length.
    max_per_step = spikes.depth * (spikes.size + 1)
    usual_per_step = spikes.size * _usual_share(lists) + 1
    tape = Tape(name, columns, max_per_step, usual_per_step)

    def job(function: str) -> Job:
        source = _HISTORY_SOURCE.format(function=function, count_type=type_name(count_type))
        return tape.used_by(Job(source, frame, accesses=[]))

    return job("keep_spikes"), job("restore_spikes"), tape
