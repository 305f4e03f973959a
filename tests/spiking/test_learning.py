"""Modulation, users' own parts, and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc


def drive(until):
    lead = np.sort(np.random.default_rng(0).uniform(0, until, round(until / 40)))
    copies = pc.Events(np.repeat(lead + 1, 3), np.tile([0, 1, 2], lead.size))
    return {"lead": pc.Pulses(lead, 1.0, 29.5), "targets": pc.Pulses(copies, 1.0, 29.5)}


def four_neurons(modulator=None, v_floor=None):
    return pc.Circuit(
        lead=pc.Izhikevich(1),
        targets=pc.Izhikevich(3, v_floor=v_floor),
        inhibition=pc.Projection(
            "lead",
            "targets",
            sign=-1,
            weight=[3.0, 5.0, 7.0],
            rule=pc.PCL(tau=7.0, w_max=243.0, rate=0.002),
            modulator=modulator and "surprise",
        ),
        **({"surprise": modulator} if modulator else {}),
    )


@pytest.mark.slow
def test_gain_zero_and_an_unreached_floor_change_no_bit():
    plain, *others = (
        pc.simulate(circuit, drive(2000.0), until=2000.0, dt=0.1).state
        for circuit in (
            four_neurons(),
            four_neurons(pc.Surprise("targets", gain=0.0)),
            four_neurons(v_floor=-500.0),
        )
    )
    assert plain["inhibition.weight"][0] > 4
    for other in others:
        for path, value in plain.variables().items():
            np.testing.assert_array_equal(other[path], value, err_msg=path)


@pytest.mark.slow
def test_surprise_follows_its_equations(x64):
    times = {"tau_fast": 50.0, "tau_slow": 100.0}
    circuit = four_neurons(pc.Surprise("targets", gain=0.5, from_silence=True, **times))
    run = pc.simulate(circuit, drive(500.0), until=500.0, dt=0.1, record=["*.spikes", "surprise.*"])
    fast = slow = 0
    expected = []
    for rate in np.mean(run["targets.spikes"], 1) / 0.1:
        fast, slow = fast + 0.1 * (rate - fast) / 50, slow + 0.1 * (rate - slow) / 100
        expected.append(1 + 0.5 * ((fast + 1e-4) / (slow + 1e-4) - 1))
    assert np.ptp(expected) > 0.3
    np.testing.assert_allclose(run["surprise.multiplier"], expected, rtol=1e-9)


@pytest.mark.slow
def test_gradients_of_the_surprise_gain_match_finite_differences(x64):
    circuit, pulses = four_neurons(pc.Surprise("targets", from_silence=True)), drive(400.0)

    def learned(gain):
        gated = pc.replace(circuit, {"surprise.gain": gain})
        return pc.simulate(gated, pulses, until=400.0, dt=0.1).state["inhibition.weight"].mean()

    expected = float(learned(0.5 + 1e-7) - learned(0.5 - 1e-7)) / 2e-7
    assert abs(expected) > 0.1
    assert jax.grad(learned)(0.5) == pytest.approx(expected, rel=1e-5)
    assert jax.jacfwd(learned)(0.5) == pytest.approx(expected, rel=1e-5)


def test_spike_counts_have_no_gradient_without_a_surrogate():
    def count(current, surrogate):
        cell = pc.Circuit(cell=pc.LIF(1))
        run = pc.simulate(cell, current, until=50.0, dt=0.5, record="*.spikes", surrogate=surrogate)
        return run["cell.spikes"].sum(), run

    with pytest.raises(pc.InputError, match="surrogate="):
        jax.grad(count, has_aux=True)(2.0, None)
    # Below threshold, the surrogate's gradient has a closed form.
    v = 18 * (1 - np.exp(-np.arange(1, 101) * 0.5 / 18))
    expected = (v / 3 / (2 * (1 + (10 - 0.5 * v) / 3) ** 2)).sum()
    assert jax.grad(count, has_aux=True)(0.5, 3.0)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_gradients_are_finite_for_a_row_of_zeros_under_normalisation():
    def loss(weight):
        projection = pc.Projection(
            "source", "cells", weight=weight, rule=pc.PCL(7.0, 9.0, 0.0), incoming_total=5.0
        )
        circuit = pc.Circuit(source=pc.SpikeSource(2), cells=pc.LIF(2), forward=projection)
        inputs = {"source": pc.Poisson(100.0, 2), "cells": 3.0}
        state = pc.simulate(circuit, inputs, until=30.0, dt=0.5).state
        return circuit.weights("forward", state)[:, 0].sum()

    gradient = jax.grad(loss)(jnp.array([[0.0, 0.0], [1.0, 3.0]]))
    np.testing.assert_allclose(gradient, [[1, 0], [15 / 16, -5 / 16]], atol=1e-5)


def test_the_memory_of_a_gradient_grows_far_slower_than_the_run():
    circuit = four_neurons(pc.Surprise("targets"))

    def scratch_bytes(until):
        def learned(gain):
            gated = pc.replace(circuit, {"surprise.gain": gain})
            return pc.simulate(gated, 10.0, until=until, dt=0.1).state["inhibition.weight"].sum()

        return jax.jit(jax.grad(learned)).lower(1.0).compile().memory_analysis().temp_size_in_bytes

    # Keeping each step's state, even once, would take 150 MB.
    assert scratch_bytes(147_000.0) < 2e6


class Ramp(pc.AbstractNeuron):
    """A perfect integrator. Sorting keeps it off the native path, which must not matter."""

    height: jax.Array = pc.parameter(1.0, above=0)

    def initial_flow(self):
        return {"v": 0.0}

    def vector_field(self, flow, current):
        return {"v": jnp.sort(current)}

    def above_threshold(self, flow):
        return flow["v"] - self.height

    def reset(self, flow):
        return {"v": 0.0}


class Tally(pc.AbstractRule):
    variables = ("arrived",)

    def on_pre(self, synapse):
        return {"arrived": synapse.arrived + synapse.count}

    def on_post(self, synapse):
        return {"change": synapse.arrived, "arrived": 0.0}


class Half(pc.AbstractModulator):
    def initial_flow(self):
        return {}

    def vector_field(self, flow, rate):
        return {}

    def multiplier(self, flow):
        return 0.5


@pytest.mark.filterwarnings("ignore:Ramp is not elementwise")
def test_users_can_write_a_neuron_a_rule_and_a_modulator():
    circuit = pc.Circuit(
        source=pc.SpikeSource(1),
        cells=Ramp(2, height=[5.0, 50.0]),
        half=Half("cells"),
        forward=pc.Projection("source", "cells", weight=0.0, rule=Tally(), modulator="half"),
    )
    inputs = {"source": pc.Events([1.0, 1.0, 3.0]), "cells": 1.0}
    run = pc.simulate(circuit, inputs, until=5.0, dt=0.5, record="cells.spikes")
    np.testing.assert_array_equal(np.argwhere(run["cells.spikes"]), [[9, 0]])
    np.testing.assert_array_equal(run.state["forward.weight"], [1.5, 0])
    np.testing.assert_array_equal(run.state["forward.arrived"], [0, 3])
