"""How much a population's spike counts say about the stimulus."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from pcdyn.analysis.trials import as_trials
from pcdyn.core.errors import InputError

_MAX_ITERATIONS = 2000  # Of the logistic regression's optimiser.


class CrossValidation(NamedTuple):
    """How a decoder does on trials that are held out from its training.

    Attributes:
        is_correct: Whether it names the class of each trial.
        fold_accuracies: The share of correct trials in each fold.
    """

    is_correct: Bool[np.ndarray, " trials"]
    fold_accuracies: list[float]

    @property
    def accuracy(self) -> float:
        """The mean over the folds."""
        return float(np.mean(self.fold_accuracies))


def decode(counts: ArrayLike, labels: ArrayLike, *, folds: int = 5, seed: int = 0) -> float:
    """The cross-validated accuracy of standardised logistic regression on log(1 + count).

    Args:
        counts: Spike counts, as [trials, *cells].
        labels: The class of each trial.
        folds: The number of stratified folds. Each class needs at least this many trials.
        seed: Shuffles the trials among the folds.
    """
    return cross_validate(counts, labels, folds, seed).accuracy


def cross_validate(
    counts: ArrayLike, labels: ArrayLike, folds: int, seed: int = 0
) -> CrossValidation:
    """As `decode`, with the outcome of each trial and each fold."""
    counts, labels = as_trials(counts, labels)
    classes, targets, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(classes) < 2 or folds < 2:
        raise InputError(
            f"Decoding needs at least 2 classes and 2 folds, but got {len(classes)} and {folds}."
        )
    if class_sizes.min() < folds:
        smallest = classes[class_sizes.argmin()]
        raise InputError(
            f"Class {smallest} has {class_sizes.min()} trials, too few for {folds} folds. "
            "Add trials, or use fewer folds."
        )

    features = np.log1p(counts.reshape(len(counts), -1))
    decoder = make_pipeline(StandardScaler(), LogisticRegression(max_iter=_MAX_ITERATIONS))
    splitter = StratifiedKFold(folds, shuffle=True, random_state=seed)
    splits = list(splitter.split(features, targets))
    # With one thread the order of the sums, and so the score, is the same in every worker.
    with threadpool_limits(1):
        predictions = cross_val_predict(decoder, features, targets, cv=splits)

    is_correct = np.asarray(predictions) == targets
    fold_accuracies = [float(is_correct[held_out].mean()) for _, held_out in splits]
    return CrossValidation(is_correct, fold_accuracies)
