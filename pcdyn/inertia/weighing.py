"""From the rivals' fits and the noise around them to the figures behind a verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import jax
import numpy as np

from pcdyn.fitting.noise.cosines import TINY, Rows, Series
from pcdyn.inertia.candidate import Candidate
from pcdyn.inertia.evidence import Evidence
from pcdyn.inertia.search import by_cost
from pcdyn.inertia.thresholds import RESOLVED
from pcdyn.io.filters import LowPass

UNKNOWN_MARGIN = 1.5
"""A low-pass of unknown kind can ring at any time scale up to this many times its own."""

Linearised = tuple[Series, Rows]


def weigh(fits: Mapping[str, Candidate], lowpass: LowPass | None) -> Evidence:
    """Measure each fit against each other one, in the noise around the best."""
    best = by_cost(fits.values())[0]
    massless = fits["massless"]
    massive = fits["massive"]
    recording = best.objective.recording
    interval = recording.protocol.interval

    scores: dict[str, dict[str, float]] = {name: {} for name in fits}
    gaps: dict[str, dict[str, float]] = {name: {} for name in fits}
    linearised = {name: fit.linearised() for name, fit in fits.items()}
    for a, b in combinations(fits, 2):
        z = _score(fits[a], fits[b], best, linearised[a], linearised[b])
        scores[a][b] = z
        scores[b][a] = 0 - z  # A plain minus would make −0.
        gaps[a][b] = gaps[b][a] = _gap(fits[a], fits[b], best)

    # A mass that the fit missed would show on the time scale of the response itself.
    slower = massless.objective.explained(massless.point).jacobian[0, 0]
    hidden = massive.noise.half_width(slower / (np.linalg.norm(slower) + TINY))
    gain = massless.cost - massive.cost
    total = recording.total + recording.within_bins

    signal = max(recording.total - best.cost, 0)
    white = np.sum(np.diff(best.residuals) ** 2) / 2
    return Evidence(
        scores=scores,
        gaps=gaps,
        time_scales={name: scale / interval for name, scale in shortest_time_scales(fits).items()},
        excluded=0.0,
        gain=gain / total,
        gain_limit=float((np.sqrt(gain) + hidden) ** 2 / total),
        explained=float(signal / max(recording.total - white, signal, TINY)),
        response_z=best.noise.z(signal, best.curve * recording.root_weight),
        resolved_above=max(RESOLVED, _time_scale(lowpass) / interval),
    )


def shortest_time_scales(fits: Mapping[str, Candidate]) -> dict[str, float]:
    """Those of the massive and the delayed fit. One that is the massless fit has 0."""
    scales = {"massive": 0.0, "delayed": 0.0}
    poles = fits["massive"].details.poles
    if fits["massive"] is not fits["massless"] and poles is not None:
        scales["massive"] = float(1 / abs(poles.rates).max())
    if fits["delayed"] is not fits["massless"]:
        loop = fits["delayed"].values
        scales["delayed"] = min(loop["friction"], loop["loop_delay"])
    return scales


def with_ringing(
    evidence: Evidence, massive: Candidate, cascade: Candidate, damping_limit: float
) -> Evidence:
    """The evidence, with that on whether an underdamped fit really rings."""
    best = by_cost([massive, cascade])[0]
    score = _score(massive, cascade, best, massive.linearised(), cascade.linearised())
    gap = _gap(massive, cascade, best)
    return replace(evidence, damping_limit=damping_limit, cascade_z=score, cascade_gap=gap)


def weakest(readings: Sequence[Evidence]) -> Evidence:
    """What holds under every reading of the filters. The first says how good the fit is."""
    tested = "scores", "gaps", "time_scales", "excluded", "cascade_z", "cascade_gap"
    figures = [{name: getattr(evidence, name) for name in tested} for evidence in readings]
    least = jax.tree.map(lambda *values: min(values), *figures)
    damping_limit = max(evidence.damping_limit for evidence in readings)
    return replace(readings[0], **least, damping_limit=damping_limit)


def _score(first: Candidate, second: Candidate, best: Candidate, *linearised: Linearised) -> float:
    if first is second:
        return 0.0
    z = best.noise.likelihood_ratio_z(*linearised)
    return (
        float(z) if z * (second.cost - first.cost) > 0 else 0.0
    )  # A winner has the higher R² too.


def _gap(first: Candidate, second: Candidate, best: Candidate) -> float:
    return float(abs(first.curve - second.curve).max() / (np.ptp(best.curve) + TINY))


def _time_scale(lowpass: LowPass | None) -> float:
    """The time scale below which ringing may be the filter's own."""
    if lowpass is None:
        return 0.0
    margin = UNKNOWN_MARGIN if lowpass.kind == "unknown" else 1
    return margin / (2 * np.pi * lowpass.cutoff)
