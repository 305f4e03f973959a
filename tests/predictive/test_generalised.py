"""Layers in generalised coordinates, against closed forms and equations written out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.integrate import solve_ivp

import pcdyn as pc
from pcdyn.core.jets import Jet

pytestmark = pytest.mark.usefixtures("x64")

TS = np.linspace(0, 4, 41)
PRECISION = np.array([[1.5, 0, 0.25], [0, 0.5, 0], [0.25, 0, 0.125]])  # V⁻¹ for s = 0.5.


def tracker(**options):
    return pc.Hierarchy(u=pc.Generalised(friction=0.5, **options))


def integrated(slope, size, ts=TS):
    return solve_ivp(slope, (0, ts[-1]), np.zeros(size), t_eval=ts, rtol=1e-11, atol=1e-13).y


def test_one_unit_obeys_its_two_equations():
    run = pc.simulate(tracker(), jnp.sin, ts=TS)

    state, derivative = integrated(
        lambda t, x: [x[1] + 2 * (np.sin(t) - x[0]), np.cos(t) - x[1]], 2
    )
    np.testing.assert_allclose(run["u.state"], state, atol=1e-8)
    np.testing.assert_allclose(run["u.state_1"], derivative, atol=1e-8)
    np.testing.assert_allclose(run["u.error"], np.sin(TS) - state, atol=1e-8)
    np.testing.assert_allclose(run["u.error_1"], (np.cos(TS) - derivative) / 2, atol=1e-8)
    np.testing.assert_allclose(run["u.velocity"], derivative + 2 * (np.sin(TS) - state), atol=1e-8)
    np.testing.assert_allclose(run["input"], np.sin(TS), atol=1e-14)


def test_it_follows_a_ramp_without_the_lag_of_the_plain_layers():
    model = pc.Hierarchy(
        generalised=pc.Generalised(friction=0.5, below="y"),
        massless=pc.Massless(0.5, below="y"),
        massive=pc.Massive(0.1, 0.5, below="y"),
    )
    run = pc.simulate(model, pc.Sampled([0, 50], [0, 150], "linear"), ts=[30.0])

    lags = [90 - run[f"{name}.state"][0] for name in model.parts]
    np.testing.assert_allclose(lags, [0, 0.5 * 3, 0.5 * 3], atol=1e-6)


@pytest.mark.slow
def test_its_response_is_that_of_a_massive_unit_read_with_its_velocity():
    frequencies = np.array([1.0, 0.2, 7.0]) / (2 * np.pi)
    response = pc.frequency_response(tracker(), frequencies)["u.state"]
    massive = pc.frequency_response(pc.Hierarchy(u=pc.Massive(0.5, 1.5)), frequencies)

    assert response[0] == pytest.approx(1.1 - 0.3j)
    np.testing.assert_allclose(response, massive["u.state"] + 1.5 * massive["u.velocity"])
    np.testing.assert_allclose(pc.modes(tracker()).poles, [-1, -2])


@pytest.mark.parametrize(("order", "smoothness"), [(3, 0.5), (6, 0.8)])
def test_the_precision_is_the_inverse_of_the_covariance_of_derivatives(order, smoothness):
    def rho(k):
        return 0 if k % 2 else np.prod(np.arange(1, k, 2)) / (-2 * smoothness**2) ** (k // 2)

    covariance = [[(-1) ** i * rho(i + j) for j in range(order)] for i in range(order)]
    model = tracker(order=order, smoothness=smoothness, sigma=2.0)
    paths = ["u", *(f"u.state_{k}" for k in range(1, order))]

    def energy(terms):
        return model.free_energy(dict(zip(paths, terms, strict=True)), Jet((0.0,) * order))

    precision = 4 * jax.jit(jax.hessian(energy))(jnp.zeros(order))
    np.testing.assert_allclose(precision, np.linalg.inv(covariance), atol=1e-12)
    if order == 3:
        np.testing.assert_allclose(precision, PRECISION, atol=1e-12)


def test_layers_of_all_kinds_mix():
    model = pc.Hierarchy(
        a=pc.Massless(0.5),
        b=pc.Generalised(order=3, friction=0.7, predict=jnp.tanh, sigma=0.8),
        c=pc.Massive(0.2, 0.6),
        d=pc.Generalised(prior=pc.Gaussian(0.3, 2.0)),
    )
    run = pc.simulate(model, jnp.sin, ts=TS)

    def slope(t, x):
        a, b, b1, b2, c, c_velocity, d, d1 = x
        g, g1 = np.tanh(b), 1 - np.tanh(b) ** 2
        a_velocity = (np.sin(t) - a - (a - g) / 0.64) / 0.5
        # Two terms of a are all that b can predict, and c sees only the value of b.
        error, error_1 = (a - g) / 0.64, 0.5 * (a_velocity - g1 * b1) / 0.64
        b_force = g1 * error - 2 * g * g1 * b1 * error_1 - (b - c)
        return [
            a_velocity,
            b1 + b_force / 0.7,
            b2 + g1 * error_1 / 0.7,
            0,
            c_velocity,
            ((b - c) - (c - d) - 0.6 * c_velocity) / 0.2,
            d1 + (c - d) - (d - 0.3) / 4,
            0.5 * (c_velocity - d1) - 0.5 * d1 / 4,
        ]

    paths = ["a.state", "b.state", "b.state_1", "b.state_2", "c.state", "c.velocity", "d.state"]
    for path, expected in zip(paths, integrated(slope, 8), strict=False):
        np.testing.assert_allclose(run[path], expected, atol=1e-7, err_msg=path)


def test_error_neurons_hold_the_errors_of_each_order():
    run = pc.simulate(tracker(order=3, error_time=0.1, prior=pc.Gaussian(0.5, 2.0)), jnp.sin, ts=TS)

    def slope(t, x):
        state, error, prior_error = x.reshape(3, 3)
        signal = np.array([np.sin(t), np.cos(t), -np.sin(t)])
        return np.r_[
            np.r_[state[1:], 0] + (error - prior_error) / 0.5,
            (PRECISION @ (signal - state) - error) / 0.1,
            (PRECISION @ (state - [0.5, 0, 0]) / 4 - prior_error) / 0.1,
        ]

    expected = integrated(slope, 9)
    for row, path in [(0, "u.state"), (3, "u.error"), (5, "u.error_2"), (7, "u.prior_error_1")]:
        np.testing.assert_allclose(run[path], expected[row], atol=1e-7, err_msg=path)


def test_a_delay_turns_the_phase_of_every_order():
    delay, s = 0.1, 2j
    model = pc.Hierarchy(a=pc.Massive(0.1, 0.5), u=pc.Generalised(friction=0.5, delay=delay))
    response = pc.frequency_response(model, [2 / (2 * np.pi)])

    z = np.exp(-s * delay)
    # The unknowns are a, μ and μ′.
    matrix = [[0.1 * s**2 + 0.5 * s + 2, -z, 0], [-2 * z, s + 2 * z**2, -1], [-s * z, 0, s + z**2]]
    expected = np.linalg.solve(matrix, [1, 0, 0])
    found = [response[path][0] for path in ("a.state", "u.state", "u.state_1")]
    np.testing.assert_allclose(found, expected)


@pytest.mark.slow
def test_no_slope_of_the_input_arrives_before_its_delay():
    run = pc.simulate(tracker(delay=0.5), lambda t: t, ts=[0.4, 0.9])
    np.testing.assert_allclose(run["u.state_1"], [0, 0.4], atol=1e-8)


MOTION = np.array([[-0.25, 1], [-0.5, -0.25]])
CHANNELS = np.array([[0.125] * 4, [0.1633, 0.0676, -0.0676, -0.1633]]).T


def deconvolver(precision, orders, **cause):
    return pc.Hierarchy(
        x=pc.Generalised(
            order=orders[0],
            size=2,
            predict=lambda x: CHANNELS @ x,
            sigma=precision**-0.5,
            dynamics=lambda x, v: MOTION @ x + jnp.array([1.0, 0.0]) * v,
            dynamics_sigma=precision**-0.5,
        ),
        v=pc.Generalised(order=orders[1], prior=pc.Gaussian(), **cause),
    )


@pytest.mark.parametrize("cause", [{}, {"below": ()}])
@pytest.mark.slow
def test_a_cause_enters_through_the_dynamics(cause):
    model = deconvolver(4.0, (3, 2), **cause)
    poles = pc.modes(model).poles

    # The errors are matrices times (x̃, ṽ), as in Friston (2008).
    shift = np.eye(3, k=1)
    sensory = np.c_[np.kron(np.eye(3), CHANNELS), np.zeros((12, 2))]
    hidden = np.c_[
        np.kron(shift, np.eye(2)) - np.kron(np.eye(3), MOTION), -np.kron(np.eye(3, 2), [[1], [0]])
    ]
    curvature = 4 * sensory.T @ np.kron(PRECISION, np.eye(4)) @ sensory
    curvature += 4 * hidden.T @ np.kron(PRECISION, np.eye(2)) @ hidden
    curvature[6:, 6:] += np.diag([1, 0.5])
    motion = np.zeros((8, 8))
    motion[:6, :6] = np.kron(shift, np.eye(2))
    motion[6, 7] = 1
    np.testing.assert_allclose(np.poly(poles), np.poly(motion - curvature), rtol=1e-8)


@pytest.mark.slow
def test_deconvolution_recovers_the_cause():
    def cause(t):
        return jnp.exp(-((t - 12) ** 2) / 4)

    # The response to the cause, as a Fourier series with a period in which it dies away.
    omegas = 2 * np.pi * np.arange(-128, 129) / 128
    spectrum = np.sqrt(4 * np.pi) * np.exp(-(omegas**2) - 12j * omegas) / 128
    gains = np.linalg.inv(1j * omegas[:, None, None] * np.eye(2) - MOTION)[:, :, 0] @ CHANNELS.T

    def channels(t):
        return jnp.real((spectrum * jnp.exp(1j * omegas * t)) @ gains)

    run = pc.simulate(deconvolver(np.exp(8), (6, 2)), channels, until=32.0, rtol=1e-6)
    assert abs(run["v.state"] - cause(run.ts)).max() < 0.1
    assert "v.error" not in run


@pytest.mark.slow
def test_widths_adapt_to_the_errors_of_all_orders():
    layer = pc.Generalised(dynamics=-0.5, dynamics_sigma=1.5, prior=pc.Gaussian(0.0, 3.0))
    rates = {"u.sigma": 0.02, "u.dynamics*": 0.03, "u.prior.sigma": 0.04}
    run = pc.simulate(pc.Hierarchy(u=layer).adapting(rates), jnp.sin, ts=TS)

    def slope(t, change):
        mu, mu1, sigma, theta, spread, width = change + np.array([0, 0, 1, -0.5, 1.5, 3])
        e, e1, d, d1 = np.sin(t) - mu, np.cos(t) - mu1, mu1 - theta * mu, -theta * mu1
        return [
            mu1 + e / sigma**2 + theta * d / spread**2 - mu / width**2,
            0.5 * e1 / sigma**2 - (d - 0.5 * theta * d1) / spread**2 - 0.5 * mu1 / width**2,
            0.02 * ((e**2 + 0.5 * e1**2) / sigma**3 - 2 / sigma),
            0.03 * (d * mu + 0.5 * d1 * mu1) / spread**2,
            0.03 * ((d**2 + 0.5 * d1**2) / spread**3 - 2 / spread),
            0.04 * ((mu**2 + 0.5 * mu1**2) / width**3 - 2 / width),
        ]

    paths = ["u.sigma", "u.dynamics.theta", "u.dynamics_sigma", "u.prior.sigma"]
    for path, change in zip(paths, integrated(slope, 6)[2:], strict=True):
        np.testing.assert_allclose(run[path] - run[path][0], change, atol=1e-7, err_msg=path)
    residual = run["u.state_1"] - run["u.dynamics.theta"] * run["u.state"]
    np.testing.assert_allclose(run["u.dynamics_error"], residual / run["u.dynamics_sigma"] ** 2)


def test_the_spectrum_has_a_thermal_force_on_each_term_and_the_slope_of_the_noise():
    frequencies = np.array([0.1, 1.0])
    noise = pc.Noise(std=0.3, interval=0.1)
    found = pc.predicted_spectrum(tracker(temperature=0.02), frequencies, noise)["u.state"]

    s = 2j * np.pi * frequencies
    of_input = abs((3 * s + 2) / ((s + 1) * (s + 2))) ** 2 * noise.power(frequencies[0])
    of_input *= (np.sinc(frequencies * 0.1) / np.sinc(0.01)) ** 2
    thermal = 2 * (2 * 0.02 / 0.5) * (1 + abs(s + 1) ** -2) / abs(s + 2) ** 2
    np.testing.assert_allclose(found, of_input + thermal)


def test_relaxation_rests_where_a_run_does():
    model = pc.Hierarchy(
        a=pc.Generalised(order=3, predict=jnp.tanh),
        b=pc.Generalised(order=3, prior=pc.Gaussian(0.2, 1.0)),
    )
    relaxed = pc.relax(model, 0.6, tolerance=1e-10)
    rest = pc.modes(model, 0.6).state
    for name in model.parts:
        np.testing.assert_allclose(relaxed.states[name], rest[f"{name}.state"], atol=1e-7)


@pytest.mark.slow
def test_it_learns_as_its_massless_twin():
    model = pc.Hierarchy(u=pc.Generalised(predict=0.5, prior=pc.Gaussian()))
    data = np.linspace(-3, 3, 8)
    ours, twins = (
        pc.learn(x, data, optimizer=optax.sgd(0.1)).model for x in (model, model.massless())
    )
    assert type(twins.parts["u"]) is pc.Massless
    np.testing.assert_allclose(ours.parts["u"].predict.theta, twins.parts["u"].predict.theta)
    assert ours.parts["u"].predict.theta != 0.5


def test_a_massive_layer_keeps_its_damping_ratio_beside_generalised_ones():
    model = pc.Hierarchy(a=pc.Generalised(), b=pc.Massive(0.5), c=pc.Generalised(sigma=0.5))
    assert model.damping_ratios(1.0)["b"] == pytest.approx(1 / (2 * np.sqrt(0.5 * 5)))


def test_it_is_saved_printed_and_drawn(tmp_path):
    model = pc.Hierarchy(u=pc.Generalised(order=3, dynamics=-0.5), v=pc.Generalised())
    pc.save(tmp_path / "model.pcdyn", model)
    loaded = pc.load(tmp_path / "model.pcdyn").model

    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert repr(loaded) == repr(model)
    assert "order=3, friction=1, smoothness=0.5, dynamics=-0.5" in repr(model)
    texts = [text.get_text() for text in pc.plot.graph(model).texts]
    assert any("order 3" in text for text in texts)


def two_causes(state, cause):
    return cause - state


@pytest.mark.parametrize(
    ("cause", "layers"),
    [
        ("has none: noise", lambda: [pc.Massless(temperature=0.1), pc.Generalised()]),
        ("earlier velocity", lambda: [pc.Massless(), pc.Generalised(delay=0.1)]),
        ("no layer predicts", lambda: [pc.Generalised(dynamics=two_causes)]),
        ("act at once", lambda: [pc.Generalised(dynamics=two_causes), pc.Massless(delay=0.1)]),
        ("gives shape", lambda: [pc.Generalised(dynamics=two_causes), pc.Massless(size=3)]),
        ("no dynamics", lambda: [pc.Generalised(dynamics_sigma=2.0)]),
        ("order must be", lambda: [pc.Generalised(order=0)]),
    ],
)
def test_models_without_a_meaning_are_refused(cause, layers):
    with pytest.raises(pc.InputError, match=cause):
        pc.Hierarchy(**dict(zip("ab", layers(), strict=False)))


def test_uses_that_would_leave_out_the_derivatives_are_refused():
    with pytest.raises(pc.InputError, match="belief about motion"):
        pc.relax(tracker(dynamics=-1.0), 1.0)
    with pytest.raises(pc.InputError, match="From order 3 on"):
        pc.relax(pc.Hierarchy(a=pc.Generalised(order=3), b=pc.Massless()), 1.0)
    with pytest.raises(pc.InputError, match="path in time"):
        pc.relax(tracker(), 1.0, duration=1.0)
    with pytest.raises(pc.InputError, match="no time derivatives"):
        pc.Coupled("cells", tracker())


def test_compare_finds_the_equivalent_mass_and_cannot_tell_the_two_apart():
    ts = np.linspace(0, 8, 201)
    age = np.maximum(ts - 1, 0)
    noise = 0.01 * np.random.default_rng(0).standard_normal((10, ts.size))
    response = 1 + np.exp(-age) - 2 * np.exp(-2 * age) + noise
    rival = pc.Hierarchy(u=pc.Generalised(friction=0.4, smoothness=0.4))
    rivals = {"generalised": (rival, ["u.friction", "u.smoothness"])}
    result = pc.compare(ts, 1.0 * (ts >= 1), response, rivals=rivals)

    assert result.verdict == "undecided"
    massive, generalised = result.fits["massive"], result.fits["generalised"]
    np.testing.assert_allclose(
        [massive.values["mass"], massive.values["friction"]], [0.5, 1.5], 0.05
    )
    friction, smoothness = generalised.values.values()
    rates = sorted([1 / friction, 2 * smoothness**2 / friction])
    np.testing.assert_allclose(rates, [1, 2], rtol=0.1)
    # Reading some velocity undoes a short onset delay, so only the net lead is determined.
    lead = generalised.gains["velocity"] / generalised.gains["state"] - generalised.delay
    assert lead == pytest.approx(0, abs=0.02)
    deep = pc.Hierarchy(u=pc.Generalised(order=3, friction=0.4, smoothness=0.4))
    rivals = {"deep": (deep, ["u.friction", "u.smoothness"])}
    assert pc.compare(ts, 1.0 * (ts >= 1), response, rivals=rivals).fits["deep"].r2 > 0.99


def test_an_action_that_descends_the_errors_is_a_pid_controller():
    class Plant(pc.AbstractModel):
        def initial_flow(self):
            return {"x": jnp.zeros(()), "action": jnp.zeros(())}

        def vector_field(self, flow, error):
            return {"x": -flow["x"] + flow["action"] + 1.0, "action": -error}

    # A layer that cannot move keeps its belief of 0, so its errors are π₀ x and π₁ ẋ.
    belief = pc.Generalised(friction=1e12, sigma=0.5, smoothness=8**-0.5)
    errors = pc.Output("brain.u.error") + pc.Output("brain.u.error_1")
    loop = pc.System(
        brain=pc.Hierarchy(u=belief), plant=Plant(), connect={"brain": "plant.x", "plant": errors}
    )
    # ë + 2 ė + 4 e = 0, from e = 0 and ė = 1.
    expected = np.exp(-TS) * np.sin(3**0.5 * TS) / 3**0.5
    np.testing.assert_allclose(pc.simulate(loop, ts=TS)["plant.x"], expected, atol=1e-7)
