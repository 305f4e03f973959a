"""The ways in which one sample can relax, and when each stops."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.continuous.flat import flatten
from pcdyn.core.continuous.solvers import with_terms
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.inference.clamping import ClampedHierarchy, States, states_of
from pcdyn.predictive.inference.implicit import as_equilibrium
from pcdyn.predictive.inference.kinks import find_kinks, has_kinks, on_kinks, one_sided_forces
from pcdyn.predictive.inference.projected import settle_among_kinks
from pcdyn.predictive.inference.starts import feedforward_start
from pcdyn.predictive.inference.steps import Stepper, stepper_at_rest
from pcdyn.predictive.inference.sweeps import first_sweep, later_sweep
from pcdyn.predictive.inference.vectors import Scalar, float_info

# From rest, F cannot rise above its start. A stable discrete step may overshoot by this many times.
_MAX_RISE = 3.0
# Errors within so many times the rounding residual are no sign of divergence, even if F began at 0.
_ROUNDING_MARGIN = 10
# An adaptive solver's error is kept this many times below the residual that counts as small.
_SOLVER_MARGIN = 10
# Where F has kinks, conjugate gradients get this many steps. They cross kinks, and so pass shallow
# minima that a descent which stops at each would end in.
_STEPS_ACROSS_KINKS = 50

Count = Int[Array, ""] | int
Threshold = Callable[[Count], Scalar]
"""The residual that counts as small after so many steps."""


class Outcome(NamedTuple):
    """The end of one sample's relaxation, or of a batch's along a first axis."""

    states: States
    steps: Int[Array, "*batch"]
    relative_residual: Float[Array, "*batch"]
    """The last residual as a share of the first."""
    converged: Bool[Array, "*batch"]
    failed: Bool[Array, "*batch"]
    """Whether it ran out of steps before its end, be that rest or a duration."""
    max_energy: Float[Array, "*batch"]
    """The free energy above which the relaxation has diverged."""
    history: Float[Array, "*batch steps"] | None
    """The relative residual at each step, if their number was fixed."""


class _Endpoint(NamedTuple):
    """Where a method stopped, before that is judged."""

    states: States
    steps: Count
    residual: Scalar
    solver_failed: Bool[Array, ""] | bool = False
    history: Float[Array, " steps"] | None = None
    pinned: dict[str, Array] | None = None
    """True for the units that a kink holds at 0."""


class AbstractRelaxation(eqx.Module):
    """A method of relaxing. `options.choose_method` picks one from the arguments of `relax`."""

    tolerance: Scalar
    max_steps: int

    remedy_if_diverged: ClassVar = "Check that the predictions stay finite, or use a smaller dt."
    remedy_if_failed: ClassVar = (
        "Raise max_steps or tolerance. At a kink, such as ReLU's, the force need not vanish. "
        "Without dt, kinks at a unit's 0 are allowed for. For others, use a smooth activation, or "
        "give steps=...."
    )

    @abc.abstractmethod
    def descend(self, problem: ClampedHierarchy, start: States, threshold: Threshold) -> _Endpoint:
        """Move from `start` until this method's end."""

    @property
    def ends_at_rest(self) -> bool:
        """Whether it goes on until the residual is small."""
        return False

    @property
    def follows_time(self) -> bool:
        """Whether its path is meant to be the layers' own motion."""
        return False

    def check(self, model: Hierarchy) -> None:
        """Refuse to follow a motion in time that leaves out part of the model's."""
        if self.follows_time and not _is_instantaneous(model):
            raise InputError(
                "Relaxation leaves out delays, error neurons, temperature and adaptation, so its "
                "path in time is not this model's. Leave out dt, duration and solver, pass "
                "model.instantaneous(), or use simulate."
            )
        if self.follows_time and any(layer.term_count > 1 for layer in model.parts.values()):
            raise InputError(
                "Relaxation leaves out the derivatives that a Generalised layer holds, so its path "
                "in time is not this model's. Leave out dt, duration and solver, or use simulate."
            )

    def run(self, problem: ClampedHierarchy) -> Outcome:
        """Relax one sample."""
        start = feedforward_start(problem, problem.clamps.start)
        first_residual = _reference_residual(problem, start)
        rounding = problem.rounding_residual(start)

        def threshold(steps: Count) -> Scalar:
            # Rounding errors add up like a random walk.
            accumulated_rounding = rounding * jnp.sqrt(jnp.maximum(steps, 1))
            return jnp.maximum(self.tolerance * first_residual, accumulated_rounding)

        end = self.descend(problem, start, threshold)
        converged = end.residual <= threshold(end.steps)

        states = end.states
        failed = end.solver_failed
        if self.ends_at_rest and problem.free_layers:
            states = as_equilibrium(problem, states, end.pinned)
            failed = ~converged

        scale = jnp.where(first_residual > 0, first_residual, 1)
        return Outcome(
            states=states,
            steps=jnp.asarray(end.steps),
            relative_residual=end.residual / scale,
            converged=converged,
            failed=jnp.asarray(failed),
            max_energy=_max_energy(problem, start, rounding),
            history=None if end.history is None else end.history / scale,
        )

    def divergence_fault(self, diverged: Bool[Array, "*batch"]) -> Fault:
        """The fault of an F that rose too high, from one flag or a flag for each sample."""
        return _counted_fault(diverged, "Relaxation diverged", self.remedy_if_diverged)

    def failure_fault(self, failed: Bool[Array, "*batch"]) -> Fault:
        """The fault of running out of steps, from one flag or a flag for each sample."""
        goal = "converge" if self.ends_at_rest else "reach its duration"
        cause = f"Relaxation did not {goal} in {self.max_steps} steps"
        return _counted_fault(failed, cause, self.remedy_if_failed)


