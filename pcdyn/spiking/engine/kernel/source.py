"""The Python source of a traced stage. No name or other text of a model enters it.

For a stage that adds each synapse's weight to its target's current, it is::

    @loops.inlined
    def visit(frame, step, source, target, synapse, weight, feature, spike):
        a0 = array(frame, 27, np.float32)[weight]
        array(frame, 31, np.float32)[target] += a0

    @compiled
    def stage(frame, step, thread, n_threads):
        low, high = loops.share(frame, thread, n_threads)
        loops.outgoing(visit, frame, step, low, high, np.uint16)

The numbers are the slots of the frame that hold the addresses of the two arrays.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from pcdyn.spiking.engine.kernel.operands import Argument, Operand
from pcdyn.spiking.engine.kernel.runtime import frames
from pcdyn.spiking.engine.kernel.tracing import Store, TracedStage
from pcdyn.spiking.engine.kernel.translation.lines import (
    MAX_LINES,
    NOTHING_SETTLED,
    Lines,
    Settled,
    Term,
    known,
    type_name,
)
from pcdyn.spiking.engine.kernel.translation.translate import translate
from pcdyn.spiking.engine.step.keys import Key
from pcdyn.spiking.engine.step.stages import SPIKE_LIST_COLUMNS

_TEMPLATE = """@loops.{decorator}
def visit(frame, step, source, target, synapse, weight, feature, spike):
    {body}


@compiled
def stage(frame, step, thread, n_threads):
    {opening}low, high = loops.share(frame, thread, n_threads)
    loops.{loop}(visit, frame, step, low, high, np.{block_type})
"""


class Load(NamedTuple):
    """One scalar that a stage reads, and its position if the argument is a whole array."""

    argument: Argument
    offset: int


class Assignment(NamedTuple):
    """One scalar that a stage writes."""

    store: Store
    term: Term


class StageSource(NamedTuple):
    """A stage's source, and the first slot of each operand in its frame."""

    text: str
    slots: dict[Operand, int]


