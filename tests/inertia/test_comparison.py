import pickle

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, signal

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


def loop(friction, loop_delay, share, delay=0, fine=100):
    """γ u̇ = x − (1 − s) u − s u(t − D) by the trapezoid rule, with times in samples."""
    lags = np.zeros(round(loop_delay * fine) + 2)
    lags[:2] = 2 * friction * fine * np.array([1, -1]) + 1 - share
    lags[-2:] += share
    return signal.lfilter([0, 2], lags, np.repeat(np.roll(PULSE, delay), fine))[::fine]


@pytest.mark.slow
@settings(max_examples=8)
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


@pytest.mark.parametrize("truth", [(10, 12, 0.9), (6, 30, 0.3), (20, 15, 0.99)])
def test_a_delayed_loop_is_found_and_not_called_massive(truth):
    result = pc.compare(TIME, PULSE, loop(*truth, delay=5) + noise(0.002))
    fit = result.delayed
    assert (result.verdict, result.poor_fit) == ("delayed", False)
    expected = 0.002 * truth[0], 0.002 * truth[1], truth[2]
    assert (fit.friction, fit.loop_delay, fit.loop_share) == pytest.approx(expected, rel=0.02)
    assert fit.delay == pytest.approx(0.01, abs=1e-3)


def test_a_well_determined_loop_has_closed_intervals_beside_the_bound_on_its_share():
    found = pc.compare(TIME, PULSE, loop(15, 16, 0.95, delay=5) + noise(0.06)).delayed.intervals
    for name, truth in {"friction": 0.03, "loop_delay": 0.032}.items():
        assert 0.8 * truth < found[name][0] < truth < found[name][1] < 1.2 * truth


def test_the_fitted_loop_is_a_hierarchy_that_simulates_the_same_curve(x64):
    fit = pc.compare(TIME, PULSE, loop(10, 12, 0.9, delay=8), readout="state").delayed
    late = fit.delay - fit.loop_delay / 2
    step = pc.Step(on=TIME[40] + late, off=TIME[220] + late)
    state = pc.simulate(fit.model(), step, ts=TIME)["u1.state"]
    np.testing.assert_allclose(state, loop(10, 12, 0.9, delay=8), atol=2e-3)


@pytest.mark.parametrize("truth", [respond(10, 0.6), loop(15, 12, 0.92)])
def test_ringing_in_ordinary_noise_is_mass_or_delay(truth):
    result = pc.compare(TIME, PULSE, truth + noise(0.05))
    assert result.verdict == "massive-or-delayed"
    assert "beats the massless model" in result.reason
    assert result.loop_remains and "remains possible" in result.reason
    assert "Slow error neurons cannot be told from mass" in " ".join(result.notes)


def test_a_rival_of_the_users_is_fitted_and_must_be_beaten():
    """Error neurons that lag by T act as a mass of γT, so nothing can beat them."""
    rivals = {"errors": pc.Hierarchy(u1=pc.Massless(0.1, error_time=0.1))}
    result = pc.compare(TIME, PULSE, respond(10, 0.3) + noise(0.01), rivals=rivals)
    found = result.fits["errors"].values
    assert found["u1.friction"] * found["u1.error_time"] == pytest.approx(0.02**2, rel=0.03)
    assert result.to_dict()["rivals"]["errors"]["r2"] == pytest.approx(result.massive.r2)
    assert result.verdict == "undecided"
    assert "but not the rival 'errors'" in result.reason


def test_a_filters_ringing_is_not_taken_for_the_systems():
    sections = signal.butter(4, 25, fs=500, output="sos")
    data = signal.sosfilt(sections, respond(3) + noise(0.01))
    assert pc.compare(TIME, PULSE, data).verdict not in ("massless", "undecided")
    result = pc.compare(TIME, PULSE, data, lowpass=pc.LowPass(25, "causal"))
    assert result.verdict in ("massless", "undecided")
    assert result.massless.friction == pytest.approx(0.006, rel=0.15)


def test_a_fit_predicts_the_response_to_another_stimulus_at_another_rate():
    fit = pc.compare(TIME, 3 + PULSE, 2 * respond(10, 0.5, 1.0, delay=4) - 1).massive
    other = 5.0 * (np.arange(N) % 100 > 60)
    expected = 2 * respond(20, 0.5, 1.0, delay=8, stimulus=other) - 1
    np.testing.assert_allclose(fit.predict(TIME / 2, 3 + other), expected, atol=1e-3)


@pytest.mark.parametrize("zeta", [0.3, 1.0, 2.0])
def test_a_clean_response_gives_back_everything_in_its_own_units(zeta):
    result = pc.compare(TIME, 5 - 100 * PULSE, -60 + 12 * respond(10, zeta, 5.0, delay=7))
    fit = result.massive
    assert result.verdict == ("massive" if zeta < 1 else "massive-or-deeper")
    assert not result.poor_fit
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
    bound = result.massive.intervals["damping_ratio"][0]
    assert bound >= 3 and f"ratio up to {np.floor(10 * bound) / 10:g} is ruled out" in result.reason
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


