"""Plain MATLAB variables, and the structures of EEGLAB, ERPLAB and FieldTrip."""

import struct

import h5py
import numpy as np
import pytest
from scipy.io import savemat

import pcdyn as pc

MS = np.arange(-20.0, 80, 4)
EPOCHS = np.random.default_rng(0).normal(size=(4, 3, len(MS)))  # Trial, channel, time.
TRIALS = EPOCHS[:, 0]
PLAIN = {"time_ms": MS, "stim": 1.0 * (MS >= 0), "response": TRIALS}
CHANNELS = ["Fz", "Cz", "VEOG"]


def cell(items):
    array = np.empty(len(items), object)
    for n, item in enumerate(items):
        array[n] = item
    return array


def save_v73(path, variables):
    """MATLAB's HDF5 layout: arrays transposed, text as numbers, and cells as references."""

    def put(group, name, value):
        if isinstance(value, dict):
            node, kind = group.create_group(name), "struct"
            for field, item in value.items():
                put(node, field, item)
        elif isinstance(value, str):
            codes = np.array([[ord(x)] for x in value], np.uint16)
            node, kind = group.create_dataset(name, data=codes), "char"
        elif np.asarray(value).dtype == object:
            store = group.file.require_group("#refs#")
            places = [[put(store, str(len(store)), item).ref] for item in value]
            node, kind = group.create_dataset(name, data=places, dtype=h5py.ref_dtype), "cell"
        else:
            node, kind = group.create_dataset(name, data=np.atleast_2d(value).T * 1.0), "double"
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.fixture
def save(tmp_path):
    def save(variables, name="s.mat", version="7"):
        if version == "7.3":
            save_v73(tmp_path / name, variables)
        else:
            savemat(tmp_path / name, variables, appendmat=False, do_compression=True)
        return tmp_path / name

    return save


@pytest.fixture
def mne():
    return pytest.importorskip("mne")


def assert_plain(data, response=TRIALS):
    np.testing.assert_allclose(data.time, MS / 1000, atol=1e-8)
    np.testing.assert_array_equal(data.stimulus, MS >= 0)
    np.testing.assert_allclose(data.response, response, rtol=1e-6)


@pytest.mark.parametrize("version", ["7", "7.3"])
@pytest.mark.parametrize(
    "variables",
    [
        PLAIN | {"stim": MS >= 0, "fs": 250, "note": "cell 3"},
        {"time_ms": MS[:, None], "stim": 1 * (MS >= 0), "response": TRIALS.T},
        {"cell": {"t_s": MS / 1000, "stimulus": 1.0 * (MS >= 0), "trace": TRIALS}},
        PLAIN | {"onsets": np.arange(99), "outcomes": np.ones(99), "spike_times": np.arange(70)},
    ],
)
def test_plain_variables_are_columns(save, variables, version):
    assert_plain(pc.read_response(save(variables, version=version)))


def test_the_user_says_which_of_two_times_is_the_samples(save):
    path = save(PLAIN | {"onset_times": np.arange(4.0)})
    with pytest.raises(pc.InputError, match="time=: 'time_ms', 'onset_times'"):
        pc.read_response(path)
    assert_plain(pc.read_response(path, time="TIME_MS"))


def test_a_step_starts_on_its_sample_among_times_in_single_precision(save):
    time = np.float32(np.arange(1000) / 1000)
    data = pc.read_response(save({"time_s": time, "response": time}), on=0.7, off=0.9)
    np.testing.assert_array_equal(np.flatnonzero(data.stimulus), np.arange(700, 900))


@pytest.mark.parametrize("kind", [b"string", b"datetime", b"table"])
def test_an_object_beside_the_vectors_is_passed_over(save, kind):
    def tagged(code, payload):
        return struct.pack("<II", code, len(payload)) + payload + bytes(-len(payload) % 8)

    def array(array_class, body):
        return tagged(14, tagged(6, struct.pack("<II", array_class, 0)) + body)

    # An object has no shape: only names, and a column of numbers that locates its contents.
    numbers = np.array([0xDD000000, 2, 1, 1, 1, 1], "<u4")
    shape = tagged(5, struct.pack("<ii", len(numbers), 1))
    location = array(13, shape + tagged(1, b"") + tagged(6, numbers.tobytes()))
    names = tagged(1, b"note") + tagged(1, b"MCOS") + tagged(1, kind)
    path = save(PLAIN)
    path.write_bytes(path.read_bytes() + array(17, names + location))
    assert_plain(pc.read_response(path))


def fieldtrip(channels=slice(None), trials=slice(None), **fields):
    values = EPOCHS[trials, channels]
    times = cell([MS / 1000] * len(values))
    labels = cell(CHANNELS[channels])
    return {"trial": cell(values), "time": times, "label": labels, "fsample": 250.0} | fields


