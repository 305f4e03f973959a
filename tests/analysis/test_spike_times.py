import itertools

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import pcdyn as pc


def test_crossings_of_a_sine_are_found_between_uneven_samples_and_across_gaps():
    ts = np.sort(np.random.default_rng(0).uniform(0, 100, 4000))
    v = -30 - 60 * np.cos(2 * np.pi * ts / 25)
    with_gaps = np.where(np.arange(4000) % 7 == 0, np.nan, v)
    whole, gapped, silent = pc.detect_spikes(ts, [v, with_gaps, v - 40])
    assert whole == pytest.approx(25 * (np.arange(4) + 1 / 3), abs=2e-3)
    assert gapped == pytest.approx(whole, abs=2e-3)
    assert silent.shape == (0,)
    at_middle = pc.detect_spikes(ts, v[:, None], threshold=-30)
    assert at_middle == pytest.approx(25 * (np.arange(4) + 1 / 4), abs=2e-3)


def test_noise_on_a_plateau_and_a_spike_cut_by_the_start_do_not_count():
    v = [20, -1, 1, -60, 20, -2, 2, -2, 2, -60, 20]
    ts = np.arange(len(v))
    assert pc.detect_spikes(ts, v).tolist() == [3.75, 9.75]
    assert pc.detect_spikes(ts, v, hysteresis=0).tolist() == [1.5, 3.75, 5.5, 7.5, 9.75]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 2], [-0.06, 0.03, -0.06]), "not in volts"),
        (([-60, 30, -60], [0, 1, 2]), "comes before the potential"),
        (([0, 1, 2], np.full((3, 2), -60)), r"\[sweeps, time\]"),
        (([0, 1], [-60, np.inf]), "infinite"),
        (([0, 1], [-60, 30], np.nan), "threshold must be one finite"),
        (([0, 1], [-60, 30], 0, -1), "hysteresis must be at least 0"),
    ],
)
def test_a_bad_potential_is_refused(arguments, message):
    with pytest.raises(pc.InputError, match=message):
        pc.detect_spikes(*arguments)


def test_the_coincidence_factor_follows_its_formula():
    observed, predicted = [100, 200, 300, 400], [304, 98, 500, 205, 600]
    chance = 2 * 4 * 5 / 1000
    expected = (2 - chance * 4) / (4.5 * (1 - chance))
    assert pc.coincidence_factor(observed, predicted, 1000) == pytest.approx(expected)
    assert pc.coincidence_factor(observed, observed, 1000) == pytest.approx(1)
    assert pc.coincidence_factor(observed, [], 1000) == 0
    assert np.isnan(pc.coincidence_factor([], [], 1000))
    # Of the four pairs, the one without spikes is left out.
    assert pc.coincidence_factor([observed, []], [observed, []], 1000) == pytest.approx(1 / 3)


def test_no_spike_coincides_twice_and_chance_gives_zero():
    rng = np.random.default_rng(0)
    observed, predicted = rng.uniform(0, 1000, (2, 60))
    is_near = abs(observed[:, None] - predicted) <= 4
    pairs = is_near[linear_sum_assignment(is_near, maximize=True)].sum()
    assert pairs < is_near.any(axis=1).sum()
    expected = (pairs - 0.48 * 60) / (60 * 0.52)
    assert pc.coincidence_factor(observed, predicted, 1000) == pytest.approx(expected)

    first, second = (list(rng.uniform(0, 50_000, (10, 200))) for _ in range(2))
    assert pc.coincidence_factor(first, second, 50_000) == pytest.approx(0, abs=0.006)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([10, 900], [20], 1.0), "more than the duration"),
        (([0.1, 0.9], [0.2], 1.0), "cover the whole time"),
        (([10], [np.nan], 100), "finite spike times"),
        (([10], (np.array([10.0]), np.array([0])), 100), "times and neurons"),
        (([10], [10], 100, 0), "above 0"),
    ],
)
def test_bad_spike_trains_are_refused(arguments, message):
    with pytest.raises(pc.InputError, match=message):
        pc.coincidence_factor(*arguments)


def test_a_real_cell_has_its_known_counts_and_reliability(shared):
    with np.load(shared / "data" / "cells" / "frozen_noise.npz") as data:
        trains = pc.detect_spikes(0.1 * np.arange(200_000), data["voltage_mV"])
    assert list(map(len, trains)) == [224, 220, 221, 226, 225, 231, 233, 234, 236]
    pairs = itertools.permutations([train[train > 10_000] for train in trains], 2)
    reliability = np.mean([pc.coincidence_factor(*pair, 10_000) for pair in pairs])
    assert reliability == pytest.approx(0.814, abs=0.01)
