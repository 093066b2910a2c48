"""Saved models that average at test time, or that need a user's activation or augmentation."""

import io
import json
import math
import pickle
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torch_noiseinj as ni
from oracles import distance, problem
from runs import noiseinj, run
from torch_noiseinj.errors import NewerFormatError
from torch_noiseinj.run import comparison

X, Y = (part.numpy() for part in problem(48, 4))
QUICK = {"trials": 1, "num_features": 20, "copies": 2, "ridge": 1e-2, "baselines": False, "learning_curves": False}
KEYS = [f"{key}={value}" for key, value in QUICK.items()]
MY_CODE = """
import torch

def bump(h):
    return torch.exp(-h * h) + h

class Jitter(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x + self.size * torch.randn_like(x)
"""


def jitter(x):
    return x + 0.5 * torch.randn_like(x)


def tanh(h):
    """A user's function that has the name of a built-in activation, but other values."""
    return torch.tanh(2 * h)


@pytest.fixture(autouse=True)
def last_point_wins(monkeypatch):
    """On so few samples no method is clearly better, and ``compare`` would always give the model of plain ridge."""
    monkeypatch.setattr(comparison, "best_point", lambda results: results.run.points[-1])


def best(methods, **keys):
    return ni.compare(X, Y, methods, **QUICK | keys).best


def reloaded(model, **code):
    model.save("model.npz")
    return ni.load_model("model.npz", **code)


def stored_description(model):
    return json.loads(np.load(io.BytesIO(model.packed()))["metadata"].item())


def assert_same_in_any_batch(model, *others):
    outputs, order = model.predict(X), np.random.default_rng(0).permutation(len(X))[:7]
    for other in (model, pickle.loads(pickle.dumps(model)), *others):
        assert distance(other.predict(X[order]), outputs[order]) < 1e-10
        assert distance(other.predict(X[3]), outputs[3:4]) < 1e-10


@pytest.mark.parametrize("test_copies", [3, math.inf])
@pytest.mark.parametrize(
    ("methods", "keys"),
    [
        (["noise"], {"noise": {"std": 0.5}}),
        (["noise_dropout"], {"noise_dropout": {"std": 0.5, "rate": 0.1}}),
        ({"mine": ni.GaussianNoise([0.4, 0.5])}, {}),
    ],
    ids=["by name", "with a setting", "as an object"],
)
def test_a_built_in_method_is_saved_with_the_model(methods, keys, test_copies):
    model = best(methods, test_copies=test_copies, **keys)
    assert model.test_copies == test_copies
    assert_same_in_any_batch(model, reloaded(model))
    with pytest.raises(ValueError, match="takes no other"):
        reloaded(model, augmentation=jitter)

    # The same average by plain simulation, from the model's arrays.
    rng, rate = np.random.default_rng(0), keys.get("noise_dropout", {}).get("rate", 0)
    rows = (X[:8] - X.mean(0)) / X.std(0) + model.metadata.training["level"] * rng.standard_normal((500, 8, 4))
    features = np.maximum(rows @ model.matrix + model.features.bias.numpy(), 0) * (rng.random((500, 8, 20)) >= rate)
    outputs = (features @ model.weights + model.intercept)[..., 0]
    errors = (model.predict(X[:8]) - outputs.mean(0)) / (outputs.std(0) * math.sqrt(1 / 500 + 1 / test_copies))
    assert np.abs(errors).max() < 4 and errors.std() > 0.2


def test_a_model_without_averaging_has_no_trace_of_it():
    for model in (best(["noise"], noise={"std": 0.5}), best(["none"], test_copies=4)):
        assert model.test_copies == 0 and "averaging" not in stored_description(model)
        assert stored_description(model)["features"]["fields"]["activation"] == "relu"
    for code, message in [({"augmentation": jitter}, "no augmentation"), ({"activation": tanh}, "takes no other")]:
        with pytest.raises(ValueError, match=message):
            reloaded(model, **code)


