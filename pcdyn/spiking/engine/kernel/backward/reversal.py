"""A program's backward pass: the jobs of a step that is taped, and of one that is run backwards."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pcdyn.spiking.engine.kernel.backward.activity import active_keys, dependencies
from pcdyn.spiking.engine.kernel.backward.adjoints import adjoint
from pcdyn.spiking.engine.kernel.backward.taping import Tape, TapedJob, history_jobs, put_on_tape
from pcdyn.spiking.engine.kernel.jobs import Job, listing_jobs, stage_job, tangent_copies
from pcdyn.spiking.engine.kernel.layout import LoopLayout
from pcdyn.spiking.engine.kernel.operands import Operand
from pcdyn.spiking.engine.kernel.program import UNPERTURBED, Program
from pcdyn.spiking.engine.kernel.source import StageBody
from pcdyn.spiking.engine.step.keys import Key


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
    writer: StageBody | None = None
    tape: Tape | None = None


class Step(NamedTuple):
    """The jobs of a step as it is, of one that also writes the tapes, and of one run backwards."""

    plain: list[Job]
    taped: list[TapedJob]
    backward: list[TapedJob]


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
        samples: The copies of those at a sample, which the backward pass transposes.
        resets: The same at a reset.
    """

    def __init__(self, program: Program, perturbed: frozenset[Key], used: frozenset[Key]) -> None:
        self.program = program
        self._dependencies = [dependencies(stage) for stage in program.stages]
        self.active = active_keys(program, self._dependencies, perturbed, used)
        self.samples = tangent_copies(program.samples, self.active)
        self.resets = tangent_copies(program.resets, self.active)
        self._adjoints = [self._adjoints_of(number) for number in range(len(program.stages))]
        self._steps: dict[frozenset[Key], Step] = {}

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
                taping = put_on_tape(body, layout, name=f"{number}.{part}")
                found.append(Adjoint(body, layout, *(taping or ())))
        return found

    def step(self, switched_on: frozenset[Key]) -> Step:
        """The jobs of a step, while these switches are on."""
        if switched_on not in self._steps:
            self._steps[switched_on] = self._new_step(switched_on)
        return self._steps[switched_on]

    def _new_step(self, switched_on: frozenset[Key]) -> Step:
        program = self.program

        def job(
            body: StageBody, layout: LoopLayout, tape: Tape | None = None, is_adjoint: bool = False
        ) -> TapedJob:
            made = stage_job(body, layout, program.spike_buffers, switched_on, is_adjoint)
            return TapedJob(made, tape)

        all_lists = [x.layout.lists for parts in self._adjoints for x in parts]
        followed_back = [lists for lists in dict.fromkeys(all_lists) if lists is not None]
        followed = list(dict.fromkeys(program.followed + followed_back))

        plain: list[Job] = []
        taped: list[TapedJob] = []
        backward: list[TapedJob] = []
        bodies = program.translate(UNPERTURBED)
        for body, layout, parts in zip(bodies, program.layouts, self._adjoints, strict=True):
            taped += [job(x.writer, x.layout, x.tape) for x in parts if x.writer is not None]
            # The run itself has recorded any spike times already.
            is_repeated = body.assignments and layout.function != "appending"
            own = [job(body, layout).job] if is_repeated else []
            own += listing_jobs(body, followed)
            plain += own
            taped += map(TapedJob, own)
            backward[:0] = [job(x.body, x.layout, x.tape, is_adjoint=True) for x in parts]

        for number, lists in enumerate(followed_back):
            spikes = lists.spikes
            count_type = program.shapes[spikes.key].dtype if spikes.holds_floats else np.float32
            keep, restore = history_jobs(lists, np.dtype(count_type), name=f"lists {number}")
            taped.append(keep)
            backward.insert(0, restore)
        return Step(plain, taped, backward)
