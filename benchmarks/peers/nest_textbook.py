"""Time a textbook network in NEST, on all cores. Building and the first steps are left out.

python nest_textbook.py NETWORK DURATION [TABLES]
"""

import json
import os
import sys
import time

import nest
import numpy as np

FIRST = 50.0


def brunel():
    cell = {"C_m": 1.0, "tau_m": 20.0, "t_ref": 2.0, "V_reset": 10.0, "V_th": 20.0}
    cells = nest.Create("iaf_psc_delta", 12_500, cell | {"E_L": 0.0, "V_m": 0.0})
    outside = nest.Create("poisson_generator", params={"rate": 20_000.0})
    nest.Connect(outside, cells, syn_spec={"weight": 0.1, "delay": 1.5})
    for group, n, weight in ((cells[:10_000], 1000, 0.1), (cells[10_000:], 250, -0.5)):
        synapse = {"synapse_model": "static_synapse_hpc", "weight": weight, "delay": 1.5}
        nest.Connect(group, cells, {"rule": "fixed_indegree", "indegree": n}, synapse)
    return len(cells)


def microcircuit(tables):
    t, normal = json.loads(tables), nest.random.normal
    cell = {"C_m": 250.0, "tau_m": 10.0, "t_ref": 2.0, "E_L": -65.0, "V_reset": -65.0}
    cell |= {"V_th": -50.0, "tau_syn_ex": 0.5, "tau_syn_in": 0.5}
    groups = [
        nest.Create("iaf_psc_exp", size, cell | {"I_e": current, "V_m": normal(mean, sd)})
        for size, current, mean, sd in zip(
            t["sizes"], t["currents"], t["v_mean"], t["v_sd"], strict=True
        )
    ]
    # NEST holds at most 2²⁷ synapses of one model on a thread.
    nest.CopyModel("static_synapse_hpc", "inhibitory")
    for to, of in np.argwhere(t["synapses"]):
        weight, delay = t["weights"][to][of], t["delays"][of]
        model = "static_synapse_hpc" if weight > 0 else "inhibitory"
        synapse = {"synapse_model": model, "weight": weight * normal(1.0, 0.1)}
        synapse["delay"] = nest.math.max(normal(delay, delay / 2), 0.1)
        rule = {"rule": "fixed_total_number", "N": t["synapses"][to][of]}
        nest.Connect(groups[of], groups[to], rule, synapse)
    return sum(t["sizes"])


if __name__ == "__main__":
    name, duration, *tables = sys.argv[1:]
    nest.verbosity = nest.VerbosityLevel.ERROR
    nest.set(resolution=0.1, local_num_threads=os.cpu_count())
    size = globals()[name](*tables)
    nest.Prepare()
    nest.Run(FIRST)
    spikes, start = nest.local_spike_counter, time.perf_counter()
    nest.Run(float(duration) - FIRST)
    seconds = (time.perf_counter() - start) * 1000 / (float(duration) - FIRST)
    rate = (spikes + nest.local_spike_counter) * 1000 / size / float(duration)
    print(json.dumps({"seconds": seconds, "rate_hz": rate, "threads": os.cpu_count()}))
