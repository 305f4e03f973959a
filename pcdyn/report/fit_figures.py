"""The figures on the page that `pcdyn fit` writes.

Each takes the recording as `data`, for the units of its labels.
"""

import math
from os.path import commonprefix
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pcdyn import Comparison, plot
from pcdyn.io import Response

if TYPE_CHECKING:
    from pcdyn import Pooled, Proposal

MAX_GROUPS_DRAWN = 60

WIDTH = 4.6  # Inches. Two fit side by side on a desk, and one is legible on a telephone.
_PANEL_COLUMNS = 2
_PANELS_PER_FIGURE = 4

_MAX_NAME_LENGTH = 20
_SHARED_LETTERS_KEPT = 6  # A shortened name keeps some context before the part that differs.

_CLOSE_UP_SHARE = 0.9  # The close-up holds at least this much of the fits' squared disagreement.
_MIN_CLOSE_UP_SAMPLES = 20


class _Group(NamedTuple):
    """A subject or a cell, with the name that figures give it."""

    name: str
    comparison: Comparison


def overview(result: Comparison, data: Response) -> Figure:
    """The stimulus, the response with every fit, and their residuals, one above the other."""
    figure = _plain_figure(height=4.4)
    stimulus_ax, response_ax, residual_ax = figure.subplots(3, sharex=True, height_ratios=[1, 5, 2])

    for stimulus in result.stimulus:
        # A line of steps needs only its first sample, those at which it changes, and its last.
        needed = np.concatenate([[0], np.flatnonzero(np.diff(stimulus)) + 1, [-1]])
        _draw_stimulus(stimulus_ax, result.time[needed], stimulus[needed])
    plot.fits(result, response_ax)
    plot.fits(result, residual_ax, residuals=True)
    residual_ax.axhline(0, color=plot.INK, linewidth=0.5)

    label_y(stimulus_ax, "stimulus\n", data.stimulus_unit)
    label_y(response_ax, "response", data.response_unit)
    label_y(residual_ax, "data − fit\n", data.response_unit)
    residual_ax.set_xlabel("time (s)")
    _legend_above(stimulus_ax, entries_from=response_ax)
    return figure


def close_up(result: Comparison, data: Response) -> Figure:
    """The response and the fits just after the stimulus first changes, where they differ most."""
    figure = _plain_figure(height=4.4)
    ax = plot.fits(result, figure.subplots())

    window = _close_up_window(result)
    times = result.time[window]
    ax.set_xlim(times[0], times[-1])

    curves = np.array([result.response, *(fit.fitted for fit in result.fits.values())])
    values = curves[..., window]
    values = values[np.isfinite(values)]
    if values.size and np.ptp(values) > 0:
        margin = np.ptp(values) / 20
        ax.set_ylim(values.min() - margin, values.max() + margin)

    label_y(ax, "response", data.response_unit)
    ax.set_xlabel("time (s)")
    _legend_above(ax, entries_from=ax)
    return figure


