"""The ways in which one sample can relax, and when each stops."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.continuous.equilibrium import as_root
from pcdyn.core.continuous.flat import flatten
from pcdyn.core.continuous.method import as_number
from pcdyn.core.continuous.solvers import check_solver, with_terms
from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.predictive.clamping import Clamped, Scalar, States, length, precision
from pcdyn.predictive.descent import Conjugate, FixedStep
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.kinks import has_kinks, on_kinks, one_sided_forces
from pcdyn.predictive.projected import settle_among_kinks
from pcdyn.predictive.sweeps import first_sweep, later_sweep

TOLERANCE = 1e-4
DEFAULT_MAX_STEPS = 10_000

# From rest, F cannot rise above its start. A stable discrete step may overshoot by this many times.
_MAX_RISE = 3.0

# Where F has kinks, conjugate gradients get this many steps. They cross kinks, and so pass shallow
# minima that a descent which stops at each would end in.
_STEPS_ACROSS_KINKS = 50

Small = Callable[[Any], Scalar]
"""The force that counts as small after so many steps."""


class Descent(NamedTuple):
    """The end of one sample's relaxation, or of a batch's along a first axis."""

    states: States
    steps: Int[Array, "*batch"]
    force: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    failed: Bool[Array, "*batch"]
    ceiling: Float[Array, "*batch"]
    """The free energy above which the relaxation has diverged."""
    history: Float[Array, "*batch steps"] | None


class _Stop(NamedTuple):
    states: States
    steps: Any
    strain: Scalar
    failed: Any = False
    history: Array | None = None
    pinned: dict[str, Array] | None = None
    """True for the units that a kink holds at 0."""


class AbstractRelaxation(eqx.Module):
    """A method of relaxing. `relaxation` chooses one from the arguments of `relax`."""

    tolerance: Scalar
    max_steps: int

    ends_at_rest: ClassVar[bool] = False
    if_unstable: ClassVar = "Check that the predictions stay finite, or use a smaller dt."
    if_slow: ClassVar = (
        "Raise max_steps or tolerance. At a kink, such as ReLU's, the force need not vanish. "
        "Without dt, kinks at a unit's 0 are allowed for. For others, use a smooth activation, or "
        "give steps=...."
    )

    @abc.abstractmethod
    def descend(self, problem: Clamped, start: States, small: Small) -> _Stop:
        """Move from `start` until this method's end."""

    def check(self, model: Hierarchy) -> None:
        """Refuse to follow a motion in time that leaves out part of the model's."""
        is_timed = getattr(self, "dt", None) is not None or isinstance(self, Integration)
        extras = [(x.delay, x.error_time, x.temperature) for x in model.parts.values()]
        if is_timed and jax.tree.leaves((extras, model.adaptation)):
            raise InputError(
                "Relaxation leaves out delays, error neurons, temperature and adaptation, so its "
                "path in time is not this model's. Leave out dt, duration and solver, pass "
                "model.instantaneous(), or use simulate."
            )

    def run(self, problem: Clamped) -> Descent:
        """Relax one sample."""
        start = problem.feedforward(problem.clamps.start)
        first, rounding = problem.strain(start), problem.rounding(start)
        if problem.clamps.start:
            # A start that is already relaxed should not have to shrink its force all over again.
            first = jnp.maximum(first, problem.strain(problem.feedforward({})))

        def small(steps: Any) -> Scalar:
            # Rounding errors add up like a random walk.
            return jnp.maximum(self.tolerance * first, rounding * jnp.sqrt(jnp.maximum(steps, 1)))

        states, steps, last, failed, history, pinned = self.descend(problem, start, small)
        converged = last <= small(steps)
        if self.ends_at_rest and states:
            states, failed = _as_equilibrium(problem, states, pinned), ~converged
        energy, unit = problem.free_energy(start), jnp.where(first > 0, first, 1)
        sharpest = jnp.array([layer.sigma.min() for layer in problem.model.parts.values()]).min()
        ceiling = energy + _MAX_RISE * abs(energy) + (10 * rounding / sharpest) ** 2
        history = None if history is None else history / unit
        steps, failed = jnp.asarray(steps), jnp.asarray(failed)
        return Descent(states, steps, last / unit, converged, failed, ceiling, history)

    def faults(self, diverged: Array, failed: Array) -> list[Fault]:
        """What went wrong in a batch, from one flag or a flag for each sample."""
        goal = "converge" if self.ends_at_rest else "reach its duration"
        detail = "{:.0f} of {:.0f} samples" if diverged.ndim else ""
        return [
            Fault(flags, cause, remedy, detail, (flags.sum(), flags.size))
            for flags, cause, remedy in [
                (diverged, "Relaxation diverged", self.if_unstable),
                (failed, f"Relaxation did not {goal} in {self.max_steps} steps", self.if_slow),
            ]
        ]


