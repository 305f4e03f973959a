import numpy as np
import pytest
from scipy import signal
from scipy.io import savemat

import pcdyn as pc

MS = np.arange(-20.0, 80, 4)
VALUES = np.random.default_rng(0).normal(size=(3, len(MS), 2))  # Channel, time, condition.
CHANNELS, CONDITIONS = ["Fz", "Cz", "Pz"], ["rare", "common tone"]


def erplab(path, values=VALUES, history=""):
    channels = np.array([(name,) for name in CHANNELS[: len(values)]], [("labels", object)])
    bins = np.array(CONDITIONS[: values.shape[2]], object)
    erp = {"bindata": values, "times": MS, "bindescr": bins, "chanlocs": channels}
    savemat(path, {"ERP": erp | {"history": history}}, appendmat=False)
    return path


@pytest.fixture
def mne():
    return pytest.importorskip("mne")


@pytest.fixture
def evokeds(mne):
    info = mne.create_info(CHANNELS, 250, "eeg")
    return [
        mne.EvokedArray(1e-6 * VALUES[..., n], info, tmin=-0.02, comment=name, verbose="error")
        for n, name in enumerate(CONDITIONS)
    ]


@pytest.fixture(params=["erp", "evokeds", "ave.fif", "ave.fif.gz", "epochs", "epo.fif"])
def source(request, tmp_path):
    path = tmp_path / f"subject-{request.param}"
    if request.param == "erp":
        return erplab(tmp_path / "subject.erp")
    mne, evokeds = map(request.getfixturevalue, ("mne", "evokeds"))
    if "ave" in request.param:
        mne.write_evokeds(path, evokeds, verbose="error")
    elif "epo" in request.param:
        trials, codes = [x.data for x in evokeds], dict(zip(CONDITIONS, (7, 3), strict=True))
        events = np.array([[10, 0, 7], [90, 0, 3]])
        epochs = mne.EpochsArray(trials, evokeds[0].info, events, -0.02, codes, verbose="error")
        epochs.save(tmp_path / "subject-epo.fif", verbose="error")
        return epochs if request.param == "epochs" else path
    return evokeds if request.param == "evokeds" else path


def test_channels_and_conditions_are_chosen_by_name(source):
    data = pc.read_response(source, response="cz", condition="common tone", on=0.0, off=0.04)
    np.testing.assert_allclose(data.time, MS / 1000, atol=1e-8)
    np.testing.assert_allclose(data.response, [VALUES[1, :, 1]], rtol=1e-5)
    np.testing.assert_array_equal(data.stimulus, (MS >= 0) & (MS < 40))
    assert (data.response_unit, data.lowpass) == ("µV", None)
    both = pc.read_response(source, response="Fz,Pz", condition="*", on=0.0)
    np.testing.assert_allclose(both.response, VALUES[[0, 2]].mean(0).T, atol=1e-6)
    for options, message in [
        ({"condition": "rare", "on": 0.0}, "Choose a channel.*'Cz'"),
        ({"response": "Cz", "on": 0.0}, "condition=.*'rare'"),
        ({"response": "Oz", "condition": "rare", "on": 0.0}, "'Oz' names none"),
        ({"response": "Cz", "condition": "rare"}, "holds no stimulus"),
    ]:
        with pytest.raises(pc.InputError, match=message):
            pc.read_response(source, **options)


def test_a_pattern_leaves_out_bad_channels(evokeds):
    evokeds[0].info["bads"] = ["Cz"]
    data = pc.read_response(evokeds[0], response="*z", on=0.0)
    np.testing.assert_allclose(data.response[0], VALUES[[0, 2], :, 0].mean(0))


def test_mne_states_cutoffs_and_not_their_kind(mne):
    step = 1.0 * (np.arange(600) > 300)
    evoked = mne.EvokedArray(1e-6 * step[None], mne.create_info(1, 500, "eeg"), verbose="error")
    data = pc.read_response(evoked.filter(None, 30, verbose="error"), on=0.602)
    assert (data.lowpass, data.highpass) == (pc.LowPass(30, "unknown"), None)
    expected = pc.LowPass(30, "fir").at_rate(500)(step)
    np.testing.assert_allclose(expected, data.response[0], atol=2e-3)
    data = pc.read_response(evoked.filter(2, None, method="iir", verbose="error"), on=0.602)
    assert data.highpass == pc.HighPass(2, "unknown")


