"""Activity analysis: which arrays need a cotangent.

An array is *active* if it depends on what is perturbed, and a result that the loss uses depends on
it. Leaving out the rest saves work, and keeps an infinite derivative from meeting a cotangent of 0.
"""

from collections.abc import Collection
from typing import Any

import jax

from pcdyn.core.internals import used_arguments
from pcdyn.spiking.engine.kernel.operands import Operand
from pcdyn.spiking.engine.kernel.program import Program
from pcdyn.spiking.engine.kernel.tracing import TracedStage
from pcdyn.spiking.engine.step.keys import Key

Dependencies = list[set[Operand]]
"""For each store of a stage, the operands by which its value has a derivative."""


def dependencies(stage: TracedStage) -> Dependencies:
    """What a stage's results depend on, as a trace of its forward derivative shows."""
    reads = stage.reads()
    shapes = stage.shapes_of_reads()
    floats = {
        position: read
        for position, read in enumerate(reads)
        if isinstance(read, Operand) and shapes[position].dtype.kind == "f"
    }

    def result_tangents(tangents: list[Any], values: list[Any]) -> list[Any]:
        function = stage.as_function_of(list(floats), values)
        return jax.jvp(function, [values[position] for position in floats], tangents)[1]

    jaxpr = jax.make_jaxpr(result_tangents)([shapes[position] for position in floats], shapes).jaxpr
    found = []
    for number in range(len(stage.stores)):
        # The tangents are the first arguments.
        pairs = zip(floats.values(), used_arguments(jaxpr, number), strict=False)
        found.append({operand for operand, is_used in pairs if is_used})
    return found


def active_keys(
    program: Program,
    by_stage: list[Dependencies],
    perturbed: Collection[Key],
    used: Collection[Key],
) -> frozenset[Key]:
    """The keys of the arrays that lie on a path from a perturbed one to a used one."""
    edges = set()
    for stage, by_store in zip(program.stages, by_stage, strict=True):
        for store, operands in zip(stage.stores, by_store, strict=True):
            edges |= {(operand.key, store.operand.key) for operand in operands}
    for copy in program.samples + program.resets:
        if copy.source is not None:
            edges.add((copy.source, copy.destination))

    held = {key for key, buffer in program.spike_buffers.items() if not buffer.has_slopes}
    edges = {edge for edge in edges if held.isdisjoint(edge)}
    varied = _reached(set(perturbed) - held, edges)
    useful = _reached(set(used), {(end, start) for start, end in edges})
    return frozenset(varied & useful)


def _reached(starts: set[Key], edges: set[tuple[Key, Key]]) -> set[Key]:
    reached: set[Key] = set()
    newest = starts
    while newest:
        reached |= newest
        newest = {end for start, end in edges if start in newest} - reached
    return reached
