import json
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import signal

from pcdyn.cli import main
from pcdyn.core.files import claim_folder


@pytest.fixture
def pcdyn_fit(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pcdyn", "fit", *map(str, arguments)])
        monkeypatch.setattr("pcdyn.cli.use_compilation_cache", lambda: None)
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def write(path, header, *columns):
    np.savetxt(path, np.column_stack(columns), delimiter=",", header=header, comments="")
    return path


LOOP = "friction", "loop_delay", "loop_share"
MS = np.arange(400.0)
AGE = np.maximum(MS - 50, 0) / 10
NOISE = np.random.default_rng(0).normal(0, 0.005, 400)
RINGING = 1 - np.exp(-0.6 * AGE) * (np.cos(0.8 * AGE) + 0.75 * np.sin(0.8 * AGE)) + NOISE


def test_milliseconds_are_reported_in_seconds(pcdyn_fit, tmp_path):
    file = write(tmp_path / "cell.csv", "time_ms,response", MS, RINGING)
    status, out, _ = pcdyn_fit(file, "--on", 0.05, "--json")
    result = json.loads(out)
    assert (status, result["verdict"], result["poor_fit"]) == (0, "massive", False)
    for name, truth in {"mass": 1e-4, "friction": 0.012, "damping_ratio": 0.6}.items():
        low, high = result["massive"]["intervals"][name]
        assert result["massive"][name] == pytest.approx(truth, rel=0.05)
        assert low < result["massive"][name] < high
    assert result["massless"].keys() >= {"friction", "delay", "r2", "intervals"}
    assert result["delayed"]["intervals"].keys() == {*LOOP, "delay"} < result["delayed"].keys()


def test_an_epoch_may_start_at_its_onset(pcdyn_fit, tmp_path):
    file = write(tmp_path / "epoch.csv", "time_ms,response", MS[:350], RINGING[50:])
    massive = json.loads(pcdyn_fit(file, "--on", 0, "--readout", "state", "--json")[1])["massive"]
    assert massive["mass"] == pytest.approx(1e-4, rel=0.05)
    assert massive["delay"] < 3e-4


def test_an_open_interval_is_null(pcdyn_fit, tmp_path):
    columns = MS, MS >= 50, 1 - np.exp(-AGE) + NOISE
    file = write(tmp_path / "rc.csv", "time_ms,stimulus,response", *columns)
    result = json.loads(pcdyn_fit(file, "--json", "--out", tmp_path)[1])
    assert result["verdict"] == "massless"
    assert result["massive"]["intervals"]["damping_ratio"][1] is None
    assert json.loads((tmp_path / "results.json").read_text()) == result


def test_the_report_shows_the_fit_and_keeps_text_as_text(pcdyn_fit, tmp_path, browser_page):
    header = r"time_ms,stimulus,response ($\x$)"
    file = write(tmp_path / "<i>cell.csv", header, MS, MS >= 50, RINGING)
    status, out, _ = pcdyn_fit(file, "--out", tmp_path / "out")
    assert status == 0
    assert out.startswith("Verdict: massive.")
    browser_page.goto((tmp_path / "out" / "report.html").as_uri())
    assert browser_page.inner_text("h1") == "The response has mass."
    assert "<i>cell.csv" in browser_page.inner_text("body")
    assert "Slow error neurons" in browser_page.inner_text("body")
    assert "not met" not in browser_page.inner_text("#evidence")
    assert "velocity gain" in browser_page.inner_text("#readout")
    assert browser_page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 2


@pytest.mark.slow
def test_mass_or_delay_comes_with_the_next_stimulus(pcdyn_fit, tmp_path):
    columns = MS, 40 * (MS >= 50), RINGING + 6 * NOISE
    file = write(tmp_path / "cell.csv", "time_ms,stimulus_pA,response", *columns)
    result = json.loads(pcdyn_fit(file, "--json", "--out", tmp_path / "out")[1])
    assert result["verdict"] == "massive-or-delayed"
    table = pd.read_csv(tmp_path / "out" / result["next_stimulus"]["file"])
    np.testing.assert_allclose(table["time (s)"], MS / 1000, atol=1e-9)
    assert table["stimulus (pA)"].agg(["min", "max"]).tolist() == [0, 40]
    assert "The next experiment" in (tmp_path / "out" / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_subjects_are_fitted_over_their_conditions_and_pooled(pcdyn_fit, tmp_path):
    rows = [
        {"who": who, "dose": dose, "time_ms": scale * MS, "stimulus": dose * (MS >= 50)}
        | {"response": dose * (RINGING - NOISE) + np.roll(NOISE, 100 * dose)}
        for who, scale in {"007": 1.0, "S2": 2.0}.items()
        for dose in (1, 2)
    ]
    pd.concat(map(pd.DataFrame, rows)).to_csv(file := tmp_path / "study.csv", index=False)
    status, _, error = pcdyn_fit(file, "--by", "who")
    assert status == 2 and "'dose' changes there" in error and "--condition" in error
    out = pcdyn_fit(file, "--by", "who", "--condition", "dose", "--json", "--out", tmp_path)[1]
    groups, pooled = (json.loads(out)[key] for key in ("groups", "pooled"))
    frictions = {name: group["massive"]["friction"] for name, group in groups.items()}
    assert frictions == pytest.approx({"007": 0.012, "S2": 0.024}, rel=0.03)
    assert (groups["S2"]["trials"], pooled["verdict"]) == (2, "massive")
    assert pooled["damping_ratio"] == pytest.approx(0.6, rel=0.02)
    low, high = pooled["intervals"]["friction"]
    assert low < 0.012 and high > 0.024
    assert "Each group's damping ratio" in (tmp_path / "report.html").read_text("utf-8")


def test_a_filter_is_passed_on(pcdyn_fit, tmp_path):
    smooth = signal.sosfiltfilt(signal.butter(2, 30, fs=1000, output="sos"), RINGING)
    file = write(tmp_path / "cell.csv", "time_ms,stimulus,response", MS, MS >= 50, smooth)
    result = json.loads(pcdyn_fit(file, "--lowpass", 30, "--filter-order", 2, "--json")[1])
    assert result["lowpass"] == {"cutoff": 30, "kind": "butterworth", "order": 2}
    assert result["massive"]["damping_ratio"] == pytest.approx(0.6, rel=0.02)
    assert "need the cutoff" in pcdyn_fit(file, "--filter", "bessel")[2]


def test_ac_coupling_is_a_second_time_scale_until_it_is_stated(pcdyn_fit, tmp_path):
    coupled = signal.lfilter(*signal.butter(1, 0.3, "high", fs=1000), 1 - np.exp(-AGE)) + NOISE
    file = write(tmp_path / "cell.csv", "time_ms,stimulus,response", MS, MS >= 50, coupled)
    out = " ".join(pcdyn_fit(file, "--out", tmp_path)[1].split())
    assert out.startswith("Verdict: massive-or-deeper.")
    assert "It does not show mass" in out
    assert "It does not show mass" in (tmp_path / "report.html").read_text("utf-8")
    stated = "--highpass", 0.3, "--highpass-filter", "causal", "--highpass-order", 1
    result = json.loads(pcdyn_fit(file, *stated, "--json")[1])
    assert result["highpass"] == {"cutoff": 0.3, "kind": "causal", "order": 1}
    assert result["verdict"] == "massless"
    assert "need the cutoff" in pcdyn_fit(file, "--highpass-order", 1)[2]


def test_two_massless_layers_are_told_that_their_fitted_mass_shows_nothing(pcdyn_fit, tmp_path):
    # The first of two layers with a friction of 20 ms, which has two decays.
    layers = signal.lti([20, 1], [400, 60, 1])
    response = np.r_[np.zeros(50), layers.step(T=MS[:350])[1]] + NOISE
    file = write(tmp_path / "two.csv", "time_ms,stimulus,response", MS, MS >= 50, response)
    out = " ".join(pcdyn_fit(file, "--out", tmp_path)[1].split())
    page = (tmp_path / "report.html").read_text("utf-8")
    assert out.startswith("Verdict: massive-or-deeper.")
    assert "--highpass HZ" in out
    for text in out, page:
        assert "means more stages without mass" in text
        assert text.index("no evidence of inertia") < text.index("mass (s²)")


def test_the_next_stimulus_comes_whenever_the_loop_remains(pcdyn_fit, tmp_path):
    two_stages = 1 - (1 + AGE) * np.exp(-AGE) + 3 * NOISE
    file = write(tmp_path / "cell.csv", "time_ms,stimulus,response", MS, MS >= 50, two_stages)
    result = json.loads(pcdyn_fit(file, "--json", "--out", tmp_path)[1])
    assert (result["verdict"], result["loop_remains"]) == ("massive-or-deeper", True)
    assert "but not the delayed loop" in result["reason"]
    assert (tmp_path / result["next_stimulus"]["file"]).exists()


def test_the_report_of_another_command_is_refused_before_any_work(pcdyn_fit, tmp_path):
    page = claim_folder(tmp_path, report_by="reproduce") / "report.html"
    page.write_text("studies")
    status, _, error = pcdyn_fit(tmp_path / "never read.csv", "--out", tmp_path)
    assert (status, page.read_text()) == (2, "studies")
    assert "report of pcdyn reproduce" in error


def test_a_flat_response_is_one_line_and_status_2(pcdyn_fit, tmp_path):
    file = write(tmp_path / "flat.csv", "time_ms,stimulus,response", MS, MS >= 50, 0 * MS)
    status, out, error = pcdyn_fit(file, "--json")
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert "flat" in error


def test_a_real_neurons_sag_is_not_called_mass(pcdyn_fit, shared):
    file = shared / "data" / "responses" / "cclamp_sag.csv"
    result = json.loads(pcdyn_fit(file, "--json")[1])
    assert result["verdict"] == "massive-or-deeper"
    assert result["massive"]["r2"] >= 0.9934
    assert result["massive"]["damping_ratio"] == pytest.approx(1.34, abs=0.01)


def test_bad_input_leaves_no_folder_and_keeps_one_that_was_there(pcdyn_fit, tmp_path):
    (tmp_path / "mine").mkdir()
    for out in "new/deeper", "mine", "mine/new":
        assert pcdyn_fit(tmp_path / "absent.csv", "--out", tmp_path / out)[0] == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["mine"]


@pytest.mark.parametrize(
    ("header", "options", "expected"),
    [
        (
            "time {0} on=1,stim,v",
            [],
            "'time {0} on=1' does not settle the unit of time. "
            "Give --time-unit s or --time-unit ms.",
        ),
        (
            "time_s,off=,v",
            [],
            "--stimulus, or give its times in seconds with --on and --off. "
            "The columns are 1: 'time_s', 2: 'off=', 3: 'v'.",
        ),
        (
            "time_s,stim,v",
            ["--sweep", "sweep=3"],
            "--sweep must be from 0 to 0, or 'all', but got 'sweep=3'.",
        ),
        ("time_s,stim,v", ["--response", "x"], "--response 'x' names none"),
        ("time_s,stim,response", ["--on", 500], "With --on 500, the stimulus never"),
    ],
)
def test_arguments_become_flags_and_the_users_text_stays(
    pcdyn_fit, tmp_path, header, options, expected
):
    file = write(tmp_path / "sweep=2 {}.csv", header, MS, MS >= 50, RINGING)
    error = pcdyn_fit(file, *options)[2]
    assert error.startswith(f"Error: {file}: ")
    assert expected in error
