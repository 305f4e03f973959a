"""The way down to a local minimum, by any of optax's optimisers."""

import functools
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from pcdyn.core.compiling import trace_hash
from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.descent import Descent, Status
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.objective import Cost, Iterate
from pcdyn.fitting.replay import Answers, look_up, replayed
from pcdyn.predictive.learning import probe_optimizer, update_rule

# It has converged when so many steps move it by less than this share of the way that it has come.
_RECENT_STEPS = 10
_MIN_PROGRESS = 1e-4
_LINE_SEARCH_POINTS = 24  # optax's line searches try at most 20 by default.


@dataclass(frozen=True)
class GradientDescent:
    """A `Descender`. The optimiser sees the mean cost of `samples`, in coordinates from 0."""

    optimizer: optax.GradientTransformation
    samples: int

    def __call__(
        self, objective: Cost, coordinates: Coordinates, start: Iterate, max_steps: int
    ) -> Descent:
        if start.has_failed:
            return Descent(start, Status.FAILED_AT_START)
        surface = _Surface(objective, coordinates, start, self.samples)
        position = np.zeros(len(start.values))
        recent = deque([position], maxlen=_RECENT_STEPS)

        with jax.enable_x64():
            code = trace_hash(probe_optimizer, self.optimizer, position)
            state = self.optimizer.init(position)
            steps = 0
            while True:
                value, gradient = surface(position)
                status = _status(value, gradient, recent, steps)
                if status is not None or steps == max_steps:
                    return Descent(surface.best, status or Status.OUT_OF_STEPS, steps)

                here = position, np.asarray(value), gradient
                step = functools.partial(_step, self.optimizer, code, *here, state)
                moved, state = replayed(step, surface, len(position), _LINE_SEARCH_POINTS)
                position = surface.clipped(np.asarray(moved))
                recent.append(position)
                steps += 1


def _status(value: float, gradient: Values, recent: deque[Values], steps: int) -> Status | None:
    if not np.isfinite(value):
        return Status.LEFT_THE_MODEL
    if not gradient.any():
        return Status.CONVERGED if value == 0 else Status.STALLED
    progress = np.ptp(recent, axis=0).max()
    if steps >= _RECENT_STEPS and progress <= _MIN_PROGRESS * abs(recent[-1]).max():
        return Status.CONVERGED
    return None


class _Surface:
    """The mean cost and its gradient by the optimiser's position. It keeps the best point."""

    def __init__(
        self, objective: Cost, coordinates: Coordinates, start: Iterate, samples: int
    ) -> None:
        self._objective = objective
        self._coordinates = coordinates
        self._samples = samples
        self._origin = coordinates.of(start.values)
        self.best = start
        # A line search ends on the point that the next step starts from.
        self._latest = np.zeros(len(start.values)), start

    def clipped(self, position: Values) -> Values:
        """The nearest position whose values are within their bounds."""
        lowest, highest = self._coordinates.box
        return np.clip(position, lowest - self._origin, highest - self._origin)

    def __call__(self, position: Values) -> tuple[float, Values]:
        position = self.clipped(position)
        z = self._origin + position
        if not np.array_equal(position, self._latest[0]):
            with np.errstate(all="ignore"):
                self._latest = position, self._objective(self._coordinates.values(z))
        iterate = self._latest[1]
        if iterate.has_failed:
            return np.inf, np.zeros(len(z))
        if iterate.cost < self.best.cost:
            self.best = iterate
        gradient = 2 * self._coordinates.slopes(z).scale * iterate.slope
        return iterate.cost / self._samples, gradient / self._samples


@eqx.filter_jit
def _step(
    optimizer: Any,
    _: Hashable,
    position: Any,
    value: Any,
    gradient: Any,
    state: Any,
    answers: Answers,
) -> tuple[Any, Any]:
    # Line searches, as in optax.lbfgs, evaluate the cost themselves.
    def value_fn(point: Any) -> Any:
        return look_up(answers, point)

    update = update_rule(optimizer)
    move, state = update(gradient, state, position, value=value, grad=gradient, value_fn=value_fn)
    return position + jnp.asarray(move), state
