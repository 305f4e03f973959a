import datetime
import json

import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

from pcdyn.cli import app
from pcdyn.core.errors import InputError
from pcdyn.io import describe, read_evoked, read_response
from pcdyn.io.responses import trials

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
    with pytest.raises(InputError, match="sweep="):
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
    with pytest.raises(InputError, match=r"response=.*pupil"):
        read_response(path)
    assert_plain(read_response(path, response="rate"))


STEP = np.repeat([0, 1e-10, 0], [100, 200, 200])
RISE, FALL = (1 - np.exp(-np.maximum(np.arange(500) - edge, 0) / 30) for edge in (100, 300))
VOLTS = -0.07 + 0.01 * (RISE - FALL)


def regular(n, samples):
    return {"rate": 1e4, "starting_time": 7.1 * n}


def write_sweeps(
    path, responses, stimuli=None, numbers=(7, 12, 9), clocks=(regular, regular), stored_as="series"
):
    """Current-clamp sweeps. A clock gives the timing of the nth response, or of its stimulus."""

    def fill(pynwb, nwb):
        device = nwb.create_device(name="amplifier")
        electrode = nwb.create_icephys_electrode(name="e", description="", device=device)
        for n, volts in enumerate(responses):
            common = {"electrode": electrode, "gain": 1.0}
            common["sweep_number"] = numbers and np.uint64(numbers[n])
            current = STEP if stimuli is None else stimuli[n]
            response = pynwb.icephys.CurrentClampSeries(
                name=f"v{n}", data=volts, **clocks[0](n, len(volts)), **common
            )
            nwb.add_acquisition(response)
            if stored_as == "one template":
                if n:
                    continue
                common["sweep_number"] = None
            stimulus = pynwb.icephys.CurrentClampStimulusSeries(
                name=f"i{n}", data=current, **clocks[1](n, len(current)), **common
            )
            (nwb.add_stimulus if stored_as == "series" else nwb.add_stimulus_template)(stimulus)
            if stored_as == "listed templates":
                nwb.add_intracellular_recording(response=response, stimulus_template=stimulus)

    return write_nwb(path / "cell.nwb", fill)


def stamped(start, rounding=lambda times: times):
    def clock(n, samples):
        return {"timestamps": np.float64(rounding(start + 7.1 * n + np.arange(samples) / 1e4))}

    return clock


def jittered(times):
    return times + np.random.default_rng(int(times[0])).uniform(-8e-6, 8e-6, len(times))


CLOCKS = {
    "timestamps": (stamped(0), stamped(0)),
    "since 1970": (stamped(1.6e9), stamped(1.6e9)),
    "single precision": (stamped(100, np.float32), stamped(100, np.float32)),
    "jitter, and a stimulus with a rate": (stamped(0, jittered), regular),
    "a rate, and a stimulus with jitter": (regular, stamped(0, jittered)),
}


@pytest.mark.parametrize("clocks", CLOCKS)
def test_sweeps_with_timestamps_share_an_axis(tmp_path, clocks):
    found = read_response(write_sweeps(tmp_path, [VOLTS] * 3, clocks=CLOCKS[clocks]))
    np.testing.assert_allclose(found.time, np.arange(500) / 1e4, atol=2e-5)
    np.testing.assert_array_equal(found.response, [VOLTS] * 3)
    np.testing.assert_array_equal(found.stimulus, STEP)


@pytest.mark.parametrize("padding", [0, np.nan, None])
def test_an_aborted_sweep_ends_where_it_stopped(tmp_path, padding):
    def cut(values, end):
        return np.r_[values[:end], [] if padding is None else np.full(500 - end, padding)]

    ends = (150, 500, 20 if padding is None else 0)
    sweeps = [[cut(values, end) for end in ends] for values in (VOLTS, STEP)]
    found = read_response(write_sweeps(tmp_path, *sweeps))
    recorded = np.arange(500) < np.c_[list(ends)]
    np.testing.assert_array_equal(found.response, np.where(recorded, VOLTS, np.nan))
    np.testing.assert_array_equal(found.stimulus, STEP)


