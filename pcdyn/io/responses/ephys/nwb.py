"""Neurodata Without Borders: choosing the sweeps to read."""

from pathlib import Path

from pcdyn.core.errors import InputError, option_error
from pcdyn.io.responses.choosing import (
    Choice,
    choose,
    choose_one,
    choose_sweeps,
    listing,
    numbers_among,
)
from pcdyn.io.responses.ephys.nwb_file import NwbFile, open_nwb
from pcdyn.io.responses.ephys.nwb_pairing import pair_sweeps
from pcdyn.io.responses.ephys.nwb_series import (
    Series,
    Sweep,
    count_columns,
    electrode_of,
    is_patch_clamp,
    start_together,
)
from pcdyn.io.responses.ephys.nwb_sweeps import read_sweeps
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.trials import Trial

_MAX_NUMBERS_LISTED = 30


def nwb_contents(path: Path) -> tuple[list[str], list[int | None]]:
    """The names of the time series, and each sweep's number if no choice of series is needed."""
    with open_nwb(path) as file:
        names = _names(file.recorded + file.stimuli + file.templates)
        try:
            sweeps = pair_sweeps(file, _choose_responses(file, None))
        except InputError:
            sweeps = []
        return names, [sweep.number for sweep in sweeps]


def nwb_trials(path: Path, options: Options) -> list[Trial]:
    """The chosen sweeps of an intracellular recording, or any other time series."""
    with open_nwb(path) as file:
        responses = _choose_responses(file, options.response)
        if not (options.chooses_sweeps or options.is_evoked):
            _refuse_several_columns(responses)

        sweeps = pair_sweeps(file, responses)
        if options.sweep_number is None:
            sweeps = [sweeps[position] for position in choose_sweeps(options.sweep, len(sweeps))]
        else:
            sweeps = _choose_by_number(sweeps, options.sweep_number)

        if options.stimulus is not None:
            candidates = file.stimuli + file.recorded + file.templates
            stimulus = candidates[choose_one(options.stimulus, _names(candidates), "stimulus=")]
            sweeps = [Sweep(sweep.response, file.segment(stimulus)) for sweep in sweeps]
        if options.needs_stimulus:
            _refuse_unpaired(file, sweeps)
        return read_sweeps(sweeps, options.needs_stimulus)


def _names(series_list: list[Series]) -> list[str]:
    return [series.name for series in series_list]


def _choose_responses(file: NwbFile, choice: Choice | None) -> list[Series]:
    """The series that were chosen, or else those of the only electrode, or else the only one."""
    recorded = file.recorded
    if not recorded:
        raise InputError("The file holds no recorded time series. Export the response as CSV.")
    if choice is not None:
        return [recorded[position] for position in choose(choice, _names(recorded), "response=")]

    patch_clamp = [series for series in recorded if is_patch_clamp(series)]
    if len({electrode_of(series) for series in patch_clamp}) == 1:
        return patch_clamp
    if len(recorded) > 1:
        raise option_error("Choose the time series with response=: {}.", listing(_names(recorded)))
    return recorded


def _refuse_several_columns(responses: list[Series]) -> None:
    """The columns of a series may be different channels, so they are not taken for trials."""
    for series in responses:
        columns = count_columns(series)
        if columns > 1:
            raise option_error("{!r} has {} columns. Choose with sweep=N.", series.name, columns)


def _choose_by_number(sweeps: list[Sweep], choice: Choice) -> list[Sweep]:
    """The sweeps that `sweep_number` selects."""
    positions_by_number: dict[int, list[int]] = {}
    for position, sweep in enumerate(sweeps):
        if sweep.number is not None:
            positions_by_number.setdefault(sweep.number, []).append(position)
    if not positions_by_number:
        raise option_error("Its series have no sweep_number. Choose by position, with sweep=.")
    if choice == "all":
        return sweeps

    numbers = numbers_among(choice, positions_by_number)
    if not numbers:
        known = _number_listing(sorted(positions_by_number))
        raise option_error("sweep_number= must be among {}, but got {!r}.", known, choice)

    chosen = []
    for number in numbers:
        positions = positions_by_number[number]
        first, *others = (sweeps[position].response.series for position in positions)
        if not all(start_together(first, other) for other in others):
            raise option_error(
                "Sweeps that start at different times have the number {}. "
                "Choose by position with sweep=, among {}.",
                number,
                ", ".join(str(position) for position in positions),
            )
        chosen += [sweeps[position] for position in positions]
    return chosen


def _number_listing(numbers: list[int]) -> str:
    """Sorted numbers for a message. A long list skips to its last."""
    text = ", ".join(str(number) for number in numbers[:_MAX_NUMBERS_LISTED])
    if len(numbers) > _MAX_NUMBERS_LISTED:
        text += f", … {numbers[-1]}"
    return text


def _refuse_unpaired(file: NwbFile, sweeps: list[Sweep]) -> None:
    """Offer the file's stimuli for a sweep without one, so that it is not said to have none."""
    candidates = file.stimuli + file.templates
    unpaired = [sweep for sweep in sweeps if sweep.stimulus is None]
    if unpaired and candidates:
        raise option_error(
            "Cannot tell which stimulus was played during {!r}. Choose with stimulus=: {}. "
            "Or give its times in seconds with on= and off=.",
            unpaired[0].response.series.name,
            listing(_names(candidates)),
        )
