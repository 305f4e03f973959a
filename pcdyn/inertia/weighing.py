"""From the rivals' fits and the noise around them to the figures behind a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import jax
import numpy as np

from pcdyn.inertia.landscape import Candidate
from pcdyn.inertia.rivals import BUILT_IN
from pcdyn.inertia.verdict import RESOLVED, Evidence
from pcdyn.inertia.verdict import SIGNIFICANT as SIGNIFICANT
from pcdyn.io.filters import LowPass

UNKNOWN_MARGIN = 1.5
"""A low-pass of unknown kind can ring at any time scale up to this many times its own."""


def weigh(fits: Mapping[str, Candidate], lowpass: LowPass | None) -> Evidence:
    """Measure each fit against each other one, in the noise around the best."""
    best, massless, massive = min(fits.values(), key=lambda x: x.cost), *map(fits.get, BUILT_IN[:2])
    assert massless and massive
    data = best.landscape.recording
    scores, gaps = ({name: {} for name in fits} for _ in range(2))
    linear = {name: fit.linearised() for name, fit in fits.items()}
    for (a, first), (b, second) in combinations(fits.items(), 2):
        z = _score(first, second, best, linear[a], linear[b])
        scores[a][b], scores[b][a] = z + 0, 0 - z
        gaps[a][b] = gaps[b][a] = _gap(first, second, best)

    rates = abs(massive.rates[0]).max() if massive is not massless else np.inf
    loop = fits["delayed"]
    lags = loop.landscape.rival.values(loop.point[:-1])[:2] * (loop is not massless)
    interval = data.protocol.interval
    total, gain = data.total, massless.cost - massive.cost
    # A mass that the fit missed would show on the time scale of the response itself.
    slow = massless.directions()[1][0] / (massless.products[0, 0] ** 0.5 + 1e-300)
    signal = max(total - best.cost, 0)
    white = np.sum(np.diff(best.residuals) ** 2) / 2
    return Evidence(
        scores=scores,
        gaps=gaps,
        time_scales={"massive": float(1 / rates), "delayed": float(lags.min() / interval)},
        excluded=0.0,
        gain=gain / total,
        gain_limit=float((gain**0.5 + massive.noise.half_width(slow)) ** 2 / total),
        explained=float(signal / max(total - white, signal, 1e-300)),
        response_z=best.noise.z(signal, best.curve * data.root_weight),
        resolved_above=max(RESOLVED, _time_scale(lowpass) / interval),
    )


def with_ringing(
    evidence: Evidence, massive: Candidate, cascade: Candidate, damping_limit: float
) -> Evidence:
    """The evidence, with that on whether an underdamped fit really rings."""
    best = min(massive, cascade, key=lambda x: x.cost)
    score = _score(massive, cascade, best, massive.linearised(), cascade.linearised())
    gap = _gap(massive, cascade, best)
    return replace(evidence, damping_limit=damping_limit, cascade_z=score, cascade_gap=gap)


def weakest(readings: Sequence[Evidence]) -> Evidence:
    """What holds under every reading of the filters. The first says how good the fit is."""
    tested = "scores", "gaps", "time_scales", "excluded", "cascade_z", "cascade_gap"
    figures = [{name: getattr(x, name) for name in tested} for x in readings]
    least = jax.tree.map(lambda *values: min(values), *figures)
    damping_limit = max(x.damping_limit for x in readings)
    return replace(readings[0], **least, damping_limit=damping_limit)


def _score(first: Candidate, second: Candidate, best: Candidate, *linearised: Any) -> float:
    z = best.noise.contest(*linearised) if first is not second else 0
    return float(z if z * (second.cost - first.cost) > 0 else 0)  # A winner has the higher R² too.


def _gap(first: Candidate, second: Candidate, best: Candidate) -> float:
    return float(abs(first.curve - second.curve).max() / (np.ptp(best.curve) + 1e-300))


def _time_scale(lowpass: LowPass | None) -> float:
    """The time scale below which ringing may be the filter's own."""
    if lowpass is None:
        return 0.0
    margin = UNKNOWN_MARGIN if lowpass.kind == "unknown" else 1
    return margin / (2 * np.pi * lowpass.cutoff)
