import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import torch_noiseinj as ni
from oracles import NAMES
from runs import run, table
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.augment.base import has_known_distribution
from torch_noiseinj.config.files import default_of
from torch_noiseinj.theory import copies_needed, predict, translate, tune

TEACHERS = [ni.Teacher("sign", flip_prob=0.1), ni.Teacher("relu"), ni.Teacher("identity", noise_std=0.3)]
EXAMPLE = {"activation": "sign", "teacher": ni.Teacher("sign"), "samples_per_dim": 2, "features_per_sample": 1}
RIDGES = np.append(0, np.geomspace(1e-9, 1e6, 180))[:, None]


def levels(kind):
    if issubclass(kind, ni.GaussianNoise):
        return np.append(0, np.geomspace(2e-3, 100, 90))
    return np.concatenate([np.geomspace(1e-5, 1e-2, 15), np.linspace(0, 0.999, 75)])


@pytest.mark.parametrize("name", [*NAMES[:2], *(pytest.param(name, marks=pytest.mark.slow) for name in NAMES[2:])])
@pytest.mark.parametrize("kind", [None, *filter(has_known_distribution, AUGMENTATIONS.values())])
def test_tune_is_never_worse_than_a_dense_grid(name, kind):
    rng = np.random.default_rng([NAMES.index(name), len(kind.method) if kind else 0])
    for teacher in TEACHERS:
        setting = {"activation": name, "teacher": teacher, "copies": rng.choice([1, 3, 60, math.inf])}
        setting |= {"samples_per_dim": rng.choice([0.3, 1, 2, 10]), "features_per_sample": rng.choice([0.1, 1, 3, 8])}
        grid = predict(augmentation=kind and kind(levels(kind)), ridge=RIDGES, **setting).test_error
        setting["samples"] = math.inf
        best = tune(kind, **setting)
        assert best.test_error <= grid.min() + 1e-5
        found = predict(augmentation=kind and kind(best.level), ridge=best.ridge, **setting)
        assert (best.test_error, best.train_error) == pytest.approx((found.test_error, found.train_error), rel=1e-9)
        if kind:
            row, column = rng.integers(grid.shape)
            assert tune(kind, ridge=RIDGES[row, 0], **setting).test_error <= grid[row].min() + 1e-5
            assert tune(kind, level=levels(kind)[column], **setting).test_error <= grid[:, column].min() + 1e-5


def test_linear_regression_has_its_textbook_ridge():
    teacher = ni.Teacher("identity", noise_std=0.5)
    best = tune(None, activation="identity", teacher=teacher, samples_per_dim=2, features_per_sample=0.5, spectrum=[1])
    assert best.ridge == pytest.approx(0.5**2 / 2, rel=2e-3)
    assert (best.at_boundary, best.unique, best.note) == (False, True, "")


def test_tune_takes_a_runs_copies_and_says_so():
    best, plain = tune(ni.GaussianNoise, **EXAMPLE), tune(None, **EXAMPLE)
    assert best == tune(ni.GaussianNoise, copies=default_of("copies"), **EXAMPLE)
    assert (best.copies, plain.copies) == (20, 1) and best.test_error < plain.test_error - 0.01


def test_without_a_size_tune_gives_a_setting_that_holds_at_an_ordinary_one():
    setting = {"activation": "relu", "teacher": TEACHERS[0], "samples_per_dim": 2, "features_per_sample": 1.5}
    setting["copies"] = math.inf
    best, limit = (tune(ni.GaussianNoise, samples=samples, **setting) for samples in (None, math.inf))
    assert (best.samples, limit.samples) == (600, math.inf) and "pass samples=" in best.note and limit.level > 50
    errors = []
    for seed in range(5):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(3000, 200, generator=generator).double()
        y, model = TEACHERS[0](x[:, 0], generator), ni.RandomFeatures(200, 600, seed=seed)
        ni.fit_ridge(
            model, x[:400], y[:400], augmentation=ni.GaussianNoise(best.level), copies=math.inf, ridge=best.ridge
        )
        errors.append(float((model(x[400:]).sign() != y[400:]).double().mean()))
    assert np.mean(errors) == pytest.approx(best.test_error, abs=3 * stats.sem(errors))


