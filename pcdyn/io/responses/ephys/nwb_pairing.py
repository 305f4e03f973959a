"""Which stimulus of an NWB file was played during which response."""

from pcdyn.io.responses.ephys.nwb_file import NwbFile
from pcdyn.io.responses.ephys.nwb_series import (
    Segment,
    Series,
    Sweep,
    count_columns,
    electrode_of,
    is_patch_clamp,
    last_equally_long,
    start_together,
    sweep_number_of,
)


def pair_sweeps(file: NwbFile, responses: list[Series]) -> list[Sweep]:
    """The sweeps in some series, each with its stimulus if that can be told.

    The file's table of recordings comes first, and may cut a series into several sweeps. Each
    column of a 2-D series is a sweep too.
    """
    listed = _sweeps_in_table(file)
    sweeps = []
    for series in responses:
        inferred = _infer_stimulus(file, series)
        columns = count_columns(series)
        if columns > 0:
            sweeps += [Sweep(Segment(series, column=n), inferred) for n in range(columns)]
        elif id(series) in listed:
            sweeps += [Sweep(row.response, row.stimulus or inferred) for row in listed[id(series)]]
        else:
            sweeps.append(Sweep(Segment(series), inferred))
    return sweeps


def _sweeps_in_table(file: NwbFile) -> dict[int, list[Sweep]]:
    """The rows of the table of recordings, by the id of their response's series."""
    if file.recordings_table is None:
        return {}
    responses = _table_column(file, "responses", "response")
    stimuli = _table_column(file, "stimuli", "stimulus")
    templates = _table_column(file, "stimuli", "stimulus_template")

    listed: dict[int, list[Sweep]] = {}
    for response, stimulus, template in zip(responses, stimuli, templates, strict=True):
        if response is not None:
            sweep = Sweep(response, stimulus or template)
            listed.setdefault(id(response.series), []).append(sweep)
    return listed


def _table_column(file: NwbFile, category: str, name: str) -> list[Segment | None]:
    """The segment that each row of the table refers to in one column, or None."""
    table = file.recordings_table.get_category(category)
    if name not in table.colnames:
        return [None] * len(file.recordings_table)
    return [
        None if series is None else file.segment(series, slice(start, start + count))
        for start, count, series in table[name][:]
    ]


def _infer_stimulus(file: NwbFile, response: Series) -> Segment | None:
    """The stimulus of a response, by the first rule that finds any. None unless it finds one."""
    candidates = (
        _stimuli_of_same_sweep(file, response)
        or _templates_of_same_sweep(file, response)
        or _only_template(file, response)
        or _stimuli_on_other_electrodes(file, response)
    )
    return file.segment(candidates[0]) if len(candidates) == 1 else None


def _stimuli_of_same_sweep(file: NwbFile, response: Series) -> list[Series]:
    matches = [stimulus for stimulus in file.stimuli if _same_sweep(stimulus, response)]
    if len(matches) > 1 and is_patch_clamp(response):
        # Two amplifiers, or two sessions, can repeat the sweep numbers.
        return [stimulus for stimulus in matches if start_together(stimulus, response)]
    return matches


def _templates_of_same_sweep(file: NwbFile, response: Series) -> list[Series]:
    if sweep_number_of(response) is None:
        return []
    return [template for template in file.templates if _same_sweep(template, response)]


def _only_template(file: NwbFile, response: Series) -> list[Series]:
    """The file's only stimulus, if it is a template for no other electrode or particular sweep."""
    if file.stimuli or len(file.templates) != 1:
        return []
    template = file.templates[0]
    fits_electrode = electrode_of(template) in (None, electrode_of(response))
    fits_any_sweep = sweep_number_of(template) is None
    # A template does not say when it was played, which is plain only if it fills the sweep.
    if fits_electrode and fits_any_sweep and last_equally_long(template, response):
        return [template]
    return []


def _stimuli_on_other_electrodes(file: NwbFile, response: Series) -> list[Series]:
    """Some converters give an amplifier's input and its output an electrode each."""
    if not is_patch_clamp(response):
        return []
    return [
        stimulus
        for stimulus in file.stimuli
        if is_patch_clamp(stimulus)
        and sweep_number_of(stimulus) == sweep_number_of(response)
        and start_together(stimulus, response)
    ]


def _same_sweep(one: Series, other: Series) -> bool:
    """Whether two series agree in their electrode and sweep number, or in having none."""
    same_electrode = electrode_of(one) == electrode_of(other)
    return same_electrode and sweep_number_of(one) == sweep_number_of(other)
