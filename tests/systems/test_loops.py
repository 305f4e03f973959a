"""Closed loops against an independent integrator and their transfer functions."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import newton

import pcdyn as pc

TS = np.linspace(0.013, 3.013, 31)  # No sample falls on a jump.
ON = 0.5
PRECISE = {"rtol": 1e-10, "atol": 1e-10}


class Arm(pc.AbstractModel):
    tau: jax.Array = pc.parameter(0.5, above=0)

    def initial_flow(self):
        return {"x": 0.0}

    def vector_field(self, flow, command):
        return {"x": (command - flow["x"]) / self.tau}


def reaching(delay=0.2, mass=0.02):
    return pc.System(
        brain=pc.Hierarchy(u=pc.Massive(mass, friction=0.4)),
        arm=Arm(),
        connect={
            "brain": pc.Output("goal") - pc.Output("arm.x", delay=delay),
            "arm": pc.Output("brain.u.state", gain=2.0),
        },
    )


def by_steps(field, size, breaks):
    """SciPy's solution from rest, as a function of time. `field` takes t, y and that function."""
    pieces = []

    def solution(t):
        if t <= 0:
            return np.zeros(size)
        return next((piece for piece in pieces if t <= piece.t_max), pieces[-1])(t)

    y = np.zeros(size)
    times = np.unique(np.round([0, *breaks], 12))
    for span in pairwise(times):

        def inside(t, y, span=span):  # So that no stage reads the far side of a jump.
            return field(np.clip(t, span[0] + 1e-11, span[1] - 1e-11), y, solution)

        piece = solve_ivp(inside, span, y, "DOP853", dense_output=True, rtol=1e-12, atol=1e-12)
        pieces.append(piece.sol)
        y = piece.y[:, -1]
    return solution


def reaching_by_scipy(delay):
    def field(t, y, past):
        u, velocity, x = y
        error = (t >= ON) - past(t - delay)[2] - u
        return [velocity, (error - 0.4 * velocity) / 0.02, (2 * u - x) / 0.5]

    first = np.linspace(0, ON, 6)
    solution = by_steps(field, 3, [*first, *(ON + delay * np.arange(20))])
    return np.array([solution(t)[2] for t in TS])


def central_difference(function, x, h=1e-5):
    return (function(x + h) - function(x - h)) / (2 * h)


def arm_position(delay, mode="reverse"):
    goal = {"goal": pc.Step(on=ON)}
    return pc.simulate(reaching(delay), goal, ts=TS, mode=mode, **PRECISE)["arm.x"]


@pytest.mark.slow
def test_a_delayed_loop_and_its_gradient_by_the_delay_match_scipy(x64):
    np.testing.assert_allclose(arm_position(0.2), reaching_by_scipy(0.2), atol=1e-8)

    expected = central_difference(reaching_by_scipy, 0.2)
    forward = jax.jacfwd(arm_position)(0.2, "forward")
    np.testing.assert_allclose(forward, expected, atol=1e-6)
    reverse = jax.jit(jax.grad(lambda delay: arm_position(delay).sum()))(0.2)
    assert reverse == pytest.approx(expected.sum(), abs=1e-5)


@pytest.mark.slow
def test_a_sweep_of_delays_gives_each_its_own_run(x64):
    swept = jax.vmap(arm_position)(jnp.array([0.2, 0.35]))
    np.testing.assert_allclose(swept[1], reaching_by_scipy(0.35), atol=1e-8)


@pytest.mark.slow
def test_a_split_run_equals_the_whole():
    goal = {"goal": pc.Step(on=ON)}
    whole = pc.simulate(reaching(), goal, ts=[1.0, 2.0])
    first = pc.simulate(reaching(), goal, ts=[0.3, 0.8])
    second = pc.simulate(reaching(), goal, ts=[1.0, 2.0], state=first.state)
    np.testing.assert_allclose(second["arm.x"], whole["arm.x"], atol=2e-5)


def loop_gain(s):
    return 2 / ((0.02 * s**2 + 0.4 * s + 1) * (0.5 * s + 1))


@pytest.mark.slow
def test_the_response_and_the_poles_are_those_of_the_transfer_function(x64):
    frequencies = np.array([0.1, 0.7, 3.0])
    s = 2j * np.pi * frequencies
    expected = loop_gain(s) / (1 + loop_gain(s) * np.exp(-0.2 * s))
    np.testing.assert_allclose(pc.frequency_response(reaching(), frequencies)["arm.x"], expected)

    slowest = newton(lambda s: 1 / loop_gain(s) + np.exp(-0.2 * s), -1 + 3j)
    assert pc.modes(reaching()).poles[0] == pytest.approx(slowest)

    noise = pc.Noise(0.0, 0.3, interval=0.01)
    spectrum = pc.predicted_spectrum(reaching(), frequencies, {"goal": noise})["arm.x"]
    power = 2 * 0.3**2 * 0.01 * np.sinc(0.01 * frequencies) ** 2
    np.testing.assert_allclose(spectrum, power * abs(expected) ** 2, rtol=1e-6)


