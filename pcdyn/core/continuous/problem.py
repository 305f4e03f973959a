"""A continuous run as a call of `diffrax.diffeqsolve`: its equations, limits and tolerances."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.control import AbstractLanding, Progress
from pcdyn.core.continuous.delays import FORGOT, History, Memory, Remembering
from pcdyn.core.continuous.flat import Scalar, Vector, flatten
from pcdyn.core.continuous.method import MAX_STEPS, Method
from pcdyn.core.continuous.solvers import WithinStep, compensated, with_terms
from pcdyn.core.continuous.stability import fastest_rate
from pcdyn.core.continuous.structure import has_constant_jacobian
from pcdyn.core.continuous.timetable import Timetable, Window
from pcdyn.core.derivatives import constant
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractModel, Recalled

Observe = Callable[[Vector, Any], PyTree[Array]]

# The size of the input is judged at so many even times, and at as many of the run's first edges.
_PROBES = 16


class Path(NamedTuple):
    """What one call of the solver left.

    Attributes:
        saved: The variables at each sample, or what was observed of them.
        y: The last variables.
        history: The past that delays will read.
        progress: The controller's last state.
        solver_failed: Whether the solver gave up.
        forgot: Whether the history was too short.
        solver_state: The solver's last state.
    """

    saved: PyTree[Array]
    y: Vector
    history: History | None
    progress: Progress
    solver_failed: Array
    forgot: Array
    solver_state: Any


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
        self.slope = jax.jit(functools.partial(self.evaluate, self.flat.slope))
        self.memory = None
        edges = self.method.edges(self.drive)
        sources = []
        stops = jnp.zeros(0)
        if lags := self.model.lags():
            is_noisy = self.model.is_stochastic
            past = self.held.get("past")
            self.memory = Memory(
                lags, self.flat, self.drive, self.start, past, self.method.history, is_noisy
            )
            sources, kinks = self.memory.edges(edges)
            stops = stops if is_noisy else kinks  # Noise has kinks everywhere.
        self.timetable = Timetable.of([(edges, 0), *sources], stops, self.start)

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether the model's rates are the same throughout, so that the first tell all."""
        return has_constant_jacobian(self.flat.slope, self.flat.y, self.drive(self.start))

    @property
    def duration(self) -> Scalar:
        """The length of the run, without a derivative."""
        return jax.lax.stop_gradient(self.end - self.start)

    def evaluate(
        self, equations: Callable[[Vector, Any], Any], t: Scalar, y: Vector, window: Window
    ) -> Any:
        """A function of the variables and the drive, at a point that a solver asks for."""
        y = window.variables(y)
        level = self.drive.between_edges(*self.timetable.inside(0, window.cursor, t))
        if self.memory is not None:
            level = Recalled(level, self.memory.past(self.timetable, window, t, y, level))
        return equations(y, level)

    def observed(self, t: Scalar, y: Vector) -> PyTree[Array]:
        """The recordings at a sample."""
        return self.observe(*self.memory.unpadded(t, y) if self.memory else (y, self.drive(t)))

    def rate(self, t: Scalar, y: Vector, **options: Any) -> Scalar:
        """The `fastest_rate` at a point of the run, without a derivative."""

        def field(y: Vector) -> Vector:
            return self.flat.slope(y, self.drive(t))

        # A solver with delays pads the variables.
        return constant(lambda: fastest_rate(field, y[: self.flat.y.size], **options))

    def prepared(self, solver: diffrax.AbstractSolver) -> tuple[Any, diffrax.AbstractTerm]:
        """A solver for equations without noise, ready for `path`, and its terms."""
        solver, terms = with_terms(solver, self.model, self.flat, self.slope)
        return compensated(solver, self.flat.y), terms

    def path(self, solver: Any, terms: Any, controller: AbstractLanding) -> Path:
        """Solve the problem once."""
        memory = self.memory
        y0 = self.flat.y
        if memory is not None:
            solver = Remembering(solver, terms, memory, self.timetable)
            terms = diffrax.ODETerm(lambda *_: 0.0)
            y0 = memory.padded(y0)
        save = (lambda t, y, _: y) if self.in_bulk else (lambda t, y, _: self.observed(t, y))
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
            saveat=diffrax.SaveAt(subs=saves, controller_state=True, solver_state=True),
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=max_steps,
            throw=False,
            made_jump=jnp.array(True),
        )
        saved, (y,) = solution.ys
        result = solution.result
        _, state = solution.solver_state
        history, state = state if memory else (None, state)
        return Path(
            saved=saved,
            y=y[: self.flat.y.size],
            history=history,
            progress=jax.lax.stop_gradient(solution.controller_state),
            solver_failed=~diffrax.is_okay(result) & (result != diffrax.RESULTS.max_steps_reached),
            forgot=result == FORGOT,
            solver_state=state,
        )

    def limits(self, usual_steps: int) -> dict[str, Any]:
        """The arguments that every controller takes."""
        given = self.method.max_steps
        max_steps = jnp.asarray(min(usual_steps, MAX_STEPS) if given is None else given)
        return {
            "timetable": self.timetable,
            "end": self.end,
            "max_steps": max_steps.astype("int32"),
        }

    def tolerances(self) -> tuple[Any, Any]:
        """The default `atol` shrinks with signals below 1, so that units of pA or A do as well."""
        rtol, atol = self.method.tolerances()
        if atol is None:
            places = self.timetable.first + jnp.arange(_PROBES)
            edges = self.timetable.times.at[places].get(mode="clip")
            probes = jnp.append(jnp.linspace(self.start, self.end, _PROBES), edges)
            levels = jax.vmap(self.drive)(jnp.clip(probes, self.start, self.end))
            signal = abs(ravel_pytree((self.flat.y, levels))[0]).max()
            atol = rtol * jnp.where(signal > 0, jnp.clip(signal, 1e-20, 1), 1)
        return jax.lax.stop_gradient((jnp.asarray(rtol, float), jnp.asarray(atol, float)))