def test_a_runs_maps_are_for_its_own_size():
    run("experiment=verdict", "trials=0", "maps=3", "input_dim=40", "activation=relu", "methods=[none,noise]")
    setting = EXAMPLE | {"activation": "relu", "copies": 60, "samples": 80}
    cell = table("out/strength_map.csv").iloc[-1]
    own, limit = (
        predict(augmentation=ni.GaussianNoise(cell.level), ridge=cell.ridge, **setting | size).test_error
        for size in ({}, {"samples": math.inf})
    )
    assert cell.test_error_theory == pytest.approx(own) and own > limit + 0.05
    assert table("out/winner_map.csv").noise[4] == pytest.approx(tune(ni.GaussianNoise, **setting).test_error)


@pytest.mark.parametrize("teacher", TEACHERS)
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_the_copies_needed_are_the_fewest_that_keep_nine_tenths_of_the_gain(activation, teacher):
    setting = EXAMPLE | {"activation": activation, "teacher": teacher, "samples": 600}
    best, plain = tune(ni.GaussianNoise, copies=60, **setting), tune(None, **setting).test_error
    setting |= {"augmentation": ni.GaussianNoise(best.level), "ridge": best.ridge}
    needed = copies_needed(**setting)
    too_few, enough, limit = plain - predict(copies=[needed - 1, needed, math.inf], **setting).test_error
    assert too_few < 0.9 * limit <= enough


def test_no_number_of_copies_keeps_a_gain_that_does_not_exist():
    assert copies_needed(augmentation=ni.Dropout(0.3), ridge=1e-3, **EXAMPLE) == math.inf


def test_tune_broadcasts():
    grid = tune(ni.GaussianNoise, **EXAMPLE | {"features_per_sample": np.linspace(0.5, 2, 20)}, copies=[[4], [60]])
    assert grid.level.shape == grid.note.shape == (2, 20)
    one = tune(ni.GaussianNoise, **EXAMPLE | {"features_per_sample": 2}, copies=60)
    assert (grid.level[1, -1], grid.ridge[1, -1]) == pytest.approx((one.level, one.ridge))


def test_boundaries_and_ties_are_reported():
    limit, plain = tune(ni.Dropout, copies=math.inf, **EXAMPLE), tune(None, **EXAMPLE)
    assert not limit.unique and "not unique" in limit.note
    assert limit.test_error == pytest.approx(plain.test_error, abs=1e-7)
    finite = tune(ni.Dropout, copies=60, **EXAMPLE)
    assert (finite.level, finite.at_boundary, finite.unique) == (0, True, True)
    heavy = tune(ni.InvertedDropout(0.9), copies=math.inf, **EXAMPLE)
    assert (heavy.ridge, heavy.at_boundary) == (0, True)
    assert tune(ni.GaussianNoise, copies=60, **EXAMPLE).note == ""


@pytest.mark.parametrize(("eta", "margin"), [(1, 0.01), (1, 0.001), (6, 0.1), (0.2, 0.5)])
@pytest.mark.parametrize("augmentation", [ni.GaussianNoise(1), ni.Dropout(0.3), None], ids=repr)
def test_copies_needed_equals_counting(augmentation, eta, margin):
    setting = EXAMPLE | {"augmentation": augmentation, "ridge": 1e-4, "features_per_sample": eta}
    errors = predict(copies=np.append(np.arange(1, 20_000), math.inf), **setting).test_error
    outside = np.flatnonzero(np.abs(errors / errors[-1] - 1) > margin)
    assert copies_needed(margin=margin, **setting) == (outside[-1] + 2 if outside.size else 1)


