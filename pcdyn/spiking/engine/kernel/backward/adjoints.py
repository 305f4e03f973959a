"""The adjoint of a stage: from the cotangents of what it stores to those of what it reads.

It is a stage like any other, for the same loop. Each array's cotangent is an array of the same
shape. Before the adjoint runs, that holds the derivative of the loss by the array as the stage left
it, and afterwards by the array as the stage found it.
"""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.spiking.engine.kernel.backward.activity import Dependencies
from pcdyn.spiking.engine.kernel.operands import Operand
from pcdyn.spiking.engine.kernel.tracing import Store, TracedStage
from pcdyn.spiking.engine.step.keys import Key, Kind


def sums_in_float64(key: Key, shape: tuple[int, ...]) -> bool:
    """Whether this is one parameter for all places. Its cotangent may sum billions of terms."""
    return key.kind == Kind.CONSTANT and shape == ()


def adjoint(
    stage: TracedStage,
    dependencies: Dependencies,
    active: Collection[Key],
    is_wanted: Callable[[Operand], bool],
) -> TracedStage | None:
    """The adjoint of a stage, or None if it would do nothing.

    Args:
        stage: The stage.
        dependencies: What each of its stores depends on.
        active: The keys of the arrays that have cotangents.
        is_wanted: Whether to bring an operand's cotangent up to date.
    """
    stores = {k: store for k, store in enumerate(stage.stores) if store.operand.key in active}
    written = list(dict.fromkeys(store.operand for store in stores.values()))
    # What an entry held before it was overwritten has no effect but through the stage's reads.
    assigned = {store.operand for store in stores.values() if not store.adds}
    overwritten = [operand for operand in written if operand in assigned and is_wanted(operand)]

    needed = set().union(*(dependencies[k] for k in stores))
    reads = {
        position: read
        for position, read in enumerate(stage.reads())
        if isinstance(read, Operand) and read in needed and read.key in active and is_wanted(read)
    }
    changed = list(dict.fromkeys([*overwritten, *reads.values()]))
    if not changed:
        return None

    def pull_back(values: list[Array], cotangents: list[Array]) -> list[Array]:
        # A later store that overwrites an entry hides the earlier ones.
        remaining = dict(zip(written, cotangents, strict=True))
        of_results = {}
        for k, store in reversed(stores.items()):
            if store.operand in remaining:
                of_results[k] = remaining[store.operand]
                if not store.adds:
                    del remaining[store.operand]

        function = stage.as_function_of(list(reads), values)

        def results(*chosen: Array) -> dict[int, Array]:
            found = function(*chosen)
            return {k: found[k] for k in of_results}

        _, vjp = jax.vjp(results, *(values[position] for position in reads))
        of_reads = dict(zip(reads.values(), vjp(of_results), strict=True))
        zeros = dict(zip(written, map(jnp.zeros_like, cotangents), strict=True))
        return [(zeros | of_reads)[operand] for operand in changed]

    shapes = stage.shapes_of_reads()
    shape_of = {store.operand: stage.shape_of_result(k) for k, store in stores.items()}
    shape_of |= {read: shapes[position] for position, read in reads.items()}
    traced = jax.make_jaxpr(pull_back)(shapes, [shape_of[operand] for operand in written])

    new_stores = []
    for operand in changed:
        is_wide = operand.role == "whole" and sums_in_float64(operand.key, shape_of[operand].shape)
        dtype = "float64" if is_wide else None
        new_stores.append(Store(operand.tangent, adds=operand not in overwritten, dtype=dtype))
    arguments = stage.reads() + [operand.tangent for operand in written]
    return TracedStage(traced.jaxpr, arguments, traced.consts, new_stores)
