"""Shuffled minibatches, gathered into chunks of one shape for the compiled updates of `learn`.

One compiled call makes the updates of a whole chunk. So calls cost little, Ctrl-C is heard between
them, and the compiled code does not depend on the size of the data set.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from pcdyn.predictive.inference.clamping import Clamps

Seed = int | np.random.Generator | None

_MAX_CHUNK_BATCHES = 32
_MAX_CHUNK_BYTES = 2**24
# A data set smaller than one batch is padded up to this size, so that small sets of any size share
# compiled code. Beyond it, a huge batch_size would be mostly padding.
_MAX_PADDED_BATCH = 64
# The index that fills a short batch or chunk. It picks the last sample, which gets no weight.
_PADDING = -1


class Chunk(NamedTuple):
    """The batches of one compiled call. Batches that are all padding come last."""

    batches: Clamps
    """Arrays of shape [batch, sample, ...]."""
    is_real: Bool[np.ndarray, "batch sample"]
    """False for padding."""


def shuffled_chunks(data: Clamps, epochs: int, batch_size: int, seed: Seed) -> Iterator[Chunk]:
    """The chunks of all epochs in turn. With a `seed` of None, the data keep their order."""
    arrays = jax.tree.leaves(data)
    sample_count = len(arrays[0])
    batch_size = min(batch_size, max(sample_count, _MAX_PADDED_BATCH))

    batch_count = epochs * math.ceil(sample_count / batch_size)
    batch_bytes = batch_size * sum(array[:1].nbytes for array in arrays)
    chunk_size = min(_MAX_CHUNK_BATCHES, _MAX_CHUNK_BYTES // batch_bytes, batch_count)
    chunk_size = max(chunk_size, 1)

    batches = _batch_indices(sample_count, epochs, batch_size, seed)
    while rows := list(itertools.islice(batches, chunk_size)):
        missing_rows = chunk_size - len(rows)
        indices = np.pad(rows, [(0, missing_rows), (0, 0)], constant_values=_PADDING)
        yield Chunk(jax.tree.map(operator.itemgetter(indices), data), indices != _PADDING)


def prefetched(chunks: Iterator[Chunk], worker: ThreadPoolExecutor) -> Iterator[Chunk]:
    """The same chunks. The worker gathers each while the caller is busy with the one before."""
    coming = worker.submit(next, chunks, None)
    while True:
        chunk = coming.result()
        if chunk is None:
            return
        coming = worker.submit(next, chunks, None)
        yield chunk


def _batch_indices(
    sample_count: int, epochs: int, batch_size: int, seed: Seed
) -> Iterator[Int[np.ndarray, " sample"]]:
    """The samples in each batch. The last batch of an epoch is padded to full size."""
    random = np.random.default_rng(seed)
    missing = -sample_count % batch_size
    for _ in range(epochs):
        order = np.arange(sample_count) if seed is None else random.permutation(sample_count)
        padded = np.pad(order, (0, missing), constant_values=_PADDING)
        yield from padded.reshape(-1, batch_size)
