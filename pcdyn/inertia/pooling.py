"""From the comparisons of many groups to one set of evidence, estimates and intervals."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy import special

from pcdyn.fitting.noise.confidence import LEVEL
from pcdyn.inertia.comparison import Comparison
from pcdyn.inertia.estimate import Estimate, Intervals
from pcdyn.inertia.evidence import Evidence
from pcdyn.inertia.pooled import Pooled
from pcdyn.inertia.thresholds import RINGING, SIGNIFICANT

_CHANCE = 1.5  # The median score that a search over time scales can gain from noise alone.
_BIAS = 0.25  # The bias of one estimate, as a share of the half-width of its interval.
_MIN_GROUPS_FOR_SIGN_TEST = 6  # With fewer, not even their whole range is a 95 % interval.


class Centre(NamedTuple):
    """The centre of the groups' estimates of one quantity, and the ends of its interval."""

    value: float
    low: float
    high: float


def pool(groups: dict[str, Comparison]) -> Pooled:
    """What the groups' comparisons say together."""
    results = list(groups.values())
    evidence = _median_evidence(results)

    estimates: dict[str, dict[str, float]] = {}
    intervals: dict[str, Intervals] = {}
    for model in results[0].fits:
        fits = [result.fits[model] for result in results]
        centres = {name: pool_quantity(name, fits) for name in fits[0].intervals}
        estimates[model] = {name: centre.value for name, centre in centres.items()}
        intervals[model] = {name: (centre.low, centre.high) for name, centre in centres.items()}

    # As for one group, the intervals of a model that does not help include the massless limit.
    for model in filter(evidence.is_idle, intervals):
        for name, (massless_low, massless_high) in intervals["massless"].items():
            low, high = intervals[model][name]
            intervals[model][name] = min(massless_low, low), max(massless_high, high)

    # Whether the response rings is judged on the pooled interval of ζ, not on the median group's.
    _, damping_limit = intervals["massive"]["damping_ratio"]
    evidence = dataclasses.replace(evidence, damping_limit=damping_limit)
    return Pooled(evidence, groups, estimates, intervals)


def _median_evidence(results: list[Comparison]) -> Evidence:
    """The median of each figure, with the lower thresholds that a median allows."""
    figures = [vars(result.evidence) for result in results]
    medians = jax.tree.map(lambda *values: float(np.median(values)), *figures)

    # A median score scatters less than one score, by √n. What chance gains does not average out.
    shrink = len(results) ** -0.5
    return dataclasses.replace(
        Evidence(**medians),
        significant_above=_CHANCE + (SIGNIFICANT - _CHANCE) * shrink,
        ringing_above=_CHANCE + (RINGING - _CHANCE) * shrink,
    )


def pool_quantity(name: str, fits: list[Estimate]) -> Centre:
    """Pool one quantity over one model's fits to the groups.

    The interval covers the variation between groups, and what their own noise leaves unsettled.
    """
    values = np.array([fit.values.get(name, fit.delay) for fit in fits])  # `values` has no delay.
    ends = np.array([fit.intervals[name] for fit in fits])

    # Scales are pooled in logs. A delay is often 0, and a rival's parameter can be negative.
    in_logs = name != "delay" and values.max() >= 0
    between = _between_groups(values, ends, in_logs)
    within_low, within_high = _within_groups(between.value, values, ends, in_logs)
    low = min(between.low, within_low)
    high = max(between.high, within_high)

    if values.min() >= 0:
        low = max(low, 0)
    if name == "loop_share":
        high = min(high, 1)
    return Centre(between.value, float(low), float(high))


def _between_groups(
    values: Float[np.ndarray, " group"], ends: Float[np.ndarray, "group 2"], in_logs: bool
) -> Centre:
    """The centre of the values, and its interval from their variation."""
    values = np.sort(values)
    if in_logs and not 0 < values[0] <= values[-1] < np.inf:  # Some value has no finite log.
        return _sign_test_interval(values)

    # An estimate whose interval is open can lie anywhere along it, and would sway a mean.
    is_open = np.isinf(ends) | (in_logs & (ends == 0))
    if is_open.any() and len(values) >= _MIN_GROUPS_FOR_SIGN_TEST:
        return _sign_test_interval(values)
    return _student_interval(values, in_logs)


def _sign_test_interval(ascending: Float[np.ndarray, " group"]) -> Centre:
    """The median, with an interval that goes by ranks alone and so needs no value to be finite."""
    count = len(ascending)
    # The number of values below the true median is binomial. Its tail gives the rank of each end.
    tail_probabilities = special.bdtr(np.arange(count), count, 0.5)
    rank = np.sum(tail_probabilities <= (1 - LEVEL) / 2)

    by_rank = np.r_[0, ascending, np.inf]  # Too few values give rank 0, which leaves the ends open.
    return Centre(float(np.median(ascending)), float(by_rank[rank]), float(by_rank[-1 - rank]))


def _student_interval(values: Float[np.ndarray, " group"], in_logs: bool) -> Centre:
    """The mean, which in logs is the geometric one, with Student's t interval."""
    count = len(values)
    scaled = np.log(values) if in_logs else values
    critical_t = special.stdtrit(count - 1, (1 + LEVEL) / 2)
    half_width = critical_t * scaled.std(ddof=1) / count**0.5

    mean_and_ends = scaled.mean() + half_width * np.array([0, -1, 1])
    if in_logs:
        mean_and_ends = np.exp(mean_and_ends)
    return Centre(*mean_and_ends.tolist())


def _within_groups(
    centre: float,
    values: Float[np.ndarray, " group"],
    ends: Float[np.ndarray, "group 2"],
    in_logs: bool,
) -> Float[np.ndarray, " 2"]:
    """The median group's own interval, narrowed only as far as more groups can narrow it.

    Scatter averages out, by √n. But noise also pushes a nonlinear fit one way, alike in every
    group. That bias is allowed a share of the interval, and all of any lopsided or open part.
    """
    median = np.median(values)
    median_ends = np.median(ends, axis=0)
    if in_logs and not 0 < median < np.inf:
        return median_ends

    # How far the interval reaches down and up. In logs, an end at 0 is infinitely far.
    with np.errstate(divide="ignore"):
        reaches = abs(np.log(median_ends / median) if in_logs else median_ends - median)

    # The shorter reach is the part that both sides have. Only that part narrows.
    if not np.isinf(reaches).all():
        share_removed = 1 - len(values) ** -0.5 - _BIAS
        reaches -= reaches.min() * share_removed

    offsets = reaches * [-1, 1]
    narrowed = centre * np.exp(offsets) if in_logs else centre + offsets
    is_open = np.isinf(median_ends) | (median_ends == 0)
    return np.where(is_open, median_ends, narrowed)
