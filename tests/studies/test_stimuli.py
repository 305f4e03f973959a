import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcdyn as pc
from pcdyn.studies.protocols.spike_trains import copied_trains


def unpacked(events, sensor=(16, 16)):
    times = np.asarray(events.times())
    real = np.isfinite(times)
    return times[real], *np.unravel_index(np.asarray(events.channels)[real], (*sensor, 2))


@given(st.floats(0, np.pi), st.integers(0, 1000))
def test_a_bar_is_a_plane_wave_along_its_normal_with_off_behind_on(angle, seed):
    events = pc.studies.drifting_bars([angle], seed=seed, sensor=(9, 13), noise_hz=0)
    times, y, x, off = unpacked(events, (9, 13))
    terms = np.c_[x - 6, y - 4, off - 0.5, np.ones(len(times))]
    *slowness, lag, middle = np.linalg.lstsq(terms, times)[0]
    normal = [np.cos(angle + np.pi / 2), np.sin(angle + np.pi / 2)]
    assert abs(np.dot(slowness, normal)) == pytest.approx(1 / 0.13, rel=0.01)
    assert np.hypot(*slowness) == pytest.approx(1 / 0.13, rel=0.01)
    assert lag == pytest.approx(2 / 0.13, abs=0.5)
    assert abs(middle - 100) < 1 / 0.13 + 0.5


def test_bars_give_their_bursts_and_noise_and_drift_both_ways():
    times, y, _, _ = unpacked(pc.studies.drifting_bars(np.zeros(100)))
    assert len(times) / 100 == pytest.approx(512 * (3 + 2 * 0.2), rel=0.01)
    sequence = times // 200
    downwards = [np.corrcoef(times[sequence == k], y[sequence == k])[0, 1] > 0 for k in range(100)]
    assert 35 < sum(downwards) < 65


def test_a_segment_lights_only_its_length():
    times, _, x, _ = unpacked(pc.studies.drifting_bars(np.zeros(30), length=8, noise_hz=0))
    widths = [len(set(x[times // 200 == k])) for k in range(30)]
    assert (min(widths), max(widths)) in ((6, 8), (7, 8))


def test_a_centred_bar_has_its_length_its_direction_and_its_time():
    options = {"centre": (5, 9), "directions": [1, -1], "burst": 30, "noise_hz": 0}
    events = pc.studies.drifting_bars([0, np.pi / 2], length=[3, 4], **options)
    times, y, x, off = unpacked(events)
    first = times < 200
    assert (set(x[first]), set(y[~first])) == ({8, 9, 10}, {3, 4, 5, 6, 7})
    expected = np.where(first, 100 + (y - 5) / 0.13, 300 + (x - 9) / 0.13) + (2 * off - 1) / 0.13
    np.testing.assert_allclose(times, expected + 0.25, atol=0.251)


def test_targets_copy_their_fractions_and_more_where_their_own_train_runs_short():
    lead, targets = copied_trains(
        2000, (0.9, 0.5, 0.1), seed=0, rate_hz=20, lag=1, duration=1000, pause=50
    )
    assert len(lead) / 2000 == pytest.approx(20, abs=0.4)
    np.testing.assert_array_equal(targets // 1050, np.tile(lead // 1050, (3, 1)))
    shares = np.isin(targets, lead + 1).mean(axis=1)
    np.testing.assert_allclose(shares[:2], [0.9, 0.5], atol=0.01)
    assert 0.15 < shares[2] < 0.2


@pytest.mark.parametrize(
    "options",
    [
        {"speed": 0},
        {"noise_hz": -1},
        {"sensor": (10**5, 10**5)},
        {"length": [2, 3]},
        {"centre": (3, 16)},
        {"directions": 0},
    ],
)
def test_impossible_bars_are_refused(options):
    with pytest.raises(pc.InputError):
        pc.studies.drifting_bars([0.0], **options)
