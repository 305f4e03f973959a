"""A delayed chain against jitcdde and ddeint, in float64, and how its cost grows.

Each contender gives the states every ms for a second, at the loosest tolerance that is within
1e-6 of pcdyn's at 1e-13. So a peer that meets the error also confirms that reference.
"""

import json
import math
import subprocess
from functools import partial

import jax
import numpy as np
import pandas as pd

import pcdyn as pc
from benchmarks import harness

PEERS = "delays", ["jitcdde==1.8.3", "ddeint==0.3.0", "sympy", "setuptools"], "delay_solvers.py"
TAU, LEAK, DELAY, TARGET = 0.025, 0.2, 0.012, 1e-6
# ddeint's Python takes seconds for this many levels, and its time grows with them.
MAX_DDEINT_LEVELS = 8


def chain(levels, delay=DELAY):
    layer = pc.Massless(TAU, delay=delay, prior=pc.Gaussian(0.0, math.sqrt(LEAK / TAU)))
    return pc.Hierarchy(**{f"y{k}": layer for k in range(levels)})


def solve(model, ts, rtol=None):
    run = pc.simulate(model, 1.0, ts=ts, rtol=rtol, record="*.state")
    return [run[f"{name}.state"] for name in model.parts]


def against_peers(levels):
    ts = np.arange(1, 1001) / 1000
    ours = partial(solve, chain(levels), ts)
    cold, _, truth = harness.timed(partial(ours, 1e-13), 0)
    for rtol in np.logspace(-5, -13, 17).tolist():
        if (error := abs(np.subtract(ours(rtol), truth)).max()) <= TARGET:
            break
    warm = harness.timed(partial(ours, rtol), 100)[1]
    description = harness.CACHE / "delays.json"
    description.parent.mkdir(exist_ok=True)
    spec = {"levels": levels, "tau": TAU, "leak": LEAK, "delay": DELAY, "target": TARGET}
    spec |= {"ts": ts.tolist(), "truth": np.transpose(truth).tolist()}
    spec["peers"] = ["jitcdde", "ddeint"] if levels <= MAX_DDEINT_LEVELS else ["jitcdde"]
    description.write_text(json.dumps(spec))
    rows = {"pcdyn": {"error": error, "cold_s": cold, "warm_ms": 1e3 * warm}}
    try:
        peers = harness.run_peer(*PEERS, [description])
    except (subprocess.CalledProcessError, RuntimeError) as failure:
        print(f"Peers skipped: {failure}. They need pip's index, and jitcdde needs a C compiler.")
        return rows
    return rows | {name: peers[name] for name in spec["peers"]}


def growth():
    """The first and the warm call, with ten times the layers, the delay or the length."""
    cases = {
        "3 layers": (chain(3, DELAY / 10), 1),
        "ten times the layers": (chain(30, DELAY / 10), 1),
        "ten times the delay": (chain(3), 1),
        "ten times the length": (chain(3, DELAY / 10), 10),
    }
    rows = {}
    for name, (model, length) in cases.items():
        jax.clear_caches()
        cold, warm, _ = harness.timed(partial(solve, model, np.arange(1000 * length) / 1000))
        rows[name] = {"cold_s": cold, "warm_ms": 1e3 * warm}
    return rows


def run(quick: bool = False) -> dict:
    with jax.enable_x64():
        results = {f"{n} levels": against_peers(n) for n in ((1,) if quick else (1, 8, 80))}
        results |= {} if quick else {"growth": growth()}
    for title, rows in results.items():
        print(f"{title}\n{pd.DataFrame(rows).T.to_string(float_format='{:.3g}'.format)}\n")
    return results


if __name__ == "__main__":
    harness.save("delays", run())
