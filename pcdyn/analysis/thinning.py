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

_MAX_RUNS = 30  # Of the search in `matching_keep`, where each may be a long simulation.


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
    flat_counts = counts.ravel().astype(np.int64)
    if by == "spike":
        # This is a draw of `total` spikes without replacement.
        kept = rng.multivariate_hypergeometric(flat_counts, int(total))
    else:
        kept = _thin_by_cell(flat_counts, int(total), rng)
    return kept.reshape(counts.shape)


def _thin_by_cell(
    counts: Int[np.ndarray, " cells"], total: int, rng: np.random.Generator
) -> Int[np.ndarray, " cells"]:
    """Spread the deletions evenly over the cells that have a spike, until `total` spikes remain."""
    kept = counts.copy()
    # Deletions that fall on a cell after its last spike are drawn again among the others.
    while kept.sum() > total:
        candidates = np.flatnonzero(kept)
        equal_odds = np.full(len(candidates), 1 / len(candidates))
        deletions = rng.multinomial(kept.sum() - total, equal_odds)
        kept[candidates] -= np.minimum(deletions, kept[candidates])
    return kept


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
    def mismatch(keep: float) -> float:
        """The count's relative excess over the target. It is 0 within the tolerance."""
        if keep == 0:
            return -1.0  # No spike is left, so no run is needed.
        excess = count(keep) / target - 1
        # An exact 0 ends the search.
        return 0.0 if abs(excess) <= tolerance else excess

    if mismatch(1.0) < 0:
        raise InputError(
            f"The run has {-mismatch(1.0):.0%} fewer spikes than the {target:g} to match, with "
            "none deleted. Thin the condition that has more."
        )

    keep, _ = brentq(mismatch, 0.0, 1.0, maxiter=_MAX_RUNS, full_output=True, disp=False)
    if mismatch(keep) != 0:
        raise SimulationError(
            f"No probability matched {target:g} spikes within {tolerance:.1%} in {_MAX_RUNS} runs. "
            "Use longer runs, or a wider tolerance."
        )
    return keep
