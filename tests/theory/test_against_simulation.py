"""Predictions for unequal variances, test copies, chains and other teachers, against a simulation in plain torch."""

import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import torch_noiseinj as ni
from torch_noiseinj.activations import ACTIVATIONS
from torch_noiseinj.augment import Chain, Dropout, FeatureNoise, GaussianNoise, InputDropout, InvertedDropout

QUANTITIES = ("train_error", "test_error", "bias", "variance")
SIGN = ni.Teacher("sign", flip_prob=0.1)
IDENTITY = ni.Teacher("identity", noise_std=0.3)
LINEAR = {"features": "identity"}


def layer(activation, features_per_sample=1):
    return {"activation": activation, "features_per_sample": features_per_sample}


def above_half(scores):
    return torch.where(scores > 0.5, 1.0, -1.0)


def in_a_band(scores):
    return torch.where((scores > -0.3) & (scores < 1.5), 1.0, -1.0)


def features_of(x, matrix, activation, augmentation=None):
    parts = [] if augmentation is None else getattr(augmentation, "parts", [augmentation])
    level = {type(part): part.level for part in parts}

    def masked(values, kind):
        return values * (torch.rand(values.shape) >= level[kind]) if kind in level else values

    def noisy(values, kind):
        return values + level[kind] * torch.randn(values.shape) if kind in level else values

    x = masked(noisy(x, GaussianNoise), InputDropout) / (1 - level.get(InputDropout, 0))
    x = x if matrix is None else ACTIVATIONS[activation](masked(x @ matrix, Dropout))
    return masked(noisy(x, FeatureNoise), InvertedDropout) / (1 - level.get(InvertedDropout, 0))


def fitted(rows, y, ridge, loss):
    """Return the weights and the training error."""
    rows, y = rows.double(), y.double()
    if loss == "logistic":
        model = LogisticRegression(C=1 / (ridge * len(y)), fit_intercept=False, tol=1e-7, max_iter=2000)
        weights = torch.tensor(model.fit(rows.numpy(), y.numpy()).coef_[0])
        return weights.float(), torch.nn.functional.softplus(-y * (rows @ weights)).mean()
    weights = torch.linalg.solve(rows.T @ rows / len(y) + ridge * torch.eye(rows.shape[1]), rows.T @ y / len(y))
    return weights.float(), (rows @ weights - y).square().mean() / 2


def one_trial(setting, test_samples=1000):
    """Draw F and a teacher, fit two training sets, and return the ``QUANTITIES``."""
    variances, teacher, n = torch.tensor(setting["variances"]).float(), setting["teacher"], setting["samples"]
    p, augmentation, copies = len(variances), setting.get("augmentation"), setting.get("copies", 1)
    shares = variances ** setting.get("alignment", 1)
    direction = torch.randn(p).sign() * (shares / shares.sum() / variances).sqrt()
    activation = setting.get("activation")
    matrix = activation and torch.randn(p, round(n * setting["features_per_sample"])) / math.sqrt(p)

    x_test = torch.randn(test_samples, p) * variances.sqrt()
    y_test = teacher(x_test @ direction)
    mean_label = (1 - 2 * teacher.flip_prob) * ni.Teacher(teacher.function or teacher.name)(x_test @ direction)
    x_test = x_test + setting.get("test_std", 0) * torch.randn(x_test.shape)
    test_copies = setting.get("test_copies", 0)
    train_errors, outputs = [], []
    for _ in range(2):
        x = torch.randn(n, p) * variances.sqrt()
        rows = features_of(x.repeat(copies, 1), matrix, activation, augmentation)
        weights, train_error = fitted(
            rows, teacher(x @ direction).repeat(copies), setting["ridge"], setting.get("loss")
        )
        repeated = x_test.expand(max(test_copies, 1), -1, -1)
        outputs.append(
            (features_of(repeated, matrix, activation, augmentation if test_copies else None) @ weights).mean(0)
        )
        train_errors.append(train_error)
    outputs = torch.stack(outputs)
    errors = (outputs.sign() != y_test).float() if teacher.classifies else (outputs - y_test).square()
    return np.mean(train_errors), errors.mean(), (outputs - mean_label).prod(0).mean(), outputs.var(0).mean()


