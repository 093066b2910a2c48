"""A run asks how to split related rows if that changes the error, and says nothing if it does not."""

import math
import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torch_noiseinj as ni
from runs import noiseinj, run, table
from torch_noiseinj._util.trees import merged
from torch_noiseinj.config.files import default_keys
from torch_noiseinj.data.given import Table
from torch_noiseinj.data.loading import load_table
from torch_noiseinj.errors import AmbiguousDataError
from torch_noiseinj.store.configuration import parse_config

QUICK = {"methods": ["none"], "num_features": 150, "trials": 2, "learning_curves": False, "baselines": False}
RUN = ["data=table", "data.path=t.csv", "data.target=y", "methods=none", "num_features=150", "trials=2", "device=cpu"]
RUN += ["learning_curves=false", "baselines=false"]


def question(frame, **data):
    """What a run would ask about this table, or ``None``."""
    options = parse_config(merged(default_keys("table"), {"data": {"target": "y", **data}})).source
    try:
        Table(options, load_table(options, frame))
    except AmbiguousDataError as error:
        return str(error)
    return None


def hives(count=50, rows=6, name="hive", flipped=0.0, inputs=4, trait=0.0, seed=0):
    """Shuffled inspections of hives, each of which is sick by the flip of a coin. ``trait`` marks a hive's inputs."""
    rng = np.random.default_rng(seed)
    hive = rng.permutation(count * rows) % count
    x = rng.normal(size=(len(hive), inputs)) + trait * rng.normal(size=(count, inputs))[hive]
    y = (rng.permutation(count) % 2 == 0)[hive] ^ (rng.random(len(hive)) < flipped)
    return pd.DataFrame(x).add_prefix("x").assign(**{name: [f"h{each}" for each in hive]}, y=y)


def walks(rows=300, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 6)).cumsum(0), columns=[*"abcdey"])


def independent(rows=300, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 4)), columns=[*"abcd"])
    return frame.assign(y=frame.a + np.sin(2 * frame.b) + noise * rng.normal(size=rows))


def assert_is_chance(error, samples):
    assert error == pytest.approx(0.5, abs=3 * 0.5 / math.sqrt(samples))


def test_the_command_asks_before_training_and_each_key_gives_its_reading():
    hives(name="bee hive").to_csv("t.csv", index=False)
    with pytest.raises(SystemExit, match=r"same 'bee hive'.*9\d.*% of the target for known.* 1?\d% for new") as asked:
        run(*RUN)
    assert not Path("out").exists()
    for_new, for_known = map(shlex.split, re.findall(r", add (.*)", str(asked.value)))
    assert_is_chance(run(*RUN, *for_new, out="new").test_error[0], 25)
    assert run(*RUN, *for_known, out="known").test_error[0] < 0.05


def test_compare_asks_with_its_own_arguments():
    with pytest.raises(ValueError, match=r'data={"group": "hive"}\n.*data={"split": "random"}') as asked:
        ni.compare(hives(), "y", **QUICK)
    assert str(pickle.loads(pickle.dumps(asked.value))) == str(asked.value)


@pytest.mark.parametrize(
    "settled",
    [{"groups": "hive"}, {"data": {"split": "ordered"}}, {"data": {"time": "x0"}}, {"test": hives(seed=1)}],
    ids=lambda settled: str(settled)[:30],
)
def test_any_argument_that_settles_the_split_ends_the_question(settled):
    assert ni.compare(hives(), "y", **settled, **QUICK).table.trials[0] == 2


def numbered(frame):
    return frame.assign(hive=frame.hive.str[1:].astype(int) * 7)


@pytest.mark.parametrize(
    ("frame", "data"),
    [
        pytest.param(hives(70, flipped=0.15), {}, id="noisy labels"),
        pytest.param(hives(5000, 4, trait=1.5, inputs=30), {}, id="many small groups"),
        pytest.param(hives(20, 300), {}, id="few large groups"),
        pytest.param(hives(inputs=12, trait=1), {"drop": ["hive"]}, id="a dropped column"),
        pytest.param(numbered(hives(inputs=12, trait=1)), {}, id="whole numbers"),
        pytest.param(hives().assign(hive=lambda frame: frame.hive.where(frame.x0 < 0.5)), {}, id="often missing"),
        pytest.param(hives().join(pd.DataFrame(hives(20, 15, seed=1).hive).add_prefix("other_")), {}, id="two columns"),
        pytest.param(
            hives().join(pd.DataFrame(np.random.default_rng(0).integers(30, size=(300, 20))).add_prefix("n")),
            {},
            id="among many columns",
        ),
    ],
)
@pytest.mark.quick_cases(2)
def test_groups_that_give_the_label_away_are_named(frame, data):
    assert "data.group=hive\n" in question(frame, **data)


