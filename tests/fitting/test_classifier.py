"""`PCClassifier` as scikit-learn and its users use it."""

import equinox as eqx
import numpy as np
import pytest
from sklearn.datasets import load_digits, make_circles
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import pcdyn as pc


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.slow
def test_it_passes_scikit_learns_checks():
    check_estimator(pc.PCClassifier(hidden_layer_sizes=8, learning_rate=0.02))


@pytest.mark.slow
def test_defaults_classify_digits_in_any_units_and_the_model_can_be_saved(tmp_path):
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    classifier = pc.PCClassifier(random_state=0).fit(1e6 + 255 * x, y)
    assert classifier.score(1e6 + 255 * x_test, y_test) > 0.98
    pc.save(tmp_path / "digits.pcdyn", classifier.model_)
    assert eqx.tree_equal(pc.load(tmp_path / "digits.pcdyn").model, classifier.model_)


def test_a_grid_search_over_a_pipeline_compiles_once(compilations):
    x, inner = make_circles(200, noise=0.05, factor=0.5, random_state=0)
    x = x * [1, 1e4]  # Features in different units need the scaler.
    y = np.where(inner, "inner", "outer")
    pipeline = make_pipeline(StandardScaler(), pc.PCClassifier(16, steps=4, random_state=0))
    pipeline.fit(x, y).predict(x)
    compilations.clear()

    search = GridSearchCV(pipeline, {"pcclassifier__learning_rate": [1e-6, 2e-2]}, cv=2).fit(x, y)
    assert search.best_params_ == {"pcclassifier__learning_rate": 2e-2}
    assert search.best_score_ > 0.98
    assert not compilations


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": "rellu"}, "Did you mean 'relu'"),
        ({"hidden_layer_sizes": (8, 0)}, "whole number"),
        ({"hidden_layer_sizes": (10**6, 10**6)}, "narrower layers"),
        ({"learning_rate": 0}, "above 0"),
        ({"weight_decay": -1}, "at least 0"),
        ({"epochs": 0}, "epochs"),
        ({"steps": 2}, "At this depth"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(pc.InputError, match=message):
        pc.PCClassifier(**settings).fit([[0.0], [1.0]], [0, 1])