def test_an_aborted_sweep_keeps_its_own_stimulus(tmp_path):
    path = write_sweeps(tmp_path, [VOLTS, np.r_[VOLTS[:150], np.zeros(350)]], [STEP, 2 * STEP])
    np.testing.assert_array_equal(read_response(path, sweep="all").stimulus, [STEP, 2 * STEP])
    assert describe(path)["missing"] == 350


def test_measured_zeros_are_kept(tmp_path):
    responses = [np.r_[VOLTS[:-1], 0], 1e8 * STEP]
    np.testing.assert_array_equal(
        read_response(write_sweeps(tmp_path, responses)).response, responses
    )


@pytest.mark.parametrize(
    ("stored_as", "numbers", "scales"),
    [
        ("templates", (7, 12), [1, 2]),
        ("listed templates", None, [1, 2]),
        ("one template", (7, 12), [1]),
        ("one template", None, [1]),
    ],
)
def test_a_template_starts_with_its_sweep(tmp_path, stored_as, numbers, scales):
    clocks = stamped(50), lambda n, samples: {"rate": 1e4}
    path = write_sweeps(tmp_path, [VOLTS] * 2, [STEP, 2 * STEP], numbers, clocks, stored_as)
    found = read_response(path, sweep="all")
    np.testing.assert_array_equal(np.atleast_2d(found.stimulus), np.outer(scales, STEP))


def test_a_short_template_could_have_started_at_any_time(tmp_path):
    path = write_sweeps(tmp_path, [VOLTS] * 2, [STEP[:350]] * 2, stored_as="one template")
    with pytest.raises(InputError, match="stimulus="):
        read_response(path)
    np.testing.assert_array_equal(read_response(path, stimulus="i0").stimulus, STEP)


def write_intervals(folder, marks, times):
    def fill(pynwb, nwb):
        nwb.add_acquisition(pynwb.TimeSeries(name="r", data=[1, 2, 3, 0, 0], unit="Hz", rate=1.0))
        marked = pynwb.misc.IntervalSeries(name="on", data=marks, timestamps=np.float64(times))
        nwb.add_stimulus(marked)

    return write_nwb(folder / "cell.nwb", fill)


@pytest.mark.parametrize(
    ("marks", "times"),
    [
        ([1, -1], [1, 3]),
        ([2, -2], [0.5, 2.5]),
        ([1, -1, 1, -1], [1, 2, 2, 3]),
        ([1, -1, 1, -1], [1, 1.9, 1.5, 3]),
    ],
)
def test_intervals_are_on_or_off(tmp_path, marks, times):
    found = read_response(write_intervals(tmp_path, marks, times))
    assert (found.stimulus.tolist(), found.response.tolist()) == (
        [0, 1, 1, 0, 0],
        [[1, 2, 3, 0, 0]],
    )


@pytest.mark.parametrize("marks", [[1, -1, 2, -2], [-1, 1, -1, 1]])
def test_unclear_intervals_are_refused(tmp_path, marks):
    path = write_intervals(tmp_path, marks, [0.5, 1, 2, 3])
    with pytest.raises(InputError, match=r"several kinds.*on="):
        read_response(path)
    assert read_response(path, on=2, off=3).stimulus.tolist() == [0, 0, 1, 0, 0]


def test_sweeps_by_position_and_by_number(tmp_path):
    path = write_sweeps(tmp_path, [VOLTS + n for n in range(3)], [STEP * n for n in range(3)])
    assert describe(path)["sweep_numbers"] == [7, 12, 9]
    assert read_response(path, sweep=1).sweep_numbers == (12,)
    for choice in "9,7", [9, 7]:
        found = read_response(path, sweep_number=choice)
        assert found.sweep_numbers == (9, 7)
        np.testing.assert_array_equal(found.response, [VOLTS + 2, VOLTS])
    for options, message in [
        ({}, "different stimuli.*sweep_number="),
        ({"sweep_number": 1}, "among 7, 9, 12"),
        ({"sweep_number": 7, "sweep": 0}, "not both"),
    ]:
        with pytest.raises(InputError, match=message):
            read_response(path, **options)
    with pytest.raises(InputError, match="no sweep_number"):
        read_response(write_sweeps(tmp_path, [VOLTS], numbers=None), sweep_number=0)


