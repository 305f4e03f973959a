"""The page that `pcdyn fit` writes."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcdyn import Comparison
from pcdyn.io import Response
from pcdyn.plot import BLUE, GREY, INK, ORANGE, styled
from pcdyn.report.page import write_report

_COLOURS = {"massless": ORANGE, "massive": BLUE}


def write_fit(folder: Path, result: Comparison, data: Response, results: dict[str, Any]) -> Path:
    """The verdict, the data with both fits, their residuals, and ζ with its interval."""
    page = {"name": results["file"], "result": result, "data": data, "version": version("pcdyn")}
    with styled():
        figures = {"fits": _fits(result, data), "damping": _damping(result)}
        return write_report(folder, "fit", results, figures, **page)


def _fits(result: Comparison, data: Response) -> Figure:
    figure = Figure(figsize=(9, 6))
    stimulus, response, residual = figure.subplots(3, sharex=True, height_ratios=[1, 4, 2])
    _lines(stimulus, result.time, result.stimulus, color=INK, drawstyle="steps-post")
    _lines(response, result.time, result.response, "data", color=GREY, linewidth=0.8)
    residual.axhline(0, color=INK, linewidth=0.6)
    for model, colour in _COLOURS.items():
        fit = getattr(result, model)
        _lines(response, result.time, fit.fitted, f"{model}, R² = {fit.r2:.4f}", color=colour)
        _lines(residual, result.time, result.response - fit.fitted, color=colour, linewidth=0.7)
    for ax, label, unit in (
        (stimulus, "stimulus", data.stimulus_unit),
        (response, "response", data.response_unit),
        (residual, "data − fit", data.response_unit),
    ):
        ax.set_ylabel(f"{label} ({unit})" if unit else label, parse_math=False)
    residual.set_xlabel("time (s)")
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def _lines(ax: Axes, time: np.ndarray, rows: np.ndarray, label: str = "", **style: object) -> None:
    """A line for each row. A long one is cut down to the extremes of 2,000 stretches."""
    for index, row in enumerate(rows):
        shown = np.flatnonzero(np.isfinite(row))
        if len(shown) > 8000:
            stretches = np.array_split(shown, 2000)
            shown = np.unique([s[[0, row[s].argmin(), row[s].argmax(), -1]] for s in stretches])
        ax.plot(time[shown], row[shown], label="" if index else label, **style)  # pyright: ignore[reportArgumentType]


def _damping(result: Comparison) -> Figure:
    zeta, (low, high) = result.massive.damping_ratio, result.massive.intervals["damping_ratio"]
    finite = [x for x in (low, zeta, high) if 0 < x < np.inf]
    left, right = min([0.1, *finite]) / 1.5, max([10, *finite]) * 1.5
    figure = Figure(figsize=(9, 1.4))
    ax = figure.subplots()
    ax.axvspan(left, 1, color=BLUE, alpha=0.08)
    ax.text(0.96, 0.6, "rings", ha="right", color=GREY)
    ax.text(1.04, 0.6, "does not ring", color=GREY)
    ax.plot(np.clip([low, high], left, right), [0, 0], color=BLUE, linewidth=3)
    ax.plot([zeta], [0], "o", color=BLUE, markersize=8, markeredgecolor="white")
    for is_open, end, arrow in (low == 0, left, "<"), (high == np.inf, right, ">"):
        if is_open:
            ax.plot([end], [0], arrow, color=BLUE, markersize=9, clip_on=False)
    ax.set(xscale="log", xlim=(left, right), ylim=(-1, 1), yticks=[], xlabel="damping ratio ζ")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.spines.left.set_visible(False)
    return figure
