"""Fits to the spectrum of a warm model, on exact simulations that use nothing of pcdyn."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, signal, stats

import pcdyn as pc

DT = 0.01
TRUTH = {"u.mass": 1e-3, "u.friction": 0.03, "u.temperature": 0.5}
ALL = ["*.mass", "*.friction", "*.temperature"]
MASSIVE = pc.Hierarchy(u=pc.Massive(3e-3, 0.1, temperature=1.0))
MASSLESS = pc.Hierarchy(u=pc.Massless(0.1, temperature=1.0))
PRIORS = {"*.friction": dist.LogNormal(-3.0, 1.0), "*.temperature": dist.LogNormal(0.0, 1.0)}


def oscillator(mass=1e-3, friction=0.03, temperature=0.5):
    """A and the covariance rate Q in dx = A x dt + noise, for m ü + γ u̇ + u = √(2γT) ξ."""
    drift = np.array([[0, 1], [-1 / mass, -friction / mass]])
    return drift, np.diag([0, 2 * friction * temperature / mass**2])


def relaxation(friction=0.03, temperature=0.5):
    return np.array([[-1 / friction]]), np.array([[2 * temperature / friction]])


def sampled(system, shape, seed=0, dt=DT):
    """Stationary samples of every variable, in `shape` with time last, by the exact transition."""
    drift, rate = system
    rng = np.random.default_rng(seed)
    steady = linalg.solve_continuous_lyapunov(drift, -rate)
    step = linalg.expm(drift * dt)
    zero = np.zeros(len(drift))
    kicks = rng.multivariate_normal(zero, steady - step @ steady @ step.T, shape)
    kicks[..., 0, :] = rng.multivariate_normal(zero, steady, shape[:-1])
    for i in range(1, shape[-1]):
        kicks[..., i, :] += kicks[..., i - 1, :] @ step.T
    return kicks


def noisy(data, sd):
    return np.random.default_rng(1).normal(data, sd)


def times(data, dt=DT):
    return dt * np.arange(data.shape[-1])


def exact_log_likelihood(system, data, noise):
    """That of the first variables, from their whole covariance. `data` is [times, channels]."""
    drift, rate = system
    count, channels = data.shape
    steady = linalg.solve_continuous_lyapunov(drift, -rate)
    by_lag = np.array([linalg.expm(drift * DT * lag) @ steady for lag in range(count)])
    by_lag = by_lag[:, :channels, :channels]
    lags = np.subtract.outer(np.arange(count), np.arange(count))
    blocks = np.where((lags >= 0)[..., None, None], by_lag[lags], by_lag[-lags].swapaxes(2, 3))
    covariance = blocks.swapaxes(1, 2).reshape(data.size, -1) + noise**2 * np.eye(data.size)
    seen = ~np.isnan(data.ravel())
    factor = stats.Covariance.from_cholesky(np.linalg.cholesky(covariance[np.ix_(seen, seen)]))
    return stats.multivariate_normal(cov=factor).logpdf(data.ravel()[seen])


def assert_near(fit, truth):
    """Each true value lies within one and a half of its interval's half-widths."""
    assert fit.converged
    for path, value in truth.items():
        low, high = fit.intervals[path]
        assert np.all(high - low < abs(np.array(value))), path
        assert np.all(abs(fit[path] - value) < 0.75 * (high - low)), path


def test_mass_is_measured_at_rest():
    data = noisy(sampled(oscillator(), (4000,))[:, 0], 0.1)
    fit = pc.fit(MASSIVE, 0.0, times(data), {"u.state": data}, free=ALL)
    assert_near(fit, TRUTH | {"u.damping_ratio": 0.03 / (2 * np.sqrt(1e-3))})
    assert_allclose(fit.profile("u.mass")["u.mass"], fit.intervals["u.mass"], rtol=0.01)
    assert "u.temperature" in str(fit)
    assert pickle.loads(pickle.dumps(fit)).log_likelihood == pytest.approx(fit.log_likelihood)


@pytest.mark.slow
def test_a_short_series_with_gaps_has_the_exact_likelihood_and_its_maximum():
    data = noisy(sampled(oscillator(), (200,))[:, 0], 0.2)
    data[[3, 50, 51, 52, 120]] = np.nan
    fit = pc.fit(MASSIVE, 0.0, times(data), {"u.state": data}, free=ALL)

    def cost(logs):
        *parameters, noise = np.exp(logs)
        return -exact_log_likelihood(oscillator(*parameters), data[:, None], noise)

    best = optimize.minimize(cost, np.log([*TRUTH.values(), 0.2]), tol=1e-3)
    assert_allclose([fit[path] for path in TRUTH], np.exp(best.x[:3]), rtol=0.005)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=0.01)


@pytest.mark.parametrize("friction", [0.007, 0.3])
def test_a_massless_tail_is_folded_and_a_slow_one_does_not_leak(friction):
    data = noisy(sampled(relaxation(friction), (300,))[:, 0], 0.01)
    fit = pc.fit(MASSLESS, 0.0, times(data), {"u.state": data}, free=ALL[1:], noise=0.01)
    system = relaxation(float(fit["u.friction"]), float(fit["u.temperature"]))
    exact = exact_log_likelihood(system, data[:, None], 0.01)
    assert fit.log_likelihood == pytest.approx(exact, abs=0.05)


