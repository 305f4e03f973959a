"""Conductances and a delay per synapse, against benchmarks/peers/brian_conductances.py."""

import json
from pathlib import Path

import numpy as np
import pytest

import pcdyn as pc


@pytest.mark.parametrize("engine", ["events", "masked"])
def test_every_spike_of_a_recurrent_network_is_brians(engine, x64):
    brian = json.loads(Path(__file__).with_name("brian_conductances.json").read_text())

    def projection(sources, targets, **options):
        edges = pc.Edges(sources, targets, repeats=True)
        kind = pc.Stepwise("conductance")
        return pc.Projection("cells", "cells", connectivity=edges, synapse=kind, **options)

    circuit = pc.Circuit(
        cells=pc.LIF(30, 20.0, -50.0, -60.0, None, None, v_start=brian["v_start"], refractory=2.0),
        e=projection(**brian["e"], reversal=0.0, tau=5.0),
        i=projection(**brian["i"], reversal=-80.0, tau=10.0),
    )
    drive = np.array(brian["drive"])
    run = pc.simulate(circuit, drive, until=400.0, dt=0.1, record="*.spike_times", engine=engine)
    times, neurons = run.spike_times("cells")
    # Brian stamps a spike with the start of its step.
    assert np.rint(times * 10 - 1).tolist() == brian["steps"]
    assert neurons.tolist() == brian["neurons"]
    np.testing.assert_allclose(run.state["cells.v"], brian["v"], rtol=1e-10)
