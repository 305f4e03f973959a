"""The column that `train` builds by default: its geometry and settings, from the recordings."""

import math

import numpy as np

from pcdyn.core.errors import option_error
from pcdyn.io.events import sorting
from pcdyn.io.events.recording import EventRecording
from pcdyn.spiking.column import PATHWAYS, Blueprint

# All were chosen on the first 20 N-MNIST recordings of each digit.
_STRIDES_ACROSS, _FIELD_IN_STRIDES = 11, 8 / 3
_FEATURES, _POOL, _REACH = 32, 4, 4
_INPUT_DRIVE = 14.0  # In mV: the mean input weight times the usual crowd of events.
_POOLED_DRIVE = 1.92  # In mV: the mean weight onto a complex cell times the positions it pools.
_INHIBITION = 0.35  # In mV: the mean weight of the predictive inhibition.
# Learning rates, as multiples of the paper's. The first is for a crowd of one event a pixel.
_INPUT_SPEED, _INHIBITION_SPEED = 66, 0.03

_MIN_SIDE = 4
_MIN_CROWD = 8  # However sparse the events are, a cell needs several to fire.
_MEMORY_US = 18_000  # A simple cell's time constant.
_SAMPLED_RECORDINGS, _SAMPLED_EVENTS = 50, 200_000


def blueprint(recordings: list[EventRecording]) -> Blueprint:
    """Fields that span about a quarter of the sensor, and input weights that suit its events."""
    height, width = recordings[0].known_sensor()
    if (shorter := min(height, width)) < _MIN_SIDE:
        cause = f"A column needs at least {_MIN_SIDE} pixels each way, not {width}x{height}."
        raise option_error("{} Use a smaller downsample=, or a larger crop=.", cause)
    side = min(math.sqrt(height * width), 2 * shorter)
    # A stride of 1 gives more spikes than events, so it is used only where 2 does not fit.
    stride = max(2 if shorter >= 7 else 1, round(side / _STRIDES_ACROSS))
    field = round(_FIELD_IN_STRIDES * stride)
    # At least two positions of complex cells fit each way, so that they can tell where.
    pool = min(_POOL, (shorter - field) // stride)

    crowd = max(_MIN_CROWD, _usual_crowd(recordings, field))
    weight = _INPUT_DRIVE / crowd
    # Each event changes a weight, so the rate falls as the events at a pixel grow in number.
    speed = _INPUT_SPEED / max(crowd / field**2, 0.1)
    ways = dict(PATHWAYS)
    for name, mean, faster in [
        ("input_simple", weight, speed),
        ("simple_complex", _POOLED_DRIVE / pool**2, 1),
        ("simple_distant", _INHIBITION, _INHIBITION_SPEED),
        ("top_down", _INHIBITION, _INHIBITION_SPEED),
    ]:
        ways[name] = ways[name]._replace(total=mean, share=1, rate=faster * ways[name].rate)
    ways["input_simple"] = ways["input_simple"]._replace(w_max=15 * weight)
    return Blueprint((height, width), field, stride, _FEATURES, pool, _FEATURES, _REACH, ways)


def _usual_crowd(recordings: list[EventRecording], field: int) -> float:
    """How many events share a field within a cell's time constant: the median over events."""
    height, width = recordings[0].known_sensor()
    crowds = []
    for recording in recordings[:: math.ceil(len(recordings) / _SAMPLED_RECORDINGS)]:
        events = sorting.concatenate([])
        for chunk in recording.chunks():
            # A fixed number of events, since the chunks differ from one format to another.
            events = sorting.concatenate([events, chunk])[:_SAMPLED_EVENTS]
            if len(events) == _SAMPLED_EVENTS:
                break
        when = (events["t"] - events["t"][:1].sum()) // _MEMORY_US
        box = (when * height + events["y"] // field) * width + events["x"] // field
        crowds.append(np.unique(box, return_counts=True)[1])
    sizes = np.concatenate(crowds)
    if not sizes.size:
        return 0.0
    return float(np.quantile(sizes, 0.5, weights=sizes, method="inverted_cdf"))
