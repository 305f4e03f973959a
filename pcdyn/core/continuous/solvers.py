"""Which of diffrax's solvers suit a model, the terms that each takes, and adapters for them."""

from collections.abc import Callable
from typing import Any, ClassVar, get_args, get_origin

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from pcdyn.core.continuous.flat import Flat, Vector
from pcdyn.core.continuous.timetable import Timetable, Window
from pcdyn.core.errors import InputError
from pcdyn.core.model import AbstractDampedModel

Slope = Callable[[Any, Vector, Window], Vector]


def check_solver(solver: Any, model: Any, is_noisy: bool = False) -> None:
    """Refuse a solver that would fail, or give a wrong answer."""
    if not isinstance(solver, diffrax.AbstractSolver):
        raise InputError(f"solver must be a diffrax solver, like diffrax.Heun(), not {solver!r}.")
    if isinstance(solver, diffrax.LeapfrogMidpoint | diffrax.ReversibleHeun):
        reason = "has a second solution that grows wherever the true one decays"
    elif isinstance(solver, diffrax.AbstractFosterLangevinSRK):
        reason = "is for noise at one temperature under a constant input"
    elif is_noisy:
        if issubclass(type(solver), diffrax.AbstractItoSolver | diffrax.AbstractStratonovichSolver):
            return
        reason = "is not for equations with noise"
    elif isinstance(solver, diffrax.SemiImplicitEuler):
        if type(solver) is diffrax.SemiImplicitEuler and isinstance(model, AbstractDampedModel):
            return
        reason = "needs the positions and velocities of a Hierarchy, and a fixed step"
    elif _count_terms(solver) == 1 or isinstance(solver, diffrax.AbstractRungeKutta):
        return
    else:
        reason = "is for equations with noise"
    raise InputError(
        f"{type(solver).__name__} {reason}. Leave out solver, or use one like diffrax.Heun()."
    )


def with_terms(
    solver: diffrax.AbstractSolver, model: Any, flat: Flat, slope: Slope
) -> tuple[diffrax.AbstractSolver, diffrax.AbstractTerm]:
    """A solver that takes one vector of variables, and the model's terms for it."""
    if isinstance(solver, diffrax.SemiImplicitEuler) and isinstance(model, AbstractDampedModel):
        is_position = ravel_pytree(model.positions())[0] > 0
        return _VelocitiesFirst(solver, is_position), diffrax.ODETerm(slope)
    if _count_terms(solver) == 1:
        return solver, diffrax.ODETerm(slope)

    def implicit(t: Any, y: Vector, window: Window) -> Vector:
        if isinstance(model, AbstractDampedModel):
            return ravel_pytree(model.coasting(flat.unravel(window.variables(y))))[0]
        return slope(t, y, window)

    explicit = diffrax.ODETerm(lambda *point: slope(*point) - implicit(*point))
    return solver, diffrax.MultiTerm(explicit, diffrax.ODETerm(implicit))


def _count_terms(solver: diffrax.AbstractSolver) -> int:
    structure = solver.term_structure
    return (
        len(get_args(get_args(structure)[0])) if get_origin(structure) is diffrax.MultiTerm else 1
    )


def with_root_finder(solver: diffrax.AbstractSolver, finder: Any) -> diffrax.AbstractSolver:
    """For fixed steps, since diffrax's default gives up early and counts on a shorter step."""
    if eqx.is_array_like(_innermost(solver).root_finder.rtol):  # The user has set it.
        return solver
    return eqx.tree_at(lambda x: _innermost(x).root_finder, solver, finder)


def _innermost(solver: Any) -> Any:
    while isinstance(solver, diffrax.AbstractWrappedSolver):
        solver = solver.solver
    return solver


