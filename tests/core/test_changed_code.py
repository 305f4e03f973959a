"""Users' functions and classes are read as they are now, and not as at the first call."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pcdyn as pc
from pcdyn.core.compiling import own_code

GAIN = np.ones(1)
TS = np.linspace(0, 2, 9)


def gained(x):
    return GAIN[0] * x


def from_array(t):
    return jnp.sum(GAIN + 0 * t)


def schedule(step):
    return GAIN[0] / 10


class Cell(pc.LIF):
    def vector_field(self, flow, current):
        return {"v": GAIN * current, "recovery": 0.0}

    def time_constants(self):
        return {}


class Rule(pc.AbstractRule):
    def on_pre(self, synapse):
        return {"change": GAIN[0]}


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


USES = {
    "input": lambda: pc.simulate(LAYER, from_array, until=20.0).state["u.state"],
    "neuron": lambda: pc.simulate(pc.Circuit(c=Cell(1)), 1.0, until=1.0, dt=0.5).state["c.v"],
    "rule": lambda: pc.simulate(LEARNER, pc.Events([0.0]), until=1.0, dt=0.5).state["p.weight"],
    "relax": lambda: 1 / pc.relax(GAINED, 1.0).states["u"],
    "modes": lambda: pc.modes(GAINED).natural_frequencies,
    "damping ratio": lambda: 0.5 / GAINED.damping_ratios()["u"],
    "schedule": learned,
    "fit": fitted,
}


@pytest.mark.parametrize("use", USES)
def test_a_changed_global_changes_the_result(use, compilations):
    for GAIN[0] in 1.0, 2.0:
        np.testing.assert_allclose(USES[use](), GAIN[0], rtol=1e-3)
    compilations.clear()
    USES[use]()
    assert not compilations


def test_an_array_without_axes_may_change_in_place():
    level = np.array(1.0)
    drive = lambda t: level + 0 * t  # noqa: E731
    for level[...] in 1.0, 2.0:
        run = pc.simulate(pc.Circuit(c=pc.LIF(1)), drive, until=1.0, dt=1.0, record="c.current")
        assert run["c.current"] == level


def test_built_in_models_are_not_traced_again():
    assert not own_code((pc.dense_hierarchy([2, 2, 2], jnp.tanh), pc.Step(), optax.adam(0.1)))
    assert not own_code((pc.column(), pc.Poisson(1.0)))
    assert own_code(pc.dense_hierarchy([2, 2, 2], gained))
