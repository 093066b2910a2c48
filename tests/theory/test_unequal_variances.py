"""Unequal variances, the linear model, test copies, chains, and the best possible error, against exact values."""

import functools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import torch_noiseinj as ni
from runs import table
from torch_noiseinj._util.quadrature import gauss_rule
from torch_noiseinj.augment import NoiseDropout, make_augmentation, why_no_theory_for
from torch_noiseinj.theory import (
    best_possible,
    copies_needed,
    has_best_possible,
    input_variances,
    predict,
    signal_shares,
    translate,
    tune,
    why_no_prediction,
)

SIGN = ni.Teacher("sign", flip_prob=0.1)
TANH = {"activation": "tanh", "teacher": SIGN, "samples_per_dim": 1, "features_per_sample": 2}
LINEAR = {"features": "identity", "teacher": SIGN, "samples_per_dim": 1}
SPREAD = input_variances(200, 100)


@pytest.mark.filterwarnings("ignore::torch_noiseinj.errors.AssumptionWarning")
def test_the_reference_table():
    rows = table(Path(__file__).parents[1] / "reference/theory_structured.csv")
    assert len(rows) == 90
    for row in rows.itertuples():
        keys = ["features", "copies", "samples_per_dim", "ridge", "alignment", "samples", "test_copies"]
        keys += ["activation", "features_per_sample"] * (row.features == "random")
        found = predict(
            teacher=ni.Teacher(row.teacher, **{"flip_prob" if row.teacher == "sign" else "noise_std": row.label_noise}),
            augmentation=make_augmentation(row.method, row.level),
            variances=input_variances(row.input_dim, row.spread),
            **{key: getattr(row, key) for key in keys},
        )
        assert (found.train_error, found.test_error) == pytest.approx((row.train_error, row.test_error), rel=1e-8), row


def test_variances_and_shares():
    variances = input_variances(4, spread=16, power=1)
    assert variances / variances[0] == pytest.approx([1, 1 / 4, 1 / 12, 1 / 32]) and variances.mean() == pytest.approx(
        1
    )
    assert signal_shares([1, 3], [[0], [2], [-1]])[:, 0, 0] == pytest.approx([0.5, 0.1, 0.75])
    assert input_variances(5, [[1], [2]], [0, 1, 2]).shape == (2, 3, 5)


def test_a_gauss_rule_keeps_the_moments_of_its_distribution():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=100), rng.dirichlet(np.ones(100))
    nodes, node_weights = gauss_rule(values, weights, 5)
    assert node_weights @ np.vander(nodes, 10) == pytest.approx(weights @ np.vander(values, 10))


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_arrays_broadcast_and_equal_variances_change_nothing(loss):
    setting = TANH | {"augmentation": ni.InputDropout(0.3), "copies": math.inf, "ridge": 0.01, "loss": loss}
    variances, alignments, test_copies = input_variances(200, [1, 100]), [0, 2], [0, math.inf]
    together = predict(
        variances=variances[:, None, None], alignment=np.c_[alignments], test_copies=test_copies, **setting
    )
    assert together.test_error.shape == together.noise.shape == together.doubtful.shape == (2, 2, 2)
    for i, j, k in np.ndindex(2, 2, 2):
        alone = predict(variances=SPREAD if i else None, alignment=alignments[j], test_copies=test_copies[k], **setting)
        assert together.test_error[i, j, k] == pytest.approx(alone.test_error, rel=1e-6)
    assert np.isnan([together.bias, together.variance, together.noise]).all() == (loss == "logistic")


@pytest.mark.parametrize("variances", [None, 3 * input_variances(50, power=2)])
def test_least_squares_has_its_textbook_errors(variances):
    setting = LINEAR | {"teacher": ni.Teacher("identity", noise_std=0.5), "samples_per_dim": [1, 3]}
    found = predict(variances=variances, ridge=0, **setting)
    assert found.test_error == pytest.approx([math.inf, 0.375]) and found.variance == pytest.approx([math.inf, 0.125])
    assert found.bias == pytest.approx([0, 0], abs=1e-5) and found.noise.tolist() == [0.25, 0.25]


