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


def coded(mne, names, codes, **options):
    """Epochs with these event codes. The nth holds n µV."""
    values = 1e-6 * np.arange(len(codes))[:, None, None] * np.ones(len(MS))
    events = np.c_[100 * np.arange(len(codes)), np.zeros(len(codes), int), codes]
    info = mne.create_info(["Cz"], 250, "eeg")
    return mne.EpochsArray(values, info, events, -0.02, names, verbose="error", **options)


def which(source, condition):
    return pc.read_response(source, condition=condition, on=0.0).response[:, 0].round().tolist()


TAGGED = {"target": 1, "target/press": 2, "tone/left": 3, "tone/right": 4, "a": 5, "A": 6}


@pytest.mark.parametrize(
    "key", ["target", "left", "left/tone", "tone", "a", "A", ["right", "target", "tone"]]
)
def test_tags_select_what_mne_selects(mne, key):
    epochs = coded(mne, TAGGED, [4, 2, 1, 3, 6, 2, 5, 4])
    expected = epochs[key].get_data(units="uV")[:, 0, 0]
    np.testing.assert_allclose(which(epochs, key), expected)


def test_tags_in_another_case_and_among_averages(mne):
    epochs = coded(mne, TAGGED, [1, 2, 3, 4, 5, 6])
    assert which(epochs, "TONE") == [2, 3]
    averages = [
        mne.EvokedArray(x, epochs.info, -0.02, name) for x, name in zip(epochs, TAGGED, strict=True)
    ]
    assert which(averages, "tone") == [2, 3]
    assert which(averages, "target") == [0]


@pytest.mark.parametrize("name", ["{}", "{}.0", "{}/99", "Stimulus/S{:3}"])
def test_among_event_codes_a_number_is_a_code(mne, name):
    epochs = coded(mne, {name.format(code): code for code in (2, 3, 10)}, [10, 2, 3, 2])
    assert which(epochs, 2) == which(epochs, "2") == [1, 3]
    assert which(epochs, "10,3") == [0, 2]
    with pytest.raises(pc.InputError, match="names none"):
        which(epochs, 1)


@pytest.mark.parametrize("names", [None, {"rare": 1, "common": 2}])
def test_a_condition_that_lost_its_epochs_is_not_replaced_by_the_next(mne, names, tmp_path):
    epochs = coded(mne, names, [1, 2, 1, 2]).drop([0, 2], verbose="error")
    epochs.save(tmp_path / "s-epo.fif", verbose="error")
    for source in epochs, tmp_path / "s-epo.fif":
        assert which(source, 2) == which(source, "*") == which(source, None) == [1, 3]
        with pytest.raises(pc.InputError, match="were dropped"):
            which(source, 1)


def test_a_missing_condition_is_not_completed_to_another(mne):
    with pytest.raises(pc.InputError, match="names none"):
        which(coded(mne, {"target_miss": 1, "tone": 2}, [1, 2]), "target")


def test_epochs_that_are_not_loaded_yet_are_rejected_as_mne_would(mne):
    volts = np.repeat([1e-6, 2e-6, 3e-6], 100)
    volts[155] = 1e-3
    raw = mne.io.RawArray(volts[None], mne.create_info(["Cz"], 250, "eeg"), verbose="error")
    events = np.array([[50, 0, 1], [150, 0, 1], [250, 0, 1]])
    options = {"baseline": None, "reject": {"eeg": 1e-4}, "verbose": "error"}
    epochs = mne.Epochs(raw, events, tmin=-0.02, tmax=0.08, **options)
    assert which(epochs, None) == [1, 3]
    assert len(epochs.events) == 3


def average(mne, kinds, bads=(), comment="a"):
    info = mne.create_info(list(kinds), 250, list(kinds.values()))
    info["bads"] = list(bads)
    values = np.random.default_rng(len(bads)).normal(size=(len(kinds), len(MS)))
    return mne.EvokedArray(values, info, -0.02, comment)


@pytest.mark.parametrize(
    "picks, unit", [("eeg", "uV"), (["Fz", "Cz"], "uV"), ("mag", "fT"), ("ecog", "uV")]
)
def test_each_object_has_its_own_channels_kinds_and_bad_ones(mne, picks, unit):
    kinds = {"Fz": "eeg", "Cz": "eeg", "VEOG": "eog", "M1": "mag", "G1": "ecog", "G2": "ecog"}
    backwards = dict(reversed(kinds.items()))
    both = [average(mne, kinds, ["Fz"]), average(mne, backwards, ["Cz", "G1"], "b")]
    data = pc.read_response(both, response=picks, condition="*", on=0.0)
    picked = [x.copy().pick(picks, exclude="bads" if isinstance(picks, str) else ()) for x in both]
    np.testing.assert_allclose(data.response, [x.get_data(units=unit).mean(0) for x in picked])


@pytest.mark.parametrize(
    "response, message",
    [("*", "several kinds"), ("Fz,VEOG", "eeg, eog"), ("C*", "marked as bad"), ("3", "names none")],
)
def test_channels_that_cannot_be_averaged(mne, response, message):
    evoked = average(mne, {"Fz": "eeg", "Cz": "eeg", "VEOG": "eog", "4": "eeg"}, ["Cz"])
    with pytest.raises(pc.InputError, match=message):
        pc.read_response(evoked, response=response, on=0.0)


def test_averages_with_different_filters_are_not_fitted_with_one(mne):
    plain = average(mne, {"Cz": "eeg"})
    filtered = average(mne, {"Cz": "eeg"}, comment="b")
    filtered.filter(None, 40, method="iir", verbose="error")
    assert pc.read_response([plain, filtered], condition="b", on=0.0).lowpass.cutoff == 40
    with pytest.raises(pc.InputError, match=r"different filters: none and 40 Hz.*lowpass="):
        pc.read_response([plain, filtered], condition="*", on=0.0)


@pytest.mark.parametrize("rate, first", [(500, -100), (1000, -100), (1000 / 3, -100), (2e4, -9001)])
def test_a_step_starts_and_ends_on_its_samples_in_a_saved_average(mne, tmp_path, rate, first):
    info = mne.create_info(["Cz"], rate, "eeg")
    evoked = mne.EvokedArray(np.ones((1, 200 - first)), info, first / rate)
    evoked.save(tmp_path / "s-ave.fif", verbose="error")
    data = pc.read_response(tmp_path / "s-ave.fif", on=0.0, off=150 / rate)
    np.testing.assert_array_equal(np.flatnonzero(data.stimulus), np.arange(150) - first)
    assert data.time[-first] == 0
