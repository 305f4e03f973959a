"""The page that `pcdyn evoked` writes."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from pcdyn import EvokedAnalysis, Hierarchy, plot
from pcdyn.report import evoked_figures as figures
from pcdyn.report.fit_figures import MAX_GROUPS_DRAWN
from pcdyn.report.page import write_report

# By the end of a parameter's path. The model's times are in seconds, and its precisions are ratios.
_UNITS = {"mass": "s²"} | dict.fromkeys(
    ["friction", "delay", "latency", "width", "error_time"], "s"
)


def write_evoked(folder: Path, result: EvokedAnalysis, summary: dict[str, Any]) -> Path:
    """Write a page with the answer, the fits, the layers and the evidence. Return its path.

    Args:
        folder: Where to write report.html and results.json.
        result: The analysis.
        summary: The content of results.json. Its "file" names the page.
    """
    mean = result.grand_mean
    hierarchy = _hierarchy_to_show(result)
    drawn = list(result.subjects)[:MAX_GROUPS_DRAWN] if result.is_group else []

    with plot.styled():
        images = {"layers": figures.layers(mean.models[hierarchy])}
        for number, figure in enumerate(figures.conditions(mean, result.models.best)):
            images[f"condition{number}"] = figure
        for number, name in enumerate(drawn):
            images[f"subject{number}"] = figures.subject(result.subjects[name])
        return write_report(
            folder,
            "evoked",
            summary,
            images,
            name=summary["file"],
            result=result,
            data=mean.data,
            channel=mean.data.channels[figures.largest_channel(mean.data)],
            hierarchy=hierarchy,
            estimates={name: _estimate_table(fit) for name, fit in mean.models.items()},
            drawn=drawn,
            version=version("pcdyn"),
        )


def _hierarchy_to_show(result: EvokedAnalysis) -> str:
    """The one that the answer names, or if the bumps lead, the best for the grand mean."""
    best = result.models.best
    has_layers = isinstance(result.grand_mean.models[best].candidate.model, Hierarchy)
    return best if has_layers else result.grand_mean.best_hierarchy


def _estimate_table(description: Any) -> list[list[str]]:
    rows = [["parameter", "estimate", "95 % interval", "unit"]]
    for name, (estimate, low, high) in description.fit.to_pandas().iterrows():
        field = name.partition("[")[0].rpartition(".")[-1]
        interval = f"{low:.3g} to {high:.3g}".replace("inf", "∞").replace("nan to nan", "none")
        rows.append([name, f"{estimate:.3g}", interval, _UNITS.get(field, "")])
    return rows
