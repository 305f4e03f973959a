"""Controls that delete spikes at random, to match the count of another condition."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from pcdyn.analysis.trials import as_counts
from pcdyn.core.errors import InputError, SimulationError

_MOST_TRIALS = 30


def thin(counts: ArrayLike, total: int, *, seed: int = 0) -> Int[np.ndarray, "..."]:
    """Delete recorded spikes at random until exactly `total` remain. Each is as likely to stay."""
    counts = as_counts(counts)
    if (counts % 1).any() or total % 1:
        raise InputError("Only whole spikes can be deleted. Give counts, not rates.")
    if not 0 <= total <= counts.sum():
        raise InputError(
            f"Cannot keep {total} of {counts.sum():.0f} spikes. Thin the condition that has more."
        )
    rng = np.random.default_rng(seed)
    kept = rng.multivariate_hypergeometric(counts.ravel().astype(np.int64), int(total))
    return kept.reshape(counts.shape)


def matching_keep(
    count: Callable[[float], float], target: float, *, tolerance: float = 0.02
) -> float:
    """The probability of keeping a spike at which a thinned run fires `target` spikes.

    Deleting spikes during a run also lifts the inhibition that they would have caused, so the
    ratio of two counts is too high. This searches by false position, in the Illinois variant.

    Args:
        count: Runs with a given probability of keeping each spike, and returns the spike count.
        target: The count to match.
        tolerance: The relative mismatch to accept.
    """
    if not 0 <= target < np.inf:
        raise InputError(f"The count to match must be finite and at least 0, but got {target}.")
    if target == 0:
        return 0.0
    far, far_excess = 0.0, -1.0
    keep, excess = 1.0, count(1.0) / target - 1
    if excess < -tolerance:
        raise InputError(
            f"The run has {-excess:.0%} fewer spikes than the {target:g} to match, with none "
            "deleted. Thin the condition that has more."
        )
    for _ in range(_MOST_TRIALS):
        if abs(excess) <= tolerance:
            return float(keep)
        trial = keep - excess * (keep - far) / (excess - far_excess)
        trial_excess = count(trial) / target - 1
        far, far_excess = (keep, excess) if trial_excess * excess < 0 else (far, far_excess / 2)
        keep, excess = trial, trial_excess
    raise SimulationError(
        f"No probability matched {target:g} spikes within {tolerance:.1%} in {_MOST_TRIALS} runs. "
        "Use longer runs, or a wider tolerance."
    )
