"""A run with a temperature: steps along a Brownian path, each short beside the model's rates."""

import functools
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool

from pcdyn.core.continuous.branching import only_if
from pcdyn.core.continuous.brownian import Endless, no_coarser, power_of_two
from pcdyn.core.continuous.control import AbstractLanding, Attempt, Ending, Fixed, Progress, Rate
from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.continuous.method import MAX_STEPS
from pcdyn.core.continuous.problem import InitialValueProblem, Path
from pcdyn.core.continuous.solvers import AbstractAdapter, Compensated, Pinned, compensated
from pcdyn.core.continuous.stability import ROUGH_PRODUCTS, fastest_rate
from pcdyn.core.derivatives import constant, is_differentiated
from pcdyn.core.faults import Fault
from pcdyn.core.model import AbstractDampedModel

# Steps times the fastest rate, at the start. ShARK's variances are then within about 0.3 %. It is
# not 1/8, which would put round rates just where the step changes.
_USUAL_PACE = 0.13
# As the rates grow, the step is halved to stay below this, where variances are within 1.4 %.
_MAX_PACE = 2 * _USUAL_PACE
# The pace at which the user's own step is refused. Variances are 28 % too small there.
_MAX_OWN_PACE = 1.0
# The share by which the default step may enlarge the variance of a lightly damped layer.
_MAX_PUMPING = 0.01
_MAX_DEFAULT_STEPS = 10**8


class NoisyPath(NamedTuple):
    """A path, its longest step, what may be wrong with that, and what keeps a later run on it."""

    path: Path
    dt: Scalar
    faults: list[Fault]
    held: dict[str, Array]


def noisy_path(problem: InitialValueProblem) -> NoisyPath:
    """Steps on the multiples of dt. A continued run stays on its Brownian path."""
    method = problem.method
    first_rate = problem.rate(problem.start, problem.flat.y)
    dt, held = _step_and_source(problem, first_rate)

    usual_steps = _MAX_DEFAULT_STEPS if method.dt is None else MAX_STEPS
    limits = problem.limits(usual_steps)
    latest = jnp.maximum(abs(problem.start), abs(problem.end))
    is_too_long = problem.duration / dt > limits["max_steps"]
    is_too_long |= dt < 2 * jnp.finfo(dt.dtype).eps * latest
    limits["end"] = jnp.where(is_too_long, problem.start, problem.end)
    too_long = Fault(
        is_too_long,
        "This noisy run needs too many steps",
        "Use a shorter run, float64, a larger dt or max_steps, or Massless for a tiny mass.",
        "{:.3g} of {:g}",
        (problem.duration / dt, dt),
    )

    rounding = jnp.asarray(held.get("rounding", jnp.zeros_like(problem.flat.y)), float)
    solver = compensated(method.solver or diffrax.ShARK(), problem.flat.y, rounding)
    is_compensated = isinstance(solver, Compensated)
    controller = Fixed(**limits, grid=lambda n: (_steps_before(problem.start, dt) + n) * dt)
    if not problem.is_linear:
        is_default = method.dt is None
        telling = (_MAX_PACE if is_default else _MAX_OWN_PACE / 2) / dt
        rate = functools.partial(_telling_rate, problem, telling)
        solver = _Rated(solver, rate, first_rate, refines_path=is_default)
        if is_default:
            controller = _Halving(**limits, dt=dt, first_rate=first_rate)
    held = {"seed": held["seed"], "block": held["block"]}
    terms, sampled_terms = _terms(problem, dt, held)
    times = jnp.append(problem.timetable.times, jnp.stack([problem.start, problem.end]))
    path = problem.path(Pinned(solver, sampled_terms, is_differentiated(times)), terms, controller)

    state = path.solver_state
    highest_rate = first_rate
    if not problem.is_linear:
        highest_rate = state.highest
        state = state.inner
    if is_compensated:
        held = held | {"rounding": state[0]}
    hasty = Fault(
        method.dt is not None and ~(dt * highest_rate < _MAX_OWN_PACE),
        "The step is too long for the rates that this noisy run has reached",
        "Give a smaller dt, or leave it out.",
        "dt = {:g}, at a rate of {:.3g}",
        (dt, highest_rate),
    )
    return NoisyPath(path, dt, [too_long, hasty], held)


def _step_and_source(problem: InitialValueProblem, rate: Scalar) -> tuple[Scalar, dict[str, Any]]:
    """The longest step, and what picks the Brownian path."""
    method = problem.method
    usual = jnp.minimum(_USUAL_PACE / rate, constant(lambda: _ringing_step(problem)))
    if problem.memory is not None:
        usual = jnp.minimum(usual, problem.memory.shortest / 2)
    usual = power_of_two(jnp.where(usual < jnp.inf, usual, 1))
    held = problem.held.get("noise", {"seed": jnp.uint32(0), "block": usual})
    if method.seed is not None:
        held = held | {"seed": method.seed}
    if method.dt is not None:
        return jax.lax.stop_gradient(method.dt), held

    # A continued run keeps its step unless the model has changed much.
    is_kept = (usual / 4 < held["block"]) & (held["block"] < 4 * usual)
    dt = jnp.where(is_kept, held["block"], usual)
    bound = problem.drive.longest_step(problem.duration, 1)
    dt = jnp.where((dt > bound) & (bound > 0), power_of_two(bound), dt)
    return jax.lax.stop_gradient(dt), held


