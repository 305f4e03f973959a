"""Everything that pcdyn needs of JAX and equinox beyond what they promise to keep.

No other module names such a thing. Each has a test in tests/core/test_internals.py, so a release
that moves one fails there, with the name of what moved.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.core
import jax.extend.core as jex
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr

# The names of primitives that `jax.lax` does not show.

CALL_PRIMITIVES = frozenset(
    {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
)
"""These call the function that `called_jaxpr` gives."""

IDENTITY_PRIMITIVES = frozenset({"copy", "name", "nonbatchable"})
"""These return their arguments. The last is equinox's."""

HIGH_LEVEL_PRIMITIVE = "call_hi_primitive"
"""From JAX 0.12 on, this stands for a whole function such as `searchsorted`. See `expanded`."""

AXIS_LENGTH_PRIMITIVE = "dim_as_value"
"""This gives the length of an axis whose length is symbolic."""

EQUINOX_SELECTIONS = frozenset({"maybe_set", "select_if_vmap"})
"""diffrax's Runge-Kutta steps use these. Each takes entries of its second and third arguments."""


def is_tracer(value: object) -> bool:
    """Whether this stands for an array inside a JAX transformation."""
    return isinstance(value, jax.core.Tracer)


def is_forward_mode_refusal(error: TypeError) -> bool:
    """Whether JAX refused to take a forward derivative of a reverse-mode rule.

    That error has no class of its own, so only its text tells.
    """
    return "forward-mode autodiff" in str(error)


def used_arguments(jaxpr: jex.Jaxpr, result: int | None = None) -> list[bool]:
    """For each argument of a traced function, whether this result depends on it, or else any."""
    is_wanted = [result in (None, number) for number in range(len(jaxpr.outvars))]
    _, is_used = dce_jaxpr(jaxpr, is_wanted)
    return is_used


def called_jaxpr(equation: jex.JaxprEqn) -> Any:
    """The function that one of `CALL_PRIMITIVES` calls."""
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def expanded(equation: jex.JaxprEqn) -> jex.ClosedJaxpr:
    """A use of `HIGH_LEVEL_PRIMITIVE`, in terms of ordinary primitives."""
    primitive: Any = equation.primitive
    types: list[Any] = [argument.aval for argument in equation.invars]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    return jax.make_jaxpr(partial(primitive.to_lojax, **equation.params))(*shapes)


def new_primitive(
    name: str,
    *,
    evaluate: Callable[..., Any],
    result_shapes: Callable[..., Any],
    batch: Callable[..., Any],
    jvp: Callable[..., Any],
    transpose: Callable[..., Any],
) -> jex.Primitive:
    """An operation that gives a list of arrays, with its own rule for each transformation.

    JAX's guide to primitives describes the rules. Each also gets the keywords of the call.

    Args:
        name: Its name in a trace.
        evaluate: From the arguments to the results, in ordinary JAX.
        result_shapes: From the arguments' shapes to those of the results.
        batch: From the arguments and their batch axes to the results and theirs.
        jvp: From the arguments and their tangents to the results and theirs.
        transpose: From the results' cotangents and the arguments to the arguments' cotangents.
    """

    def result_types(*arguments: Any, **keywords: Any) -> list[Any]:
        shapes = result_shapes(*arguments, **keywords)
        return [jax.core.ShapedArray(x.shape, x.dtype) for x in shapes]

    primitive = jex.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    return primitive


def is_symbolic_zero(derivative: object) -> bool:
    """In a rule of a primitive: whether a tangent or a cotangent is known to be 0."""
    return isinstance(derivative, ad.Zero)


def linear_argument_type(argument: Any) -> Any:
    """In a transpose rule: an argument's shape and type if its cotangent is wanted, or None."""
    return argument.aval if ad.is_undefined_primal(argument) else None
