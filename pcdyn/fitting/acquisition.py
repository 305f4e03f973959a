"""The times at which a model must be evaluated, so that it can be filtered as a recording was."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Int

from pcdyn.core.errors import InputError
from pcdyn.fitting.filters import Filters
from pcdyn.io.filters import Convolution

Times = Float[np.ndarray, " times"]

# Gaps within this share of the median one are single sampling intervals.
_TYPICAL_GAP = 0.4
# Times that are this many intervals from an even grid were only rounded when they were saved.
_MAX_ROUNDING = 0.15
# With fewer than one sample for so many places, times do not lie on a grid.
_MAX_PLACES_PER_SAMPLE = 4
# A filter puts up with gaps that differ by this share of an interval, and with so many that differ
# by more. An onset before an epoch adds two.
_MAX_JITTER = 0.2
_MAX_UNEVEN_GAPS = 2
_ALWAYS_AFFORDABLE = 256  # So many times are added after even the shortest recording, if needed.
_MAX_TIMES = 5_000_000  # Oversampling stops short of so many times.


@dataclass(frozen=True)
class EvenGrid:
    """Sample times as whole numbers of one interval after the first. Some may be skipped."""

    interval: float
    places: Int[np.ndarray, " samples"]

    @classmethod
    def of(cls, ts: Times) -> "EvenGrid | None":
        """The grid on which the times lie but for rounding, if there is one."""
        gaps = np.diff(ts)
        if not (gaps.size and gaps.all()):
            return None
        typical = gaps[abs(gaps / np.median(gaps) - 1) < _TYPICAL_GAP]
        steps = np.round(gaps / typical.mean() if typical.size else gaps)
        if not steps.all() or steps.sum() >= _MAX_PLACES_PER_SAMPLE * len(ts):
            return None
        places = np.r_[0, np.cumsum(steps)].astype(int)
        interval = float(np.ptp(ts) / places[-1])
        is_even = abs((ts - ts[0]) / interval - places).max() < _MAX_ROUNDING
        return cls(interval, places) if is_even else None

    @classmethod
    def near(cls, ts: Times) -> "EvenGrid | None":
        """One that will do for a filter, which counts in samples: a few gaps may be uneven."""
        gaps = np.diff(ts)
        if not (gaps.size and gaps.all()):
            return None
        interval = float(np.median(gaps))
        steps = np.round(gaps / interval).clip(min=1)
        is_uneven = abs(gaps / interval - 1) > _MAX_JITTER
        if is_uneven.sum() > _MAX_UNEVEN_GAPS or steps.sum() > _MAX_TIMES:
            return None
        return cls(interval, np.r_[0, np.cumsum(steps)].astype(int))


@dataclass(frozen=True)
class Acquisition:
    """The continuous recording that filters ran on, before it was cut and decimated.

    Attributes:
        times: Where the model is evaluated. Without filters, these are the sample times.
        samples: Where the samples lie among them.
        rate: Their number in a unit of time, if there are filters.
        interval: The time between samples, if there are filters.
    """

    times: Times
    samples: Int[np.ndarray, " samples"] | slice
    rate: float = math.nan
    interval: float = math.nan
    _convolutions: dict[Filters, Convolution] = field(default_factory=dict)

    @classmethod
    def of(cls, ts: Times, start: float, filters: Collection[Filters]) -> "Acquisition":
        """For the samples of a run that begins at `start`, seen through any of these filters."""
        if not any(filters):
            return cls(ts, slice(None))
        grid = EvenGrid.of(ts) or EvenGrid.near(ts)
        if grid is None:
            raise InputError("A filter needs evenly spaced times. Mark missing samples with NaN.")
        rate = 1 / grid.interval
        length = int(grid.places[-1]) + 1

        # A filter remembers the run before the first sample, and may see past the last one. Within
        # one more duration a response has settled, or is too slow to tell.
        reach = max(each.reach(rate) for each in filters)
        before = min(int((ts[0] - start) * rate), reach)
        look_ahead = max(each.look_ahead(rate) for each in filters)
        after = min(look_ahead, max(before + length, _ALWAYS_AFFORDABLE))
        count = before + length + after
        wanted = max(each.oversampling(rate) for each in filters)
        factor = max(min(wanted, _MAX_TIMES // count), 1)

        places = np.arange(factor * count) / factor - before
        # The samples keep their own times, since an edge of the input may fall exactly on one.
        known_places = np.r_[-before - 1, grid.places, length + after]
        known_times = np.r_[ts[0] - (before + 1) / rate, ts, ts[-1] + (after + 1) / rate]
        times = np.maximum(np.interp(places, known_places, known_times), start)
        return cls(times, factor * (before + grid.places), factor * rate, grid.interval)

    def sampled(
        self, series: Float[np.ndarray, "*rows times"], filters: Filters
    ) -> Float[np.ndarray, "*rows samples"]:
        """What is recorded of these series."""
        acting = filters.acting(self.rate)
        if acting:
            if filters not in self._convolutions:
                self._convolutions[filters] = Convolution(acting, self.rate, len(self.times))
            series = self._convolutions[filters](series)
        return series[..., self.samples]
