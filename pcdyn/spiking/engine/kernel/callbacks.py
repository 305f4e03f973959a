"""Calling a function of NumPy's arrays from JAX, whether or not its arguments are traced."""

import logging
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import lax
from jaxtyping import Array

from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.spiking.engine.kernel.jobs import FAILURE, FIRST_STEP
from pcdyn.spiking.engine.kernel.memory import HostArrays
from pcdyn.spiking.engine.outcome import KernelFailure
from pcdyn.spiking.engine.step.keys import Arrays, Key

HostFunction = Callable[[HostArrays, tuple[int, ...]], HostArrays]
"""From arrays, and the lengths of the leading axes that `vmap` has added to them, to results."""
Shapes = Mapping[Key, jax.ShapeDtypeStruct]


def call_host(function: HostFunction, arrays: Arrays, results: Shapes) -> Mapping[Key, Array]:
    """Call a function, which gives results of these shapes, with `FAILURE` among them.

    A callback may run on another thread, where JAX would round 64-bit numbers to its default
    precision. So each crosses as two 32-bit words, along a new last axis.
    """
    if not is_traced(arrays):
        return function({key: np.asarray(x) for key, x in arrays.items()}, ())  # pyright: ignore[reportReturnType]
    argument_types = {key: array.dtype for key, array in arrays.items()}
    n_own_axes = arrays[FIRST_STEP].ndim

    def callback(words: Arrays) -> HostArrays:
        given = {key: _host_from_words(words[key], dtype) for key, dtype in argument_types.items()}
        n_batch_axes = given[FIRST_STEP].ndim - n_own_axes
        batch = np.broadcast_shapes(*(array.shape[:n_batch_axes] for array in given.values()))
        found = _without_raising(function, given, batch, results)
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


def _without_raising(
    function: HostFunction, arrays: HostArrays, batch: tuple[int, ...], results: Shapes
) -> HostArrays:
    """Call a function in a callback, in which JAX allows no exception. `FAILURE` reports one."""
    failure = arrays[FAILURE].max()  # An earlier piece of the run may have failed.
    try:
        if not failure:
            return function(arrays, batch)
    except InputError:
        failure = KernelFailure.DAMAGED
    except KeyboardInterrupt:
        failure = KernelFailure.INTERRUPTED
    except Exception:
        logging.getLogger("pcdyn").exception("The kernel failed.")
        failure = KernelFailure.CRASHED
    blank = {key: np.zeros((*batch, *x.shape), x.dtype) for key, x in results.items()}
    return blank | {FAILURE: np.full(batch, failure, "int32")}
