import copy
import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, RandomSampler, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import torch_noiseinj as ni

pytestmark = pytest.mark.filterwarnings("error::torch_noiseinj.AssumptionWarning")

INPUTS, WIDTH = 8, 24
SETTINGS = {"lr": 0.05, "batch_size": 8, "steps": 20}


def samples(count, labels="values", seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(2, count, INPUTS, dtype=torch.float64, generator=generator)
    scores = x[:, :3] + 0.5 * noise[:, :3]
    return x, {
        "values": scores[:, 0] + 1,
        "vectors": scores * torch.tensor([0.5, 1, 2]) + 1,
        "signs": scores[:, 0].sign(),
        "classes": 2 * torch.eye(3, dtype=torch.float64)[scores.argmax(1)] - 1,
    }[labels]


def random_features():
    return ni.RandomFeatures(INPUTS, WIDTH, seed=0)


def frozen_network():
    torch.manual_seed(0)
    return ni.FrozenFeatures(torch.nn.Sequential(torch.nn.Linear(INPUTS, WIDTH), torch.nn.Tanh()).double())


def stretch(x):
    return x * (1 + torch.rand_like(x))


def run_loop(model, x, y, *, lr, batch_size, steps, augmentation=None, copies=math.inf, ridge=0.0, momentum=0.0, **how):
    """Train in plain PyTorch. Return the weights and the bias after each step, as (steps, features + 1, outputs)."""
    model = copy.deepcopy(model)
    model.set_readout(torch.zeros(WIDTH, *y.shape[1:]))
    model.readout_bias = torch.nn.Parameter(y.new_zeros(y.shape[1:]), requires_grad=how.get("intercept", False))
    if copies < math.inf:
        x, y = ni.augmented_features(model, x, augmentation=augmentation, copies=copies).flatten(0, 1), [y] * copies
        y = torch.cat(y)
    sampler = RandomSampler(x, True, steps * batch_size) if how.get("replacement") else RandomSampler(x)
    loader = DataLoader(TensorDataset(x, y), batch_size, sampler=sampler, drop_last=how.get("drop_last", False))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum, weight_decay=ridge)
    path = []
    for inputs, targets in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        if copies < math.inf:
            outputs = inputs @ model.readout + model.readout_bias
        else:
            outputs = model(stretch(inputs)) if augmentation is stretch else model(inputs, augmentation)
        optimizer.zero_grad()
        ((outputs - targets).square().sum() / (2 * len(inputs))).backward()
        optimizer.step()
        path.append(torch.cat([model.readout, model.readout_bias[None]]).detach().view(WIDTH + 1, -1))
    return torch.stack(path)


def with_ones(features):
    return torch.nn.functional.pad(features, (0, 1), value=1)


def train_errors(model, x, y, path, augmentation=None, copies=math.inf, **_):
    """Return the training error at each step. Fresh copies are drawn for each call, so their error averages out."""
    if copies < math.inf:
        rows = ni.augmented_features(model, x, augmentation=augmentation, copies=copies)
    else:
        rows = model.features(x.repeat(1 if augmentation is None else 50, 1), augmentation).view(-1, len(x), WIDTH)
    residuals = with_ones(rows) @ path[:, None] - y.view(len(y), -1)
    return residuals.square().sum(-1).mean((1, 2)) / 2


def measured_errors(model, x, y, test, loops, **settings):
    """Return the training errors and the test errors of that many loops, each as (loops, steps)."""
    torch.manual_seed(0)
    paths = torch.stack([run_loop(model, x, y, **settings) for _ in range(loops)])
    outputs = with_ones(model.features(test[0])) @ paths
    if not (y.abs() == 1).all():
        test_errors = (outputs - test[1].view(len(test[1]), -1)).square().mean(-1)
    elif y.ndim == 1:
        test_errors = outputs[..., 0].sign() != test[1]
    else:
        test_errors = outputs.argmax(-1) != test[1].argmax(-1)
    training = torch.stack([train_errors(model, x, y, path, **settings) for path in paths])
    return training.numpy(), test_errors.double().mean(-1).numpy()


