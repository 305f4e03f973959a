"""A stimulus and its response, checked and freed of their units."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError, option_error
from pcdyn.fitting.filters import Filters
from pcdyn.io.filters import Convolution

MIN_SAMPLES = 20
MIN_AFTER_ONSET = 10
MAX_SAMPLES = 5_000_000


@dataclass(frozen=True)
class Protocol:
    """When samples are taken, in sampling intervals, and what is played.

    Attributes:
        time: The times at which the model is evaluated. If `even`, they are 0, 1, 2, …
        stimulus: For each condition, its value from each time to the next.
        places: Where the user's samples lie among those times.
        interval: The sampling interval, in the user's unit.
        filters: The filters that the response went through.
    """

    time: Float[np.ndarray, " times"]
    stimulus: Float[np.ndarray, "conditions times"]
    places: Int[np.ndarray, " n"]
    interval: float
    even: bool
    filters: Filters

    @classmethod
    def of(cls, time: np.ndarray, stimulus: np.ndarray, filters: Filters) -> "Protocol":
        """Times that are even but for rounding, or for dropped rows, are put back on their grid."""
        gaps = np.diff(time)
        typical = gaps[abs(gaps / np.median(gaps) - 1) < 0.4]
        places = np.r_[0, np.cumsum(np.round(gaps / typical.mean() if typical.size else gaps))]
        interval = float(np.ptp(time) / max(places[-1], 1))
        # Rounding keeps the last bits of the user's unit from moving an edge across a sample.
        scaled = np.round((time - time[0]) / interval, 6)
        if (
            abs(scaled - places).max() < 0.15
            and np.diff(places).all()
            and places[-1] < 4 * len(time)
        ):
            grid = np.arange(places[-1] + 1)
            held = stimulus[:, np.searchsorted(places, grid, "right") - 1]
            return cls(grid, held, places.astype(int), interval, True, filters)
        interval = float(np.median(gaps))
        if filters and np.sum(abs(gaps / interval - 1) > 0.2) > 2:  # An early onset adds two.
            raise InputError("A filter needs evenly spaced times. Mark missing samples with NaN.")
        scaled = np.round((time - time[0]) / interval, 6)
        # A filter counts in samples, so the model is also evaluated within those two gaps.
        steps = np.round(gaps / interval).clip(1) if filters else np.ones(len(gaps))
        places = np.r_[0, np.cumsum(steps)].astype(int)
        grid = np.arange(places[-1] + 1)
        held = stimulus[:, np.searchsorted(places, grid, "right") - 1]
        return cls(np.interp(grid, places, scaled), held, places, interval, False, filters)

    @cached_property
    def jumps(self) -> Float[np.ndarray, "conditions times"]:
        return np.diff(self.stimulus, prepend=self.stimulus[:, :1])

    @cached_property
    def edges(self) -> Int[np.ndarray, "edges 2"]:
        """The condition and the place of each jump."""
        return np.argwhere(self.jumps)

    @cached_property
    def oversampling(self) -> int:
        """How many of the `unfiltered` times each sampling interval holds."""
        wanted = self.filters.oversampling(1 / self.interval)
        return max(min(wanted, MAX_SAMPLES // self.stimulus.size), 1)

    @cached_property
    def unfiltered(self) -> "Protocol":
        """The continuous recording that the filters ran on, before it was cut and decimated.

        It rests before the first time, and keeps the last stimulus for as long as a filter can see
        ahead. Within one more duration a response has settled, or is too slow to tell.
        """
        if not self.filters:
            return self
        extra = min(self.filters.look_ahead(1 / self.interval), len(self.time))
        factor = self.oversampling
        time = np.r_[self.time, self.time[-1] + 1 + np.arange(extra + 1)]
        stimulus = np.pad(self.stimulus, [(0, 0), (0, extra)], "edge").repeat(factor, axis=1)
        places = np.arange(stimulus.shape[1])
        time = np.interp(places, factor * np.arange(len(time)), factor * time)
        return Protocol(time, stimulus, places, self.interval / factor, self.even, Filters())

    def filtered(self, series: Float[np.ndarray, "*rows fine"]) -> Float[np.ndarray, "*rows times"]:
        """What is recorded of series at the `unfiltered` times."""
        if self._convolution:
            series = self._convolution(series)
        return series[..., :: self.oversampling][..., : len(self.time)]

    @cached_property
    def _convolution(self) -> Convolution | None:
        rate = 1 / self.unfiltered.interval
        acting = self.filters.acting(rate)
        return Convolution(acting, rate, len(self.unfiltered.time)) if acting else None


@dataclass(frozen=True)
class Recording:
    """What the comparison fits: a stimulus with a range of 1, and a response of mean 0 and SD 1.

    `seen` has each sample's place among the protocol's conditions and times, flattened. Its
    `weight` is the number of measurements that it averages.
    """

    protocol: Protocol
    seen: Int[np.ndarray, " n"]
    response: Float[np.ndarray, " n"]
    weight: Float[np.ndarray, " n"]

    def through(self, filters: Filters) -> "Recording":
        """The same samples, if they went through other filters."""
        return replace(self, protocol=replace(self.protocol, filters=filters))

    @cached_property
    def root_weight(self) -> Float[np.ndarray, " n"]:
        return np.sqrt(self.weight)

    @cached_property
    def total(self) -> float:
        """The sum of squares about the mean."""
        return float(
            self.weight @ self.response**2 - (self.weight @ self.response) ** 2 / self.weight.sum()
        )

    def sampled(self, series: Float[np.ndarray, "rows conditions fine"]) -> np.ndarray:
        """A model's series as they would be recorded, with the roots of the weights."""
        series = self.protocol.filtered(series).reshape(len(series), -1)
        series = series[:, self.seen] if len(self.seen) < series.shape[1] else series
        return series * self.root_weight if self._is_weighted else series

    @cached_property
    def _is_weighted(self) -> bool:
        return bool((self.weight != 1).any())

    @cached_property
    def runs(self) -> list[np.ndarray]:
        """The times of each condition's samples."""
        condition, place = np.divmod(self.seen, len(self.protocol.time))
        return np.split(self.protocol.time[place], 1 + np.flatnonzero(np.diff(condition)))

    @cached_property
    def longest_delay(self) -> float:
        onset = self.protocol.time[self.protocol.edges[:, 1].min()]
        return float(np.ceil(0.75 * (max(run[-1] for run in self.runs) - onset)))

    @cached_property
    def crossings(self) -> Float[np.ndarray, " crossings"]:
        """The delays at which one of the largest jumps falls on a sample."""
        time, (_, places) = self.protocol.time, self.protocol.edges.T
        largest = places[np.argsort(-abs(self.protocol.jumps[*self.protocol.edges.T]))[:8]]
        delays = time if self.protocol.even else np.unique(time - time[largest, None])
        return delays[(delays >= 0) & (delays <= self.longest_delay)]