def timelock(trial=0, channels=slice(None), **fields):
    average = {"avg": EPOCHS[trial, channels], "time": MS / 1000, "dimord": "chan_time"}
    return average | {"label": cell(CHANNELS[channels])} | fields


@pytest.mark.parametrize("version", ["7", "7.3"])
@pytest.mark.parametrize("channels", [slice(None), slice(1)], ids=["three", "one"])
def test_fieldtrip(mne, save, version, channels):
    def read(variables, **options):
        return pc.read_response(save(variables, version=version), response="Fz", on=0, **options)

    codes = np.c_[[7, 1, 7, 2], [0.3, 0.4, 0.5, 0.6]]
    assert_plain(read({"clean": fieldtrip(channels)}))
    assert_plain(read({"d": fieldtrip(channels, trialinfo=codes)}, condition=7), TRIALS[[0, 2]])
    assert_plain(read({"d": fieldtrip(channels, slice(1))}), TRIALS[:1])
    averages = {"rare": timelock(0, channels), "common": timelock(1, channels)}
    assert_plain(read(averages, condition="common"), TRIALS[[1]])


def test_fieldtrips_header_gives_kinds_and_units(mne, save):
    elec = {"label": cell(["Fz", "Pz"]), "chanpos": np.ones((2, 3)), "unit": "cm"}
    kinds, units = cell(["eeg", "eeg", "eog"]), cell(["uV", "mV", "uV"])
    header = {"label": cell(CHANNELS), "chantype": kinds, "chanunit": units}
    path = save({"data": fieldtrip(elec=elec, hdr=header)})
    data = pc.read_response(path, response="eeg", on=0)
    assert_plain(data, (EPOCHS[:, 0] + 1000 * EPOCHS[:, 1]) / 2)
    assert data.response_unit == "µV"


def eeglab(types=(11, 2, 11, 2), **fields):
    count = len(types)
    kinds = [("type", object), ("latency", object)]
    events = np.array([(x, 6 + n * len(MS)) for n, x in enumerate(types)], kinds)
    return {
        "data": EPOCHS[:count].transpose(1, 2, 0),
        "nbchan": 3,
        "pnts": len(MS),
        "trials": count,
        "srate": 250.0,
        "xmin": MS[0] / 1000,
        "xmax": MS[-1] / 1000,
        "chanlocs": np.array([(x,) for x in CHANNELS], [("labels", object)]),
        "event": events,
        "epoch": np.array([(x,) for x in types], [("eventtype", object)]),
    } | fields


@pytest.mark.parametrize("layout", ["structure", "fields", "two files"])
def test_eeglab(mne, save, layout, tmp_path):
    eeg = eeglab((11.0, 2.0, 11.0, 2.0))
    if layout == "two files":
        eeg["data"].astype("<f4").ravel("F").tofile(tmp_path / "s.fdt")
        eeg["data"] = "s.fdt"
    path = save(eeg if layout == "fields" else {"EEG": eeg}, "s.set")
    data = pc.read_response(path, response="Cz", condition=2, on=0)
    assert_plain(data, EPOCHS[[1, 3], 1])
    assert data.response_unit == "µV"
    with pytest.raises(pc.InputError, match="eeg, eog"):
        pc.read_response(path, response="*", condition=2, on=0)


@pytest.mark.parametrize("version", ["7", "7.3"])
def test_an_average_in_eeglab_keeps_its_times(mne, save, version):
    eeg = eeglab(["tone"], data=EPOCHS[0])
    eeg = {name: x for name, x in eeg.items() if name not in ("event", "epoch")}
    eeg["chanlocs"] = {"labels": cell(CHANNELS)} if version == "7.3" else eeg["chanlocs"]
    assert_plain(pc.read_response(save(eeg, "s.set", version), response="Fz", on=0), TRIALS[:1])


def erplab(**fields):
    places = np.array([(x,) for x in CHANNELS], [("labels", object)])
    return {"bindata": EPOCHS[0], "times": MS, "bindescr": "tones", "chanlocs": places} | fields


def structure_array(*structs):
    return np.array([tuple(x.values()) for x in structs], [(name, object) for name in structs[0]])


