# pyright: reportIncompatibleMethodOverride=false
"""Which of diffrax's solvers suit a model, and the terms that each takes."""

from collections.abc import Callable
from typing import Any, ClassVar, get_args, get_origin

import diffrax
import equinox as eqx
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, Bool

from pcdyn.core.continuous.flat import Flat, Scalar, Vector, ravel
from pcdyn.core.continuous.wrappers import StepContext, StepResult, innermost
from pcdyn.core.errors import InputError
from pcdyn.core.model import AbstractDampedModel

Slope = Callable[[Any, Vector, StepContext], Vector]
"""A vector field as diffrax calls it: with the time, the variables and its `args`."""


def check_solver(solver: Any, model: Any, is_noisy: bool = False) -> None:
    """Refuse a solver that would fail, or give a wrong answer."""
    if not isinstance(solver, diffrax.AbstractSolver):
        raise InputError(f"solver must be a diffrax solver, like diffrax.Heun(), not {solver!r}.")
    objection = _objection(solver, model, is_noisy)
    if objection is not None:
        raise InputError(
            f"{type(solver).__name__} {objection}. Leave out solver, or use one like "
            "diffrax.Heun()."
        )


def _objection(solver: diffrax.AbstractSolver, model: Any, is_noisy: bool) -> str | None:
    """Why a solver does not suit a model, as the rest of a sentence. None if it does."""
    if isinstance(solver, diffrax.LeapfrogMidpoint | diffrax.ReversibleHeun):
        return "has a second solution that grows wherever the true one decays"
    if isinstance(solver, diffrax.AbstractFosterLangevinSRK):
        return "is for noise at one temperature under a constant input"

    if is_noisy:
        for_noise = diffrax.AbstractItoSolver | diffrax.AbstractStratonovichSolver
        return None if issubclass(type(solver), for_noise) else "is not for equations with noise"

    if isinstance(solver, diffrax.SemiImplicitEuler):
        if type(solver) is diffrax.SemiImplicitEuler and isinstance(model, AbstractDampedModel):
            return None
        return "needs the positions and velocities of a Hierarchy, and a fixed step"

    # A second term is the implicit part for a Runge-Kutta solver, and noise for any other.
    if _count_terms(solver) == 1 or isinstance(solver, diffrax.AbstractRungeKutta):
        return None
    return "is for equations with noise"


def with_terms(
    solver: diffrax.AbstractSolver, model: Any, flat: Flat, slope: Slope
) -> tuple[diffrax.AbstractSolver, diffrax.AbstractTerm]:
    """A solver that takes one vector of variables, and the model's terms for it.

    An implicit-explicit (IMEX) solver treats a damped model's friction implicitly, and its forces
    explicitly. It treats all of any other model implicitly.
    """
    if isinstance(solver, diffrax.SemiImplicitEuler) and isinstance(model, AbstractDampedModel):
        is_position = ravel(model.positions()) > 0
        return _VelocitiesFirst(solver, is_position), diffrax.ODETerm(slope)
    if _count_terms(solver) == 1:
        return solver, diffrax.ODETerm(slope)

    def implicit_part(t: Any, y: Vector, context: StepContext) -> Vector:
        if isinstance(model, AbstractDampedModel):
            return ravel(model.coasting(flat.unravel(context.variables(y))))
        return slope(t, y, context)

    def explicit_part(t: Any, y: Vector, context: StepContext) -> Vector:
        return slope(t, y, context) - implicit_part(t, y, context)

    return solver, diffrax.MultiTerm(diffrax.ODETerm(explicit_part), diffrax.ODETerm(implicit_part))


def with_root_finder(
    solver: diffrax.AbstractSolver, root_finder: optx.AbstractRootFinder
) -> diffrax.AbstractSolver:
    """An implicit solver with this root finder, unless the user has chosen one.

    It is for fixed steps, since diffrax's default gives up early and counts on a shorter step.
    """
    # The default has a placeholder for its tolerance, which an adaptive controller would fill.
    is_users_own = eqx.is_array_like(innermost(solver).root_finder.rtol)
    if is_users_own:
        return solver
    return eqx.tree_at(lambda solver: innermost(solver).root_finder, solver, root_finder)


def _count_terms(solver: diffrax.AbstractSolver) -> int:
    """How many terms a solver takes. It declares several as ``MultiTerm[tuple[A, B]]``."""
    if get_origin(solver.term_structure) is not diffrax.MultiTerm:
        return 1
    (tuple_of_terms,) = get_args(solver.term_structure)
    return len(get_args(tuple_of_terms))


class _VelocitiesFirst(diffrax.AbstractWrappedSolver):
    """`SemiImplicitEuler` on one vector of variables.

    That solver splits the variables in two halves, and shows each only the other. But friction
    makes the velocities depend on themselves. So each half is a copy of all the variables: the
    first moves the velocities, and the second, which sees those, moves the positions.
    """

    solver: diffrax.AbstractSolver
    is_position: Bool[Array, " variables"]
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Scalar, t1: Scalar, y0: Vector, args: StepContext) -> None:
        return None

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Vector,
        args: StepContext,
        solver_state: None,
        made_jump: Any,
    ) -> StepResult:
        def velocities_only(t: Any, y: Vector, context: StepContext) -> Vector:
            return jnp.where(self.is_position, 0, terms.vf(t, y, context))

        both_terms = diffrax.ODETerm(velocities_only), terms
        halves, _, _, _, result = self.solver.step(
            both_terms, t0, t1, (y0, y0), args, None, made_jump
        )
        with_new_velocities, with_new_positions = halves
        y1 = jnp.where(self.is_position, with_new_positions, with_new_velocities)
        return StepResult(y1, error=None, dense={"y0": y0, "y1": y1}, state=None, result=result)

    def func(self, terms: diffrax.AbstractTerm, t0: Scalar, y0: Vector, args: Any) -> Vector:
        return terms.vf(t0, y0, args)
