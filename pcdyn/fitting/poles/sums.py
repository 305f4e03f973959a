"""The response to a train at the sample times, at a cost linear in breakpoints and samples.

Each mode has a state z = Σ weight · exp(rate · age) over the breakpoints so far. The response's
derivatives also need ∂z/∂rate. A recurrence gives both at each breakpoint, and they decay freely
from there to the samples.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int
from scipy.linalg.lapack import ztbtrs  # pyright: ignore[reportAttributeAccessIssue]

from pcdyn.fitting.poles.kernels import Kernel
from pcdyn.fitting.poles.trains import Train, advanced

Times = Float[np.ndarray, " times"]
Rates = Complex[np.ndarray, " modes"]
States = Complex[np.ndarray, "2 channels modes times"]
"""z and ∂z/∂rate."""

# Modes are taken in chunks whose states hold about so many numbers.
_CHUNK_NUMBERS = 2**18
# A block of fewer samples than this saves no time.
_MIN_BLOCK = 8
# Among so many ages, finding the distinct ones costs less than their exponentials.
_MIN_SORTED_AGES = 512
# Below this exponent a mode is taken as 0, since subnormal numbers are slow to multiply.
_MIN_EXPONENT = -100
# Samples are even if each is within so many rounding units of an even grid.
_EVEN_ROUNDING_UNITS = 16


class Samples(NamedTuple):
    """The sample times, and their spacing if it is even."""

    ts: Times
    spacing: float | None

    @classmethod
    def of(cls, ts: Times) -> "Samples":
        if ts.size < 2:
            return cls(ts, None)
        grid, spacing = np.linspace(ts[0], ts[-1], ts.size, retstep=True)
        rounding = _EVEN_ROUNDING_UNITS * np.spacing(abs(ts).max())
        return cls(ts, float(spacing) if abs(ts - grid).max() <= rounding else None)


class _Ages:
    """Times for which modes decay. On a grid few of them differ, and each is worked out once."""

    def __init__(self, ages: Times) -> None:
        self.ages = ages
        self._distinct = ages
        self._places: slice | np.ndarray = slice(None)
        if ages.size >= _MIN_SORTED_AGES:
            self._distinct, self._places = np.unique(ages, return_inverse=True)

    def decays(self, rates: Rates) -> Complex[np.ndarray, "modes times"]:
        exponents = rates[:, None] * self._distinct
        is_gone = np.real(exponents) < _MIN_EXPONENT
        return np.exp(exponents, out=np.zeros_like(exponents), where=~is_gone)[:, self._places]


class _Blocks(NamedTuple):
    """Runs of even samples with no breakpoint among them, which share one table of exponentials.

    Attributes:
        firsts: The first sample of each.
        offsets: The time from there to each sample of a full block.
        is_sample: Which places of the blocks, laid end to end, hold a sample.
    """

    firsts: Int[np.ndarray, " blocks"]
    offsets: Times
    is_sample: np.ndarray


def add_response(
    out: Float[np.ndarray, "rows outputs samples"], kernel: Kernel, train: Train, samples: Samples
) -> None:
    """Add a kernel's response to a train. A sample at a breakpoint comes after it."""
    bounds = np.append(np.searchsorted(samples.ts, train.times), samples.ts.size)
    if bounds[0] == samples.ts.size:
        return
    out = out[..., bounds[0] :]
    counts = np.diff(bounds)  # Of the samples from each breakpoint to the next.
    latest = np.repeat(np.arange(counts.size), counts)
    ages = samples.ts[bounds[0] :] - train.times[latest]

    if max(train.jumps) >= 0:
        out += _steady_part(kernel, train, latest, ages)

    blocks = _blocks(counts, samples.spacing)
    if blocks is not None:
        latest = latest[blocks.firsts]
        ages = ages[blocks.firsts]
    intervals = _Ages(np.diff(train.times))
    since_latest = _Ages(ages)

    rows, outputs, channels, modes = kernel.amplitudes.shape
    width = channels if blocks is None else max(channels, rows * outputs)
    chunk_size = max(_CHUNK_NUMBERS // max(channels * counts.size, width * ages.size), 1)
    for first in range(0, modes, chunk_size):
        chunk = slice(first, first + chunk_size)
        rates = kernel.rates[0, chunk]
        states = _at_breakpoints(rates, train, intervals).take(latest, axis=3)
        states[1] += ages * states[0]
        states *= since_latest.decays(rates)

        # The outputs are the real part of these weights times the states.
        amplitudes = kernel.amplitudes[..., chunk]
        by_rate = amplitudes[0] * kernel.rates[:, None, None, chunk]
        by_rate[0] = 0
        weights = np.stack([amplitudes, by_rate], axis=2).reshape(rows * outputs, 2, channels, -1)
        if blocks is None:
            part = np.real(weights.reshape(rows * outputs, -1) @ states.reshape(-1, ages.size))
        else:
            part = _by_block(weights, states, rates, blocks)
        out += part.reshape(out.shape)


def _steady_part(
    kernel: Kernel, train: Train, latest: Int[np.ndarray, " samples"], ages: Times
) -> Float[np.ndarray, "rows outputs samples"]:
    derivatives = train.derivatives().take(latest, axis=2)
    orders = len(derivatives)
    signal = np.concatenate([advanced(derivatives[order:], ages) for order in range(orders)])
    rows, outputs = kernel.steady.shape[:2]
    coefficients = kernel.steady[:, :, :orders].reshape(rows * outputs, -1)
    return np.dot(coefficients, signal).reshape(rows, outputs, -1)


def _at_breakpoints(rates: Rates, train: Train, intervals: _Ages) -> States:
    """The states just after each breakpoint."""
    channels = len(next(iter(train.jumps.values())))
    states = np.zeros((2, channels, rates.size, train.times.size), complex)
    for order, jumps in train.jumps.items():
        # The response to a ramp is the integral of that to a step, which divides it by the rate.
        weights = jumps[:, None] * rates[:, None] ** -order
        states[0] += weights
        if order:
            states[1] += weights * (-order / rates[:, None])
    if train.times.size == 1:
        return states

    # z[j] = decay[j] z[j − 1] + weight[j] is a bidiagonal system, with the modes end to end.
    decays = intervals.decays(rates)
    band = np.zeros((rates.size, train.times.size, 2), complex)
    band[:, :-1, 1] = -decays

    def accumulated(weights: np.ndarray) -> np.ndarray:
        columns = weights.reshape(channels, -1).T
        solved, _ = ztbtrs(band.reshape(-1, 2).T, columns, uplo="L", diag="U", overwrite_b=True)
        return solved.T.reshape(weights.shape)

    states[0] = accumulated(states[0])
    states[1, ..., 1:] += intervals.ages * decays * states[0, ..., :-1]
    states[1] = accumulated(states[1])
    return states


def _blocks(counts: Int[np.ndarray, " breakpoints"], spacing: float | None) -> _Blocks | None:
    """Blocks for so many samples after each breakpoint, or None if they would not pay."""
    total = int(counts.sum())
    size = min(2 * math.isqrt(total), total // np.count_nonzero(counts))
    if spacing is None or size < _MIN_BLOCK:
        return None

    per_breakpoint = -(-counts // size)
    lengths = np.full(per_breakpoint.sum(), size)
    has_samples = counts > 0
    last_blocks = np.cumsum(per_breakpoint)[has_samples] - 1
    lengths[last_blocks] = (counts[has_samples] - 1) % size + 1
    places = np.arange(size)
    is_sample = places < lengths[:, None]
    return _Blocks(np.cumsum(lengths) - lengths, spacing * places, is_sample.ravel())


def _by_block(
    weights: Complex[np.ndarray, "series 2 channels modes"],
    states: States,
    rates: Rates,
    blocks: _Blocks,
) -> Float[np.ndarray, "series samples"]:
    """The outputs from the states at the first sample of each block.

    Within a block they are (α + β · offset) exp(rate · offset), summed over the modes.
    """
    series, _, channels, modes = weights.shape
    weights = weights.transpose(3, 0, 1, 2)
    states = states.transpose(2, 0, 1, 3)
    alpha = weights.reshape(modes, series, 2 * channels) @ states.reshape(modes, 2 * channels, -1)
    beta = weights[:, :, 1] @ states[:, 0]
    coefficients = np.concatenate([alpha, beta]).reshape(2 * modes, -1).T.copy()

    decays = _Ages(blocks.offsets).decays(rates)
    table = np.concatenate([decays, decays * blocks.offsets]).T.conj().copy()
    # The real part of a product with a conjugate is the dot product of the pairs of floats.
    padded = coefficients.view(float) @ table.view(float).T
    return padded.reshape(series, -1).compress(blocks.is_sample, axis=1)
