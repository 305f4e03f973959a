"""Minima at which the slope jumps, as it does where a delay moves an input's edge past a sample.

If the response itself jumps at that edge, so does the cost. The slope never vanishes there, so a
descent stalls. The values on the kink are then held, and the others descend along it.
"""

from typing import NamedTuple

import numpy as np

from pcdyn.fitting.descent import Descent, Status, descend
from pcdyn.fitting.objective import Cost, Iterate
from pcdyn.fitting.priors import Priors

_PROBE = 0.002  # In standard errors, how far to either side the slope is read.
_MIN_JUMP = 10  # At a kink, it changes by so many times what the curvature accounts for.
_MIN_STEP = 1e-3  # A smaller jump in the cost, in its units, may be a solver's error.
# A jump in the cost is only in the way, and no minimum, if the slope promises more units beyond it.
_MAX_PROMISE_AT_STEP = 9.0


class _Sides(NamedTuple):
    """The objective just below and just above a point, in one value."""

    below: Iterate
    above: Iterate


def along_kinks(objective: Cost, priors: Priors, stalled: Descent, max_steps: int) -> Descent:
    """The descent taken further, if it stalled on a kink.

    It has converged if the cost rises on both sides. If it falls on one, the result lies on that
    side, and is `OUT_OF_STEPS` so that it can go on.
    """
    places = range(len(stalled.end.values))
    is_held = np.array([_is_kink(objective, priors, stalled.end, place) for place in places])
    if not is_held.any():
        return stalled

    def along(values: np.ndarray) -> Iterate:
        return objective(values).holding(is_held)

    coordinates = priors.coordinates(stalled.end.values, stalled.end)
    further = descend(along, coordinates, stalled.end.holding(is_held), max_steps - stalled.steps)
    end = objective(further.end.values)
    steps = stalled.steps + further.steps
    if further.status is not Status.CONVERGED:
        return Descent(end, further.status, steps)

    for place in np.flatnonzero(is_held).tolist():
        below, above = _sides(objective, priors, end, place)
        for side, falls_onwards in (below, below.slope[place] > 0), (above, above.slope[place] < 0):
            if falls_onwards and side.cost < end.cost:
                return Descent(side, Status.OUT_OF_STEPS, steps)
    return Descent(end, Status.CONVERGED, steps)


def _is_kink(objective: Cost, priors: Priors, at: Iterate, place: int) -> bool:
    if not at.curvature[place, place] > 0:
        return False
    below, above = _sides(objective, priors, at, place)
    if below.has_failed or above.has_failed:
        return False
    gap = above.values[place] - below.values[place]
    smooth_change = at.curvature[place, place] * gap
    has_kink = above.slope[place] - below.slope[place] > _MIN_JUMP * smooth_change
    # A smooth cost would change by what the slopes on both sides say, to second order.
    step = above.cost - below.cost - (above.slope[place] + below.slope[place]) * gap
    has_step = abs(step) > _MIN_JUMP * smooth_change * gap + _MIN_STEP * at.unit
    promise = at.slope[place] ** 2 / at.curvature[place, place]
    return has_kink or (has_step and promise < _MAX_PROMISE_AT_STEP * at.unit)


def _sides(objective: Cost, priors: Priors, at: Iterate, place: int) -> _Sides:
    step = np.zeros(len(at.values))
    step[place] = _PROBE * np.sqrt(at.unit / at.curvature[place, place])
    probes = np.clip([at.values - step, at.values + step], priors.low, priors.high)
    with np.errstate(all="ignore"):
        return _Sides(objective(probes[0]), objective(probes[1]))
