"""Which of its arguments each result of a model reads, as a trace of its equations shows."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from pcdyn.core.continuous.flat import slopes_like
from pcdyn.core.holding import holding
from pcdyn.core.internals import used_arguments
from pcdyn.core.isolation import temporary_trace
from pcdyn.core.model import AbstractModel
from pcdyn.core.own_code import own_code
from pcdyn.core.paths import leaves_by_path
from pcdyn.systems.ports import Shape

Equations = Callable[[AbstractModel, PyTree[Array], Any], Mapping[str, Array]]
"""`observables` or `slopes`."""


class Dependence(NamedTuple):
    """What a trace showed. An argument is known by its place among the leaves of (flow, drive).

    Attributes:
        shapes: The shape of each result, by path.
        reads: For each result that was asked about, the arguments that it reads.
        all_reads: The arguments that any result reads.
    """

    shapes: dict[str, Shape]
    reads: dict[str, tuple[int, ...]]
    all_reads: tuple[int, ...]


def observables(model: AbstractModel, flow: PyTree[Array], drive: Any) -> dict[str, Array]:
    """A model's observables by path."""
    return {path: jnp.asarray(x, float) for path, x in model.observables(flow, drive).items()}


def slopes(model: AbstractModel, flow: PyTree[Array], drive: Any) -> dict[str, Array]:
    """The time derivatives of a model's variables, by path."""
    return leaves_by_path(slopes_like(model, flow, model.vector_field(flow, drive)))


def dependence(
    equations: Equations,
    model: AbstractModel,
    arguments: PyTree[jax.ShapeDtypeStruct],
    wanted: frozenset[str] | None,
) -> Dependence:
    """Trace a model's equations on a flow and a drive of these shapes.

    `wanted` has the paths whose `reads` are needed, or is None for all.
    """
    arrays, rest = eqx.partition(model, eqx.is_array)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    # A user's code may read a global that has changed since it was last traced.
    trace = _trace if own_code(model) else _cached_trace
    return trace(equations, _hashable(rest), _hashable((shapes, arguments)), wanted)


def _hashable(tree: Any) -> tuple[Any, tuple[Hashable, ...]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(leaves)


def _trace(
    equations: Equations, rest: Any, shapes: Any, wanted: frozenset[str] | None
) -> Dependence:
    """`dependence`, with the model's arrays as shapes, and every tree flattened."""
    array_shapes, argument_shapes = jax.tree.unflatten(*shapes)
    paths: list[str] = []

    def call(arguments: Any, arrays: Any) -> list[Array]:
        model = eqx.combine(arrays, jax.tree.unflatten(*rest))
        with holding(model):
            results = equations(model, *arguments)
        paths.extend(results)
        return list(results.values())

    with temporary_trace():
        traced = jax.make_jaxpr(call)(argument_shapes, array_shapes)

    def read_by(result: int | None) -> tuple[int, ...]:
        is_used = used_arguments(traced.jaxpr, result)
        places = range(len(jax.tree.leaves(argument_shapes)))  # The model's arrays come later.
        return tuple(place for place in places if is_used[place])

    reads = {
        path: read_by(result)
        for result, path in enumerate(paths)
        if wanted is None or path in wanted
    }
    result_types: list[Any] = traced.out_avals
    result_shapes = {path: x.shape for path, x in zip(paths, result_types, strict=True)}
    return Dependence(result_shapes, reads, all_reads=read_by(None))


_cached_trace = functools.lru_cache(256)(_trace)
