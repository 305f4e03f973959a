"""A continuous run as a call of `diffrax.diffeqsolve`: its equations, limits and tolerances."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from pcdyn.core.continuous.algebraic import Algebraic
from pcdyn.core.continuous.control import AbstractController, ControllerState
from pcdyn.core.continuous.delay_solver import HISTORY_OVERFLOW, DelaySolver
from pcdyn.core.continuous.delays import Delays
from pcdyn.core.continuous.discontinuities import PRESENT_INPUT, Discontinuities, EdgeSource
from pcdyn.core.continuous.echoes import jump_sources
from pcdyn.core.continuous.flat import Scalar, Vector, flatten, ravel
from pcdyn.core.continuous.history import History
from pcdyn.core.continuous.impulses import Impulses, ImpulseSolver, Refusal
from pcdyn.core.continuous.jumps import Accuracy
from pcdyn.core.continuous.method import MAX_STEPS, ContinuousOptions
from pcdyn.core.continuous.solvers import with_terms
from pcdyn.core.continuous.stability import USUAL_ITERATIONS, fastest_rate, partly_implicit_step
from pcdyn.core.continuous.stiff import ImplicitPart
from pcdyn.core.continuous.structure import has_constant_jacobian
from pcdyn.core.continuous.wrappers import CursorKeeping, StepContext, compensated
from pcdyn.core.derivatives import constant
from pcdyn.core.faults import Fault, diagnose
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.jets import values_of
from pcdyn.core.model import AbstractModel, Recalled
from pcdyn.core.model_input import differentiated_parts

T = TypeVar("T")

Observe = Callable[[Vector, Any], dict[str, Array]]
"""The recordings by path, from the variables and the input's level."""

# The size of the input is judged at so many even times, and at as many of the run's first edges.
_INPUT_PROBES = 16
# The default atol follows no signal below this, so that it stays clear of float32's underflow.
_SMALLEST_SIGNAL = 1e-20


class Path(NamedTuple):
    """What one call of the solver left.

    Attributes:
        saved: The variables at each sample, or what was observed of them.
        y: The last variables.
        history: The past that delays will read, if there are any.
        controller_state: The controller's last state.
        solver_state: The solver's last state.
        solver_failed: Whether the solver gave up.
        history_overflowed: Whether the history was too short for the delays.
        refusal: The first jump that could not be taken, if the drive has jets.
    """

    saved: PyTree[Array]
    y: Vector
    history: History | None
    controller_state: ControllerState
    solver_state: Any
    solver_failed: Bool[Array, ""]
    history_overflowed: Bool[Array, ""]
    refusal: Refusal | None