class Sweeps(AbstractRelaxation):
    """So many sweeps through the layers."""

    count: int

    def descend(self, problem: Clamped, start: States, small: Small) -> _Stop:
        # Outside the loop, the first sweep shares the predictions of the feedforward start.
        states = first_sweep(problem, start)
        if self.count == 1:
            return _Stop(states, self.count, problem.strain(states))

        kinks = problem.kinks()
        states = jax.lax.fori_loop(
            1, self.count, lambda _, u: later_sweep(problem, u, kinks), states
        )
        force = one_sided_forces(problem.pulls, kinks, states).steepest()
        return _Stop(states, self.count, length(problem.yields(force)))


class Steps(AbstractRelaxation):
    """So many steps of `dt`, or of a length that is chosen as they go."""

    dt: Scalar | None
    count: int

    def descend(self, problem: Clamped, start: States, small: Small) -> _Stop:
        def step(motion: Any, _: None) -> tuple[Any, Scalar]:
            force = problem.forces(motion.probe)
            return motion.advance(problem, force), problem.strain(motion.probe, force)

        motion, history = jax.lax.scan(step, _at_rest(problem, start, self.dt), length=self.count)
        return _Stop(motion.states, self.count, problem.strain(motion.states), history=history)


class Settling(AbstractRelaxation):
    """The same steps, until the force is small."""

    dt: Scalar | None
    ends_at_rest: ClassVar = True

    def descend(self, problem: Clamped, start: States, small: Small) -> _Stop:
        is_quadratic = all(layer.is_elementwise for layer in problem.free.values())
        if self.dt is not None or is_quadratic:
            return self._until_small(problem, start, small, self.max_steps)

        kinks = problem.kinks()
        among_kinks = min(_STEPS_ACROSS_KINKS, self.max_steps)
        limit = jnp.where(has_kinks(kinks), among_kinks, self.max_steps)
        stop = self._until_small(problem, start, small, limit)

        def finished() -> _Stop:
            end = settle_among_kinks(problem, kinks, stop.states, small, stop.steps, self.max_steps)
            return _Stop(end.states, end.evaluations, end.strain)

        stop = jax.lax.cond(has_kinks(kinks), finished, lambda: stop)
        return stop._replace(pinned=on_kinks(kinks, stop.states))

    def _until_small(self, problem: Clamped, start: States, small: Small, limit: Any) -> _Stop:
        def measured(motion: Any, count: Any) -> _Settling:
            force = problem.forces(motion.probe)
            return _Settling(motion, force, problem.strain(motion.probe, force), count)

        def step(now: _Settling) -> _Settling:
            motion = now.motion.advance(problem, now.force)
            # A probe may overshoot, so the last one allowed stays where the motion has got to.
            dt = jnp.where(now.count + 1 < limit, motion.dt, 0)
            return measured(motion._replace(dt=dt), now.count + 1)

        def goes_on(now: _Settling) -> Array:
            unsettled = (now.strain > small(now.count)) & jnp.isfinite(now.strain)
            return unsettled & (now.count < limit)

        end = jax.lax.while_loop(goes_on, step, measured(_at_rest(problem, start, self.dt), 1))
        return _Stop(end.motion.probe, end.count, end.strain)


class _Settling(NamedTuple):
    motion: Any
    force: States
    strain: Scalar
    count: Any


