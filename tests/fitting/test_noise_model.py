import numpy as np
import pytest
from scipy import linalg, signal

from pcdyn.fitting.noise.model import NoiseModel


def around(series, tangents, fitted=None, runs=1):
    residuals = series - series @ np.linalg.pinv(tangents) @ tangents
    times = [np.arange(len(series) // runs)] * runs
    return NoiseModel(residuals, tangents, tangents[-1] if fitted is None else fitted, times)


@pytest.mark.parametrize("correlation, white", [(0.0, 0.0), (0.9, 0.0), (-0.5, 0.0), (0.98, 2.0)])
def test_the_half_width_matches_the_true_covariance(correlation, white):
    time = np.arange(20_000)
    shocks, extra = np.random.default_rng(0).normal(size=(2, len(time)))
    series = signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], shocks)
    noise = around(series + white * extra, np.ones((1, len(time))))
    covariance = correlation**time + white**2 * (time == 0)
    for period in 5, 60, 1000:
        age = np.maximum(time - 5000, 0)
        direction = np.sin(2 * np.pi * age / period) * np.exp(-age / (2 * period))
        truth = np.sqrt(direction @ linalg.matmul_toeplitz(covariance, direction))
        assert noise.half_width(direction) == pytest.approx(1.96 * truth, rel=0.15)
        # Cosines mirror the noise at the ends, which can count it twice there.
        assert 0.85 < noise.half_width(np.roll(direction, -5000)) / (1.96 * truth) < 2**0.5


def test_drift_that_the_fit_absorbs_is_allowed_for():
    """Intervals that assumed white noise would cover about 30 % of the time."""
    time, random, covered = np.arange(400), np.random.default_rng(0), []
    tangents = np.array([np.ones(400), time > 100, np.exp(-abs(time - 120) / 30)])
    influence = np.linalg.pinv(tangents)[:, 1]
    for white, steps in random.normal(size=(60, 2, 400)):
        series = white + 0.1 * np.cumsum(steps)
        covered.append(abs(influence @ series) < around(series, tangents).half_width(influence))
    assert np.mean(covered) >= 0.85


@pytest.mark.parametrize("unit", [1e-6, 1e3])
def test_noise_behind_a_sharp_low_pass_is_not_taken_for_drift(unit):
    taps = signal.firwin(83, 0.36)
    pulse = 1.0 * (abs(np.arange(250) - 94) < 38)
    state = signal.lfilter([0.3], [1, -0.7], np.convolve(pulse, taps, "same"))
    velocity = np.gradient(state)
    tangents = np.array([np.ones(250), state, velocity, np.gradient(velocity)])
    influence = np.linalg.pinv(tangents)[:, 2]
    truth = unit * np.linalg.norm(np.convolve(influence, taps))
    for shocks in np.random.default_rng(0).normal(0, unit, (8, 332)):
        noise = around(np.convolve(shocks, taps, "valid"), tangents, unit * state)
        assert noise.half_width(influence) == pytest.approx(1.96 * truth, rel=0.3)


def test_the_noise_of_counts_follows_the_rate():
    rate = np.repeat([4.0, 100.0], 1000)
    counts = np.random.default_rng(0).poisson(rate)
    noise = around(counts - rate, np.array([np.ones(2000), rate]))
    for level in 4, 100:
        expected = 1.96 * np.sqrt(1000 * level)
        assert noise.half_width(1.0 * (rate == level)) == pytest.approx(expected, rel=0.15)


def test_runs_may_differ_in_noise():
    sizes = np.repeat([1.0, 5.0], 500)
    noise = around(np.random.default_rng(0).normal(0, sizes), np.ones((1, 1000)), runs=2)
    assert noise.size[-1] / noise.size[0] == pytest.approx(5, rel=0.15)


def test_the_covariance_matches_the_true_one_and_the_half_widths():
    time = np.arange(20_000)
    shocks = np.random.default_rng(0).normal(size=len(time))
    noise = around(signal.lfilter([0.6], [1, -0.8], shocks), np.ones((1, len(time))))
    rows = np.array([time == 5000, time == 5002, abs(time - 5000) < 4], float)
    covariance = noise.covariance(rows)
    assert covariance == pytest.approx(rows @ linalg.matmul_toeplitz(0.8**time, rows.T), rel=0.1)
    half_widths = [noise.half_width(row) for row in rows]
    assert 1.96 * np.sqrt(covariance.diagonal()) == pytest.approx(half_widths, rel=1e-3)
