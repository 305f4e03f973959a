import pytest

import pcdyn as pc


def test_a_run_of_spike_times_is_a_table_of_spikes():
    circuit = pc.Circuit(input=pc.SpikeSource(2), cells=pc.LIF(1))
    events = pc.Events([1.0, 3.0], [1, 0])
    run = pc.simulate(circuit, events, until=5.0, dt=1.0, record="*.spike_times")
    assert run.to_pandas().reset_index().values.tolist() == [[2, "input", 1], [4, "input", 0]]
    assert "cells.v" in run.state and "cells.w" not in run.state
    with pytest.raises(TypeError):
        list(run)
