"""Rows that SMOTE made are refused, and rows that line up by chance or by design are not."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.neighbors import NearestNeighbors

import torch_noiseinj as ni
from torch_noiseinj.samples.interpolation import has_interpolated_rows

QUICK = {"methods": ["none"], "num_features": 100, "trials": 2, "learning_curves": False, "baselines": False}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def with_smote(x, rare, added):
    """The rows ``x``, of which the first are the rare class, and new ones between neighbours of that class."""
    rng = np.random.default_rng(0)
    neighbours = NearestNeighbors(n_neighbors=5).fit(x[:rare]).kneighbors()[1]
    starts = rng.integers(rare, size=added)
    ends = neighbours[starts, rng.integers(5, size=added)]
    return np.r_[x, x[starts] + rng.random((added, 1)) * (x[ends] - x[starts])]


def interpolated():
    return {
        "three columns": with_smote(normal(500, 3), 60, 380),
        "two decimals": with_smote(normal(500, 8), 60, 380).round(2),
        "embeddings": with_smote(normal(300, 700), 40, 220).astype(np.float32),
        "a tenth of the rows": with_smote(normal(900, 8), 200, 100),
        "a small table": with_smote(normal(60, 8), 10, 40),
        "a hundred on each line": with_smote(normal(3000, 10), 8, 3000),
        "unequal units": with_smote(load_breast_cancer().data, 212, 145),
    }


def lined_up_otherwise():
    rng, times = np.random.default_rng(0), np.linspace(0, 60, 2000)
    grid = np.array([*itertools.product(np.linspace(0, 1, 35), repeat=3)])
    amounts, rates = rng.gamma(2, 50, 1000), rng.choice([0.07, 0.19, 0.2], 1000)
    return {
        "three columns": normal(2000, 3),
        "one decimal": normal(3000, 3).round(1),
        "a line": normal(1000, 1) @ normal(1, 5),
        "a plane": normal(1000, 2) @ normal(2, 6),
        "a grid": grid,
        "part of a grid": rng.permutation(grid)[:3000],
        "a logarithmic grid": 10**grid,
        "a rotated grid": np.array([*itertools.product(range(5), repeat=4)]) @ normal(4, 8),
        "sweeps": (normal(40, 1, 5) + np.linspace(0, 1, 30)[:, None] * normal(40, 2, 5)[:, :1]).reshape(-1, 5),
        "a curve": np.c_[np.sin(times), np.cos(1.3 * times), np.sin(0.7 * times), times],
        "taxes": np.c_[amounts, amounts * rates, amounts * (1 + rates)].round(2),
        "mostly zeros": normal(1000, 6) * (rng.random((1000, 6)) < 0.25),
        "near duplicates": np.repeat(normal(100, 5), 10, 0) + 0.01 * normal(1000, 5),
        "breast cancer": load_breast_cancer().data,
    }


@pytest.mark.parametrize("x", [pytest.param(x, id=name) for name, x in interpolated().items()])
def test_interpolated_rows_are_found_in_any_order(x):
    assert has_interpolated_rows(x) and has_interpolated_rows(np.random.default_rng(0).permutation(x))


@pytest.mark.parametrize("x", [pytest.param(x, id=name) for name, x in lined_up_otherwise().items()])
@pytest.mark.quick_cases(4)
def test_rows_that_line_up_otherwise_are_left_alone(x):
    assert not has_interpolated_rows(x) and not has_interpolated_rows(np.random.default_rng(0).permutation(x))


def test_a_series_whose_gaps_were_filled_is_left_to_the_check_of_its_order():
    series = pd.DataFrame(normal(1000, 5))
    series[np.random.default_rng(0).random(1000) < 0.4] = np.nan
    assert not has_interpolated_rows(series.interpolate().dropna().to_numpy())


def test_a_run_refuses_to_test_on_interpolated_rows():
    x, y = with_smote(normal(200, 6), 30, 140), np.r_[np.ones(30), np.zeros(170), np.ones(140)]
    for arguments in ({}, {"data": {"split": "random"}}):
        with pytest.raises(ValueError, match=r"many rows lie exactly between.*class_weight=balanced"):
            ni.compare(pd.DataFrame(x).assign(kind="a"), y, **arguments, **QUICK)
    with pytest.raises(ValueError, match="many test rows lie exactly between"):
        ni.compare(x[::2], y[::2], test=(x[1::2], y[1::2]), **QUICK)
    assert ni.compare(x, y, data={"repeats": "independent", "split": "random"}, **QUICK).table.test_error[0] < 0.3


def test_interpolated_training_rows_are_scored_on_a_clean_test_part():
    x, y = with_smote(normal(200, 6), 30, 140), np.r_[np.ones(30), np.zeros(170), np.ones(140)]
    result = ni.compare(x, y, test=(normal(400, 6), np.arange(400) % 2), **QUICK)
    assert result.table.test_error[0] == pytest.approx(0.5, abs=3 * 0.5 / 20)
    assert "Warning: many training rows lie exactly between" in result.verdict
