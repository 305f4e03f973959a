"""Which subjects cannot be fitted or averaged with the others, and why.

Each test gives a reason, or None. No limit has a unit, since the data may be in any.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from pcdyn import EvokedResponse
from pcdyn.evoked.averages import (
    by_condition,
    changed,
    interval_of,
    onset_of,
    prepared,
    usual_channels,
    with_conditions,
)

Subjects = Mapping[str, EvokedResponse]

MIN_SAMPLES = 20
"""So many must follow the stimulus's onset, in each condition."""
MAX_DURATION = 10.0
"""In seconds. Longer times are a continuous recording, or are in milliseconds."""
_MAX_STUCK_SHARE = 0.5  # A response with one value in more of its samples is clipped or dead.

# Against the median of the subjects. Healthy responses differ in size by a factor of 2 or 3,
# and a blink or a loose electrode makes one ten times as large.
_MAX_SIZE = 5
_MIN_SIZE = 1 / 20
_MAX_JUMP = 8
_MIN_DURATION = 0.75
_SAME_SIZE = 0.05  # Of a change in the stimulus, as a share of the largest.


class _Measures(NamedTuple):
    """How large a subject's prepared averages are, and how much of the response they hold.

    Attributes:
        size: The largest range of any channel, over all conditions together.
        jump: The largest change between samples, per second.
        duration: The time that samples cover after the onset, in the condition with the fewest.
    """

    size: float
    jump: float
    duration: float

    @classmethod
    def of(cls, data: EvokedResponse) -> "_Measures":
        responses = np.ma.masked_invalid(list(by_condition(data).values()))
        size = np.ma.concatenate(responses).ptp(axis=0).max()
        jump = abs(np.ma.diff(responses, axis=1)).max() / interval_of(data)
        samples = responses[:, data.time > onset_of(data)].count(axis=1).min()
        return cls(size, jump, samples * interval_of(data))


class Screened(NamedTuple):
    """By name, the prepared averages of the subjects to fit, and why any others are left out."""

    kept: dict[str, EvokedResponse]
    left_out: dict[str, str]


def screen(subjects: Subjects) -> Screened:
    """Test each subject by itself, and then against the others. Conditions get one order."""
    reasons: dict[str, str | None] = {}
    kept = {}
    for name, data in subjects.items():
        data = without_empty_channels(data)
        reasons[name] = _own_fault(data)
        if not reasons[name]:
            kept[name] = prepared(data)

    for test in _other_conditions, _other_unit, _other_stimulus, _other_channels, _outliers:
        if len(kept) > 1:
            reasons |= test(kept)
            kept = {name: data for name, data in kept.items() if not reasons[name]}

    for name, data in kept.items():
        order = next(iter(kept.values())).conditions
        kept[name] = with_conditions(data, {key: data.conditions[key] for key in order})
    return Screened(kept, {name: reason for name, reason in reasons.items() if reason})


def without_empty_channels(data: EvokedResponse) -> EvokedResponse:
    """The subject without channels that are missing or constant in a condition, if any remain."""
    responses = np.ma.masked_invalid(list(by_condition(data).values()))
    is_live = (responses.ptp(axis=1).filled(0) > 0).all(axis=0)
    if is_live.all() or not is_live.any():
        return data
    conditions = {name: trials[..., is_live] for name, trials in data.conditions.items()}
    channels = np.array(data.channels)[is_live].tolist()
    return changed(data, data.time, conditions, channels=channels)


