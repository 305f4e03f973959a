"""A continuous run as a call of `diffrax.diffeqsolve`: its solver, controller and limits."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.brownian import USUAL_STEP, Endless, power_of_two
from pcdyn.core.continuous.control import AbstractLanding, Adaptive, Fixed, Progress, ending_faults
from pcdyn.core.continuous.delays import FORGOT, History, Memory, Remembering
from pcdyn.core.continuous.flat import Field, Scalar, Vector, flatten
from pcdyn.core.continuous.method import MAX_STEPS, Method
from pcdyn.core.continuous.solvers import SideSteps, WithinStep, with_root_finder, with_terms
from pcdyn.core.continuous.stability import excess_growth, fastest_rate, instability, resting_step
from pcdyn.core.continuous.stiff import LinearlyImplicit, stiffness
from pcdyn.core.continuous.timetable import Timetable, Window
from pcdyn.core.derivatives import constant
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractModel, Recalled

Observe = Callable[[Vector, Any], PyTree[Array]]
_MOST_NOISY_STEPS = 10**8


class Shortfall(NamedTuple):
    """Defaults that did not suffice: a longer history, a shorter noisy step or implicit steps."""

    forgot: Any = False
    finest: Any = jnp.inf
    stiff: Any = False


class Solution(NamedTuple):
    """What was observed at each sample, what a later run needs, and how the solve went."""

    observed: PyTree[Array]
    y: Vector
    held: dict[str, Any]
    stats: dict[str, Array]
    faults: list[Fault]
    shortfall: Shortfall


class _Path(NamedTuple):
    saved: PyTree[Array]
    y: Vector
    history: History | None
    progress: Progress
    solver_failed: Array
    forgot: Array


@dataclasses.dataclass
class InitialValueProblem:
    """An initial value problem from `start` to `end`, observed at each of `ts`.

    Observing all samples `in_bulk` is faster, but needs every variable at each.
    """

    model: AbstractModel
    drive: AbstractInput
    flow: PyTree[Array]
    held: dict[str, Any]
    start: Scalar
    end: Scalar
    ts: Float[Array, " samples"]
    observe: Observe
    in_bulk: bool
    method: Method

    def __post_init__(self) -> None:
        flat = flatten(self.model, self.flow)
        self.flat = flat._replace(slope=jax.jit(flat.slope))  # Each is traced only once.
        self.slope = jax.jit(self._slope)
        self.memory, sources, stops = None, [], jnp.zeros(0)
        edges = self.method.edges(self.drive)
        if lags := self.model.lags():
            past, steps = self.held.get("past"), self.method.history
            self.memory = Memory(lags, self.flat, self.drive, self.start, past, steps)
            sources, kinks = self.memory.edges(edges)
            stops = stops if self.model.is_stochastic else kinks  # Noise has kinks everywhere.
        self.timetable = Timetable.of([(edges, 0), *sources], stops, self.start)

    def solve(self) -> Solution:
        held, stiff, dt, finest = {}, jnp.array(False), None, jnp.inf
        if self.model.is_stochastic:
            path, dt, held["noise"], faults, finest = self._noisy()
        elif self.method.is_adaptive:
            (path, stiff), faults = self._adaptive(), []
        else:
            path, dt, faults = self._fixed()
        if self.memory is not None and path.history is not None:
            held["past"], steps = path.history._asdict(), len(path.history.starts)
            cause = f"A delay reaches back over more than the {steps:,} steps that are remembered"
            forgot = Fault(path.forgot, cause, f"Pass history={8 * steps}, or loosen rtol.")
            faults = [*self.memory.faults(dt), forgot, *faults]
        faults = ([] if dt is None else self.drive.step_faults(dt)) + faults
        faults += ending_faults(path.progress, path.solver_failed)
        observed = jax.vmap(self._observed)(self.ts, path.saved) if self.in_bulk else path.saved
        stats = {"steps": path.progress.steps, "stiff": stiff}
        return Solution(
            observed, path.y, held, stats, faults, Shortfall(path.forgot, finest, stiff)
        )

    def _slope(self, t: Scalar, y: Vector, window: Window) -> Vector:
        level = self.drive.between_edges(*self.timetable.inside(0, window.cursor, t))
        if self.memory is not None:
            level = Recalled(level, self.memory.past(self.timetable, window, t, y, level))
        return self.flat.slope(y, level)

    def _observed(self, t: Scalar, y: Vector) -> PyTree[Array]:
        return self.observe(*self.memory.unpadded(t, y) if self.memory else (y, self.drive(t)))

    def _adaptive(self) -> tuple[_Path, Array]:
        solver, level = self.method.solver or diffrax.Tsit5(), self.drive(self.start)
        duration, (rtol, atol) = jax.lax.stop_gradient(self.end - self.start), self._tolerances()
        longest = self.drive.longest_step(duration, self.ts.size)
        longest = jnp.minimum(longest, self.memory.shortest) if self.memory else longest
        resting = jax.lax.stop_gradient(resting_step(self.model, self.flow, level, self.drive))
        implicit_resting = jnp.maximum(resting, duration / 500)
        # By default, what a few seconds buy a small model, since nothing interrupts compiled code.
        budget = max(10**7 // (1 + self.flat.y.size // 32), 10**5)
        controller = Adaptive(
            **self._limits(budget + 100 * (self.timetable.times.size + self.ts.size)),
            controller=self.method.controller
            or diffrax.PIDController(rtol, atol, norm=optx.max_norm),
            rtol=rtol,
            atol=atol,
            first=duration / 1000 if self.method.dt is None else self.method.dt,
            longest=longest,
            resting=implicit_resting
            if isinstance(solver, diffrax.AbstractImplicitSolver)
            else resting,
            samples=self.ts,
        )
        if type(solver) is not diffrax.Tsit5 or not (
            fast := stiffness(self.model, self.flat, level)
        ):
            return self._path(solver, controller), jnp.array(False)

        # Explicit steps are stable up to about 3 / rate. An implicit one costs about ten.
        stable, stops = 3 / jax.lax.stop_gradient(abs(fast[0])), self.timetable.times < self.end
        explicit = dataclasses.replace(controller, longest=jnp.minimum(longest, stable))
        if self.method.solver is not None:
            return self._path(solver, explicit), jnp.array(False)
        stiff = duration / stable > 10 * (
            200 + self.ts.size + 10 * stops.sum() + duration / longest
        )
        if self.memory is not None:
            stiff |= self.memory.times.max() / stable > len(self.memory.first.starts) / 2
        implicit = dataclasses.replace(controller, resting=implicit_resting, land=True)
        if self.method.stiff is not None:
            chosen = (fast[1], implicit) if self.method.stiff else (solver, explicit)
            return self._path(
                chosen[0], _only_if(stiff == self.method.stiff, chosen[1], self.start)
            ), stiff
        # Under vmap both branches run, so each ends at once where it is not wanted.
        path = jax.lax.cond(
            stiff,
            lambda: self._path(fast[1], _only_if(stiff, implicit, self.start)),
            lambda: self._path(solver, _only_if(~stiff, explicit, self.start)),
        )
        return path, stiff

    def _fixed(self) -> tuple[_Path, Scalar, list[Fault]]:
        solver = self.method.solver or diffrax.Tsit5()
        dt, grid = self.method.grid(self.start, self.end)
        if isinstance(solver, diffrax.AbstractImplicitSolver):
            rtol, atol = self._tolerances()  # What it solves for is a slope.
            solver = with_root_finder(solver, optx.Chord(rtol, atol / jax.lax.stop_gradient(dt)))
        path = self._path(solver, Fixed(**self._limits(MAX_STEPS), grid=grid))
        return path, dt, self._instability(solver, dt, path.y)

    def _noisy(self) -> tuple[_Path, Scalar, dict[str, Array], list[Fault], Any]:
        """Fixed steps on the multiples of dt. A continued run stays on its Brownian path."""
        method, duration = self.method, jax.lax.stop_gradient(self.end - self.start)
        usual = USUAL_STEP / self._rate(self.start, self.flat.y)
        usual = jnp.minimum(usual, self.memory.shortest / 2) if self.memory else usual
        usual = power_of_two(jnp.where(usual < jnp.inf, usual, 1))
        held = self.held.get("noise", {"seed": jnp.uint32(0), "block": usual})
        if method.seed is not None:
            held = held | {"seed": method.seed}
        if (dt := method.dt) is None:
            bounds = [self.drive.longest_step(duration, 1), method.finest]
            bound = jnp.array([x for x in bounds if x is not None]).min()
            dt = jnp.where(
                (usual / 4 < held["block"]) & (held["block"] < 4 * usual), held["block"], usual
            )
            dt = jnp.where((dt > bound) & (bound > 0), power_of_two(bound), dt)
        dt = jax.lax.stop_gradient(dt)
        before = jnp.floor(jax.lax.stop_gradient(self.start) / dt + 1e-3)
        most = MAX_STEPS if method.dt is not None else _MOST_NOISY_STEPS
        too_long = duration / dt > (most if method.max_steps is None else method.max_steps)
        too_long |= dt < 2 * jnp.finfo(dt.dtype).eps * jnp.maximum(abs(self.start), abs(self.end))
        limits: Any = self._limits(MAX_STEPS) | {"end": jnp.where(too_long, self.start, self.end)}

        size = lx.DiagonalLinearOperator(ravel_pytree(self.model.diffusion())[0].astype(float))
        gap = jax.lax.stop_gradient(jnp.ptp(self.ts)) / max(self.ts.size - 1, 1)
        terms, sampled = (
            diffrax.MultiTerm(diffrax.ODETerm(self.slope), diffrax.ControlTerm(lambda *_: size, x))
            for grain in (dt, jnp.where(gap > 0, jnp.clip(gap, dt / 1024, dt), dt))
            for x in [Endless(**held, dt=dt, grain=grain, size=self.flat.y.size)]
        )
        solver = SideSteps(method.solver or diffrax.ShARK(), sampled)
        path = self._path(solver, Fixed(**limits, grid=lambda n: (before + n) * dt), terms)
        remedy = (
            "Use a shorter run, float64, a larger dt or max_steps, or Massless for a tiny mass."
        )
        cause = "This noisy run needs too many steps"
        faults = [Fault(too_long, cause, remedy, "{:.3g} of {:g}", (duration / dt, dt))]
        # The model's rates may have grown on the way. Each step is at least as stable as Euler's.
        pace = dt * self._rate(self.end, path.y)
        cause = "The step is too long for the rates that this noisy run has reached"
        faults.append(Fault(~(pace < 1), cause, "Give a smaller dt.", "dt = {:g}", (dt,)))
        finest = jnp.where(pace <= 4 * USUAL_STEP, jnp.inf, dt / 4)
        return path, dt, held, faults, finest if method.dt is None else jnp.inf

    def _rate(self, t: Scalar, y: Vector) -> Scalar:
        return constant(lambda: fastest_rate(lambda y: self.flat.slope(y, self.drive(t)), y))

    def _path(self, solver: Any, controller: AbstractLanding, terms: Any = None) -> _Path:
        memory, y0 = self.memory, self.flat.y
        if terms is None:
            solver, terms = with_terms(solver, self.model, self.flat, self.slope)
        if memory and isinstance(solver, LinearlyImplicit):
            solver = SideSteps(solver, terms)
        if memory is not None:
            solver, y0 = Remembering(solver, terms, memory, self.timetable), memory.padded(y0)
            terms = diffrax.ODETerm(lambda *_: 0.0)
        save = (lambda t, y, _: y) if self.in_bulk else (lambda t, y, _: self._observed(t, y))
        saves = [diffrax.SubSaveAt(ts=self.ts, fn=save), diffrax.SubSaveAt(t1=True)]
        carried = y0.size + (memory.first.values.size if memory else 0)
        adjoint, max_steps = self.method.differentiation(carried)
        solution: Any = diffrax.diffeqsolve(
            terms,
            WithinStep(solver, self.timetable),
            t0=self.start,
            # The controller ends the run. diffrax would stretch a last step over any edge near t1.
            t1=float(jnp.finfo(self.start.dtype).max),
            dt0=None,
            y0=y0,
            args=Window(self.timetable.first),
            saveat=diffrax.SaveAt(subs=saves, controller_state=True, solver_state=bool(memory)),
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=max_steps,
            throw=False,
            made_jump=jnp.array(True),
        )
        (saved, (y,)), result = solution.ys, solution.result
        failed = ~diffrax.is_okay(result) & (result != diffrax.RESULTS.max_steps_reached)
        history = solution.solver_state[1][0] if memory else None
        progress = jax.lax.stop_gradient(solution.controller_state)
        return _Path(saved, y[: self.flat.y.size], history, progress, failed, result == FORGOT)

    def _limits(self, usual_steps: int) -> dict[str, Any]:
        given = self.method.max_steps
        max_steps = jnp.asarray(min(usual_steps, MAX_STEPS) if given is None else given)
        return {
            "timetable": self.timetable,
            "end": self.end,
            "max_steps": max_steps.astype("int32"),
        }

    def _tolerances(self) -> tuple[Any, Any]:
        """The default `atol` shrinks with signals below 1, so that units of pA or A do as well."""
        rtol, atol = self.method.tolerances()
        if atol is None:
            probes = jnp.append(jnp.linspace(self.start, self.end, 16), self.timetable.times[:16])
            levels = jax.vmap(self.drive)(jnp.clip(probes, self.start, self.end))
            signal = abs(ravel_pytree((self.flat.y, levels))[0]).max()
            atol = rtol * jnp.where(signal > 0, jnp.clip(signal, 1e-20, 1), 1)
        return jax.lax.stop_gradient((jnp.asarray(rtol, float), jnp.asarray(atol, float)))

    def _instability(self, solver: diffrax.AbstractSolver, dt: Scalar, last: Vector) -> list[Fault]:
        """Test a fixed step where the run starts and where it ends."""
        terms = with_terms(solver, self.model, self.flat, self.slope)[1]
        if isinstance(solver, diffrax.AbstractImplicitSolver) and isinstance(
            terms, diffrax.ODETerm
        ):
            return []

        def step(linear: Field) -> Field:
            method, terms = with_terms(solver, self.model, self.flat, lambda t, y, _: linear(y))
            begin = lambda y: method.init(terms, 0 * dt, dt, y, None)  # noqa: E731
            return lambda y: method.step(terms, 0 * dt, dt, y, None, begin(y), True)[0]

        def growth(point: tuple[Scalar, Vector]) -> Scalar:
            field = lambda y: self.flat.slope(y, self.drive(point[0]))  # noqa: E731
            return excess_growth(field, point[1], step, dt)

        ends = jnp.stack([self.flat.y, jnp.where(jnp.isfinite(last).all(), last, self.flat.y)])
        growths = constant(lambda: jax.lax.map(growth, (jnp.stack([self.start, self.end]), ends)))
        return [instability(growths, dt, (self.end - self.start) / dt)]


def _only_if(wanted: Array, controller: Adaptive, start: Scalar) -> Adaptive:
    return dataclasses.replace(controller, end=jnp.where(wanted, controller.end, start))
