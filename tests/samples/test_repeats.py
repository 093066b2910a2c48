"""Samples that repeat are found, and stay together for every way in. Labels are coin flips, so 0.5 is right."""

import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import torch
from PIL import Image
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, make_blobs
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from oracles import distance, problem
from runs import run, table
from torch_noiseinj.estimator import AugmentedLogisticClassifier, AugmentedRidgeClassifier, AugmentedRidgeRegressor
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out
from torch_noiseinj.fit.selection.folds import Folds
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.samples.partitions import Units, jackknife_blocks, random_split, with_repeats
from torch_noiseinj.samples.repeats import Comparable, find_repeats, near

QUICK = {"methods": ["none"], "num_features": 150, "trials": 4, "learning_curves": False, "baselines": False}
RUN = ["methods=none", "num_features=150", "trials=4", "learning_curves=false", "baselines=false", "device=cpu"]
TABLE = ["data=table", "data.path=t.csv", "data.target=y", *RUN]


def repeated(samples, copies, inputs=10, jitter=0.0, seed=0):
    """Shuffled rows, their labels, and the sample that each is a copy of."""
    rng = np.random.default_rng(seed)
    origin = rng.permutation(np.repeat(np.arange(samples), copies))
    x = rng.normal(size=(samples, inputs))[origin] + jitter * rng.normal(size=(len(origin), inputs))
    return x, rng.permutation(np.arange(samples) % 2)[origin], origin


def found(x, y, classifies=True):
    targets = class_targets(y, y.max() + 1) if classifies else y[:, None]
    return find_repeats(Comparable.of(x), targets, classifies).duplicates


def stay_together(labels, origin):
    return pd.Series(labels).groupby(origin).nunique().max() == 1


def assert_is_chance(error, samples):
    """Within three standard errors of a mean over so many independent samples."""
    assert error == pytest.approx(0.5, abs=3 * 0.5 / math.sqrt(samples))


@pytest.mark.parametrize(
    ("samples", "copies", "inputs", "jitter"),
    [
        (40, 30, 10, 0),
        (40, 30, 2, 0),
        (10, 30, 10, 0),
        (12, 30, 10, 1e-4),
        (150, 2, 1, 0),
        (150, 2, 10, 0.1),
        (40, 20, 5, 0.03),
        (60, 3, 2000, 0.3),
    ],
)
def test_exact_and_near_repeats_are_found(samples, copies, inputs, jitter):
    x, y, origin = repeated(samples, copies, inputs, jitter)
    labels = found(x, y)
    assert stay_together(labels, origin)
    assert labels.max() + 1 >= (0.75 if jitter else 1) * samples  # neighbouring clusters may merge, which is safe


def test_repeats_are_found_whatever_the_columns_units():
    x, y, origin = repeated(80, 3, jitter=0.01)
    assert stay_together(found(x * np.geomspace(1e-4, 1e6, 10) + 100, y), origin)


def test_a_few_repeats_among_many_distinct_rows_are_found():
    x, y, _ = repeated(600, 1)
    labels = found(np.r_[x, x[:1], x[1:11] + 1e-3], np.r_[y, y[:11]])
    assert labels.max() + 1 == 600 and labels[600:].tolist() == labels[:11].tolist()


def test_many_rows_are_searched_in_cells(monkeypatch):
    monkeypatch.setattr(near, "_CELL_ROWS", 200)
    x, y, origin = repeated(500, 2, jitter=0.01)
    assert stay_together(found(x, y), origin)


def test_copied_rows_of_discrete_inputs_are_told_by_their_measured_target():
    rng, origin = np.random.default_rng(0), np.repeat(np.arange(200), 2)
    x, y = rng.integers(3, size=(200, 3))[origin], rng.normal(size=200)[origin]
    assert found(x, y, classifies=False).tolist() == origin.tolist()


