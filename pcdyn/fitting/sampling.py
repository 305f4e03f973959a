"""Draws from a fit's posterior, in coordinates where it is nearly a unit Gaussian.

NUTS warms up. If an `Emulator` of the gradients that it met then proves good, that makes most of
the transitions, and NUTS the rest. Otherwise NUTS makes them all.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from pcdyn.core.progress import OnProgress
from pcdyn.fitting.coordinates import Point
from pcdyn.fitting.emulator import Emulator
from pcdyn.fitting.estimation import Estimate
from pcdyn.fitting.nuts import Position, Potential, Transition, Vector, transition
from pcdyn.fitting.objective import Matrix

# The chains meet after so many transitions, to report progress and any error.
_TRANSITIONS_IN_A_ROUND = 25
# These shares of the warm-up each estimate the whitening again. The next tunes only the step size,
# and the rest is the emulator's trial.
_WINDOW_SHARES = (0.2, 0.3)
_TUNING_SHARE = 0.3
_MIN_EMULATED_ACCEPTANCE = 0.7
# One transition in so many is by NUTS. It reaches tails that the emulator has wrong.
_NUTS_PERIOD = 10
# The emulator is not fitted where the potential is this far above the highest at any draw.
_MAX_EXCESS_POTENTIAL = 2.0
_DRAWS_FOR_OLD_WHITENING = 3  # It counts as so many draws, which keeps the new one regular.
_TARGET_ACCEPTANCE = 0.85
_FIRST_STEP_SIZE = 1.2  # That suits a unit Gaussian, when divided by the fourth root of its size.
_GAIN_DECAY = 0.6  # Robbins and Monro's method needs a power above 0.5 and at most 1.


class Draws(NamedTuple):
    """The chains after their warm-up, and how often all of them ran the model, in it too."""

    values: Float[np.ndarray, "chains draws values"]
    has_diverged: Bool[np.ndarray, "chains draws"]
    evaluations: int


def sample(
    estimate: Estimate, draws: int, chains: int, warmup: int, seed: int, report: OnProgress
) -> Draws:
    """Run the chains from the estimate."""
    potential = _Potential(estimate)
    start = np.zeros(len(estimate.values))
    mode = Position(start, *potential(start))
    step_size = _FIRST_STEP_SIZE / len(start) ** 0.25
    generators = np.random.default_rng(seed).spawn(chains)
    each = [_Chain(potential, mode, step_size, generator) for generator in generators]

    with _Ensemble(each, report, total=chains * (warmup + draws)) as ensemble:
        _warm_up(ensemble, potential, warmup)
        kept = ensemble.advance(draws, keeps_visited=False)

    points = np.array([[one.position.point for one in own] for own in kept])
    has_diverged = np.array([[one.has_diverged for one in own] for own in kept])
    return Draws(potential.values(points), has_diverged, sum(chain.evaluations for chain in each))


def _warm_up(ensemble: "_Ensemble", potential: "_Potential", length: int) -> None:
    """Tune the whitening and the step sizes, and give the chains an emulator if one is good."""
    windows = [int(share * length) for share in _WINDOW_SHARES]
    tuning = int(_TUNING_SHARE * length)
    visited: list[Position] = []
    for window in filter(None, windows):
        moves = _pooled(ensemble.advance(window))
        stretch = _stretch([move.position for move in moves])
        potential.axes = potential.axes @ stretch
        visited = [_stretched(one, stretch) for one in visited + _typical(moves)]
        for chain in ensemble.chains:
            chain.restart(stretch)

    visited += _typical(_pooled(ensemble.advance(tuning)))
    emulator = Emulator.fitted_to(visited) if visited else None
    for chain in ensemble.chains:
        chain.stop_tuning()
        chain.emulator = emulator

    trial = _pooled(ensemble.advance(length - sum(windows) - tuning))
    if not trial or np.mean([move.acceptance for move in trial]) < _MIN_EMULATED_ACCEPTANCE:
        for chain in ensemble.chains:
            chain.emulator = None


def _pooled(chains: list[list[Transition]]) -> list[Transition]:
    return [move for moves in chains for move in moves]


def _typical(moves: list[Transition]) -> list[Position]:
    """The points along these trajectories that could have been draws."""
    highest = max((move.position.potential for move in moves), default=0.0)
    limit = highest + _MAX_EXCESS_POTENTIAL
    return [one for move in moves for one in move.visited if one.potential < limit]


class _Potential:
    """−log posterior and its gradient. The priors' coordinates are mode + axes @ point."""

    def __init__(self, estimate: Estimate) -> None:
        self._posterior = estimate.posterior
        self._coordinates = estimate.method.priors.coordinates(estimate.values)
        self._mode = self._coordinates.of(estimate.values)
        best = self._posterior(estimate.values)
        self._least_cost = best.cost

        # These are a root of the Laplace covariance. Curvatures can differ by more than float64
        # spans, so each coordinate is scaled before the decomposition.
        curvature = self._coordinates.curvature(best)
        widths = np.diag(curvature) ** -0.5
        self.axes: Matrix = widths[:, None] * _power(widths[:, None] * curvature * widths, -0.5)

    def values(self, points: Point) -> Point:
        return self._coordinates.values(self._mode + points @ self.axes.T)

    def __call__(self, point: Vector) -> tuple[float, Vector]:
        z = self._mode + self.axes @ point
        here = self._posterior(self._coordinates.values(z))
        if here.has_failed:  # NUTS takes this for a divergence, and ends the trajectory.
            return np.inf, np.zeros(len(point))
        gradient = (self._coordinates.slopes(z).scale * here.slope) @ self.axes
        return (here.cost - self._least_cost) / 2, gradient


