"""One condition's signals side by side, cut into stretches that each lie on a circle."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float, Int
from scipy import fft

from pcdyn.core.errors import InputError
from pcdyn.fitting.acquisition import EvenGrid
from pcdyn.fitting.conditions import Condition
from pcdyn.fitting.filters import Filters
from pcdyn.fitting.recorder import Recorder
from pcdyn.fitting.spectral.gains import gain_after_sampling, is_passed, passband
from pcdyn.fitting.spectral.whittle import Circle

MAX_CHANNELS = 16
"""The most units whose cross-spectrum is fitted. The work grows as the cube of their number."""
# A stretch ends once it lacks so many samples, since the work grows as their cube too.
_MAX_MISSING = 256
# The power at an edge of the passband is the median over this share of its frequencies.
_EDGE_SHARE = 0.1


class Stretch(NamedTuple):
    """A part of those trials that have the same gaps.

    Attributes:
        data: From the circle's first place on, with 0 for a missing sample.
        samples: For each place, the number of its time in the condition. It is 0 if there is none.
        gains: Those of the filters that ran on the samples, with 0 in a stopband.
        filling: What stands for the spectrum in a stopband, and 0 elsewhere.
    """

    circle: Circle
    data: Float[np.ndarray, "trials length channels"]
    samples: Int[np.ndarray, " length"]
    gains: Complex[np.ndarray, "frequencies channels"]
    filling: Float[np.ndarray, "frequencies channels"]


class Recording:
    """The units that were observed in a condition. Each is a channel, in units of its `scales`.

    Args:
        scales: The size of each signal.
        margin: The least number of places between the ends of a stretch.

    Attributes:
        names: Each channel's signal.
        units: Each channel's place among the units of all signals.
        filters: Each channel's.
        rate: The samples in a unit of time.
    """

    def __init__(
        self, condition: Condition, recorder: Recorder, scales: Mapping[str, float], margin: int
    ) -> None:
        grid = EvenGrid.of(condition.ts)
        if grid is None:
            raise InputError("A spectrum needs evenly spaced times. Mark missing samples with NaN.")
        self.rate = 1 / grid.interval

        names, table = _side_by_side(condition, recorder)
        self.units = np.flatnonzero(~np.isnan(table).all(axis=(0, 1)))
        if len(self.units) > MAX_CHANNELS:
            raise InputError(
                f"A spectrum is fitted to at most {MAX_CHANNELS} units at once, not "
                f"{len(self.units)}. Observe fewer, or mark the others with NaN."
            )
        self.names = [names[unit] for unit in self.units]
        self.filters = [recorder.sources[name].filters for name in self.names]
        self.scales = np.array([scales[name] for name in self.names])
        self.data = table[..., self.units] / self.scales

        self._samples = np.zeros(grid.places[-1] + 1, int)
        self._samples[grid.places] = np.arange(len(grid.places))
        self._on_grid = np.full((len(table), len(self._samples), len(self.units)), np.nan)
        self._on_grid[:, grid.places] = self.data
        by_channel = zip(np.moveaxis(self._on_grid, -1, 0), self.filters, strict=True)
        self._edge_powers = np.array([_edge_powers(*each, self.rate) for each in by_channel])
        self.stretches = list(self._stretches(margin))

    def _stretches(self, margin: int) -> Iterator[Stretch]:
        trials_by_gaps: dict[bytes, list[np.ndarray]] = {}
        for trial in self._on_grid:
            trials_by_gaps.setdefault(np.isnan(trial).tobytes(), []).append(trial)
        for trials in trials_by_gaps.values():
            for part in _parts(np.isnan(trials[0]), margin):
                yield self._stretch(np.array(trials)[:, part], self._samples[part], margin)

    def _stretch(self, data: np.ndarray, samples: np.ndarray, margin: int) -> Stretch:
        length = int(fft.next_fast_len(len(samples) + margin))  # pyright: ignore[reportArgumentType]
        between_ends = (0, length - len(samples))
        data = np.pad(data, [(0, 0), between_ends, (0, 0)], constant_values=np.nan)

        frequencies = np.fft.rfftfreq(length, 1 / self.rate)
        gains = np.array([gain_after_sampling(x, self.rate, frequencies) for x in self.filters]).T
        passed = np.array([is_passed(x, self.rate, frequencies) for x in self.filters]).T
        lowest = np.array([passband(x, self.rate)[0] for x in self.filters])
        edge_power = np.where(frequencies[:, None] < lowest, *self._edge_powers.T)
        return Stretch(
            circle=Circle(np.isnan(data[0])),
            data=np.nan_to_num(data),
            samples=np.pad(samples, between_ends),
            gains=np.where(passed, gains, 0),
            filling=np.where(passed, 0, edge_power),
        )


def _side_by_side(
    condition: Condition, recorder: Recorder
) -> tuple[list[str], Float[np.ndarray, "trials times units"]]:
    """Each unit's signal, and the data of all."""
    names, tables = [], []
    for name, source in recorder.sources.items():
        units = math.prod(recorder.shapes[source.paths[0]])
        names += [name] * units
        tables.append(condition.observed[name].reshape(-1, len(condition.ts), units))
    counts = sorted({len(table) for table in tables})
    if len(counts) > 1:
        raise InputError(
            f"The signals of one condition have {counts} trials. Their fluctuations are taken to "
            "be simultaneous, so give signals that were recorded apart as conditions of their own."
        )
    return names, np.concatenate(tables, axis=-1)


def _parts(is_missing: Bool[np.ndarray, "times channels"], margin: int) -> list[slice]:
    """A trial, cut at each gap that is longer than the margin, and wherever too much is missing."""
    times = np.flatnonzero(~is_missing.all(axis=1))
    missing_so_far = np.cumsum(is_missing.sum(axis=1))[times]
    ends_part = (np.diff(times) > margin) | (np.diff(missing_so_far // _MAX_MISSING) > 0)
    parts = np.split(times, np.flatnonzero(ends_part) + 1)
    return [slice(part[0], part[-1] + 1) for part in parts if len(part)]


def _edge_powers(
    trials: Float[np.ndarray, "trials times"], filters: Filters, rate: float
) -> tuple[float, float]:
    """The data's power at the lower and the upper edge of the passband.

    In a stopband, this takes the place of the model's spectrum. It is the same for every model, so
    the stopband then favours none.
    """
    if not filters.acting(rate):
        return 0.0, 0.0
    window = np.hanning(trials.shape[1] + 2)[1:-1]
    seen = trials[~np.isnan(trials).all(axis=1)]
    centred = np.nan_to_num(seen - np.nanmean(seen, axis=1, keepdims=True))
    power = np.mean(abs(np.fft.rfft(window * centred)) ** 2, axis=0) / (window @ window)
    power = power[is_passed(filters, rate, np.fft.rfftfreq(len(window), 1 / rate))]
    if not power.size:
        raise InputError(
            "The filters leave no frequency of this recording to fit. Widen them, or record longer."
        )
    count = math.ceil(_EDGE_SHARE * len(power))
    return float(np.median(power[:count])), float(np.median(power[-count:]))
