"""What the trace of a model's equations tells: whether they are linear, and what divides them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.internals import used_arguments

T = TypeVar("T")


class Quotient(NamedTuple):
    """A result of the equations as a quotient, in a trace or as arrays. The divisor may be None."""

    numerator: Any
    divisor: Any

    @property
    def value(self) -> Array:
        """The result itself."""
        return self.numerator if self.divisor is None else self.numerator / self.divisor


def has_constant_jacobian(slope: Callable[[Array, Any], Array], y: Array, level: Any) -> bool:
    """Whether the Jacobian by the variables is the same at all of them, and at every input.

    It is if the trace of a product with the Jacobian reads neither.
    """

    def jacobian_product(direction: Array, y: Array, level: Any) -> Array:
        _, product = jax.jvp(lambda y: slope(y, level), (y,), (direction,))
        return product

    traced = jax.make_jaxpr(jacobian_product)(y, y, level)
    _, *uses_y_or_level = used_arguments(traced.jaxpr)
    return not any(uses_y_or_level)


def with_inertia(equations: Callable[..., T], *variables: Any) -> tuple[T, T]:
    """Write the equations ẏ = a / b as M ẏ = f, so that a tiny b has an accurate derivative.

    Such a b is a mass or a time constant, and a is then a balance of forces, of which little but
    rounding is left. The derivative −a / b² would be that rounding, vastly enlarged. So f = a / b
    is given no derivative by b, and M has it instead, with the value 1. Then the derivative is
    −ẏ / b, with the ẏ that an implicit step finds.

    Returns:
        f and M. A result is its own f unless it is a quotient by what no variable changes.
    """
    quotients, layout = as_quotients(equations, variables)
    slopes = []
    inertias = []
    for numerator, divisor in quotients:
        if divisor is None:
            divisor = 1.0
        constant_divisor = jax.lax.stop_gradient(divisor)
        slopes.append(numerator / constant_divisor)
        # An infinite divisor holds its variable still, and over itself would be NaN.
        inertias.append(jnp.where(jnp.isinf(constant_divisor), 1, divisor / constant_divisor))
    return layout.unflatten(slopes), layout.unflatten(inertias)


def as_quotients(
    equations: Callable[..., Any], variables: tuple[Any, ...]
) -> tuple[list[Quotient], Any]:
    """Each result of the equations before its last division, and the structure of their tree."""
    traced, shapes = jax.make_jaxpr(equations, return_shape=True)(*variables)
    by_result = _quotients_by_constants(traced.jaxpr)

    def as_quotient(result: Any) -> Quotient:
        if isinstance(result, jex.Var) and result in by_result:  # A literal cannot be looked up.
            return by_result[result]
        return Quotient(result, divisor=None)

    # Evaluate the same trace, with the operands of those divisions as its results.
    operands, structure = jax.tree.flatten([as_quotient(x) for x in traced.jaxpr.outvars])
    undivided = jex.ClosedJaxpr(traced.jaxpr.replace(outvars=operands), traced.consts)
    values = jex.jaxpr_as_fun(undivided)(*jax.tree.leaves(variables))
    return jax.tree.unflatten(structure, values), jax.tree.structure(shapes)


def _quotients_by_constants(jaxpr: jex.Jaxpr) -> dict[jex.Var, Quotient]:
    """Each division whose divisor does not depend on the trace's arguments, by its result."""
    varying = set(jaxpr.invars)

    def varies(operand: Any) -> bool:
        return isinstance(operand, jex.Var) and operand in varying

    quotients = {}
    for equation in jaxpr.eqns:
        if equation.primitive is jex.primitives.div_p:
            numerator, divisor = equation.invars
            if not varies(divisor):
                quotients[equation.outvars[0]] = Quotient(numerator, divisor)
        if any(varies(operand) for operand in equation.invars):
            varying.update(equation.outvars)
    return quotients
