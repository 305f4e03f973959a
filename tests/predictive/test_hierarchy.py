"""Hierarchies, against their equations written out by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import cumulative_simpson, solve_ivp
from scipy.optimize import brentq

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")


def reference(mass=0.08, friction=1.0, theta=None):
    return pc.Hierarchy(
        u1=pc.Massive(mass, friction, 1.0, predict=theta), u2=pc.Massive(mass, friction, 1.5)
    )


class Squashed(eqx.Module):
    weight: jax.Array

    def __call__(self, state):
        return self.weight @ jnp.tanh(state)


@pytest.mark.slow
def test_mixed_nonlinear_layers_with_parameters_per_unit():
    rng = np.random.default_rng(0)
    w1, w2, x = rng.normal(size=(4, 3)), rng.normal(size=(3, 2)), rng.normal(size=4)
    mass, gamma1, gamma2, s1, s2 = (rng.uniform(0.5, 1.5, n) for n in (3, 3, 2, 4, 3))
    # The names are out of alphabetical order, which is how JAX sorts a plain dictionary.
    model = pc.Hierarchy(
        low=pc.Massive(mass, gamma1, s1, size=3, predict=Squashed(jnp.array(w1))),
        high=pc.Massless(gamma2, s2, size=2, predict=Squashed(jnp.array(w2))),
    )

    def by_hand(y):
        u1, v1, u2 = y[:3], y[3:6], y[6:]
        e1, e2 = (x - w1 @ np.tanh(u1)) / s1**2, (u1 - w2 @ np.tanh(u2)) / s2**2
        f1, f2 = w1.T @ e1 / np.cosh(u1) ** 2 - e2, w2.T @ e2 / np.cosh(u2) ** 2
        energy = (np.sum((e1 * s1) ** 2) + np.sum((e2 * s2) ** 2)) / 2
        return {
            "input": x,
            **{"low.state": u1, "low.velocity": v1, "low.error": e1, "low.force": f1},
            **{"high.state": u2, "high.velocity": f2 / gamma2, "high.error": e2, "high.force": f2},
            **{"free_energy": energy, "total_energy": energy + np.sum(mass * v1**2) / 2},
        }

    def slope(t, y):
        seen = by_hand(y)
        acceleration = (seen["low.force"] - gamma1 * y[3:6]) / mass
        return np.concatenate([y[3:6], acceleration, seen["high.velocity"]])

    run = pc.simulate(model, x, until=4.0)
    expected = solve_ivp(slope, (0, 4), np.zeros(8), "DOP853", run.ts, rtol=1e-12, atol=1e-12).y.T
    assert set(run.recordings) == set(by_hand(expected[0]))
    for path in run.recordings:
        np.testing.assert_allclose(run[path], [by_hand(y)[path] for y in expected], atol=1e-7)

    loss = run["low.velocity"] ** 2 @ gamma1 + run["high.velocity"] ** 2 @ gamma2
    spent = cumulative_simpson(loss, x=run.ts, initial=0)
    np.testing.assert_allclose(run["total_energy"][0] - run["total_energy"], spent, atol=1e-4)


@pytest.mark.slow
def test_images_and_modules_with_functions_inside():
    keys = jax.random.split(jax.random.key(0), 3)
    conv = eqx.nn.ConvTranspose2d(2, 1, 3, key=keys[0])
    mlp = eqx.nn.MLP(3, 2 * 4 * 4, 8, 1, jnp.tanh, key=keys[1])
    top = eqx.nn.Sequential([mlp, eqx.nn.Lambda(lambda x: x.reshape(2, 4, 4))])
    model = pc.Hierarchy(
        u1=pc.Massless(size=(2, 4, 4), predict=conv), u2=pc.Massless(size=3, predict=top)
    )
    image = jax.random.normal(keys[2], (1, 6, 6))

    def energy(u):
        return (jnp.sum((image - conv(u[0])) ** 2) + jnp.sum((u[0] - top(u[1])) ** 2)) / 2

    run = pc.simulate(model, image, until=1.0, every=0.5, dt=0.01, record="free_energy")
    descend = jax.jit(lambda u: jax.tree.map(lambda x, g: x - 1e-3 * g, u, jax.grad(energy)(u)))
    u = (jnp.zeros((2, 4, 4)), jnp.zeros(3))
    for _ in range(1000):
        u = descend(u)
    np.testing.assert_allclose(run.state["u1.state"], u[0], atol=1e-3)
    np.testing.assert_allclose(run["free_energy"][-1], energy(u), rtol=1e-3)
    assert list(run.recordings) == ["free_energy"]


def test_reference_damping_ratios():
    ratios = reference().damping_ratios()
    assert round(float(ratios["u1"]), 4) == 1.4709
    assert float(ratios["u2"]) == pytest.approx(1.5 / (2 * np.sqrt(0.08)))


def test_theta_has_a_path_and_enters_the_damping_ratio():
    model = pc.replace(reference(theta=1.0), {"u1.predict.theta": 2.0})
    expected = 1 / (2 * np.sqrt(0.08 * (4 + 1 / 1.5**2)))
    assert float(model.damping_ratios()["u1"]) == pytest.approx(expected)


def test_with_damping_sets_friction_and_keeps_mass():
    model = reference().with_damping(0.4)
    assert float(model.parts["u1"].friction) == pytest.approx(0.8 * np.sqrt(0.08 * 13 / 9))
    assert float(model.parts["u2"].friction) == pytest.approx(0.8 * np.sqrt(0.08 * 4 / 9))
    assert model.parts["u1"].mass == 0.08
    assert reference().with_damping({"u2": 0.4}).parts["u1"].friction == 1


@pytest.mark.slow
def test_nonlinear_damping_ratio_at_equilibrium_and_at_a_state():
    model = pc.Hierarchy(u=pc.Massive(0.5, size=2, predict=Squashed(jnp.array([[1.0, 0], [1, 2]]))))
    weight = np.array([[1.0, 0], [1, 2]])

    def by_hand(u, x):
        slope = 1 / np.cosh(u) ** 2
        pull = weight.T @ (x - weight @ np.tanh(u))
        k = (weight**2).sum(0) * slope**2 + 2 * pull * slope * np.tanh(u)
        return 1 / (2 * np.sqrt(0.5 * k))

    def at_rest(x):
        return by_hand(np.arctanh(np.linalg.solve(weight, x)), x)

    x = np.array([0.5, -0.9])
    np.testing.assert_allclose(model.damping_ratios(x)["u"], at_rest(x), rtol=1e-10)
    state = pc.replace(model.initial_state(), {"u.state": [0.1, -0.2]})
    found = model.damping_ratios(x, state=state)["u"]
    np.testing.assert_allclose(found, by_hand(np.array([0.1, -0.2]), x))

    gradient = jax.grad(lambda x: model.damping_ratios(x)["u"].sum())(jnp.array(x))
    differences = [(at_rest(x + h) - at_rest(x - h)).sum() / 2e-6 for h in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-6)
    with pytest.raises(pc.SimulationError, match="curves downwards"):
        model.damping_ratios(-20 * x, state=state)


def test_equilibrium_against_a_root_finder():
    model = pc.Hierarchy(u=pc.Massive(1.0, predict=lambda u: u + u**3))
    rest = brentq(lambda u: u + u**3 - 30, 0, 5, xtol=1e-14)
    assert float(model.damping_ratios(30.0)["u"]) == pytest.approx(1 / (2 * (1 + 3 * rest**2)))


def test_the_massless_twin_keeps_all_but_mass():
    model = reference(friction=0.3, theta=2.0)
    kept = {path: x for path, x in pc.parameters(model).items() if not path.endswith("mass")}
    assert pc.parameters(model.massless()) == kept


def test_it_prints_as_it_is_written():
    assert repr(reference(theta=2)) == (
        "Hierarchy(\n"
        "    u1=Massive(mass=0.08, friction=1, sigma=1, predict=2),\n"
        "    u2=Massive(mass=0.08, friction=1, sigma=1.5),\n"
        ")"
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pc.Massive(-1), "mass must be finite and above 0"),
        (lambda: pc.Massive(None), "mass"),
        (lambda: pc.Massive(1, sigma=np.nan), "sigma must be finite"),
        (lambda: pc.Massless(0), "friction must be finite and above 0"),
        (lambda: pc.Massive([1, 2], size=3), r"size \(3,\) cannot take a mass"),
        (lambda: pc.Massless(size=3, sigma=[1, 2]), "cannot take a sigma"),
        (lambda: pc.Massless(size=0), "whole number from 1"),
        (lambda: pc.Massless(size=2.5), "whole number from 1"),
        (lambda: pc.Massless(size=10**12), "to 50,000,000"),
        (lambda: pc.Massless(predict="tanh"), "predict must be"),
        (lambda: pc.Massless(size=2, predict=np.eye(2)), "cannot take a gain"),
        (lambda: pc.Massless(size=2, predict=Squashed(jnp.eye(3))), "size=..."),
        (lambda: pc.Hierarchy(), "needs a layer"),
        (lambda: pc.Hierarchy(u=1), "Massive or a Massless"),
        (lambda: pc.Hierarchy(a=pc.Massless(size=2), b=pc.Massless()), r"b predicts shape \(\)"),
        (lambda: reference().with_damping(-1), "damping ratio must be"),
        (lambda: reference().with_damping({"u3": 1}), "Unknown massive layer"),
        (lambda: reference().massless().with_damping(1), "has none"),
        (lambda: reference().damping_ratios(pc.Step()), "constant input"),
        (lambda: reference(friction=0).massless(), "friction"),
    ],
)
def test_bad_models_are_refused(build, message):
    with pytest.raises(pc.InputError, match=message):
        build()
