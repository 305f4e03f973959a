"""From a function that JAX traced on scalars to lines of Python that Numba compiles.

Arrays of a few numbers become that many scalars, and loops of a known length are unrolled.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np

from pcdyn.spiking.engine import arithmetic, indexing
from pcdyn.spiking.engine.arithmetic import each
from pcdyn.spiking.engine.lines import MAX_ENTRIES, MAX_LINES, Lines, UntranslatableError, known

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_IDENTITIES = {"copy", "copy_p", "stop_gradient", "name", "optimization_barrier", "nonbatchable"}


def translate(
    lines: Lines, function: Any, args: Sequence[np.ndarray], consts: Any = None
) -> list[np.ndarray]:
    """Add a jaxpr to the lines, given an array of terms for each argument. Gives its results."""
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
    name = equation.primitive.name
    options = equation.params
    if name in _IDENTITIES:
        return args
    if name in _CALLS:
        return translate(lines, options.get("jaxpr") or options["call_jaxpr"], args)
    if name == "call_hi_primitive":
        return translate(lines, _expanded(equation), args)
    if name == "while":
        return _unrolled_while(lines, options, args)
    if name == "scan":
        return _unrolled_scan(lines, equation, args)
    if name == "cond":
        # Every branch is computed, and each result is then picked from them.
        branches = [translate(lines, branch, args[1:]) for branch in options["branches"]]
        index = args[0].item()
        results = zip(*branches, strict=True)
        return [each(lambda *cases: lines.pick(index, cases), *result) for result in results]
    if not equation.outvars:
        raise UntranslatableError(name)

    made: Any = equation.outvars[0].aval
    if math.prod(made.shape) > MAX_ENTRIES:
        raise UntranslatableError("a large array")
    result = _one_result(lines, name, options, args, made)
    return indexing.run_by_jax(equation, args) if result is None else [result]


def _one_result(
    lines: Lines, name: str, options: Any, args: list[np.ndarray], made: Any
) -> np.ndarray | None:
    """The result of a primitive that is written out here, or None. `made` is its shape and type."""
    if name == "squeeze" or (name == "reshape" and options.get("dimensions") is None):
        return args[0].reshape(made.shape)
    if name == "broadcast_in_dim":
        new_axes = tuple(set(range(len(made.shape))) - set(options["broadcast_dimensions"]))
        return np.broadcast_to(np.expand_dims(args[0], new_axes), made.shape)
    if name == "dynamic_slice":
        starts = [start.item() for start in args[1:]]
        return indexing.sliced(lines, args[0], starts, options["slice_sizes"])
    if name == "gather":
        return indexing.gathered(lines, args[0], args[1], options)
    if name in arithmetic.REDUCTIONS:
        return arithmetic.reduced(lines, arithmetic.REDUCTIONS[name], args[0], options["axes"])
    if name in ("argmax", "argmin"):
        return arithmetic.extreme_index(lines, name, args[0], options["axes"][0], made.dtype)
    if name == "dot_general":
        axes = options["dimension_numbers"]
        return arithmetic.contracted(lines, args[0], args[1], axes, made.dtype)
    if not args or not args[0].size:
        return None
    function = arithmetic.scalar_function(lines, name, options, args[0].flat[0].dtype, made.dtype)
    return None if function is None else each(function, *args)


def _expanded(equation: jex.JaxprEqn) -> jex.ClosedJaxpr:
    """A high-level primitive, as JAX 0.12 has for `searchsorted`, in terms of ordinary ones."""
    primitive: Any = equation.primitive
    avals: list[Any] = [x.aval for x in equation.invars]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
    return jax.make_jaxpr(partial(primitive.to_lojax, **equation.params))(*shapes)


def _unrolled_while(lines: Lines, options: Any, args: list[np.ndarray]) -> list[np.ndarray]:
    n_test = options["cond_nconsts"]
    n_fixed = n_test + options["body_nconsts"]
    carry = args[n_fixed:]
    for _ in range(MAX_LINES):
        (goes_on,) = translate(lines, options["cond_jaxpr"], args[:n_test] + carry)
        if not all(x.is_known for x in goes_on.flat) or goes_on.size > 1:
            break
        if not goes_on.item().value:
            return carry
        carry = translate(lines, options["body_jaxpr"], args[n_test:n_fixed] + carry)
    raise UntranslatableError("a loop of unknown length")


def _unrolled_scan(
    lines: Lines, equation: jex.JaxprEqn, args: list[np.ndarray]
) -> list[np.ndarray]:
    body = equation.params["jaxpr"]
    length = equation.params["length"]
    if length > MAX_LINES:
        raise UntranslatableError("a long loop")

    # The arguments are constants, the carry and sequences, and the results are the carry and
    # sequences. A sequence is known by its extra axis, since JAX's versions count them differently.
    outputs: list[Any] = [x.aval for x in equation.outvars]
    n_carried = sum(x.ndim == y.ndim for x, y in zip(outputs, body.out_avals, strict=True))
    n_plain = sum(x.ndim == y.ndim for x, y in zip(args, body.in_avals, strict=True))
    constants = args[: n_plain - n_carried]
    carry = args[n_plain - n_carried : n_plain]
    stacks = [np.empty(x.shape, object) for x in outputs[n_carried:]]

    turns = range(length)
    for turn in reversed(turns) if equation.params["reverse"] else turns:
        items = [sequence[turn, ...] for sequence in args[n_plain:]]
        results = translate(lines, body, constants + carry + items)
        carry = results[:n_carried]
        for stack, result in zip(stacks, results[n_carried:], strict=True):
            stack[turn, ...] = result
    return carry + stacks
