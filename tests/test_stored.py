"""Folders written by released versions. Never regenerate them: add a new one for each format."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from runs import noiseinj, table
from torch_noiseinj.tables import load_model

STORED = Path(__file__).parent / "stored"


def assert_same_table(found, expected):
    expected = table(expected)
    pd.testing.assert_frame_equal(table(found)[expected.columns], expected, rtol=1e-6)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*/run.json")), ids=lambda path: path.parent.name)
def test_a_stored_run_opens_whole(path):
    shutil.copytree(path.parent, "out", ignore=shutil.ignore_patterns("*.csv"))
    noiseinj("report", "out")
    tables = list(path.parent.glob("*.csv"))
    assert tables
    for expected in tables:
        assert_same_table(Path("out", expected.name), expected)


def test_a_stored_run_resumes_with_the_same_random_numbers():
    shutil.copytree(STORED / "format1/synthetic", "out", ignore=shutil.ignore_patterns("*.csv", "000001.json"))
    sizes = "input_dim=10", "features_per_sample=[0.5,2]", "copies=2", "test_samples=50"
    noiseinj(*sizes, "teacher=relu", "trials=2", "device=cpu", "out=out")
    assert_same_table("out/results.csv", STORED / "format1/synthetic/results.csv")


def test_a_stored_model_predicts_as_it_did():
    rows = table(STORED / "format1/predictions.csv")
    np.testing.assert_allclose(load_model(STORED / "format1/table/model.npz").predict(rows), rows.prediction)
