"""Connectivity through a sliding window, as in a convolution."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.spiking.connectivity import AbstractConnectivity, Shape, population_sizes
from pcdyn.spiking.wiring import Wiring, check_synapses


class _Taps(NamedTuple):
    """Every entry of every window that falls on the image. All are flat indices.

    Attributes:
        window: Which window it belongs to.
        entry: Where it lies within that window.
        pixel: The position of the image that it falls on.
    """

    window: np.ndarray
    entry: np.ndarray
    pixel: np.ndarray


@dataclass(frozen=True)
class ReceptiveField(AbstractConnectivity):
    """Each target hears all channels in a window, between (height, width, channels) populations.

    Args:
        size: The window's side, or its (height, width).
        stride: The shift between the windows of neighbouring targets.
        padding: How far windows overhang the edge.
        shared: Whether all positions use, and learn, one kernel for each feature.
        transposed: Whether the windows lie on the targets, as for feedback along another field.
        centre: Whether the middle of the window is included.
        self_connections: Whether, within one population, each neuron also connects to itself.
    """

    size: int | tuple[int, int]
    stride: int | tuple[int, int] = 1
    padding: int | tuple[int, int] = 0
    shared: bool = False
    transposed: bool = False
    centre: bool = True
    self_connections: bool = False

    def __post_init__(self) -> None:
        _check_lengths(self.size, "size", least=1)
        _check_lengths(self.stride, "stride", least=1)
        _check_lengths(self.padding, "padding", least=0)
        if not self.centre and (np.asarray(self.size) % 2 == 0).any():
            raise InputError("A window of even size has no centre. Use an odd size.")

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        if len(source) != 3 or len(target) != 3:
            raise InputError(
                "A receptive field joins populations of shape (height, width, channels), but "
                f"these have shapes {source} and {target}."
            )

        # The windows lie on one population, the image. The other has a position for each window.
        image, other = (target, source) if self.transposed else (source, target)
        windows = self._windows_on(image[:2])
        if windows != other[:2]:
            raise InputError(
                f"{self} fits {windows} windows on {image[:2]} positions, but the other population "
                f"has {other[:2]}. Change the field or the shapes."
            )

        channels = source[2]
        features = target[2]
        kernel_shape = (*_as_pair(self.size).tolist(), channels)
        check_synapses(math.prod(windows) * math.prod(kernel_shape) * features)

        taps = self._taps(windows, image[:2])
        source_position = taps.window if self.transposed else taps.pixel
        target_position = taps.pixel if self.transposed else taps.window

        # Each tap makes a row for each channel. A block is the features at one target position.
        sources = _with_channels(source_position, channels)
        kernel_rows = _with_channels(taps.entry, channels)
        blocks = np.repeat(target_position, channels)

        by_block = np.lexsort((sources, blocks))
        sources = sources[by_block]
        kernel_rows = kernel_rows[by_block]
        blocks = blocks[by_block]

        position = None
        if recurrent and not self.self_connections:
            position = _places_without_self(sources, blocks, features)
        return Wiring.build(
            sources,
            blocks,
            population_sizes(source, target),
            width=features,
            position=position,
            kernel_row=kernel_rows if self.shared else None,
            kernel_shape=kernel_shape,
        )

    def _windows_on(self, image: Shape) -> Shape:
        """How many windows fit down and across an image of this (height, width)."""
        padded = np.asarray(image) + 2 * _as_pair(self.padding)
        counts = (padded - _as_pair(self.size)) // _as_pair(self.stride) + 1
        return tuple(counts.tolist())

    def _taps(self, windows: Shape, image: Shape) -> _Taps:
        """The entries of a grid of `windows` that fall on the image, and not on its padding."""
        size = _as_pair(self.size)

        # These three have a (y, x) for each entry of each window.
        every_entry = np.indices((*windows, *size)).reshape(4, -1).T
        window = every_entry[:, :2]
        entry = every_entry[:, 2:]
        pixel = window * _as_pair(self.stride) + entry - _as_pair(self.padding)

        is_kept = ((pixel >= 0) & (pixel < image)).all(axis=1)
        if not self.centre:
            is_kept &= (entry != size // 2).any(axis=1)
        return _Taps(
            window=_flat_indices(window[is_kept], windows),
            entry=_flat_indices(entry[is_kept], tuple(size)),
            pixel=_flat_indices(pixel[is_kept], image),
        )


def _check_lengths(given: int | tuple[int, int], name: str, least: int) -> None:
    lengths = np.asarray(given)
    if lengths.shape not in ((), (2,)) or lengths.dtype.kind not in "iu" or lengths.min() < least:
        raise InputError(f"{name} must be one or two whole numbers, at least {least}.")


def _as_pair(lengths: int | tuple[int, int]) -> np.ndarray:
    """A (height, width), from that or from one length for both."""
    return np.broadcast_to(lengths, 2)


def _flat_indices(points: np.ndarray, shape: Shape) -> np.ndarray:
    """The row-major index of each (y, x)."""
    return np.asarray(np.ravel_multi_index((points[:, 0], points[:, 1]), shape))


def _with_channels(positions: np.ndarray, channels: int) -> np.ndarray:
    """The flat index of every channel at each of these positions."""
    return (positions[:, None] * channels + np.arange(channels)).ravel()


def _places_without_self(sources: np.ndarray, blocks: np.ndarray, width: int) -> np.ndarray | None:
    """The places of the rows, less those from a neuron to itself. None if there are no such."""
    own_block, own_column = np.divmod(sources, width)
    reaches_self = own_block == blocks
    if not reaches_self.any():
        return None

    present = np.ones((len(sources), width), bool)
    present[reaches_self, own_column[reaches_self]] = False
    return np.flatnonzero(present)