@dataclass(frozen=True)
class Averages:
    """The user's data in the user's units, with trials that share a stimulus averaged."""

    time: Float[np.ndarray, " n"]
    stimulus: Float[np.ndarray, "conditions n"]
    response: Float[np.ndarray, "conditions n"]
    count: Int[np.ndarray, "conditions n"]

    @classmethod
    def of(cls, time: Any, stimulus: Any, response: Any) -> "Averages":
        """Check the arrays, and group their trials."""
        time, stimulus, response = checked(time, stimulus, response)
        groups: dict[bytes, list[int]] = {}
        for trial, row in enumerate(stimulus):
            groups.setdefault(row.tobytes(), []).append(trial)
        count = np.array([np.isfinite(response[g]).sum(0) for g in groups.values()])
        total = np.array([np.nansum(response[g], axis=0) for g in groups.values()])
        mean = np.where(count > 0, total / np.maximum(count, 1), np.nan)
        return cls(time, stimulus[[g[0] for g in groups.values()]], mean, count)

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The mean and the standard deviation of the response."""
        values, weights = self.response[self.count > 0], self.count[self.count > 0]
        mean = np.average(values, weights=weights)
        return float(mean), float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))

    def recording(self, filters: Filters) -> Recording:
        """The same data without units, or an error if they hold nothing to fit."""
        seen = self.count > 0
        if seen.sum() < MIN_SAMPLES:
            raise InputError(
                f"Too few samples: the response has {seen.sum()}, and a fit needs at least "
                f"{MIN_SAMPLES}. Give a longer recording, or finer bins."
            )
        if seen.sum() > MAX_SAMPLES:
            raise InputError(
                f"The response has {seen.sum():,} samples, and the limit is {MAX_SAMPLES:,}. "
                "Fit fewer sweeps, or average neighbouring samples first."
            )
        changes = np.diff(self.stimulus, prepend=self.stimulus[:, :1]) != 0
        if not changes.any():
            raise option_error(
                "The stimulus is constant, so the response shows no dynamics. "
                "Give a recording that starts before the stimulus changes, or its onset as on=."
            )
        mean, deviation = self.moments
        if deviation <= 1e-12 * abs(mean):
            raise InputError(
                f"The response is flat (always {mean:g}), so there is nothing to fit. "
                "Check that it is the right column or channel."
            )
        driven = seen & np.logical_or.accumulate(changes, axis=1)
        if driven.sum() < MIN_AFTER_ONSET:
            raise InputError(
                f"Too few samples follow the stimulus's first change: {driven.sum()}, where a fit "
                f"needs {MIN_AFTER_ONSET}. Give a recording that goes on for longer."
            )
        stimulus = (self.stimulus - self.stimulus[0, 0]) / np.ptp(self.stimulus)
        protocol = Protocol.of(self.time, stimulus, filters)
        places = protocol.places + len(protocol.time) * np.arange(len(seen))[:, None]
        response = (self.response[seen] - mean) / deviation
        return Recording(protocol, places[seen], response, self.count[seen].astype(float))


def checked(time: Any, stimulus: Any, response: Any) -> tuple[np.ndarray, ...]:
    """The times, and a stimulus and a response for each trial."""
    if callable(stimulus):
        raise InputError("The stimulus must be an array. Sample an input: jax.vmap(step)(time).")
    time = as_doubles(time, "Time", "s", gaps=True)
    stimulus = as_doubles(stimulus, "The stimulus", "any", gaps=True)
    response = as_doubles(response, "The response", "any", gaps=True)
    trials = np.atleast_2d(response)
    if (
        time.ndim != 1
        or trials.shape[1:] != time.shape
        or stimulus.shape not in (time.shape, trials.shape)
    ):
        raise InputError(
            f"Got time {time.shape}, stimulus {stimulus.shape} and response {response.shape}. "
            "Time must have shape (samples,), and the others (samples,) or (trials, samples)."
        )
    if trials.size == 0:
        raise InputError("Too few samples: the response is empty. Give a longer recording.")
    for name, values in ("Time", time), ("The stimulus", stimulus):
        if not np.isfinite(values).all():
            raise InputError(f"{name} has missing or infinite values. Fill or drop those samples.")
    if np.isinf(trials).any():
        raise InputError("The response has infinite values. Mark missing samples with NaN.")
    if len(stalls := np.flatnonzero(np.diff(time) <= 0)):
        before, after = time[stalls[0] : stalls[0] + 2]
        raise InputError(
            f"Time {'runs backwards' if after < before else 'stands still'} at sample "
            f"{stalls[0] + 1} ({before:g}, then {after:g}). Sort the samples, or split the trials."
        )
    return time, np.broadcast_to(stimulus, trials.shape), trials