def _close_up_window(result: Comparison) -> slice:
    """The samples around the stimulus's first change, for as long as the fits disagree."""
    sample_count = len(result.time)
    changes = np.flatnonzero(np.diff(result.stimulus).any(axis=0)) + 1
    onset = changes[0]

    # Look as far as the next change. That may come at once, as in a ramp, so look at no less than
    # a tenth of the recording.
    next_change = changes[1] if len(changes) > 1 else sample_count
    stop = max(next_change, onset + sample_count // 10)

    # At each sample, the widest gap between any two fits, for any of the stimuli.
    fitted = [fit.fitted for fit in result.fits.values()]
    gaps = np.nan_to_num(np.ptp(fitted, axis=0)).max(axis=0)
    running_total = np.cumsum(gaps[onset:stop] ** 2)
    disagreeing_samples = np.searchsorted(running_total, _CLOSE_UP_SHARE * running_total[-1])

    # Show half as much again, and a little of the baseline before.
    after = max(disagreeing_samples * 3 // 2, _MIN_CLOSE_UP_SAMPLES)
    before = after // 8
    return slice(max(onset - before, 0), onset + after)


def next_stimulus(proposal: "Proposal", data: Response) -> Figure:
    """The stimulus that is proposed for the next experiment."""
    figure = _plain_figure(height=1.6)
    ax = figure.subplots()
    _draw_stimulus(ax, proposal.time, proposal.stimulus)
    label_y(ax, "stimulus", data.stimulus_unit)
    ax.set_xlabel("time (s)")
    return figure


def group_figures(result: "Pooled", data: Response) -> dict[str, Figure]:
    """Two forest plots and the groups' own fits, by the names that fit.html knows them by."""
    names = _shortened(list(result.groups))
    groups = [_Group(*pair) for pair in zip(names, result.groups.values(), strict=True)]
    groups = groups[:MAX_GROUPS_DRAWN]

    figures = {"damping_ratios": _forest(result, groups, "massive", "damping_ratio", "ζ")}

    # The second shows a time constant of the model that the verdict favours, or else of the massive
    # one. A friction is in seconds, because these models have a stiffness of 1.
    if result.verdict == "delayed":
        figures["time_constants"] = _forest(result, groups, "delayed", "loop_delay", "(s)")
    elif result.verdict == "massless":
        figures["time_constants"] = _forest(result, groups, "massless", "friction", "(s)")
    else:
        figures["time_constants"] = _forest(result, groups, "massive", "friction", "(s)")

    for start in range(0, len(groups), _PANELS_PER_FIGURE):
        figures[f"groups{start}"] = _panels(groups[start : start + _PANELS_PER_FIGURE], data)
    return figures


def _shortened(names: list[str]) -> list[str]:
    """The names, with "…" for the start and the end that all share, if any name is too long."""
    if max(len(name) for name in names) <= _MAX_NAME_LENGTH:
        return names

    # These are not paths, so comparing them letter by letter is what is wanted.
    shared_start = commonprefix(names)  # noqa: RUF071
    cut_from_start = max(len(shared_start) - _SHARED_LETTERS_KEPT, 0)
    rests = [name[cut_from_start:] for name in names]
    cut_from_end = len(commonprefix([rest[::-1] for rest in rests]))  # noqa: RUF071

    before = "…" if cut_from_start else ""
    after = "…" if cut_from_end else ""
    return [before + rest[: len(rest) - cut_from_end] + after for rest in rests]


def _forest(
    result: "Pooled", groups: list[_Group], model: str, quantity: str, symbol_or_unit: str
) -> Figure:
    """A forest plot of one quantity of one model: each group's estimate, and the pooled one."""
    rows = {}
    for name, comparison in groups:
        fit = comparison.fits[model]
        rows[name] = (fit.values[quantity], *fit.intervals[quantity])
    pooled = (result.estimates[model][quantity], *result.intervals[model][quantity])

    figure = Figure(figsize=(WIDTH, 0.9 + 0.19 * len(rows)), layout="constrained")
    ax = plot.forest(rows, figure.subplots(), pooled=pooled)
    ax.set_xlabel(f"the {model} fit's {quantity.replace('_', ' ')} {symbol_or_unit}")
    return figure


def _panels(groups: list[_Group], data: Response) -> Figure:
    """A panel for each of a few groups, with its response, its fits and its verdict."""
    rows = math.ceil(len(groups) / _PANEL_COLUMNS)
    figure = Figure(figsize=(WIDTH, 0.5 + 1.7 * rows), layout="constrained")
    for number, (name, comparison) in enumerate(groups, start=1):
        ax = plot.fits(comparison, figure.add_subplot(rows, _PANEL_COLUMNS, number))
        title = f"{name[-_MAX_NAME_LENGTH:]}\n{comparison.verdict}"
        ax.set_title(title, fontsize=8, parse_math=False)

    figure.supxlabel("time (s)", fontsize=9)
    figure.supylabel(_with_unit("response", data.response_unit), fontsize=9, parse_math=False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=4)
    return figure


def _plain_figure(height: float) -> Figure:
    """A figure of the page's width, without the constrained layout that `plot.styled` sets.

    One column of axes needs none, since the image is cropped to its content, and is drawn sooner.
    """
    return Figure(figsize=(WIDTH, height), layout="none")  # pyright: ignore[reportArgumentType]


def _draw_stimulus(ax: Axes, time: np.ndarray, stimulus: np.ndarray) -> None:
    """A stimulus whose every value holds until the next."""
    ax.step(time, stimulus, where="post", color=plot.INK, linewidth=0.9)


def _with_unit(name: str, unit: str) -> str:
    """A label with its unit, or with "a.u." for arbitrary units."""
    return f"{name} ({unit or 'a.u.'})"


def label_y(ax: Axes, name: str, unit: str) -> None:
    """Name the axis. The unit is from the user's file, so a $ in it must not start a formula."""
    ax.set_ylabel(_with_unit(name, unit), parse_math=False)


def _legend_above(ax: Axes, entries_from: Axes) -> None:
    handles, labels = entries_from.get_legend_handles_labels()
    ax.legend(handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0.3)
