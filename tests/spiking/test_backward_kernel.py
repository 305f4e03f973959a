"""The kernel's reverse mode against the masked engine's, and against forward mode."""

import dataclasses
import tracemalloc

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc
from pcdyn.spiking.engine import run as engines
from pcdyn.spiking.engine.kernel import host, run
from pcdyn.spiking.engine.kernel.backward import calling, sweep, taping

pytestmark = pytest.mark.filterwarnings("error")
SOURCE, CELLS = (4, 4, 2), (4, 4, 2)
SIZE = 32


class Resonator(pc.AbstractNeuron):
    """It has no reset of v, and a gate that is stepped exponentially."""

    coupling: float = pc.parameter(0.05)
    exponential = ("gate",)

    def initial_flow(self):
        return {"v": 0.0, "gate": 0.1}

    def vector_field(self, flow, current):
        rate = -flow["v"] / 6 - 9 * self.coupling * flow["gate"] + current
        return {"v": rate, "gate": (jax.nn.sigmoid(flow["v"] - 8) - flow["gate"]) / 4}

    def above_threshold(self, flow):
        return flow["v"] - 10


class Alpha(pc.AbstractSynapse):
    tau: float = pc.parameter(2.0, above=0)

    def time_constants(self):
        return {"rise": self.tau, "g": self.tau}

    def coupling(self, flow):
        return {"g": flow["rise"] / self.tau}

    def current(self, flow, v):
        return flow["g"]


class Tagging(pc.AbstractRule):
    """It has a variable of its own, and reads its target."""

    rate: float = pc.parameter(0.01)
    variables = ("tag",)

    def on_pre(self, synapse):
        return {"tag": 0.8 * synapse.tag + synapse.count * jnp.tanh(synapse.target["v"] / 30)}

    def on_post(self, synapse):
        return {"change": self.rate * synapse.tag * synapse.weight}


