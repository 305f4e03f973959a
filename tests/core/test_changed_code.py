"""Users' functions and classes are read as they are now, and not as at the first call."""

import functools
import gc
import random
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pcdyn as pc
from pcdyn.core.own_code import own_code

# The array lies where no look at a function's globals would find it.
SETTINGS = SimpleNamespace(layers=[{"gain": np.ones(1)}])
TS = np.linspace(0, 2, 9)


def gain():
    return SETTINGS.layers[0]["gain"]


def gained(x):
    return jnp.sum(gain() * x)


def from_array(t):
    return jnp.sum(gain() + 0 * t)


def schedule(step):
    return gained(jnp.array(0.1))


class Cell(pc.LIF):
    def vector_field(self, flow, current):
        return {"v": gain() * current, "recovery": 0.0}

    def time_constants(self):
        return {}


class Rule(pc.AbstractRule):
    def on_pre(self, synapse):
        return {"change": gained(jnp.array(1.0))}


class Following:
    def vector_field(self, flow, drive):
        return {"x": gain() - flow["x"]}


class Follower(Following, pc.AbstractModel):
    def initial_flow(self):
        return {"x": jnp.zeros(1)}


OPTIMIZER = optax.sgd(schedule)
LAYER, GAINED = pc.Hierarchy(u=pc.Massless()), pc.Hierarchy(u=pc.Massive(1.0, predict=gained))
LEARNER = pc.Circuit(
    a=pc.SpikeSource(1), b=pc.LIF(1), p=pc.Projection("a", "b", weight=0.0, rule=Rule())
)


def learned():
    model = pc.Hierarchy(u=pc.Massless(predict=0.0))
    theta = pc.learn(model, [1.0], [1.0], optimizer=OPTIMIZER).model.parts["u"].predict.theta
    return 10 * theta


def fitted():
    guess = pc.Hierarchy(u=pc.Massless(predict=gained))
    data = {"u.error": np.exp(-TS / 0.5)}
    return np.sqrt(2 * pc.fit(guess, 1.0, TS, data, free="u.friction")["u.friction"])


def voltage(engine):
    return pc.simulate(pc.Circuit(c=Cell(1)), 1.0, until=1.0, dt=0.5, engine=engine).state["c.v"]


USES = {
    "input": lambda: pc.simulate(LAYER, from_array, until=20.0).state["u.state"],
    "prediction": lambda: 1 / pc.simulate(GAINED, 1.0, until=30.0).state["u.state"],
    "model with a mixin": lambda: pc.simulate(Follower(), until=20.0).state["x"],
    "neuron in the kernel": lambda: voltage("events"),
    "masked neuron": lambda: voltage("masked"),
    "rule": lambda: pc.simulate(LEARNER, pc.Events([0.0]), until=1.0, dt=0.5).state["p.weight"],
    "relax": lambda: 1 / pc.relax(GAINED, 1.0).states["u"],
    "modes": lambda: pc.modes(GAINED).natural_frequencies,
    "damping ratio": lambda: 0.5 / GAINED.damping_ratios()["u"],
    "schedule": learned,
    "fit": fitted,
}