class Sweeps(AbstractRelaxation):
    """So many sweeps through the layers."""

    count: int

    def descend(self, problem: ClampedHierarchy, start: States, threshold: Threshold) -> _Endpoint:
        # Outside the loop, the first sweep shares the predictions of the feedforward start.
        states = first_sweep(problem, start)
        if self.count == 1:
            return _Endpoint(states, self.count, problem.residual(states))

        kinks = find_kinks(problem.free_layers)
        states = jax.lax.fori_loop(
            1, self.count, lambda _, u: later_sweep(problem, u, kinks), states
        )
        force = one_sided_forces(problem.net_forces, kinks, states).steepest()
        return _Endpoint(states, self.count, problem.residual_of(force))


class Steps(AbstractRelaxation):
    """So many steps of `dt`, or without one, of a length that is chosen as they go."""

    dt: Scalar | None
    count: int

    @property
    def follows_time(self) -> bool:
        return self.dt is not None

    def descend(self, problem: ClampedHierarchy, start: States, threshold: Threshold) -> _Endpoint:
        def step(stepper: Stepper, _: None) -> tuple[Stepper, Scalar]:
            force = problem.forces(stepper.probe)
            return stepper.advance(problem, force), problem.residual(stepper.probe, force)

        first = stepper_at_rest(problem, start, self.dt)
        last, history = jax.lax.scan(step, first, length=self.count)
        return _Endpoint(last.states, self.count, problem.residual(last.states), history=history)


class _Probed(NamedTuple):
    """A stepper, with the force and the residual at its probe."""

    stepper: Stepper
    force: States
    residual: Scalar
    evaluations: Count


class StepsToRest(AbstractRelaxation):
    """The same steps, until the residual is small."""

    dt: Scalar | None

    @property
    def ends_at_rest(self) -> bool:
        return True

    @property
    def follows_time(self) -> bool:
        return self.dt is not None

    def descend(self, problem: ClampedHierarchy, start: States, threshold: Threshold) -> _Endpoint:
        cannot_have_kinks = all(layer.is_elementwise for layer in problem.free_layers.values())
        if self.follows_time or cannot_have_kinks:
            return self._until_small(problem, start, threshold, self.max_steps)

        kinks = find_kinks(problem.free_layers)
        across_kinks = min(_STEPS_ACROSS_KINKS, self.max_steps)
        limit = jnp.where(has_kinks(kinks), across_kinks, self.max_steps)
        smooth_end = self._until_small(problem, start, threshold, limit)

        def finish_among_kinks() -> _Endpoint:
            last = settle_among_kinks(
                problem, kinks, smooth_end.states, threshold, smooth_end.steps, self.max_steps
            )
            return _Endpoint(last.states, last.evaluations, last.residual)

        end = jax.lax.cond(has_kinks(kinks), finish_among_kinks, lambda: smooth_end)
        return end._replace(pinned=on_kinks(kinks, end.states))

    def _until_small(
        self, problem: ClampedHierarchy, start: States, threshold: Threshold, limit: Count
    ) -> _Endpoint:
        """Step until the residual at the probe is small, or `limit` evaluations are spent."""

        def probed(stepper: Stepper, evaluations: Count) -> _Probed:
            force = problem.forces(stepper.probe)
            return _Probed(stepper, force, problem.residual(stepper.probe, force), evaluations)

        def step(now: _Probed) -> _Probed:
            stepper = now.stepper.advance(problem, now.force)
            evaluations = now.evaluations + 1
            # A probe may overshoot, so the last one allowed stays where the motion has got to.
            dt = jnp.where(evaluations < limit, stepper.dt, 0)
            return probed(stepper._replace(dt=dt), evaluations)

        def goes_on(now: _Probed) -> Array:
            is_unsettled = (now.residual > threshold(now.evaluations)) & jnp.isfinite(now.residual)
            return is_unsettled & (now.evaluations < limit)

        first = probed(stepper_at_rest(problem, start, self.dt), evaluations=1)
        last = jax.lax.while_loop(goes_on, step, first)
        return _Endpoint(last.stepper.probe, last.evaluations, last.residual)


