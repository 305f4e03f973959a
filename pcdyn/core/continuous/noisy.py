"""A run with a temperature: steps along a Brownian path, each short beside the model's rates."""

from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Int

from pcdyn.core.continuous.branching import only_if
from pcdyn.core.continuous.brownian import BlockBrownianPath, power_of_two
from pcdyn.core.continuous.control import AbstractController, FixedController
from pcdyn.core.continuous.flat import Scalar, Vector, diffusion_of, ravel
from pcdyn.core.continuous.method import MAX_STEPS
from pcdyn.core.continuous.noisy_control import (
    MAX_SCALED_STEP,
    USUAL_SCALED_STEP,
    HalvingController,
    PinnedToPath,
    RateState,
    RateTracking,
    steps_before,
)
from pcdyn.core.continuous.problem import InitialValueProblem, Path
from pcdyn.core.continuous.stability import ROUGH_ITERATIONS, fastest_rate
from pcdyn.core.continuous.timing import shortest_fixed_step
from pcdyn.core.continuous.wrappers import KahanState, compensated
from pcdyn.core.derivatives import constant, is_differentiated
from pcdyn.core.faults import Fault
from pcdyn.core.model import AbstractDampedModel

# The user's own step is refused from this length on, times the rate. Variances are 28 % too small
# there.
_MAX_USERS_SCALED_STEP = 1.0
# The share by which the default step may enlarge the variance of a lightly damped layer.
_MAX_VARIANCE_GAIN = 0.01
# A continued run keeps its step unless the model calls for one that differs by this factor.
_STEP_CHANGE_FACTOR = 4
# Samples are resolved on the Brownian path up to so many in one step.
_MAX_SAMPLES_PER_STEP = 1024
_MAX_DEFAULT_STEPS = 10**8


class NoisyPath(NamedTuple):
    """A path, its longest step, what may be wrong with that, and what keeps a later run on it."""

    path: Path
    dt: Scalar
    faults: list[Fault]
    held: dict[str, Array]


class _NoiseSource(NamedTuple):
    """What picks a `BlockBrownianPath`. A `State` holds these fields by name."""

    seed: Int[Array, ""]
    block: Scalar


def noisy_path(problem: InitialValueProblem) -> NoisyPath:
    """Step on the multiples of dt. A continued run stays on its Brownian path."""
    first_rate = problem.rate(problem.start, problem.flat.y)
    suitable_step = _suitable_step(problem, first_rate)
    source = _noise_source(problem, suitable_step)
    dt = _step(problem, suitable_step, source)

    controller, too_many_steps = _controller(problem, dt, first_rate)
    terms = _terms(problem, source, dt, resolution=dt)
    terms_for_samples = _terms(problem, source, dt, _resolution_for_samples(problem, dt))
    times = jnp.append(problem.discontinuities.times, jnp.stack([problem.start, problem.end]))
    inner = _solver(problem, dt, first_rate)
    solver = PinnedToPath(inner, terms_for_samples, is_differentiated(times))
    path = problem.path(solver, terms, controller)

    held = source._asdict()
    highest_rate = first_rate
    state = path.solver_state
    if isinstance(state, RateState):
        highest_rate = state.highest
        state = state.inner
    if isinstance(state, KahanState):
        held["rounding"] = state.remainder

    step_too_long = Fault(
        problem.options.dt is not None and ~(dt * highest_rate < _MAX_USERS_SCALED_STEP),
        "The step is too long for the rates that this noisy run has reached",
        "Give a smaller dt, or leave it out.",
        "dt = {:g}, at a rate of {:.3g}",
        (dt, highest_rate),
    )
    return NoisyPath(path, dt, [too_many_steps, step_too_long], held)


def _suitable_step(problem: InitialValueProblem, rate: Scalar) -> Scalar:
    """The power of two that suits the model's first rate, its damping and its delays."""
    step = jnp.minimum(USUAL_SCALED_STEP / rate, constant(lambda: _ringing_step(problem)))
    if problem.delays is not None:
        step = jnp.minimum(step, problem.delays.shortest / 2)
    return power_of_two(jnp.where(step < jnp.inf, step, 1))


def _ringing_step(problem: InitialValueProblem) -> Scalar:
    """The longest step that pumps little energy into a ringing layer, beside what friction takes.

    At the frequency ω, steps of h add the share ω⁴ h³ / 4 in unit time, and friction takes γ / m.
    """
    model = problem.model
    if not isinstance(model, AbstractDampedModel):
        return jnp.array(jnp.inf)

    # Without a force, a velocity of 1 decays at the rate γ / m.
    is_position = ravel(model.positions()) > 0
    unit_velocities = problem.flat.unravel(jnp.where(is_position, 0.0, 1.0))
    decays = -ravel(model.coasting(unit_velocities))
    is_noisy_velocity = (decays > 0) & (ravel(diffusion_of(model)) != 0)
    damping = jnp.min(decays, where=is_noisy_velocity, initial=jnp.inf)

    def massive_part(y: Vector) -> Vector:
        slope = problem.flat.slope(y, problem.drive(problem.start))
        return jnp.where(is_position | is_noisy_velocity, slope, 0)

    frequency = fastest_rate(massive_part, problem.flat.y)
    step = jnp.cbrt(4 * _MAX_VARIANCE_GAIN * damping / frequency) / frequency
    return jnp.where(step > 0, step, jnp.inf)