@pytest.fixture
def no_collector():
    """A trace must be dropped at once, and not whenever the garbage collector next runs."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("use", USES)
@pytest.mark.slow
def test_an_array_changed_in_place_changes_the_result(use, compilations, no_collector):
    for value in 1.0, 2.0:
        gain()[0] = value
        np.testing.assert_allclose(USES[use](), value, rtol=1e-3)
    compilations.clear()
    USES[use]()
    assert not compilations


def test_an_array_without_axes_may_change_in_place_inside_a_branch(no_collector):
    level = np.array(1.0)

    def drive(t):
        return jax.lax.cond(t < 5, lambda: level + 0 * t, lambda: t)

    for level[...] in 1.0, 2.0:
        run = pc.simulate(pc.Circuit(c=pc.LIF(1)), drive, until=1.0, dt=1.0, record="c.current")
        assert run["c.current"] == level


def test_an_array_bound_to_a_function_of_jax_may_change_in_place(no_collector):
    weights = np.ones(1)
    model = pc.Hierarchy(u=pc.Massless(size=1, predict=functools.partial(jnp.multiply, weights)))
    for weights[0] in 1.0, 2.0:
        np.testing.assert_allclose(pc.relax(model, [1.0]).states["u"], 1 / weights, rtol=1e-3)


def test_a_jitted_function_may_be_replaced_by_one_with_other_arrays():
    def mean_of(levels):
        return jax.jit(lambda t: jnp.mean(levels + 0 * t))

    current = {}

    def drive(t):
        return current["function"](t)

    for level in 1.0, 2.0:
        current["function"] = mean_of(jnp.full(2, level))
        run = pc.simulate(LAYER, drive, until=20.0)
        np.testing.assert_allclose(run.state["u.state"], level, rtol=1e-3)


def test_a_method_keeps_the_order_of_its_variables_and_its_callers_flow():
    class Unsorted(pc.LIF):
        def reset(self, flow):
            flow["v"] = flow["v"] * gain()
            return {"v": flow["v"], "a": 0.0}

    def reset(v):
        flow = {"v": v}
        assert list(Unsorted(1).reset(flow)) == ["v", "a"]
        return flow["v"]

    assert jax.jit(reset)(3.0) == 3.0


def test_built_in_models_are_not_traced_again():
    assert not own_code((pc.dense_hierarchy([2, 2, 2], jnp.tanh), pc.Step(), optax.adam(0.1)))
    assert not own_code((pc.column(), pc.Poisson(1.0)))
    assert own_code(pc.dense_hierarchy([2, 2, 2], lambda x: x))
    assert own_code(pc.Function(functools.partial(gained)))


RNG = np.random.default_rng(0)
DRAWS = {
    "NumPy's own generator": np.random.rand,
    "a generator": RNG.normal,
    "Python's": random.random,
    "an unseeded generator": lambda: np.random.default_rng().random(),
    # These give the same number nearly every time.
    "a rare event": lambda: float(RNG.random() < 1e-9),
    "a rare event in Python's": lambda: float(random.random() < 1e-9),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_any_kind_of_draw_is_refused(draw):
    gc.unfreeze()  # conftest.py may have set RNG aside, where no search would find it.
    with pytest.raises(pc.InputError, match="draws random numbers"):
        pc.simulate(LAYER, lambda t: t + DRAWS[draw](), until=1.0)


def noisy(x):
    return x + RNG.normal()


class NoisyCell(pc.LIF):
    def above_threshold(self, flow):
        return noisy(flow["v"])


class NoisyRule(pc.AbstractRule):
    def on_post(self, synapse):
        return {"change": noisy(0.0)}


class NoisySynapse(pc.AbstractSynapse):
    def time_constants(self):
        return {"g": 1.0}

    def current(self, flow, v):
        return noisy(flow["g"])


class NoisyRelease(pc.TsodyksMarkram):
    def efficacy(self, flow):
        return noisy(1.0)


class NoisyModulator(pc.Surprise):
    def multiplier(self, flow):
        return noisy(1.0)


class NoisyModel(Follower):
    def vector_field(self, flow, drive):
        return {"x": noisy(flow["x"])}


def run_circuit(cell=None, inputs=None, **parts):
    circuit = pc.Circuit(c=cell or pc.LIF(2), **parts)
    return pc.simulate(circuit, inputs, until=1.0, dt=0.5)


NOISY = pc.Hierarchy(u=pc.Massless(predict=noisy), top=pc.Massless(predict=1.0))
PLACES = {
    "neuron": lambda: run_circuit(NoisyCell(2)),
    "rule": lambda: run_circuit(p=pc.Projection("c", "c", weight=1.0, rule=NoisyRule())),
    "synapse": lambda: run_circuit(p=pc.Projection("c", "c", weight=1.0, synapse=NoisySynapse())),
    "short-term plasticity": lambda: run_circuit(
        p=pc.Projection("c", "c", weight=1.0, short_term=NoisyRelease(0.5, 100.0))
    ),
    "modulator": lambda: run_circuit(m=NoisyModulator("c", 1.0)),
    "circuit's input": lambda: run_circuit(inputs=noisy),
    "model": lambda: pc.simulate(NoisyModel(), until=1.0),
    "prediction": lambda: pc.simulate(NOISY, 1.0, until=1.0),
    "gradient": lambda: jax.grad(lambda x: pc.relax(NOISY, x).free_energy)(1.0),
    "learn": lambda: pc.learn(NOISY, [1.0], optimizer=optax.sgd(0.1)),
    "fit": lambda: pc.fit(NOISY, 1.0, TS, {"u.state": TS}, free="u.friction"),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_draw_is_refused_in_any_part(place):
    with pytest.raises(pc.InputError, match=r"(?i)code in noisy.* draws random numbers"):
        PLACES[place]()


def test_seeded_values_are_no_draw_even_while_another_thread_draws():
    def predict(u):
        return np.random.default_rng(3).uniform(1, 2) * u

    done = threading.Event()

    def keep_drawing():
        while not done.wait(1e-4):
            RNG.normal()

    thread = threading.Thread(target=keep_drawing)
    thread.start()
    try:
        relaxed = pc.relax(pc.Hierarchy(u=pc.Massless(predict=predict)), 1.0)
    finally:
        done.set()
        thread.join()
    np.testing.assert_allclose(predict(relaxed.states["u"]), 1.0, rtol=1e-3)
