"""From a function that JAX traced on scalars to lines of Python that Numba compiles.

Arrays of a few numbers become that many scalars, and loops of a known length are unrolled.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.extend.core as jex
import numpy as np

from pcdyn.core import internals
from pcdyn.spiking.engine.kernel.translation import arithmetic, indexing
from pcdyn.spiking.engine.kernel.translation.arithmetic import each
from pcdyn.spiking.engine.kernel.translation.lines import (
    MAX_ENTRIES,
    MAX_LINES,
    Lines,
    Term,
    UntranslatableError,
    known,
)

_IDENTITIES = {"stop_gradient", "optimization_barrier", *internals.IDENTITY_PRIMITIVES}


def translate(
    lines: Lines, function: Any, args: Sequence[np.ndarray], consts: Any = None
) -> list[np.ndarray]:
    """Add a jaxpr to the lines, and give an array of terms for each of its results.

    Args:
        lines: The lines so far.
        function: A jaxpr, or a closed one.
        args: An array of terms for each of its arguments.
        consts: The same for its constants. By default they are the closed jaxpr's own numbers.
    """
    jaxpr = getattr(function, "jaxpr", function)
    if consts is None:
        consts = map(known, getattr(function, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(x: Any) -> np.ndarray:
        aval: Any = x.aval
        return known(np.asarray(x.val, aval.dtype)) if isinstance(x, jex.Literal) else values[x]

    for equation in jaxpr.eqns:
        results = _equation(lines, equation, list(map(read, equation.invars)))
        for variable, result in zip(equation.outvars, results, strict=True):
            values[variable] = np.asarray(result, object)
    return list(map(read, jaxpr.outvars))


def _equation(lines: Lines, equation: jex.JaxprEqn, args: list[np.ndarray]) -> Sequence[Any]:
    """The results of one operation of a jaxpr."""
    name = equation.primitive.name
    options = equation.params
    if name in _IDENTITIES:
        return args
    if name in internals.CALL_PRIMITIVES:
        return translate(lines, internals.called_jaxpr(equation), args)
    if name == internals.HIGH_LEVEL_PRIMITIVE:
        return translate(lines, internals.expanded(equation), args)
    if name == "while":
        return _unrolled_while(lines, options, args)
    if name == "scan":
        return _unrolled_scan(lines, equation, args)
    if name == "cond":
        return _all_branches(lines, options["branches"], args)
    if not equation.outvars:  # It exists for its effect, such as printing.
        raise UntranslatableError(name)

    result_type: Any = equation.outvars[0].aval
    if math.prod(result_type.shape) > MAX_ENTRIES:
        raise UntranslatableError("a large array")
    result = _one_result(lines, name, options, args, result_type)
    return indexing.run_by_jax(equation, args) if result is None else [result]


def _one_result(
    lines: Lines, name: str, options: Any, args: list[np.ndarray], result_type: Any
) -> np.ndarray | None:
    """The result of a primitive that pcdyn writes out itself, or None for any other."""
    if name == "squeeze" or (name == "reshape" and options.get("dimensions") is None):
        return args[0].reshape(result_type.shape)
    if name == "broadcast_in_dim":
        new_axes = tuple(set(range(len(result_type.shape))) - set(options["broadcast_dimensions"]))
        return np.broadcast_to(np.expand_dims(args[0], new_axes), result_type.shape)
    if name == "dynamic_slice":
        starts = [start.item() for start in args[1:]]
        return indexing.sliced(lines, args[0], starts, options["slice_sizes"])
    if name == "gather":
        return indexing.gathered(lines, args[0], args[1], options)
    if name in arithmetic.REDUCTIONS:
        return arithmetic.reduced(lines, arithmetic.REDUCTIONS[name], args[0], options["axes"])
    if name in ("argmax", "argmin"):
        return arithmetic.extreme_index(lines, name, args[0], options["axes"][0], result_type.dtype)
    if name == "dot_general":
        axes = options["dimension_numbers"]
        return arithmetic.contracted(lines, args[0], args[1], axes, result_type.dtype)
    if not args or not args[0].size:
        return None
    function = arithmetic.scalar_function(
        lines, name, options, args[0].flat[0].dtype, result_type.dtype
    )
    return None if function is None else each(function, *args)


def _all_branches(lines: Lines, branches: Any, args: list[np.ndarray]) -> list[np.ndarray]:
    """`cond`. Every branch is computed, and each result is then picked from them."""
    index, *operands = args

    def pick(*cases: Term) -> Term:
        return lines.pick(index.item(), cases)

    by_branch = [translate(lines, branch, operands) for branch in branches]
    return [each(pick, *cases) for cases in zip(*by_branch, strict=True)]


def _unrolled_while(lines: Lines, options: Any, args: list[np.ndarray]) -> list[np.ndarray]:
    """`while`, written out turn by turn, which needs its condition to be known at each."""
    n_condition_constants = options["cond_nconsts"]
    n_constants = n_condition_constants + options["body_nconsts"]
    condition_constants = args[:n_condition_constants]
    body_constants = args[n_condition_constants:n_constants]
    carry = args[n_constants:]
    for _ in range(MAX_LINES):
        (goes_on,) = translate(lines, options["cond_jaxpr"], condition_constants + carry)
        if not all(x.is_known for x in goes_on.flat) or goes_on.size > 1:
            break
        if not goes_on.item().value:
            return carry
        carry = translate(lines, options["body_jaxpr"], body_constants + carry)
    raise UntranslatableError("a loop of unknown length")


def _unrolled_scan(
    lines: Lines, equation: jex.JaxprEqn, args: list[np.ndarray]
) -> list[np.ndarray]:
    """`scan`, written out turn by turn."""
    body = equation.params["jaxpr"]
    length = equation.params["length"]
    if length > MAX_LINES:
        raise UntranslatableError("a long loop")

    # The arguments are constants, the carry and sequences, and the results are the carry and
    # sequences. A sequence is known by its extra axis, since JAX's versions count them differently.
    outputs: list[Any] = [x.aval for x in equation.outvars]
    n_carried = sum(x.ndim == y.ndim for x, y in zip(outputs, body.out_avals, strict=True))
    first_sequence = sum(x.ndim == y.ndim for x, y in zip(args, body.in_avals, strict=True))
    constants = args[: first_sequence - n_carried]
    carry = args[first_sequence - n_carried : first_sequence]
    stacks = [np.empty(x.shape, object) for x in outputs[n_carried:]]

    turns = range(length)
    for turn in reversed(turns) if equation.params["reverse"] else turns:
        items = [sequence[turn, ...] for sequence in args[first_sequence:]]
        results = translate(lines, body, constants + carry + items)
        carry = results[:n_carried]
        for stack, result in zip(stacks, results[n_carried:], strict=True):
            stack[turn, ...] = result
    return carry + stacks