def _noise_source(problem: InitialValueProblem, suitable_step: Scalar) -> _NoiseSource:
    """That of the run which this one continues, or else a new one. A given seed overrides."""
    earlier = problem.held.get("noise")
    if earlier is None:
        source = _NoiseSource(seed=jnp.uint32(0), block=suitable_step)
    else:
        source = _NoiseSource(earlier["seed"], earlier["block"])
    seed = problem.options.seed
    return source if seed is None else source._replace(seed=seed)


def _step(problem: InitialValueProblem, suitable: Scalar, source: _NoiseSource) -> Scalar:
    """The run's longest step."""
    if problem.options.dt is not None:
        return jax.lax.stop_gradient(problem.options.dt)

    block = source.block
    is_near = (suitable / _STEP_CHANGE_FACTOR < block) & (block < _STEP_CHANGE_FACTOR * suitable)
    dt = jnp.where(is_near, block, suitable)

    # The path must not depend on how often it is sampled, so the input is told of one sample.
    input_bound = problem.drive.longest_step(problem.duration, 1)
    dt = jnp.where((dt > input_bound) & (input_bound > 0), power_of_two(input_bound), dt)
    return jax.lax.stop_gradient(dt)


def _controller(
    problem: InitialValueProblem, dt: Scalar, first_rate: Scalar
) -> tuple[AbstractController, Fault]:
    """The controller, and the fault of a run with too many steps. Such a run is not started."""
    is_default_step = problem.options.dt is None
    max_steps = problem.max_steps(default=_MAX_DEFAULT_STEPS if is_default_step else MAX_STEPS)
    steps = problem.duration / dt
    are_too_many = (steps > max_steps) | (dt < shortest_fixed_step(problem.start, problem.end))
    fault = Fault(
        are_too_many,
        "This noisy run needs too many steps",
        "Use a shorter run, float64, a larger dt or max_steps, or Massless for a tiny mass.",
        "{:.3g} of {:g}",
        (steps, dt),
    )
    end = jnp.where(are_too_many, problem.start, problem.end)

    if is_default_step and not problem.is_linear:
        return HalvingController(problem.discontinuities, end, max_steps, dt, first_rate), fault

    def multiple_of_dt(n: Int[Array, ""]) -> Scalar:
        return (steps_before(problem.start, dt) + n) * dt

    return FixedController(problem.discontinuities, end, max_steps, multiple_of_dt), fault


def _solver(problem: InitialValueProblem, dt: Scalar, first_rate: Scalar) -> diffrax.AbstractSolver:
    """The user's solver or ShARK, which follows the model's rate if that can change."""
    y0 = problem.flat.y
    remainder = problem.held.get("noise", {}).get("rounding", jnp.zeros_like(y0))
    solver = problem.options.solver or diffrax.ShARK()
    solver = compensated(solver, y0, jnp.asarray(remainder, float))
    if problem.is_linear:
        return solver

    # A rough rate is mostly within a factor of 2 of the true one. It will do if twice that would
    # still not have the step rejected, or the run refused.
    is_default_step = problem.options.dt is None
    harmless_rate = (MAX_SCALED_STEP if is_default_step else _MAX_USERS_SCALED_STEP / 2) / dt

    def rate_at(t: Scalar, y: Vector) -> Scalar:
        rough = problem.rate(t, y, iterations=ROUGH_ITERATIONS)
        return only_if(~(rough <= harmless_rate), lambda: problem.rate(t, y), rough)

    return RateTracking(solver, rate_at, first_rate, refines_path=is_default_step)


def _terms(
    problem: InitialValueProblem, source: _NoiseSource, dt: Scalar, resolution: Scalar
) -> diffrax.AbstractTerm:
    """The drift, and additive noise on a Brownian path of this resolution."""
    diffusion = lx.DiagonalLinearOperator(ravel(diffusion_of(problem.model)))
    size = problem.flat.y.size
    brownian = BlockBrownianPath(source.seed, source.block, dt, resolution, size)  # pyright: ignore[reportCallIssue]
    noise = diffrax.ControlTerm(lambda t, y, context: diffusion, brownian)
    return diffrax.MultiTerm(diffrax.ODETerm(problem.slope), noise)


def _resolution_for_samples(problem: InitialValueProblem, dt: Scalar) -> Scalar:
    """Samples within a step need a path that is as fine as they are close."""
    mean_gap = jax.lax.stop_gradient(jnp.ptp(problem.ts)) / max(problem.ts.size - 1, 1)
    return jnp.where(mean_gap > 0, jnp.clip(mean_gap, dt / _MAX_SAMPLES_PER_STEP, dt), dt)
