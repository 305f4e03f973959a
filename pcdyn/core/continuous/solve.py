"""Solve a continuous run with the kind of steps that it calls for, and say how that went."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from pcdyn.core.continuous.adaptive import adaptive_path
from pcdyn.core.continuous.control import ending_faults
from pcdyn.core.continuous.fixed import fixed_path
from pcdyn.core.continuous.flat import Vector
from pcdyn.core.continuous.noisy import noisy_path
from pcdyn.core.continuous.problem import InitialValueProblem
from pcdyn.core.faults import Fault


class Shortfall(NamedTuple):
    """Defaults that did not suffice: whether the run needs a longer history, or implicit steps."""

    forgot: Any
    stiff: Any


class Solution(NamedTuple):
    """What was observed at each sample, what a later run needs, and how the solve went."""

    observed: PyTree[Array]
    y: Vector
    held: dict[str, Any]
    stats: dict[str, Array]
    faults: list[Fault]
    shortfall: Shortfall


def solve(problem: InitialValueProblem) -> Solution:
    """Take noisy, adaptive or fixed steps."""
    held = {}
    stiff = jnp.array(False)
    dt = None
    faults = []
    if problem.model.is_stochastic:
        path, dt, faults, held["noise"] = noisy_path(problem)
    elif problem.method.is_adaptive:
        path, stiff = adaptive_path(problem)
    else:
        path, dt, faults = fixed_path(problem)

    if problem.memory is not None and path.history is not None:
        held["past"] = path.history._asdict()
        steps = len(path.history.starts)
        cause = f"A delay reaches back over more than the {steps:,} steps that are remembered"
        forgot = Fault(path.forgot, cause, f"Pass history={8 * steps}, or loosen rtol.")
        faults = [*problem.memory.faults(dt), forgot, *faults]
    if dt is not None:
        faults = problem.drive.step_faults(dt) + faults
    faults += ending_faults(path.progress, path.solver_failed)

    observed = path.saved
    if problem.in_bulk:
        observed = jax.vmap(problem.observed)(problem.ts, path.saved)
    stats = {"steps": path.progress.steps, "stiff": stiff}
    return Solution(observed, path.y, held, stats, faults, Shortfall(path.forgot, stiff))
