"""A run names its engine, and says why if it could not use the kernel."""

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from jax import lax

import pcdyn as pc

KNOTS = np.linspace(-5, 15, 400)


def circuit(rate):
    class Cell(pc.LIF):
        def vector_field(self, flow, current):
            return {"v": rate(flow["v"]) + current}

    return pc.Circuit(c=Cell(3, refractory_drop=None))


def simulate(model, drive=1.0, **options):
    return pc.simulate(model, drive * np.arange(3.0), until=20.0, dt=0.5, record="c.v", **options)


@pytest.mark.slow
def test_loops_selections_and_tables_run_in_the_kernel():
    def rate(v):
        leak = lax.fori_loop(0, 1, lambda _, x: -x / 18, v)
        return jnp.select([v > 5, v > 1], [leak, 2 * leak], jnp.interp(v, KNOTS, np.cos(KNOTS) / 5))

    run, masked = simulate(circuit(rate)), simulate(circuit(rate), engine="masked")
    assert (run.stats["engine"], masked.stats["engine"]) == ("events", "masked")
    np.testing.assert_allclose(run["c.v"], masked["c.v"], atol=1e-4)


@pytest.mark.parametrize(
    ("rate", "reason"),
    [
        (lambda v: -v.mean(), "Cell is not elementwise"),
        (lambda v: -jnp.sort(jnp.stack([v, -v]), 0)[1], "uses sort|not elementwise"),
        (lambda v: -jax.scipy.special.gammaln(1 + v * v) / 99, "uses lgamma"),
    ],
)
def test_passing_over_the_kernel_warns_with_the_reason(rate, reason):
    with pytest.warns(UserWarning, match=reason):
        assert simulate(circuit(rate)).stats["engine"] == "masked"


def test_a_circuit_runs_with_numba_switched_off(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    with pytest.warns(UserWarning, match="NUMBA_DISABLE_JIT"):
        assert simulate(pc.Circuit(c=pc.LIF(3))).stats["engine"] == "masked"


def test_the_name_passes_through_transformations():
    def loss(drive, **options):
        run = simulate(pc.Circuit(c=pc.LIF(3)), drive * jnp.ones(()), **options)
        return run["c.v"].sum(), run.stats["engine"]

    assert jax.jit(jax.vmap(loss))(jnp.ones(2))[1] == "events"
    assert jax.grad(loss, has_aux=True)(1.0, surrogate=1.0)[1] == "events"
