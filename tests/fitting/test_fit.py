import itertools
import math

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, signal

import pcdyn as pc
from pcdyn.core.parameters import Domain
from pcdyn.fitting.coordinates import Coordinates

TS = np.sort(np.random.default_rng(0).uniform(0, 8, 200))
FREE = ["*.mass", "*.friction"]


def ringing(t, mass=0.25, friction=0.4):
    """The closed-form response of one underdamped layer to a step at t = 1."""
    age, decay = np.maximum(t - 1, 0), friction / (2 * mass)
    frequency = np.sqrt(1 / mass - decay**2)
    swing = np.cos(frequency * age) + decay / frequency * np.sin(frequency * age)
    return 1 - np.exp(-decay * age) * swing


def fit_layer(data, mass=0.08, friction=1.0, **options):
    model = pc.Hierarchy(u1=pc.Massive(mass, friction))
    return pc.fit(model, pc.Step(on=1.0), TS, {"u1.state": data}, **{"free": FREE} | options)


def noisy(seed, size=0.05, correlation=0.0):
    shocks = np.random.default_rng(seed).normal(0, size * np.sqrt(1 - correlation**2), len(TS))
    return ringing(TS) + signal.lfilter([1], [1, -correlation], shocks)


class Leak(pc.AbstractModel):
    """y' = input − rate y, with a square term that can blow up."""

    rate: jax.Array = pc.parameter(above=0)
    square: jax.Array = pc.parameter(0.0)
    idle: jax.Array = pc.parameter(1.0)

    def initial_flow(self):
        return {"y": jnp.zeros(())}

    def vector_field(self, flow, drive):
        return {"y": drive - self.rate * flow["y"] + self.square * flow["y"] ** 2}


def leaking(t, rate, on=0.0, amplitude=1.0):
    return amplitude * (1 - np.exp(-rate * np.maximum(t - on, 0))) / rate


@pytest.mark.parametrize("start", [(0.08, 1.0), (1e-3, 0.0), (1.0, 5.0)])
def test_clean_data_with_gaps_give_the_truth_in_float64(start):
    result = fit_layer(np.where(np.arange(len(TS)) % 4, ringing(TS), np.nan), *start)
    assert result.converged
    found = result["u1.mass"], result["u1.friction"], result["u1.damping_ratio"]
    np.testing.assert_allclose(found, (0.25, 0.4, 0.4), rtol=2e-7)
    assert pc.parameters(result.model)["u1.mass"] == pytest.approx(0.25)
    assert not jax.config.jax_enable_x64


def test_estimates_and_intervals_match_scipy_in_white_noise():
    ratios = []
    for data in map(noisy, range(10)):
        result = fit_layer(data)
        estimates, covariance = optimize.curve_fit(ringing, TS, data, p0=(0.25, 0.4))
        errors = np.sqrt(np.diag(covariance))
        # The search stops once a step would be under a hundredth of a standard error.
        assert (abs(list(result.estimates.values()) - estimates) < 0.02 * errors).all()
        widths = [np.ptp(result.intervals[path]) for path in result.estimates]
        ratios.append(widths / (2 * 1.96 * errors))
    np.testing.assert_allclose(np.median(ratios, axis=0), 1, atol=0.1)
    assert result.r2["u1.state"] == pytest.approx(1 - result.loss / data.var())
    assert "u1.damping_ratio" in str(result)


def test_a_fit_converts_to_a_table():
    result = fit_layer(noisy(1))
    expected = result["u1.damping_ratio"], *result.intervals["u1.damping_ratio"]
    np.testing.assert_array_equal(result.to_pandas().loc["u1.damping_ratio"], expected)
    assert fit_layer(noisy(1), mass=0.5, steps=1).to_pandas()["low"].isna().all()


@pytest.mark.parametrize("options", [{"free": 3}, {"weights": 3}])
def test_an_option_of_the_wrong_type_is_named(options):
    with pytest.raises(pc.InputError, match=r"u1\.state"):
        fit_layer(noisy(1), **options)


def test_a_batch_equals_single_fits_and_its_intervals_allow_for_correlation():
    data = np.stack([noisy(seed, correlation=0.8) for seed in range(60)])
    results = fit_layer(data, batch=True)
    assert results[7]["u1.mass"] == pytest.approx(fit_layer(data[7])["u1.mass"], rel=1e-9)
    for path, truth in ("u1.mass", 0.25), ("u1.damping_ratio", 0.4):
        low, high = np.array([result.intervals[path] for result in results]).T
        assert np.mean((low <= truth) & (truth <= high)) >= 0.85


def test_new_values_do_not_recompile(compilations):
    fit_layer(noisy(1))
    compilations.clear()
    result = fit_layer(noisy(2), mass=0.5, steps=1)
    assert not compilations
    assert not result.converged
    assert "Not converged" in result.message
    assert result.intervals == {}


