import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import Ridge
from torch import nn

import torch_noiseinj as ni
from oracles import distance, least_squares, problem
from torch_noiseinj.estimator import AugmentedRidgeClassifier, AugmentedRidgeRegressor

X, Y = problem(40, 6)
IMAGES = torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(), nn.AvgPool2d(3), nn.Flatten()
    network = nn.Sequential(*layers)
    network(IMAGES)  # so that the batch norm has statistics of its own
    network[2].eval()
    return network


def jitter(images):
    return images.mul_(1 + 0.3 * torch.randn(len(images), 1, 1, 1))


def copies_of(x, augmentation, copies=200, seed=0):
    rows = ni.augmented_features(ni.FrozenFeatures(), x, augmentation=augmentation, copies=copies, seed=seed)
    return rows.view(copies, *x.shape)


def test_a_fit_on_a_network_is_least_squares_on_the_copies_and_leaves_it_as_it_was():
    network, seen = convolutional(), []
    before, modes = copy.deepcopy(network), [each.training for each in network.modules()]
    probe, state = ni.FrozenFeatures(network, batch_size=16), torch.get_rng_state()

    def recorded(images):
        seen.append(jitter(images).clone())
        return images

    ni.fit_ridge(probe, IMAGES, Y + 5, augmentation=recorded, copies=3, ridge=1e-2, intercept=True)
    outputs = probe.eval().train()(IMAGES).detach()
    assert torch.equal(torch.get_rng_state(), state)
    assert [each.training for each in network.modules()] == modes
    assert all(torch.equal(value, before.state_dict()[key]) for key, value in network.state_dict().items())
    assert all(each.requires_grad and each.grad is None for each in network.parameters())
    with torch.no_grad():
        peer = Ridge(120 * 1e-2).fit(before.eval()(torch.cat(seen[-3:])).double(), np.tile(Y + 5, 3))
        assert distance(outputs - 5, peer.predict(before(IMAGES).double()) - 5) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_network_runs_in_its_own_dtype_in_batches(dtype):
    network, batches = nn.Linear(6, 4).to(dtype), []
    network.register_forward_pre_hook(lambda _, x: batches.append((len(x[0]), x[0].dtype, torch.is_grad_enabled())))
    ni.fit_ridge(ni.FrozenFeatures(network, batch_size=9), X.numpy(), Y)
    assert max(batches)[0] == 9 and {each[1:] for each in batches} == {(dtype, False)}


def test_a_network_takes_tokens_and_texts_and_their_augmentations():
    tokens, bag = torch.randint(1, 9, (40, 5), generator=torch.Generator().manual_seed(0)), nn.EmbeddingBag(9, 4)
    rows = ni.augmented_features(ni.FrozenFeatures(bag), tokens, augmentation=lambda ids: 0 * ids)
    np.testing.assert_allclose(rows[0], bag.weight[:1].detach().expand(40, 4), rtol=1e-6)
    counts = ni.FrozenFeatures(lambda texts: np.array([[len(each), each.count("é")] for each in texts], float))
    doubled = ni.Sometimes(lambda texts: [2 * each for each in texts], 1)
    assert ni.augmented_features(counts, ["été", "", "a🙂"], augmentation=doubled).tolist() == [
        [[6, 4], [0, 0], [4, 0]]
    ]
    for model, x, message in [(ni.FrozenFeatures(bag), tokens, "made fractions"), (counts, ["a"], "needs numbers")]:
        with pytest.raises(ValueError, match=message):
            ni.augmented_features(model, x, augmentation=ni.GaussianNoise(1))


@pytest.mark.parametrize(
    "augmentation",
    [
        nn.Dropout(0.3).eval(),
        lambda x: x + torch.randn_like(x),
        lambda x: x.numpy() + np.random.normal(size=x.shape) + random.random(),
        ni.OnFeatures(nn.Dropout(0.3)),
        ni.Sometimes(ni.GaussianNoise(1), 0.5),
        ni.Chain(ni.InputDropout(0.2), ni.Dropout(0.2), ni.FeatureNoise(1)),
    ],
)
@pytest.mark.parametrize(
    "model", [ni.FrozenFeatures(), ni.RandomFeatures(6, 9, "sign", seed=0)], ids=["linear", "sign"]
)
def test_any_augmentation_follows_the_seed_and_leaves_the_generators_alone(augmentation, model):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first, again, other = (
        ni.augmented_features(model, X, augmentation=augmentation, copies=3, seed=seed) for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other) and not torch.equal(first[0], first[1])
    assert states() == before
    ni.fit_ridge(model, X, Y, augmentation=augmentation, copies=3, seed=1)
    assert distance(model.readout, least_squares(first, Y, 1e-3)[0]) < 1e-9


