"""How one sample relaxes, and when it stops."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, is_traced
from pcdyn.core.parameters import Component, parameter
from pcdyn.predictive.clamping import Clamped, Scalar, States, length, precision
from pcdyn.predictive.descent import Automatic, FixedStep, sweep
from pcdyn.predictive.implicit import as_equilibrium
from pcdyn.predictive.layers import Motion

TOLERANCE = 1e-4
MAX_STEPS = 10_000

# From rest, F cannot rise above its start. A stable discrete step may overshoot that a little.
_MOST_RISE = 4.0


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


class Schedule(Component):
    """The arguments of `relax` that choose a method and an end."""

    steps: int | None = eqx.field(static=True)
    sweeps: int | None = eqx.field(static=True)
    duration: Any = parameter(None, above=0)
    dt: Any = parameter(None, above=0)
    solver: diffrax.AbstractSolver | None = None
    tolerance: Any = parameter(TOLERANCE, above=0, at_most=1)
    max_steps: int = eqx.field(static=True, default=MAX_STEPS)

    def check(self) -> None:
        as_count(self.max_steps, "max_steps")
        if self.steps is not None:
            if isinstance(self.steps, int) and self.steps > self.max_steps:
                raise InputError(
                    f"This takes {self.steps} steps, and max_steps is {self.max_steps}. "
                    "Take fewer or longer steps, or raise max_steps."
                )
            as_count(self.steps, "steps", least=0)
        if self.tolerance is None or any(
            x is not None and x.ndim for x in (self.duration, self.dt, self.tolerance)
        ):
            raise InputError("duration, dt and tolerance must each be one number.")
        if sum(end is not None for end in (self.steps, self.sweeps, self.duration)) > 1:
            raise InputError("Give only one of steps=..., sweeps=... and duration=....")
        if self.sweeps is not None:
            as_count(self.sweeps, "sweeps")
            if self.dt is not None or self.solver is not None:
                raise InputError("Sweeps choose their own steps. Leave out dt and solver.")
        if self.solver is not None:
            if not isinstance(self.solver, diffrax.AbstractAdaptiveSolver):
                raise InputError(
                    f"solver must be adaptive, such as diffrax.Tsit5(), not {self.solver!r}. "
                    "For a fixed step, give dt=... alone."
                )
            if self.steps is not None or self.dt is not None:
                raise InputError("An adaptive solver chooses its steps. Leave out steps and dt.")

    def resolved(self) -> "Schedule":
        """The same schedule, with a duration turned into fixed steps or given a solver."""
        if self.duration is None or self.solver is not None:
            return self
        if self.dt is None:
            return dataclasses.replace(self, solver=diffrax.Tsit5())
        if is_traced(self.duration, self.dt):
            raise InputError("The number of steps must be known when tracing. Give steps=....")
        duration = self.duration.item()
        steps = int(-(-duration * (1 - 1e-6) // self.dt.item()))
        return dataclasses.replace(self, steps=steps, duration=None, dt=duration / steps)

    def run(self, problem: Clamped) -> Descent:
        """Relax one sample."""
        start = problem.feedforward(problem.clamps.start)
        rounding = problem.rounding(start)
        force = problem.forces(start)
        first = length(problem.yields(force))
        if problem.clamps.start:
            # A start that is already relaxed should not have to shrink its force all over again.
            first = jnp.maximum(first, _strain(problem, problem.feedforward({})))

        def small(steps: Array) -> Scalar:
            # Rounding errors add up like a random walk.
            return jnp.maximum(self.tolerance * first, rounding * jnp.sqrt(jnp.maximum(steps, 1)))

        history, failed = None, jnp.array(False)
        if self.solver is not None:
            states, steps, failed = self._integrate(problem, start, small(jnp.array(1)))
            last = _strain(problem, states)
        elif self.sweeps is not None:
            # Outside the loop, the first sweep shares the predictions of the feedforward start.
            states = sweep(problem, start, feedforward=not problem.clamps.start)
            if self.sweeps > 1:
                states = jax.lax.fori_loop(1, self.sweeps, lambda _, u: sweep(problem, u), states)
            steps, last = jnp.array(self.sweeps), _strain(problem, states)
        elif self.steps is not None:
            states, history = _repeat(problem, self._motion(start, rounding), self.steps)
            steps, last = jnp.array(self.steps), _strain(problem, states)
        else:
            motion = self._motion(start, rounding)
            states, steps, last = _settle(problem, motion, force, small, self.max_steps)

        converged = last <= small(steps)
        if self.steps is None and self.sweeps is None and self.duration is None:
            states, failed = as_equilibrium(problem, states), ~converged
        ceiling = _ceiling(problem, start)
        unit = jnp.where(first > 0, first, 1)
        history = None if history is None else history / unit
        return Descent(states, steps, last / unit, converged, failed, ceiling, history)

    def _motion(self, start: States, rounding: Scalar) -> Automatic | FixedStep:
        if self.dt is None:
            return Automatic.at_rest(start, rounding)
        return FixedStep.at_rest(start, self.dt)

    def _integrate(
        self, problem: Clamped, start: States, small: Scalar
    ) -> tuple[States, Array, Array]:
        if not start:
            return start, jnp.array(0), jnp.array(False)
        assert self.solver is not None

        def settled(t: Any, y: dict[str, Motion], args: Clamped, **_: Any) -> Array:
            return _strain(args, _positions(y)) <= small

        # The solver's own error must stay below the force that counts as small.
        units = sum(state.size for state in start.values())
        atol = jax.lax.stop_gradient(small) / (10 * units**0.5) + precision().tiny
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(_vector_field),
            self.solver,
            t0=0.0,
            t1=jnp.inf if self.duration is None else self.duration,
            dt0=None,
            y0={name: layer.at_rest(start[name]) for name, layer in problem.free.items()},
            args=problem,
            stepsize_controller=diffrax.PIDController(rtol=float(precision().eps), atol=atol),
            event=diffrax.Event(settled) if self.duration is None else None,
            max_steps=self.max_steps,
            throw=False,
        )
        states = jax.tree.map(lambda x: x[0], _positions(solution.ys))  # pyright: ignore[reportArgumentType]
        return states, solution.stats["num_steps"], ~diffrax.is_okay(solution.result)

    def faults(self, diverged: Array, failed: Array) -> list[Fault]:
        """What went wrong in a batch, from one flag or a flag for each sample."""
        if self.solver is not None:
            unstable = "Check that the predictions stay finite."
            slow = "Raise max_steps or tolerance. If a mass is tiny, take fixed steps with dt=...."
        else:
            unstable = "Use a smaller dt, or leave it out to have the step chosen."
            if self.dt is None:
                unstable = (
                    "Check that the predictions stay finite, or take small steps with dt=...."
                )
            slow = (
                "Raise max_steps or tolerance. At a kink, such as ReLU's, the force need not "
                "vanish: use a smooth activation, or give steps=...."
            )
        unfinished = "converge" if self.duration is None else "reach its duration"
        detail = "{:.0f} of {:.0f} samples" if diverged.ndim else ""
        return [
            Fault(flags, cause, remedy, detail, (flags.sum(), flags.size))
            for flags, cause, remedy in [
                (diverged, "Relaxation diverged", unstable),
                (failed, f"Relaxation did not {unfinished} in {self.max_steps} steps", slow),
            ]
        ]


def _strain(problem: Clamped, states: States) -> Scalar:
    return length(problem.yields(problem.forces(states)))


def _ceiling(problem: Clamped, start: States) -> Scalar:
    if problem.clamps.start:
        return _MOST_RISE * problem.free_energy(start)
    # A feedforward start has an error only at the bottom.
    name, layer = next(iter(problem.model.parts.items()))
    below, prediction = problem.compared(start)[name]
    slack = precision().eps * (1 + layer.energy(below, jnp.zeros_like(below)))
    return _MOST_RISE * layer.energy(below, prediction) + slack


def _repeat(problem: Clamped, motion: Any, steps: int) -> tuple[States, Array]:
    def step(motion: Any, _: None) -> tuple[Any, Scalar]:
        force = problem.forces(motion.probe)
        return motion.advance(problem, force), length(problem.yields(force))

    motion, history = jax.lax.scan(step, motion, length=steps)
    return motion.states, history


def _settle(
    problem: Clamped, motion: Any, force: States, small: Callable[[Array], Scalar], max_steps: int
) -> tuple[States, Array, Scalar]:
    def step(carry: tuple[Any, States, Scalar, Array]) -> tuple[Any, States, Scalar, Array]:
        motion, force, _, count = carry
        motion = motion.advance(problem, force)
        # A probe may overshoot, so the last one allowed stays where the motion has got to.
        motion = motion._replace(dt=jnp.where(count + 1 < max_steps, motion.dt, 0))
        force = problem.forces(motion.probe)
        return motion, force, length(problem.yields(force)), count + 1

    def unsettled(carry: tuple[Any, States, Scalar, Array]) -> Array:
        *_, strain, count = carry
        return (strain > small(count)) & jnp.isfinite(strain) & (count < max_steps)

    carry = (motion, force, length(problem.yields(force)), jnp.array(1))
    motion, _, strain, count = jax.lax.while_loop(unsettled, step, carry)
    return motion.probe, count, strain


def _positions(flow: dict[str, Motion]) -> States:
    return {name: motion.state for name, motion in flow.items()}


def _vector_field(t: Any, flow: dict[str, Motion], problem: Any) -> dict[str, Motion]:
    forces = problem.forces(_positions(flow))
    return {
        name: layer.vector_field(flow[name], forces[name]) for name, layer in problem.free.items()
    }