def random_circuit(seed):
    """Each choice goes through its options in a random order, so six seeds use all of them."""
    rng = np.random.default_rng(seed)
    orders = np.random.default_rng(0)

    def choose(*options):
        return options[orders.permutation(len(options))[seed % len(options)]]

    def spread(low, high):
        return rng.uniform(low, high, SIZE)

    adaptive = {"tau": spread(8, 20), "v_rest": 0, "v_threshold": 10, "capacitance": 1}
    cells = choose(
        pc.LIF(CELLS, tau=spread(10, 20), refractory=1.0),
        pc.Izhikevich(CELLS, d=spread(2, 8), v_floor=-85.0),
        pc.AdaptiveIntegrateAndFire(CELLS, **adaptive, adaptation_tau=spread(9, 30)),
        Resonator(CELLS, refractory=2.0),
    )
    synapse = [
        {"synapse": "jump"},
        {"synapse": "current", "tau": 1.5},
        {"synapse": "conductance", "reversal": 40.0, "scale": 0.02},
        {"synapse": Alpha()},
        {"synapse": pc.Stepwise("current")},
        {"synapse": "jump", "sign": None},
    ]
    stdp = pc.STDP(0.03, 0.02, 9.0)
    feed = choose(*synapse) | choose(
        {},
        {"rule": pc.PCL(7.0, 30.0, 0.02), "incoming_mean": 1.5, "sign": 1},
        {"rule": Tagging(), "connectivity": pc.Random(0.5), "modulator": "gate"},
        {"rule": stdp, "connectivity": pc.ReceptiveField(3, padding=1, shared=True)},
        {"short_term": pc.TsodyksMarkram(0.7, 6.0, 9.0), "delay": 1.0},
        {"connectivity": pc.ReceptiveField(3, padding=1)},
    )
    local = choose(*synapse) | choose(
        {"connectivity": pc.Random(0.15), "delay": lambda n: rng.integers(0, 5, n) / 2},
        {"rule": stdp, "connectivity": pc.Random(0.2), "outgoing_total": 3.0, "sign": 1},
        {"short_term": pc.TsodyksMarkram(0.5, 20.0, 10.0), "connectivity": pc.Random(0.2)},
        {"rule": stdp, "modulator": "gate", "delay": 1.5, "scale": 0.01},
        {
            "rule": pc.PCL(7.0, 30.0, 0.02),
            "connectivity": pc.ReceptiveField(3, padding=1, shared=True),
            "incoming_mean": 0.1,
            "sign": 1,
            "modulator": "gate",
            "scale": 0.05,
        },
        {"connectivity": pc.Random(0.1)},
    )

    def projection(source, target, mean, scale=1.0, **options):
        def weight(n):
            return scale * rng.uniform(0, 2 * mean, n)

        return pc.Projection(source, target, weight=weight, **options)

    model = pc.Hierarchy(u=pc.Massive(4.0, 3.0, predict=jnp.tanh))
    outputs = {"gate": pc.Output("u.error", gain=3.0, offset=1.0), "drives": {"cells": "u.state"}}
    circuit = pc.Circuit(
        source=pc.SpikeSource(SOURCE),
        cells=cells,
        readout=pc.LeakyIntegrator(CELLS, tau=5.0),
        gate=choose(
            pc.Surprise("cells", tau_fast=5.0, tau_slow=30.0),
            pc.Coupled("cells", model, smoothing=4.0, **outputs),
            pc.Coupled("cells", model, smoothing=4.0, per_cell=True, **outputs),
        ),
        feed=projection("source", "cells", 1.5, **feed),
        local=projection("cells", "cells", 0.5, **local),
        read=projection("cells", "readout", 1.0, connectivity=choose(pc.OneToOne(), pc.AllToAll())),
    )
    circuit = choose(circuit, circuit, circuit.thinned("cells", 0.8))

    level = 6.0 if isinstance(cells, pc.Izhikevich) else 0.7
    inputs = {
        "source": choose(pc.Poisson(40.0, SIZE, seed), pc.Events.poisson(40.0, SIZE, 99.0, seed)),
        "cells": choose(
            level * spread(0.8, 1.2),
            pc.Step(3.0, amplitude=level),
            pc.Sampled(np.arange(0, 99, 9.0), level * rng.uniform(0.6, 1.6, 11)),
        ),
    }
    options = {
        "dt": 0.5,
        "every": choose(0.5, 3.5),
        "reset_every": choose(None, 22.0),
        "solver": choose(None, None, diffrax.Heun()),
    }
    return circuit, inputs, options


class Dendritic(pc.AdaptiveIntegrateAndFire):
    """It has a dendrite, noise that depends on its state, an output and a threshold that learns."""

    sigma: float = pc.parameter(0.1, kw_only=True)
    ports = ("soma", "dendrite")
    learned = ("adaptation",)

    def initial_flow(self):
        return super().initial_flow() | {"vd": 0.0}

    def vector_field(self, flow, current):
        rates = super().vector_field(flow, current["soma"] + flow["vd"] / 20)
        return rates | {"vd": current["dendrite"] - flow["vd"] / 4}

    def diffusion(self, flow):
        return {"v": self.sigma, "vd": self.sigma * jnp.cos(flow["v"])}

    def output(self, flow):
        return jax.nn.sigmoid(flow["v"] - self.v_threshold / 2)


class Escaping(Dendritic):
    def hazard(self, flow):
        return jnp.exp(self.above_threshold(flow))


class Gate(Alpha):
    per_source = True

    def coupling(self, flow):
        return {"g": flow["rise"] * (1 - flow["g"])}

    def current(self, flow, v):
        return flow["g"] * (30 - v) / 30


class Following(Tagging):
    """Between spikes, it reads both ends and the current."""

    def vector_field(self, synapse):
        hebbian = synapse.source["output"] * jnp.tanh(synapse.target["v"] / 9)
        return {"tag": hebbian - synapse.tag / 5, "change": self.rate * (1 - synapse.current) / 9}


class Fading(Tagging):
    """Between spikes, it reads neither end."""

    def vector_field(self, synapse):
        return {"tag": -synapse.tag / 5, "change": self.rate * synapse.tag}


