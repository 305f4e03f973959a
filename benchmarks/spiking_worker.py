"""pcdyn's side of the spiking benchmarks. Each task has a fresh process, and prints JSON."""

import dataclasses
import json
import pickle
import resource
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np

import pcdyn as pc
from benchmarks import harness
from benchmarks.spiking_workloads import WORKLOADS, PairRule, column, describe, four_neurons

REPEATS = 3
SHARES = (0.01, 0.03, 0.1, 0.3, 1.0)


def workload(name, description=None):
    """Time one workload, and write its description for the peers if a file is named."""
    start = time.perf_counter()
    work = WORKLOADS[name]()
    setup = time.perf_counter() - start
    runs = []

    def simulate():
        runs.clear()  # So that the peak memory is that of one run.
        runs.append(jax.block_until_ready(work.simulate()))

    first, warm, _ = harness.timed(simulate, REPEATS)
    peak = harness.megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    counts = np.hstack([runs[0][f"{x}.spikes"].reshape(work.windows, -1) for x in work.populations])
    if description:
        Path(description).write_bytes(pickle.dumps(describe(work)))
    return {
        "setup_seconds": setup,
        "compile_seconds": first - warm,
        "step_us": 1e6 * warm / work.steps,
        "peak_mb": peak,
        "early": counts[0].tolist(),
        "spikes": float(counts.sum(dtype=float)),
        "moved": {
            x: float(np.abs(runs[0].state[f"{x}.weight"] - part.weight).mean())
            for x, part in work.projections.items()
            if part.active_rule
        },
    }


def engines():
    """µs a step for both engines, as a growing share of 512 cells fires in each step."""
    size, steps, rows = 512, 400, []
    rng = np.random.default_rng(0)
    for wiring, connectivity in {"dense": pc.AllToAll(), "sparse": pc.Random(80 / size)}.items():
        for learning in ({}, {"rule": PairRule(), "plasticity": 1e-6}):
            synapses = pc.Projection(
                "cells", "cells", weight=0.0, connectivity=connectivity, **learning
            )
            cells = pc.LIF(size, tau=1e6, v_threshold=1.0, v_reset=0.0, refractory_drop=None)
            circuit = pc.Circuit(cells=cells, synapses=synapses)
            circuit = pc.replace(circuit, {"cells.v_start": rng.random(size)})
            for share in SHARES:
                row = {"wiring": wiring, "stdp": bool(learning), "share": share}
                simulate = partial(pc.simulate, circuit, 1.001 * share, until=steps, dt=1.0)
                for engine in ("events", "masked"):
                    warm = harness.timed(partial(simulate, engine=engine), 2)[1]
                    row[f"{engine}_us"] = 1e6 * warm / steps
                rows.append(row)
    return {"rows": rows}


def gradients():
    """µs a step for a run, and for the derivative of its weights by one parameter."""
    plain = four_neurons(4)
    inhibition = dataclasses.replace(plain.circuit.parts["inhibition"], modulator="surprise")
    parts = plain.circuit.parts | {"surprise": pc.Surprise("lead"), "inhibition": inhibition}
    cases = {
        "surprise gain": (
            plain._replace(circuit=pc.Circuit(**parts)),
            "inhibition",
            "surprise.gain",
        ),
        "column-phase1": (column(8, phase=1), "simple_local", "simple_local.plasticity"),
    }
    rows = []
    for name, (work, projection, path) in cases.items():

        def loss(value, work=work, projection=projection, path=path):
            circuit = pc.replace(work.circuit, {path: value})
            return work._replace(circuit=circuit).simulate().state[f"{projection}.weight"].std()

        row, values = {"workload": name}, {}
        for kind, f in {"run": loss, "jacfwd": jax.jacfwd(loss), "grad": jax.grad(loss)}.items():
            first, warm, values[kind] = harness.timed(partial(jax.jit(f), 1.0), 2)
            row |= {f"{kind}_us": 1e6 * warm / work.steps, f"{kind}_compile_seconds": first - warm}
        np.testing.assert_allclose(values["grad"], values["jacfwd"], rtol=1e-2)
        rows.append(row)
    return {"rows": rows}


if __name__ == "__main__":
    task = {"workload": workload, "engines": engines, "gradients": gradients}[sys.argv[1]]
    print(json.dumps({"jax": jax.__version__} | task(*sys.argv[2:])))