def test_a_method_of_a_later_release_is_refused():
    model = best(["noise"], noise={"std": 0.5}, test_copies=2)
    description = stored_description(model)
    description["averaging"]["built_in"]["method"] = "blur"
    np.savez("later.npz", **dict(np.load(io.BytesIO(model.packed()))) | {"metadata": json.dumps(description)})
    with pytest.raises(NewerFormatError, match="blur"):
        ni.load_model("later.npz")


@pytest.mark.parametrize(
    "make",
    [lambda: jitter, lambda: ni.Chain(ni.GaussianNoise([0.01, 0.5]), ni.Dropout(0.1))],
    ids=["function", "chain"],
)
def test_a_users_augmentation_must_be_given_again(make):
    model = best({"mine": make()}, test_copies=3)
    assert_same_in_any_batch(model, reloaded(model, augmentation=make()))
    lacking = pickle.loads(pickle.dumps(reloaded(model)))
    assert lacking.packed() == reloaded(model).packed()
    with pytest.raises(ValueError, match=r"your augmentation mine.*load_model\(path, augmentation="):
        lacking.predict(X)
    with pytest.raises(ValueError, match="makes other copies"):
        reloaded(model, augmentation=lambda x: x + torch.randn_like(x))


def test_a_users_activation_must_be_given_again():
    model = best(["none"], activation=tanh)
    assert_same_in_any_batch(model, reloaded(model, activation=tanh), reloaded(reloaded(model), activation=tanh))
    with pytest.raises(ValueError, match=r"load_model\(path, activation="):
        pickle.loads(pickle.dumps(reloaded(model))).predict(X)
    for other in ("tanh", "torch.tanh", torch.tanh):
        with pytest.raises(ValueError, match="other values"):
            reloaded(model, activation=other)


def test_the_printed_command_names_the_users_code_and_nothing_is_imported_without_it(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("averaged_code.py").write_text(MY_CODE)
    pd.DataFrame(X, columns=list("abcd")).assign(y=Y).to_csv("rows.csv", index=False)
    custom = "+custom.mine._target_=averaged_code.Jitter", "+custom.mine._tune_.size=[0.4,0.5]", "methods=mine"
    table = "data=table", "data.path=rows.csv", "data.target=y"
    run(*table, *KEYS, *custom, "activation=averaged_code.bump", "test_copies=3")
    printed = capsys.readouterr().out
    (command,) = [line for line in printed.splitlines() if "noiseinj predict" in line]
    assert command.endswith("--activation averaged_code.bump --augmentation averaged_code.Jitter")
    assert "averaged over 3 test copies" in printed
    arguments = shlex.split(command.replace("NEW_DATA", "rows.csv"))[1:]

    del sys.modules["averaged_code"]
    with pytest.raises(ValueError, match=r"--augmentation averaged_code\.Jitter"):
        ni.load_model("out").predict("rows.csv")
    with pytest.raises(ValueError, match="which was not named"):
        ni.load_model("out", augmentation="torch.nn.Identity")
    with pytest.raises(ValueError, match=r"--activation averaged_code\.bump"):
        ni.load_model("out", augmentation=jitter)
    assert "averaged_code" not in sys.modules

    noiseinj(*arguments, "--out", "predicted.csv")
    code = sys.modules.pop("averaged_code")
    size = ni.load_model("out").metadata.training["level"]
    model = ni.load_model("out", activation=code.bump, augmentation=code.Jitter(size))
    assert distance(pd.read_csv("predicted.csv").prediction.to_numpy(copy=True), model.predict("rows.csv")) < 1e-5


def test_a_model_of_words_averages_its_logits_and_keeps_the_rows_sparse():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2
    texts = [" ".join(f"w{word}" for word in rng.integers(20, size=8) + 8 * label) for label in labels]
    keys = QUICK | {"loss": "logistic", "metric": "log_loss", "input_dropout": {"rate": 0.5}, "test_copies": 16}
    del keys["num_features"]
    model = ni.compare(texts, labels, ["input_dropout"], **keys).best
    probabilities = model.predict_proba([*texts, ""]).to_numpy()
    assert model.test_copies == 16 and np.isfinite(probabilities).all()
    np.testing.assert_allclose(reloaded(model).predict_proba(texts[:4:-1]), probabilities[59:4:-1], rtol=1e-10)