def continuous_circuit(seed, shape=CELLS):
    """All that acts between spikes: on dense wiring for an even seed, and otherwise on sparse."""
    rng = np.random.default_rng(seed)
    size = int(np.prod(shape))
    is_dense = seed % 2 == 0
    settings = {"tau": 12.0, "v_rest": 0, "v_threshold": 10, "capacitance": 1}
    refractory = rng.integers(0, 3, size) / 2
    if is_dense:
        cells = Dendritic(shape, **settings, refractory=refractory, spikes_per_step=1)
    else:
        cells = Escaping(shape, **settings, refractory=refractory)

    def projection(source, target, mean, **options):
        wiring = pc.AllToAll() if is_dense else pc.Random(0.2)
        weight = rng.uniform(0.5 * mean, 1.5 * mean, (size, size)) * (1 - np.eye(size))
        weight *= SIZE / size
        return pc.Projection(source, target, weight=weight, connectivity=wiring, **options)

    by_source = Gate(rng.uniform(1, 3, size))
    circuit = pc.Circuit(
        source=pc.SpikeSource(shape),
        cells=cells,
        readout=pc.LeakyIntegrator(shape, tau=5.0),
        gate=pc.Surprise("cells", tau_fast=5.0, tau_slow=30.0),
        feed=projection("source", "cells", 0.6, synapse="jump", rule=Fading(), modulator="gate"),
        gates=projection("cells", "cells", 0.1, synapse=by_source, port="dendrite", delay=1.0),
        gaps=projection(
            "cells", "cells", 0.002, synapse="gap", rule=Following(1e-4) if is_dense else None
        ),
        local=projection("cells", "cells", 0.1, rule=Following(rng.uniform(0, 0.01, (size, 1)))),
        read=projection("cells", "readout", 0.1, synapse="graded"),
    )
    inputs = {"source": pc.Poisson(40.0, size, seed), "cells": rng.uniform(0.6, 0.9, size)}
    return circuit, inputs, {"dt": 0.5, "every": 3.5, "reset_every": None if is_dense else 22.0}


def random_like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(size=x.shape), tree)


def inner(a, b):
    return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, a, b)))


def assert_close(found, expected, rtol=1e-8):
    scale = max(np.abs(x).max() for x in jax.tree.leaves(expected))
    assert 0 < scale < np.inf
    for (path, x), y in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        atol = rtol * np.abs(y).max() + 1e-13 * scale
        np.testing.assert_allclose(x, y, atol=atol, rtol=0, err_msg=str(path))


def cut_short(monkeypatch):
    """Have the backward pass take many segments and pauses, and outgrow its tapes."""
    monkeypatch.setattr(sweep, "_MIN_TAPE_BYTES", 0)
    monkeypatch.setattr(sweep, "_BYTES_BETWEEN_PAUSES", 1)
    monkeypatch.setattr(taping, "_FIRING_SHARE", 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("has_surrogate", [False, True], ids=["held", "surrogate"])
@pytest.mark.parametrize("seed", range(6))
def test_random_circuits(x64, monkeypatch, seed, has_surrogate):
    assert_derivatives_agree(*random_circuit(seed), monkeypatch, seed, has_surrogate)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "has_surrogate"), [(0, False), (1, True)])
def test_circuits_that_act_between_spikes(x64, monkeypatch, seed, has_surrogate):
    assert_derivatives_agree(*continuous_circuit(seed), monkeypatch, seed, has_surrogate)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_those_circuits_save_and_resume_exactly_on_any_threads(x64, monkeypatch, tmp_path, seed):
    circuit, inputs, options = continuous_circuit(seed, shape=(6, 6, 4))
    options |= {"record": "cells.spikes", "every": 20.0}
    monkeypatch.setattr(host, "cores", lambda: 1)
    whole = pc.simulate(circuit, inputs, duration=40.0, seed=5, **options)
    assert whole["cells.spikes"].sum() > 30

    monkeypatch.setattr(host, "_UNITS_PER_THREAD", 1)
    monkeypatch.setattr(host, "cores", lambda: 3)
    first = pc.simulate(circuit, inputs, duration=20.0, seed=5, **options)
    pc.save(tmp_path / "saved.pcdyn", circuit, first.state)
    own = [Dendritic, Escaping, Gate, Following, Fading]
    loaded, state = pc.load(tmp_path / "saved.pcdyn", custom=own)
    second = pc.simulate(loaded, inputs, duration=20.0, state=state, **options)
    assert eqx.tree_equal(second.state.variables(), whole.state.variables())


