"""Slips in circuits, and in users' own parts, are named."""

import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc


def circuit(cells=None, **options):
    projection = pc.Projection("source", "cells", weight=6.0, **options)
    return pc.Circuit(source=pc.SpikeSource(3), cells=cells or pc.LIF(2), p=projection)


def run(model, inputs=None, until=20.0, **options):
    return pc.simulate(model, inputs, until=until, dt=0.5, **options)


def with_rule(**members):
    return circuit(rule=type("Mine", (pc.AbstractRule,), members)())


def with_neuron(**members):
    return circuit(type("Mine", (pc.LIF,), members)(2))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: pc.Circuit(cells=pc.LIF), r"Call it: cells=LIF\(...\)"),
        (lambda: circuit(rule=pc.PCL(1, 1, 1), modulator=pc.Surprise("cells")), "modulator's name"),
        (lambda: circuit().learned({}), "a run's .state"),
        (lambda: circuit().weights("p", {}), "a run's .state"),
        (lambda: run(circuit(delay=1e8)), "p.delay is too long"),
        (lambda: run(circuit(pc.LIF(2, refractory=1e12))), "refractory may be at most"),
        (lambda: run(circuit(), until=1e308), r"steps, not 4.6\d*e\+18"),
        (lambda: run(circuit(), {"cells": lambda t: np.sin(t)}), "jax.numpy"),
        (lambda: run(with_rule(on_pre=lambda _, s: {"change": np.exp(s.weight)})), "jnp.where"),
        (lambda: run(with_rule(on_pre=lambda _, s: s.weight)), "must return a dictionary"),
        (lambda: run(with_rule(variables="tag")), "with a comma"),
        (lambda: run(with_rule(variables=("a.b",))), "distinct Python names"),
        (lambda: run(with_rule(pre_traces=lambda _: {"pre": 20.0})), "must be a Trace"),
        (lambda: run(with_rule(pre_traces=lambda _: {"pre": pc.Trace(-20.0)})), "tau above 0"),
        (lambda: run(with_neuron(reset=lambda _, flow: None)), "must return a dictionary"),
        (lambda: run(with_neuron(vector_field=lambda _, f, i: {"v": i})), r"but gave \['v'\]"),
        (lambda: run(with_neuron(initial_flow=lambda _: {"v": 0, "current": 0})), "is taken"),
        (lambda: run(with_neuron(initial_flow=lambda _: {"v": np.zeros(3)})), r"shape \(3,\)"),
        (lambda: with_neuron(resets=lambda _, flow: {}), "Did you mean reset"),
    ],
)
def test_a_mistake_is_named(attempt, message):
    with pytest.raises(pc.InputError, match=message):
        attempt()


def test_a_pulse_that_outlasts_every_run_stays_on():
    pulse = pc.Pulses([1.0], width=1e12, amplitude=5.0)
    current = run(pc.Circuit(cells=pc.LIF(1)), pulse, record="cells.current")["cells.current"]
    np.testing.assert_array_equal(current[:, 0], [0] * 2 + [5] * 38)


def test_a_negative_weight_in_a_state_is_refused():
    state = pc.replace(run(circuit()).state, {"p.weight": -3.0})
    with pytest.raises(pc.InputError, match=r"p\.weight is negative"):
        run(circuit(), state=state, until=40.0)


def test_a_diagonal_is_kept_or_refused():
    def looped(weight, **options):
        loop = pc.Projection("cells", "cells", weight=weight, **options)
        return pc.Circuit(cells=pc.LIF(2), loop=loop).weights("loop")

    given = np.array([[3.0, 1], [2, 4]])
    np.testing.assert_array_equal(looped(given, connectivity=pc.AllToAll(True)), given)
    np.testing.assert_array_equal(looped(given * [[0, 1], [1, 0]]), [[0, 1], [2, 0]])
    with pytest.raises(pc.InputError, match="self_connections=True"):
        looped(given)


def test_freeze_and_without_take_lists():
    learner = circuit(rule=pc.PCL(1, 1, 1))
    assert learner.freeze(["p"]).parts["p"].frozen and learner.freeze().parts["p"].frozen
    assert not learner.freeze([]).parts["p"].frozen
    assert list(learner.without(["p", "source"]).parts) == ["cells"]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: run(circuit(), record={"cells.v": [0]}), "values would be ignored"),
        (lambda: run(circuit(), mode="backward"), "Unknown mode"),
        (lambda: circuit(plasticity=0.5), "scale a rule"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(attempt, message):
    with pytest.raises(pc.InputError, match=message):
        attempt()


def test_a_neuron_may_start_from_a_map_and_have_private_methods():
    class Mine(pc.LIF):
        def initial_flow(self):
            return {"v": np.arange(6.0).reshape(self.shape), "recovery": 0.0}

        def _step(self, x):
            return jnp.heaviside(x, 0.0)

        def above_threshold(self, flow):
            return self._step(flow["v"] - 10) - 0.5

    last = run(pc.Circuit(cells=Mine((2, 3))), until=18.0).state["cells.v"]
    np.testing.assert_allclose(last, np.arange(6).reshape(2, 3) / np.e, rtol=1e-5)
