"""Whether a traced function is affine in its arguments, as its operations show."""

import enum
from collections.abc import Sequence
from typing import Any

import jax.extend.core as jex

from pcdyn.core.internals import CALL_PRIMITIVES, IDENTITY_PRIMITIVES, called_jaxpr


class Degree(enum.IntEnum):
    """How a value depends on the arguments."""

    CONSTANT = 0
    AFFINE = 1
    NONLINEAR = 2


# These are linear in all their operands together.
_LINEAR = IDENTITY_PRIMITIVES | {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "reduce_window_sum"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile"),
    *("concatenate", "stack", "unstack", "split", "slice", "pad"),
    *("convert_element_type", "real", "imag", "conj", "complex", "fft"),
    # An index or a condition cannot be affine, since it is no float.
    *("gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add", "select_n"),
}
# These are linear in each operand while the other is constant.
_BILINEAR = frozenset({"mul", "dot_general", "conv_general_dilated"})


def is_affine(jaxpr: jex.Jaxpr) -> bool:
    """Whether all results are affine in the arguments. An unknown operation counts as nonlinear."""
    degrees = _result_degrees(jaxpr, [Degree.AFFINE] * len(jaxpr.invars))
    return Degree.NONLINEAR not in degrees


def pruned(traced: jex.ClosedJaxpr) -> jex.ClosedJaxpr:
    """The trace without the operations that no result needs, so that it transforms faster."""
    needed = {x for x in traced.jaxpr.outvars if isinstance(x, jex.Var)}
    kept = []
    for equation in reversed(traced.jaxpr.eqns):
        if needed.intersection(equation.outvars):
            kept.append(equation)
            needed.update(x for x in equation.invars if isinstance(x, jex.Var))
    return jex.ClosedJaxpr(traced.jaxpr.replace(eqns=kept[::-1]), traced.consts)


def _result_degrees(jaxpr: jex.Jaxpr, arguments: Sequence[Degree]) -> list[Degree]:
    known = dict(zip(jaxpr.invars, arguments, strict=True))

    def degree_of(operand: Any) -> Degree:
        is_literal = isinstance(operand, jex.Literal)  # A literal cannot be looked up.
        return Degree.CONSTANT if is_literal else known.get(operand, Degree.CONSTANT)

    for equation in jaxpr.eqns:
        operands = [degree_of(operand) for operand in equation.invars]
        if not any(operands):
            continue
        if equation.primitive.name in CALL_PRIMITIVES:
            called = called_jaxpr(equation)
            results = _result_degrees(getattr(called, "jaxpr", called), operands)
        else:
            results = [_degree(equation, operands)] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return [degree_of(result) for result in jaxpr.outvars]


def _degree(equation: jex.JaxprEqn, operands: Sequence[Degree]) -> Degree:
    """That of an operation's results, if some operand is not constant."""
    name = equation.primitive.name
    result_type: Any = equation.outvars[0].aval if equation.outvars else None
    if result_type is None or result_type.dtype.kind not in "fc":
        return Degree.NONLINEAR

    if name in _LINEAR:
        return max(operands)
    if name in _BILINEAR:
        return Degree(min(sum(operands), Degree.NONLINEAR))
    if name == "div" and operands[1] is Degree.CONSTANT:
        return operands[0]
    # The gradient of a square has the first power, and its second derivative has the zeroth.
    if name == "integer_pow" and equation.params["y"] in (0, 1):
        return operands[0] if equation.params["y"] else Degree.CONSTANT
    return Degree.NONLINEAR