def assert_derivatives_agree(circuit, inputs, options, monkeypatch, seed, has_surrogate):
    surrogate = [pc.Triangle(3.0, 0.2), 4.0][seed % 2] if has_surrogate else None
    record = ["readout.v", "cells[3:9].v", "cells.current", "gate.*", "cells.spike_times"]
    options |= {"record": record + ["cells.spikes"] * has_surrogate, "surrogate": surrogate}
    first = pc.simulate(circuit, inputs, until=14.5, **options).state

    def is_free(path, leaf):
        # With the spikes held, those in flight are held too.
        is_held = "in_flight" in jax.tree_util.keystr(path) and not has_surrogate
        return eqx.is_inexact_array(leaf) and not is_held

    given = (circuit, inputs["cells"], first.flow, first.held)
    point, rest = eqx.partition(given, jax.tree.map_with_path(is_free, given))

    def results(point, engine="events"):
        circuit, current, flow, held = eqx.combine(point, rest)
        state = dataclasses.replace(first, flow=flow, held=held)
        driven = inputs | {"cells": current}
        found = pc.simulate(circuit, driven, duration=40.0, state=state, engine=engine, **options)
        floats = eqx.filter((found.state.flow, found.state.held), eqx.is_inexact_array)
        return found.recordings, floats, found.spikes["cells.spike_times"].entries[:, -1].sum()

    def loss(point, engine="events"):
        *found, n_spikes = results(point, engine)
        return inner(found, random_like(found, seed)), n_spikes

    expected, n_spikes = jax.jit(jax.grad(lambda x: loss(x, "masked"), has_aux=True))(point)
    assert n_spikes > 15
    direction = random_like(point, seed)
    _, slope, _ = jax.jit(lambda x: jax.jvp(loss, (x,), (direction,), has_aux=True))(point)

    monkeypatch.setattr(engines, "run_masked", None)
    gradient = jax.jit(jax.grad(loss, has_aux=True))
    found, _ = gradient(point)
    assert_close(found, expected)
    assert inner(found, direction) == pytest.approx(float(slope), rel=1e-8)
    cut_short(monkeypatch)
    assert eqx.tree_equal(gradient(point)[0], found)


def network(size=12):
    rng = np.random.default_rng(0)
    signed = {"synapse": "jump", "sign": None}
    return pc.Circuit(
        input=pc.SpikeSource(7),
        cells=pc.IntegrateAndFire(size, tau=8.0, v_rest=0.0, v_threshold=1.0, capacitance=1.0),
        feed=pc.Projection("input", "cells", weight=lambda n: rng.normal(0.3, 0.4, n), **signed),
        local=pc.Projection("cells", "cells", weight=lambda n: rng.normal(0, 0.1, n), **signed),
    )


def network_loss(circuit, inputs, surrogate=None, until=30.0, **options):
    options |= {"surrogate": surrogate or pc.Triangle(0.5, 0.4), "dt": 1.0, "until": until}
    found = pc.simulate(circuit, inputs, record=["cells.v", "cells.spikes"], **options)
    return jnp.sum(found["cells.v"] ** 2) + jnp.sum(jnp.sin(found["cells.spikes"].sum(0)))


def gradient_of(loss, circuit):
    return eqx.filter_jit(eqx.filter_grad(loss))(circuit)


RASTERS = np.random.default_rng(1).poisson(0.12, (19, 30, 7)).astype(float)


def as_events(rasters):
    found = [np.argwhere(raster).repeat(raster[raster > 0].astype(int), 0) for raster in rasters]
    return pc.Events.batch([x[:, 0] for x in found], [x[:, 1] for x in found], size=7)


