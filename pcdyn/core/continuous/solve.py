"""A continuous run as a call of `diffrax.diffeqsolve`: its solver, controller and limits."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.control import AbstractLanding, Adaptive, Fixed, Progress, ending_faults
from pcdyn.core.continuous.flat import Field, Flat, Scalar, Vector, flatten
from pcdyn.core.continuous.method import MAX_STEPS, Method
from pcdyn.core.continuous.solvers import Slope, WithinStep, with_root_finder, with_terms
from pcdyn.core.continuous.stability import excess_growth, instability, resting_step
from pcdyn.core.continuous.stiff import stiffness
from pcdyn.core.continuous.timetable import Timetable, Window
from pcdyn.core.derivatives import constant
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractModel


class Solution(NamedTuple):
    """What was saved at each sample, the last variables, and how the solve went."""

    saved: PyTree[Array]
    y: Vector
    stats: dict[str, Array]
    faults: list[Fault]


class _Path(NamedTuple):
    saved: PyTree[Array]
    y: Vector
    progress: Progress
    solver_failed: Array


@dataclasses.dataclass
class Run:
    """An initial value problem from `start` to `end`, with `save` applied at each of `ts`."""

    model: AbstractModel
    drive: AbstractInput
    flow: PyTree[Array]
    start: Scalar
    end: Scalar
    ts: Float[Array, " samples"]
    save: Callable[[Scalar, Vector], PyTree[Array]]
    method: Method

    def __post_init__(self) -> None:
        self.flat: Flat = flatten(self.model, self.flow)
        self.flat = self.flat._replace(slope=jax.jit(self.flat.slope))  # Traced once.
        self.slope: Slope = jax.jit(lambda t, y, w: self.flat.slope(y, w.read(self.drive, t)))
        self.timetable = Timetable.of(self.method.edges(self.drive), self.start)

    def solve(self) -> Solution:
        solver, limits = self.method.solver or diffrax.Tsit5(), self._limits()
        if self.method.is_adaptive:
            path, stiff = self._adaptive(solver, limits)
            faults = []
        else:
            dt, grid = self.method.grid(self.start, self.end)
            if isinstance(solver, diffrax.AbstractImplicitSolver):
                atol = limits["atol"] / jax.lax.stop_gradient(dt)  # What it solves for is a slope.
                solver = with_root_finder(solver, optx.Chord(limits["rtol"], atol))
            path, stiff = self._path(solver, Fixed(**limits, grid=grid)), jnp.array(False)
            faults = self.drive.step_faults(dt) + self._instability(solver, dt, path.y)
        faults += ending_faults(path.progress, path.solver_failed)
        return Solution(path.saved, path.y, {"steps": path.progress.steps, "stiff": stiff}, faults)

    def _adaptive(self, solver: diffrax.AbstractSolver, limits: Any) -> tuple[_Path, Array]:
        level = self.drive(self.start)
        duration = jax.lax.stop_gradient(self.end - self.start)
        longest = self.drive.longest_step(duration, self.ts.size)
        usual = diffrax.PIDController(limits["rtol"], limits["atol"], norm=optx.max_norm)
        first = duration / 1000 if self.method.dt is None else self.method.dt
        resting = jax.lax.stop_gradient(resting_step(self.model, self.flow, level, self.drive))
        implicit_resting = jnp.maximum(resting, duration / 500)
        if isinstance(solver, diffrax.AbstractImplicitSolver):
            resting = implicit_resting
        limits |= {"first": first, "longest": longest, "resting": resting, "samples": self.ts}
        controller = Adaptive(**limits, controller=self.method.controller or usual)
        if type(solver) is not diffrax.Tsit5 or not (
            fast := stiffness(self.model, self.flat, level)
        ):
            return self._path(solver, controller), jnp.array(False)

        # Explicit steps are stable up to about 3 / rate. An implicit one costs about ten.
        stable, stops = 3 / jax.lax.stop_gradient(abs(fast[0])), self.timetable.times < self.end
        stiff = duration / stable > 10 * (
            200 + self.ts.size + 10 * stops.sum() + duration / longest
        )
        explicit = dataclasses.replace(controller, longest=jnp.minimum(longest, stable))
        if self.method.solver is not None:
            return self._path(solver, explicit), jnp.array(False)
        implicit = dataclasses.replace(controller, resting=implicit_resting, land=True)
        # Under vmap both branches run, so each ends at once where it is not wanted.
        path = jax.lax.cond(
            stiff,
            lambda: self._path(fast[1], _only_if(stiff, implicit, self.start)),
            lambda: self._path(solver, _only_if(~stiff, explicit, self.start)),
        )
        return path, stiff

    def _path(self, solver: diffrax.AbstractSolver, controller: AbstractLanding) -> _Path:
        solver, terms = with_terms(solver, self.model, self.flat, self.slope)
        samples = diffrax.SubSaveAt(ts=self.ts, fn=lambda t, y, _: self.save(t, y))
        adjoint, max_steps = self.method.differentiation(self.flat.y.size)
        solution: Any = diffrax.diffeqsolve(
            terms,
            WithinStep(solver, self.timetable),
            t0=self.start,
            # The controller ends the run. diffrax would stretch a last step over any edge near t1.
            t1=float(jnp.finfo(self.start.dtype).max),
            dt0=None,
            y0=self.flat.y,
            args=self.timetable.window(self.timetable.first, self.start, self.start),
            saveat=diffrax.SaveAt(
                subs=[samples, diffrax.SubSaveAt(t1=True)], controller_state=True
            ),
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=max_steps,
            throw=False,
            made_jump=jnp.array(True),
        )
        (saved, (y,)), result = solution.ys, solution.result
        failed = ~diffrax.is_okay(result) & (result != diffrax.RESULTS.max_steps_reached)
        return _Path(saved, y, jax.lax.stop_gradient(solution.controller_state), failed)

    def _limits(self) -> dict[str, Any]:
        """The default `atol` shrinks with signals below 1, so that units of pA or A do as well."""
        y, edges, (rtol, atol) = self.flat.y, self.timetable.times, self.method.tolerances()
        if atol is None:
            probes = jnp.append(jnp.linspace(self.start, self.end, 16), edges[:16])
            levels = jax.vmap(self.drive)(jnp.clip(probes, self.start, self.end))
            signal = abs(ravel_pytree((y, levels))[0]).max()
            atol = rtol * jnp.where(signal > 0, jnp.clip(signal, 1e-20, 1), 1)
        # By default, what a few seconds buy a small model, since nothing interrupts compiled code.
        budget = max(10**7 // (1 + y.size // 32), 10**5) + 100 * (edges.size + self.ts.size)
        if (max_steps := self.method.max_steps) is None:
            max_steps = min(budget, MAX_STEPS) if self.method.is_adaptive else MAX_STEPS
        limits = {"rtol": jnp.asarray(rtol, float), "atol": jnp.asarray(atol, float)}
        limits["max_steps"] = jnp.asarray(max_steps).astype("int32")
        return jax.lax.stop_gradient(limits) | {"timetable": self.timetable, "end": self.end}

    def _instability(self, solver: diffrax.AbstractSolver, dt: Scalar, last: Vector) -> list[Fault]:
        """Test a fixed step where the run starts and where it ends."""
        window = self.timetable.window(self.timetable.first, self.start, self.end)
        terms = with_terms(solver, self.model, self.flat, self.slope)[1]
        if isinstance(solver, diffrax.AbstractImplicitSolver) and isinstance(
            terms, diffrax.ODETerm
        ):
            return []

        def step(linear: Field) -> Field:
            method, terms = with_terms(solver, self.model, self.flat, lambda t, y, _: linear(y))
            begin = lambda y: method.init(terms, 0 * dt, dt, y, window)  # noqa: E731
            return lambda y: method.step(terms, 0 * dt, dt, y, window, begin(y), True)[0]

        def growth(point: tuple[Scalar, Vector], window: Window = window) -> Scalar:
            return excess_growth(lambda y: self.slope(point[0], y, window), point[1], step, dt)

        ends = jnp.stack([self.flat.y, jnp.where(jnp.isfinite(last).all(), last, self.flat.y)])
        growths = constant(lambda: jax.lax.map(growth, (jnp.stack([self.start, self.end]), ends)))
        return [instability(growths, dt, (self.end - self.start) / dt)]


def _only_if(wanted: Array, controller: Adaptive, start: Scalar) -> Adaptive:
    return dataclasses.replace(controller, end=jnp.where(wanted, controller.end, start))
