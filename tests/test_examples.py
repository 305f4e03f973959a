"""The examples, at reduced size, against their known results."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.linalg import expm
from scipy.ndimage import zoom
from sklearn.datasets import load_digits

EXAMPLES = Path(__file__).parents[1] / "examples"
# A circuit that falls back on the masked engine warns.
IN_THE_KERNEL = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def results(request, tmp_path, monkeypatch):
    """What the example that a test is named after returns, once it has drawn its figure."""
    monkeypatch.chdir(tmp_path)
    name = request.node.name.removeprefix("test_")
    found = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](quick=True)
    plt.close("all")
    assert plt.imread(tmp_path / f"{name}.png").std() > 0
    return found


def test_each_example_has_a_test_and_a_place_in_the_gallery():
    gallery = (EXAMPLES.parent / "docs" / "gallery.md").read_text("utf-8")
    for example in EXAMPLES.glob("*.py"):
        assert f"test_{example.stem}" in globals()
        assert f"examples/{example.name})" in gallery and f"/{example.stem}.png)" in gallery


@pytest.mark.slow
def test_step_response(results):
    def peak(zeta):
        stiffness = np.array([[1 + 1 / 2.25, -1 / 2.25], [-1 / 2.25, 1 / 2.25]])
        friction = np.diag(2 * zeta * np.sqrt(0.08 * np.diag(stiffness)))
        a = np.block([[np.zeros((2, 2)), np.eye(2)], [-stiffness / 0.08, -friction / 0.08]])
        times = np.linspace(0, 6, 501)
        return max(1 - expm(a * (t - 1))[0, :2].sum() for t in times if 1 < t < 3.5)

    assert results[0] == pytest.approx(peak(0.25), rel=1e-4)
    assert results[1] == pytest.approx((peak(0.2501) - peak(0.2499)) / 0.0002, rel=1e-2)


@pytest.mark.slow
def test_fastest_settling(results):
    t, zeta = np.linspace(0, 40, 4001), np.linspace(0.5, 0.99, 491)[:, None]
    omega = np.sqrt(1 - zeta**2)
    miss = np.exp(-zeta * t) * (np.cos(omega * t) + zeta / omega * np.sin(omega * t))
    assert results == pytest.approx(zeta[(t * abs(miss)).sum(axis=1).argmin(), 0], abs=0.01)


def test_bogacz_tutorial(results):
    instant, neurons = (x["phi.state"] for x in results.values())
    expected = [1.79926283, 1.56924844, 1.567468375]
    np.testing.assert_allclose(np.asarray(instant)[[10, 50, 500]], expected, atol=1e-6, rtol=0)
    expected = [1.25360841, 0.97389037, 1.83842883, 1.55454199]
    np.testing.assert_allclose(
        np.asarray(neurons)[[50, 100, 200, 500]], expected, atol=1e-6, rtol=0
    )


def test_error_neurons_are_a_mass(results):
    linear, nonlinear = map(float, results)
    assert linear < 1e-8 and nonlinear > 0.3


@pytest.mark.slow
def test_pursuit(results):
    s = 0.6j * np.pi
    layers = {
        "Massless": 1 / (0.1 * s + 1),
        "Massive": 1 / (0.005 * s**2 + 0.1 * s + 1),
        "Generalised": (0.15 * s + 1) / (0.005 * s**2 + 0.15 * s + 1),
    }
    for name, layer in layers.items():
        loop = 6 * layer * np.exp(-0.1 * s) / s
        late = np.asarray(results[name].ts[-50:])
        swing = 10 * np.imag(loop / (1 + loop) * np.exp(s * (late - 3)))
        np.testing.assert_allclose(results[name]["eye.angle"][-50:], 5 + swing, atol=0.15)


@pytest.mark.slow
def test_pid_control(results):
    # With ζ = 0.5, the plant obeys ẍ + 2ẋ + 4x = 0, and the load gives it a speed of 1.
    since = np.maximum(np.asarray(results[1.0].ts) - 1, 0)
    expected = np.exp(-since) * np.sin(np.sqrt(3) * since) / np.sqrt(3)
    np.testing.assert_allclose(results[1.0]["plant.x"], expected, atol=1e-3)


@pytest.mark.slow
def test_deconvolution(results):
    cause = np.exp(-((np.asarray(results.ts) - 12) ** 2) / 4)
    np.testing.assert_allclose(results["brain.v.state"], cause, atol=0.1)
    np.testing.assert_allclose(results["brain.x.state"], results["world.x"], atol=0.03)


def test_alpha_rhythm(results):
    frequency, decay, deep = results
    assert (frequency, decay) == pytest.approx((10.456, 4.607), rel=1e-3)
    waves = np.stack([deep[f"y{level}.state"] for level in (1, 2, 3)])
    assert (np.diff(abs(waves).argmax(axis=1)) > 0).all()

    # The equation in the example's docstring, by the trapezoidal rule in steps of 0.1 ms.
    y, d, h = np.zeros((5, 10_241)), 120, 1e-4
    y[0, 340:441] = np.r_[0.5, np.ones(99), 0.5]
    for k in range(2 * d, y.shape[1] - 1):
        once, twice = (y[:, k - lag : k - lag + 2].mean(axis=1) for lag in (d, 2 * d))
        drive = (once[:-2] - twice[1:-1]) / 0.02 + once[2:] / 0.2
        y[1:-1, k + 1] = (y[1:-1, k] * (1 - h / 0.4) + h * drive) / (1 + h / 0.4)
    peaks = abs(waves).max(axis=1, keepdims=True)
    np.testing.assert_allclose(waves / peaks, y[1:-1, 2 * d :: 10] / peaks, atol=5e-3)
    # At 10 Hz each level lags the one below, by well under half a cycle.
    phases = waves @ np.exp(-20j * np.pi * np.asarray(deep.ts))
    lags = np.angle(phases[:-1] / phases[1:]) / (2 * np.pi)
    assert ((lags > 0.1) & (lags < 0.4)).all()


@pytest.mark.slow
def test_sampling(results):
    samples, zetas, rates = results
    assert len(samples) == 3
    for states in samples.values():
        assert states.mean() == pytest.approx(0.44, abs=0.015)
        assert states.var() == pytest.approx(0.2, rel=0.04)
    # A rate is 1 / (2 ∫ρ dt). With k = 5, ∫ρ = γ/k for u, and (γ/k + m/γ) / 2 for its square.
    friction = 2 * zetas * np.sqrt(5)
    expected = np.c_[5 / (2 * friction), 1 / (friction / 5 + 1 / friction)]
    np.testing.assert_allclose(rates, expected, rtol=0.25)
    assert np.mean(rates / expected) == pytest.approx(1, abs=0.08)


def test_oddball(results):
    """A tone's error is 1 minus its probability, and σ² is the residual's variance per channel."""
    q, ends = results
    oddball, many = 2 * q * (1 - q) / 10, (1 - q) / 10
    np.testing.assert_allclose(ends["deviant"], (1 - q) / oddball, rtol=0.05)
    np.testing.assert_allclose(ends["standard"], q / oddball, rtol=0.05)
    np.testing.assert_allclose(ends["one of many standards"], (1 - q) / many, rtol=0.05)
    assert (np.diff(ends["deviant"] - ends["one of many standards"]) * np.diff(q) < 0).all()


def test_rao_ballard(results):
    def oriented(fields):
        """The resultant of each field's power over orientations: 0 if round, 1 for a grating."""
        fy, fx = np.meshgrid(*[np.fft.fftfreq(16)] * 2, indexing="ij")
        power = abs(np.fft.fft2(fields - fields.mean(axis=(1, 2), keepdims=True))) ** 2
        return abs(np.sum(power * np.exp(2j * np.arctan2(fy, fx)), (1, 2))) / power.sum((1, 2))

    before, after = map(oriented, results)
    assert before.max() < 0.3 and np.median(after) > 0.4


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


