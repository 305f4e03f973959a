"""Spikes: rasters, rate histograms and tuning curves."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError
from pcdyn.core.result import Result
from pcdyn.core.trains import Trains, members, populations, trains_of
from pcdyn.plot.style import BLUE, GREY, INK, MAX_LINES, as_columns, axes_or_new, sample_bounds

_MS_PER_SECOND = 1000
_DEFAULT_BINS = 100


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
    trains = _as_trains(spikes, dt, population)
    ax = axes_or_new(ax)

    # The more neurons, the shorter the marks. Scatter takes the square of a height in points.
    mark_height = np.clip(100 / trains.size, 2, 12)
    defaults: dict[str, Any] = {"s": mark_height**2, "marker": "|", "linewidths": 0.9, "color": INK}
    ax.scatter(trains.times, trains.neurons, **(defaults | marks))

    ax.set(xlim=trains.boundaries[[0, -1]], ylim=(-0.5, trains.size - 0.5))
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
    trials = [_as_trains(run, dt, population) for run in runs]
    first = trials[0]
    if any(not np.array_equal(trial.boundaries, first.boundaries) for trial in trials):
        raise InputError("The trials cover different times. Draw them one by one.")

    bin_edges = _bin_edges(first, width)
    counts = sum(_count_in_bins(trial, bin_edges) for trial in trials)
    rates = _MS_PER_SECOND * counts / (np.diff(bin_edges) * first.size * len(trials))

    ax = axes_or_new(ax)
    ax.update_datalim([(bin_edges[0], 0)])  # The axis of rates reaches down to 0.
    defaults: dict[str, Any] = {"baseline": None}
    ax.stairs(rates, bin_edges, **(defaults | line))
    ax.set(xlim=bin_edges[[0, -1]], xlabel="Time (ms)", ylabel="Rate (Hz)")
    return ax


def _as_trains(spikes: Result | ArrayLike, dt: ArrayLike | None, population: str | None) -> Trains:
    """One population's spikes, from the arguments of `raster` or `psth`."""
    if not isinstance(spikes, Result):
        counts = as_columns(spikes, "spikes")
        return Trains.counted(counts, sample_bounds(dt, len(counts)))

    if dt is not None:
        raise InputError("A run knows its times. Leave out dt, and name ax=... and population=....")
    recorded = populations(spikes)
    if len(recorded) > 1 and population is None:
        raise InputError(f"The run has the spikes of {recorded}. Name one as population=....")
    return trains_of(spikes, population or recorded[0])


def _bin_edges(trains: Trains, width: float | None) -> np.ndarray:
    """The edges of bins that are about `width` ms wide. The last bin may be shorter.

    A bin holds a whole number of steps or samples. Otherwise some would hold one more than
    others, and a steady rate would seem to ripple.
    """
    start, stop = trains.boundaries[[0, -1]]
    if width is None:
        width = (stop - start) / _DEFAULT_BINS
    wanted = as_doubles(width, "width", "ms")
    if wanted.ndim or not 0 < wanted < np.inf:
        raise InputError(f"A histogram needs a time above 0 for its bins, not {wanted}.")

    if trains.step is not None:  # Each spike's step is known, so a bin may start at any step.
        first_step = round(start / trains.step)
        last_step = round(stop / trains.step)
        steps_per_bin = _count_per_bin(float(wanted / trains.step), at_most=last_step)
        bin_starts = np.arange(first_step, last_step, steps_per_bin) * trains.step
    else:  # There are only counts in samples, so a bin must start where a sample does.
        bounds = np.unique(trains.boundaries)  # A sample at the very start has no length.
        interval = np.median(np.diff(bounds))
        samples_per_bin = _count_per_bin(float(wanted / interval), at_most=len(bounds))
        bin_starts = bounds[:-1:samples_per_bin]
    return np.append(bin_starts, stop)


def _count_per_bin(wanted: float, at_most: int) -> int:
    """The whole number of steps or samples that is nearest to `wanted`, from 1 to `at_most`.

    `at_most` already puts the whole run in one bin. It keeps a huge width from overflowing.
    """
    return max(round(min(wanted, at_most)), 1)


def _count_in_bins(trains: Trains, bin_edges: np.ndarray) -> np.ndarray:
    """The number of spikes in each bin, from all neurons together."""
    # A spike's time is the end of its step, so a bin must include its right edge. NumPy's include
    # their left, so count with time reversed.
    reversed_counts, _ = np.histogram(-trains.times, -bin_edges[::-1], weights=trains.counts)
    return reversed_counts[::-1]


def tuning(curves: ArrayLike, ax: Axes | None = None, *, align: bool = True) -> Axes:
    """Each cell's orientation tuning, and the mean over cells. Silent cells are left out.

    Args:
        curves: Mean counts, as [orientations, *cells], evenly spaced over half a turn.
        ax: Where to draw.
        align: Centre each curve on its peak, and divide it by that peak.
    """
    curves = as_columns(curves, "tuning curves").astype(float)
    curves = curves[:, curves.any(axis=0)]
    ax = axes_or_new(ax)

    # Orientation repeats after half a turn, so rows wrap around.
    orientations = len(curves)
    if align:
        steps = np.arange(-(orientations // 2), orientations // 2 + 1)
        rows = (steps[:, None] + curves.argmax(axis=0)) % orientations
        shown = np.take_along_axis(curves, rows, axis=0) / curves.max(axis=0)
    else:
        steps = np.arange(orientations + 1)
        shown = curves[steps % orientations]
    degrees = steps * 180 / orientations

    if shown.size:
        stride = math.ceil(shown.shape[1] / MAX_LINES)
        some_cells = shown[:, ::stride]
        opacity = max(0.15, 1 / some_cells.shape[1] ** 0.5)
        ax.plot(degrees, some_cells, color=GREY, linewidth=0.5, alpha=opacity)
        ax.plot(degrees, shown.mean(axis=1), color=BLUE, marker="o", markersize=3, label="mean")

    if align:
        ax.set_xticks([-90, -45, 0, 45, 90])
        ax.set(xlabel="Orientation from preferred (°)", ylabel="Response / peak")
    else:
        ax.set_xticks([0, 45, 90, 135, 180])
        ax.set(xlabel="Orientation (°)", ylabel="Spikes per trial")
    ax.set_ylim(bottom=0)
    return ax