@pytest.mark.parametrize(("name", "is_asked"), [("subject", True), ("rat_id", True), ("season", False)])
def test_a_column_of_few_values_is_tested_only_under_a_telling_name(name, is_asked):
    assert (question(hives(6, 40, name)) is not None) == is_asked


@pytest.mark.parametrize("times", ["steps", "dates"])
def test_a_patient_wins_over_the_time_of_a_visit(times):
    frame = hives(name="Patient ID").sort_values("Patient ID")
    steps = np.arange(300) % 6
    frame = frame.assign(time=steps if times == "steps" else pd.Timestamp("2024-01-01") + pd.to_timedelta(steps, "D"))
    result = ni.compare(frame, "y", verbose=False, **QUICK)
    assert_is_chance(result.table.test_error[0], 25)
    assert "Rows share a value of 'Patient ID', so they are split by it" in result.verdict


def test_groups_that_span_the_dates_are_asked_about_and_weeks_of_a_series_are_not():
    days = pd.date_range("2024-01-01", periods=300)
    frame = hives().assign(day=days)
    assert re.search(r"data.group=hive\n.*data.split=ordered", question(frame))
    newest_first = frame[::-1]
    ni.compare(newest_first, "y", data={"split": "ordered"}, out="out", **QUICK)
    assert table("out/splits.csv").query("trial_0 == 'test'").position.tolist() == list(range(75))
    assert question(walks().assign(day=days, week=np.arange(300) // 7)) is None


@pytest.mark.parametrize("way_in", ["frame", "matrix", "windows", "a long matrix"])
@pytest.mark.quick_cases(1)
def test_a_series_without_dates_is_asked_about_and_then_tested_on_its_end(way_in):
    frame = walks(6000 if "long" in way_in else 300)
    x, y = frame.drop(columns="y").assign(seconds=frame.index / 3), frame.y
    x = x if way_in == "frame" else x.to_numpy().reshape(-1, 2, 3) if way_in == "windows" else x.to_numpy()
    with pytest.raises(ValueError, match=r'(?s)order of the rows.*"split": "ordered".*"split": "random"'):
        ni.compare(x, y, **QUICK)
    result = ni.compare(x, y, metric="r2", data={"split": "ordered"}, out="out", **QUICK)
    assert result.table.test_r2[0] < 0 and "in time order" in result.verdict
    assert table("out/splits.csv").query("trial_1 == 'test'").position.tolist() == list(frame.index[-len(y) // 4 :])


def test_an_ordered_run_is_another_run_than_a_random_one():
    x = walks().to_numpy()
    ni.compare(x[:, :5], x[:, 5], data={"split": "random"}, out="out", **QUICK)
    with pytest.raises(ValueError, match=r"data.split was random, is now ordered"):
        ni.compare(x[:, :5], x[:, 5], data={"split": "ordered"}, out="out", **QUICK)
    with pytest.raises(ValueError, match="ordered cannot be combined with groups"):
        ni.compare(x[:, :5], x[:, 5], groups=np.arange(300) // 5, data={"split": "ordered"}, **QUICK)


def test_embeddings_of_subjects_that_are_sorted_by_class_are_tested_on_the_last_of_each_class():
    frame = hives(80, 5, inputs=100, trait=0.8).sort_values(["y", "hive"])
    x, y = frame.filter(like="x").to_numpy(), frame.y.to_numpy()
    with pytest.raises(ValueError, match="order of the rows"):
        ni.compare(x, y, **QUICK)
    assert_is_chance(ni.compare(x, y, data={"split": "ordered"}, out="out", **QUICK).table.test_error[0], 20)
    tested = table("out/splits.csv").query("trial_0 == 'test'").position.tolist()
    assert tested == [*range(150, 200), *range(350, 400)]


def test_a_shuffled_series_is_found_by_its_dates_and_dates_of_birth_are_not():
    days = pd.date_range("1990-01-01", periods=300)
    assert "data.time=day\n" in question(walks().assign(day=days).sample(frac=1, random_state=0))
    aging = independent().assign(born=days, y=lambda frame: frame.y + frame.index / 100)
    assert question(aging.sample(frac=1, random_state=0)) is None


def test_replicates_with_their_own_targets_are_asked_about():
    rng, compound = np.random.default_rng(0), np.random.default_rng(1).permutation(300) % 100
    x, y = rng.normal(size=(100, 8))[compound], rng.normal(size=100)[compound] + 0.1 * rng.normal(size=300)
    with pytest.raises(ValueError, match=r'(?s)same inputs.*"repeats": "same_inputs".*"split": "random"'):
        ni.compare(x, y, **QUICK)
    for_new, for_known = (
        ni.compare(x, y, metric="r2", data=data, **QUICK).table.test_r2[0]
        for data in ({"repeats": "same_inputs"}, {"split": "random"})
    )
    assert for_new < 0.1 and for_known > 0.7


def harmless_tables():
    rng, frame = np.random.default_rng(5), independent()
    species = np.repeat(np.arange(40), 8)
    by_species = pd.DataFrame(rng.normal(size=(40, 5))[species] + rng.normal(size=(320, 5)) / 2).add_prefix("x")
    noiseless = pd.DataFrame(rng.normal(size=(110, 100))).add_prefix("x")
    return {
        "groups without an effect": frame.assign(
            subject=rng.integers(30, size=300), town=rng.choice(40, 300).astype(str)
        ),
        "groups with a small effect": frame.assign(subject=frame.index % 30, y=frame.y + np.sin(frame.index % 30) / 10),
        "ages": frame.assign(age=(age := rng.integers(18, 80, 300)), y=frame.y + ((age - 50) / 15) ** 2),
        "mostly zero": frame.assign(gain=(gain := rng.integers(40, size=300) * (frame.c > 0.5)), y=frame.y + gain / 5),
        "sorted by the target": frame.assign(y=np.exp(frame.y)).sort_values("y"),
        "sorted by a noisy target": independent(noise=2).sort_values("y"),
        "sorted by class": frame.assign(y=pd.qcut(frame.y, 3, ["low", "mid", "high"]).astype(str)).sort_values("y"),
        "a column above the classes": by_species.assign(genus=[f"g{s // 2}" for s in species], y=species.astype(str)),
        "hardly enough rows": noiseless.assign(y=noiseless.sum(axis=1)),
        "an outlier": frame.assign(y=frame.y.mask(frame.index.isin([7, 8]), 1000)),
        "duplicates in turn": frame.assign(y=rng.integers(2, size=300)).loc[np.repeat(range(300), 3)],
    }


@pytest.mark.parametrize("frame", [pytest.param(frame, id=name) for name, frame in harmless_tables().items()])
def test_nothing_is_asked_where_the_split_does_not_matter(frame):
    assert question(frame) is None


def test_rows_that_were_declared_independent_are_not_asked_about_as_repeats():
    assert question(harmless_tables()["duplicates in turn"], repeats="independent") is None


@pytest.mark.parametrize("seed", range(20))
def test_independent_rows_are_never_asked_about(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([25, 60, 200]))
    frame = independent(rows, rng.choice([0, 0.3, 3]), seed).assign(user=rng.integers(rows // 4, size=rows).astype(str))
    assert question(frame.assign(y=frame.y > 0) if seed % 2 else frame.assign(y=frame.y**3)) is None


@pytest.mark.slow
def test_a_sweep_asks_once_before_any_job_starts(measured):
    independent().to_csv("fine.csv", index=False)
    hives().to_csv("t.csv", index=False)
    sweep = ["-m", *RUN, "data.path=fine.csv,t.csv", "activation=relu,tanh", "out=sweep"]
    with pytest.raises(SystemExit) as asked:
        noiseinj(*sweep)
    assert str(asked.value).count("data.group=hive") == 1 and not measured and not list(Path().rglob("run.json"))
    noiseinj(*sweep, "data.split=random")
    assert len(table("sweep/results.csv")) == 4
