"""Faults of a run's drive: values outside the model's limits, and jumps that no edge declares."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.core.continuous.discontinuities import Times
from pcdyn.core.continuous.flat import Scalar, Vector
from pcdyn.core.continuous.problem import InitialValueProblem, Path
from pcdyn.core.continuous.undeclared_jumps import EVEN_TIMES, TIMES_PER_BATCH, undeclared_jumps
from pcdyn.core.derivatives import constant
from pcdyn.core.faults import Fault
from pcdyn.core.internals import used_arguments
from pcdyn.core.model import Recalled, instantly

# A run stalls just short of a limit. So the limit is sought beyond its last time, by these shares
# of its length.
_SHARES_BEYOND = (0.0, 1e-12, 1e-9, 1e-7, 1e-5, 1e-4, 1e-3)


def faults_before_run(problem: InitialValueProblem) -> list[Fault]:
    """What is wrong with the drive, as far as that does not depend on the variables."""
    faults = undeclared_jumps(problem.drive, problem.start, problem.end)

    start, y = problem.start, problem.flat.y
    if not _limit_faults(problem, start, y):
        return faults

    def occurrences(y: Vector) -> list[Array]:
        return [jnp.asarray(fault.occurred) for fault in _limit_faults(problem, start, y)]

    traced = jax.make_jaxpr(occurrences)(y).jaxpr
    edges = jnp.clip(problem.discontinuities.times, start, problem.end)
    times = jnp.concatenate([problem.ts, edges, jnp.linspace(start, problem.end, EVEN_TIMES)])
    for number, fault in enumerate(_limit_faults_at_any(problem, times, lambda t: y)):
        (reads_variables,) = used_arguments(traced, number)
        if not reads_variables:
            faults.append(fault)
    return faults


def faults_of_failed_run(
    problem: InitialValueProblem, path: Path, has_failed: Bool[Array, ""]
) -> list[Fault]:
    """The limits on the drive that a run was about to cross when it failed."""
    if not _limit_faults(problem, problem.start, problem.flat.y):
        return []
    time = path.controller_state.time
    slope = jnp.nan_to_num(problem.flat.slope(path.y, problem.drive(time)))
    times = time + problem.duration * jnp.array(_SHARES_BEYOND)
    faults = _limit_faults_at_any(problem, times, lambda t: path.y + (t - time) * slope)
    return [dataclasses.replace(x, occurred=has_failed & x.occurred) for x in faults]


def _limit_faults(problem: InitialValueProblem, t: Scalar, y: Vector) -> list[Fault]:
    """The model's `drive_faults` at one time, if its variables had always been `y`."""
    flow = problem.flat.unravel(y)
    past = {}
    for name, lag in problem.model.lags().items():
        level = problem.drive(t - lag.time) if lag.reads_input else None
        past |= instantly({name: lag}, flow, level)
    level = problem.drive(t)
    return problem.model.drive_faults(flow, Recalled(level, past) if past else level)


def _limit_faults_at_any(
    problem: InitialValueProblem, times: Times, variables_at: Callable[[Scalar], Vector]
) -> list[Fault]:
    """Each of the `_limit_faults`, as it is at the first of these times at which it occurs."""

    def findings_at(t: Scalar) -> list[tuple[Array, Any]]:
        faults = _limit_faults(problem, t, variables_at(t))
        return [(jnp.any(fault.occurred), fault.values) for fault in faults]

    findings = constant(lambda: jax.lax.map(findings_at, times, batch_size=TIMES_PER_BATCH))
    templates = _limit_faults(problem, problem.start, problem.flat.y)
    faults = []
    for template, (occurred, values) in zip(templates, findings, strict=True):
        quoted = tuple(value[occurred.argmax()] for value in values)
        faults.append(dataclasses.replace(template, occurred=occurred.any(), values=quoted))
    return faults
