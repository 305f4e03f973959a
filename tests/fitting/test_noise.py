import numpy as np
import pytest
from scipy import linalg, signal

from pcdyn.fitting.noise import Noise

N = 20_000


@pytest.mark.parametrize("correlation, white", [(0.0, 0.0), (0.9, 0.0), (-0.5, 0.0), (0.98, 2.0)])
@pytest.mark.parametrize("period", [5, 60, 1000])
def test_the_deviation_matches_the_true_covariance(correlation, white, period):
    shocks, extra = np.random.default_rng(0).normal(size=(2, N))
    series = (
        signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], shocks) + white * extra
    )
    covariance = correlation ** np.arange(N) + white**2 * (np.arange(N) == 0)
    direction = np.sin(2 * np.pi * np.arange(N) / period) * np.exp(-np.arange(N) / (2 * period))
    truth = np.sqrt(direction @ linalg.matmul_toeplitz(covariance, direction))
    estimate = Noise(series - series.mean(), np.ones((1, N))).deviation(direction)
    assert estimate == pytest.approx(truth, rel=0.15)
