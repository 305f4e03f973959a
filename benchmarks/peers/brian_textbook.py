"""Build a textbook network as a Brian 2 C++ standalone program, in float32 and without units.

    python brian_textbook.py NETWORK DURATION FOLDER THREADS

Only spikes are counted, with no monitor. A weight or a delay that all synapses share is a constant.
"""

import sys

import brian2 as b2
import numpy as np
from brian2 import ms
from brian_network import built, configure

CONDUCTANCES = """
dge/dt = -ge / (5 * ms) : 1
dgi/dt = -gi / (10 * ms) : 1
spikes : 1
"""
DRIVEN = (
    "dv/dt = (10 * (-60 - v) - ge * v + gi * (-80 - v) + 200) / (200 * ms) : 1 (unless refractory)"
)
HODGKIN_HUXLEY = """
dv/dt = (10 * (-60 - v) - ge * v + gi * (-80 - v) + ionic) / (200 * ms) : 1
ionic = -20000 * m * m * m * h * (v - 50) - 6000 * n * n * n * n * (v + 90) : 1
dm/dt = (1.28 / exprel((13 - u) / 4) * (1 - m) - 1.4 / exprel((u - 40) / 5) * m) / ms : 1
dh/dt = (0.128 * exp((17 - u) / 18) * (1 - h) - 4 / (1 + exp((40 - u) / 5)) * h) / ms : 1
dn/dt = (0.16 / exprel((15 - u) / 5) * (1 - n) - 0.5 * exp((10 - u) / 40) * n) / ms : 1
u = v + 63 : 1
"""


def joined(source, target, on_pre, p, **options):
    synapses = b2.Synapses(source, target, on_pre=on_pre, **options)
    synapses.connect(p=p)
    return synapses


def driven_cells(size, more="", reset=""):
    cells = b2.NeuronGroup(
        size,
        DRIVEN + CONDUCTANCES + more,
        threshold="v >= -50",
        reset="v = -60; spikes += 1" + reset,
        refractory=5.1 * ms,  # Brian counts the step of the spike.
        method="euler",
    )
    cells.v = -60
    return cells


def randomly_wired(cells):
    split, p = len(cells) * 4 // 5, 80 / len(cells)
    excite = joined(cells[:split], cells, "ge += 6", p)
    return cells, excite, joined(cells[split:], cells, "gi += 67", p)


def coba(size=4000):
    cells = driven_cells(size)
    cells.v = "-60 + 10 * rand()"
    return randomly_wired(cells)


def coba_delays():
    cells, *synapses = coba(40_000)
    for each in synapses:
        each.delay = "floor(50 * rand()) * 0.1 * ms"
    return cells, *synapses


def cobahh():
    options = {"threshold": "v >= -20", "reset": "spikes += 1", "refractory": 3.1 * ms}
    equations = HODGKIN_HUXLEY + CONDUCTANCES
    cells = b2.NeuronGroup(4000, equations, method="exponential_euler", **options)
    cells.v = "-65 + 5 * randn()"
    return randomly_wired(cells)


def vogels():
    cells = driven_cells(10_000, "dtrace/dt = -trace / (20 * ms) : 1", "; trace += 1")
    excitatory, inhibitory = cells[:8000], cells[8000:]
    on_pre = "gi += w; w = clip(w + 0.01 * (trace_post - 0.12), 0, 100)"
    on_post = "w = clip(w + 0.01 * trace_pre, 0, 100)"
    return (
        cells,
        joined(excitatory, cells, "ge += 0.3", 0.02),
        joined(inhibitory, inhibitory, "gi += 3", 0.02),
        joined(inhibitory, excitatory, on_pre, 0.02, on_post=on_post, model="w : 1"),
    )


def brunel():
    equations = "dv/dt = -v / (20 * ms) : 1 (unless refractory)\nspikes : 1"
    options = {"threshold": "v >= 20", "reset": "v = 10; spikes += 1", "refractory": 2.1 * ms}
    cells = b2.NeuronGroup(12_500, equations, method="exact", **options)
    parts, rng = (
        [cells, b2.PoissonInput(cells, "v", 1000, 20 * b2.Hz, 0.1)],
        np.random.default_rng(0),
    )
    for group, n, weight in ((cells[:10_000], 1000, 0.1), (cells[10_000:], 250, -0.5)):
        sources = np.ravel([rng.choice(len(group), n, replace=False) for _ in range(12_500)])
        order = sources.argsort(kind="stable")
        parts.append(b2.Synapses(group, cells, on_pre=f"v += {weight}", delay=1.5 * ms))
        parts[-1].connect(i=sources[order], j=order // n)
    return parts


if __name__ == "__main__":
    name, duration, folder, threads = sys.argv[1:]
    configure(threads)
    b2.prefs.codegen.cpp.extra_compile_args_gcc.append("-fsingle-precision-constant")
    b2.seed(0)
    parts = globals()[name.replace("-", "_")]()
    b2.Network(*parts).run(float(duration) * ms)
    built(folder, {"spikes": parts[0].variables["spikes"]})
