import datetime

import numpy as np
import pytest

from pcdyn.core.errors import InputError
from pcdyn.io import read_response

TIME, STIMULUS, RESPONSE = [0, 0.5, 1, 1.5], [0, 1, 1, 0], [-1.25, 2.5, 30.75, 4]


def assert_plain(found):
    np.testing.assert_allclose(found.time, TIME)
    np.testing.assert_allclose(found.stimulus, STIMULUS)
    np.testing.assert_allclose(found.response, [RESPONSE])


def write_nwb(path, fill):
    import pynwb

    nwb = pynwb.NWBFile("A test", "cell", datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    fill(pynwb, nwb)
    with pynwb.NWBHDF5IO(path, "w") as file:
        file.write(nwb)
    return path


@pytest.mark.parametrize("paired_by", ["table", "sweep number"])
def test_nwb_sweeps(tmp_path, paired_by):
    def fill(pynwb, nwb):
        device = nwb.create_device(name="amplifier")
        electrode = nwb.create_icephys_electrode(name="e", description="", device=device)
        for n in range(2):
            common = {"electrode": electrode, "rate": 2.0, "starting_time": 7.1 * n, "gain": 1.0}
            common["sweep_number"] = np.uint64(n) if paired_by == "sweep number" else None
            stimulus = pynwb.icephys.CurrentClampStimulusSeries(
                name=f"i{1 - n}", data=np.multiply(STIMULUS, n + 1.0), **common
            )
            response = pynwb.icephys.CurrentClampSeries(
                name=f"v{n}", data=np.add(RESPONSE, n), conversion=1e-3, offset=1.0, **common
            )
            if paired_by == "table":
                nwb.add_intracellular_recording(stimulus=stimulus, response=response)
            else:
                nwb.add_stimulus(stimulus)
                nwb.add_acquisition(response)

    path = write_nwb(tmp_path / "cell.nwb", fill)
    with pytest.raises(InputError, match="--sweep"):
        read_response(path)
    found = read_response(path, sweep="all")
    np.testing.assert_allclose(found.time, TIME)
    np.testing.assert_allclose(found.stimulus, np.outer([1, 2], STIMULUS))
    np.testing.assert_allclose(found.response, np.add.outer([0, 1], RESPONSE) / 1000 + 1)
    assert (found.stimulus_unit, found.response_unit) == ("amperes", "volts")


def test_nwb_time_series_with_a_stimulus_on_its_own_clock(tmp_path):
    def fill(pynwb, nwb):
        for name in ("rate", "pupil"):
            nwb.add_acquisition(pynwb.TimeSeries(name=name, data=RESPONSE, unit="Hz", rate=2.0))
        nwb.add_stimulus(
            pynwb.TimeSeries(name="light", data=[1.0, 0.0], unit="cd", timestamps=[0.5, 1.25])
        )

    path = write_nwb(tmp_path / "cell.nwb", fill)
    with pytest.raises(InputError, match=r"--response.*pupil"):
        read_response(path)
    assert_plain(read_response(path, response="rate"))
