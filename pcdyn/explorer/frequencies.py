"""A model's gain over frequency, and the frequencies at which a plot of it misses nothing.

Frequencies are in cycles per unit of the model's time, and poles in radians per unit.
"""

import numpy as np
from jaxtyping import Complex, Float

import pcdyn as pc
from pcdyn.explorer.settings import LAYERS

Frequencies = Float[np.ndarray, " frequencies"]
Poles = Complex[np.ndarray, " poles"]

GRID_SIZE = 360
"""`frequency_response` is always given this many frequencies at once, so that it compiles once."""

LOG_GRID = np.geomspace(1e-3, 1e3, GRID_SIZE)
"""The range of frequencies that the page shows, evenly spaced on its logarithmic axis."""

_MAX_RESONANCES = 3
# Where a peak is sampled, in half-widths from its top: closely there, and well down its flanks.
_ACROSS_PEAK = np.sinh(np.linspace(-5, 5, 61))

# With the slider θ at 0, nothing predicts the stimulus and every gain is 0. Their ratios must still
# be defined.
_TINY_GAIN = 1e-30
_TINY_WEIGHT = 1e-9  # Keeps the running total rising where the gain is flat, as `interp` needs.


def transfer_function(
    model: pc.Hierarchy, frequencies: Frequencies
) -> Complex[np.ndarray, "layers frequencies"]:
    """The complex gain from the stimulus to each layer's state.

    The number of frequencies must be a multiple of `GRID_SIZE`.
    """
    blocks = []
    for block in np.split(frequencies, len(frequencies) // GRID_SIZE):
        gains = pc.frequency_response(model, block, record="*.state")
        blocks.append(np.array([gains[f"{layer}.state"] for layer in LAYERS]))
    return np.hstack(blocks)


def resolving_grid(model: pc.Hierarchy, poles: Poles) -> Frequencies:
    """Twice `GRID_SIZE` frequencies that miss no peak and no notch, however narrow. Not sorted."""
    for_peaks = _grid_for_peaks(poles)
    for_notches = _grid_where_gain_changes(model, for_peaks)
    return np.concatenate([for_peaks, for_notches])


def _grid_for_peaks(poles: Poles) -> Frequencies:
    """`GRID_SIZE` rising frequencies: some around each sharp resonance, and the rest spread out."""
    # A resonance is a conjugate pair of poles. The nearer to the imaginary axis, the sharper it is.
    resonances = poles[np.imag(poles) > 0]
    sharpest = resonances[np.argsort(np.angle(resonances))[:_MAX_RESONANCES]]

    # A pole's imaginary part is where its peak lies, and its real part is the peak's half-width.
    centres = np.imag(sharpest)[:, None]
    half_widths = np.real(sharpest)[:, None]
    around_peaks = (centres + half_widths * _ACROSS_PEAK).ravel() / (2 * np.pi)

    lowest, highest = LOG_GRID[[0, -1]]
    around_peaks = around_peaks[(around_peaks > lowest) & (around_peaks < highest)]
    spread_out = np.geomspace(lowest, highest, GRID_SIZE - len(around_peaks))
    return np.sort(np.concatenate([around_peaks, spread_out]))


def _grid_where_gain_changes(model: pc.Hierarchy, grid: Frequencies) -> Frequencies:
    """As many frequencies again as a rising grid has, crowded where the gain changes most on it.

    This finds the notches, which have no pole to mark them.
    """
    gains = transfer_function(model, grid).astype(complex) + _TINY_GAIN
    # The logarithm of a complex ratio holds the change both in size and in phase.
    changes = abs(np.log(gains[:, 1:] / gains[:, :-1])).max(axis=0)

    # Even steps in the running total give each interval of the grid points in line with its weight.
    # The square gives most of them to the few intervals with a large change.
    weights = changes**2 + _TINY_WEIGHT
    running_total = np.append(0, np.cumsum(weights))
    even_steps = np.linspace(0, running_total[-1], len(grid))
    return np.interp(even_steps, running_total, grid)
