"""Every sample gets a draw of its own, and a generator controls all of them."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import torch_noiseinj as ni

ONES = torch.ones(200, 4, dtype=torch.float64)
OWN_GENERATOR = np.random.default_rng(0)


class SharedNoise(ni.GaussianNoise):
    def forward(self, values):
        return values + self.std * torch.randn(())


def copy_of(x, augmentation):
    return ni.augmented_features(ni.FrozenFeatures(), x, augmentation=augmentation)[0]


@pytest.mark.parametrize(
    "augmentation",
    [
        lambda b: b + torch.randn(()),
        lambda b: b.add_(random.gauss(0, 1)),
        lambda b: b + np.random.normal(),
        lambda b: b + OWN_GENERATOR.normal(),
        lambda b: b + torch.randn(4) + 1e-3 * torch.randn_like(b),
        lambda b: (b + torch.randn(())).squeeze(),  # which fails on a single sample
        ni.Chain(ni.InputDropout(0), ni.Sometimes(lambda b: b + torch.randn(()), 1)),
        ni.OnFeatures(lambda b: b + torch.randn(())),
        SharedNoise(1.0),
    ],
)
def test_a_draw_for_each_call_becomes_one_for_each_sample(augmentation):
    variance = float(copy_of(ONES, augmentation)[:, 0].var())
    assert abs(variance - 1) < 4 * (2 / len(ONES)) ** 0.5  # standard errors


def test_a_draw_that_rarely_has_an_effect_is_each_samples_own_too():
    flipped = copy_of(ONES.repeat(5, 1), lambda b: -b if torch.rand(()) < 0.02 else b)[:, 0] < 0
    assert abs(int(flipped.sum()) - 20) < 4 * 20**0.5


def test_texts_get_their_own_draws():
    counts = ni.FrozenFeatures(lambda texts: np.array([[len(text)] for text in texts], float))

    def repeated(texts):
        times = random.randint(1, 5)
        return [text * times for text in texts]

    rows = ni.augmented_features(counts, ["a"] * 99 + ["a" * 9], augmentation=repeated)
    assert set(rows[0, :99, 0].tolist()) == {1, 2, 3, 4, 5}


def test_mixing_samples_still_works_with_a_share_for_each_sample():
    def mixup(batch):
        share = torch.rand(()) / 2
        return (1 - share) * batch + share * batch.roll(1, 0)

    shares = 1 - copy_of(torch.eye(64, dtype=torch.float64), mixup).diagonal()
    assert len(shares.unique()) == 64 and 0 < shares.min() < shares.max() <= 0.5


@pytest.mark.parametrize("function", [nn.Dropout(0.5), lambda b: b + b.std(0) * torch.randn_like(b), torch.neg])
def test_a_function_that_draws_for_each_sample_gets_whole_batches(function):
    sizes = []
    copy_of(torch.randn(200, 4), lambda batch: sizes.append(len(batch)) or function(batch))
    assert sizes[-1] == 200 and min(sizes) > 1


@pytest.mark.parametrize(
    "augmentation",
    [
        ni.Chain(ni.GaussianNoise(1), ni.InputDropout(0.5)),
        ni.Sometimes(ni.GaussianNoise(1)),
        ni.Sometimes(ni.Chain(nn.Dropout(0.5), SharedNoise(1.0))),
    ],
)
def test_a_generator_controls_a_composed_augmentation(augmentation):
    state = torch.get_rng_state()
    first, again, other = (augmentation(ONES, generator=torch.Generator().manual_seed(seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other) and torch.equal(torch.get_rng_state(), state)


LAYERS = [
    (ni.GaussianNoise(0.5), 1, 0.25),
    (ni.FeatureNoise(np.full(4, 0.5)), 1, 0.25),
    (ni.Dropout(0.2), 0.8, 0.16),
    (ni.InvertedDropout(0.2), 1, 0.25),
    (ni.Chain(ni.InputDropout(0.2), ni.Sometimes(ni.GaussianNoise(1))), 1, 0.75),
]


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("layer", "mean", "variance"), LAYERS, ids=repr)
def test_the_layers_compile_into_one_graph(layer, mean, variance, backend):
    torch.compiler.reset()
    torch.manual_seed(0)
    compiled = torch.compile(nn.Sequential(layer).train(), fullgraph=True, backend=backend)
    for rows in (1000, 1500):  # the second size makes the shapes symbolic
        x = torch.ones(rows, 4, requires_grad=True)
        found = compiled(x)
        found.sum().backward()
        assert abs(found.mean() - mean) < 4 * (variance / x.numel()) ** 0.5
        assert found.detach().var() == pytest.approx(variance, rel=0.15)
        assert abs(x.grad.mean() - mean) < 4 * (variance / x.numel()) ** 0.5
    assert torch.equal(compiled.eval()(x), x)


@pytest.mark.parametrize("augmentation", [ni.Dropout(0.3), ni.Chain(ni.Shift(1), ni.Flip(), ni.GaussianNoise(1))])
def test_a_model_compiles_with_its_augmentation(augmentation):
    torch.compiler.reset()
    model, images = ni.RandomFeatures(16, 8, seed=0), torch.rand(5, 1, 4, 4)
    features = torch.compile(lambda x: model.features(x, augmentation), fullgraph=True, backend="eager")
    found, expected = (
        (torch.manual_seed(0), each(images))[1] for each in (features, lambda x: model.features(x, augmentation))
    )
    assert torch.equal(found, expected) and not torch.equal(found, model.features(images))


@pytest.mark.parametrize("layer", [ni.FeatureNoise(0.5), ni.Dropout(0.5), ni.OnFeatures(nn.Dropout(0.5))], ids=repr)
def test_a_compiled_layer_keeps_its_stage(layer):
    torch.compiler.reset()
    model, compiled = ni.RandomFeatures(4, 9, seed=0), torch.compile(layer, fullgraph=True, backend="eager")
    assert not torch.equal(compiled(ONES), ONES)
    found, expected = (ni.augmented_features(model, ONES, augmentation=each) for each in (compiled, layer))
    assert torch.equal(found, expected)
