"""Delays, against closed forms, Lambert's W and a fine Euler loop."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import lambertw

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")
EXPLICIT = {"solver": diffrax.Tsit5()}


def alpha(tau=0.017, delay=0.012):
    prior = pc.Gaussian(0.0, np.sqrt(0.2 / tau))
    return pc.Hierarchy(y=pc.Massless(tau, delay=delay, prior=prior))


def slowest_pole(tau, delay=0.012):
    return lambertw(-2 * delay / tau * np.exp(2 * delay / 0.2)) / (2 * delay) - 1 / 0.2


def two_layers(mass=0.05, low=0.3, high=0.17):
    return pc.Hierarchy(
        u=pc.Massive(mass, predict=jnp.tanh, delay=low), top=pc.Massless(2.0, 1.5, delay=high)
    )


def by_hand(mass, stimulus, h=1e-5, until=3.0):
    """u, top and u's error for `two_layers`, at every step."""
    low, high, count = round(0.3 / h), round(0.17 / h), round(until / h) + 1
    u, top, first, second, v = *np.zeros((4, count + 1)), 0.0
    x = stimulus((np.arange(count) + 0.5) * h)
    for k in range(count):
        first[k] = x[k] - np.tanh(u[max(k - low, 0)])
        second[k] = (u[k] - top[max(k - high, 0)]) / 1.5**2
        force = first[max(k - low, 0)] / np.cosh(u[k]) ** 2 - second[k]
        v = (mass * v + h * force) / (mass + h)
        u[k + 1], top[k + 1] = u[k] + h * v, top[k] + h * second[max(k - high, 0)] / 2
    return u[:-1], top[:-1], first[:-1]


