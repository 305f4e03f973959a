"""The global search that frees the comparison from starting values."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from pcdyn.fitting.filter_kinds import Reading
from pcdyn.inertia.candidate import Candidate
from pcdyn.inertia.motion import is_linear
from pcdyn.inertia.objective import Objective, Point
from pcdyn.inertia.scan import scan

_ROUGH_TOLERANCE = 0.2  # In units of one point's cost. Only the best minimum is made exact.
_MAX_MINIMA = 5
_MIN_SEPARATION = 0.1  # Minima that are nearer in every coordinate are the same.
# The readout can imitate a shift of up to half a cycle, which leaves minima on both sides. These
# changes in the delay are tried, in units of the response's time scale.
_OTHER_DELAYS = np.array([-2.5, -1, 1])
# A rival that cannot be scanned starts from the user's values, with its times scaled by these.
_OTHER_SCALES = np.log([1 / 9, 1 / 3, 3, 9])

_MAX_ALIASED_SCALE = 30  # In samples. Aliasing changes a slower response by under 0.3 %.
# A filter above Nyquist's frequency shapes the onset within a sample or two, where a fit without it
# cannot place the delay. These are the changes to try, in samples.
_SHIFTS = 0, -0.5, -1, -1.5, 0.5


def by_cost(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Best first."""
    return sorted(candidates, key=lambda candidate: candidate.cost)


def search(objective: Objective, massless: Candidate | None = None) -> list[Candidate]:
    """The minima that each shape's best point and the massless fit lead to, best first.

    There are none if the model is refused at every start.
    """
    starts = scan(objective) + (_beside(objective, massless) if massless else [])
    found = _descents(objective, starts, [])
    if found and len(objective.rival.stretch) > 1:
        best = found[0]
        delays = np.maximum(best.delay + best.details.time_scale * _OTHER_DELAYS, 0)
        starts = [np.append(best.point[:-1], x) for x in np.setdiff1d(delays, best.delay)]
        found = _descents(objective, starts, found)
    return _finished(found)


def search_near(objective: Objective, fit: Candidate) -> list[Candidate]:
    """The minima beside a massless fit, or beside a fit of the same rival."""
    is_same_rival = fit.objective.rival is objective.rival
    starts = [fit.point] if is_same_rival else _beside(objective, fit)
    return _finished(_descents(objective, starts, []))


def with_other_filters(minima: list[Candidate], reading: Reading) -> list[Candidate]:
    """One rival's minima, with those beside the best under a reading's other filters."""
    for change in reading.changes:
        best = minima[0]
        recording = best.objective.recording
        spacing = recording.protocol.spacing
        filters = replace(recording.protocol.filters, **change)
        is_tried = any(x.objective.recording.protocol.filters == filters for x in minima)
        is_slow = best.details.time_scale > _MAX_ALIASED_SCALE * spacing
        if is_tried or (filters.decimated and is_slow):
            continue

        objective = replace(best.objective, recording=recording.through(filters))
        shifts = _SHIFTS if filters.is_above_nyquist(1 / spacing) else [0]
        starts = [np.append(best.point[:-1], best.delay + shift * spacing) for shift in shifts]
        found = _descents(objective, starts, [], goal=best.cost)[:1]
        if found and found[0].cost < best.cost:
            found = _finished(found)
        minima = by_cost(minima + found)
    return minima


def _beside(objective: Objective, massless: Candidate) -> list[Point]:
    """Starts that take the massless fit's delay."""
    rival = objective.rival
    logs = list(rival.starts)
    if rival.stretch.any() and not is_linear(rival):
        logs += [start + scale * rival.stretch for start in rival.starts for scale in _OTHER_SCALES]
    starts = [np.append(own, massless.delay) for own in logs]

    if rival.neighbours is not None:
        interval = objective.recording.protocol.interval
        for neighbour in rival.neighbours(massless.values["friction"], interval):
            starts.append(np.append(neighbour.logs, massless.delay - neighbour.lag))
    return starts


def _descents(
    objective: Objective, starts: list[Point], found: list[Candidate], goal: float = np.inf
) -> list[Candidate]:
    """The best few of the minima that are `found` already and of those that the starts lead to."""
    for start in starts:
        best_cost = min([goal, *(candidate.cost for candidate in found)])
        minimum = Candidate.at(objective, start).descended(_ROUGH_TOLERANCE, best_cost)
        if not minimum.iterate.has_failed:
            found = by_cost([*found, minimum])[:_MAX_MINIMA]
    return found


def _finished(found: list[Candidate]) -> list[Candidate]:
    """The distinct minima, with the best one made exact."""
    distinct = [best.descended().hopped() for best in found[:1]]
    for other in found[1:]:
        gaps = [abs(other.point - kept.point) / kept.coordinates.width for kept in distinct]
        if all(gap.max() > _MIN_SEPARATION for gap in gaps):
            distinct.append(other)
    return distinct
