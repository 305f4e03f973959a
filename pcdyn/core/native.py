"""Compiling a whole loop to one native function on the CPU.

XLA normally runs a loop body as a list of kernels, at tens of nanoseconds each, which is more
than a small step costs. It emits a single function for calls that carry the attribute
`xla_cpu_small_call`, which it sets itself only on tiny loops. `native` sets it on ours. That
emitter lacks scatter, sort, callbacks and library kernels, so code that uses anything outside a
known list runs the ordinary way, with the same results.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.extend.core as jex
import jax.numpy as jnp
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
    optimization_barrier xla_metadata_value
    """.split()  # noqa: SIM905
)
_REDUCTIONS = {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"}
# XLA hands larger reductions to a library.
LARGEST_REDUCTION = 1024
_INSIDE = ContextVar("inside native", default=False)


def native(function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)`, as one native function where possible. Not differentiable.

    Under `vmap` the members of the batch run in turn, since loops of different lengths would
    otherwise copy all their arrays at every iteration.
    """
    token = _INSIDE.set(jax.default_backend() == "cpu")
    try:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    finally:
        _INSIDE.reset(token)

    operands = [*traced.consts, *jax.tree.leaves(args)]
    filled = [i for i, operand in enumerate(operands) if jnp.size(operand)]

    def ordinary(*given: Any) -> list[Array]:
        values = dict(zip(filled, given, strict=True))
        values = [values[i] if i in values else jnp.zeros_like(x) for i, x in enumerate(operands)]
        constants, leaves = values[: len(traced.consts)], values[len(traced.consts) :]
        return jex.jaxpr_as_fun(jex.ClosedJaxpr(traced.jaxpr, constants))(*leaves)

    def marked(*given: Any) -> list[Array]:
        # JAX 0.10 aborts on a marked call with an argument that it has optimised away. So none is
        # empty, the barrier hides those that are constant, and the inner call uses them all.
        call = _separate(_separate(ordinary), xla_cpu_small_call="true")
        return call(*lax.optimization_barrier(given))

    fused = jax.default_backend() == "cpu" and _is_supported(traced.jaxpr)
    outputs = sequential_vmap(marked if fused else ordinary)(*(operands[i] for i in filled))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def isolated(function: Callable[..., T], *args: Any) -> T:
    """Call `function(*args)`. Inside `native`, XLA neither fuses it with nor sees it beside others.

    Fusion would repeat the work for each consumer. And JAX 0.12 gives up on a native function if
    two independent kernels in it, side by side, each have large arrays among their arguments.
    """
    return _separate(function)(*args) if _INSIDE.get() else function(*args)


def _separate(function: Callable[..., T], **attributes: str) -> Callable[..., T]:
    """`function` as a call that XLA does not inline, with further attributes."""

    def call(*args: Any) -> T:
        # The barrier makes the call the producer of every output, so that only it is marked. The
        # spare output keeps JAX 0.10 from splitting a lone result across threads, which it cannot.
        outputs = jax.jit(lambda *args: lax.optimization_barrier((function(*args), False)))(*args)
        return lax.optimization_barrier(
            set_xla_metadata(outputs, inlineable="false", **attributes)
        )[0]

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
