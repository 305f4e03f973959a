"""Brunel's (2000) sparse network, firing asynchronously. Mean-field theory gives 37.95 Hz."""

import pcdyn as pc


def network():
    def synapses(source, weight, wiring, delay=1.5):
        options = {"connectivity": wiring, "delay": delay, "synapse": "jump", "sign": None}
        return pc.Projection(source, "cells", weight=weight, **options)

    circuit = pc.Circuit(
        outside=pc.SpikeSource(12_500),
        cells=pc.IntegrateAndFire(12_500, v_rest=0, v_threshold=20, v_reset=10, refractory=2.0),
        drive=synapses("outside", 0.1, pc.OneToOne(), delay=0.0),
        excite=synapses("cells[:10000]", 0.1, pc.FixedInDegree(1000)),
        inhibit=synapses("cells[10000:]", -0.5, pc.FixedInDegree(250)),
    )
    return circuit, pc.Poisson(20_000.0, size=12_500)


def main(quick=False):
    until = 300.0 if quick else 1000.0
    run = pc.simulate(*network(), until=until, dt=0.1, record="cells.spike_times")
    rate = (run.spike_times("cells")[0] > 100).sum() / 12.5 / (until - 100)
    with pc.plot.styled():
        axes = pc.plot.raster(run, population="cells[:50]")
        axes.set(title=f"50 of 12,500 cells, which fire at {rate:.1f} Hz")
        axes.figure.savefig("brunel.png", dpi=120)
    return rate


if __name__ == "__main__":
    main()
