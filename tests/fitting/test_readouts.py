"""Readouts, against closed forms, NumPy's least squares and SciPy's filters."""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, signal

import pcdyn as pc

RATE = 250
TS = np.arange(-25, 200) / RATE
STEP = pc.Step(on=0.002)
GUESS = pc.Hierarchy(u1=pc.Massive(1.5e-3, 0.04))
FREE = ["*.mass", "*.friction"]
BOTH = ["u1.state", "u1.velocity"]
TRUTH = 1e-3, 0.025


def motion(ts, mass=TRUTH[0], friction=TRUTH[1], on=0.002):
    """The state and the velocity of one underdamped layer after a step, as columns."""
    age = np.maximum(ts - on, 0)
    decay = friction / (2 * mass)
    frequency = np.sqrt(1 / mass - decay**2)
    envelope = np.exp(-decay * age)
    swing = np.cos(frequency * age) + decay / frequency * np.sin(frequency * age)
    return np.c_[1 - envelope * swing, envelope * np.sin(frequency * age) / (mass * frequency)]


def fit_eeg(data, readout=None, ts=TS, **options):
    readout = {"eeg": readout or pc.Readout(BOTH)}
    return pc.fit(GUESS, STEP, ts, {"eeg": data}, readout=readout, **{"free": FREE} | options)


def found(fit):
    return fit["u1.mass"], fit["u1.friction"]


@settings(max_examples=10)
@given(channels=st.integers(1, 9), unit=st.sampled_from([1e-12, 1.0, 1e6]), seed=st.integers(0, 99))
def test_clean_channels_in_any_unit_give_back_their_weights(channels, unit, seed):
    random = np.random.default_rng(seed)
    weights = unit * random.normal(size=(2, channels)) * [[1], [0.02]]
    baselines = unit * random.normal(size=channels)
    data = motion(TS) @ weights + baselines
    fit = fit_eeg(data)
    assert fit.converged
    assert_allclose(found(fit), TRUTH, rtol=1e-6)
    table = fit.readout_weights["eeg"]
    assert list(table.index) == [*BOTH, "baseline"]
    assert_allclose(table / unit, np.vstack([weights, baselines]) / unit, atol=1e-5)
    assert_allclose(fit.predictions[0]["eeg"] / unit, data / unit, atol=1e-5)


def test_noisy_channels_give_the_joint_least_squares_fit_and_its_covariance():
    random = np.random.default_rng(0)
    weights = random.normal(size=(3, 4)) * [[1], [0.02], [1]]

    def predicted(_, mass, friction, *weights):
        terms = np.c_[motion(TS, mass, friction), np.ones(len(TS))]
        return (terms @ np.reshape(weights, (3, 4))).ravel()

    start = [*TRUTH, *weights.ravel()]
    data = random.normal(predicted(0, *start), 0.05)
    expected, covariance = optimize.curve_fit(predicted, 0, data, start)
    fit = fit_eeg(data.reshape(-1, 4))
    errors = np.sqrt(np.diag(covariance))[:2]
    assert (abs(found(fit) - expected[:2]) < 0.02 * errors).all()
    assert_allclose(np.sqrt(np.diag(fit.covariance)), errors, rtol=0.25)
    assert_allclose(fit.residuals[0]["eeg"].ravel(), data - predicted(0, *expected), atol=1e-3)


def test_copies_of_a_channel_do_not_count_as_more_evidence():
    data = np.random.default_rng(0).normal(motion(TS)[:, 0], 0.05)
    alone = fit_eeg(data).intervals["u1.mass"]
    copied = fit_eeg(np.outer(data, [1, 1, -0.5, 2])).intervals["u1.mass"]
    assert copied == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize(
    "stated, band, passes",
    [
        ({"lowpass": 12}, "lowpass", signal.sosfiltfilt),
        ({"lowpass": pc.LowPass(12, "causal")}, "lowpass", signal.sosfilt),
        ({"highpass": pc.HighPass(2, "causal")}, "highpass", signal.sosfilt),
        ({"highpass": 2}, "highpass", signal.sosfilt),
        ({"highpass": 2}, "highpass", signal.sosfiltfilt),
    ],
)
def test_a_filter_of_the_continuous_recording_is_undone(stated, band, passes):
    long = np.arange(-2000, 2000) / RATE
    sections = signal.butter(4, 12 if band == "lowpass" else 2, band, fs=RATE, output="sos")
    data = passes(sections, motion(long) @ [1, 0.02])[1975:2200]
    fit = fit_eeg(data, pc.Readout(BOTH, **stated))
    assert_allclose(found(fit), TRUTH, rtol=2e-3)
    assert fit_eeg(data)["u1.friction"] != pytest.approx(TRUTH[1], rel=0.02)
    if stated == {"highpass": 2}:
        kind = "causal" if passes is signal.sosfilt else "zero-phase"
        assert f"fits best as a {kind} Butterworth of order 4" in " ".join(str(fit).split())


