import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

import pcdyn as pc
from pcdyn.io import Changes, EvokedResponse, read_evoked

NAN = np.nan
TIME = np.array([-0.1, 0.0, 0.1, 0.2])


def jumps(data):
    """Each condition's changes, as pairs of a time and a size."""
    return {
        name: list(zip(times.round(9).tolist(), sizes.tolist(), strict=True))
        for name, (times, sizes) in data.changes.items()
    }


@pytest.fixture
def table(tmp_path):
    """Write a table from its header, and its rows with spaces between them."""

    def write(header, rows, name="table.csv"):
        path = tmp_path / name
        path.write_text("\n".join([header, *rows.split()]) + "\n", "utf-8")
        return path

    return write


def only(subjects):
    (data,) = subjects.values()
    return data


def test_arrays_gain_their_missing_axes():
    values = np.arange(24.0).reshape(3, 4, 2)
    data = EvokedResponse(TIME, {16: values, "mean": values[0]}, lowpass=30)
    assert_array_equal(data.conditions["16"], values)
    assert_array_equal(data.conditions["mean"], values[:1])
    assert (data.channels, data.lowpass, data.highpass) == (("1", "2"), pc.LowPass(30), None)

    bare = EvokedResponse(TIME, [1, 2, 3, 4], channels="Cz")
    assert bare.conditions["response"].shape == (1, 4, 1)
    assert (bare.channels, jumps(bare)) == (("Cz",), {"response": [(0, 1)]})
    with pytest.raises(dataclasses.FrozenInstanceError):
        bare.unit = "V"


@pytest.mark.parametrize(
    ("time", "stimulus", "expected"),
    [
        (TIME, [0, 2, 2, 0.5], [(0, 2), (0.2, -1.5)]),
        (TIME, [3, 3, 4, 4], [(0.1, 1)]),
        (TIME + 0.1, [3, 3, 0, 0], [(0, 3), (0.2, -3)]),
        (TIME + 0.1 - 1e-9, [3, 3, 3, 3], [(0, 3)]),
        (TIME + 0.2, [3, 3, 3, 3], [(0, 3)]),
        (TIME, Changes(np.array([0.3, 0.1]), np.array([-1, 1])), [(0.1, 1), (0.3, -1)]),
    ],
)
def test_a_stimulus_becomes_its_jumps(time, stimulus, expected):
    assert jumps(EvokedResponse(time, TIME, stimulus=stimulus)) == {"response": expected}


def test_a_step_is_exact_and_a_blank_has_no_changes():
    stimuli = {"a": pc.Step(0.013, 0.17, amplitude=-2.0, baseline=5.0), "blank": np.zeros(4)}
    data = EvokedResponse(TIME, {"a": TIME, "blank": TIME}, stimulus=stimuli)
    assert data.changes["a"].times.tolist() == [0.013, 0.17]
    assert jumps(data) == {"a": [(0.013, -2), (0.17, 2)], "blank": []}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"time": TIME[::-1]}, "increasing"),
        ({"conditions": np.zeros((2, 4))}, r"shape \(2, 4\), but there are 4 times"),
        ({"conditions": {}}, "no conditions"),
        ({"conditions": list("abcd")}, "real numbers"),
        ({"conditions": {"a": TIME, "b": np.zeros((4, 2))}}, "number of channels"),
        ({"channels": ["Fz", "Cz"]}, "have 1 channels"),
        ({"stimulus": [0, 1]}, "a value for each time"),
        ({"stimulus": [0, NAN, 1, 1]}, "missing"),
        ({"stimulus": np.ones(4)}, "never changes"),
        ({"stimulus": "flash"}, "must be a Step"),
        ({"stimulus": {"other": None}}, "Unknown condition 'other'"),
        ({"stimulus": {}}, "has no stimulus"),
    ],
)
def test_wrong_arrays_are_refused(arguments, message):
    with pytest.raises(pc.InputError, match=message):
        EvokedResponse(**{"time": TIME, "conditions": TIME} | arguments)


