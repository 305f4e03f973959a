"""Calling the kernel from JAX: eagerly, under `jit` and `vmap`, and in forward mode."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax

from pcdyn.core.faults import is_traced
from pcdyn.spiking.engine import host
from pcdyn.spiking.engine.stages import Arrays
from pcdyn.spiking.engine.tracing import TANGENT


def advance(arrays: Arrays, call: host.Call) -> Arrays:
    """`host.advance` as a function of JAX's. It gives NumPy's arrays if nothing is traced."""
    return _differentiable(arrays, call=call) if is_traced(arrays) else _call(arrays, call=call)


def _with_tangents(primals: Any, tangents: Any, *, call: host.Call) -> Any:
    (arrays,), (given,), kernel = primals, tangents, call.kernel
    given = {key: x for key, x in given.items() if x is not None}
    changing = call.results(0)
    floats = [key for key, (_, dtype) in changing.items() if dtype.kind == "f"]
    trains = {train.key for train in kernel.trains}
    active = frozenset(given.keys() | floats) - trains
    kernel.jobs(active)  # Tracing cannot wait until the callback.
    slopes = {key + TANGENT: x for key, x in given.items() if key in active}
    found = _call(arrays | slopes, call=call._replace(active=active))
    return {key: found[key] for key in changing}, {
        key: found.get(key + TANGENT) for key in changing
    }


def _call(arrays: Arrays, *, call: host.Call) -> Any:
    if not is_traced(arrays):
        return host.advance(call, {key: np.asarray(x) for key, x in arrays.items()})
    results, types = call.results(len(arrays["samples"])), {k: x.dtype for k, x in arrays.items()}

    # A callback may run on another thread, where JAX would round to its default precision.
    def narrow(x: Any) -> Any:
        return lax.bitcast_convert_type(x, "uint32") if x.dtype.itemsize == 8 else x

    def callback(given: Any) -> host.Numpy:
        given = {key: np.asarray(x) for key, x in given.items()}
        for key, dtype in types.items():
            if dtype.itemsize == 8:
                given[key] = np.ascontiguousarray(given[key]).view(dtype)[..., 0]
        axes = given["first"].ndim
        found = host.advance(
            call, given, np.broadcast_shapes(*(x.shape[:axes] for x in given.values()))
        )
        return {
            key: x[..., None].view("uint32") if x.itemsize == 8 else x for key, x in found.items()
        }

    shapes = {key: jax.eval_shape(narrow, jax.ShapeDtypeStruct(*x)) for key, x in results.items()}
    found = jax.pure_callback(
        callback, shapes, jax.tree.map(narrow, arrays), vmap_method="expand_dims"
    )
    return {
        key: lax.bitcast_convert_type(found[key], dtype) if dtype.itemsize == 8 else found[key]
        for key, (_, dtype) in results.items()
    }


_differentiable = eqx.filter_custom_jvp(_call)
_differentiable.def_jvp(_with_tangents)


def sharing_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`eqx.filter_jit`, but an argument that is returned as it came is not copied."""

    @eqx.filter_jit
    def compiled(*args: Any) -> Any:
        places = {id(x): k for k, x in enumerate(jax.tree.leaves(args)) if eqx.is_array(x)}
        leaves, structure = jax.tree.flatten(function(*args))
        shared = tuple(places.get(id(x)) for x in leaves)
        return (
            [x if k is None else None for x, k in zip(leaves, shared, strict=True)],
            shared,
            structure,
        )

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        (leaves, shared, structure), given = compiled(*args), jax.tree.leaves(args)
        pairs = zip(leaves, shared, strict=True)
        return structure.unflatten([x if k is None else given[k] for x, k in pairs])

    return call
