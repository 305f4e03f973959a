"""Draws from a posterior by NumPyro's NUTS, in coordinates where it is nearly a unit Gaussian."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from pcdyn.core.errors import SimulationError
from pcdyn.core.progress import OnProgress
from pcdyn.fitting.coordinates import Point
from pcdyn.fitting.estimation import Estimate
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.replay import Answers, look_up, replayed

# A shorter warm-up tunes only the step size. Its few draws would give a worse covariance than
# Laplace's, which the coordinates already allow for.
_MIN_WARMUP_FOR_COVARIANCE = 500
_MAX_TREE_DEPTH = 8  # Whitened, a smooth posterior needs 3 or 4.
_MIN_SATURATED = 10  # Sampling is given up if so many trees, and most, reach that depth.
_TOO_ROUGH = (
    "NUTS needs hundreds of runs for each draw, so the posterior is rough or a narrow curved "
    "ridge. It jumps if a free onset or delay moves a jump in a signal across a sample: hold that "
    "parameter, or observe only signals that do not jump. Narrower priors shorten a ridge. "
    "fit.profile() works in either case."
)
_FIRST_STEP_SIZE = 1.2  # That suits a unit Gaussian, when divided by the fourth root of its size.


class Draws(NamedTuple):
    """The chains after their warm-up, and how often all of them ran the model, in it too."""

    values: Float[np.ndarray, "chains draws values"]
    has_diverged: Bool[np.ndarray, "chains draws"]
    evaluations: int


def sample(
    estimate: Estimate, draws: int, chains: int, warmup: int, seed: int, report: OnProgress
) -> Draws:
    """Run the chains from the estimate, one after another."""
    potential = _Potential(estimate)
    size = len(estimate.values)
    points = np.zeros((chains, warmup + draws, size))
    has_diverged = np.zeros((chains, warmup + draws), bool)

    def answered(compiled: Callable[..., Any], argument: Any) -> Any:
        return replayed(functools.partial(compiled, argument), potential, size, 2**_MAX_TREE_DEPTH)

    saturated = 0
    with jax.enable_x64():
        begin, advance = _nuts(size, warmup)
        for chain, key in enumerate(jax.random.split(jax.random.key(seed), chains)):
            state = answered(begin, key)
            for draw in range(warmup + draws):
                state = answered(advance, state)
                points[chain, draw] = state.z
                has_diverged[chain, draw] = state.diverging
                saturated += int(state.num_steps) == 2**_MAX_TREE_DEPTH - 1
                if saturated > max(_MIN_SATURATED, (chain * (warmup + draws) + draw) / 2):
                    raise SimulationError(_TOO_ROUGH)
                report(chain * (warmup + draws) + draw + 1, has_diverged.size)

    values = potential.values(points[:, warmup:])
    return Draws(values, has_diverged[:, warmup:], potential.evaluations)


@functools.lru_cache(16)
def _nuts(size: int, warmup: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A chain's first state from a key, and its next state. Both take the potential's answers."""
    from numpyro.infer.hmc import hmc

    def potential_for(answers: Answers) -> Callable[[Array], Array]:
        return functools.partial(look_up, answers)

    init_kernel, sample_kernel = hmc(potential_fn_gen=potential_for, algo="NUTS")

    def begin(key: Array, answers: Answers) -> Any:
        return init_kernel(
            np.zeros(size),
            warmup,
            step_size=_FIRST_STEP_SIZE / size**0.25,
            adapt_mass_matrix=warmup >= _MIN_WARMUP_FOR_COVARIANCE,
            dense_mass=warmup >= _MIN_WARMUP_FOR_COVARIANCE,
            max_tree_depth=_MAX_TREE_DEPTH,
            model_args=(answers,),
            rng_key=key,
        )

    def advance(state: Any, answers: Answers) -> Any:
        return sample_kernel(state, model_args=(answers,))

    return jax.jit(begin), jax.jit(advance)


class _Potential:
    """−log posterior and its gradient. The priors' coordinates are mode + axes @ point."""

    def __init__(self, estimate: Estimate) -> None:
        self._posterior = estimate.posterior
        self._coordinates = estimate.method.priors.coordinates(estimate.values)
        self._mode = self._coordinates.of(estimate.values)
        best = self._posterior(estimate.values)
        self._least_cost = best.cost
        self._axes = self._posterior.axes(best)
        self.evaluations = 0

    def values(self, points: Point) -> Point:
        return self._coordinates.values(self._mode + points @ self._axes.T)

    def __call__(self, point: Values) -> tuple[float, Values]:
        self.evaluations += 1
        z = self._mode + self._axes @ point
        with np.errstate(all="ignore"):
            here = self._posterior(self._coordinates.values(z))
        if here.has_failed:  # NUTS takes this for a divergence, and ends the trajectory.
            return np.inf, np.zeros(len(point))
        gradient = (self._coordinates.slopes(z).scale * here.slope) @ self._axes
        return (here.cost - self._least_cost) / 2, gradient
