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


def pixels(events):
    return {(int(y), int(x)) for _, y, x, _ in zip(*listed(events), strict=True)}


def test_a_grating_fills_its_square_and_its_surround_the_frame_around_it():
    square = {(y, x) for y in (1, 2) for x in (2, 3)}
    options = {"size": 2, "centre": (1.5, 2.5), "amplitude": 1}
    assert pixels(drifting_gratings([0.3], QUIET, **options)) == square
    framed = drifting_gratings([0], QUIET, surround_angles=np.pi / 2, surround_width=1, **options)
    assert pixels(framed) == {(y, x) for y in range(4) for x in range(1, 5)}
    # Each pixel sees what it would of one whole grating or of the other.
    whole = [listed(drifting_gratings([angle], QUIET, amplitude=1)) for angle in (0, np.pi / 2)]
    for (row, column), source in {(1, 2): whole[0], (3, 4): whole[1]}.items():
        found, expected = (t[(y == row) & (x == column)] for t, y, x, _ in (listed(framed), source))
        np.testing.assert_array_equal(found, expected)


def test_superimposed_gratings_add():
    twice = drifting_gratings([0.4], QUIET, amplitude=0.5, overlay_angles=0.4)
    np.testing.assert_array_equal(
        listed(twice), listed(drifting_gratings([0.4], QUIET, amplitude=1))
    )
    one, other = (drifting_gratings([a], QUIET, overlay_angles=b) for a, b in ((0, 1), (1, 0)))
    np.testing.assert_array_equal(listed(one), listed(other))


@pytest.mark.parametrize("direction", [1, -1])
def test_a_grating_drifts_in_its_direction(direction):
    times, y, _, off = listed(drifting_gratings([0], QUIET, amplitude=1, directions=direction))
    waves = [np.exp(2j * np.pi / 8 * (y - way * QUIET.speed * times)) for way in (1, -1)]
    down, up = abs(np.dot(waves, 1 - 2 * off))
    assert (down > 3 * up, up > 3 * down) == (direction == 1, direction == -1)


def test_unusable_scenes():
    with pytest.raises(pc.InputError, match="size of its centre"):
        drifting_gratings([0], surround_angles=1)
    with pytest.raises(pc.InputError, match="holds no pixel"):
        drifting_gratings([0], size=1)
    with pytest.raises(pc.InputError, match="each of the 3"):
        drifting_gratings([0, 1, 2], overlay_angles=[0, 1])
    with pytest.raises(pc.InputError, match="so that a patch can drift"):
        drifting_photographs(1, photographs=[np.zeros((20, 20))])
    with pytest.raises(pc.InputError, match="too many"):
        drifting_photographs(10**7)
    with pytest.raises(pc.InputError, match="above 0"):
        drifting_gratings([0], Camera(threshold=0))


@pytest.mark.slow
def test_photographs_give_orientation_tuning():
    study = pc.studies.get("natural-tuning")
    run = study.run(1, **study.settings | {"sequences": 1000})
    assert [bool(criterion.test(run)) for criterion in study.criteria] == [True] * 3
    learned, shuffled = (run["details"][key].reshape(16, -1) for key in ("kernels", "shuffled"))
    np.testing.assert_array_equal(np.sort(learned), np.sort(shuffled))
    assert (learned != shuffled).mean() > 0.9
