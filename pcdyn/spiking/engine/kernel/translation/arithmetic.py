"""JAX's primitives that compute, written out number by number. An array is an array of terms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from pcdyn.spiking.engine.kernel.translation.lines import Lines, Term, UntranslatableError, number

_AS_IN_NUMPY = "abs sign floor ceil sqrt cbrt exp exp2 expm1 log log1p sin cos tan sinh cosh tanh"
_INVERSES = "sin cos tan sinh cosh tanh"
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ROUND_AWAY_FROM_ZERO = "np.trunc({0}) + np.sign({0}) * (abs({0} - np.trunc({0})) >= 0.5)"
# XLA's division of integers rounds towards 0, where Python's rounds down.
_QUOTIENT = "np.sign(np.int64({0})) * (abs(np.int64({0})) // abs(np.int64({1})))"
_REMAINDER = "np.sign(np.int64({0})) * (abs(np.int64({0})) % abs(np.int64({1})))"
_INTEGER_DIV = f"select({{1}} == 0, np.int64(-1), np.sign(np.int64({{1}})) * {_QUOTIENT})"
_INTEGER_REM = f"select({{1}} == 0, np.int64({{0}}), {_REMAINDER})"
# The largest float64 that fits in an int64.
_MAX_CONVERTIBLE = 2**63 - 1024

TEMPLATES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    **{name: f"np.{name}({{0}})" for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": f"np.arc{name}({{0}})" for name in _INVERSES.split()},
    "neg": "-{0}",
    "not": "~{0}",
    "square": "{0} * {0}",
    "one_minus_square": "(1 - {0}) * (1 + {0})",  # JAX 0.12's derivative of tanh.
    "max": "np.maximum({0}, {1})",
    "min": "np.minimum({0}, {1})",
    "clamp": "np.minimum(np.maximum({1}, {0}), {2})",
    "rsqrt": "1 / np.sqrt({0})",
    "logistic": "1 / (1 + np.exp(-{0}))",
    "erf": "math.erf({0})",
    "erfc": "math.erfc({0})",
    "atan2": "np.arctan2({0}, {1})",
    "is_finite": "np.isfinite({0})",
    # The total order of `searchsorted`, in which NaN comes last.
    "lt_to": "({0} < {1}) | (({1} != {1}) & ({0} == {0}))",
    "le_to": "({0} <= {1}) | ({1} != {1})",
    ("div", "f"): "{0} / {1}",
    ("div", "i"): _INTEGER_DIV,
    ("div", "u"): _INTEGER_DIV,
    ("rem", "f"): "np.fmod({0}, {1})",
    ("rem", "i"): _INTEGER_REM,
    ("rem", "u"): _INTEGER_REM,
    ("pow", "f"): "np.power({0}, {1})",
    # XLA gives 0 for a shift beyond the width, where the processor would wrap the distance.
    ("shift_right_logical", "u"): "({0} >> ({1} & 63)) * ({1} < 64)",
}
"""An expression for each primitive, or for a primitive and the kind of its first argument."""

REDUCTIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or")}
REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}


def each(function: Callable[..., Term], *args: np.ndarray) -> np.ndarray:
    """Apply a function of terms to arrays of them, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(args), 1)(*args), object)