@pytest.mark.parametrize("differing", ["date", "source"])
@pytest.mark.parametrize("copied", ["numbers", "text"])
def test_copies_that_differ_in_a_bookkeeping_column_are_repeats(copied, differing):
    rng, (x, y, origin) = np.random.default_rng(0), repeated(150, 4, 8)
    texts = np.array([" ".join(f"w{word}" for word in rng.integers(500, size=8)) for _ in range(150)])
    frame = pd.DataFrame(x).add_prefix("x") if copied == "numbers" else pd.DataFrame({"text": texts[origin]})
    days = rng.integers(700, size=600)
    added = {"days": days, "sine": np.sin(days), "cosine": np.cos(days)} if differing == "date" else {}
    frame = frame.assign(source=rng.choice([*"abc"], 600), **added)
    labels = find_repeats(Comparable.of_table(frame, ["text"] * (copied == "text")), class_targets(y, 2), True)
    assert stay_together(labels.duplicates, origin)


def test_copies_are_found_within_a_few_regimes_and_in_a_jittered_rare_class():
    rng, (x, y, origin) = np.random.default_rng(0), repeated(300, 2, jitter=0.01)
    labels = found(x + 10 * rng.normal(size=(10, 10))[origin % 10], y)
    assert stay_together(labels, origin) and labels.max() > 250
    origin = np.r_[np.arange(180), np.repeat(np.arange(180, 190), 18)]
    x = rng.normal(size=(190, 10))[origin] + 0.02 * rng.normal(size=(360, 10))
    assert stay_together(found(x, (origin >= 180).astype(int)), origin)


def test_texts_with_a_changed_word_or_case_are_repeats():
    rng, origin = np.random.default_rng(0), np.repeat(np.arange(60), 3)
    words = rng.integers(400, size=(60, 12))[origin]
    words[:, 0] = rng.integers(400, size=180)
    texts = [" ".join(f"{'wW'[row % 2]}{word}" for word in each) for row, each in enumerate(words)]
    assert stay_together(found(texts, origin % 2), origin)


def ordinary_data():
    rng = np.random.default_rng(0)
    settings = rng.integers(3, size=(270, 2))
    inputs = {
        "gaussian in 1": rng.normal(size=(500, 1)),
        "gaussian in 30": rng.normal(size=(500, 30)),
        "heavy tails": rng.standard_cauchy((500, 4)),
        "rounded": rng.normal(size=(500, 2)).round(1),
        "ages": rng.integers(18, 80, size=(500, 1)),
        "7 flags": rng.integers(2, size=(800, 7)),
        "12 flags": rng.integers(2, size=(800, 12)),
        "flags and a number": np.c_[rng.normal(size=(800, 1)), rng.integers(2, size=(800, 8))],
        "one-hot": np.hstack([np.eye(3)[rng.integers(3, size=800)] for _ in range(5)]),
        "sparse one-hot": scipy.sparse.csr_array(np.hstack([np.eye(4)[rng.integers(4, size=800)] for _ in range(4)])),
        "answers that follow one trait": rng.integers(2, size=(600, 1)) ^ (rng.random((600, 10)) < 0.1),
        "ten regimes": rng.normal(size=(10, 10))[rng.integers(10, size=600)] + 0.1 * rng.normal(size=(600, 10)),
        "a joined table": np.c_[rng.normal(size=(60, 8))[rng.integers(60, size=600)], 9 * rng.normal(size=(600, 5))],
        "a grid run twice": np.array([*itertools.product(range(5), repeat=3)] * 2),
        "a few settings": settings,
        "with derived columns": np.c_[settings, settings**2, settings.prod(1), settings.sum(1)],
        "measured settings": settings + 0.01 * rng.normal(size=settings.shape),
        "a fraction of a grid": np.tile(scipy.linalg.hadamard(16)[:, 1:], (5, 1)),
    }
    yield from (pytest.param(x, rng.integers(2, size=x.shape[0]), id=name) for name, x in inputs.items())
    for load in (load_digits, load_breast_cancer, load_iris):
        yield pytest.param(*load(return_X_y=True), id=load.__name__)
    for classes in (3, 60):
        blobs = make_blobs(600, 10, centers=classes, cluster_std=0.01, random_state=0)
        yield pytest.param(*blobs, id=f"{classes} tight classes")