UNEVEN = fieldtrip(time=cell([MS / 1000 + 0.004 * n for n in range(4)]))


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"data": EPOCHS}, "no vectors or matrices"),
        ({"data": UNEVEN}, "differ in their times"),
        ({"data": fieldtrip(trials=slice(1), time=cell([MS + 20]))}, "continuous"),
        ({"data": fieldtrip(trial=EPOCHS, time=MS, dimord="rpt_chan_time")}, "ft_checkdata"),
        ({"data": fieldtrip(elec={"label": cell(CHANNELS)})}, "MNE cannot read.*without"),
        ({"freq": {"label": cell(CHANNELS), "dimord": "chan_freq", "freq": MS}}, "neither epochs"),
        (timelock(), "-struct"),
        ({"study": {"first": timelock()}}, "variable of its own"),
        ({"subjects": cell([timelock(), timelock(1)])}, "variable of its own"),
        ({"subjects": structure_array(timelock(), timelock(1))}, "variable of its own"),
        ({"subjects": structure_array(fieldtrip(), fieldtrip())}, "variable of its own"),
        ({"ALLERP": structure_array(erplab(), erplab())}, "variable of its own"),
        ({"mine": eeglab()}, "pop_saveset"),
        (eeglab(data="gone.fdt"), "s.fdt"),
        (eeglab(data=EPOCHS[0], trials=1, xmin=0), "continuous"),
    ],
)
def test_what_cannot_be_read_says_why(mne, save, variables, message):
    with pytest.raises(pc.InputError, match=message) as error:
        pc.read_response(save(variables), response="Fz", on=0)
    assert "corrupt" not in str(error.value)


def test_a_truncated_file_is_called_so(save):
    path = save({"ERP": erplab()})
    assert pc.io.describe(path)["conditions"] == ["tones"]
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(pc.InputError, match="truncated"):
        pc.read_response(path, on=0)


def butter(kind, cutoff, channels="1:3", design="butter"):
    options = f"'Cutoff', {cutoff}, 'Design', '{design}', 'Filter', '{kind}', 'Order',  4"
    return f"EEG  = pop_basicfilter( EEG,  {channels} , {options} ); % GUI: 10-Mar-2018"


@pytest.fixture(params=["ERPLAB", "EEGLAB"])
def with_history(request, save):
    """Reads the second channel of a set with some commands as its history."""

    def read(commands, **options):
        if request.param == "ERPLAB":  # Its history is a matrix of characters.
            path = save({"ERP": erplab(history=np.array(commands))}, "s.erp")
        else:
            request.getfixturevalue("mne")
            path = save(eeglab("aa", history="\n".join(commands)), "s.set")
        data = pc.read_response(path, response="Cz", on=0, **options)
        return data.lowpass, data.highpass

    return read


LOW, HIGH = pc.LowPass(30, "butterworth", 2), pc.HighPass(0.5, "butterworth", 2)


@pytest.mark.parametrize(
    "commands, expected",
    [
        ([butter("bandpass", "[ 0.5 30]")], (LOW, HIGH)),
        ([butter("highpass", 0.5, "1:EEG.nbchan"), butter("lowpass", 30, "2")], (LOW, HIGH)),
        ([butter("bandpass", "[0.1 100]"), butter("bandpass", "[0.5 30]", "[1:2]")], (LOW, HIGH)),
        (["EEG = pop_loadset('filename','s_filt(1).set');", "pop_resample(EEG, 250)"], (None,) * 2),
        (["EEG = pop_clean_rawdata(EEG, 'Highpass','off','BurstCriterion',20);"], (None, None)),
    ],
)
def test_erplabs_butterworth_is_read(with_history, commands, expected):
    assert with_history(commands) == expected


@pytest.mark.parametrize(
    "command, needed",
    [
        ("EEG = pop_eegfiltnew(EEG, 'hicutoff',30);", ["lowpass"]),
        ("EEG = pop_eegfiltnew(EEG, [], 30, 110, 0, [], 1);", ["lowpass"]),
        ("EEG = pop_eegfiltnew(EEG, 'locutoff',0.5,'plotfreqz',1);", ["highpass"]),
        ("EEG = pop_eegfiltnew(EEG, 'locutoff',0.5,'hicutoff',30);", ["lowpass", "highpass"]),
        ("EEG=pop_iirfilt(EEG, 0.5, 30, [], [0]);", ["lowpass", "highpass"]),
        ("EEG = pop_firws(EEG, 'fcutoff', 30, 'ftype', 'lowpass');", ["lowpass"]),
        ("EEG = pop_clean_rawdata(EEG, 'Highpass',[0.25 0.75]);", ["highpass"]),
        ("ERP = pop_smootherp(ERP, 'Points', 11);", ["lowpass"]),
        (butter("lowpass", 30, design="fir"), ["lowpass"]),
        (butter("PMnotch", 60, design="notch"), ["lowpass"]),
        (butter("lowpass", "cutoff"), ["lowpass"]),
        (butter("lowpass", 30, "3"), ["lowpass"]),
        (butter("lowpass", 30, "[1 3]"), ["lowpass"]),
        (butter("bandpass", "[0.5 30]", "1"), ["lowpass", "highpass"]),
        (butter("lowpass", 30) + butter("lowpass", 20), ["lowpass"]),
    ],
)
def test_any_other_filter_must_be_given(with_history, command, needed):
    given = {name: {"lowpass": LOW, "highpass": HIGH}[name] for name in needed}
    for name in needed:
        others = {key: x for key, x in given.items() if key != name}
        with pytest.raises(pc.InputError, match=f"(give|with) {name}="):
            with_history([command], **others)
    assert with_history([command], **given) == (given.get("lowpass"), given.get("highpass"))