def standard_errors_off(predicted, measured, steps):
    """Return how far the means of ``predicted`` and ``measured``, which have a row for each seed, are apart."""
    predicted, measured = (np.atleast_2d(errors)[:, np.array(steps) - 1] for errors in (predicted, measured))
    variance = sum(errors.var(0, ddof=1) / len(errors) for errors in (predicted, measured) if len(errors) > 1)
    return abs(predicted.mean(0) - measured.mean(0)) / np.sqrt(variance)


@pytest.mark.parametrize("labels", ["values", "vectors", "signs", "classes"])
@pytest.mark.parametrize(
    ("make_model", "settings"),
    [
        (random_features, {}),
        (random_features, {"momentum": 0.9, "ridge": 0.1, "intercept": True}),
        (random_features, {"augmentation": ni.GaussianNoise(0.5), "copies": 3, "ridge": 0.01}),
        (frozen_network, {"augmentation": stretch, "copies": 2, "momentum": 0.5, "intercept": True}),
    ],
)
def test_full_batch_descent_is_predicted_exactly(make_model, settings, labels):
    model, (x, y), test = make_model(), samples(15, labels), samples(50, labels, seed=1)
    settings = settings | {"lr": 0.2, "batch_size": 100, "steps": 25}
    curve = ni.predict_sgd(model, x, y, test=test, **settings)
    (train_error,), (test_error,) = measured_errors(model, x, y, test, 1, **settings)
    assert curve.steps.tolist() == list(range(1, 26))
    assert curve.train_error == pytest.approx(train_error, rel=1e-9)
    assert curve.test_error == pytest.approx(test_error, rel=1e-9, abs=1e-12)


# The last number says of how many seeds the prediction is the mean. It depends on them if it has to sample its moments.
LOOPS = [
    (random_features, "values", {"momentum": 0.5, "ridge": 0.05}, 1),
    (random_features, "signs", {"augmentation": ni.GaussianNoise(0.5), "ridge": 0.01}, 1),
    (random_features, "vectors", {"augmentation": ni.Dropout(0.3), "intercept": True, "ridge": 0.1}, 1),
    (random_features, "classes", {"augmentation": ni.InvertedDropout(0.2), "copies": 2, "drop_last": True}, 1),
    (random_features, "values", {"replacement": True}, 1),
    (random_features, "values", {"augmentation": ni.InputDropout(0.3), "batch_size": 44}, 6),
    (random_features, "values", {"augmentation": stretch}, 6),
    (frozen_network, "values", {"augmentation": ni.FeatureNoise(0.3), "intercept": True}, 1),
]


@pytest.mark.parametrize(("make_model", "labels", "settings", "seeds"), LOOPS)
@pytest.mark.quick_cases(2)
def test_the_curves_are_the_means_of_loops(make_model, labels, settings, seeds):
    model, (x, y), test = make_model(), samples(44, labels), samples(300, labels, seed=1)
    settings = SETTINGS | settings
    curves = [ni.predict_sgd(model, x, y, test=test, seed=seed, **settings) for seed in range(seeds)]
    training, testing = measured_errors(model, x, y, test, 30, **settings)
    # One of the 48 comparisons exceeds 3.5 standard errors by chance about once in 15 times.
    assert standard_errors_off([curve.train_error for curve in curves], training, [4, 12, 20]).max() < 3.5
    assert standard_errors_off([curve.test_error for curve in curves], testing, [4, 12, 20]).max() < 3.5


@pytest.mark.parametrize("replacement", [False, True])
def test_the_mean_of_thousands_of_loops_is_met_to_half_a_percent(replacement):
    """So many loops, which run side by side here, resolve the error of the approximation for shuffled epochs."""
    model, (x, y), loops = random_features(), samples(40), 5000
    curve = ni.predict_sgd(model, x, y, replacement=replacement, **SETTINGS)
    torch.manual_seed(0)
    features, weights, errors = model.features(x), x.new_zeros(loops, WIDTH), []
    for _ in range(4):
        order = torch.randint(40, (loops, 40)) if replacement else torch.rand(loops, 40).argsort(1)
        for batch in order.split(8, dim=1):
            residuals = torch.einsum("lbf,lf->lb", features[batch], weights) - y[batch]
            weights -= 0.05 * torch.einsum("lbf,lb->lf", features[batch], residuals) / 8
            errors.append(float((weights @ features.T - y).square().mean() / 2))
    assert curve.train_error == pytest.approx(errors, rel=0.005)


