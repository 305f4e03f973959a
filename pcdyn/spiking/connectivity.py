"""Ways to choose which neurons a projection connects. Random ways have their own file."""

import abc
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pcdyn.core.arrays import as_numbers
from pcdyn.core.errors import InputError
from pcdyn.spiking.layout import equals_next_pair
from pcdyn.spiking.wiring import Wiring, check_synapses

Shape = tuple[int, ...]


class SliceShape(tuple[int]):
    """The shape of a slice of a population, which also knows where it lies.

    Attributes:
        first: The number of its first unit.
        whole: The shape of the population.
    """

    first: int
    whole: Shape

    @classmethod
    def of(cls, units: range, whole: Shape) -> Self:
        shape = cls((len(units),))
        shape.first = units.start
        shape.whole = whole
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


def is_sparse(value: Any) -> bool:
    """Whether this is a sparse matrix of SciPy's, which takes a while to import."""
    return hasattr(value, "tocsr")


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
    """The true entries of a [target, source] matrix. A bare array or sparse matrix becomes one."""

    mask: ArrayLike

    def wire(self, source: Shape, target: Shape, recurrent: bool, name: str) -> Wiring:
        n_sources, n_targets = population_sizes(source, target)
        shape = (n_targets, n_sources)

        if is_sparse(self.mask):
            sources, targets = _nonzero_entries(self.mask, shape)
            return Edges(sources, targets).wire(source, target, recurrent, name)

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


def _nonzero_entries(matrix: Any, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The sorted sources and targets of a sparse [target, source] matrix."""
    if matrix.shape != shape:
        raise InputError(
            f"Its sparse matrix must have the shape [target, source], {shape}, not {matrix.shape}."
        )
    by_source = matrix.T.tocsr(copy=True)
    by_source.sum_duplicates()  # This sorts them too.
    return by_source.nonzero()
