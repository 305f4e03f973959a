"""What the trace of a model's equations tells: whether they are linear, and what divides them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.internals import used_arguments

T = TypeVar("T")


def has_constant_jacobian(slope: Callable[[Array, Any], Array], y: Array, level: Any) -> bool:
    """Whether the Jacobian by the variables is the same at all of them, and at every input."""

    def product(direction: Array, y: Array, level: Any) -> Array:
        return jax.jvp(lambda y: slope(y, level), (y,), (direction,))[1]

    traced = jax.make_jaxpr(product)(y, y, level).jaxpr
    is_used = used_arguments(traced)
    return not any(is_used[1:])


def with_inertia(equations: Callable[..., T], *variables: Any) -> tuple[T, T]:
    """Write the equations ẏ = a / b as M ẏ = f, so that a tiny b has an accurate derivative.

    Such a b is a mass or a time constant, and a is then a balance of forces, of which little but
    rounding is left. The derivative −a / b² would be that rounding, vastly enlarged. So f = a / b
    is given no derivative by b, and M has it instead, with the value 1. Then the derivative is
    −ẏ / b, with the ẏ that an implicit step finds.

    Returns:
        f and M. A result is its own f unless it is a quotient by what no variable changes.
    """
    traced, shapes = jax.make_jaxpr(equations, return_shape=True)(*variables)
    quotients = _constant_quotients(traced.jaxpr)
    operands = [
        quotients.get(result, [result]) if isinstance(result, jex.Var) else [result]
        for result in traced.jaxpr.outvars
    ]
    wanted = traced.jaxpr.replace(outvars=jax.tree.leaves(operands))
    values = jex.jaxpr_as_fun(jex.ClosedJaxpr(wanted, traced.consts))(*jax.tree.leaves(variables))

    slopes = []
    inertias = []
    for numerator, *divisors in jax.tree.unflatten(jax.tree.structure(operands), values):
        divisor = divisors[0] if divisors else 1.0
        fixed = jax.lax.stop_gradient(divisor)
        slopes.append(numerator / fixed)
        inertias.append(jnp.where(jnp.isinf(fixed), 1, divisor / fixed))
    layout = jax.tree.structure(shapes)
    return layout.unflatten(slopes), layout.unflatten(inertias)


def _constant_quotients(jaxpr: jex.Jaxpr) -> dict[jex.Var, list[Any]]:
    """The numerator and divisor of each quotient whose divisor does not depend on the arguments."""
    varying = set(jaxpr.invars)
    quotients = {}
    for step in jaxpr.eqns:
        varies = [isinstance(x, jex.Var) and x in varying for x in step.invars]
        if step.primitive is jex.primitives.div_p and not varies[1]:
            quotients[step.outvars[0]] = list(step.invars)
        if any(varies):
            varying.update(step.outvars)
    return quotients
