"""A stimulus and its response, checked and freed of their units."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError, option_error

FEWEST_SAMPLES = 20
FEWEST_AFTER_ONSET = 10
MOST_SAMPLES = 5_000_000


@dataclass(frozen=True)
class Jumps:
    """A stimulus that holds each `level` from its `time` to the next.

    Where `fresh` is set a condition begins, with the model at rest at that level.
    """

    time: Float[np.ndarray, " edges"]
    level: Float[np.ndarray, " edges"]
    fresh: Bool[np.ndarray, " edges"]

    def latest(self, time: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """The edge in force at each time. A sample at an edge, to within rounding, is after it."""
        return np.searchsorted(self.time, time + 1e-7, side="right") - 1

    @cached_property
    def gaps(self) -> Float[np.ndarray, " edges-1"]:
        return np.diff(self.time)

    @cached_property
    def jumps(self) -> Float[np.ndarray, " edges"]:
        return np.diff(self.level, prepend=0) * ~self.fresh


@dataclass(frozen=True)
class Recording:
    """What the comparison fits: time in sampling intervals, and a response of mean 0 and SD 1.

    Conditions lie end to end on one time axis, further apart than any delay. A sample's `weight`
    is the number of measurements that it averages. `even` says that all were taken on one grid.
    """

    time: Float[np.ndarray, " n"]
    response: Float[np.ndarray, " n"]
    weight: Float[np.ndarray, " n"]
    steps: Jumps
    duration: float
    longest_delay: float
    even: bool

    @cached_property
    def root_weight(self) -> Float[np.ndarray, " n"]:
        return np.sqrt(self.weight)

    def pooled(self, delay: float, widest: float) -> tuple["Recording", Int[np.ndarray, " pools"]]:
        """A shorter recording with nearly the same fits, and how many samples each new one holds.

        A response is smooth far from the stimulus's edges, so neighbours there are averaged.
        """
        if len(self.time) <= 2048:
            return self, np.ones(len(self.time), int)
        edges = np.r_[self.steps.time + delay, np.inf]
        after = np.searchsorted(edges, self.time)
        distance = np.minimum(self.time - edges[after - 1], edges[after] - self.time)
        width = np.clip(distance / 64, 1e-9, min(widest, self.duration / 1024))
        filled = np.cumsum(np.minimum(np.diff(self.time, prepend=-np.inf) / width, 1))
        _, starts, counts = np.unique(filled.astype(int), return_index=True, return_counts=True)
        weight = np.add.reduceat(self.weight, starts)
        time, response = (
            np.add.reduceat(self.weight * x, starts) / weight for x in (self.time, self.response)
        )
        return replace(self, time=time, response=response, weight=weight), counts

    def thinned(self, most: int) -> "Recording":
        """At most this many samples. They are drawn at random, lest they keep step with a cycle."""
        if len(self.time) <= most:
            return self
        kept = np.sort(np.random.default_rng(0).choice(len(self.time), most, replace=False))
        return replace(
            self, time=self.time[kept], response=self.response[kept], weight=self.weight[kept]
        )


@dataclass(frozen=True)
class Averages:
    """The user's data in the user's units, with trials that share a stimulus averaged."""

    time: Float[np.ndarray, " n"]
    stimulus: Float[np.ndarray, "conditions n"]
    response: Float[np.ndarray, "conditions n"]
    count: Int[np.ndarray, "conditions n"]

    @classmethod
    def of(cls, time: ArrayLike, stimulus: ArrayLike, response: ArrayLike) -> "Averages":
        """Check the arrays, and group their trials."""
        time, stimulus, response = _checked(time, stimulus, response)
        groups: dict[bytes, list[int]] = {}
        for trial, row in enumerate(stimulus):
            groups.setdefault(row.tobytes(), []).append(trial)
        count = np.array([np.isfinite(response[g]).sum(0) for g in groups.values()])
        total = np.array([np.nansum(response[g], axis=0) for g in groups.values()])
        mean = np.where(count > 0, total / np.maximum(count, 1), np.nan)
        return cls(time, stimulus[[g[0] for g in groups.values()]], mean, count)

    @cached_property
    def interval(self) -> float:
        """The typical time between samples."""
        return float(np.median(np.diff(self.time)))

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The mean and the standard deviation of the response."""
        values, weights = self.response[self.count > 0], self.count[self.count > 0]
        mean = np.average(values, weights=weights)
        return float(mean), float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))

    def recording(self) -> Recording:
        """The same data without units, or an error if they hold nothing to fit."""
        seen = self.count > 0
        if seen.sum() < FEWEST_SAMPLES:
            raise InputError(
                f"Too few samples: the response has {seen.sum()}, and a fit needs at least "
                f"{FEWEST_SAMPLES}. Give a longer recording, or finer bins."
            )
        if seen.sum() > MOST_SAMPLES:
            raise InputError(
                f"The response has {seen.sum():,} samples, and the limit is {MOST_SAMPLES:,}. "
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
        if driven.sum() < FEWEST_AFTER_ONSET:
            raise InputError(
                f"Too few samples follow the stimulus's first change: {driven.sum()}, where a fit "
                f"needs {FEWEST_AFTER_ONSET}. Give a recording that goes on for longer."
            )
        # Rounding keeps the last bits of the user's unit from moving an edge across a sample.
        time = np.round((self.time - self.time[0]) / self.interval, 6)
        duration = float(time[-1])
        longest_delay = np.ceil(np.ptp(time[driven.any(0)]) * 0.75)
        axis = time + (np.ceil(duration) + longest_delay + 2) * np.arange(len(seen))[:, None]
        fresh = np.zeros_like(changes)
        fresh[:, 0] = True
        edges = changes | fresh
        steps = Jumps(
            time=(axis - fresh * (longest_delay + 1))[edges],
            level=(self.stimulus[edges] - self.stimulus[0, 0]) / np.ptp(self.stimulus),
            fresh=fresh[edges],
        )
        response = (self.response[seen] - mean) / deviation
        weight = self.count[seen].astype(float)
        even = not (time % 1).any()
        return Recording(axis[seen], response, weight, steps, duration, float(longest_delay), even)


def _checked(time: ArrayLike, stimulus: ArrayLike, response: ArrayLike) -> tuple[np.ndarray, ...]:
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