@dataclasses.dataclass
class InitialValueProblem:
    """A model's equations from `start` to `end`. It is made inside compiled code.

    Attributes:
        model: The model.
        drive: Its input.
        flow: The first variables.
        held: What an earlier run left of its past and its noise. See `State.held`.
        start: The first time.
        end: The last.
        ts: The sample times.
        observe: Gives the recordings.
        observes_afterwards: Whether to save every variable at each sample, and observe all samples
            together after the solve. That is faster, but takes more memory.
        options: How to step.
        domain_faults: Whether each parameter is outside its domain.
    """

    model: AbstractModel
    drive: AbstractInput
    flow: PyTree[Array]
    held: dict[str, Any]
    start: Scalar
    end: Scalar
    ts: Float[Array, " samples"]
    observe: Observe
    observes_afterwards: bool
    options: ContinuousOptions
    domain_faults: list[Fault]

    def __post_init__(self) -> None:
        # The equations are called from many places, and `jit` has them traced only once.
        flat = flatten(self.model, self.flow)
        self.algebraic = Algebraic.of(self.model, flat)
        if self.algebraic is not None:
            flat = flat._replace(slope=self.algebraic.slope_of_others)
        self.flat = flat._replace(slope=jax.jit(flat.slope))
        self.slope = jax.jit(functools.partial(self.evaluate, self.flat.slope))

        has_kicks = bool(differentiated_parts(self.drive))
        self.has_jumping_variables = has_kicks or self.algebraic is not None
        self.delays = None
        if lags := self.model.lags():
            self.delays = Delays(
                lags,
                self.flat,
                self.drive,
                self.start,
                self.end,
                earlier_history=self.held.get("past"),
                capacity=self.options.history,
                is_noisy=self.model.is_stochastic,
                has_jumping_variables=self.has_jumping_variables,
            )
        self.discontinuities, self.edge_faults = self._find_discontinuities()
        self.impulses = self._impulses() if has_kicks else None

    def _impulses(self) -> Impulses:
        rtol, atol = self.tolerances()
        adjoint = self.options.adjoint or diffrax.RecursiveCheckpointAdjoint()
        return Impulses(
            flat=self.flat,
            lags=self.model.lags(),
            drive=self.drive,
            drive_at=functools.partial(self.evaluate, lambda y, drive: drive),
            discontinuities=self.discontinuities,
            start=self.start,
            end=self.end,
            earlier_jets=self.held.get("jets"),
            accuracy=Accuracy(rtol, atol, adjoint),
        )

    def _find_discontinuities(self) -> tuple[Discontinuities, list[Fault]]:
        input_edges = self.options.edges(self.drive)
        sources = [EdgeSource(input_edges, delay=0)]
        kinks = jnp.zeros(0)
        faults = []
        if self.delays is not None and self.has_jumping_variables:
            paths = self.model.algebraic_paths()
            of_lags, faults = jump_sources(self.delays, input_edges, paths, self.end)
            sources += of_lags
        elif self.delays is not None:
            sources += self.delays.edge_sources(input_edges)
            if not self.model.is_stochastic:  # Noise has kinks everywhere.
                kinks = self.delays.kinks(input_edges)
        return Discontinuities.of(sources, kinks, self.start), faults

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether the model's rates are the same throughout, so that the first tell all."""
        return has_constant_jacobian(self.flat.slope, self.flat.y, self.drive(self.start))

    @functools.cached_property
    def is_past_observed(self) -> bool:
        """Whether any recording depends on what the delays read, as an error does."""
        return self.delays is not None and self.delays.is_read_by(self.observe)

    @property
    def duration(self) -> Scalar:
        """The length of the run, without a derivative."""
        return jax.lax.stop_gradient(self.end - self.start)

    def evaluate(
        self, equations: Callable[[Vector, Any], T], t: Scalar, y: Vector, context: StepContext
    ) -> T:
        """Call a function of the variables and the drive, at a point that a solver asks for."""
        y = context.variables(y)
        position = self.discontinuities.position(PRESENT_INPUT, context.cursor, t)
        level = self.drive.between_edges(position.time, position.last_edge)
        if self.delays is None:
            return equations(y, level)
        past = self.delays.past(self.discontinuities, context, t, y, level)
        return equations(y, Recalled(level, past))

    def observed(self, t: Scalar, y: Vector) -> dict[str, Array]:
        """The recordings at a sample, from the solver's variables there."""
        if self.delays is None or not self.is_past_observed:
            return self.observe(self._unpadded(y), self.drive(t))
        y, past = self.delays.unpadded(y)
        return self.observe(y, Recalled(self.drive(t), past))

    def rate(self, t: Scalar, y: Vector, iterations: int = USUAL_ITERATIONS) -> Scalar:
        """The `fastest_rate` at a point of the run, without a derivative."""

        def field(y: Vector) -> Vector:
            return self.flat.slope(y, self.drive(t))

        return constant(lambda: fastest_rate(field, self._unpadded(y), iterations))

    def partly_implicit_step(self, t: Scalar, y: Vector, implicit_part: ImplicitPart) -> Scalar:
        """The `partly_implicit_step` at a point of the run, without a derivative."""

        def field(y: Vector) -> Vector:
            return self.flat.slope(y, self.drive(t))

        y = self._unpadded(y)
        return constant(lambda: partly_implicit_step(field, y, implicit_part, self.duration))

    def prepared(
        self, solver: diffrax.AbstractSolver
    ) -> tuple[diffrax.AbstractSolver, diffrax.AbstractTerm]:
        """A solver for equations without noise, ready for `path`, and its terms."""
        solver, terms = with_terms(solver, self.model, self.flat, self.slope)
        return compensated(solver, self.flat.y), terms

    def path(
        self,
        solver: diffrax.AbstractSolver,
        terms: diffrax.AbstractTerm,
        controller: AbstractController,
    ) -> Path:
        """Solve the problem once."""
        if not self.options.throw:
            # The other members of a vmap wait for this one, so it stops once it is bound to fail.
            limit = jnp.where(diagnose(self.domain_faults).succeeded, controller.max_steps, 0)
            controller = dataclasses.replace(controller, max_steps=limit, gives_up_early=True)
        y0 = self.flat.y
        checkpoint_size = y0.size
        if self.delays is not None:
            solver = DelaySolver(
                solver,
                terms,
                self.delays,
                self.discontinuities,
                self.is_past_observed,
                self.algebraic,
            )
            terms = diffrax.ODETerm(lambda t, y, context: 0.0)  # A DelaySolver uses its own.
            y0 = self.delays.padded(y0)
            checkpoint_size = y0.size + self.delays.first_history.values.size
        if self.impulses is not None:
            solver = ImpulseSolver(solver, self.impulses)
        adjoint, max_steps = self.options.differentiation(checkpoint_size)

        def saved_at_sample(t: Any, y: Vector, context: StepContext) -> PyTree[Array]:
            if not self.observes_afterwards:
                return self.observed(t, y)
            return y if self.is_past_observed else self._unpadded(y)

        at_samples = diffrax.SubSaveAt(ts=self.ts, fn=saved_at_sample)
        at_end = diffrax.SubSaveAt(t1=True)
        saveat = diffrax.SaveAt(subs=[at_samples, at_end], controller_state=True, solver_state=True)
        solution: Any = diffrax.diffeqsolve(
            terms,
            CursorKeeping(solver, self.discontinuities),
            t0=self.start,
            # The controller ends the run. diffrax would stretch a last step over any edge near t1.
            t1=float(jnp.finfo(self.start.dtype).max),
            dt0=None,
            y0=y0,
            args=StepContext(self.discontinuities.first),
            saveat=saveat,
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=max_steps,
            throw=False,
            made_jump=jnp.array(True),
        )
        return self._as_path(solution)

    def _as_path(self, solution: Any) -> Path:
        """Take diffrax's solution out of the wrappers that `path` put around the solver."""
        saved, (last_y,) = solution.ys
        history = None
        refusal = None
        solver_state = solution.solver_state.inner
        if self.impulses is not None:
            refusal = solver_state.refusal
            solver_state = solver_state.inner
        if self.delays is not None:
            history = solver_state.history.in_order()
            solver_state = solver_state.inner

        # Running out of steps shows in the controller's state.
        is_out_of_steps = solution.result == diffrax.RESULTS.max_steps_reached
        return Path(
            saved=saved,
            y=self._unpadded(last_y),
            history=history,
            controller_state=jax.lax.stop_gradient(solution.controller_state),
            solver_state=solver_state,
            solver_failed=~diffrax.is_okay(solution.result) & ~is_out_of_steps,
            history_overflowed=solution.result == HISTORY_OVERFLOW,
            refusal=refusal,
        )

    def _unpadded(self, y: Vector) -> Vector:
        """The model's variables, without what a `DelaySolver` puts after them."""
        return y[: self.flat.y.size]

    def max_steps(self, default: int) -> Int[Array, ""]:
        """The user's limit on the number of steps, or else the default."""
        given = self.options.max_steps
        return jnp.asarray(min(default, MAX_STEPS) if given is None else given).astype("int32")

    def tolerances(self) -> tuple[Scalar, Scalar]:
        """`rtol` and `atol`, without derivatives.

        The default `atol` shrinks with signals below 1, so that units of pA or A do as well.
        """
        rtol, atol = self.options.tolerances()
        if atol is None:
            signal = self._signal_size()
            atol = rtol * jnp.where(signal > 0, jnp.clip(signal, _SMALLEST_SIGNAL, 1), 1)
        return jax.lax.stop_gradient((jnp.asarray(rtol, float), jnp.asarray(atol, float)))

    def _signal_size(self) -> Scalar:
        """About the largest size of the input and the first variables."""
        upcoming = self.discontinuities.first + jnp.arange(_INPUT_PROBES)
        first_edges = self.discontinuities.times.at[upcoming].get(mode="clip")
        times = jnp.append(jnp.linspace(self.start, self.end, _INPUT_PROBES), first_edges)
        levels = values_of(jax.vmap(self.drive)(jnp.clip(times, self.start, self.end)))
        # An input of the model's own, such as a sigma, need not be in the units of the signal.
        for name in self.model.own_inputs():
            del levels[name]
        return abs(ravel((self.flat.y, levels))).max()
