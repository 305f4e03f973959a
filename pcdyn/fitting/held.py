"""Recorded stimuli as inputs that hold each value until it changes."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from pcdyn.core.steps import Sampled


def held_by_changes(
    times: Sequence[Float[np.ndarray, " _samples"]],
    values: Sequence[Float[np.ndarray, " _samples"]],
    min_length: int = 1,
) -> list[Sampled]:
    """Each stimulus by its changes alone, padded to one length so that all share compiled code.

    Args:
        times: For each stimulus, its increasing sample times.
        values: For each stimulus, its value at those times.
        min_length: The least number of entries to pad to.
    """
    # Nothing equals NaN, so the first sample always counts as a change.
    changes = [np.flatnonzero(np.diff(value, prepend=np.nan)) for value in values]
    length = max([min_length, *map(len, changes)])

    stimuli = []
    for time, value, changed in zip(times, values, changes, strict=True):
        # The padding repeats the last value after the recording has ended. Its times must
        # increase, and the recording's duration is a step that suits any unit of time.
        padding = length - len(changed)
        step = np.ptp(time) or 1
        later = time[-1] + step * np.arange(1, padding + 1)

        padded_times = np.concatenate([time[changed], later])
        padded_values = np.pad(value[changed], (0, padding), mode="edge")
        stimuli.append(Sampled(padded_times, padded_values))
    return stimuli
