"""Graphs, priors, error neurons and adaptation, against published figures and linear algebra."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import minimize_scalar

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")
EXPLICIT = {"solver": diffrax.Tsit5()}
DATA = {"a": np.array([1.0, -2.0]), "b": np.array([0.5, 3.0])}


def bogacz(**options):
    model = pc.Hierarchy(phi=pc.Massless(predict=jnp.square, prior=pc.Gaussian(3.0), **options))
    return model, pc.replace(model.initial_state(), {"phi.state": 3.0})


def split(u):
    return u, 2 * u


def graph(layer=pc.Massless, **options):
    """Two inputs, a layer that predicts two, two that predict one, a loop and a self-prediction."""
    return pc.Hierarchy(
        left=layer(size=2, below=("a", "right"), prior=pc.Gaussian(1.0, 2.0), **options),
        right=layer(size=2, below=("b", "left"), predict=split, sigma=0.5, **options),
        cause=layer(size=2, below=("left", "cause"), predict=split, **options),
    )


def rest():
    """Each row is one error of `graph`, over its sigma."""
    a, b, one = *DATA.values(), np.ones(2)
    rows = [[1, 0, 0], [1, -1, 0], [0.5, 0, 0], [0, 2, 0], [2, -4, 0], [1, 0, -1], [0, 0, 1]]
    return np.linalg.lstsq(rows, [a, 0 * a, one / 2, 2 * b, 0 * a, 0 * a, 0 * a])[0]


def test_bogaczs_tutorial():
    model, start = bogacz()
    run = pc.simulate(model, 2.0, state=start, ts=[0.1, 0.5, 9.0], **EXPLICIT)
    np.testing.assert_allclose(run["phi.state"], [1.79926283, 1.56924844, 1.567468375], atol=1e-7)
    assert pc.relax(model, 2.0, tolerance=1e-9).states["phi"] == pytest.approx(1.567468375)


def test_bogaczs_error_neurons():
    model, start = bogacz(error_time=1.0)
    run = pc.simulate(model, 2.0, state=start, ts=[0.5, 1, 2, 5], **EXPLICIT)
    np.testing.assert_allclose(
        run["phi.state"], [1.25360841, 0.97389037, 1.83842883, 1.55454199], atol=1e-7
    )
    poles = [-0.956957 + 3.290285j, -0.956957 - 3.290285j, -1]
    np.testing.assert_allclose(pc.modes(model, 2.0).poles, poles, atol=1e-6)


@pytest.mark.parametrize("time", [0.08, 1e-6])
@pytest.mark.slow
def test_error_neurons_are_a_mass_in_a_linear_model(time):
    massive = graph(lambda **options: pc.Massive(time, **options))
    inputs = {name: pc.Step(0.5, 2.0, x) for name, x in DATA.items()}
    first, second = (pc.simulate(x, inputs, until=3.0) for x in (graph(error_time=time), massive))
    np.testing.assert_allclose(first["left.state"], second["left.state"], atol=1e-7)
    assert first["right.error.left"].shape == first["input.a"].shape == (501, 2)


@pytest.mark.slow
def test_a_graph_rests_at_its_least_squares_solution():
    expected, model = rest(), graph()
    ends = [pc.relax(model, DATA, tolerance=1e-10, **x).states for x in ({}, {"sweeps": 300})]
    for state in (
        pc.modes(model, DATA).state,
        pc.simulate(model, DATA, until=40.0, **EXPLICIT).state,
    ):
        ends.append({name: state[f"{name}.state"] for name in model.parts})
    for states in ends:
        np.testing.assert_allclose([states[name] for name in model.parts], expected, atol=1e-7)


def test_each_level_below_may_have_a_prediction_of_its_own(tmp_path):
    layer = pc.Massless(below=("a", "b", "c"), predict=[jnp.square, 3.0, None])
    pc.save(tmp_path / "model.pcdyn", pc.Hierarchy(u=layer).adapting({"u.predict.1.*": 0.5}))
    model, inputs = pc.load(tmp_path / "model.pcdyn").model, {"a": 1.0, "b": 2.0, "c": 4.0}
    assert model.free_energy({"u": jnp.array(2.0)}, inputs) == (3**2 + 4**2 + 2**2) / 2
    flow = pc.replace(model.initial_state(), {"u.state": 2.0}).flow
    assert model.vector_field(flow, inputs)["u.predict.1.theta"] == 0.5 * (2 - 3 * 2) * 2
    assert "predict=(square, Gain, None)" in repr(model)


@pytest.mark.slow
def test_one_of_several_inputs_has_a_gain_and_can_be_left_free():
    gain = pc.frequency_response(graph(), [0.0], direction={"a": 1.0})["left.state"][0]
    moved = pc.relax(graph(), DATA | {"a": DATA["a"] + 1}, tolerance=1e-10).states["left"]
    np.testing.assert_allclose(gain, moved - rest()[0], atol=1e-7)
    free = pc.relax(graph(), {"b": DATA["b"]})
    np.testing.assert_allclose(free.bottom["a"], free.states["left"])
    assert set(free.errors["left"]) == {"a", "right"}


@pytest.mark.parametrize("settings", [{}, {"sweeps": 400}])
def test_a_cauchy_prior_finds_its_minimum(settings):
    expected = minimize_scalar(lambda u: (3 - u) ** 2 / 2 + np.log1p(4 * u**2), (2, 3)).x
    model = pc.Hierarchy(u=pc.Massive(1.0, prior=pc.Cauchy(0.5)))
    found = pc.relax(model, 3.0, tolerance=1e-9, **settings).states["u"]
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_weight_and_a_sigma_adapt_to_their_regression(tmp_path):
    inputs = pc.Noise(3.0, 0.5, interval=0.25)
    still = pc.Massless(1e12, predict=0.0)
    model = pc.Hierarchy(u=still).adapting({"u.predict.*": 0.005, "*.sigma": 0.005})
    start = pc.replace(model.initial_state(), {"u.state": 2.0})
    run = pc.simulate(model, inputs, until=2000.0, state=start, **EXPLICIT)
    assert run["u.predict.theta"][200:].mean() == pytest.approx(1.5, rel=0.01)
    assert np.mean(run["u.sigma"][200:] ** 2) == pytest.approx(0.25, rel=0.05)
    pc.save(tmp_path / "model.pcdyn", model.learned(run.state))
    loaded = pc.parameters(pc.load(tmp_path / "model.pcdyn").model)
    assert loaded["u.sigma"] == run.state["u.sigma"] and loaded["adaptation.u.sigma.rate"] == 0.005


def test_a_sigma_that_collapses_stops_the_run_and_never_passes_0():
    """With no residual, σ² falls from 1 at twice the rate, and so ends at t = 5."""
    model = pc.Hierarchy(u=pc.Massless()).adapting({"u.sigma": 0.1})
    with pytest.raises(pc.SimulationError, match=r"at t = (5|4\.99)"):
        pc.simulate(model, until=20.0, record="u.sigma", dt=0.01)


@pytest.mark.slow
def test_everything_together_has_true_gradients():
    paths = "u.error_time", "adaptation.u.sigma.rate", "u.prior.scale", "u.delay", "u.temperature"
    model = pc.Hierarchy(
        u=pc.Massive(
            0.2, predict=0.8, prior=pc.Cauchy(), error_time=0.2, delay=0.3, temperature=0.1
        ),
        top=pc.Massless(predict=1.0, delay=0.2),
    ).adapting({"u.sigma": 0.1, "top.predict.*": 0.2})

    def loss(point):
        changed = pc.replace(model, dict(zip(paths, point, strict=True)))
        return pc.simulate(changed, pc.Step(0.1), ts=[2.0], mode="forward")["top.state"].sum()

    point, shifts = np.array([0.2, 0.1, 1.0, 0.31, 0.1]), 1e-6 * np.eye(5)
    values, slopes = jax.vmap(lambda x, dx: jax.jvp(loss, (x,), (dx,)))(
        np.vstack([point + shifts, point - shifts]), np.vstack([np.eye(5)] * 2)
    )
    np.testing.assert_allclose(slopes[:5], (values[:5] - values[5:]) / 2e-6, rtol=1e-3)


def test_a_cross_entropy_output_learns_the_probabilities():
    model = pc.Hierarchy(u=pc.Massless(size=1, predict=pc.Dense(np.zeros((1, 3)), np.zeros(3))))
    labels = np.eye(3)[[0] * 6 + [1] * 3 + [2]]
    options = {"optimizer": optax.sgd(1.0), "epochs": 200, "loss": "cross_entropy"}
    learned = pc.learn(model, labels, 1.0, **options)
    found = pc.relax(learned.model, top=1.0, loss="cross_entropy").bottom
    np.testing.assert_allclose(found, [0.6, 0.3, 0.1], atol=1e-6)
    assert learned.free_energy[-1] == pytest.approx(-found @ np.log(found))


def test_learning_in_a_graph_follows_each_layers_own_error():
    model = pc.Hierarchy(
        left=pc.Massless(predict=1.0, below="a"),
        right=pc.Massless(predict=1.0, below="b"),
        cause=pc.Massless(below=("left", "right"), prior=pc.Gaussian()),
    )
    states = np.linalg.solve([[2, 0, -1], [0, 2, -1], [-1, -1, 3]], [1.0, 3.0, 0])
    options = {"optimizer": optax.sgd(1.0), "tolerance": 1e-10}
    learned = pc.parameters(pc.learn(model, {"a": [1.0], "b": [3.0]}, **options).model)
    found = [learned[f"{name}.predict.theta"] for name in ("left", "right")]
    np.testing.assert_allclose(found, 1 + ([1, 3] - states[:2]) * states[:2])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: pc.Hierarchy(a=pc.Massless(size=2, below="b"), b=pc.Massless(below=())),
            r"a predicts shape \(2,\), but b",
        ),
        (
            lambda: pc.Hierarchy(a=pc.Massless(size=2, below="x"), b=pc.Massless(below="x")),
            r"b predicts shape \(\) for the input x, but a",
        ),
        (lambda: pc.Massless(below=("a", "b", "c"), predict=split), "2 arrays, but below names 3"),
        (lambda: pc.Massless(predict=(jnp.sin, jnp.cos)), "2 arrays, but below names 1"),
        (lambda: pc.Massless(below=("a", "b"), predict=lambda u: {"a": u}), "gives a dict"),
        (
            lambda: pc.Hierarchy(a=pc.Massless(size=2), b=pc.Massless(below=("a", "x"))),
            r"gives a tuple for \('a', 'x'\)",
        ),
        (lambda: pc.Massless(below=("a", "a")), "twice"),
        (lambda: pc.Massless(prior=pc.Gaussian), "prior must be"),
        (lambda: pc.Massless(size=2, prior=pc.Gaussian([1, 2, 3])), r"shape \(2,\)|prior's mean"),
        (lambda: pc.Massless(size=2, delay=[1, 2]), "one delay"),
        (lambda: pc.simulate(graph(), 1.0, until=1.0), r"dictionary of inputs.*\['a', 'b'\]"),
        (lambda: pc.simulate(graph(), {"a": 1.0}, until=1.0), "No input is given for b"),
        (
            lambda: pc.simulate(graph(), DATA | {"b": [1, 2, 3]}, until=1.0),
            r"input b has shape \(3,\), but right",
        ),
        (
            lambda: pc.simulate(
                pc.Hierarchy(first=pc.Massless(), top=pc.Massless(below="frist")), 1, until=1
            ),
            "below='first'",
        ),
        (lambda: graph().adapting({"*.friction": 1.0}), "not in the free energy"),
        (lambda: graph().learned(graph().initial_state()), "Nothing adapted"),
        (
            lambda: pc.relax(pc.dense_hierarchy([2, 2], None), [2.0, 1.0], loss="cross_entropy"),
            "probabilities",
        ),
    ],
)
def test_bad_wiring_names_the_layers_and_shapes(attempt, message):
    with pytest.raises(pc.InputError, match=message):
        attempt()
