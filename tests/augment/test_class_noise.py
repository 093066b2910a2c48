"""Class noise: its copies, its objectives, and that it never sees a held-out label."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from torch.utils._python_dispatch import TorchDispatchMode

import torch_noiseinj as ni
from oracles import distance
from torch_noiseinj.estimator import AugmentedLogisticClassifier, AugmentedRidgeClassifier, AugmentedRidgeRegressor

ESTIMATORS = [AugmentedRidgeClassifier, AugmentedLogisticClassifier]
LINEAR = {"features": "identity", "method": "class_noise", "random_state": 0}
SHAPES = [(60, 8), (18, 40)]  # with more samples than features, and with fewer


def classes(samples, width, count=3, seed=0):
    """Gaussian classes that share a covariance with very unequal axes."""
    rng, y = np.random.default_rng(seed), np.arange(samples) % count
    mixing = rng.normal(size=(width, width)) * np.geomspace(1, 0.05, width)[:, None]
    return rng.normal(size=(samples, width)) @ mixing + rng.normal(size=(count, width))[y] + 3, y


def scatter(x, y):
    return sum((np.sum(y == c) - 1) * np.cov(x[y == c].T) for c in set(y)) / (len(y) - len(set(y)))


def signs(y):
    return 2.0 * np.eye(y.max() + 1)[y] - 1


@pytest.mark.parametrize("shape", SHAPES)
def test_the_copies_scatter_as_the_classes_do(shape):
    x, y = classes(*shape)
    rows = ni.augmented_features(ni.FrozenFeatures(), x, augmentation=ni.ClassNoise(2), copies=400, y=y)
    noise, expected = (rows.numpy() - x).reshape(-1, shape[1]), 4 * scatter(x, y)
    standard_errors = np.sqrt((np.outer(expected.diagonal(), expected.diagonal()) + expected**2) / len(noise))
    assert (abs(noise.T @ noise / len(noise) - expected) < 4.5 * standard_errors).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_fits_on_finitely_many_copies_are_scikit_learns(shape):
    x, y = classes(*shape)
    model, copies = ni.FrozenFeatures(), {"augmentation": ni.ClassNoise(1), "copies": 3, "seed": 4}
    rows, labels = ni.augmented_features(model, x, y=y, **copies).flatten(0, 1).numpy(), np.tile(y, 3)
    ni.fit_ridge(model, x, signs(y), ridge=0.1, intercept=True, **copies)
    assert distance(model(x), Ridge(0.1 * len(rows)).fit(rows, signs(labels)).predict(x)) < 1e-7
    ni.fit_logistic(model, x, y, ridge=0.1, intercept=True, **copies)
    peer = LogisticRegression(C=1 / (0.1 * len(rows)), solver="newton-cg", tol=1e-11).fit(rows, labels)
    assert distance(model(x).softmax(1), peer.predict_proba(x)) < 1e-5


@pytest.mark.parametrize("shape", SHAPES)
def test_infinitely_many_copies_add_a_penalty_to_least_squares(shape):
    x, y = classes(*shape)
    model, centred = ni.FrozenFeatures(), x - x.mean(0)
    ni.fit_ridge(model, x, signs(y), augmentation=ni.ClassNoise(1.5), copies=math.inf, ridge=0.1, intercept=True)
    curvature = centred.T @ centred / len(x) + 1.5**2 * scatter(x, y) + 0.1 * np.eye(shape[1])
    weights = np.linalg.solve(curvature, centred.T @ signs(y) / len(x))
    assert distance(model(x), centred @ weights + signs(y).mean(0)) < 1e-9


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_logistic_fit_reaches_the_minimum_of_jensens_bound(shape, count):
    x, y = classes(*shape, count)
    inputs, labels, covariance = torch.tensor(x - x.mean(0)), torch.tensor(y), torch.tensor(4 * scatter(x, y))
    outputs = 1 if count == 2 else count

    def bound(flat):
        values = torch.tensor(flat.reshape(-1, outputs), requires_grad=True)
        full = torch.nn.functional.pad(values, (count - outputs, 0))  # the first of two classes has the logit 0
        gaps = full[:-1].T[None] - full[:-1].T[labels, None]
        logits = inputs @ full[:-1] + full[-1] + ((gaps @ covariance) * gaps).sum(-1) / 2
        value = torch.nn.functional.cross_entropy(logits, labels) + 0.05 / 2 * values[:-1].square().sum()
        value.backward()
        return value.item(), values.grad.flatten().numpy()

    best = optimize.minimize(bound, np.zeros((shape[1] + 1) * outputs), jac=True, options={"gtol": 1e-9})
    noise = {"augmentation": ni.ClassNoise(2), "copies": math.inf}
    fit = ni.fit_logistic(ni.FrozenFeatures(), x, y, ridge=0.05, intercept=True, **noise)
    assert fit.objective == pytest.approx(best.fun, rel=1e-8) and fit.approximate


def test_strong_noise_gives_the_direction_of_the_discriminant():
    x, y = classes(200, 6, count=2)
    model = AugmentedLogisticClassifier(level=30, copies=math.inf, ridge=1e-8, **LINEAR).fit(x, y)
    expected = LinearDiscriminantAnalysis().fit(x, y).decision_function(x)
    assert np.corrcoef(model.decision_function(x), expected)[0, 1] > 1 - 1e-5


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_weight_counts_as_so_many_samples(estimator, shape):
    x, y = classes(*shape)
    counts = np.arange(len(y)) // 3 % 4
    weighted, repeated = (estimator(level=1, copies=math.inf, ridge=0.1, **LINEAR) for _ in range(2))
    weighted.fit(x, y, sample_weight=counts), repeated.fit(x.repeat(counts, 0), y.repeat(counts))
    assert distance(weighted.decision_function(x), repeated.decision_function(x)) < 1e-6


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("copies", [5, math.inf])
def test_random_labels_cannot_be_predicted_in_cross_validation(estimator, copies):
    """With more features than samples, a covariance from all labels would give every held-out label away."""
    rng, errors = np.random.default_rng(0), []
    for _ in range(4):
        x, y = rng.normal(size=(60, 100)), rng.permutation(60) % 3
        errors.append(estimator(level=5, copies=copies, ridge=[0.01, 0.1], **LINEAR).fit(x, y).nested_cv_error_)
    assert np.mean(errors) == pytest.approx(2 / 3, abs=3 * math.sqrt(2 / 9 / 240))


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("copies", [3, math.inf])
def test_few_samples_form_no_square_matrix_of_the_features(estimator, copies):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x, y = classes(20, 600)
    with Sizes():
        estimator(level=[0, 1], copies=copies, ridge=[1, 10], **LINEAR).fit(x, y)
    assert 20 * 600 <= max(sizes) < 600**2 / 4


def test_sgd_on_random_features_nears_the_closed_form():
    x, y = classes(90, 8)
    model, keys = ni.RandomFeatures(8, 30, seed=0), {"augmentation": ni.ClassNoise(1), "ridge": 0.1, "intercept": True}
    ni.fit_ridge(model, x - 3, signs(y), ridge=0.1, intercept=True)
    plain = model(x - 3)
    ni.fit_ridge(model, x - 3, signs(y), copies=math.inf, **keys)
    exact = model(x - 3)
    ni.fit_sgd(model, x - 3, signs(y), copies=math.inf, steps=2000, **keys)
    assert distance(model(x - 3), exact) < distance(plain, exact) / 3


def test_what_has_no_scatter_within_classes_is_refused():
    x, y = classes(30, 4)
    with pytest.raises(ValueError, match="needs a target of classes"):
        AugmentedRidgeRegressor(**LINEAR).fit(x, x[:, 0])
    with pytest.raises(ValueError, match="needs a target of classes"):
        ni.compare(x[:, 1:], x[:, 0], ["class_noise"])
    for estimator in ESTIMATORS:
        with pytest.raises(ValueError, match="each class has only one"):
            estimator(**LINEAR).fit(x[:3], y[:3])
        assert len(estimator(**LINEAR).fit(x[:4], y[:4]).predict(x)) == 30
    with pytest.raises(ValueError, match="each class has only one"):
        ni.compare(x, y, ["class_noise"], shots=1, ridge=1, class_noise={"std": 1})
    with pytest.raises(ValueError, match="needs the training labels"):
        ni.ClassNoise(1)(torch.tensor(x))
