import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import norm

from pcdyn import InputError, SimulationError, analysis

ANGLES = np.arange(8) * np.pi / 8


def test_decoding_reaches_the_bayes_rate_of_two_gaussians():
    rng = np.random.default_rng(0)
    labels = np.repeat(["left", "right"], 2000)
    logs = 5 + (labels == "right") + rng.normal(size=4000)
    assert analysis.decode(np.expm1(logs), labels) == pytest.approx(norm.cdf(0.5), abs=0.02)


def test_decoding_of_noise_is_at_chance_although_the_training_set_is_separable():
    counts = np.random.default_rng(0).poisson(2, (160, 16, 16))
    assert analysis.decode(counts, np.arange(160) % 8) == pytest.approx(1 / 8, abs=0.08)


def test_decoding_a_silent_population_gives_chance():
    assert analysis.decode(np.zeros((40, 3)), np.arange(40) % 4) == 0.25


@given(st.floats(0, 1), st.floats(0, np.pi))
def test_osi_of_a_raised_cosine_is_half_its_depth(depth, preferred):
    curve = 1 + depth * np.cos(2 * (ANGLES - preferred))
    assert analysis.osi(curve) == pytest.approx(depth / 2, abs=1e-12)


def test_osi_uses_the_given_angles_and_is_zero_for_a_silent_cell():
    found = analysis.osi([[1, 0], [1, 0]], angles=[0, np.pi / 4])
    np.testing.assert_allclose(found, [np.sqrt(0.5), 0])


def test_tuning_curves_average_each_labels_trials():
    curves = analysis.tuning_curves([[1, 0], [5, 2], [3, 1]], ["b", "a", "b"])
    np.testing.assert_array_equal(curves, [[5, 2], [2, 0.5]])


def test_the_median_osi_counts_only_responsive_cells():
    labels = np.arange(16) % 8
    sharp = np.where(labels == 3, 4, 0)
    flat = np.ones(16)
    weak = np.where(labels == 5, 3, 0)
    assert analysis.median_osi(np.c_[sharp, flat, weak], labels) == (pytest.approx(0.5), 2)
    assert analysis.median_osi(np.c_[weak], labels) == (None, 0)
    for angles in (labels * np.pi / 8, labels * 22.5):
        assert analysis.median_osi(np.c_[sharp], angles) == (pytest.approx(1), 1)


@given(arrays(int, (5, 4), elements=st.integers(0, 9)), st.floats(0, 1), st.booleans())
def test_thinning_hits_the_total_and_adds_no_spike(counts, share, by_cell):
    total = int(share * counts.sum())
    kept = analysis.thin(counts, total, by="cell" if by_cell else "spike")
    assert kept.sum() == total
    assert ((kept >= 0) & (kept <= counts)).all()


def test_thinning_treats_every_spike_alike():
    kept = analysis.thin([10_000, 30_000], 10_000)
    assert kept[0] == pytest.approx(2500, abs=4 * 38)


def test_thinning_by_cell_takes_evenly_from_those_that_still_have_a_spike():
    kept = analysis.thin([0, 1_000, 10_000, 30_000], 30_000, by="cell")
    np.testing.assert_allclose(kept, [0, 0, 5_000, 25_000], atol=4 * 50)
    # The single spike outlives two deletions only if both miss it, each with odds of a half.
    left = [analysis.thin([1, 5], 4, by="cell", seed=seed)[0] for seed in range(400)]
    assert np.mean(left) == pytest.approx(1 / 4, abs=0.07)


@given(st.floats(0.01, 0.99), st.floats(0.2, 3))
def test_the_matching_probability_inverts_a_curved_count(share, power):
    keep = analysis.matching_keep(lambda p: 1e4 * p**power, 1e4 * share, tolerance=0.01)
    assert keep**power == pytest.approx(share, rel=0.0101)


def test_a_count_that_jumps_over_the_target_is_an_error():
    with pytest.raises(SimulationError, match="No probability matched"):
        analysis.matching_keep(lambda p: 10 * (p > 0.5), 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analysis.decode(np.ones((9, 2)), np.arange(8)), "one label for each trial"),
        (lambda: analysis.decode(np.ones((8, 2)), np.arange(8) % 2), "too few for 5 folds"),
        (lambda: analysis.decode(np.ones((8, 2)), np.zeros(8)), "at least 2 classes"),
        (lambda: analysis.tuning_curves([[np.nan]], [0]), "finite"),
        (lambda: analysis.osi([1, -1]), "at least 0"),
        (lambda: analysis.osi([1, 2, 3], angles=[0, 1]), "angle for each"),
        (lambda: analysis.median_osi(np.ones((3, 2)), [0, 1, 3]), "evenly spaced"),
        (lambda: analysis.median_osi(np.ones((4, 2)), [0, 90, 180, 270]), "half a turn"),
        (lambda: analysis.thin([1, 2], 4), "Cannot keep 4 of 3"),
        (lambda: analysis.thin([1.5, 2], 1), "whole spikes"),
        (lambda: analysis.matching_keep(lambda p: p, 2), "fewer spikes"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