class TestBatches:
    @staticmethod
    def total(circuit, batch, **options):
        return jax.vmap(lambda inputs: network_loss(circuit, inputs, **options))(batch).sum()

    def test_members_share_one_gradient_on_any_number_of_threads(self, x64, monkeypatch):
        expected = gradient_of(lambda x: self.total(x, RASTERS, engine="masked"), network())
        shapes = []
        pull_back = calling.pull_back

        def watched(reversal, wanted, *arguments):
            shapes.extend(x.shape for x in wanted.values())
            return pull_back(reversal, wanted, *arguments)

        monkeypatch.setattr(calling, "pull_back", watched)
        gradient = eqx.filter_jit(eqx.filter_grad(self.total))
        found = []
        for n_threads in (1, 2, 5):
            monkeypatch.setattr(host, "cores", lambda n=n_threads: n)
            found.append(jax.block_until_ready(gradient(network(), as_events(RASTERS))))
        assert_close(found[0], expected)
        assert eqx.tree_equal(*found)
        assert {shape[0] for shape in shapes} == {1}

    @pytest.mark.slow
    def test_a_vmap_inside_a_gradient_inside_a_vmap(self, x64):
        """The outer members have a time constant each, and the inner ones a current."""

        def gradients(engine):
            def loss(weight, tau, currents):
                circuit = pc.replace(network(), {"local.weight": weight, "cells.tau": tau})

                def member(raster, current):
                    inputs = {"input": raster, "cells": current}
                    return network_loss(circuit, inputs, engine=engine)

                return jax.vmap(member)(RASTERS[:3], currents) @ jnp.arange(1.0, 4.0)

            weight = pc.parameters(network())["local.weight"]
            each = jax.vmap(jax.grad(loss, (0, 1, 2)), (None, 0, None))
            return jax.jit(each)(weight, jnp.array([5.0, 9.0]), jnp.array([0.0, 0.05, 0.1]))

        assert_close(gradients("events"), gradients("masked"))

    def test_another_number_of_events_compiles_nothing(self, compilations):
        gradient = eqx.filter_jit(eqx.filter_grad(self.total))
        rng = np.random.default_rng(0)

        def batch(*counts):
            times = [rng.uniform(0, 30, count) for count in counts]
            return pc.Events.batch(times, [rng.integers(7, size=x) for x in counts], size=7)

        circuit = network()
        before = gradient(circuit, batch(20, 30, 0))
        compilations.clear()
        after = gradient(circuit, batch(3, 170, 900))
        assert not compilations
        assert not eqx.tree_equal(before, after)

    @pytest.mark.slow
    def test_a_large_dense_batch_with_a_long_reach_takes_matrix_products(self, x64, monkeypatch):
        def gradient(n_members, surrogate):
            rasters = RASTERS[:n_members]
            return gradient_of(lambda x: self.total(x, rasters, surrogate=surrogate), network())

        expected = gradient(19, 0.3)
        monkeypatch.setattr(engines, "_MAX_DENSE_SYNAPSES", 100)
        monkeypatch.setattr(engines, "_MAX_DENSE_MEMBERS", 10)
        with monkeypatch.context() as patch:
            patch.setattr(calling, "_reversal", None)
            assert_close(gradient(19, 0.3), expected)
        monkeypatch.setattr(engines, "run_masked", None)
        gradient(2, 0.3)
        gradient(19, pc.Triangle(0.3))


@pytest.mark.slow
def test_a_run_in_pieces_or_split_in_two_has_the_gradient_of_the_whole(x64, monkeypatch):
    def loss(circuit, durations=(30.0,), **options):
        state, total = None, 0
        for duration in durations:
            options |= {"surrogate": pc.Triangle(0.5), "dt": 1.0, "record": "cells.v"}
            found = pc.simulate(circuit, RASTERS[0], duration=duration, state=state, **options)
            state, total = found.state, total + jnp.sum(found["cells.v"] ** 2)
        return total

    expected = gradient_of(lambda x: loss(x, engine="masked"), network())
    assert_close(gradient_of(lambda x: loss(x, durations=(11.0, 19.0)), network()), expected)
    monkeypatch.setattr(run, "_TABLE_BYTES", 0)
    monkeypatch.setattr(run, "_TABLES_PER_STATE", 0)
    # A prime number of pieces does not fill the last group between checkpoints.
    expected = gradient_of(lambda x: loss(x, (29.0,), reset_every=12.0, engine="masked"), network())
    assert_close(gradient_of(lambda x: loss(x, (29.0,), reset_every=12.0), network()), expected)


