"""Compiling a whole loop to one native function on the CPU.

XLA normally runs a loop body as a list of kernels, at tens of nanoseconds each, which is more
than a small step costs. It emits a single function for calls that carry the attribute
`xla_cpu_small_call`, which it sets itself only on tiny loops. `native` sets it on ours. That
emitter lacks scatter, sort, callbacks and library kernels, so code that uses anything outside a
known list runs the ordinary way, with the same results.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.extend.core as jex
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

T = TypeVar("T")

_SUPPORTED = frozenset(
    """
    abs add add_any and atan2 bitcast_convert_type broadcast_in_dim call_hi_primitive ceil clamp clz
    concatenate cond convert_element_type copy cos custom_jvp_call custom_vmap_call div
    dynamic_slice dynamic_update_slice eq erf exp exp2 expm1 floor gather ge gt integer_pow iota
    is_finite jit le le_to log log1p logistic lt lt_to max min mul ne neg nextafter not or pad
    population_count pow rem remat2 reshape round rsqrt scan select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin slice split sqrt square squeeze stack
    stop_gradient sub tanh transpose unstack while xor
    """.split()  # noqa: SIM905
)
_REDUCTIONS = {"dot_general", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"}
# XLA hands larger reductions to a library.
LARGEST_REDUCTION = 1024


def native(function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)`, as one native function where possible. Not differentiable.

    Under `vmap` the members of the batch run in turn, since loops of different lengths would
    otherwise copy all their arrays at every iteration.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)

    def ordinary(constants: list[Any], leaves: list[Any]) -> list[Array]:
        return jex.jaxpr_as_fun(jex.ClosedJaxpr(traced.jaxpr, constants))(*leaves)

    # XLA aborts on a marked call with an argument that it has optimised away. The inner call uses
    # every argument.
    marked = _separate(_separate(ordinary), xla_cpu_small_call="true")

    @sequential_vmap
    def call(*operands: Any) -> list[Array]:
        if _is_supported(traced.jaxpr):
            return lax.platform_dependent(*operands, cpu=marked, default=ordinary)
        return ordinary(*operands)

    outputs = call(list(traced.consts), jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _separate(function: Callable[..., T], **attributes: str) -> Callable[..., T]:
    """`function` as a call that XLA does not inline, with further attributes."""

    def call(*args: Any) -> T:
        # The barrier makes the call the producer of every output, so that only it is marked.
        outputs = jax.jit(lambda *args: lax.optimization_barrier(function(*args)))(*args)
        return set_xla_metadata(outputs, inlineable="false", **attributes)

    return call


def is_native(function: Callable[..., Any], *args: Any) -> bool:
    """Whether `native` can make one function of this call."""
    return _is_supported(jax.make_jaxpr(function)(*args).jaxpr)


def _is_supported(jaxpr: jex.Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _REDUCTIONS:
            if any(x.aval.size > LARGEST_REDUCTION for x in equation.invars):  # pyright: ignore[reportAttributeAccessIssue]
                return False
        elif name not in _SUPPORTED:
            return False
        if not all(map(_is_supported, jex.jaxprs_in_params(equation.params))):
            return False
    return True
