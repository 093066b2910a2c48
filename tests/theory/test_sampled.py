"""The theory from sampled moments: against the closed form, and against real fits on problems that have none."""

import math

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import torch_noiseinj as ni
from oracles import distance, least_squares
from runs import run
from torch_noiseinj._util import memory
from torch_noiseinj.augment import make_augmentation
from torch_noiseinj.features import DeepLayers
from torch_noiseinj.fit.closed_form.path import solve_path
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import FitRequest

SMALL = {"input_dim": 30, "samples_per_dim": 4, "copies": 4, "test_samples": 1000, "ridge": 0.01, "verbose": False}
LAYERS = {"activation": "relu", "feature_matrix": "gaussian", "bias_std": 0.5, "depth": 3}
OFF = pytest.mark.xfail(reason="up to 3.3%: a pool fits label noise, and few draws of a narrow F vary by 2%")


class OwnNoise(nn.Module):
    """Gaussian noise that the package cannot recognise."""

    def forward(self, batch):
        return batch + 0.5 * torch.randn_like(batch)


def both_theories(**keys):
    methods = {"known": ni.GaussianNoise(0.5), "unknown": OwnNoise()}
    table = ni.compare(methods=methods, trials=0, verbose=False, **keys).table.set_index("method")
    assert set(table.theory["known"]) == {"closed_form"} and set(table.theory["unknown"]) == {"sampled"}
    return [table.test_error_theory_finite[name].to_numpy() for name in ("unknown", "known")]


def test_the_two_theories_agree():
    np.testing.assert_allclose(
        *both_theories(input_dim=150, features_per_sample=[0.5, 1], copies=2, ridge=0.01), rtol=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["sign", "relu", pytest.param({"name": "identity", "noise_std": 0.5}, marks=OFF)])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_the_two_theories_agree_at_the_default_size(teacher, activation):
    keys = {"teacher": teacher, "activation": activation, "features_per_sample": [0.4, 1, 1.6], "copies": 4}
    np.testing.assert_allclose(*both_theories(**keys), rtol=0.02)


def circles(count, rng):
    x = rng.normal(size=(count, 20))
    return x, np.where(x[:, 0] + x[:, 1] ** 2 > 1, "outer", "inner")


def three_classes(scores):
    return torch.bucketize(scores, torch.tensor([-0.5, 0.5], dtype=scores.dtype))


@pytest.mark.parametrize(
    "keys",
    [
        {"data": "mixture", "depth": 2, "noise": {"distribution": "laplace"}},
        {
            "data": "mixture",
            "mixture": {"classes": 2},
            "methods": {"own": OwnNoise()},
            "test_std": 0.5,
            "test_copies": 2,
        },
        {"teacher": {"function": three_classes, "flip_prob": 0.1}, "methods": ["dropout"]},
        {"teacher": "relu", "bias_std": 0.5, "bias_variance": True, "methods": ["noise"], "copies": math.inf},
        {"x": circles, "input_dim": None, "methods": ["noise"]},
    ],
)
@pytest.mark.quick_cases(2)
def test_real_fits_agree_with_it(keys):
    table = ni.compare(**SMALL | {"features_per_sample": 0.5, "trials": 12} | keys).table
    assert set(table.theory) == {"sampled"} and table.agrees.all()
    for part in ("bias", "variance") if "bias_variance" in keys else ():
        assert (abs(table[part] - table[f"{part}_theory"]) < 4 * table[f"{part}_se"] + 0.03 * table[part]).all()


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_whole_double_descent_on_a_mixture_agrees(depth):
    methods = {"noise": ni.GaussianNoise(0.5), "dropout": ni.Dropout(0.3), "own": lambda x: x * 2 * torch.rand_like(x)}
    table = ni.compare(data="mixture", depth=depth, methods=methods, features_per_sample="lin:0.25:2:8", copies=4).table
    print(
        table.agrees.sum(), "of", len(table), "; largest gap", abs(table.test_error_theory / table.test_error - 1).max()
    )
    assert table.agrees.mean() >= 0.95


@pytest.mark.slow
def test_it_tunes_as_well_as_the_best_listed_setting():
    keys = SMALL | {"data": "mixture", "methods": ["noise"], "num_features": 100, "trials": 0}
    tuning = {"std": [0, 0.5, 4], "ridge": [1e-5, 0.1, 1, 100]}
    tuned = ni.compare(**keys | {"ridge": "tuned"}, noise={"std": "tuned"}, tuning=tuning).table
    listed = ni.compare(**keys | {"ridge": tuning["ridge"]}, noise={"std": tuning["std"]}).table
    best = listed.groupby("method", sort=False).test_error_theory.min().to_numpy()
    np.testing.assert_allclose(tuned.test_error_theory, best, rtol=0.02)
    assert listed.test_error_theory.max() > 1.3 * best.max()


