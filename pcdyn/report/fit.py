"""The page that `pcdyn fit` writes."""

from importlib.metadata import version
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcdyn import Comparison, plot
from pcdyn.io import Response
from pcdyn.report.page import write_report

if TYPE_CHECKING:
    from pcdyn import Pooled, Proposal

_WIDTH = 4.6  # Inches. Two fit side by side on a desk, and one is legible on a telephone.
_MAX_DRAWN = 60
_LONGEST_NAME = 20


def write_fit(
    folder: Path,
    result: "Comparison | Pooled",
    data: Response,
    results: dict[str, Any],
    proposal: "Proposal | None",
) -> Path:
    """The verdict, the data with every fit, the estimates, the evidence and any next stimulus."""
    with plot.styled():
        if isinstance(result, Comparison):
            figures, one = {"fits": _fits(result, data), "close": _close(result, data)}, result
        else:
            figures, one = _of_groups(result, data), next(iter(result.groups.values()))
        if proposal:
            ax = (figure := _figure(1.6)).subplots()
            ax.step(proposal.time, proposal.stimulus, where="post", color=plot.INK, linewidth=0.9)
            _label(ax, "stimulus", data.stimulus_unit, "time (s)")
            figures["next"] = figure
        page = {"name": results["file"], "result": result, "one": one, "data": data}
        page |= {"proposal": proposal, "version": version("pcdyn"), "most_drawn": _MAX_DRAWN}
        return write_report(folder, "fit", results, figures, **page)


def _figure(height: float, layout: Any = "none") -> Figure:
    return Figure(figsize=(_WIDTH, height), layout=layout)


def _with_unit(name: str, unit: str) -> str:
    return f"{name} ({unit or 'a.u.'})"


def _label(ax: Axes, name: str, unit: str, below: str = "") -> None:
    ax.set_ylabel(_with_unit(name, unit), parse_math=False)
    ax.set_xlabel(below)


def _fits(result: Comparison, data: Response) -> Figure:
    figure = _figure(4.4)
    stimulus, response, residual = figure.subplots(3, sharex=True, height_ratios=[1, 5, 2])
    for row in result.stimulus:
        ends = np.r_[np.flatnonzero(np.diff(row, prepend=np.nan)), -1]
        stimulus.step(result.time[ends], row[ends], where="post", color=plot.INK, linewidth=0.9)
    plot.fits(result, response)
    plot.fits(result, residual, residuals=True).axhline(0, color=plot.INK, linewidth=0.5)
    _label(stimulus, "stimulus\n", data.stimulus_unit)
    _label(response, "response", data.response_unit)
    _label(residual, "data − fit\n", data.response_unit, "time (s)")
    _legend(stimulus, response)
    return figure


def _legend(under: Axes, source: Axes) -> None:
    entries = source.get_legend_handles_labels()
    under.legend(*entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0.3)


def _close(result: Comparison, data: Response) -> Figure:
    """The stretch after the stimulus's first change, in which the fits differ most."""
    ax = plot.fits(result, (figure := _figure(4.4)).subplots())
    changes = np.flatnonzero(np.diff(result.stimulus).any(0)) + 1
    gaps = np.nan_to_num(np.ptp([fit.fitted for fit in result.fits.values()], axis=0)).max(0)
    gaps = np.cumsum(
        gaps[changes[0] : max([*changes, len(gaps)][1], changes[0] + len(gaps) // 10)] ** 2
    )
    length = max(np.searchsorted(gaps, 0.9 * gaps[-1]) * 3 // 2, 20)
    shown = slice(max(changes[0] - length // 8, 0), changes[0] + length)
    values = np.array([result.response, *(fit.fitted for fit in result.fits.values())])[..., shown]
    ax.set_xlim(*result.time[shown][[0, -1]])
    if (seen := values[np.isfinite(values)]).size and np.ptp(seen):
        ax.set_ylim(seen.min() - np.ptp(seen) / 20, seen.max() + np.ptp(seen) / 20)
    _label(ax, "response", data.response_unit, "time (s)")
    _legend(ax, ax)
    return figure


def _shortened(names: list[str]) -> list[str]:
    """Long names without the start and the end that they all share."""
    if max(map(len, names)) <= _LONGEST_NAME:
        return names
    start = max(len(commonprefix(names)) - 6, 0)  # noqa: RUF071
    end = len(commonprefix([name[start:][::-1] for name in names]))  # noqa: RUF071
    return ["…" * bool(start) + x[start : len(x) - end] + "…" * bool(end) for x in names]


def _of_groups(result: "Pooled", data: Response) -> dict[str, Figure]:
    names, figures = _shortened(list(result.groups)), {}
    groups = list(zip(names, result.groups.values(), strict=True))[:_MAX_DRAWN]
    model = result.verdict if result.verdict in ("delayed", "massless") else "massive"
    shown = {
        "forest": ("massive", "damping_ratio", "ζ"),
        "forest2": (model, "loop_delay" if model == "delayed" else "friction", "(s)"),
    }
    for key, (model, quantity, unit) in shown.items():
        label = f"the {model} fit's {quantity.replace('_', ' ')} {unit}"
        fits = {name: group.fits[model] for name, group in groups}
        rows = {name: (x.values[quantity], *x.intervals[quantity]) for name, x in fits.items()}
        pooled = result.estimates[model][quantity], *result.intervals[model][quantity]
        figures[key] = _figure(0.9 + 0.19 * len(rows), "constrained")
        plot.forest(rows, figures[key].subplots(), pooled=pooled).set_xlabel(label)
    for start in range(0, len(groups), 4):
        figures[f"groups{start}"] = _panels(groups[start : start + 4], data)
    return figures


def _panels(groups: list[tuple[str, Comparison]], data: Response) -> Figure:
    rows = 1 + (len(groups) > 2)
    figure = _figure(0.5 + 1.7 * rows, "constrained")
    for number, (name, group) in enumerate(groups, 1):
        ax = plot.fits(group, figure.add_subplot(rows, 2, number))
        ax.set_title(f"{name[-_LONGEST_NAME:]}\n{group.verdict}", fontsize=8, parse_math=False)
    figure.supxlabel("time (s)", fontsize=9)
    figure.supylabel(_with_unit("response", data.response_unit), fontsize=9, parse_math=False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure
