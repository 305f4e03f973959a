"""A derivative stays right after a fast motion has died away, when no error shows instability."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import pcdyn as pc

TS = np.linspace(0.1, 3.1, 16)


def reference(mass, sigma, cubic=0.0):
    """The sum over time of the upper state of two layers, which a small `sigma` ties together."""

    def forces(lower, upper):
        pull = (lower - upper - cubic * upper**3) / sigma**2
        return np.array([1 - lower - pull, pull * (1 + 3 * cubic * upper**2)])

    def field(t, y):
        if not mass:
            return forces(*y) / [1, 2]
        return np.r_[y[2:], (forces(*y[:2]) - [1, 2] * y[2:]) / mass]

    start = np.zeros(4 if mass else 2)
    return solve_ivp(field, (0, TS[-1]), start, "LSODA", TS, rtol=1e-11, atol=1e-13).y[1].sum()


def total(model, mode):
    states = pc.simulate(model, 1.0, ts=TS, record="upper.state", mode=mode)["upper.state"]
    return states.sum() / states[0].size


@pytest.mark.slow
def test_massless_layers_that_a_small_sigma_ties_together():
    def loss(sigma):
        model = pc.Hierarchy(lower=pc.Massless(), upper=pc.Massless(friction=2.0, sigma=sigma))
        return total(model, "forward")

    sigmas = np.array([0.1, 0.05, 0.03])
    expected = [(reference(0, 1.01 * x) - reference(0, 0.99 * x)) / (0.02 * x) for x in sigmas]
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.jacfwd(loss)))(sigmas), expected, rtol=0.01)


@pytest.mark.parametrize(
    ("cubic", "mode"),
    [(0.0, "forward"), (3.0, "forward"), pytest.param(3.0, "reverse", marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_tiny_mass_in_wide_layers(cubic, mode):
    # With the cubic term, the tie becomes about ten times as stiff on the way.
    options = {"predict": lambda state: state + cubic * state**3} if cubic else {}

    def loss(mass, sigma):
        lower = pc.Massive(mass, size=20)
        upper = pc.Massive(mass, 2.0, size=20, sigma=sigma, **options)
        return total(pc.Hierarchy(lower=lower, upper=upper), mode)

    derivative = jax.grad(loss) if mode == "reverse" else jax.jacfwd(loss)
    sigmas = np.array([0.3, 0.1])
    found = jax.jit(jax.vmap(derivative))(jnp.full(2, 1e-8), sigmas)
    expected = [(reference(2e-4, x, cubic) - reference(1e-4, x, cubic)) / 1e-4 for x in sigmas]
    np.testing.assert_allclose(found, expected, rtol=0.01)
