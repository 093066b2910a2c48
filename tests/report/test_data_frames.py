"""The data frames of a result, which are built from the records and must match the CSV files."""

import io
import math

import numpy as np
import pandas as pd
import pytest

import torch_noiseinj as ni
from runs import TINY, run, table
from torch_noiseinj._util.files import csv_text
from torch_noiseinj.report.tables.frames import Unset, data_frame

QUICK = {"num_features": 5, "copies": 2, "trials": 3, "learning_curves": False, "out": "out"}


def compare(methods, **keys):
    values = np.random.default_rng(0).normal(size=(60, 3))
    return ni.compare(values[:, 1:], values.sum(1), methods, **QUICK | keys)


def test_a_frame_has_the_dtypes_and_digits_that_reading_the_file_gives():
    columns = {
        "whole": [1.0, 2.0],
        "whole with a gap": [1, None],
        "digits": [1 / 3, 1.2345678901234567e-4],
        "infinite": [1.0, math.inf],
        "nothing": ["", math.nan],
        "text": ["a, b", ""],
        "text and numbers": ["tuned", 1.0],
        "truth": [True, False],
        "truth with a gap": [True, None],
        "unset": [Unset.NULL, 3],
    }
    lines = [{name: cells[index] for name, cells in columns.items()} for index in range(2)]
    lines[1]["only in the second"] = 0.5
    pd.testing.assert_frame_equal(data_frame(lines), pd.read_csv(io.StringIO(csv_text(lines))), check_exact=True)


def test_every_frame_of_a_run_equals_its_file():
    result = compare(["none", "noise"], test_std=[0, 0.5])
    assert result.tables.keys() >= {"results", "verdict", "baselines", "gains", "robustness"}
    for name, frame in result.tables.items():
        pd.testing.assert_frame_equal(frame, table(f"out/{name}.csv"), check_exact=True)


@pytest.mark.slow
def test_every_frame_of_a_sweep_equals_its_file():
    run("-m", *TINY, "methods=none", "solver=sgd", "features_per_sample=1", "sgd.steps=null,5", "ridge=1", "seed=0,1")
    for name, frame in ni.load_run("out").tables.items():
        pd.testing.assert_frame_equal(frame, table(f"out/{name}.csv"), check_exact=True)


def test_the_names_of_methods_stay_as_they_were_given():
    result = compare({"NA": ni.GaussianNoise(0.1), "007": ni.GaussianNoise(0.2)}, baselines=False)
    for frame in (result.table, result.measurements, ni.load_run("out").table):
        assert set(frame.method) == {"none", "NA", "007"}


def test_only_the_file_guards_text_that_a_spreadsheet_would_run():
    lines = [{"method": "=x"}]
    assert data_frame(lines).method.tolist() == ["=x"] and csv_text(lines) == "method\n'=x\n"


def test_the_measurements_give_the_means_and_the_paired_differences():
    result = compare(["none", "noise"], baselines=False)
    assert list(result.measurements) == ["setting", "method", "trial", "quantity", "value"]
    means = result.measurements.pivot_table("value", "setting", "quantity")
    assert {"test_error", "train_error", "test_error_estimated"} <= set(means)
    np.testing.assert_allclose(means, result.table[means.columns], rtol=1e-3)
    errors = result.measurements.query("quantity == 'test_error'").pivot(
        index="trial", columns="method", values="value"
    )
    assert (errors.noise - errors.none).mean() == pytest.approx(result.table.test_error_diff[1], abs=1e-6)


def test_a_run_without_trials_has_no_measurements():
    run(*TINY, "trials=0")
    assert ni.load_run("out").measurements.empty
