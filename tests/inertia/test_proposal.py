import numpy as np
import pytest
from scipy import signal

import pcdyn as pc

TIME = np.arange(400) / 1000
STEP = 1.0 * (np.arange(400) >= 50)


def massive(stimulus):
    return signal.lsim(([1], [1e-4, 0.012, 1]), stimulus, TIME, interp=False)[1]


def delayed(stimulus, fine=100):
    """15 u̇ = x − 0.08 u − 0.92 u(t − 12), in ms, by the trapezoid rule."""
    lags = np.zeros(12 * fine + 2)
    lags[:2], lags[-2:] = 30 * fine * np.array([1, -1]) + 0.08, 0.92
    return signal.lfilter([0, 2], lags, np.repeat(stimulus, fine))[::fine]


@pytest.mark.parametrize("truth, wrong", [(massive, "delayed"), (delayed, "massive")])
def test_the_designed_stimulus_gives_five_times_a_steps_deviance(truth, wrong):
    result = pc.compare(TIME, STEP, np.random.default_rng(0).normal(truth(STEP), 0.03))
    assert result.verdict == "massive-or-delayed"
    proposal = pc.separating_stimulus(result)
    np.testing.assert_allclose(proposal.time, TIME, atol=1e-12)
    assert not proposal.stimulus[:50].any()
    assert 0 <= proposal.stimulus.min() < proposal.stimulus.max() <= 1

    def misfit(stimulus):
        fit = pc.compare(TIME, stimulus, clean := truth(stimulus)).fits[wrong]
        return np.sum((fit.fitted - clean) ** 2)

    assert misfit(proposal.stimulus) > 5 * misfit(STEP)


def test_a_massless_response_leaves_nothing_to_separate():
    result = pc.compare(TIME, STEP, signal.lfilter([0, 0.1], [1, -0.9], STEP))
    with pytest.raises(pc.InputError, match="nothing to separate"):
        pc.separating_stimulus(result)
