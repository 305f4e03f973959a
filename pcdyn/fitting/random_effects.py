"""Random-effects Bayesian model selection, in which subjects may differ in their model.

Each subject's model is drawn from the population's frequencies, which have a flat Dirichlet prior.
The posterior is the variational one of Stephan et al. (2009). The omnibus risk and the protected
exceedance probabilities are those of Rigoux et al. (2014).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import integrate, optimize, special, stats

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import InputError

_ByModel = Float[np.ndarray, " models"]
_BySubject = Float[np.ndarray, "subjects models"]

_PRIOR_CONCENTRATION = 1.0  # With this for each model, all frequencies are equally likely.
_TOLERANCE = 1e-12  # The relative change in the concentration at which the updates stop.
# Where the evidence is weak, an update closes only about 1 / subjects of the remaining gap. The
# tolerance then takes some 30 updates for each subject, and this leaves a wide margin.
_MAX_UPDATES_PER_SUBJECT = 10_000
_NEGLECTED_TAIL = 1e-15  # The probability that the quadrature leaves out, near rounding error.


class RandomEffects(NamedTuple):
    """What a group's evidence says about how common each model is in the population.

    Attributes:
        concentration: The parameters of the Dirichlet posterior over the models' frequencies.
        frequencies: The mean of that posterior.
        subjects: Each subject's posterior over the models.
        exceedance: For each model, the probability that it is more frequent than any other.
        omnibus_risk: The probability that all models are equally frequent, so that any lead is
            chance. It rests on a lower bound of the alternative's evidence, and so errs upwards.
        protected_exceedance: The exceedance probabilities, allowing for that risk.
    """

    concentration: _ByModel
    frequencies: _ByModel
    subjects: _BySubject
    exceedance: _ByModel
    omnibus_risk: float
    protected_exceedance: _ByModel


def random_effects(log_evidences: ArrayLike) -> RandomEffects:
    """Weigh models over a group whose subjects need not share one.

    Args:
        log_evidences: A row for each subject, and a column for each model.
    """
    # Only differences within a subject matter. Normalising each row keeps the sums below small.
    log_evidence = special.log_softmax(_checked(log_evidences), axis=1)
    models = log_evidence.shape[1]

    concentration = _posterior_concentration(log_evidence)
    subjects = _subject_posteriors(log_evidence, concentration)
    exceedance = _exceedance(concentration)
    risk = _omnibus_risk(log_evidence, subjects, concentration)
    return RandomEffects(
        concentration=concentration,
        frequencies=concentration / concentration.sum(),
        subjects=subjects,
        exceedance=exceedance,
        omnibus_risk=risk,
        protected_exceedance=(1 - risk) * exceedance + risk / models,
    )


def _checked(log_evidences: ArrayLike) -> _BySubject:
    table = as_doubles(log_evidences, "log_evidences")
    if table.ndim != 2 or table.shape[0] < 1 or table.shape[1] < 2:
        raise InputError(
            "Give the log evidences with a row for each subject and a column for each of two or "
            f"more models, not in the shape {table.shape}."
        )
    if not np.isfinite(table).all():
        subject, model = np.argwhere(~np.isfinite(table))[0]
        raise InputError(
            f"The log evidence of model {model} for subject {subject} (counting from 0) is "
            f"{table[subject, model]}. Fit it again, or leave that subject out."
        )
    return table


def _subject_posteriors(log_evidence: _BySubject, concentration: _ByModel) -> _BySubject:
    """Each subject's posterior over the models, with the group's frequencies as its prior."""
    expected_log_frequency = special.digamma(concentration) - special.digamma(concentration.sum())
    return special.softmax(log_evidence + expected_log_frequency, axis=1)


def _posterior_concentration(log_evidence: _BySubject) -> _ByModel:
    """The fixed point of the variational updates, from the prior."""
    subjects, models = log_evidence.shape
    prior = np.full(models, _PRIOR_CONCENTRATION)

    def update(concentration: _ByModel) -> _ByModel:
        expected_counts = _subject_posteriors(log_evidence, concentration).sum(axis=0)
        return prior + expected_counts

    # Plain updates never lower the free energy. Extrapolated ones can leave the positive numbers.
    max_updates = _MAX_UPDATES_PER_SUBJECT * subjects
    return np.asarray(
        optimize.fixed_point(
            update, prior, xtol=_TOLERANCE, maxiter=max_updates, method="iteration"
        )
    )


def _exceedance(concentration: _ByModel) -> _ByModel:
    """The probability that each component of a Dirichlet variable is its largest.

    The components are independent gamma variables divided by their sum, which keeps their order.
    So this is the integral of one variable's density times the chance that all others lie below.
    """
    gammas = stats.gamma(concentration)
    is_other = ~np.eye(len(concentration), dtype=bool)

    def density_of_winning_at(value: float) -> _ByModel:
        others_below = np.where(is_other, gammas.cdf(value), 1).prod(axis=1)
        return stats.gamma.pdf(value, concentration) * others_below

    # In a large group the integrand is a narrow peak, which quadrature from 0 to ∞ could miss.
    # The winning value lies within the range of the variable that tends to be largest.
    low = gammas.ppf(_NEGLECTED_TAIL).max()
    high = gammas.isf(_NEGLECTED_TAIL).max()
    probabilities = integrate.quad_vec(density_of_winning_at, low, high)[0]
    return probabilities / np.sum(probabilities)  # Rounding could otherwise put one above 1.


def _omnibus_risk(log_evidence: _BySubject, subjects: _BySubject, concentration: _ByModel) -> float:
    """The posterior probability of equal frequencies against free ones, at even prior odds."""
    models = len(concentration)
    log_evidence_if_equal = np.logaddexp.reduce(log_evidence - np.log(models), axis=1)

    # The free energy. The terms in the expected log frequencies cancel, because the concentration
    # is the prior's plus the expected counts.
    accuracy = np.sum(subjects * log_evidence)
    entropy = np.sum(special.entr(subjects))
    prior = np.full(models, _PRIOR_CONCENTRATION)
    free_energy = accuracy + entropy + _log_beta(concentration) - _log_beta(prior)

    return float(special.expit(np.sum(log_evidence_if_equal) - free_energy))


def _log_beta(concentration: _ByModel) -> float:
    """The logarithm of the multivariate beta function, which normalises a Dirichlet density."""
    return float(special.gammaln(concentration).sum() - special.gammaln(concentration.sum()))