@pytest.mark.parametrize(("x", "y"), list(ordinary_data()))
def test_what_repeats_by_chance_or_by_design_is_not_grouped(x, y):
    assert found(x, y) is None


def shops(kind):
    """Ten sales in each of 80 shops, whose inputs describe the shop."""
    rng, shop = np.random.default_rng(0), np.random.default_rng(1).permutation(800) % 80
    one_hot = np.c_[np.eye(80)[shop], np.eye(16)[shop // 5]]
    described = rng.normal(size=(80, 6))[shop]
    x = {
        "shop and region": one_hot,
        "shop, region and a measurement": np.c_[one_hot, rng.normal(size=800)],
        "attributes": described,
        "attributes and a measurement": np.c_[described, rng.normal(size=800) / 3],
    }[kind]
    return x, rng.normal(size=80)[shop] + 0.1 * rng.normal(size=800), shop


@pytest.mark.parametrize(
    "kind", ["shop and region", "shop, region and a measurement", "attributes", "attributes and a measurement"]
)
def test_rows_with_the_same_inputs_and_their_own_targets_are_no_repeats(kind):
    x, y, shop = shops(kind)
    assert found(x, y, classifies=False) is None
    noisy_classes = (y > 0) ^ (np.random.default_rng(2).random(800) < 0.15)
    assert found(x, noisy_classes.astype(int)) is None
    if "region" in kind:  # a region follows from its shop, and so is no evidence of copying
        assert found(x, shop % 2) is None


def test_an_estimator_holds_out_rows_with_the_same_inputs_together_only_if_told_to():
    x, y, shop = shops("attributes")
    model = AugmentedRidgeRegressor(200, method="none", ridge=np.geomspace(1e-6, 100, 9), random_state=0)
    assert model.fit(x, y).score(x, y) > 0.98 and model.cv_error_ < 0.02
    assert model.fit(x, y, groups=shop).cv_error_ > 0.7 * y.var()
    assert model.set_params(repeats="same_inputs").fit(x, y).cv_error_ > 0.7 * y.var()


def test_near_duplicates_are_repeats_even_if_their_targets_differ():
    x, _, origin = repeated(100, 3, jitter=0.02)
    rng = np.random.default_rng(0)
    assert stay_together(found(x, rng.normal(size=100)[origin] + 0.1 * rng.normal(size=300), False), origin)


def test_a_table_of_a_few_settings_is_learnt_exactly():
    settings = pd.DataFrame([*itertools.product(["low", "mid", "high"], [10, 20, 40, 80])] * 15, columns=["a", "b"])
    result = ni.compare(settings.assign(y=(settings.a == "mid") ^ (settings.b == 40)), "y", **QUICK)
    assert result.table.test_error[0] == 0


@pytest.mark.parametrize(("samples", "copies", "jitter"), [(40, 10, 0), (150, 2, 0), (100, 3, 0.02)])
def test_a_table_with_repeats_scores_chance_with_the_standard_error_of_its_samples(samples, copies, jitter):
    x, y, origin = repeated(samples, copies, jitter=jitter)
    pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv("t.csv", index=False)
    (row,) = run(*TABLE).itertuples()
    assert_is_chance(row.test_error, samples)
    assert_is_chance(row.test_error_estimated, 0.75 * samples)
    assert row.test_error_se > 0.9 * 0.5 / math.sqrt(samples)
    splits = table("out/splits.csv")
    assert all(stay_together(splits[f"trial_{index}"].to_numpy(), origin) for index in range(4))
    assert "data.repeats=independent" in Path("out/summary.txt").read_text()


def test_repeats_can_be_declared_independent():
    x, y, _ = repeated(40, 10)
    assert ni.compare(x, y, data={"repeats": "independent"}, **QUICK).table.test_error[0] == 0


def test_with_every_row_twice_tuning_finds_the_ridge_of_the_single_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 10))
    y = x[:, 0] + 2 * rng.normal(size=100)
    model = AugmentedRidgeRegressor(200, method="none", ridge=np.geomspace(1e-5, 100, 15), random_state=0)
    once = model.fit(x, y).cv_errors_
    np.testing.assert_allclose(model.fit(np.r_[x, x], np.r_[y, y]).cv_errors_, once, rtol=1e-6)


