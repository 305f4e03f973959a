"""The user's stimulus and response, checked, with trials that share a stimulus averaged."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError, option_error
from pcdyn.fitting.filters import Filters
from pcdyn.inertia.protocol import Protocol
from pcdyn.inertia.recording import Recording

MIN_SAMPLES = 20
MIN_AFTER_ONSET = 10
MAX_SAMPLES = 5_000_000
_FLAT = 1e-12  # A response that varies by less than this share of its mean only shows rounding.


@dataclass(frozen=True)
class Averages:
    """The data in the user's units. `count` is the number of trials behind each mean."""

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
        count = np.array([np.isfinite(response[trials]).sum(0) for trials in groups.values()])
        total = np.array([np.nansum(response[trials], axis=0) for trials in groups.values()])
        mean = np.where(count > 0, total / np.maximum(count, 1), np.nan)
        firsts = [trials[0] for trials in groups.values()]
        return cls(time, stimulus[firsts], mean, count)

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The mean and the standard deviation of the response."""
        values = self.response[self.count > 0]
        weights = self.count[self.count > 0]
        mean = np.average(values, weights=weights)
        return float(mean), float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))

    def recording(self, filters: Filters) -> Recording:
        """The same data without units, or an error if they hold nothing to fit."""
        self._require_something_to_fit()
        rest = float(self.stimulus[0, 0])
        protocol = Protocol.of(self.time, self.stimulus, filters, rest, np.ptp(self.stimulus))
        is_seen = self.count > 0
        places = protocol.places + len(protocol.ticks) * np.arange(len(is_seen))[:, None]
        mean, deviation = self.moments
        response = (self.response[is_seen] - mean) / deviation
        return Recording(protocol, places[is_seen], response, self.count[is_seen].astype(float))

    def _require_something_to_fit(self) -> None:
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
        if deviation <= _FLAT * abs(mean):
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
    stalls = np.flatnonzero(np.diff(time) <= 0)
    if len(stalls):
        before, after = time[stalls[0] : stalls[0] + 2]
        raise InputError(
            f"Time {'runs backwards' if after < before else 'stands still'} at sample "
            f"{stalls[0] + 1} ({before:g}, then {after:g}). Sort the samples, or split the trials."
        )
    return time, np.broadcast_to(stimulus, trials.shape), trials