def test_coba(results):
    assert 17 < results < 25


def test_cobahh(results):
    assert 28 < results < 45


def test_brunel(results):
    assert results == pytest.approx(37.95, rel=0.03)


@pytest.mark.slow
def test_microcircuit(results):
    """At a small scale every pair is connected several times, so only the rates' order holds."""
    assert (results[[0, 6]] < results[[1, 7]]).all() and 1 < results.mean() < 30


def test_vogels(results):
    assert results[0] > 15 and 3 < results[-10:].mean() < 4.5


@pytest.mark.slow
@IN_THE_KERNEL
def test_boerlin(results):
    run, x = results
    assert run.stats["engine"] == "events"
    error = np.asarray(x - run["readout.v"][:, 0])
    assert abs(x).max() == pytest.approx(10) and abs(error).max() < 0.5

    # The error drifts slowly, which the potential forgets. So compare them within spans of 20 ms.
    spans = np.reshape([run["cells[199:200].v"][:, 0], 0.1 * error], (2, -1, 200))
    v, expected = spans - spans.mean(axis=2, keepdims=True)
    assert np.std(v - expected) < 0.25 * np.std(expected)

    times, cells = map(np.asarray, run.spike_times("cells"))
    is_late = times > 3001
    assert (cells[is_late] % 200 >= 100).all()
    assert is_late.sum() == pytest.approx((~is_late).sum(), rel=0.05)

    # The spikes are irregular even while the signal is constant.
    is_held = (times > 400) & (times < 1400)
    intervals = np.concatenate([np.diff(times[is_held & (cells == k)]) for k in range(200)])
    assert intervals.std() > 0.5 * intervals.mean()