@pytest.mark.parametrize("kind", [AugmentedRidgeClassifier, AugmentedLogisticClassifier])
def test_an_estimator_is_not_fooled_by_oversampling(kind):
    x, _, _ = repeated(200, 1)
    rows = np.r_[np.arange(160), np.tile(np.arange(160, 200), 4)]
    model = kind(150, level=[0, 0.1], copies=2, ridge=[1e-3, 1e-2], random_state=0)
    assert model.fit(x[rows], rows >= 160).cv_error_ > 0.5 - 3 * 0.5 * math.sqrt(1 / 160 + 1 / 40) / 2
    assert model.set_params(repeats="independent").fit(x[rows], rows >= 160).cv_error_ < 0.25


@pytest.mark.parametrize("augmentation", [None, ni.GaussianNoise(0.5)], ids=str)
def test_leaving_a_sample_out_with_its_repeats_equals_refits(augmentation):
    (x, y), rng = problem(30, 4, 2), np.random.default_rng(0)
    units, weights = Units.of(rng.integers(14, size=30)), rng.uniform(0.2, 2, 30)
    design = checked_design(ni.RandomFeatures(4, 40, seed=1), x, augmentation, 2)
    predictions = leave_one_out.rank_one(design, Targets(y, torch.tensor(weights), True), 1, repeats=units)([1e-4, 0.3])
    rows = design.materialised(1)[0]
    for (index, ridge), unit in itertools.product(enumerate([1e-4, 0.3]), range(units.size)):
        kept = units.labels != unit
        refit = Ridge(weights.sum() * ridge, solver="svd").fit(rows[kept], y[kept], weights[kept])
        assert distance(predictions[index, ~kept], refit.predict(design.clean(x[~kept]))) < 1e-8


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_no_split_or_fold_parts_a_group_a_time_or_a_repeat(seed, timed):
    rng = np.random.default_rng(seed)
    given, repeats = (
        rng.integers([12, 300][seed % 2], size=300),
        Units.of(rng.integers(100 + 900 * (seed > 3), size=300)).labels,
    )
    units = with_repeats(Units.of(given, timed), repeats)
    divisions = [Folds.of(units, 5, seed).parts] + ([] if timed else [random_split(units, units.size // 4, None, rng)])
    for parts in divisions:
        rows, part = np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
        assert len(parts) > 1 and stay_together(part, given[rows]) and stay_together(part, repeats[rows])
        assert set(repeats[rows]) == set(repeats)
    blocks = jackknife_blocks(units, rng)
    rows, block = np.concatenate(blocks), np.repeat(np.arange(len(blocks)), list(map(len, blocks)))
    assert sorted(rows) == list(range(300)) and stay_together(block, repeats[rows])


@pytest.mark.parametrize("groups", [np.arange(400), np.arange(400) % 12], ids=["merged", "too few to merge"])
def test_repeats_in_different_groups_do_not_leak(groups):
    x, y, _ = repeated(100, 4)
    (row,) = ni.compare(x, y, groups=groups, **QUICK).table.itertuples()
    assert_is_chance(row.test_error, 100)
    assert_is_chance(row.test_error_estimated, 75)
    model = AugmentedRidgeClassifier(150, method="none", ridge=[1e-3], random_state=0)
    assert_is_chance(model.fit(x, y, groups=groups).cv_error_, 100)


def test_a_series_is_not_tested_on_repeats_of_its_past():
    x, y, _ = repeated(200, 1)
    rows = np.r_[np.arange(150), np.ravel([np.arange(150, 200), np.arange(50)], "F")]
    frame = pd.DataFrame(x[rows]).add_prefix("x").assign(day=pd.date_range("2024-01-01", periods=250), y=y[rows])
    frame.to_csv("t.csv", index=False)
    run(*TABLE)
    tested = table("out/splits.csv").query("trial_0 == 'test'").position
    assert tested.tolist() == [position for position in range(188, 250) if rows[position] >= 150]


def test_images_that_were_saved_again_stay_together():
    rng = np.random.default_rng(0)
    for sample in range(60):
        folder = Path("photos", "ab"[sample % 2])
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(4, 4), dtype=np.uint8)).resize((16, 16))
        for name, settings in (("png", {}), ("a.jpg", {"quality": 90}), ("b.jpg", {"quality": 60})):
            image.save(folder / f"{sample}.{name}", **settings)
    run("data=images", "data.path=photos", *RUN, "methods=[none,shift]", "copies=2", "trials=2")
    splits = table("out/splits.csv")
    assert stay_together(splits.trial_0.to_numpy(), splits.file.str.partition(".")[0])


@pytest.mark.parametrize("way_in", ["words", "sparse", "network"])
def test_repeated_texts_score_chance(way_in):
    rng, (_, y, origin) = np.random.default_rng(0), repeated(80, 4)
    words = rng.integers(600, size=(80, 10))[origin]
    texts = [" ".join(f"w{word}" for word in each) for each in words]

    def bags(batch):
        return torch.stack(
            [torch.bincount(torch.tensor([int(w[1:]) for w in t.split()]), minlength=600) for t in batch]
        )

    x = scipy.sparse.csr_array(bags(texts).numpy()) if way_in == "sparse" else texts
    features = (lambda batch: bags(batch).float()) if way_in == "network" else None
    methods = ["none"] if way_in == "network" else {"drop": ni.InputDropout(0.3)}
    result = ni.compare(x, y, methods, copies=2, features=features, trials=2, ridge=0.01, learning_curves=False)
    assert_is_chance(result.table.test_error[0], 40)


def test_an_own_test_part_is_also_scored_without_its_repeats():
    x, y, _ = repeated(260, 1)
    train, test, keys = np.arange(60), np.arange(30, 260), QUICK | {"ridge": 1e-3}
    result = ni.compare(x[train], y[train], test=(x[test], y[test]), **keys)
    (whole,), (new,) = (
        each.table.itertuples() for each in (result, ni.compare(x[train], y[train], test=(x[60:], y[60:]), **keys))
    )
    assert (whole.test_error_without_repeats, whole.test_error_without_repeats_se) == (
        new.test_error,
        new.test_error_se,
    )
    assert whole.test_error == pytest.approx(new.test_error * 200 / 230)
    assert "Of the 230 test rows, 30 repeat" in result.verdict and f"{new.test_error:.4f}" in result.verdict
    assert not hasattr(new, "test_error_without_repeats")


def test_repeats_within_an_own_test_part_count_once_in_its_standard_error():
    x, y, _ = repeated(160, 1)
    once, often = (
        ni.compare(x[:60], y[:60], test=(x[rows], y[rows]), **QUICK).table.test_error_se[0]
        for rows in (np.arange(60, 160), np.tile(np.arange(60, 160), 9))
    )
    assert often == pytest.approx(once)


def test_too_few_different_samples_are_refused_with_the_key_that_overrules_it():
    x, y, _ = repeated(2, 20)
    with pytest.raises(ValueError, match=r"2 different samples.*data.repeats=independent"):
        ni.compare(x, y, **QUICK)
