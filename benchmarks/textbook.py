"""The textbook networks of examples/ against Brian 2 in C++ standalone mode, and against NEST.

    python -m benchmarks.textbook [NETWORK ...]

Times are seconds for each simulated second, once built. A peer's time counts only if its cells
fire at pcdyn's rate. Each simulator draws its own wiring, and Brian has its better thread count.
"""

import json
import sys
import time
from functools import partial

import numpy as np
import pandas as pd

import pcdyn as pc
from benchmarks import harness, spiking
from examples import (
    brunel,
    coba,
    cobahh,
    gap_junctions,
    izhikevich_reward,
    microcircuit,
    vogels,
    wang,
)

BRIAN = *spiking.BRIAN[:2], "brian_textbook.py"
NEST = "nest", ["nest-simulator==3.10.0"], "nest_textbook.py"
TOLERANCE = 0.2  # COBA's rate varies about this much with its wiring.


def up_to_five_ms(count):
    return np.random.default_rng(count).integers(50, size=count) / 10


# What builds each network, and for how many ms it runs.
NETWORKS = {
    "coba": (coba.network, 2000.0),
    "cobahh": (cobahh.network, 500.0),
    "vogels": (vogels.network, 8000.0),
    "coba-delays": (partial(coba.network, 40_000, up_to_five_ms), 500.0),
    "brunel": (brunel.network, 500.0),
    "microcircuit": (microcircuit.network, 1500.0),
    "wang": (wang.network, 4000.0),
    "reward": (izhikevich_reward.network, 30_000.0),
    "gaps": (partial(gap_junctions.network, 10_000), 1000.0),
}
STEPS = {"reward": 1.0}  # In ms. The others take 0.1.


def ours(name):
    """pcdyn's figures."""
    (build, until), start = NETWORKS[name], time.perf_counter()
    circuit, inputs = build()
    built = time.perf_counter() - start
    cells = {k: x.size for k, x in circuit.parts.items() if isinstance(x, pc.AbstractNeuron)}
    simulate = partial(pc.simulate, circuit, inputs, until=until, dt=STEPS.get(name, 0.1))
    repeats = 1 if name == "microcircuit" else 3
    first, plain, _ = harness.timed(simulate, repeats)
    listing = partial(simulate, record=[f"{x}.spike_times" for x in cells])
    _, listed, run = harness.timed(listing, repeats)
    times = {x: run.spike_times(x)[0] for x in cells}
    return {
        "seconds": plain * 1000 / until,
        "rate_hz": sum(map(len, times.values())) * 1000 / sum(cells.values()) / until,
        "recording_costs": listed / plain - 1,
        "build_seconds": built,
        "compile_seconds": first - plain,
        "synapses": sum(x.weight.size for x in circuit.parts.values() if hasattr(x, "weight")),
        "late_rates_hz": [(times[x] > until / 3).sum() * 1500 / until / cells[x] for x in cells],
    }


def brian(name, threads):
    until, folder = NETWORKS[name][1], spiking.FOLDER / f"textbook-{name}-{threads}"
    seconds, peak, read = spiking.brian_program(
        BRIAN, [name, until, folder, threads], folder, until
    )
    rate = read("spikes").mean(dtype=float) * 1000 / until
    return {"seconds": seconds * 1000 / until, "rate_hz": rate, "peak_mb": peak, "threads": threads}


def nest(name):
    if name != "microcircuit":
        return harness.run_peer(*NEST, [name, NETWORKS[name][1]])
    names = "sizes", "currents", "v_mean", "v_sd", "weights", "delays"
    tables = {x: np.asarray(getattr(microcircuit, x.upper())).tolist() for x in names}
    tables["synapses"] = microcircuit.SYNAPSES.round().astype(int).tolist()
    return harness.run_peer(*NEST, [name, 400.0, json.dumps(tables)])


def compare(name):
    rows = {"pcdyn": harness.run_process([sys.executable, "-m", __spec__.name, "--ours", name])}
    if name != "microcircuit":
        rows["Brian 2"] = min((brian(name, n) for n in (1, 2)), key=lambda row: row["seconds"])
    if name in ("brunel", "microcircuit"):
        rows["NEST"] = nest(name)
    for row in rows.values():
        row["time_over_pcdyn"] = row["seconds"] / rows["pcdyn"]["seconds"]
    table = pd.DataFrame.from_dict(rows, orient="index")
    spiking.show(name, table.drop(columns=["process_seconds", "late_rates_hz"]))
    if (abs(table["rate_hz"] / rows["pcdyn"]["rate_hz"] - 1) > TOLERANCE).any():
        raise RuntimeError("The simulators' rates differ, so their times do not compare.")
    return rows


def run(quick: bool = False, names=()) -> dict:
    names = names or (["coba"] if quick else NETWORKS)
    return {
        "networks": harness.saved("textbook").get("networks", {}) | {x: compare(x) for x in names}
    }


if __name__ == "__main__":
    if sys.argv[1:2] == ["--ours"]:
        print(json.dumps(ours(sys.argv[2])))
    else:
        harness.save("textbook", run(names=sys.argv[1:]))
