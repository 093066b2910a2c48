"""A user's own activation and teacher: by dotted name in a run, and as functions in ``compare``."""

import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import torch_noiseinj as ni
from runs import TINY, noiseinj, run

SMALL = [*TINY, "features_per_sample=1", "ridge=tuned"]
OWN = ["activation=functions.bend", "teacher=function", "teacher.function=functions.label"]
NUMBERS = ["ridge", "train_error", "test_error", "test_error_theory_finite"]


def write_functions(bend="torch.tanh(h)"):
    Path("functions.py").write_text(f"import torch\nbend = lambda h: {bend}\nlabel = lambda s: s.clamp(min=0)\n")
    sys.modules.pop("functions", None)


@pytest.fixture(autouse=True)
def functions(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_functions()
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("functions", None)


def test_own_functions_give_the_results_of_the_built_in_ones_that_they_equal():
    own = run(*SMALL, *OWN, "teacher.noise_std=0.2")
    built_in = run(*SMALL, "activation=tanh", "teacher=relu", "teacher.noise_std=0.2", out="built_in")
    pd.testing.assert_frame_equal(own[NUMBERS], built_in[NUMBERS], rtol=1e-3)
    assert (set(own.activation), set(own.teacher)) == ({"functions.bend"}, {"functions.label"})


@pytest.mark.parametrize("named", [[], OWN[:1], OWN[1:]])
@pytest.mark.quick_cases(1)
def test_resuming_imports_no_function_that_only_the_stored_run_names(named):
    run(*SMALL, *OWN)
    del sys.modules["functions"]
    with pytest.raises(SystemExit, match=r"imported only if the command names it too.*=functions\."):
        run("trials=4", *named)
    noiseinj("report", "out")
    assert "functions" not in sys.modules
    assert set(run("trials=4", "++activation=functions.bend", "++teacher.function=functions.label").trials) == {4}


def test_a_changed_function_cannot_continue_a_run():
    run(*SMALL, *OWN)
    write_functions(bend="torch.tanh(2 * h)")
    with pytest.raises(SystemExit, match=r"fingerprints\.activation functions\.bend was"):
        run(*SMALL, *OWN, "trials=4")


@pytest.mark.parametrize(
    "teacher",
    [
        {"teacher": ni.Teacher(torch.tanh, noise_std=0.1)},
        {"teacher": {"function": torch.tanh, "noise_std": 0.1}},
        {"teacher": torch.tanh, "teacher.noise_std": [0.1]},
    ],
)
def test_compare_without_data_is_the_synthetic_run(teacher, finished):
    mish = "activation=torch.nn.functional.mish"
    finished(*SMALL, mish, "teacher=function", "teacher.function=torch.tanh", "teacher.noise_std=0.1")
    keys = {"input_dim": 20, "test_samples": 200, "copies": 3, "trials": 3, "features_per_sample": 1, "ridge": "tuned"}
    result = ni.compare(activation=torch.nn.functional.mish, device="cpu", **teacher, **keys)
    columns = ["activation", "teacher", *NUMBERS]
    pd.testing.assert_frame_equal(result.table[columns], ni.load_run("out").table[columns])
    with pytest.raises(ValueError, match="no model to keep"):
        _ = result.best


def test_two_lambdas_are_two_activations():
    keys = {"input_dim": 20, "features_per_sample": 1, "trials": 0}
    result = ni.compare(methods=[], activation=[lambda h: h.tanh(), lambda h: h.relu(), "tanh", "relu"], **keys)
    errors = result.table.test_error_theory.tolist()
    assert errors[:2] == pytest.approx(errors[2:]) and result.table.activation.nunique() == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["activation=torch.nothing"], "activation=torch.nothing cannot be imported"),
        (["activation=math.pi"], "must name a function"),
        (["activation=torch.sum"], "elementwise"),
        (["activation=torch.nn.Softmax"], "depends on the others"),
        (["teacher=torch.tanh"], "set teacher=function teacher.function=torch.tanh"),
        (["teacher=function"], "needs the function's dotted name"),
        (["teacher.function=torch.tanh"], "only with teacher=function"),
        (["teacher=function", "teacher.function=torch.tanh", "teacher.flip_prob=0.1"], "teacher.flip_prob is for"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused_before_the_work(keys, message, measured):
    with pytest.raises(SystemExit, match=message):
        run(*TINY, *keys)
    assert not measured