def test_sweep_numbers_on_the_command_line(tmp_path):
    noise = np.random.default_rng(0).normal(0, 2e-5, 500)
    path = str(write_sweeps(tmp_path, [VOLTS + noise, VOLTS + noise, np.zeros(500)]))
    assert "0=7, 1=12, 2=9" in CliRunner().invoke(app, ["info", path]).stdout
    command = ["fit", path, "--sweep-number", "12,9", "--readout", "state", "--json"]
    found = json.loads(CliRunner().invoke(app, command).stdout)
    assert found["sweep_numbers"] == [12, 9]
    assert found["massless"]["friction"] == pytest.approx(0.003, rel=0.01)


def test_a_file_too_large_to_read_whole_is_described(tmp_path, monkeypatch):
    path = write_sweeps(tmp_path, [VOLTS] * 3)
    monkeypatch.setattr(trials, "MAX_SAMPLES", 1000)
    found = describe(path)
    assert (found["trials"], found["sweep_numbers"]) == (3, [7, 12, 9])
    assert "sweep=" in found["needs"]
    np.testing.assert_array_equal(read_response(path, sweep=2).response, [VOLTS])


def test_the_limit_counts_only_the_chosen_column(tmp_path, monkeypatch):
    def fill(pynwb, nwb):
        data = np.c_[VOLTS, 2 * VOLTS, 3 * VOLTS]
        nwb.add_acquisition(pynwb.TimeSeries(name="lfp", data=data, unit="V", rate=1.0))

    path = write_nwb(tmp_path / "probe.nwb", fill)
    monkeypatch.setattr(trials, "MAX_SAMPLES", 1000)
    with pytest.raises(InputError, match=r"3 columns.*sweep="):
        read_response(path, on=100)
    np.testing.assert_array_equal(read_response(path, sweep=1, on=100).response, [2 * VOLTS])


@pytest.mark.parametrize(
    ("datasets", "attributes", "message"),
    [
        ({"nwb_version": "NWB-1.0.5"}, {}, "This is NWB 1"),
        ({}, {"nwb_version": "NWB-1.0.6"}, "This is NWB 1"),
        ({"volts": VOLTS}, {}, "not NWB"),
    ],
)
def test_other_hdf5_files_are_not_called_corrupt(tmp_path, datasets, attributes, message):
    with h5py.File(tmp_path / "old.nwb", "w") as file:
        file.update(datasets)
        file.attrs.update(attributes)
    for read in read_response, describe:
        with pytest.raises(InputError, match=message):
            read(tmp_path / "old.nwb")


def write_series(folder, responses, stimuli):
    """Sweeps from (electrode, sweep number, start). The nth stimulus is n + 1 times the step."""

    def fill(pynwb, nwb):
        device = nwb.create_device(name="amplifier")
        electrodes = {
            name: nwb.create_icephys_electrode(name=name, description="", device=device)
            for name in "abc"
        }

        def fields(electrode, number, start):
            return {
                "electrode": electrodes[electrode],
                "sweep_number": None if number is None else np.uint32(number),
                "starting_time": float(start),
                "rate": 1e4,
                "gain": 1.0,
            }

        for n, place in enumerate(responses):
            response = pynwb.icephys.CurrentClampSeries(name=f"v{n}", data=VOLTS, **fields(*place))
            nwb.add_acquisition(response)
        for n, place in enumerate(stimuli):
            kind = pynwb.icephys.CurrentClampStimulusSeries
            nwb.add_stimulus(kind(name=f"i{n}", data=(n + 1) * STEP, **fields(*place)))

    return write_nwb(folder / "cell.nwb", fill)