def relay(delay, on=ON, mode="reverse"):
    """A delayed hierarchy sends its error, which jumps with its input, through another delay."""
    system = pc.System(
        area=pc.Hierarchy(u=pc.Massless(0.5, delay=0.1)),
        arm=Arm(),
        connect={"arm": pc.Output("area.u.error", delay=delay, through=jnp.tanh)},
    )
    return pc.simulate(system, pc.Step(on=on), ts=TS, mode=mode, **PRECISE)["arm.x"]


def relay_by_scipy(delay):
    def field(t, y, past):
        def error(t):
            return (t >= ON) - past(t - 0.1)[0]

        return [error(t - 0.1) / 0.5, (np.tanh(error(t - delay)) - y[1]) / 0.5]

    grid = np.arange(33) / 10
    solution = by_steps(field, 2, [*grid, *(grid + delay)])
    return np.array([solution(t)[1] for t in TS])


@pytest.mark.slow
def test_a_delayed_error_and_the_gradient_through_its_jump_match_scipy(x64):
    np.testing.assert_allclose(relay(0.23), relay_by_scipy(0.23), atol=1e-8)
    by_delay, by_onset = jax.jacfwd(relay, (0, 1))(0.23, ON, "forward")
    np.testing.assert_allclose(by_delay, central_difference(relay_by_scipy, 0.23), atol=5e-5)
    np.testing.assert_allclose(by_onset, by_delay, atol=5e-5)  # Both only shift the response.


@pytest.mark.slow
def test_a_fit_recovers_a_delay_and_a_gain_and_reports_the_damping():
    goal = {"goal": pc.Step(on=ON)}
    data = reaching_by_scipy(0.2) + np.random.default_rng(0).normal(0, 1e-3, TS.size)
    guess = pc.replace(reaching(0.3), {"connect.arm.gain": 1.5})
    free = ["connect.brain.1.delay", "connect.arm.gain", "brain.u.friction"]
    fit = pc.fit(guess, goal, TS, {"arm.x": data}, free=free)

    found = [pc.parameters(fit.model)[path] for path in free]
    np.testing.assert_allclose(found, [0.2, 2.0, 0.4], rtol=0.02)
    zeta = 0.4 / (2 * np.sqrt(0.02))
    assert fit["brain.u.damping_ratio"] == pytest.approx(zeta, rel=0.02)


def echoing(delay=0.25, gain=0.6):
    """A layer's error is added to its own input, after a delay."""
    return pc.System(
        area=pc.Hierarchy(u=pc.Massless(0.5)),
        connect={"area": "signal" + pc.Output("area.u.error", gain=gain, delay=delay)},
    )


def echoing_by_scipy(delay, on=ON):
    def error(t, u, past):
        if t < on:
            return 0.0
        return 1 + 0.6 * error(t - delay, past(t - delay)[0], past) - u

    breaks = on + delay * np.arange(14)
    solution = by_steps(lambda t, y, past: [error(t, y[0], past) / 0.5], 1, breaks)
    return np.array([[solution(t)[0], error(t, solution(t)[0], solution)] for t in TS])


def state_and_error(delay, on=ON, mode="forward"):
    run = pc.simulate(echoing(delay), pc.Step(on=on), ts=TS, mode=mode, **PRECISE)
    return jnp.stack([run["area.u.state"], run["area.u.error"]], axis=1)


@pytest.mark.slow
def test_a_delayed_loop_of_errors_and_its_gradients_match_scipy(x64):
    # The onset is two delays after the start, so that two series of echoes coincide.
    np.testing.assert_allclose(state_and_error(0.25), echoing_by_scipy(0.25), atol=1e-8)

    by_delay, by_onset = jax.jacfwd(state_and_error, (0, 1))(0.25, ON)
    expected = central_difference(echoing_by_scipy, 0.25)
    np.testing.assert_allclose(by_delay, expected, atol=5e-5)
    expected = central_difference(lambda on: echoing_by_scipy(0.25, on), ON)
    np.testing.assert_allclose(by_onset, expected, atol=5e-5)


@pytest.mark.slow
def test_the_reverse_gradient_through_echoes_holds_in_float32():
    def total(delay):
        return pc.simulate(echoing(delay), pc.Step(on=ON), ts=TS)["area.u.state"].sum()

    expected = central_difference(echoing_by_scipy, 0.25)[:, 0]
    assert jax.grad(total)(0.25) == pytest.approx(expected.sum(), abs=1e-3 * abs(expected).sum())


@pytest.mark.slow
def test_a_split_loop_of_errors_keeps_its_echoes():
    first = pc.simulate(echoing(), pc.Step(on=ON), ts=TS[:12])
    second = pc.simulate(echoing(), pc.Step(on=ON), ts=TS[12:24], state=first.state)
    expected = echoing_by_scipy(0.25)
    np.testing.assert_allclose(second["area.u.error"], expected[12:24, 1], atol=1e-4)
    assert second.state["area.u.error.echo"] == pytest.approx(expected[23, 1], abs=1e-4)


