"""A stimulus as its jumps, from any of the forms in which it can be given."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError
from pcdyn.io.reading import float_array
from pcdyn.io.responses.times import SAME_TIME


class Changes(NamedTuple):
    """When a stimulus jumps, and by how much.

    Attributes:
        times: In seconds, increasing.
        sizes: Positive for a rise, and negative for a fall.
    """

    times: Float[np.ndarray, " changes"]
    sizes: Float[np.ndarray, " changes"]


def changes_of(stimulus: Any, time: Float[np.ndarray, " times"]) -> Changes:
    """The jumps of `Changes`, a `Step`, a value for each of `time`, or None for an onset at 0."""
    if stimulus is None:
        return step_changes(on=0.0)
    if isinstance(stimulus, Changes):
        return _in_order(stimulus.times, stimulus.sizes)
    if isinstance(stimulus, list | tuple) or hasattr(stimulus, "__array__"):
        return _sampled_changes(float_array(stimulus, "The stimulus"), time)

    # It is imported only here, since it brings JAX, which reading a file does not need.
    from pcdyn.core.steps import Step

    if not isinstance(stimulus, Step):
        raise InputError(
            "The stimulus must be a Step, or an array with a value for each time, "
            f"not a {type(stimulus).__name__}."
        )
    arguments = (stimulus.on, stimulus.off, stimulus.amplitude)
    if any(np.size(argument) != 1 for argument in arguments if argument is not None):
        raise InputError("The stimulus's Step must have one on, one off and one amplitude.")
    off = None if stimulus.off is None else _as_typed(stimulus.off)
    return step_changes(_as_typed(stimulus.on), off, _as_typed(stimulus.amplitude))


def step_changes(on: float, off: float | None = None, size: float = 1.0) -> Changes:
    """The jumps of a step that lasts from `on` until `off`, in seconds, or for ever."""
    if off is None or off == np.inf:
        return _in_order([on], [size])
    return _in_order([on, off], [size, -size])


def _as_typed(number: Any) -> float:
    """The shortest decimal that rounds to a number. In single precision, 0.1 is 0.10000000149."""
    return float(str(np.asarray(number).ravel()[0]))


def _sampled_changes(values: np.ndarray, time: Float[np.ndarray, " times"]) -> Changes:
    """The jumps of a stimulus that holds each of its values until the next time."""
    if values.shape != time.shape:
        raise InputError(
            f"The stimulus has shape {values.shape}, but there are {len(time)} times. "
            "Give a value for each time, or a Step."
        )
    if not np.isfinite(values).all():
        raise InputError("The stimulus has missing or infinite values. Give 0 where it was off.")

    # An epoch that was cut at the onset, or after it, has no sample of the stimulus at rest.
    tolerance = SAME_TIME * np.diff(time).min() if len(time) > 1 else 0.0
    starts_at_onset = time[0] >= -tolerance
    onset_size = values[0] if starts_at_onset else 0.0
    return _in_order(np.append(0.0, time[1:]), np.append(onset_size, np.diff(values)))


def _in_order(times: Any, sizes: Any) -> Changes:
    """Jumps in order of time. Those at one time are added up, and those of no size left out."""
    times = float_array(times, "The times of the stimulus's changes")
    sizes = float_array(sizes, "The sizes of the stimulus's changes")
    if times.ndim != 1 or times.shape != sizes.shape or not np.isfinite([times, sizes]).all():
        raise InputError("Each change of the stimulus needs one finite time and one finite size.")

    distinct_times, positions = np.unique(times, return_inverse=True)
    totals = np.zeros(len(distinct_times))
    np.add.at(totals, positions, sizes)
    return Changes(distinct_times[totals != 0], totals[totals != 0])
