import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from runs import run, source_of, stored, table
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.samples.partitions import Units, random_split

RUN = ["data=table", "data.path=t.csv", "data.target=y", "num_features=20", "methods=none", "trials=2", "device=cpu"]
RUN += ["learning_curves=false", "baselines=false"]
WITH_TEST = [*RUN, "data.test_path=test.csv"]


def subjects(count=100, jitter=0.02):
    """Five measurements of each subject, whose label is the flip of a coin."""
    rng, subject = np.random.default_rng(0), np.repeat(np.arange(count), 5)
    frame = pd.DataFrame(rng.normal(size=(count, 8))[subject] + jitter * rng.normal(size=(5 * count, 8)))
    labels = rng.choice(["heads", "tails"], count)[subject]
    return frame.add_prefix("x").assign(subject=[f"s{each}" for each in subject], y=labels)


def line(rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=rows), "b": rng.normal(size=rows)})
    return frame.assign(y=frame.a + rng.normal(size=rows))


@pytest.mark.parametrize("seed", range(20))
def test_a_stratified_split_gives_each_class_its_share(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 30, rng.integers(2, 8))
    classes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    count = int(rng.integers(1, len(classes)))
    train, test = random_split(Units(np.arange(len(classes))), count, classes, rng)
    assert (len(test), sorted([*train, *test])) == (count, list(range(len(classes))))
    assert (abs(np.bincount(classes[test], minlength=len(sizes)) - sizes * count / len(classes)) < 1).all()


def test_the_stored_splits_rebuild_each_trial():
    frame = line(60).assign(y=["rare"] * 8 + ["common"] * 52)
    frame.loc[20, "y"] = None
    frame.to_csv("t.csv", index=False)
    run(*RUN, "trials=3")
    splits = table("out/splits.csv")
    assert splits.position.tolist() == (splits.line - 2).tolist() == [*range(20), *range(21, 60)]
    for index in range(3):
        split = source_of().split(derive_seed(0, Stream.TRIAL, index), None)
        train, test = (frame.iloc[splits.position[splits[f"trial_{index}"] == part]] for part in ("train", "test"))
        np.testing.assert_allclose(sorted(split.x_test[:, 0]), sorted((test.a - train.a.mean()) / train.a.std(ddof=0)))
        assert (test.y == "rare").sum() in (2, 3)


@pytest.mark.parametrize("keys", [["data.group=patient"], [], ["data.drop=[patient]"]], ids=str)
@pytest.mark.quick_cases(1)
def test_the_rows_of_a_patient_stay_together_whether_or_not_the_user_names_them(keys, capsys):
    frame = subjects(jitter=0.7).rename(columns={"subject": "patient"})
    frame.to_csv("t.csv", index=False)
    (row,) = run(*RUN, "num_features=200", "baselines=true", *keys).itertuples()
    assert row.input_dim == (8 if keys else 108)
    assert row.test_error == pytest.approx(0.5, abs=3 * 0.5 / math.sqrt(50))
    assert row.test_error_estimated == pytest.approx(0.5, abs=3 * 0.5 / math.sqrt(75))
    printed = capsys.readouterr().out
    assert "5-fold by group" in printed and ("data.split=random" in printed) == ("data.group=patient" not in keys)
    assert (table("out/splits.csv").groupby(frame.patient)[["trial_0", "trial_1"]].nunique() == 1).all(axis=None)


def test_a_random_split_of_subjects_can_be_asked_for():
    subjects(jitter=0.7).to_csv("t.csv", index=False)
    assert run(*RUN, "features=identity", "data.split=random").test_error[0] < 0.1


def test_the_standard_error_counts_the_chance_in_a_tables_class_shares():
    """Every stratified split gives a constant the same error, but another table would have other shares."""
    line(100).assign(y=np.arange(100) < 40).to_csv("t.csv", index=False)
    (row,) = run(*RUN, "ridge=1e6", "trials=12").itertuples()
    binomial = math.sqrt(0.4 * 0.6 / 100)
    assert (row.test_error, row.test_error_se) == (0.4, pytest.approx(binomial, rel=3 / math.sqrt(38 * 12) + 0.05))


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%Y%m%d"])
@pytest.mark.quick_cases(1)
def test_with_a_time_the_latest_rows_are_tested(spelling, capsys):
    days = np.random.default_rng(0).permutation(80) // 2
    line(80).assign(day=(pd.Timestamp("2023-12-20") + pd.to_timedelta(days, "D")).strftime(spelling)).to_csv(
        "t.csv", index=False
    )
    run(*RUN, "data.time=day", "baselines=true")
    splits = table("out/splits.csv")
    assert (splits.trial_0 == "test").tolist() == (splits.trial_1 == "test").tolist() == (days >= 30).tolist()
    assert "5-fold in time order" in capsys.readouterr().out


