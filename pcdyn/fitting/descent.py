"""The way down to a local minimum, by SciPy's trust-region reflective method."""

import enum
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.objective import Cost, Iterate, Matrix

TOLERANCE = 1e-4
"""A descent ends when it expects to gain less than this many units: 0.01 standard errors."""

# One that can go no further has still converged if it expects no more than this many units,
_STALLED_TOLERANCE = 1e-2
_STALLED_ROUNDING = 1e6  # or than this many times what rounding alone accounts for.
_MIN_STEP = 1e-9  # It can go no further once its steps are this short.
_HOPEFUL_STEPS = 5  # A goal is out of reach if so many steps like the next would not get there.
_RIDGE = 1e-12  # A share of the diagonal that keeps a curvature definite in spite of rounding.


class Status(enum.Enum):
    """Why a descent stopped."""

    CONVERGED = enum.auto()
    OUT_OF_STEPS = enum.auto()
    STALLED = enum.auto()
    LEFT_THE_MODEL = enum.auto()
    FAILED_AT_START = enum.auto()


class Descent(NamedTuple):
    """The best point that a descent met, why it stopped, and how many steps it tried."""

    end: Iterate
    status: Status
    steps: int = 0


def descend(
    objective: Cost,
    coordinates: Coordinates,
    start: Iterate,
    max_steps: int,
    tolerance: float = TOLERANCE,
    goal: float = np.inf,
) -> Descent:
    """Minimise from `start`. A step on which the model fails is only a bad step.

    It stalls as soon as the cost `goal` is clearly out of reach.
    """
    if start.has_failed:
        return Descent(start, Status.FAILED_AT_START)
    walk = _Walk(objective, coordinates, start, max_steps, tolerance, goal)
    try:
        walk.stop_if_done()
        optimize.least_squares(
            walk.residuals,
            walk.first_position,
            walk.jacobian,  # pyright: ignore[reportArgumentType]
            bounds=walk.bounds,
            ftol=None,  # pyright: ignore[reportArgumentType]
            gtol=None,  # pyright: ignore[reportArgumentType]
            xtol=_MIN_STEP,
            max_nfev=max_steps + 2,
        )
    except _Done as done:
        return Descent(walk.best.iterate, done.status, walk.steps)
    return Descent(walk.best.iterate, walk.status_if_stuck(), walk.steps)


class _Done(Exception):
    """Ends SciPy's loop. That stops when steps are small, and a fit when they are within noise."""

    def __init__(self, status: Status) -> None:
        self.status = status


class _Model(NamedTuple):
    """An iterate as a small least-squares problem with the same cost, slope and curvature.

    SciPy's work then does not grow with the data, and any Gauss-Newton objective can be given.

    Attributes:
        gain: What a full step is expected to gain, within the bounds.
    """

    iterate: Iterate
    z: Values
    residuals: np.ndarray
    jacobian: np.ndarray
    gain: float


