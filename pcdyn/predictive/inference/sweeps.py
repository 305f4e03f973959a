"""Sweeps, which move one layer after another down the free energy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pcdyn.predictive.inference.clamping import ClampedHierarchy, States, Term
from pcdyn.predictive.inference.kinks import Kinks, beside_kinks, one_sided_forces, stopped_at_kinks
from pcdyn.predictive.inference.slopes import prior_curvature
from pcdyn.predictive.inference.vectors import Scalar, dot, float_info, safe_divide, zeros_like
from pcdyn.predictive.layers import AbstractLayer, Below, Units
from pcdyn.predictive.wrappers import predicts_logits

# Where the prediction has almost no slope, a step can be too long by many orders of magnitude.
_MAX_HALVINGS = 100
# A step has overshot if F climbs at its end more steeply than this share of its first descent.
_MAX_OVERSHOOT = 0.5


def first_sweep(problem: ClampedHierarchy, states: States) -> States:
    """Move each layer in turn, from the bottom up, towards the least F along its own force.

    A layer sees only its two neighbours, but it sees the one below after that has moved. So one
    sweep carries an error through any depth, where a step carries it through one layer.

    This is all that `learn` does by default, so it has no line search where it can do without. The
    error above a layer bounds its step, and only a layer that nothing predicts lacks that bound.
    """
    states = dict(states)
    for name, layer in problem.free_layers.items():
        if not problem.model.is_plain:
            states[name] = _step_in_whole_model(problem, name, states)
        elif problem.predictors(name):
            states[name] = _Neighbourhood(problem, name, states).step()
        else:
            no_kinks = jnp.zeros(layer.size, bool)
            states[name] = _Neighbourhood(problem, name, states).checked_step(no_kinks)
    return states


def later_sweep(problem: ClampedHierarchy, states: States, kinks: Kinks) -> States:
    """A sweep in which no step overshoots or crosses a kink, so that many of them converge."""
    states = dict(states)
    for name in problem.free_layers:
        if problem.model.is_plain:
            states[name] = _Neighbourhood(problem, name, states).checked_step(kinks[name])
        else:
            states[name] = _step_in_whole_model(problem, name, states)
    return states


class _Comparison(NamedTuple):
    """The two sides of one error."""

    level: Below
    prediction: Below


class _Neighbourhood:
    """The terms of F that one layer's state enters, with all other layers held still."""

    def __init__(self, problem: ClampedHierarchy, name: str, states: States) -> None:
        self.problem = problem
        self.name = name
        self.states = dict(states)
        self.state = states[name]
        self.layer = problem.model.parts[name]

        below = problem.model.below[name]
        own = [Term(name, position) for position in range(len(below))]
        above = [term for term in problem.predictors(name) if term not in own]
        self.pulling_terms = own + above

        # An input that is not clamped follows this layer, and so changes other layers' errors.
        self.changing_terms = own + above
        for level in below:
            if level not in problem.model.parts and not problem.clamps.is_fully_clamped(level):
                self.changing_terms += [x for x in problem.predictors(level) if x not in own]

    def step(self) -> Units:
        """The layer's state after one Gauss-Newton step along its force."""
        return self.state + self._gauss_newton_step(self.state, self._force(self.state))

    def checked_step(self, kinks: Kinks) -> Units:
        """The same, with the step stopped at kinks, and halved until it does not overshoot."""
        force = one_sided_forces(self._force, kinks, self.state).steepest()
        step = self._gauss_newton_step(beside_kinks(kinks, self.state, force), force)

        def end_at(share: Scalar) -> Units:
            return stopped_at_kinks(kinks, self.state, self.state + share * step)

        # Near a minimum, rounding hides changes of F long before it hides its slope. So the slope
        # decides, and F only rules out a step to some higher plateau or valley.
        start_energy = self._energy(self.state)
        max_energy = start_energy + float_info().eps ** 0.5 * abs(start_energy)

        def overshoots(share: Scalar) -> Array:
            end = end_at(share)
            move = end - self.state
            inside = beside_kinks(kinks, end, side=self.state + end)
            energy, climb = jax.jvp(self._energy, (inside,), (move,))
            is_good = (energy <= max_energy) & (climb <= _MAX_OVERSHOOT * dot(force, move))
            return ~is_good & (move != 0).any()

        return end_at(_backtrack(overshoots))

    def _force(self, state: Units) -> Units:
        """−∂F/∂u for this layer."""
        # The free values of the bottom are at rest, so the force is that with them held still.
        bottom = self._bottom(state)
        return -jax.grad(self._energy_of)(state, bottom, self.pulling_terms)

    def _energy(self, state: Units) -> Scalar:
        """All of F that changes with this layer's state."""
        return self._energy_of(state, self._bottom(state), self.changing_terms)

    def _gauss_newton_step(self, state: Units, force: Units) -> Units:
        """The step along `force` to the least F, if all predictions were linear in the state."""

        def comparisons(state: Units) -> list[_Comparison]:
            return self._comparisons(state, self._bottom(state), self.changing_terms)

        values, changes = jax.jvp(comparisons, (state,), (force,))
        curvature = jnp.zeros(())
        for term, value, change in zip(self.changing_terms, values, changes, strict=True):
            predictor = self.problem.model.parts[term.layer]
            curvature += _error_curvature(predictor, value.level, change)

        if self.layer.prior is not None:
            # A heavy-tailed prior curves most at 0, and a steep-walled one far from it.
            at_zero = prior_curvature(self.layer, jnp.zeros_like(force), force)
            curvature += jnp.maximum(at_zero, prior_curvature(self.layer, state, force))
        return _newton_step(force, curvature)

    def _bottom(self, state: Units) -> Any:
        """The inputs, with their free values at rest for this state of the layer."""
        return self.problem.bottom(self.states | {self.name: state})

    def _energy_of(self, state: Units, bottom: Any, terms: list[Term]) -> Scalar:
        """The energy of the layer's prior and of some errors."""
        energy = self.layer.prior_energy(state)
        for term, sides in zip(terms, self._comparisons(state, bottom, terms), strict=True):
            energy += self.problem.model.parts[term.layer].energy(sides.level, sides.prediction)
        return energy

    def _comparisons(self, state: Units, bottom: Any, terms: list[Term]) -> list[_Comparison]:
        """The two sides of some errors, for this state of the layer."""
        model = self.problem.model
        states = self.problem.all_states(self.states | {self.name: state})
        levels = model.levels(states, bottom)

        comparisons = []
        for name, position in terms:
            predictions = model.parts[name].predictions(states[name])
            comparisons.append(_Comparison(levels[name][position], predictions[position]))
        return comparisons


