import numpy as np
import pytest

import pcdyn as pc
from pcdyn.studies.protocols.field_conductance_protocol import matching_gain, with_conductances

STUDY = pc.studies.get("field-conductance")


def test_the_gain_matches_a_rising_or_a_falling_count_or_comes_as_near_as_it_can():
    assert matching_gain(lambda gain: 100 * gain, 300, 1) == pytest.approx(3, rel=0.02)
    assert matching_gain(lambda gain: 100 / gain, 300, -1) == pytest.approx(1 / 3, rel=0.02)
    assert matching_gain(lambda gain: gain, 300, 1) == pytest.approx(32, rel=0.02)


@pytest.mark.parametrize(
    ("ratios", "start"),
    [((2, 3), "Yes: "), ((0.5, 3), "Not reliably: "), ((0.5, 0.7), "No: ")],
)
def test_the_answer_follows_the_runs(ratios, start):
    run = {"simple_spikes": 10, "simple_spikes_without": 40, "current_power_ratio": 5}
    run |= {"reversal_ratios": [2, 0.5], "details": {"reversals": [-85, -65]}}
    answer = STUDY.answer([run | {"power_ratio": ratio} for ratio in ratios])
    assert answer.startswith(start)
    assert "25 %" in answer and "0.50 at −65 mV to 2.00 at −85 mV" in answer


@pytest.mark.slow
def test_at_minus_55_mv_each_conductance_gives_the_current_that_it_replaces():
    column = pc.column("izhikevich")
    converted = with_conductances(column, -80.0)
    for name, force in {"input_simple": 55, "simple_complex": 55, "top_down": -25}.items():
        assert converted.parts[name].reversal == force - 55
        currents = column.parts[name].sign * np.asarray(column.weights(name))
        np.testing.assert_allclose(force * np.asarray(converted.weights(name)), currents, rtol=1e-5)
    with pytest.raises(pc.InputError, match="below -55 mV"):
        with_conductances(column, -50.0)


@pytest.mark.slow
def test_conductances_bound_the_source_in_a_tiny_study():
    sizes = {"phase1": 40, "phase2": 40, "sequences": 8, "reversals": (-85.0, -75.0)}
    results = pc.studies.run(STUDY.with_settings(**sizes), [0])
    (run,) = results["field-conductance"]
    assert run["mismatch"] < 0.05
    assert run["input_spikes"] == run["input_spikes_without"] == run["current_input_spikes"]
    assert run["current_simple_source"] < run["current_simple_source_without"] < -5
    assert abs(run["simple_source"]) < 2
    assert run["reversal_ratios"][0] > run["reversal_ratios"][1] == run["power_ratio"]
    assert run["offset_ratios"][1] == pytest.approx(run["power_ratio"])
    assert len(results.figures()["field-conductance"].axes) == 4
