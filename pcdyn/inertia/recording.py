"""A response, freed of its units, as the models are fitted to it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from pcdyn.fitting.filters import Filters
from pcdyn.fitting.signals import Piece, Signal
from pcdyn.inertia.protocol import Protocol

RESPONSE = "response"
"""The name of the one observed signal."""

_MAX_DELAY_SHARE = 0.75  # Of the time after the first edge. Some response must be left to see.
_MAX_CROSSING_EDGES = 8  # Only so many of the largest jumps make the cost jump visibly.
_MIN_SHARE_IN_WHOLE_BINS = 0.9  # Bins with a gap are left out, which must lose little.


@dataclass(frozen=True)
class Recording:
    """A response with a mean of 0 and a standard deviation of 1.

    Attributes:
        seen: Each point's place among the protocol's conditions × points.
        weight: The number of measurements that each point is the mean of.
        within_bins: The sum of squares that was lost in taking the means of bins.
    """

    protocol: Protocol
    seen: Int[np.ndarray, " n"]
    response: Float[np.ndarray, " n"]
    weight: Float[np.ndarray, " n"]
    within_bins: float = 0.0

    def through(self, filters: Filters) -> "Recording":
        """The same points, if they went through other filters."""
        if filters == self.protocol.filters:
            return self
        return replace(self, protocol=replace(self.protocol, filters=filters))

    def binned(self, width: int) -> "Recording":
        """The means of so many neighbouring samples, or the recording itself if it has gaps."""
        if width == 1 or not self.protocol.is_even:
            return self
        protocol = replace(self.protocol, bin=width)
        count = len(protocol.point_ticks)
        condition, place = self.conditions_and_places
        # The samples after the last whole bin get a number beyond all the others.
        size = len(protocol.stimulus) * count
        bins = np.where(place // width < count, condition * count + place // width, size)

        is_whole = np.bincount(bins, minlength=size)[:size] == width
        if is_whole.sum() * width < _MIN_SHARE_IN_WHOLE_BINS * len(bins):
            return self
        seen = np.flatnonzero(is_whole)
        means = np.bincount(bins, self.response)[seen] / width
        # A mean of samples with unequal weights is as exact as their harmonic mean says.
        weight = width**2 / np.bincount(bins, 1 / self.weight)[seen]
        binned = Recording(protocol, seen, means, weight)
        return replace(binned, within_bins=self.total - binned.total)

    @cached_property
    def total(self) -> float:
        """The sum of squares about the mean."""
        mean = np.average(self.response, weights=self.weight)
        return float(self.weight @ (self.response - mean) ** 2)

    @cached_property
    def conditions_and_places(self) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Those of each point."""
        return np.divmod(self.seen, len(self.protocol.point_ticks))

    @cached_property
    def signal(self) -> Signal:
        """The response as the fitter takes it."""
        protocol = self.protocol
        condition, place = self.conditions_and_places
        firsts = np.flatnonzero(np.diff(condition, prepend=-1))
        pieces = []
        runs = []
        for number, places in zip(condition[firsts], np.split(place, firsts[1:]), strict=True):
            has_all = len(places) == len(protocol.point_ticks)
            pieces.append(Piece(int(number), slice(None) if has_all else places, len(places), ()))
            runs.append(protocol.point_ticks[places] / protocol.bin)
        weight = self.weight if (self.weight != 1).any() else 1.0
        return Signal(RESPONSE, self.response[None], runs, pieces, True, weight)

    @property
    def root_weight(self) -> Float[np.ndarray, " n"]:
        return self.signal.root_weight

    @cached_property
    def longest_delay(self) -> float:
        """That which a fit may have."""
        protocol = self.protocol
        onset = protocol.ticks[protocol.edges[:, 1].min()]
        last = protocol.point_ticks[self.conditions_and_places[1].max()]
        return float(np.ceil(_MAX_DELAY_SHARE * (last - onset)) * protocol.interval)

    @cached_property
    def crossings(self) -> Float[np.ndarray, " crossings"]:
        """The delays at which one of the largest jumps falls on a sample, or between two bins."""
        protocol = self.protocol
        ticks = protocol.ticks
        if protocol.bin > 1 or not protocol.is_even:
            sizes = abs(protocol.jumps[*protocol.edges.T])
            largest = protocol.edges[np.argsort(-sizes)[:_MAX_CROSSING_EDGES], 1]
            boundaries = protocol.point_ticks + (protocol.bin / 2 if protocol.bin > 1 else 0)
            ticks = np.unique(np.append(boundaries - ticks[largest, None], 0))
        delays = ticks * protocol.interval
        return delays[(delays >= 0) & (delays <= self.longest_delay)]