@pytest.mark.slow
def test_a_hessian_matches_differences_of_the_gradient(x64):
    def loss(tau):
        circuit = pc.replace(network(), {"cells.tau": tau})
        return pc.simulate(circuit, RASTERS[0], until=30.0, dt=1.0).state["cells.v"].sum()

    gradient = jax.jit(jax.grad(loss))
    expected = float(gradient(8.0 + 1e-6) - gradient(8.0 - 1e-6)) / 2e-6
    assert abs(expected) > 1e-3
    assert jax.jit(jax.hessian(loss))(8.0) == pytest.approx(expected, rel=1e-5)
    assert jax.jit(jax.grad(jax.grad(loss)))(8.0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_long_run_takes_little_memory_and_sums_accurately():
    """Keeping each potential would take 400 MB. Each cell tends to v = current × tau."""
    n_cells, n_steps = 500, 200_000

    def loss(current):
        circuit = pc.Circuit(cells=pc.LIF(n_cells, tau=4.0, refractory_drop=None))
        found = pc.simulate(circuit, current, until=n_steps, dt=1.0, every=100, record="cells.v")
        return found["cells.v"].mean()

    gradient = jax.jit(jax.grad(loss))
    assert gradient(1.0) == pytest.approx(4.0, rel=1e-5)
    tracemalloc.start()
    gradient(1.0).block_until_ready()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1e6 < peak < 40e6


@pytest.mark.slow
def test_a_run_in_many_pieces_keeps_the_weights_of_few(monkeypatch):
    learning = pc.Projection("cells", "cells", weight=0.01, rule=pc.STDP(0.01, 0.01, 9.0))
    circuit = pc.Circuit(cells=pc.LIF(300), learning=learning)
    monkeypatch.setattr(run, "_TABLE_BYTES", 0)
    monkeypatch.setattr(run, "_TABLES_PER_STATE", 0)  # Each piece is then one step.

    def loss(current):
        found = pc.simulate(circuit, lambda t: current * jnp.cos(t), until=1601.0, dt=1.0)
        return found.state["cells.v"].sum()

    memory = jax.jit(jax.grad(loss)).lower(1.0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 200 * 300**2 * 4


@pytest.mark.slow
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_an_input_may_close_over_what_is_differentiated(differentiate):
    def potential(slope):
        circuit = pc.Circuit(cell=pc.LeakyIntegrator(1, tau=1e9))
        return pc.simulate(circuit, lambda t: slope * t, until=4.0, dt=1.0).state["cell.v"][0]

    assert differentiate(potential)(1.0) == pytest.approx(float(potential(1.0)), rel=1e-5)


@pytest.mark.slow
def test_a_derivative_that_the_kernel_lacks_warns_and_is_still_right():
    @jax.custom_jvp
    def leak(v):
        return -v / 4

    # Its derivative is the same, since Γ(1) = 1.
    leak.defjvp(lambda v, dv: (leak(*v), -dv[0] / 4 * jnp.exp(jax.lax.lgamma(1 + 0 * v[0]))))

    class Cell(pc.AbstractNeuron):
        def initial_flow(self):
            return {"v": 0.0}

        def vector_field(self, flow, current):
            return {"v": leak(flow["v"]) + current}

    def loss(current):
        return pc.simulate(pc.Circuit(c=Cell(1)), current, until=3.0, dt=1.0).state["c.v"][0]

    with pytest.warns(UserWarning, match="lgamma"):
        assert jax.grad(loss)(1.0) == pytest.approx(1 + 0.75 + 0.75**2, rel=1e-5)


def test_a_failure_in_the_backward_pass_is_raised(monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(calling, "pull_back", fail)
    with pytest.raises(Exception, match="backward pass was interrupted"):
        jax.block_until_ready(gradient_of(lambda x: network_loss(x, RASTERS[0]), network()))
