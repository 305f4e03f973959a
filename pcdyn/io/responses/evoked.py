"""`EvokedResponse`: one subject's responses to several conditions, on several channels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, option_error, unknown
from pcdyn.io.filters import HighPass, LowPass
from pcdyn.io.reading import float_array
from pcdyn.io.responses.changes import Changes, changes_of
from pcdyn.io.responses.choosing import listing

ONLY_CONDITION = "response"
"""The name of the condition in data that name none."""

Epochs = Float[np.ndarray, "trials times channels"]


@dataclass(frozen=True, eq=False, init=False)
class EvokedResponse:
    """One subject's evoked responses, by condition, on one time axis.

    Data that are flat, missing or infinite are accepted, so that a fit can name the subject and
    go on with the others.

    Args:
        time: The sample times in seconds, increasing.
        conditions: By name, an array shaped (times,), (times, channels) or
            (trials, times, channels), with NaN where a sample is missing. A bare array is one
            condition, named "response".
        stimulus: A `Step`, `Changes`, an array with a value for each time, or a dictionary of
            those by condition. None is an onset of size 1 at time 0. An array holds each value
            until the next, and rests at its first. But if the times start at 0 or later, a first
            value other than 0 came on at time 0.
        channels: The channels' names. By default they are "1", "2" and so on.
        unit: That of the responses.
        lowpass: The low-pass that the responses went through, or its cutoff in Hz.
        highpass: Likewise, the high-pass.

    Attributes:
        conditions: By name, an array shaped (trials, times, channels).
        changes: By condition, when its stimulus jumps and by how much. A blank has no jumps.

    Raises:
        InputError: If the shapes do not agree, or the stimulus changes in no condition.
    """

    time: Float[np.ndarray, " times"]
    conditions: dict[str, Epochs]
    changes: dict[str, Changes]
    channels: tuple[str, ...]
    unit: str
    lowpass: LowPass | None
    highpass: HighPass | None

    def __init__(
        self,
        time: Any,
        conditions: Any,
        *,
        stimulus: Any = None,
        channels: Iterable[str] | None = None,
        unit: str = "",
        lowpass: float | LowPass | None = None,
        highpass: float | HighPass | None = None,
    ) -> None:
        time = _checked_time(time)
        conditions = _epochs_by_condition(conditions, len(time))
        fields = {
            "time": time,
            "conditions": conditions,
            "changes": _changes_by_condition(stimulus, list(conditions), time),
            "channels": _channel_names(channels, _count_channels(conditions)),
            "unit": str(unit),
            "lowpass": LowPass.of(lowpass),
            "highpass": HighPass.of(highpass),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)  # The class is frozen.
        self._require_a_change()

    def _require_a_change(self) -> None:
        if any(len(changes.times) > 0 for changes in self.changes.values()):
            return
        # Data that are too few to show a change are merely bad, which is for the fit to report.
        has_values = any(np.isfinite(epochs).any() for epochs in self.conditions.values())
        if len(self.time) > 1 and has_values:
            raise option_error(
                "The stimulus never changes in any condition, so nothing evokes a response. "
                "Give stimulus= one that does, or in a file, give its times with on= and off=."
            )

    def __repr__(self) -> str:
        return (
            f"EvokedResponse(conditions=[{listing(list(self.conditions), numbered=False)}], "
            f"{len(self.time):,} times × {len(self.channels)} channels, "
            f"{self.time[0]:g} to {self.time[-1]:g} s, unit={self.unit!r})"
        )


def _checked_time(given: Any) -> Float[np.ndarray, " times"]:
    time = float_array(given, "The times")
    if time.ndim != 1 or len(time) == 0:
        raise InputError(f"The times must be a list of seconds, but have shape {time.shape}.")
    if not (np.isfinite(time).all() and (np.diff(time) > 0).all()):
        raise InputError("The times must be finite and increasing. Sort them, and give each once.")
    return time


def _by_name(given: Mapping[Any, Any]) -> dict[str, Any]:
    """A dictionary with its conditions' names as text, so that 16 and "16" are one name."""
    named = {str(name): value for name, value in given.items()}
    if len(named) < len(given):
        raise InputError(f"Two conditions have the same name: {list(given)}. Rename one.")
    return named


def _epochs_by_condition(given: Any, time_count: int) -> dict[str, Epochs]:
    named = _by_name(given) if isinstance(given, Mapping) else {ONLY_CONDITION: given}
    if not named:
        raise InputError("There are no conditions. Give an array of responses for at least one.")
    return {name: _as_epochs(name, values, time_count) for name, values in named.items()}


def _as_epochs(name: str, given: Any, time_count: int) -> Epochs:
    """A condition's array with all three axes."""
    values = float_array(given, f"Condition {name!r}")
    epochs = values
    if values.ndim == 1:
        epochs = values[None, :, None]
    elif values.ndim == 2:
        epochs = values[None]

    if epochs.ndim != 3 or epochs.shape[1] != time_count or epochs.size == 0:
        raise InputError(
            f"Condition {name!r} has shape {values.shape}, but there are {time_count} times. "
            "Give it the shape (times,), (times, channels) or (trials, times, channels). "
            "MNE's arrays need their last two axes swapped."
        )
    return epochs


def _count_channels(conditions: dict[str, Epochs]) -> int:
    counts = {name: epochs.shape[-1] for name, epochs in conditions.items()}
    if len(set(counts.values())) > 1:
        raise InputError(
            f"The conditions differ in their number of channels: {counts}. "
            "Give each the same channels, with NaN for one that is missing."
        )
    return max(counts.values())


def _channel_names(given: Iterable[str] | None, count: int) -> tuple[str, ...]:
    if given is None:
        return tuple(str(number) for number in range(1, count + 1))
    is_one_name = isinstance(given, str) or not isinstance(given, Iterable)
    names = (str(given),) if is_one_name else tuple(str(name) for name in given)
    if len(names) != count or len(set(names)) != count:
        raise InputError(
            f"The responses have {count} channels, and each needs a name of its own, "
            f"but the names are: {listing(names)}."
        )
    return names


def _changes_by_condition(
    stimulus: Any, names: list[str], time: Float[np.ndarray, " times"]
) -> dict[str, Changes]:
    if not isinstance(stimulus, Mapping):
        return dict.fromkeys(names, changes_of(stimulus, time))

    stimuli = _by_name(stimulus)
    for name in stimuli:
        if name not in names:
            raise unknown("condition", name, names)

    changes = {}
    for name in names:
        if name not in stimuli:
            raise InputError(f"Condition {name!r} has no stimulus. Give one, or zeros for a blank.")
        try:
            changes[name] = changes_of(stimuli[name], time)
        except InputError as error:
            raise InputError(f"In condition {name!r}: {error}") from None
    return changes