def test_sometimes_takes_or_leaves_a_whole_chain_across_stages():
    chain = ni.Sometimes(ni.Chain(lambda x: x + 1, ni.OnFeatures(lambda features: 10 * features)), 0.3)
    model, x = ni.FrozenFeatures(torch.square), torch.ones(1000, 2)
    torch.manual_seed(0)
    for rows in (ni.augmented_features(model, x, augmentation=chain)[0], model.features(x, chain)):
        assert rows.unique(dim=0).tolist() == [[1, 1], [40, 40]]
        assert float((rows > 1).double().mean()) == pytest.approx(0.3, abs=3 * math.sqrt(0.21 / 1000))
    assert torch.equal(model.eval().features(x, chain), x.double())


@pytest.mark.parametrize("kind", [ni.GaussianNoise, ni.FeatureNoise])
def test_each_column_can_have_its_own_noise(kind):
    std = np.array([0, 0.1, 3])
    found = copies_of(torch.zeros(50, 3), kind(std)).std((0, 1))
    np.testing.assert_allclose(found, std, rtol=3 / math.sqrt(2 * 200 * 50))


@pytest.mark.parametrize("layout", ["hw", "chw", "hwc"])
def test_shifts_and_flips_are_those_of_numpy(layout):
    image = np.random.default_rng(0).random((3, 6, 7))
    shaped = {"hw": lambda a: a[0], "chw": lambda a: a, "hwc": lambda a: a.transpose(1, 2, 0)}[layout]
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1)], "edge")
    shifts = [padded[:, i : i + 6, j : j + 7] for i in range(3) for j in range(3)]
    batch = torch.tensor(np.stack([shaped(image)] * 200))
    for augmentation, expected in [(ni.Shift(1), shifts), (ni.Flip(), [image, image[..., ::-1]])]:
        found = copies_of(batch, augmentation, 1)[0].numpy()
        assert {each.tobytes() for each in found} == {shaped(each).tobytes() for each in expected}


STD = torch.linspace(0, 1, 6, dtype=torch.float64)


@pytest.mark.parametrize(
    ("augmentation", "mean", "variance"),
    [
        (ni.InputDropout(0.2), X, X**2 / 4),
        (ni.InvertedDropout(0.2), X, X**2 / 4),
        (ni.Dropout(0.2), 0.8 * X, 0.16 * X**2),
        (ni.GaussianNoise(0.5), X, 0.25 + 0 * X),
        (ni.FeatureNoise(0.5), X, 0.25 + 0 * X),
        (ni.GaussianNoise(STD), X, 0 * X + STD**2),
        (ni.FeatureNoise(STD), X, 0 * X + STD**2),
    ],
    ids=lambda each: getattr(each, "method", ""),
)
def test_the_exact_limit_of_a_linear_model_is_a_ridge_for_each_column(augmentation, mean, variance):
    models = [ni.FrozenFeatures(), ni.RandomFeatures(matrix=np.eye(6), activation="identity")]
    if augmentation.stage != "input":
        models.append(ni.FrozenFeatures(nn.Identity()))
    expected = torch.linalg.solve(mean.T @ mean / 40 + (variance.mean(0) + 1e-3).diag(), mean.T @ Y / 40)
    for model in models:
        ni.fit_ridge(model, X, Y, augmentation=augmentation, copies=math.inf)
        assert distance(model.readout, expected) < 1e-9


@pytest.mark.parametrize(
    ("activation", "augmentation"),
    [
        ("identity", ni.InputDropout(0.3)),
        ("relu", ni.GaussianNoise(STD)),
        ("gelu", ni.GaussianNoise(1)),
        ("silu", ni.FeatureNoise(1)),
    ],
)
def test_the_exact_limit_is_that_of_many_copies(activation, augmentation):
    def readout(copies, seed=0):
        model = ni.RandomFeatures(6, 4, activation, seed=0)
        ni.fit_ridge(model, X, Y, augmentation=augmentation, copies=copies, seed=seed)
        return model.readout.detach()

    sampled = torch.stack([readout(150, seed) for seed in range(16)])
    assert ((readout(math.inf) - sampled.mean(0)).abs() < 4.5 * sampled.std(0) / 4).all()


def test_feature_noise_at_infinite_copies_is_a_ridge_in_the_theory():
    setting = {"activation": "gelu", "teacher": ni.Teacher(), "samples_per_dim": 2, "features_per_sample": 1}
    noisy = ni.theory.predict(augmentation=ni.FeatureNoise(0.5), copies=math.inf, ridge=0.1, **setting)
    assert noisy.test_error == pytest.approx(ni.theory.predict(ridge=0.35, **setting).test_error)
    match = ni.theory.translate(ni.FeatureNoise(0.5), ridge=0.1, **setting)
    assert (match.ridge.value, match.ridge.exact, match.noise.exact) == (pytest.approx(0.35), True, False)