def _ringing_step(problem: InitialValueProblem) -> Scalar:
    """The longest step that pumps little energy into a ringing layer, beside what friction takes.

    At the frequency ω, steps of h add the share ω⁴ h³ / 4 in unit time, and friction takes γ / m.
    """
    model = problem.model
    if not isinstance(model, AbstractDampedModel):
        return jnp.array(jnp.inf)
    is_position = ravel_pytree(model.positions())[0] > 0
    ones = problem.flat.unravel(jnp.where(is_position, 0.0, 1.0))
    decays = -ravel_pytree(model.coasting(ones))[0]
    is_velocity = (decays > 0) & (ravel_pytree(model.diffusion())[0] != 0)

    def massive_part(y: Vector) -> Vector:
        return (is_position | is_velocity) * problem.flat.slope(y, problem.drive(problem.start))

    frequency = fastest_rate(massive_part, problem.flat.y)
    damping = jnp.min(decays, where=is_velocity, initial=jnp.inf)
    step = jnp.cbrt(4 * _MAX_PUMPING * damping / frequency) / frequency
    return jnp.where(step > 0, step, jnp.inf)


def _terms(problem: InitialValueProblem, dt: Scalar, source: dict[str, Any]) -> tuple[Any, Any]:
    """The terms for steps, and those for samples, whose path is as fine as they are close."""
    size = lx.DiagonalLinearOperator(ravel_pytree(problem.model.diffusion())[0].astype(float))

    def with_grain(grain: Scalar) -> diffrax.AbstractTerm:
        motion = Endless(**source, dt=dt, grain=grain, size=problem.flat.y.size)
        noise = diffrax.ControlTerm(lambda *_: size, motion)
        return diffrax.MultiTerm(diffrax.ODETerm(problem.slope), noise)

    gap = jax.lax.stop_gradient(jnp.ptp(problem.ts)) / max(problem.ts.size - 1, 1)
    return with_grain(dt), with_grain(jnp.where(gap > 0, jnp.clip(gap, dt / 1024, dt), dt))


def _steps_before(time: Scalar, dt: Scalar) -> Scalar:
    """The margin keeps rounding from leaving a first step of next to no length."""
    return jnp.floor(jax.lax.stop_gradient(time) / dt + 1e-3)


def _telling_rate(problem: InitialValueProblem, least: Scalar, t: Scalar, y: Vector) -> Scalar:
    """The fastest rate, or only a rough one if that is below the `least` that would matter."""
    rough = problem.rate(t, y, products=ROUGH_PRODUCTS)
    return only_if(~(rough <= least), lambda: problem.rate(t, y), rough)


def _longest_step(rate: Scalar) -> Scalar:
    """The longest power of two that keeps the pace. It is infinite for no rate."""
    step = _MAX_PACE / rate
    return jnp.where(step < jnp.inf, power_of_two(step), jnp.inf)


class _Rates(NamedTuple):
    """The rate at the start of a step, the highest so far, and the inner solver's state."""

    present: Scalar
    highest: Scalar
    inner: Any


class _Rated(AbstractAdapter):
    """Follows a nonlinear model's rate, and gives that at the end of a step in place of an error.

    Attributes:
        rate: The rate at a time and its variables.
        first_rate: That at the start.
        refines_path: Whether to make the Brownian path fine enough for the steps of `_Halving`.
    """

    rate: Rate
    first_rate: Scalar
    refines_path: bool

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> _Rates:
        return _Rates(self.first_rate, self.first_rate, self.inner.init(terms, t0, t1, y0, args))

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        rates = solver_state
        if self.refines_path:
            terms = no_coarser(terms, _longest_step(rates.present))
        y1, _, dense, state, result = self.inner.step(
            terms, t0, t1, y0, args, rates.inner, made_jump
        )
        rate = self.rate(t1, y1)
        return y1, rate[None], dense, _Rates(rate, jnp.maximum(rates.highest, rate), state), result


class _Halving(AbstractLanding):
    """Steps on the multiples of `dt`, or of a half, a quarter, … of it where the rates are high.

    A step that ends where the rates are far too high for it is taken again, on the same path.
    """

    dt: Scalar
    first_rate: Scalar

    def begin(self, terms: Any, t0: Scalar, y0: Vector) -> tuple[Scalar, Any]:
        length = jnp.minimum(self.dt, _longest_step(self.first_rate))
        return (_steps_before(t0, length) + 1) * length, None

    def judge(self, step: Attempt, now: Progress) -> tuple[Bool[Array, ""], Progress]:
        t0, t1, rate = jax.lax.stop_gradient((step.t0, step.t1, step.error[0]))
        is_finite = jnp.isfinite(step.y1).all() & (rate < jnp.inf)
        keep = is_finite & ((t1 - t0) * rate <= 2 * _MAX_PACE)

        # A step that overshoots finds rates that the model would never reach.
        retry = power_of_two(t1 - t0) / 2
        length = jnp.where(keep, jnp.minimum(self.dt, _longest_step(rate)), retry)
        reached = jnp.where(keep, t1, t0)
        eps = jnp.finfo(t0.dtype).eps
        is_stalled = (length < eps * jnp.maximum(abs(reached), self.dt)) | (~keep & (t1 == t0))
        ending = jnp.where(is_finite, Ending.STALLED, Ending.NOT_FINITE) * is_stalled
        aim = (jnp.floor(reached / length) + 1) * length
        time = jnp.where(keep, step.t1, step.t0)
        return keep, now._replace(time=time, aim=aim, ending=ending)