class Integration(AbstractRelaxation):
    """An adaptive solver, for a `duration` or until the residual is small."""

    solver: diffrax.AbstractSolver
    duration: Scalar | None

    remedy_if_diverged: ClassVar = "Check that the predictions stay finite."
    remedy_if_failed: ClassVar = (
        "Raise max_steps or tolerance. If a mass is tiny, take fixed steps with dt."
    )

    @property
    def ends_at_rest(self) -> bool:
        return self.duration is None

    @property
    def follows_time(self) -> bool:
        return True

    def descend(self, problem: ClampedHierarchy, start: States, threshold: Threshold) -> _Endpoint:
        if not problem.free_layers:
            return _Endpoint(start, steps=0, residual=jnp.zeros(()))

        flat = flatten(problem, problem.at_rest(start))
        solver, terms = with_terms(self.solver, problem, flat, lambda t, y, _: flat.slope(y, None))

        def is_settled(t: Any, y: Array, args: None, **_: Any) -> Array:
            return problem.residual(states_of(flat.unravel(y))) <= threshold(1)

        # The solver bounds a root mean square, and the residual is a root of a sum of squares.
        small = jax.lax.stop_gradient(threshold(1))
        atol = small / (_SOLVER_MARGIN * flat.y.size**0.5) + float_info().tiny

        solution: Any = diffrax.diffeqsolve(
            terms,
            solver,
            t0=0.0,
            t1=jnp.inf if self.duration is None else self.duration,
            dt0=None,
            y0=flat.y,
            stepsize_controller=diffrax.PIDController(rtol=float(float_info().eps), atol=atol),
            event=diffrax.Event(is_settled) if self.ends_at_rest else None,
            max_steps=self.max_steps,
            throw=False,
        )
        states = states_of(flat.unravel(solution.ys[0]))
        return _Endpoint(
            states,
            steps=solution.stats["num_steps"],
            residual=problem.residual(states),
            solver_failed=~diffrax.is_okay(solution.result),
        )


def _is_instantaneous(model: Hierarchy) -> bool:
    """Whether a model has no delays, error neurons, temperature or adaptation."""
    for layer in model.parts.values():
        if any(x is not None for x in (layer.delay, layer.error_time, layer.temperature)):
            return False
    return not model.adaptation


def _reference_residual(problem: ClampedHierarchy, start: States) -> Scalar:
    """The residual of which the tolerance is a share."""
    residual = problem.residual(start)
    if not problem.clamps.start:
        return residual
    # A start that is already relaxed should not have to shrink its force all over again.
    default_start = feedforward_start(problem, given={})
    return jnp.maximum(residual, problem.residual(default_start))


def _max_energy(problem: ClampedHierarchy, start: States, rounding: Scalar) -> Scalar:
    """The F above which a relaxation from `start` has diverged, given its rounding residual."""
    energy = problem.free_energy(start)
    least_sigma = jnp.array([layer.sigma.min() for layer in problem.model.parts.values()]).min()
    rounding_energy = (_ROUNDING_MARGIN * rounding / least_sigma) ** 2
    return energy + _MAX_RISE * abs(energy) + rounding_energy


def _counted_fault(flags: Bool[Array, "*batch"], cause: str, remedy: str) -> Fault:
    """A fault whose message counts the samples that it struck, if each has a flag."""
    detail = "{:.0f} of {:.0f} samples" if flags.ndim else ""
    return Fault(flags, cause, remedy, detail, (flags.sum(), flags.size))
