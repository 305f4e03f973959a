import pickle
from typing import NamedTuple

import numpy as np
import pytest
from scipy import signal, special, stats

from pcdyn.fitting.noise.whitening import Whitening, fitted_whitening, known_whitening

COUNT = 400
TIME = np.arange(COUNT)
PULSE = 1.0 * (abs(TIME - 130) < 90)
DECISIVE = np.log(0.95 / 0.05)


def lagged(series, time_constant):
    decay = np.exp(-1 / time_constant)
    return signal.lfilter([1 - decay], [1, -decay], series)


ONE_LAG = np.array([np.ones(COUNT), lagged(PULSE, 10), lagged(PULSE, 80)])
TWO_LAGS = np.array([np.ones(COUNT), lagged(PULSE, 10), lagged(lagged(PULSE, 40), 40)])


def noise(kind, random):
    white = random.normal(size=COUNT)
    shocks = random.normal(size=4 * COUNT)
    match kind:
        case "AR(1)":
            return signal.lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], shocks)[-COUNT:]
        case "drift":
            return 0.8 * white + 0.6 * stats.zscore(np.cumsum(shocks[:COUNT]))
        case "1/f":
            frequencies = np.r_[np.inf, np.fft.rfftfreq(len(shocks))[1:]]
            pink = np.fft.irfft(np.fft.rfft(shocks) / np.sqrt(frequencies))[:COUNT]
            return pink / pink.std()
    return white


class Regression(NamedTuple):
    log_evidence: float
    weights: np.ndarray
    half_widths: np.ndarray
    whitening: Whitening


