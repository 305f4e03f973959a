"""Noise, ports, imposed spikes, one spike a step and learned variables, against closed forms."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import pcdyn as pc

ENGINES = pytest.mark.parametrize("engine", ["events", "masked"])


class Noisy(pc.LeakyIntegrator):
    sigma: jax.Array = pc.parameter(2.0, kw_only=True)

    def initial_flow(self):
        return {"v": 0.0, "walk": 0.0}

    def vector_field(self, flow, current):
        return super().vector_field(flow, current) | {"walk": 0.0}

    def diffusion(self, flow):
        return {"v": self.sigma, "walk": 0.5}


class Escape(pc.IntegrateAndFire):
    rate: jax.Array = pc.parameter(0.05, kw_only=True)

    def hazard(self, flow):
        return self.rate * jnp.exp((flow["v"] - self.v_rest) / 4)


def counts(circuit, inputs=None, until=1000.0, **options):
    run = pc.simulate(
        circuit, inputs, until=until, dt=1.0, record="cells.spikes", every=until, **options
    )
    return run["cells.spikes"][0]


class TestNoise:
    @ENGINES
    def test_diffusion_has_the_exact_spread_even_in_long_steps(self, engine):
        circuit = pc.Circuit(cells=Noisy(40_000, tau=3.0), others=Noisy(40_000, tau=3.0))
        state = pc.simulate(circuit, until=40.0, dt=2.0, engine=engine).state

        standard = np.array(
            [
                state["cells.v"] / (2 * np.sqrt(3 / 2)),
                state["cells.walk"] / (0.5 * np.sqrt(40)),
                state["others.v"] / (2 * np.sqrt(3 / 2)),
            ]
        )
        np.testing.assert_allclose(np.cov(standard), np.eye(3), atol=0.025)
        assert scipy.stats.kstest(standard.ravel(), "norm").pvalue > 0.01

    @ENGINES
    def test_a_hazard_gives_the_rate_of_a_process_with_a_dead_time(self, engine):
        refractory = np.repeat([0.0, 10.0], 500)
        found = counts(pc.Circuit(cells=Escape(1000, refractory=refractory)), engine=engine)
        mean_interval = refractory[::500] + 1 / (1 - np.exp(-0.05))
        np.testing.assert_allclose(found.reshape(2, -1).mean(1), 1000 / mean_interval, rtol=0.02)

    def test_the_seed_picks_the_draws_and_a_state_keeps_it(self):
        circuit = pc.Circuit(cells=Noisy(5), spiking=Escape(50))

        def run(**options):
            return pc.simulate(circuit, dt=1.0, **{"duration": 40.0} | options).state

        whole = run(seed=3)
        split = run(duration=20.0, state=run(duration=20.0, seed=3))
        np.testing.assert_array_equal(split["cells.v"], whole["cells.v"])
        assert (run(seed=0)["cells.v"] == run()["cells.v"]).all()
        assert (run()["cells.v"] != whole["cells.v"]).all()
        batch = jax.vmap(lambda seed: run(seed=seed)["cells.v"])(jnp.array([0, 3]))
        np.testing.assert_array_equal(batch[1], whole["cells.v"])

    def test_a_surrogate_gives_a_hazard_the_slope_of_its_probability(self):
        def spikes(rate):
            return counts(pc.Circuit(cells=Escape(1, rate=rate)), until=50.0, surrogate=1.0)[0]

        assert float(jax.grad(spikes)(0.05)) == pytest.approx(50 * np.exp(-0.05), rel=1e-4)

    def test_mistakes_are_named(self):
        class Undefined(pc.IntegrateAndFire):
            def hazard(self, flow):
                return jnp.sqrt(flow["v"])

        with pytest.raises(pc.InputError, match="Poisson and Noise have their own"):
            counts(pc.Circuit(cells=pc.LIF(1)), seed=1)
        with pytest.raises(pc.SimulationError, match=r"hazard .* became NaN"):
            counts(pc.Circuit(cells=Undefined(1)), engine="masked")


class TwoCompartments(pc.AbstractNeuron):
    ports = ("soma", "dendrite")

    def initial_flow(self):
        return {"v": 0.0, "vd": 0.0}

    def time_constants(self):
        return {"v": 10.0, "vd": 5.0}

    def vector_field(self, flow, current):
        return {
            "v": (flow["vd"] - flow["v"]) / 10 + current["soma"],
            "vd": -flow["vd"] / 5 + current["dendrite"],
        }


class TestPorts:
    @ENGINES
    def test_inputs_reach_their_ports(self, engine):
        inputs = {"cells": 0.1, "cells.soma": 0.2, "cells.dendrite": 1.0}
        circuit = pc.Circuit(cells=TwoCompartments(1))
        run = pc.simulate(circuit, inputs, until=20.0, dt=0.01, record="*", engine=engine)

        generator = np.array([[-0.1, 0.1, 0.3], [0, -0.2, 1], [0, 0, 0]])
        v, dendrite, _ = scipy.linalg.expm(20 * generator)[:, 2]
        np.testing.assert_allclose(
            [run["cells.v"][-1], run["cells.vd"][-1]], [[v], [dendrite]], 1e-3
        )
        recorded = [run[f"cells.current{port}"][-1, 0] for port in (".soma", ".dendrite", "")]
        np.testing.assert_allclose(recorded, [0.3, 1.0, 1.3], rtol=1e-6)

    @pytest.mark.parametrize(
        ("engine", "solver"), [("events", None), ("masked", None), ("masked", diffrax.Heun())]
    )
    def test_synapses_on_a_dendrite_see_and_move_its_potential(self, engine, solver):
        on_dendrite = {"source": "input", "target": "cells", "port": "dendrite"}
        circuit = pc.Circuit(
            input=pc.SpikeSource(1),
            cells=TwoCompartments(1),
            jump=pc.Projection(**on_dendrite, weight=2.0, synapse="jump"),
            # Far too fast for a plain Euler step.
            shunt=pc.Projection(
                **on_dendrite, weight=30.0, synapse="conductance", tau=1e9, reversal=7.0
            ),
        )
        inputs = {"input": pc.Events([0.0], 0, 1), "cells": 1.0}
        options = {"dt": 0.5, "record": "cells.vd", "engine": engine, "solver": solver}
        dendrite = pc.simulate(circuit, inputs, until=10.0, **options)["cells.vd"][:, 0]
        np.testing.assert_allclose(dendrite[np.array([0, -1])], [2, 7 * 30 / 30.2], rtol=1e-5)

    def test_modes_take_the_input_at_the_first_port(self):
        found = pc.modes(TwoCompartments(1), 1.0)
        np.testing.assert_allclose(np.sort(np.ravel(found.poles).real), [-0.2, -0.1], rtol=1e-5)

    def test_mistakes_are_named(self):
        def build(cells, port):
            return pc.Circuit(cells=cells, p=pc.Projection("cells", "cells", weight=1, port=port))

        with pytest.raises(pc.InputError, match="dendrite"):
            counts(pc.Circuit(cells=TwoCompartments(1)), {"cells.dendrit": 1.0})
        with pytest.raises(pc.InputError, match="has no ports"):
            build(pc.LIF(2), "dendrite")


class TestImposedSpikes:
    @ENGINES
    def test_a_cell_fires_and_resets_only_when_told(self, engine):
        circuit = pc.Circuit(cells=pc.IntegrateAndFire(1, refractory=2.0))
        inputs = {"cells": 300.0, "cells.spikes": pc.Events([3.0, 40.0], 0, 1)}
        run = pc.simulate(circuit, inputs, until=50.0, dt=1.0, record="*", engine=engine)

        assert np.flatnonzero(run["cells.spikes"]).tolist() == [3, 40]
        # It charges towards -30 mV from the end of its refractory period, at 6 ms.
        before_reset = -30 - 30 * np.exp(-(41 - 6) / 20)
        assert float(run["cells.above_threshold"][40, 0]) == pytest.approx(before_reset + 50, 1e-4)
        assert run["cells.v"][40, 0] == -60

    def test_an_upswing_waits_at_the_threshold(self):
        inputs = {"cells": 20.0, "cells.spikes": pc.Events([30.0], 0, 1)}
        circuit = pc.Circuit(cells=pc.Izhikevich(1))
        v = pc.simulate(circuit, inputs, until=31.0, dt=0.1, record="cells.v")["cells.v"][:, 0]
        assert v[100] == v.max() == 30
        assert v[300] == -65


class TestOneSpikeAStep:
    @ENGINES
    def test_the_cell_furthest_above_threshold_fires_and_the_others_wait(self, engine):
        start = np.zeros(200)
        start[[7, 150, 90, 199]] = 11, 14, 14, 12
        circuit = pc.Circuit(cells=pc.LIF(200, tau=1e6, v_start=start, spikes_per_step=1))
        run = pc.simulate(circuit, until=6.0, dt=1.0, record="cells.spike_times", engine=engine)
        times, cells = run.spike_times("cells")
        assert (times.tolist(), cells.tolist()) == ([1, 2, 3, 4], [90, 150, 199, 7])

    def test_other_numbers_are_refused(self):
        with pytest.raises(pc.InputError, match="must be 1 or None"):
            pc.LIF(3, spikes_per_step=2)

    def test_a_cell_that_would_win_every_step_is_refused(self):
        kind = subclass(pc.LeakyIntegrator, above_threshold=lambda self, flow: flow["v"] - 1)
        with pytest.raises(pc.InputError, match="fires in every step"):
            pc.Circuit(cells=kind(2, spikes_per_step=1))


def subclass(base=pc.LIF, **members):
    annotations = {name: jax.Array for name, x in members.items() if hasattr(x, "metadata")}
    return type(base)(
        "Own", (base,), members | {"__annotations__": annotations, "__module__": __name__}
    )


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"learned": pc.parameter(1.0)}, '"learned" is taken'),
        ({"learned": True}, "must be a tuple"),
        ({"diffusion": lambda self: {"v": 1.0}}, r"must take \(self, flow\)"),
        ({"diffusion": {"v": 1.0}}, "must be a method"),
        ({"hazard": lambda self, flow: flow}, "must return the hazard itself"),
        ({"ports": ("a", "b")}, "needs a vector_field"),
        ({"ports": ("a", "b"), "vector_field": lambda self, flow, current: current["c"]}, "port"),
    ],
)
def test_a_member_of_the_wrong_kind_is_named(members, message):
    with pytest.raises(pc.InputError, match=message):
        counts(pc.Circuit(cells=subclass(**members)(1)))


def test_a_modulator_can_read_an_output():
    class Doubling(pc.LeakyIntegrator):
        def output(self, flow):
            return 2 * flow["v"]

    follower = pc.Coupled("cells", pc.Hierarchy(u=pc.Massless()), reads="cells.output")
    circuit = pc.Circuit(cells=Doubling(1, tau=1.0), follower=follower)
    state = pc.simulate(circuit, 3.0, until=30.0, dt=0.1, engine="masked").state
    assert float(state["follower.u.state"]) == pytest.approx(6, rel=1e-4)


class Homeostatic(pc.IntegrateAndFire):
    learned = ("theta",)

    def initial_flow(self):
        return super().initial_flow() | {"theta": 0.0}

    def vector_field(self, flow, current):
        return super().vector_field(flow, current) | {"theta": -flow["theta"] / 1e7}

    def above_threshold(self, flow):
        return super().above_threshold(flow) - flow["theta"]

    def reset(self, flow):
        return super().reset(flow) | {"theta": flow["theta"] + 0.25}


class TestLearnedVariables:
    @ENGINES
    def test_they_survive_resets_and_are_frozen_and_kept(self, engine, tmp_path):
        def run(circuit):
            options = {"reset_every": 50.0, "record": "cells.spikes", "engine": engine}
            found = pc.simulate(circuit, [300.0, 200.0], until=200.0, dt=1.0, **options)
            return found.state, found["cells.spikes"].sum(0)

        circuit = pc.Circuit(cells=Homeostatic(2))
        state, spikes = run(circuit)
        np.testing.assert_allclose(state["cells.theta"], 0.25 * spikes, rtol=1e-4)

        pc.save(tmp_path / "cells.pcdyn", circuit.learned(state).freeze("cells"))
        later, fewer_spikes = run(pc.load(tmp_path / "cells.pcdyn", custom=[Homeostatic]).model)
        np.testing.assert_array_equal(later["cells.theta"], state["cells.theta"])
        assert (fewer_spikes > 0).all() and (fewer_spikes < spikes).all()


def test_a_refractory_period_for_each_cell_is_checked_and_saved(tmp_path):
    circuit = pc.Circuit(cells=pc.LIF((1, 2), refractory=np.array([[1.0, 4.0]])))
    pc.save(tmp_path / "cells.pcdyn", circuit)
    found = counts(pc.load(tmp_path / "cells.pcdyn").model, 100.0, until=100.0)
    assert found.tolist() == [[50, 20]]

    with pytest.raises(pc.InputError, match="refractory has shape"):
        pc.LIF(3, refractory=[1.0, 2.0])
    with pytest.raises(pc.InputError, match="at least 0"):
        pc.LIF(2, refractory=[1.0, -2.0])
    with pytest.raises(pc.InputError, match="not a whole number of steps"):
        counts(pc.Circuit(cells=pc.LIF(2, refractory=[1.0, 2.5])))
