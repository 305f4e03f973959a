"""A program's backward pass: the jobs of a step that is taped, and of one that is run backwards."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pcdyn.spiking.engine.kernel.backward.activity import active_keys, dependencies
from pcdyn.spiking.engine.kernel.backward.adjoints import adjoint
from pcdyn.spiking.engine.kernel.backward.taping import Tape, history_jobs, put_on_tape
from pcdyn.spiking.engine.kernel.jobs import (
    LAST_STEP,
    NEXT_SAMPLE,
    RESET_PERIOD,
    SAMPLE_STEPS,
    Job,
    listing_jobs,
    stage_job,
    tangent_copies,
)
from pcdyn.spiking.engine.kernel.layout import FrameSpec, LoopLayout
from pcdyn.spiking.engine.kernel.memory import Routine
from pcdyn.spiking.engine.kernel.operands import Operand
from pcdyn.spiking.engine.kernel.program import UNPERTURBED, Program
from pcdyn.spiking.engine.kernel.runtime.frames import Run
from pcdyn.spiking.engine.kernel.source import StageBody
from pcdyn.spiking.engine.step.keys import Key

_ENDLESS_BUDGET = 2**62  # A segment is short, so the driver need not pause in it.
_FORWARDS: FrameSpec = {
    Run.LAST_STEP: LAST_STEP,
    Run.RESET_PERIOD: RESET_PERIOD,
    Run.BUDGET: _ENDLESS_BUDGET,
}
_BACKWARDS: FrameSpec = {
    Run.RESET_PERIOD: RESET_PERIOD,
    Run.SAMPLE_STEPS: SAMPLE_STEPS,
    Run.FIRST_SAMPLE: NEXT_SAMPLE,
}


class Adjoint(NamedTuple):
    """A stage's adjoint, or a part of it.

    Attributes:
        body: Its function.
        layout: Its loop.
        writer: The function that writes its tape, if it has one.
        tape: That tape.
    """

    body: StageBody
    layout: LoopLayout
    writer: StageBody | None
    tape: Tape | None


class Routines(NamedTuple):
    """Three ways to take steps.

    Attributes:
        plain: As the run itself took them.
        taped: The same, while writing the tapes.
        backward: Backwards, while reading them.
        tapes: Each tape, by the number of the job of `taped` that writes it.
    """

    plain: Routine
    taped: Routine
    backward: Routine
    tapes: dict[int, Tape]


class Reversal:
    """All that the host needs to know for one kind of gradient of a program.

    Args:
        program: The program.
        perturbed: The keys of the arrays whose gradient is wanted.
        used: The keys of the results that the loss uses.

    Raises:
        UntranslatableError: If an adjoint needs something that the kernel lacks.

    Attributes:
        active: The keys of the arrays that have cotangents.
    """

    def __init__(self, program: Program, perturbed: frozenset[Key], used: frozenset[Key]) -> None:
        self.program = program
        self._dependencies = [dependencies(stage) for stage in program.stages]
        self.active = active_keys(program, self._dependencies, perturbed, used)
        self._adjoints = [self._adjoints_of(number) for number in range(len(program.stages))]
        self._routines: dict[frozenset[Key], Routines] = {}

    def _adjoints_of(self, number: int) -> list[Adjoint]:
        """The parts of a stage's adjoint, in the order in which they run."""
        layout = self.program.layouts[number]
        parts: list[tuple[LoopLayout, Callable[[Operand], bool]]] = [(layout, lambda _: True)]
        if layout.lists is not None and layout.lists.spikes.has_slopes:
            # A stage changes nothing at a unit that is only near threshold, so there its adjoint
            # needs only the cotangent of the count. That part runs first, while the cotangents
            # that it reads are still those after the stage.
            near = layout.following(layout.lists._replace(has_near=True))
            parts = [(near, lambda x: x.role == "spike"), (layout, lambda x: x.role != "spike")]

        stage = self.program.stages[number]
        found = []
        for part, (layout, is_wanted) in enumerate(parts):
            traced = adjoint(stage, self._dependencies[number], self.active, is_wanted)
            if traced is not None:
                body = StageBody.of(traced)
                writer, tape = put_on_tape(body, layout, name=f"{number}.{part}") or (None, None)
                found.append(Adjoint(body, layout, writer, tape))
        return found

    def routines(self, switched_on: frozenset[Key]) -> Routines:
        """What to run while these switches are on."""
        if switched_on not in self._routines:
            self._routines[switched_on] = self._new_routines(switched_on)
        return self._routines[switched_on]

    def _new_routines(self, switched_on: frozenset[Key]) -> Routines:
        program = self.program
        job = partial(stage_job, spike_buffers=program.spike_buffers, switched_on=switched_on)
        all_lists = [part.layout.lists for parts in self._adjoints for part in parts]
        followed_back = [lists for lists in dict.fromkeys(all_lists) if lists is not None]
        followed = list(dict.fromkeys(program.followed + followed_back))

        plain: list[Job] = []
        taped: list[Job] = []
        backward: list[Job] = []
        tapes: dict[int, Tape] = {}
        bodies = program.translate(UNPERTURBED)
        for body, layout, parts in zip(bodies, program.layouts, self._adjoints, strict=True):
            for part in reversed(parts):
                adjoint_job = job(part.body, part.layout, is_adjoint=True)
                if part.writer is not None and part.tape is not None:
                    tapes[len(taped)] = part.tape
                    taped.append(part.tape.used_by(job(part.writer, part.layout)))
                    adjoint_job = part.tape.used_by(adjoint_job)
                backward.insert(0, adjoint_job)

            # The run itself has recorded any spike times already.
            is_repeated = body.assignments and layout.function != "appending"
            own = [job(body, layout)] if is_repeated else []
            own += listing_jobs(body, followed)
            plain += own
            taped += own

        for number, lists in enumerate(followed_back):
            spikes = lists.spikes
            count_type = program.shapes[spikes.key].dtype if spikes.holds_floats else np.float32
            keep, restore, tape = history_jobs(lists, np.dtype(count_type), name=f"lists {number}")
            tapes[len(taped)] = tape
            taped.append(keep)
            backward.insert(0, restore)

        samples = tangent_copies(program.samples, self.active)
        resets = tangent_copies(program.resets, self.active)
        return Routines(
            plain=Routine(_FORWARDS, [], program.resets, plain),
            taped=Routine(_FORWARDS, [], program.resets, taped),
            backward=Routine(_BACKWARDS, samples, resets, backward),
            tapes=tapes,
        )