def test_a_filter_remembers_the_run_before_the_first_sample():
    sections = signal.butter(4, 12, fs=RATE, output="sos")
    data = signal.sosfilt(sections, motion(TS)[:, 0])
    fit = fit_eeg(data[45:], pc.Readout("u1.state", lowpass=pc.LowPass(12, "causal")), TS[45:])
    assert_allclose(found(fit), TRUTH, rtol=1e-4)


def test_trials_gaps_and_conditions_share_one_readout_and_predict_new_inputs():
    weights = np.array([[1.0, -2.0], [0.03, 0.01]])
    trials = np.stack([motion(TS) @ weights + shift for shift in (0.9, 1.1)])
    trials[:, 30:40, 1] = np.nan
    later = motion(TS[:150], friction=0.04, on=0.102) @ weights + 1
    fit = pc.fit(
        GUESS,
        [STEP, pc.Step(on=0.102)],
        [TS, TS[:150]],
        [{"eeg": trials}, {"eeg": later}],
        readout=pc.Readout(BOTH),
        free="u1.mass",
        separate="u1.friction",
    )
    assert_allclose(fit["u1.friction"], [0.025, 0.04], rtol=1e-3)
    assert fit.residuals[0]["eeg"].shape == trials.shape

    ts = np.linspace(0, 0.5, 37)
    expected = 3 * motion(ts, friction=0.04, on=0.05) @ weights + 1
    new = pc.Step(on=0.05, amplitude=3.0)
    assert_allclose(fit.predict(new, ts, condition=1)["eeg"], expected, atol=0.01)
    with pytest.raises(pc.InputError, match=r"u1\.friction differs between conditions"):
        fit.predict(new, ts)


def test_a_prediction_takes_a_fitted_onset_unless_it_is_given_another():
    fit = fit_eeg(motion(TS, on=0.011) @ [1, 0.02], free=[*FREE, "inputs.on"], readout=None)
    for given_on, used_on in (0.002, 0.011), (0.2, 0.2):
        predicted = fit.predict(pc.Step(on=given_on), TS)["eeg"]
        assert_allclose(predicted, motion(TS, on=used_on) @ [1, 0.02], atol=1e-3)


def test_a_long_table_has_a_column_for_each_channel():
    table = pd.DataFrame(motion(TS) @ [[1, 2], [0.02, 0]], columns=["Cz", "Pz"]).assign(t=TS)
    observed = {"eeg": ["Cz", "Pz"]}
    fit = pc.fit(GUESS, STEP, "t", observed, data=table, readout=pc.Readout(BOTH), free=FREE)
    assert_allclose(found(fit), TRUTH, rtol=1e-6)


@pytest.mark.slow
def test_a_function_of_the_run_gives_the_terms_and_is_traced_anew_when_it_changes():
    settings = {"power": 1}

    def terms(run):
        return [run["u1.state"], jnp.abs(run["u1.velocity"]) ** settings["power"]]

    for power in 1, 2:
        settings["power"] = power
        state, velocity = motion(TS).T
        fit = fit_eeg(state + abs(velocity / 20) ** power, pc.Readout(terms))
        assert_allclose(found(fit), TRUTH, rtol=1e-5)


def test_an_optax_optimiser_works_through_a_readout():
    fit = fit_eeg(motion(TS) @ [1, 0.02], optimizer=optax.lbfgs(), steps=40)
    assert_allclose(found(fit), TRUTH, rtol=1e-4)


def test_a_signal_of_one_unit_may_leave_out_its_last_axis():
    model = pc.Hierarchy(u1=pc.Massive(1.5e-3, 0.04, size=1))
    fit = pc.fit(model, STEP, TS, {"u1.state": motion(TS)[:, 0]}, free=FREE)
    assert_allclose(found(fit), TRUTH, rtol=1e-6)
    assert fit.predictions[0]["u1.state"].shape == TS.shape


ONE = motion(TS)[:, 0]


@pytest.mark.parametrize(
    "data, change, message",
    [
        (np.stack([ONE, ONE]), {}, "Transpose channels × times"),
        (np.c_[ONE, ONE * np.nan], {}, "empty channels"),
        (np.c_[ONE, ONE * 1e-8], {}, "each kind of sensor"),
        (0 * ONE, {}, "flat"),
        (ONE, {"readout": pc.Readout("*.eror")}, r"\*\.eror"),
        (ONE, {"readout": pc.Readout(lambda run: run["u1.state"].sum())}, "first axis"),
        (ONE, {"readout": pc.Readout(BOTH, lowpass=9), "ts": TS**3}, "evenly spaced"),
        (ONE, {"free": "gain"}, "weights and a baseline of its own"),
        (ONE, {"loss": optax.huber_loss, "optimizer": optax.adam(0.1)}, "squared errors"),
    ],
)
def test_bad_input_is_named(data, change, message):
    with pytest.raises(pc.InputError, match=message):
        fit_eeg(data, **change)


