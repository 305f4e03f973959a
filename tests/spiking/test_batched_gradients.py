"""The gradient of a batch, which passes from one engine to the other under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np

import pcdyn as pc


def test_the_gradient_of_a_batch_matches_the_closed_form():
    # Below threshold, v is linear in the weight. Equal axes would hide a swap from JAX's checks.
    def potentials(weight, seed):
        circuit = pc.Circuit(
            source=pc.SpikeSource(3),
            cells=pc.LIF(2, tau=[5.0, 50.0], v_threshold=1e3),
            p=pc.Projection("source", "cells", weight=weight),
        )
        noise = pc.Poisson(900.0, size=3, seed=seed)
        run = pc.simulate(circuit, noise, until=8.0, dt=0.5, every=4.0, record="cells.v")
        return run["cells.v"]

    def loss(weight):
        batch = jax.vmap(potentials, (None, 0))(weight, jnp.arange(2))
        return (batch * np.arange(8.0).reshape(2, 2, 2)).sum(), batch

    gradient, batch = jax.grad(loss, has_aux=True)(2.0)
    value, expected = loss(2.0)
    np.testing.assert_allclose(batch, expected, rtol=1e-5)
    np.testing.assert_allclose(gradient, value / 2.0, rtol=1e-5)
