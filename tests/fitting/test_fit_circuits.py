import numpy as np
import optax
import pytest
from scipy import optimize

import pcdyn as pc


def test_a_cell_is_fitted_from_a_state_against_a_direct_euler_loop():
    def voltages(a, b):
        v, u, trace = -65.0, -13.0, []
        for _ in range(200):
            v, u = v + 0.5 * (0.04 * v**2 + 5 * v + 140 - u + 2), u + 0.5 * a * (b * v - u)
            trace.append(v)
        return np.array(trace)[:, None]

    circuit, ts = pc.Circuit(cell=pc.Izhikevich(1)), 0.5 * np.arange(2, 201)
    # The first step does not depend on a or b, since u starts at b v.
    state = pc.simulate(circuit, 2.0, until=0.5, dt=0.5).state
    observed = {"cell.v": voltages(0.05, 0.2)[1:]}
    result = pc.fit(circuit, 2.0, ts, observed, free="cell.a", state=state)
    assert result.converged
    assert result["cell.a"] == pytest.approx(0.05, rel=1e-3)


def test_spike_counts_have_no_gradient_without_a_surrogate():
    circuit = pc.Circuit(
        source=pc.SpikeSource(5), cell=pc.LIF(1), drive=pc.Projection("source", "cell", weight=3.0)
    )
    inputs = pc.Events.poisson(100.0, 5, until=300.0)
    arguments = circuit, inputs, [300.0], {"cell.spikes": [[20]]}
    with pytest.raises(pc.InputError, match=r"identically zero for drive\.weight.*surrogate"):
        pc.fit(*arguments, free="drive.weight", dt=1.0)

    result = pc.fit(
        *arguments, free="drive.weight", dt=1.0, surrogate=2.0, optimizer=optax.adam(0.02), steps=80
    )
    before, after = (
        pc.simulate(model, inputs, ts=[300.0], dt=1.0, record="cell.spikes")["cell.spikes"].sum()
        for model in (circuit, result.model)
    )
    assert before < 16
    assert after == 20


def test_a_line_search_minimises_a_robust_loss_and_claims_no_false_minimum(x64):
    steps = np.arange(1, 61)
    rise = 18 * (1 - np.exp(-steps / 18))  # For a current of 1.
    data = 0.3 * rise + 5.0 * (steps % 10 == 0)
    expected = optimize.minimize_scalar(lambda x: np.log(np.cosh(x * rise - data)).sum(), (0, 1))
    options = {"optimizer": optax.lbfgs(), "loss": optax.log_cosh, "dt": 1.0, "steps": 30}
    for start in 0.1, 1e-12:
        arguments = pc.Circuit(cell=pc.LIF(1)), pc.Step(amplitude=start), 1.0 * steps
        result = pc.fit(
            *arguments, {"cell.v": data[:, None]}, free="inputs.cell.amplitude", **options
        )
        found = result["inputs.cell.amplitude"] == pytest.approx(expected.x, rel=1e-3)
        assert (found and result.converged) or (start < 1e-6 and not result.converged)
