"""Neither a state nor its circuit silently overrides the other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc

EVENTS = pc.Events([1.0, 58.0, 70.0], channels=[0, 1, 0], size=2)


def counter(**options):
    """A cell whose potential is the sum of the weights that have arrived."""
    return pc.Circuit(
        s=pc.SpikeSource(2),
        c=pc.LIF(1, tau=1e9, v_threshold=1e3, refractory_drop=None),
        p=pc.Projection("s", "c", **{"weight": 1.0} | options),
    )


def go(circuit, state=None, duration=60.0):
    return pc.simulate(circuit, EVENTS, duration=duration, dt=0.5, state=state).state


def total(circuit, state):
    return go(circuit, state)["c.v"][0]


def test_a_new_weight_acts_whether_the_circuit_or_the_state_has_it():
    circuit = counter()
    warm, new = go(circuit), {"p.weight": 10.0}
    assert total(pc.replace(circuit, new), warm) == pytest.approx(12)
    assert total(circuit, pc.replace(warm, new)) == pytest.approx(12)
    assert total(pc.replace(circuit, new), pc.replace(warm, new)) == pytest.approx(12)
    with pytest.raises(pc.InputError, match=r"Both the circuit and the state .* p\.weight"):
        go(pc.replace(circuit, {"p.weight": 5.0}), pc.replace(warm, new))


def test_a_continued_run_has_gradients_by_both_weights():
    circuit = counter()
    warm = go(circuit)

    def outcome(in_circuit, in_state):
        changed = pc.replace(circuit, {"p.weight": in_circuit})
        return total(changed, pc.replace(warm, {"p.weight": in_state}))

    np.testing.assert_allclose(jax.jacfwd(outcome, (0, 1))(1.0, 1.0), [1, 1], rtol=1e-5)


class Doubling(pc.AbstractRule):
    def on_pre(self, synapse):
        return {"change": synapse.weight}


@pytest.mark.slow
def test_learned_weights_go_on_and_first_weights_can_be_replaced():
    plastic = counter(rule=Doubling())
    learned = go(plastic)
    assert total(plastic.freeze(), learned) == pytest.approx(4)
    assert total(counter(), learned) == pytest.approx(4)
    assert total(counter(), go(plastic.without("p"), learned, 0.5)) == pytest.approx(4)
    lesioned = pc.replace(plastic.freeze(), {"p.weight": 0.0})
    assert total(lesioned, go(plastic.freeze())) == pytest.approx(2)


@pytest.mark.parametrize(("old", "new"), [(5.0, 1.0), (1.0, 5.0), ([1.0, 5.0], [5.0, 1.0])])
def test_a_new_delay_neither_doubles_nor_loses_a_spike(old, new):
    def circuit(delay):  # A longer delay beside it keeps delivered spikes in the state.
        other = pc.Projection("s", "c", weight=0.0, delay=8.0)
        return pc.Circuit(**counter(delay=delay).parts, other=other)

    with pytest.raises(pc.InputError, match='delays of "p" have changed'):
        go(circuit(new), go(circuit(old)))
    assert total(circuit(new), go(circuit(old), duration=67.0)) == pytest.approx(3)


def adapting():
    layer = pc.Massless(friction=20.0, predict=1.0, prior=pc.Gaussian())
    model = pc.Hierarchy(u=layer).adapting({"u.predict.*": 0.01})
    part = pc.Coupled("c", model, reads=None, drives={"c": "u.predict.theta"})
    return pc.Circuit(c=pc.LIF(1, v_threshold=1e3), m=part)


def adapt(circuit, state=None, **options):
    return pc.simulate(circuit, {"m": 2.0}, dt=0.1, duration=100.0, state=state, **options)


@pytest.mark.slow
def test_freezing_holds_what_a_coupled_model_has_learned():
    circuit, theta = adapting(), "m.u.predict.theta"
    state = adapt(circuit).state
    assert state[theta] > 1.1
    for frozen in circuit.freeze(), circuit.freeze("m"):
        later = adapt(frozen, state).state
        assert later[theta] == state[theta] and later["m.u.state"] != state["m.u.state"]
    apart = pc.simulate(circuit.without("m"), duration=1.0, state=state).state
    assert adapt(circuit.freeze(), apart).state[theta] == state[theta]


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_a_reset_keeps_what_a_coupled_model_has_learned(engine):
    circuit, paths = adapting(), ["c.current", "m.u.predict.theta", "m.u.state"]
    run = pc.simulate(
        circuit, {"m": 2.0}, dt=0.1, until=200.0, reset_every=100.0, record=paths, engine=engine
    )
    second = adapt(circuit.learned(adapt(circuit).state), record=paths)
    for path in paths:
        np.testing.assert_allclose(run[path][1000:], second[path], rtol=1e-5, err_msg=path)


def test_a_coupled_model_that_is_unstable_only_during_a_pulse_is_refused():
    # At rest under an input x the stiffness is x², and Euler's method needs x² dt < 2.
    part = pc.Coupled("c", pc.Hierarchy(u=pc.Massless(predict=jnp.exp)), reads=None)
    circuit = pc.Circuit(c=pc.LIF(1), m=part)

    def pulse(height):
        step = pc.Step(20.0, 40.0, amplitude=height - 1, baseline=1.0)
        return pc.simulate(circuit, {"m": step}, dt=0.1, ts=[40.0, 80.0], record="m.u.state")

    np.testing.assert_allclose(pulse(4.0)["m.u.state"], [np.log(4), 0], atol=1e-4)
    for height in 4.55, 5.5, 9.0:
        with pytest.raises(pc.SimulationError, match="unstable"):
            pulse(height)


def test_steady_firing_is_no_surprise_and_a_change_is():
    circuit = pc.Circuit(c=pc.LIF(1), f=pc.Surprise("c"))
    drive = pc.Step(10_000.0, amplitude=1.0, baseline=1.0)
    run = pc.simulate(circuit, drive, until=12e3, dt=0.5, record=["f.multiplier", "c.spikes"])
    np.testing.assert_allclose(run["f.multiplier"][:20_000], 1, atol=0.02)

    def mean(tau):
        weights = np.exp((run.ts - run.ts[-1]) / tau)
        return np.average(run["c.spikes"][:, 0] / 0.5, weights=weights) + 1e-4

    assert run["f.multiplier"][-1] == pytest.approx(mean(2e3) / mean(2e4), rel=1e-3)