class _Chain:
    """A chain's place and step size. Its random numbers are its own, whichever thread runs it."""

    def __init__(
        self,
        potential: Potential,
        start: Position,
        step_size: float,
        generator: np.random.Generator,
    ) -> None:
        self.evaluations = 0
        self.emulator: Emulator | None = None
        self._transitions = 0
        self._potential = potential
        self._position = start
        self._generator = generator
        self._log_step_sizes = [np.log(step_size)]
        self._is_tuning = True

    def step(self) -> Transition:
        """One transition. While it is tuned, the step size then follows its acceptance."""
        log_step_size = self._log_step_sizes[-1]
        self._transitions += 1
        with np.errstate(all="ignore"):
            if self.emulator is not None and self._transitions % _NUTS_PERIOD:
                moved = self.emulator.transition(self._potential, self._position, self._generator)
            else:
                step_size = np.exp(log_step_size)
                moved = transition(self._potential, self._position, step_size, self._generator)
        self._position = moved.position
        self.evaluations += len(moved.visited)
        if self._is_tuning:
            gain = len(self._log_step_sizes) ** -_GAIN_DECAY
            change = gain * (moved.acceptance - _TARGET_ACCEPTANCE)
            self._log_step_sizes.append(log_step_size + change)
        return moved

    def restart(self, stretch: Matrix) -> None:
        """Stay in place while the axes are stretched, and tune the step size anew."""
        self._position = _stretched(self._position, stretch)
        self._average_step_sizes()

    def stop_tuning(self) -> None:
        self._average_step_sizes()
        self._is_tuning = False

    def _average_step_sizes(self) -> None:
        tried = self._log_step_sizes
        self._log_step_sizes = [np.mean(tried[len(tried) // 2 :])]


class _Ensemble:
    """Runs chains side by side, on threads that end with its `with` block."""

    def __init__(self, chains: list[_Chain], report: OnProgress, total: int) -> None:
        self.chains = chains
        self._report = report
        self._total = total
        self._done = 0
        self._pool = ThreadPoolExecutor(min(len(chains), os.cpu_count() or 1))
        self._has_ended = threading.Event()

    def __enter__(self) -> "_Ensemble":
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()  # After an error or Ctrl-C, no chain starts another transition.
        self._pool.shutdown()

    def advance(self, count: int, keeps_visited: bool = True) -> list[list[Transition]]:
        """So many more transitions of each chain. The points on their way can fill memory."""
        found: list[list[Transition]] = [[] for _ in self.chains]
        for first in range(0, count, _TRANSITIONS_IN_A_ROUND):
            length = min(_TRANSITIONS_IN_A_ROUND, count - first)
            rounds = [self._pool.submit(self._round, chain, length) for chain in self.chains]
            for own, future in zip(found, rounds, strict=True):
                moves = future.result()
                own += moves if keeps_visited else [move._replace(visited=[]) for move in moves]
            self._done += length * len(self.chains)
            self._report(self._done, self._total)
        return found

    def _round(self, chain: _Chain, length: int) -> list[Transition]:
        return [chain.step() for _ in range(length) if not self._has_ended.is_set()]


def _stretch(window: list[Position]) -> Matrix:
    """The change of axes that gives these points the same covariance as their gradients.

    That minimises the Fisher divergence from a unit Gaussian, as nutpie's warm-up does. For a
    Gaussian it is exact after a few draws, so it does not spoil a whitening that was already right.
    """
    of_points = _scatter(np.array([one.point for one in window]))
    of_gradients = _scatter(np.array([one.gradient for one in window]))
    root = _power(of_gradients, 0.5)
    inverse_root = _power(of_gradients, -0.5)
    covariance = inverse_root @ _power(root @ of_points @ root, 0.5) @ inverse_root
    return _power(covariance, 0.5)


def _stretched(position: Position, stretch: Matrix) -> Position:
    """The same place along the new axes."""
    point, potential, gradient = position
    return Position(np.linalg.solve(stretch, point), potential, gradient @ stretch)


def _scatter(rows: Float[np.ndarray, "draws values"]) -> Matrix:
    centred = rows - rows.mean(axis=0)
    return centred.T @ centred + _DRAWS_FOR_OLD_WHITENING * np.eye(rows.shape[1])


def _power(matrix: Matrix, exponent: float) -> Matrix:
    """That of a positive definite matrix, whose least eigenvalues rounding may have spoilt."""
    eigenvalues, axes = np.linalg.eigh(matrix)
    eigenvalues = np.maximum(eigenvalues, np.finfo(float).eps * eigenvalues[-1])
    return (axes * eigenvalues**exponent) @ axes.T
