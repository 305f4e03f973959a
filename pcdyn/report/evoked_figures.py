"""The figures on the page that `pcdyn evoked` writes. Their times are in ms, as the field's are."""

import textwrap
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pcdyn import EvokedResponse, plot
from pcdyn.report.fit_figures import WIDTH, label_y

_MS = 1000
_MODEL_COLOURS = {
    "massive": plot.BLUE,
    "massless": plot.ORANGE,
    "delayed": plot.GREEN,
    "bumps": plot.PINK,
}
_MAX_LABEL = 28  # Letters in a line of a legend.
_LETTER_WIDTH = 0.06  # In inches, as is the next.
_HANDLE_WIDTH = 0.4  # A legend's piece of line, with the space around it.


def largest_channel(data: EvokedResponse) -> int:
    """The place of the one that varies most."""
    samples = np.concatenate([trials[0] for trials in data.conditions.values()])
    return int(np.nanvar(samples, axis=0).argmax())


def conditions(subject: Any, best: str) -> list[Figure]:
    """For each condition, the response with every model's fit, and the best one's residuals."""
    figures = [_condition(subject, name, best) for name in subject.data.conditions]
    for row in zip(*(figure.axes for figure in figures), strict=True):
        limits = np.array([ax.get_ylim() for ax in row])
        for ax in row:
            ax.set_ylim(limits.min(), limits.max())
    return figures


def _condition(subject: Any, name: str, best: str) -> Figure:
    data = subject.data
    time = _MS * data.time
    (observed,) = data.conditions[name]
    channel = largest_channel(data)
    has_several = len(data.channels) > 1

    heights = [3, 2, 1.3] if has_several else [3, 1.3]
    figure = Figure(figsize=(WIDTH, 0.8 + 0.65 * sum(heights)))
    axes = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    lines = axes[0].plot(time, observed[:, channel], color=plot.INK, linewidth=2.4, alpha=0.35)
    own_colours = iter(mpl.colormaps["Dark2"](np.linspace(1, 0.3, len(subject.models))))
    for model, description in subject.models.items():
        colour = _MODEL_COLOURS.get(model) or next(own_colours)
        fitted = description.predictions[name]
        width = 1.5 if model == best else 0.8
        lines += axes[0].plot(time, fitted[:, channel], color=colour, linewidth=width)
        if model == best:
            axes[-1].plot(time, observed - fitted, color=colour, linewidth=0.8)
            if has_several:
                axes[1].plot(time, observed, color=plot.GREY, linewidth=0.6)
                axes[1].plot(time, fitted, color=colour, linewidth=0.6)
                label_y(axes[1], "all channels\n", data.unit)

    label_y(axes[0], "response", data.unit)
    label_y(axes[-1], "data − fit\n", data.unit)
    _finish(figure, axes, data.changes[name].times, lines, ["data", *subject.models])
    return figure


def layers(description: Any) -> Figure:
    """A hierarchy's input, and each layer's state and error, with a line for each condition."""
    data = description.data
    names = list(description.candidate.model.parts)
    figure = Figure(figsize=(1.6 * WIDTH, 1.9 + 1.15 * len(names)))
    grid = figure.add_gridspec(1 + len(names), 2)
    panels = {"input": figure.add_subplot(grid[0, 0])}
    for row, name in enumerate(names, start=1):
        for column, kind in enumerate(["state", "error"]):
            panels[f"{name}.{kind}"] = figure.add_subplot(grid[row, column], sharex=panels["input"])

    lines = []
    for condition, colour in zip(data.conditions, _condition_colours(data), strict=True):
        run = description.simulate(condition)
        for panel, ax in panels.items():
            # A layer with several levels below it has an error for each.
            for path in [path for path in run.recordings if path.startswith(panel)]:
                ax.plot(_MS * data.time, np.reshape(run[path], (len(data.time), -1)), color=colour)
        lines.append(Line2D([], [], color=colour))

    for panel, ax in panels.items():
        ax.set_title(panel.replace(".", ": "))
    axes = list(panels.values())
    _finish(figure, axes, _all_changes(data), lines, list(data.conditions))
    axes[-2].set_xlabel("time (ms)")
    return figure


def subject(fits: Any) -> Figure:
    """One subject's conditions with its own best model's fits, and their residuals."""
    data = fits.data
    time = _MS * data.time
    channel = largest_channel(data)
    predictions = fits.models[fits.best].predictions

    figure = Figure(figsize=(0.75 * WIDTH, 2.6))
    axes = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    lines = []
    for (name, trials), colour in zip(
        data.conditions.items(), _condition_colours(data), strict=True
    ):
        observed = trials[0, :, channel]
        fitted = predictions[name][:, channel]
        axes[0].plot(time, observed, color=colour, linewidth=2.4, alpha=0.3)
        lines += axes[0].plot(time, fitted, color=colour, linewidth=1)
        axes[1].plot(time, observed - fitted, color=colour, linewidth=0.7)

    label_y(axes[0], data.channels[channel] if len(data.channels) > 1 else "response", data.unit)
    axes[1].set_ylabel("data − fit")
    _finish(figure, axes, _all_changes(data), lines, list(data.conditions))
    return figure


def _condition_colours(data: EvokedResponse) -> list[Any]:
    count = len(data.conditions)
    few = [plot.BLUE, plot.ORANGE, plot.GREEN, plot.PINK]
    return (
        few[:count] if count <= len(few) else list(mpl.colormaps["turbo"](np.linspace(0, 1, count)))
    )


def _all_changes(data: EvokedResponse) -> np.ndarray:
    return np.unique(np.concatenate([changes.times for changes in data.changes.values()]))


def _finish(
    figure: Figure, axes: list[Axes], changes: np.ndarray, lines: list[Line2D], names: list[str]
) -> None:
    """Mark the stimulus's changes and the level 0, and name the lines and the time axis."""
    for ax in axes:
        ax.axhline(0, color=plot.GREY, linewidth=0.4, zorder=0)
        for change in changes:
            ax.axvline(_MS * change, color=plot.GREY, linewidth=0.7, linestyle=":", zorder=0)
    axes[-1].set_xlabel("time (ms)")

    labels = [textwrap.fill(name, _MAX_LABEL) for name in names]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(int(figure.get_figwidth() / (_HANDLE_WIDTH + _LETTER_WIDTH * longest)), 1)
    options = {"ncols": columns, "columnspacing": 1.0, "handlelength": 1.5}
    legend = figure.legend(lines, labels, loc="outside upper center", **options)
    for text in legend.get_texts():
        text.set_parse_math(False)  # The names are the user's, so a $ must not start a formula.
