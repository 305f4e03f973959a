"""The descent that finishes a relaxation among kinks, where conjugate gradients jam.

It is the spectral projected gradient method: steps along the force with Barzilai and Borwein's
length, which stop at kinks, under a line search that lets F rise for a while.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pcdyn.predictive.inference.clamping import ClampedHierarchy, States
from pcdyn.predictive.inference.kinks import Kinks, one_sided_forces, stopped_at_kinks
from pcdyn.predictive.inference.vectors import Scalar, add_scaled, dot, float_info, subtract

# Barzilai and Borwein's steps owe their speed to raising F at times. So a step is kept if it ends
# below the highest of this many earlier values.
_MEMORY = 10
# The next step after one that is refused, and the longest after one that is kept, as multiples.
_SHRINKAGE = 0.25
_MAX_GROWTH = 10.0
# A rise of F by fewer rounding errors than this is no evidence against a step.
_ROUNDING_ERRORS = 16
# A step evaluates the force on each side of the kinks.
_EVALUATIONS_PER_STEP = 2


class Iterate(NamedTuple):
    """Where the descent has got to."""

    states: States
    force: States
    """The steepest one-sided force."""
    residual: Scalar
    dt: Scalar
    recent_energies: Float[Array, " memory"]
    evaluations: Int[Array, ""] | int


def settle_among_kinks(
    problem: ClampedHierarchy,
    kinks: Kinks,
    start: States,
    threshold: Callable[[Int[Array, ""] | int], Scalar],
    spent: Int[Array, ""] | int,
    max_evaluations: int,
) -> Iterate:
    """Descend until the one-sided force is small, after `spent` evaluations made elsewhere."""
    force = one_sided_forces(problem.net_forces, kinks, start).steepest()
    first = Iterate(
        states=start,
        force=force,
        residual=problem.residual_of(force),
        dt=jnp.ones(()),
        recent_energies=jnp.full(_MEMORY, problem.free_energy(start)),
        evaluations=spent,
    )

    def goes_on(now: Iterate) -> Array:
        can_afford_step = now.evaluations + _EVALUATIONS_PER_STEP <= max_evaluations
        return (now.residual > threshold(now.evaluations)) & can_afford_step

    return jax.lax.while_loop(goes_on, lambda now: _step(problem, kinks, now), first)


def _step(problem: ClampedHierarchy, kinks: Kinks, now: Iterate) -> Iterate:
    """Try one step. If it raises F too much, stay and shorten the next."""
    direction = problem.precondition(now.force)
    target = add_scaled(now.states, now.dt, direction)
    states = stopped_at_kinks(kinks, now.states, target)

    forces = one_sided_forces(problem.net_forces, kinks, states)
    force = forces.steepest()

    # No unit has crossed a kink, so the middle of its step shows the side that it moved on.
    side = jax.tree.map(jnp.add, now.states, states)
    force_inside = forces.on_side(side)
    energy = _energy_after(problem, now, states, force_inside)
    kept = Iterate(
        states=states,
        force=force,
        residual=problem.residual_of(force),
        dt=_spectral_length(problem, now, states, force_inside),
        recent_energies=jnp.append(now.recent_energies[1:], energy),
        evaluations=now.evaluations + _EVALUATIONS_PER_STEP,
    )
    refused = now._replace(dt=_SHRINKAGE * now.dt, evaluations=kept.evaluations)

    highest = now.recent_energies.max()
    is_kept = energy <= highest + _ROUNDING_ERRORS * float_info().eps * abs(highest)
    return jax.tree.map(lambda x, y: jnp.where(is_kept, x, y), kept, refused)


def _energy_after(
    problem: ClampedHierarchy, before: Iterate, states: States, force: States
) -> Scalar:
    """The energy that the line search compares, at the end of a step."""
    if problem.model.is_plain:
        return problem.free_energy(states)
    # A user's layer may add a force that is not in F. So count the work, by the trapezoidal rule.
    step = subtract(states, before.states)
    return before.recent_energies[-1] - (dot(before.force, step) + dot(force, step)) / 2


def _spectral_length(
    problem: ClampedHierarchy, before: Iterate, states: States, force: States
) -> Scalar:
    """Barzilai and Borwein's shorter step length, from how the last step changed the force."""
    step = subtract(states, before.states)
    # A unit that stayed on its kink says nothing of the curvature.
    drop = subtract(before.force, force)
    drop = {name: jnp.where(step[name] == 0, 0, drop[name]) for name in step}

    curvature = dot(step, drop)
    longest = _MAX_GROWTH * before.dt
    spectral = curvature / dot(drop, problem.precondition(drop))
    return jnp.where(curvature > 0, jnp.minimum(spectral, longest), longest)
