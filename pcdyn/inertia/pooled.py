"""What the comparisons of many subjects say together, as text and as data."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pcdyn.fitting.table import with_interval
from pcdyn.inertia.caveats import filter_notes
from pcdyn.inertia.comparison import Comparison
from pcdyn.inertia.judgement import REPORTED_MODELS, Judgement, labelled
from pcdyn.inertia.verdict import Verdict

if TYPE_CHECKING:
    import pandas as pd

# The verdicts that cannot both be true of one kind of response.
_CLASHES = [
    ("massive", "delayed"),
    ("massive", "massless"),
    ("delayed", "massless"),
    ("massive-or-delayed", "massless"),
    ("massive-or-deeper", "massless"),
]
_GROUPS_PER_OUTLIER = 5  # One group in this many may contradict the rest, and one always may.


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
        filters = []
        for group in self.groups.values():
            filters += [group.lowpass, group.highpass]
        return super().notes + filter_notes(filters)

    def to_dict(self) -> dict[str, Any]:
        """The groups' results and the pooled one, under the keys of the JSON of `pcdyn fit`."""
        models = {
            name: values | {"intervals": self.intervals[name]}
            for name, values in self.estimates.items()
        }
        built_in = {name: models[name] for name in REPORTED_MODELS}
        rivals = {name: model for name, model in models.items() if name not in built_in}
        pooled = {
            **super().to_dict(),
            **models["massive"],  # Its estimates are at the top level too.
            "counts": self.counts,
            **built_in,
            "rivals": rivals,
        }
        groups = {name: group.to_dict() for name, group in self.groups.items()}
        return {"groups": groups, "pooled": pooled}

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each group and model, with the group's verdict."""
        import pandas as pd

        tables = {
            name: group.to_pandas().assign(verdict=group.verdict)
            for name, group in self.groups.items()
        }
        return pd.concat(tables, names=["group", "model"])

    def table(self, time_unit: str = "") -> list[list[str]]:
        rows = [["model", "", "pooled [95 % interval]"]]
        for model, values in self.estimates.items():
            for index, (name, value) in enumerate(values.items()):
                heading = model if index == 0 else ""
                interval = with_interval(value, *self.intervals[model][name])
                rows.append([heading, labelled(name, time_unit), interval])
        return rows

    def group_table(self) -> list[list[str]]:
        """Each group's verdict as rows of text, under a header row."""
        rows = [["group", "verdict", "best R²", "damping ratio"]]
        for name, group in self.groups.items():
            verdict = f"{group.verdict}, poor fit" if group.poor_fit else group.verdict
            best_r2 = max(fit.r2 for fit in group.fits.values())
            massive = group.massive
            zeta = with_interval(massive.damping_ratio, *massive.intervals["damping_ratio"])
            rows.append([str(name), verdict, f"{best_r2:.3f}", zeta])
        return rows

    def _judge(self, is_overdamped: bool = False) -> tuple[Verdict, str]:
        tally = ", ".join(f"{count} {name}" for name, count in self.counts.items())
        if self._groups_disagree():
            return "undecided", f"The groups disagree: {tally}."
        verdict, reason = super()._judge(is_overdamped)
        return verdict, f"{reason} These are medians over {len(self.groups)} groups: {tally}."

    def _groups_disagree(self) -> bool:
        """Whether two verdicts clash with more than outliers on each side. Medians hide that."""
        counts = Counter(self.counts)
        max_outliers = max(len(self.groups) / _GROUPS_PER_OUTLIER, 1)
        return any(min(counts[one], counts[other]) > max_outliers for one, other in _CLASHES)

    def _summary_tables(self, time_unit: str) -> list[list[list[str]]]:
        return [self.group_table(), self.table(time_unit)]

    def _damping_interval(self) -> tuple[float, float]:
        return self.intervals["massive"]["damping_ratio"]
