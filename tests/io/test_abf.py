import json
import shutil
import struct
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

from pcdyn.cli import app
from pcdyn.core.errors import InputError
from pcdyn.io import HighPass, describe, read_evoked, read_response

SAMPLES, HOLD = 128, 2  # 1/64 of a sweep comes before its epochs.


def epoch(level, duration, shape=1, level_step=0, duration_step=0, period=0, width=0):
    return shape, level, level_step, duration, duration_step, period, width


def output(*epochs, **fields):
    usual = {"unit": b"pA", "holding": 0, "on": 1, "keeps": 0, "listed": None, "stored": None}
    return usual | {"epochs": epochs, "post_train": None} | fields


def wave(*parts, rest=0.0):
    """A sweep's command, from pairs of a level and a duration."""
    levels, durations = zip(*parts, strict=True)
    return np.r_[np.repeat(levels, durations), np.full(SAMPLES - sum(durations), rest)]


STEP = epoch(-50, 20)
OFF = output(epoch(9, 9), on=0, unit=b"mV")


def write(path, version, outputs, sweeps=3, data=None, lengths=(), extra=(), **protocol):
    """A file in mV at 1 kHz, laid out as in Axon's abfheadr.h or ProtocolStructs.h."""
    data = np.arange(sweeps * SAMPLES) if data is None else data
    lengths = lengths or [SAMPLES] * sweeps
    protocol = {"mode": 5, "interval": 1000, "planned": sweeps, "alternates": 0} | protocol
    header = bytearray(20 * 512)

    def put(form, offset, *values):
        struct.pack_into("<" + form, header, offset, *values)

    for n, length in enumerate(lengths):
        put("ii", 12 * 512 + 8 * n, 0, length)
    for n, out in enumerate(outputs):
        out["source"], out["file"] = 1, (0, 0)
        if (stored := out["stored"]) is not None:
            out["source"], out["file"] = 2, ((14 + 2 * n) * bool(len(stored)), len(stored))
            put(f"{np.size(stored)}h", (14 + 2 * n) * 512, *np.ravel(stored))
    (fill_abf1 if version < 2 else fill_abf2)(
        put, version, outputs, sweeps, data.size, len(lengths), **protocol
    )
    for field in extra:
        put(*field)
    path.write_bytes(header + data.astype("<i2").tobytes())
    return path


def fill_abf1(put, version, outputs, sweeps, size, synchs, mode, interval, planned, alternates):
    put("4sfhihi", 0, b"ABF ", 1.83 if version == 1 else version, mode, size, 0, sweeps)
    put("i", 40, 20)
    put("ii", 92, 12, synchs)
    put("hf", 120, 1, interval)
    put("i", 146, planned)
    put("ffii", 244, 32768, 8, 32768, 32768)
    put("10s", 442, b"IN 0")
    put("8s", 602, b"mV")
    put("h", 5876, alternates)
    for gain in (730, 922, 1050):
        put("f", gain, 1)
    for n, out in enumerate(outputs):
        put("10s", 1306 + 10 * n, b"Cmd %d" % n)
        put("8s", 1346 + 8 * n, out["unit"])
        for at, value in {1378: 1024, 1394: out["holding"], 2074: 2, 2090: -4}.items():
            put("f", at + 4 * n, value)
        for at, value in zip((2048, 2056), out["file"], strict=True):
            put("i", at + 4 * n, value)
        for at, key in {2296: "on", 2300: "source", 2304: "keeps"}.items():
            put("h", at + 2 * n, out[key])
        for e, values in enumerate(out["epochs"], 10 * n):
            places = (2308, 2348, 2428, 2508, 2588, 2136, 2216)
            for form, at, value in zip("hffiiii", places, values, strict=True):
                put(form, at + e * struct.calcsize(form), value)
        if out["post_train"] is not None:
            put("h", 3260 + 2 * n, 1)
            put("f", 3304 + 4 * n, 5)
            put("f", 3312 + 4 * n, out["post_train"])
        if out["listed"]:
            parameter, values, repeats = out["listed"]
            for at, value in {3360: 1, 3368: parameter, 4400: repeats}.items():
                put("h", at + 2 * n, value)
            put("256s", 3376 + 256 * n, values)


