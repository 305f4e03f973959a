"""The trials that a reader finds in any format, and how they are assembled into one response."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.reading import shorten
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.response import Response
from pcdyn.io.responses.stated_filters import FilterChain, filters_to_model
from pcdyn.io.responses.times import SAME_TIME, snapped, zero_order_hold
from pcdyn.io.responses.unit_step import unit_step

MAX_SAMPLES = 50_000_000
NO_GROUP = ""
UNNAMED_CHANNEL = "1"


@dataclass(frozen=True, eq=False)
class Trial:
    """One sweep, epoch or column, as a reader found it.

    Attributes:
        time: In seconds.
        response: With a column for each of `channels`, where `read_evoked` reads several at once.
        stimulus: None if the file has none.
        sweep_number: An NWB file's own number for the sweep.
        group: The subject or cell that it belongs to, in a long table that is read with `by`.
        filters: Those that the file records for it.
        condition: Its condition's plain label, or "". Only `read_evoked` uses this and the rest.
        channels: The names of those that it holds.
        presentation: What it shares with the trials of its condition that hold its other channels.
            None if there are no such trials.
        starts_at_rest: Whether its stimulus starts at a holding level, which is no onset.
    """

    name: str
    time: Float[np.ndarray, " n"]
    response: Float[np.ndarray, "n *channels"]
    response_unit: str
    stimulus: Float[np.ndarray, " n"] | None = None
    stimulus_unit: str = ""
    sweep_number: int | None = None
    group: str = NO_GROUP
    filters: FilterChain = ()
    condition: str = ""
    channels: tuple[str, ...] = (UNNAMED_CHANNEL,)
    presentation: tuple[str, ...] | None = None
    starts_at_rest: bool = False


def assemble(trials: Sequence[Trial], options: Options) -> Response:
    """Put trials on one time axis. With `options.on`, a unit step replaces their own stimulus."""
    _check_trials(trials)
    trials = on_one_axis(trials, SAME_TIME)
    time = np.unique(np.concatenate([trial.time for trial in trials]))

    step = None
    if options.on is not None:
        time, step = unit_step(time, options.on, options.off)

    require_sample_limit(len(time) * len(trials))
    response = np.full((len(trials), len(time)), np.nan)
    for row, trial in zip(response, trials, strict=True):
        row[np.searchsorted(time, trial.time)] = trial.response

    if step is None:
        stimulus = _stored_stimulus(trials, time)
        stimulus_unit = trials[0].stimulus_unit
    else:
        stimulus = step
        stimulus_unit = ""

    sweep_numbers = tuple(trial.sweep_number for trial in trials)
    has_sweep_numbers = any(number is not None for number in sweep_numbers)
    lowpass, highpass = filters_to_model([trial.filters for trial in trials], options)
    return Response(
        time=time,
        stimulus=stimulus,
        response=response,
        stimulus_unit=stimulus_unit,
        response_unit=trials[0].response_unit,
        trials=tuple(trial.name for trial in trials),
        sweep_numbers=sweep_numbers if has_sweep_numbers else None,
        lowpass=lowpass,
        highpass=highpass,
    )


def on_one_axis(trials: Sequence[Trial], tolerance: float) -> list[Trial]:
    """The trials, with their times `snapped` to those of the longest."""
    axis = max((trial.time for trial in trials), key=len)
    return [replace(trial, time=snapped(trial.time, axis, tolerance)) for trial in trials]


def by_presentation(trials: Sequence[Trial]) -> list[list[Trial]]:
    """The trials, with those together that are channels of one presentation of the stimulus."""
    presentations: dict[object, list[Trial]] = {}
    for position, trial in enumerate(trials):
        key = position if trial.presentation is None else (trial.condition, trial.presentation)
        presentations.setdefault(key, []).append(trial)
    return list(presentations.values())


def require_increasing_time(trial: Trial) -> None:
    if not (np.diff(trial.time) > 0).all() or not np.isfinite(trial.time).all():
        raise InputError(f"Time does not increase in {shorten(trial.name)!r}. Sort it by time.")


def require_sample_limit(count: int, can_choose_sweeps: bool = False) -> None:
    """Refuse a recording with too many samples to hold."""
    if count <= MAX_SAMPLES:
        return
    cause = f"The recording has {count:,} samples, and the limit is {MAX_SAMPLES:,}."
    if can_choose_sweeps:
        raise option_error("{} Choose fewer with sweep=, or export what you need.", cause)
    raise InputError(f"{cause} Export the part that you need.")


def _check_trials(trials: Sequence[Trial]) -> None:
    """Refuse trials that cannot make a response. One may be empty, if another is not."""
    are_all_empty = all(np.isnan(trial.response).all() for trial in trials)
    for trial in trials:
        name = shorten(trial.name)
        if len(trial.time) < 2 or are_all_empty:
            raise InputError(f"{name!r} has too few samples. Choose another.")
        require_increasing_time(trial)
        if np.isinf(trial.response).any():
            raise InputError(f"{name!r} has infinite values. Choose another.")

    units = {trial.response_unit for trial in trials}
    if len(units) > 1:
        raise option_error(
            "The trials differ in unit: {}. Choose with response= or sweep=.", sorted(units)
        )


def _stored_stimulus(
    trials: Sequence[Trial], time: Float[np.ndarray, " n"]
) -> Float[np.ndarray, "*trials n"]:
    """The trials' own stimulus at the shared times, with a row per trial only if they differ."""
    rows = []
    for trial in trials:
        if trial.stimulus is None or not np.isfinite(trial.stimulus).all():
            raise option_error(
                "The file holds no stimulus for {!r}. Give its times in seconds with on= and off=, "
                "or name the column or channel with stimulus=.",
                shorten(trial.name),
            )
        rows.append(zero_order_hold(trial.time, trial.stimulus, time))

    if all(np.array_equal(row, rows[0]) for row in rows):
        return rows[0]
    return np.stack(rows)
