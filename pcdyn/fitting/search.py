"""A global search: many descents side by side, of which the hopeless are dropped early."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pcdyn.fitting.coordinates import Coordinates
from pcdyn.fitting.descent import Descent, Status, descend
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.kinks import along_kinks
from pcdyn.fitting.objective import Cost, Iterate
from pcdyn.fitting.priors import Priors

Descender = Callable[[Cost, Coordinates, Iterate, int], Descent]
"""`descend`, or anything that can take its place."""

_STEPS_IN_A_ROUND = 4
# A start is hopeless if it would still be behind the best, by more than the margin in units of
# cost, after gaining as much as in its last round for so many more rounds. A harsher rule is
# quicker, but drops starts that would reach the best point, and so makes them seem to disagree.
_HOPEFUL_ROUNDS = 2
_MARGIN = 10.0
_MAX_RESCALINGS = 3
_MAX_KINKS = 3  # A descent that stalls more often than this is on a cost that is rough everywhere.

_SAME_COST = 1.0  # Starts that end within so many units of cost have reached the same height,
_SAME_PLACE = 2.0  # and minima within so many standard errors are the same one.
_SAME_COORDINATE = 0.01  # Without standard errors, they must be so near in every coordinate.


class Agreement(NamedTuple):
    """How the starts of a search fared.

    Attributes:
        starts: How many there were.
        reached: How many ended at the best point, or at one as good.
        failed: At how many the model could not be run.
    """

    starts: int = 1
    reached: int = 1
    failed: int = 0


class Search(NamedTuple):
    """The descents that ended at distinct points, best first."""

    descents: list[Descent]
    agreement: Agreement

    @property
    def best(self) -> Descent:
        return self.descents[0]


def search(
    objective: Cost,
    priors: Priors,
    starts: Sequence[Values],
    max_steps: int,
    descender: Descender = descend,
) -> Search:
    """The minima that these starts lead to. If the model runs at none, the result says so."""
    with np.errstate(all="ignore"):
        firsts = [objective(start) for start in starts]
    usable = [first for first in firsts if not first.has_failed]
    failed = len(starts) - len(usable)
    if not usable:
        descent = Descent(firsts[0], Status.FAILED_AT_START)
        return Search([descent], Agreement(len(starts), 0, failed))

    descents = [Descent(first, Status.OUT_OF_STEPS) for first in usable]
    # An optimiser of the user's has a memory, which rounds would wipe.
    if len(descents) > 1 and descender is descend:
        descents = _raced(objective, priors, descents, max_steps)
    descents = [continued(objective, priors, one, max_steps, descender) for one in descents]

    best = min((descent.end for descent in descents), key=lambda end: end.cost)
    reached = int(sum(is_as_good(descent.end, best) for descent in descents))
    return Search(distinct(descents, priors), Agreement(len(starts), reached, failed))


def continued(
    objective: Cost,
    priors: Priors,
    descent: Descent,
    max_steps: int,
    descender: Descender = descend,
) -> Descent:
    """A descent taken to its end, which may lie on a kink."""
    descent = _rescaled(objective, priors, descent, max_steps, descender)
    for _ in range(_MAX_KINKS if descender is descend else 0):
        if descent.status is not Status.STALLED or descent.steps >= max_steps:
            break
        descent = along_kinks(objective, priors, descent, max_steps)
        if descent.status is not Status.OUT_OF_STEPS:
            break
        descent = _rescaled(objective, priors, descent, max_steps, descender)
    return descent


def _rescaled(
    objective: Cost, priors: Priors, descent: Descent, max_steps: int, descender: Descender
) -> Descent:
    """A descent taken as far as its slope leads.

    Coordinates take their scale from where they start. A value that has since come near 0 may be
    unable to move in them, so the descent is only done when it is done in fresh ones too.
    """
    for _ in range(_MAX_RESCALINGS if descender is descend else 1):
        if descent.steps >= max_steps:
            break
        before = descent.steps
        descent = _onwards(objective, priors, descent, max_steps - before, descender)
        if descent.status is not Status.CONVERGED or descent.steps == before:
            break
    return descent


def distinct(descents: Sequence[Descent], priors: Priors) -> list[Descent]:
    """The best descent to each point, best first."""
    kept: list[Descent] = []
    for descent in sorted(descents, key=lambda descent: descent.end.cost):
        if not any(_is_same_place(other.end, descent.end, priors) for other in kept):
            kept.append(descent)
    return kept


def is_as_good(iterate: Iterate, best: Iterate) -> bool:
    """Whether the data can hardly tell it from the best."""
    return iterate.cost - best.cost <= _SAME_COST * _resolution(best)


def _resolution(at: Iterate) -> float:
    """A unit of cost, or in data without noise, what a solver's errors could account for."""
    return at.unit + 1e6 * at.rounding


def _onwards(
    objective: Cost, priors: Priors, descent: Descent, steps: int, descender: Descender = descend
) -> Descent:
    coordinates = priors.coordinates(descent.end.values, descent.end)
    further = descender(objective, coordinates, descent.end, steps)
    return further._replace(steps=descent.steps + further.steps)


def _raced(
    objective: Cost, priors: Priors, running: list[Descent], max_steps: int
) -> list[Descent]:
    """Those descents that end before they are hopeless."""
    ended: list[Descent] = []
    while running:
        steps = min(_STEPS_IN_A_ROUND, max_steps - running[0].steps)
        advanced = [_onwards(objective, priors, descent, steps) for descent in running]
        best = min((descent.end for descent in ended + advanced), key=lambda end: end.cost)

        hopeful = []
        for before, after in zip(running, advanced, strict=True):
            gain = before.end.cost - after.end.cost
            lag = after.end.cost - best.cost
            if after.status is not Status.OUT_OF_STEPS or after.steps >= max_steps:
                ended.append(after)
            elif lag <= _HOPEFUL_ROUNDS * gain + _MARGIN * _resolution(best):
                hopeful.append(after)
        running = hopeful
    return ended


def _is_same_place(better: Iterate, other: Iterate, priors: Priors) -> bool:
    coordinates = priors.coordinates(better.values, better)
    gap = coordinates.of(other.values) - coordinates.of(better.values)
    if not better.curvature.size:
        return abs(gap).max() <= _SAME_COORDINATE
    rise = float(gap @ coordinates.curvature(better) @ gap)
    return rise <= _SAME_PLACE**2 * _resolution(better)
