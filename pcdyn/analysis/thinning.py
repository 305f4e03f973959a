"""Controls that delete spikes at random, to match the count of another condition."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike
from scipy.optimize import brentq

from pcdyn.analysis.trials import as_counts
from pcdyn.core.errors import InputError, SimulationError, unknown

_MAX_TRIALS = 30


def thin(
    counts: ArrayLike, total: int, *, by: Literal["spike", "cell"] = "spike", seed: int = 0
) -> Int[np.ndarray, "..."]:
    """Delete recorded spikes at random until exactly `total` remain.

    Args:
        counts: Spike counts, in any shape.
        total: How many spikes to keep.
        by: With "spike", each spike is as likely to go. With "cell", each deletion picks evenly
            among the entries that still have a spike, as the authors of PCL do.
        seed: Draws the deletions.
    """
    if by not in ("spike", "cell"):
        raise unknown("way to thin", by, ("spike", "cell"))
    counts = as_counts(counts)
    if (counts % 1).any() or total % 1:
        raise InputError("Only whole spikes can be deleted. Give counts, not rates.")
    if not 0 <= total <= counts.sum():
        raise InputError(
            f"Cannot keep {total} of {counts.sum():.0f} spikes. Thin the condition that has more."
        )
    rng = np.random.default_rng(seed)
    kept = counts.ravel().astype(np.int64)
    if by == "spike":
        kept = rng.multivariate_hypergeometric(kept, int(total))
    # Deletions that fall on an entry after its last spike are drawn again among the others.
    while excess := kept.sum() - int(total):
        left = np.flatnonzero(kept)
        drawn = rng.multinomial(excess, np.full(len(left), 1 / len(left)))
        kept[left] -= np.minimum(drawn, kept[left])
    return kept.reshape(counts.shape)


def matching_keep(
    count: Callable[[float], float], target: float, *, tolerance: float = 0.02
) -> float:
    """The probability of keeping a spike at which a thinned run fires `target` spikes.

    Deleting spikes during a run also lifts the inhibition that they would have caused, so the
    ratio of two counts is too high. This searches by Brent's method.

    Args:
        count: Runs with a given probability of keeping each spike, and returns the spike count.
        target: The count to match.
        tolerance: The relative mismatch to accept.
    """
    if not 0 <= target < np.inf:
        raise InputError(f"The count to match must be finite and at least 0, but got {target}.")
    if target == 0:
        return 0.0

    @functools.cache
    def excess(keep: float) -> float:
        """0 within the tolerance, which ends the search."""
        share = count(keep) / target - 1 if keep else -1.0
        return 0.0 if abs(share) <= tolerance else share

    if excess(1.0) < 0:
        raise InputError(
            f"The run has {-excess(1.0):.0%} fewer spikes than the {target:g} to match, with none "
            "deleted. Thin the condition that has more."
        )
    keep, _ = brentq(excess, 0.0, 1.0, maxiter=_MAX_TRIALS, full_output=True, disp=False)
    if not excess(keep):
        return keep
    raise SimulationError(
        f"No probability matched {target:g} spikes within {tolerance:.1%} in {_MAX_TRIALS} runs. "
        "Use longer runs, or a wider tolerance."
    )
