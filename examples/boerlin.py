"""Spikes that correct an error (Boerlin, Machens and Denève 2013, PLoS Comput Biol 9:e1003258).

Time is in ms, and potentials have no unit. The network integrates a command c, so that its readout
y follows x, where dx/dt = c. A spike of cell i adds its weight Γᵢ to y, which decays in 100 ms. The
cell fires only if that brings y closer to x, which makes its potential a prediction error:

    vᵢ ≈ Γᵢ (x − y),    with a threshold of (Γᵢ² + cost) / 2

Fast synapses tell all cells of each correction. Slow ones make up for the readout's decay. Half of
the cells are silenced midway, and the others fire twice as much. The potentials leak, so they
forget old errors, and y drifts from x by a few per cent. The numbers are this example's own.
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

SIZE = 400
GAMMA = 0.1
DECODER = np.repeat([GAMMA, -GAMMA], SIZE // 2)
TAU_READOUT = 100.0
TAU_MEMBRANE = 50.0
COST = 1e-4  # A cell that has just fired is held back by this, so the cells take turns.
NOISE = 1e-5
SILENCED_AT = 3000.0


class ErrorCell(pc.AbstractNeuron):
    def initial_flow(self):
        return {"v": 0.0}

    def time_constants(self):
        return {"v": TAU_MEMBRANE}

    def vector_field(self, flow, current):
        return {"v": current - flow["v"] / TAU_MEMBRANE}

    def diffusion(self, flow):
        return {"v": NOISE}

    def above_threshold(self, flow):
        return flow["v"] - (GAMMA**2 + COST) / 2

    def reset(self, flow):
        return {"v": flow["v"] - (GAMMA**2 + COST)}


def network():
    overlap = np.outer(DECODER, DECODER)
    # A cell's fast synapse onto itself is its reset.
    fast = np.diag(DECODER**2) - overlap
    return pc.Circuit(
        # If several fired at once, each would correct the same error.
        cells=ErrorCell(SIZE, spikes_per_step=1),
        readout=pc.LeakyIntegrator(1, tau=TAU_READOUT),
        fast=pc.Projection("cells", "cells", weight=fast, sign=None, synapse="jump"),
        slow=pc.Projection(
            "cells",
            "cells",
            weight=overlap / TAU_READOUT,
            sign=None,
            tau=TAU_READOUT,
            connectivity=pc.AllToAll(self_connections=True),
        ),
        decode=pc.Projection("cells", "readout", weight=DECODER[None, :], sign=None),
    )


def main(quick=False, seed=0):
    # The same command is given before and after the silencing.
    onsets = np.array([0, 200, 400, 1400, 1800, 2600, 2800])
    levels = np.array([0, 0.05, 0, -0.05, 0, 0.05, 0])
    onsets = np.concatenate([onsets, SILENCED_AT + onsets])
    levels = np.tile(levels, 2)
    command = pc.Sampled(onsets, np.outer(levels, DECODER))
    is_silenced = np.arange(SIZE) % (SIZE // 2) < SIZE // 4
    silence = pc.Step(on=SILENCED_AT, amplitude=-0.1 * is_silenced)

    record = ["readout.v", "cells.spike_times", "cells[199:200].v"]
    until = 2 * SILENCED_AT
    run = pc.simulate(network(), command + silence, until=until, dt=0.1, record=record, seed=seed)
    corners = np.append(onsets, until)
    x = np.interp(run.ts, corners, np.append(0, np.cumsum(levels * np.diff(corners))))
    y = run["readout.v"][:, 0]

    with pc.plot.styled():
        figure, (top, middle, bottom) = plt.subplots(3, figsize=(8, 6))
        top.plot(run.ts, x, color="lightgrey", linewidth=4, label="Signal x")
        top.plot(run.ts, y, linewidth=0.8, label="Readout y")
        top.set(xlim=(0, until), title="The readout follows the integral of the command")
        top.legend()
        pc.plot.raster(run, ax=middle)
        middle.set(xlim=(0, until), title=f"Half of the cells are silenced at {SILENCED_AT:.0f} ms")
        close = slice(2000, 2400)  # The first 40 ms of the command.
        bottom.plot(run.ts[close], GAMMA * (x - y)[close], "lightgrey", lw=4, label="Γ (x − y)")
        bottom.plot(run.ts[close], run["cells[199:200].v"][close], lw=0.8, label="Potential")
        bottom.set(xlabel="Time (ms)", title="A cell's potential is the error of the readout")
        bottom.legend(loc="upper left", bbox_to_anchor=(1, 1))
        figure.savefig("boerlin.png", dpi=120)
    return run, x


if __name__ == "__main__":
    main()
