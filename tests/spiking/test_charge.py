"""A spike delivers its exact charge at any step, against closed forms and SciPy."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import pcdyn as pc

DT = 0.5
SPIKE = pc.Events([0.5], channels=[0])  # It arrives at the end of its step, at 1 ms.
MEMBRANES = np.array([1.0, 2.0, 10.0, 1e9])


class Alpha(pc.AbstractSynapse):
    tau: jax.Array = pc.parameter(1.0, above=0)

    def time_constants(self):
        return {"rise": self.tau, "level": self.tau}

    def coupling(self, flow):
        return {"level": flow["rise"] / self.tau}

    def current(self, flow, v):
        return flow["level"]


def respond(*, cells=(), options=(), **synapse):
    """The times since the spike, and the potentials and currents of cells of unit capacitance."""
    cells = {"tau": MEMBRANES, "capacitance": 1.0, "v_rest": 0.0, "v_threshold": 1e3} | dict(cells)
    circuit = pc.Circuit(
        s=pc.SpikeSource(1), c=pc.IntegrateAndFire(4, **cells), p=pc.Projection("s", "c", **synapse)
    )
    run = pc.simulate(
        circuit, SPIKE, until=41.0, dt=DT, record=["c.v", "c.current"], **dict(options)
    )
    return run.ts[1:] - 1.0, run["c.v"][1:], run["c.current"][1:]


def solved(current, ts):
    """The potentials and the charges taken, by SciPy."""

    def field(t, y):
        flowing = current(t, y[:4]) + np.zeros(4)
        return np.r_[flowing - y[:4] / MEMBRANES, flowing]

    found = solve_ivp(field, (0, ts[-1]), np.zeros(8), "LSODA", ts, rtol=1e-9, atol=1e-11).y.T
    return found[:, :4], found[:, 4:]


@pytest.mark.parametrize("engine", ["events", "masked"])
@pytest.mark.parametrize("tau", [0.05, 0.5, 2.0, 5.0])
def test_a_current_gives_the_closed_form(tau, engine):
    ts, v, current = respond(weight=1.0, tau=tau, options={"engine": engine})
    t, gap = ts[:, None], 1 / MEMBRANES - 1 / tau + 1e-12
    expected = np.exp(-t / MEMBRANES) * np.expm1(gap * t) / gap
    np.testing.assert_allclose(v, expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(current.sum(0) * DT, -tau * np.expm1(-40 / tau), rtol=1e-5)


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_coupled_variables_are_exact_too(engine):
    ts, v, current = respond(weight=1.0, synapse=Alpha(0.7), options={"engine": engine})
    expected, charge = solved(lambda t, v: t / 0.7 * np.exp(-t / 0.7), ts)
    np.testing.assert_allclose(v, expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(current.cumsum(0) * DT, charge, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("weight", [0.01, 0.3, 2.0, 50.0])
def test_a_conductance_of_any_size_is_followed(weight):
    ts, v, current = respond(weight=weight, synapse="conductance", tau=5.0, reversal=60.0)
    expected, charge = solved(lambda t, v: weight * np.exp(-t / 5) * (60 - v), ts)
    assert (abs(v - expected).max(0) < 0.005 * expected.max(0)).all()
    np.testing.assert_allclose(current.sum(0) * DT, charge[-1], rtol=0.005)


@pytest.mark.parametrize("solver", [diffrax.Euler(), diffrax.Heun()], ids=["Euler", "Heun"])
@pytest.mark.parametrize("weight", [0.02, 1.0, 50.0])
def test_the_recorded_current_is_the_charge_taken(solver, weight):
    kind = {"synapse": "conductance", "tau": 5.0, "reversal": -20.0}
    _, v, current = respond(weight=weight, **kind, options={"solver": solver})
    np.testing.assert_allclose(current[:, -1].cumsum() * DT, v[:, -1], rtol=2e-3)


def test_a_stepwise_current_is_held_through_each_step():
    _, v, current = respond(weight=1.0, synapse=pc.Stepwise("current"), tau=2.0)
    np.testing.assert_allclose(current[1:4, 0], np.exp(-np.arange(3) / 4), rtol=1e-6)
    assert v[-1, -1] == pytest.approx(DT / -np.expm1(-DT / 2), rel=1e-5)


def test_the_gradient_by_a_time_constant_is_the_closed_forms_where_both_are_equal():
    def potential(tau):
        return respond(weight=1.0, tau=tau)[1][6, 1]

    # At 3 ms, with both at 2 ms, the potential t exp(−t/τ) has the derivative t² exp(−t/τ) / 2τ².
    assert jax.jacfwd(potential)(2.0) == pytest.approx(9 * np.exp(-1.5) / 8, rel=1e-4)


@pytest.mark.parametrize(
    "coupling",
    [
        lambda flow: flow["rise"] * (1 - flow["level"]),
        lambda flow: jnp.tanh(flow["rise"]),
        lambda flow: jax.nn.relu(flow["rise"]),
        lambda flow: jnp.where(flow["level"] < 1, flow["rise"], 0),
        lambda flow: flow["rise"] + 1,
    ],
)
def test_a_coupling_that_is_not_linear_is_refused(coupling):
    class Gate(Alpha):
        def coupling(self, flow):
            return {"level": coupling(flow)}

    with pytest.raises(pc.InputError, match=r"Gate\.coupling .* linear"):
        respond(weight=1.0, synapse=Gate())


def test_only_filters_can_be_stepwise():
    with pytest.raises(pc.InputError, match="Stepwise takes"):
        pc.Stepwise("jump")
