"""Calling the kernel from JAX: eagerly, under `jit` and `vmap`, and in forward mode."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.spiking.engine import host
from pcdyn.spiking.engine.kernel import FAILURE
from pcdyn.spiking.engine.stages import Arrays
from pcdyn.spiking.engine.tracing import TANGENT

_DAMAGED, _INTERRUPTED, _CRASHED = 1, 2, 3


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
    kernel.translate(active)  # Tracing cannot wait until the callback.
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
        batch = np.broadcast_shapes(*(x.shape[:axes] for x in given.values()))
        found = _without_raising(call, given, batch)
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


def _without_raising(call: host.Call, arrays: host.Numpy, batch: tuple[int, ...]) -> host.Numpy:
    """`host.advance` for a callback, in which JAX allows no exception. `failures` reports one."""
    failure = arrays[FAILURE].max()  # An earlier piece of the run may have failed.
    try:
        if not failure:
            return host.advance(call, arrays, batch)
    except InputError:
        failure = _DAMAGED
    except KeyboardInterrupt:
        failure = _INTERRUPTED
    except Exception:
        logging.getLogger("pcdyn").exception("The kernel failed.")
        failure = _CRASHED
    results = call.results(arrays["samples"].shape[-1])
    blank = {key: np.zeros((*batch, *shape), dtype) for key, (shape, dtype) in results.items()}
    return blank | {FAILURE: np.full(batch, failure, "int32")}


def failures(variables: Arrays) -> list[Fault]:
    """What stopped the kernel in a callback, as the last variables show."""
    failure = variables.get(FAILURE, 0)
    return [
        Fault(failure == _DAMAGED, host.OUT_OF_BOUNDS, "Build it again.", error=InputError),
        Fault(failure == _INTERRUPTED, "The run was interrupted", "Start it again."),
        Fault(
            failure == _CRASHED, "The kernel failed", 'The log has the cause. Try engine="masked".'
        ),
    ]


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
