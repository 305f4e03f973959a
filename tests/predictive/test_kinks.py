"""Minima that lie on kinks of the free energy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from sklearn.linear_model import ElasticNet, Lasso

import pcdyn as pc

WIDTHS = {"u1": 12, "u2": 12, "u3": 4}


def relu_network(samples):
    random = np.random.default_rng(0)
    model = pc.dense_hierarchy([4, 12, 12, 8], "relu")
    return model, random.normal(size=(samples, 8)), random.normal(size=(samples, 4))


def least_energy_nearby(model, bottom, states, is_top_free):
    """SciPy's least F near some states, with each ReLU unit kept to one side of 0 at a time."""
    w1, w2, w3 = (np.asarray(model.parts[name].predict.weight) for name in WIDTHS)
    found = np.concatenate([states[name] for name in WIDTHS])

    def energy(u, is_active):
        u1, u2, u3 = np.split(u, [12, 24])
        rate1, rate2 = np.split(u[:24] * is_active, 2)
        errors = np.concatenate([bottom - rate1 @ w1, u1 - rate2 @ w2, u2 - u3 @ w3])
        return errors @ errors / 2

    least = np.inf
    for is_active in found[:24] > 0, found[:24] >= 0:
        bounds = [(0, None) if active else (None, 0) for active in is_active]
        bounds += [(None, None) if is_top_free else (u, u) for u in found[24:]]
        least = min(least, minimize(energy, found, args=(is_active,), bounds=bounds).fun)
    return least


@pytest.mark.parametrize("is_top_free", [False, True])
def test_a_relu_network_comes_to_rest_at_a_minimum(x64, is_top_free):
    model, bottom, top = relu_network(samples=8)
    relaxed = pc.relax(model, bottom, None if is_top_free else top, tolerance=1e-7)
    assert relaxed.converged.all()
    assert (relaxed.states["u1"] == 0).any()

    for sample, data in enumerate(bottom):
        states = {name: np.asarray(u[sample]) for name, u in relaxed.states.items()}
        least = least_energy_nearby(model, data, states, is_top_free)
        assert relaxed.free_energy[sample] == pytest.approx(least, abs=1e-7)


def test_a_relu_network_comes_to_rest_in_float32():
    model, bottom, _ = relu_network(samples=200)
    relaxed = pc.relax(model, bottom)
    assert relaxed.converged.all()


def test_a_start_on_a_kink_with_a_way_down_is_not_at_rest():
    model = pc.Hierarchy(u=pc.Massless(predict=jax.nn.relu))
    assert_allclose(pc.relax(model, 3.0, start={"u": 0.0}).states["u"], 3, rtol=1e-3)


def sparse_coding():
    random = np.random.default_rng(0)
    weight, data = random.normal(size=(6, 10)), random.normal(size=10)
    layer = pc.Massive(1.0, size=6, predict=pc.Dense(weight, np.zeros(10)), prior=jnp.abs)
    lasso = Lasso(alpha=1 / len(data), fit_intercept=False, tol=1e-12).fit(weight.T, data)
    assert 0 < np.count_nonzero(lasso.coef_) < 6
    return pc.Hierarchy(u=layer), data, lasso.coef_


def test_a_prior_of_absolute_values_gives_the_lasso_and_its_derivative(x64):
    model, data, code = sparse_coding()

    def relaxed(data):
        state = pc.relax(model, data, tolerance=1e-10).states["u"]
        return state, state

    jacobian, state = jax.jit(jax.jacrev(relaxed, has_aux=True))(data)
    assert_allclose(state, code, atol=1e-8)

    # The active units solve a least-squares problem, and the others stay at 0.
    expected = np.zeros((6, 10))
    expected[code != 0] = np.linalg.pinv(np.asarray(model.parts["u"].predict.weight)[code != 0].T)
    assert_allclose(jacobian, expected, atol=1e-8)


def test_sweeps_reach_the_lasso(x64):
    model, data, code = sparse_coding()
    swept = pc.relax(model, data, sweeps=300, tolerance=1e-8)
    assert swept.converged
    assert_allclose(swept.states["u"], code, atol=1e-7)


def test_a_kink_across_the_axes_is_not_taken_for_a_minimum():
    # From (0, 0), F rises along each axis and falls along (1, −1), down to 0 at (1, −1).
    def prior(u):
        return 5 * abs(u[0] + u[1])

    model = pc.Hierarchy(u=pc.Massless(size=2, prior=prior))
    relaxed = pc.relax(model, [1.0, -1.0], start={"u": np.zeros(2)}, throw=False, max_steps=200)
    assert not relaxed.converged or relaxed.free_energy < 1e-4


def test_a_force_of_a_layers_own_counts_at_a_kink(x64):
    class Leaky(pc.Massless):
        def vector_field(self, motion, force):
            return pc.Motion(force - motion.state)

    model, data, _ = sparse_coding()
    predict = model.parts["u"].predict
    leaky = pc.Hierarchy(u=Leaky(size=6, predict=predict, prior=jnp.abs))
    net = ElasticNet(alpha=2 / len(data), l1_ratio=0.5, fit_intercept=False, tol=1e-12)
    code = net.fit(np.asarray(predict.weight).T, data).coef_
    assert_allclose(pc.relax(leaky, data, tolerance=1e-10).states["u"], code, atol=1e-8)
