"""Ways down the free energy, each of which takes one force evaluation a step.

`FixedStep` and `Automatic` move all layers at once. Both hold the present `states`, say where they
want the force (`probe`), and `advance` with it. `sweep` moves one layer after another.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.predictive.clamping import Clamped, Scalar, States, dot
from pcdyn.predictive.layers import Massive

# Stretching a step by more than 2 would amplify errors in the interpolated force. Such a step is
# probed again instead, at up to 10 times its length.
_MOST_STRETCH = 2.0
_MOST_GROWTH = 10.0


def _add(base: States, scale: Scalar, change: States) -> States:
    return jax.tree.map(lambda x, dx: x + scale * dx, base, change)


def _zeros(states: States) -> States:
    return jax.tree.map(jnp.zeros_like, states)


class FixedStep(NamedTuple):
    """Steps of length `dt` under the layers' own mass and friction.

    The friction acts on the new velocity, m (v′ − v) / dt = force − γ v′, so that no friction is
    too strong and no mass too small. Without mass this is Euler's step. It is stable while
    dt² k < 4 m + 2 γ dt, where k is the largest curvature of F.
    """

    states: States
    velocity: States
    dt: Scalar

    @classmethod
    def at_rest(cls, states: States, dt: Scalar) -> "FixedStep":
        return cls(states, _zeros(states), dt)

    @property
    def probe(self) -> States:
        return self.states

    def advance(self, problem: Clamped, force: States) -> "FixedStep":
        dt, velocity = self.dt, {}
        for name, layer in problem.free.items():
            mass = layer.mass if isinstance(layer, Massive) else 0.0
            momentum = mass * self.velocity[name] + dt * force[name]
            velocity[name] = momentum / (mass + dt * layer.friction)
        return FixedStep(_add(self.states, dt, velocity), velocity, dt)


class Automatic(NamedTuple):
    """The same motion, with its step, mass and friction set from the curvature as it goes.

    The force is probed one step ahead. Its change along the velocity is the curvature there, which
    stretches or shrinks the step to end where the force no longer helps, and gives the force at
    that point by interpolation. The share of the velocity that survives the friction,
    m / (m + γ dt), is Polak and Ribière's ratio. On a quadratic F these are the best settings for
    every step, and the motion is that of conjugate gradients. As in those, the share can pass 1 for
    a step, as if the friction were negative. Massless layers keep no velocity.
    """

    states: States
    velocity: States
    dt: Scalar
    force: States
    squared_force: Scalar
    rounding: Scalar

    @classmethod
    def at_rest(cls, states: States, rounding: Scalar) -> "Automatic":
        return cls(states, _zeros(states), jnp.ones(()), _zeros(states), jnp.zeros(()), rounding)

    @property
    def probe(self) -> States:
        return _add(self.states, self.dt, self.velocity)

    def advance(self, problem: Clamped, force: States) -> "Automatic":
        change = _add(force, jnp.array(-1.0), self.force)
        power = dot(self.force, self.velocity)
        curvature = -dot(change, self.velocity)
        stretch = _ratio(power, jnp.maximum(curvature, power / _MOST_GROWTH), power > 0, 1.0)
        again = stretch > _MOST_STRETCH
        taken = jnp.where(again, 0, stretch)
        states = _add(self.states, taken * self.dt, self.velocity)
        force = _add(self.force, taken, change)

        push = problem.yields(force)
        squared = dot(force, push)
        turning = squared - dot(self.force, push)
        kept = jnp.maximum(_ratio(turning, self.squared_force, self.squared_force > 0, 0.0), 0)
        moving = dot(push, push) > self.rounding**2
        velocity = {}
        for name, layer in problem.free.items():
            carried = kept * self.velocity[name] if isinstance(layer, Massive) else 0
            velocity[name] = jnp.where(again, self.velocity[name], moving * (carried + push[name]))
        return Automatic(states, velocity, stretch * self.dt, force, squared, self.rounding)


def sweep(problem: Clamped, states: States, feedforward: bool = False) -> States:
    """Move each layer in turn, from the bottom up, to the least F along its own force.

    A layer sees only its two neighbours, but it sees the one below after that has moved. So one
    sweep carries an error through any depth, where a step carries it through one layer.
    """
    states = dict(states)
    for name in problem.free:
        states[name] += _local_step(problem, name, states, feedforward)
    return states


def _local_step(problem: Clamped, name: str, states: States, feedforward: bool) -> Array:
    compared = problem.local_errors(name, states)

    def energy(state: Array) -> Scalar:
        pairs = compared(state)
        # After a feedforward start, the error above a layer is zero until that layer moves.
        return problem.energy({name: pairs[name]} if feedforward else pairs)

    force = -jax.grad(energy)(states[name])
    # Gauss and Newton's curvature along the force, which is never negative.
    curvature = 2 * problem.energy(jax.jvp(compared, (states[name],), (force,))[1])
    return _ratio(dot(force, force), curvature, curvature > 0, 0.0) * force


def _ratio(top: Scalar, bottom: Scalar, defined: Scalar, otherwise: float) -> Scalar:
    return jnp.where(defined, top / jnp.where(defined, bottom, 1), otherwise)