def test_shuffled_epochs_are_told_from_batches_with_replacement():
    model, (x, y), test = random_features(), samples(40), samples(100, seed=1)
    settings = SETTINGS | {"momentum": 0.8, "lr": 0.02, "steps": 30}
    training, _ = measured_errors(model, x, y, test, 30, **settings)
    shuffled, replaced = (ni.predict_sgd(model, x, y, replacement=flag, **settings) for flag in (False, True))
    assert standard_errors_off(shuffled.train_error, training, [30]) < 3
    assert standard_errors_off(replaced.train_error, training, [30]) > 10


def test_weight_decay_is_the_ridge_of_the_closed_form():
    model, (x, y) = random_features(), samples(30, "vectors")
    fit = {"augmentation": ni.GaussianNoise(0.5), "copies": 4, "ridge": 0.1, "seed": 3}
    curve = ni.predict_sgd(model, x, y, lr=0.2, batch_size=120, steps=1234, **fit)
    assert curve.train_error[-1] == pytest.approx(ni.fit_ridge(model, x, y, **fit).train_error, rel=1e-9)
    assert curve.test_error is None
    assert (curve.steps[0], curve.steps[-1]) == (1, 1234)
    assert (np.diff(curve.steps) > 0).all() and len(curve.steps) == len(curve.train_error) < 550


def test_mseloss_needs_the_conversion_that_the_manual_gives():
    model, (x, y) = ni.RandomFeatures(INPUTS, WIDTH, seed=0, out_features=3), samples(30, "vectors")
    curve = ni.predict_sgd(model, x, y, lr=0.1 * 2 / 3, ridge=0.05 * 3 / 2, momentum=0.5, batch_size=30, steps=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.05, momentum=0.5)
    for _ in range(10):
        optimizer.zero_grad()
        torch.nn.MSELoss()(model(x), y).backward()
        optimizer.step()
    assert torch.nn.MSELoss()(model(x), y).item() == pytest.approx(curve.train_error[-1] * 2 / 3, rel=1e-9)


@pytest.mark.parametrize(
    ("settings", "margin"), [({"batch_size": 40, "momentum": 0.5, "ridge": 0.1}, 1.02), ({"batch_size": 2}, 2)]
)
def test_divergence_names_the_largest_stable_rate(settings, margin):
    model, (x, y) = random_features(), samples(40)
    with pytest.raises(ni.NumericalError, match="largest stable learning rate") as error:
        ni.predict_sgd(model, x, y, lr=1e6, steps=5, **settings)
    largest = float(re.search(r"about (\S+)", str(error.value))[1])
    torch.manual_seed(0)
    assert run_loop(model, x, y, lr=largest * margin, steps=200, **settings)[-1].norm() > 1e3
    assert run_loop(model, x, y, lr=largest / margin, steps=200, **settings)[-1].norm() < 10


def test_a_rate_near_divergence_is_pointed_out():
    with pytest.warns(ni.AssumptionWarning, match="near the largest stable"):
        ni.predict_sgd(random_features(), *samples(40), lr=0.15, batch_size=2, steps=5)


def test_the_model_and_the_generator_are_left_alone_and_a_trained_model_is_pointed_out():
    model, (x, y) = random_features().eval(), samples(20, "vectors")
    state = torch.get_rng_state()
    from_zero = ni.predict_sgd(model, x, y, augmentation=stretch, **SETTINGS)
    assert model.readout.shape == (WIDTH,) and not model.readout.any() and not model.training
    assert torch.equal(state, torch.get_rng_state())
    ni.fit_ridge(model, x, y, intercept=True)
    readout = model.readout.clone()
    with pytest.warns(ni.AssumptionWarning, match="readout is not zero"):
        curve = ni.predict_sgd(model, x, y, augmentation=stretch, **SETTINGS)
    assert torch.equal(model.readout, readout)
    assert np.array_equal(curve.train_error, from_zero.train_error)


def test_a_bias_that_is_a_parameter_trains():
    model, (x, y) = random_features(), samples(20)
    without, expected = (ni.predict_sgd(model, x, y, intercept=flag, **SETTINGS).train_error for flag in (False, True))
    model.readout_bias = torch.nn.Parameter(y.new_zeros(()))
    assert ni.predict_sgd(model, x, y, **SETTINGS).train_error[-1] == expected[-1] != without[-1]


