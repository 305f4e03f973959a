"""Filters run on a long recording, from which an epoch is then cut and decimated."""

import numpy as np
import pytest
from scipy import signal

import pcdyn as pc

RATE = 2000
TIME = np.arange(-20 * RATE, 20 * RATE) / RATE
NOISE = np.random.default_rng(0).normal(size=len(TIME))
MASSLESS, RINGING = [0.01, 1], [4e-4, 0.016, 1]


def respond(lags, leads=(1,), off=0.3):
    ages = np.arange(6000) / RATE
    step = signal.step((leads, lags), T=ages)[1]
    rise, fall = (np.interp(TIME - edge - 0.0235, ages, step, left=0) for edge in (0, off))
    return rise - fall


def butterworth(order, cutoff, band, causal):
    sections = signal.butter(order, cutoff, band, fs=RATE, output="sos")
    return lambda x: (signal.sosfilt if causal else signal.sosfiltfilt)(sections, x)


def epoch(recording, decimation, off=0.3):
    kept = np.arange(round(19.8 * RATE), round(20.6 * RATE), decimation)
    time = TIME[kept]
    return time, (time > -1e-9) & (time < off - 1e-9), recording[kept]


@pytest.mark.parametrize("cutoff", [0.05, 2])
@pytest.mark.parametrize("kind, order", [("causal", 1), ("causal", 4), ("butterworth", 2)])
def test_a_high_pass_agrees_with_scipy_on_the_continuous_recording(kind, order, cutoff):
    recording = np.pad(3 + respond(MASSLESS), 100 * RATE, "edge")
    expected = butterworth(order, cutoff, "high", kind == "causal")(recording - 3)
    kept = slice(119 * RATE, 121 * RATE)
    found = pc.HighPass(cutoff, kind, order).at_rate(RATE)(recording[kept])
    np.testing.assert_allclose(found, expected[kept], atol=2e-4)


@pytest.mark.parametrize("cutoff", [0.1, 12])
def test_the_fir_high_pass_is_mnes(cutoff):
    mne = pytest.importorskip("mne")
    recording = respond(MASSLESS)
    expected = mne.filter.filter_data(recording, RATE, cutoff, None, verbose="error")
    kept = slice(19 * RATE, 21 * RATE)
    found = pc.HighPass(cutoff, "fir").at_rate(RATE)(recording[kept])
    np.testing.assert_allclose(found, expected[kept], atol=2e-4)


def test_a_zero_phase_high_pass_sees_the_response_that_follows_the_epoch():
    recording = butterworth(2, 1, "high", causal=False)(respond([0.1, 1], off=0.5))
    time, stimulus, response = epoch(recording, 8, off=0.5)
    fit = pc.compare(time, stimulus, response, highpass=pc.HighPass(1, "butterworth", 2)).massless
    assert fit.friction == pytest.approx(0.1, rel=2e-3)
    np.testing.assert_allclose(fit.predict(time, stimulus), response, atol=1e-3)


@pytest.mark.parametrize(
    "band, cutoff, order, causal",
    [("low", 30, 4, True), ("low", 30, 8, True), ("low", 30, 4, False), ("high", 3, 4, True)],
)
def test_a_cutoff_of_unknown_kind_gives_no_mass_from_its_own_ringing(band, cutoff, order, causal):
    recording = butterworth(order, cutoff, band, causal)(respond([0.003, 1]) + 0.01 * NOISE)
    stated = (pc.LowPass if band == "low" else pc.HighPass)(cutoff, "unknown")
    result = pc.compare(*epoch(recording, 8), **{stated.band: stated})
    assert result.verdict in ("undecided", "massless")
    assert "both for causal and for zero-phase" in result.notes[-1]
    if order == 4:
        low, high = result.massless.intervals["friction"]
        assert low < 0.003 < high


@pytest.mark.parametrize("causal", [True, False])
def test_ringing_well_below_a_cutoff_of_unknown_kind_is_found(causal):
    recording = butterworth(4, 40, "low", causal)(respond(RINGING) + 0.01 * NOISE)
    result = pc.compare(*epoch(recording, 8), lowpass=pc.LowPass(40, "unknown"))
    assert result.verdict == "massive"
    assert result.massive.damping_ratio == pytest.approx(0.4, rel=0.01)


@pytest.mark.parametrize("cutoff, kind", [(40, "butterworth"), (60, "causal"), (100, "causal")])
@pytest.mark.parametrize("lags, leads", [(MASSLESS, [1]), ([0.03, 1], [0.06, 1])])
def test_decimating_to_100_hz_after_the_filter_does_not_bias_the_fit(cutoff, kind, lags, leads):
    recording = butterworth(4, cutoff, "low", kind == "causal")(respond(lags, leads) + 1e-3 * NOISE)
    result = pc.compare(*epoch(recording, 20), lowpass=pc.LowPass(cutoff, kind))
    assert result.verdict in ("undecided", "massless")
    assert result.massless.friction == pytest.approx(lags[0], rel=0.005)


def test_a_filter_that_ran_at_the_rate_of_the_samples_is_as_exact():
    time, stimulus, response = epoch(respond(MASSLESS), 20)
    response = signal.sosfilt(signal.butter(4, 30, fs=100, output="sos"), response)
    result = pc.compare(time, stimulus, response, lowpass=pc.LowPass(30, "causal"), readout="state")
    assert result.massless.friction == pytest.approx(0.01, rel=1e-4)


def test_a_filter_also_runs_between_an_early_onset_and_the_first_sample():
    recording = butterworth(1, 2, "high", causal=True)(respond([0.1, 1], off=5))
    kept = np.arange(20 * RATE + 203, 21 * RATE, 8)
    time = np.r_[-0.004, 0, TIME[kept]]
    response = np.r_[0, 0, recording[kept]]
    stated = pc.HighPass(2, "causal", 1)
    fit = pc.compare(time, time >= 0, response, highpass=stated, readout="state").massless
    assert (fit.friction, fit.delay) == pytest.approx((0.1, 0.0235), abs=1e-3)


def test_the_next_stimulus_is_designed_through_the_filters():
    recording = respond(RINGING) + 0.3 * NOISE
    recording = butterworth(2, 1, "high", False)(butterworth(4, 40, "low", True)(recording))
    filters = {"lowpass": pc.LowPass(40, "causal"), "highpass": pc.HighPass(1, "butterworth", 2)}
    proposal = pc.separating_stimulus(pc.compare(*epoch(recording, 4), **filters))
    assert proposal.deviance["massive"] > 3 * proposal.present["massive"]
