"""Ways to choose which neurons a projection connects. Receptive fields have their own file."""

import abc
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_numbers
from pcdyn.core.counts import as_count, as_seed
from pcdyn.core.errors import InputError
from pcdyn.spiking.layout import equals_next_pair, index_type, repeated_sources
from pcdyn.spiking.wiring import MIN_DENSE_SHARE, Wiring, check_synapses

Shape = tuple[int, ...]

# `Random` draws this many synapses at once, so that its temporary arrays stay small.
_SYNAPSES_PER_DRAW = 2**20
# It makes room for so many standard deviations over the expected number of synapses, and for some
# more, since a small count is skewed. The chance of needing more than that is negligible.
_SPARE_DEVIATIONS = 12
_SPARE_SYNAPSES = 50


class SliceShape(tuple[int]):
    """The shape of a slice of a population, which also knows the number of its `first` unit."""

    first: int

    @classmethod
    def of(cls, units: range) -> Self:
        shape = cls((len(units),))
        shape.first = units.start
        return shape


def first_unit(shape: Shape) -> int:
    """Where a slice starts in its population. A whole population starts at 0."""
    return shape.first if isinstance(shape, SliceShape) else 0


def slice_offset(source: Shape, target: Shape) -> int:
    """Between two slices of one population, source i is the same neuron as target i + this."""
    return first_unit(source) - first_unit(target)


def population_sizes(source: Shape, target: Shape) -> tuple[int, int]:
    """The numbers of sources and of targets."""
    return math.prod(source), math.prod(target)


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
        sizes = population_sizes(source, target)
        n_sources, n_targets = sizes
        check_synapses(n_sources * n_targets)

        position = None
        if recurrent and not self.self_connections:
            is_self = np.eye(n_sources, n_targets, slice_offset(source, target), dtype=bool)
            position = np.flatnonzero(~is_self)

        sources = np.arange(n_sources)
        one_block = np.zeros_like(sources)
        return Wiring.build(sources, one_block, sizes, width=n_targets, position=position)


@dataclass(frozen=True, eq=False)
class Edges(AbstractConnectivity):
    """The listed pairs of neurons. Per-synapse weights follow the order of the list.

    Args:
        sources: The flat index of each synapse's source.
        targets: The flat index of each synapse's target.
        repeats: Whether a pair may be listed several times, for several synapses.
    """

    sources: ArrayLike
    targets: ArrayLike
    repeats: bool = False

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        n_sources, n_targets = population_sizes(source, target)
        sources = np.asarray(as_numbers(self.sources, "Edges"))
        targets = np.asarray(as_numbers(self.targets, "Edges"))
        if sources.ndim != 1 or sources.shape != targets.shape:
            raise InputError(
                f"Edges needs two lists of one length, but got shapes {sources.shape} and "
                f"{targets.shape}."
            )
        check_synapses(sources.size)
        _check_indices(sources, n_sources, "sources")
        _check_indices(targets, n_targets, "targets")

        wiring = Wiring.of_pairs(sources, targets, (n_sources, n_targets))
        if not self.repeats:
            _refuse_repeated_pairs(wiring)
        return wiring


def _check_indices(indices: np.ndarray, size: int, side: str) -> None:
    if indices.size == 0:
        return  # `Wiring` has a better message for that.
    if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= size:
        raise InputError(f"Its {side} must be integers from 0 to {size - 1}.")


def _refuse_repeated_pairs(wiring: Wiring) -> None:
    """Check the result of `Wiring.of_pairs`, which has sorted the pairs already."""
    if wiring.width > 1:
        return  # It makes wide rows only if no pair repeats.

    sources = wiring.sources(np)
    targets = np.asarray(wiring.block)
    repeats = np.flatnonzero(equals_next_pair(sources, targets))
    if repeats.size:
        first = repeats[0]
        raise InputError(
            f"The edge from {sources[first]} to {targets[first]} is listed twice. List it once, "
            "with the sum of the weights, or pass repeats=True for several synapses."
        )


@dataclass(frozen=True)
class OneToOne(AbstractConnectivity):
    """Each source to the target of the same number."""

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        sizes = population_sizes(source, target)
        n_sources, n_targets = sizes
        if n_sources != n_targets:
            raise InputError(f"OneToOne needs as many sources as targets, but these are {sizes}.")
        return Wiring.build(np.arange(n_sources), np.arange(n_targets), sizes, width=1)


