import numpy as np
import pytest

import pcdyn as pc
from pcdyn.camera.sizing import blueprint


def flashes(sensor, each, gap_us=20_000):
    """Every pixel emits so many events at once, three times."""
    t, _, y, x = np.indices((3, each, *sensor)).reshape(4, -1)
    events = np.rec.fromarrays([gap_us * t, x, y, x % 2], names="t,x,y,p")
    return pc.read_events(events, sensor=sensor)


@pytest.mark.parametrize(
    "sensor",
    [(4, 4), (7, 7), (9, 200), (13, 13), (17, 17), (34, 34), (60, 80), (128, 128), (260, 346)],
)
def test_any_sensor_gets_several_positions_in_both_layers(sensor):
    plan = blueprint([flashes(sensor, 1)])
    simple = (np.array(sensor) - plan.field) // plan.stride + 1
    assert plan.pool >= 1 and (simple - plan.pool + 1).min() >= 2
    assert simple.prod() <= 300 and plan.field > plan.stride


@pytest.mark.parametrize(("each", "gap_us"), [(1, 20_000), (10, 20_000), (10, 10**9)])
def test_the_events_of_a_field_add_up_to_one_drive_at_any_density(each, gap_us):
    plan = blueprint([flashes((32, 32), each, gap_us)])
    way = plan.pathways["input_simple"]
    assert way.total / way.share * each * plan.field**2 == pytest.approx(14)


def test_a_hot_pixel_or_an_empty_recording_does_not_set_the_drive():
    events = flashes((32, 32), 2).to_array()
    hot = np.concatenate([np.repeat(events[:1], 2000), events])
    hot = np.rec.fromarrays([hot[key] for key in ("t", "x", "y", "on")], names="t,x,y,p")
    opened = [pc.read_events(x, sensor=(32, 32)) for x in (hot[:0], hot)]
    assert blueprint(opened) == blueprint([flashes((32, 32), 2)])