@pytest.mark.parametrize("kind", ["butterworth", "causal", "bessel"])
def test_filters_agree_with_scipy(kind):
    pulse, options = 1.0 * (abs(np.arange(600) - 300) < 50), {"fs": 500, "output": "sos"}
    sections = signal.butter(3, 30, **options)
    if kind == "bessel":
        sections = signal.bessel(3, 30, norm="mag", **options)
    expected = (signal.sosfiltfilt if kind == "butterworth" else signal.sosfilt)(sections, pulse)
    np.testing.assert_allclose(pc.LowPass(30, kind, 3).at_rate(500)(pulse), expected, atol=1e-5)


def test_erplab_with_one_channel_one_bin_and_a_filter(tmp_path):
    history = "ERP = pop_filterp( ERP, 1, 'Cutoff', 30, 'Design', 'butter', 'Filter', 'lowpass', "
    path = erplab(tmp_path / "one.mat", VALUES[:1, :, :1], history + "'Order', 4 );")
    data = pc.read_response(path, on=0.0)
    np.testing.assert_array_equal(data.response[0], VALUES[0, :, 0])
    assert data.lowpass == pc.LowPass(30, "butterworth", 2)


TRIALS = VALUES[..., 0]


@pytest.mark.parametrize(
    "variables",
    [
        {"time_ms": MS, "stim": MS >= 0, "response": TRIALS, "fs": 250, "note": "cell 3"},
        {"time_ms": MS[:, None], "stim": 1 * (MS >= 0), "response": TRIALS.T},
        {"cell": {"t_s": MS / 1000, "stimulus": 1.0 * (MS >= 0), "trace": TRIALS}},
    ],
)
def test_plain_matlab_variables_are_columns(tmp_path, variables):
    savemat(tmp_path / "cell.mat", variables, do_compression=True)
    data = pc.read_response(tmp_path / "cell.mat")
    np.testing.assert_allclose(data.time, MS / 1000)
    np.testing.assert_array_equal(data.stimulus, MS >= 0)
    np.testing.assert_array_equal(data.response, TRIALS)


def test_matlab_files_that_cannot_be_read_say_why(tmp_path):
    path = erplab(tmp_path / "cell.mat")
    assert pc.io.describe(path)["conditions"] == CONDITIONS
    whole = path.read_bytes()
    for content, message in [(whole[:700], "truncated"), (whole[:124] + b"\0\2IM", "'-v7'")]:
        path.write_bytes(content)
        with pytest.raises(pc.InputError, match=message):
            pc.read_response(path, on=0.0)
    savemat(path, {"data": VALUES})
    with pytest.raises(pc.InputError, match="no vectors or matrices"):
        pc.read_response(path, on=0.0)


def test_a_real_erp_set(shared):
    path = shared / "data" / "evoked" / "oddball.erp"
    data = pc.read_response(path, response="FCz", condition=[1, 2], on=0.0)
    window = (data.time >= 0.125) & (data.time <= 0.225)
    assert data.response[:, window].mean(1) == pytest.approx([-0.715, 1.841], abs=1e-3)


def test_a_real_fif_file(shared, mne):
    path = shared / "data" / "evoked" / "mne-ave.fif.gz"
    evoked = mne.read_evokeds(path, 2, verbose="error")
    data = pc.read_response(path, response="MEG 2443", condition=evoked.comment, on=0.0)
    np.testing.assert_allclose(data.response, evoked.get_data("MEG 2443", units="fT/cm"))


def test_channels_and_conditions_count_from_1(evokeds):
    for options in {"response": 0, "condition": 1}, {"response": 1, "condition": 0}:
        with pytest.raises(pc.InputError):
            pc.read_response(evokeds, on=0.0, **options)
