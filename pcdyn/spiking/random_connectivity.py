"""Ways to choose at random which neurons a projection connects."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pcdyn.core.counts import as_count, as_seed
from pcdyn.core.errors import InputError
from pcdyn.spiking import probabilities
from pcdyn.spiking.connectivity import (
    AbstractConnectivity,
    Shape,
    SliceShape,
    first_unit,
    population_sizes,
    slice_offset,
)
from pcdyn.spiking.layout import index_type, repeated_sources, sort_pairs
from pcdyn.spiking.wiring import MIN_DENSE_SHARE, Wiring, check_synapses

# `Random` draws this many synapses at once, so that its temporary arrays stay small.
_SYNAPSES_PER_DRAW = 2**20
# It makes room for so many standard deviations over the expected number of synapses, and for some
# more, since a small count is skewed. The chance of needing more than that is negligible.
_SPARE_DEVIATIONS = 12
_SPARE_SYNAPSES = 50


@dataclass(frozen=True)
class Random(AbstractConnectivity):
    """Each pair independently.

    Args:
        probability: The chance that a pair is connected: one number, a [target, source] array, or
            a function of the source's position and the target's. That gets many pairs at once, as
            NumPy arrays whose last axis holds the coordinates.
        seed: Picks the graph, together with the projection's name, so projections differ.
        self_connections: Whether, within one population, a neuron may connect to itself.
        positions: For such a function: a row of coordinates for each cell, or a tuple of those of
            the sources and of the targets. By default, each cell's index in its population's shape.
        symmetric: Whether, within one population, each pair is drawn once and joined both ways, as
            gap junctions are. A function for the weights then gives both ways the same.

    Example:
        >>> Random(lambda source, target: np.exp(-np.sum((source - target) ** 2, axis=-1) / 50))
    """

    probability: Any
    seed: int = 0
    self_connections: bool = False
    positions: Any = None
    symmetric: bool = False

    def __post_init__(self) -> None:
        if self._is_uniform:
            is_number = isinstance(self.probability, int | float | np.number)
            if not (is_number and 0 < self.probability <= 1):
                raise InputError(
                    f"probability must be above 0 and at most 1, not {self.probability!r}."
                )
        if self.positions is not None and not callable(self.probability):
            raise InputError("positions are for a probability that is a function of them.")
        as_seed(self.seed)

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        sizes = population_sizes(source, target)
        skips_self = recurrent and not self.self_connections
        self_offset = slice_offset(source, target) if skips_self else None
        if self.symmetric and not (
            recurrent and source == target and not slice_offset(source, target)
        ):
            raise InputError("symmetric=True needs the same neurons as sources and as targets.")

        rng = _generator(self.seed, name)
        if self._is_uniform:
            sources, targets = self._draw_pairs(sizes, self_offset, rng)
        else:
            sources, targets = probabilities.draw_pairs(self._by_pair(source, target), sizes, rng)
            if self_offset is not None:
                is_other = sources + self_offset != targets
                sources = sources[is_other]
                targets = targets[is_other]

        if self.symmetric:
            sources, targets = _mirrored(sources, targets, sizes)
        elif self._is_uniform and self.probability < MIN_DENSE_SHARE:
            return Wiring.build(sources, targets, sizes, width=1)
        return Wiring.of_pairs(sources, targets, sizes)

    @property
    def _is_uniform(self) -> bool:
        return not (callable(self.probability) or np.ndim(self.probability))

    def _by_pair(self, source: Shape, target: Shape) -> probabilities.Probabilities:
        if not callable(self.probability):
            if self.symmetric and not np.array_equal(
                self.probability, np.transpose(self.probability)
            ):
                raise InputError("symmetric=True needs a symmetric array of probabilities.")
            return probabilities.from_array(self.probability, population_sizes(source, target))

        positions = self.positions
        if positions is None:
            if len(_whole(source)) != len(_whole(target)):
                raise InputError(
                    f"The shapes {_whole(source)} and {_whole(target)} lie on no common grid. "
                    "Give positions=(of_sources, of_targets)."
                )
            positions = (_grid_positions(source), _grid_positions(target))
        of_sources, of_targets = positions if isinstance(positions, tuple) else (positions,) * 2
        return probabilities.from_function(
            self.probability,
            _own_positions(of_sources, source, "sources"),
            _own_positions(of_targets, target, "targets"),
        )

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


def _whole(shape: Shape) -> Shape:
    """The shape of the population, of which this may be a slice."""
    return shape.whole if isinstance(shape, SliceShape) else shape


def _grid_positions(shape: Shape) -> np.ndarray:
    """Each unit's index in its population's shape."""
    return np.indices(_whole(shape)).reshape(len(_whole(shape)), -1).T


def _own_positions(positions: Any, shape: Shape, side: str) -> np.ndarray:
    """The positions of a slice's units. They may have been given for its whole population."""
    count = math.prod(shape)
    if np.ndim(positions) and len(positions) == math.prod(_whole(shape)):
        positions = positions[first_unit(shape) : first_unit(shape) + count]
    return probabilities.as_positions(positions, count, side)


def _mirrored(
    sources: np.ndarray, targets: np.ndarray, sizes: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted pairs, in which those from a later neuron to an earlier one mirror the others."""
    is_kept = sources <= targets
    is_mirrored = sources < targets
    both_sources = np.concatenate([sources[is_kept], targets[is_mirrored]])
    both_targets = np.concatenate([targets[is_kept], sources[is_mirrored]])
    in_order = sort_pairs(both_sources, both_targets, sizes)
    return in_order.sources, in_order.targets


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
