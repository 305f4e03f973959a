"""Many subjects: a comparison for each, and what they say together."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from scipy import special

from pcdyn.core.errors import InputError, option_error
from pcdyn.core.progress import ProgressOption, reporting
from pcdyn.core.workers import in_parallel
from pcdyn.fitting.noise.confidence import LEVEL
from pcdyn.inertia.compare import compare
from pcdyn.inertia.comparison import Comparison
from pcdyn.inertia.estimate import Estimate
from pcdyn.inertia.pooled import Pooled
from pcdyn.inertia.verdict import RINGING, SIGNIFICANT, Evidence
from pcdyn.io import Response

_CHANCE = 1.5  # The median score that a search over time scales can gain from noise alone.
_BIAS = 0.25  # The bias of one estimate, as a share of the half-width of its interval.


def compare_groups(
    groups: Mapping[str, Response | tuple[Any, Any, Any]],
    *,
    jobs: int | None = None,
    progress: ProgressOption = None,
    **options: Any,
) -> Pooled:
    """Run `compare` on each subject or cell, and pool the results.

    Args:
        groups: By name, what `read_groups` gives, or (time, stimulus, response).
        jobs: The number of worker processes. By default it is joblib's setting, so
            ``joblib.parallel_config("dask")`` sends the groups to a cluster.
        progress: True for a bar, or a function to call with the groups done and their total.
        **options: Those of `compare`.
    """
    if not isinstance(groups, Mapping) or len(groups) < 2:
        raise option_error("Pooling needs two groups or more, by name. For one, leave out by=.")
    if jobs is not None and not (isinstance(jobs, int) and jobs >= 1):
        raise option_error("jobs= must be a whole number of at least 1, not {!r}.", jobs)
    calls = ((name, data, options) for name, data in groups.items())
    done: dict[str, Comparison] = {}
    with reporting(progress) as report:
        for name, result in in_parallel(_compare, calls, jobs):
            done[name] = result
            report(len(done), len(groups))
    return pool({name: done[name] for name in groups})


def pool(groups: dict[str, Comparison]) -> Pooled:
    """What the groups' comparisons say together."""
    figures = [vars(result.evidence) for result in groups.values()]
    medians = Evidence(**jax.tree.map(lambda *x: float(np.median(x)), *figures))
    shrink = len(groups) ** -0.5
    evidence = dataclasses.replace(
        medians,
        significant_above=_CHANCE + (SIGNIFICANT - _CHANCE) * shrink,
        ringing_above=_CHANCE + (RINGING - _CHANCE) * shrink,
    )
    estimates, intervals = {}, {}
    for model, first in next(iter(groups.values())).fits.items():
        fits = [result.fits[model] for result in groups.values()]
        pooled = {name: _pooled(name, fits) for name in first.intervals}
        estimates[model] = {name: x[0] for name, x in pooled.items()}
        intervals[model] = {name: x[1:] for name, x in pooled.items()}
    for model in filter(evidence.is_idle, intervals):  # As for one group, they hold that limit.
        for name, (low, high) in intervals["massless"].items():
            own = intervals[model][name]
            intervals[model][name] = min(low, own[0]), max(high, own[1])
    damping_limit = intervals["massive"]["damping_ratio"][1]
    evidence = dataclasses.replace(evidence, damping_limit=damping_limit)
    return Pooled(evidence, groups, estimates, intervals)


def _compare(name: str, data: Any, options: dict[str, Any]) -> tuple[str, Comparison]:
    try:
        result = compare(*data if isinstance(data, tuple | list) else [data], **options)
    except InputError as error:
        raise option_error("In {}: {}", name, error.args[0]) from None
    result.to_dict()  # The worker works out the intervals too.
    return name, result


def _pooled(name: str, fits: list[Estimate]) -> tuple[float, float, float]:
    """The centre of the groups' estimates, and the ends of its interval.

    The interval covers the variation between groups, and what their own noise leaves unsettled.
    """
    values = np.array([fit.values.get(name, fit.delay) for fit in fits])
    ends = np.array([fit.intervals[name] for fit in fits])
    in_logs = name != "delay" and values.max() >= 0
    centre, *between = _between(np.sort(values), in_logs, bool(_is_open(ends, in_logs).any()))
    own = _within(centre, values, ends, in_logs)
    low, high = min(between[0], own[0]), max(between[1], own[1])
    if values.min() >= 0:
        low = max(low, 0)
    if name == "loop_share":
        high = min(high, 1)
    return centre, float(low), float(high)


def _within(centre: float, values: np.ndarray, ends: np.ndarray, in_logs: bool) -> np.ndarray:
    """The median group's own interval, narrowed only as far as more groups can narrow it.

    Scatter averages out, by √n. But noise also pushes a nonlinear fit one way, alike in every
    group. That bias is allowed a share of the interval, and all of any lopsided or open part.
    """
    middle = np.median(values)
    typical = np.median(ends, axis=0)
    is_open = np.isinf(typical) | (typical == 0)
    if in_logs and not 0 < middle < np.inf:
        return typical
    with np.errstate(divide="ignore"):
        reaches = abs(np.log(typical / middle) if in_logs else typical - middle)
    if not np.isinf(reaches).all():
        reaches -= reaches.min() * (1 - len(values) ** -0.5 - _BIAS)
    offsets = reaches * [-1, 1]
    return np.where(is_open, typical, centre * np.exp(offsets) if in_logs else centre + offsets)


def _is_open(ends: np.ndarray, in_logs: bool) -> np.ndarray:
    return np.isinf(ends) | (in_logs & (ends == 0))


def _between(values: np.ndarray, in_logs: bool, is_open: bool) -> list[float]:
    """The centre of sorted values, and its interval from their variation."""
    count = len(values)
    if (is_open and count > 5) or (in_logs and not 0 < values[0] <= values[-1] < np.inf):
        # The sign test's interval needs no value to be finite.
        outside = np.sum(special.bdtr(np.arange(count), count, 0.5) <= (1 - LEVEL) / 2)
        ends = np.r_[0, values, np.inf][[outside, -1 - outside]]
        return [float(np.median(values)), *ends.tolist()]
    scaled = np.log(values) if in_logs else values
    half = special.stdtrit(count - 1, (1 + LEVEL) / 2) * scaled.std(ddof=1) / count**0.5
    found = scaled.mean() + half * np.array([0, -1, 1])
    return (np.exp(found) if in_logs else found).tolist()
