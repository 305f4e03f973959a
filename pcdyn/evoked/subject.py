"""All the fits of one subject, or of the grand mean: which model, and then what differs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import pcdyn as pc
from pcdyn.evoked.candidates import BUMPS, NOTHING, Candidate
from pcdyn.evoked.describe import R2_TOLERANCE, describe
from pcdyn.evoked.description import Description

# A fit that starts from an earlier one of its hierarchy needs few other starts.
_FEW_STARTS = 4
# The fits of what differs are not drawn, so they keep the estimates that their evidence rests on,
# unless those describe the data worse than a flat line would.
_LOOSE_R2_TOLERANCE = 1.0


@dataclass(frozen=True, eq=False)
class Subject:
    """The fits to one subject's averages, or to the grand mean.

    Attributes:
        data: Those averages, as they were fitted.
        models: By name, each model's fit, in which all its differences are free.
        differs: By what alone differs between the conditions, a fit of the best hierarchy. It is
            empty if there is one condition.
    """

    data: "pc.EvokedResponse"
    models: dict[str, Description]
    differs: dict[str, Description]

    @property
    def best(self) -> str:
        """The name of the model with the most evidence."""
        return _leader(self.models)

    @property
    def best_hierarchy(self) -> str:
        """The same, of those with dynamics."""
        return _leading_hierarchy(self.models)

    @property
    def best_difference(self) -> str:
        """The same, of what may differ between conditions."""
        return _leader(self.differs) if self.differs else NOTHING

    def to_dict(self) -> dict[str, Any]:
        """The results as plain values."""
        ratios = {
            name: {condition: x._asdict() for condition, x in fit.ratios(name).items()}
            for name, fit in self.differs.items()
            if name != NOTHING
        }
        return {
            "models": {name: fit.to_dict() for name, fit in self.models.items()},
            "channels": self.data.channels,
            "best": self.best,
            "best_hierarchy": self.best_hierarchy,
            "differs": {name: fit.log_evidence for name, fit in self.differs.items()} or None,
            "ratios": ratios or None,
        }

    def __repr__(self) -> str:
        return f"Subject(best={self.best!r}, r2={self.models[self.best].r2:.3f})"


def fit_subject(
    data: "pc.EvokedResponse", candidates: Mapping[str, Candidate], starts: int
) -> Subject:
    """Fit prepared averages.

    Raises:
        SimulationError: If a model does not converge, and so has no evidence.
    """
    models = {}
    for name, candidate in candidates.items():
        fit = describe(data, candidate, candidate.differences, starts)
        models[name] = _converged(fit, name)

    differs = {}
    if len(data.conditions) > 1:
        differs = _differences(models[_leading_hierarchy(models)])
    return Subject(data, models, differs)


def _differences(whole: Description) -> dict[str, Description]:
    """A hierarchy's fits with nothing differing between conditions, and with each thing alone."""
    hypotheses = {NOTHING: []} | {name: [name] for name in whole.differing}

    def fitted(differing: Collection[str], starts: int, first: Description) -> Description:
        return describe(whole.data, whole.candidate, differing, starts, first, _LOOSE_R2_TOLERANCE)

    fits = {name: fitted(x, _FEW_STARTS, whole) for name, x in hypotheses.items()}

    # One of them may have happened on a better minimum, which the others have too. Its lead would
    # then be luck, so all start from there as well.
    leader = fits[_leader(fits)]
    for name, differing in hypotheses.items():
        if fits[name] is not leader:
            fits[name] = max(fits[name], fitted(differing, 1, leader), key=_evidence_if_any)
    return {
        name: _converged(fit, f"a difference in {name}", _LOOSE_R2_TOLERANCE)
        for name, fit in fits.items()
    }


def _converged(fit: Description, name: str, r2_tolerance: float = R2_TOLERANCE) -> Description:
    """The fit, or if it has no evidence, another that goes on from it."""
    if not fit.has_evidence:
        fit = describe(fit.data, fit.candidate, fit.differing, _FEW_STARTS, fit, r2_tolerance)
    if not fit.has_evidence:
        raise pc.SimulationError(f"The fit of {name} did not converge. Try more starts.")
    return fit


def _evidence_if_any(fit: Description) -> float:
    return fit.log_evidence if fit.has_evidence else -np.inf


def _leader(fits: Mapping[str, Description]) -> str:
    return max(fits, key=lambda name: _evidence_if_any(fits[name]))


def _leading_hierarchy(models: Mapping[str, Description]) -> str:
    return _leader({name: fit for name, fit in models.items() if name != BUMPS})
