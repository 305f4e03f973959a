"""Wide layers, a sweep of parameter sets, and gradients against forward runs."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import pcdyn as pc
from benchmarks import harness
from benchmarks.step_response import (
    OFF,
    ON,
    UNTIL,
    exact,
    hierarchy,
    linear_field,
    with_diffrax,
    with_scipy,
)

TS = np.linspace(0, UNTIL, 101)


class Squashed(eqx.Module):
    weight: jax.Array

    def __call__(self, state):
        return self.weight @ jnp.tanh(state)


def timing(function, repeats=3):
    cold, warm, result = harness.timed(function, repeats)
    return {"cold_s": cold, "warm_ms": 1e3 * warm}, result


def wide(units):
    """Two dense layers in float32, beside the same equations in NumPy and SciPy."""
    rng = np.random.default_rng(0)
    w1, w2 = (rng.normal(size=(2, units, units)) / np.sqrt(units)).astype(np.float32)
    pattern = rng.normal(size=units).astype(np.float32)
    step = pc.Step(ON, OFF, pattern)

    def build(mass):
        layers = (pc.Massive(mass, size=units, predict=Squashed(jnp.asarray(w))) for w in (w1, w2))
        return pc.Hierarchy(**dict(zip(("u1", "u2"), layers, strict=True)))

    def respond(model):
        return pc.simulate(model, step, ts=TS, record="u1.state")["u1.state"]

    def scipy(tolerance, dtype):
        a, b, x = (array.astype(dtype) for array in (w1, w2, pattern))

        def field(t, y, level):
            u1, u2, v1, v2 = y.astype(dtype).reshape(4, units)
            r1, r2 = np.tanh(u1), np.tanh(u2)
            e1, e2 = level * x - a @ r1, u1 - b @ r2
            f1, f2 = (e1 @ a) * (1 - r1**2) - e2, (e2 @ b) * (1 - r2**2)
            return np.concatenate([v1, v2, (f1 - v1) / 0.08, (f2 - v2) / 0.08])

        return with_scipy(field, TS, "RK45", tolerance, 4 * units)[0][:units].T

    model, stiff, truth = build(0.08), build(1e-6), scipy(1e-8, float)
    gradient = jax.jit(jax.grad(lambda model: jnp.sum(respond(model) ** 2)))
    rows = {}
    for name, function in (
        ("pcdyn", lambda: respond(model)),
        ("SciPy RK45", lambda: scipy(1e-6, np.float32)),
    ):
        row, states = timing(function)
        rows[f"{units} units: {name}"] = row | {"error": float(np.abs(states - truth).max())}
    rows[f"{units} units: mass 1e-6"] = timing(lambda: respond(stiff), 1)[0]
    rows[f"{units} units: gradient for all weights"] = timing(lambda: gradient(model), 1)[0]
    return rows


def small(count):
    """The two scalar layers in float64: a sweep over mass and friction, and a gradient."""
    masses, frictions = np.geomspace([0.02, 2], [2, 0.2], count).T
    step, sigmas = pc.Step(ON, OFF), np.broadcast_to([1, 1.5], (count, 2))

    def respond(mass, friction):
        return pc.simulate(hierarchy(mass, friction), step, ts=TS, record="u1.state")["u1.state"]

    def bare(parameters):
        return with_diffrax(diffrax.Tsit5(), TS, parameters, 1e-9)[0]

    def scipy():
        fields = map(linear_field, masses, frictions)
        return np.array([with_scipy(field, TS, "odeint", 1e-9)[0][0] for field in fields])

    table = np.column_stack([masses, frictions, sigmas])
    ours, theirs = jax.jit(jax.vmap(respond)), jax.jit(jax.vmap(bare))
    sweeps = {
        "pcdyn": lambda: ours(masses, frictions),
        "diffrax": lambda: theirs(table),
        "SciPy odeint": scipy,
    }
    rows, checked = {}, range(0, count, 10)
    truth = [exact(TS, masses[i], frictions[i])[0] for i in checked]
    for name, function in sweeps.items():
        row, states = timing(function, 2)
        rows[f"sweep of {count}: {name}"] = row | {
            "error": np.abs(np.asarray(states)[::10] - truth).max()
        }

    point = jnp.array([0.08, 1.0])
    losses = {
        "pcdyn": lambda p: jnp.sum(respond(*p) ** 2),
        "diffrax": lambda p: jnp.sum(bare((*p, 1.0, 1.5)) ** 2),
    }
    for name, loss in losses.items():
        for task, function in (("forward", jax.jit(loss)), ("gradient", jax.jit(jax.grad(loss)))):
            rows[f"2 units, {task}: {name}"] = timing(lambda f=function: f(point), 100)[0]
    return rows


def run(quick: bool = False) -> dict:
    rows = wide(50 if quick else 1000)
    with jax.enable_x64():
        rows |= small(20 if quick else 1000)
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3g}".format, na_rep=""))
    return rows


if __name__ == "__main__":
    harness.save("hierarchy_scaling", run())
