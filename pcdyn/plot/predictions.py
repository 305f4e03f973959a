"""A fit's predictions with their bands, over the data."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from pcdyn.core.errors import InputError
from pcdyn.core.paths import listed, select
from pcdyn.plot.grids import grid_or_new
from pcdyn.plot.style import BLUE, GREY

# Without a choice of the user's, no more than these are drawn.
_MAX_CONDITIONS = 4
_MAX_CHANNELS = 4
_MAX_DOTS = 1000  # More samples than this are joined by a line.
_PANEL_HEIGHT = 1.7  # In inches.
_RESIDUALS_HEIGHT = 0.6
_MIN_PANEL_WIDTH = 2.8
_MIN_WIDTH = 6.0


class _Channel(NamedTuple):
    """A row of panels: a signal, one of its channels or units, and what to call that."""

    signal: str
    number: int
    name: str


def fitted(
    fit: Any,
    signals: str | Iterable[str] = "*",
    axes: Any = None,
    *,
    conditions: int | Sequence[int] | None = None,
    channels: int | Sequence[int] | None = None,
    residuals: bool = True,
) -> np.ndarray:
    """The data, the fit and its 95 % band, with a row for each channel and a column a condition.

    Repeated trials are drawn as their mean.

    Args:
        fit: From `fit`.
        signals: Which observed signals, with `*` as a wildcard.
        axes: Where to draw, as rows and columns. With `residuals`, each channel takes two rows.
        conditions: Their numbers. By default, the first four.
        channels: The numbers of each signal's channels or units. By default, the four whose
            prediction varies most.
        residuals: Whether to draw the data minus the fit under each panel.
    """
    if not hasattr(type(fit), "bands"):
        raise InputError("Give one result of pcdyn.fit. For that of compare, use plot.fits.")
    known = list(dict.fromkeys(name for own in fit.predictions for name in own))
    if not known:
        raise InputError("A fit to spike times alone has no signal to draw. Use Fit.predict.")
    names = select(signals, known, "signal")
    observing = [number for number, own in enumerate(fit.predictions) if own.keys() & set(names)]
    columns = observing[:_MAX_CONDITIONS]
    if conditions is not None:
        columns = _as_numbers(conditions, "conditions", len(fit.predictions))
    rows = [channel for name in names for channel in _channels(fit, name, channels)]

    heights = [_PANEL_HEIGHT, _RESIDUALS_HEIGHT] if residuals else [_PANEL_HEIGHT]
    widths = [max(_MIN_PANEL_WIDTH, _MIN_WIDTH / len(columns))] * len(columns)
    grid = grid_or_new(axes, heights * len(rows), widths, sharex="col", sharey="row")
    for channel, block in zip(rows, np.split(grid, len(rows)), strict=True):
        for condition, panels in zip(columns, block.T, strict=True):
            if channel.signal in fit.predictions[condition]:
                _draw(panels, fit, condition, channel)
            else:
                place = {"ha": "center", "transform": panels[0].transAxes}
                panels[0].text(0.5, 0.5, "not observed", color=GREY, **place)
        block[0, 0].set_ylabel(channel.name, parse_math=False)
        if residuals:
            block[1, 0].set_ylabel("Residual")

    for condition, column in zip(columns, grid.T, strict=True):
        if len(fit.predictions) > 1:
            column[0].set_title(fit.condition_names[condition], parse_math=False)
        column[-1].set_xlabel("Time")
    if axes is None and conditions is None and len(observing) > len(columns):
        grid[0, 0].figure.suptitle(f"The first {len(columns)} of {len(observing)} conditions")
    drawn = [ax for ax in grid.flat if ax.get_legend_handles_labels()[0]]
    if drawn:
        drawn[0].legend(loc="best", fontsize="small")
    return grid


def _as_numbers(given: Any, name: str, count: int) -> list[int]:
    numbers = listed(given)
    if not numbers or any(number not in range(count) for number in numbers):
        raise InputError(f"{name} must be numbers from 0 to {count - 1}, not {given!r}.")
    return [int(number) for number in numbers]


def _channels(fit: Any, signal: str, given: Any) -> list[_Channel]:
    predictions = [own[signal] for own in fit.predictions if signal in own]
    table = np.concatenate([x.reshape(len(x), -1) for x in predictions])
    count = table.shape[1]
    if count == 1:
        return [_Channel(signal, 0, signal)]
    if given is None:
        numbers = sorted(np.argsort(-table.var(axis=0), kind="stable")[:_MAX_CHANNELS])
    else:
        numbers = _as_numbers(given, f"The channels of {signal}", count)
    out_of = f" of {count}" if len(numbers) < count else ""
    return [_Channel(signal, number, f"{signal}[{number}]{out_of}") for number in numbers]


def _draw(panels: Sequence[Axes], fit: Any, condition: int, channel: _Channel) -> None:
    """One channel in one condition, and in a second panel its residuals."""
    _, ts, observed = fit.conditions[condition]
    prediction = fit.predictions[condition][channel.signal]

    def by_trial(series: np.ndarray) -> np.ndarray:
        return series.reshape(-1, len(ts), prediction[0].size)[..., channel.number]

    (curve,) = by_trial(prediction)
    trials = by_trial(observed[channel.signal])
    data = np.ma.masked_invalid(trials).mean(axis=0).filled(np.nan)
    style: Any = {"marker": ".", "markersize": 3, "markeredgewidth": 0, "linestyle": ""}
    if len(ts) > _MAX_DOTS:
        style = {"linewidth": 0.5}

    ax = panels[0]
    label = "data" if len(trials) == 1 else f"mean of {len(trials)} trials"
    ax.plot(ts, data, color=GREY, label=label, **style)
    ax.plot(ts, curve, color=BLUE, linewidth=1.0, label="fit", zorder=4)
    for under in panels[1:]:
        under.plot(ts, data - curve, color=GREY, **style)
        under.axhline(0, color=BLUE, linewidth=0.6)

    band = fit.bands[condition].get(channel.signal)
    if band is not None:
        low, high = (by_trial(end)[0] for end in band)
        shading: Any = {"color": BLUE, "alpha": 0.3, "linewidth": 0, "zorder": 3}
        ax.fill_between(ts, low, high, label="95 % band", **shading)
        for under in panels[1:]:
            under.fill_between(ts, low - curve, high - curve, **shading)
    for panel in panels:
        panel.margins(x=0)