def test_the_task_can_be_given():
    model, (x, y) = random_features(), samples(20, "classes")
    settings = SETTINGS | {"batch_size": 20}
    assert ni.predict_sgd(model, x, y, **settings).task == "classification"
    curve = ni.predict_sgd(model, x, y, test=(x, y), task="regression", **settings)
    assert curve.test_error == pytest.approx(curve.train_error * 2 / 3)
    one_hot = (y + 1) / 2
    curve = ni.predict_sgd(model, x, one_hot, test=(x, one_hot), task="classification", **settings)
    outputs = model.features(x) @ run_loop(model, x, one_hot, **settings)[-1, :-1]
    assert curve.test_error[-1] == pytest.approx(float((outputs.argmax(1) != y.argmax(1)).double().mean()))


def test_arrays_and_float32_models_give_the_same_curve():
    x, y = samples(20)
    expected = ni.predict_sgd(random_features(), x, y, test=(x, y), **SETTINGS)
    curve = ni.predict_sgd(random_features().float(), x.numpy(), y.tolist(), test=[x.float(), y[:, None]], **SETTINGS)
    assert curve.test_error == pytest.approx(expected.test_error, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0}, "lr must be above 0"),
        ({"momentum": 1}, "momentum must be"),
        ({"ridge": -1}, "ridge must be"),
        ({"steps": 0}, "steps must be"),
        ({"batch_size": 0.5}, "batch_size must be"),
        ({"copies": 0}, "copies must be"),
        ({"batch_size": 50, "drop_last": True}, "leaves no batch"),
        ({"replacement": True, "drop_last": True}, "drop_last is for epochs"),
        ({"task": "ranking"}, "unknown task"),
        ({"task": "classification"}, "needs targets of -1 and 1"),
        ({"test": torch.zeros(2, INPUTS)}, "test must be a pair"),
        ({"test": (torch.zeros(2, 3), torch.zeros(2))}, "in test, x must have shape"),
        ({"test": samples(5, "vectors")}, "3 outputs"),
        ({"model": torch.nn.Linear(INPUTS, 1)}, "model must be"),
        ({"x": torch.zeros(20, INPUTS)}, "all features are zero"),
        ({"model": ni.FrozenFeatures(), "x": scipy.sparse.eye(20)}, "needs dense inputs"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    x, y = samples(20)
    with pytest.raises(ValueError, match=message):
        ni.predict_sgd(**{"model": random_features(), "x": x, "y": y} | SETTINGS | change)


def test_a_size_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("torch_noiseinj._util.checks.MOST_DRAWN_COPIES", 10**12)
    with pytest.raises(MemoryError, match="fixed copies"):
        ni.predict_sgd(random_features(), *samples(20), augmentation=stretch, copies=10**12, **SETTINGS)


def logged(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_log_writes_the_curves_that_there_are():
    x, y = samples(20)
    curve = ni.predict_sgd(random_features(), x, y, test=(x, y), **SETTINGS)
    with SummaryWriter("both") as writer:
        curve.log(writer)
        assert logged("both") == {
            "train_error/predicted": pytest.approx(dict(enumerate(curve.train_error, 1))),
            "test_error/predicted": pytest.approx(dict(enumerate(curve.test_error, 1))),
        }
    with SummaryWriter("one") as writer:
        ni.predict_sgd(random_features(), x, y, **SETTINGS).log(writer, train_tag="loss")
    assert list(logged("one")) == ["loss"]
    with pytest.raises(ValueError, match="needs a SummaryWriter"):
        curve.log("runs")


def test_the_manuals_loop_follows_its_prediction():
    page = (Path(__file__).parents[2] / "docs/how-to/own-loop.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    measured, predicted = logged("runs/loop"), logged("runs/predicted")
    assert measured.keys() == predicted.keys() == {"train_error", "test_error"}
    for tag, values in measured.items():
        assert max(values) == max(predicted[tag])
        ratio = sum(values.values()) / sum(predicted[tag][step] for step in values)
        assert ratio == pytest.approx(1, abs=0.05)
