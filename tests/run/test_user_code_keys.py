import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from runs import TINY, noiseinj, run, table

MODULE = """
import torch

ROWS = []


class Scale(torch.nn.Module):
    def __init__(self, gain, spread=0.0):
        super().__init__()
        self.gain, self.spread = gain, spread

    def forward(self, x):
        return x * (self.gain + self.spread * torch.randn_like(x))


def blank(x, columns):
    x[:, :columns] = 0
    return x


def network(width=5):
    layer = torch.nn.Linear(4, width)
    layer.register_forward_pre_hook(lambda _, x: ROWS.append(len(x[0])))
    return torch.nn.Sequential(layer, torch.nn.Tanh())
"""
X = np.random.default_rng(0).normal(size=(80, 4))
Y = X[:, 0] + 0.1 * np.random.default_rng(1).normal(size=80)
DATA = ["data=arrays", "data.path=a.npz", "copies=2", "trials=2", "learning_curves=false", "device=cpu"]
LINEAR = [*DATA, "features=identity", "ridge=1e-3", "methods=[none,own]", "+custom.own._target_=mine.Scale"]
NETWORK = [*DATA, "features=network", "network._target_=mine.network"]


def write_module(text=MODULE):
    sys.modules.pop("mine", None)
    Path("mine.py").write_text(text)


@pytest.fixture(autouse=True)
def module(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_module()
    np.savez("a.npz", x=X, y=Y)


def test_a_parameter_is_swept_or_tuned_and_0_need_not_be_plain_ridge():
    swept = run(*LINEAR, "+custom.own._sweep_.gain=[0,1,2]", "copies=1")
    plain, (nothing, same, double) = swept.test_error[0], swept.test_error[1:]
    assert same == pytest.approx(plain) and plain < 0.1 * double < 0.1 * nothing
    assert "own gain=0 " in (summary := ni.load_run("out").summary) and "strength 0" not in summary
    tuned = run(*LINEAR, "+custom.own._tune_.gain=[0,1,2]", out="tuned")
    assert (tuned.level[1], tuned.test_error[1]) == (1, pytest.approx(plain))


def test_a_nested_class_and_a_function_on_synthetic_data():
    nested = (
        "{_target_:torch_noiseinj.Sometimes,p:1,augmentation:{_target_:mine.Scale},_tune_:{augmentation:{gain:[1,9]}}}"
    )
    function = "{_target_:mine.blank,_partial_:true,columns:20}"
    rows = run(*TINY, "features_per_sample=0.5", "methods=[none,a,b]", f"+custom.a={nested}", f"+custom.b={function}")
    assert rows.theory.tolist() == ["closed_form", "sampled", "sampled"]
    assert rows.level[1] in (1, 9) and np.isnan(rows.level[2]) and rows.test_error[2] > 0.4


def test_a_stored_target_is_imported_only_if_it_is_named_again():
    before = run(*LINEAR, "+custom.own.gain=1", "+custom.own.spread=0.5", "trials=3", out="whole")
    run(*LINEAR, "+custom.own.gain=1", "+custom.own.spread=0.5")
    write_module("raise SystemExit('imported')")
    noiseinj("report", "out")
    assert len(ni.load_run("out").best.predict(X)) == 80
    for arguments in (["trials=3"], ["+custom.other._target_=torch.nn.Dropout"]):
        with pytest.raises(SystemExit, match=r"add \+\+custom.own._target_=mine.Scale"):
            run(*arguments)
    write_module()
    assert run("trials=3", "++custom.own._target_=mine.Scale").equals(before)


@pytest.mark.parametrize("hidden", [[{"_target_": "os.getcwd"}], "${oc.create:{_target_:os.getcwd}}"])
def test_a_target_among_stored_arguments_is_not_imported_either(hidden):
    run(*LINEAR, "+custom.own.gain=1")
    record = json.loads(Path("out/run.json").read_text())
    record["config"]["custom"]["own"]["spread"] = hidden
    Path("out/run.json").write_text(json.dumps(record))
    with pytest.raises(SystemExit, match=r"os.getcwd|interpolation"):
        run("+custom.own._target_=mine.Scale")


def test_changed_code_does_not_continue_a_run():
    run(*LINEAR, "+custom.own.gain=2")
    write_module(MODULE.replace("x * (", "x + ("))
    with pytest.raises(SystemExit, match="code or the weights behind it have changed"):
        run(*LINEAR, "+custom.own.gain=2")


def test_a_network_sees_each_distinct_input_once_in_a_run():
    methods = "methods=[none,dropout,inverted_dropout,feature_noise]"
    run(*NETWORK, methods, "learning_curves=true", "trials=3")
    probes = 8 + 4 + 2  # that check it, and that the saved model will know it by
    assert sum(sys.modules["mine"].ROWS) == 80 + probes
    run(*NETWORK, "methods=noise", "noise.std=0.5", "trials=1", out="noise")
    assert sum(sys.modules["mine"].ROWS) <= 2 * (80 + probes) + 2 * 60 + 2 * 80  # the trial's copies, and the model's


def test_the_model_of_a_network_predicts_once_that_is_named_again(capsys):
    run(*NETWORK, "methods=none", "ridge=0.01", "+network.width=7")
    assert "NEW_DATA --network mine.network" in capsys.readouterr().out
    write_module("raise SystemExit('imported')")
    for arguments in ([], ["--network", "mine.other"]):
        with pytest.raises(SystemExit, match=r"mine\.network"):
            noiseinj("predict", "out", "a.npz", *arguments)
    write_module()
    noiseinj("predict", "out", "a.npz", "--network", "mine.network", "--out", "p.csv")
    torch.manual_seed(0)
    network = sys.modules["mine"].network(7)
    features = network(torch.tensor(X).float()).detach().double()
    expected = Ridge(0.8).fit(features, Y).predict(features)
    np.testing.assert_allclose(table("p.csv").prediction, expected, atol=1e-5)
    np.testing.assert_allclose(ni.load_model("out/model.npz", network).predict(X), expected, atol=1e-5)
    with pytest.raises(ValueError, match="other weights"):
        ni.load_model("out/model.npz", sys.modules["mine"].network(7))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("methods=own +custom.own._target_=mine.Nothing", "custom.own: cannot make mine.Nothing"),
        ("methods=own +custom.own._target_=mine.blank +custom.own.columns=1", "_partial_=true"),
        ("methods=own +custom.own.gain=1", "custom.own needs a _target_"),
        ("methods=own +custom.own={_target_:mine.Scale,_tune_:{gain:1,spread:1}}", "can vary one parameter"),
        ("methods=own +custom.own={_target_:mine.Scale,gain:nan}", "Scale returned NaN"),
        ("methods=own +custom.own={_target_:mine.Scale,gain:1} copies=inf", "Scale defines no law"),
        ("corruptions=blur", "unknown corruption 'blur'"),
        ("corruptions=own +custom.own={_target_:torch_noiseinj.FeatureNoise,std:1}", "must act on the inputs"),
        ("features=network", "network needs a _target_"),
        ("network._target_=mine.network", "only with features=network"),
        ("features=network network._target_=torch.nn.Flatten +network.start_dim=0", "must return features of shape"),
        ("features=pretrained", "needs pretrained.name"),
    ],
)
@pytest.mark.quick_cases(4)
def test_own_code_that_cannot_work_is_named_before_the_run(arguments, message):
    with pytest.raises(SystemExit, match=message):
        run(*DATA, *arguments.split())
    assert not Path("out").exists()
