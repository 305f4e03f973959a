"""Rules with a vector field, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc

ENGINES = pytest.mark.parametrize("engine", ["events", "masked"])


class Eligibility(pc.AbstractRule):
    tau: jax.Array = pc.parameter(200.0, above=0)

    variables = ("tag",)

    def on_pre(self, synapse):
        return {"tag": synapse.tag + synapse.count}

    def vector_field(self, synapse):
        return {"tag": -synapse.tag / self.tau, "change": synapse.tag}


class Dopamine(pc.AbstractModulator):
    def initial_flow(self):
        return {"level": 0.0}

    def vector_field(self, flow, rate, reward):
        return {"level": reward - flow["level"] / 50}

    def multiplier(self, flow):
        return flow["level"]


class Drift(pc.AbstractRule):
    rate: jax.Array = pc.parameter()
    w_max: jax.Array = pc.parameter(10.0)

    def vector_field(self, synapse):
        return {"change": self.rate}

    def largest_weight(self):
        return self.w_max


class Delta(pc.AbstractRule):
    def vector_field(self, synapse):
        return {"change": 0.05 * (2.0 - synapse.current) * synapse.source["output"]}


class Oja(pc.AbstractRule):
    def vector_field(self, synapse):
        post = synapse.target["v"]
        return {"change": 0.02 * post * (synapse.source["v"] - post * synapse.weight)}


def driven(n_cells=1, **options):
    projection = pc.Projection("input", "cells", **{"weight": 1.0} | options)
    return {"input": pc.SpikeSource(2), "cells": pc.LeakyIntegrator(n_cells), "p": projection}


@ENGINES
def test_a_reward_between_spikes_meets_the_eligibility_trace(engine):
    circuit = pc.Circuit(
        **driven(rule=Eligibility(), modulator="dopamine"), dopamine=Dopamine("cells")
    )
    inputs = {"input": pc.Events([10.0], 0, 2), "dopamine": pc.Step(110.0, 111.0, amplitude=0.03)}
    run = pc.simulate(circuit, inputs, until=800.0, dt=0.1, engine=engine)
    change = 0.03 * np.exp(-100.5 / 200) / (1 / 200 + 1 / 50)
    np.testing.assert_allclose(run.state["p.weight"], [1 + change, 1], rtol=1e-3)


def test_a_variable_faster_than_the_step_decays_and_does_not_swing():
    circuit = pc.Circuit(**driven(rule=Eligibility(tau=0.2)))
    run = pc.simulate(circuit, pc.Events([0.0], 0, 2), until=3.0, dt=1.0, record="p.tag")
    np.testing.assert_allclose(run["p.tag"][:, 0], np.exp(-np.arange(3) / 0.2), atol=0.007)


@ENGINES
def test_a_drift_below_the_rounding_of_float32_still_moves_a_weight(engine):
    circuit = pc.Circuit(**driven(rule=Drift(1e-8)))
    run = pc.simulate(circuit, until=50_000.0, dt=1.0, engine=engine)
    np.testing.assert_allclose(run.state["p.weight"] - 1, 5e-4, rtol=0.01)


@ENGINES
def test_a_current_follows_weights_that_drift_up_to_their_own_bounds(engine):
    rule = Drift(rate=np.array([0.1, 0.2, 0.3]), w_max=np.array([[2.0, 3.5]]))
    circuit = pc.Circuit(**driven(3, rule=rule, synapse="current", tau=5.0))
    run = pc.simulate(circuit, pc.Events([0.0], 1, 2), until=10.0, dt=0.5, engine=engine)

    expected = np.array([[2, 2], [2, 3], [2, 3.5]])
    np.testing.assert_allclose(circuit.weights("p", run.state), expected, rtol=1e-5)
    np.testing.assert_allclose(run.state["p.current"], expected[:, 1] * np.exp(-9.5 / 5), rtol=1e-5)


@ENGINES
def test_a_shared_weight_drifts_by_the_sum_over_its_positions(engine):
    field = pc.ReceptiveField(2, shared=True)
    circuit = pc.Circuit(
        input=pc.SpikeSource((3, 3, 1)),
        cells=pc.LeakyIntegrator((2, 2, 1)),
        p=pc.Projection("input", "cells", weight=1.0, connectivity=field, rule=Drift(0.01)),
    )
    run = pc.simulate(circuit, until=10.0, dt=1.0, engine=engine)
    np.testing.assert_allclose(run.state["p.weight"], 1.4, rtol=1e-5)


def rate_pair(rule, n_sources):
    return pc.Circuit(
        pre=pc.LeakyIntegrator(n_sources, tau=1.0),
        post=pc.LeakyIntegrator(1, tau=1.0),
        p=pc.Projection("pre", "post", weight=0.1, synapse="graded", rule=rule),
    )


@ENGINES
def test_the_delta_rule_brings_the_current_to_its_goal(engine):
    x = np.array([1.0, 2.0])
    run = pc.simulate(rate_pair(Delta(), 2), x, until=100.0, dt=0.5, engine=engine)
    # The weights move only along the input.
    expected = 0.1 + x * (2 - 0.1 * x.sum()) / (x @ x)
    np.testing.assert_allclose(run.state["p.weight"], expected, rtol=1e-4)


@ENGINES
def test_ojas_rule_finds_the_direction_of_the_input(engine):
    circuit = rate_pair(Oja(), 2)
    run = pc.simulate(circuit, [3.0, 4.0], until=100.0, dt=0.1, engine=engine)
    np.testing.assert_allclose(run.state["p.weight"], [0.6, 0.8], rtol=1e-4)

    frozen = pc.simulate(circuit.freeze(), [3.0, 4.0], until=100.0, dt=0.1, engine=engine)
    np.testing.assert_allclose(frozen.state["post.v"], 0.7, rtol=1e-5)


def test_mistakes_are_named():
    class Counting(pc.AbstractRule):
        def vector_field(self, synapse):
            return {"change": synapse.count}

    class Averaging(Drift):
        def vector_field(self, synapse):
            return {"change": jnp.mean(self.rate)}

    class Listening(pc.AbstractRule):
        def vector_field(self, synapse):
            return {"change": synapse.current}

    for rule, message in [
        (Counting(), 'has no "count" here'),
        (Averaging(np.ones(2)), "not elementwise"),
        (Listening(), "jumps make none"),
        (Oja(), "variable of the source"),
    ]:
        with pytest.raises((pc.InputError, AttributeError), match=message):
            pc.simulate(pc.Circuit(**driven(rule=rule)), until=1.0, dt=1.0)


def test_a_variable_that_leaks_below_the_rounding_of_float32_still_decays():
    circuit = pc.Circuit(**driven(rule=Eligibility(tau=1e8)))
    run = pc.simulate(circuit, pc.Events([0.0], 0, 2), until=50_000.0, dt=1.0)
    assert float(1 - run.state["p.tag"][0]) == pytest.approx(5e-4, rel=0.01)


def test_a_stiff_weight_and_a_variable_with_an_infinite_slope_both_settle():
    class Awkward(pc.AbstractRule):
        variables = ("z",)

        def vector_field(self, synapse):
            return {"z": 1 - jnp.sqrt(synapse.z), "change": 50 * (0.2 - synapse.weight)}

    state = pc.simulate(pc.Circuit(**driven(rule=Awkward())), until=30.0, dt=0.1).state
    np.testing.assert_allclose([state["p.weight"], state["p.z"]], [[0.2] * 2, [1] * 2], rtol=1e-4)