def test_a_test_file_is_scored_by_a_fit_on_all_training_rows():
    train, test = line(60), line(400, 1)
    train.to_csv("t.csv", index=False)
    test[["y", "b", "a"]].assign(other="x").to_csv("test.csv", index=False, sep=";")
    (row,) = run(*WITH_TEST, "ridge=0.1").itertuples()
    x, x_test = (((each - train.mean()) / train.std(ddof=0))[["a", "b"]].to_numpy() for each in (train, test))
    losses = []
    for index in range(2):
        model = ni.RandomFeatures(2, 20, seed=derive_seed(0, Stream.TRIAL, index), bias_std=0.5)
        losses.append((Ridge(60 * 0.1).fit(model.features(x), train.y).predict(model.features(x_test)) - test.y) ** 2)
    assert row.test_error == pytest.approx(np.mean(losses), rel=1e-6)
    # The trials share their test rows, whose own sampling error must count. From 20 blocks it is known to 1/√38.
    assert row.test_error_se == pytest.approx(np.mean(losses, 0).std() / math.sqrt(400), rel=3 / math.sqrt(38))


def test_a_run_with_a_test_file_resumes_only_on_the_same_rows(tmp_path, monkeypatch):
    line(40).to_csv("t.csv", index=False)
    line(30, 1).to_csv("test.csv", index=False)
    run(*WITH_TEST)
    monkeypatch.chdir(shutil.copytree(".", tmp_path.with_name(f"{tmp_path.name}-moved")) / "out")
    assert run("trials=3", out=".").trials[0] == 3
    line(30, 2).to_csv("../test.csv", index=False)
    with pytest.raises(SystemExit, match="holds a different run"):
        run("trials=4", out=".")
    assert stored(".").finished == 3


@pytest.mark.parametrize("keys", [["data.group=patient"], []], ids=str)
@pytest.mark.quick_cases(1)
def test_a_test_file_is_also_scored_without_the_groups_that_training_has(keys, capsys):
    frame = subjects(30, jitter=2).rename(columns={"subject": "patient"})
    frame[:98].to_csv("t.csv", index=False)
    frame[98:].to_csv("test.csv", index=False)
    whole = run(*WITH_TEST, *keys)
    assert "Of the 52 test rows, 2 repeat a training sample or are in the same group" in capsys.readouterr().out
    frame[100:].to_csv("test.csv", index=False)
    assert whole.test_error_without_repeats[0] == run(*WITH_TEST, *keys, out="new").test_error[0]


def test_a_test_file_of_nothing_but_repeats_is_told_so(capsys):
    frame = subjects(8, jitter=2)
    frame.to_csv("t.csv", index=False)
    frame.assign(y=frame.y + ".").to_csv("test.csv", index=False)
    run(*WITH_TEST)
    printed = capsys.readouterr().out
    assert "Of the 40 test rows, 40 repeat" in printed and "too few to give a test error without them" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data.group=subjct", "data.group.*subjct"),
        ("data.group=y", "target"),
        ("data.group=site", "2 groups of data.group"),
        ("data.time=subject", "data.time needs dates or numbers"),
        ("data.time=x0 data.group=subject", "data.group.*data.time"),
        ("data.test_path=none.csv", "data.test_path: there is no file"),
        ("data.test_path=edge.csv", "data.test_path: column 'y' has 'edge' in line 2"),
        ("data.test_path=unlabelled.csv", "use noiseinj predict"),
        ("data.test_path=narrow.csv", "data.test_path: .*'x3'"),
        ("data.test_path=gap.csv data.missing=error", "data.test_path: .*'x1'"),
    ],
)
@pytest.mark.quick_cases(3)
def test_a_split_that_cannot_be_made_is_refused(arguments, message):
    frame = subjects(12).assign(site=["north", "south"] * 30)
    frame.to_csv("t.csv", index=False)
    frame.assign(y="edge").to_csv("edge.csv", index=False)
    frame.drop(columns="y").to_csv("unlabelled.csv", index=False)
    frame.drop(columns="x3").to_csv("narrow.csv", index=False)
    frame.assign(x1=frame.x1[1:]).to_csv("gap.csv", index=False)
    with pytest.raises(SystemExit, match=message):
        run(*RUN, *arguments.split())
    assert not Path("out").exists()
