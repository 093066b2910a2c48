"""The recipes of docs/architecture.md, each applied to a copy of the package."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageColor
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from runs import events, noiseinj, table
from torch_noiseinj._util.streams import Stream, derive_seed, numpy_stream

ROOT = Path(__file__).parents[2]
RECIPES = dict(
    re.findall(r"### An? ([\w ]+)\n(.*?)(?=\n### |\Z)", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
)
STEP = r"(?:(?:Add to|Create|Change) `([^`]*)`:\n\n)?```(python|diff)\n(.*?)```"
SMALL = ["copies=3", "trials=2", "device=cpu", "num_features=[10,30]", "tuning.ridge=[1e-3,0.1,10]"]
SYNTHETIC = [*SMALL, "input_dim=10", "samples_per_dim=4", "test_samples=200"]
HOUSES = ["data=table", f"data.path={ROOT / 'tests/stored/format1/houses.csv'}", "data.target=price", *SMALL]
# Runs several commands in one process, and prints how each ended.
DRIVER = """
import gc, json, sys
gc.disable()  # while the libraries load
from torch_noiseinj import cli
from torch_noiseinj.report.figures import plots
gc.enable()
gc.freeze()
assert "copy" in cli.command.CONF.parts
endings = []
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        endings.append(cli.main())
    except SystemExit as stop:
        endings.append(stop.code)
    plots.rendered = lambda figure, kind: open("out/results.png", "rb").read()  # only the first is looked at
print(json.dumps(endings))
"""


def apply(recipe, also):
    """Make a recipe's changes in the copy. A block that names no file is for the same one as the block before."""
    for name, language, block in re.findall(STEP, recipe, re.DOTALL):
        if name:
            path = Path("copy", name)
        text = path.read_text("utf-8") if path.exists() else ""
        if language == "python":
            text += f"\n\n{block}\n{also}\n"
        else:
            old, new = ("".join(line[1:] for line in block.splitlines(True) if line[0] != sign) for sign in "+-")
            assert text.count(old) == 1
            text = text.replace(old, new)
        path.write_text(text, "utf-8")


