"""The built-in studies, on short protocols, against what was published or computed apart."""

import numpy as np
import pytest

import pcdyn as pc
from pcdyn.studies.protocols import column_protocol
from pcdyn.studies.protocols.circuit_protocol import CircuitProtocol
from pcdyn.studies.protocols.oriented import oriented_kernels
from pcdyn.studies.protocols.relearning import stays_positive_from
from pcdyn.studies.protocols.rounding import PerSynapsePCL

SHORT = {"phase1": 40, "phase2": 40, "repeats": 10}


def run_once(*names, **changes):
    studies = [pc.studies.get(name).with_settings(**changes) for name in names]
    results = pc.studies.run(studies, [0])
    figures, summary = results.figures(), results.to_dict()
    assert set(figures) == set(names)
    for ax in (ax for figure in figures.values() for ax in figure.axes):
        assert ax.get_ylabel() and all(image.colorbar for image in ax.images)
    assert all(any(map(str.isdigit, study["answer"])) for study in summary["studies"])
    assert all(claim.numbers for study in studies for claim in study.criteria)
    verdicts = {c["name"]: c["passed"] for c in summary["criteria"]}
    return *(results[name][0] for name in names), verdicts


@pytest.mark.parametrize(
    ("name", "suppression"),
    [("circuit-lif", [0.69, 0.48, 0.32]), ("circuit-izhikevich", [0.39, 0.18, 0.10])],
)
def test_four_neurons_reach_the_published_suppression(name, suppression):
    run, verdicts = run_once(name, epochs=1)
    np.testing.assert_allclose(run["suppression"], suppression, atol=0.06)
    assert verdicts["C1"]


def test_the_outgoing_total_is_in_the_units_of_the_weights():
    circuit = CircuitProtocol("izhikevich", weight=10.0, outgoing_total=30.0).circuit()
    values = pc.parameters(circuit)
    assert values["inhibition.outgoing_total"] == pytest.approx(30 * 25.72 / 5.3, rel=1e-3)
    np.testing.assert_allclose(values["inhibition.weight"], 10 * 25.72 / 5.3, rtol=1e-3)


def test_without_gain_the_three_ways_of_relearning_are_one():
    plain, verdicts = run_once("surprise", epochs=1, gain=0.0)
    assert plain["t_fixed"] == plain["t_gated"] == plain["t_matched"] >= 10
    assert plain["details"]["fixed"][0] < plain["details"]["fixed"][-500:].mean()
    assert verdicts == {"T1": False, "T2": False}
    gated, _ = run_once("surprise", epochs=1)
    assert gated["t_fixed"] == plain["t_fixed"]
    assert not np.allclose(gated["details"]["gated"], gated["details"]["fixed"])


def test_the_reversal_is_the_last_crossing_of_the_trailing_mean():
    means = np.array([1, 3, -1, 1, 2.5])
    assert stays_positive_from(np.arange(5), means) == 3
    assert stays_positive_from(np.arange(3), means[:3]) is None
    assert stays_positive_from(np.arange(2), means[:2]) == 0


@pytest.mark.slow
def test_the_lif_column_matches_its_control_and_the_oriented_one_the_published_osi():
    run, verdicts = run_once("column-lif", **SHORT)
    assert verdicts == {"A1": False, "A2": True, "A3": True}
    assert run["spikes_random"] == pytest.approx(run["spikes"], rel=0.02)
    oriented, _ = run_once("oriented-control")
    assert oriented["osi"] == pytest.approx(0.267, abs=0.02)
    assert oriented["decoding"] > 0.97


def test_oriented_kernels_have_opposite_lobes_a_pixel_from_the_centre():
    horizontal, swapped = oriented_kernels(1.0, 0.5)[:2]
    np.testing.assert_allclose(horizontal[3:6, 0, 0], [np.exp(-2), 1, np.exp(-2)])
    np.testing.assert_allclose(horizontal[2, :, 1], 1)
    np.testing.assert_allclose(swapped, horizontal[::-1])


@pytest.mark.slow
def test_three_studies_share_one_trained_izhikevich_column(monkeypatch):
    trainings = []
    train = column_protocol.ColumnExperiment.train

    def counted(self, column):
        trainings.append(column.parts["top_down"])
        return train(self, column)

    monkeypatch.setattr(column_protocol.ColumnExperiment, "train", counted)
    column, field, rounding, verdicts = run_once("column-izhikevich", "field", "rounding", **SHORT)
    base, nudged, other = trainings
    ulps = np.asarray(nudged.weight).view("int32") - np.asarray(base.weight).view("int32")
    assert (set(ulps), type(other.rule)) == ({1}, PerSynapsePCL)
    assert column["spikes_without"] == pytest.approx(35_485 / 2, rel=0.03)
    assert column["kept"] == pytest.approx(0.29, abs=0.04)
    assert [verdicts[name] for name in ("A1", "A2", "A3", "F1", "F2")] == [False] + [True] * 4
    assert field["simple_source"] < field["simple_source_without"] < 0
    assert max(rounding["nudge_difference"], rounding["form_difference"]) < 0.2


def test_the_per_synapse_form_learns_what_the_per_neuron_form_does(x64):
    def learned(rule):
        circuit = pc.Circuit(
            source=pc.SpikeSource(5),
            cell=pc.LIF(2),
            drive=pc.Projection("source", "cell", weight=4.0, rule=rule(7.0, 9.0, 0.02)),
        )
        events = pc.Events.poisson(150.0, 5, 1000.0)
        return pc.simulate(circuit, events, until=1000.0, dt=0.5).state["drive.weight"]

    weights = np.asarray(learned(pc.PCL))
    assert np.abs(weights - 4).min() > 0.1
    np.testing.assert_allclose(learned(PerSynapsePCL), weights, rtol=1e-10)