def scalar_function(
    lines: Lines, name: str, options: Any, given: np.dtype, wanted: np.dtype
) -> Callable[..., Term] | None:
    """A primitive as a function of terms, or None if it is not elementwise.

    `given` is the type of its first argument, and `wanted` that of its result.
    """
    if name == "select_n":
        return lambda index, *cases: lines.pick(index, cases)
    if name == "integer_pow":
        return partial(_power, lines, options["y"])
    if name == "convert_element_type":
        return partial(converted, lines, wanted)
    if name == "mul":
        return partial(_product, lines, wanted)
    template = TEMPLATES.get(name) or TEMPLATES.get((name, given.kind))
    if name == "round":
        is_even = options["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
        template = "np.rint({0})" if is_even else _ROUND_AWAY_FROM_ZERO
    return None if template is None else partial(lines.add, template, wanted)


def converted(lines: Lines, dtype: np.dtype, x: Term) -> Term:
    """A term in another type."""
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return lines.add("({0} != 0)", dtype, x)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        # Out of range, XLA takes the nearest integer, and for NaN it takes 0.
        low = np.iinfo(dtype).min
        high = min(np.iinfo(dtype).max, _MAX_CONVERTIBLE)
        clipped = f"min(max(np.float64({{0}}), {low}.0), {high}.0)"
        return lines.add(f"select({{0}} == {{0}}, {clipped}, 0.0)", dtype, x)
    if x.is_known:  # NumPy's constructors refuse what is out of range, where a cast wraps.
        return number(x.value.astype(dtype), dtype)
    return lines.add("({0})", dtype, x)


def _product(lines: Lines, dtype: np.dtype, a: Term, b: Term) -> Term:
    """A product in the type of its result, which its factors need not have."""
    template = TEMPLATES["and" if dtype.kind == "b" else "mul"]
    return lines.add(template, dtype, converted(lines, dtype, a), converted(lines, dtype, b))


def _power(lines: Lines, exponent: int, x: Term) -> Term:
    """A whole power, by repeated squaring."""
    one = number(1, x.dtype)
    if exponent < 0:
        return lines.add("{0} / {1}", x.dtype, one, _power(lines, -exponent, x))
    if exponent < 2:
        return x if exponent else one
    even = _power(lines, exponent // 2, _product(lines, x.dtype, x, x))
    return _product(lines, x.dtype, x, even) if exponent % 2 else even


def reduced(lines: Lines, name: str, values: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """An array, joined along some axes by the primitive of this name."""
    if not values.size:
        raise UntranslatableError("an empty array")
    join = np.frompyfunc(partial(lines.add, TEMPLATES[name], values.flat[0].dtype), 2, 1)
    for axis in sorted(axes, reverse=True):
        values = np.asarray(join.reduce(values, axis), object)
    return values


def extreme_index(
    lines: Lines, name: str, values: np.ndarray, axis: int, dtype: np.dtype
) -> np.ndarray:
    """`argmax` or `argmin`. The first of equal entries wins, and NaN beats any number."""
    symbol = ">" if name == "argmax" else "<"
    # Only NaN differs from itself.
    beats = f"({{0}} {symbol} {{1}}) | (({{0}} != {{0}}) & ({{1}} == {{1}}))"
    rows = np.moveaxis(values, axis, -1)
    found = np.empty(rows.shape[:-1], object)
    for place in np.ndindex(found.shape):
        best, *others = rows[place]
        index = number(0, dtype)
        for position, entry in enumerate(others, 1):
            is_better = lines.add(beats, "bool", entry, best)
            best = lines.select(is_better, entry, best)
            index = lines.select(is_better, number(position, dtype), index)
        found[place] = index
    return found


def contracted(
    lines: Lines, left: np.ndarray, right: np.ndarray, axes: Any, dtype: np.dtype
) -> np.ndarray:
    """`dot_general`. `axes` has the contracted axes of both sides, and then their batch axes."""
    (left_summed, right_summed), (left_batch, right_batch) = axes
    shared = len(left_summed) + len(left_batch)
    left = np.moveaxis(left, (*left_summed, *left_batch), range(shared))
    right = np.moveaxis(right, (*right_summed, *right_batch), range(shared))

    # Both become [summed, batch, the left's own axes, the right's own axes].
    left_own = tuple(range(shared, left.ndim))
    left = left.reshape(left.shape + (1,) * (right.ndim - shared))
    right = np.expand_dims(right, left_own)
    products = each(partial(_product, lines, dtype), left, right)
    return reduced(lines, "or" if dtype.kind == "b" else "add", products, range(len(left_summed)))
