"""Calling the kernel from JAX: eagerly, under `jit` and `vmap`, and in forward mode."""

import logging
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.spiking.engine.kernel import host
from pcdyn.spiking.engine.kernel.memory import HostArrays
from pcdyn.spiking.engine.kernel.program import FAILURE, FIRST_STEP, SAMPLE_STEPS
from pcdyn.spiking.engine.outcome import KernelFailure
from pcdyn.spiking.engine.step.keys import Arrays, Kind


def advance(arrays: Arrays, call: host.Call) -> Arrays:
    """`host.advance` as a function of JAX's. It gives NumPy's arrays if nothing is traced."""
    function = _differentiable_call if is_traced(arrays) else _call
    return function(arrays, call=call)


def _call(arrays: Arrays, *, call: host.Call) -> Any:
    if is_traced(arrays):
        return _call_back(arrays, call)
    return host.advance(call, {key: np.asarray(array) for key, array in arrays.items()})


_differentiable_call = eqx.filter_custom_jvp(_call)


@_differentiable_call.def_jvp
def _call_with_tangents(primals: tuple[Arrays], tangents: tuple[Any], *, call: host.Call) -> Any:
    """Forward mode is one call, in which each stage also carries the derivatives."""
    (arrays,) = primals
    given = {key: tangent for key, tangent in tangents[0].items() if tangent is not None}
    results = call.result_shapes(n_samples=0)

    # Any float that changes may come to depend on what is perturbed, but spikes are held.
    changing = [key for key, shape in results.items() if shape.dtype.kind == "f"]
    perturbed = frozenset(key for key in [*given, *changing] if key.kind != Kind.SPIKES)
    call.program.translate(perturbed)

    with_tangents = arrays | {key.tangent: x for key, x in given.items() if key in perturbed}
    found = _call(with_tangents, call=call._replace(perturbed=perturbed))
    return {key: found[key] for key in results}, {key: found.get(key.tangent) for key in results}


def _call_back(arrays: Arrays, call: host.Call) -> Arrays:
    """Call the host from compiled code.

    A callback may run on another thread, where JAX would round 64-bit numbers to its default
    precision. So each crosses as two 32-bit words, along a new last axis.
    """
    argument_types = {key: array.dtype for key, array in arrays.items()}
    results = call.result_shapes(len(arrays[SAMPLE_STEPS]))

    def callback(words: Arrays) -> HostArrays:
        given = {key: _host_from_words(words[key], dtype) for key, dtype in argument_types.items()}
        # The first step is one number, so any axes that it has are those of `vmap`.
        n_batch_axes = given[FIRST_STEP].ndim
        batch = np.broadcast_shapes(*(array.shape[:n_batch_axes] for array in given.values()))
        found = _without_raising(call, given, batch)
        return {key: _host_to_words(array) for key, array in found.items()}

    word_shapes = {key: jax.eval_shape(_to_words, shape) for key, shape in results.items()}
    words = jax.tree.map(_to_words, arrays)
    found = jax.pure_callback(callback, word_shapes, words, vmap_method="expand_dims")
    return {key: _from_words(found[key], shape.dtype) for key, shape in results.items()}


def _is_wide(dtype: np.dtype) -> bool:
    return dtype.itemsize == 8


def _to_words(array: Array) -> Array:
    return lax.bitcast_convert_type(array, "uint32") if _is_wide(array.dtype) else array


def _from_words(words: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(words, dtype) if _is_wide(dtype) else words


def _host_to_words(array: np.ndarray) -> np.ndarray:
    return array[..., None].view("uint32") if _is_wide(array.dtype) else array


def _host_from_words(words: Array, dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(words).view(dtype)[..., 0] if _is_wide(dtype) else np.asarray(words)


def _without_raising(call: host.Call, arrays: HostArrays, batch: tuple[int, ...]) -> HostArrays:
    """`host.advance` for a callback, in which JAX allows no exception. `failures` reports one."""
    failure = arrays[FAILURE].max()  # An earlier piece of the run may have failed.
    try:
        if not failure:
            return host.advance(call, arrays, batch)
    except InputError:
        failure = KernelFailure.DAMAGED
    except KeyboardInterrupt:
        failure = KernelFailure.INTERRUPTED
    except Exception:
        logging.getLogger("pcdyn").exception("The kernel failed.")
        failure = KernelFailure.CRASHED
    shapes = call.result_shapes(arrays[SAMPLE_STEPS].shape[-1])
    blank = {key: np.zeros((*batch, *x.shape), x.dtype) for key, x in shapes.items()}
    return blank | {FAILURE: np.full(batch, failure, "int32")}
