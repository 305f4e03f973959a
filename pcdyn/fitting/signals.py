"""An observed signal: its samples from all conditions in one table, and the model's for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from pcdyn.core.errors import InputError
from pcdyn.fitting.evaluator import Rows, Values
from pcdyn.fitting.projection import Explained, Readouts, as_it_is, by_readout

Table = Float[np.ndarray, "channels n"]
Terms = Float[np.ndarray, "1+values terms n"]
"""A signal's terms at its samples, and then their derivatives by each of the fit's values."""

# A mixture of channels that varies by less than this share of the largest is empty, as the sum of
# EEG channels is after an average reference. It is above the rounding of float32.
_MIN_COMPONENT = 1e-6
# Channels whose sizes differ by more than this factor are in different units.
_MAX_SIZE_RATIO = 1e5


class Piece(NamedTuple):
    """One condition's part of a signal.

    Attributes:
        condition: Its number.
        samples: For each datum, its place among the model's times. Without a readout, it is the
            place among units × times.
        size: The number of its data.
        shape: That of one sample as the user gave it, and so as it is predicted.
        gain: The place of its gain among the values, if that is free.
        offset: The same for its offset.
    """

    condition: int
    samples: Int[np.ndarray, " n"] | slice
    size: int
    shape: tuple[int, ...]
    gain: int | None = None
    offset: int | None = None


@dataclass(frozen=True)
class Signal:
    """Everything that was observed under one name.

    Attributes:
        data: The samples that exist, run after run. Without a readout, there is one channel, and
            each unit is a run.
        runs: The times of each run, in sampling intervals.
        pieces: The conditions, in the order of their runs.
        weight: The factor of its squared errors, or of each one.
        axes: Orthonormal mixtures of the user's channels. `data` holds those.
        levels: What they leave of each of the user's channels, which is a constant.
        max_share: The share of Nyquist's frequency up to which it counts under fitted noise.
    """

    name: str
    data: Table
    runs: list[np.ndarray]
    pieces: list[Piece]
    has_readout: bool
    weight: float | Float[np.ndarray, " n"] = 1.0
    axes: Float[np.ndarray, "channels given"] | None = None
    levels: Float[np.ndarray, " given"] | None = None
    max_share: float = math.inf

    def terms(
        self, rows: list[Rows], places: list[Int[np.ndarray, " own"]], values: Values
    ) -> Terms:
        """From each piece's rows, and the places of the values that they have derivatives by."""
        parts = []
        for piece, own_rows, own_places in zip(self.pieces, rows, places, strict=True):
            if not self.has_readout:
                own_rows = own_rows.reshape(len(own_rows), 1, -1)
            part = by_all_values(own_rows[..., piece.samples], own_places, len(values))
            parts.append(_scaled(part, piece, values))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def explain(self, data: Table, terms: Terms, constant: Float[np.ndarray, " n"]) -> Explained:
        """Least squares, after the data, the terms and a `constant` of 1 were weighted alike."""
        return by_readout(data, terms, constant) if self.has_readout else as_it_is(data, terms)

    def least_squares(self, terms: Terms) -> Explained:
        """What the terms explain of the data, with each sample times the root of its weight."""
        if np.ndim(self.weight) == 0 and self.weight == 1:
            return self.explain(self.data, terms, self.root_weight)
        return self.explain(
            self.data * self.root_weight, terms * self.root_weight, self.root_weight
        )

    @cached_property
    def root_weight(self) -> Float[np.ndarray, " n"]:
        """That of each sample."""
        return np.sqrt(self.weight) * np.ones(self.data.shape[1])

    def in_given_channels(self, readouts: Readouts) -> Readouts:
        """Those of the user's channels, from those of the mixtures."""
        if self.axes is None or self.levels is None:
            return readouts
        baselines = self.axes.T @ readouts.baselines + self.levels
        return Readouts(self.axes.T @ readouts.weights, baselines)


def by_all_values(rows: Terms, places: Int[np.ndarray, " own"], count: int) -> Terms:
    """From derivatives by the values at `places` to derivatives by all."""
    if len(places) == count:
        return rows
    widened = np.zeros((1 + count, *rows.shape[1:]))
    widened[0] = rows[0]
    widened[1 + places] = rows[1:]
    return widened


def _scaled(rows: Terms, piece: Piece, values: Values) -> Terms:
    """gain × signal + offset, with its derivatives."""
    signal = rows[0]
    if piece.gain is not None:
        rows = values[piece.gain] * rows
        rows[1 + piece.gain] += signal
    if piece.offset is not None:
        rows[0] += values[piece.offset]
        rows[1 + piece.offset] += 1
    return rows


