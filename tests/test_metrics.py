"""Metrics, class weights and the outside baselines, against scikit-learn."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeClassifier, RidgeCV

import torch_noiseinj as ni
from oracles import distance
from runs import noiseinj, run, source_of, stored, table
from torch_noiseinj import load_model
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.data import Size
from torch_noiseinj.estimator import AugmentedRidgeClassifier
from torch_noiseinj.fit.selection.jackknife import Jackknife
from torch_noiseinj.metrics import METRICS, class_targets

RUN = ["data=table", "data.path=t.csv", "data.target=y", "num_features=20", "methods=none", "learning_curves=false"]
RUN += ["trials=2", "device=cpu"]


def score(task, name, *arrays):
    return float(METRICS[task][name].function(*map(torch.tensor, arrays)))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("seed", range(5))
def test_the_metrics_of_classes_are_scikit_learns(seed, classes):
    rng = np.random.default_rng(seed)
    labels, weights = np.minimum(rng.geometric(0.6, 200) - 1, classes - 1), rng.uniform(0.1, 2, 200)
    y = class_targets(labels, classes)
    outputs = (y + 2 * rng.normal(size=y.shape)).round(seed)  # with ties
    predicted = outputs[:, 0] > 0 if classes == 2 else outputs.argmax(1)
    chances = special.expit(outputs) if classes == 2 else special.softmax(outputs, 1)
    expected = {
        "error": 1 - metrics.accuracy_score(labels, predicted, sample_weight=weights),
        "balanced_error": 1 - metrics.balanced_accuracy_score(labels, predicted, sample_weight=weights),
        "auc": metrics.roc_auc_score(y > 0, outputs, sample_weight=weights),
        "log_loss": metrics.log_loss(labels, chances, sample_weight=weights),
    }
    assert {
        name: score("classification", name, outputs, y, weights) for name in METRICS["classification"]
    } == pytest.approx(expected)


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_metrics_of_values_are_scikit_learns(outputs):
    rng = np.random.default_rng(0)
    y, weights = rng.normal(5, [1, 2, 3][:outputs], (50, outputs)), rng.uniform(0.1, 2, 50)
    found = y + rng.normal(size=y.shape)
    peers = {"error": metrics.mean_squared_error, "r2": metrics.r2_score, "mae": metrics.mean_absolute_error}
    for name in METRICS["regression"]:
        assert score("regression", name, found, y, weights) == pytest.approx(
            peers[name](y, found, sample_weight=weights)
        )


def test_a_mean_over_the_classes_is_undefined_if_one_is_missing():
    y, weights = class_targets(np.array([0, 0, 1, 1]), 3), np.ones(4)
    assert np.isnan(score("classification", "auc", y, y, weights))
    assert np.isnan(score("classification", "balanced_error", y, y, weights))
    assert np.isnan(score("classification", "auc", y[:2, :1], y[:2, :1], weights[:2]))


@pytest.mark.parametrize("metric", [each for task in METRICS.values() for each in task.values()], ids=lambda m: m.unit)
def test_scores_without_each_block_equal_those_of_the_other_samples(metric):
    rng, blocks = np.random.default_rng(0), np.split(np.arange(60), [7, 30, 31])
    y = class_targets(np.arange(60) % 3, 3) if metric.task == "classification" else 1e6 + rng.normal(size=(60, 2))
    y, outputs, weights = map(torch.tensor, (y, y + 2 * rng.normal(size=y.shape).round(), rng.uniform(0.5, 2, 60)))
    subsets = [np.arange(60), *(np.delete(np.arange(60), block) for block in blocks)]
    expected = [float(metric.function(outputs[rows], y[rows], weights[rows])) for rows in subsets]
    for each in (metric, dataclasses.replace(metric, is_batched=False)):
        found = Jackknife(y, weights, blocks).scores(each, torch.stack([-outputs, outputs, outputs.flip(0)]))
        np.testing.assert_allclose(found[1], expected, rtol=1e-9)


def with_a_rare_class(count):
    x = np.random.default_rng(0).normal(size=(120, 3))
    return x, np.where(np.arange(120) < count, "scarce", "usual")


QUICK = {"methods": ["none"], "num_features": 10, "trials": 6, "ridge": 100, "learning_curves": False}


@pytest.mark.parametrize("metric", ["balanced_error", "auc"])
def test_a_class_too_rare_for_every_test_part_is_refused_by_name_and_the_remedy_works(metric):
    x, y = with_a_rare_class(2)
    with pytest.raises(ValueError, match=r"class 'scarce' is missing from the test part.*2 rows.*test_fraction=0.5"):
        ni.compare(x, y, metric=metric, **QUICK)
    rows = ni.compare(x, y, metric=metric, data={"test_fraction": 0.5}, **QUICK).table
    assert rows.test_balanced_error[0] == 0.5 and 0 <= rows.test_auc[0] <= 1
    with pytest.raises(ValueError, match=r"class 'scarce'.*add samples of it to the test part"):
        ni.compare(x, y, metric=metric, test=(x[60:] + 0.5, y[60:]), **QUICK)


def test_a_score_that_lacks_a_class_is_left_empty_where_it_does_not_rank():
    rows = ni.compare(*with_a_rare_class(2), **QUICK).table
    assert rows[["test_balanced_error", "test_auc"]].isna().all(axis=None)
    assert ni.compare(*with_a_rare_class(4), **QUICK).table.test_balanced_error[0] == 0.5


@pytest.fixture
def rare():
    """4% positives, which are outnumbered everywhere."""
    rng = np.random.default_rng(0)
    positive = np.arange(800) % 25 == 0
    a = np.where(positive, rng.uniform(0.7, 1, 800), rng.uniform(size=800))
    frame = pd.DataFrame({"a": a, "b": rng.normal(size=800), "y": np.where(positive, "ill", "well")})
    frame.to_csv("t.csv", index=False)
    return frame


def test_a_model_that_ignores_the_rare_class_is_called_so(rare, capsys):
    (row,) = run(*RUN).itertuples()
    printed = capsys.readouterr()
    assert row.test_balanced_error == 0.5
    for words in ("'ill' 32, 'well' 768", "'ill' has only 4.0%", "no method is better than a constant"):
        assert words in printed.out
    assert "never predicts 'ill'" in printed.err


def test_balanced_classes_give_scikit_learns_weighted_fit_and_a_useful_model(rare, capsys):
    (row,) = run(*RUN, "class_weight=balanced", "metric=balanced_error", "trials=4").itertuples()
    printed = capsys.readouterr()
    assert "never predicts" not in printed.err
    assert "than a constant" not in printed.out
    assert abs(row.test_balanced_error_estimated - row.test_balanced_error) < 3 * row.test_balanced_error_se
    model, (x, *_) = load_model("out/model.npz"), source_of().all_rows(0)
    features = model.features(x).numpy()
    peer = RidgeClassifier(800 * model.metadata.training["ridge"], class_weight="balanced").fit(features, rare.y)
    logits, unscaled = features @ model.weights[:, 0] + model.intercept, peer.decision_function(features)
    assert distance(logits / logits.std(), unscaled / unscaled.std()) < 1e-8  # tuning has calibrated their scale
    assert (model.predict(rare)[rare.y == "ill"] == "ill").mean() > 0.8


@pytest.mark.parametrize("class_weight", ["balanced", {"ill": 9}])
def test_the_classifiers_class_weights_are_scikit_learns(rare, class_weight):
    x, noise = rare[["a", "b"]].to_numpy(), ni.GaussianNoise(0.5)
    fitted = AugmentedRidgeClassifier(15, copies=2, ridge=[0.01], class_weight=class_weight, random_state=0).fit(
        x, rare.y
    )
    rows = ni.augmented_features(fitted.model_, x, augmentation=noise, copies=2, seed=fitted.seed_).flatten(0, 1)
    total = 800 if class_weight == "balanced" else 768 + 9 * 32
    peer = RidgeClassifier(2 * total * 0.01, class_weight=class_weight).fit(rows, np.tile(rare.y, 2))
    assert distance(fitted.decision_function(x), peer.decision_function(fitted.model_.features(x))) < 1e-8
    assert fitted.cv_error_ * 800 == pytest.approx(round(fitted.cv_error_ * 800))  # each sample counts once


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.quick_cases(1)
def test_the_baselines_are_scikit_learns_models_on_the_runs_own_split(classes):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(160, 2)), columns=["a", "b"])
    values = frame.a + frame.b**2 + 0.3 * rng.normal(size=160)
    frame.assign(y=np.digitize(values, [1.2, 2][: classes - 1]) if classes else values).to_csv("t.csv", index=False)
    run(*RUN, "trials=1")
    split = source_of().split(derive_seed(0, Stream.TRIAL, 0), Size(2, 120, 60))
    x, y, x_test, y_test = (part.numpy() for part in split[:4])
    linear = RidgeCV(120 * np.geomspace(1e-6, 100, 17)).fit(x, y).predict(x_test).reshape(40, -1)
    if classes:
        y, y_test, linear = (each[:, 0] > 0 if classes == 2 else each.argmax(1) for each in (y, y_test, linear))
        models, error = (DummyClassifier(), HistGradientBoostingClassifier()), metrics.zero_one_loss
    else:
        y, models, error = y[:, 0], (DummyRegressor(), HistGradientBoostingRegressor()), metrics.mean_squared_error
    constant, boosting = (model.fit(x, y).predict(x_test) for model in models)
    found = table("out/baselines.csv")
    assert found.baseline.tolist() == ["constant", "linear", "boosting"]
    np.testing.assert_allclose(found.test_error, [error(y_test, each) for each in (constant, linear, boosting)], 1e-6)
    np.testing.assert_allclose(found.gain, found.test_error - table("out/results.csv").test_error[0], atol=1e-6)


def test_baselines_can_be_switched_on_and_off_and_name_a_better_model(measured, capsys):
    rng = np.random.default_rng(0)
    a = rng.uniform(0, 6, 400)
    pd.DataFrame({"a": a, "y": a + 4 * (np.floor(2 * a) % 2)}).to_csv("t.csv", index=False)
    before = run(*RUN, "baselines=false", "trials=3")
    assert not Path("out/baselines.csv").exists()
    measured.points.clear()
    assert run("baselines=true").equals(before)
    assert not measured.points
    assert "Clearly better than every method: boosting." in capsys.readouterr().out
    assert len(stored().baselines["linear"]) == 3
    run("baselines=false")
    assert not Path("out/baselines.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("metric=auc data=diabetes", "not for regression; choose from error, r2, mae"),
        ("metric=f1", "choose from error, balanced_error"),
        ("class_weight=balanced data=diabetes", "is for classification"),
        ("class_weight=balanced", "not for data=synthetic"),
        ("metric=auc trials=0", "does not predict metric=auc"),
    ],
)
def test_a_metric_or_a_weight_that_does_not_apply_is_refused(arguments, message):
    with pytest.raises(SystemExit, match=message):
        noiseinj(*arguments.split())


def test_r2_leaves_out_an_output_that_is_constant():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 3))
    y = x[:, :2] + rng.normal(size=(80, 2))
    keys = {"features": "identity", "metric": "r2", "trials": 2, "learning_curves": False}
    with_it, without = (ni.compare(x, each, ["none"], **keys).table for each in (np.c_[y, np.full(80, 0.7)], y))
    assert with_it.test_r2[0] == pytest.approx(without.test_r2[0])