def test_correlated_layers_have_the_exact_joint_likelihood():
    """With F = u² / 2 + (u − v)² / 2 and unequal temperatures, one layer leads the other."""
    model = pc.Hierarchy(u=pc.Massless(0.1, temperature=1.0), v=pc.Massless(0.1, temperature=1.0))

    def system(frictions, temperatures):
        drift = np.array([[-2, 1], [1, -1]]) / np.array(frictions)[:, None]
        return drift, np.diag(2 * np.array(temperatures) / frictions)

    data = noisy(sampled(system([0.05, 0.03], [2.0, 0.2]), (300,)), 0.05)
    data[40:45, 0] = np.nan
    observed = {"u.state": data[:, 0], "v.state": data[:, 1]}
    fit = pc.fit(model, 0.0, times(data.T), observed, free=ALL[1:], noise=0.05)
    fitted = [[fit[f"{x}.{name}"] for x in "uv"] for name in ("friction", "temperature")]
    assert fit.log_likelihood == pytest.approx(
        exact_log_likelihood(system(*fitted), data, 0.05), abs=0.05
    )
    assert_near(fit, {"u.friction": 0.05, "v.friction": 0.03, "v.temperature": 0.2})


@pytest.mark.slow
def test_estimates_are_unbiased_and_intervals_cover():
    data = noisy(sampled(oscillator(), (100, 1000))[..., 0], 0.1)
    fits = pc.fit(MASSIVE, 0.0, times(data), {"u.state": data}, free=ALL, batch=True)
    covered = []
    for path, value in TRUTH.items():
        errors = np.log([fit[path] / value for fit in fits])
        assert abs(errors.mean()) < 0.35 * errors.std()
        covered += [fit.intervals[path][0] < value < fit.intervals[path][1] for fit in fits]
    assert 0.9 <= np.mean(covered) <= 0.98


@pytest.mark.slow
def test_evidence_tells_whether_there_is_mass():
    data = [sampled(system, (2000,))[:, 0] for system in (oscillator(), relaxation())]
    data = noisy(np.array(data), 0.1)

    def evidences(model, priors):
        observed = {"u.state": data}
        fits = pc.fit(model, 0.0, times(data), observed, free=[*priors], priors=priors, batch=True)
        return np.array([fit.log_evidence for fit in fits])

    massive = evidences(MASSIVE, PRIORS | {"*.mass": dist.LogNormal(-7.0, 1.5)})
    of_massive_data, of_massless_data = massive - evidences(MASSLESS, PRIORS)
    assert of_massive_data > 50
    assert of_massless_data < -1


@pytest.mark.slow
def test_evidence_is_the_integral_of_the_exact_likelihood():
    data = noisy(sampled(relaxation(), (100,))[:, 0], 0.4)
    model = pc.Hierarchy(u=pc.Massless(0.03, temperature=1.0))
    priors = {"*.temperature": PRIORS["*.temperature"]}
    fit = pc.fit(model, 0.0, times(data), {"u.state": data}, free=[*priors], priors=priors)

    # The log of the temperature is standard normal, and the noise is uniform up to the data's size.
    logs = np.linspace(-2.5, 1, 15)
    noises = data.std() * (np.arange(15) + 0.5) / 15
    table = [
        [exact_log_likelihood(relaxation(0.03, np.exp(x)), data[:, None], sd) for sd in noises]
        for x in logs
    ]
    integral = stats.norm.pdf(logs) @ np.exp(table).mean(axis=1) * (logs[1] - logs[0])
    assert fit.log_evidence == pytest.approx(np.log(integral), abs=0.3)


def test_trials_with_a_stimulus_in_conditions_of_their_own_temperature():
    ts = DT * np.arange(-20, 60)
    response = 1 - np.exp(-np.maximum(ts, 0) / 0.03)
    observed = [
        {"u.state": 5 + 3 * (response + sampled(relaxation(0.03, x), (30, 80), seed)[..., 0])}
        for seed, x in enumerate([0.02, 0.08])
    ]
    free = ["u.friction", "gain", "offset"]
    fit = pc.fit(MASSLESS, pc.Step(on=0.0), ts, observed, free=free, separate="u.temperature")
    assert_near(fit, {"u.friction": 0.03, "u.temperature": [0.02, 0.08], "gain": 3, "offset": 5})


@pytest.mark.parametrize("is_settled", [True, False])
def test_a_constant_input_may_have_been_there_before_the_recording(is_settled):
    data = sampled(relaxation(), (2000,))[:, 0]
    mean = 20 - (0 if is_settled else 20) * np.exp(-times(data) / 0.03)
    fit = pc.fit(MASSLESS, 20.0, times(data), {"u.state": mean + data}, free=ALL[1:])
    assert_near(fit, {"u.friction": 0.03, "u.temperature": 0.5})
    assert fit.predictions[0]["u.state"][0] == pytest.approx(mean[0], abs=1e-6)