def test_the_plain_delay_equation():
    model = pc.Hierarchy(y=pc.Massless(delay=0.5))
    start = pc.replace(model.initial_state(), {"y.state": 1.0})
    run = pc.simulate(model, state=start, ts=[1, 2, 3], **EXPLICIT)
    np.testing.assert_allclose(run["y.state"], [0, -1 / 2, -1 / 6], atol=1e-9)
    np.testing.assert_allclose(run["y.velocity"], [-1, 0, 1 / 2], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("mass", [0.05, 1e-6])
def test_two_delayed_layers_against_a_fine_loop(mass):
    run = pc.simulate(two_layers(mass), pc.Step(0.205, 1.005), until=3.0, every=0.1)
    assert run.stats["stiff"] == (mass < 1e-3)
    expected = by_hand(mass, lambda t: (t > 0.205) & (t < 1.005))
    for path, values in zip(("u.state", "top.state", "u.error"), expected, strict=True):
        np.testing.assert_allclose(run[path], values[::10_000], atol=2e-5)


@pytest.mark.parametrize(
    ("drive", "on"),
    [
        (pc.Step(0.0), 0.0),
        (pc.Step(-0.2), -0.2),
        (pc.Step(-3.0), -0.5),
        (pc.Pulses([0.0], 9.0), 0.0),
        (pc.Sampled([-0.3, -0.2, -0.1, 0.0], [0, 0, 0, 1]), 0.0),
        (lambda t: t >= 0, 0.0),
        (pc.Step(0.0) * (lambda t: 1 + 0 * jnp.sqrt(t)), -0.5),
    ],
)
@pytest.mark.slow
def test_a_jump_at_or_before_the_start_arrives_one_delay_later(drive, on):
    ts = np.linspace(0, 1, 11)
    run = pc.simulate(pc.Hierarchy(y=pc.Massless(delay=0.5)), drive, ts=ts, **EXPLICIT)
    # Until the loop has closed, the state is the integral of the delayed input.
    np.testing.assert_allclose(run["y.state"], np.maximum(ts - on - 0.5, 0), atol=1e-7)


@pytest.mark.slow
def test_a_trace_from_before_the_start_is_in_flight_and_survives_a_split():
    times = np.linspace(-1, 1, 2001)
    model, trace = pc.Hierarchy(y=pc.Massless(delay=0.8)), pc.Sampled(times, times, "linear")
    first = pc.simulate(model, trace, until=0.1, **EXPLICIT)
    second = pc.simulate(model, 0.0, until=0.9, state=first.state, **EXPLICIT)
    assert second.state["y.state"] == pytest.approx((0.1**2 - 0.8**2) / 2, abs=1e-9)


@pytest.mark.slow
def test_the_gradient_by_an_onset_is_continuous_at_the_start():
    def final(on):
        model = pc.Hierarchy(y=pc.Massless(2.0, delay=0.5))
        return pc.simulate(model, pc.Step(on), ts=[1.0], mode="forward", **EXPLICIT)["y.state"][0]

    for on in (-0.1, 0.0, 0.1):
        assert jax.jacfwd(final)(on) == pytest.approx(-0.5)


def test_the_alpha_rhythm_has_its_frequency_and_decay():
    run = pc.simulate(alpha(), pc.Step(0.01, 0.02), until=1.0, every=1e-3, **EXPLICIT)
    y = np.asarray(run["y.state"][400:])
    recurrence = np.linalg.lstsq(np.c_[y[10:-10], y[:-20]], y[20:])[0]
    pole = np.log(np.roots([1, *-recurrence])[0]) / 0.01
    assert abs(pole.imag) / (2 * np.pi) == pytest.approx(10.456, rel=1e-3)
    assert -pole.real == pytest.approx(4.607, rel=1e-3)


@pytest.mark.parametrize("tau", [0.001, 0.0145, 0.015, 0.017, 0.02])
def test_the_poles_are_those_of_lamberts_w(tau):
    poles = pc.modes(alpha(tau)).poles
    np.testing.assert_allclose(poles[0], slowest_pole(tau), rtol=1e-9)
    np.testing.assert_allclose(poles + 5 + np.exp(-0.024 * poles) / tau, 0, atol=1e-3 / tau)


def test_the_frequency_response_has_both_legs_of_the_delay():
    s = 2j * np.pi * np.array([1.0, 10.0, 33.0])
    gain = np.exp(-0.012 * s) / (0.017 * (s + 5) + np.exp(-0.024 * s))
    found = pc.frequency_response(alpha(), s.imag / (2 * np.pi))
    np.testing.assert_allclose(found["y.state"], gain)
    np.testing.assert_allclose(found["y.error"], 1 - np.exp(-0.012 * s) * gain)


@pytest.mark.slow
def test_a_delay_of_zero_is_no_delay():
    plain = pc.Hierarchy(u=pc.Massive(0.05, predict=jnp.tanh), top=pc.Massless(2.0, 1.5))
    ours, theirs = (
        pc.simulate(model, pc.Step(0.205, 1.005), until=3.0, every=0.1)["u.state"]
        for model in (two_layers(0.05, 0.0, 0.0), plain)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-8)


@pytest.mark.parametrize(
    ("mode", "derivative"),
    [("reverse", jax.grad), pytest.param("forward", jax.jacfwd, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_gradients_for_delays_and_an_onset(mode, derivative):
    def loss(point):
        options = {"until": 3.0, "every": 0.25, "mode": mode, **EXPLICIT}
        run = pc.simulate(two_layers(0.05, *point[:2]), pc.Step(point[2], 1.0), **options)
        return jnp.sum(run["u.state"] ** 2 + run["top.velocity"])

    both = jax.jit(lambda point: (loss(point), derivative(loss)(point)))
    for point in np.array([[0.31, 0.173, 0.207], [0.39, 0.39, 0.22]]):  # The second has ties.
        expected = [(both(point + h)[0] - both(point - h)[0]) / 2e-5 for h in 1e-5 * np.eye(3)]
        np.testing.assert_allclose(both(point)[1], expected, rtol=2e-4)


@pytest.mark.slow
def test_signals_in_flight_survive_a_split_a_change_of_input_and_a_file(tmp_path):
    model, options = two_layers(), {"every": 0.1, **EXPLICIT}
    whole = pc.simulate(model, pc.Step(0.85, 1.0), until=3.0, **options)
    first = pc.simulate(model, pc.Step(0.85, 9.0), until=1.0, **options)
    pc.save(tmp_path / "model.pcdyn", model, first.state)
    model, state = pc.load(tmp_path / "model.pcdyn")
    second = pc.simulate(model, 0.0, until=3.0, state=state, **options)
    assert abs(first.state["u.state"]) == 0 < abs(second["u.state"]).max() - 0.05
    np.testing.assert_allclose(second["u.state"], whole["u.state"][10:], atol=1e-8)
    with pytest.raises(pc.InputError, match="other variables"):
        pc.simulate(
            pc.replace(alpha(), {}), until=3.0, state=pc.State(alpha().initial_flow(), state.held)
        )


@pytest.mark.slow
def test_the_history_grows_as_needed_or_says_how():
    model, fast = pc.Hierarchy(y=pc.Massless(delay=2.0)), pc.Noise(interval=0.002)
    run = pc.simulate(model, fast, until=3.0, every=0.002, **EXPLICIT)
    draws = np.asarray(run["input"])
    assert run["y.state"][-1] == pytest.approx(2 * draws[0] + 0.002 * draws[:500].sum(), abs=1e-9)
    with pytest.raises(pc.SimulationError, match="history=4096"):
        pc.simulate(model, fast, until=3.0, every=0.002, history=512, **EXPLICIT)


@pytest.mark.slow
def test_a_delay_is_fitted():
    ts = np.linspace(0, 0.4, 200)
    data = pc.simulate(alpha(), pc.Step(0.01), ts=ts, **EXPLICIT)["y.state"]
    guess = pc.replace(alpha(), {"y.delay": 0.0105, "y.friction": 0.02})
    fit = pc.fit(guess, pc.Step(0.01), ts, {"y.state": data}, free=["y.delay", "y.friction"])
    np.testing.assert_allclose([fit["y.delay"], fit["y.friction"]], [0.012, 0.017], rtol=1e-6)
