"""Ways down the free energy, each of which takes one force evaluation a step.

`FixedStep` and `Conjugate` move all layers at once. Both hold the present `states`, say where they
want the force (`probe`), and `advance` with it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pcdyn.predictive.clamping import Clamped, Scalar, States, dot, ratio
from pcdyn.predictive.layers import Motion

# Stretching a step by more than 2 would amplify errors in the interpolated force. Such a step is
# probed again instead, at up to 10 times its length.
_MAX_STRETCH = 2.0
_MAX_GROWTH = 10.0


def _add(base: States, scale: Scalar, change: States) -> States:
    return jax.tree.map(lambda x, dx: x + scale * dx, base, change)


def _zeros(states: States) -> States:
    return jax.tree.map(jnp.zeros_like, states)


class FixedStep(NamedTuple):
    """Each layer's own `step`, of length `dt`.

    For a `Massive` layer it is stable while dt² k < 4 m + 2 γ dt, where k is the largest curvature.
    """

    flow: dict[str, Motion]
    dt: Scalar

    @classmethod
    def at_rest(cls, problem: Clamped, states: States, dt: Scalar) -> "FixedStep":
        return cls({name: layer.at_rest(states[name]) for name, layer in problem.free.items()}, dt)

    @property
    def states(self) -> States:
        return {name: motion.state for name, motion in self.flow.items()}

    probe = states

    def advance(self, problem: Clamped, force: States) -> "FixedStep":
        flow = {n: layer.step(self.flow[n], force[n], self.dt) for n, layer in problem.free.items()}
        return FixedStep(flow, self.dt)


class Conjugate(NamedTuple):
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
    def at_rest(cls, problem: Clamped, states: States) -> "Conjugate":
        rounding = problem.rounding(states)
        return cls(states, _zeros(states), jnp.ones(()), _zeros(states), jnp.zeros(()), rounding)

    @property
    def probe(self) -> States:
        return _add(self.states, self.dt, self.velocity)

    def advance(self, problem: Clamped, force: States) -> "Conjugate":
        change = _add(problem.pulls(self.probe, force), jnp.array(-1.0), self.force)
        power = dot(self.force, self.velocity)
        curvature = -dot(change, self.velocity)
        stretch = ratio(power, jnp.maximum(curvature, power / _MAX_GROWTH), power > 0, 1.0)
        again = stretch > _MAX_STRETCH
        taken = jnp.where(again, 0, stretch)
        states = _add(self.states, taken * self.dt, self.velocity)
        force = _add(self.force, taken, change)

        push = problem.yields(force)
        squared = dot(force, push)
        turning = squared - dot(self.force, push)
        kept = jnp.maximum(ratio(turning, self.squared_force, self.squared_force > 0, 0.0), 0)
        moving = dot(push, push) > self.rounding**2
        velocity = {}
        for name, layer in problem.free.items():
            has_mass = layer.at_rest(states[name]).velocity is not None
            carried = kept * self.velocity[name] if has_mass else 0
            velocity[name] = jnp.where(again, self.velocity[name], moving * (carried + push[name]))
        return Conjugate(states, velocity, stretch * self.dt, force, squared, self.rounding)
