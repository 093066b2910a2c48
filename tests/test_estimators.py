import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import Ridge, RidgeClassifier, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, problem
from torch_noiseinj.estimator import AugmentedRidgeClassifier, AugmentedRidgeRegressor
from torch_noiseinj.fit.design import Targets
from torch_noiseinj.fit.leave_one_out import held_out_predictions
from torch_noiseinj.fit.ridge import checked_design
from torch_noiseinj.fit.selection import fold_predictions
from torch_noiseinj.streams import Stream, numpy_stream

X, Y = (part.numpy() for part in problem(60, 5))
NOISE = ni.GaussianNoise(0.5)


def regressor(**settings):
    return AugmentedRidgeRegressor(**{"num_features": 30, "copies": 4, "random_state": 0} | settings)


def expected_failures(estimator):
    reason = "a repeated sample gets random copies of its own, while a weighted one keeps one set"
    return {} if estimator.copies == math.inf else {"check_sample_weight_equivalence_on_dense_data": reason}


@parametrize_with_checks(
    [
        kind(**settings)
        for kind in (AugmentedRidgeRegressor, AugmentedRidgeClassifier)
        for settings in ({"num_features": 60}, {"num_features": 60, "method": "dropout", "copies": math.inf})
    ],
    expected_failed_checks=expected_failures,
)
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


def refit(rows, y, weights, keep, penalty, intercept):
    copies = len(rows)
    return Ridge(penalty, fit_intercept=intercept, solver="svd").fit(
        rows[:, keep].flatten(0, 1), np.tile(y[keep], (copies, 1)), np.tile(weights[keep], copies)
    )


@pytest.mark.parametrize(("samples", "width", "copies"), [(25, 12, 3), (12, 50, 2), (270, 6, 2)])
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("augmentation", [None, *AUGMENTATIONS], ids=str)
def test_leave_one_sample_out_equals_refits(augmentation, plain, samples, width, copies):
    x, y = problem(samples, 4, 2)
    weights = np.ones(samples) if plain else np.random.default_rng(0).uniform(0.2, 2, samples)
    design = checked_design(ni.RandomFeatures(4, width, seed=1), x, augmentation, 2)
    targets, ridges = Targets(y, None if plain else torch.tensor(weights), not plain), [1e-4, 0.3]
    rows, left_out = design.materialised(copies), range(0, samples, 1 + samples // 26)
    found = held_out_predictions(design, targets, copies, ridges)
    for predictions, ridge in zip(found, ridges, strict=True):
        penalty = copies * weights.sum() * ridge
        fits = [refit(rows, y, weights, np.arange(samples) != i, penalty, not plain) for i in left_out]
        expected = [fit.predict(design.clean(x[i, None]))[0] for fit, i in zip(fits, left_out, strict=True)]
        assert distance(predictions[left_out], np.array(expected)) < 1e-8


@pytest.mark.parametrize("method", ["none", "noise", "dropout"])
def test_folds_at_infinite_copies_equal_refits(method):
    fitted = regressor(method=method, level=0.3, copies=math.inf, ridge=[1e-2], folds=3).fit(X, Y)
    folds = np.array_split(numpy_stream(fitted.seed_, Stream.FOLDS).permutation(len(X)), 3)
    errors = []
    for fold in folds:
        others = regressor(method=method, level=0.3, copies=math.inf, ridge=1e-2)
        errors += list(others.fit(np.delete(X, fold, 0), np.delete(Y, fold)).predict(X[fold]) - Y[fold])
    assert (fitted.cv_scheme_, fitted.cv_error_) == ("3-fold", pytest.approx(np.mean(np.square(errors)), rel=1e-5))


def test_a_fold_never_sees_its_own_targets():
    x, y = problem(30, 4, 1)
    design, changed = checked_design(ni.RandomFeatures(4, 50), x, NOISE, 0), y.clone()
    changed[7] += 100
    before, after = (fold_predictions(design, Targets(t, None, True), 5, [1e-3], 3)[0] for t in (y, changed))
    same = (before - after).abs()[:, 0] < 1e-8
    assert same[7]
    assert same.sum() == 10


def test_the_estimate_does_not_leak_where_ridge_cv_does():
    x, digit = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (x[order] - x.mean(0)) / x.std(), np.where(digit[order] % 2, 1.0, -1.0)
    fitted = regressor(num_features=600, level=0.1, ridge=[1e-5]).fit(x[:300], y[:300])
    losses = (fitted.predict(x[300:]) - y[300:]) ** 2
    se = losses.std() * math.sqrt(1 / 300 + 1 / len(losses))
    assert abs(fitted.cv_error_ - losses.mean()) < 3 * se
    noise = ni.GaussianNoise(0.1)
    rows = ni.augmented_features(fitted.model_, x[:300], augmentation=noise, copies=4, seed=fitted.seed_)
    leaky = RidgeCV([1200 * 1e-5]).fit(rows.flatten(0, 1), np.tile(y[:300], 4))
    assert -leaky.best_score_ < losses.mean() - 3 * se


@pytest.mark.parametrize(("copies", "scheme"), [(4, "leave-one-sample-out"), (129, "5-fold"), (math.inf, "5-fold")])
def test_lists_are_chosen_from_and_the_choice_is_refitted(copies, scheme):
    levels, ridges = [0, 0.3, 3], [1e-5, 1e-2, 100]
    fitted = regressor(level=levels, ridge=ridges, copies=copies).fit(X, Y)
    assert fitted.cv_scheme_ == scheme
    assert fitted.cv_errors_[levels.index(fitted.level_), ridges.index(fitted.ridge_)] == fitted.cv_errors_.min()
    direct = regressor(level=fitted.level_, ridge=fitted.ridge_, copies=copies).fit(X, Y)
    np.testing.assert_array_equal(fitted.predict(X), direct.predict(X))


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
        ({"folds": 61, "ridge": [1, 2]}, "at least 61 samples"),
        ({"method": "input_dropout", "copies": math.inf}, "finite number of copies"),
    ],
)
def test_bad_parameters_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        regressor(**settings).fit(X, Y)
