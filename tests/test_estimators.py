import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, problem
from torch_noiseinj.estimator import AugmentedLogisticClassifier, AugmentedRidgeClassifier, AugmentedRidgeRegressor

X, Y = (part.numpy() for part in problem(60, 5))
NOISE = ni.GaussianNoise(0.5)


def regressor(**settings):
    return AugmentedRidgeRegressor(**{"num_features": 30, "copies": 4, "random_state": 0} | settings)


def expected_failures(estimator):
    reason = "a repeated sample gets random copies of its own, while a weighted one keeps one set"
    is_exact = estimator.copies == math.inf or estimator.method == "none"
    return {} if is_exact else {"check_sample_weight_equivalence_on_dense_data": reason}


@parametrize_with_checks(
    [
        kind(**settings)
        for kind in (AugmentedRidgeRegressor, AugmentedRidgeClassifier)
        for settings in ({"num_features": 60}, {"num_features": 60, "method": "dropout", "copies": math.inf})
    ]
    + [
        AugmentedLogisticClassifier(60),
        AugmentedLogisticClassifier(method="none"),
        AugmentedLogisticClassifier(features="identity", method="none"),
        AugmentedRidgeRegressor(features="identity", method="input_dropout", level=0.1, copies=math.inf),
    ],
    expected_failed_checks=expected_failures,
)
@pytest.mark.quick_cases(165)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("width", [30, 400])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("augmentation", AUGMENTATIONS, ids=lambda each: each.method)
def test_the_fit_is_scikit_learns_ridge_on_the_stacked_copies(augmentation, intercept, width):
    y, weights = np.c_[Y + 3, X[:, 0]], np.random.default_rng(1).uniform(0.1, 3, len(X))
    settings = {"method": augmentation.method, "level": augmentation.strength, "fit_intercept": intercept}
    fitted = regressor(num_features=width, **settings).fit(X, y, sample_weight=weights)
    rows = ni.augmented_features(fitted.model_, X, augmentation=augmentation, copies=4, seed=fitted.seed_)
    peer = Ridge(4 * weights.sum() * 1e-3, fit_intercept=intercept, solver="svd")
    peer.fit(rows.flatten(0, 1), np.tile(y, (4, 1)), np.tile(weights, 4))
    assert distance(fitted.predict(X), peer.predict(fitted.model_.features(torch.tensor(X)))) < 1e-8


@pytest.mark.parametrize("classes", [["no", "yes"], ["setosa", "versicolor", "virginica"]])
def test_the_classifier_is_scikit_learns_on_the_stacked_copies(classes):
    x, y = load_iris(return_X_y=True, as_frame=True)
    labels = np.array(classes)[y % len(classes)]
    fitted = AugmentedRidgeClassifier(40, copies=3, random_state=0).fit(x, labels)
    rows = ni.augmented_features(fitted.model_, x, augmentation=NOISE, copies=3, seed=fitted.seed_)
    peer = RidgeClassifier(3 * len(x) * 1e-3).fit(rows.flatten(0, 1), np.tile(labels, 3))
    clean = fitted.model_.features(torch.tensor(x.to_numpy()))
    assert distance(fitted.decision_function(x), peer.decision_function(clean)) < 1e-8
    assert fitted.predict(x).tolist() == peer.predict(clean).tolist()


@pytest.mark.parametrize("settings", [{}, {"copies": math.inf}, {"level": [0, 0.5], "ridge": [1e-3, 1]}])
def test_adding_1000_to_y_only_shifts_the_predictions(settings):
    shifted = regressor(**settings).fit(X, Y + 1000).predict(X)
    np.testing.assert_allclose(shifted - 1000, regressor(**settings).fit(X, Y).predict(X), atol=1e-9)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(int),
        lambda x: x.astype(np.float32),
        lambda x: x[::-1].copy()[::-1],
        read_only,
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_form_of_an_array_changes_nothing(form):
    x, y = np.c_[(3 * X).round(), np.ones(len(X)), np.zeros(len(X))], (5 * Y).round()
    weights = 1.0 + np.arange(len(x)) % 3
    found = regressor(ridge=[1e-3, 1]).fit(form(x), form(y), form(weights)).predict(form(x))
    np.testing.assert_allclose(found, regressor(ridge=[1e-3, 1]).fit(x, y, weights).predict(x), atol=1e-10)


def test_pipelines_grid_search_and_pickle():
    x, y = load_iris(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(StandardScaler(), AugmentedRidgeClassifier(50, copies=3, random_state=0))
    grid = {"augmentedridgeclassifier__level": [0.1, 30], "augmentedridgeclassifier__activation": ["relu", "tanh"]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(x, pd.Series(list("abc"))[y])
    assert search.best_params_["augmentedridgeclassifier__level"] == 0.1
    assert search.best_score_ > 0.9
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).decision_function(x), search.decision_function(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "nois"}, "choose from"),
        ({"method": "dropout", "level": [0.1, 1]}, "rate"),
        ({"ridge": []}, "ridge"),
        ({"ridge": -1}, "ridge"),
        ({"copies": 2.5}, "copies"),
        ({"num_features": 0}, "num_features"),
        ({"folds": 1}, "folds"),
        ({"bias_std": -1}, "bias_std"),
        ({"leave_one_out": "fast"}, "leave_one_out"),
        ({"folds": 61, "ridge": [1, 2]}, "at least 61 samples"),
        ({"method": "input_dropout", "copies": math.inf}, "finite number of copies"),
    ],
)
def test_bad_parameters_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        regressor(**settings).fit(X, Y)


def test_what_would_be_ignored_or_misread_is_refused():
    with pytest.raises(ValueError, match="level is for a method's name"):
        regressor(method=NOISE, level=[0, 0.1]).fit(X, Y)
    fitted = regressor(features="identity").fit(np.tile(X[:, None, :4], (1, 2, 1)).reshape(-1, 1, 2, 4), Y)
    with pytest.raises(ValueError, match="those of the fit had"):
        fitted.predict(np.zeros((3, 1, 4, 2)))


@pytest.mark.parametrize("kind", [AugmentedRidgeRegressor, AugmentedRidgeClassifier])
def test_tensors_in_bfloat16_or_with_gradients_are_taken_as_their_values(kind):
    x, y = torch.tensor(X).bfloat16().requires_grad_(), torch.tensor(Y).sign().bfloat16()
    plain_x, plain_y = x.detach().float().numpy(), y.float().numpy()
    expected = kind(30, copies=2, random_state=0).fit(plain_x, plain_y).predict(plain_x)
    np.testing.assert_array_equal(kind(30, copies=2, random_state=0).fit(x, y).predict(x), expected)