class _Walk:
    """Answers SciPy's calls, and keeps the best point."""

    def __init__(
        self,
        objective: Cost,
        coordinates: Coordinates,
        start: Iterate,
        max_steps: int,
        tolerance: float,
        goal: float,
    ) -> None:
        self._objective = objective
        self._coordinates = coordinates
        self._max_steps = max_steps
        self._tolerance = tolerance
        self._goal = goal
        self._last_gain = np.inf
        self._cost_scale = start.unit + start.rounding or 1.0

        # SciPy's first trust region is as large as its first position, so that has a length of 1.
        z = coordinates.of(start.values)
        self.first_position = np.full(len(z), 1 / np.sqrt(len(z)))
        self._shift = z - self.first_position
        lowest, highest = coordinates.box
        self.bounds = (
            self.first_position + np.minimum(lowest - z, 0),
            self.first_position + np.maximum(highest - z, 0),
        )

        self.best = self._model(start, z)
        self._has_begun = False
        self.steps = 0

    def residuals(self, position: Values) -> np.ndarray:
        if not self._has_begun:  # The first call is at the start, which is known.
            self._has_begun = True
            return self.best.residuals

        self.steps += 1
        z = position + self._shift
        with np.errstate(all="ignore"):
            iterate = self._objective(self._coordinates.values(z))
            has_gained = not iterate.has_failed and iterate.cost < self.best.iterate.cost
        if has_gained:
            self._last_gain = self.best.iterate.cost - iterate.cost
            self.best = self._model(iterate, z)
        elif self._expected_gain(z) <= self._negligible_gain:
            # Even a step that promised nothing has failed, as it does at a jump in the cost.
            raise _Done(self.status_if_stuck())
        self.stop_if_done()
        if has_gained:
            return self.best.residuals

        # SciPy rejects this step, and reads nothing but its cost.
        rejected = np.zeros_like(self.best.residuals)
        rejected[-1] = np.inf if iterate.has_failed else np.sqrt(iterate.cost / self._cost_scale)
        return rejected

    def jacobian(self, _: Values) -> np.ndarray:
        return self.best.jacobian

    def stop_if_done(self) -> None:
        if self.best.gain <= self._negligible_gain:
            raise _Done(Status.CONVERGED)
        # Where steps gain far less than they promise, the last one says what the next will.
        promise = min(self.best.gain, _HOPEFUL_STEPS * self._last_gain)
        if self.best.iterate.cost - _HOPEFUL_STEPS * promise > self._goal:
            raise _Done(Status.STALLED)
        if self.steps >= self._max_steps:
            raise _Done(Status.OUT_OF_STEPS)

    def status_if_stuck(self) -> Status:
        """That of a descent that can go no further."""
        end = self.best.iterate
        enough = _STALLED_TOLERANCE * end.unit + _STALLED_ROUNDING * end.rounding
        return Status.CONVERGED if self.best.gain <= enough else Status.STALLED

    @property
    def _negligible_gain(self) -> float:
        return self._tolerance * self.best.iterate.unit + self.best.iterate.rounding

    def _expected_gain(self, z: Values) -> float:
        """That of a step from the best point."""
        change = self.best.jacobian @ (z - self.best.z)
        return -float(change @ (2 * self.best.residuals + change)) * self._cost_scale

    def _model(self, iterate: Iterate, z: Values) -> _Model:
        scale = self._coordinates.slopes(z).scale
        cost = iterate.cost / self._cost_scale
        slope = scale * iterate.slope / self._cost_scale
        curvature = scale[:, None] * iterate.curvature * scale / self._cost_scale
        # This keeps a coordinate that hardly matters from moving by much more than 2.
        curvature = curvature + np.diag(abs(slope) / 2)

        factor = _cholesky(curvature)
        residuals = linalg.solve_triangular(factor.T, slope, lower=True, check_finite=False)
        excess = (residuals @ residuals) / cost if cost > 0 else 0.0
        if excess > 1:  # No step can gain more than all of the cost, so the curvature is too low.
            factor = factor * np.sqrt(excess)
            residuals = residuals / np.sqrt(excess)
        remainder = np.sqrt(max(cost - residuals @ residuals, 0))

        # Coleman and Li's term lets no coordinate promise more than it can gain before its bound.
        lowest, highest = self._coordinates.box
        room = np.maximum(np.where(slope > 0, z - lowest, highest - z), _MIN_STEP**2)
        bounded = _cholesky(curvature + np.diag(abs(slope) / room))
        gain = slope @ linalg.cho_solve((bounded, False), slope, check_finite=False)

        jacobian = np.vstack([factor, np.zeros(len(z))])
        return _Model(
            iterate, z, np.append(residuals, remainder), jacobian, gain * self._cost_scale
        )


def _cholesky(curvature: Matrix) -> Matrix:
    """The upper factor. A value that has no effect gets a curvature of 1, and so stays put."""
    diagonal = np.diag(curvature)
    ridge = np.where(diagonal > 0, _RIDGE * diagonal, 1)
    return np.linalg.cholesky(curvature + np.diag(ridge), upper=True)