@pytest.mark.parametrize("kind", [ni.Dropout, ni.InvertedDropout, ni.InputDropout])
@pytest.mark.parametrize("teacher", TEACHERS[:2])
@pytest.mark.parametrize("copies", [5, math.inf])
def test_a_translation_is_called_exact_just_when_it_is(kind, teacher, copies):
    setting = EXAMPLE | {"activation": "relu", "teacher": teacher, "copies": copies}
    found, own = (translate(kind(0.3), ridge=0.01, **setting), predict(augmentation=kind(0.3), ridge=0.01, **setting))
    plain = predict(ridge=found.ridge.value, **setting)
    noisy = predict(augmentation=ni.GaussianNoise(found.noise.value), ridge=0.01, **setting)
    for match, prediction in ((found.ridge, plain), (found.noise, noisy)):
        assert match.test_error == pytest.approx(prediction.test_error)
        assert match.exact == (abs(prediction.test_error - own.test_error) < 1e-10)
    assert found.noise.exact == (kind is ni.InputDropout)


def test_tuned_settings_differ_along_a_curve():
    rows = run("trials=0", "methods=[none,noise]", "noise.std=tuned", "ridge=tuned", "features_per_sample=[0.5,2]")
    for row in rows.itertuples():
        setting = EXAMPLE | {"activation": "relu", "features_per_sample": row.features_per_sample}
        best = tune(AUGMENTATIONS.get(row.method), copies=20, samples=600, **setting)
        assert (row.level, row.ridge) == pytest.approx((best.level, best.ridge), rel=1e-3)
    assert rows.ridge.is_unique


@pytest.mark.parametrize("ridge", ["tuned", "1e-3"])
def test_a_run_tunes_for_its_size_where_the_limit_would_take_an_enormous_strength(ridge):
    setting = "methods=noise", "noise.std=tuned", "copies=inf", "features_per_sample=0.2", "trials=6"
    (row,) = run(*setting, f"ridge={ridge}").itertuples()
    problem = EXAMPLE | {"activation": "relu", "features_per_sample": 0.2, "copies": math.inf}
    problem["ridge"] = None if ridge == "tuned" else float(ridge)
    limit, finite = (tune(ni.GaussianNoise, samples=samples, **problem) for samples in (math.inf, 600))
    assert row.level == pytest.approx(finite.level, rel=1e-3) and row.level < 5 < limit.level
    assert row.test_error_theory_finite == pytest.approx(finite.test_error, rel=1e-6)
    assert row.agrees


@pytest.mark.slow
def test_the_verdict_is_confirmed_by_training(capsys):
    rows = run("experiment=verdict", "input_dim=100", "trials=12", "maps=3").set_index("method")
    assert rows.test_error_theory.round(3).to_dict() == {"none": 0.300, "noise": 0.277, "dropout": 0.300}
    assert "The winner is noise" in capsys.readouterr().out
    first, noise = table("out/verdict.csv").iloc[0], rows.loc["noise"]
    interval = stats.t.interval(0.95, 11, -noise.test_error_diff, noise.test_error_diff_se)
    assert (first.gain_low, first.gain_high) == pytest.approx(interval, rel=1e-6)
    cell = table("out/winner_map.csv").iloc[4]
    best = tune(ni.GaussianNoise, copies=60, **EXAMPLE)
    assert (cell.winner, cell.margin) == ("noise", pytest.approx(cell.none - best.test_error))


@pytest.mark.parametrize(
    "settings",
    [
        ["methods=[none,dropout]"],
        ["methods=[none,dropout]", "dropout.rate=0.3"],
        ["methods=[none,noise,input_dropout]"],
        ["trials=1"],
    ],
)
@pytest.mark.quick_cases(1)
def test_the_verdict_admits_a_draw(settings):
    run("experiment=verdict", "input_dim=100", "trials=5", "maps=0", *settings)
    assert "no clear difference" in (summary := Path("out/summary.txt").read_text()) and "The winner" not in summary


def test_strength_0_needs_no_copies():
    run("experiment=verdict", "trials=0", "maps=0", "methods=[none,dropout,inverted_dropout]")
    assert table("out/verdict.csv").copies_needed.isna().all()
