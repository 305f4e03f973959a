import numpy as np
import pytest

import pcdyn as pc
from pcdyn.studies.protocols.mismatch_protocol import Gate, Mismatch, MismatchProtocol, Phase

SMALL = {"cells": 20, "rate": 0.05, "training": 40_000.0, "phase": 30_000.0}


def test_each_group_copies_its_share_of_its_own_leader_until_the_reversal():
    phases = Phase(20_000.0, is_reversed=False), Phase(20_000.0, is_reversed=True)
    inputs = MismatchProtocol(cells=5).inputs([0], 100.0, *phases)

    def copied(name, after):
        lead, own = inputs["lead"], inputs[f"{name}_events"]
        times, own_times = (np.asarray(x.times(), float) for x in (lead, own))
        gaps = abs(own_times[:, None] - 1 - np.nan_to_num(times))
        is_copy = ((gaps < 0.01) & np.equal.outer(own.channels, lead.channels)).any(1)
        return is_copy[np.isfinite(own_times) & ((own_times > 20_100) == after)].mean()

    shares = [[copied(x, after) for x in ("first", "second", "third")] for after in (False, True)]
    np.testing.assert_allclose(shares, [[0.9, 0.5, 0.1], [0.1, 0.5, 0.9]], atol=0.04)


@pytest.mark.slow
def test_the_controls_keep_the_gates_mean_and_tuning_lowers_the_error():
    experiment = Mismatch(MismatchProtocol(**SMALL), 0)
    gated, after = experiment.gated(Gate(0.2, 1.0)), slice(experiment.reversal, None)
    shuffled = experiment.shuffled(gated).multiplier[after]
    np.testing.assert_allclose(np.sort(shuffled, 0), np.sort(gated.multiplier[after], 0), 1e-6)
    assert abs(np.corrcoef(shuffled[:, 0], gated.multiplier[after, 0])[0, 1]) < 0.6
    (_, first), *_, (_, last) = experiment.tune(Gate(0.2, 1.0), steps=4)
    assert last < first


@pytest.mark.slow
def test_an_error_gate_relearns_sooner_than_its_controls():
    study = pc.studies.get("mismatch").with_settings(**SMALL)
    run = study.run(0, **study.settings)
    assert run["t_gated"] < min(run["t_fixed"], run["t_matched"], run["t_shuffled"])
    assert study.answer([run]).startswith("Yes")
    assert len(study.figure([run]).axes) == 3
