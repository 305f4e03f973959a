import numpy as np
import pytest

import pcdyn as pc


def pair(source, cell):
    """Two cells that hear one input, and inhibit each other."""
    return pc.Circuit(
        input=source,
        cell=cell,
        drive=pc.Projection("input", "cell", weight=15.0, rule=pc.PCL(7.0, 20.0, 0.1)),
        top_down=pc.Projection("cell", "cell", sign=-1, weight=1.0, rule=pc.PCL(7.0, 9.0, 0.1)),
    )


def weights(circuit):
    return [float(pc.parameters(circuit)[f"{name}.weight"][0]) for name in ("drive", "top_down")]


def test_each_phase_teaches_its_own_projections_from_its_own_events():
    circuit = pair(pc.SpikeSource(1), pc.LIF(2))
    # An event fires both cells at once: P = 1 and D = 0, so w gains a tenth of its way to w_max.
    once, twice, late = pc.Events([3.0]), pc.Events([3.0, 103.0]), pc.Events([3.0, 60.0])
    trained = pc.train_column(circuit, twice, once, reset_every=100.0)
    assert weights(trained) == pytest.approx([15 + 0.5 + 0.45, 1])
    # Each hears the other's spike after its own, which the rule counts at its second spike.
    potentiation, depression = np.exp(-(57 - 0.5) / 7), np.exp(-0.5 / 7)
    learned = 1 + 0.1 * (8 * potentiation - depression)
    trained = pc.train_column(circuit, once, late, reset_every=100.0)
    assert weights(trained) == pytest.approx([15.5, learned], rel=1e-5)
    assert "frozen" not in repr(trained)

    only_second = pc.train_column(circuit.freeze("drive"), late, reset_every=100.0)
    assert weights(only_second) == pytest.approx([15, learned], rel=1e-5)
    cut_short = pc.train_column(circuit, twice, late, duration=(100.0, 50.0), reset_every=100.0)
    assert weights(cut_short) == pytest.approx([15.5, 1])


@pytest.mark.slow
def test_events_reach_izhikevich_relays_as_calibrated_pulses():
    circuit, events = pair(pc.Izhikevich(1), pc.Izhikevich(2)), pc.Events(np.arange(5, 400, 40))
    pulses = pc.Pulses(events, 1.0, 28.665)
    expected = weights(pc.train_column(circuit, pulses, duration=400.0))
    assert expected[0] != 15
    assert weights(pc.train_column(circuit, events, duration=400.0)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"second": pc.Events([], size=1)}, "no events"),
        ({"second": pc.Events([1.0], 3)}, "4 channels"),
        ({"second": pc.Poisson(5.0)}, "Give duration"),
        ({"duration": (1.0, 2.0, 3.0)}, "one for each phase"),
        ({"reset_every": 0.7}, "whole number of steps"),
        ({"dt": 0}, "above 0"),
        ({"events": iter([])}, "uses up a generator"),
        ({"events": [], "duration": 5.0}, "its own duration"),
        ({"events": iter([pc.Events([3.0])]), "second": []}, "as Presentation"),
        ({"column": pair(pc.SpikeSource(1), pc.LIF(2)).freeze()}, "Nothing in this column"),
    ],
)
def test_training_that_cannot_work_is_refused(options, message):
    usual = {"column": pair(pc.SpikeSource(1), pc.LIF(2)), "events": pc.Events([3.0])}
    with pytest.raises(pc.InputError, match=message):
        pc.train_column(**usual | options)


def test_presentations_go_on_or_start_at_rest_and_can_be_resumed():
    circuit = pair(pc.SpikeSource(1), pc.LIF(2))
    first = [pc.Presentation(pc.Events([3.0]), 50.0)] * 2
    second = [
        pc.Presentation(pc.Events([3.0]), 50.0),
        pc.Presentation(pc.Events([60.0]), 50.0, continues=True),
    ]
    seen = []
    trained = pc.train_column(
        circuit, iter(first), iter(second), on_presented=lambda *reached: seen.append(reached)
    )
    # As above: the spikes at 3 and 60 ms pair only if the second piece continues the first.
    learned = 1 + 0.1 * (8 * np.exp(-(57 - 0.5) / 7) - np.exp(-0.5 / 7))
    assert weights(trained) == pytest.approx([15.95, learned], rel=1e-5)
    assert [weights(column)[0] for column, _ in seen] == pytest.approx([15.5, 15.95, 15.95, 15.95])

    column, state = seen[2]
    assert weights(pc.train_column(column, [], second[1:], state=state)) == weights(trained)
