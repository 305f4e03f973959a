"""The global search that frees the comparison from starting values."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.noise import fast_length
from pcdyn.inertia.landscape import Candidate, Landscape, Point

_MOST_BINS = 16_384
_MOST_EXPLORED = 30_000
# Each damping ratio with the ratio of neighbouring time scales. Sharp resonances need a fine grid.
_GRID = {0.04: 1.15, 0.2: 1.45, 0.55: 2.0, 1.2: 2.0, 3.0: 2.0}


class Scan:
    """The cost of any mass and friction at every delay at once, by FFT, on evenly spaced bins."""

    def __init__(self, landscape: Landscape) -> None:
        self.landscape, data = landscape, landscape.recording
        self.width = float(np.ceil(data.time[-1] / _MOST_BINS))
        bins = np.round(data.time / self.width).astype(int)
        self.delays = self.width * np.arange(int(data.longest_delay / self.width) + 1)
        self._time = self.width * np.arange(1 - len(self.delays), bins[-1] + 1)
        self._size = fast_length(len(self._time))
        self._weight, self._response = (
            np.fft.rfft(np.bincount(bins, x), self._size).conj()
            for x in (data.weight, data.weight * data.response)
        )

    def best(self, shapes: Float[np.ndarray, "shapes 2"], count: int = 1) -> list[Point]:
        """The `count` best rows of (log mass, log friction), each with its best delay."""
        parts = np.array_split(shapes, 1 + len(shapes) * len(self._time) // 50_000)
        explained = np.concatenate([self._explained(part) for part in parts if len(part)])
        ranked = np.argsort(-explained.max(1))[:count]
        return [np.r_[shapes[i], self.delays[explained[i].argmax()]] for i in ranked]

    def _explained(self, shapes: np.ndarray) -> Float[np.ndarray, "shapes delays"]:
        features = list(self.landscape.features(shapes, self._time).swapaxes(0, 1))
        total = self.landscape.recording.weight.sum()

        def delayed(series: np.ndarray, against: np.ndarray) -> np.ndarray:
            sums = np.fft.irfft(np.fft.rfft(series, self._size) * against, self._size)
            return sums[:, len(self.delays) - 1 :: -1]

        # Gram-Schmidt on the inner products alone: centre the features, then take each in turn.
        sums = [delayed(f, self._weight) for f in features]
        overlaps = [delayed(f, self._response) for f in features]
        gram = {
            (i, j): delayed(features[i] * features[j], self._weight) - sums[i] * sums[j] / total
            for i in range(len(features))
            for j in range(i, len(features))
        }
        explained = np.zeros_like(sums[0])
        for i, feature in enumerate(features):
            pivot = abs(gram[i, i]) + 1e-10 * (feature**2).sum(1, keepdims=True) + 1e-18
            explained += overlaps[i] ** 2 / pivot
            for j in range(i + 1, len(features)):
                overlaps[j] = overlaps[j] - gram[i, j] / pivot * overlaps[i]
                for k in range(j, len(features)):
                    gram[j, k] = gram[j, k] - gram[i, j] / pivot * gram[i, k]
        return explained

    def time_scales(self, ratio: float) -> Float[np.ndarray, " scales"]:
        """Logs of times from half a bin to half the recording."""
        duration = max(self.landscape.recording.duration, 2 * self.width)
        return np.arange(np.log(self.width / 2), np.log(duration / 2), np.log(ratio))


def search(landscape: Landscape) -> tuple[Candidate, Candidate, list[Point]]:
    """The best massless fit, the best massive one, and the other massive minima that were met."""
    scan = Scan(landscape)
    scales = scan.time_scales(1.5)
    starts = scan.best(np.c_[np.full_like(scales, -np.inf), scales], count=2)
    massless, _ = _refine(landscape, starts, scan.width)

    starts = []
    for zeta, ratio in _GRID.items():
        scales = scan.time_scales(ratio)
        starts += scan.best(np.c_[2 * scales, scales + np.log(2 * zeta)])
    # Beside the massless model's time constant, a second one may be much faster or much slower.
    first, delay = np.exp(massless.point[1]), massless.point[2]
    for second in 0.3, first / 8, first * 8:
        lag = second if second < first else 0
        starts.append(np.array([np.log(first * second), np.log(first + second), delay - lag]))
    massive, others = _refine(landscape, starts, scan.width)
    # The massless model is the massive one's limit, and can be the best that it has.
    return massless, massive if massive.cost < massless.cost else massless, others


def _refine(
    landscape: Landscape, starts: list[Point], stride: float
) -> tuple[Candidate, list[Point]]:
    """Descend from each start on fewer samples, and finish the best on all of them."""

    def near(point: Point) -> Landscape:
        pooled = landscape.around(point)[0].recording
        return replace(landscape, recording=pooled.thinned(_MOST_EXPLORED))

    costs, minima = [], []

    def best_after(starts: Iterable[Point]) -> Point:
        for start in starts:
            pooled = near(start)
            found = pooled.descend(start, tolerance=0.05)
            unpooled = (
                found if pooled.recording is landscape.recording else landscape.at(found.point)
            )
            costs.append(unpooled.cost)
            minima.append(found.point)
        return minima[np.argmin(costs)]

    best = best_after(starts)
    if best[0] > -np.inf:
        # The readout can imitate a shift of up to half a cycle, which leaves minima on both sides.
        shifts = np.exp(best[0] / 2) * np.array([-2.5, -1, 1])
        delays = np.setdiff1d(np.maximum(best[2] + shifts, 0), best[2])
        best = best_after(np.r_[best[:2], delay] for delay in delays)
    pooled = near(best)
    best = pooled.hop(pooled.descend(best), stride=max(stride, 2)).point
    found = landscape.descend(best, tolerance=1e-4)
    was_thinned = len(pooled.recording.time) == _MOST_EXPLORED
    return landscape.hop(found) if was_thinned and landscape.terraced(found) else found, minima
