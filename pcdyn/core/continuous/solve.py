"""Solve a continuous run with the kind of steps that it calls for, and say how that went."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.core.continuous.adaptive import adaptive_path
from pcdyn.core.continuous.control import Ending, ending_faults
from pcdyn.core.continuous.drive_checks import faults_before_run, faults_of_failed_run
from pcdyn.core.continuous.fixed import fixed_path
from pcdyn.core.continuous.flat import Vector
from pcdyn.core.continuous.history import HISTORY_GROWTH, History
from pcdyn.core.continuous.noisy import noisy_path
from pcdyn.core.continuous.problem import InitialValueProblem
from pcdyn.core.faults import Fault, diagnose


class Needs(NamedTuple):
    """What a run found that it needs, which another attempt could give it."""

    longer_history: Bool[Array, ""]
    implicit_steps: Bool[Array, ""]


class Solution(NamedTuple):
    """A solved problem.

    Attributes:
        recordings: What was observed at each sample, by path.
        y: The last variables.
        held: What else a later run needs, to continue this one.
        stats: The solver's statistics.
        faults: What may have gone wrong, with causes before their consequences.
        needs: What of that another attempt could mend.
    """

    recordings: dict[str, Array]
    y: Vector
    held: dict[str, Any]
    stats: dict[str, Array]
    faults: list[Fault]
    needs: Needs


def solve(problem: InitialValueProblem) -> Solution:
    """Take noisy, adaptive or fixed steps, and gather the recordings and the faults."""
    # A run whose drive is at fault could take very many steps before it failed.
    faults = problem.edge_faults + faults_before_run(problem)
    if faults:
        problem.end = jnp.where(diagnose(faults).index < 0, problem.end, problem.start)

    held = {}
    is_stiff = jnp.array(False)
    dt = None  # Adaptive steps have no one length.
    step_faults = []
    if problem.model.is_stochastic:
        path, dt, step_faults, held["noise"] = noisy_path(problem)
    elif problem.options.is_adaptive:
        path, is_stiff = adaptive_path(problem)
    else:
        path, dt, step_faults = fixed_path(problem)

    # Only the first fault is reported, so a step that is too long comes before what it causes.
    if dt is not None:
        faults += problem.drive.step_faults(dt)
    if problem.delays is not None and path.history is not None:
        held["past"] = path.history._asdict()
        faults += problem.delays.faults(dt)
        faults.append(_overflow_fault(path.history, path.history_overflowed))
    if problem.impulses is not None and path.refusal is not None:
        held["jets"] = problem.impulses.last_jets()
        faults += path.refusal.faults()
    faults += faults_of_failed_run(problem, path, path.controller_state.ending != Ending.FINISHED)
    faults += step_faults
    faults += ending_faults(path.controller_state, path.solver_failed)

    recordings = path.saved
    if problem.observes_afterwards:  # The solver saved the variables themselves.
        recordings = jax.vmap(problem.observed)(problem.ts, path.saved)
    stats = {"steps": path.controller_state.steps, "stiff": is_stiff}
    needs = Needs(longer_history=path.history_overflowed, implicit_steps=is_stiff)
    return Solution(recordings, path.y, held, stats, faults, needs)


def _overflow_fault(history: History, has_overflowed: Bool[Array, ""]) -> Fault:
    return Fault(
        has_overflowed,
        f"A delay reaches back over more than the {history.capacity:,} steps that are remembered",
        f"Pass history={HISTORY_GROWTH * history.capacity}, or loosen rtol.",
    )
