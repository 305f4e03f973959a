"""The column that `train` builds by default: its geometry and settings, from the recordings.

The geometry follows from the size of the sensor. The input weights follow from the *event density*:
how many events usually fall in one receptive field within a simple cell's time constant.
"""

import math

import numpy as np

from pcdyn.core.errors import option_error
from pcdyn.io.events import sorting
from pcdyn.io.events.recording import EventRecording
from pcdyn.spiking.column import PATHWAYS, Blueprint, Pathway

# These settings were chosen on the first 20 N-MNIST recordings of each digit.
_STRIDES_ACROSS_SENSOR = 11
_FIELD_IN_STRIDES = 8 / 3
_FEATURES = 32  # At each position, in both layers.
_MAX_POOL = 4  # The positions of simple cells that a complex cell pools, each way.
_REACH = 4  # The positions that the distant inhibition spans in each direction.
_INPUT_DRIVE = 14.0  # In mV: the mean input weight times the event density.
_POOLED_DRIVE = 1.92  # In mV: the mean weight onto a complex cell times the positions it pools.
_INHIBITORY_WEIGHT = 0.35  # In mV: the mean weight of the predictive inhibition.
_INPUT_W_MAX = 15  # As a multiple of the mean input weight.
# Learning rates, as multiples of the paper's. The first is for a density of one event a pixel.
_INPUT_RATE_FACTOR = 66
_INHIBITION_RATE_FACTOR = 0.03

_MIN_SIDE = 4  # Two fields of 3 pixels, at a stride of 1.
_MIN_SIDE_FOR_STRIDE_2 = 7  # Two fields of 5 pixels, at a stride of 2.
_MIN_DENSITY = 8  # However sparse the events are, a cell needs several to fire.
_MIN_EVENTS_PER_PIXEL = 0.1  # This caps the input's learning rate.

_TIME_CONSTANT_US = 18_000  # A simple cell's.
# The density is measured on at most so many recordings, and on the first so many events of each.
_SAMPLED_RECORDINGS = 50
_SAMPLED_EVENTS = 200_000


def blueprint(recordings: list[EventRecording]) -> Blueprint:
    """Fields that span about a quarter of the sensor, and input weights that suit its events."""
    height, width = recordings[0].known_sensor()
    shorter_side = min(height, width)
    if shorter_side < _MIN_SIDE:
        cause = f"A column needs at least {_MIN_SIDE} pixels each way, not {width}x{height}."
        raise option_error("{} Use a smaller downsample=, or a larger crop=.", cause)

    # This is the side of a square of the same area, but limited so that fields fit a narrow sensor.
    side = min(math.sqrt(height * width), 2 * shorter_side)
    # A stride of 1 gives more spikes than events, so it is used only where 2 does not fit.
    min_stride = 2 if shorter_side >= _MIN_SIDE_FOR_STRIDE_2 else 1
    stride = max(min_stride, round(side / _STRIDES_ACROSS_SENSOR))
    field = round(_FIELD_IN_STRIDES * stride)
    # At least two positions of complex cells fit each way, so that they can tell where.
    simple_positions = (shorter_side - field) // stride + 1
    pool = min(_MAX_POOL, simple_positions - 1)

    density = max(_MIN_DENSITY, _event_density(recordings, field))
    return Blueprint(
        sensor=(height, width),
        field=field,
        stride=stride,
        simple_features=_FEATURES,
        pool=pool,
        complex_features=_FEATURES,
        reach=_REACH,
        pathways=_pathways(density, field, pool),
    )


def _pathways(density: float, field: int, pool: int) -> dict[str, Pathway]:
    """The paper's pathways, with the weights and learning rates that suit this column."""
    input_weight = _INPUT_DRIVE / density
    # Each event changes a weight, so the rate falls as the events at a pixel grow in number.
    events_per_pixel = max(density / field**2, _MIN_EVENTS_PER_PIXEL)
    input_pathway = _rescaled("input_simple", input_weight, _INPUT_RATE_FACTOR / events_per_pixel)

    return PATHWAYS | {
        "input_simple": input_pathway._replace(w_max=_INPUT_W_MAX * input_weight),
        "simple_complex": _rescaled("simple_complex", _POOLED_DRIVE / pool**2, rate_factor=1),
        "simple_distant": _rescaled("simple_distant", _INHIBITORY_WEIGHT, _INHIBITION_RATE_FACTOR),
        "top_down": _rescaled("top_down", _INHIBITORY_WEIGHT, _INHIBITION_RATE_FACTOR),
    }


def _rescaled(name: str, mean_weight: float, rate_factor: float) -> Pathway:
    """The paper's pathway of this name, with another mean weight and learning rate."""
    pathway = PATHWAYS[name]
    # A pathway's mean weight is total / share.
    return pathway._replace(total=mean_weight, share=1, rate=rate_factor * pathway.rate)


def _event_density(recordings: list[EventRecording], field: int) -> float:
    """How many events share a field within a cell's time constant, or 0 if there are none.

    It is the median over events, and not over fields, so that silence does not lower it.
    """
    spacing = math.ceil(len(recordings) / _SAMPLED_RECORDINGS)
    sensor = recordings[0].known_sensor()
    counts_by_recording = [
        _counts_per_bin(_first_events(recording), sensor, field)
        for recording in recordings[::spacing]
    ]
    counts = np.concatenate(counts_by_recording)
    if counts.size == 0:
        return 0.0
    return float(np.quantile(counts, 0.5, weights=counts, method="inverted_cdf"))


def _first_events(recording: EventRecording) -> np.ndarray:
    """A fixed number of events from the start, since chunks differ from one format to another."""
    events = sorting.concatenate([])
    for chunk in recording.chunks():
        events = sorting.concatenate([events, chunk])
        if len(events) >= _SAMPLED_EVENTS:
            break
    return events[:_SAMPLED_EVENTS]


def _counts_per_bin(events: np.ndarray, sensor: tuple[int, int], field: int) -> np.ndarray:
    """The number of events in each bin of one field and one time constant that has any."""
    height, width = sensor
    first_us = events["t"][0] if len(events) > 0 else 0
    time_bin = (events["t"] - first_us) // _TIME_CONSTANT_US
    row = events["y"] // field
    column = events["x"] // field

    flat_index = (time_bin * height + row) * width + column
    _, counts = np.unique(flat_index, return_counts=True)
    return counts