class Integration(AbstractRelaxation):
    """An adaptive solver, for a `duration` or until the force is small."""

    solver: diffrax.AbstractSolver
    duration: Scalar | None
    if_unstable: ClassVar = "Check that the predictions stay finite."
    if_slow: ClassVar = "Raise max_steps or tolerance. If a mass is tiny, take fixed steps with dt."

    @property
    def ends_at_rest(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.duration is None

    def descend(self, problem: Clamped, start: States, small: Small) -> _Stop:
        if not start:
            return _Stop(start, 0, jnp.zeros(()))
        flat = flatten(problem, FixedStep.at_rest(problem, start, self.tolerance).flow)
        solver, terms = with_terms(self.solver, problem, flat, lambda t, y, _: flat.slope(y, None))

        def states(y: Array) -> States:
            return {name: motion.state for name, motion in flat.unravel(y).items()}

        settled = diffrax.Event(lambda t, y, args, **_: problem.strain(states(y)) <= small(1))
        # The solver's own error must stay below the force that counts as small.
        atol = jax.lax.stop_gradient(small(1)) / (10 * flat.y.size**0.5) + precision().tiny
        solution: Any = diffrax.diffeqsolve(
            terms,
            solver,
            t0=0.0,
            t1=jnp.inf if self.duration is None else self.duration,
            dt0=None,
            y0=flat.y,
            stepsize_controller=diffrax.PIDController(rtol=float(precision().eps), atol=atol),
            event=settled if self.duration is None else None,
            max_steps=self.max_steps,
            throw=False,
        )
        end, failed = states(solution.ys[0]), ~diffrax.is_okay(solution.result)
        return _Stop(end, solution.stats["num_steps"], problem.strain(end), failed)


def relaxation(
    steps: Any, sweeps: Any, duration: Any, dt: Any, solver: Any, tolerance: Any, max_steps: Any
) -> AbstractRelaxation:
    """The method that these arguments of `relax` ask for."""
    dt, duration = as_number("dt", dt), as_number("duration", duration)
    limits = as_number("tolerance", tolerance), as_count(max_steps, "max_steps")
    if tolerance is None or not (is_traced(tolerance) or 0 < limits[0] <= 1):
        raise InputError(f"tolerance must be above 0 and at most 1, but got {tolerance}.")
    if sum(end is not None for end in (steps, sweeps, duration)) > 1:
        raise InputError("Give only one of steps=..., sweeps=... and duration=....")
    if sweeps is not None:
        if dt is not None or solver is not None:
            raise InputError("Sweeps choose their own steps. Leave out dt and solver.")
        return Sweeps(*limits, as_count(sweeps, "sweeps"))
    if solver is not None or (duration is not None and dt is None):
        check_solver(solver := solver or diffrax.Tsit5(), None)
        if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
            raise InputError(
                f"solver must be adaptive, such as diffrax.Tsit5(), not {type(solver).__name__}. "
                "For a fixed step, give dt=... alone."
            )
        if steps is not None or dt is not None:
            raise InputError("An adaptive solver chooses its steps. Leave out steps and dt.")
        return Integration(*limits, solver, duration)
    if duration is not None:
        if is_traced(duration, dt):
            raise InputError("The number of steps must be known when tracing. Give steps=....")
        steps = math.ceil(duration * (1 - 1e-6) / dt)
        dt = as_number("dt", duration / steps) if steps else dt
    if steps is None:
        return Settling(*limits, dt)
    if isinstance(steps, int) and steps > max_steps:
        raise InputError(
            f"This takes {steps} steps, and max_steps is {max_steps}. "
            "Take fewer or longer steps, or raise max_steps."
        )
    return Steps(*limits, dt, as_count(steps, "steps", least=0))


def _at_rest(problem: Clamped, start: States, dt: Scalar | None) -> Conjugate | FixedStep:
    return (
        Conjugate.at_rest(problem, start) if dt is None else FixedStep.at_rest(problem, start, dt)
    )


def _as_equilibrium(problem: Clamped, states: States, pinned: dict[str, Array] | None) -> States:
    """The same states, with the derivative of an equilibrium. Pinned units stay at 0 in it."""
    if pinned is None:
        return as_root(problem.pulls, states, _conjugate_gradients)

    def pulls(states: States) -> States:
        # A spring of its own holds each pinned unit, which keeps the stiffness symmetric.
        on_others = problem.pulls({n: jnp.where(pinned[n], 0, u) for n, u in states.items()})
        return {n: jnp.where(pinned[n], -u, on_others[n]) for n, u in states.items()}

    return as_root(pulls, states, _conjugate_gradients)


def _conjugate_gradients(stiffness: Callable[[Array], Array], push: Array) -> Array:
    """The displacement that balances a push, or NaN where F is too flat to give one."""
    tolerance = float(precision().eps) ** 0.75
    shift, _ = jax.scipy.sparse.linalg.cg(lambda x: -stiffness(x), -push, tol=tolerance)
    return jnp.where(length(stiffness(shift) - push) <= 1e-2 * length(push), shift, jnp.nan)
