"""Gates, gap junctions and graded synapses, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import pcdyn as pc
from pcdyn.spiking.pooling import poolings

ENGINES = pytest.mark.parametrize("engine", ["events", "masked"])


class NMDA(pc.AbstractSynapse):
    opening: jax.Array = pc.parameter(0.5)
    reversal: jax.Array = pc.parameter(0.0)

    per_source = True

    def time_constants(self):
        return {"x": 2.0, "s": 100.0}

    def coupling(self, flow):
        return {"s": self.opening * flow["x"] * (1 - flow["s"])}

    def current(self, flow, v):
        return flow["s"] * (self.reversal - v)


class Clamped(pc.AbstractNeuron):
    def initial_flow(self):
        return {"v": -1.0}

    def vector_field(self, flow, current):
        return {"v": 0.0}


class Rate(pc.LeakyIntegrator):
    def output(self, flow):
        return jnp.tanh(flow["v"])


def gate_by_scipy(spike_times, until, opening):
    """The gate at the end, and its integral."""

    def field(t, y):
        x, s, _ = y
        return -x / 2, -s / 100 + opening * x * (1 - s), s

    y = np.zeros(3)
    for span in zip(spike_times, [*spike_times[1:], until], strict=True):
        y[0] += 1
        y = scipy.integrate.solve_ivp(field, span, y, rtol=1e-9, atol=1e-11).y[:, -1]
    return y[1:]


class TestGates:
    @ENGINES
    def test_each_source_saturates_on_its_own(self, engine):
        weights = np.array([[1.0, 2.0], [0.5, 0.0], [0.0, 3.0]])
        delays = np.array([[0.0, 1.0], [2.0, 0.0], [0.0, 1.0]])
        opening = np.array([0.5, 1.5])
        kind = NMDA(opening=opening, reversal=np.array([0.0, 1.0, 2.0]))
        circuit = pc.Circuit(
            input=pc.SpikeSource(2),
            cells=Clamped(3),
            nmda=pc.Projection("input", "cells", weight=weights, delay=delays, synapse=kind),
        )
        trains = [np.array([1.0, 4.0, 30.0]), np.array([2.0, 3.0])]
        events = pc.Events(np.concatenate(trains), [0, 0, 0, 1, 1], 2)
        run = pc.simulate(circuit, events, until=60.0, dt=0.1, record="*.current", engine=engine)

        expected = np.zeros(3)
        for target, source in np.ndindex(3, 2):
            arrivals = trains[source] + 0.1 + delays[target, source]
            _, integral = gate_by_scipy(arrivals, 60.0, opening[source])
            expected[target] += weights[target, source] * integral * (target + 1)
        np.testing.assert_allclose(0.1 * run["cells.current"].sum(0), expected, rtol=3e-4)
        np.testing.assert_allclose(run["nmda.current"], run["cells.current"], rtol=1e-6)

    @ENGINES
    def test_wangs_gates_sum_to_the_known_conductance(self, engine):
        circuit = pc.Circuit(
            input=pc.SpikeSource(100),
            cells=Clamped(1),
            nmda=pc.Projection("input", "cells", weight=0.165, synapse=NMDA()),
        )
        options = {"dt": 0.1, "record": "nmda.current", "every": 50.0, "engine": engine}
        run = pc.simulate(circuit, pc.Poisson(20.0, size=100), until=10_000.0, **options)
        assert float(run["nmda.current"][10:].mean()) == pytest.approx(9.25, rel=0.01)

    def test_a_gate_stays_below_one_in_long_steps(self):
        circuit = pc.Circuit(
            input=pc.SpikeSource(1),
            cells=Clamped(1),
            nmda=pc.Projection("input", "cells", weight=1.0, synapse=NMDA(opening=40.0)),
        )
        run = pc.simulate(circuit, pc.Poisson(200.0), until=200.0, dt=1.0, record="nmda.s")
        assert 0.99 < run["nmda.s"].max() <= 1


class TestGaps:
    @ENGINES
    def test_two_cells_share_a_current(self, engine):
        def run(weight):
            gap = pc.Projection("cells", "cells", weight=weight, synapse="gap")
            circuit = pc.Circuit(cells=pc.LeakyIntegrator(2, tau=10.0), gap=gap)
            options = {"dt": 0.1, "record": "cells.v", "engine": engine}
            return pc.simulate(circuit, [1.0, 0.0], until=200.0, **options)

        state = run(0.05).state
        np.testing.assert_allclose(state["cells.v"], [7.5, 2.5], rtol=1e-5)
        np.testing.assert_allclose(state["gap.current"], [-0.25, 0.25], rtol=1e-4)

        # However strong the junction is, their sum charges as one cell does.
        strong = run(8.0)
        expected = -10 * np.expm1(-np.asarray(strong.ts) / 10)
        np.testing.assert_allclose(strong["cells.v"].sum(1), expected, rtol=1e-4)
        with pytest.raises(pc.SimulationError, match=r"too long for the gap.*0\.05 ms"):
            run(20.0)

    def test_all_that_pulls_at_a_cell_counts_against_the_step(self):
        class Leaky(Clamped):
            def vector_field(self, flow, current):
                return {"v": current - flow["v"] / 2}

        gap = pc.Projection("cells", "cells", weight=4.95, synapse="gap")
        circuit = pc.Circuit(cells=Leaky(2), one=gap, another=gap)
        with pytest.raises(pc.SimulationError, match="too long for the gap"):
            pc.simulate(circuit, until=1.0, dt=0.1, engine="masked")

    @ENGINES
    def test_a_sparse_network_settles_where_its_laplacian_says(self, engine):
        wiring = pc.Random(0.05, symmetric=True)
        gap = pc.Projection("cells", "cells", weight=0.03, synapse="gap", connectivity=wiring)
        circuit = pc.Circuit(cells=pc.LeakyIntegrator(150, tau=10.0), gap=gap)
        drive = np.random.default_rng(0).normal(size=150)
        run = pc.simulate(circuit, drive, until=200.0, dt=0.5, engine=engine)

        weights = np.asarray(circuit.weights("gap"))
        expected = np.linalg.solve(np.diag(0.1 + weights.sum(1)) - weights, drive)
        np.testing.assert_allclose(run.state["cells.v"], expected, atol=1e-4)


class TestGraded:
    @ENGINES
    @pytest.mark.parametrize(
        "connectivity",
        [pc.AllToAll(), pc.Random(0.1), pc.ReceptiveField(3, padding=1, shared=True)],
    )
    def test_rate_units_follow_their_equations(self, engine, connectivity):
        rng = np.random.default_rng(0)
        recurrent = pc.Projection(
            "cells",
            "cells",
            weight=lambda n: rng.normal(0, 0.1, n),
            sign=None,
            synapse="graded",
            connectivity=connectivity,
        )
        circuit = pc.Circuit(cells=Rate((4, 4, 2), tau=5.0), recurrent=recurrent)
        drive = rng.normal(0, 0.3, 32)
        run = pc.simulate(circuit, drive, until=10.0, dt=0.5, record="cells.output", engine=engine)

        weights = np.asarray(circuit.weights("recurrent"))
        v = np.zeros(32)
        for _ in range(20):
            rest = 5 * (drive + weights @ np.tanh(v))
            v = rest + (v - rest) * np.exp(-0.1)
        np.testing.assert_allclose(run["cells.output"][-1].ravel(), np.tanh(v), atol=1e-5)


class TestPools:
    POOL = np.repeat([0, 1, 2], [30, 50, 120])
    WEIGHTS = np.array([[3.0, 1, 1], [1, 2, 0], [1, 0.5, 1]])[np.ix_(POOL, POOL)] / 2000
    WEIGHTS *= 1 - np.eye(200)
    DRIVE = np.linspace(-0.1, 0.3, 200)

    def circuit(self, weights):
        inhibition = pc.Projection("cells", "cells", weight=weights, sign=-1, synapse="graded")
        return pc.Circuit(cells=pc.LeakyIntegrator(200, tau=5.0), inhibition=inhibition)

    def settled(self, circuit, **options):
        return pc.simulate(circuit, self.DRIVE, duration=100.0, dt=1.0, **options).state

    @ENGINES
    def test_pooled_sums_equal_the_matrix_product(self, engine):
        weights = self.WEIGHTS.copy()
        weights[7, 100] = 0.01
        circuit = self.circuit(weights)
        pooling = poolings({"inhibition": circuit.parts["inhibition"]}, None)["inhibition"]
        assert pooling.gather.wiring.n_targets <= 5

        expected = np.linalg.solve(np.eye(200) / 5 + weights, self.DRIVE)
        found = self.settled(circuit, engine=engine)["cells.v"]
        np.testing.assert_allclose(found, expected, atol=1e-5)

    def test_edited_and_traced_weights_each_count(self):
        circuit = self.circuit(self.WEIGHTS)
        edited = pc.replace(self.settled(circuit), {"inhibition.weight": 0.0})
        found = self.settled(circuit, state=edited)["cells.v"]
        np.testing.assert_allclose(found, 5 * self.DRIVE, atol=1e-5)

        def first_potential(weights):
            return self.settled(pc.replace(circuit, {"inhibition.weight": weights}))["cells.v"][0]

        gradient = jax.grad(first_potential)(circuit.parts["inhibition"].weight)
        inverse = np.linalg.inv(np.eye(200) / 5 + self.WEIGHTS)
        sources, targets = circuit.synapses("inhibition")
        expected = -inverse[0, targets] * (inverse @ self.DRIVE)[sources]
        np.testing.assert_allclose(gradient, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (pc.SpikeSource(2), {"synapse": "gap"}, "has only spikes"),
        (pc.LIF(2), {"synapse": "graded"}, r"define output\(flow\)"),
        (Rate(2), {}, 'give synapse="graded"'),
        (Rate(2), {"synapse": "graded", "delay": 1.0}, "takes no delay"),
        (Rate(2), {"synapse": "gap", "sign": -1}, "has no sign"),
        (Rate(2), {"synapse": "graded", "rule": pc.STDP(1, 1, 1)}, "needs a vector_field"),
        (pc.LIF(2), {"synapse": NMDA(opening=np.ones(3))}, r"one for each source \(2\)"),
    ],
)
def test_mistakes_are_named(source, options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.Circuit(a=source, b=Rate(3), p=pc.Projection("a", "b", weight=1.0, **options))
