"""In float32, variables that change by less than a rounding in each step follow their laws."""

import diffrax
import equinox as eqx
import jax
import numpy as np
import pytest

import pcdyn as pc
from pcdyn.spiking.engine.kernel import cache

TAU, DT, UNTIL = 1e7, 0.1, 20_000.0
LOST = -np.expm1(-UNTIL / TAU)


class Homeostatic(pc.AbstractNeuron):
    """It declares no time constant. `drift` has no leak at all, and `count` never changes."""

    tau: jax.Array = pc.parameter(TAU, above=0)

    def initial_flow(self):
        return {"v": -65.0, "theta": 20.0, "drift": 50.0, "count": 1.0}

    def vector_field(self, flow, current):
        return {
            "v": -65 - flow["v"],
            "theta": -flow["theta"] / self.tau,
            "drift": 1e-6,
            "count": 0.0,
        }

    def above_threshold(self, flow):
        return flow["v"] + 52 - flow["theta"]


class Remembering(pc.AbstractRule):
    def pre_traces(self):
        return {"pre": pc.Trace(TAU)}


class Lasting(pc.AbstractSynapse):
    def time_constants(self):
        return {"pool": TAU, "level": 1.0}

    def coupling(self, flow):
        return {"level": flow["pool"]}

    def current(self, flow, v):
        return flow["level"]


class Mood(pc.AbstractModulator):
    def initial_flow(self):
        return {"level": 3.0}

    def vector_field(self, flow, rate):
        return {"level": -flow["level"] / TAU}

    def multiplier(self, flow):
        return flow["level"]


CIRCUIT = pc.Circuit(
    input=pc.SpikeSource(1),
    own=Homeostatic(1),
    leaky=pc.IntegrateAndFire(1, tau=TAU, v_start=-70.0),
    mood=Mood("own"),
    traced=pc.Projection("input", "own", weight=1.0, tau=TAU, rule=Remembering()),
    coupled=pc.Projection("input", "own", weight=1.0, synapse=Lasting()),
)


def run(circuit=CIRCUIT, **options):
    return pc.simulate(circuit, pc.Events([0.0]), dt=DT, **{"until": UNTIL} | options).state


@pytest.mark.parametrize("options", [{}, {"engine": "masked"}, {"solver": diffrax.Heun()}], ids=str)
def test_every_slow_variable_moves_as_it_should(options):
    end = run(**options)
    first = {
        "own.theta": 20,
        "mood.level": 3,
        "traced.pre": 1,
        "traced.current": 1,
        "coupled.pool": 1,
    }
    for path, value in first.items():
        assert value - end[path] == pytest.approx(value * LOST, rel=2e-3), path
    assert end["leaky.v"] + 70 == pytest.approx(10 * LOST, rel=2e-3)
    assert end["own.drift"] - 50 == pytest.approx(1e-6 * UNTIL, rel=2e-3)
    assert end["own.count"] == 1


def test_a_split_run_equals_the_whole():
    assert eqx.tree_equal(run(state=run(until=777.7)), run())


def test_a_sweep_from_fast_to_slow_is_right_throughout():
    def theta(tau):
        return run(pc.replace(CIRCUIT, {"own.tau": tau}), until=200.0)["own.theta"][0]

    taus = np.array([1e2, 1e4, 1e6])
    np.testing.assert_allclose(20 - jax.vmap(theta)(taus), -20 * np.expm1(-200 / taus), rtol=2e-3)


def test_an_ordinary_circuit_has_no_dither_in_its_kernel(monkeypatch):
    sources = []
    monkeypatch.setattr(cache, "address", lambda x, f=cache.address: sources.append(x) or f(x))
    for tau, has_dither in (20.0, False), (TAU, True):
        pc.simulate(pc.Circuit(cell=pc.IntegrateAndFire(1, tau=tau)), until=1.0, dt=DT)
        assert any("-1640531527" in source for source in sources) == has_dither


@pytest.mark.slow
def test_a_rule_that_reads_the_time_is_refused_once_that_cannot_resolve_a_step():
    class Stamping(pc.AbstractRule):
        def on_post(self, synapse):
            return {"change": 1e-9 * synapse.time}

    def late(rule):
        circuit = pc.Circuit(c=pc.LIF(2), p=pc.Projection("c", "c", weight=1.0, rule=rule))
        state = pc.simulate(circuit, until=1.0, dt=DT).state
        state = eqx.tree_at(lambda x: x.clock, state, state.clock + 9_000_000)
        return pc.simulate(circuit, duration=1.0, state=state)

    assert late(Remembering()).stats["steps"] == 10
    with pytest.raises(pc.InputError, match=r"Stamping reads synapse\.time"):
        late(Stamping())
