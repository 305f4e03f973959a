"""The global search that frees the comparison from starting values."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy import fft

from pcdyn.fitting.filters import Reading
from pcdyn.inertia.landscape import READOUTS, Candidate, Landscape, Point
from pcdyn.inertia.propagator import Modal, poles, propagate
from pcdyn.inertia.rivals import pace

_MAX_BINS = 16_384
_MAX_ALIASED_SCALE = 30  # In samples. Aliasing changes a slower response by under 0.3 %.
# A filter above Nyquist's frequency shapes the onset within a sample or two, where a fit without it
# cannot place the delay. These are the changes to try, in samples.
_SHIFTS = 0, -0.5, -1, -1.5, 0.5


def search(landscape: Landscape, massless: Candidate | None = None) -> list[Candidate]:
    """The minima that each shape's best point and the massless fit lead to, best first."""
    near = _beside(landscape, massless) if massless else []
    found = _descents(landscape, [*_scan(landscape), *near], [])
    if len((best := found[0]).point) > 2:
        # The readout can imitate a shift of up to half a cycle, which leaves minima on both sides.
        delays = np.maximum(best.point[-1] + best.scales[-1] * np.array([-2.5, -1, 1]), 0)
        starts = [np.append(best.point[:-1], x) for x in np.setdiff1d(delays, best.point[-1])]
        found = _descents(landscape, starts, found)
    return _finished(landscape, found)


def search_near(landscape: Landscape, fit: Candidate) -> list[Candidate]:
    """The minima beside a massless fit, or beside a fit of the same rival."""
    starts = [fit.point] if fit.landscape.rival is landscape.rival else _beside(landscape, fit)
    return _finished(landscape, _descents(landscape, starts, []))


def with_other_filters(minima: list[Candidate], reading: Reading) -> list[Candidate]:
    """One rival's minima, with those beside the best under a reading's other filters."""
    for change in reading.changes:
        best = minima[0]
        recording = best.landscape.recording
        filters = replace(recording.protocol.filters, **change)
        is_tried = any(x.landscape.recording.protocol.filters == filters for x in minima)
        if is_tried or (filters.decimated and best.scales[-1] > _MAX_ALIASED_SCALE):
            continue
        landscape = replace(best.landscape, recording=recording.through(filters))
        shifts = _SHIFTS if filters.is_above_nyquist(1 / recording.protocol.interval) else [0]
        starts = [np.append(best.point[:-1], best.point[-1] + shift) for shift in shifts]
        found = _descents(landscape, starts, [], goal=best.cost)[0]
        if found.cost < best.cost:
            found = _finished(landscape, [found])[0]
        minima = sorted([*minima, found], key=lambda x: x.cost)
    return minima


def _beside(landscape: Landscape, massless: Candidate) -> list[Point]:
    interval, delay = landscape.recording.protocol.interval, massless.point[-1]
    beside = landscape.rival.beside
    starts = beside(float(np.exp(massless.point[0])), interval) if beside else []
    return [np.append(np.log(shape), delay - lag / interval) for *shape, lag in starts]


def _descents(
    landscape: Landscape, starts: list[Point], found: list[Candidate], goal: float = np.inf
) -> list[Candidate]:
    for start in starts:
        minimum = landscape.descend(start, 0.2, goal=min([goal, *(x.cost for x in found)]))
        found = sorted([*found, minimum], key=lambda x: x.cost)[:5]
    return found


def _finished(landscape: Landscape, found: list[Candidate]) -> list[Candidate]:
    """The distinct minima, with the best one made exact."""
    distinct = [landscape.hop(landscape.descend(found[0].point))]
    for other in found[1:]:
        if all((abs(other.point - x.point) > 0.1 * x.scales).any() for x in distinct):
            distinct.append(other)
    return distinct


