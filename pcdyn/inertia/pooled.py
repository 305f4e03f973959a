"""What the comparisons of many subjects say together, as text and as data."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pcdyn.fitting.table import with_interval
from pcdyn.inertia.comparison import Comparison, Judgement, filter_notes, labelled

if TYPE_CHECKING:
    import pandas as pd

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
