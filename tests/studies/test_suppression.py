import numpy as np
import pytest

import pcdyn as pc
from pcdyn.studies.protocols import suppression_protocol

STUDY = pc.studies.get("suppression")


def test_the_three_measures_are_the_papers():
    surrounded, near, overlaid = np.ones((3, 8))
    parallel, orthogonal = (
        list(suppression_protocol.ANGLE_DIFFERENCES_DEGREES).index(x) for x in (0, 90)
    )
    surrounded[[parallel, orthogonal]], near[parallel], overlaid[orthogonal] = (1, 5), 1.5, 3
    found = suppression_protocol.suppressed_shares(
        np.array([1, 4, 2, 3]), surrounded, near, overlaid, 5.0
    )
    assert found == pytest.approx({"surround": 0.25, "tuned": 0.8, "near": -0.5, "cross": 0.4})
    assert set(suppression_protocol.suppressed_shares(*np.zeros((4, 8)), 0.0).values()) == {None}


def test_each_cell_counts_at_its_own_orientation():
    counts = np.full((2, 3, 2, 2), 100.0)
    counts[:, 2, :, 0], counts[:, 0, :, 1] = [[1, 2], [3, 4]], [[0, 0], [0, 2]]
    np.testing.assert_allclose(
        suppression_protocol.preferred_response(counts, np.array([2, 0])), [1, 2]
    )


def test_like_to_like_compares_equal_with_orthogonal_preferences():
    weights = np.array([[6, 2, 50], [4, 6, 50], [50, 50, 6]])[:, None] * np.array([[0], [2]])
    assert suppression_protocol.like_to_like(weights, np.array([1, 5, 2])) == 2
    assert suppression_protocol.like_to_like(weights, np.array([1, 2, 3])) is None


def test_the_answer_and_the_criteria_follow_the_runs():
    def run(noise, **changes):
        shares = {"none": -0.2, "local": 0.1, "all": 0.5, "shuffled": 0.3 + noise}
        effects = ("surround", "tuned", "near", "cross")
        return {f"signed_{e}_{k}": x for e in effects for k, x in shares.items()} | changes

    runs = [run(noise) for noise in (-0.01, 0, 0.01)]
    assert STUDY.answer(runs).startswith("Yes")
    runs[0] = run(0, signed_tuned_all=0.15, signed_cross_all=0.05, signed_near_all=None)
    verdicts = [c.test(runs if c.pooled else runs[0]) for c in STUDY.criteria]
    assert verdicts == [True, False, False, False, True, False, True, False]
    assert STUDY.answer(runs).startswith("In part")
    assert "cross-orientation suppression in 2" in STUDY.answer(runs)


@pytest.mark.slow
def test_shuffling_moves_every_kind_of_inhibition_and_keeps_each_cells_weights():
    column = pc.column()
    mixed = suppression_protocol.shuffle_inhibition(column, np.random.default_rng(0))
    for name in pc.INHIBITION.values():
        assert (column.parts[name].target, column.parts[name].sign) == ("simple", -1)
        before, after = (np.asarray(x.weights(name)) for x in (column, mixed))
        np.testing.assert_allclose(np.sort(after), np.sort(before), rtol=1e-5)
        assert np.isclose(after, before)[before > 0].mean() < 0.15


@pytest.mark.slow
def test_more_inhibition_leaves_fewer_spikes_in_a_tiny_study():
    sizes = {"side": 19, "phase1": 60, "phase2": 20, "trials": 2, "lengths": (3, 7, 19)}
    results = pc.studies.run(STUDY.with_settings(**sizes), [0])
    (run,) = results["suppression"]
    for key in ("surround", "surround_local", "tuned", "tuned_local", "cross", "cross_none"):
        assert 0 <= run[key] <= 1
    longest = [run["details"][f"bars_{x}"][-1] for x in ("all", "local", "none")]
    assert longest[0] < longest[1] < longest[2]
    assert len(results.figures()["suppression"].axes) == 8
