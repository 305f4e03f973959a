"""Spikes, weights, kernels and tuning."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_doubles, as_numbers
from pcdyn.core.errors import InputError
from pcdyn.core.result import Result
from pcdyn.core.trains import Trains, members, populations, trains_of
from pcdyn.plot.style import BLUE, GREY, INK, axes_or_new, sample_edges

_MAX_LINES = 200


def raster(
    spikes: Result | ArrayLike,
    dt: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    population: str | None = None,
    **marks: Any,
) -> Axes:
    """A mark for each spike.

    Args:
        spikes: A run that recorded "spike_times" or "spikes", or counts as [time, *neurons].
            Neurons are numbered in row-major order.
        dt: For counts, their times in ms (`run.ts`), or the time between samples from time 0.
        ax: Where to draw.
        population: The population or slice to draw, if the run recorded several.
        **marks: Passed to `Axes.scatter`.
    """
    trains, ax = _trains(spikes, dt, population), axes_or_new(ax)
    size = np.clip(100 / trains.size, 2, 12) ** 2
    style: Any = {"s": size, "marker": "|", "linewidths": 0.9, "color": INK} | marks
    ax.scatter(trains.times, trains.neurons, **style)
    ax.set(xlim=trains.edges[[0, -1]], ylim=(-0.5, trains.size - 0.5))
    ax.set(xlabel="Time (ms)", ylabel="Neuron")
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=True, min_n_ticks=1))
    return ax


def psth(
    spikes: Result | ArrayLike,
    dt: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    population: str | None = None,
    width: float | None = None,
    **line: Any,
) -> Axes:
    """The peristimulus time histogram: the rate in Hz, as a mean over neurons and trials.

    Args:
        spikes: A run that recorded spikes, a batch of such trials from `vmap`, or counts as
            [time, *neurons].
        dt: For counts, their times in ms (`run.ts`), or the time between samples from time 0.
        ax: Where to draw.
        population: The population or slice to draw, if the run recorded several.
        width: The width of a bin in ms, rounded to whole samples. By default about 100 bins.
        **line: Passed to `Axes.stairs`.
    """
    runs = members(spikes) if isinstance(spikes, Result) else [spikes]
    trials = [_trains(run, dt, population) for run in runs]
    if any(not np.array_equal(x.edges, trials[0].edges) for x in trials):
        raise InputError("The trials cover different times. Draw them one by one.")
    edges = _bins(trials[0], width)
    # A spike's time is the end of its step, so a bin includes its right edge.
    counts = sum(np.histogram(-x.times, -edges[::-1], weights=x.counts)[0][::-1] for x in trials)
    rates, ax = 1000 * counts / (np.diff(edges) * trials[0].size * len(trials)), axes_or_new(ax)
    style: Any = {"baseline": None} | line
    ax.update_datalim([(edges[0], 0)])
    ax.stairs(rates, edges, **style)
    ax.set(xlim=edges[[0, -1]], xlabel="Time (ms)", ylabel="Rate (Hz)")
    return ax


def _trains(spikes: Result | ArrayLike, dt: ArrayLike | None, population: str | None) -> Trains:
    if not isinstance(spikes, Result):
        counts = _by_unit(spikes, "spikes")
        return Trains.counted(counts, sample_edges(dt, len(counts)))
    if dt is not None:
        raise InputError("A run knows its times. Leave out dt, and name ax=... and population=....")
    if len(recorded := populations(spikes)) > 1 and population is None:
        raise InputError(f"The run has the spikes of {recorded}. Name one as population=....")
    return trains_of(spikes, population or recorded[0])


def _bins(trains: Trains, width: float | None) -> np.ndarray:
    """The edges of bins, which are edges of samples or steps too."""
    start, stop = trains.edges[[0, -1]]
    wanted = as_doubles((stop - start) / 100 if width is None else width, "width", "ms")
    if wanted.ndim or not 0 < wanted < np.inf:
        raise InputError(f"A histogram needs a time above 0 for its bins, not {wanted}.")
    if (step := trains.step) is not None:
        first, last, stride = round(start / step), round(stop / step), float(wanted / step)
        return np.append(np.arange(first, last, max(round(min(stride, last)), 1)) * step, stop)
    edges = np.unique(trains.edges)
    stride = max(round(min(float(wanted / np.median(np.diff(edges))), len(edges))), 1)
    return np.append(edges[:-1:stride], stop)


def weights(
    ts: ArrayLike, values: ArrayLike, ax: Axes | None = None, *, labels: Sequence[str] = ()
) -> Axes:
    """Weights over time: a line for each, or the median and the middle 90 % of more than 200.

    Args:
        ts: The sample times in ms, as in `Result.ts`. They are shown in seconds.
        values: The recorded weights, as [time, *synapses].
        ax: Where to draw.
        labels: A legend entry for each synapse.
    """
    seconds, values = as_doubles(ts, "ts", "ms") / 1000, _by_unit(values, "weights")
    ax = axes_or_new(ax)
    if values.shape[1] > _MAX_LINES:
        low, median, high = np.percentile(values, [5, 50, 95], axis=1)
        (line,) = ax.plot(seconds, median, label="median")
        ax.fill_between(seconds, low, high, color=line.get_color(), alpha=0.2, label="5 to 95 %")
        ax.legend()
    else:
        lines = ax.plot(seconds, values, linewidth=1)
        if labels:
            ax.legend(lines, labels)
    ax.set(xlabel="Time (s)", ylabel="Weight (model units)")
    return ax


def kernels(
    values: ArrayLike,
    ax: Axes | None = None,
    *,
    columns: int | None = None,
    label: str | None = None,
) -> Axes:
    """A mosaic of receptive fields, with ON minus OFF from blue through white to red.

    Args:
        values: Kernels, as [features, y, x, 2] for ON and OFF, or [features, y, x] with signs.
        ax: Where to draw.
        columns: Kernels in a row. By default the mosaic is about square.
        label: The colour bar's label, with the weights' unit.
    """
    values = as_doubles(values, "kernels", "any")
    if values.ndim == 4 and values.shape[-1] == 2:
        values, label = values[..., 0] - values[..., 1], label or "ON − OFF weight (model units)"
    if values.ndim != 3 or not values.size:
        raise InputError(
            f"Give kernels as [features, y, x, 2] or [features, y, x], not in shape {values.shape}."
        )
    ax = axes_or_new(ax)
    count, height, width = values.shape
    columns = columns or int(np.ceil(np.sqrt(count)))
    rows = -(-count // columns)
    spare = rows * columns - count
    tiles = np.pad(values, [(0, spare), (0, 1), (0, 1)], constant_values=np.nan)
    mosaic = tiles.reshape(rows, columns, height + 1, width + 1).swapaxes(1, 2)
    mosaic = mosaic.reshape(rows * (height + 1), -1)[:-1, :-1]
    limit = np.abs(values).max() or 1.0
    image = ax.imshow(mosaic, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=label or "Weight (model units)", shrink=0.8)
    ax.set(xlabel=f"x ({width} pixels a kernel)", ylabel=f"y ({height} pixels a kernel)")
    ax.set(xticks=[], yticks=[], frame_on=False)
    return ax


def tuning(curves: ArrayLike, ax: Axes | None = None, *, align: bool = True) -> Axes:
    """Each cell's orientation tuning, and the mean over cells. Silent cells are left out.

    Args:
        curves: Mean counts, as [orientations, *cells], evenly spaced over half a turn.
        ax: Where to draw.
        align: Centre each curve on its peak, and divide it by that peak.
    """
    curves = _by_unit(curves, "tuning curves").astype(float)
    curves = curves[:, curves.any(axis=0)]
    ax = axes_or_new(ax)
    count = len(curves)
    steps = np.arange(-(count // 2), count // 2 + 1) if align else np.arange(count + 1)
    rows = (steps[:, None] + (curves.argmax(axis=0) if align else 0)) % count
    shown = np.take_along_axis(curves, rows, axis=0) / (curves.max(axis=0) if align else 1)
    degrees = steps * 180 / count
    if shown.size:
        some = shown[:, :: -(-shown.shape[1] // _MAX_LINES)]
        ax.plot(degrees, some, color=GREY, linewidth=0.5, alpha=max(0.15, 1 / some.shape[1] ** 0.5))
        ax.plot(degrees, shown.mean(axis=1), color=BLUE, marker="o", markersize=3, label="mean")
    ax.set_xticks(np.arange(0, 181, 45) - (90 if align else 0))
    ax.set_ylim(bottom=0)
    if align:
        ax.set(xlabel="Orientation from preferred (°)", ylabel="Response / peak")
    else:
        ax.set(xlabel="Orientation (°)", ylabel="Spikes per trial")
    return ax


def _by_unit(values: ArrayLike, name: str) -> np.ndarray:
    values = np.asarray(as_numbers(values, name, "any"))
    if values.ndim == 0 or not values.size:
        raise InputError(f'Give the {name} as an array of numbers, such as run["simple.spikes"].')
    return values.reshape(len(values), -1)
