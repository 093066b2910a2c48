"""Teachers that are made of a user's function."""

import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import torch_noiseinj as ni
from torch_noiseinj.theory import predict, why_no_theory_for_teacher
from torch_noiseinj.theory.labels import share_of_wrong_classes

SETTING = {"activation": "relu", "samples_per_dim": 2, "features_per_sample": 1, "ridge": 0.1, "samples": 300}


def in_a_band(scores):
    return torch.sign(scores) * torch.sign(1.5 - scores)


@pytest.mark.parametrize(
    ("function", "name", "noise", "loss"),
    [
        (torch.nn.ReLU(), "relu", {"noise_std": 0.2}, "squared"),
        (torch.sign, "sign", {"flip_prob": 0.1}, "squared"),
        (torch.sign, "sign", {"flip_prob": 0.1}, "logistic"),
    ],
)
def test_a_function_acts_like_the_built_in_teacher(function, name, noise, loss):
    own, built_in = ni.Teacher(function, **noise), ni.Teacher(name, **noise)
    scores = torch.linspace(-2, 2, 50)
    assert torch.equal(*(teacher(scores, torch.Generator().manual_seed(0)) for teacher in (own, built_in)))
    errors = [predict(teacher=teacher, loss=loss, **SETTING).test_error for teacher in (own, built_in)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-9)


def test_moments_match_closed_forms():
    assert ni.Teacher(torch.exp, noise_std=1).moments == pytest.approx([math.e**2 + 1, math.e**0.5, math.e**0.5])
    normal = stats.norm
    slope, mean = 2 * (normal.pdf(0) - normal.pdf(1.5)), 2 * normal.cdf(1.5) - 2
    assert ni.Teacher(in_a_band, flip_prob=0.1).moments == pytest.approx([1, 0.8 * slope, 0.8 * mean])


@pytest.mark.parametrize(("mean", "covariance", "variance"), [(0.3, 0.5, 0.7), (0, 0.2, 1), (-1, -0.4, 0.2)])
def test_the_share_of_wrong_classes_matches_an_integral(mean, covariance, variance):
    def density_of_errors(score):
        label = 1 if 0 < score < 1.5 else -1
        margin = label * (mean + covariance * score) / math.sqrt(variance - covariance**2)
        return stats.norm.pdf(score) * stats.norm.cdf(-margin)

    expected = 0.1 + 0.8 * integrate.quad(density_of_errors, -9, 9, points=[0, 1.5])[0]
    teacher = ni.Teacher(in_a_band, flip_prob=0.1)
    assert share_of_wrong_classes(teacher, *np.c_[[mean, covariance, variance]]) == pytest.approx(expected)


def test_a_teacher_is_named_hashed_pickled_and_replaced():
    teacher = ni.Teacher(torch.tanh, noise_std=0.1)
    moments = teacher.moments
    loaded = pickle.loads(pickle.dumps(teacher))
    assert {teacher, loaded} == {teacher} and loaded.moments == moments and loaded.name == "tanh"
    assert dataclasses.replace(teacher, noise_std=0) == ni.Teacher(torch.tanh) != ni.Teacher(torch.sin)
    assert not ni.Teacher(torch.nn.PReLU())(torch.ones(3, dtype=torch.float64)).requires_grad


@pytest.mark.parametrize(
    ("function", "noise", "message"),
    [
        (torch.nn.Tanh, {}, "pass an instance"),
        (torch.sum, {}, "must work elementwise"),
        (torch.log, {}, "NaN or infinity"),
        (torch.tanh, {"flip_prob": 0.1}, "set noise_std"),
        (in_a_band, {"noise_std": 0.1}, "set flip_prob"),
    ],
)
def test_bad_functions_are_named(function, noise, message):
    with pytest.raises(ValueError, match=message):
        ni.Teacher(function, **noise)


@pytest.mark.parametrize(
    ("function", "loss", "message"),
    [
        (in_a_band, "logistic", "not the sign of the score"),
        (torch.tanh, "logistic", "real values"),
        (torch.randn_like, "squared", "too irregular"),
        (lambda scores: torch.randn_like(scores).sign(), "squared", "too irregular"),
        (lambda scores: (scores**2 / 4).exp(), "squared", "grows too fast"),
    ],
)
def test_the_theory_says_why_it_refuses_a_teacher(function, loss, message):
    assert message in why_no_theory_for_teacher(ni.Teacher(function), loss)
    with pytest.raises(ValueError, match=message):
        predict(teacher=ni.Teacher(function), loss=loss, **SETTING)
