"""JAX's primitives that only move numbers about. An array is an array of terms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np

from pcdyn.core import internals
from pcdyn.spiking.engine.kernel.translation.arithmetic import each
from pcdyn.spiking.engine.kernel.translation.lines import (
    Lines,
    Term,
    UntranslatableError,
    known,
    number,
)

_ALL = slice(None)
# For each primitive, which of its arguments it moves. The others say where, and must be known.
_MOVED_ARGUMENTS = {
    **dict.fromkeys(["slice", "concatenate", "split", "pad", "rev", "reshape"], _ALL),
    **dict.fromkeys(["transpose", "stack", "unstack", "tile"], _ALL),
    "dynamic_update_slice": slice(0, 2),
    "scatter": slice(0, 3, 2),
    **dict.fromkeys(internals.EQUINOX_SELECTIONS, slice(1, 3)),
}


def sliced(
    lines: Lines, array: np.ndarray, starts: Sequence[Term], sizes: Sequence[int]
) -> np.ndarray:
    """`dynamic_slice`. A start is moved as far as it must be for the slice to fit."""
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        rows = np.moveaxis(array, axis, -1)
        n_starts = rows.shape[-1] - size + 1
        window = np.empty((*rows.shape[:-1], size), object)
        for *row, offset in np.ndindex(window.shape):
            cases = list(rows[*row, offset : offset + n_starts])
            window[*row, offset] = lines.pick(start, cases)
        array = np.moveaxis(window, -1, axis)
    return array


def gathered(lines: Lines, array: np.ndarray, indices: np.ndarray, options: Any) -> np.ndarray:
    """`gather`: a slice of the array for each row of indices."""
    axes: jax.lax.GatherDimensionNumbers = options["dimension_numbers"]
    sizes = options["slice_sizes"]
    dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    fills = options["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP

    batch = indices.shape[:-1]
    found = np.empty((*batch, *kept), object)
    for place in np.ndindex(batch):
        starts = [number(0, "int32")] * array.ndim
        for axis, start in zip(axes.start_index_map, indices[place], strict=True):
            starts[axis] = start
        paired = zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True)
        for axis, batch_axis in paired:
            starts[axis] = number(place[batch_axis], "int32")

        window = sliced(lines, array, starts, sizes).reshape(kept)
        if fills:
            fits = _fits(lines, starts, np.subtract(array.shape, sizes).tolist())
            fill = number(options["fill_value"], array.flat[0].dtype)
            window = each(partial(lines.select, fits, if_false=fill), window)
        found[*place, ...] = window
    return np.moveaxis(found, range(len(batch), found.ndim), axes.offset_dims)


def _fits(lines: Lines, starts: Sequence[Term], largest: Sequence[int]) -> Term:
    """Whether each start of a slice lies from 0 to the largest that it may be."""
    fits = number(True, "bool")
    for start, limit in zip(starts, largest, strict=True):
        fits = lines.add(f"{{0}} & ({{1}} >= 0) & ({{1}} <= {limit})", "bool", fits, start)
    return fits


def run_by_jax(equation: jex.JaxprEqn, args: list[np.ndarray]) -> list[np.ndarray]:
    """Have JAX run a primitive now, so that its rules need not be written again here.

    If all its arguments are known, so are its results. If it only moves numbers about, each term
    is given a label, and JAX moves the labels.
    """
    name = equation.primitive.name
    positions = range(len(args))
    unknown = {k for k in positions if not all(term.is_known for term in args[k].flat)}
    labelled = positions[_MOVED_ARGUMENTS[name]] if unknown and name in _MOVED_ARGUMENTS else ()
    if equation.effects or not unknown.issubset(labelled):
        raise UntranslatableError(name)

    terms_by_label: list[Term] = []
    given = []
    for position, (arg, variable) in enumerate(zip(args, equation.invars, strict=True)):
        if position in labelled:
            first_label = len(terms_by_label)
            values = np.arange(first_label, first_label + arg.size, dtype="int32")
            terms_by_label += arg.flat
        else:
            aval: Any = variable.aval
            values = np.array([term.value for term in arg.flat], aval.dtype)
        given.append(values.reshape(arg.shape))

    with jax.ensure_compile_time_eval():
        results = equation.primitive.bind(*map(jax.device_put, given), **equation.params)
    if not equation.primitive.multiple_results:
        results = [results]
    if not labelled:
        return [known(values) for values in results]
    return [np.array(terms_by_label, object)[np.asarray(labels)] for labels in results]
