"""A user's network, activation or teacher gets what it was written for, on any machine."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import torch_noiseinj as ni
from simulated_gpu import simulated_gpu
from torch_noiseinj._util.devices import resolve_device
from torch_noiseinj.estimator import AugmentedRidgeRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 4))
Y = X[:, 0] + 0.5 * RNG.normal(size=80)
BYTES = torch.tensor(RNG.integers(60, 190, (80, 1, 4, 4))).byte()
QUICK = {"copies": 2, "trials": 2, "learning_curves": False, "baselines": False}


def network(slope=0.01):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(slope))


class Scaled(nn.Linear):
    """Its setting shows neither in its weights nor in how it prints."""

    def __init__(self, factor):
        torch.manual_seed(0)
        super().__init__(4, 6)
        self.factor = factor

    def forward(self, x):
        return torch.tanh(self.factor * super().forward(x))


@pytest.mark.parametrize(("make", "first", "second"), [(network, 0.01, 0.3), (Scaled, 1, 2)])
def test_a_network_with_another_setting_gets_neither_the_stored_run_nor_the_model(make, first, second):
    stored = ni.compare(X, Y, [], features=make(first), out="out", **QUICK)
    assert ni.compare(X, Y, [], features=make(first), out="out", **QUICK).table.equals(stored.table)
    with pytest.raises(ValueError, match=r"holds a different run .*network settings"):
        ni.compare(X, Y, [], features=make(second), out="out", **QUICK)
    np.testing.assert_allclose(ni.load_model("out", make(first)).predict(X), stored.best.predict(X), rtol=1e-5)
    with pytest.raises(ValueError, match="gives other features than when the model was fitted"):
        ni.load_model("out", make(second))


@pytest.mark.parametrize(("loss", "y"), [("squared", Y), ("squared", Y > 0), ("logistic", Y > 0)])
def test_the_tuned_error_does_not_depend_on_the_unit_of_the_features(loss, y):
    mixing = torch.tensor(np.random.default_rng(1).normal(size=(4, 40)))

    def tuned(unit):
        keys = {"features": lambda b: unit * torch.tanh(b @ mixing), "loss": loss, **QUICK | {"trials": 1}}
        return ni.compare(X, y, [], **keys).table.iloc[0]

    expected = tuned(1)
    for unit in (3e4, 1e-6):
        found = tuned(unit)
        assert found.test_error == pytest.approx(expected.test_error, rel=1e-4)
        assert found.ridge == pytest.approx(unit**2 * expected.ridge, rel=1e-4)


def test_listed_ridges_are_taken_as_they_are():
    result = ni.compare(X, Y, [], features=lambda b: 30 * b, tuning={"ridge": [2, 3], "extend_ridge": False}, **QUICK)
    assert 2 <= result.table.ridge[0] <= 3


def test_the_auc_of_many_classes_is_that_of_the_saved_models_probabilities():
    x = RNG.normal(size=(300, 4))
    y = (x + RNG.normal(size=x.shape)).argmax(1)
    keys = {"features": "identity", "loss": "logistic", "ridge": 0.01, **QUICK}
    result = ni.compare(x[:100], y[:100], [], test=(x[100:], y[100:]), **keys)
    expected = roc_auc_score(y[100:], result.best.predict_proba(x[100:]), multi_class="ovr")
    assert result.table.test_auc[0] == pytest.approx(expected, abs=1e-6)


def test_own_code_gets_the_bytes_that_it_gave():
    seen = []

    def inverted(batch):
        seen.append(batch.dtype)
        return 255 - batch

    def features(batch):
        seen.append(batch.dtype)
        return batch.flatten(1) / 255

    result = ni.compare(BYTES, Y, {"inverted": inverted}, features=features, **QUICK)
    as_floats = ni.compare(BYTES / 255, Y, {"inverted": lambda b: 1 - b}, features=nn.Flatten(), **QUICK)
    np.testing.assert_allclose(result.table.test_error, as_floats.table.test_error, rtol=1e-4)
    np.testing.assert_allclose(result.best.predict(BYTES), as_floats.best.predict(BYTES / 255), atol=1e-4)
    assert set(seen) == {torch.uint8}


@pytest.mark.parametrize(
    "noise", [ni.GaussianNoise(0.1), ni.Chain(ni.GaussianNoise(0.1)), lambda b: b + 25.5 * torch.randn_like(b)]
)
@pytest.mark.parametrize("needs_floats", [False, True])
def test_noise_on_bytes_is_a_share_of_their_range(noise, needs_floats):
    function = (lambda b: b.flatten(1) @ torch.eye(16)) if needs_floats else nn.Flatten()
    rows = ni.augmented_features(ni.FrozenFeatures(function), BYTES, augmentation=noise, copies=4)
    assert (rows - BYTES.flatten(1)).std() == pytest.approx(25.5, rel=4 / (2 * rows.numel()) ** 0.5)


def test_an_augmentation_that_would_blacken_bytes_is_refused():
    with pytest.raises(ValueError, match=r"got bytes up to 189, and returned values up to 0.741.*x / 255"):
        ni.fit_ridge(ni.FrozenFeatures(nn.Flatten()), BYTES, Y, augmentation=lambda b: b / 255)


class Soft(ni.Teacher):
    moments = (0.25, 0.5, 0.0)

    def __call__(self, scores, generator=None):
        return scores / 2


class Opposite(ni.Teacher):
    def __call__(self, scores, generator=None):
        return -super().__call__(scores, generator)


def test_a_teacher_is_scored_by_the_labels_that_it_gives():
    setting = {"activation": "relu", "samples_per_dim": 2, "features_per_sample": 1.5, "ridge": 0.1}
    expected = ni.theory.predict(teacher=ni.Teacher("identity"), **setting).test_error / 4
    assert ni.theory.predict(teacher=Soft(), **setting).test_error == pytest.approx(expected)
    assert Opposite(flip_prob=0.1).classifies and not Soft(noise_std=0.1).classifies


@pytest.mark.parametrize(
    "keys",
    [
        {"features": lambda b: np.tanh(b.numpy())},
        {"features": lambda b: b + torch.zeros(b.shape)},
        {"features": "identity", "methods": {"own": lambda b: b + 0.1 * torch.randn(b.shape)}},
        {"features": "identity", "methods": {"own": ni.Sometimes(lambda b: b.numpy() * np.random.uniform(0.9, 1.1))}},
    ],
)
@pytest.mark.quick_cases(1)
def test_code_for_a_laptop_works_on_a_machine_with_a_gpu(keys):
    keys = {"methods": []} | keys | QUICK | {"ridge": 0.01}
    expected = ni.compare(X, Y, device="cpu", **keys).table.test_error
    with simulated_gpu():
        result = ni.compare(X, Y, device="auto", **keys)
        assert np.corrcoef(result.best.predict(X), Y)[0, 1] > 0.8
    np.testing.assert_allclose(result.table.test_error, expected, rtol=0.1)


def test_compare_takes_tensors_on_the_gpu_and_a_function_that_needs_it():
    expected = ni.compare(X[:60], Y[:60], [], test=(X[60:], Y[60:]), features=torch.tanh, **QUICK)
    with simulated_gpu():
        x, y, eye = (torch.tensor(each).cuda() for each in (X, Y, np.eye(4)))
        for device in ("cpu", "auto"):
            keys = {"test": (x[60:], y[60:]), "features": lambda b: torch.tanh(b @ eye), "device": device}
            result = ni.compare(x[:60], y[:60], [], **keys, **QUICK)
            np.testing.assert_allclose(result.table.test_error, expected.table.test_error)
            np.testing.assert_allclose(result.best.predict(x), expected.best.predict(X))


def test_an_estimator_runs_its_network_where_it_was_fitted_while_that_is_there():
    devices = []

    def features(batch):
        devices.append(batch.device.type)
        return batch

    with simulated_gpu():
        estimator = AugmentedRidgeRegressor(features=features, method="none", device="cuda").fit(X, Y)
        expected = estimator.predict(X)
    assert set(devices) == {"cuda"}
    np.testing.assert_allclose(estimator.predict(X), expected)


def test_a_network_is_copied_to_the_gpu_once_and_again_when_it_changes():
    module, x = network(), torch.tensor(X).float()
    with simulated_gpu(), mock.patch("torch_noiseinj.features.copies.copy", wraps=copy) as copying:
        probe = ni.FrozenFeatures(module, device="cuda")
        changes = [lambda: None, lambda: module[0].weight.data.mul_(2), lambda: setattr(module[1], "negative_slope", 1)]
        for count, change in enumerate(changes, 1):
            change()
            for _ in range(2):
                np.testing.assert_allclose(probe.features(x).cpu(), module(x).detach(), rtol=1e-6)
            assert copying.deepcopy.call_count == count


def test_an_activation_with_parameters_moves_with_the_model():
    setting = {"teacher": ni.Teacher(), "samples_per_dim": 2, "features_per_sample": 1, "ridge": 0.1}
    expected = ni.RandomFeatures(4, 9, nn.LeakyReLU(0.25), seed=0)
    ni.fit_ridge(expected, X, Y, augmentation=ni.GaussianNoise(0.5), copies=np.inf)
    predicted = ni.theory.predict(activation=nn.LeakyReLU(0.25), **setting).test_error
    with simulated_gpu():
        activation = nn.PReLU()
        model = ni.RandomFeatures(4, 9, activation, seed=0).to("cuda")
        assert activation.weight.device.type == "cuda"
        ni.fit_ridge(model, X, Y, augmentation=ni.GaussianNoise(0.5), copies=np.inf)
        np.testing.assert_allclose(model(X).detach().cpu(), expected(X).detach(), atol=1e-8)
        assert ni.theory.predict(activation=activation, **setting).test_error == pytest.approx(predicted)


def test_a_gpu_that_cannot_run_a_kernel_is_passed_over(monkeypatch):
    with simulated_gpu() as gpu:
        monkeypatch.setattr(gpu, "_check", mock.Mock(side_effect=RuntimeError("no kernel image is available")))
        with pytest.warns(ni.NumericalWarning, match="uses the CPU, because .* cannot run a kernel on cuda:0"):
            assert resolve_device("auto").type == "cpu"
        with pytest.raises(ValueError, match=r"no kernel image is available.*device=cpu"):
            resolve_device("cuda")
