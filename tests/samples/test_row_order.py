"""Row counters are no inputs, and a series is split by time, for tables and for matrices."""

import math

import numpy as np
import pandas as pd
import pytest

import torch_noiseinj as ni
from runs import run, table
from torch_noiseinj.samples.row_order import is_counter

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
    "mostly deleted, by its name": ("Order no.", np.sort(RNG.choice(9000, 200, replace=False))),
    "restarting, by its name": ("record", np.r_[ROWS[:60], ROWS[:140]]),
    "like years, by its name": ("Sample", ROWS[:80] + 2001),
    "like Unix times": ("k", ROWS + 10**9),
}
INPUTS = {
    "years with ties": ("k", 1980 + ROWS // 8),
    "one row a year": ("k", 1820 + ROWS),
    "years by their name": ("fiscal_year", 1200 + ROWS),
    "a quantity by its name": ("temperature (K)", ROWS + 100),
    "sorted prices": ("k", np.sort(RNG.choice(10**5, 200, replace=False))),
    "sorted ages": ("k", np.sort(RNG.integers(18, 90, 200))),
    "sorted measurements": ("k", np.sort(RNG.integers(0, 400, 200))),
    "a grid of fractions": ("k", ROWS / 8),
    "hours of the day": ("hour", ROWS % 24),
    "Unix times": ("k", UNIX),
    "dates as numbers": ("k", DAYS.strftime("%Y%m%d").astype(int).to_numpy()),
}


@pytest.mark.parametrize("case", [*COUNTERS, *INPUTS])
def test_counters_are_told_from_columns_that_are_merely_sorted(case):
    name, values = (COUNTERS | INPUTS)[case]
    assert is_counter(name, values.astype(float)) == (case in COUNTERS)


def sorted_by_class():
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(200, 3))).add_prefix("x")
    return frame.assign(k=ROWS + 31, y=ROWS >= 100).drop(index=[17, 150])


@pytest.mark.parametrize("way_in", ["frame", "matrix", "unscaled matrix", "frame with every row twice"])
def test_a_counter_does_not_give_away_the_class(way_in, capsys):
    frame = sorted_by_class()
    frame = pd.concat([frame, frame]).sort_index() if "twice" in way_in else frame
    x = frame.drop(columns="y")
    x, data = x.to_numpy() if "matrix" in way_in else x, {"scaling": "none"} if "unscaled" in way_in else {}
    result = ni.compare(x, frame.y, data=data, **QUICK)
    assert result.table.test_error[0] == pytest.approx(0.5, abs=3 * 0.5 / math.sqrt(100))
    assert "row numbers (data.numeric keeps a column)" in capsys.readouterr().out
    moved = x + np.array([0, 0, 0, 1000])
    assert result.best.predict(moved).tolist() == result.best.predict(x).tolist()
    kept = ni.compare(x, frame.y, data={"numeric": [4]}, **QUICK)
    assert kept.table.test_error[0] < 0.15


def walks():
    return pd.DataFrame(np.random.default_rng(2).normal(size=(200, 4)).cumsum(0), columns=[*"abcy"])


def rows_always_tested():
    return table("out/splits.csv").query("trial_0 == 'test' and trial_1 == 'test'").position.tolist()


@pytest.mark.parametrize(
    ("name", "times", "keys"),
    [
        ("k", UNIX, []),
        ("k", UNIX * 1000 + 0.5, []),
        ("timestamp", 1_700_000_000 + ROWS, []),
        ("k", DAYS.strftime("%d/%m/%Y"), []),
        ("k", DAYS.strftime("%Y%m%d"), []),
        ("k", pd.date_range("2020-01-01", periods=200, freq="h").strftime("%Y%m%d%H"), []),
        ("k", pd.period_range("1960", periods=200, freq="Q"), []),
        ("date", 45000 + ROWS, []),
        ("time", ROWS / 50, []),
        ("k", DAYS, ["data.drop=[k]"]),
        ("k", DAYS.where(ROWS % 50 != 7), []),
    ],
)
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
        pytest.param({"k": RNG.permutation(DAYS)}, [], id="unordered dates"),
        pytest.param({"year": 1980 + ROWS // 8}, [], id="years"),
        pytest.param({"k": DAYS[ROWS // 70]}, [], id="three dates"),
        pytest.param({"time": np.sort(RNG.integers(4, 285, 200))}, [], id="sorted durations"),
        pytest.param({"revenue": np.sort(RNG.uniform(1e9, 1.7e9, 200))}, [], id="sorted billions"),
    ],
)
def test_other_tables_are_split_at_random(columns, keys, capsys):
    walks().assign(**columns).to_csv("t.csv", index=False)
    run(*RUN, *keys)
    assert len(rows_always_tested()) < 30 and "leave-one-sample-out" in capsys.readouterr().out


@pytest.mark.parametrize("way_in", ["column", "index", "periods", "year and month", "matrix"])
def test_independent_random_walks_give_no_useful_model(way_in):
    frame = {
        "index": walks().set_axis(DAYS),
        "periods": walks().set_axis(DAYS.to_period()),
        "year and month": walks().assign(Year=2000 + ROWS // 12, Month=1 + ROWS % 12),
    }.get(way_in, walks().assign(k=UNIX))
    x = frame.drop(columns="y").to_numpy() if way_in == "matrix" else frame.drop(columns="y")
    by_time, at_random = (
        ni.compare(x, frame.y, metric="r2", data=data, **QUICK).table.test_r2[0] for data in ({}, {"split": "random"})
    )
    assert by_time < 0 and at_random > 0.6
