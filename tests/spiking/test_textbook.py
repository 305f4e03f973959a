"""The textbook circuits in examples/, against their known results."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def results(request, tmp_path, monkeypatch):
    """What the example that a test is named after returns, once it has drawn its figure."""
    monkeypatch.chdir(tmp_path)
    name = request.node.name.removeprefix("test_")
    found = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](quick=True)
    plt.close("all")
    assert plt.imread(tmp_path / f"{name}.png").std() > 0
    return found


def test_cuba(results):
    assert 4.8 < len(results.spike_times("cells")[0]) / 4000 < 6.5


def test_izhikevich_2003(results):
    """Plain Euler steps give about 8.6 Hz, and the paper's half steps of v give 7.7."""
    assert len(results.spike_times("cells")[0]) / 1000 == pytest.approx(8.6, rel=0.07)


def test_song_stdp(results):
    first, last = (np.histogram(results[k], 10, (0, 1))[0] for k in (0, -1))
    assert first.max() < 1.6 * first.min()
    assert min(last[0], last[-1]) > 2 * last[3:7].max()


def test_tsodyks_markram(results):
    expected = {
        "depressing": [0.67, 0.26831, 0.14969, 0.11466, 0.099982],
        "facilitating": [0.1, 0.17435, 0.22200, 0.25053, 0.335522],
    }
    for name, efficacies in expected.items():
        peaks = np.reshape(results[f"{name}.current"], (40, -1)).max(axis=1)
        np.testing.assert_allclose(peaks[:4], efficacies[:4], atol=1e-5)
        assert peaks[-1] == pytest.approx(efficacies[-1], rel=1e-3)


def test_spiking_classifier(results):
    accuracy, weights = results
    assert accuracy > 0.9
    # Some have changed sign, by a gradient that only the surrogate gives.
    first = np.random.default_rng(0).normal(0, 0.3, 64 * 64)
    assert np.mean(first * weights["see.weight"] < 0) > 0.03