def test_scaling_mass_friction_and_precision_together_is_named():
    result = fit_layer(noisy(1), free=[*FREE, "*.sigma"])
    assert result.inseparable == [("u1.mass", "u1.friction", "u1.sigma")]
    assert "cannot separate u1.mass, u1.friction, u1.sigma" in str(result)
    assert result.intervals["u1.mass"] == (0, math.inf)
    alone = fit_layer(noisy(1))
    assert alone.inseparable == []
    ratio = "u1.damping_ratio"
    assert result.intervals[ratio] == pytest.approx(alone.intervals[ratio], rel=1e-3)


def test_time_that_runs_backwards_is_named():
    model = pc.Hierarchy(u1=pc.Massive(0.08, 1.0))
    with pytest.raises(pc.InputError, match="ts must increase"):
        pc.fit(model, pc.Step(on=1.0), TS[::-1], {"u1.state": ringing(TS)}, free=FREE)


@pytest.mark.parametrize("heavy, friction", [("u1.state", 0.6), ("u2.state", 2.0)])
def test_tied_parameters_take_one_value(heavy, friction):
    """The two signals disagree about it, and the weights say which counts."""
    model = pc.Hierarchy(u1=pc.Massless(1.0), u2=pc.Massless(3.0))
    rates, shapes = np.linalg.eigh(np.array([[2, -1], [-1, 1]]))
    observed = {
        f"u{n + 1}.state": (1 - np.exp(-np.outer(TS, rates) / x)) @ (shapes[0] * shapes[n] / rates)
        for n, x in enumerate([0.6, 2.0])
    }
    weights = dict.fromkeys(observed, 1.0) | {heavy: 1e8}
    result = pc.fit(model, 1.0, TS, observed, tied="*.friction", weights=weights)
    assert result["*.friction"] == result["u1.friction"] == pytest.approx(friction, rel=1e-5)
    assert pc.parameters(result.model)["u2.friction"] == pytest.approx(friction, rel=1e-5)


@pytest.mark.parametrize("start", [0.0, 1e-12, 0.1 + 0.2 - 0.3, -1e-6])
@pytest.mark.slow
def test_conditions_have_their_own_inputs_times_and_parameters_even_from_near_zero(start):
    times = [TS, TS[:120]]
    first = leaking(TS, 2.0, amplitude=0.3) + leaking(TS, 2.0, on=1.2)
    second = leaking(times[1], 0.5, amplitude=0.3) + leaking(times[1], 0.5, on=0.7, amplitude=3)
    observed = [{"y": np.stack([first - 1e-4, first + 1e-4])}, {"y": second}]
    steps = [pc.Step(on=1.0, amplitude=x, baseline=start) for x in (1.0, 3.0)]
    free = {"free": ["square", "idle", "inputs.on"], "tied": "inputs.baseline"}
    result = pc.fit(Leak(1.0), steps, times, observed, **free, separate="rate")
    assert result.converged
    np.testing.assert_allclose(result["rate"], [2, 0.5], rtol=1e-5)
    np.testing.assert_allclose(result["inputs.on"], [1.2, 0.7], rtol=1e-5)
    assert result["inputs.baseline"] == pytest.approx(0.3, rel=1e-5)
    assert result["square"] == pytest.approx(0, abs=1e-3)
    assert result.unused == ("idle",)
    assert [len(x["y"]) for x in result.predictions] == [200, 120]
    assert result.models[1].rate == pytest.approx(0.5, rel=1e-3)
    with pytest.raises(pc.InputError, match=r"\.models"):
        _ = result.model


