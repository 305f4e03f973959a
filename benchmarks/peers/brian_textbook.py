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


def wang():
    """The NMDA gates are summed by pool, as in Brian's own example, and not synapse by synapse."""
    equations = """
    dv/dt = ((leak + gaba) * (-70 - v) - excitation * v) * per_pf / ms : 1 (unless refractory)
    excitation = ampa + nmda / (1 + exp(-0.062 * v) / 3.57) : 1
    dampa/dt = -ampa / (2 * ms) : 1
    dgaba/dt = -gaba / (5 * ms) : 1
    ds/dt = -s / (100 * ms) + 0.5 * x * (1 - s) / ms : 1
    dx/dt = -x / (2 * ms) : 1
    nmda : 1
    spikes : 1
    leak : 1 (constant)
    per_pf : 1 (constant)
    dead_time : second (constant)
    """
    options = {"threshold": "v >= -50", "reset": "v = -55; spikes += 1", "refractory": "dead_time"}
    cells = b2.NeuronGroup(2000, equations, method="euler", **options)
    pool = np.repeat([0, 1, 2, 3], [240, 240, 1120, 400])
    is_excitatory = pool < 3
    cells.v = -52
    cells.leak = np.where(is_excitatory, 25, 20)
    cells.per_pf = np.where(is_excitatory, 1 / 500, 1 / 200)
    cells.dead_time = np.where(is_excitatory, 2.1, 1.1) * ms
    excitatory, inhibitory = cells[:1600], cells[1600:]

    def all_to_all(source, weights, model="", **options):
        synapses = b2.Synapses(source, cells, model + "w : 1 (constant)", **options)
        synapses.connect()
        synapses.w = weights.ravel()
        return synapses

    weak = 1 - 0.15 * 0.7 / 0.85
    relative = np.array([[1.7, weak, 1, 1], [weak, 1.7, 1, 1], [weak, weak, 1, 1]])[:, pool]
    late = {"delay": 0.5 * ms}
    ampa = relative[pool[:1600]] * np.where(is_excitatory, 0.05, 0.04)
    gaba = np.tile(np.where(is_excitatory, 1.3, 1.0), (400, 1))
    release = b2.Synapses(excitatory, excitatory, on_pre="x_post += 1", **late)
    release.connect(j="i")
    pools = b2.NeuronGroup(3, "total : 1")
    gather = b2.Synapses(excitatory, pools, "total_post = s_pre : 1 (summed)")
    gather.connect(i=np.arange(1600), j=pool[:1600])
    nmda = relative * np.where(is_excitatory, 0.165, 0.13)

    rates = "int(t >= 1000 * ms and t < 3000 * ms) * (40 + 5.12 * (1 - 2 * int(i >= 240))) * Hz"
    stimulus = b2.PoissonGroup(480, rates)
    stimulate = b2.Synapses(stimulus, cells[:480], on_pre="ampa += 2.1")
    stimulate.connect(j="i")
    return (
        cells,
        all_to_all(excitatory, ampa, on_pre="ampa_post += w", **late),
        all_to_all(inhibitory, gaba, on_pre="gaba_post += w", **late),
        release,
        pools,
        gather,
        all_to_all(pools, nmda, "nmda_post = w * total_pre : 1 (summed)\n"),
        b2.PoissonInput(excitatory, "ampa", 1000, 2.4 * b2.Hz, 2.1),
        b2.PoissonInput(inhibitory, "ampa", 1000, 2.4 * b2.Hz, 1.62),
        stimulus,
        stimulate,
    )


def izhikevich_cells(size, current, noise, more=""):
    equations = f"""
    dv/dt = (0.04 * v * v + 5 * v + 140 - u + {current}) / ms + {noise} * xi / sqrt(ms) : 1
    du/dt = a * (0.2 * v - u) / ms : 1
    a : 1 (constant)
    d : 1 (constant)
    spikes : 1
    """
    options = {"threshold": "v >= 30", "reset": "v = -65; u += d; spikes += 1"}
    cells = b2.NeuronGroup(size, equations + more, method="euler", **options)
    cells.v, cells.u, cells.a, cells.d = -65, -13, 0.02, 8
    return cells


def reward():
    """It has only the tonic dopamine, and so is spared the critic's work."""
    b2.defaultclock.dt = 1 * ms
    traces = "dtrace/dt = -trace / (20.5 * ms) : 1"  # Euler's step then decays as 20 ms do.
    cells = izhikevich_cells(1000, 0, 3.4, traces)
    cells.event_codes["spike"] += "; trace = 1"
    cells.a[800:], cells.d[800:] = 0.1, 2
    excite = b2.Synapses(
        cells[:800],
        cells,
        "w : 1\nc : 1\ndopamine : 1 (shared)",
        on_pre="v_post += w; c -= 1.5 * trace_post",
        on_post="c += trace_pre",
    )
    excite.connect(j="k for k in sample(1000, size=100)")
    excite.w, excite.dopamine = 1, 0.002
    excite.run_regularly("w = clip(w + 0.01 * c * dopamine, 0, 4); c *= 0.9990005")
    inhibit = b2.Synapses(cells[800:], cells[:800], on_pre="v_post -= 1")
    inhibit.connect(j="k for k in sample(800, size=100)")
    return cells, excite, inhibit


def gaps():
    cells = izhikevich_cells(10_000, "5 + gap", 2, "gap : 1")
    ends = np.random.default_rng(0).integers(10_000, size=(2, 50_000))
    sources, targets = np.r_[ends[0], ends[1]], np.r_[ends[1], ends[0]]
    order = np.lexsort((targets, sources))
    junctions = b2.Synapses(cells, cells, "gap_post = 0.05 * (v_pre - v_post) : 1 (summed)")
    junctions.connect(i=sources[order], j=targets[order])
    return cells, junctions


if __name__ == "__main__":
    name, duration, folder, threads = sys.argv[1:]
    configure(threads)
    b2.prefs.codegen.cpp.extra_compile_args_gcc.append("-fsingle-precision-constant")
    b2.seed(0)
    parts = globals()[name.replace("-", "_")]()
    b2.Network(*parts).run(float(duration) * ms)
    built(folder, {"spikes": parts[0].variables["spikes"]})