@pytest.mark.slow
@IN_THE_KERNEL
def test_hertaeg(results):
    def responses(run):
        """To a match, a prediction and vision, as shares of each cell's baseline."""
        rates = np.asarray(run["pyramidal.output"])[99::100]
        return rates[1::2] / rates[0] - 1

    assert all(run.stats["engine"] == "events" for run in results)
    before, after = map(responses, results[1:])
    assert before[0].mean() > 0.5 and abs(before[2]).mean() > 0.2
    assert abs(after[0]).mean() < 0.1 and abs(after[2]).mean() < 0.1
    assert after[1].min() > 0.4


@pytest.mark.slow
@IN_THE_KERNEL
def test_izhikevich_reward(results):
    assert results.stats["engine"] == "events"
    weights = np.asarray(results["excite.weight"])
    chosen, others = weights[:, 0], weights[-1, 1:]
    assert chosen[0] < 0.5 and chosen[-1] > 3
    # The others began at 1.
    assert others.mean() < 1 and np.mean(others > 3) < 0.1


@IN_THE_KERNEL
def test_clopath(results):
    assert results.stats["engine"] == "events"
    pre_first, post_first = np.reshape(results.state["synapses.weight"], (2, -1)) / 0.5 - 1
    assert abs(pre_first[0]) < 0.003 and post_first[0] < -0.02
    assert pre_first[-1] > 0.02 and post_first[-1] > 0.02
    assert (np.diff(pre_first) > 0).all()


@pytest.mark.slow
@IN_THE_KERNEL
def test_wang(results):
    assert results.stats["engine"] == "events"
    rates = 20 * np.reshape(results["e.spikes"][:, :480], (-1, 2, 240)).mean(axis=2)
    assert rates[:6].mean(axis=0).max() < 4
    # This is from 0.5 to 1 s after the stimulus.
    winner, loser = rates[-10:].mean(axis=0)
    assert winner > 8 and loser < 3


@pytest.mark.slow
@IN_THE_KERNEL
def test_diehl_cook(results):
    fields, accuracy = results
    digits = load_digits()
    means = [zoom(digits.images[digits.target == k].mean(axis=0), 2.5, order=1) for k in range(10)]
    middles = np.reshape(fields[..., 4:-4, 4:-4], (-1, 400))
    likeness = np.corrcoef(np.reshape(means, (10, 400)), middles)[10:, :10]
    assert np.median(likeness.max(axis=1)) > 0.7
    assert len(set(likeness.argmax(axis=1))) >= 6
    assert accuracy > 0.35


@IN_THE_KERNEL
def test_gap_junctions(results):
    def fano_factor(run):
        """Of the network's spikes in bins of 5 ms. Independent cells give about 1."""
        counts, _ = np.histogram(run.spike_times("cells")[0], 200, (2000, 3000))
        return counts.var() / counts.mean()

    assert all(run.stats["engine"] == "events" for run in results)
    two, apart, joined = results
    np.testing.assert_allclose(two["cells.v"][-1], [7.5, 2.5], rtol=1e-3)
    assert fano_factor(apart) < 2 and fano_factor(joined) > 30


def test_classify_digits(results):
    assert results > 0.85


def test_fill_in_digits(results):
    filled, true, known = results
    np.testing.assert_allclose(filled[:, known], true[:, known], atol=1e-6)
    # No guess that ignores the visible pixels can do better than each hidden one's variance.
    assert np.mean((filled - true)[:, ~known] ** 2) < 0.9 * true[:, ~known].var(axis=0).mean()


def test_relaxation_depth(results):
    assert results["massive"][-1] < 0.75 * results["massless"][-1]


def test_izhikevich_inertia(results):
    assert results.verdict == "massive-or-deeper"
    assert (results.massive.mass, results.massive.friction) == pytest.approx((62.5, 38.75), 0.01)


@pytest.mark.slow
def test_recover_surprise_gain(results):
    assert results["surprise.gain"] == pytest.approx(4, rel=0.02)


@pytest.mark.slow
def test_train_rates(results):
    assert abs(results["before"] - [10, 25, 40]).min() > 3
    np.testing.assert_allclose(results["trained"], [10, 25, 40], atol=2)
    np.testing.assert_allclose(results["trained, on new input"], [10, 25, 40], atol=5)


@pytest.mark.slow
def test_event_camera(results):
    assert 0 < results["With it"] < 0.8 * results["Without"]


@pytest.mark.slow
def test_own_study(results, tmp_path):
    assert [x["passed"] for x in results.to_dict()["criteria"]] == [True, False]
    assert "halves the jitter" in (tmp_path / "own-study" / "report.html").read_text("utf-8")
