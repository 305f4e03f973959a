"""Ways to choose which neurons a projection connects."""

import abc
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pcdyn.core.arrays import as_numbers
from pcdyn.core.counts import as_seed
from pcdyn.core.errors import InputError
from pcdyn.spiking.wiring import Wiring, check_synapses

Shape = tuple[int, ...]


class AbstractConnectivity(abc.ABC):
    """A recipe for wiring two populations."""

    @abc.abstractmethod
    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        """The wiring of the projection `name`. If `recurrent`, its populations are one."""


@dataclass(frozen=True)
class AllToAll(AbstractConnectivity):
    """Every source to every target.

    Args:
        self_connections: Whether, within one population, each neuron also connects to itself.
    """

    self_connections: bool = False

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        sizes = n_sources, n_targets = math.prod(source), math.prod(target)
        check_synapses(n_sources * n_targets)
        position = None
        if recurrent and not self.self_connections:
            position = np.flatnonzero(~np.eye(n_sources, dtype=bool))
        sources = np.arange(n_sources)
        return Wiring.build(sources, np.zeros_like(sources), sizes, n_targets, position)


@dataclass(frozen=True, eq=False)
class Edges(AbstractConnectivity):
    """The listed pairs of neurons. Per-synapse weights follow the order of the list.

    Args:
        sources: The flat index of each synapse's source.
        targets: The flat index of each synapse's target.
    """

    sources: Any
    targets: Any

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        sizes = math.prod(source), math.prod(target)
        sources, targets = (
            np.asarray(as_numbers(x, "Edges")) for x in (self.sources, self.targets)
        )
        if sources.ndim != 1 or sources.shape != targets.shape:
            raise InputError(
                f"Edges needs two lists of one length, but got shapes {sources.shape} and "
                f"{targets.shape}."
            )
        check_synapses(sources.size)
        for side, index, size in zip(
            ("sources", "targets"), (sources, targets), sizes, strict=True
        ):
            if index.size and (
                index.dtype.kind not in "iu" or index.min() < 0 or index.max() >= size
            ):
                raise InputError(f"Its {side} must be integers from 0 to {size - 1}.")
        # A well-filled graph is faster as whole rows with gaps.
        width = sizes[1] if 4 * sources.size >= sizes[0] * sizes[1] else 1
        n_blocks = sizes[1] // width
        sources, targets = sources.astype(np.int64), targets.astype(np.int64)
        rows, row = np.unique(sources * n_blocks + targets // width, return_inverse=True)
        position = row * width + targets % width
        if (repeated := np.bincount(position)[position] > 1).any():
            raise InputError(
                f"The edge from {sources[repeated][0]} to {targets[repeated][0]} is listed twice. "
                "List it once, with the sum of the weights."
            )
        return Wiring.build(rows // n_blocks, rows % n_blocks, sizes, width, position)


@dataclass(frozen=True, eq=False)
class Mask(AbstractConnectivity):
    """The true entries of a [target, source] matrix. A bare Boolean array becomes one."""

    mask: Any

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        mask, shape = np.asarray(self.mask), (math.prod(target), math.prod(source))
        if mask.ndim:
            mask = np.asarray(as_numbers(self.mask, "connectivity"))
        if mask.shape != shape or mask.dtype.kind not in "biuf" or not np.isin(mask, (0, 1)).all():
            raise InputError(
                "Its connectivity must be AllToAll, Edges, Random, ReceptiveField or a Boolean "
                f"[target, source] mask of shape {shape}, not {mask.dtype} of shape {mask.shape}."
            )
        return Edges(*np.nonzero(mask.T)).wire(source, target, recurrent, name)


@dataclass(frozen=True)
class Random(AbstractConnectivity):
    """Each pair independently, with the same probability.

    Args:
        probability: The chance that a pair is connected.
        seed: Picks the graph, together with the projection's name, so projections differ.
        self_connections: Whether, within one population, a neuron may connect to itself.
    """

    probability: float
    seed: int = 0
    self_connections: bool = False

    def __post_init__(self) -> None:
        if (
            not isinstance(self.probability, int | float | np.number)
            or not 0 < self.probability <= 1
        ):
            raise InputError(
                f"probability must be above 0 and at most 1, not {self.probability!r}."
            )
        as_seed(self.seed)

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        sizes = n_sources, n_targets = math.prod(source), math.prod(target)
        pairs = n_sources * n_targets
        check_synapses(expected := pairs * self.probability)
        # The gaps between chosen pairs are geometric, so no work goes to the pairs left out.
        enough = int(expected + 12 * math.sqrt(expected) + 50)
        gaps = np.random.default_rng([self.seed, *name.encode()]).geometric(
            self.probability, enough
        )
        chosen = np.cumsum(np.minimum(gaps, pairs + 1)) - 1
        sources, targets = np.divmod(chosen[chosen < pairs], n_targets)
        if recurrent and not self.self_connections:
            sources, targets = sources[sources != targets], targets[sources != targets]
        if self.probability >= 0.25:
            return Edges(sources, targets).wire(source, target, recurrent, name)
        return Wiring.build(sources, targets, sizes, 1)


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
        for name, least in {"size": 1, "stride": 1, "padding": 0}.items():
            value = np.asarray(getattr(self, name))
            if value.shape not in ((), (2,)) or value.dtype.kind not in "iu" or value.min() < least:
                raise InputError(f"{name} must be one or two whole numbers, at least {least}.")
        if not self.centre and (np.asarray(self.size) % 2 == 0).any():
            raise InputError("A window of even size has no centre. Use an odd size.")

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        if len(source) != 3 or len(target) != 3:
            raise InputError(
                "A receptive field joins populations of shape (height, width, channels), but "
                f"these have shapes {source} and {target}."
            )
        size, stride, padding = (
            np.broadcast_to(x, 2) for x in (self.size, self.stride, self.padding)
        )
        fine, coarse = (target, source) if self.transposed else (source, target)
        fitted = tuple(((fine[:2] + 2 * padding - size) // stride + 1).tolist())
        if fitted != coarse[:2]:
            raise InputError(
                f"{self} fits {fitted} windows on {fine[:2]} positions, but the other population "
                f"has {coarse[:2]}. Change the field or the shapes."
            )
        channels, width = source[2], target[2]
        check_synapses(math.prod(fitted) * int(size.prod()) * channels * width)

        grid = np.indices((*fitted, *size)).reshape(4, -1).T
        window, offset = grid[:, :2], grid[:, 2:]
        seen = window * stride + offset - padding
        keep = ((seen >= 0) & (seen < fine[:2])).all(1)
        if not self.centre:
            keep &= (offset != size // 2).any(1)
        window, offset, seen = (
            np.ravel(np.ravel_multi_index(tuple(index[keep].T), shape))
            for index, shape in ((window, fitted), (offset, tuple(size)), (seen, fine[:2]))
        )
        place, block = (window, seen) if self.transposed else (seen, window)

        sources = (place[:, None] * channels + np.arange(channels)).ravel()
        kernel_rows = (offset[:, None] * channels + np.arange(channels)).ravel()
        blocks = np.repeat(block, channels)
        order = np.lexsort((sources, blocks))
        sources, blocks, kernel_rows = sources[order], blocks[order], kernel_rows[order]

        position = None
        if recurrent and not self.self_connections and (own := sources // width == blocks).any():
            present = np.ones((len(sources), width), bool)
            present[own, sources[own] % width] = False
            position = np.flatnonzero(present)
        sizes = math.prod(source), math.prod(target)
        shared_rows = kernel_rows if self.shared else None
        kernel_shape = (*size.tolist(), channels)
        return Wiring.build(sources, blocks, sizes, width, position, shared_rows, kernel_shape)
