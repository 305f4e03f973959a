"""Drawing synapses with a probability for each pair of neurons, a few sources at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from pcdyn.core.arrays import as_numbers
from pcdyn.core.errors import InputError
from pcdyn.spiking.layout import index_type
from pcdyn.spiking.wiring import check_synapses

MAX_PAIRS = 40_000_000_000
"""Each pair takes a draw, so this many take several minutes."""

_PAIRS_PER_DRAW = 2**18  # So that temporary arrays stay small.

Probabilities = Callable[[slice], Float[np.ndarray, "sources targets"]]
"""Gives the probabilities of some sources' pairs."""


def from_array(matrix: Any, sizes: tuple[int, int]) -> Probabilities:
    """The probabilities in a [target, source] array."""
    matrix = np.asarray(as_numbers(matrix, "probability"))
    if matrix.shape != sizes[::-1]:
        raise InputError(
            f"Its probability must be one number, a function, or a [target, source] array of shape "
            f"{sizes[::-1]}, but has shape {matrix.shape}."
        )
    return lambda sources: matrix[:, sources].T


def from_function(
    function: Callable[[np.ndarray, np.ndarray], Any],
    of_sources: Float[np.ndarray, "sources axes"],
    of_targets: Float[np.ndarray, "targets axes"],
) -> Probabilities:
    """The probabilities that a function gives for the positions of a source and a target."""

    def probabilities(sources: slice) -> np.ndarray:
        chosen = of_sources[sources]
        found = np.asarray(function(chosen[:, None], of_targets[None]), float)
        if found.ndim == 3 and found.shape[-1] == 1:  # On a line, there is no axis to sum over.
            found = found[..., 0]
        shape = (len(chosen), len(of_targets))
        is_elementwise = found.ndim == 2 and all(
            n in (1, m) for n, m in zip(found.shape, shape, strict=True)
        )
        if not is_elementwise:
            raise InputError(
                f"Its probability gave shape {found.shape} for {shape} pairs. It gets many "
                "positions at once, with their coordinates along the last axis: sum with axis=-1."
            )
        return np.broadcast_to(found, shape)

    return probabilities


def as_positions(given: Any, count: int, side: str) -> Float[np.ndarray, "cells axes"]:
    """A row of coordinates for each of so many cells."""
    positions = np.asarray(as_numbers(given, "positions"), float)
    if positions.ndim not in (1, 2) or len(positions) != count:
        raise InputError(
            f"Its positions need a row for each of the {count} {side}, but have shape "
            f"{positions.shape}. For two populations, give a tuple of two arrays."
        )
    return positions.reshape(count, -1)


def draw_pairs(
    probabilities: Probabilities, sizes: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The sources and targets of the synapses, sorted."""
    n_sources, n_targets = sizes
    if n_sources * n_targets > MAX_PAIRS:
        raise InputError(
            f"A probability for each pair allows {MAX_PAIRS:,} pairs, but it has "
            f"{n_sources * n_targets:,}. List the synapses with Edges or a sparse matrix."
        )

    sources = []
    targets = []
    count = 0
    sources_per_draw = max(_PAIRS_PER_DRAW // n_targets, 1)
    for first in range(0, n_sources, sources_per_draw):
        chances = probabilities(slice(first, first + sources_per_draw))
        if not 0 <= chances.min() <= chances.max() <= 1:
            wrong = chances[~((chances >= 0) & (chances <= 1))][0]
            raise InputError(f"Each probability must be from 0 to 1, but one is {wrong:g}.")

        rows, columns = np.nonzero(rng.random(chances.shape) < chances)
        count += len(rows)
        check_synapses(count)
        sources.append((first + rows).astype("int32"))
        targets.append(columns.astype(index_type(n_targets)))
    return np.concatenate(sources), np.concatenate(targets)
