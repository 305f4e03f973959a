import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import pcdyn as pc

N = 400
TIME = np.arange(N) * 0.002
PULSE = ((np.arange(N) >= 40) & (np.arange(N) < 220)).astype(float)


def respond(scale, zeta=None, velocity_gain=0.0, delay=0, stimulus=PULSE):
    """SciPy's zero-order-hold response, with the time scale and the delay in samples."""
    lags = [scale, 1] if zeta is None else [scale**2, 2 * zeta * scale, 1]
    leads = [velocity_gain * scale, 1] if velocity_gain else [1]
    b, a, _ = signal.cont2discrete((leads, lags), 1)
    return signal.lfilter(b[0], a, np.r_[np.zeros(delay), stimulus[: len(stimulus) - delay]])


def noise(size, seed=0, correlation=0.0, n=N):
    shocks = np.random.default_rng(seed).normal(0, size * np.sqrt(1 - correlation**2), n)
    return signal.lfilter([1], [1, -correlation], shocks)


@given(
    scale=st.floats(2, 25),
    zeta=st.sampled_from([0.03, 0.1, 0.4, 1.0, 2.0]),
    velocity_gain=st.sampled_from([-1.0, 0.0, 0.5, 6.0]),
    delay=st.integers(0, 50),
)
def test_the_search_does_at_least_as_well_as_the_truth(scale, zeta, velocity_gain, delay):
    errors = noise(0.03)
    response = respond(scale, zeta, velocity_gain, delay) + errors
    result = pc.compare(TIME, PULSE, response)
    assert result.massive.r2 >= 1 - np.mean(errors**2) / response.var()
    assert result.massive.r2 >= result.massless.r2
    for name, (low, high) in result.massive.intervals.items():
        assert low <= getattr(result.massive, name) <= high


@pytest.mark.parametrize("zeta", [0.3, 1.0, 2.0])
def test_a_clean_response_gives_back_everything_in_its_own_units(zeta):
    result = pc.compare(TIME, 5 - 100 * PULSE, -60 + 12 * respond(10, zeta, 5.0, delay=7))
    fit = result.massive
    assert (result.verdict, result.poor_fit) == ("massive", False)
    found = fit.mass, fit.friction, fit.damping_ratio, fit.delay, fit.baseline, *fit.gains.values()
    truth = 0.02**2, 2 * zeta * 0.02, zeta, 0.014, -60, -0.12, -0.12 * 0.1
    np.testing.assert_allclose(found, truth, rtol=1e-5)


@pytest.mark.parametrize("velocity_gain", [0.0, 3.0])
@pytest.mark.parametrize("size", [0.0, 0.01])
def test_a_first_order_response_is_massless(velocity_gain, size):
    result = pc.compare(TIME, PULSE, respond(15, None, velocity_gain) + noise(size))
    assert result.verdict == "massless"
    assert result.massless.friction == pytest.approx(0.03, rel=0.02)
    assert result.massive.intervals["mass"][0] == 0
    table = result.to_pandas()
    assert table.loc["massless", "friction"] == result.massless.friction
    assert table.loc["massive", "mass_low"] == 0
    assert repr(result).startswith("Verdict: massless")


@pytest.mark.parametrize("time, stimulus, response", [(1e3, 1e-12, 1e-3), (1e-4, -7, 1e9)])
def test_units_and_offsets_change_nothing(time, stimulus, response):
    data = respond(10, 0.5, delay=3) + noise(0.05)
    plain = pc.compare(TIME, PULSE, data).massive
    scaled = pc.compare((TIME + 3) * time, (PULSE + 2) * stimulus, (data - 9) * response).massive
    assert scaled.r2 == pytest.approx(plain.r2, abs=1e-9)
    assert scaled.mass == pytest.approx(plain.mass * time**2, rel=1e-4)
    assert scaled.intervals["damping_ratio"] == pytest.approx(
        plain.intervals["damping_ratio"], 1e-3
    )