def fill_abf2(put, version, outputs, sweeps, size, synchs, mode, interval, planned, alternates):
    strings, epochs, lists = [b"IN 0", b"mV"], 0, 0

    def index(text):
        strings.append(text)
        return len(strings)

    put("4s4BIII", 0, b"ABF2", 0, 0, round(10 * version) % 10, 2, 512, sweeps, 20200101)
    put("hf", 512, mode, interval)
    put("i", 512 + 30, planned)
    put("ffii", 512 + 110, 32768, 8, 32768, 32768)
    put("h", 512 + 182, alternates)
    for gain in (28, 40, 48):
        put("f", 1024 + gain, 1)
    put("ii", 1024 + 74, 1, 2)
    for n, out in enumerate(outputs):
        at, texts = 3 * 512 + 256 * n, (index(b"Cmd %d" % n), index(out["unit"]))
        put("hh5f4i", at, n, 0, 0, 1024, out["holding"], 2, -4, *texts, *out["file"])
        put("3h", at + 40, out["on"], out["source"], out["keeps"])
        if out["post_train"] is not None:
            put("h", at + 60, 1)
            put("ff", at + 82, 5, out["post_train"])
        for e, values in enumerate(out["epochs"]):
            put("3h2f4i", 5 * 512 + 48 * epochs, e, n, *values)
            epochs += 1
        if out["listed"]:
            parameter, values, repeats = out["listed"]
            put("4hi", 7 * 512 + 64 * lists, n, 0, parameter, repeats, index(values))
            lists += 1
    text = b"SSCH".ljust(44, b"\0") + b"\0".join(strings) + b"\0"
    put(f"{len(text)}s", 8 * 512, text)
    sections = {76: (1, 512, 1), 92: (2, 128, 1), 108: (3, 256, len(outputs)), 124: (10, 32, 10)}
    sections |= {156: (5, 48, epochs), 172: (7, 64, lists), 220: (8, len(text), 1)}
    sections |= {236: (20, 2, size), 316: (12, 8, synchs)}
    for at, section in sections.items():
        put("IIq", at, *section)


@pytest.fixture(params=[1, 2])
def abf(request, tmp_path):
    return partial(write, tmp_path / "cell.abf", request.param)


def test_sweeps_with_their_stored_stimulus(abf):
    found = read_response(abf([output(STEP)]))
    np.testing.assert_array_equal(found.response, np.arange(384).reshape(3, 128))
    np.testing.assert_array_equal(found.stimulus, wave((0, HOLD), (-50, 20)))
    np.testing.assert_allclose(found.time, np.arange(128) / 1000)
    assert (found.stimulus_unit, found.response_unit, found.sweep_numbers) == ("pA", "mV", None)

    path = abf([output(epoch(-50, 20, level_step=10))])
    for options in {}, {"on": 0.002}, {"sweep_number": 1}:
        with pytest.raises(InputError, match="sweep="):
            read_response(path, **options)
    np.testing.assert_array_equal(read_response(path, sweep=1).stimulus, wave((0, HOLD), (-40, 20)))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="truncated"):
        read_response(path)


def steps(*levels):
    return [wave((0, HOLD), (level, 20)) for level in levels]


