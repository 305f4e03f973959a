"""Where relaxation starts: at the predictions from above, and off any point without a force.

A prediction such as ReLU's or u² has no slope at 0, so no error could ever move a unit that starts
there, although 0 is seldom a minimum of F. It would look converged, and the weights on both sides
of it would learn nothing. Such a unit gets a small nudge.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from pcdyn.predictive.inference.clamping import ClampedHierarchy, States
from pcdyn.predictive.inference.slopes import irregular_numbers, prediction_slope
from pcdyn.predictive.inference.vectors import Scalar, float_info
from pcdyn.predictive.layers import AbstractLayer, Units
from pcdyn.predictive.priors import Gaussian

SAMPLE_AXIS = "samples"
"""The name of the axis along which `vmap` relaxes a batch."""

# In units of sigma, if that is below 1. Much nearer to a saddle, relaxation is slow to leave it.
_NUDGE_SIZE = 0.1


class _Nudge(NamedTuple):
    """The step that each unit of a layer takes from its start, which for most is 0."""

    step: Units
    is_reversible: Bool[Array, "*units"]
    """Where the opposite step would find a slope too, as with u³ and unlike ReLU."""


def feedforward_start(problem: ClampedHierarchy, given: States) -> States:
    """The free layers' states: as `given`, or else as predicted from above and then nudged."""
    nudges: dict[str, _Nudge] = {}

    def nudged(name: str, state: Units) -> Units:
        layer = problem.model.parts[name]
        # Without data below, there is no error to pass back.
        if not problem.clamps.bottom or not _may_be_flat(layer):
            return state
        nudges[name] = _nudge(layer, state)
        return state + nudges[name].step

    states = _from_top_down(problem, given, nudged)

    # Under a clamped top, the error above a unit makes an inflection at 0 a minimum.
    has_free_top = any(not problem.predictors(name) for name in problem.free_layers)
    if not (nudges and has_free_top):
        return states
    has_choice = _any_in_batch([nudge.is_reversible for nudge in nudges.values()])
    return jax.lax.cond(
        has_choice, lambda: _nudged_downhill(problem, given, nudges), lambda: states
    )


def prior_mean(layer: AbstractLayer) -> Array | float:
    """Where a layer that nothing predicts starts: at a Gaussian prior's mean, or else at 0."""
    return layer.prior.mean if isinstance(layer.prior, Gaussian) else 0.0


def _from_top_down(
    problem: ClampedHierarchy, given: States, adjust: Callable[[str, Units], Units]
) -> States:
    """Start each layer that is not given at ``adjust(name, what is expected of it)``."""
    states = problem.all_states(given)
    for name, layer in reversed(problem.free_layers.items()):
        if name in states:
            continue
        expected = problem.mean_prediction(name, states)
        if expected is None:
            expected = jnp.zeros(layer.size) + prior_mean(layer)
        states[name] = adjust(name, expected)
    return {name: states[name] for name in problem.free_layers}


def _may_be_flat(layer: AbstractLayer) -> bool:
    """Whether a layer's prediction could lack a slope at 0 and have one beside it."""
    return not layer.is_elementwise and layer.below != ()


def _nudge(layer: AbstractLayer, state: Units) -> _Nudge:
    """A small step for each unit at 0 on which the layer's prediction has no slope."""
    no_nudge = _Nudge(jnp.zeros_like(state), jnp.zeros(state.shape, bool))
    # Exact zeros are rare once there are data or biases, so the whole batch usually skips this.
    has_zero = _any_in_batch(state == 0)
    return jax.lax.cond(has_zero, lambda: _towards_slope(layer, state), lambda: no_nudge)


def _towards_slope(layer: AbstractLayer, state: Units) -> _Nudge:
    """The nudge to a side on which the prediction has a slope, and upwards if both do."""
    size = _NUDGE_SIZE * jnp.minimum(jax.lax.stop_gradient(layer.sigma).min(), 1)
    # Unequal steps also leave saddles that are symmetric in two units.
    step = jnp.where(state == 0, size * irregular_numbers(state.shape), 0)

    points = jnp.stack([state, state + step, state - step])
    slopes = jax.vmap(lambda point: prediction_slope(layer, point))(points)
    # A slope of NaN counts as none.
    slopes_here, slopes_above, slopes_below = abs(slopes) > 0

    # A unit with no slope on either side plays no part in the prediction, and stays.
    step = jnp.select([slopes_here, slopes_above, slopes_below], [0, step, -step])
    return _Nudge(step, is_reversible=~slopes_here & slopes_above & slopes_below)


def _nudged_downhill(problem: ClampedHierarchy, given: States, nudges: dict[str, _Nudge]) -> States:
    """The feedforward start, with each reversible nudge taken to the side of lower F.

    From the higher side of an inflection, such as that of u³, a unit would slide back to it.
    """

    def start_after(steps: States) -> States:
        return _from_top_down(problem, given, lambda name, state: state + steps.get(name, 0))

    def energy_after(steps: States) -> Scalar:
        return problem.free_energy(start_after(steps))

    steps = {name: x.step for name, x in nudges.items()}
    opposite = {name: jnp.where(x.is_reversible, -x.step, x.step) for name, x in nudges.items()}
    both_sides = {name: jnp.stack([steps[name], opposite[name]]) for name in nudges}
    slopes = jax.vmap(jax.grad(energy_after))(both_sides)

    downhill = {}
    for name, step in steps.items():
        # In the sum over both sides, the slope of the part of F that is even about 0 cancels.
        tilt = slopes[name].sum(axis=0)
        rounding = float_info().eps ** 0.5 * abs(slopes[name]).sum(axis=0)
        is_uphill = jnp.sign(step) * tilt > rounding
        downhill[name] = jnp.where(is_uphill, opposite[name], step)
    return start_after(downhill)


def _any_in_batch(flags: PyTree[Array]) -> Bool[Array, ""]:
    """Whether a pytree of flags has one set in any sample.

    `vmap` runs both branches of a `cond` whose condition differs between samples. This does not.
    """
    in_sample = jnp.array([x.any() for x in jax.tree.leaves(flags)]).any()
    return jax.lax.pmax(in_sample.astype(int), SAMPLE_AXIS) > 0
