"""The choice of solver, tolerances and step limits for a continuous run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from pcdyn.core.continuous.control import Adaptive, Fixed, outcome_faults
from pcdyn.core.continuous.flat import Scalar, Span, Vector, flatten
from pcdyn.core.continuous.loops import Mode, Problem, with_diffeqsolve, with_shortcut
from pcdyn.core.continuous.solvers import Automatic, WithinStep, inside
from pcdyn.core.continuous.stability import instability
from pcdyn.core.continuous.stiffness import MAX_DENSE_VARIABLES, stiffness
from pcdyn.core.continuous.tangents import edges_of, resting_step
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput, Constant, Function
from pcdyn.core.model import AbstractModel

MAX_STEPS = 10**9


class Method(NamedTuple):
    """How to step. None stands for the default."""

    solver: diffrax.AbstractSolver | None
    dt: Scalar | None
    rtol: Scalar | None
    atol: Scalar | None
    max_steps: Scalar | None


class Solution(NamedTuple):
    """What `save` gave at each sample, the final variables, and how the solve went."""

    saved: PyTree[Array]
    flow: PyTree[Array]
    stats: dict[str, Array]
    faults: list[Fault]


def solve(
    model: AbstractModel,
    drive: AbstractInput,
    flow: PyTree[Array],
    span: Span,
    ts: Float[Array, " samples"],
    save: Callable[[Scalar, Vector], PyTree[Array]] | None,
    method: Method,
    mode: Mode,
) -> Solution:
    """Integrate over `span`, and apply `save` to the flattened variables at each of `ts`."""
    start, end = span
    y0, unravel, slope = flat = flatten(model, flow)

    @jax.jit
    def field(t: Scalar, y: Vector, step: Span) -> Vector:
        return slope(y, drive(inside(t, step)))

    edges = edges_of(drive).astype(y0.dtype)
    rtol, atol = jax.lax.stop_gradient(_tolerances(method, drive, y0, span, edges))
    max_steps = _step_limit(method, y0.size, edges.size + ts.size)
    shared: dict[str, Any] = {
        "edges": edges,
        "end": end,
        "max_steps": max_steps,
        "rtol": rtol,
        "atol": atol,
    }
    solver, stiff = method.solver or Automatic(), jnp.array(False)
    is_implicit = isinstance(solver, diffrax.AbstractImplicitSolver)

    if method.dt is None:
        duration = end - start
        longest = _longest_step(drive, duration, ts.size)
        fast = None if method.solver else stiffness(model, flat, drive(start))
        if fast is not None:
            # Explicit steps are stable up to about 3 / rate. An implicit one costs about ten.
            stable = 3 / abs(fast.rate)
            implicit_steps = 200 + ts.size + 10 * jnp.sum(edges < end) + duration / longest
            stiff = duration / stable > 10 * implicit_steps
            longest = jnp.where(stiff, longest, jnp.minimum(longest, stable))
            solver = Automatic(stiff, fast.resolvent)
        resting = resting_step(model, flow, drive(start), drive)
        resting = jnp.where(stiff | is_implicit, jnp.maximum(resting, duration / 500), resting)
        longest, resting = jax.lax.stop_gradient((longest, resting))
        controller = Adaptive(**shared, longest=longest, resting=resting, samples=ts, land=stiff)
    else:
        controller = Fixed(**shared, start=start, dt=abs(method.dt))

    problem = Problem(field, y0, start, ts, WithinStep(solver), controller)
    if method.solver is None and save is None and y0.size <= MAX_DENSE_VARIABLES:
        saved, y1, progress, solver_failed = with_shortcut(problem, mode)
    else:
        saved, y1, progress, solver_failed = with_diffeqsolve(problem, mode, save)

    faults = [] if method.dt is None else drive.step_faults(method.dt)
    if method.dt is not None and not is_implicit:
        faults.append(instability(solver, method.dt, span, field, (y0, y1)))
    faults += outcome_faults(progress, solver_failed)
    return Solution(saved, unravel(y1), {"steps": progress.steps, "stiff": stiff}, faults)


def _tolerances(
    method: Method, drive: AbstractInput, y0: Vector, span: Span, edges: Array
) -> tuple[Scalar, Scalar]:
    """The default `atol` shrinks with signals below 1, so that units of pA or A do as well."""
    rtol = (1e-9 if y0.dtype == jnp.float64 else 1e-6) if method.rtol is None else method.rtol
    if method.atol is not None:
        return jnp.asarray(rtol), method.atol
    probes = jnp.concatenate([jnp.linspace(*span, 16), jnp.clip(edges[:16], *span)])
    signal = abs(ravel_pytree((y0, jax.vmap(drive)(probes)))[0]).max()
    return jnp.asarray(rtol), rtol * jnp.where(signal > 0, jnp.clip(signal, 1e-20, 1), 1)


def _step_limit(method: Method, variables: int, stops: int) -> Array:
    """By default, what a few seconds buy a small model, since nothing interrupts compiled code."""
    if method.max_steps is not None:
        return method.max_steps.astype(jnp.int32)
    budget = max(10**7 // (1 + variables // 32), 10**5) + 100 * stops
    return jnp.int32(min(budget, MAX_STEPS) if method.dt is None else MAX_STEPS)


def _longest_step(drive: AbstractInput, duration: Scalar, samples: int) -> Scalar:
    if drive.max_step is not None:
        return jnp.asarray(drive.max_step, duration.dtype)
    is_opaque = isinstance(drive, Function) or not (
        drive.edges().size or isinstance(drive, Constant)
    )
    return duration / max(1000, samples) if is_opaque else jnp.full_like(duration, jnp.inf)
