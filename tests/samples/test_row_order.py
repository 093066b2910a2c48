"""Row counters are no inputs, and a series is split by time, for tables and for matrices."""

import math

import numpy as np
import pandas as pd
import pytest

import torch_noiseinj as ni
from runs import dataset, run, table
from torch_noiseinj.samples.row_order import is_certain_counter, looks_like_counter

QUICK = {"methods": ["none"], "num_features": 40, "trials": 2, "learning_curves": False, "baselines": False}
RUN = ["data=table", "data.path=t.csv", "data.target=y", "methods=none", "num_features=40", "trials=2", "device=cpu"]
RUN += ["learning_curves=false", "baselines=false"]
RNG = np.random.default_rng(0)
ROWS = np.arange(200)
DAYS = pd.date_range("2023-06-01", periods=200)
UNIX = 1_700_000_000 + 3600 * ROWS

COUNTERS = {
    "with a gap": ("k", np.delete(ROWS + 1, 77)),
    "from 5001": ("k", ROWS + 5001),
    "backwards": ("k", ROWS[::-1]),
    "in tens": ("k", 10 * ROWS + 10),
    "half deleted": ("k", np.sort(RNG.choice(400, 200, replace=False))),
    "in two blocks": ("k", np.r_[ROWS[:100], ROWS[100:] + 9000]),
    "shuffled": ("k", RNG.permutation(ROWS)),
    "one number twice": ("k", np.r_[ROWS[:90], ROWS[89:]]),
    "like Unix times": ("k", ROWS + 10**9),
}
INPUTS = {
    "years with ties": ("k", 1980 + ROWS // 8),
    "sorted prices": ("k", np.sort(RNG.choice(10**5, 200, replace=False))),
    "sorted ages": ("k", np.sort(RNG.integers(18, 90, 200))),
    "sorted measurements": ("k", np.sort(RNG.integers(0, 400, 200))),
    "a grid of fractions": ("k", ROWS / 8),
    "hours of the day": ("hour", ROWS % 24),
}


@pytest.mark.parametrize("case", [*COUNTERS, *INPUTS])
def test_counters_are_told_from_columns_that_are_merely_sorted(case):
    assert looks_like_counter((COUNTERS | INPUTS)[case][1].astype(float)) == (case in COUNTERS)


@pytest.mark.parametrize(
    ("name", "values", "is_certain"),
    [
        ("Unnamed: 0", RNG.permutation(9000)[:200], True),
        ("orderID", RNG.permutation(9000)[:200], True),
        ("record", np.r_[ROWS[:60], ROWS[:140]], True),
        ("Sample", np.sort(RNG.choice(9000, 200, replace=False)), True),
        ("column 3", ROWS + 31, True),
        ("column 3", 50 * ROWS, False),
        ("obs", RNG.permutation(9000)[:200], False),
        ("Reynolds number", 100 * ROWS, False),
        ("k", ROWS, False),
        ("id", ROWS // 10, False),
    ],
)
def test_a_counter_is_certain_only_without_a_name_or_under_that_of_an_id(name, values, is_certain):
    assert is_certain_counter(name, values.astype(float)) == is_certain


def sorted_by_class():
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(200, 3))).add_prefix("x")
    return frame.assign(k=ROWS + 31, y=ROWS >= 100).drop(index=[17, 150])


@pytest.mark.parametrize("way_in", ["frame", "matrix", "unscaled matrix"])
def test_a_certain_counter_does_not_give_away_the_class(way_in):
    frame = sorted_by_class().rename(columns={"k": "row"})
    x = frame.drop(columns="y")
    x, data = x.to_numpy() if "matrix" in way_in else x, {"scaling": "none"} if "unscaled" in way_in else {}
    result = ni.compare(x, frame.y, data=data, verbose=False, **QUICK)
    assert result.table.test_error[0] == pytest.approx(0.5, abs=3 * 0.5 / math.sqrt(100))
    (note,) = (note for note in result.data_notes if "row numbers (data.numeric keeps a column)" in note)
    assert note in str(result) and ("'column 4'" if "matrix" in way_in else "'row'") in note
    moved = x + np.array([0, 0, 0, 1000])
    assert result.best.predict(moved).tolist() == result.best.predict(x).tolist()
    kept = ni.compare(x, frame.y, data={"numeric": [4]}, **QUICK)
    assert kept.table.test_error[0] < 0.15


@pytest.mark.parametrize("case", ["a counter", "every row twice", "sparse numbers", "a clock", "a random split"])
def test_a_column_that_may_give_away_the_class_of_a_sorted_file_is_asked_about(case):
    frame = sorted_by_class()
    frame = {
        "every row twice": pd.concat([frame, frame]).sample(frac=1, random_state=0),
        "sparse numbers": frame.assign(k=np.sort(RNG.choice(10**6, len(frame), replace=False))),
        "a clock": frame.assign(k=frame.k / 7),
    }.get(case, frame)
    data = {"split": "random"} if case == "a random split" else {}
    with pytest.raises(ValueError, match=r"""(?s)'k' may only number.*"numeric": \["k"\].*"drop": \["k"\]"""):
        ni.compare(frame, "y", data=data, **QUICK)
    dropped = ni.compare(frame, "y", data=data | {"drop": ["k"]}, **QUICK)
    assert dropped.table.test_error[0] == pytest.approx(0.5, abs=3 * 0.5 / math.sqrt(100))


