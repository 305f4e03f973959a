"""The derivative of an equilibrium, which does not depend on the path that led there."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from pcdyn.predictive.clamping import Clamped, States, length, precision


def as_equilibrium(problem: Clamped, states: States) -> States:
    """`states`, which now follow the model and the data in derivatives so as to feel no force."""
    return _equilibrium(problem, jax.lax.stop_gradient(states)) if states else states


@eqx.filter_custom_jvp
def _equilibrium(problem: Clamped, states: States) -> States:
    return states


@_equilibrium.def_jvp
def _follow(primals: tuple[Clamped, States], tangents: tuple[Any, Any]) -> tuple[States, States]:
    problem, states = primals
    flat, unravel = ravel_pytree(states)

    def forces(problem: Clamped, flat: Array) -> Array:
        return ravel_pytree(problem.forces(unravel(flat)))[0]

    _, push = eqx.filter_jvp(lambda problem: forces(problem, flat), (problem,), (tangents[0],))
    push = jnp.zeros_like(flat) if push is None else push
    _, hessian = jax.linearize(lambda flat: -forces(problem, flat), flat)
    return states, unravel(jax.lax.custom_linear_solve(hessian, push, _solve, symmetric=True))


def _solve(hessian: Callable[[Array], Array], push: Array) -> Array:
    """The displacement that balances a push, or NaN where F is too flat to give one."""
    shift, _ = jax.scipy.sparse.linalg.cg(hessian, push, tol=float(precision().eps) ** 0.75)
    return jnp.where(length(hessian(shift) - push) <= 1e-2 * length(push), shift, jnp.nan)
