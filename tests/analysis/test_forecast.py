"""Learning curves, the forecast beyond them, and what a method is worth in labels."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from runs import events, run, source_of
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.analysis.forecast import exponent_of
from torch_noiseinj.diagnostics.learning_curves import order_of_samples
from torch_noiseinj.samples.partitions import Units

QUICK = {"features": "identity", "baselines": False, "verbose": False, "trials": 5}
X, Y = load_digits(return_X_y=True)


def curve(result, method="none"):
    curves = result.tables["learning_curves"].query("axis == 'samples'")
    return curves[(curves.quantity == curves.quantity.iloc[0]) & curves.curve.str.startswith(method)]


def gaussian_classes(samples, seed=0, inputs=60):
    rng = np.random.default_rng(seed)
    y = np.arange(samples) % 2
    return rng.normal(size=(samples, inputs)) + 0.35 * y[:, None], y


@pytest.mark.parametrize("keys", [{}, {"loss": "logistic"}, {"metric": "auc"}, {"data": {"task": "regression"}}])
@pytest.mark.quick_cases(2)
def test_a_curve_ends_at_the_tables_score(keys):
    result = ni.compare(X[:200], Y[:200], ["noise"], noise={"std": 0.5}, copies=2, **QUICK | keys)
    for row in result.table.itertuples():
        last = curve(result, row.method).iloc[-1]
        assert (last.x, last.measured) == (150, pytest.approx(getattr(row, f"test_{keys.get('metric', 'error')}")))


def test_a_smaller_size_is_a_fit_on_distinct_rows():
    x, _ = gaussian_classes(80)
    np.savez("data.npz", x=x, y=x[:, 0])
    run("data=arrays", "data.path=data.npz", "features=identity", "methods=none", "ridge=0.1", "trials=1")
    seed = derive_seed(0, Stream.TRIAL, 0)
    x, y, x_test, y_test = (part.numpy() for part in source_of().split(seed, None)[:4])
    rows = order_of_samples(None, Units(np.arange(60)), seed)[:30]
    expected = np.mean((Ridge(0.1 * 30).fit(x[rows], y[rows, 0]).predict(x_test) - y_test[:, 0]) ** 2)
    found = pd.read_csv("out/learning_curves.csv").query("axis == 'samples' and x == 30").measured.item()
    assert len(set(rows)) == 30 and found == pytest.approx(expected)


def test_smaller_training_sets_have_whole_groups_every_class_or_the_latest_rows():
    groups, classes = np.arange(60) // 3, (np.arange(60) // 3 == 7).astype(int)
    order = order_of_samples(None, Units(groups), 0)
    assert (groups[order].reshape(-1, 3) == groups[order][::3, None]).all() and order.tolist() != sorted(order)
    assert set(classes[order_of_samples(classes, Units(groups), 0)[:2]]) == {0, 1}
    assert set(order_of_samples(None, Units(groups, timed=True), 0)[:6]) == set(range(54, 60))


def test_the_theory_is_drawn_only_far_below_the_training_size():
    x, _ = gaussian_classes(1400)
    found = curve(ni.compare(x, x[:, :9].sum(1) + np.random.default_rng(1).normal(size=1400), [], **QUICK))
    predicted = found.dropna(subset="predicted")
    assert predicted.x.tolist() == [33, 66, 131]
    assert (abs(predicted.predicted - predicted.measured) < 3 * predicted.measured_se + 0.1 * predicted.measured).all()


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.quick_cases(1)
def test_the_forecast_covers_the_error_that_more_rows_give(loss):
    keys = QUICK | {"loss": loss, "data": {"scaling": "shared"}, "features": "random", "num_features": 300}
    order = np.random.default_rng(0).permutation(len(Y))
    x, y = X[order], Y[order]
    result = ni.compare(x[:120], y[:120], [], out="out", **keys)
    forecast = pd.read_csv("out/forecast.csv")
    assert forecast.columns[:5].tolist() == ["method", "samples", "score", "score_low", "score_high"]
    assert forecast.samples.tolist() == [240, 600, 1200] and "Forecast for 10 times the samples" in str(result)
    keys |= {"trials": 1, "learning_curves": False}
    truth = ni.compare(x[:1200], y[:1200], [], test=(x[1200:], y[1200:]), **keys).table.test_error[0]
    assert forecast.score_low[2] < truth < forecast.score_high[2]
    assert abs(forecast.score[2] - truth) < abs(result.recommendation["score"] - truth) / 2
    (steps, *_) = events("out/tensorboard")["none/forecast"].values()
    assert [step for step, _ in steps] == [240, 600, 1200]


@pytest.mark.parametrize(
    ("y", "keys", "reason"),
    [
        (Y, {"data": {"split": "ordered"}}, "series in time"),
        (np.random.default_rng(0).integers(2, size=200), {}, "does not yet fall"),
        (Y, {"data": {"task": "regression"}}, "for values"),
    ],
)
def test_no_forecast_is_given_with_its_reason(y, keys, reason):
    result = ni.compare(X[:200], y[:200], [], **QUICK | keys)
    assert "forecast" not in result.tables and reason in str(result).partition("No forecast for more samples")[2]


@pytest.mark.parametrize(("slope", "least", "most"), [(0.03, 0.0299, 0.0301), (0.8, 0.5, 0.7)])
def test_a_flat_curve_is_never_forecast_to_steepen_and_a_steep_one_levels_off(slope, least, most):
    sizes = np.array([50, 100, 200])
    traces = [{"samples": SimpleNamespace(x=sizes, measured=level * sizes**-slope)} for level in (1, 1.01, 1.02)]
    row = SimpleNamespace(trials={number: SimpleNamespace(traces=each) for number, each in enumerate(traces)})
    assert least < exponent_of(row) < most


@pytest.mark.slow
def test_an_augmentation_that_doubles_the_samples_is_worth_about_twice_the_labels():
    x, y = gaussian_classes(40, inputs=200)  # with its halves exchanged, a sample tells as much again
    exchange = ni.Sometimes(lambda batch: torch.roll(batch, 100, 1))
    keys = QUICK | {"test": gaussian_classes(3000, 1, 200), "data": {"scaling": "none"}, "trials": 8}
    result = ni.compare(x, y, {"exchange": exchange}, recommend="best", **keys)
    (outlook,) = result._findings.variants[0].outlooks
    assert 1.4 < outlook.worth < 3.5 and "exchange gains as much as" in str(result)
    assert "Its gain shrinks as the samples grow" in str(result)
    assert set(result.tables["forecast"].method) == {"none", "exchange"}
    assert "gains as much as" not in str(ni.compare(x, y, [], **keys))
