"""The method that the arguments of `relax` or `learn` ask for."""

import math
from typing import Any

import diffrax

from pcdyn.core.continuous.method import as_number
from pcdyn.core.continuous.solvers import check_solver
from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError
from pcdyn.core.faults import is_traced
from pcdyn.predictive.inference.methods import (
    AbstractRelaxation,
    Integration,
    Steps,
    StepsToRest,
    Sweeps,
)

DEFAULT_TOLERANCE = 1e-4
DEFAULT_MAX_STEPS = 10_000

# A duration that rounding puts just above a whole number of steps should not get one more.
_DURATION_SLACK = 1e-6


def choose_method(
    *,
    steps: int | None,
    sweeps: int | None,
    duration: float | None,
    dt: float | None,
    solver: diffrax.AbstractSolver | None,
    tolerance: float,
    max_steps: int,
) -> AbstractRelaxation:
    """Check these arguments, which `relax` documents, and build their method."""
    step_length = as_number("dt", dt)
    end_time = as_number("duration", duration)
    share = as_number("tolerance", tolerance)
    max_steps = as_count(max_steps, "max_steps")

    if share is None or not (is_traced(share) or 0 < share <= 1):
        raise InputError(f"tolerance must be above 0 and at most 1, but got {tolerance}.")
    ends = [end for end in (steps, sweeps, duration) if end is not None]
    if len(ends) > 1:
        raise InputError("Give only one of steps=..., sweeps=... and duration=....")

    if sweeps is not None:
        if dt is not None or solver is not None:
            raise InputError("Sweeps choose their own steps. Leave out dt and solver.")
        return Sweeps(share, max_steps, as_count(sweeps, "sweeps"))

    if solver is not None or (duration is not None and dt is None):
        solver = _as_adaptive_solver(solver)
        if steps is not None or dt is not None:
            raise InputError("An adaptive solver chooses its steps. Leave out steps and dt.")
        return Integration(share, max_steps, solver, end_time)

    if duration is not None:
        steps, step_length = _equal_steps(end_time, step_length)
    if steps is None:
        return StepsToRest(share, max_steps, step_length)

    if isinstance(steps, int) and steps > max_steps:
        raise InputError(
            f"This takes {steps} steps, and max_steps is {max_steps}. "
            "Take fewer or longer steps, or raise max_steps."
        )
    return Steps(share, max_steps, step_length, as_count(steps, "steps", least=0))


def _as_adaptive_solver(solver: diffrax.AbstractSolver | None) -> diffrax.AbstractSolver:
    """The user's solver, checked, or else the default."""
    solver = solver or diffrax.Tsit5()
    check_solver(solver, None)
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise InputError(
            f"solver must be adaptive, such as diffrax.Tsit5(), not {type(solver).__name__}. "
            "For a fixed step, give dt=... alone."
        )
    return solver


def _equal_steps(duration: Any, dt: Any) -> tuple[int, Any]:
    """The count and length of the fewest equal steps, of at most `dt`, that fill a duration."""
    if is_traced(duration, dt):
        raise InputError("The number of steps must be known when tracing. Give steps=....")
    steps = math.ceil(duration * (1 - _DURATION_SLACK) / dt)
    if steps == 0:
        return 0, dt
    return steps, as_number("dt", duration / steps)