def _own_fault(data: EvokedResponse) -> str | None:
    if any(np.isinf(trials).any() for trials in data.conditions.values()):
        return "it has infinite values"
    for name, response in by_condition(data).items():
        where = f" in {name}" if len(data.conditions) > 1 else ""
        evoked = response[(data.time > onset_of(data)) & np.isfinite(response).all(axis=1)]
        if len(evoked) < MIN_SAMPLES:
            return (
                f"it is too short{where}: a fit needs {MIN_SAMPLES} samples after the stimulus's "
                f"onset, and it has {len(evoked)}"
            )
        _, repeats = np.unique(evoked, axis=0, return_counts=True)
        if repeats.max() > _MAX_STUCK_SHARE * len(evoked):
            return f"it is flat{where}: {repeats.max()} of {len(evoked)} samples have one value"
    if np.ptp(data.time) > MAX_DURATION:
        return (
            f"it lasts {np.ptp(data.time):g} s, and the limit is {MAX_DURATION:g}. Check that its "
            "times are in seconds, or cut it into epochs"
        )
    return None


def _usual(subjects: Subjects, feature: Callable[[EvokedResponse], Hashable]) -> EvokedResponse:
    """A subject that has the most common value of a feature. A tie goes to more conditions."""
    counts = Counter(map(feature, subjects.values()))
    return max(subjects.values(), key=lambda data: (counts[feature(data)], len(data.conditions)))


def _other_conditions(subjects: Subjects) -> dict[str, str]:
    usual = _usual(subjects, lambda data: frozenset(data.conditions)).conditions
    return {
        name: f"it has the conditions {list(data.conditions)}, and the others {list(usual)}"
        for name, data in subjects.items()
        if data.conditions.keys() != usual.keys()
    }


def _other_unit(subjects: Subjects) -> dict[str, str]:
    usual = _usual(subjects, lambda data: data.unit).unit
    return {
        name: f"its unit is {data.unit!r}, and that of the others {usual!r}"
        for name, data in subjects.items()
        if data.unit != usual
    }


def _other_stimulus(subjects: Subjects) -> dict[str, str]:
    """A sampled stimulus changes at a sample, so its times may be off by up to an interval."""
    tolerance = max(map(interval_of, subjects.values()))

    def table_of(data: EvokedResponse) -> np.ndarray:
        """The changes of all conditions, with each time and size in units of its tolerance."""
        changes = np.hstack([data.changes[name] for name in sorted(data.changes)])
        return changes / np.array([[tolerance], [_SAME_SIZE]])

    usual = table_of(_usual(subjects, lambda data: tuple(np.round(table_of(data)).ravel())))
    return {
        name: "its stimulus is not that of the others"
        for name, data in subjects.items()
        if table_of(data).shape != usual.shape or abs(table_of(data) - usual).max() > 1
    }


def _other_channels(subjects: Subjects) -> dict[str, str]:
    usual = usual_channels(subjects.values())
    return {
        name: f"it has none of the others' channels, such as {usual[0]!r}"
        for name, data in subjects.items()
        if set(usual).isdisjoint(data.channels)
    }


def _outliers(subjects: Subjects) -> dict[str, str | None]:
    measures = {name: _Measures.of(data) for name, data in subjects.items()}
    if len(measures) > 2:
        usual = _Measures(*np.median(list(measures.values()), axis=0))
    else:
        # Of two subjects that differ this much, the larger or the shorter is taken to be at fault.
        sizes, jumps, durations = zip(*measures.values(), strict=True)
        usual = _Measures(min(sizes), min(jumps), max(durations))
    return {name: _against(own, usual) for name, own in measures.items()}


def _against(own: _Measures, usual: _Measures) -> str | None:
    if own.duration < _MIN_DURATION * usual.duration:
        return (
            f"it is too short: it has {own.duration:.3g} s of data after the onset, and the others "
            f"have {usual.duration:.3g} s"
        )
    if own.size > _MAX_SIZE * usual.size:
        return f"it has artefacts: its range is {own.size / usual.size:.0f} times the others'"
    if own.jump > _MAX_JUMP * usual.jump:
        return (
            f"it has artefacts: it jumps {own.jump / usual.jump:.0f} times as steeply as the others"
        )
    if own.size < _MIN_SIZE * usual.size:
        return f"it is flat: its range is {own.size / usual.size:.1%} of the others'"
    return None
