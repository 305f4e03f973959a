"""Priors, bounds and profiles, against direct minimisation of closed forms."""

import subprocess
import sys

import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pcdyn as pc

TS = np.linspace(0, 3, 60)
NOISE = 0.2
MODEL = pc.Hierarchy(u=pc.Massless(1.0))


def rising(friction, amplitude=1.0):
    return amplitude * (1 - np.exp(-TS / friction))


DATA = np.random.default_rng(0).normal(rising(0.5), NOISE)


def fit_rise(data=DATA, **options):
    return pc.fit(MODEL, pc.Step(on=0.0), TS, {"u.state": data}, **{"free": "u.friction"} | options)


def deviance(friction, amplitude=1.0, data=DATA):
    return np.sum((data - rising(friction, amplitude)) ** 2) / NOISE**2


def test_the_estimate_is_the_mode_in_the_log_of_a_positive_parameter():
    fit = fit_rise(priors={"*.friction": dist.LogNormal(0.0, 0.2)}, noise=NOISE)
    mode = optimize.minimize_scalar(lambda z: deviance(np.exp(z)) + (z / 0.2) ** 2).x
    assert fit["u.friction"] == pytest.approx(np.exp(mode), rel=2e-3)
    expected = stats.norm.logpdf(DATA, rising(fit["u.friction"]), NOISE).sum()
    assert fit.log_likelihood == pytest.approx(expected)


def test_a_prior_on_an_input_is_conjugate():
    prior = dist.Normal(2.0, 0.05)
    fit = fit_rise(free="inputs.amplitude", priors={"inputs.amplitude": prior}, noise=NOISE)
    shape = rising(1.0)
    variance = 1 / (shape @ shape / NOISE**2 + 1 / 0.05**2)
    mean = variance * (shape @ DATA / NOISE**2 + 2 / 0.05**2)
    half = 1.96 * variance**0.5
    assert fit.intervals["inputs.amplitude"] == pytest.approx((mean - half, mean + half), rel=1e-3)
    assert fit.covariance.iloc[0, 0] == pytest.approx(variance, rel=1e-4)

    covariance = NOISE**2 * np.eye(len(TS)) + 0.05**2 * np.outer(shape, shape)
    evidence = stats.multivariate_normal.logpdf(DATA, 2 * shape, covariance)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-3)


@pytest.mark.parametrize("bounds", [(0.8, 2.0), (0.8, None), (1.5, 4.0)])
def test_an_estimate_and_its_intervals_stay_within_the_bounds(bounds):
    fit = fit_rise(bounds={"u.friction": bounds})
    assert fit.converged
    for low, high in fit.intervals["u.friction"], fit.profile()["u.friction"]:
        assert bounds[0] <= low <= fit["u.friction"] <= high <= (bounds[1] or np.inf)
    assert fit["u.friction"] < 1.5 * bounds[0]


@pytest.mark.slow
def test_bounds_hold_under_a_loss_of_ones_own():
    options = {"optimizer": optax.adam(0.05), "loss": optax.huber_loss}
    fit = fit_rise(bounds={"u.friction": (0.8, 2.0)}, **options)
    assert fit["u.friction"] == pytest.approx(0.8, abs=0.002)
    with pytest.raises(pc.InputError, match="no model of its noise"):
        _ = fit.log_likelihood


def test_a_parameter_without_effect_keeps_its_prior_and_leaves_the_evidence_alone():
    priors = {"u.friction": dist.LogNormal(0.0, 1.0)}
    late = pc.Step(on=0.0, off=50.0)
    arguments = MODEL, late, TS, {"u.state": DATA}
    without = pc.fit(*arguments, free="u.friction", priors=priors)
    fit = pc.fit(
        *arguments, free=["u.friction", "inputs.off"], priors=priors, bounds={"*.off": (10, 20)}
    )
    assert fit.unused == ("inputs.off",)
    assert fit.intervals["inputs.off"] == pytest.approx((10.25, 19.75), abs=0.01)
    assert fit.log_evidence == pytest.approx(without.log_evidence, abs=0.01)


def test_a_profile_ends_where_the_deviance_has_risen_by_the_critical_amount():
    slow = np.random.default_rng(1).normal(rising(1.5), NOISE)
    fit = fit_rise(slow, free=["u.friction", "inputs.amplitude"], noise=NOISE)

    def profiled(friction):
        shape = rising(friction)
        return deviance(friction, shape @ slow / (shape @ shape), slow)

    best = float(fit["u.friction"])
    ends = [
        optimize.brentq(lambda x: profiled(x) - profiled(best) - 1.96**2, best, far)
        for far in (0.01, 100)
    ]
    assert_allclose(fit.profile("u.friction")["u.friction"], ends, rtol=0.02)
    assert ends[1] > 1.1 * fit.intervals["u.friction"][1]  # A line would not have done.


def test_a_profile_is_open_where_the_data_set_no_limit():
    ramp = np.random.default_rng(0).normal(TS / 3, 0.05)
    fit = fit_rise(ramp, free=["u.friction", "gain"], steps=500)
    low, high = fit.profile("u.friction")["u.friction"]
    assert 1 < low < fit["u.friction"] and high == np.inf


