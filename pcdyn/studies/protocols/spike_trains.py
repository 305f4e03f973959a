"""Poisson spike trains that partly copy a leading train, and so can be predicted from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.studies.protocols.common import MS_PER_SECOND, Seed


class CopiedTrains(NamedTuple):
    """Event times in ms. The events are in the order of their samples, but not sorted in time."""

    lead: Float[np.ndarray, " events"]
    targets: Float[np.ndarray, "targets events"]


def copied_trains(
    samples: int,
    fractions: Sequence[float],
    *,
    seed: Seed,
    rate_hz: float,
    lag: float,
    duration: float,
    pause: float,
) -> CopiedTrains:
    """The times of a leading Poisson train, and of as many events for each target.

    In each sample, some of a target's events are copies of the leader's. The rest come from an
    independent train of the same rate. Where that train has too few, more copies make up the
    number, as in the inputs of jaxfne's replication.

    Args:
        samples: How many stretches of the trains to draw, one after another.
        fractions: For each target, the share of its events that are copies.
        seed: Draws all the events.
        rate_hz: The rate of every train, in Hz.
        lag: How many ms after the leader's event its copy comes.
        duration: The length of a sample in ms.
        pause: The silence after each sample, in ms.
    """
    rng = np.random.default_rng(seed)
    mean_count = rate_hz * duration / MS_PER_SECOND
    counts = rng.poisson(mean_count, samples)

    # These have an item for each of the leader's events.
    sample_of = np.repeat(np.arange(samples), counts)
    event_count = len(sample_of)
    sample_start = sample_of * (duration + pause)
    first_in_sample = (np.cumsum(counts) - counts)[sample_of]
    rank_in_sample = np.arange(event_count) - first_in_sample
    lead = sample_start + rng.uniform(0, duration, event_count)

    targets = []
    for fraction in fractions:
        # Shuffle the leader's events within each sample. The target copies the first so many.
        shuffled = np.lexsort((rng.random(event_count), sample_of))

        independent_counts = rng.poisson(mean_count, samples)
        copy_counts = np.maximum(np.round(fraction * counts), counts - independent_counts)
        is_copy = rank_in_sample < copy_counts[sample_of]

        independent = sample_start + rng.uniform(0, duration, event_count)
        targets.append(np.where(is_copy, lead[shuffled] + lag, independent))
    return CopiedTrains(lead, np.stack(targets))
