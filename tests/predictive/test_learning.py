import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import pcdyn as pc

SGD, ADAM = optax.sgd(1.0), optax.adam(0.02)


def problem(samples=20):
    random = np.random.default_rng(0)
    top = random.normal(size=(samples, 4))
    return pc.dense_hierarchy([4, 5, 3], jnp.tanh), np.sin(top[:, :3]), top


def test_an_update_is_the_local_product_of_activity_and_relaxed_error():
    model, bottom, top = problem()
    model = pc.replace(model, {"u1.sigma": 0.5})
    relaxed = jax.device_get(pc.relax(model, bottom, top, tolerance=1e-5))
    learned = pc.learn(model, bottom, top, optimizer=SGD, tolerance=1e-5)

    before, after = jax.device_get([pc.parameters(model), pc.parameters(learned.model)])
    change = {path: after[path] - before[path] for path in before}
    for name, activity in [("u1", np.tanh(relaxed.states["u1"])), ("u2", top)]:
        error = relaxed.errors[name]
        assert_allclose(change.pop(f"{name}.predict.weight"), activity.T @ error / 20, atol=1e-4)
        assert_allclose(change.pop(f"{name}.predict.bias"), error.mean(axis=0), atol=1e-4)
    assert not any(change.values())
    assert_allclose(learned.free_energy, [relaxed.free_energy.mean()], rtol=1e-5)


def test_a_run_split_in_two_equals_the_whole():
    model, bottom, top = problem()
    settings = {"optimizer": ADAM, "batch_size": 8}
    whole = pc.learn(model, bottom, top, epochs=25, **settings)
    settings["seed"] = np.random.default_rng(0)
    half, state, first = pc.learn(model, bottom, top, epochs=12, **settings)
    for _ in range(2):  # The state and the model survive being passed in.
        rest = pc.learn(half, bottom, top, epochs=13, optimizer_state=state, **settings)
        first = np.concatenate([first, rest.free_energy])
    assert np.array_equal(first[:75], whole.free_energy)
    assert whole.free_energy[-3:].mean() < whole.free_energy[:3].mean() / 10


def test_more_data_and_epochs_do_not_recompile(compilations):
    model, bottom, top = problem()
    pc.learn(model, bottom, top, optimizer=ADAM, batch_size=8, epochs=11)
    compilations.clear()
    pc.learn(*problem(samples=300), optimizer=ADAM, batch_size=8, epochs=2)
    assert not compilations


def test_an_optimiser_with_a_line_search_finds_least_squares():
    _, bottom, top = problem()
    model = pc.dense_hierarchy([4, 3], None)
    model = pc.learn(model, bottom, top, optimizer=optax.lbfgs(), epochs=20).model
    exact = np.linalg.lstsq(np.c_[top, np.ones(20)], bottom)[0]
    assert_allclose(model.parts["u1"].predict.weight, exact[:4], atol=1e-3)


def test_a_generative_model_finds_the_principal_subspace_despite_gaps():
    random = np.random.default_rng(0)
    basis = random.normal(size=(2, 12))
    data = random.normal(size=(256, 2)) @ basis
    known = random.random(data.shape) < 0.8
    model = pc.dense_hierarchy([2, 12], None)
    gappy = np.where(known, data, np.nan)
    model = pc.learn(model, gappy, known=known, optimizer=ADAM, epochs=60).model
    assert scipy.linalg.subspace_angles(model.parts["u1"].predict.weight.T, basis.T).max() < 0.01


def test_convolutional_predictions_learn_a_filter():
    first, second = jax.random.split(jax.random.key(0))
    head = eqx.nn.Sequential([eqx.nn.Lambda(jnp.tanh), eqx.nn.Conv2d(4, 1, 1, key=first)])
    model = pc.Hierarchy(
        features=pc.Massive(1.0, size=(4, 4, 4), predict=head),
        image=pc.Massive(1.0, size=(1, 6, 6), predict=eqx.nn.Conv2d(1, 4, 3, key=second)),
    )
    images = np.random.default_rng(0).normal(size=(80, 1, 6, 6)) / 4
    edges = images[..., 1:-1, 2:] - images[..., 1:-1, :-2]
    model = pc.learn(model, edges[:64], images[:64], optimizer=ADAM, epochs=150).model
    error = pc.relax(model, top=images[64:], steps=0).bottom - edges[64:]
    assert error.std() < 0.1 * edges.std()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dt": 50.0}, pc.SimulationError, "Relaxation diverged.*smaller dt"),
        ({"optimizer": optax.sgd(1e6), "epochs": 20}, pc.SimulationError, "the learning rate"),
        ({"tolerance": 1e-5, "max_steps": 2}, pc.SimulationError, "did not converge"),
        ({"dt": 0.1, "top": np.full((20, 4), np.inf)}, pc.InputError, "NaN or infinity"),
        ({"optimizer": optax.adam}, pc.InputError, "optimizer must be"),
        ({"bottom": None}, pc.InputError, "no error to learn from"),
        ({"batch_size": 0}, pc.InputError, "batch_size"),
        ({"optimizer_state": (1, 2, 3)}, pc.InputError, "optimizer_state"),
    ],
)
def test_failures_are_named(change, error, message):
    model, bottom, top = problem()
    with pytest.raises(error, match=message):
        pc.learn(model, **({"bottom": bottom, "top": top, "optimizer": SGD} | change))


def test_a_model_without_weights_is_refused():
    with pytest.raises(pc.InputError, match="no weights"):
        pc.learn(pc.Hierarchy(u1=pc.Massless()), [1.0], optimizer=SGD)
