"""Users' own rivals of any kind, and recordings that are long enough to be binned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, signal

import pcdyn as pc

TIME = np.arange(300) * 0.01
PULSE = 1.0 * ((TIME >= 0.5) & (TIME < 1.8))


class Adapting(pc.AbstractModel):
    """A cell with a slow current that opposes its potential."""

    tau: jax.Array = pc.parameter(above=0)
    slow: jax.Array = pc.parameter(above=0)

    def initial_flow(self):
        return {"v": jnp.zeros(()), "w": jnp.zeros(())}

    def vector_field(self, flow, drive):
        v, w = flow["v"], flow["w"]
        return {"v": (drive - v - w) / self.tau, "w": (v - w) / self.slow}


def test_a_model_of_ones_own_class_is_read_from_its_first_variable():
    system = [[-1 / 0.05, -1 / 0.05], [1 / 0.4, -1 / 0.4]], [[1 / 0.05], [0]], [[1, 0]], 0
    clean = signal.lsim(system, PULSE, TIME, interp=False)[1]
    response = np.random.default_rng(0).normal(clean, 0.002)
    result = pc.compare(TIME, PULSE, response, readout="state", rivals={"sag": Adapting(0.1, 1.0)})
    assert result.fits["sag"].values == pytest.approx({"tau": 0.05, "slow": 0.4}, rel=0.02)
    assert result.verdict == "undecided"


def test_each_unit_of_a_wide_rival_has_gains_of_its_own():
    response = signal.lsim(([1], [0.1, 1]), PULSE, TIME, interp=False)[1]
    rivals = {"wide": pc.Hierarchy(u1=pc.Massless(size=2))}
    fit = pc.compare(TIME, PULSE, response, readout="state", rivals=rivals).fits["wide"]
    assert fit.values["u1.friction"] == pytest.approx(0.1, rel=1e-4)
    assert fit.gains == pytest.approx({"state[0]": 0.5, "state[1]": 0.5}, rel=1e-4)


@pytest.mark.slow
def test_a_nonlinear_rival_gets_the_stimulus_in_its_own_units_and_starts_at_rest():
    def slope(t, u):
        level = 0.8 if 0.53 <= t < 1.83 else 0.3
        return (level - np.tanh(u)) / np.cosh(u) ** 2 / 0.05

    rest = np.arctanh(0.3)
    state = integrate.solve_ivp(slope, (0, 3), [rest], t_eval=TIME, max_step=1e-3).y[0]
    stimulus = 0.3 + 0.5 * PULSE
    response = np.random.default_rng(0).normal(4 * state - 1, 0.005)
    rivals = {"bent": pc.Hierarchy(u1=pc.Massless(0.2, predict=jnp.tanh))}
    result = pc.compare(TIME, stimulus, response, readout="state", rivals=rivals)
    fit = result.fits["bent"]
    assert fit.values["u1.friction"] == pytest.approx(0.05, rel=0.01)
    assert (fit.delay, fit.gains["state"]) == pytest.approx((0.03, 4), rel=0.03)
    assert fit.baseline == pytest.approx(4 * rest - 1, abs=0.01)
    assert result.evidence.beats("bent", "massive")
    low, high = fit.intervals["u1.friction"]
    assert 0.049 < low < 0.05 < high < 0.051
    assert_allclose(fit.predict(TIME, stimulus), fit.fitted[0], atol=1e-6)


def long_response(scale, velocity_gain, samples=120_000):
    """With ζ = 0.4, and a delay of 37 samples. Times are in samples."""
    stimulus = 1.0 * (np.arange(samples) >= samples // 3)
    b, a, _ = signal.cont2discrete(([velocity_gain * scale, 1], [scale**2, 0.8 * scale, 1]), 1)
    clean = signal.lfilter(b[0], a, np.r_[np.zeros(37), stimulus[:-37]])
    errors = np.random.default_rng(0).normal(0, 0.05, samples)
    return np.arange(samples), stimulus, clean, errors


@pytest.mark.parametrize("scale", [3000, pytest.param(60, marks=pytest.mark.slow)])
def test_a_long_recording_is_fitted_as_well_by_its_bins_as_the_truth_fits_it(scale):
    time, stimulus, clean, errors = long_response(scale, velocity_gain=0.5)
    result = pc.compare(time, stimulus, clean + errors)
    fit = result.massive
    assert result.verdict.startswith("massive")
    assert np.sum((fit.fitted[0] - clean - errors) ** 2) <= errors @ errors
    assert fit.r2 == pytest.approx(1 - errors.var() / (clean + errors).var(), abs=1e-4)
    for name, truth in {"mass": scale**2, "damping_ratio": 0.4, "delay": 37}.items():
        low, high = fit.intervals[name]
        assert abs(getattr(fit, name) - truth) < high - low


@pytest.mark.slow
def test_a_long_massless_recording_that_jumps_is_not_taken_for_mass():
    time = np.arange(120_000)
    age = time - 40_037
    response = (age >= 0) * (1 + np.exp(-abs(age) / 5000))
    errors = np.random.default_rng(0).normal(0, 0.05, len(time))
    result = pc.compare(time, time >= 40_000, response + errors)
    assert result.verdict == "massless"
    assert (result.massless.friction, result.massless.delay) == pytest.approx((5000, 37), rel=0.05)


@pytest.mark.slow
def test_a_mass_that_shows_within_a_bin_is_as_clear_in_a_long_recording_as_in_a_shorter_one():
    time = np.arange(60_000)
    stimulus = 1.0 * ((time > 5000) & (time < 35_000))
    b, a, _ = signal.cont2discrete(([1000, 1], [20_000, 2000, 1]), 1)
    response = np.random.default_rng(1).normal(signal.lfilter(b[0], a, stimulus), 0.1)
    short = pc.compare(time[:49_000], stimulus[:49_000], response[:49_000]).evidence.z
    assert short > 8
    assert pc.compare(time, stimulus, response).evidence.z == pytest.approx(short, rel=0.1)
