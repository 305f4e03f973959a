"""Reading and updating arrays in place, inside loops that `native` compiles."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.native import LARGEST_REDUCTION, isolated

T = TypeVar("T")
Arrays = dict[str, Array]
# JAX 0.10 is not troubled by large kernels, and its calls cost more.
_LARGE_BYTES = 2**15 if jax.__version_info__ >= (0, 11) else math.inf
_CLEARED_AT_ONCE = 2**12


def get(array: Array, *index: ArrayLike, shape: tuple[int, ...] | None = None) -> Array:
    """``array[index]`` for non-negative scalar indices, in a form that `native` supports.

    With `shape`, it gives the window of that shape which starts there. The first index may also
    be a column of indices, here and in `put` and `add`, to reach scattered elements.
    """
    if index and jnp.ndim(index[0]):
        return apart(_take, array, index)
    shape = array.shape[len(index) :] if shape is None else shape
    return apart(partial(_read, shape=shape), array, _corner(array, index))


def put(array: Array, value: ArrayLike, *index: ArrayLike) -> Array:
    """Overwrite the window that starts at `index` and has the shape of `value`."""
    return _update(_write, array, value, index)


def add(array: Array, value: ArrayLike, *index: ArrayLike) -> Array:
    """Add to the window that starts at `index` and has the shape of `value`."""
    return _update(_increase, array, value, index)


def apart(function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)`, isolated if the arguments are large enough to need it."""
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args))
    return isolated(function, *args) if size >= _LARGE_BYTES else function(*args)


def cleared(array: Array) -> Array:
    """Zeros in place of an array. XLA would fill a large one with threads, and not natively."""
    rows = max(1, len(array) * _CLEARED_AT_ONCE // array.size)
    if rows >= len(array):
        return apart(jnp.zeros_like, array)
    blank = jnp.zeros((rows, *array.shape[1:]), array.dtype)
    clear = lambda k, array: put(array, blank, k * rows)  # noqa: E731
    return isolated(partial(lax.fori_loop, 0, math.ceil(len(array) / rows), clear), array)


def unrolled(start: Array, stop: Array, body: Callable[[Array, T], T], carry: T) -> T:
    """`lax.fori_loop` in strides, for a body that costs less than an iteration does."""
    by = 8

    def stride(both: tuple[Array, T]) -> tuple[Array, T]:
        k, carry = both
        for offset in range(by):
            carry = body(k + offset, carry)
        return k + by, carry

    k, carry = lax.while_loop(lambda both: both[0] + by <= stop, stride, (start, carry))
    return lax.fori_loop(k, stop, body, carry)


def after(event: ArrayLike, value: Array) -> Array:
    """`value`, but seeming to depend on the scalar `event`.

    XLA updates an array in place only if its readers provably run first.
    """
    return jnp.where(jnp.asarray(event, float) < -jnp.inf, value + 1, value)


def _update(
    update: Callable[..., Array], array: Array, value: ArrayLike, index: tuple[ArrayLike, ...]
) -> Array:
    value = jnp.asarray(value, array.dtype)
    if not (index and jnp.ndim(index[0])):
        return apart(update, array, _corner(array, index), value)

    def scatter(array: Array, places: Array, values: Array) -> Array:
        def one(k: Array, array: Array) -> Array:
            place, value = (_read(x, _corner(x, (k,)), ()) for x in (places, values))
            return update(array, _corner(array, (place, *index[1:])), value)

        return lax.fori_loop(0, len(places), one, array, unroll=16)

    return isolated(scatter, array, jnp.asarray(index[0]), value)


def _take(array: Array, index: tuple[ArrayLike, ...]) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _read(array: Array, corner: list[Array], shape: tuple[int, ...]) -> Array:
    sizes = (1,) * (array.ndim - len(shape)) + shape
    return lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False).reshape(shape)


def _write(array: Array, corner: list[Array], value: Array) -> Array:
    window = value.reshape((1,) * (array.ndim - value.ndim) + value.shape)
    return lax.dynamic_update_slice(array, window, corner, allow_negative_indices=False)


def _increase(array: Array, corner: list[Array], value: Array) -> Array:
    # With a reshape between the read and the write, XLA does not see that they can be in place.
    window = value.reshape((1,) * (array.ndim - value.ndim) + value.shape)
    return _write(array, corner, _read(array, corner, window.shape) + window)


def _corner(array: Array, index: tuple[ArrayLike, ...]) -> list[Array]:
    padded = index + (0,) * (array.ndim - len(index))
    return [jnp.asarray(i, "uint32") for i in padded]


def when(condition: ArrayLike, function: Callable[[T], T], operand: T) -> T:
    """Apply `function` if `condition` holds. Unlike `lax.cond`, this updates arrays in place."""

    def once(carry: tuple[ArrayLike, T]) -> tuple[ArrayLike, T]:
        return False, function(carry[1])

    return isolated(
        lambda x: lax.while_loop(lambda carry: carry[0], once, (condition, x))[1], operand
    )


def total(values: Float[Array, "n *rest"]) -> Float[Array, "*rest"]:
    """``values.sum(0)``, in a form that `native` supports at any size."""
    if values.size <= LARGEST_REDUCTION:
        return values.sum(0)
    start = values[0]
    return lax.fori_loop(1, len(values), lambda k, x: x + get(values, k), start, unroll=8)


class Put(NamedTuple):
    """An edit that overwrites a window of an array."""

    value: ArrayLike
    at: tuple[ArrayLike, ...] = ()


class Add(NamedTuple):
    """An edit that adds to a window of an array."""

    value: ArrayLike
    at: tuple[ArrayLike, ...] = ()


Edits = dict[str, Put | Add]


def sweep(
    start: ArrayLike, stop: Array, visit: Callable[[Array, Arrays], Edits], arrays: Arrays
) -> Arrays:
    """For each index from `start` to `stop`, make the edits that `visit` asks for, in place.

    XLA copies a whole array at every iteration unless all reads of it provably come before the
    write. So each iteration first makes the edits that the last one prepared, and then reads the
    updated arrays to prepare the next.
    """

    def body(carry: tuple[Array, Edits, Arrays]) -> tuple[Array, Edits, Arrays]:
        k, edits, arrays = carry
        arrays = edited(arrays, edits)
        return k + 1, visit(k + 1, arrays), arrays

    def run(arrays: Arrays) -> Arrays:
        first = jnp.asarray(start, "int32")
        carry = first, visit(first, arrays), arrays
        _, edits, arrays = lax.while_loop(lambda carry: carry[0] + 1 < stop, body, carry)
        return edited(arrays, edits)

    return when(start < stop, run, arrays)


def edited(arrays: Arrays, edits: Edits) -> Arrays:
    """The arrays after the edits."""
    return arrays | {
        name: (add if isinstance(edit, Add) else put)(arrays[name], edit.value, *edit.at)
        for name, edit in edits.items()
    }