def test_a_loop_of_errors_has_the_response_and_the_poles_of_its_equations(x64):
    def denominator(s):
        return 0.5 * s * (1 - 0.6 * np.exp(-0.25 * s)) + 1

    frequencies = np.array([0.1, 3.9])
    response = pc.frequency_response(echoing(), frequencies)["area.u.state"]
    np.testing.assert_allclose(response, 1 / denominator(2j * np.pi * frequencies))

    poles = pc.modes(echoing()).poles
    assert len(poles) > 4
    np.testing.assert_allclose(denominator(poles), 0, atol=1e-4)
    assert pc.modes(echoing(gain=1.2)).poles[0].real > 0


def pursuit(delay):
    """A generalised layer sees the slip of a target on an eye that it moves, after a delay."""

    class Eye(pc.AbstractModel):
        def initial_flow(self):
            return {"angle": 0.0}

        def vector_field(self, flow, command):
            return {"angle": command + 0.3}  # It drifts from the start on, but not before it.

    return pc.System(
        brain=pc.Hierarchy(u=pc.Generalised(order=2, friction=0.5)),
        eye=Eye(),
        connect={
            "brain": pc.Output("target", delay=delay) - pc.Output("eye.angle", delay=delay),
            "eye": pc.Output("brain.u.state") + pc.Output("brain.u.state_1", gain=0.2, delay=0.25),
        },
    )


def pursuit_by_scipy(delay):
    # With μ̇ = μ′ + 2 (y − μ) and μ̇′ = ẏ − μ′, the variable z = μ′ − y needs no derivative.
    def slip(t, past):
        return (t - delay >= ON) - past(t - delay)[2]

    def field(t, y, past):
        mu, z, _ = y
        velocity = z + slip(t, past)
        earlier_velocity = past(t - 0.25)[1] + slip(t - 0.25, past)
        return [velocity + 2 * (slip(t, past) - mu), -velocity, mu + 0.2 * earlier_velocity + 0.3]

    sums = np.add.outer(delay * np.arange(18), 0.25 * np.arange(4)).ravel()
    solution = by_steps(field, 3, [*sums, *(ON + sums)])
    return np.array([solution(t)[2] for t in TS])


@pytest.mark.slow
def test_a_generalised_layer_in_a_delayed_loop_matches_scipy(x64):
    def angle(delay):
        run = pc.simulate(pursuit(delay), pc.Step(on=ON), ts=TS, mode="forward", **PRECISE)
        return run["eye.angle"]

    found, by_delay = jax.jvp(angle, (0.19,), (1.0,))
    np.testing.assert_allclose(found, pursuit_by_scipy(0.19), atol=1e-7)
    np.testing.assert_allclose(by_delay, central_difference(pursuit_by_scipy, 0.19), atol=5e-5)


@pytest.mark.slow
def test_the_gradient_by_round_delays_matches_scipy():
    # Sums of these fall on each other but for rounding, and so do the kinks that they leave.
    def response(delays):
        layers = {name: pc.Massless(0.5, delay=x) for name, x in zip("abc", delays, strict=True)}
        run = pc.simulate(pc.Hierarchy(**layers), pc.Step(0.2, 0.9), ts=TS[:20], mode="forward")
        return run["a.state"]

    def by_scipy(delays):
        def field(t, y, past):
            def error(level, t):
                below = past(t)[level - 1] if level else 0.2 <= t < 0.9
                return below - past(t - delays[level])[level]

            from_above = [y[k] - past(t - delays[k + 1])[k + 1] for k in range(2)] + [0]
            return [(error(k, t - delays[k]) - from_above[k]) / 0.5 for k in range(3)]

        kinks = np.add.outer([0.2, 0.9], delays[0] * np.arange(1, 12, 2)).ravel()
        solution = by_steps(field, 3, [*np.arange(49) / 24, *kinks])
        return np.array([solution(t)[0] for t in TS[:20]])

    expected = central_difference(lambda delay: by_scipy([delay, 0.15, 0.05]), 0.1, h=1e-4)
    found = jax.jacfwd(response)(jnp.array([0.1, 0.15, 0.05]))
    np.testing.assert_allclose(found[:, 0], expected, atol=2e-3)


@pytest.mark.slow
def test_the_gradient_by_an_onset_passes_through_a_delayed_kick(x64):
    def state(on):
        model = pc.Hierarchy(u=pc.Generalised(friction=0.5, delay=0.2))
        run = pc.simulate(model, pc.Step(on=on), ts=[2.03], mode="forward")
        return run["u.state"][0], run["u.velocity"][0]

    # A later onset only shifts the response.
    by_onset, slope = jax.jacfwd(state, has_aux=True)(0.2)
    assert by_onset == pytest.approx(-float(slope), rel=1e-4)