def regress(data, regressors, prior_sd=1.0, cutoff=None, runs=1):
    """Bayesian linear regression, alternating between the weights and the whitening."""
    times = [np.arange(len(data) // runs)] * runs
    weights = data @ np.linalg.pinv(regressors)
    for _ in range(2):
        whitening = fitted_whitening(data, data - weights @ regressors, regressors, times, cutoff)
        design = whitening.whiten(regressors)
        target = whitening.whiten(data - whitening.hum)
        precision = design @ design.T + np.eye(len(design)) / prior_sd**2
        influence = np.linalg.solve(precision, design)
        weights = influence @ target

    log_likelihood = whitening.log_constant - np.sum((target - weights @ design) ** 2) / 2
    log_prior = stats.norm.logpdf(weights, scale=prior_sd).sum()
    log_volume = -np.linalg.slogdet(precision / (2 * np.pi)).logabsdet / 2
    log_evidence = log_likelihood + log_prior + log_volume + whitening.log_occam
    half_widths = np.array([whitening.half_width(row) for row in influence])
    return Regression(log_evidence, weights, half_widths, whitening)


def test_known_noise_has_the_normal_likelihood():
    residuals = np.array([0.1, -0.4, 0.2])
    whitening = known_whitening(0.3, 3)
    log_likelihood = whitening.log_constant - np.sum(whitening.whiten(residuals) ** 2) / 2
    assert log_likelihood == pytest.approx(stats.norm.logpdf(residuals, scale=0.3).sum())
    assert whitening.half_width(np.array([3.0, 4.0, 0.0])) == pytest.approx(1.96 * 5, rel=1e-4)
    assert whitening.log_occam == 0


def test_the_likelihood_is_normalised_when_runs_differ_in_size():
    sizes = np.repeat([0.1, 0.5], COUNT // 2)
    data = sizes * noise("AR(1)", np.random.default_rng(0))
    whitening = regress(data, ONE_LAG, runs=2).whitening
    matrix = whitening.whiten(np.eye(COUNT))
    expected = np.linalg.slogdet(matrix / np.sqrt(2 * np.pi)).logabsdet
    assert whitening.log_constant == pytest.approx(expected)
    for run in np.split(whitening.whiten(data), 2):
        assert run.std() == pytest.approx(1, rel=0.15)


def test_in_white_noise_the_evidence_is_near_that_of_the_conjugate_model():
    """With a log variance uniform over a range of 20. White noise has a sixth of the prior."""
    data = 0.1 * noise("white", np.random.default_rng(0))
    squares = np.linalg.lstsq(ONE_LAG.T, data)[1][0]
    half_freedom = (COUNT - 3) / 2
    expected = special.gammaln(half_freedom) - half_freedom * np.log(np.pi * squares) - np.log(20)
    expected -= np.linalg.slogdet(2 * np.pi * 100**2 * ONE_LAG @ ONE_LAG.T).logabsdet / 2
    evidence = regress(data, ONE_LAG, prior_sd=100).log_evidence
    assert expected - np.log(6.1) < evidence < expected


def test_the_spectrum_is_the_same_from_any_fit_along_the_tangents():
    data = noise("drift", np.random.default_rng(0))
    residuals = data - data @ np.linalg.pinv(ONE_LAG) @ ONE_LAG
    first = fitted_whitening(data, residuals, ONE_LAG, [TIME])
    second = fitted_whitening(data, residuals + 0.3 * ONE_LAG[2], ONE_LAG, [TIME])
    assert first.whiten(data) == pytest.approx(second.whiten(data))


@pytest.mark.parametrize("kind", ["white", "AR(1)", "drift", "1/f"])
def test_evidence_and_intervals_are_calibrated(kind):
    random = np.random.default_rng(0)
    log_odds = []
    errors = []  # In half widths.
    for right, wrong in [(ONE_LAG, TWO_LAGS), (TWO_LAGS, ONE_LAG)] * 30:
        weights = random.normal(size=3)
        data = weights @ right + 0.03 * noise(kind, random)
        fit = regress(data, right)
        log_odds.append(fit.log_evidence - regress(data, wrong).log_evidence)
        errors.append(abs(fit.weights - weights)[1:] / fit.half_widths[1:])
    assert np.mean(np.array(log_odds) < -DECISIVE) <= 0.05
    assert np.mean(np.array(log_odds) > 0) >= 0.7
    assert np.mean(np.array(errors) < 1) >= 0.9
    # Exact intervals give 0.34. These allow for hidden drift, and may be about twice as wide.
    assert np.median(errors) > 0.15


@pytest.mark.parametrize("cutoff", [0.1, 0.3])
@pytest.mark.parametrize("is_known", [True, False])
def test_a_filter_does_not_favour_the_smoother_model(cutoff, is_known):
    smoother = np.array([np.ones(COUNT), lagged(lagged(PULSE, 5), 5), ONE_LAG[2]])
    sections = signal.butter(4, cutoff, output="sos")
    random = np.random.default_rng(0)
    for _ in range(4):
        data = signal.sosfiltfilt(sections, ONE_LAG.sum(axis=0) + 0.01 * noise("white", random))
        right = regress(data, ONE_LAG, cutoff=cutoff if is_known else None)
        wrong = regress(data, smoother, cutoff=cutoff if is_known else None)
        assert right.log_evidence > wrong.log_evidence
        kept = len(right.whitening.whiten(data))
        assert kept == len(wrong.whitening.whiten(data))
        assert 0.4 * cutoff < kept / COUNT < cutoff


def test_hum_is_found_where_there_is_some():
    white = noise("white", np.random.default_rng(0))
    hum = 2 * np.sin(0.31 * TIME + 1)
    assert np.std(regress(white + hum, ONE_LAG).whitening.hum - hum) < 0.2
    assert not regress(white, ONE_LAG).whitening.hum.any()


def test_the_unit_does_not_matter():
    data = ONE_LAG.sum(axis=0) + 0.1 * noise("drift", np.random.default_rng(0))
    data += 0.2 * np.sin(0.31 * TIME)
    microvolts = regress(data, ONE_LAG)
    volts = regress(1e-6 * data, ONE_LAG, prior_sd=1e-6)
    assert 1e6 * volts.half_widths == pytest.approx(microvolts.half_widths)
    assert volts.log_evidence + COUNT * np.log(1e-6) == pytest.approx(microvolts.log_evidence)


def test_without_noise_the_right_model_wins():
    data = ONE_LAG.sum(axis=0)
    assert regress(data, ONE_LAG).log_evidence > regress(data, TWO_LAGS).log_evidence + 100


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("parameters", [1, 4, 7])
@pytest.mark.parametrize("size", [0.0, 1.0])
def test_short_data_give_finite_results(count, parameters, size):
    random = np.random.default_rng(0)
    data = size * random.normal(size=count)
    tangents = random.normal(size=(parameters, count))
    residuals = data - data @ np.linalg.pinv(tangents) @ tangents
    whitening = fitted_whitening(data, residuals, tangents, [np.arange(count)])
    direction = whitening.whiten(tangents[0])
    results = whitening.log_constant, whitening.log_occam, whitening.half_width(direction)
    assert np.isfinite(results).all()


def test_a_whitening_survives_pickling():
    data = noise("1/f", np.random.default_rng(0))
    whitening = regress(data, ONE_LAG, cutoff=0.5).whitening
    copy = pickle.loads(pickle.dumps(whitening))
    assert np.array_equal(copy.whiten(data), whitening.whiten(data))
