"""Short-term plasticity at conductances, beside a rule: its gradients, and continuing it."""

import equinox as eqx
import jax
import numpy as np
import pytest

import pcdyn as pc

pytestmark = pytest.mark.usefixtures("x64")


def depressing(rule=None):
    return pc.Circuit(
        input=pc.LIF(6, v_floor=None, refractory_drop=None),
        cells=pc.LIF(2, v_floor=None, refractory_drop=None),
        synapses=pc.Projection(
            "input",
            "cells",
            weight=np.linspace(0.005, 0.03, 12),
            synapse="conductance",
            reversal=60.0,
            tau=4.0,
            delay=np.arange(12) % 3 * 1.5,
            short_term=pc.TsodyksMarkram(0.3, 20.0, 40.0),
            rule=rule,
        ),
    )


def simulate(circuit, duration=40.0, **options):
    drive = np.linspace(3.0, 8.0, 6)
    return pc.simulate(circuit, drive, duration=duration, dt=0.5, record="cells.v", **options)


@pytest.mark.slow
def test_gradients_match_finite_differences_in_both_modes():
    circuit = depressing()
    names = "reversal tau short_term.use short_term.tau_recovery short_term.tau_facilitation"
    paths = [f"synapses.{name}" for name in names.split()]

    def outcome(point):
        return simulate(pc.replace(circuit, dict(zip(paths, point, strict=True))))["cells.v"].mean()

    point = np.array([pc.parameters(circuit)[path] for path in paths])
    expected = [(outcome(point + h) - outcome(point - h)) / 2e-6 for h in 1e-6 * np.eye(5)]
    assert np.abs(expected).min() > 1e-3
    np.testing.assert_allclose(jax.jit(jax.jacfwd(outcome))(point), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.grad(outcome))(point), expected, rtol=1e-5)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_saved_run_continues_exactly(frozen, tmp_path):
    circuit = depressing(pc.STDP(2e-4, 2e-4, 1.0))
    circuit = circuit.freeze() if frozen else circuit
    whole, half = simulate(circuit, 80.0), simulate(circuit).state
    assert half["input.in_flight"].any() and half["synapses.x"].max() < 1
    assert (half["synapses.weight"] == circuit.parts["synapses"].weight).all() == frozen
    pc.save(tmp_path / "half.pcdyn", circuit, half)
    circuit, state = pc.load(tmp_path / "half.pcdyn")
    second = simulate(circuit, state=state)
    np.testing.assert_array_equal(second["cells.v"], whole["cells.v"][80:])
    assert eqx.tree_equal(second.state, whole.state)
    if not frozen:
        masked = simulate(circuit, state=state, engine="masked")
        assert eqx.tree_equal(masked.state, whole.state, rtol=1e-10)
