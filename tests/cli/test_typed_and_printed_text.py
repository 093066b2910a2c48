"""What is typed reaches the run, and what is printed cannot end it."""

import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torch_noiseinj as ni
from runs import COMMAND, TINY, noiseinj, run, stored
from torch_noiseinj.estimator import AugmentedRidgeRegressor

X = np.random.default_rng(0).normal(size=(40, 3))
SMALL = {"num_features": 5, "trials": 2, "baselines": False, "learning_curves": False, "methods": "none"}
TABLE = "data=table", "data.path=t.csv", *(f"{key}={value}" for key, value in SMALL.items())


def write_table(target="y", columns=("a", "b", "c")):
    frame = pd.DataFrame(X, columns=columns).assign(**{target: np.where(X[:, 0] > 0, "Łódź", "Köln")})
    frame.to_csv("t.csv", index=False)
    return frame


class Gone(io.StringIO):
    def write(self, text):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")


def test_an_encoding_without_a_class_name_ends_nothing(monkeypatch):
    frame = write_table()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    run(*TABLE, "data.target=y")
    ni.compare(frame, "y", **SMALL)
    noiseinj("predict", "out", "t.csv")
    assert written.getvalue().count(rb"\u0141" + "ód".encode("cp1252")) >= 2
    assert "\nŁódź\n".encode() in written.getvalue()


def test_a_reader_that_has_gone_ends_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Gone())
    monkeypatch.setattr(sys, "stderr", Gone())
    assert set(run(*TINY).trials) == {3}


@pytest.mark.parametrize("arguments", [["--help"], ["report", "--help"]])
def test_help_into_a_closed_pipe_is_quiet(arguments, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_flag_may_stand_between_overrides(capsys):
    noiseinj("trials=7", "--cfg", "job", "seed=5", "--resolve", "copies=2")
    assert {"trials: 7", "seed: 5", "copies: 2"} <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("target", ["${trials}", r"a\${b}", "price ${", "${oc.env:HOME}"])
@pytest.mark.quick_cases(1)
def test_a_target_is_never_interpolated(target):
    write_table(target)
    run(*TABLE, f"data.target={target}")
    assert stored().run.config.source.data.target == target


@pytest.mark.parametrize("typed", ["[année, größe (m²)]", "['année',größe (m²)]", "[année,3]"])
def test_names_outside_ascii_can_be_dropped(typed):
    write_table(columns=["a", "année", "größe (m²)"])
    assert set(run(*TABLE, "data.target=y", f"data.drop={typed}").input_dim) == {1}


@pytest.mark.slow
def test_chdir_keeps_relative_inputs():
    write_table()
    noiseinj(*TABLE, "data.target=y", "hydra.job.chdir=true", "hydra.run.dir=elsewhere", "out=out")
    assert Path("elsewhere/out/model.npz").exists()
    assert set(run("-m", *TABLE, "data.target=y", "hydra.job.chdir=true", "seed=0,1").trials) == {4}


def test_an_error_comes_without_hydras_preface(capsys):
    with pytest.raises(SystemExit, match=r"ridge has a grid of 100,001 values, but the limit is 100,000"):
        noiseinj("ridge=lin:1:2:100001")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "fit",
    [
        lambda model, y: ni.fit_ridge(model, X, y),
        lambda model, y: ni.fit_ridge(model, X, y, augmentation=ni.Dropout(0.1), copies=np.inf, intercept=True),
        lambda model, y: ni.fit_sgd(model, X, y, steps=3),
        lambda model, y: AugmentedRidgeRegressor(5, ridge=[0.1, 1]).fit(X, y),
    ],
)
def test_an_error_that_overflows_raises(fit):
    model = ni.RandomFeatures(3, 5, seed=0)
    before = model.readout.clone()
    with pytest.raises(ni.NumericalError, match="overflows"):
        fit(model, X[:, 0] * 1e155)
    assert torch.equal(model.readout, before)
    fit(model, X[:, 0] * 1e100)


@pytest.mark.parametrize("method", [None, ni.GaussianNoise])
def test_tune_takes_empty_arrays(method):
    setting = {"activation": "relu", "teacher": ni.Teacher(), "samples_per_dim": [1, 2]}
    best = ni.theory.tune(method, features_per_sample=np.empty((0, 1)), **setting)
    assert {value.shape for value in vars(best).values()} == {(0, 2)}