def test_at_rest_the_spectrum_is_fitted_with_a_fixed_temperature_and_in_any_unit():
    data = 1e-6 * (4 + sampled(relaxation(0.03, 1.0), (2000,))[:, 0])
    observed = {"u.state": data}
    fit = pc.fit(MASSLESS, 0.0, times(data), observed, free=["u.friction", "gain", "offset"])
    assert_near(fit, {"u.friction": 0.03, "gain": 1e-6, "offset": 4e-6})

    both = pc.fit(MASSLESS, 0.0, times(data), observed, free=[*ALL[1:], "gain", "offset"])
    assert both.inseparable == [("u.temperature", "gain")]


def test_a_readout_has_filters_and_a_weight_that_hides_the_temperature():
    data = noisy(sampled(oscillator(), (6000,))[:, 0], 0.1)
    data = signal.sosfiltfilt(signal.butter(4, 15, fs=1 / DT, output="sos"), data)
    data = signal.sosfilt(signal.butter(1, 0.5, "high", fs=1 / DT, output="sos"), data)
    data = 40 * data + 7
    readout = pc.Readout("u.state", lowpass=pc.LowPass(15), highpass=pc.HighPass(0.5, "causal", 1))
    fit = pc.fit(MASSIVE, 0.0, times(data), {"eeg": data}, readout=readout, free=ALL)
    assert_near(fit, {"u.mass": 1e-3, "u.friction": 0.03})
    assert fit.unused == ("u.temperature",)
    weight = fit.readout_weights["eeg"].iloc[0, 0]
    assert weight**2 * fit["u.temperature"] == pytest.approx(40**2 * 0.5, rel=0.15)


def test_an_amplifiers_lowpass_acts_before_the_aliases_fold():
    fine = sampled(relaxation(), (100_000,), dt=DT / 40)[:, 0]
    data = signal.sosfilt(signal.butter(2, 60, fs=40 / DT, output="sos"), fine)[::40]
    readout = pc.Readout("u.state", lowpass=pc.LowPass(60, "causal", 2))
    fit = pc.fit(MASSLESS, 0.0, times(data), {"eeg": data}, readout=readout, free="u.friction")
    assert_near(fit, {"u.friction": 0.03})


@pytest.mark.slow
def test_a_delay_is_measured_at_rest_from_starts_of_which_some_are_unstable():
    """γ u̇ = −u(t − 2d) + noise, by Euler steps that are a twentieth of a sample."""
    step = DT / 20
    feedback = np.r_[1, -1, np.zeros(59), step / 0.03]
    kicks = np.random.default_rng(0).normal(0, np.sqrt(2 * 0.5 * step / 0.03), 62_000)
    data = signal.lfilter([1], feedback, kicks)[2000::20]

    def fitted(delay, **options):
        model = pc.Hierarchy(u=pc.Massless(0.05, delay=delay, temperature=1.0))
        free = [*ALL[1:], "u.delay"]
        return pc.fit(model, 0.0, times(data), {"u.state": data}, free=free, **options)

    fit = fitted(0.01, starts=8)
    assert_near(fit, {"u.friction": 0.03, "u.delay": 0.015, "u.temperature": 0.5})
    assert fit.agreement.failed > 0
    with pytest.raises(pc.SimulationError, match="not stable here"):
        fitted(0.1)


@pytest.mark.slow
def test_a_nonlinear_model_is_linearised_at_its_equilibrium():
    """With g = tanh, the stiffness at an input x is (1 − x²)²."""
    stiffness = (1 - 0.6**2) ** 2
    data = sampled(relaxation(0.03 / stiffness, 1e-4 / stiffness), (4000,))[:, 0]
    model = pc.Hierarchy(u=pc.Massless(0.1, predict=jnp.tanh, temperature=1.0))
    fit = pc.fit(model, 0.6, times(data), {"u.state": np.arctanh(0.6) + data}, free=ALL[1:])
    assert_near(fit, {"u.friction": 0.03, "u.temperature": 1e-4})


NOISE = np.random.default_rng(0).normal(size=50)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ts": np.arange(50.0) ** 2}, "evenly spaced"),
        ({"observed": {"u.state": np.ones(50)}}, "is flat"),
        ({"observed": {"u.state": NOISE, "u.error": [NOISE, NOISE]}}, "simultaneous"),
        ({"readout": pc.Readout(["u.state", "u.error"])}, "one unit"),
        ({"weights": {"u.state": 2.0}}, "Leave out weights"),
        ({"loss": np.subtract}, "loss of your own"),
    ],
)
def test_what_has_no_spectrum_is_refused(changes, message):
    arguments = {"ts": times(NOISE), "observed": {"u.state": NOISE}} | changes
    with pytest.raises(pc.InputError, match=message):
        pc.fit(MASSLESS, 0.0, free=ALL[1:], **arguments)
