"""Faults of a run's drive: values outside the model's limits, and jumps that no edge declares."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pcdyn.core.continuous.discontinuities import Times
from pcdyn.core.continuous.flat import Scalar, Vector, ravel
from pcdyn.core.continuous.problem import InitialValueProblem, Path
from pcdyn.core.derivatives import constant
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.internals import used_arguments
from pcdyn.core.model import Recalled, instantly
from pcdyn.core.model_input import differentiated_parts, edge_margin, users_terms

# Inputs are read at so many even times, as often as a solver reads one that may hide any feature.
_EVEN_TIMES = 1001
# They are read so many at a time, which bounds the memory.
_TIMES_PER_BATCH = 64
# A run stalls just short of a limit. So the limit is sought beyond its last time, by these shares
# of its length.
_SHARES_BEYOND = (0.0, 1e-12, 1e-9, 1e-7, 1e-5, 1e-4, 1e-3)
# A change by this share of a function's range, between neighbouring times, is a jump.
_MIN_JUMP = 1e-3
# So many halvings take any interval down to the resolution of float64.
_BISECTIONS = 56


def faults_before_run(problem: InitialValueProblem) -> list[Fault]:
    """What is wrong with the drive, as far as that does not depend on the variables."""
    faults = []
    for part in differentiated_parts(problem.drive):
        faults += [_undeclared_jump(term, problem) for term in users_terms(part)]

    start, y = problem.start, problem.flat.y
    if not _limit_faults(problem, start, y):
        return faults

    def occurrences(y: Vector) -> list[Array]:
        return [jnp.asarray(fault.occurred) for fault in _limit_faults(problem, start, y)]

    traced = jax.make_jaxpr(occurrences)(y).jaxpr
    edges = jnp.clip(problem.discontinuities.times, start, problem.end)
    times = jnp.concatenate([problem.ts, edges, jnp.linspace(start, problem.end, _EVEN_TIMES)])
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

    findings = constant(lambda: jax.lax.map(findings_at, times, batch_size=_TIMES_PER_BATCH))
    templates = _limit_faults(problem, problem.start, problem.flat.y)
    faults = []
    for template, (occurred, values) in zip(templates, findings, strict=True):
        quoted = tuple(value[occurred.argmax()] for value in values)
        faults.append(dataclasses.replace(template, occurred=occurred.any(), values=quoted))
    return faults


class _Interval(NamedTuple):
    start: Scalar
    end: Scalar


def _undeclared_jump(term: AbstractInput, problem: InitialValueProblem) -> Fault:
    """Whether a user's function jumps anywhere but on its edges.

    Its derivative shows nothing of such a jump, so the model would miss the impulse. The search
    takes the interval whose change its slopes explain least, and keeps halving that.
    """

    def value_and_slope(t: Scalar) -> tuple[Vector, Vector]:
        return jax.jvp(lambda t: ravel(term(t)).astype(float), (t,), (jnp.ones_like(t),))

    def unexplained(interval: _Interval) -> Scalar:
        first, first_slope = value_and_slope(interval.start)
        last, last_slope = value_and_slope(interval.end)
        trapezium = (interval.end - interval.start) * (first_slope + last_slope) / 2
        size = abs(last - first - trapezium).max()
        return jnp.where(jnp.isfinite(size) & (interval.end > interval.start), size, 0)

    def worse_half(_: int, interval: _Interval) -> _Interval:
        middle = (interval.start + interval.end) / 2
        in_first = unexplained(_Interval(interval.start, middle))
        is_first = in_first > unexplained(_Interval(middle, interval.end))
        start = jnp.where(is_first, interval.start, middle)
        return _Interval(start, end=jnp.where(is_first, middle, interval.end))

    def search() -> tuple[Bool[Array, ""], Scalar]:
        intervals = _between_edges(term, problem.start, problem.end)
        worst = jax.lax.map(unexplained, intervals, batch_size=_TIMES_PER_BATCH).argmax()
        first = _Interval(intervals.start[worst], intervals.end[worst])
        last = jax.lax.fori_loop(0, _BISECTIONS, worse_half, first)

        def size_at(t: Scalar) -> Scalar:
            return abs(ravel(term(t))).max()

        sizes = jax.lax.map(size_at, intervals.end, batch_size=_TIMES_PER_BATCH)
        # At a kink, or where the function is only steep, its slopes bound its change.
        (first_value, first_slope), (last_value, last_slope) = map(value_and_slope, last)
        bound = 2 * (last.end - last.start) * jnp.maximum(abs(first_slope), abs(last_slope))
        excess = abs(last_value - first_value) - bound
        return (excess > _MIN_JUMP * jnp.nanmax(sizes)).any(), last.end

    has_jump, time = constant(search)
    return Fault(
        has_jump,
        "The model reads the derivative of an input that jumps at a time which is not among its "
        "edges",
        "Use a Step, or declare the time, as in Function(f, edges=[1.0]).",
        "t = {:g}",
        (time,),
        InputError,
    )


def _between_edges(term: AbstractInput, start: Scalar, end: Scalar) -> Any:
    """Short `_Interval`s that cover a run, stacked, and keep clear of the edges of an input."""
    edges = jnp.clip(term.edges(), start, end)
    times: Float[Array, " times"] = jnp.sort(
        jnp.append(jnp.linspace(start, end, _EVEN_TIMES), edges)
    )
    margins = jnp.where(jnp.isin(times, term.edges()), edge_margin(times), 0)
    # A function may also jump at the very start, so the first interval begins just before it.
    margins = jnp.where((times == start) & (margins == 0), -edge_margin(times), margins)
    return _Interval((times + margins)[:-1], (times - margins)[1:])