@pytest.mark.slow
def test_a_long_table_of_thirty_subjects_is_traced_as_one():
    calls, rates, parts = [], {"drug": 0.5, "control": 2.0}, []

    class Counted(Leak):
        def vector_field(self, flow, drive):
            calls.append(1)
            return super().vector_field(flow, drive)

    for n, (condition, rate) in itertools.product(range(30), rates.items()):
        time = np.arange(-4, 40 - n // 2) / 8
        response = 100 * (n + 1) * leaking(time, rate) - 65
        labels = {"subject": f"S{n}", "condition": condition}
        parts.append(pd.DataFrame(labels | {"t": time, "x": 1.0 * (time >= 0), "v": response}))
    data, by = pd.concat(parts).sort_values("t", kind="stable"), {"gain": "subject"}
    by |= {"rate": "condition"}
    result = pc.fit(Counted(1.0), "x", "t", {"y": "v"}, data=data, by=by, free="offset")
    assert len(calls) < 30
    assert result.labels == {"gain": [f"S{n}" for n in range(30)], "rate": list(rates)}
    np.testing.assert_allclose(result["gain"], 100 * np.arange(1, 31), rtol=1e-5)
    assert result["offset"] == pytest.approx(-65, rel=1e-5)
    assert result.to_pandas().loc["rate[drug]", "estimate"] == pytest.approx(0.5, rel=1e-5)


@pytest.mark.slow
def test_a_step_that_blows_up_is_retried_and_a_start_that_does_is_reported():
    # y' = 1 − y + 0.24 y² has its roots at 5/3 and 5/2. With a square of 0.4, y escapes by t = 8.
    growth = np.exp(0.2 * TS)
    observed = {"y": (growth - 1) / (0.6 * growth - 0.4)}
    options = {"free": "square", "max_steps": 1000, "solver": diffrax.Bosh3()}
    result = pc.fit(Leak(1.0, 0.0), 1.0, TS, observed, **options)
    assert result["square"] == pytest.approx(0.24, rel=1e-5)
    with pytest.raises(pc.SimulationError):
        pc.fit(Leak(1.0, 5.0), 1.0, TS, observed, **options)


@pytest.mark.slow
def test_an_optax_optimiser_minimises_a_robust_loss():
    data = leaking(TS, 2.0) + 5.0 * (np.arange(len(TS)) % 10 == 0)
    data[3] = np.nan
    expected = optimize.minimize_scalar(
        lambda rate: np.nansum(np.log(np.cosh(leaking(TS, rate) - data))), bounds=(0.5, 5)
    )
    options = {"optimizer": optax.adam(0.05), "loss": optax.log_cosh}
    options |= {"dt": 0.02, "solver": diffrax.Heun()}
    result = pc.fit(Leak(1.0), 1.0, TS, {"y": data}, free="rate", **options)
    assert result.converged
    assert result["rate"] == pytest.approx(expected.x, rel=1e-3)
    assert result.intervals == {}


@given(share=st.sampled_from([0, 0.3, 1]), z=st.floats(-10, 10))
@pytest.mark.parametrize("domain", [Domain(), Domain(low=2), Domain(high=5), Domain(2, 5)])
def test_coordinates_begin_at_the_start_and_stay_in_the_domain(domain, share, z):
    start = np.array([2.0 + 3 * share])
    space = Coordinates.around(start, np.array([domain.low]), np.array([domain.high]))
    assert space.values(space.of(start)) == pytest.approx(start)
    assert 0 < abs(space.slopes(space.of(start)).scale) < math.inf
    assert domain.contains(space.values(space.of(start) + z))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"free": "u1.mas"}, "Did you mean 'u1.mass'"),
        ({"free": []}, "Name the parameters"),
        ({"tied": "*.mass"}, "Name it once"),
        ({"data": np.ones(7)}, r"has shape \(7,\)"),
        ({"data": TS * np.nan}, "no samples"),
        ({"data": TS + np.inf}, "infinite"),
        ({"batch": True}, "first axis"),
        ({"by": {"gain": "subject"}}, "by needs labels"),
        ({"by": {"gain": "subjct"}, "design": {"subject": [1]}}, "Did you mean 'subject'"),
        ({"by": {"gain": "subject"}, "design": {"subject": [1, 2]}}, "design has 2 rows"),
        ({"loss": optax.huber_loss}, "needs an optimiser"),
        ({"optimiser": optax.adam(0.1)}, "Did you mean 'optimizer'"),
        ({"weights": {"u1.stat": 1}}, "Did you mean 'u1.state'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(pc.InputError, match=message):
        fit_layer(**{"data": ringing(TS)} | change)


def test_a_positive_start_near_zero_reaches_the_minimum():
    result = fit_layer(ringing(TS), mass=0.2, friction=1e-14)
    assert result.converged and result["u1.friction"] == pytest.approx(0.4)


@pytest.mark.parametrize("start", [0.0, 0.05])
def test_an_estimate_on_a_bound_has_the_interval_of_its_standard_error(start):
    covered, widths = [], []
    for seed in range(20):
        data = ringing(TS, friction=0) + np.random.default_rng(seed).normal(0, 0.05, len(TS))
        result = fit_layer(data, mass=0.24, friction=start)
        assert result.converged
        low, high = result.intervals["u1.friction"]
        _, covariance = optimize.curve_fit(ringing, TS, data, p0=(0.25, 0.0))
        covered.append(low == 0 == result.intervals["u1.damping_ratio"][0])
        widths.append((high - result["u1.friction"]) / (1.96 * covariance[1, 1] ** 0.5))
        assert result.intervals["u1.damping_ratio"][1] == pytest.approx(high, rel=0.02)
    assert np.mean(covered) >= 0.9
    assert np.median(widths) == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_a_mass_that_the_data_do_not_need_has_an_interval_from_zero():
    data = 1 - np.exp(-np.maximum(TS - 1, 0) / 0.4) + np.random.default_rng(2).normal(0, 0.02, 200)
    result = fit_layer(data)
    assert result.converged
    assert result.intervals["u1.mass"][0] == 0 and 1e-4 < result.intervals["u1.mass"][1] < 0.01
    low, high = result.intervals["u1.damping_ratio"]
    assert 2 < low < 20 and high == math.inf


@pytest.mark.parametrize("option", ["free", "separate", "tied"])
def test_a_dictionary_of_paths_is_refused(option):
    with pytest.raises(pc.InputError, match="values would be ignored"):
        fit_layer(ringing(TS), **{option: {"u1.sigma": 2.0}})
