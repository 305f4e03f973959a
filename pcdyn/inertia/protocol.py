"""What is played to a system, and when its response is sampled."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from pcdyn.fitting.acquisition import Acquisition, EvenGrid
from pcdyn.fitting.filters import Filters

# Times are rounded to so many decimals of an interval, so that the last bits of the user's unit
# cannot move an edge across a sample.
_DECIMALS = 6
ROUNDING = 1e-7
"""In intervals. A sample that is no earlier than this before an edge comes after it."""


@dataclass(frozen=True)
class Protocol:
    """A stimulus for each condition, on one axis of time that starts at 0.

    Attributes:
        ticks: The times in sampling intervals. If `is_even`, they are 0, 1, 2, …
        stimulus: Its value from each time to the next, less `rest`, in units of `size`.
        places: Where the user's samples lie among the ticks.
        interval: The sampling interval, in the user's unit.
        filters: Those that the response went through.
        rest: The first value of the recorded stimulus.
        size: Its range.
        bin: How many neighbouring samples each point of the response is the mean of.
    """

    ticks: Float[np.ndarray, " times"]
    stimulus: Float[np.ndarray, "conditions times"]
    places: Int[np.ndarray, " n"]
    interval: float
    is_even: bool
    filters: Filters
    rest: float = 0.0
    size: float = 1.0
    bin: int = 1

    @classmethod
    def of(
        cls, time: np.ndarray, stimulus: np.ndarray, filters: Filters, rest: float, size: float
    ) -> "Protocol":
        """Times that are even but for rounding, or for dropped rows, are put back on their grid."""
        stimulus = (stimulus - rest) / size
        grid = EvenGrid.of(time)
        if grid is not None:
            ticks = np.arange(grid.places[-1] + 1.0)
            held = stimulus[:, np.searchsorted(grid.places, ticks, "right") - 1]
            return cls(ticks, held, grid.places, grid.interval, True, filters, rest, size)

        interval = float(np.median(np.diff(time)))
        ticks = np.round((time - time[0]) / interval, _DECIMALS)
        return cls(ticks, stimulus, np.arange(len(time)), interval, False, filters, rest, size)

    @property
    def duration(self) -> float:
        """In the user's unit."""
        return float(self.ticks[-1] * self.interval)

    @property
    def spacing(self) -> float:
        """The time between the points of the response."""
        return self.bin * self.interval

    @cached_property
    def point_ticks(self) -> Float[np.ndarray, " points"]:
        """The ticks of the response's points: those of the samples, or the middle of each bin."""
        if self.bin == 1:
            return self.ticks
        return self.bin * np.arange(len(self.ticks) // self.bin) + (self.bin - 1) / 2

    @cached_property
    def jumps(self) -> Float[np.ndarray, "conditions times"]:
        """The change in the stimulus at each tick."""
        return np.diff(self.stimulus, prepend=self.stimulus[:, :1])

    @cached_property
    def edges(self) -> Int[np.ndarray, "edges 2"]:
        """The condition and the place of each jump."""
        return np.argwhere(self.jumps)

    @cached_property
    def acquisition(self) -> Acquisition:
        """The times at which a model is evaluated. It rests before the first."""
        return Acquisition.of(self.point_ticks * self.interval, 0.0, [self.filters])

    @property
    def is_oversampled(self) -> bool:
        """Whether the filters ran at a higher rate than the points have."""
        return self.filters.oversampling(1 / self.spacing) > 1
