"""The smooth score by which classifiers are tuned, and the logits by which they then predict."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge, RidgeClassifierCV

import torch_noiseinj as ni
from torch_noiseinj.fit.selection.calibration import best_factors
from torch_noiseinj.metrics import class_targets

PLAIN = {"features": "identity", "method": "none", "random_state": 0, "repeats": "independent"}
HEAVY = [1e3, 1e4]
each_classifier = pytest.mark.parametrize("kind", [ni.AugmentedRidgeClassifier, ni.AugmentedLogisticClassifier])


def blobs(seed, samples, shares, distance=2.0, inputs=5):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(len(shares)), (samples * np.array(shares)).round().astype(int)))
    return rng.normal(size=(len(y), inputs)) + distance * np.eye(inputs)[y], y


def scipys_factors(signals, shares, y, weights):
    """With the labels softened by one sample's worth, and a weak penalty on the second factor."""
    weights, size = weights / weights.sum(), signals.std()
    doubt = 1 / (1 + 1 / (weights**2).sum())
    labels = (1 - doubt) * np.eye(len(shares))[y] + doubt * shares

    def loss(factors):
        logits = factors[0] * signals / size + factors[1] * np.log(shares)
        return -(labels * log_softmax(logits, 1)).sum(1) @ weights + doubt * (factors[1] - 1) ** 2 / 8

    return minimize(loss, [1, 1], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-14}).x / [size, 1]


@pytest.mark.parametrize("seed", range(12))
def test_the_factor_minimises_the_log_loss_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    classes, scale, distance = rng.choice([3, 40]), 10 ** rng.uniform(-8, 3), rng.choice([1, 4, 50])
    y, weights, shares = rng.integers(classes, size=200), rng.uniform(0.1, 2, 200), rng.dirichlet([5] * classes)
    signals = scale * (rng.normal(size=(200, classes)) + distance * np.eye(classes)[y])
    found = best_factors(*map(torch.tensor, (signals[None], np.log(shares), class_targets(y, classes), weights)))
    assert found[0].tolist() == pytest.approx(scipys_factors(signals, shares, y, weights), rel=1e-4)


def test_a_tuned_classifier_predicts_by_the_logits_of_real_refits():
    x, y = blobs(0, 40, [0.2, 0.3, 0.5])
    weights, targets = np.random.default_rng(1).uniform(0.5, 2, 40), 2 * np.eye(3)[y] - 1
    model = ni.AugmentedRidgeClassifier(ridge=HEAVY, **PLAIN).fit(x, y, weights)

    def signals(rows, at):
        peer = Ridge(model.ridge_ * weights.sum()).fit(x[rows], targets[rows], weights[rows])
        return peer.predict(at) - np.average(targets[rows], 0, weights[rows])

    held_out = np.concatenate([signals(np.arange(40) != row, x[[row]]) for row in range(40)])
    shares = np.bincount(y, weights) / weights.sum()
    factor, of_prior = scipys_factors(held_out, shares, y, weights)
    expected = factor * signals(slice(None), x) + of_prior * np.log(shares)
    np.testing.assert_allclose(softmax(model.decision_function(x), 1), softmax(expected, 1), atol=1e-5)
    wrong = (factor * held_out + of_prior * np.log(shares)).argmax(1) != y
    assert model.cv_error_ == pytest.approx(np.average(wrong, weights=weights))


@each_classifier
@pytest.mark.parametrize("folds", [None, 5])
@pytest.mark.parametrize("shares", [[0.25, 0.75], [0.15, 0.25, 0.6]])
def test_a_heavy_ridge_does_not_make_a_tuned_classifier_predict_the_commonest_class(kind, folds, shares):
    (x, y), new = blobs(0, 200, shares), blobs(1, 2000, shares)
    tuned, fixed = (kind(ridge=ridge, folds=folds, **PLAIN).fit(x, y) for ridge in (HEAVY, HEAVY[0]))
    assert fixed.score(*new) == max(shares)
    error = 1 - tuned.score(*new)
    assert error < 0.6 * (1 - max(shares))
    assert tuned.cv_error_ == pytest.approx(error, abs=3 * math.sqrt(error * (1 - error) / 200))


@each_classifier
@pytest.mark.parametrize("scheme", ["one", "folds", "groups"])
@pytest.mark.quick_cases(2)
def test_random_labels_gain_nothing_from_the_correction_of_the_class_shares(kind, scheme):
    errors = []
    for seed in range(20):
        x, y = blobs(seed, 60, [1 / 3] * 3, distance=0)
        groups = y * 5 + np.arange(60) % 5 if scheme == "groups" else None  # each group has one class
        model = kind(ridge=HEAVY, folds=5 if scheme == "folds" else None, **PLAIN).fit(x, y, groups=groups)
        errors.append(model.nested_cv_error_)
    assert np.mean(errors) == pytest.approx(2 / 3, abs=3 * np.std(errors) / math.sqrt(20))


@pytest.mark.parametrize("metric", ["error", "balanced_error", "auc"])
def test_leaving_one_out_is_not_biased_against_the_class_that_is_left_out(metric):
    (x, y), new = blobs(0, 200, [0.25, 0.75]), blobs(1, 4000, [0.25, 0.75])
    keys = {"features": "identity", "ridge": 1e4, "class_weight": "balanced", "trials": 1, "learning_curves": False}
    (row,) = ni.compare(x, y, [], test=new, metric=metric, **keys).table.to_dict("records")
    assert row[f"test_{metric}_estimated"] == pytest.approx(row[f"test_{metric}"], abs=3 * math.sqrt(0.09 / 150))


def test_with_five_labels_in_each_class_it_is_no_worse_than_scikit_learns():
    x, y = load_digits(return_X_y=True)
    x, ridges, gains = x / 16, np.geomspace(1e-4, 100, 13), []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rows = np.concatenate([rng.choice(np.flatnonzero(y == label), 5, replace=False) for label in range(10)])
        models = ni.AugmentedRidgeClassifier(ridge=ridges, **PLAIN), RidgeClassifierCV(50 * ridges)
        ours, theirs = (
            model.fit(x[rows], y[rows]).score(np.delete(x, rows, 0), np.delete(y, rows)) for model in models
        )
        gains.append(ours - theirs)
    assert np.mean(gains) > -np.std(gains) / math.sqrt(12)


def test_calibration_keeps_the_threshold_that_class_weights_ask_for():
    (x, y), (new_x, new_y) = blobs(0, 400, [0.25, 0.75], 1), blobs(1, 4000, [0.25, 0.75], 1)
    for class_weight, low, high in (None, 0.35, 0.55), ("balanced", 0.7, 0.82), ({0: 12}, 0.9, 1):
        model = ni.AugmentedRidgeClassifier(ridge=HEAVY, class_weight=class_weight, **PLAIN).fit(x, y)
        assert low < np.mean(model.predict(new_x)[new_y == 0] == 0) < high  # Bayes' rule gives 0.47, 0.76 and 0.95


@each_classifier
def test_the_logits_of_a_tuned_classifier_give_the_true_probabilities(kind):
    (x, y), (new_x, _) = blobs(0, 400, [0.25, 0.75]), blobs(1, 4000, [0.25, 0.75])
    found = expit(kind(ridge=HEAVY, **PLAIN).fit(x, y).decision_function(new_x))
    truth = expit(2 * (new_x[:, 1] - new_x[:, 0]) + math.log(3))  # by Bayes' rule
    assert abs(found - truth).mean() < 0.04