def test_a_given_filter_replaces_only_its_own_side(save):
    path = save({"ERP": erplab(history=butter("bandpass", "[0.5 30]"))})
    other = save({"ERP": erplab(isfilt=1)}, "other.mat")
    options = {"response": "Cz", "on": 0}
    data = pc.read_response(path, lowpass=0, **options)
    assert (data.lowpass, data.highpass) == (None, HIGH)
    with pytest.raises(pc.InputError, match=r"other.mat.*isfilt"):
        pc.read_groups([path, other], **options)
    groups = pc.read_groups([path, other], lowpass=20, highpass=0, **options)
    assert {(x.lowpass, x.highpass) for x in groups.values()} == {(pc.LowPass(20), None)}


LOW_CFG = {"lpfilter": "yes", "lpfreq": 30, "lpfiltord": np.empty(0), "hpfilter": "no"}
HIGH_CFG = {"hpfilter": "yes", "hpfreq": 1, "hpfiltord": 2, "hpfiltdir": "onepass"}


@pytest.mark.parametrize(
    "cfg, expected",
    [
        ({"preproc": LOW_CFG, "previous": HIGH_CFG}, (30, "butterworth", 6, 1, "causal", 2)),
        (
            {"previous": cell([{"bpfilter": "yes", "bpfreq": [1, 40]}] * 2)},
            (40, "butterworth", 4, 1, "butterworth", 4),
        ),
    ],
)
def test_fieldtrips_butterworth_is_read(mne, save, cfg, expected):
    cfg = cfg | {"artfctdef": {"muscle": {"bpfilter": "yes", "bpfreq": [110, 120]}}}
    data = pc.read_response(save({"data": timelock(cfg=cfg)}), response="Fz", on=0)
    assert (data.lowpass, data.highpass) == (pc.LowPass(*expected[:3]), pc.HighPass(*expected[3:]))


@pytest.mark.parametrize("version", ["7", "7.3"])
@pytest.mark.parametrize(
    "cfg",
    [
        {"previous": {"lpfilter": "yes", "lpfreq": 30, "lpfilttype": "firws"}},
        {"bsfilter": "yes", "bsfreq": [48, 52]},
        {"boxcar": 0.02},
        {"bpfilter": "yes", "bpfreq": [8, 12]},
        {"previous": cell([{"lpfilter": "yes", "lpfreq": 30}, {"lpfilter": "no"}])},
    ],
)
def test_fieldtrips_other_filters_must_be_given(mne, save, cfg, version):
    path = save({"data": timelock(cfg=cfg)}, version=version)
    with pytest.raises(pc.InputError, match="give lowpass="):
        pc.read_response(path, response="Fz", on=0)
    assert pc.read_response(path, response="Fz", on=0, lowpass=LOW, highpass=0).lowpass == LOW


@pytest.mark.parametrize(
    "name, reader, microvolts",
    [
        ("fieldtrip_epochs.mat", "read_epochs_fieldtrip", 1e6),
        ("fieldtrip_average.mat", "read_evoked_fieldtrip", 1e6),
        ("fieldtrip_average_v73.mat", "read_evoked_fieldtrip", 1),  # It states no unit.
        ("eeglab_epochs.set", "read_epochs_eeglab", 1e6),
    ],
)
def test_real_files_have_mnes_values(shared, mne, name, reader, microvolts):
    path = shared / "data" / "labs" / name
    with mne.use_log_level("error"):
        expected = getattr(mne, reader)(path, None)
    channel = expected.ch_names[-1]
    data = pc.read_response(path, response=channel, condition="*", on=0)
    values = expected.get_data([channel]).reshape(-1, len(expected.times))
    np.testing.assert_allclose(data.response, microvolts * values)
    first = -0.06 if "eeglab" in name else -0.01
    np.testing.assert_allclose(data.time, first + expected.times - expected.times[0], atol=1e-9)
    assert pc.io.describe(path)["trials"] == len(values)
