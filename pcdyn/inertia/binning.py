"""How many samples of a long recording can be averaged, without losing what they show.

The means of neighbouring samples are fitted by the model's own means. A response that is smooth
over a bin loses nothing by that. One that jumps or rings within a bin does, and is not binned.
"""

from collections.abc import Iterable

import numpy as np

from pcdyn.inertia.candidate import Candidate
from pcdyn.inertia.motion import is_linear
from pcdyn.inertia.recording import Recording
from pcdyn.inertia.rivals import Rival

_MIN_SAMPLES = 50_000  # A shorter recording is quick enough as it is.
_BINS = 8_192  # It is first cut into about so many bins. They are then made short enough
_BINS_PER_TIME_SCALE = 50  # for the best fit's time scale to span so many,
_BINS_PER_PERIOD = 16  # and a period of any filter's cutoff so many.

# A jump leaves about this share of its bins' squared second differences inside them, unseen.
_HIDDEN_SHARE = 1 / 50
_MAX_HIDDEN = 1.0  # In variances of the noise, the sum of squares that the bins may hide.
_MAX_SHARE_OF_GAP = 0.05
# Bins that are this much narrower hide a 64th as much of a kink. A jump needs every sample.
_NARROWING = 4
# The residuals within the bins around the edges may stand out by so many standard deviations.
_MAX_EDGE_Z = 4.0
_BINS_AROUND_EDGE = (-1, 0, 1, 2)


def first_width(recording: Recording, models: Iterable[Rival]) -> int:
    """That of the bins to try first, in samples."""
    protocol = recording.protocol
    # Only poles give a model's means over bins.
    if len(protocol.ticks) < _MIN_SAMPLES or not all(map(is_linear, models)):
        return 1
    width = len(protocol.ticks) / _BINS
    for each in protocol.filters.lowpass, protocol.filters.highpass:
        if each is not None:
            width = min(width, 1 / (_BINS_PER_PERIOD * each.cutoff * protocol.interval))
    return max(int(width), 1)


def narrower_width(fits: list[Candidate], on_samples: Candidate) -> int | None:
    """That to try next, or None if these bins will do.

    Args:
        fits: Each model's fit to the bins, best first.
        on_samples: The first of those, at every sample.
    """
    on_bins = fits[0]
    protocol = on_bins.objective.recording.protocol
    if protocol.bin == 1:
        return None
    # What bins hide of a worse fit matters only beside how much worse they show it to be.
    white_variance = np.mean(np.diff(on_samples.residuals) ** 2) / 2 + np.finfo(float).eps
    unseen = [_hidden_by_bins(x) - _MAX_SHARE_OF_GAP * (x.cost - on_bins.cost) for x in fits]
    hidden = max(unseen) / white_variance
    if hidden > _MAX_HIDDEN * _NARROWING**3 or _misses_detail_at_edges(on_bins, on_samples):
        return 1

    width = protocol.bin // _NARROWING if hidden > _MAX_HIDDEN else protocol.bin
    time_scale = on_bins.details.time_scale / protocol.interval
    if time_scale < _BINS_PER_TIME_SCALE * protocol.bin:
        # Bins hide how short a time scale is, so this aims well below what seems to be enough.
        width = min(width, int(time_scale / (2 * _BINS_PER_TIME_SCALE)))
    return None if width == protocol.bin else max(width, 1)


def _hidden_by_bins(on_bins: Candidate) -> float:
    """About the sum of squares by which a fit's own jumps and kinks vary within bins."""
    recording = on_bins.objective.recording
    is_unbroken = recording.seen[2:] - recording.seen[:-2] == 2
    condition, _ = recording.conditions_and_places
    is_unbroken &= condition[2:] == condition[:-2]
    bends = (np.diff(on_bins.curve, 2) * recording.root_weight[1:-1])[is_unbroken]
    return _HIDDEN_SHARE * float(bends @ bends)


def _misses_detail_at_edges(on_bins: Candidate, on_samples: Candidate) -> bool:
    """Whether the residuals vary more within the bins where a response begins than in others."""
    width = on_bins.objective.recording.protocol.bin
    recording = on_samples.objective.recording
    protocol = recording.protocol
    count = len(protocol.ticks) // width + 1
    condition, place = recording.conditions_and_places
    bins = condition * count + place // width

    size = len(protocol.stimulus) * count
    samples = np.bincount(bins, minlength=size)
    sums = np.bincount(bins, on_samples.residuals, size)
    within = np.bincount(bins, on_samples.residuals**2, size) - sums**2 / np.maximum(samples, 1)
    is_whole = samples == width
    mean = within[is_whole].mean()
    deviation = within[is_whole].std()

    edge_condition, edge_place = protocol.edges.T
    onsets = (edge_place + on_bins.delay / protocol.interval).astype(int) // width
    for offset in _BINS_AROUND_EDGE:
        chosen = np.unique(edge_condition * count + np.clip(onsets + offset, 0, count - 1))
        chosen = chosen[is_whole[chosen]]
        if np.sum(within[chosen] - mean) > _MAX_EDGE_Z * deviation * np.sqrt(len(chosen)):
            return True
    return False
