"""How trials are assembled into an `EvokedResponse`, with their conditions and channels apart."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.reading import shorten
from pcdyn.io.responses.changes import Changes, changes_of, step_changes
from pcdyn.io.responses.evoked import ONLY_CONDITION, Epochs, EvokedResponse
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.stated_filters import filters_to_model
from pcdyn.io.responses.times import SAME_TIME
from pcdyn.io.responses.trials import (
    Trial,
    by_presentation,
    on_one_axis,
    require_increasing_time,
    require_sample_limit,
)
from pcdyn.io.responses.unit_step import checked_edges


class _Condition(NamedTuple):
    """Trials that have one label and one stimulus."""

    changes: Changes
    trials: list[Trial]


def assemble_evoked(trials: Sequence[Trial], options: Options) -> EvokedResponse:
    """One subject's trials on one time axis. They may be too few, empty or infinite."""
    for trial in trials:
        require_increasing_time(trial)
    unit = _common_unit(trials)
    trials = on_one_axis(trials, SAME_TIME)
    time = np.unique(np.concatenate([trial.time for trial in trials]))
    channels = list(dict.fromkeys(channel for trial in trials for channel in trial.channels))

    conditions = _conditions(trials, options)
    rows = {name: by_presentation(condition.trials) for name, condition in conditions.items()}
    require_sample_limit(sum(map(len, rows.values())) * len(time) * len(channels))

    lowpass, highpass = filters_to_model([trial.filters for trial in trials], options)
    return EvokedResponse(
        time,
        {name: _epochs(presentations, time, channels) for name, presentations in rows.items()},
        stimulus={name: condition.changes for name, condition in conditions.items()},
        channels=channels,
        unit=unit,
        lowpass=lowpass,
        highpass=highpass,
    )


def _common_unit(trials: Sequence[Trial]) -> str:
    units = sorted({trial.response_unit for trial in trials})
    if len(units) > 1:
        raise option_error(
            "The responses differ in unit: {}. Choose some that do not with response=.", units
        )
    return units[0]


def _conditions(trials: Sequence[Trial], options: Options) -> dict[str, _Condition]:
    """The conditions by name. A label with several stimuli gives one for each, with a number."""
    trials_by_label: dict[str, list[Trial]] = {}
    for trial in trials:
        trials_by_label.setdefault(trial.condition, []).append(trial)

    conditions = {}
    for label, members in trials_by_label.items():
        variants = _split_by_stimulus(members, options)
        for number, condition in enumerate(variants, 1):
            name = label or ONLY_CONDITION
            if len(variants) > 1:
                name = f"{label}, stimulus {number}" if label else f"stimulus {number}"
            if name in conditions:
                raise InputError(f"Two conditions would be called {shorten(name)!r}. Rename one.")
            conditions[name] = condition
    return conditions


def _split_by_stimulus(trials: list[Trial], options: Options) -> list[_Condition]:
    """Trials by their stimulus. With `options.on`, a unit step replaces their own."""
    if options.on is not None:
        return [_Condition(step_changes(*checked_edges(options.on, options.off)), trials)]

    # Beside trials that have a stimulus, one without any is a table's block of empty cells.
    trials = [trial for trial in trials if trial.stimulus is not None] or trials
    conditions: dict[bytes, _Condition] = {}
    for trial in trials:
        changes = _stored_changes(trial)
        key = changes.times.tobytes() + changes.sizes.tobytes()
        conditions.setdefault(key, _Condition(changes, [])).trials.append(trial)
    return list(conditions.values())


def _stored_changes(trial: Trial) -> Changes:
    """The jumps of a trial's own stimulus. Without one, it is an onset at time 0."""
    stimulus = trial.stimulus
    if stimulus is not None and trial.starts_at_rest:
        stimulus = stimulus - stimulus[0]
    return changes_of(stimulus, trial.time)


def _epochs(
    presentations: list[list[Trial]], time: Float[np.ndarray, " times"], channels: list[str]
) -> Epochs:
    """A row for each presentation, with NaN at the times and on the channels that it lacks."""
    positions = {channel: position for position, channel in enumerate(channels)}
    epochs = np.full((len(presentations), len(time), len(channels)), np.nan)
    for epoch, trials in zip(epochs, presentations, strict=True):
        _require_each_channel_once(trials)
        for trial in trials:
            samples = np.searchsorted(time, trial.time)
            columns = np.array([positions[channel] for channel in trial.channels])
            epoch[np.ix_(samples, columns)] = trial.response.reshape(len(samples), len(columns))
    return epochs


def _require_each_channel_once(presentation: list[Trial]) -> None:
    seen = set()
    for trial in presentation:
        for channel in trial.channels:
            if channel in seen:
                raise InputError(
                    f"{shorten(trial.name)!r} occurs twice. Give each channel a name of its own, "
                    "or call trials trial 1, trial 2 and so on."
                )
            seen.add(channel)