def test_a_pool_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "_cgroup_limits", lambda: [10**9])
    with pytest.raises(MemoryError, match="the theory needs a pool of 200,000 samples"):
        ni.compare(data="mixture", samples_per_dim=200, num_features=300, trials=0)


@pytest.mark.parametrize(
    ("function", "classes"), [(three_classes, 3), (torch.round, 0), (lambda s: (s > 0).double(), 0), (torch.sign, 0)]
)
def test_a_teacher_with_a_few_whole_values_has_classes(function, classes):
    assert len(ni.Teacher(function).several_classes) == classes


def test_a_flip_gives_each_other_class_the_same_chance():
    labels = ni.Teacher(three_classes, flip_prob=0.3)(torch.zeros(10_000), torch.Generator().manual_seed(0))
    np.testing.assert_allclose(labels.long().bincount() / 10_000, [0.15, 0.7, 0.15], atol=4 * math.sqrt(0.21 / 10_000))


@pytest.mark.parametrize(
    ("name", "oracle"),
    [("laplace", scipy.stats.laplace(scale=0.5**0.5)), ("uniform", scipy.stats.uniform(-(3**0.5), 12**0.5))],
)
def test_noise_has_its_distribution(name, oracle):
    noise = make_augmentation("noise", 2, distribution=name)(torch.zeros(5000), torch.Generator().manual_seed(0))
    assert scipy.stats.kstest(noise / 2, oracle.cdf).pvalue > 1e-4


def test_distributions_are_a_list_with_a_column():
    table = run(
        "input_dim=10", "num_features=5", "trials=0", "methods=noise", "noise.distribution=[gaussian,rademacher]"
    )
    assert list(zip(table.distribution, table.theory, strict=True)) == [
        ("gaussian", "closed_form"),
        ("rademacher", "sampled"),
    ]
    assert set(make_augmentation("noise", 2, distribution="rademacher")(torch.zeros(99)).tolist()) == {-2, 2}


@pytest.mark.parametrize("dropout", [ni.Dropout(0.4), ni.Chain(ni.GaussianNoise(0), ni.Dropout(0.4))])
def test_dropout_acts_at_each_layer(dropout):
    layers, x = (
        DeepLayers.draw(6, 8, 0, **LAYERS),
        torch.randn(1, 6, generator=torch.Generator().manual_seed(0)).double(),
    )
    design, generator = Design(x, layers, dropout), torch.Generator().manual_seed(1)
    found, expected = design.materialised(1000)[:, 0], x.expand(1000, -1)
    for matrix, bias in [(layers.matrix, layers.bias), *zip(layers.later_matrices, layers.later_biases, strict=True)]:
        expected = ((expected @ matrix + bias) * (torch.rand(1000, 8, generator=generator) > 0.4)).relu()
    for power in (1, 2):
        se = ((found**power).var(0) + (expected**power).var(0)).div(1000).sqrt()
        assert ((found**power - expected**power).mean(0).abs() <= 4 * se).all()


def test_a_deep_fit_is_least_squares_on_its_copies_and_its_model_is_saved():
    x, y = np.random.default_rng(0).normal(size=(60, 6)), np.arange(60.0) % 7
    design = Design(torch.tensor(x), DeepLayers.draw(6, 8, 0, **LAYERS), ni.Dropout(0.4))
    (solution,) = solve_path(design, Targets(torch.tensor(y)[:, None]), [FitRequest(8, 3, 0.1)])
    assert distance(solution.weights[:, 0], least_squares(design.materialised(3), torch.tensor(y), 0.1)[0]) < 1e-8
    result = ni.compare(x, x[:, 0], depth=2, num_features=8, trials=2, copies=2, out="out", verbose=False)
    np.testing.assert_allclose(ni.load_model("out").predict(x), result.best.predict(x))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"depth": 2, "copies": math.inf}, "copies=inf.*a depth above 1"),
        ({"depth": 2, "train_features": True}, "cannot train depth=2"),
        ({"mixture": {"classes": 3}}, "mixture.classes can only be changed for data=mixture"),
        ({"x": lambda count: np.zeros((count, 3))}, r"must return \(x, y\)"),
        ({"x": lambda count: circles(count, np.random.default_rng(0))}, "draws the same samples in every call"),
    ],
)
def test_what_it_cannot_do_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        ni.compare(num_features=5, **keys)
