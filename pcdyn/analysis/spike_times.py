"""Spike times: finding them in a recorded potential, and scoring a prediction of them."""

from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from pcdyn.core.arrays import Unit, as_doubles
from pcdyn.core.errors import InputError

Train = Float[np.ndarray, " spikes"]

# Spikes that are a whole window apart coincide, even if float32 has rounded their times.
_ROUNDING = float(np.finfo(np.float32).eps)


def detect_spikes(
    ts: ArrayLike, v: ArrayLike, threshold: float = 0.0, hysteresis: float = 10.0
) -> Any:
    """The times at which a recorded potential rises through a threshold.

    Each is interpolated between two samples. A simulated cell that is reset shows no such peaks,
    and its run has `spike_times` instead.

    Args:
        ts: The sample times in ms, increasing.
        v: The potential in mV, as [time] or [sweeps, time]. NaN marks a missing sample.
        threshold: The potential to cross, in mV.
        hysteresis: After a spike, the potential must fall so far below the threshold before another
            one counts. So noise on a spike's flank or on a plateau makes no spikes.

    Returns:
        An array of times, or a list with one for each sweep.
    """
    ts = as_doubles(ts, "ts", "ms")
    v = as_doubles(v, "v", gaps=True)
    threshold = _as_number(threshold, "threshold")
    hysteresis = _as_number(hysteresis, "hysteresis")
    if hysteresis < 0:
        raise InputError(f"hysteresis must be at least 0, not {hysteresis:g}.")
    if ts.ndim != 1 or not (np.isfinite(ts).all() and (np.diff(ts) > 0).all()):
        raise InputError("ts must be a list of increasing times. It comes before the potential.")
    if v.shape == (len(ts), 1):  # As a run records one cell.
        v = v[:, 0]
    if v.ndim > 2 or v.shape[-1:] != ts.shape:
        raise InputError(
            f"v has shape {v.shape}, and there are {len(ts)} times. Give [time] or [sweeps, time]."
        )
    if np.isinf(v).any():
        raise InputError("v has infinite values. Mark gaps with NaN.")
    if hysteresis > 1 and not (abs(v) > 1).any():
        raise InputError("v never leaves the range from −1 to 1. Give it in mV, and not in volts.")

    trains = [_crossings(ts, sweep, threshold, hysteresis) for sweep in np.atleast_2d(v)]
    return trains if v.ndim == 2 else trains[0]


def _crossings(
    ts: Float[np.ndarray, " n"], v: Float[np.ndarray, " n"], threshold: float, hysteresis: float
) -> Train:
    is_seen = ~np.isnan(v)
    ts = ts[is_seen]
    v = v[is_seen]
    before = np.flatnonzero((v[:-1] < threshold) & (v[1:] >= threshold))

    # A crossing counts if the potential has been low since the last one.
    lows_so_far = np.cumsum(v < threshold - hysteresis)[before]
    before = before[np.diff(lows_so_far, prepend=0) > 0]

    share = (threshold - v[before]) / (v[before + 1] - v[before])
    return ts[before] + share * (ts[before + 1] - ts[before])


def coincidence_factor(
    observed: Any, predicted: Any, duration: float, window: float = 4.0
) -> float:
    """How well spikes were predicted: 1 if all were and no others, and 0 on average by chance.

        Γ = (coincidences − 2νΔ N_observed) / (½ (N_observed + N_predicted) (1 − 2νΔ))

    Here Δ is the window and ν the predicted rate. No spike is in more than one coincidence.

    Args:
        observed: Spike times in ms, or a list of them for each repeat.
        predicted: The same, from a model or from other repeats.
        duration: The length of the recording, in ms.
        window: Two spikes coincide if they are at most so many ms apart.

    Returns:
        The mean over all pairs of an observed and a predicted train. A pair without any spikes
        has no factor and is left out. If all are such, the result is NaN.
    """
    duration = _as_number(duration, "duration", "ms")
    window = _as_number(window, "window", "ms")
    if min(duration, window) <= 0:
        raise InputError(f"duration and window must be above 0, not {duration:g} and {window:g}.")
    observed = _as_trains(observed, "observed", duration)
    predicted = _as_trains(predicted, "predicted", duration)
    factors = [
        _factor(data, model, duration, window)
        for data in observed
        for model in predicted
        if data.size or model.size
    ]
    return float(np.mean(factors)) if factors else np.nan


def _factor(observed: Train, predicted: Train, duration: float, window: float) -> float:
    chance = 2 * window * len(predicted) / duration
    if chance >= 1:
        raise InputError(
            f"With {len(predicted)} predicted spikes in {duration:g} ms, windows of ±{window:g} ms "
            "cover the whole time. Give a narrower window, and all times in ms."
        )
    above_chance = _coincidences(observed, predicted, window) - chance * len(observed)
    mean_count = (len(observed) + len(predicted)) / 2
    return above_chance / (mean_count * (1 - chance))


def _coincidences(observed: Train, predicted: Train, window: float) -> int:
    """The most pairs that can be made. Taking the earliest free partner of each spike gives it."""
    count = 0
    partner = 0
    for time in observed.tolist():
        reach = window + _ROUNDING * abs(time)
        while partner < len(predicted) and predicted[partner] < time - reach:
            partner += 1
        if partner < len(predicted) and predicted[partner] <= time + reach:
            count += 1
            partner += 1
    return count


def _as_trains(given: Any, name: str, duration: float) -> list[Train]:
    if isinstance(given, tuple) and len(given) == 2 and np.ndim(given[0]):
        raise InputError(
            f"{name} looks like a run's times and neurons. Give the times of one neuron, or a list "
            "with the times of each repeat."
        )
    has_repeats = isinstance(given, list | tuple) and any(np.ndim(item) for item in given)
    trains = [as_doubles(train, name, "ms") for train in (given if has_repeats else [given])]
    for train in trains:
        if train.ndim != 1 or not np.isfinite(train).all():
            raise InputError(f"{name} must be finite spike times, or a list of them by repeat.")
        if train.size and np.ptp(train) > duration:
            raise InputError(
                f"The {name} spikes span {np.ptp(train):g} ms, which is more than the duration of "
                f"{duration:g}. Give both in ms, for the same stretch of the recording."
            )
    return [np.sort(train) for train in trains]


def _as_number(value: Any, name: str, unit: Unit = None) -> float:
    number = as_doubles(value, name, unit)
    if number.ndim or not np.isfinite(number):
        raise InputError(f"{name} must be one finite number, not {value!r}.")
    return float(number)