def swept(effect):
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"volts": 25 * ROWS + 100, "load": rng.normal(size=200)})
    return frame.assign(y=effect * ROWS / 60 + frame.load + 0.1 * rng.normal(size=200))


@pytest.mark.parametrize("way_in", ["frame", "matrix"])
def test_a_swept_input_is_never_dropped_if_the_model_needs_it(way_in):
    def compare(frame, **data):
        x = frame.drop(columns="y")
        return ni.compare(x.to_numpy() if way_in == "matrix" else x, frame.y, metric="r2", data=data, **QUICK)

    name = "column 1" if way_in == "matrix" else "volts"
    for effect in (1, 0.1):  # the smaller one explains 1% of the target, but half of what is left of it
        with pytest.raises(ValueError, match=f"'{name}' may only number the rows"):
            compare(swept(effect))
    assert compare(swept(1), numeric=[name]).table.test_r2[0] > 0.98
    assert compare(swept(1), split="ordered").table.input_dim[0] == 2
    spared = compare(swept(0))
    assert spared.table.input_dim[0] == 1 and spared.table.test_r2[0] > 0.98 and f"'{name}'" in spared.verdict


def test_the_keys_of_a_question_keep_the_columns_that_the_user_has_listed():
    swept(1).assign(note=0).to_csv("t.csv", index=False)
    with pytest.raises(ValueError, match=r"""add 'data.drop=\["note","volts"\]'"""):
        dataset(path="t.csv", target="y", drop=["note"])


def walks():
    return pd.DataFrame(np.random.default_rng(2).normal(size=(200, 4)).cumsum(0), columns=[*"abcy"])


def rows_always_tested():
    return table("out/splits.csv").query("trial_0 == 'test' and trial_1 == 'test'").position.tolist()


@pytest.mark.parametrize(
    ("name", "times", "keys"),
    [
        ("created_at", UNIX * 1000 + 0.5, []),
        ("timestamp", 1_700_000_000 + ROWS, []),
        ("k", DAYS.strftime("%d/%m/%Y"), []),
        ("k", DAYS.strftime("%Y%m%d"), []),
        ("k", pd.date_range("2020-01-01", periods=200, freq="h").strftime("%Y%m%d%H"), []),
        ("k", pd.period_range("1960", periods=200, freq="Q"), []),
        ("date", 45000 + ROWS, []),
        ("k", DAYS, ["data.drop=[k]"]),
        ("k", DAYS.where(ROWS % 50 != 7), []),
    ],
)
@pytest.mark.quick_cases(3)
def test_times_that_order_the_rows_split_them(name, times, keys, capsys):
    walks().assign(**{name: times}).to_csv("t.csv", index=False)
    assert run(*RUN, *keys).samples[0] == 150
    assert rows_always_tested() == list(range(150, 200))
    printed = capsys.readouterr().out
    assert f"times in {name!r}" in printed and "data.split=random" in printed and "in time order" in printed


def test_the_newest_rows_are_tested_when_they_come_first_or_each_shop_starts_anew():
    walks().assign(day=DAYS[::-1]).to_csv("t.csv", index=False)
    run(*RUN)
    assert rows_always_tested() == list(range(50))
    walks().assign(day=DAYS[ROWS % 20]).to_csv("t.csv", index=False)
    assert table("t.csv").day.nunique() == 20 and run(*RUN, out="shops").samples[0] == 150
    assert table("shops/splits.csv").query("trial_0 == 'test'").position.tolist() == ROWS[ROWS % 20 >= 15].tolist()


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        pytest.param({"k": DAYS}, ["data.split=random"], id="asked for"),
        pytest.param({"hertz": np.linspace(1e9, 1.3e9, 200)}, [], id="like Unix times"),
        pytest.param({"k": RNG.permutation(DAYS)}, [], id="unordered dates"),
        pytest.param({"year": 1980 + ROWS // 8}, [], id="years"),
        pytest.param({"k": DAYS[ROWS // 70]}, [], id="three dates"),
        pytest.param({"time": np.sort(RNG.integers(4, 285, 200))}, [], id="sorted durations"),
        pytest.param({"revenue": np.sort(RNG.uniform(1e9, 1.7e9, 200))}, [], id="sorted billions"),
    ],
)
@pytest.mark.quick_cases(2)
def test_other_tables_are_split_at_random(columns, keys, capsys):
    walks().diff().fillna(0).assign(**columns).to_csv("t.csv", index=False)
    run(*RUN, *keys)
    assert len(rows_always_tested()) < 30 and "leave-one-sample-out" in capsys.readouterr().out


@pytest.mark.parametrize("way_in", ["column", "index", "periods", "year and month"])
def test_independent_random_walks_give_no_useful_model(way_in):
    frame = {
        "index": walks().set_axis(DAYS),
        "periods": walks().set_axis(DAYS.to_period()),
        "year and month": walks().assign(Year=2000 + ROWS // 12, Month=1 + ROWS % 12),
    }.get(way_in, walks().assign(timestamp=UNIX))
    x = frame.drop(columns="y")
    by_time, at_random = (
        ni.compare(x, frame.y, metric="r2", data=data, **QUICK).table.test_r2[0] for data in ({}, {"split": "random"})
    )
    assert by_time < 0 and at_random > 0.6
