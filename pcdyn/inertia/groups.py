"""Many subjects: a comparison for each, and what they say together."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy import special

from pcdyn.core.errors import InputError, option_error
from pcdyn.core.progress import ProgressOption, reporting
from pcdyn.core.workers import in_parallel
from pcdyn.fitting.disturbance import LEVEL
from pcdyn.fitting.table import with_interval
from pcdyn.inertia.comparison import Comparison, Judgement, compare, filter_notes, labelled
from pcdyn.inertia.estimate import Estimate
from pcdyn.inertia.verdict import RINGING, SIGNIFICANT, Evidence
from pcdyn.io import Response

if TYPE_CHECKING:
    import pandas as pd

_CHANCE = 1.5  # The median score that a search over time scales can gain from noise alone.
_BIAS = 0.25  # The bias of one estimate, as a share of the half-width of its interval.
_CLASHES = [("massive", "delayed"), ("massive", "massless"), ("delayed", "massless")]
_CLASHES += [("massive-or-delayed", "massless"), ("massive-or-deeper", "massless")]


@dataclass(frozen=True, repr=False)
class Pooled(Judgement):
    """What `compare_groups` found. Print it for a summary.

    Attributes:
        evidence: The median of the groups' figures. The more groups, the lower its threshold.
        groups: Each one's comparison.
        estimates: By model and quantity, the groups' geometric mean, or for the delay their mean.
            Where some group leaves the quantity open, it is their median.
        intervals: Likewise, 95 % intervals of those, from the variation between groups. They are no
            narrower than the groups' own noise allows, and an end that most leave open stays open.
    """

    groups: dict[str, Comparison]
    estimates: dict[str, dict[str, float]]
    intervals: dict[str, dict[str, tuple[float, float]]]

    @property
    def counts(self) -> dict[str, int]:
        """How many groups have each verdict."""
        return dict(Counter(group.verdict for group in self.groups.values()).most_common())

    @property
    def notes(self) -> list[str]:
        filters = [x for group in self.groups.values() for x in (group.lowpass, group.highpass)]
        return super().notes + filter_notes(filters)

    def _judge(self, is_overdamped: bool = False) -> tuple[Any, str]:
        verdict, reason = super()._judge(is_overdamped)
        counts = Counter(self.counts)
        alone = ", ".join(f"{count} {name}" for name, count in counts.items())
        if any(min(counts[a], counts[b]) > max(len(self.groups) / 5, 1) for a, b in _CLASHES):
            return "undecided", f"The groups disagree: {alone}."
        return verdict, f"{reason} These are medians over {len(self.groups)} groups: {alone}."

    def to_dict(self) -> dict[str, Any]:
        """The groups' results and the pooled one, under the keys of the JSON of `pcdyn fit`."""
        models = {
            name: x | {"intervals": self.intervals[name]} for name, x in self.estimates.items()
        }
        pooled = super().to_dict() | models["massive"] | {"counts": self.counts}
        pooled |= {name: models.pop(name) for name in ("massive", "massless", "delayed")}
        groups = {name: group.to_dict() for name, group in self.groups.items()}
        return {"groups": groups, "pooled": pooled | {"rivals": models}}

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each group and model, with the group's verdict."""
        import pandas as pd

        tables = {name: x.to_pandas().assign(verdict=x.verdict) for name, x in self.groups.items()}
        return pd.concat(tables, names=["group", "model"])

    def table(self, time_unit: str = "") -> list[list[str]]:
        rows = [["model", "", "pooled [95 % interval]"]]
        for model, values in self.estimates.items():
            for n, (name, value) in enumerate(values.items()):
                interval = with_interval(value, *self.intervals[model][name])
                rows.append(["" if n else model, labelled(name, time_unit), interval])
        return rows

    def group_table(self) -> list[list[str]]:
        """Each group's verdict as rows of text, under a header row."""
        rows = [["group", "verdict", "best R²", "damping ratio"]]
        for name, group in self.groups.items():
            zeta = group.massive.damping_ratio, *group.massive.intervals["damping_ratio"]
            best = f"{max(fit.r2 for fit in group.fits.values()):.3f}"
            rows.append(
                [
                    str(name),
                    group.verdict + ", poor fit" * group.poor_fit,
                    best,
                    with_interval(*zeta),
                ]
            )
        return rows

    def _summary_tables(self, time_unit: str) -> list[list[list[str]]]:
        return [self.group_table(), self.table(time_unit)]

    def _damping_interval(self) -> tuple[float, float]:
        return self.intervals["massive"]["damping_ratio"]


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