def test_a_long_table_keeps_subjects_conditions_trials_and_channels_apart(table):
    rows = [
        f"{subject},{sound},{trial},{ms},{s}{c}{trial}{ms}1,{s}{c}{trial}{ms}2"
        for s, subject in enumerate(["s2", "007"], 1)
        for c, sound in enumerate(["standard", "deviant"])
        for trial in range(2)
        for ms in range(3)
    ]
    path = table("subject,sound,epoch,time (ms),Fz (µV),Cz (µV)", " ".join(rows))
    subjects = read_evoked(path, by="subject", condition="sound")
    assert list(subjects) == ["s2", "007"]

    data = subjects["007"]
    trial, ms, channel = np.ogrid[:2, :3, 1:3]
    assert list(data.conditions) == ["standard", "deviant"]
    assert_array_equal(data.conditions["deviant"], 21000 + 100 * trial + 10 * ms + channel)
    assert (data.channels, data.unit) == (("Fz", "Cz"), "µV")
    assert jumps(data) == {"standard": [(0, 1)], "deviant": [(0, 1)]}

    options = {"condition": "sound=deviant", "response": "Cz", "sweep": 1, "on": -4e-4, "off": 1}
    chosen = read_evoked(path, by="subject", **options)["s2"]
    assert_allclose(chosen.time, [0, 0.001, 0.002])
    assert_array_equal(chosen.conditions["deviant"], [[[11102], [11112], [11122]]])
    assert jumps(chosen) == {"deviant": [(-4e-4, 1), (1, -1)]}


@pytest.mark.parametrize(
    ("names", "channels", "expected"),
    [
        ("ch1,ch2", ("ch1", "ch2"), [[[1, 2], [3, 4]]]),
        ("trial1 (mV),sweep 2 (mV)", ("1",), [[[1], [3]], [[2], [4]]]),
        ("epoch_3,epoch_4", ("1",), [[[1], [3]], [[2], [4]]]),
        ("Fz trial 1,Cz trial 1", ("Fz", "Cz"), [[[1, 2], [3, 4]]]),
    ],
)
def test_columns_are_channels_unless_named_as_trials(table, names, channels, expected):
    data = read_evoked(table(f"time (s),{names}", "0,1,2 1,3,4"))["table.csv"]
    assert data.channels == channels
    assert_array_equal(data.conditions["response"], expected)


def test_a_wide_table_has_a_column_for_each_condition(table):
    path = table("time (s),standard (µV),deviant (µV)", "0,1,2 1,3,4 2,5,6")
    for choice in ("standard,deviant", ["deviant", "standard"]):
        data = only(read_evoked(path, condition=choice))
        assert list(data.conditions) == ["standard", "deviant"]
        assert_array_equal(data.conditions["deviant"], [[[2], [4], [6]]])
    one = only(read_evoked(path, condition="deviant", on=0))
    assert_array_equal(one.conditions["deviant"], [[[2], [4], [6]]])

    sorted_by_time = table("time (s),dose,Cz", "0,16,1 0,33,2 1,16,3 1,33,4")
    data = only(read_evoked(sorted_by_time, condition="dose"))
    assert_array_equal(data.conditions["33"], [[[2], [4]]])


def test_trials_with_different_stimuli_are_different_conditions(table):
    rows = "a,1,0,0,1 a,1,1,1,2 a,2,0,0,3 a,2,1,5,4 a,3,0,0,5 a,3,1,1,6 b,1,0,0,7 b,1,1,0,8"
    data = only(read_evoked(table("kind,trial,time (s),stim,response", rows), condition="kind"))
    assert jumps(data) == {"a, stimulus 1": [(1, 1)], "a, stimulus 2": [(1, 5)], "b": []}
    assert_array_equal(data.conditions["a, stimulus 1"][..., 0], [[1, 2], [5, 6]])


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("light,vm", {}, "which column is the stimulus"),
        ("light,Cz", {}, "which column is the stimulus"),
        ("light,response", {}, "which column is the stimulus"),
        ("light,vm", {"response": "vm"}, "which column is the stimulus"),
        ("mean,sem", {"on": 0}, "which column is the response"),
        ("Fz (µV),Cz (mV)", {}, "differ in unit"),
        ("Fz,Fz", {}, "occurs twice"),
        ("a,b", {"condition": "a,b", "response": "a"}, "leave out response="),
        ("Fz,Cz", {"on": 100}, "in seconds"),
        ("Fz,Cz", {"on": 1, "off": 0}, "increasing"),
        ("Fz,Cz", {"chanel": "Fz"}, "Unknown option"),
    ],
)
def test_an_ambiguous_table_is_refused(table, names, options, message):
    with pytest.raises(pc.InputError, match=message):
        read_evoked(table(f"time (s),{names}", "0,0,2 1,1,4 2,1,5"), **options)


