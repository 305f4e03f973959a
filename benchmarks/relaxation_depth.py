"""Force evaluations to cut the force to a thousandth, with and without mass, against depth.

The networks are tanh, 128 wide, with orthogonal weights. Both ends are clamped, and the start is
feedforward. The massless step is tuned on a fine grid for each network. The massive one gets no
tuning, and its count includes every evaluation. These are counts, so any machine gives the same.
"""

import jax
import numpy as np

import pcdyn as pc
from benchmarks import harness

WIDTH, SAMPLES, TOLERANCE = 128, 8, 1e-3
TARGETS = {
    "one-hot": lambda random: np.eye(WIDTH)[random.integers(WIDTH, size=SAMPLES)],
    "normal": lambda random: random.standard_normal((SAMPLES, WIDTH)),
}


def evaluations(model, bottom, top, **settings):
    relaxed = pc.relax(model, bottom, top, tolerance=TOLERANCE, throw=False, **settings)
    return float(np.where(relaxed.converged, relaxed.steps, np.inf).mean())


def measure(depth, target, seed):
    random = np.random.default_rng(seed)
    model = pc.dense_hierarchy([WIDTH] * (depth + 1), jax.nn.tanh, seed=seed)
    top, bottom = random.standard_normal((SAMPLES, WIDTH)), TARGETS[target](random)
    massless = model.massless()
    counts = []
    for dt in np.arange(0.46, 0.8, 0.005):
        counts.append(evaluations(massless, bottom, top, dt=dt, max_steps=1000))
        if counts[-1] > 1.5 * min(counts):
            break
    if np.argmin(counts) in (0, len(counts) - 1):
        raise RuntimeError("The best massless step lies at an edge of the grid. Widen it.")
    return min(counts), evaluations(model, bottom, top)


def run(quick=False):
    rows = []
    print(f"{'target':8} {'depth':>5} {'massless':>9} {'massive':>8} {'ratio':>6} {'least':>6}")
    for depth in [4] if quick else [4, 10, 30]:
        for target in TARGETS:
            counts = np.array([measure(depth, target, s) for s in ([0] if quick else [1, 2, 3])])
            massless, massive = counts.mean(axis=0)
            least = (counts[:, 0] / counts[:, 1]).min()
            rows.append(
                {"target": target, "depth": depth, "massless": massless, "massive": massive}
                | {"ratio": massless / massive, "least_ratio": least}
            )
            print("{:8} {:5} {:9.1f} {:8.1f} {:6.2f} {:6.2f}".format(*rows[-1].values()))
    return {"rows": rows}


if __name__ == "__main__":
    harness.save("relaxation_depth", run())
