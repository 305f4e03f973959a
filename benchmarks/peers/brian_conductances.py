"""Write the network and the spikes that tests/spiking/test_brian.py compares with.

Run it with a Python that has Brian 2. Two conventions are brought in line with pcdyn's: an Euler
step makes a linear leak exact, and the refractory time counts from the end of the spike's step.
"""

import json
from pathlib import Path

import brian2 as b2
import numpy as np
from brian2 import ms

FILE = Path(__file__).parents[2] / "tests" / "spiking" / "brian_conductances.json"
EQUATIONS = """
dv/dt = (-v / 20 + drive + g_e * (0 - v) + g_i * (-80 - v)) * 20 * leak : 1 (unless refractory)
dg_e/dt = -g_e * (1 - exp(-dt / (5 * ms))) / dt : 1
dg_i/dt = -g_i * (1 - exp(-dt / (10 * ms))) / dt : 1
leak = (1 - exp(-dt / (20 * ms))) / dt : Hz
drive : 1
"""

b2.prefs.codegen.target, b2.defaultclock.dt = "numpy", 0.1 * ms
rng = np.random.default_rng(0)
cells = b2.NeuronGroup(
    30, EQUATIONS, "euler", threshold="v >= -50", reset="v = -60", refractory=2.1 * ms
)
found = {"brian": b2.__version__}
cells.v = found["v_start"] = rng.uniform(-60, -50, 30).round(2)
cells.drive = found["drive"] = rng.uniform(-2.4, -1.6, 30).round(2)
spikes = b2.SpikeMonitor(cells)
network = b2.Network(cells, spikes)
for name, sources, count, most in ("e", (0, 24), 150, 0.01), ("i", (24, 30), 90, 0.06):
    edges = found[name] = {
        "sources": rng.integers(*sources, count),
        "targets": rng.integers(0, 30, count),
        "weight": rng.uniform(0, most, count).round(4),
        "delay": rng.integers(0, 50, count) / 10,
    }
    synapses = b2.Synapses(cells, cells, "w : 1", on_pre=f"g_{name} += w")
    synapses.connect(i=edges["sources"], j=edges["targets"])
    synapses.w, synapses.delay = edges["weight"], edges["delay"] * ms
    network.add(synapses)
network.run(400 * ms)
found |= {"steps": np.rint(spikes.t / ms * 10).astype(int), "neurons": spikes.i[:], "v": cells.v[:]}
FILE.write_text(json.dumps(found, default=np.ndarray.tolist, separators=",:") + "\n")
