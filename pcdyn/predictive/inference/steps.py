"""Steps that move all layers at once, at one force evaluation each.

Both kinds hold the present `states`, say where they want the force (`probe`), and `advance` with
the force from there.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from pcdyn.predictive.inference.clamping import ClampedHierarchy, States, states_of
from pcdyn.predictive.inference.vectors import (
    Scalar,
    add_scaled,
    dot,
    safe_divide,
    subtract,
    zeros_like,
)
from pcdyn.predictive.layers import Motion

# Stretching a step by more than 2 would amplify errors in the interpolated force. Such a step is
# probed again instead, at up to 10 times its length.
_MAX_STRETCH = 2.0
_MAX_GROWTH = 10.0


class FixedStep(NamedTuple):
    """Each layer's own `step`, of length `dt`.

    For a `Massive` layer it is stable while dt² k < 4 m + 2 γ dt, where k is the largest curvature.
    """

    flow: dict[str, Motion]
    dt: Scalar

    @property
    def states(self) -> States:
        return states_of(self.flow)

    @property
    def probe(self) -> States:
        return self.states

    def advance(self, problem: ClampedHierarchy, force: States) -> "FixedStep":
        flow = {
            name: layer.step(self.flow[name], force[name], self.dt)
            for name, layer in problem.free_layers.items()
        }
        return FixedStep(flow, self.dt)


class _LineSearch(NamedTuple):
    """The outcome of a search along the velocity."""

    states: States
    force: States
    stretch: Scalar
    """The best length of the step, as a multiple of the length that was probed."""
    must_probe_again: Bool[Array, ""]
    """Whether that was too far beyond the probe to trust. If so, the states have not moved."""


class ConjugateGradients(NamedTuple):
    """The same motion, with its step, mass and friction set from the curvature as it goes.

    This is the nonlinear method of conjugate gradients, with a preconditioner. Its direction of
    search is the velocity. The share of the velocity that survives the friction, m / (m + γ dt), is
    Polak and Ribière's β. On a quadratic F these are the best settings for every step. β can pass 1
    for a step, as if the friction were negative. Massless layers keep no velocity.

    Attributes:
        states: Where the motion has got to.
        velocity: The direction of the next step.
        dt: The length at which the next step is probed.
        force: The net force at `states`. It is interpolated, and not evaluated there.
        squared_force: Its inner product with its preconditioned self.
        rounding_residual: The residual below which the motion stops.
    """

    states: States
    velocity: States
    dt: Scalar
    force: States
    squared_force: Scalar
    rounding_residual: Scalar

    @classmethod
    def at_rest(cls, problem: ClampedHierarchy, states: States) -> "ConjugateGradients":
        """With no velocity, the first probe is at `states`, and only finds the force there."""
        return cls(
            states=states,
            velocity=zeros_like(states),
            dt=jnp.ones(()),
            force=zeros_like(states),
            squared_force=jnp.zeros(()),
            rounding_residual=problem.rounding_residual(states),
        )

    @property
    def probe(self) -> States:
        return add_scaled(self.states, self.dt, self.velocity)

    def advance(self, problem: ClampedHierarchy, force: States) -> "ConjugateGradients":
        search = self._secant_search(problem.net_forces(self.probe, force))

        preconditioned = problem.precondition(search.force)
        squared_force = dot(search.force, preconditioned)
        beta = self._polak_ribiere(squared_force, preconditioned)
        # A force that is all rounding error shows no direction.
        is_at_rest = dot(preconditioned, preconditioned) <= self.rounding_residual**2

        velocity = {}
        for name, layer in problem.free_layers.items():
            direction = preconditioned[name]
            has_mass = layer.at_rest(search.states[name]).velocity is not None
            if has_mass:
                direction = beta * self.velocity[name] + direction
            direction = jnp.where(is_at_rest, 0, direction)
            velocity[name] = jnp.where(search.must_probe_again, self.velocity[name], direction)

        return self._replace(
            states=search.states,
            velocity=velocity,
            dt=search.stretch * self.dt,
            force=search.force,
            squared_force=squared_force,
        )

    def _secant_search(self, probed_force: States) -> _LineSearch:
        """Step to where the force along the velocity vanishes, if it changes linearly."""
        force_change = subtract(probed_force, self.force)
        descent = dot(self.force, self.velocity)
        curvature = -dot(force_change, self.velocity)

        # Where F is flat or curves downwards, the lower bound limits how much the step grows.
        curvature = jnp.maximum(curvature, descent / _MAX_GROWTH)
        stretch = safe_divide(descent, curvature, where=descent > 0, otherwise=1.0)

        must_probe_again = stretch > _MAX_STRETCH
        taken = jnp.where(must_probe_again, 0, stretch)
        states = add_scaled(self.states, taken * self.dt, self.velocity)
        force = add_scaled(self.force, taken, force_change)
        return _LineSearch(states, force, stretch, must_probe_again)

    def _polak_ribiere(self, squared_force: Scalar, preconditioned: States) -> Scalar:
        """β for a new force. Where it would be negative it is 0, which restarts the method."""
        change = squared_force - dot(self.force, preconditioned)
        beta = safe_divide(change, self.squared_force, where=self.squared_force > 0)
        return jnp.maximum(beta, 0)


Stepper = FixedStep | ConjugateGradients


def stepper_at_rest(problem: ClampedHierarchy, states: States, dt: Scalar | None) -> Stepper:
    """Steps of `dt` from these states, or without a `dt` steps that choose their own length."""
    if dt is None:
        return ConjugateGradients.at_rest(problem, states)
    return FixedStep(problem.at_rest(states), dt)
