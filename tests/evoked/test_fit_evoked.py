"""Whole analyses of responses that SciPy made. The tests are long, to share compiled code."""

import json
import pickle
import sys

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import signal

import pcdyn as pc
from pcdyn.cli import main
from pcdyn.evoked.averages import with_conditions
from pcdyn.evoked.describe import describe

TIME = np.arange(-20, 100) / 200
FINE = np.arange(-200, 1000) / 2000


def gaussian(time, at, width):
    return np.exp(-(((time - at) / width) ** 2) / 2)


def ringing(precision=1.0):
    """The error and the state of one layer with a mass of 5e-4 and a friction of 0.01."""
    drive = gaussian(FINE, 0.06, 0.015)
    _, state, _ = signal.lsim(([precision], [5e-4, 0.01, precision]), drive, FINE - FINE[0])
    return np.array([precision * (drive - state), state])[:, ::10]


@pytest.mark.slow
def test_the_command_finds_the_mass_and_the_precision(tmp_path, monkeypatch, capsys, browser_page):
    random = np.random.default_rng(0)
    names = ["standard", r"<b>$\odd$"]

    def rows(subject, scale=1.0, length=None):
        for name, precision in zip(names, (1.0, 1.6), strict=True):
            response = [3.0, -1.0] @ ringing(precision) + random.normal(0, 0.1, len(TIME))
            columns = {"subject": subject, "sound": name, "time (ms)": 1000 * TIME}
            yield pd.DataFrame(columns | {"response (µV)": scale * response})[:length]

    table = [*rows("<i>S1"), *rows("S2"), *rows("flat", 0), *rows("short", length=25)]
    pd.concat([*table, *rows("loud", 40)]).to_csv(tmp_path / "study.csv", index=False)
    options = ["--by", "subject", "--condition", "sound", "--json"]
    options += ["--layers", 1, "--starts", 3, "--jobs", 1]
    arguments = [tmp_path / "study.csv", *options, "--out", tmp_path / "out"]
    monkeypatch.setattr(sys, "argv", ["pcdyn", "evoked", *map(str, arguments)])
    monkeypatch.setattr("pcdyn.cli.use_compilation_cache", lambda: None)
    with pytest.raises(SystemExit, match="0"):
        main()

    result = json.loads(capsys.readouterr().out)
    assert result == json.loads((tmp_path / "out" / "results.json").read_text())
    assert list(result["groups"]) == ["<i>S1", "S2"]
    assert list(result["left_out"]) == ["flat", "short", "loud"]
    for own in result["grand_mean"], *result["groups"].values():
        assert list(own["models"]) == ["massless", "massive", "delayed", "bumps"]
        assert list(own["differs"]) == ["nothing", "input", "precision", "friction"]
        assert own["best"] == "massive"
        assert max(own["differs"], key=own["differs"].get) == "precision"
        ratio = own["ratios"]["precision"][names[1]]
        assert 1.4 < ratio["low"] < ratio["estimate"] < ratio["high"] < 1.8
    massive = result["grand_mean"]["models"]["massive"]
    assert massive["r2"] > 0.98
    for path, truth in {"inputs.latency": 0.06, "inputs.width": 0.015, "u1.mass": 5e-4}.items():
        assert massive["intervals"][path][0] < 1.02 * truth < 1.04 * massive["intervals"][path][1]
    for question, truth in ("models", "massive"), ("differs", "precision"):
        chances = result["pooled"][question]
        assert (max(chances, key=chances.get), sum(chances.values())) == (truth, pytest.approx(1))
    # Two subjects cannot decide for a population. The true model has less noise than the data.
    assert result["answer"].startswith("The data do not decide")
    assert result["held_out"]["models"]["massive"] > result["held_out"]["baseline"] > 0.9

    page = browser_page
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "out" / "report.html").as_uri())
    assert page.locator("h1").inner_text() == result["answer"]
    text = page.locator("body").inner_text()
    assert all(x in text for x in (*names, "loud is left out", "(the training average)"))
    assert page.locator("#model-evidence a").all_inner_texts() == ["<i>S1", "S2"]
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 5
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_bumps_win_in_many_filtered_channels_and_the_answer_says_so(compilations):
    random = np.random.default_rng(0)
    step = pc.Step(on=0.0, off=0.25)

    def bump(latency, width):
        return gaussian(TIME, latency, width) + 0.5 * gaussian(TIME, 0.25 + latency, width)

    weights = random.normal(size=(2, 10))
    clean = np.c_[bump(0.05, 0.012), bump(0.2, 0.02)] @ weights
    noisy = clean.T + random.normal(0, 0.1, (2, *clean.T.shape))
    trials = pc.LowPass(40).at_rate(200)(noisy).swapaxes(1, 2)
    data = pc.EvokedResponse(TIME, trials, stimulus=step, lowpass=40)
    own = pc.Hierarchy(v1=pc.Massless(0.03, error_time=0.01))
    late = {"inputs.latency": dist.Uniform(0.04, 0.25)}
    result = pc.fit_evoked(
        data, layers=1, starts=2, models={"mine": own}, priors=late, held_out=False
    )

    result = pickle.loads(pickle.dumps(result))  # As the fits come from a worker.
    assert result.headline == "The data do not support any of the hierarchies."
    assert result.differs is None
    bumps = result.grand_mean.models["bumps"]
    assert bumps.fit["bumps.latency"] == pytest.approx([0.05, 0.2], abs=0.002)
    assert bumps.fit["bumps.offset_size"] == pytest.approx(0.5, abs=0.05)
    assert abs(bumps.predictions["response"] - clean).max() < 0.15

    # The layers that the report draws are those that were fitted, and by another method.
    mine = result.grand_mean.models["mine"]
    assert 0.04 < mine.fit["inputs.latency"] < 0.25
    run = mine.simulate("response")
    terms = pc.LowPass(40).at_rate(200)(np.stack([run["v1.error"], run["v1.state"]]))
    drawn = np.c_[terms.T, np.ones(len(TIME))] @ mine.fit.readout_weights["response"].to_numpy()
    fitted = mine.predictions["response"]
    assert (drawn @ mine.modes.T)[:-10] == pytest.approx(fitted[:-10], abs=0.01 * abs(fitted).max())
    assert result.to_dict()["models"]["mine"]["intervals"].keys() >= {"v1.error_time"}

    another_subject = with_conditions(mine.data, {"response": trials[0]})
    compilations.clear()
    assert describe(another_subject, mine.candidate, (), starts=1).has_evidence
    assert not compilations
