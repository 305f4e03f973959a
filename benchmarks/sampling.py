"""A massive layer at a temperature against bare diffrax, with the same solver and step.

Only diffrax's tree gives one path at any step and across split runs, as pcdyn does. Its unsafe
path is the faster.
"""

from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import pandas as pd

import pcdyn as pc
from benchmarks import harness

MASS, UNTIL = 0.3, 200.0
TS = jnp.arange(1, 401) / 2


def with_diffrax(path, dt, size, key):
    def drift(t, y, _):
        return y[1], (2 * (1 - 2 * y[0]) - (y[0] - 0.2) - y[1]) / MASS

    class Kick(diffrax.ControlTerm):
        def prod(self, vf, control):
            return 0 * control, vf[1] * control

    options = {"shape": (size,), "key": key, "levy_area": diffrax.SpaceTimeLevyArea}
    if path == "tree":
        motion = diffrax.VirtualBrownianTree(0.0, UNTIL, dt, **options)
    else:
        motion = diffrax.UnsafeBrownianPath(**options)
    noise = Kick(lambda *_: (0.0, jnp.sqrt(2) / MASS), motion)
    return diffrax.diffeqsolve(
        diffrax.MultiTerm(diffrax.ODETerm(drift), noise),
        diffrax.ShARK(),
        0.0,
        UNTIL,
        dt,
        (jnp.zeros(size), jnp.zeros(size)),
        saveat=diffrax.SaveAt(ts=TS, fn=lambda t, y, _: y[0]),
        adjoint=diffrax.ForwardMode(),
        max_steps=None,
    ).ys


def contenders(size):
    layer = pc.Massive(MASS, size=size, predict=2.0, prior=pc.Gaussian(0.2), temperature=1.0)
    simulate = partial(pc.simulate, pc.Hierarchy(u=layer), 1.0, ts=TS, record="u.state")
    rows = {"pcdyn": harness.timed(lambda: simulate()["u.state"])}
    dt = UNTIL / int(simulate().stats["steps"])
    for path in ("tree", "unsafe"):
        bare = jax.jit(partial(with_diffrax, path, dt, size))
        rows[f"diffrax, {path}"] = harness.timed(partial(bare, jax.random.key(0)), 3)
    return {
        name: {"cold_s": cold, "warm_ms": 1e3 * warm, "variance": float(states[20:].var())}
        for name, (cold, warm, states) in rows.items()
    }


def run(quick: bool = False) -> dict:
    results = {f"{size} units": contenders(size) for size in ((1,) if quick else (1, 100))}
    for title, rows in results.items():
        print(f"{title}\n{pd.DataFrame(rows).T.to_string(float_format='{:.3g}'.format)}\n")
    return results


if __name__ == "__main__":
    harness.save("sampling", run())