def _scan(landscape: Landscape) -> list[Point]:
    """Each of the rival's shapes, at its best time scale and delay."""
    rival, protocol, starts = landscape.rival, landscape.recording.protocol, []
    duration, finest = protocol.time[-1], np.ceil(protocol.time[-1] / _MAX_BINS)
    grids = [x[None] for x in rival.starts]
    for shape, ratio in rival.shapes:
        scales = np.arange(np.log(finest / 2), np.log(max(duration, 2) / 2), np.log(ratio))
        grids.append(shape + np.outer(scales + np.log(protocol.interval), rival.stretch))
    points, grid = np.vstack(grids), np.repeat(range(len(grids)), list(map(len, grids)))
    rates, amplitudes = poles(rival.systems(points), most_order=8)
    rates = (np.minimum(np.real(rates), 0) + 1j * np.imag(rates)) * protocol.interval
    # A slow response is scanned on wide bins.
    widths = np.minimum(1 / (3 * pace(rates, amplitudes)), duration / 64).clip(finest) / finest
    widths, best = finest * 2 ** np.log2(widths).astype(int), np.zeros((len(points), 2))
    for width in np.unique(widths):
        own = widths == width
        explained = _explained(landscape, width, rates[own] * width, amplitudes[own])
        best[own] = np.c_[explained.max(1), width * explained.argmax(1)]
    for index in range(len(grids)):
        ranked = np.flatnonzero(grid == index)[np.argsort(-best[grid == index, 0])]
        starts += list(ranked[: 1 + (len(grids) < 3)])
    return [np.r_[points[i], best[i, 1]] for i in sorted(starts, key=lambda i: -best[i, 0])]


def _explained(
    landscape: Landscape, width: float, rates: Modal, amplitudes: Modal
) -> Float[np.ndarray, "batch delays"]:
    """The sum of squares that each row of poles explains at every delay at once, by FFT."""
    data, protocol = landscape.recording, landscape.recording.protocol
    count, lead = int(protocol.time[-1] / width) + 1, int(data.longest_delay / width)
    # A filter commutes with a linear model.
    played = protocol.filtered(protocol.unfiltered.stimulus)
    areas = np.cumsum(np.diff(protocol.time, append=2 * count * width) * played, axis=1)
    ends, times = width * np.arange(count + 1), np.r_[protocol.time, 2 * count * width]
    means = np.diff([np.interp(ends, times, np.r_[0, row]) for row in areas]).round(9) / width
    stimulus = np.c_[played[:, :1].round(9), means]
    bins = replace(protocol, time=np.arange(count + 1.0), stimulus=stimulus, even=True)
    motion = propagate(rates, amplitudes, bins, (1 / width - 1) / 2)
    motion = np.pad(motion, [(0, 0)] * 3 + [(lead, 0)], "edge")[..., 1:]
    features = list(READOUTS[landscape.readout](motion[:, 0], motion[:, 1]).values())

    size = fft.next_fast_len(count + lead, real=True)
    condition, place = np.divmod(data.seen, len(protocol.time))
    index = condition * count + (protocol.time[place] / width).astype(int)
    weight, response = (
        np.fft.rfft(np.bincount(index, x, means.size).reshape(means.shape), size).conj()
        for x in (data.weight, data.weight * data.response)
    )

    def delayed(spectrum: np.ndarray, against: np.ndarray) -> np.ndarray:
        return np.fft.irfft((spectrum * against).sum(1), size)[:, lead::-1]

    # Gram-Schmidt on the inner products alone: centre the features, then take each in turn.
    spectra = np.fft.rfft(features, size)
    sums, overlaps = ([delayed(x, against) for x in spectra] for against in (weight, response))
    gram = {
        (i, j): delayed(np.fft.rfft(features[i] * features[j], size), weight)
        - sums[i] * sums[j] / data.weight.sum()
        for i in range(len(features))
        for j in range(i, len(features))
    }
    explained = np.zeros_like(sums[0])
    for i, feature in enumerate(features):
        pivot = abs(gram[i, i]) + 1e-10 * width * (feature**2).sum((1, 2))[:, None] + 1e-18
        explained += overlaps[i] ** 2 / pivot
        for j in range(i + 1, len(features)):
            overlaps[j] = overlaps[j] - gram[i, j] / pivot * overlaps[i]
            for k in range(j, len(features)):
                gram[j, k] = gram[j, k] - gram[i, j] / pivot * gram[i, k]
    return explained