@pytest.mark.parametrize("readout", ["state", "rectified"])
def test_a_deep_fit_agrees_with_simulate_on_uneven_samples(readout, x64):
    ts = np.sort(np.r_[0, 1, 12, np.random.default_rng(0).uniform(0, 25, 297)])
    step = pc.Step(on=1.0, off=12.0)
    layers = {f"u{n}": pc.Massive(mass=0.3, friction=0.7) for n in (1, 2, 3)}
    run = pc.simulate(pc.Hierarchy(**layers), step, ts=ts)
    response = run["u1.state"] + (readout == "rectified") * abs(run["u1.velocity"])
    fit = pc.compare(ts, jax.vmap(step)(ts), response, readout=readout, layers=3).massive
    assert (fit.mass, fit.friction) == pytest.approx((0.3, 0.7), rel=1e-4)
    assert fit.damping_ratio == pytest.approx(float(fit.model().damping_ratios()["u1"]))
    np.testing.assert_allclose(fit.fitted[0], response, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_delayed_jump_between_uneven_samples_is_not_mistaken_for_mass(seed):
    ts = np.sort(np.r_[0, 40, 220, np.random.default_rng(seed).uniform(0, N, N - 3)])
    on, off = ts - 40 - 7.4, ts - 220 - 7.4
    response = sum(s * (t > 0) * (1 + 2 * np.exp(-t / 15)) for s, t in [(1, on), (-1, off)])
    result = pc.compare(ts, (ts >= 40) & (ts < 220), response + noise(0.01))
    assert result.massless.r2 > 0.999
    assert result.verdict == "massless"


def test_trials_conditions_and_gaps_are_fitted_together():
    wiggle = np.r_[0, np.random.default_rng(1).normal(size=N - 1)]
    stimuli = np.stack([PULSE, wiggle, PULSE, 1 - PULSE])
    responses = np.stack([respond(8, 0.4, stimulus=x - x[0]) + x[0] for x in stimuli])
    responses[0, ::3] = responses[1, 100:150] = responses[2, ::2] = np.nan
    result = pc.compare(TIME, stimuli, responses)
    assert result.response.shape == (3, N)
    assert (result.massive.damping_ratio, result.massive.r2) == pytest.approx((0.4, 1), rel=1e-5)


def test_a_long_recording_with_a_brief_transient_is_resolved():
    stimulus = (np.arange(50_000) >= 20_000).astype(float)
    response = respond(6, 0.3, delay=11, stimulus=stimulus) + noise(0.01, n=50_000)
    result = pc.compare(np.arange(50_000), stimulus, response)
    assert result.verdict == "massive"
    assert (result.massive.mass, result.massive.damping_ratio) == pytest.approx((36, 0.3), 0.05)


def test_correlated_noise_is_allowed_for():
    """Intervals that assumed white noise would cover about 40 % of the time."""
    covered, false_alarms, masses, widths = 0, 0, [], []
    for seed in range(25):
        errors = noise(0.05, seed, correlation=0.9)
        fit = pc.compare(TIME, PULSE, respond(10, 0.4) + errors).massive
        low, high = fit.intervals["mass"]
        masses.append(fit.mass)
        widths.append(high - low)
        covered += low <= 0.02**2 <= high
        false_alarms += pc.compare(TIME, PULSE, respond(10) + errors).verdict == "massive"
    assert covered >= 21
    assert np.median(widths) == pytest.approx(2 * 1.96 * np.std(masses), rel=0.4)
    assert false_alarms <= 2


def test_heavy_noise_leaves_it_undecided():
    result = pc.compare(TIME, PULSE, respond(10, 0.8) + noise(0.5))
    assert (result.verdict, result.poor_fit) == ("undecided", False)
    assert "deeper massless hierarchy" in " ".join(result.notes)
    assert "transmission delays" in " ".join(result.notes)


def test_a_mass_faster_than_the_sampling_is_not_called_massive():
    result = pc.compare(TIME, PULSE, respond(1.5, 2.5, velocity_gain=8.0))
    assert result.evidence.significant
    assert result.verdict == "undecided"


@pytest.mark.parametrize(
    "response", [noise(1.0), respond(10) + np.sin(np.arange(N) / 3) * np.cos(np.arange(N) / 13)]
)
def test_a_response_that_neither_model_describes_is_a_poor_fit(response):
    result = pc.compare(TIME, PULSE, response)
    assert result.poor_fit
    assert "Neither model" in str(result)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"response": np.full(N, -70.1)}, "flat"),
        ({"stimulus": np.ones(N)}, "constant"),
        ({"time": TIME[::-1]}, "backwards"),
        ({"time": TIME.round(2)}, "stands still"),
        ({"response": np.where(np.arange(N) % 50, np.nan, PULSE)}, "Too few samples"),
        ({"stimulus": np.arange(N) > N - 4}, "Too few samples follow"),
        ({"time": [0.0], "stimulus": [0], "response": [1]}, "Too few samples"),
        ({"stimulus": PULSE * np.nan}, "missing"),
        ({"response": PULSE + np.inf}, "infinite"),
        ({"response": np.ones((N, 2))}, "trials, samples"),
        ({"readout": "mixt"}, "Did you mean 'mixed'"),
        ({"layers": 0}, "layers"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(pc.InputError, match=message):
        pc.compare(**{"time": TIME, "stimulus": PULSE, "response": respond(10)} | change)


@pytest.mark.parametrize(
    "name, readout, massless, massive, verdict",
    [
        ("rc_circuit", "mixed", 1.0, 1.0, "massless"),
        ("cclamp_sag", "state", 0.9532, 0.9532, "undecided"),
        ("cclamp_sag", "mixed", 0.9567, 0.9944, "massive"),
        ("odor_psth", "mixed", 0.8380, 0.8386, "undecided"),
        ("v4_psth", "mixed", 0.5433, 0.5761, "undecided"),
        ("v4_psth", "rectified", 0.7706, 0.8374, "massive"),
    ],
)
def test_real_recordings_reach_the_best_known_fits(
    shared, name, readout, massless, massive, verdict
):
    data = np.loadtxt(shared / "data" / "responses" / f"{name}.csv", delimiter=",", skiprows=1)
    result = pc.compare(*data.T, readout=readout)
    assert (result.massless.r2, result.massive.r2) == pytest.approx((massless, massive), abs=1e-3)
    assert (result.verdict, result.poor_fit) == (verdict, massive < 0.6)
    if name == "rc_circuit":
        assert result.massless.friction == pytest.approx(0.01394, rel=0.02)