def test_bad_subjects_are_returned_as_they_are(table):
    rows = "empty,0,, empty,1,, lone,-1,0,5 inf,0,0,inf inf,1,1,-Inf good,0,0,1 good,1,1,2"
    subjects = read_evoked(table("subject,time (s),stimulus,response", rows), by="subject")
    found = {name: data.conditions["response"].ravel() for name, data in subjects.items()}
    expected = {"empty": [NAN, NAN], "lone": [5], "inf": [np.inf, -np.inf], "good": [1, 2]}
    np.testing.assert_equal(found, expected)

    rows_by_file = {"empty": "0, 1,", "lone": "0,5", "inf": "0,inf 1,-inf", "good": "0,1 1,2"}
    files = [table("time (s),Cz", rows, name) for name, rows in rows_by_file.items()]
    found = {name: data.conditions["response"].ravel() for name, data in read_evoked(files).items()}
    np.testing.assert_equal(found, expected)


def test_a_mistyped_condition_is_still_refused(table):
    path = table("subject,sound,time (s),Cz", "s1,a,0,1 s1,a,1,2 s1,q,2,3 s2,a,0,1")
    with pytest.raises(pc.InputError, match="only one labelled 's1' and 'q'"):
        read_evoked(path, by="subject", condition="sound")


def test_erplab_gives_all_bins_and_the_channels_of_one_kind(tmp_path):
    values = np.arange(24.0).reshape(3, 4, 2)  # Channel, time, bin.
    channels = np.array([("Fz",), ("VEOG",), ("Cz",)], [("labels", object)])
    erp = {"bindata": values, "times": 1000 * TIME, "chanlocs": channels}
    path = tmp_path / "s1.erp"
    savemat(path, {"ERP": erp | {"bindescr": np.array(["rare", "common"], object)}})

    data = read_evoked(path, response="eeg")["s1.erp"]
    assert (list(data.conditions), data.channels) == (["rare", "common"], ("Fz", "Cz"))
    assert_array_equal(data.conditions["common"], [values[[0, 2], :, 1].T])
    assert read_evoked(path)["s1.erp"].channels == ("Fz", "Cz")
    with pytest.raises(pc.InputError, match="several kinds"):
        read_evoked(path, response="Fz,VEOG")


VALUES = np.arange(48.0).reshape(4, 3, 4)  # Epoch, channel, time.


@pytest.fixture
def epochs():
    mne = pytest.importorskip("mne")
    info = mne.create_info(["Fz", "Cz", "Pz"], 10, "eeg")
    info["bads"] = ["Cz"]
    events = np.array([[0, 0, 3], [10, 0, 1], [20, 0, 2], [30, 0, 3]])
    codes = {"standard/left": 1, "deviant/left": 2, "deviant/right": 3}
    return mne.EpochsArray(1e-6 * VALUES, info, events, -0.1, codes, verbose="error")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (None, {"standard/left": [1], "deviant/left": [2], "deviant/right": [0, 3]}),
        ("Deviant,standard", {"standard": [1], "deviant": [0, 2, 3]}),
        ("deviant*", {"deviant/left": [2], "deviant/right": [0, 3]}),
    ],
)
def test_a_tag_pools_epochs_and_a_pattern_does_not(epochs, condition, expected):
    data = read_evoked(epochs, condition=condition)["subject"]
    assert (list(data.conditions), data.channels) == (list(expected), ("Fz", "Pz"))
    for name, rows in expected.items():
        assert_allclose(data.conditions[name], VALUES[rows][:, [0, 2]].swapaxes(1, 2))


def test_no_epoch_counts_twice(epochs):
    with pytest.raises(pc.InputError, match="both 'deviant' and 'left'"):
        read_evoked(epochs, condition="deviant,left")


def test_averages_stay_apart_and_miss_their_own_bad_channels(epochs):
    averages = [epochs[n].average() for n in range(2)]
    averages[0].info["bads"] = []
    averages[0].comment = averages[1].comment = "tone"
    data = only(read_evoked(averages))
    assert list(data.conditions) == ["tone 1", "tone 2"]
    assert_allclose(data.conditions["tone 1"][0], VALUES[0].T)
    assert_allclose(data.conditions["tone 2"][0], VALUES[1].T * [1, NAN, 1])


@pytest.mark.parametrize(("name", "column"), [("mismatch", "sound"), ("faces", "duration_ms")])
def test_real_long_tables_have_the_subjects_and_labels_in_the_file(shared, name, column):
    path = shared / "data" / "evoked" / f"{name}.csv"
    labels = pd.read_csv(path, usecols=["subject", column], dtype=str)
    subjects = read_evoked(path, by="subject", condition=column)
    assert list(subjects) == list(labels["subject"].unique())
    for subject, rows in labels.groupby("subject"):
        counts = rows[column].value_counts(sort=False)
        shapes = [(label, x.shape) for label, x in subjects[subject].conditions.items()]
        assert shapes == [(label, (1, count, 1)) for label, count in counts.items()]
