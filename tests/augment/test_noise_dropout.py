"""Noise and then dropout, as one named method."""

import math
import pickle

import pytest
import torch

import torch_noiseinj as ni
from torch_noiseinj.augment import NoiseDropout, make_augmentation
from torch_noiseinj.augment.family import family_of


def fitted_outputs(fit, augmentation, copies=3):
    torch.manual_seed(0)
    x, model = torch.randn(30, 5), ni.RandomFeatures(5, 8, activation="tanh", seed=0)
    fit(model, x, x[:, 0].sign(), augmentation=augmentation, copies=copies, ridge=0.1, seed=0)
    return model.eval()(x)


@pytest.mark.parametrize("fit", [ni.fit_ridge, ni.fit_logistic])
@pytest.mark.parametrize("std", [0, 0.5])
def test_it_fits_like_the_chain(fit, std):
    named = fitted_outputs(fit, make_augmentation("noise_dropout", std, rate=0.3))
    assert torch.equal(named, fitted_outputs(fit, ni.Chain(ni.GaussianNoise(std), ni.Dropout(0.3))))
    assert not torch.allclose(named, fitted_outputs(fit, ni.GaussianNoise(std)))


def test_infinitely_many_copies_are_refused():
    with pytest.raises(ValueError, match="finite number of copies"):
        fitted_outputs(ni.fit_ridge, NoiseDropout(0.5, 0.2), math.inf)


def test_a_list_of_strengths_makes_a_family():
    level_name, members = family_of(pickle.loads(pickle.dumps(NoiseDropout([0, 0.5], 0.3))))
    assert level_name == "std" and [(each.strength, each.rate) for each in members.values()] == [(0, 0.3), (0.5, 0.3)]
    assert list(family_of(NoiseDropout(0.5, 0.3)).members) == [0.5]