@dataclass(frozen=True, eq=False)
class Mask(AbstractConnectivity):
    """The true entries of a [target, source] matrix. A bare Boolean array becomes one."""

    mask: ArrayLike

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        n_sources, n_targets = population_sizes(source, target)
        shape = (n_targets, n_sources)

        # Whatever is not a recipe ends up here. If it is no array either, it is refused below.
        mask = np.asarray(self.mask)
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
        is_number = isinstance(self.probability, int | float | np.number)
        if not (is_number and 0 < self.probability <= 1):
            raise InputError(
                f"probability must be above 0 and at most 1, not {self.probability!r}."
            )
        as_seed(self.seed)

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        sizes = population_sizes(source, target)
        skips_self = recurrent and not self.self_connections
        self_offset = slice_offset(source, target) if skips_self else None
        sources, targets = self._draw_pairs(sizes, self_offset, _generator(self.seed, name))

        if self.probability >= MIN_DENSE_SHARE:
            return Wiring.of_pairs(sources, targets, sizes)
        return Wiring.build(sources, targets, sizes, width=1)

    def _draw_pairs(
        self, sizes: tuple[int, int], self_offset: int | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sources and targets of the synapses, sorted.

        Number all possible pairs, source by source. The gaps between the chosen ones then have a
        geometric distribution, so no work goes to the pairs that are left out.

        Args:
            sizes: The numbers of sources and of targets.
            self_offset: If given, source i does not connect to target i + this, which is itself.
            rng: The source of randomness.
        """
        n_sources, n_targets = sizes
        n_pairs = n_sources * n_targets
        expected = n_pairs * self.probability
        check_synapses(expected)

        capacity = int(expected + _SPARE_DEVIATIONS * math.sqrt(expected) + _SPARE_SYNAPSES)
        sources = np.empty(capacity, "int32")
        targets = np.empty(capacity, index_type(n_targets))
        count = 0
        last_chosen = -1
        for drawn in range(0, capacity, _SYNAPSES_PER_DRAW):
            gaps = rng.geometric(self.probability, min(_SYNAPSES_PER_DRAW, capacity - drawn))
            # Any gap past the last pair ends the graph. Capping it keeps the sum from overflowing.
            chosen = last_chosen + np.cumsum(np.minimum(gaps, n_pairs + 1))
            last_chosen = min(chosen[-1], n_pairs)

            new_sources, new_targets = np.divmod(chosen[chosen < n_pairs], n_targets)
            if self_offset is not None:
                is_other = new_sources + self_offset != new_targets
                new_sources = new_sources[is_other]
                new_targets = new_targets[is_other]

            end = count + len(new_sources)
            sources[count:end] = new_sources
            targets[count:end] = new_targets
            count = end
        return sources[:count], targets[:count]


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
        sizes = population_sizes(source, target)
        n_sources, n_targets = sizes
        check_synapses(self.n * n_targets)

        # The number that each target has as a source. With slices, it may lie outside the sources.
        as_source = np.arange(n_targets) - slice_offset(source, target)
        if recurrent and not self.self_connections:
            skips_self = (as_source >= 0) & (as_source < n_sources)
        else:
            skips_self = np.zeros(n_targets, bool)
        available = n_sources - 1 if skips_self.any() else n_sources
        if self.n > available:
            raise InputError(
                f"Each target is to hear {self.n} sources, but can hear only {available}."
            )

        rng = _generator(self.seed, name)
        sources_of_target = np.empty((n_targets, self.n), index_type(n_sources))
        for k in range(n_targets):
            skipped = as_source[k] if skips_self[k] else None
            sources_of_target[k] = _choose_distinct(rng, n_sources, self.n, skipped)

        sources, targets = _pairs_by_source(sources_of_target, n_sources)
        return Wiring.of_pairs(sources, targets, sizes)


def _choose_distinct(
    rng: np.random.Generator, size: int, count: int, skipped: int | None
) -> np.ndarray:
    """Draw `count` different numbers below `size`, none of which is `skipped`."""
    if skipped is None:
        return rng.choice(size, count, replace=False, shuffle=False)
    chosen = rng.choice(size - 1, count, replace=False, shuffle=False)
    return np.where(chosen < skipped, chosen, chosen + 1)


def _pairs_by_source(
    sources_of_target: np.ndarray, n_sources: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted sources and targets, from a table with a row of sources for each target.

    That table is a sparse matrix stored by column (CSC), which SciPy converts to one by row.
    """
    from scipy.sparse import csc_array

    n_targets, in_degree = sources_of_target.shape
    starts = np.arange(n_targets + 1, dtype="int32") * in_degree
    by_target = (np.ones(sources_of_target.size, bool), sources_of_target.ravel(), starts)
    by_source: Any = csc_array(by_target, (n_sources, n_targets)).tocsr()
    return repeated_sources(np.diff(by_source.indptr)), by_source.indices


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
        sizes = population_sizes(source, target)
        n_sources, n_targets = sizes
        check_synapses(self.n)

        # Drawing how many synapses each source has gives the sources already sorted.
        rng = _generator(self.seed, name)
        out_degrees = rng.multinomial(self.n, np.full(n_sources, 1 / n_sources))
        dtype: Any = index_type(n_targets)
        targets = rng.integers(0, n_targets, self.n, dtype)
        for targets_of_source in np.split(targets, np.cumsum(out_degrees)):
            targets_of_source.sort()  # This is a view, so it sorts a part of `targets`.
        return Wiring.build(repeated_sources(out_degrees), targets, sizes, width=1)


def _generator(seed: int, name: str) -> np.random.Generator:
    """The random numbers of the projection `name`, which differ from those of any other."""
    return np.random.default_rng([seed, *name.encode()])
