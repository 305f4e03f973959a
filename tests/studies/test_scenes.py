import numpy as np
import pytest

import pcdyn as pc
from pcdyn.studies import Camera, drifting_gratings, drifting_photographs

QUIET = Camera((6, 5), threshold=0.1, noise_hz=0.0)


def listed(events):
    times = np.asarray(events.times(), float)
    real = np.isfinite(times)
    return times[real], *np.unravel_index(np.asarray(events.channels)[real], (6, 5, 2))


def test_a_steady_brightening_fires_on_events_at_even_intervals():
    slope = 0.05
    film = QUIET.film(lambda moved: np.full((1, 6, 5), slope * moved), np.random.default_rng(0))
    times, y, x, off = listed(film)
    assert not off.any()
    intervals = np.diff(times[(y == 2) & (x == 3)])
    assert len(intervals) > 10
    np.testing.assert_allclose(intervals, QUIET.threshold / (slope * QUIET.speed), rtol=1e-3)


def test_a_drifting_ramp_fires_by_its_slope_along_the_drift():
    ramp = np.exp(0.04 * np.arange(-79, 1) + np.zeros((60, 1))) - 0.02
    times, *_ = listed(drifting_photographs(400, QUIET, photographs=[ramp]))
    # The mean of |cos| is 2/π, and rounding down loses half an event.
    expected = 0.04 * QUIET.speed * QUIET.duration * 2 / np.pi / QUIET.threshold - 0.5
    assert len(times) / (400 * 30) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("quarter_turns", [0, 1])
def test_a_gratings_stripes_lie_along_its_angle(quarter_turns):
    times, y, x, off = listed(drifting_gratings([quarter_turns * np.pi / 2], QUIET, amplitude=1))
    frames = np.zeros((20, 6, 5))
    np.add.at(frames, ((times // 10).astype(int), y, x), 1 - 2 * off)
    along_x, along_y = frames.var(axis=2).mean(), frames.var(axis=1).mean()
    assert (along_y > 10 * along_x, along_x > 10 * along_y) == (not quarter_turns, quarter_turns)


def test_unusable_scenes():
    with pytest.raises(pc.InputError, match="so that a patch can drift"):
        drifting_photographs(1, photographs=[np.zeros((20, 20))])
    with pytest.raises(pc.InputError, match="too many"):
        drifting_photographs(10**7)
    with pytest.raises(pc.InputError, match="above 0"):
        drifting_gratings([0], Camera(threshold=0))


def test_photographs_give_orientation_tuning():
    study = pc.studies.get("natural-tuning")
    run = study.run(1, **study.settings | {"sequences": 1000})
    assert [bool(criterion.test(run)) for criterion in study.criteria] == [True] * 3
    learned, shuffled = (run["details"][key].reshape(16, -1) for key in ("kernels", "shuffled"))
    np.testing.assert_array_equal(np.sort(learned), np.sort(shuffled))
    assert (learned != shuffled).mean() > 0.9
