"""A sigma that is an input, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")

TS = np.linspace(0, 2, 9)
SHARPENING = {"on": 0.6, "baseline": 1.0, "amplitude": -0.5}


def sharpened_response(ts, on=0.6, sigma=0.5):
    """u̇ = (1 − u) / σ², where σ falls from 1."""
    return 1 - jnp.exp(-jnp.minimum(ts, on) - jnp.maximum(ts - on, 0) / sigma**2)


@pytest.mark.parametrize("kind", [pc.Massless, pc.Generalised, lambda **x: pc.Massive(1e-9, **x)])
def test_every_kind_of_layer_takes_an_input_as_its_sigma(kind):
    run = pc.simulate(pc.Hierarchy(u=kind(sigma=pc.Step(**SHARPENING))), 1.0, ts=TS)

    sigma = np.where(TS < 0.6, 1, 0.5)
    np.testing.assert_allclose(run["u.state"], sharpened_response(TS), atol=1e-7)
    np.testing.assert_allclose(run["u.sigma"], sigma)
    np.testing.assert_allclose(run["u.error"], (1 - run["u.state"]) / sigma**2)


@pytest.mark.slow
def test_a_sigma_may_be_a_function_or_a_name():
    def attention(t):
        return (1 + t) ** -0.5

    held = pc.simulate(pc.Hierarchy(input=pc.Massless(sigma=attention)), 1.0, ts=TS)
    model = pc.Hierarchy(u=pc.Massless(sigma="attention"))
    named = jax.jit(lambda model: pc.simulate(model, {"input": 1.0, "attention": attention}, ts=TS))

    expected = 1 - np.exp(-TS - TS**2 / 2)
    np.testing.assert_allclose(held["input.state"], expected, atol=1e-8)
    np.testing.assert_allclose(named(model)["u.state"], expected, atol=1e-8)


@pytest.mark.slow
def test_the_parameters_of_a_sigma_have_paths_and_gradients():
    model = pc.Hierarchy(u=pc.Massless(sigma=pc.Step(**SHARPENING)))

    def found(values):
        changed = pc.replace(model, {"u.sigma.on": values[0], "u.sigma.amplitude": values[1] - 1})
        return pc.simulate(changed, 1.0, ts=[1.0])["u.state"][0]

    values = jnp.array([0.6, 0.5])
    expected = jax.grad(lambda values: sharpened_response(1.0, *values))(values)
    np.testing.assert_allclose(jax.grad(found)(values), expected, rtol=1e-6)


@pytest.mark.slow
def test_a_delayed_error_has_the_sigma_of_its_own_moment():
    model = pc.Hierarchy(u=pc.Massless(sigma=pc.Step(0.2, baseline=1.0, amplitude=-0.5), delay=1.0))
    run = pc.simulate(model, pc.Step(), ts=[1.1, 1.7])
    np.testing.assert_allclose(run["u.state"], [0.1, 0.2 + 4 * 0.5], atol=1e-8)


@pytest.mark.slow
def test_a_linear_model_of_order_3_takes_a_step_under_a_steady_sigma():
    def run(sigma):
        model = pc.Hierarchy(u=pc.Generalised(order=3, sigma=sigma))
        return pc.simulate(model, pc.Step(on=1.1), ts=TS)["u.state"]

    np.testing.assert_allclose(run(pc.Step(**SHARPENING)), run(0.5), atol=1e-7)


def test_analysis_takes_the_sigma_of_its_point():
    named = pc.Hierarchy(u=pc.Massive(0.5, sigma="attention"))
    inputs = {"input": 1.0, "attention": 0.5}
    assert named.damping_ratios(inputs)["u"] == pytest.approx(1 / (2 * np.sqrt(0.5 * 4)))

    held = pc.Hierarchy(u=pc.Massless(sigma=pc.Step(**SHARPENING)))
    state = pc.State(held.initial_flow(), clock=jnp.array(1.0))
    response = pc.frequency_response(held, [1 / (2 * np.pi)], 1.0, state=state)
    np.testing.assert_allclose(response["u.state"], [4 / (4 + 1j)])
    with pytest.raises(pc.InputError, match="sigma of u must be above 0"):
        pc.modes(named)


@pytest.mark.parametrize("sigma", [pc.Step(1.0, baseline=1.0, amplitude=-2.0), lambda t: 1.3 - t])
def test_a_sigma_that_is_not_above_0_fails_with_that_cause(sigma):
    with pytest.raises(pc.InputError, match="sigma of u must be above 0"):
        pc.simulate(pc.Hierarchy(u=pc.Massless(sigma=sigma)), 1.0, ts=TS)


def test_a_system_can_set_a_sigma():
    def run(gain):
        system = pc.System(
            brain=pc.Hierarchy(u=pc.Massless(sigma="attention")),
            arousal=pc.Hierarchy(a=pc.Massless()),
            connect={"brain.attention": pc.Output("arousal.a.state", gain=gain, offset=1.0)},
        )
        return pc.simulate(system, {"brain.input": 1.0, "arousal": 1.0}, ts=TS)

    # σ = exp(−t), so 1 − u = exp(−(exp(2t) − 1) / 2).
    expected = 1 - np.exp(-np.expm1(2 * TS) / 2)
    np.testing.assert_allclose(run(-1.0)["brain.u.state"], expected, atol=1e-7)
    with pytest.raises(pc.InputError, match="sigma of u must be above 0"):
        run(-2.0)


@pytest.mark.slow
def test_a_fit_finds_the_parameters_of_a_random_sigma_and_a_generalised_layer():
    sigma = pc.Step(**SHARPENING) + pc.Noise(std=0.05, interval=0.5, size=())
    truth = pc.Hierarchy(u=pc.Generalised(friction=0.5, sigma=sigma))
    ts = np.linspace(0, 3, 61)
    data = {"u.state": pc.simulate(truth, pc.Step(on=0.22), ts=ts)["u.state"]}

    guess = pc.replace(truth, {"u.friction": 0.7, "u.sigma.0.amplitude": -0.3})
    free = ["u.friction", "u.sigma.0.amplitude", "inputs.on"]
    fit = pc.fit(guess, pc.Step(on=0.21), ts, data, free=free)
    np.testing.assert_allclose([fit.estimates[x] for x in free], [0.5, -0.5, 0.22], rtol=1e-4)


def test_sigmas_are_saved_and_printed(tmp_path):
    model = pc.Hierarchy(
        a=pc.Massless(sigma="attention"), b=pc.Massless(sigma=pc.Step(**SHARPENING))
    )
    pc.save(tmp_path / "model.pcdyn", model)
    loaded = pc.load(tmp_path / "model.pcdyn").model

    assert "sigma='attention'" in repr(loaded)
    assert "sigma=Step(on=0.6, amplitude=-0.5, baseline=1)" in repr(loaded)


def test_uses_without_a_meaning_are_refused():
    model = pc.Hierarchy(u=pc.Massless(sigma=pc.Step(**SHARPENING)))
    with pytest.raises(pc.InputError, match="have no time"):
        pc.relax(model, 1.0)
    with pytest.raises(pc.InputError, match="cannot adapt"):
        model.adapting({"u.sigma*": 0.1})
    with pytest.raises(pc.InputError, match="no clock"):
        pc.Coupled("cells", model)
    with pytest.raises(pc.InputError, match="names the layer"):
        pc.Hierarchy(u=pc.Massless(sigma="v"), v=pc.Massless())
    with pytest.raises(pc.InputError, match="sigma of shape"):
        pc.simulate(pc.Hierarchy(u=pc.Massless(sigma=pc.Step(baseline=[1, 2]))), until=1.0)


def test_a_circuit_sets_a_sigma_through_a_system():
    def final_state(model, reads):
        part = pc.Coupled("cells", model, reads=reads)
        circuit = pc.Circuit(cells=pc.IntegrateAndFire(1), part=part)
        return pc.simulate(circuit, {"part": 1.0}, until=10.0, dt=0.5).state

    brain = pc.Hierarchy(u=pc.Massless(friction=5.0, sigma="attention"))
    connect = {"brain.input": "signal", "brain.attention": pc.Output("signal", offset=1.0)}
    state = final_state(pc.System(brain=brain, connect=connect), {"signal": None})
    np.testing.assert_allclose(state["part.brain.u.state"], 1 - (1 - 0.5 / (5 * 2**2)) ** 20)
    with pytest.raises(pc.InputError, match=r"above 0.*starts at 0"):
        final_state(brain, {"input": "cells.v", "attention": None})
