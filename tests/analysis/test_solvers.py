"""`compare_solvers`, on models whose errors are known."""

import diffrax
import jax
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import pcdyn as pc

DECAY = pc.Hierarchy(u=pc.Massless())


def test_eulers_error_and_cost_in_float32():
    table = pc.compare_solvers(
        DECAY, 1.0, until=50.0, solvers={"Euler": diffrax.Euler()}, dts=[0.1, 2.5]
    )
    stable, unstable = table.to_dict("records")
    k = np.arange(501)
    assert stable["error"] == pytest.approx(abs(0.9**k - np.exp(-0.1 * k)).max(), rel=1e-3)
    assert stable["steps"] == stable["evaluations"] == 500 and stable["seconds"] > 0
    assert np.isnan(unstable["error"]) and "unstable" in unstable["failure"]


@pytest.mark.slow
def test_evaluations_match_a_count():
    calls = []

    class Counting(pc.AbstractModel):
        def initial_flow(self):
            return {"y": 1.0}

        def vector_field(self, flow, drive):
            jax.debug.callback(calls.append, 1)
            return {"y": -flow["y"]}

    solvers = {"Bosh3": diffrax.Bosh3(), "Heun": diffrax.Heun()}
    for name, solver in solvers.items():
        exact = lambda ts: {"y": np.exp(-ts)}  # noqa: E731
        table = pc.compare_solvers(
            Counting(), until=5.0, solvers={name: solver}, tolerances=[1e-3], exact=exact
        )
        calls.clear()
        ts = np.linspace(0, 5, 501)
        pc.simulate(Counting(), ts=ts, record=["y"], solver=solver, rtol=1e-3, max_steps=200_000)
        jax.effects_barrier()
        assert table.evaluations[0] == pytest.approx(len(calls), abs=1)
        assert 0 < table.error[0] < 0.05


@pytest.mark.slow
def test_spike_time_error_against_scipy(x64):
    def field(t, y):
        return [0.04 * y[0] ** 2 + 5 * y[0] + 150 - y[1], 0.02 * (0.2 * y[0] - y[1])]

    spike = solve_ivp(field, (0, 3.14), [-65, -13], events=lambda t, y: y[0] - 30, rtol=1e-9)
    circuit = pc.Circuit(cell=pc.Izhikevich(1))
    table = pc.compare_solvers(circuit, 10.0, until=10.0, solvers={"Euler": None}, dts=[0.1])
    run = pc.simulate(circuit, 10.0, until=10.0, record="*.spikes", dt=0.1)
    late = run.ts[np.argmax(run["cell.spikes"])] - spike.t_events[0][0]
    assert table.error[0] == pytest.approx(float(late), abs=0.03)
    assert late > 0.1 and table.unmatched_spikes[0] == 0


@pytest.mark.filterwarnings("ignore:.* is not elementwise")
def test_the_max_spikes_that_an_error_asks_for_can_be_given():
    class Restless(pc.AbstractNeuron):
        """It fires at every step, and the mean puts it on the masked engine."""

        def initial_flow(self):
            return {"v": 1.0}

        def vector_field(self, flow, current):
            return {"v": flow["v"].mean() - flow["v"]}

        def above_threshold(self, flow):
            return flow["v"]

        def reset(self, flow):
            return {"v": flow["v"]}

    circuit = pc.Circuit(cells=Restless(200))
    options = {"until": 10.0, "solvers": {"Euler": None}, "dts": [0.5]}
    with pytest.raises(pc.SimulationError, match="larger max_spikes"):
        pc.compare_solvers(circuit, **options)

    # The reference run has 400 steps, and the compared one has 20.
    table = pc.compare_solvers(circuit, max_spikes=200 * 400, **options)
    assert table.unmatched_spikes[0] == 200 * (400 - 20)
    with pytest.raises(pc.InputError, match="max_spikes applies only to circuits"):
        pc.compare_solvers(DECAY, until=1.0, max_spikes=10)


@pytest.mark.parametrize(
    "options", [{"solvers": [diffrax.Heun()]}, {"dts": []}, {"tolerances": [0]}, {"dts": "fine"}]
)
def test_bad_settings(options):
    with pytest.raises(pc.InputError, match=next(iter(options))):
        pc.compare_solvers(DECAY, until=1.0, **options)