def follow(kind, size, *more, also=""):
    """Run the recipe's command into ``out``, and then ``more``. Return the error of each of those, or ``None``."""
    for name in ("torch_noiseinj", "conf"):
        shutil.copytree(ROOT / name, Path("copy", name))
    apply(RECIPES[kind], also)
    command = re.search(r"```sh\nnoiseinj (.*)", RECIPES[kind])[1]
    commands = json.dumps([[*shlex.split(command), *size, "out=out"], *more])
    environment = os.environ | {"PYTHONPATH": str(Path("copy").resolve())}
    done = subprocess.run([sys.executable, "-c", DRIVER, commands], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, *endings = json.loads(done.stdout.splitlines()[-1])
    assert first is None
    return endings


def assert_logged(run, tag, values):
    np.testing.assert_allclose([value for _, value in events("out/tensorboard")[run][tag]], values, rtol=1e-6)


def assert_drawn(*colours):
    pixels = np.array([pixel for _, pixel in Image.open("out/results.png").convert("RGB").getcolors(10**6)])
    for colour in colours:  # thin lines blend with the background
        assert np.abs(pixels - ImageColor.getrgb(colour)).max(1).min() < 20


def test_there_is_a_recipe_for_each_kind():
    assert list(RECIPES) == ["swept key", "solver", "augmentation", "feature map", "data source", "loss", "metric"]


@pytest.mark.slow
def test_a_swept_key():
    shutil.copytree(ROOT / "tests/stored/format1/synthetic", "old", ignore=shutil.ignore_patterns("*.csv"))
    sweep = ["-m", *SYNTHETIC, "methods=none", "activation=tanh", "ridge=0.1,1", "weight_scale=[1,3]", "out=sweep"]
    grown, shrunk, negative, old, swept = follow(
        "swept key",
        SYNTHETIC,
        ["out=out", "weight_scale=[1,2,3]"],
        ["out=out", "weight_scale=1"],
        ["weight_scale=-1"],
        ["out=old", "weight_scale=[1,2]"],
        sweep,
    )
    assert grown is old is swept is None
    assert "weight_scale was [1.0, 2.0, 3.0], is now [1.0]" in shrunk and "weight_scale must be" in negative
    rows = table("out/results.csv")
    assert rows.theory.tolist() == ["closed_form" if scale == 1 else "sampled" for scale in rows.weight_scale]
    assert set(table("old/results.csv").weight_scale) == {1, 2}
    assert sorted(table("sweep/results.csv").groupby(["weight_scale", "ridge"]).groups) == [
        (1, 0.1),
        (1, 1),
        (3, 0.1),
        (3, 1),
    ]
    assert "weight scale" in Path("out/results.md").read_text("utf-8")

    train_errors = []
    for index in range(2):
        seed = derive_seed(0, Stream.TRIAL, index)
        x = numpy_stream(seed, Stream.TRAIN).standard_normal((40, 10))
        y = np.sign(x @ numpy_stream(seed, Stream.TEACHER).standard_normal(10))
        features = np.tanh(3 * x @ ni.RandomFeatures(10, 10, seed=seed).F.numpy())
        residuals = Ridge(40 * 1e-3, fit_intercept=False).fit(features, y).predict(features) - y
        train_errors.append(np.mean(residuals**2) / 2)
    plain = rows.query("weight_scale == 3 and method == 'none'")
    assert plain.train_error.iloc[0] == pytest.approx(np.mean(train_errors))
    assert_logged("none/empirical", "results/weight_scale_3/test_error_vs_features_per_sample_x1000", plain.test_error)


@pytest.mark.slow
def test_a_solver():
    limit, closed_form = follow(
        "solver", SYNTHETIC, ["solver=lsqr", *SYNTHETIC, "copies=inf"], [*SYNTHETIC, "out=closed_form"]
    )
    assert "solver=lsqr needs" in limit and closed_form is None
    rows, expected = table("out/results.csv"), table("closed_form/results.csv")
    assert set(rows.solver) == {"lsqr"}
    assert json.loads(Path("out/trials/000000.json").read_text())["measurements"][0]["solver"] == "lsqr"
    np.testing.assert_allclose(rows[["train_error", "test_error"]], expected[["train_error", "test_error"]], rtol=1e-6)


@pytest.mark.slow
def test_an_augmentation():
    shutil.copytree(ROOT / "tests/stored/format1/synthetic", "old", ignore=shutil.ignore_patterns("*.csv"))
    limit, theory, on_table, grown, unused = follow(
        "augmentation",
        SYNTHETIC,
        ["methods=uniform", "copies=inf"],
        ["methods=uniform", "trials=0", "input_dim=10", "features_per_sample=1", "out=theory"],
        [*HOUSES, "methods=[none,uniform]", "out=table"],
        ["out=old", "methods=[none,noise,dropout,uniform]"],
        ["experiment=fig4", "trials=0", "features_per_sample=1", "out=unused"],
    )
    assert re.search("copies=inf.*UniformNoise defines no law", limit)
    assert theory is on_table is grown is unused is None
    noiseinj("report", "unused")  # this package lacks the augmentation
    rows = table("out/results.csv")
    assert set(rows.theory[rows.method == "uniform"]) <= {"sampled", "closed_form"} and rows.theory.notna().all()
    assert set(rows.level[rows.tuned == "level"]) <= {0, 0.5, 1, 2}
    fixed = rows[(rows.method == "uniform") & rows.tuned.isna()]
    assert (fixed.train_error.to_numpy() > rows.train_error[:2].to_numpy()).all()
    assert_logged("uniform reach=0.5/empirical", "results/test_error_vs_features_per_sample_x1000", fixed.test_error)
    assert_drawn("#7B3294")
    assert "uniform" in set(table("table/verdict.csv").method) & set(table("old/results.csv").method)


@pytest.mark.slow
def test_a_feature_map():
    houses = ROOT / "tests/stored/format1/houses.csv"
    dropout, on_table, predicted = follow(
        "feature map",
        SYNTHETIC,
        ["features=fourier"],
        [*HOUSES, "features=fourier", "methods=none", "out=table"],
        ["predict", "table", str(houses), "--out", "predicted.csv"],
    )
    assert re.search("dropout.*cannot be used with features=fourier", dropout)
    assert on_table is predicted is None
    rows = table("out/results.csv")
    assert (rows.theory == "sampled").tolist() == (rows.features == "fourier").tolist()
    own = rows.query("features == 'fourier' and method == 'noise'")
    assert_logged("noise std=0.5/empirical", "results/fourier/test_error_vs_features_per_sample_x1000", own.test_error)
    assert_drawn("#0072B2", "#009E73")

    frame, model = table(houses), np.load("table/model.npz")
    numbers = frame.drop(columns=["price", "kind"])
    indicators = pd.get_dummies(frame.kind).astype(float)
    x = np.c_[(numbers - numbers.mean()) / numbers.std(ddof=0), indicators - indicators.mean()]
    features = np.cos(x @ model["features.frequencies"] + model["features.phases"])
    ridge = json.loads(model["metadata"].item())["training"]["ridge"]
    expected = Ridge(len(x) * ridge).fit(features, frame.price).predict(features)
    np.testing.assert_allclose(table("predicted.csv").prediction, expected, rtol=1e-7)


@pytest.mark.slow
def test_a_data_source():
    (grown,) = follow("data source", SMALL, ["out=out", "trials=3"])
    assert grown is None
    rows = table("out/results.csv")
    assert (set(rows.data), set(rows.trials), set(rows.samples)) == ({"rings"}, {3}, {100})
    assert (rows.query("num_features == 30").test_error < 0.15).all()
    tag = "results/test_error_vs_features_per_sample_x1000"
    assert_logged("none/empirical", tag, rows.query("method == 'none'").test_error)
    assert_drawn("#0072B2", "#D55E00")
    assert Path("out/learning_curves.png").exists()


@pytest.mark.slow
def test_a_loss():
    limit, by_sgd, tuned = follow(
        "loss",
        SYNTHETIC,
        ["loss=pseudo_huber", "copies=inf"],
        ["loss=pseudo_huber", "solver=sgd", "sgd.steps=50", "trials=1", "input_dim=10", "out=sgd"],
        [*HOUSES, "loss=pseudo_huber", "methods=[none,noise]", "tuning.std=[0.1,1]", "out=table"],
    )
    assert "copies=inf with loss=pseudo_huber needs entries that are perturbed independently" in limit
    assert by_sgd is tuned is None
    assert "5-fold" in Path("table/summary.txt").read_text("utf-8")
    squared, own = (table("out/results.csv").query(f"loss == '{name}'") for name in ("squared", "pseudo_huber"))
    ratios = own.train_error.to_numpy() / squared.train_error.to_numpy()
    assert ((ratios > 0.7) & (ratios < 1)).all()  # it lies just below the squared loss
    tag = "results/pseudo_huber/test_error_vs_features_per_sample_x1000"
    assert_logged("none/empirical", tag, own.query("method == 'none'").test_error)
    assert_drawn("#0072B2", "#D55E00")


@pytest.mark.slow
def test_a_metric():
    undefined = 'register(Metric("undefined", "regression", "", lambda *_: float("nan")))'
    other_task, unusable = follow(
        "metric", SYNTHETIC, ["metric=hits"], [*SYNTHETIC, "teacher=relu", "metric=undefined"], also=undefined
    )
    assert "test_undefined is undefined" in unusable
    assert table("out/results.csv").test_undefined.isna().all()
    assert "metric=hits is not for classification" in other_task
    rows, shares = table("out/results.csv"), []
    for index in range(2):
        seed = derive_seed(0, Stream.TRIAL, index)
        direction = numpy_stream(seed, Stream.TEACHER).standard_normal(10)
        x, x_test = (
            numpy_stream(seed, Stream.TRAIN).standard_normal((40, 10)),
            numpy_stream(seed, Stream.TEST).standard_normal((200, 10)),
        )
        y, y_test = (np.maximum(each @ direction / np.linalg.norm(direction), 0) for each in (x, x_test))
        chosen = json.loads(Path(f"out/trials/{index:06d}.json").read_text())["measurements"][0]
        model = ni.RandomFeatures(10, 10, seed=seed)
        features = model.features(x).numpy()

        def hits_without_each(ridge, features=features, y=y):
            fits = (
                Ridge(40 * ridge, fit_intercept=False).fit(np.delete(features, i, 0), np.delete(y, i))
                for i in range(40)
            )
            return np.mean([abs(fit.predict(features[i, None])[0] - y[i]) < 0.5 for i, fit in enumerate(fits)])

        best = max(map(hits_without_each, [1e-3, 0.1, 10]))
        assert hits_without_each(chosen["ridge"]) == pytest.approx(best) and chosen["estimate"] <= best + 1e-12
        ni.fit_ridge(model, x, y, ridge=chosen["ridge"])
        shares.append(float(((model(x_test) - torch.tensor(y_test)).abs() < 0.5).double().mean()))
    assert rows.test_hits[0] == pytest.approx(np.mean(shares))
    for _, contest in table("out/verdict.csv").groupby("problem"):
        assert contest.test_hits.is_monotonic_decreasing
        plain = contest.test_hits[contest.gain.isna()].item()
        np.testing.assert_allclose(contest.gain.fillna(0), contest.test_hits - plain, atol=1e-7)
    assert_logged("none/empirical", "results/test_hits_vs_features_per_sample_x1000", rows.test_hits[:2])
    assert_drawn("#0072B2", "#D55E00")