def train(period, width):
    return wave((0, HOLD), *[(7, width), (0, period - width)] * (24 // period))


TRAIN = epoch(7, 24, shape=3, period=8, width=2)
COMMANDS = {
    "a flat sweep": (output(epoch(-5, 20, level_step=5)), steps(-5, 0, 5)),
    "listed levels": (output(STEP, listed=(21, b"25, -1.5, 600,", 0)), steps(25, -1.5, 600)),
    "a list that ends": (output(STEP, listed=(21, b"1,2", 0)), steps(1, 2, 2)),
    "a list that repeats": (output(STEP, listed=(21, b"1,2", 1)), steps(1, 2, 1)),
    "a list among 50 epochs": (output(STEP, listed=(61, b"1,2,3", 0)), steps(1, 2, 3)),
    "a list of intervals": (output(STEP, listed=(7, b"1,2,3", 0)), steps(-50)),
    "a list of digital patterns": (output(STEP, listed=(11, b"1*,01", 0)), steps(-50)),
    "listed durations": (
        output(STEP, epoch(4, 3), listed=(31, b"5,0,30", 0)),
        [wave((0, HOLD), (-50, n), (4, 3)) for n in (5, 0, 30)],
    ),
    "a train": (output(TRAIN), [train(8, 2)]),
    "listed periods": (output(TRAIN, listed=(41, b"4,6,12", 0)), [train(n, 2) for n in (4, 6, 12)]),
    "listed widths": (output(TRAIN, listed=(51, b"1,3,5", 0)), [train(8, n) for n in (1, 3, 5)]),
    "a holding level": (
        output(epoch(1, 9, shape=0), epoch(-60, 5, duration_step=2), holding=-70),
        [wave((-70, HOLD), (-60, n), rest=-70) for n in (5, 7, 9)],
    ),
    "a ramp that goes on": (
        output(epoch(2, 3, shape=2, level_step=2), keeps=1),
        [wave((n, HOLD + 1), (n + 1, 1), rest=n + 2) for n in (0, 2, 4)],
    ),
    "after conditioning": (
        output(STEP, post_train=3, listed=(6, b"4,5,6", 0)),
        [wave((n, HOLD), (-50, 20)) for n in (4, 5, 6)],
    ),
    # The converter's step is 1024 × 8 / 32768, and its calibration is 2 × code − 4.
    "a stimulus file": (
        output(STEP, stored=[range(128), range(128, 256)]),
        [np.arange(n, n + 128) / 2 - 1 for n in (0, 128, 128)],
    ),
}


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("before", [[], [OFF], [output(epoch(0, 9), unit=b"mV")]])
def test_the_command_of_whichever_output_changes(abf, name, before):
    active, expected = COMMANDS[name]
    found = read_response(abf([*before, active]), sweep="all")
    np.testing.assert_array_equal(np.atleast_2d(found.stimulus), expected)
    assert found.stimulus_unit == "pA"


def test_pclamp_11_numbers_its_user_lists_for_50_epochs(tmp_path):
    path = write(tmp_path / "cell.abf", 2.9, [output(STEP, listed=(21, b"1,10,11", 0))])
    np.testing.assert_array_equal(read_response(path).stimulus, steps(-50)[0])


def test_two_outputs_need_a_choice(abf):
    path = abf([output(STEP), output(epoch(3, 20), unit=b"\xb5m")], alternates=1)
    with pytest.raises(InputError, match=r"stimulus=.*Cmd 1 \(output, µm\)"):
        read_response(path, sweep=0)
    with pytest.raises(InputError, match="different stimuli"):
        read_response(path, on=0.01)
    for name, levels in ("cmd 0", (-50, 0, -50)), ("cmd 1", (0, 3, 0)):
        found = read_response(path, stimulus=name, sweep="all")
        np.testing.assert_array_equal(found.stimulus, steps(*levels))


@pytest.mark.parametrize(
    ("active", "protocol", "cause"),
    [
        (output(STEP, stored=[]), {}, "keeps no copy"),
        (output(STEP, listed=(21, b"1,two", 0)), {}, "list reads '1,two'"),
        (output(STEP, listed=(900, b"1,2", 0)), {}, "unknown parameter"),
        (output(epoch(1, 200)), {}, "longer than a sweep"),
        (output(epoch(1, 20, shape=6)), {}, "unknown shape"),
        (output(epoch(1, 20, shape=3, period=8, width=2)), {}, "whole number of periods"),
        (output(epoch(1, 20, shape=3, period=4, width=5)), {}, "wider than"),
        (output(STEP), {"planned": 2}, "more sweeps than its protocol"),
        (output(STEP), {"mode": 3}, "no stimulus"),
        (OFF, {}, "no stimulus"),
    ],
)
def test_an_uncertain_command_is_refused(abf, active, protocol, cause):
    path = abf([active], **protocol)
    with pytest.raises(InputError, match=f"{cause}.*on="):
        read_response(path, sweep=0)
    assert read_response(path, sweep=0, on=0.002, off=0.022).stimulus.sum() == 20
    assert cause in describe(path)["needs"]


def test_what_only_abf1_has(tmp_path):
    with pytest.raises(InputError, match="rate changes"):
        read_response(write(tmp_path / "a.abf", 1, [output(STEP)], extra=[("f", 126, 5000)]))
    with pytest.raises(InputError, match=r"older.*on="):
        read_response(write(tmp_path / "a.abf", 1.5, [output(STEP)]))


def test_the_rate_is_exact(abf):
    found = read_response(abf([output(STEP)], interval=2480))
    np.testing.assert_allclose(found.time, 0.00248 * np.arange(128), rtol=1e-12)


def test_sweeps_of_different_lengths(abf):
    found = read_response(abf([], mode=1, lengths=[100, 200, 84]), sweep=1, on=0.01)
    np.testing.assert_array_equal(found.response, [np.arange(100, 300)])


def test_a_family_with_a_flat_sweep_is_fitted(tmp_path):
    time = np.arange(SAMPLES)
    rise, fall = (1 - np.exp(-np.maximum(time - edge, 0) / 8) for edge in (HOLD, HOLD + 60))
    data = np.outer([-3000, 0, 3000], rise - fall) + np.random.default_rng(0).normal(0, 5, (3, 128))
    path = write(tmp_path / "cell.abf", 2, [output(epoch(-5, 60, level_step=5))], data=data)
    command = ["fit", str(path), "--sweep", "all", "--readout", "state", "--json"]
    found = json.loads(CliRunner().invoke(app, command).stdout)
    assert found["massless"]["friction"] == pytest.approx(0.008, rel=0.01)
    assert (found["trials"], found["sweep_numbers"]) == (3, None)


@pytest.mark.parametrize(
    ("name", "response", "command", "monitor", "tolerance"),
    [
        ("2020_03_02_0000", 1, None, 2, 12),
        ("18425108", 2, None, 1, 0.1),
        ("18425108_abf1", 2, None, 1, 0.1),
        ("2015_09_10_0001", 1, "Cmd 0", 2, 0.3),
        ("2015_09_10_0001", 1, "piezo", 3, 0.7),
    ],
)
def test_real_commands_match_their_recording(shared, name, response, command, monitor, tolerance):
    path = shared / "data" / "abf" / f"{name}.abf"
    rebuilt, recorded = (
        read_response(path, response=response, stimulus=source, sweep="all").stimulus
        for source in (command, monitor)
    )
    # The recorded command is filtered, so it lags at each edge.
    assert np.percentile(abs(rebuilt - recorded), 90, axis=-1).max() < tolerance
    assert np.ptp(rebuilt) == pytest.approx(np.ptp(recorded), rel=0.07)


def test_real_pulse_trains_in_both_versions(shared):
    for name in "18425108", "18425108_abf1":
        found = read_response(shared / "data" / "abf" / f"{name}.abf", response=2)
        pulses = 25_000 + np.add.outer(250 * np.arange(20), np.arange(50))
        np.testing.assert_array_equal(np.flatnonzero(found.stimulus == 2.5), pulses.ravel())


def test_a_real_stimulus_file_is_not_needed_beside_the_recording(shared, tmp_path):
    folder = shared / "data" / "abf"
    found = read_response(shutil.copy(folder / "171116sh_0015.abf", tmp_path))
    (source,) = read_response(folder / "sine sweep magnitude 20.abf", on=1).response
    source[:1562] = source[-1562:] = 0
    np.testing.assert_allclose(found.stimulus, 0.25 * source - 70, atol=0.013)
    assert found.response[:, -1400:].std(1).max() < 0.1 * found.response[:, -3000:-1600].std()


def test_a_real_flat_sweep_and_a_real_rate(shared):
    ramps = read_response(shared / "data" / "abf" / "17o05027_ic_ramp.abf", sweep="all")
    assert np.ptp(ramps.stimulus, axis=1).tolist() == [0, 10]
    slow = read_response(shared / "data" / "abf" / "File_axon_7.abf", on=1)
    assert 1 / slow.time[1] == pytest.approx(403.2258, abs=1e-4)


def test_abf2_matches_its_export(shared):
    folder = shared / "data" / "responses"
    abf, csv = (read_response(folder / f"cclamp_sag.{kind}", sweep=0) for kind in ("abf", "csv"))
    samples = np.rint(csv.time * 20_000).astype(int)
    np.testing.assert_allclose(abf.response[:, samples], csv.response, atol=1e-3)
    np.testing.assert_array_equal(abf.stimulus[samples], csv.stimulus)


def test_readers_load_no_jax_and_change_no_numpy_setting(tmp_path):
    write(tmp_path / "cell.abf", 1, [output(STEP)], sweeps=1)
    program = (
        "import sys, numpy, pcdyn; before = numpy.get_printoptions(); pcdyn.read_events; "
        "pcdyn.read_response(sys.argv[1]); "
        "assert 'jax' not in sys.modules and numpy.get_printoptions() == before"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "cell.abf"], check=True)


def test_a_channels_unit_keeps_its_micro(abf):
    path = abf([output(STEP)])
    path.write_bytes(path.read_bytes().replace(b"mV\0", b"\xb5V\0"))
    assert read_response(path).response_unit == "µV"
    (name,) = describe(path)["channels"]
    assert read_response(path, response=name.replace("µ", "u")).response_unit == "µV"


@pytest.mark.parametrize("version, cutoff_at, type_at", [(1, 1242, 2004), (2, 1084, 1089)])
def test_a_conditioners_high_pass_is_read_where_it_was_on(tmp_path, version, cutoff_at, type_at):
    expected = [None, HighPass(0.5, "unknown"), HighPass(0.5, "causal", 1)]
    for code, highpass in enumerate(expected):
        extra = [("f", cutoff_at, 0.5), ("b", type_at, code)]
        path = write(tmp_path / "cell.abf", version, [output(STEP)], extra=extra)
        assert read_response(path).highpass == highpass


def test_evoked_sweeps_are_conditions_and_the_holding_level_is_no_onset(tmp_path):
    command = output(epoch(-50, 20, level_step=10), holding=-70)
    data = read_evoked(write(tmp_path / "cell.abf", 2, [command], sweeps=2))["cell.abf"]
    assert list(data.conditions) == ["stimulus 1", "stimulus 2"]
    np.testing.assert_allclose(data.changes["stimulus 1"], [[0.002, 0.022], [20, -20]])
    np.testing.assert_allclose(data.changes["stimulus 2"], [[0.002, 0.022], [30, -30]])
