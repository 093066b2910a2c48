"""The theory beyond the paper: the logistic loss, and the offset at a finite size."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_noiseinj as ni
from oracles import marchenko_pastur_rule
from runs import events, run, table
from torch_noiseinj.augment import make_augmentation
from torch_noiseinj.theory import logistic_margins

SETTING = {"activation": "relu", "teacher": ni.Teacher(), "samples_per_dim": 2, "features_per_sample": 1}
LOGISTIC = SETTING | {"loss": "logistic"}
NOISE = ni.GaussianNoise(0.5)


@pytest.mark.filterwarnings("ignore:the prediction is doubtful")
@pytest.mark.parametrize(("loss", "count", "reach"), [("squared", 50, {"rel": 1e-8}), ("logistic", 36, {"abs": 5e-4})])
def test_the_reference_table(loss, count, reach):
    rows = table(Path(__file__).parents[1] / "reference/theory_more.csv").query("loss == @loss")
    assert len(rows) == count
    keys = ("loss", "activation", "copies", "samples_per_dim", "features_per_sample", "ridge", "test_std", "samples")
    for row in rows.itertuples():
        noise = {"flip_prob" if row.teacher == "sign" else "noise_std": row.label_noise}
        found = ni.theory.predict(
            teacher=ni.Teacher(row.teacher, **noise),
            augmentation=make_augmentation(row.method, row.level),
            **{key: getattr(row, key) for key in keys},
        )
        assert (found.train_error, found.test_error) == pytest.approx((row.train_error, row.test_error), **reach)


@pytest.mark.parametrize("seed", range(8))
def test_margins_solve_their_equations(seed):
    rng = np.random.default_rng(seed)
    free, (shared, own) = rng.normal(0, 10 ** rng.uniform(-1, 2), (50, 5)), 10 ** rng.uniform(-3, 4, 2)
    z = logistic_margins.solve_margins(free, shared, own, np.full(5, 0.2), np.maximum(free, 0))
    force = torch.tensor(-z).sigmoid().numpy()
    np.testing.assert_allclose(z, free + shared * force.mean(1, keepdims=True) + own * force, atol=1e-6)


def test_the_rules_for_few_many_and_infinitely_many_copies_join():
    copies = [logistic_margins.MOST_COPIES, logistic_margins.MOST_COPIES + 1, 10**9, math.inf]
    found = ni.theory.predict(augmentation=NOISE, copies=copies, ridge=1e-3, **LOGISTIC)
    for errors in (found.train_error, found.test_error):
        assert errors[[0, 2]] == pytest.approx(errors[[1, 3]], abs=1e-4)
    assert found.train_error[0] < found.train_error[3] - 3e-4


def test_the_logistic_theory_takes_a_spectrum():
    kappa, weights = marchenko_pastur_rule(2, 2000)
    order = np.argsort(kappa)
    spectrum = kappa[order][np.searchsorted(weights[order].cumsum(), (np.arange(2000) + 0.5) / 2000)]
    own, usual = (
        ni.theory.predict(augmentation=NOISE, copies=2, ridge=0.01, spectrum=each, **LOGISTIC)
        for each in (spectrum, None)
    )
    assert own.test_error == pytest.approx(usual.test_error, abs=1e-4)


def test_logistic_tuning_finds_the_best_of_a_grid():
    setting = LOGISTIC | {"activation": "sign", "copies": math.inf}
    best, plain = ni.theory.tune(ni.GaussianNoise, **setting), ni.theory.tune(None, **setting)
    noise, ridges = ni.GaussianNoise(np.linspace(0.4, 1.2, 5)), np.geomspace(0.01, 1, 7)[:, None]
    grid = ni.theory.predict(augmentation=noise, ridge=ridges, **setting).test_error
    assert grid.min() - 0.002 < best.test_error < grid.min() + 1e-4 < plain.test_error - 0.01


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": ni.Teacher("relu")}, "is for the sign teacher"),
        ({"ridge": 0}, "needs a ridge of 1e-06 or more"),
        ({"loss": "hinge"}, "unknown loss"),
        ({"samples": 0}, "samples must be a whole number"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ni.theory.predict(**LOGISTIC | {"ridge": 1} | changes)


@pytest.mark.slow
def test_logistic_runs_agree_with_the_theory():
    methods = "methods=[none,noise,dropout,inverted_dropout,input_dropout]"
    sizes = "input_dim=100", "features_per_sample=1", "copies=4", "trials=8", "test_samples=2000"
    rows = run("loss=logistic", methods, *sizes, "ridge=[0.01,30]", "test_std=[0,1]", "teacher.flip_prob=0.1")
    assert len(rows) == 20 and rows.agrees.all()
    assert rows.test_error_theory_finite.max() - rows.test_error_theory_finite.min() > 0.1


def test_a_logistic_run_tunes_by_the_theory_and_measures_where_that_is_silent():
    settings = "loss=logistic", "methods=none", "input_dim=20", "features_per_sample=1", "trials=2"
    tuned, tiny = run(*settings, "ridge=[tuned,1e-8]", "verdict=true", "maps=2").itertuples()
    assert tuned.ridge == pytest.approx(ni.theory.tune(None, samples=40, **LOGISTIC).ridge, rel=1e-3)
    assert np.isnan(tiny.test_error_theory) and "needs a ridge" in tiny.note and tiny.train_error < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["sign", "relu"])
def test_heavy_ridges_agree_at_their_size_and_not_in_the_limit(teacher):
    settings = "activation=[relu,sigmoid]", "ridge=log:0.1:1e4:6", "methods=none", "features_per_sample=1"
    rows = run(*settings, f"teacher={teacher}", "input_dim=100", "trials=30", "test_samples=1000")
    assert rows.agrees.all() and not rows.theory_doubtful.any()
    heavy = rows.query("ridge > 500")
    assert ((heavy.test_error - heavy.test_error_theory) > 5 * heavy.test_error_se).all()
    logged, tag = events("out/tensorboard"), "results/relu/test_error_vs_log10_ridge_x1000"
    for name, column in (("theory", heavy.test_error_theory), ("theory_finite", heavy.test_error_theory_finite)):
        assert dict(logged[f"none/{name}"][tag])[3000] == pytest.approx(column.iloc[0])


def test_a_prediction_that_hangs_on_the_size_is_called_doubtful(capsys):
    setting = SETTING | {"teacher": ni.Teacher("relu"), "copies": 8, "ridge": 1e-3}
    with pytest.warns(ni.AssumptionWarning, match="doubtful"):
        found = ni.theory.predict(augmentation=ni.Dropout([0.5, 0.99]), samples=300, **setting)
    rows = run("teacher=relu", "methods=dropout", "dropout.rate=[0.5,0.99]", "features_per_sample=1", "trials=0")
    assert found.doubtful.tolist() == rows.theory_doubtful.tolist() == [False, True]
    assert "at 1 of the 2 points the prediction is doubtful" in capsys.readouterr().out
