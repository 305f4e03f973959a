"""Fits of hierarchies without mass, with a temperature or a nonlinearity, and of epochs."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pcdyn as pc

TS = np.linspace(-0.2, 0.6, 161)
MASSLESS = pc.Hierarchy(u=pc.Massless(friction=0.1))


def rising(ts, on):
    return 1 - np.exp(-np.maximum(ts - on, 0) / 0.05)


@pytest.mark.parametrize("on", [0.0, -0.1])
def test_an_epoch_with_a_baseline_gives_the_friction_and_prints(on):
    data = np.random.default_rng(0).normal(rising(TS, on), 0.01)
    fit = pc.fit(MASSLESS, pc.Step(on=on), TS, {"u.state": data}, free="u.friction")
    low, high = fit.intervals["u.friction"]
    assert 0.048 < low < 0.05 < high < 0.052
    assert "u.friction" in str(fit)
    assert list(fit.to_pandas().index) == ["u.friction"]


def test_each_recording_of_a_table_starts_at_its_own_first_time():
    epochs = [
        pd.DataFrame({"t": ts, "y": rising(ts, min(ts[0], 0))}) for ts in (TS, TS[20:], TS[50:])
    ]
    fit = pc.fit(MASSLESS, 1.0, "t", {"u.state": "y"}, data=pd.concat(epochs), free="u.friction")
    assert fit["u.friction"] == pytest.approx(0.05, rel=1e-4)


def test_a_model_without_mass_has_no_ratios_under_jit():
    assert jax.jit(lambda model: model.damping_ratios())(MASSLESS) == {}


WARM = pc.Hierarchy(u=pc.Massless(friction=0.1, temperature=0.1))


def test_a_warm_model_is_fitted_by_its_mean_response():
    fit = pc.fit(WARM, pc.Step(on=0.0), TS, {"u.state": rising(TS, 0)}, free="u.friction")
    assert fit["u.friction"] == pytest.approx(0.05, rel=1e-4)
    assert fit.model.parts["u"].temperature == pytest.approx(0.1)


@pytest.mark.slow
def test_a_seed_names_the_path_of_simulated_data(x64):
    truth = pc.Hierarchy(u=pc.Massless(friction=0.05, temperature=0.2))
    path = {"seed": 2, "dt": 0.005}
    data = {"u.state": pc.simulate(truth, 1.0, ts=TS, **path)["u.state"]}
    fit = pc.fit(WARM, 1.0, TS, data, free=["u.friction", "u.temperature"], **path)
    assert fit["u.friction"] == pytest.approx(0.05, rel=1e-4)
    assert fit["u.temperature"] == pytest.approx(0.2, rel=1e-4)


def test_noise_of_ones_own_needs_its_seed():
    class Diffusing(pc.AbstractModel):
        size: jax.Array = pc.parameter(1.0, above=0)

        def initial_flow(self):
            return {"x": jnp.zeros(())}

        def vector_field(self, flow, drive):
            return {"x": -flow["x"]}

        def diffusion(self):
            return {"x": self.size}

    with pytest.raises(pc.InputError, match="Diffusing has a diffusion"):
        pc.fit(Diffusing(), 0.0, TS, {"x": TS}, free="size")


@pytest.mark.slow
def test_a_nonlinear_fit_has_a_damping_ratio_only_where_its_inputs_agree():
    """With g = tanh, k = (1 − x²)² at an input x, so ζ = γ / (2 √m (1 − x²))."""
    truth = pc.Hierarchy(u=pc.Massive(0.25, 0.4, predict=jnp.tanh))
    ts = np.linspace(0, 6, 61)

    def fitted(on, amplitude):
        step = pc.Step(on=on, amplitude=amplitude)
        data = {"u.state": pc.simulate(truth, step, ts=ts, solver=diffrax.Tsit5())["u.state"]}
        return pc.fit(truth, step, ts, data, free="u.friction")

    assert_allclose(fitted(1.0, 0.01)["u.damping_ratio"], 0.4, rtol=1e-3)
    assert_allclose(fitted(-1.0, 0.6)["u.damping_ratio"], 0.4 / 0.64, rtol=1e-3)

    large = fitted(1.0, 0.6)
    assert "0.4 at input = 0, and 0.625 at input = 0.6" in " ".join(str(large).split())
    with pytest.raises(pc.InputError, match="no one value"):
        large["u.damping_ratio"]


def test_a_fit_prints_where_its_model_rests_on_a_maximum():
    model = pc.Hierarchy(u=pc.Massive(1.0, predict=jnp.square))
    state = pc.replace(model.initial_state(), {"u.state": 1.0})
    fit = pc.fit(model, 4.0, TS + 1, {"u.state": TS + 2}, free="u.mass", state=state, steps=1)
    assert "undefined at input = 4" in " ".join(str(fit).split())
