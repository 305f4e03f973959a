"""The ring of past steps: what it reads back, and that a compiled step writes it in place."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcdyn as pc
from pcdyn.core.continuous.history import NODES, History, Ring
from pcdyn.core.model import Lag

pytestmark = pytest.mark.usefixtures("x64")


def signal(t, step):
    """Two quartics, which jump by 1 from each step to the next so that a wrong step shows."""
    return np.stack([t**4 + step, (1 - t) ** 3 - step], axis=-1)


@pytest.mark.parametrize("capacity", [2, 5, 8])
def test_a_ring_that_has_wrapped_holds_the_latest_steps(capacity):
    bounds = np.cumsum(np.random.default_rng(0).uniform(0.05, 0.2, 15))
    starts, ends = bounds[:-1], bounds[1:]
    steps = np.arange(starts.size)
    values = signal(starts[:, None] + np.outer(ends - starts, NODES), steps[:, None])
    every_step = History(starts, ends, values, jumps=steps % 3 == 0)

    ring = Ring.of(jax.tree.map(lambda field: field[:1], every_step).grown_to(capacity))
    for step in steps[1:]:
        ring = ring.with_step(*(field[step] for field in every_step))
        ring = ring.with_step(ends[step], ends[step], 0 * values[step], jnp.array(True))

    kept = steps[-capacity:]
    for found, field in zip(ring.in_order(), every_step, strict=True):
        np.testing.assert_array_equal(found, field[kept])
    assert ring.earliest == starts[kept[0]]

    # A time on the border of two steps belongs to the later.
    times = np.append(starts[kept], 0.3 * starts[kept] + 0.7 * ends[kept])
    reads = np.arange(times.size)
    found = ring.at(jnp.asarray(times), nearby=jnp.asarray(times)).read(
        reads, np.zeros_like(reads), size=2
    )
    np.testing.assert_allclose(found, signal(times, np.tile(kept, 2)), atol=1e-12)


class Echoes(pc.AbstractModel):
    """Variables of several shapes that grow at their own rates, and are observed through lags."""

    def initial_flow(self):
        return {"a": jnp.zeros(3), "b": jnp.zeros((2, 2)), "c": jnp.zeros(()), "d": jnp.zeros(4)}

    def rates(self):
        return {
            "a": jnp.array([1.0, 2.0, 3.0]),
            "b": jnp.array([[4.0, 5.0], [6.0, 7.0]]),
            "c": jnp.array(8.0),
            "d": jnp.array([9.0, 10.0, 11.0, 12.0]),
        }

    def lags(self):
        return {
            "long": Lag(jnp.array(0.35), ("d", "c")),
            "none": Lag(jnp.array(0.0), ("b", "a"), reads_input=True),
            "input": Lag(jnp.array(0.2), (), reads_input=True),
            "short": Lag(jnp.array(0.1), ("b", "d", "a"), reads_input=True),
        }

    def vector_field(self, flow, drive):
        return self.rates()

    def observables(self, flow, drive):
        observed = {}
        for name, (variables, level) in drive.past.items():
            observed |= {f"{name}.{path}": value for path, value in variables.items()}
            if level is not None:
                observed[f"{name}.level"] = level
        return observed


@pytest.mark.slow
def test_lags_read_their_own_variables_whatever_the_shapes():
    model = Echoes()
    ts = np.linspace(0.025, 1.975, 40)
    run = pc.simulate(model, pc.Step(0.5), ts=ts, dt=0.05, history=20)

    for name, lag in model.lags().items():
        then = ts - float(lag.time)
        for path in lag.paths:
            expected = np.multiply.outer(np.maximum(then, 0), model.rates()[path])
            np.testing.assert_allclose(run[f"{name}.{path}"], expected, atol=1e-11)
        if lag.reads_input:
            np.testing.assert_array_equal(run[f"{name}.level"], then > 0.5)


COMPILED_RUN = """
import diffrax, jax
import pcdyn as pc

def states(model):
    options = {"record": "*.state", "history": 777, "solver": diffrax.Tsit5()}
    return pc.simulate(model, 1.0, until=1.0, every=0.01, **options)["low.state"]

model = pc.Hierarchy(low=pc.Massless(delay=0.012), high=pc.Massless(delay=0.01))
print(jax.jit(states).lower(model).compile().as_text())
"""


@pytest.mark.slow
def test_a_step_writes_the_history_in_place():
    # A process of its own has XLA's default settings, whatever the tests run with.
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", COMPILED_RUN]
    code = subprocess.check_output(command, env=environment, text=True)

    loop_bodies = set(re.findall(r"body=(%[\w.-]+)", code))
    whole_history_operations = []
    for computation in code.split("\n\n"):
        if computation.strip().split(" ")[0] in loop_bodies:
            results = re.findall(r"(%\S+) = \w+\[777\S* ([\w-]+)\(", computation)
            whole_history_operations += [x for x, kind in results if kind != "get-tuple-element"]

    assert whole_history_operations
    assert all("dynamic-update-slice" in name for name in whole_history_operations)
