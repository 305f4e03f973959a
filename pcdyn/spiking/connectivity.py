"""Ways to choose which neurons a projection connects."""

import abc
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pcdyn.core.arrays import as_numbers
from pcdyn.core.counts import as_count, as_seed
from pcdyn.core.errors import InputError
from pcdyn.spiking.wiring import Wiring, check_synapses, index_type, repeated

Shape = tuple[int, ...]
_CHUNK = 2**20  # Synapses that are drawn at once.


class Span(tuple[int]):
    """The shape of a slice of a population, which also knows the number of its `first` unit."""

    first: int


def offset(source: Shape, target: Shape) -> int:
    """Within one population, source i is target i + this."""
    return getattr(source, "first", 0) - getattr(target, "first", 0)


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, *name.encode()])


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
            position = np.flatnonzero(~np.eye(*sizes, offset(source, target), bool))
        sources = np.arange(n_sources)
        return Wiring.build(sources, np.zeros_like(sources), sizes, n_targets, position)


@dataclass(frozen=True, eq=False)
class Edges(AbstractConnectivity):
    """The listed pairs of neurons. Per-synapse weights follow the order of the list.

    Args:
        sources: The flat index of each synapse's source.
        targets: The flat index of each synapse's target.
        repeats: Whether a pair may be listed several times, for several synapses.
    """

    sources: Any
    targets: Any
    repeats: bool = False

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
        wiring = Wiring.of_pairs(sources, targets, sizes)
        if not self.repeats and wiring.width == 1:
            sources, targets = wiring.sources(np), np.asarray(wiring.block)
            for k in np.flatnonzero(repeated(sources, targets))[:1]:
                raise InputError(
                    f"The edge from {sources[k]} to {targets[k]} is listed twice. List it once, "
                    "with the sum of the weights, or pass repeats=True for several synapses."
                )
        return wiring


@dataclass(frozen=True)
class OneToOne(AbstractConnectivity):
    """Each source to the target of the same number."""

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        sizes = math.prod(source), math.prod(target)
        if sizes[0] != sizes[1]:
            raise InputError(f"OneToOne needs as many sources as targets, but these are {sizes}.")
        return Wiring.build(np.arange(sizes[0]), np.arange(sizes[0]), sizes, 1)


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
                "Its connectivity must be one such as AllToAll() or Random(0.1), or a Boolean "
                f"[target, source] mask of shape {shape}, not {mask.dtype} of shape {mask.shape}."
            )
        sources, targets = np.nonzero(mask.T)
        return Edges(sources, targets).wire(source, target, recurrent, name)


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
        enough, rng = int(expected + 12 * math.sqrt(expected) + 50), _generator(self.seed, name)
        sources, targets = np.empty(enough, "int32"), np.empty(enough, index_type(n_targets))
        last, count = -1, 0
        for start in range(0, enough, _CHUNK):
            gaps = rng.geometric(self.probability, min(_CHUNK, enough - start))
            chosen = last + np.cumsum(np.minimum(gaps, pairs + 1))
            last = min(chosen[-1], pairs)
            (row, column) = np.divmod(chosen[chosen < pairs], n_targets)
            if recurrent and not self.self_connections:
                is_other = row + offset(source, target) != column
                row, column = row[is_other], column[is_other]
            sources[count : count + len(row)], targets[count : count + len(row)] = row, column
            count += len(row)
        if self.probability >= 0.25:
            return Wiring.of_pairs(sources[:count], targets[:count], sizes)
        return Wiring.build(sources[:count], targets[:count], sizes, 1)


@dataclass(frozen=True)
class FixedInDegree(AbstractConnectivity):
    """Each target hears the same number of different sources, chosen at random.

    Args:
        n: That number.
        seed: Picks the graph, together with the projection's name, so projections differ.
        self_connections: Whether, within one population, a neuron may connect to itself.
    """

    n: int
    seed: int = 0
    self_connections: bool = False

    def __post_init__(self) -> None:
        as_count(self.n, "FixedInDegree's n")
        as_seed(self.seed)

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        sizes = n_sources, n_targets = math.prod(source), math.prod(target)
        check_synapses(self.n * n_targets)
        own = np.arange(n_targets) - offset(source, target)
        skips = (own >= 0) & (own < n_sources) & (recurrent and not self.self_connections)
        if self.n > (most := n_sources - skips.any()):
            raise InputError(f"Each target is to hear {self.n} sources, but can hear only {most}.")
        sources = np.empty((n_targets, self.n), index_type(n_sources))
        rng = _generator(self.seed, name)
        for k in range(n_targets):
            chosen = rng.choice(n_sources - skips[k], self.n, replace=False, shuffle=False)
            sources[k] = chosen + (skips[k] & (chosen >= own[k]))
        from scipy.sparse import csc_array

        starts = np.arange(n_targets + 1, dtype="int32") * self.n
        graph: Any = csc_array(
            (np.ones(sources.size, bool), sources.ravel(), starts), sizes
        ).tocsr()
        sources = np.repeat(np.arange(n_sources, dtype="int32"), np.diff(graph.indptr))
        return Wiring.of_pairs(sources, graph.indices, sizes)


@dataclass(frozen=True)
class FixedTotal(AbstractConnectivity):
    """A number of synapses whose two ends are drawn with replacement, so a pair can have several.

    Args:
        n: That number.
        seed: Picks the graph, together with the projection's name, so projections differ.
    """

    n: int
    seed: int = 0

    def __post_init__(self) -> None:
        as_count(self.n, "FixedTotal's n")
        as_seed(self.seed)

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        sizes, rng = (math.prod(source), math.prod(target)), _generator(self.seed, name)
        check_synapses(self.n)
        counts = rng.multinomial(self.n, np.full(sizes[0], 1 / sizes[0]))
        targets = rng.integers(0, sizes[1], self.n, index_type(sizes[1]))  # pyright: ignore[reportArgumentType, reportCallIssue]
        for row in np.split(targets, np.cumsum(counts)):
            row.sort()
        return Wiring.build(
            np.repeat(np.arange(sizes[0], dtype="int32"), counts), targets, sizes, 1
        )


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
        window, within = grid[:, :2], grid[:, 2:]
        seen = window * stride + within - padding
        keep = ((seen >= 0) & (seen < fine[:2])).all(1)
        if not self.centre:
            keep &= (within != size // 2).any(1)
        window, within, seen = (
            np.ravel(np.ravel_multi_index(tuple(index[keep].T), shape))
            for index, shape in ((window, fitted), (within, tuple(size)), (seen, fine[:2]))
        )
        place, block = (window, seen) if self.transposed else (seen, window)

        sources = (place[:, None] * channels + np.arange(channels)).ravel()
        kernel_rows = (within[:, None] * channels + np.arange(channels)).ravel()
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
