import itertools

import numpy as np
import pytest
from scipy import special, stats

import pcdyn as pc
from pcdyn.fitting.random_effects import random_effects


def certain(counts):
    """Log evidences of subjects whose model is beyond doubt, so many for each model."""
    return 100.0 * np.repeat(np.eye(len(counts)), counts, axis=0)


def uncertain(subjects, models, spread=2.0):
    return np.random.default_rng(0).normal(0, spread, (subjects, models))


def exact_risk(log_evidences):
    """The omnibus risk, by a sum over every assignment of models to subjects."""
    subjects, models = log_evidences.shape
    if_equal = 0.0
    if_free = 0.0
    for assignment in itertools.product(range(models), repeat=subjects):
        likelihood = np.exp(log_evidences[range(subjects), assignment].sum())
        # Pólya's urn gives the chance of an assignment under a flat prior on the frequencies.
        draws = [(1 + assignment[:n].count(k)) / (models + n) for n, k in enumerate(assignment)]
        if_free += likelihood * np.prod(draws)
        if_equal += likelihood / models**subjects
    return if_equal / (if_equal + if_free)


def test_certain_subjects_are_counted():
    result = random_effects(certain([8, 2]))
    assert result.concentration == pytest.approx([9, 3])
    assert result.frequencies == pytest.approx([0.75, 0.25])
    assert result.exceedance == pytest.approx([0.967285, 0.032715], abs=1e-6)

    # The ten subjects have a chance of 2⁻¹⁰ at equal frequencies, and 8! 2! / 11! at free ones.
    risk = 495 / (495 + 1024)
    assert result.omnibus_risk == pytest.approx(risk)
    assert result.protected_exceedance[0] == pytest.approx(0.967285 * (1 - risk) + risk / 2)


@pytest.mark.parametrize("counts", [(1, 0), (40, 0), (30, 25), (5050, 4950)])
def test_the_exceedance_of_two_models_is_the_tail_of_a_beta_distribution(counts):
    expected = stats.beta(counts[0] + 1, counts[1] + 1).sf(0.5)
    found = random_effects(certain(counts)).exceedance
    assert found == pytest.approx([expected, 1 - expected], abs=1e-9)


@pytest.mark.parametrize("models", [3, 6])
def test_the_exceedance_of_more_models_agrees_with_sampling(models):
    result = random_effects(uncertain(15, models))
    draws = np.random.default_rng(1).dirichlet(result.concentration, 400_000)
    wins = np.bincount(draws.argmax(axis=1), minlength=models) / len(draws)
    assert result.exceedance == pytest.approx(wins, abs=0.003)  # About four standard errors.


@pytest.mark.parametrize("counts", [(3, 3), (5, 1, 0), (2, 1, 1, 1)])
def test_the_omnibus_risk_is_exact_for_certain_subjects(counts):
    log_evidences = certain(counts)
    assert random_effects(log_evidences).omnibus_risk == pytest.approx(exact_risk(log_evidences))


@pytest.mark.parametrize("spread", [0.0, 2.0, 8.0])
def test_the_omnibus_risk_errs_upwards_for_uncertain_subjects(spread):
    log_evidences = uncertain(6, 3, spread)
    exact = exact_risk(log_evidences)
    assert exact < random_effects(log_evidences).omnibus_risk < exact + 0.3


def test_the_posterior_maximises_the_free_energy_and_the_risk_comes_from_it():
    log_evidences = uncertain(7, 2)
    result = random_effects(log_evidences)

    def free_energy(concentration, subjects):
        """By its definition, with quadrature over the first model's frequency."""
        frequency = stats.beta(*concentration)
        log_frequencies = [frequency.expect(np.log), frequency.expect(lambda r: np.log1p(-r))]
        log_joint = np.sum(subjects * (log_evidences + log_frequencies))
        return log_joint + frequency.entropy() + stats.entropy(subjects, axis=1).sum()

    best = free_energy(result.concentration, result.subjects)
    for step in np.array([[0.02, 0], [-0.02, 0], [0, 0.02], [0, -0.02]]):
        moved = special.softmax(np.log(result.subjects) + step, axis=1)
        assert free_energy(result.concentration, moved) < best
        assert free_energy(result.concentration + step, result.subjects) < best

    if_equal = np.log(np.exp(log_evidences).mean(axis=1)).sum()
    assert result.omnibus_risk == pytest.approx(1 / (1 + np.exp(best - if_equal)))


def test_a_constant_for_each_subject_changes_nothing():
    log_evidences = uncertain(8, 3)
    constants = 1e5 * np.arange(-4, 4)[:, None]
    shifted = random_effects(log_evidences + constants)
    for found, expected in zip(shifted, random_effects(log_evidences), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-8)


def test_one_outlier_does_not_carry_the_group():
    log_evidences = np.array([[4.0, 0.0]] * 11 + [[0.0, 1e6]])
    result = random_effects(log_evidences)
    assert result.subjects.argmax(axis=1).tolist() == [0] * 11 + [1]
    assert result.protected_exceedance[0] > 0.95


def test_many_subjects_with_hardly_any_evidence_favour_no_model():
    result = random_effects(uncertain(300, 3, spread=0.01))
    assert result.protected_exceedance == pytest.approx([1 / 3] * 3, abs=0.01)


@pytest.mark.parametrize(
    ("log_evidences", "message"),
    [
        ([1.0, 2.0], "a row for each subject"),
        ([[1.0], [2.0]], "two or more models"),
        (np.zeros((0, 2)), "a row for each subject"),
        ([[0.0, 1.0], [np.nan, 1.0]], "model 0 for subject 1"),
        ([[0.0, -np.inf]], "is -inf"),
    ],
)
def test_bad_input_is_named(log_evidences, message):
    with pytest.raises(pc.InputError, match=message):
        random_effects(log_evidences)
