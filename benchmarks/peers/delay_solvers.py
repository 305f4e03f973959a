"""The delayed chain in jitcdde or ddeint. It reads a description, and prints JSON."""

import contextlib
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np


def slopes(y, now, spec):
    """`y(level, time)` gives a state, and level -1 is the input."""
    tau, leak, delay, last = spec["tau"], spec["leak"], spec["delay"], spec["levels"] - 1
    return [
        (y(k - 1, now - delay) - y(k, now - 2 * delay)) / tau
        + ((y(k + 1, now - delay) - y(k, now)) / tau if k < last else 0)
        - y(k, now) / leak
        for k in range(last + 1)
    ]


def with_jitcdde(spec, ts):
    import jitcdde

    def y(level, at):
        return 1 if level < 0 else jitcdde.y(level) if at == jitcdde.t else jitcdde.y(level, at)

    # With these helpers it looks each delay up once, and not once for each variable that has it.
    equation = jitcdde.jitcdde(
        slopes(y, jitcdde.t, spec), automatic_anchor_helpers=True, verbose=False
    )
    equation.compile_C(simplify=False)
    times = ts.tolist()  # Its loop in Python is slower with NumPy's scalars.

    def solve(tolerance):
        equation.purge_past()
        equation.constant_past(np.zeros(spec["levels"]))
        step = spec["delay"]
        equation.set_integration_parameters(tolerance, tolerance, step / 100, max_step=step)
        equation.adjust_diff(1e-8)
        return [equation.integrate(t) for t in times]

    return solve, np.logspace(-5, -13, 17)


def with_ddeint(spec, ts):
    from ddeint import ddeint

    def field(past, t):
        rows = {at: np.atleast_1d(past(at)) for at in (t - n * spec["delay"] for n in range(3))}
        return slopes(lambda level, at: 1 if level < 0 else rows[at][level], t, spec)

    def solve(refinement):
        grid = np.linspace(0, ts[-1], refinement * len(ts) + 1)
        rest = np.zeros(spec["levels"]) if spec["levels"] > 1 else 0.0  # As ddeint needs.
        return ddeint(field, lambda t: rest, grid)[refinement::refinement]

    return solve, [1, 4]


def measure(peer, spec):
    """The loosest setting that meets the target, or else the finest."""
    ts, truth, start = np.array(spec["ts"]), np.array(spec["truth"]), time.perf_counter()
    solve, settings = peer(spec, ts)
    setup = time.perf_counter() - start
    for setting in settings:
        if (error := abs(np.reshape(solve(setting), truth.shape) - truth).max()) <= spec["target"]:
            break
    seconds = []
    for _ in range(100 if error <= spec["target"] else 1):
        start = time.perf_counter()
        solve(setting)
        seconds.append(time.perf_counter() - start)
    return {"error": error, "cold_s": setup + seconds[0], "warm_ms": 1e3 * min(seconds)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    spec = json.loads(Path(sys.argv[1]).read_text())
    peers = {"jitcdde": with_jitcdde, "ddeint": with_ddeint}
    # jitcdde compiles with setuptools, which would try to package the folder that it runs in.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print(json.dumps({name: measure(peers[name], spec) for name in spec["peers"]}))
