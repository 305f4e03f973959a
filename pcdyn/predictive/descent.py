"""Ways down the free energy, each of which takes one force evaluation a step.

`FixedStep` and `Conjugate` move all layers at once. Both hold the present `states`, say where they
want the force (`probe`), and `advance` with it. `sweep` moves one layer after another.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.predictive.clamping import Clamped, Scalar, States, dot, prior_curvature
from pcdyn.predictive.layers import AbstractLayer, Motion

Term = tuple[str, int]
"""One error in F: a layer's name, and the number of its prediction."""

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
        stretch = _ratio(power, jnp.maximum(curvature, power / _MAX_GROWTH), power > 0, 1.0)
        again = stretch > _MAX_STRETCH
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
            has_mass = layer.at_rest(states[name]).velocity is not None
            carried = kept * self.velocity[name] if has_mass else 0
            velocity[name] = jnp.where(again, self.velocity[name], moving * (carried + push[name]))
        return Conjugate(states, velocity, stretch * self.dt, force, squared, self.rounding)


def sweep(problem: Clamped, states: States, feedforward: bool = False) -> States:
    """Move each layer in turn, from the bottom up, to the least F along its own force.

    A layer sees only its two neighbours, but it sees the one below after that has moved. So one
    sweep carries an error through any depth, where a step carries it through one layer.
    """
    states = dict(states)
    for name in problem.free:
        if problem.model.is_plain:
            force, curvature = _among_neighbours(problem, name, states, feedforward)
        else:
            force, curvature = _in_whole_model(problem, name, states)
        states[name] += _ratio(dot(force, force), curvature, curvature > 0, 0.0) * force
    return states


def _among_neighbours(
    problem: Clamped, name: str, states: States, feedforward: bool
) -> tuple[Array, Scalar]:
    """A layer's force, and Gauss and Newton's curvature along it, from its own terms of F."""
    layers = problem.model.parts
    layer = layers[name]
    below = problem.model.below[name]
    own = [(name, index) for index in range(len(below))]
    above = [term for term in problem.predictors(name) if term not in own]
    # An input that is not clamped follows this layer, and so changes its other predictors' errors.
    loose = [level for level in below if level not in layers and not problem.clamps.fixes(level)]
    beside = [term for level in loose for term in problem.predictors(level) if term not in own]

    def compared(state: Array, bottom: Any, terms: list[Term]) -> list[tuple[Array, Array]]:
        """For each term, the level below and the prediction of it."""
        whole = problem.clamps.top | states | {name: state}
        levels = problem.model.levels(whole, bottom)
        return [(levels[n][index], layers[n].predictions(whole[n])[index]) for n, index in terms]

    def bottom_at(state: Array) -> Any:
        return problem.whole(states | {name: state})[1]

    # After a feedforward start, the error above a layer of a chain is zero until it moves.
    is_chain = all(x.below is None for x in layers.values())
    pulling = own if feedforward and is_chain else own + above
    # The free values of the bottom are at rest, so the force is that with them held still.
    bottom = bottom_at(states[name])

    def energy(state: Array) -> Scalar:
        pairs = zip(pulling, compared(state, bottom, pulling), strict=True)
        return sum((layers[n].energy(*pair) for (n, _), pair in pairs), layer.prior_energy(state))

    force = -jax.grad(energy)(states[name])

    terms = own + above + beside
    values, changes = jax.jvp(
        lambda state: compared(state, bottom_at(state), terms), (states[name],), (force,)
    )
    curvature = jnp.zeros(())
    for (predictor, _), (level, _), change in zip(terms, values, changes, strict=True):
        curvature += _error_curvature(layers[predictor], level, *change)
    if layer.prior is not None:
        curvature += jnp.maximum(*(prior_curvature(layer, force, u) for u in (None, states[name])))
    return force, curvature


def _error_curvature(
    layer: AbstractLayer, level: Array, level_change: Array, prediction_change: Array
) -> Scalar:
    """The curvature of one error's energy, along a change of the level and of its prediction."""
    precision = layer.sigma**-2
    if getattr(layer, "is_logits", False):
        # A cross-entropy curves less than a squared error with the precision of the true class.
        precision = jnp.sum(precision * level, axis=-1, keepdims=True)
    return jnp.sum(precision * (level_change - prediction_change) ** 2)


def _in_whole_model(problem: Clamped, name: str, states: States) -> tuple[Array, Scalar]:
    """The same where F or the motion is a user's. The precisions set a least curvature."""
    force, change = jax.linearize(lambda u: problem.pulls(states | {name: u})[name], states[name])
    yielding = dot(force, problem.yields(_zeros(states) | {name: force})[name])
    least = _ratio(dot(force, force) ** 2, yielding, yielding > 0, 0.0)
    return force, jnp.maximum(-dot(force, change(force)), least)


def _ratio(top: Scalar, bottom: Scalar, defined: Scalar, otherwise: float) -> Scalar:
    return jnp.where(defined, top / jnp.where(defined, bottom, 1), otherwise)
