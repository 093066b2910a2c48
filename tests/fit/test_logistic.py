"""The logistic loss: its fits, its estimator, and runs with it."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, problem
from runs import TINY, noiseinj, run, table
from torch_noiseinj.estimator import AugmentedLogisticClassifier
from torch_noiseinj.fit.arguments import checked_design, checked_labels
from torch_noiseinj.fit.iterative import objective
from torch_noiseinj.fit.iterative.lbfgs import solve_lbfgs
from torch_noiseinj.fit.rows import blocks
from torch_noiseinj.fit.selection.folds import Folds, by_folds
from torch_noiseinj.fit.solution import FitRequest
from torch_noiseinj.losses import LOGISTIC
from torch_noiseinj.samples.partitions import Units

X, SCORES = problem(150, 6, outputs=3)
LABELS = {2: (SCORES[:, 0] > 0.2).long(), 3: SCORES.argmax(1)}
WEIGHTS = np.random.default_rng(0).uniform(0.2, 2, len(X))


def chances(logits):
    logits = logits.detach()
    return (torch.stack([0 * logits, logits], 1) if logits.ndim == 1 else logits).softmax(1).numpy()


def peer(rows, labels, ridge, weights=None, intercept=True):
    """On materialised (copies, samples, width) rows."""
    weights = np.tile(np.ones(len(labels)) if weights is None else weights, len(rows))
    model = LogisticRegression(C=1 / (ridge * weights.sum()), fit_intercept=intercept, solver="newton-cg", tol=1e-11)
    return model.fit(rows.flatten(0, 1), np.tile(labels, len(rows)), weights)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("augmentation", [None, *AUGMENTATIONS], ids=repr)
def test_the_fit_is_scikit_learns_on_the_copies(augmentation, intercept, classes):
    model, copies = ni.RandomFeatures(6, 40, seed=0), {"augmentation": augmentation, "copies": 3, "seed": 1}
    fit = ni.fit_logistic(model, X, LABELS[classes], ridge=1e-4, intercept=intercept, sample_weight=WEIGHTS, **copies)
    rows = ni.augmented_features(model, X, **copies)
    expected = peer(rows, LABELS[classes], 1e-4, WEIGHTS, intercept)
    assert model(X).shape == ((150,) if classes == 2 else (150, 3))
    np.testing.assert_allclose(chances(model(X)), expected.predict_proba(model.features(X)), atol=2e-5)
    on_copies = expected.predict_proba(rows.flatten(0, 1))
    loss = log_loss(LABELS[classes].repeat(3), on_copies, sample_weight=np.tile(WEIGHTS, 3))
    assert fit.train_error == pytest.approx(loss, rel=1e-4) and not fit.approximate


@pytest.mark.parametrize("seed", range(12))
def test_a_path_is_its_single_fits_whatever_the_scale(seed):
    rng = np.random.default_rng(seed)
    x = X * torch.tensor(10 ** rng.uniform(-2, 3, 6)) + torch.tensor(10 ** rng.uniform(-1, 3, 6))
    model, labels, ridges = ni.FrozenFeatures(), LABELS[2 + seed % 2], 10 ** rng.uniform(-6, 6, 4)
    path = ni.fit_logistic(model, x, labels, ridge=ridges, intercept=True).path
    for ridge, (weights, intercept) in zip(ridges, path, strict=True):
        ni.fit_logistic(model, x, labels, ridge=ridge, intercept=True)
        np.testing.assert_allclose(chances(x @ weights + intercept), chances(model(x)), atol=2e-5)


@pytest.mark.parametrize("seed", range(6))
def test_classes_of_very_unequal_weight_converge(seed):
    weights, model = (10 ** np.random.default_rng(seed).uniform(-4, 4, 3))[LABELS[3]], ni.RandomFeatures(6, 30, seed=0)
    ni.fit_logistic(model, 10 * X, LABELS[3], ridge=1e-5, intercept=True, sample_weight=weights)
    residuals = weights[:, None] / weights.sum() * (chances(model(10 * X)) - np.eye(3)[LABELS[3]])
    gradient = model.features(10 * X).numpy().T @ residuals + 1e-5 * model.readout.detach().numpy()
    assert np.abs(gradient).max() < 1e-6 and np.abs(residuals.sum(0)).max() < 1e-7


@pytest.mark.parametrize("classes", [2, 3])
def test_the_intercept_takes_up_an_enormous_mean(classes):
    near, far = ni.FrozenFeatures(), ni.FrozenFeatures()
    ni.fit_logistic(near, 100 * X, LABELS[classes], intercept=True)
    ni.fit_logistic(far, 100 * X + 1.7e9, LABELS[classes], intercept=True)
    np.testing.assert_allclose(chances(far(100 * X + 1.7e9)), chances(near(100 * X)), atol=1e-6)


def test_a_heavy_ridge_still_gives_the_direction():
    model = ni.FrozenFeatures()
    ni.fit_logistic(model, X, 2 * LABELS[2] - 1, ridge=1e12)
    assert distance(model.readout, X.T @ (LABELS[2] - 0.5).double() / (150 * 1e12)) < 1e-8


def test_streamed_copies_and_a_diagonal_curvature_give_the_same_fit(monkeypatch):
    def fitted():
        model = ni.RandomFeatures(6, 40, seed=0)
        ni.fit_logistic(model, X, LABELS[3], augmentation=AUGMENTATIONS[0], copies=50, intercept=True)
        return chances(model(X))

    expected, make = fitted(), blocks.Blocks.__init__
    monkeypatch.setattr(blocks.Blocks, "__init__", lambda *arguments: make(*arguments[:4], 0))
    np.testing.assert_allclose(fitted(), expected, atol=1e-5)
    monkeypatch.setattr(objective, "FULL_HESSIAN_SIZE", 0)
    np.testing.assert_allclose(fitted(), expected, atol=2e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_ridge_0_fits_overlapping_classes_and_reports_separable_ones(classes):
    model, labels = ni.FrozenFeatures(), LABELS[classes]
    ni.fit_logistic(model, X, labels, ridge=0, intercept=True)
    np.testing.assert_allclose(chances(model(X)), peer(X[None], labels, 1e-14).predict_proba(X), atol=1e-5)
    before, some = model.readout.clone(), (labels == 1) & (X[:, 0] > 0)
    for x in (torch.eye(150), torch.cat([X, some[:, None]], 1)):
        with pytest.raises(ni.NumericalError, match="separable"):
            ni.fit_logistic(model, x, labels, ridge=0, intercept=True)
    with pytest.raises(ni.NumericalError, match="separable"):
        ni.fit_sgd(model, torch.eye(150), labels, ridge=0, loss="logistic")
    with pytest.raises(ni.NumericalError, match="did not converge in 2 passes"):
        ni.fit_logistic(model, X, labels, max_passes=2)
    assert torch.equal(model.readout, before)


@pytest.mark.parametrize(
    ("model", "augmentation", "approximate"),
    [
        (ni.FrozenFeatures(), ni.GaussianNoise(0.7), False),
        (ni.FrozenFeatures(), ni.GaussianNoise(np.linspace(0, 1, 6)), False),
        (ni.RandomFeatures(6, 4, "identity", 0), ni.GaussianNoise(0.7), False),
        (ni.RandomFeatures(6, 30, seed=0), ni.FeatureNoise(0.5), False),
        (ni.RandomFeatures(6, 9, "identity", 0), ni.InputDropout(0.3), True),
        (ni.RandomFeatures(6, 30, "sigmoid", 0), ni.Dropout(0.3), True),
        (ni.RandomFeatures(6, 30, seed=0), ni.InvertedDropout(0.3), True),
    ],
)
@pytest.mark.quick_cases(2)
def test_infinitely_many_copies_are_like_very_many(model, augmentation, approximate):
    def fitted(copies, seed=0):
        fit = {"augmentation": augmentation, "copies": copies, "ridge": 1e-3, "intercept": True, "seed": seed}
        return ni.fit_logistic(model, X, LABELS[2], **fit), chances(model(X))[:, 1]

    limit, found = fitted(math.inf)
    fits, sampled = zip(*(fitted(200, seed) for seed in range(8)), strict=True)
    objectives, allowance = np.array([each.objective for each in fits]), 0.005 if approximate else 0
    assert abs(limit.objective - objectives.mean()) < 4 * objectives.std(ddof=1) / 8**0.5 + allowance
    assert np.std(found - np.mean(sampled, 0)) < 3 * np.std(sampled, 0, ddof=1).mean() / 8**0.5 + 2 * allowance
    assert limit.approximate == approximate


def test_dropout_in_the_limit_minimises_the_gaussian_integral():
    x, signs, grid = X.numpy(), 2 * LABELS[2].numpy() - 1, np.linspace(-8, 8, 801)

    def cost(w):
        margins = (signs * (x @ w))[:, None] + np.sqrt(0.4 / 0.6 * x**2 @ w**2)[:, None] * grid
        return np.average(np.logaddexp(0, -margins), 1, np.exp(-(grid**2) / 2)).mean() + 0.01 / 2 * w @ w

    model, expected = ni.FrozenFeatures(), optimize.minimize(cost, np.full(6, 0.1), tol=1e-9)
    fit = ni.fit_logistic(model, X, LABELS[2], augmentation=ni.InputDropout(0.4), copies=math.inf, ridge=0.01)
    assert distance(model.readout, expected.x) < 1e-4 and fit.objective == pytest.approx(expected.fun, rel=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"augmentation": ni.GaussianNoise(1), "copies": math.inf}, "noise gives only in a linear model"),
        ({"augmentation": torch.relu, "copies": math.inf}, "needs the law"),
        ({"y": SCORES[:, 0]}, "y must be labels"),
        ({"y": torch.eye(3)[LABELS[3]]}, "one label for each sample"),
        ({"y": LABELS[2] + 1}, "has the label 0"),
        ({"y": 0 * LABELS[2]}, "only one class"),
        ({"sample_weight": -WEIGHTS}, "sample_weight must be at least 0"),
        ({"ridge": []}, "ridge must be a number or a list"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ni.fit_logistic(ni.RandomFeatures(6, 5, seed=0), **{"x": X, "y": LABELS[2]} | changes)


@pytest.mark.parametrize(("classes", "intercept"), [(2, True), (3, True), (2, False)])
def test_sgd_reaches_the_same_minimum(classes, intercept):
    model = ni.RandomFeatures(6, 20, seed=0)
    fit = {"augmentation": AUGMENTATIONS[0], "copies": 3, "ridge": 1e-2, "intercept": intercept}
    expected, probabilities = ni.fit_logistic(model, X, LABELS[classes], **fit), chances(model(X))
    found = ni.fit_sgd(model, X, LABELS[classes], loss="logistic", **fit)
    assert expected.objective < found.objective < 1.002 * expected.objective
    np.testing.assert_allclose(chances(model(X)), probabilities, atol=0.02)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("augmentation", [None, AUGMENTATIONS[0]], ids=repr)
def test_folds_that_share_their_passes_equal_separate_fits(augmentation, classes, monkeypatch):
    if augmentation is not None:  # its exact objective serves where the pooled one does not fit the memory
        monkeypatch.setattr("torch_noiseinj.fit.iterative.pooled.is_poolable", lambda *_, **__: False)
    design = checked_design(ni.RandomFeatures(6, 20, seed=0), X, augmentation, 0)
    targets, _ = checked_labels(design, LABELS[classes], True, WEIGHTS)
    folds = Folds.of(Units(np.arange(150)), 3, 0)
    found, rows = by_folds(design, targets, 2, folds, LOGISTIC)([1e-3, 0.1]), design.materialised(2)
    for held_out in folds.parts:
        seen = np.setdiff1d(np.arange(150), held_out)
        for ridge, logits in zip([1e-3, 0.1], found, strict=True):
            of_fold = (
                ridge if augmentation else 1.5 * ridge
            )  # a pooled fold keeps the penalty of all 3/2 as many samples
            expected = peer(rows[:, seen], LABELS[classes][seen], of_fold, WEIGHTS[seen])
            own = chances(logits[held_out].squeeze(1))
            np.testing.assert_allclose(own, expected.predict_proba(design.clean(X[held_out])), atol=0.01)


def test_the_classifier_has_scikit_learns_probabilities_under_class_weights():
    names = np.array(["b", "c", "a"])[LABELS[3]]
    settings = {"features": "identity", "method": "none", "class_weight": "balanced"}
    found = AugmentedLogisticClassifier(ridge=[0.01, 1e3], random_state=0, **settings).fit(X.numpy(), names)
    expected = LogisticRegression(C=1 / (150 * 0.01), class_weight="balanced", tol=1e-10).fit(X, names)
    assert (found.ridge_, found.cv_scheme_) == (0.01, "5-fold")
    np.testing.assert_array_equal(found.predict(X.numpy()), expected.predict(X))  # tuning only rescales its logits
    found.set_params(ridge=0.01).fit(X.numpy(), names)
    np.testing.assert_allclose(found.predict_proba(X.numpy()), expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_run_stores_the_log_loss_and_its_model_gives_probabilities(classes, capsys):
    frame = pd.DataFrame(X.numpy()).add_prefix("x").assign(y=np.array(["no", "yes", "=other"])[LABELS[classes]])
    frame[:100].to_csv("train.csv", index=False)
    frame[100:].to_csv("test.csv", index=False)
    data = "data=table", "data.path=train.csv", "data.test_path=test.csv", "data.target=y", "features=identity"
    (row,) = run(*data, "loss=logistic", "metric=log_loss", "methods=none", "ridge=0.01", "trials=1").itertuples()
    scaled = (X - X[:100].mean(0)) / X[:100].std(0, correction=0)
    expected = peer(scaled[None, :100], frame.y[:100], 0.01)
    probabilities = expected.predict_proba(scaled[100:])
    assert row.test_log_loss == pytest.approx(log_loss(frame.y[100:], probabilities), rel=1e-5)
    shares = frame.y[:100].value_counts(normalize=True)
    baselines = table("out/baselines.csv").set_index("baseline").test_log_loss
    assert baselines["constant"] == pytest.approx(-np.log(shares[frame.y[100:]]).mean())
    assert "nan" not in capsys.readouterr().out
    noiseinj("predict", "out", "test.csv", "--out", "p.csv")
    columns = [f"probability_{name}" for name in expected.classes_]
    np.testing.assert_allclose(table("p.csv")[columns], probabilities, atol=1e-5)
    np.testing.assert_allclose(ni.load_model("out").predict_proba(frame[100:]), probabilities, atol=1e-5)


@pytest.mark.slow
def test_compare_takes_both_losses_and_only_one_has_probabilities():
    settings = {"features": "identity", "copies": math.inf, "trials": 2, "tuning": {"rate": [0.1, 0.5]}}
    result = ni.compare(X, LABELS[2], ["input_dropout"], loss=["logistic", "squared"], **settings)
    assert result.table.test_log_loss.notna().tolist() == [True, True, False, False]
    assert result.table.note.fillna("").str.contains("approximation").tolist() == [False, True, False, False]
    assert "copies=inf is an approximation" in result.summary
    logistic, squared = (ni.compare(X, LABELS[2], [], loss=each, **settings).best for each in ("logistic", "squared"))
    assert (logistic.predict_proba(X).idxmax(axis=1) == logistic.predict(X)).all()
    with pytest.raises(ValueError, match="train it with loss=logistic"):
        squared.predict_proba(X)


def test_a_run_by_sgd_ends_near_the_minimum():
    settings = *TINY, "loss=logistic", "ridge=0.1", "features_per_sample=1", "trials=1"
    exact, by_sgd = (run(*settings, f"solver={name}", out=name) for name in ("closed_form", "sgd"))
    np.testing.assert_allclose(by_sgd.train_error, exact.train_error, rtol=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["loss=logistic", "teacher=relu"], "loss=logistic is for classification"),
        (["metric=log_loss"], "only loss=logistic gives"),
        (["loss=logistic", "ridge=0"], "needs a ridge above 0"),
        (["loss=logistic", "copies=inf"], "noise gives only in a linear model"),
        (["loss=logistic", "formulation=limiting"], "is for loss=squared"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(settings, message):
    with pytest.raises(SystemExit, match=message):
        run(*settings)
    assert not Path("out").exists()


@pytest.mark.filterwarnings("error")
def test_tuning_on_well_separated_classes_converges_at_any_ridge():
    rng, y = np.random.default_rng(0), np.arange(120) % 12
    x = 3 * rng.normal(size=(12, 30))[y] + rng.normal(size=(120, 30))
    ridges = np.geomspace(1e-12, 1, 7)
    model = AugmentedLogisticClassifier(features="identity", level=0.1, copies=math.inf, ridge=ridges).fit(x, y)
    assert (model.cv_errors_ == 0).all()
    result = ni.compare(x, y, ["none"], features="identity", loss="logistic", trials=1, baselines=False)
    assert result.table.test_error[0] == 0


def test_a_tuned_softmax_is_scikit_learns_at_the_chosen_ridge_but_for_its_scale():
    model = AugmentedLogisticClassifier(features="identity", method="none", ridge=[1e-4, 1e-3]).fit(X, LABELS[3])
    expected = peer(X[None], LABELS[3], model.ridge_).coef_
    found = model.decision_function(np.eye(6)) - model.decision_function(np.zeros((1, 6)))
    assert np.corrcoef(found.T.ravel(), expected.ravel())[0, 1] > 1 - 1e-5


@pytest.mark.parametrize("width", [6, 90])
@pytest.mark.parametrize("method", [ni.FeatureNoise(0.2), ni.InvertedDropout(0.03)], ids=repr)
def test_the_pooled_objective_moves_the_weights_the_same_way_as_the_true_one(method, width):
    """As an upper bound it can move them further. With 90 features and 30 samples, it is confined to a subspace."""
    rng, y = np.random.default_rng(0), torch.arange(30) % 3
    x = torch.tensor((rng.normal(size=(30, width)) + np.eye(width)[y]) * rng.uniform(0.5, 2, width))
    model, keys = ni.FrozenFeatures(), {"ridge": 0.05, "intercept": True}
    plain, exact = (
        ni.fit_logistic(model, x, y, augmentation=each, copies=math.inf, **keys).path[0][0] for each in (None, method)
    )
    design = checked_design(model, x, method, 0)
    targets, _ = checked_labels(design, y, True)
    (pooled,) = solve_lbfgs(design, targets, [FitRequest(width, math.inf, 0.05)], LOGISTIC, pools=True)
    moved, truly_moved = (pooled.weights - plain).flatten(), (exact - plain).flatten()
    assert torch.cosine_similarity(moved, truly_moved, 0) > 0.85 and 0.5 < moved.norm() / truly_moved.norm() < 3