def _error_curvature(layer: AbstractLayer, level: Below, change: _Comparison) -> Scalar:
    """The curvature of one error's energy, along a change of the level and of its prediction."""
    precision = layer.sigma**-2
    if predicts_logits(layer):
        # A cross-entropy curves less than a squared error with the precision of the true class.
        precision = jnp.sum(precision * level, axis=-1, keepdims=True)
    return jnp.sum(precision * (change.level - change.prediction) ** 2)


def _backtrack(overshoots: Callable[[Scalar], Array]) -> Scalar:
    """The first of 1, 1/2, 1/4, … that does not overshoot. It takes no part in derivatives."""

    def goes_on(share: Scalar) -> Array:
        return overshoots(share) & (share > 0.5**_MAX_HALVINGS)

    return jax.lax.while_loop(goes_on, lambda share: share / 2, jnp.ones(()))


def _step_in_whole_model(problem: ClampedHierarchy, name: str, states: States) -> Units:
    """A layer's state after a Newton step along its force, where F or the motion is a user's."""

    def net_force(state: Units) -> Units:
        return problem.net_forces(states | {name: state})[name]

    force, force_change = jax.linearize(net_force, states[name])
    curvature = -dot(force, force_change(force))

    # That can be 0 or negative, so the precisions of the layer's errors set a least curvature.
    on_this_layer = zeros_like(states) | {name: force}
    compliance = dot(force, problem.precondition(on_this_layer)[name])
    least_curvature = safe_divide(dot(force, force) ** 2, compliance, where=compliance > 0)
    return states[name] + _newton_step(force, jnp.maximum(curvature, least_curvature))


def _newton_step(force: Units, curvature: Scalar) -> Units:
    """The step to the least of a parabola, given F's second derivative along the force."""
    return safe_divide(dot(force, force), curvature, where=curvature > 0) * force