def test_the_three_parts_sum_to_the_error():
    setting = TANH | {"activation": "relu", "teacher": ni.Teacher("relu", noise_std=0.3), "variances": SPREAD}
    found = predict(
        augmentation=ni.Dropout(0.3), copies=4, ridge=3, samples=200, test_copies=[0, 1, 8, math.inf], **setting
    )
    assert found.bias + found.variance + found.noise == pytest.approx(found.test_error)
    assert found.bias[1:] == pytest.approx(found.bias[1]) and (np.diff(found.variance[1:]) < 0).all()


def test_dropout_wins_where_quiet_inputs_tell_as_much():
    setting = {"variances": SPREAD, "copies": math.inf, "samples": math.inf}
    methods = None, ni.GaussianNoise, ni.InputDropout
    errors = np.transpose([tune(method, alignment=[0, 1, 2], **TANH, **setting).test_error for method in methods])
    expected = [[0.392, 0.390, 0.370], [0.317, 0.309, 0.316], [0.286, 0.274, 0.286]]
    assert errors == pytest.approx(np.array(expected), abs=6e-4)
    linear = [tune(method, alignment=0, **LINEAR, **setting).test_error for method in methods]
    assert linear == pytest.approx([0.377, 0.377, 0.347], abs=6e-4)


def test_averaging_triples_the_gain_of_noise():
    setting = {"activation": "sign", "teacher": ni.Teacher(), "samples_per_dim": 2, "features_per_sample": 1}
    best = tune(ni.GaussianNoise, copies=60, test_copies=[0, 8, 60, math.inf], **setting)
    assert best.test_error == pytest.approx([0.277, 0.254, 0.234, 0.229], abs=6e-4)


