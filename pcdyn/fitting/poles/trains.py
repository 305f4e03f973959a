"""An input as a train of impulses, steps and ramps."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.poles.readings import GAUSS_POINTS, LONG_AGO, Form

# On a piece shorter than this share of the clock's reading, a slope would be mostly rounding.
_MIN_PIECE = 1e-13


class Train(NamedTuple):
    """A signal that is 0 at first, and a polynomial between its breakpoints.

    Attributes:
        times: The breakpoints, in order.
        jumps: By the order of a derivative, how much it jumps at each. Order 0 is a step, 1 is a
            ramp, and −1 is an impulse.
    """

    times: Float[np.ndarray, " breakpoints"]
    jumps: dict[int, Float[np.ndarray, "channels breakpoints"]]

    def pruned(self) -> "Train":
        """The same signal, without the breakpoints and the orders at which nothing jumps."""
        is_jump = {order: jumps.any(axis=0) for order, jumps in self.jumps.items()}
        kept = np.flatnonzero(np.logical_or.reduce(list(is_jump.values())))
        jumps = {order: x[:, kept] for order, x in self.jumps.items() if is_jump[order].any()}
        return Train(self.times[kept], jumps)

    def delayed(self, lag: float) -> "Train":
        return Train(self.times + lag, self.jumps)

    def level_before(self, time: float) -> Float[np.ndarray, " channels"] | float:
        """The value just before a time."""
        count = np.searchsorted(self.times, time)
        ages = time - self.times[:count]
        terms = [x[:, :count] @ ages**order for order, x in self.jumps.items() if order >= 0]
        return sum(terms, 0.0)

    def between(self, start: float, end: float) -> "Train":
        """What a train of steps and ramps adds to its `level_before` the start, until the end."""
        first = np.searchsorted(self.times, start)
        last = np.searchsorted(self.times, end, side="right")
        times = self.times[first:last]
        jumps = {order: x[:, first:last] for order, x in self.jumps.items()}
        if 1 not in jumps or first == 0:
            return Train(times, jumps)

        # The slope that the signal has at the start becomes a ramp that begins there.
        jumps = {order: np.insert(x, 0, 0, axis=1) for order, x in jumps.items()}
        jumps[1][:, 0] = self.jumps[1][:, :first].sum(axis=1)
        return Train(np.append(start, times), jumps)

    def blurred(self, width: float) -> "Train":
        """The signal's mean over a centred window. Each step becomes a ramp of that width."""
        if width == 0:
            return self
        times = np.concatenate([self.times - width / 2, self.times + width / 2])
        in_order = np.argsort(times, kind="stable")
        jumps = {
            order + 1: np.hstack([x, -x])[:, in_order] / width for order, x in self.jumps.items()
        }
        return Train(times[in_order], jumps)

    def derivatives(self) -> Float[np.ndarray, "orders channels breakpoints"]:
        """The value and its derivatives just after each breakpoint. Impulses are left out."""
        degree = max(self.jumps)
        channels = len(self.jumps[degree])
        found = np.zeros((degree + 1, channels, self.times.size))
        intervals = np.diff(self.times)
        for order in range(degree, -1, -1):
            changes = found[order]
            changes[:, 1:] = advanced(found[order:, :, :-1], intervals)
            changes += self.jumps.get(order, 0)
            np.cumsum(changes, axis=1, out=changes)
        return found


def advanced(
    derivatives: Float[np.ndarray, "orders channels times"], ages: Float[np.ndarray, " times"]
) -> Float[np.ndarray, "channels times"]:
    """The value of a Taylor series after these times, by Horner's rule."""
    value = derivatives[-1]
    for order in range(len(derivatives) - 1, 0, -1):
        value = derivatives[order - 1] + value * (ages / order)
    return value


def trains_of(form: Form, table: Float[np.ndarray, "rows pieces entries"]) -> dict[int, Train]:
    """The input at row 0, and its derivatives at those other rows that have any.

    `table` is from `readings.read`.
    """
    if form is Form.STEPWISE:
        in_order = np.argsort(table[0, :, 0], kind="stable")
        table = table[:, in_order[~np.isinf(table[0, in_order, 0])]]  # Infinity is padding.
    breakpoints = table[:, :, 0]
    levels = table[:, :, 1:].transpose(0, 2, 1)
    times = breakpoints[0].copy()

    if form is Form.STEPWISE:
        jumps = {0: _differences(levels)}
    else:
        jumps = _line_jumps(times, levels)
        times[0] = LONG_AGO

    trains = {}
    for row in np.flatnonzero(table.any(axis=(1, 2))).tolist():
        own = {order: x[row] for order, x in jumps.items()}
        if row > 0:
            # To delay a step a little is to subtract an impulse.
            own[-1] = -jumps[0][0] * breakpoints[row]
        trains[row] = Train(times, own).pruned()
    return trains


def _line_jumps(
    times: Float[np.ndarray, " pieces"], levels: Float[np.ndarray, "rows 2*channels pieces"]
) -> dict[int, Float[np.ndarray, "rows channels pieces"]]:
    """The steps and the ramps that join each piece's line through its two Gauss points."""
    early, late = np.split(levels, 2, axis=1)
    lengths = np.diff(times, append=times[-1])
    has_length = lengths > _MIN_PIECE * abs(times).max()
    spacing = np.where(has_length, lengths * (GAUSS_POINTS[1] - GAUSS_POINTS[0]), np.inf)
    slopes = (late - early) / spacing

    at_start = early - slopes * (lengths * GAUSS_POINTS[0])
    at_end = at_start + slopes * lengths
    steps = at_start.copy()
    steps[..., 1:] -= at_end[..., :-1]
    return {0: steps, 1: _differences(slopes)}


def _differences(levels: Float[np.ndarray, "... pieces"]) -> Float[np.ndarray, "... pieces"]:
    """Each level less the one before it, and the first as it is."""
    differences = levels.copy()
    differences[..., 1:] -= levels[..., :-1]
    return differences
