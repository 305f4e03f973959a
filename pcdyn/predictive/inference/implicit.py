"""The derivative of an equilibrium, by the implicit function theorem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.core.continuous.equilibrium import as_root
from pcdyn.predictive.inference.clamping import ClampedHierarchy, States
from pcdyn.predictive.inference.vectors import float_info, norm

# A solve that leaves more than this share of its force unbalanced has met a flat direction of F.
_MAX_IMBALANCE = 1e-2


def as_equilibrium(
    problem: ClampedHierarchy, states: States, pinned: dict[str, Array] | None
) -> States:
    """The same states, which in derivatives move so as to keep the net forces at 0.

    Args:
        problem: The clamped hierarchy.
        states: Where it has come to rest. The path that led there plays no part.
        pinned: True for the units that a kink holds at 0. A small change leaves them there.
    """
    if pinned is None:
        return as_root(problem.net_forces, states, _solve_stiffness)

    def net_forces(states: States) -> States:
        # A spring of its own holds each pinned unit, which keeps the stiffness symmetric.
        as_others_see = {name: jnp.where(pinned[name], 0, u) for name, u in states.items()}
        forces = problem.net_forces(as_others_see)
        return {name: jnp.where(pinned[name], -u, forces[name]) for name, u in states.items()}

    return as_root(net_forces, states, _solve_stiffness)


def _solve_stiffness(force_change: Callable[[Array], Array], target: Array) -> Array:
    """The displacement that changes the force by `target`, or NaN if F is too flat to give one."""
    # Conjugate gradients need a positive definite map. That is the Hessian, minus `force_change`.
    tolerance = float(float_info().eps) ** 0.75
    displacement, _ = jax.scipy.sparse.linalg.cg(lambda x: -force_change(x), -target, tol=tolerance)

    imbalance = norm(force_change(displacement) - target)
    return jnp.where(imbalance <= _MAX_IMBALANCE * norm(target), displacement, jnp.nan)