class Observation(NamedTuple):
    """One condition's data for a signal, as the user gave them, and its number of times."""

    data: np.ndarray
    times: int


def direct_signal(
    name: str, observations: Mapping[int, Observation], shape: tuple[int, ...], weight: float
) -> Signal:
    """A signal that the model records itself, with samples of this `shape`."""
    samples, runs, pieces = [], [], []
    for condition, (data, times) in observations.items():
        given_shape = _sample_shape(name, data.shape, times, shape)
        units = math.prod(shape)
        by_run = data.reshape(-1, times, units).swapaxes(1, 2)  # [trials, units, times]
        is_seen = ~np.isnan(by_run)
        samples.append(by_run[is_seen])
        runs += _runs(is_seen.reshape(-1, times))
        places = _places(is_seen.reshape(-1, units * times))
        pieces.append(Piece(condition, places, int(is_seen.sum()), given_shape))
    return Signal(name, np.concatenate(samples)[None], runs, pieces, False, weight)


def signal_with_readout(
    name: str, observations: Mapping[int, Observation], weight: float
) -> Signal:
    """A signal of any number of channels. A time at which one of them is missing is left out."""
    samples, runs, pieces = [], [], []
    for condition, (data, times) in observations.items():
        shape = _channel_shape(name, data.shape, times)
        trials = data.reshape(-1, times, math.prod(shape))
        is_seen = ~np.isnan(trials.sum(axis=-1))
        if not is_seen.any():
            raise InputError(
                f"At no time are all channels of {name} present. Leave out the empty channels."
            )
        samples.append(trials[is_seen])
        runs += _runs(is_seen)
        pieces.append(Piece(condition, _places(is_seen), int(is_seen.sum()), shape))

    counts = sorted({part.shape[1] for part in samples})
    if len(counts) > 1:
        raise InputError(f"The conditions have {counts} channels of {name}. Give each the same.")
    data = np.concatenate(samples).T
    axes = _independent_axes(name, data)
    means = data.mean(axis=1)
    levels = means - axes.T @ (axes @ means)
    return Signal(name, axes @ data, runs, pieces, True, weight, axes, levels)


def _sample_shape(
    name: str, given: tuple[int, ...], times: int, shape: tuple[int, ...]
) -> tuple[int, ...]:
    """The model's shape of a sample, or that without its last axis if the data leave it out."""
    allowed = [shape, shape[:-1]] if shape[-1:] == (1,) else [shape]
    for sample_shape in allowed:
        if (times, *sample_shape) in (given, given[1:]):
            return sample_shape
    raise InputError(
        f"The observed {name} has shape {given}, but the model gives {(times, *shape)}. "
        "Give that shape, with an extra first axis if there are several trials."
    )


def _channel_shape(name: str, given: tuple[int, ...], times: int) -> tuple[int, ...]:
    if given == (times,):
        return ()
    if len(given) in (2, 3) and given[-2] == times:
        return given[-1:]
    # Rows could be trials or channels, which give different fits.
    raise InputError(
        f"The observed {name} has shape {given}, and there are {times} times. With a Readout, give "
        "(times,), (times, channels) or (trials, times, channels). Transpose channels × times, or "
        "add a last axis to trials × times."
    )


def _runs(is_seen: Bool[np.ndarray, "runs times"]) -> list[np.ndarray]:
    return [np.flatnonzero(run) for run in is_seen if run.any()]


def _places(is_seen: Bool[np.ndarray, "trials places"]) -> Int[np.ndarray, " n"] | slice:
    """The place of each sample in its trial. A slice spares a copy at every evaluation."""
    return slice(None) if len(is_seen) == 1 and is_seen.all() else np.nonzero(is_seen)[1]


def _independent_axes(name: str, data: Table) -> Float[np.ndarray, "components channels"]:
    """Mixtures of the channels whose noise is nearly uncorrelated.

    Neighbouring electrodes share their noise, and taken as independent they would count it many
    times. Differences in time are mostly noise, and depend on no model, so these are their
    principal axes.
    """
    changes = np.diff(data)
    sizes = np.linalg.norm(changes, axis=1)
    if not sizes.any():
        raise InputError(f"The observed {name} is flat, so there is nothing to fit.")
    if sizes.max() > _MAX_SIZE_RATIO * sizes[sizes > 0].min():
        raise InputError(
            f"Channel {sizes.argmax()} of {name} is over {_MAX_SIZE_RATIO:,.0f} times as large as "
            "another. Give each kind of sensor a signal of its own, and leave out dead channels."
        )
    if len(data) == 1:
        return np.ones((1, 1))
    powers, axes = np.linalg.eigh(changes @ changes.T)
    kept = powers > _MIN_COMPONENT**2 * powers[-1]
    return axes[:, kept].T[::-1]