class AbstractAdapter(diffrax.AbstractWrappedSolver):
    """A solver that is the one inside it, but for what a subclass changes."""

    inner: diffrax.AbstractSolver

    @property
    def term_structure(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.inner.term_structure

    @property
    def term_compatible_contr_kwargs(self) -> Any:
        return self.inner.term_compatible_contr_kwargs

    @property
    def interpolation_cls(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.inner.interpolation_cls

    # diffrax looks through one wrapper for the kind of solver, and then reads these two from it.
    @property
    def solver(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.inner.solver if isinstance(self.inner, AbstractAdapter) else self.inner

    @property
    def scan_kind(self) -> Any:
        return _innermost(self).scan_kind

    @property
    def root_finder(self) -> Any:
        return _innermost(self).root_finder

    def error_order(self, terms: Any) -> Any:
        return self.inner.error_order(terms)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.inner.init(terms, t0, t1, y0, args)

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return self.inner.func(terms, t0, y0, args)


class WithinStep(AbstractAdapter):
    """Tells the terms which edge is next, so that no stage reads the input beyond one."""

    timetable: Timetable

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.timetable.first, self.inner.init(terms, t0, t1, y0, args)

    @eqx.filter_jit  # diffrax would trace it several times.
    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        cursor, state = solver_state
        *step, state, result = self.inner.step(terms, t0, t1, y0, Window(cursor), state, made_jump)
        return *step, (self.timetable.after(cursor, t1), state), result


class Compensated(AbstractAdapter):
    """Adds up the steps by Kahan's sum, so that no variable is too slow for its precision.

    The inner solver works with the change since the step's start. What rounding drops of that
    is kept in the state, and the next step begins with it.
    """

    first_rounding: Vector

    @property
    def interpolation_cls(self) -> Any:
        def curve(t0: Any, t1: Any, origin: Vector, change: Any) -> Curve:
            inner = self.inner.interpolation_cls(t0=t0, t1=t1, **change)
            return Curve(t0, t1, lambda t: origin + inner.evaluate(t))

        return curve

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.first_rounding, self.inner.init(terms, t0, t1, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        rounding, state = solver_state
        window = args._replace(origin=y0)
        change, error, dense, state, result = self.inner.step(
            terms, t0, t1, rounding, window, state, made_jump
        )
        y1 = y0 + change
        rounding = jax.lax.stop_gradient(change - (y1 - y0))
        return y1, error, {"origin": y0, "change": dense}, (rounding, state), result


def compensated(solver: Any, y: Vector, rounding: Vector | None = None) -> Any:
    """A `Compensated` solver. In float64 no run has enough steps to need one."""
    if y.dtype == jnp.float64:
        return solver
    return Compensated(solver, jnp.zeros_like(y) if rounding is None else rounding)


class SideSteps(AbstractAdapter):
    """Reaches a time inside a step by a shorter step from its start.

    A straight line would be too rough for delays, and would shrink the variance of noise.
    """

    terms: Any

    @property
    def interpolation_cls(self) -> Any:
        def curve(t0: Any, t1: Any, y0: Any, args: Any, state: Any) -> Curve:
            return Curve(
                t0, t1, lambda t: self.inner.step(self.terms, t0, t, y0, args, state, True)[0]
            )

        return curve

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        y1, error, _, *rest = self.inner.step(terms, t0, t1, y0, args, solver_state, made_jump)
        return y1, error, {"y0": y0, "args": args, "state": solver_state}, *rest


class Pinned(SideSteps):
    """For noise, whose path stays where it is when a derivative moves the ends of a step.

    A step that stretched with an edge would stretch its noise too, and all that delays later read
    of it. So the step keeps its times, and only the drift carries the variables to its moved ends.

    Attributes:
        are_times_moved: Whether any edge or end of the run is differentiated.
    """

    are_times_moved: Bool[Array, ""]

    @property
    def interpolation_cls(self) -> Any:
        side_steps = super().interpolation_cls

        def curve(t0: Any, t1: Any, y1: Any, **start: Any) -> Curve:
            return side_steps(jax.lax.stop_gradient(t0), t1, **start)

        return curve

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        start, end = jax.lax.stop_gradient((t0, t1))
        y0 = self._drifted(start, y0, start - t0, args)
        y1, error, dense, *rest = super().step(terms, start, end, y0, args, solver_state, made_jump)
        return self._drifted(end, y1, t1 - end, args), error, dense | {"y1": y1}, *rest

    def _drifted(self, t: Any, y: Vector, shift: Any, args: Any) -> Vector:
        """`shift` is 0 but for its derivatives. The midpoint rule gives the first two."""
        drift = self.terms.terms[0].vf

        def moved() -> Vector:
            return y + shift * drift(t, y + shift / 2 * drift(t, y, args), args)

        return jax.lax.cond(self.are_times_moved, moved, lambda: y)


class Curve(diffrax.AbstractLocalInterpolation):
    """Any function of time as the interpolation of a step."""

    t0: Any
    t1: Any
    function: Callable[[Any], Vector]

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Vector:
        return self.function(t0) if t1 is None else self.function(t1) - self.function(t0)


class _VelocitiesFirst(diffrax.AbstractWrappedSolver):
    """`SemiImplicitEuler` shows each half of the variables only the other, but friction needs both.

    So each half is a copy of them all: one moves the velocities, and then the other the positions.
    """

    solver: diffrax.AbstractSolver
    is_position: Bool[Array, " variables"]
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        kick = diffrax.ODETerm(lambda *point: terms.vf(*point) * ~self.is_position)
        (kicked, moved), *_, result = self.solver.step(
            (kick, terms), t0, t1, (y0, y0), args, None, made_jump
        )
        y1 = jnp.where(self.is_position, moved, kicked)
        return y1, None, {"y0": y0, "y1": y1}, None, result

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)