def test_a_signal_that_lacks_a_readout_and_a_readout_that_lacks_a_signal_are_named():
    with pytest.raises(pc.InputError, match=r'pass readout=\{"eeg"'):
        pc.fit(GUESS, STEP, TS, {"eeg": ONE}, free=FREE)
    with pytest.raises(pc.InputError, match="Did you mean 'eeg'"):
        pc.fit(GUESS, STEP, TS, {"eeg": ONE}, free=FREE, readout={"eg": pc.Readout(BOTH)})


def test_a_prediction_does_not_guess_between_the_onsets_of_conditions():
    observed = [{"eeg": motion(TS, on=on)[:, 0]} for on in (0.011, 0.022)]
    options = {"readout": pc.Readout("u1.state"), "free": [*FREE, "inputs.on"]}
    fit = pc.fit(GUESS, STEP, TS, observed, **options)
    with pytest.raises(pc.InputError, match=r"inputs\.on differs between conditions"):
        fit.predict(STEP, TS)
    assert_allclose(fit.predict(STEP, TS, condition=1)["eeg"], observed[1]["eeg"], atol=1e-6)


def test_a_filtered_prediction_does_not_depend_on_the_other_times_asked_for():
    fit = fit_eeg(ONE, pc.Readout(BOTH, lowpass=12))
    assert_allclose(
        fit.predict(STEP, TS[25:32])["eeg"], fit.predictions[0]["eeg"][25:32], atol=1e-4
    )


def test_a_cutoff_in_another_unit_and_a_flat_member_of_a_batch_are_named():
    with pytest.raises(pc.InputError, match="cycles per unit of time"):
        fit_eeg(ONE, pc.Readout(BOTH, lowpass=30_000))
    with pytest.raises(pc.InputError, match="Recording 1: The observed eeg is flat"):
        fit_eeg(np.stack([ONE, 0 * ONE]), batch=True)


def test_a_factor_multiplies_a_shared_value_in_each_condition():
    conditions = [{"eeg": motion(TS, friction=x) @ [1.0, 0.02]} for x in (0.02, 0.03)]
    options = {"readout": pc.Readout(BOTH), "separate": "u1.friction.factor"}
    alone = pc.fit(GUESS, STEP, TS, conditions, free="u1.mass", **options)
    assert_allclose(alone["u1.friction.factor"], [0.02 / 0.04, 0.03 / 0.04], rtol=1e-5)

    both = pc.fit(GUESS, STEP, TS, conditions, free=FREE, **options)
    assert_allclose(both["u1.friction"] * both["u1.friction.factor"], [0.02, 0.03], rtol=1e-5)
    assert_allclose([x.parts["u1"].friction for x in both.models], [0.02, 0.03], rtol=1e-5)
    assert both.inseparable == [("u1.friction", "u1.friction.factor")]


def test_what_lies_above_max_frequency_does_not_change_the_evidence():
    data = motion(TS)[:, 0] + np.random.default_rng(0).normal(0, 0.05, len(TS))
    # This is one of the cosines that the noise is described by, at 83 Hz.
    fast = 0.1 * np.cos(np.pi * 150 * (np.arange(len(TS)) + 0.5) / len(TS))

    def evidence(data, **options):
        return fit_eeg(data, pc.Readout(BOTH, **options), bounds={"*": (1e-4, 1)}).log_evidence

    assert evidence(data + fast) < evidence(data) - 5
    limited = [evidence(x, max_frequency=40) for x in (data, data + fast)]
    assert limited[1] == pytest.approx(limited[0], abs=0.2)


def test_a_low_pass_that_shows_in_the_strongest_mixture_holds_for_all_channels():
    random = np.random.default_rng(0)
    shared, own = random.normal(size=(2, len(TS)))
    common = pc.LowPass(25).at_rate(RATE)(motion(TS)[:, 0] + 0.3 * shared)
    # The difference of the two channels is mostly rounding, in which no filter shows.
    data = np.c_[common + 1e-3 * own, common - 1e-3 * own]
    fit = fit_eeg(data, bounds={"*": (1e-4, 1)})
    strong, weak = fit._estimate.under_noise_model.likelihood.whitened[0]
    assert len(weak.data) == len(strong.data) < len(TS) / 4