def test_few_loud_inputs_make_a_prediction_doubtful():
    few = input_variances(200, power=1)
    assert "effective dimension" in why_no_prediction(few, "random")
    for variances, features in [(few, "identity"), (np.ones(3), "random"), (input_variances(200, 1000), "random")]:
        assert why_no_prediction(variances, features) is None
    with pytest.warns(ni.AssumptionWarning, match="effective dimension"):
        assert predict(variances=[SPREAD, few], ridge=0.1, **TANH).doubtful.tolist() == [False, True]
    with pytest.warns(ni.AssumptionWarning, match="effective dimension"):
        assert "doubtful" in tune(None, variances=few, **TANH).note


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"variances": 2 * SPREAD}, "mean 1"),
        ({"variances": [2, 0]}, "variances must be above 0"),
        ({"variances": 1}, "variance of each input"),
        ({"variances": SPREAD, "spectrum": [1, 1]}, "leave spectrum out"),
        ({"variances": [SPREAD] * 2, "alignment": [0, 1, 2]}, "does not broadcast"),
        ({"alignment": math.nan}, "alignment"),
        ({"test_copies": 0.5}, "test_copies"),
        ({"test_copies": 2, "test_std": 1}, "Set one of them to 0"),
        ({"features": "identity"}, "no activation and no features_per_sample"),
        ({"features": "fourier"}, "unknown features"),
        ({"activation": None}, "need activation"),
        ({"augmentation": ni.Sometimes(ni.GaussianNoise(1))}, "Sometimes"),
        ({"augmentation": ni.Chain(ni.GaussianNoise(1), ni.InputDropout(0.1))}, "one augmentation of the inputs"),
        ({"augmentation": ni.Chain(torch.tanh, ni.Dropout(0.1))}, "tanh defines no law"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        predict(**TANH | {"augmentation": ni.GaussianNoise(0.5), "ridge": 0.1} | changes)


def test_copies_needed_and_translate_take_the_new_arguments():
    setting = LINEAR | {"variances": SPREAD, "alignment": 0, "ridge": 1e-3}
    dropout = ni.InputDropout(0.6)
    needed = copies_needed(augmentation=dropout, margin=0.01, **setting)
    *errors, limit = predict(augmentation=dropout, copies=[needed - 1, needed, math.inf], **setting).test_error
    assert errors[0] > 1.01 * limit >= errors[1]
    assert not translate(dropout, **setting).noise.exact
    match = translate(ni.GaussianNoise(0.5), **setting).ridge
    assert match.exact and match.value == pytest.approx(0.251)
    with pytest.raises(ValueError, match="Leave out test_copies"):
        translate(dropout, test_copies=2, **setting)


def test_the_moments_of_a_chain_match_sampled_copies():
    torch.manual_seed(0)
    z, v = torch.randn(400_000, dtype=torch.float64), torch.randn(2, 400_000, dtype=torch.float64)
    copies = torch.sigmoid((z + 0.8 * v) * (torch.rand(v.shape) > 0.3))
    mu = ni.theory.moments("sigmoid", ni.Chain(ni.GaussianNoise(0.8), ni.Dropout(0.3)))
    centred = copies - mu.mu0
    rest = centred - mu.mu1_shared * z - mu.mu1_copy * v
    for samples in (centred[0], rest[0] * z, rest[0] * v[0], rest.prod(0) - mu.mu2_sq, rest[0] ** 2 - sum(mu[3:])):
        assert abs(samples.mean()) < 4 * samples.std() / math.sqrt(len(z))


def test_tuning_a_function_of_the_strength_and_a_chain():
    setting = TANH | {"activation": "sign", "samples": 400}
    best = tune(functools.partial(NoiseDropout, rate=0.2), **setting)
    stds, ridges = np.linspace(0, 2, 21), np.geomspace(1e-3, 10, 30)[:, None]
    grid = predict(augmentation=NoiseDropout(stds, 0.2), ridge=ridges, copies=20, **setting).test_error
    assert grid.min() - 1e-3 < best.test_error <= grid.min()
    chain = tune(ni.Chain(ni.GaussianNoise(best.level), ni.Dropout([0.2, 0.5])), **setting)
    assert chain.test_error[0] == pytest.approx(best.test_error) and chain.level.tolist() == [best.level] * 2
    assert tune(lambda rate: ni.InputDropout(rate), **setting) == tune(ni.InputDropout, **setting)

    instance = NoiseDropout(0.1, 0.2)
    assert tune(instance, level=best.level, **setting).ridge == best.ridge and instance.std == 0.1
    assert why_no_theory_for(NoiseDropout) is why_no_theory_for(None) is None and why_no_theory_for(ni.Chain)


def test_the_best_possible_error_has_its_known_values():
    errors = best_possible(teacher=ni.Teacher("sign"), samples_per_dim=[2, 1e5])
    assert errors[0] == pytest.approx(0.17453, abs=1e-5) and 1e5 * errors[1] == pytest.approx(0.442, abs=1e-3)
    assert best_possible(teacher=ni.Teacher("identity"), samples_per_dim=[0.3, 2]) == pytest.approx([0.7, 0])
    setting = {"teacher": ni.Teacher("identity", noise_std=0.5), "samples_per_dim": 0.8, "variances": SPREAD}
    dropout = ni.InputDropout(0.25 / (0.25 + 0.8))
    attained = predict(features="identity", augmentation=dropout, copies=math.inf, ridge=0, alignment=0, **setting)
    assert best_possible(alignment=0, **setting) == pytest.approx(attained.test_error) == pytest.approx(0.725625)
    ridge = predict(features="identity", ridge=0.25 / 0.8, **setting)  # the posterior mean, for weights of one variance
    assert best_possible(**setting) == pytest.approx(ridge.test_error)


def test_the_best_possible_error_solves_its_equation_under_flips():
    error = best_possible(teacher=SIGN, samples_per_dim=1.5, variances=SPREAD, alignment=2)
    q, rho = math.cos(math.pi * (error - 0.1) / 0.8) ** 2, 200 * signal_shares(SPREAD, 2)
    normal, scale = stats.norm, math.sqrt(q / (1 - q))
    mean, _ = integrate.quad(
        lambda t: normal.pdf(t, 0, scale) * normal.pdf(t) ** 2 / (0.1 + 0.8 * normal.cdf(t)), -9, 9
    )
    information = 2 * 1.5 * 0.8**2 / (1 - q) * mean
    assert np.mean(rho**2 * information / (1 + rho * information)) == pytest.approx(q)
    for teacher in (ni.Teacher("relu"), ni.Teacher(torch.tanh)):
        assert not has_best_possible(teacher)
        with pytest.raises(ValueError, match="known only for"):
            best_possible(teacher=teacher, samples_per_dim=1)