@pytest.mark.parametrize("make", [ni.FrozenFeatures, lambda: ni.RandomFeatures(6, 5, seed=0)], ids=["frozen", "random"])
def test_an_intercept_is_fitted_saved_and_dropped_again(make):
    model, by_sgd, loaded, y = make(), make(), make(), torch.stack([Y + 7, -Y], 1)
    settings = {"augmentation": ni.GaussianNoise(0.3), "copies": 2, "ridge": 0.1, "intercept": True}
    ni.fit_ridge(model, X, y, **settings)
    rows = ni.augmented_features(model, X, augmentation=settings["augmentation"], copies=2)
    peer = Ridge(80 * 0.1).fit(rows.flatten(0, 1), np.tile(y, (2, 1)))
    assert distance(model(X), peer.predict(model.features(X))) < 1e-10
    ni.fit_sgd(by_sgd, X, y, steps=1000, **settings)
    assert (by_sgd(X) - model(X)).abs().max() < 0.02
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded(X), model(X)) and torch.equal(pickle.loads(pickle.dumps(model))(X), model(X))
    ni.fit_ridge(model, X, y)
    assert model.readout_bias is None


def test_a_forward_that_would_lose_the_intercept_is_refused():
    class Own(ni.RandomFeatures):
        def forward(self, x):
            return self.features(x) @ self.readout

    with pytest.raises(ValueError, match=r"readout \+ readout_bias"):
        ni.fit_ridge(Own(6, 5), X, Y, intercept=True)


@pytest.mark.parametrize(
    ("network", "augmentation", "message"),
    [
        (None, lambda x: x[1:], r"<lambda> must keep the shape of a batch, but it turned \(40, 1, 8, 8\) into \(39,"),
        (None, lambda x: x / 0, "<lambda> returned NaN"),
        (None, ni.Chain(ni.Flip(), ni.OnFeatures(torch.t)), "t must keep the shape"),
        (None, nn.Dropout, "is a class"),
        (None, "noise", "augmentation must be"),
        (None, ni.GaussianNoise(np.ones(5)), "one for each column"),
        (nn.Conv2d(1, 2, 3), None, r"Conv2d must return features of shape \(8, k\).*\(8, 2, 6, 6\)"),
        (lambda x: {"out": x}, None, "returned a dict"),
        (nn.Linear(5, 2), None, r"Linear failed on a batch of shape \(8, 1, 8, 8\)"),
        (lambda x: x.flatten(1) / 0, None, "returned NaN"),
        (lambda x: nn.Dropout()(x.flatten(1)), None, "is random"),
        (lambda x: x.flatten(1) - x.mean(), None, "other samples of a batch"),
    ],
)
def test_a_network_or_an_augmentation_that_misbehaves_is_named(network, augmentation, message):
    with pytest.raises(ValueError, match=message):
        ni.fit_ridge(ni.FrozenFeatures(network), IMAGES, Y, augmentation=augmentation)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ni.fit_ridge(nn.Linear(6, 2), X, Y), r"FrozenFeatures\(network\)"),
        (lambda: ni.FrozenFeatures()(X), "no readout yet"),
        (lambda: copies_of(X, ni.Shift()), "Shift needs images"),
        (lambda: ni.Shift(0.5), "whole number"),
        (lambda: ni.Sometimes(ni.Flip(), 2), "from 0 to 1"),
        (lambda: ni.Chain(ni.FeatureNoise(1), ni.Flip()), "in the order"),
        (
            lambda: ni.fit_ridge(ni.FrozenFeatures(), X, Y, augmentation=nn.Dropout(), copies=math.inf),
            "Dropout defines no law",
        ),
        (
            lambda: ni.fit_ridge(ni.FrozenFeatures(torch.sin), X, Y, augmentation=ni.GaussianNoise(1), copies=math.inf),
            "on the inputs",
        ),
    ],
)
def test_what_cannot_work_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_estimator_takes_a_network_and_an_augmentation_with_a_list():
    network, method = convolutional(), ni.Chain(jitter, ni.Sometimes(ni.GaussianNoise([0.01, 5]), 0.9))
    y = IMAGES.mean((1, 2, 3)).numpy()
    fitted = clone(AugmentedRidgeRegressor(features=network, method=method, copies=3, random_state=0)).fit(IMAGES, y)
    assert fitted.cv_errors_.shape == (2, 1) and fitted.level_ == [0.01, 5][fitted.cv_errors_.argmin()]
    probe, chosen = ni.FrozenFeatures(network), ni.Chain(jitter, ni.Sometimes(ni.GaussianNoise(fitted.level_), 0.9))
    ni.fit_ridge(probe, IMAGES, y, augmentation=chosen, copies=3, seed=fitted.seed_, intercept=True)
    assert distance(fitted.predict(IMAGES), probe(IMAGES)) < 1e-6


@pytest.mark.parametrize("features", ["random", "identity"])
def test_an_estimator_shifts_images(features):
    labels = np.where(np.arange(40) % 2, "light", "dark")
    images = IMAGES[:, 0].numpy() + (labels == "light")[:, None, None]
    model = AugmentedRidgeClassifier(30, features=features, method="shift", level=[0, 1], random_state=0)
    assert model.fit(images[:30], labels[:30]).score(images[30:], labels[30:]) == 1