def test_a_deep_fit_agrees_with_simulate_on_uneven_samples(x64):
    ts = np.sort(np.r_[0, 1, 12, np.random.default_rng(0).uniform(0, 25, 297)])
    step = pc.Step(on=1.0, off=12.0)
    layers = {f"u{n}": pc.Massive(mass=0.3, friction=0.7) for n in (1, 2, 3)}
    run = pc.simulate(pc.Hierarchy(**layers), step, ts=ts)
    response = run["u1.state"] + abs(run["u1.velocity"])
    fit = pc.compare(ts, jax.vmap(step)(ts), response, readout="rectified", layers=3).massive
    assert (fit.mass, fit.friction) == pytest.approx((0.3, 0.7), rel=1e-4)
    assert fit.damping_ratio == pytest.approx(float(fit.model().damping_ratios()["u1"]))
    np.testing.assert_allclose(fit.fitted[0], response, atol=1e-4)


@pytest.mark.parametrize("seed", range(2))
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
    stimulus = (np.arange(20_000) >= 8_000).astype(float)
    response = respond(6, 0.3, delay=11, stimulus=stimulus) + noise(0.01, n=20_000)
    result = pc.compare(np.arange(20_000), stimulus, response)
    assert result.verdict == "massive"
    assert (result.massive.mass, result.massive.damping_ratio) == pytest.approx((36, 0.3), 0.05)
    # The fits that it keeps for its intervals hold few series of the recording's length.
    assert len(pickle.dumps(result)) < 50 * response.nbytes


def test_correlated_noise_widens_the_intervals_as_much_as_it_scatters_the_fit():
    """Intervals that assumed white noise would be a quarter as wide."""
    slopes = [respond(10 * a, 0.4 * b, c) for a, b, c in [(1.001, 1, 0), (1, 1.001, 0), (1, 1, 1)]]
    clean = respond(10, 0.4)
    influence = np.linalg.pinv(np.c_[(np.array(slopes) - clean).T, clean, np.ones(N)])[1] * 4e-4
    covariance = 0.05**2 * linalg.toeplitz(0.9 ** np.arange(N))
    fits = [pc.compare(TIME, PULSE, clean + noise(0.05, seed, 0.9)).massive for seed in range(5)]
    widths = [np.ptp(fit.intervals["damping_ratio"]) for fit in fits]
    expected = 2 * 1.96 * np.sqrt(influence @ covariance @ influence)
    assert np.median(widths) == pytest.approx(expected, rel=0.4)


def test_drift_is_not_taken_for_mass():
    for seed in range(8):
        walk = np.cumsum(noise(1.0, 100 + seed))
        result = pc.compare(TIME, PULSE, respond(10) + noise(0.04, seed) + 0.03 * walk / walk.std())
        assert result.verdict in ("undecided", "massless")


def test_hum_is_measured_and_left_out():
    hum = 0.2 * np.sin(2 * np.pi * 50.1 * TIME)
    result = pc.compare(TIME, PULSE, respond(10, 0.4) + noise(0.01) + hum)
    assert result.hum == pytest.approx(hum.std(), rel=0.02)
    assert result.verdict == "massive"
    assert result.massive.damping_ratio == pytest.approx(0.4, rel=0.02)


def test_heavy_noise_leaves_it_undecided():
    result = pc.compare(TIME, PULSE, respond(10, 0.8) + noise(0.5))
    assert (result.verdict, result.poor_fit) == ("undecided", False)
    assert "More trials" in result.reason
    # With γ unbounded and m/γ fixed, only the search's range would limit the mass.
    assert [result.massive.intervals[name][1] for name in ("friction", "mass")] == [np.inf] * 2


def test_a_heavily_damped_mass_is_not_called_massless():
    results = [pc.compare(TIME, PULSE, respond(5, 2.5) + noise(0.05, seed)) for seed in range(3)]
    assert "massless" not in [result.verdict for result in results]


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
    assert "do not rely on the estimates" in " ".join(result.notes)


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
        ({"lowpass": 30_000}, "cycles per unit of time"),
        ({"highpass": 300}, "above half the sampling rate"),
        ({"highpass": -1}, "highpass= must be"),
        ({"highpass": pc.LowPass(1)}, "highpass= must be"),
        ({"highpass": 30, "lowpass": 1}, "leave nothing"),
        ({"lowpass": -1}, "above 0"),
        ({"rivals": {"massive": pc.Hierarchy(u1=pc.Massless())}}, "other names"),
        ({"rivals": {"cell": pc.Circuit(cell=pc.LIF(1))}}, "in continuous time"),
        ({"rivals": {"mine": (pc.Hierarchy(u1=pc.Massless()), "u1.frction")}}, "Did you mean"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(pc.InputError, match=message):
        pc.compare(**{"time": TIME, "stimulus": PULSE, "response": respond(10)} | change)


@pytest.mark.parametrize(
    "name, readout, massless, massive, verdict",
    [
        ("rc_circuit", "mixed", 1.0, 1.0, "massless"),
        ("cclamp_sag", "state", 0.9532, 0.9532, "delayed"),
        ("cclamp_sag", "mixed", 0.9567, 0.9944, "massive-or-deeper"),
        ("odor_psth", "mixed", 0.8380, 0.8386, "undecided"),
        ("v4_psth", "mixed", 0.5433, 0.5761, "undecided"),
        ("v4_psth", "rectified", 0.7706, 0.8374, "massive-or-deeper"),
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
