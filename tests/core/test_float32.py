"""float32 keeps the derivative by a tiny time constant, and the motion of a very slow variable."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad, solve_ivp
from scipy.optimize import brentq

import pcdyn as pc

TINY = jnp.array([1e-5, 1e-8, 1e-12])
TS = np.linspace(0, 6, 31) + 0.1
ON = 3.0
STEP = pc.Step(ON)
SINCE = np.maximum(TS - ON, 0)
DERIVATIVES = {"reverse": jax.grad, "forward": jax.jacfwd}


def gradients(build, path, values=TINY, mode="forward"):
    """Of the sum of a recording over time, for each value at once."""

    def total(value):
        recording = pc.simulate(build(value), STEP, ts=TS, record=path, mode=mode)[path]
        return recording.sum() / recording[0].size

    return jax.jit(jax.vmap(DERIVATIVES[mode](total)))(values)


class Lagging(pc.AbstractModel):
    """A position whose velocity follows the force with a lag, as a mass makes it."""

    lag: jax.Array = pc.parameter(above=0)
    is_quotient: bool = eqx.field(static=True, default=True)

    def initial_flow(self):
        return {"u": 0.0, "v": 0.0}

    def vector_field(self, flow, drive):
        excess = drive - flow["u"] - flow["v"]
        return {
            "u": flow["v"],
            "v": excess / self.lag if self.is_quotient else self.lag**-1 * excess,
        }


@pytest.mark.parametrize(
    ("build", "path", "mode"),
    [
        (lambda m: pc.Hierarchy(u=pc.Massive(m)), "u.state", "forward"),
        (lambda m: pc.Hierarchy(u=pc.Massive(m, size=20)), "u.state", "forward"),
        (lambda m: pc.Hierarchy(u=pc.Massless(error_time=m)), "u.state", "forward"),
        (Lagging, "u", "forward"),
        pytest.param(
            lambda m: pc.Hierarchy(u=pc.Massive(m)), "u.state", "reverse", marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.slow
def test_the_gradient_by_a_tiny_mass(build, path, mode):
    # To first order in m, the step response is 1 − (1 + m) exp(−(1 + m) t).
    expected = np.sum((SINCE - 1) * np.exp(-SINCE) * (TS > ON))
    np.testing.assert_allclose(gradients(build, path, mode=mode), expected, rtol=2e-3)


@pytest.mark.slow
def test_a_fast_rate_that_is_no_quotient():
    expected = np.sum((SINCE - 1) * np.exp(-SINCE) * (TS > ON))
    found = gradients(lambda m: Lagging(m, is_quotient=False), "u", jnp.array([1e-6, 1e-9]))
    np.testing.assert_allclose(found, expected, rtol=5e-3)


@pytest.mark.slow
def test_a_tiny_mass_in_nonlinear_layers():
    def build(mass):
        return pc.Hierarchy(u=pc.Massive(mass, predict=jnp.sinh), v=pc.Massive(mass, 2.0))

    def total(mass):
        def field(t, y):
            forces = np.array([(1 - np.sinh(y[0])) * np.cosh(y[0]) - y[0] + y[1], y[0] - y[1]])
            return np.r_[y[2:], (forces - [1, 2] * y[2:]) / mass]

        ts = TS[TS > ON]
        return (
            solve_ivp(field, (ON, ts[-1]), np.zeros(4), "LSODA", ts, rtol=1e-11, atol=1e-13)
            .y[0]
            .sum()
        )

    expected = (total(2e-4) - total(1e-4)) / 1e-4
    np.testing.assert_allclose(gradients(build, "u.state", mode="reverse"), expected, rtol=3e-3)


@pytest.mark.slow
def test_a_tiny_friction_whose_transient_the_clock_cannot_follow():
    """A leak-free sum of the state falls behind by the area of its nonlinear transient."""

    class Summed(pc.AbstractModel):
        friction: jax.Array = pc.parameter(above=0)

        def initial_flow(self):
            return {"u": 0.0, "sum": 0.0}

        def vector_field(self, flow, drive):
            force = drive - flow["u"] - jnp.tanh(flow["u"])
            return {"u": force / self.friction, "sum": flow["u"]}

    force = lambda u: 1 - u - np.tanh(u)  # noqa: E731
    rest = brentq(force, 0, 1)
    area = quad(lambda u: (u - rest) / force(u), 0, rest)[0]
    np.testing.assert_allclose(gradients(Summed, "sum"), area * np.sum(TS > ON), rtol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_the_gradient_of_a_gain_and_a_spectrum_by_a_tiny_mass(derivative):
    def powers(mass):
        model = pc.Hierarchy(u=pc.Massive(mass, 0.7, temperature=0.3))
        gain = pc.frequency_response(model, [0.2], 1.3)["u.state"][0]
        return abs(gain) ** 2 + pc.predicted_spectrum(model, [0.2], 1.3)["u.state"][0]

    # Each is a multiple of 1 / ((1 − m ω²)² + γ² ω²).
    squared = (2 * np.pi * 0.2) ** 2
    expected = (1 + 4 * 0.7 * 0.3) * 2 * squared / (1 + 0.49 * squared) ** 2
    np.testing.assert_allclose(jax.vmap(derivative(powers))(TINY), expected, rtol=1e-3)


class Leaking(pc.AbstractModel):
    """A very slow leak beside an oscillator, which keeps the steps short."""

    def initial_flow(self):
        return {"slow": 1.0, "x": 1.0, "v": 0.0}

    def vector_field(self, flow, drive):
        return {"slow": -flow["slow"] / 1e7, "x": flow["v"], "v": -100 * flow["x"]}


@pytest.mark.parametrize("options", [{"dt": 0.01}, {}, {"dt": 0.002, "solver": diffrax.Kvaerno3()}])
def test_a_very_slow_leak_decays(options):
    run = pc.simulate(Leaking(), ts=[150.0, 300.0], **options)
    np.testing.assert_allclose(1 - run["slow"], [1.5e-5, 3e-5], atol=1e-7)


@pytest.mark.slow
def test_very_slow_adaptation_goes_on_at_a_temperature_and_over_splits():
    layer = pc.Massless(prior=pc.Gaussian(1.0, 1.0), temperature=1e-4)
    model = pc.Hierarchy(u=layer).adapting({"u.prior.mean": 1e-7})
    whole = pc.simulate(model, 3.0, duration=100.0, record=()).state
    # The state settles half-way between the mean and the input, at the rate 2.
    assert whole["u.prior.mean"] - 1 == pytest.approx(1e-7 * (100 - 1), abs=1.2e-7)

    state = None
    for _ in range(400):  # Each piece moves the mean by less than its rounding.
        state = pc.simulate(model, 3.0, duration=0.25, state=state, record=()).state
    assert state["u.prior.mean"] == whole["u.prior.mean"]
    assert state["u.state"] == whole["u.state"]
