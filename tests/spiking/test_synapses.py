"""Conductances, delays, short-term plasticity, slices and lists of spikes, in both engines."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")
both_engines = pytest.mark.parametrize("engine", ["events", "masked"])
TEXTBOOK = {"v_floor": None, "refractory_drop": None}


def integrators(size):
    return pc.LIF(size, tau=1e30, v_threshold=1e9, **TEXTBOOK)


class Alpha(pc.AbstractSynapse):
    tau: float = pc.parameter(2.0, above=0)

    def time_constants(self):
        return {"rise": self.tau, "g": self.tau}

    def coupling(self, flow):
        return {"g": flow["rise"] / self.tau}

    def current(self, flow, v):
        return flow["g"]


@both_engines
def test_a_conductance_and_a_users_kind_follow_their_closed_forms(engine):
    circuit = pc.Circuit(
        input=pc.SpikeSource(1),
        cells=integrators(1),
        shunt=pc.Projection(
            "input", "cells", weight=0.2, synapse="conductance", tau=5.0, reversal=-80.0
        ),
        other=integrators(1),
        alpha=pc.Projection("input", "other", weight=3.0, sign=-1, synapse=Alpha()),
    )
    run = pc.simulate(
        circuit,
        pc.Events([0.0]),
        until=20.0,
        dt=0.002,
        every=1.0,
        record=["cells.v", "other.current"],
        engine=engine,
    )
    opened = 0.2 * 5 * (1 - np.exp(-run.ts / 5))
    np.testing.assert_allclose(run["cells.v"][:, 0], -80 * (1 - np.exp(-opened)), rtol=3e-3)
    t = run.ts - np.array([[0.004], [0.002]])  # The last step's ends. The spike took one step.
    charge = np.diff(3 * (t + 2) * np.exp(-t / 2), axis=0)[0]
    np.testing.assert_allclose(run["other.current"][:, 0], charge / 0.002, rtol=1e-9)


@both_engines
@pytest.mark.parametrize("weight", [3.0, 6.0, 1e4])
def test_a_huge_stepwise_conductance_clamps_the_cell_at_its_reversal(engine, weight):
    options = {"synapse": pc.Stepwise("conductance"), "tau": 50.0, "reversal": -20.0}
    shunt = pc.Projection("input", "cells", weight=weight, **options)
    circuit = pc.Circuit(input=pc.SpikeSource(1), cells=integrators(1), shunt=shunt)
    spike = pc.Events([0.0])
    run = pc.simulate(circuit, spike, until=5.0, dt=0.5, record="cells.v", engine=engine)
    np.testing.assert_allclose(run["cells.v"][1:], -20)


def test_terms_with_equal_seeds_draw_independently():
    circuit = pc.Circuit(input=pc.SpikeSource(200), cells=integrators(200))
    trains, noise = pc.Poisson(500.0, size=200), pc.Noise()
    inputs = {"input": trains + trains, "cells": noise + 2 * noise}
    run = pc.simulate(circuit, inputs, until=60.0, dt=1.0, record=["input.spikes", "*.current"])
    assert run["input.spikes"].var() == pytest.approx(1, rel=0.05)
    assert run["cells.current"].var() == pytest.approx(5, rel=0.05)


def test_drawn_delays_stay_with_their_weights():
    steps = lambda n: np.random.default_rng(0).integers(9, size=n)  # noqa: E731
    options = {"weight": lambda n: 10.0 ** steps(n), "delay": steps}
    synapses = pc.Projection("input", "cells", connectivity=pc.Random(0.2), **options)
    circuit = pc.Circuit(input=pc.SpikeSource(1), cells=integrators(100), synapses=synapses)
    run = pc.simulate(circuit, pc.Events([0.0]), until=9.0, dt=1.0, record="cells.v")
    weights = np.asarray(circuit.weights("synapses"))[:, 0]
    expected = weights * (weights <= 10.0 ** np.arange(9)[:, None])
    np.testing.assert_allclose(run["cells.v"], expected)


@both_engines
@pytest.mark.parametrize(
    ("settings", "first", "last"),
    [
        ((0.67, 450.0, 0.0), [0.67, 0.26831, 0.14969, 0.11466], 0.099982),
        ((0.1, 100.0, 1000.0), [0.1, 0.17435, 0.22200, 0.25053], 0.335522),
    ],
)
def test_tsodyks_and_markrams_efficacies(engine, settings, first, last):
    synapse = pc.Projection("input", "cell", weight=1.0, short_term=pc.TsodyksMarkram(*settings))
    circuit = pc.Circuit(input=pc.SpikeSource(1), cell=integrators(1), synapse=synapse)
    spikes = pc.Events(50.0 * np.arange(200))
    run = pc.simulate(
        circuit, spikes, until=1e4, dt=1.0, every=50.0, record="cell.v", engine=engine
    )
    jumps = np.diff(run["cell.v"][:, 0], prepend=0)
    np.testing.assert_allclose([*jumps[:4], jumps[-1]], [*first, last], atol=1e-5)


def test_spikes_that_share_a_step_deplete_one_after_another():
    synapse = pc.Projection("input", "cell", weight=1.0, short_term=pc.TsodyksMarkram(0.5, 450.0))
    circuit = pc.Circuit(input=pc.SpikeSource(1), cell=integrators(1), synapse=synapse)
    run = pc.simulate(circuit, pc.Events([1.0] * 3), until=5.0, dt=1.0)
    assert run.state["cell.v"] == pytest.approx(1 - 0.5**3)
    with pytest.raises(pc.InputError, match="Over 6 spikes"):
        pc.simulate(circuit, pc.Events([1.0] * 7), until=5.0, dt=1.0)


def tangle(rng, rule=None):
    """Signed synapses between slices, several to a pair, each with a delay of its own."""
    sources, targets = rng.integers(0, [[4], [3]], (2, 30))
    weights, delays = rng.normal(size=30), rng.integers(0, 9, 30) * 0.5
    edges = pc.Edges(sources, targets, repeats=True)
    synapses = pc.Projection(
        "input[1:]",
        "cells[2:5]",
        weight=weights,
        sign=None,
        delay=delays,
        connectivity=edges,
        rule=rule,
    )
    circuit = pc.Circuit(input=pc.SpikeSource(5), cells=integrators(6), synapses=synapses)
    return circuit, (sources + 1, targets + 2, weights, (2 * delays).astype(int))


@both_engines
def test_each_synapse_has_its_own_delay_across_a_split_and_a_file(engine, tmp_path):
    rng = np.random.default_rng(0)
    (circuit, synapses), raster = tangle(rng), rng.poisson(0.3, (40, 5))
    expected = np.zeros((50, 6))
    for source, target, weight, lag in zip(*synapses, strict=True):
        expected[lag : lag + 40, target] += weight * raster[:, source]
    options = {"duration": 10.0, "dt": 0.5, "record": "cells[2:].v", "engine": engine}
    first = pc.simulate(circuit, raster, **options)
    pc.save(tmp_path / "circuit.pcdyn", circuit, first.state)
    circuit, state = pc.load(tmp_path / "circuit.pcdyn")
    second = pc.simulate(circuit, raster, state=state, **options)
    found = np.vstack([first["cells[2:].v"], second["cells[2:].v"]])
    np.testing.assert_allclose(found, expected.cumsum(0)[:40, 2:], atol=1e-12)
    np.testing.assert_array_equal(circuit.synapses("synapses"), synapses[:2])


class Stamp(pc.AbstractRule):
    variables = ("arrived", "seen")

    def on_pre(self, synapse):
        return {"arrived": synapse.time, "seen": synapse.target["v"], "change": -1.0}

    def largest_weight(self):
        return 1.5


@both_engines
def test_a_rule_sees_a_spike_when_it_arrives_and_reads_its_target(engine):
    circuit, (_, targets, weights, lags) = tangle(np.random.default_rng(1), Stamp())
    spikes = pc.Events([1.0] * 5, np.arange(5))
    run = pc.simulate(circuit, spikes, until=8.0, dt=0.5, record="cells.v", engine=engine)
    np.testing.assert_allclose(run.state["synapses.arrived"], 1 + lags / 2)
    np.testing.assert_allclose(run.state["synapses.seen"], run["cells.v"][1 + lags, targets])
    np.testing.assert_allclose(run.state["synapses.weight"], np.clip(weights - 1, -1.5, 1.5))


class Gate(pc.AbstractModulator):
    def initial_flow(self):
        return {"level": 0.0}

    def vector_field(self, flow, rate, drive):
        return {"level": rate + drive}

    def multiplier(self, flow):
        return flow["level"]


class Grow(pc.AbstractRule):
    def on_pre(self, synapse):
        return {"change": 1.0}


@both_engines
def test_a_modulator_takes_an_input_and_has_a_factor_for_each_target(engine):
    circuit = pc.Circuit(
        input=pc.SpikeSource(3),
        cells=integrators(3),
        gate=Gate("input", per_cell=True),
        synapses=pc.Projection("input[:1]", "cells", weight=0.0, rule=Grow(), modulator="gate"),
    )
    inputs = {"input": pc.Events([1.0, 2.0, 5.0], [2, 2, 0]), "gate": np.array([0.0, 0.1, 0.2])}
    run = pc.simulate(circuit, inputs, until=8.0, dt=1.0, engine=engine)
    np.testing.assert_allclose(run.state["synapses.weight"], [0, 0.5, 3])


def test_a_modulators_variable_may_be_named_multiplier():
    class Steady(pc.AbstractModulator):
        def initial_flow(self):
            return {"multiplier": 1.0}

        def vector_field(self, flow, rate):
            return {"multiplier": 0.0}

        def multiplier(self, flow):
            return flow["multiplier"]

    circuit = pc.Circuit(cells=integrators(1), gate=Steady("cells"))
    assert pc.simulate(circuit, until=1.0, dt=1.0, record="gate.*")["gate.multiplier"] == 1


class Relaxer(pc.AbstractNeuron):
    """It relaxes to its input at a rate that no plain Euler step could follow, and has no reset."""

    exponential = ("v",)

    def initial_flow(self):
        return {"v": 0.0}

    def vector_field(self, flow, current):
        return {"v": 5 * (current - flow["v"])}

    def above_threshold(self, flow):
        return flow["v"] - 0.5


@both_engines
@pytest.mark.parametrize(("refractory", "times"), [(0.0, [1]), (3.0, [1, 5, 9])])
def test_a_neuron_without_a_reset_steps_exponentially(engine, refractory, times):
    circuit, record = (
        pc.Circuit(cell=Relaxer(1, refractory=refractory)),
        ["cell.v", "cell.spike_times"],
    )
    run = pc.simulate(circuit, 1.0, until=10.0, dt=1.0, record=record, engine=engine)
    np.testing.assert_allclose(run["cell.v"][:, 0], 1 - np.exp(-5 * run.ts))
    assert run.spike_times("cell")[0].tolist() == times


@both_engines
def test_spike_times_list_the_counts_of_a_varying_poisson_rate(engine):
    circuit = pc.Circuit(input=pc.SpikeSource(200), cells=integrators(1))
    trains = pc.Poisson(pc.Step(20.0, amplitude=500.0), size=200)
    record = ["input.spikes", "input.spike_times", "input[50:60].spike_times"]
    run = pc.simulate(circuit, trains, until=60.0, dt=1.0, record=record, engine=engine)
    counts, (times, neurons) = np.zeros((60, 200)), run.spike_times("input")
    np.add.at(counts, (times.astype(int) - 1, neurons), 1)
    np.testing.assert_array_equal(counts, run["input.spikes"])
    assert not counts[:20].any() and counts[20:].mean() == pytest.approx(0.5, rel=0.05)
    np.testing.assert_array_equal(
        run.spike_times("input[50:60]"), run.spike_times("input[50:-140]")
    )
    with pytest.raises(pc.InputError, match="negative"):
        falling = pc.Poisson(pc.Step(20.0, amplitude=-1.0), size=200)
        pc.simulate(circuit, falling, until=60.0, dt=1.0, record=record, engine=engine)


def test_under_a_transformation_a_list_has_a_stated_room():
    circuit = pc.Circuit(cells=pc.LIF(2, tau=1e30, v_reset=0.0, **TEXTBOOK))

    def runs(**options):
        run = partial(pc.simulate, circuit, until=20.0, dt=1.0, record="*.spike_times", **options)
        return jax.block_until_ready(jax.vmap(run)(jnp.array([1.01, 2.01])))

    times, neurons = jax.tree.map(lambda x: x[1], runs()).spike_times("cells")
    assert runs().ts.size == 2
    assert times.tolist() == [5, 5, 10, 10, 15, 15, 20, 20] and neurons.tolist() == [0, 1] * 4
    with pytest.raises(Exception, match="max_spikes"):
        runs(max_spikes=7)


@pytest.mark.parametrize("recipe", [pc.FixedInDegree(9), pc.Random(0.5), pc.AllToAll()])
def test_overlapping_slices_make_no_synapse_onto_the_same_cell(recipe):
    synapses = pc.Projection("cells[10:20]", "cells[5:]", weight=1.0, connectivity=recipe)
    weights = np.asarray(pc.Circuit(cells=pc.LIF(30), synapses=synapses).weights("synapses"))
    assert weights.max() == 1 and not weights.diagonal().any()
    assert weights[5:, 10:20].sum() == weights.sum() > 90
    if recipe == pc.FixedInDegree(9):
        assert (weights[5:].sum(1) == 9).all()


def test_a_fixed_total_and_one_to_one():
    def weights(recipe):
        synapses = pc.Projection("a", "b", weight=1.0, connectivity=recipe)
        return np.asarray(pc.Circuit(a=pc.LIF(40), b=pc.LIF(40), x=synapses).weights("x"))

    drawn = weights(pc.FixedTotal(3200))
    assert drawn.sum() == 3200 and drawn.var() == pytest.approx(2, rel=0.1)
    np.testing.assert_array_equal(weights(pc.OneToOne()), np.eye(40))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"synapse": "conductance"}, "together"),
        ({"synapse": "conductance", "reversal": -80.0, "sign": -1}, "no sign"),
        ({"delay": [1.0, 2.0]}, "delay must be one number, 9900 values"),
        ({"delay": lambda n: -np.ones(n)}, "at least 0"),
        ({"delay": lambda n: np.arange(n) / 7}, "different delays"),
        ({"source": "cells[::2]"}, "without a step"),
        ({"source": "cells[:800]"}, "beyond"),
        ({"connectivity": pc.FixedInDegree(100)}, "only 99"),
        ({"weight": -1.0}, "sign=-1"),
        ({"short_term": 0.5}, "TsodyksMarkram"),
    ],
)
def test_bad_projections_are_named(options, message):
    with pytest.raises(pc.InputError, match=message):
        options = {"source": "cells", "target": "cells", "weight": 1.0} | options
        pc.Circuit(cells=pc.LIF(100), synapses=pc.Projection(**options))
