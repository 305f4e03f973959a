"""Opening an NWB file through pynwb, and sorting its time series by their role."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pcdyn.core.errors import InputError, import_extra
from pcdyn.io.responses.ephys.nwb_series import Segment, Series

# Numbers in names are padded to this many digits, so that sweep 2 is sorted before sweep 10.
_PADDED_DIGITS = 12


class NwbFile(NamedTuple):
    """An open file's time series, each list in the natural order of their names.

    Attributes:
        recordings_table: Its table of intracellular recordings, or None.
        recorded: All series that are neither stimuli nor templates.
        stimuli: The stimuli as they were played.
        templates: Waveforms of stimuli, which do not say when they were played.
    """

    recordings_table: Any
    recorded: list[Series]
    stimuli: list[Series]
    templates: list[Series]

    def segment(self, series: Series, rows: slice = slice(None)) -> Segment:
        """Some samples of one of its series, by default all."""
        is_template = any(series is template for template in self.templates)
        return Segment(series, rows, is_template=is_template)


@contextlib.contextmanager
def open_nwb(path: Path) -> Iterator[NwbFile]:
    """The file, whose samples can be read while it is open."""
    pynwb = import_extra("pynwb", "ephys")
    _require_nwb_2(path)

    with warnings.catch_warnings(action="ignore"), pynwb.NWBHDF5IO(path, "r") as reader:
        nwb = reader.read()
        all_series = [item for item in nwb.objects.values() if isinstance(item, pynwb.TimeSeries)]

        file = NwbFile(nwb.intracellular_recordings, recorded=[], stimuli=[], templates=[])
        for series in sorted(all_series, key=_natural_order):
            # A name is not enough, since a stimulus and its response can have the same one.
            if series is nwb.stimulus.get(series.name):
                file.stimuli.append(series)
            elif series is nwb.stimulus_template.get(series.name):
                file.templates.append(series)
            else:
                file.recorded.append(series)
        yield file


def _require_nwb_2(path: Path) -> None:
    """Refuse other HDF5 files by name, before pynwb's failure makes them seem corrupt."""
    pynwb = import_extra("pynwb", "ephys")
    h5py = import_extra("h5py", "ephys")
    with h5py.File(path, "r") as file:
        _, version = pynwb.get_nwbfile_version(file)
        # NWB 1 may keep its version in a dataset, under either name.
        has_version_dataset = "nwb_version" in file or "neurodata_version" in file

    is_nwb_1 = version[0] == 1 if version else has_version_dataset
    if is_nwb_1:
        raise InputError(
            "This is NWB 1, and pcdyn reads NWB 2. "
            "Get the recording in NWB 2, or export the sweeps as CSV."
        )
    if version is None:
        raise InputError("This is HDF5, but not NWB. Export the response as CSV.")


def _natural_order(series: Series) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(_PADDED_DIGITS), series.name)