@pytest.mark.parametrize(
    ("responses", "stimuli", "scales"),
    [
        ([("a", 0, 0), ("a", 1, 5)], [("b", 1, 5), ("b", 0, 0)], [2, 1]),
        ([("a", 0, 0), ("a", 0, 5)], [("a", 0, 5), ("a", 0, 0)], [2, 1]),
        ([("a", None, 0), ("a", None, 5)], [("a", None, 5), ("a", None, 0)], [2, 1]),
        ([("a", 0, 0)], [("b", 0, 0), ("a", 0, 0)], [2]),
    ],
    ids=["another electrode", "repeated numbers", "no numbers", "its own electrode first"],
)
def test_start_times_pair_what_electrodes_and_numbers_do_not(tmp_path, responses, stimuli, scales):
    found = read_response(write_series(tmp_path, responses, stimuli), sweep="all")
    np.testing.assert_array_equal(np.atleast_2d(found.stimulus), np.outer(scales, STEP))


@pytest.mark.parametrize("stimuli", [[("b", 0, 0), ("c", 0, 0)], [("b", 0, 9)], [("b", 1, 0)]])
def test_an_unpaired_stimulus_is_offered_and_not_denied(tmp_path, stimuli):
    path = write_series(tmp_path, [("a", 0, 0)], stimuli)
    with pytest.raises(InputError, match=r"Cannot tell which stimulus.*stimulus=.*'i0'"):
        read_response(path)


def test_a_repeated_sweep_number_does_not_mix_two_recordings(tmp_path):
    places = [("a", 0, 0), ("a", 1, 2), ("a", 0, 5)]
    with pytest.raises(InputError, match="sweep=, among 0, 2"):
        read_response(write_series(tmp_path, places, places), sweep_number=0)


@pytest.mark.parametrize("name", ["allen.nwb", "mies_two_amplifiers.nwb"])
def test_real_files_have_pynwbs_values(shared, name):
    import pynwb

    path = shared / "data" / "labs" / name
    with pynwb.NWBHDF5IO(path) as file:
        nwb = file.read()
        stimuli = {series.starting_time: series for series in nwb.stimulus.values()}
        for position, key in enumerate(sorted(nwb.acquisition)):
            series = nwb.acquisition[key]
            found = read_response(path, sweep=position)
            np.testing.assert_allclose(found.response[0], series.get_data_in_units(), rtol=1e-6)
            expected = stimuli[series.starting_time].get_data_in_units()
            np.testing.assert_allclose(found.stimulus, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "words, needed",
    [("10 kHz Bessel low-pass", None), ("AC coupled", "highpass"), ("Lowpass, 300 Hz", "lowpass")],
)
def test_a_filter_that_is_described_in_words_must_be_given(tmp_path, words, needed):
    def fill(pynwb, nwb):
        device = nwb.create_device(name="amplifier")
        electrode = nwb.create_icephys_electrode(
            name="e", description="", device=device, filtering=words
        )
        kind = pynwb.icephys.CurrentClampSeries
        nwb.add_acquisition(kind(name="v", data=VOLTS, rate=1e4, gain=1.0, electrode=electrode))

    path = write_nwb(tmp_path / "cell.nwb", fill)
    if needed is None:
        assert read_response(path, on=0.01).lowpass is None
        return
    with pytest.raises(InputError, match=f"{words}.*give {needed}="):
        read_response(path, on=0.01)
    assert getattr(read_response(path, on=0.01, **{needed: 3}), needed).cutoff == 3


def test_the_columns_of_an_evoked_series_are_channels(tmp_path):
    values = np.arange(12.0).reshape(4, 3)

    def fill(pynwb, nwb):
        nwb.add_acquisition(pynwb.TimeSeries(name="lfp", data=values, unit="V", rate=2.0))

    data = read_evoked(write_nwb(tmp_path / "lfp.nwb", fill))["lfp.nwb"]
    np.testing.assert_array_equal(data.conditions["response"], [values])
