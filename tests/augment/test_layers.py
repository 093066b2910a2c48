"""Noise and dropout at a network's hidden layers, and leaving that network as it was."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torch_noiseinj as ni
from runs import events, run
from torch_noiseinj.augment import make_augmentation
from torch_noiseinj.features.fingerprint import Fingerprint
from torch_noiseinj.features.hooks import matching_layers

QUICK = {"trials": 2, "learning_curves": False, "verbose": False, "copies": 2}
TUNING = {"std": [0, 0.3], "rate": [0, 0.2], "ridge": [0.01, 1]}
TRAINER = {"steps": 12, "lr": 0.01, "weight_decay": [0]}


def blobs(samples, seed=0, spread=1.0):
    centres = spread * np.random.default_rng(0).normal(size=(3, 10))
    y = np.arange(samples) % 3
    return (centres[y] + np.random.default_rng([1, seed]).normal(size=(samples, 10))).astype("float32"), y


X, Y = blobs(90)


def mlp(width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())


def copies_of(network, augmentation, x=X, copies=40, **settings):
    return ni.augmented_features(ni.FrozenFeatures(network, **settings), x, augmentation=augmentation, copies=copies)


def has_hooks(network):
    return any(layer._forward_hooks for layer in network.modules())


def test_dropout_at_a_layer_reaches_the_later_layers_as_that_of_torch_does():
    network = mlp().requires_grad_(False)
    found = copies_of(network, ni.AtLayer("1", ni.InvertedDropout(0.4)), X[:20], copies=200).flatten(1).mean(1)
    with_dropout = nn.Sequential(*network[:2], nn.Dropout(0.4), *network[2:])
    expected = with_dropout(torch.tensor(X[:20]).expand(200, -1, -1)).flatten(1).mean(1)
    se = math.hypot(found.std(), expected.std()) / math.sqrt(200)
    assert abs(found.mean() - expected.mean()) < 4 * se < abs(found.mean() - network(torch.tensor(X[:20])).mean())


@pytest.mark.parametrize("unit", [1, 1000])
def test_layer_noise_is_relative_to_the_size_of_the_outputs(unit):
    noise = copies_of(nn.Sequential(nn.Identity()), make_augmentation("layer_noise", 0.5, layer="0"), unit * X)
    noise = (noise - torch.tensor(unit * X)) / torch.tensor(unit * X).square().mean(1, keepdim=True).sqrt()
    assert noise.std() == pytest.approx(0.5, rel=4 / math.sqrt(2 * noise.numel()))


@pytest.mark.parametrize(
    "augmentation",
    [
        make_augmentation("layer_noise", 0.5, layer="[13]"),
        ni.AtLayer("1", lambda outputs: outputs * torch.rand(())),  # which draws once for each call
        ni.Chain(ni.GaussianNoise(0.1), ni.AtLayer(1, ni.InvertedDropout(0.3)), ni.FeatureNoise(0.1)),
        ni.Sometimes(ni.AtLayer("1", ni.InvertedDropout(0.3)), p=0.99),
    ],
)
def test_each_sample_has_its_own_draw_whatever_the_batch_size(augmentation):
    same = np.repeat(X[:1], 9, 0)
    small, large = (copies_of(mlp(64), augmentation, same, copies=2, batch_size=size) for size in (2, 128))
    torch.testing.assert_close(small, large, atol=1e-5, rtol=0)
    assert len(large.sum(2).unique()) == 18


def test_sometimes_leaves_the_other_samples_clean():
    rows = copies_of(mlp(), ni.Sometimes(ni.AtLayer("1", ni.GaussianNoise(1)), p=0.3), copies=10)
    is_clean = (rows - copies_of(mlp(), None, copies=1)).abs().amax(2) < 1e-5
    assert is_clean.double().mean() == pytest.approx(0.7, abs=4 * math.sqrt(0.21 / 900))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.ModuleDict({"mlp": nn.Sequential(nn.Tanh())}) for _ in range(2))
        self.gru, self.unused = nn.GRU(2, 4), nn.ReLU()

    def forward(self, x):
        states, last = self.gru(self.blocks[0].mlp(x).view(-1, 5, 2).transpose(0, 1))
        return torch.cat([states.mean(0), last[0]], 1)


def test_only_the_first_tensor_of_a_tuple_is_perturbed():
    small, large = (copies_of(Recurrent(), ni.AtLayer("gru", ni.GaussianNoise(1)), batch_size=n) for n in (9, 128))
    assert (large.std(0)[:, :4] > 0.1).all() and (large.std(0)[:, 4:] < 1e-6).all()
    torch.testing.assert_close(small, large, atol=1e-5, rtol=0)


def test_a_pattern_takes_the_outermost_matches():
    network = Recurrent()
    assert matching_layers(network, "blocks.*") == matching_layers(network, "*.mlp") == [b.mlp for b in network.blocks]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layer": "blocks.0.mpl"}, "matches no layer.*nearest names are blocks.0.mlp"),
        ({"layer": "blocks"}, r"container.*give blocks\.\*"),
        ({"layer": "unused"}, "never calls layer=unused"),
        ({}, "needs the key layer"),
        ({"layer": "0", "features": "random"}, "needs features=network.*not features=random"),
        ({"layer": "0", "features": torch.tanh}, "plain function has no layers"),
        ({"layer": "gru", "copies": math.inf}, "finite number of copies"),
    ],
)
def test_a_layer_that_cannot_be_perturbed_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        ni.compare(X, Y, ["layer_dropout"], **{"features": Recurrent(), **QUICK} | keys)


def test_an_error_in_an_augmentation_names_it_and_its_layer():
    def broken(outputs):
        raise RuntimeError("boom")

    with pytest.raises(ValueError, match=r"augmentation .*broken.* failed at layer=gru.*boom"):
        ni.compare(X, Y, {"mine": ni.AtLayer("gru", broken)}, features=Recurrent(), **QUICK)


@pytest.mark.parametrize("model", [ni.RandomFeatures(10, 5), ni.FrozenFeatures()])
def test_a_model_without_a_network_refuses_a_layer(model):
    augmentation = ni.AtLayer("0", ni.GaussianNoise(1))
    for call in (lambda: model.features(X, augmentation), lambda: ni.fit_ridge(model, X, Y, augmentation=augmentation)):
        with pytest.raises(ValueError, match="acts on a layer of a network"):
            call()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_no_hook_outlives_an_interruption(error):
    def interrupt(outputs):
        raise error

    network = mlp()
    with pytest.raises(error):
        copies_of(network, ni.AtLayer("1", interrupt))
    assert not has_hooks(network)


@pytest.mark.slow
def test_one_run_compares_methods_layers_and_kinds_of_features():
    network, keys = mlp(), {"layer": ["1", "3"], "train_features": [False, True], "trainer": TRAINER, "tuning": TUNING}
    before = copy.deepcopy(network.state_dict())
    result = ni.compare(X, Y, ["layer_noise", "layer_dropout"], features=network, out="out", **keys, **QUICK)
    assert result.table.layer.fillna("").tolist() == 2 * ["", "1", "3", "1", "3"]
    gains = pd.read_csv("out/gains.csv")
    assert set(gains.axis) == {"layer"} and gains.layer.tolist() == 4 * [1, 3]
    assert any("gain_vs_layer" in tag for tags in events("out/tensorboard").values() for tag in tags)
    assert "than frozen ones: by validation" in result.verdict
    assert not has_hooks(network) and all(torch.equal(before[name], now) for name, now in network.state_dict().items())


def test_a_resumed_run_gives_the_same_numbers_and_its_model_averages_over_the_layer():
    method = {"hidden": ni.AtLayer("1", ni.InvertedDropout([0.1, 0.3]))}
    keys = {"features": mlp(), "test_copies": 3, "tuning": TUNING, **QUICK, "methods": method}
    whole = ni.compare(X, Y, **keys)
    ni.compare(X, Y, out="out", **keys | {"trials": 1})
    assert ni.compare(X, Y, out="out", **keys).table.test_error.tolist() == whole.table.test_error.tolist()
    estimator = ni.AugmentedRidgeClassifier(features=mlp(), method=method["hidden"], copies=2, test_copies=3).fit(X, Y)
    np.testing.assert_allclose(estimator.decision_function(X[5:7]), estimator.decision_function(X[:9])[5:7], atol=1e-5)


def test_the_clean_features_are_computed_once():
    seen, network = [], mlp()
    network[0].register_forward_pre_hook(
        lambda _, inputs: seen.append(0 if network[1]._forward_hooks else len(*inputs))
    )
    ni.compare(X, Y, ["layer_dropout"], features=network, layer="1", tuning=TUNING, **QUICK)
    assert len(X) <= sum(seen) < 1.3 * len(X)  # the rest are the few samples on which the network is tried out


def test_the_command_takes_a_layer_as_it_is_typed():
    np.savez("data.npz", x=X, y=Y)
    with pytest.raises(SystemExit, match=r"layer=1\.10 matches no layer"):
        run(
            "data=arrays",
            "data.path=data.npz",
            "features=network",
            "network._target_=torch.nn.Flatten",
            "methods=layer_noise",
            "layer=[1.10,2]",
        )


@pytest.mark.parametrize(("rate", "is_noted"), [(0.25, True), (0, False)])
def test_the_report_names_a_networks_own_dropout(rate, is_noted):
    network = nn.Sequential(*mlp(), nn.Dropout(rate))
    result = ni.compare(X, Y, [], features=network, train_features=True, trainer=TRAINER, **QUICK)
    assert (
        "dropout of its own, at 0.25: where the features train, the plain model includes it" in str(result)
    ) == is_noted


def test_trained_layer_dropout_matches_a_plain_loop_with_dropout_inserted():
    (x, y), (x_test, y_test), seeds, steps = blobs(60), blobs(500, seed=1), 10, 40

    def plain_loop(rate, seed, last_step):
        network, head = mlp(), nn.Linear(16, 3)
        nn.init.zeros_(head.weight), nn.init.zeros_(head.bias)
        model = nn.Sequential(*network[:2], nn.Dropout(rate), *network[2:], head)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        torch.manual_seed(seed)
        for _ in range(last_step):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y)).backward()
            optimizer.step(), schedule.step()
        with torch.no_grad():
            return float(nn.functional.cross_entropy(model.eval()(torch.tensor(x_test)), torch.tensor(y_test)))

    keys = {
        "layer_dropout": {"rate": 0.7},
        "layer": "1",
        "loss": "logistic",
        "metric": "log_loss",
        "train_features": True,
    }
    keys |= QUICK | {"trials": seeds, "trainer": TRAINER | {"steps": steps}, "test": (x_test, y_test)}
    trials = ni.compare(x, y, ["layer_dropout"], features=mlp(), **keys).measurements
    trials = trials[trials.method == "layer_dropout"].pivot(index="trial", columns="quantity", values="value")

    def gap_in_standard_errors(rate):
        gaps = trials.test_log_loss - [plain_loop(rate, seed, int(last)) for seed, last in enumerate(trials.last_step)]
        return abs(gaps.mean()) / gaps.sem()

    assert gap_in_standard_errors(0.7) < 4 < gap_in_standard_errors(0)


class WithSideHead(nn.Sequential):
    def forward(self, x):
        return (super().forward(x), x) if self.training else super().forward(x)


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.seen = mlp(), {}
        self.body.register_forward_hook(lambda layer, inputs, output: self.seen.update(features=output))

    def forward(self, x):
        self.body(x)
        return self.seen["features"]


def wrapped():
    network = nn.Sequential(nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 10)), mlp()).eval()
    forward = network[0].forward
    network[0].forward = lambda batch: forward(batch)
    return network


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (wrapped, "still refers to the original"),
        (Tapped, "still refers to the original"),
        (lambda: WithSideHead(mlp()), "in training mode it returns a tuple"),
    ],
)
def test_a_network_whose_copy_cannot_train_is_refused_before_it_changes(make, reason):
    network = make().train()
    before = copy.deepcopy(network.state_dict())
    with pytest.raises(ValueError, match=reason):
        ni.compare(X, Y, [], features=network, train_features=True, trainer=TRAINER, **QUICK)
    assert all(torch.equal(before[name], now) for name, now in network.state_dict().items())
    assert all(weights.grad is None for weights in network.parameters())


def test_an_augmentation_that_detaches_a_layer_cannot_be_trained_through():
    methods = {"detached": ni.AtLayer("1", lambda outputs: outputs.detach())}
    with pytest.raises(ValueError, match=r"through the method detached.*detached from the gradients"):
        ni.compare(X, Y, methods, features=mlp(), train_features=True, trainer=TRAINER, **QUICK)


def test_sparse_gradients_train_as_dense_ones():
    def loss(is_sparse):
        torch.manual_seed(0)
        ids, network = (
            np.random.default_rng(0).integers(0, 30, (90, 8)) + 9 * Y[:, None],
            nn.EmbeddingBag(50, 8, sparse=is_sparse),
        )
        return ni.compare(
            ids, Y, [], features=network, train_features=True, trainer=TRAINER, **QUICK
        ).table.train_error[0]

    assert loss(True) == pytest.approx(loss(False), rel=1e-4)


@pytest.mark.parametrize(
    ("error", "earlier_calls"),
    [(torch.OutOfMemoryError("full"), 0), (RuntimeError("can't allocate memory"), 0), (RuntimeError("anything"), 1)],
)
def test_a_failing_network_is_not_called_again_with_other_inputs(error, earlier_calls):
    dtypes, images = [], torch.randint(256, (4, 8, 8), dtype=torch.uint8)

    def network(batch):
        dtypes.append(batch.dtype)
        if len(dtypes) > earlier_calls:
            raise error
        return batch.flatten(1) / 255

    model = ni.FrozenFeatures(network)
    with pytest.raises((torch.OutOfMemoryError, ValueError), match=str(error)):
        model.features(images), model.features(images)
    assert dtypes == [torch.uint8] * (earlier_calls + 1)


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ("0a1b2c3d 9.99995 -1.23449", True),
        ("0a1b2c3d 10 -1.23", True),
        ("0a1b2c3d 10 -1.3", False),
        ("0a1b2c3e 10 -1.23451", False),
    ],
)
def test_fingerprints_are_equal_up_to_rounding(other, is_same):
    assert (len({Fingerprint("0a1b2c3d 10.0001 -1.23451"), Fingerprint(other)}) == 1) == is_same


@pytest.mark.parametrize("is_hidden_from_frozen", [True, False])
def test_trained_features_are_saved_only_if_they_are_likely_better(is_hidden_from_frozen):
    x, y = blobs(240, spread=3)
    network = nn.Sequential(nn.Linear(10, 10))
    with torch.no_grad():  # frozen features that either miss most inputs, or are as good as any
        network[0].weight.copy_(torch.eye(10) * (torch.arange(10) < (1 if is_hidden_from_frozen else 10)))
    y = x.sum(1) + np.random.default_rng(2).normal(size=len(x))
    keys = {"train_features": [False, True], "trainer": TRAINER | {"steps": 100, "lr": 0.03}, **QUICK}
    assert ni.compare(x, y, [], features=network, **keys).recommendation["train_features"] == is_hidden_from_frozen
