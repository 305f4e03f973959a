"""Starts without a force, inputs that several layers predict, and classes with their own sigma."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

import pcdyn as pc

ADAM = optax.adam(0.01)


@pytest.mark.parametrize("top", [None, 0.0])
def test_a_relu_network_learns_causes_from_a_start_at_zero(top):
    random = np.random.default_rng(0)
    data = random.normal(size=(256, 2)) @ random.normal(size=(2, 6))
    model = pc.dense_hierarchy([2, 16, 6], "relu")
    learned = pc.learn(model, data, top, optimizer=ADAM, epochs=50)
    knowing_the_mean = data.var(axis=0).sum() / 2
    assert learned.free_energy[-4:].mean() < knowing_the_mean / 4


def test_only_a_unit_without_a_slope_at_zero_starts_elsewhere():
    def predict(u):
        return jnp.stack([jax.nn.relu(u[0]), jax.nn.relu(-u[1]), u[2]])

    model = pc.Hierarchy(u=pc.Massive(1.0, size=4, predict=predict))
    data = [2.0, 3.0, 0.0]
    assert_allclose(pc.relax(model, data).states["u"], [2, -3, 0, 0], atol=1e-3)
    assert not pc.relax(model, data, steps=0).states["u"][2:].any()


def test_without_data_the_top_starts_at_its_priors_mean():
    model = pc.Hierarchy(u=pc.Massless(predict=2.0, prior=pc.Gaussian(3.0)))
    assert pc.relax(model, steps=0).bottom == 6
    assert pc.relax(model).converged


def test_a_start_on_a_maximum_is_left():
    model = pc.Hierarchy(u=pc.Massive(1.0, predict=jnp.square))
    assert_allclose(abs(pc.relax(model, 4.0).states["u"]), 2, atol=1e-3)


@pytest.mark.parametrize("cubic", ["low", "high"])
def test_a_start_on_an_inflection_is_left_downhill(cubic):
    layers = {"low": pc.Massive(1.0), "high": pc.Massive(1.0)}
    layers[cubic] = pc.Massive(1.0, predict=lambda u: u**3)
    data = np.array([-8.0, -1.0, -0.1, 0.1, 4.0])
    relaxed = pc.relax(pc.Hierarchy(**layers), data)
    assert_allclose(relaxed.states[cubic], np.cbrt(data), rtol=1e-2)


@pytest.mark.parametrize("top", [None, 0.0])
def test_sweeps_converge_where_the_prediction_cannot_reach_the_data(top):
    layers = {"u": pc.Massless(predict=jnp.square)}
    if top is not None:
        layers["top"] = pc.Massless()
    data = np.array([-8.0, -1.0, -0.1, 4.0])
    swept = pc.relax(pc.Hierarchy(**layers), data, top, sweeps=100)

    # F = (data − u²)² / 2, plus u² / 2 under a top at 0.
    squared = np.maximum(data - (0 if top is None else 0.5), 0)
    assert swept.converged.all()
    assert_allclose(abs(swept.states["u"]), np.sqrt(squared), atol=1e-4)


def test_one_sweep_from_a_nudged_start_is_exact_on_a_parabola():
    model = pc.Hierarchy(u=pc.Massless(predict=jax.nn.relu), top=pc.Massless())
    assert_allclose(pc.relax(model, 4.0, 0.0, sweeps=1).states["u"], 2, rtol=1e-6)


def test_sweeps_are_differentiated_through_their_line_search(x64):
    model = pc.Hierarchy(u=pc.Massless(predict=jnp.square))
    slope = jax.grad(lambda data: abs(pc.relax(model, data, sweeps=12).states["u"]))(7.0)
    assert slope == pytest.approx(0.5 / np.sqrt(7.0))


def test_a_blank_sample_relaxes_and_leaves_the_rest_of_its_batch_alone():
    model = pc.Hierarchy(u=pc.Massless(predict=jax.nn.relu), top=pc.Massless())
    blank = pc.relax(model, [4.0, 4.0], [0.0, 1.0]).states["u"]
    assert_allclose(blank, [2.0, 2.5], rtol=1e-3)
    assert blank[1] == pc.relax(model, [4.0, 4.0], [3.0, 1.0]).states["u"][1]


@pytest.mark.parametrize("known", [None, np.array([True, False])])
def test_sweeps_find_the_least_energy_where_two_layers_predict_a_free_input(x64, known):
    model = pc.Hierarchy(
        a=pc.Massless(size=2, below=("x", "y"), sigma=0.5),
        b=pc.Massless(size=2, below="x", predict=3.0, prior=pc.Gaussian()),
    )
    bottom = {"y": np.array([1.0, -2.0])}
    if known is not None:
        bottom["x"] = np.array([5.0, np.nan])
    swept = pc.relax(model, bottom, known=None if known is None else {"x": known}, sweeps=100)

    errors = np.array([[2, 0, 0], [2, 0, -2], [0, 3, -1], [0, 1, 0]])  # Of a, b and x, over sigma.
    expected = [np.linalg.lstsq(errors, [2 * y, 0, 0, 0])[0] for y in bottom["y"]]
    if known is not None:
        expected[0] = [*np.linalg.lstsq(errors[:, :2], [2, 10, 5, 0])[0], 5]
    found = [swept.states["a"], swept.states["b"], swept.bottom["x"]]
    assert_allclose(np.transpose(found), expected, atol=1e-8)


def test_a_free_input_between_energies_of_ones_own_is_refused():
    class Robust(pc.Massless):
        def energy(self, below, prediction):
            return jnp.sum(jnp.log(jnp.cosh(below - prediction)))

    model = pc.Hierarchy(a=Robust(below=("x", "y")), b=pc.Massless(below="x"))
    with pytest.raises(pc.InputError, match=r"a and b predict x.*make it a layer"):
        pc.relax(model, {"y": 1.0})


SIGMA = np.array([0.3, 1.0, 3.0])


@pytest.mark.parametrize("settings", [{}, {"sweeps": 300}])
def test_each_class_of_a_cross_entropy_has_its_own_sigma(x64, settings):
    weight = np.random.default_rng(0).normal(size=(2, 3))
    predict = pc.Dense(weight, np.zeros(3))
    model = pc.Hierarchy(u=pc.Massless(sigma=SIGMA, size=2, predict=predict, prior=pc.Gaussian()))
    labels = np.array([[1.0, 0, 0], [0, 0, 1], [0.2, 0.5, 0.3]])
    relaxed = pc.relax(model, labels, loss="cross_entropy", tolerance=1e-8, **settings)

    def energy(u, label):
        return u @ u / 2 - label / SIGMA**2 @ log_softmax(u @ weight)

    least = [minimize(energy, np.zeros(2), args=(label,)) for label in labels]
    assert_allclose(relaxed.states["u"], [found.x for found in least], atol=1e-4)
    assert_allclose(relaxed.free_energy, [found.fun for found in least], rtol=1e-7)


def test_free_probabilities_do_not_pull_on_their_logits():
    model = pc.Hierarchy(u=pc.Massless(sigma=SIGMA, size=3), top=pc.Massless(size=3))
    logits = np.array([1.0, 0.0, -2.0])
    for settings in {}, {"sweeps": 5}:
        relaxed = pc.relax(model, top=logits, loss="cross_entropy", **settings)
        assert_allclose(relaxed.bottom, softmax(logits), atol=1e-5)


def test_free_probabilities_teach_nothing():
    def classes(name):
        return pc.Massless(size=2, below=name, predict=pc.Dense(np.eye(2), np.zeros(2)))

    model = pc.Hierarchy(a=classes("x"), b=classes("y"), c=pc.Massless(size=2, below=("a", "b")))
    data = np.array([[1.0, 0.0]])
    learned = pc.learn(model, {"x": data}, data, optimizer=optax.sgd(1.0), loss="cross_entropy")
    assert_allclose(learned.model.parts["b"].predict.bias, 0, atol=1e-6)
    assert learned.model.parts["a"].predict.bias[0] > 0.1


def test_free_probabilities_between_two_layers_rest_at_the_least_energy(x64):
    means = np.array([[2.0, 0.0, -1.0], [-1.0, 1.0, 0.0]])
    model = pc.Hierarchy(
        a=pc.Massless(size=3, below="x", sigma=0.5, prior=pc.Gaussian(means[0])),
        b=pc.Massless(size=3, below="x", prior=pc.Gaussian(means[1])),
    )

    def energy(logits):
        a, b, x = log_softmax(logits.reshape(3, 3), axis=1)
        priors = np.sum((logits[:6] - means.ravel()) ** 2) / 2
        return priors + np.exp(x) @ (4 * (x - a) + (x - b))

    least = minimize(energy, np.zeros(9))
    relaxed = pc.relax(model, loss="cross_entropy", tolerance=1e-8)
    assert_allclose(relaxed.bottom["x"], softmax(least.x[6:]), atol=1e-5)
    assert_allclose(relaxed.free_energy, least.fun, rtol=1e-7)


def test_the_default_method_follows_the_data_and_not_how_they_are_written():
    model = pc.dense_hierarchy([2, 3, 3, 2], "tanh")
    bottom, top = np.random.default_rng(0).normal(size=(2, 8, 2))

    def energies(top, **settings):
        return pc.learn(model, bottom, top, optimizer=ADAM, **settings).free_energy

    shared = energies(1.0, steps=20)
    assert shared < 0.95 * energies(1.0, sweeps=1)
    for same in 1.0, {"u3": 1.0}, np.ones(2), {"u3": [1, 1]}:
        assert energies(same) == shared
    assert energies({"u3": top}) == energies(top) == energies(top, sweeps=1)