def compared(case, input_dim, trials):
    """Return the predicted ``QUANTITIES``, their simulated means, and the standard errors of those."""
    setting = {"samples_per_dim": 1.5, "teacher": SIGN, "ridge": 0.05} | case
    setting["variances"] = ni.theory.input_variances(input_dim, setting.pop("spread", 1), setting.pop("power", 0))
    setting["samples"] = round(input_dim * setting["samples_per_dim"])
    torch.manual_seed(0)
    measured = np.array([one_trial(setting) for _ in range(trials)], dtype=float)
    prediction = ni.theory.predict(**setting)
    predicted = np.array([getattr(prediction, name) for name in QUANTITIES])
    return predicted, measured.mean(0), measured.std(0, ddof=1) / math.sqrt(trials)


UNEQUAL = {"spread": 30, "alignment": 0, "copies": 3}
LOGISTIC = UNEQUAL | {"loss": "logistic"}
CASES = {
    "test noise": layer("tanh") | UNEQUAL | {"augmentation": InputDropout(0.3), "test_std": 0.7},
    "test noise, regression": layer("relu")
    | UNEQUAL
    | {"augmentation": GaussianNoise(0.5), "test_std": 0.5, "teacher": IDENTITY, "alignment": 2},
    "test noise, linear": LINEAR | UNEQUAL | {"augmentation": InputDropout(0.3), "test_std": 0.5, "teacher": IDENTITY},
    "logistic": layer("tanh") | LOGISTIC | {"augmentation": InputDropout(0.3)},
    "logistic, test noise": layer("relu") | LOGISTIC | {"augmentation": GaussianNoise(0.5), "test_std": 0.7},
    "logistic, test copies": layer("sign") | LOGISTIC | {"augmentation": GaussianNoise(0.6), "test_copies": 3},
    "logistic, linear": LINEAR | LOGISTIC | {"augmentation": InputDropout(0.3), "spread": 1000},
    "test copies": layer("sign") | UNEQUAL | {"augmentation": InputDropout(0.3), "test_copies": 3},
    "noise, dropout": layer("tanh") | {"augmentation": Chain(GaussianNoise(0.5), Dropout(0.2)), "copies": 3},
    "input dropout, inverted": layer("relu")
    | UNEQUAL
    | {"augmentation": Chain(InputDropout(0.2), InvertedDropout(0.3)), "test_copies": 2},
    "linear, inverted": LINEAR | UNEQUAL | {"augmentation": InvertedDropout(0.4), "teacher": IDENTITY},
    "linear, chain": LINEAR | UNEQUAL | {"augmentation": Chain(GaussianNoise(0.4), InvertedDropout(0.3))},
    "linear, feature noise": LINEAR | UNEQUAL | {"augmentation": Chain(InputDropout(0.3), FeatureNoise(0.5))},
    "heavy ridge": layer("sigmoid") | {"spread": 30, "ridge": 10},
    "heavy ridge, offset": layer("relu") | {"spread": 30, "ridge": 30, "teacher": ni.Teacher("relu", noise_std=0.3)},
    "tanh teacher": layer("relu") | {"teacher": ni.Teacher(torch.tanh, noise_std=0.1)},
    "threshold": layer("relu") | {"teacher": ni.Teacher(above_half, flip_prob=0.1), "ridge": 0.3},
    "threshold, no offset": layer("tanh") | {"teacher": ni.Teacher(above_half), "ridge": 0.3},
    "band": layer("relu") | {"teacher": ni.Teacher(in_a_band, flip_prob=0.05), "ridge": 0.3},
}
QUICK = ("test noise", "logistic, linear", "input dropout, inverted", "linear, chain", "heavy ridge", "threshold")


def assert_agrees(name, input_dim, trials):
    """Apply the rule of a run, 3 standard errors + 3% + 0.001, whose share allows for the finite size."""
    predicted, mean, standard_error = compared(CASES[name], input_dim, trials)
    is_predicted = ~np.isnan(predicted)
    assert is_predicted.tolist() == [True, True] + ["logistic" not in name] * 2
    assert (np.abs(mean - predicted) <= 3 * standard_error + 0.03 * predicted + 0.001)[is_predicted].all()


@pytest.mark.parametrize("name", QUICK)
def test_small_simulations_agree(name):
    assert_agrees(name, input_dim=100, trials=16)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_larger_simulations_agree(name):
    assert_agrees(name, input_dim=200, trials=30)