class StageBody:
    """A stage's function as lines of Python.

    Attributes:
        lines: Its arithmetic.
        loads: What each term that the lines start from is read from.
        assignments: Where their results go.
    """

    def __init__(self, max_lines: float = MAX_LINES) -> None:
        self.lines = Lines(max_lines)
        self.loads: dict[Term, Load] = {}
        self.assignments: list[Assignment] = []

    @classmethod
    def of(cls, traced: TracedStage, max_lines: float = MAX_LINES) -> "StageBody":
        """Translate a traced stage."""
        body = cls(max_lines)
        jaxpr = traced.jaxpr
        constants = [
            body._load(constant, variable) if isinstance(constant, Operand) else known(constant)
            for constant, variable in zip(traced.constants, jaxpr.constvars, strict=True)
        ]
        arguments = [
            body._load(argument, variable)
            for argument, variable in zip(traced.arguments, jaxpr.invars, strict=True)
        ]
        results = translate(body.lines, jaxpr, arguments, constants)

        for store, terms in zip(traced.stores, results, strict=True):
            for offset, term in enumerate(terms.flat, store.offset):
                body.assignments.append(Assignment(store._replace(offset=offset), term))
        body.lines.check_length(len(body.lines.source(body._results())))
        return body

    def _load(self, argument: Argument, variable: Any) -> np.ndarray:
        """A new term for each scalar of one of the jaxpr's variables."""
        terms = np.empty(variable.aval.shape, object)
        for offset in range(terms.size):
            term = Term(f"a{len(self.loads)}", np.dtype(variable.aval.dtype))
            self.loads[term] = Load(argument, offset)
            terms.flat[offset] = term
        return terms

    def _results(self) -> list[Term]:
        return [assignment.term for assignment in self.assignments]

    def needed_loads(self, settled: Settled = NOTHING_SETTLED) -> dict[Term, Load]:
        """The loads that its results depend on, by default with the switches in any position."""
        needed = self.lines.needed(self._results(), settled)
        return {term: load for term, load in self.loads.items() if term.text in needed}

    def keys_read(self) -> set[Key]:
        """The arrays that its results depend on, with the switches in any position."""
        arguments = [load.argument for load in self.needed_loads().values()]
        return {argument.key for argument in arguments if isinstance(argument, Operand)}

    def operands_written(self) -> list[Operand]:
        """The operands that it assigns to, each once."""
        return list(dict.fromkeys(assignment.store.operand for assignment in self.assignments))

    def drop_writes(self, keys: Collection[Key]) -> None:
        """Leave out the assignments to these arrays and to their derivatives."""
        self.assignments = [x for x in self.assignments if x.store.operand.key.primal not in keys]

    def source(
        self, loop: str, block_type: str, switched_on: Collection[Key], is_adjoint: bool = False
    ) -> StageSource:
        """The source that applies it in one of the functions of `runtime.loops`.

        An adjoint always runs on one thread, so it may round in whichever way is quickest.
        """
        settled = {
            term.text: argument.key in switched_on
            for term, (argument, _) in self.loads.items()
            if isinstance(argument, Operand) and argument.role == "switch"
        }
        loads = self.needed_loads(settled)
        operands_read = [x.argument for x in loads.values() if isinstance(x.argument, Operand)]
        slots = lay_out_slots(operands_read, self.operands_written())

        opening = ""
        body = []
        if any(operand.role == "tape" for operand in slots):
            opening = f"tape.start_{'reading' if is_adjoint else 'writing'}(frame, step)\n    "
            body.append("entry = tape.next_entry(frame)")

        # All reads come before any write, which is what `Indexer` promises.
        for term, (argument, offset) in loads.items():
            if isinstance(argument, Operand):
                array = _array(slots[argument], term.dtype)
                value = f"{array}[{_index(argument, slots[argument], offset)}]"
            else:
                value = f"np.int32({argument})"
            body.append(f"{term.text} = {value}")
        body += self.lines.source(self._results(), settled)
        for store, term in self.assignments:
            array = _array(slots[store.operand], store.dtype or term.dtype)
            index = _index(store.operand, slots[store.operand], store.offset)
            if store.keeps_largest:
                body.append(f"{array}[{index}] = max({array}[{index}], {term.text})")
            elif store.adds and is_adjoint:
                body.append(f"accumulate({array}, {index}, {term.text})")
            else:
                body.append(f"{array}[{index}] {'+=' if store.adds else '='} {term.text}")

        functions = _TEMPLATE.format(
            decorator="fused" if loop == "units" or is_adjoint else "inlined",
            opening=opening,
            body="\n    ".join(body),
            loop=loop,
            block_type=block_type,
        )
        return StageSource("\n".join([*self.lines.tables(), functions]), slots)


def lay_out_slots(read: Iterable[Operand], written: Collection[Operand]) -> dict[Operand, int]:
    """The first slot of each operand in a stage's frame.

    `machine.Pointer` promises LLVM that the arrays of different slots never overlap. That matters
    only for those that are written. Each of them has its own memory, as `host.py` allocates it,
    so the promise holds as long as it has just one slot.
    """
    operands = list(dict.fromkeys([*read, *written]))
    n_slots = Counter(operand.key for operand in operands)
    for operand in written:
        if n_slots[operand.key] > 1:
            raise AssertionError(
                f"A stage writes {operand.key} and uses it with two indices. Split the stage."
            )
    size = len(frames.Operand)
    return {operand: frames.FIRST_OPERAND + size * k for k, operand in enumerate(operands)}


def _array(slot: int, dtype: np.dtype | str) -> str:
    """The source for the array of the operand at a slot."""
    return f"array(frame, {slot + frames.Operand.ADDRESS}, {type_name(dtype)})"


def _index(operand: Operand, slot: int, offset: int) -> str:
    """The source for the index of an operand's entry at the place that is being visited."""
    match operand.role:
        case "source" | "target" | "synapse" | "weight" | "feature" | "spike":
            return operand.role  # These are the names of `visit`'s arguments.
        case "shared" | "whole" | "switch":
            return str(offset)
        case "tape":
            return "entry"
        case "list_row":
            return f"{SPIKE_LIST_COLUMNS} * synapse + {offset}"
        case "step_shared":
            return _start_of_row(slot)
        case "step_unit":
            return f"{_start_of_row(slot)} + target"


def _start_of_row(slot: int) -> str:
    lag = f"frame[{slot + frames.Operand.LAG}]"
    mask = f"frame[{slot + frames.Operand.ROW_MASK}]"
    width = f"frame[{slot + frames.Operand.ROW_WIDTH}]"
    return f"((step - {lag}) & {mask}) * {width}"