def test_profiles_of_a_misfit_depend_neither_on_the_start_nor_on_their_order():
    ts = np.linspace(0, 6, 200)
    age = np.maximum(ts - 1, 0)
    bump = 0.3 * np.exp(-((ts - 4) ** 2) / 0.1)
    data = np.random.default_rng(0).normal(1 - np.exp(-age) * np.cos(3 * age) + bump, 0.02)

    def profiles(start, order):
        model = pc.Hierarchy(u=pc.Massive(*start))
        fit = pc.fit(model, pc.Step(on=1.0), ts, {"u.state": data}, free=["*.mass", "*.friction"])
        return {path: fit.profile(path)[path] for path in order}

    paths = ["u.mass", "u.friction", "u.damping_ratio"]
    first = profiles((0.05, 1.0), paths)
    second = profiles((0.3, 0.1), paths[::-1])
    for path in paths:
        assert_allclose(first[path], second[path], rtol=0.01)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"priors": {"u.sigma": dist.Normal()}}, r"free parameter 'u\.sigma'"),
        ({"priors": {"u.friction": (0, 1)}}, "goes in bounds="),
        ({"priors": {"u.friction": stats.norm()}}, "numpyro.distributions"),
        ({"priors": {"u.friction": dist.Poisson(1.0)}}, "continuous"),
        ({"priors": {"u.friction": dist.Normal(np.ones(3))}}, r"shape \(3,\)"),
        ({"priors": {"u.friction": dist.Normal(-5.0)}}, "of its mass"),
        ({"priors": [dist.Normal()]}, "dictionary by path"),
        ({"bounds": {"u.friction": (2, 1)}}, "low below high"),
        ({"bounds": {"u.friction": 2}}, r"\(low, high\)"),
        ({"bounds": {"u.friction": (-2, -1)}}, "lies from 0 to inf"),
        ({"bounds": {"u.friction": (0, 1)}, "weights": {"u.state": 2}}, "Leave out weights"),
        ({"noise": -1}, "above 0"),
        ({"starts": 0}, "starts must be"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(pc.InputError, match=message):
        fit_rise(**change)


def test_evidence_names_what_lacks_a_prior():
    fit = fit_rise(free=["u.friction", "gain"], bounds={"u.friction": (0, 5)})
    with pytest.raises(pc.InputError, match="bounds= for gain"):
        _ = fit.log_evidence


@pytest.mark.slow
def test_numpyro_is_not_loaded_by_a_fit_without_its_distributions():
    script = """
import sys, numpy as np, pcdyn as pc
ts = np.linspace(0, 3, 60)
model = pc.Hierarchy(u=pc.Massless(1.0))
str(pc.fit(model, 1.0, ts, {"u.state": ts}, free="*.friction", bounds={"*": (0, 9)}, starts=2))
assert "numpyro" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def evoked(ts):
    """Smooth bumps, which no single layer describes, in hardly any noise."""
    bumps = np.exp(-((ts - 0.07) ** 2) / 4e-4) - 1.5 * np.exp(-((ts - 0.12) ** 2) / 9e-4)
    return np.random.default_rng(0).normal(bumps, 1e-3)


def fit_evoked(**options):
    ts = np.arange(200) / 600
    model = pc.Hierarchy(u=pc.Massive(3e-4, 0.01))
    usual = {"free": ["*.mass", "*.friction", "inputs.on"], "readout": pc.Readout("u.velocity")}
    return pc.fit(model, pc.Step(on=0.04), ts, {"meg": evoked(ts)}, **usual | options)


WIDE = {"*.mass": (1e-6, 1e-2), "*.friction": (1e-4, 1), "inputs.on": (0, 0.15)}


def test_bounds_do_not_let_the_noise_model_take_the_response_that_a_poor_model_misses():
    plain = fit_evoked(starts=8)
    bounded = fit_evoked(starts=8, bounds=WIDE)
    assert plain.r2["meg"] > 0.7
    assert bounded.r2["meg"] > plain.r2["meg"] - 0.1
    assert "weigh all frequencies alike" in " ".join(str(bounded).split())
    assert "rests on finer detail" in " ".join(
        str(pc.compare_fits({"a": bounded, "b": bounded})).split()
    )
    low, high = bounded.profile("u.mass")["u.mass"]
    assert 1e-6 <= low < bounded["u.mass"] < high <= 1e-2


def test_more_starts_never_give_less_evidence():
    one = fit_evoked(bounds=WIDE).log_evidence
    assert fit_evoked(bounds=WIDE, starts=8).log_evidence > one - 0.5


def test_starts_cover_wide_bounds_evenly_in_the_logarithm():
    fit = fit_rise(bounds={"u.friction": (1e-9, 1e9)}, starts=19, noise=NOISE)
    starts = fit._estimate.method.priors.spread(np.ones(1), 18)
    assert sorted(np.floor(np.log10(starts[:, 0]))) == list(range(-9, 9))


def test_the_r2_tolerance_chooses_the_estimate_and_leaves_the_evidence():
    close = fit_evoked(bounds=WIDE, r2_tolerance=0)
    loose = fit_evoked(bounds=WIDE, r2_tolerance=1)
    assert close.r2["meg"] > loose.r2["meg"] + 0.05
    assert close.log_evidence == loose.log_evidence


def test_priors_bound_what_the_data_leave_open_under_white_noise_too():
    # Only the product of a friction and its factor matters, so the priors alone share it out.
    priors = {"u.friction": dist.LogNormal(-4.0, 2.0), "*.factor": dist.LogNormal(0.0, 0.1)}
    free = ["u.mass", "u.friction", "u.friction.factor"]
    fit = fit_evoked(free=free, priors=priors, bounds={"u.mass": (1e-6, 1e-2)}, r2_tolerance=0)
    assert "weigh all frequencies alike" in " ".join(str(fit).split())
    low, high = fit.intervals["u.friction.factor"]
    assert np.log(high / low) == pytest.approx(2 * 1.96 * 0.1, rel=0.05)
