"""How much a population's spike counts say about the stimulus."""

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from pcdyn.analysis.trials import as_trials
from pcdyn.core.errors import InputError


def decode(counts: ArrayLike, labels: ArrayLike, *, folds: int = 5, seed: int = 0) -> float:
    """The cross-validated accuracy of standardised logistic regression on log(1 + count).

    Args:
        counts: Spike counts, as [trials, *cells].
        labels: The class of each trial.
        folds: The number of stratified folds. Each class needs at least this many trials.
        seed: Shuffles the trials among the folds.
    """
    hits, tests = held_out_hits(counts, labels, folds, seed)
    return float(np.mean([hits[test].mean() for test in tests]))


def held_out_hits(
    counts: ArrayLike, labels: ArrayLike, folds: int, seed: int = 0
) -> tuple[Bool[np.ndarray, " trials"], list[Int[np.ndarray, " _"]]]:
    """Whether `decode` gets each trial right while it is held out, and each fold's trials."""
    counts, labels = as_trials(counts, labels)
    classes, index, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(classes) < 2 or folds < 2:
        raise InputError(
            f"Decoding needs at least 2 classes and 2 folds, but got {len(classes)} and {folds}."
        )
    if sizes.min() < folds:
        raise InputError(
            f"Class {classes[sizes.argmin()]} has {sizes.min()} trials, too few for {folds} folds. "
            "Add trials, or use fewer folds."
        )
    features = np.log1p(counts.reshape(len(counts), -1))
    decoder = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    split = list(StratifiedKFold(folds, shuffle=True, random_state=seed).split(features, index))
    # With one thread the order of the sums, and so the score, is the same in every worker.
    with threadpool_limits(1):
        hits = cross_val_predict(decoder, features, index, cv=split) == index
    return hits, [test for _, test in split]
