"""Every way in gives the same data set, and honours or refuses each key."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
import torch
from sklearn.datasets import dump_svmlight_file
from torch.utils.data import TensorDataset

import torch_noiseinj as ni
from runs import dataset, noiseinj, run, table

QUICK = {"num_features": 12, "copies": 2, "trials": 2, "learning_curves": False, "baselines": False, "device": "cpu"}
SCORES = ["test_error", "train_error", "test_error_estimated", "ridge", "level"]


def samples(seed):
    """Columns of very different units, and in turn values, two classes or many. Some have a counter or repeats."""
    rng = np.random.default_rng(seed)
    x = rng.normal(rng.normal(0, 5, 4), rng.lognormal(0, 1, 4), (150, 4))
    signal = (x[:, 0] - x[:, 0].mean()) / x[:, 0].std() + rng.normal(0, 0.5, 150)
    y = [signal, 2 * (signal > 0) + 3, rng.permutation(150) % 25 + 1][seed % 3]
    if seed % 2:
        x = np.column_stack([np.arange(150) + 7, x, np.full(150, 0.1)])
    return (x[np.arange(150) % 100], y[np.arange(150) % 100]) if seed == 4 else (x, y)


def frame_of(x, y):
    return pd.DataFrame(x).add_prefix("c").assign(y=y)


@pytest.mark.parametrize(("seed", "scaling"), list(enumerate(["each", "shared", "none", "center", "each", "none"])))
@pytest.mark.quick_cases(1)
def test_the_same_samples_give_the_same_results_and_predictions(seed, scaling):
    (x, y), keys = samples(seed), {**QUICK, "seed": seed}
    frame = frame_of(x, y)
    frame.to_csv("a.csv", index=False)
    np.savez("a.npz", x=x, y=y)
    common = [f"{key}={value}" for key, value in keys.items()] + [f"data.scaling={scaling}", "methods=[none,noise]"]
    expected = run("data=table", "data.path=a.csv", "data.target=y", *common, out="csv")
    predictions = ni.load_model("csv").predict("a.csv").astype(float)
    found = [(run("data=arrays", "data.path=a.npz", *common, out="npz"), ni.load_model("npz").predict(x))]
    tensors = torch.tensor(x), torch.tensor(y)
    for given, new in [((frame, "y"), frame), (tensors, tensors[0]), ((TensorDataset(*tensors), None), x)]:
        result = ni.compare(*given, ["noise"], data={"scaling": scaling}, **keys)
        found.append((result.table, result.best.predict(new)))
    for rows, predicted in found:
        pd.testing.assert_frame_equal(rows[SCORES], expected[SCORES], rtol=1e-5)
        np.testing.assert_allclose(predicted.astype(float), predictions, rtol=1e-5, atol=1e-7)


def write(name, x, y):
    if name.endswith("jsonl"):
        Path(name).write_text("\n".join(json.dumps(row) for row in frame_of(x, y).to_dict("records")) + "\n\n")
    elif name.endswith("safetensors"):
        safetensors.numpy.save_file({"x": x, "y": y}, name)
    elif name.endswith("mat"):
        scipy.io.savemat(name, {"X": scipy.sparse.csc_array(x) if "sparse" in name else x, "Y": y})
    else:
        dump_svmlight_file(x, y, name, zero_based="zero" in name)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("table", "a.jsonl")]
    + [
        (kind, name)
        for kind in ("table", "arrays")
        for name in ("a.safetensors", "a.mat", "sparse.mat", "no_suffix", "zero.svm")
    ],
)
@pytest.mark.quick_cases(3)
def test_further_formats_give_the_samples_and_are_predicted(kind, name):
    x, y = samples(0)
    x, y = x[:40].copy(), (y[:40] > 0).astype(int)
    x[:2, [0, -1]] = 0  # which a sparse file leaves out
    write(name, x, y)
    keys = ["data.target=y"] * name.endswith("jsonl") + ["features=identity", "methods=none", "ridge=0.1", "trials=1"]
    run(f"data={kind}", f"data.path={name}", "data.scaling=each", *keys, "learning_curves=false", "baselines=false")
    expected = ni.compare(x, y, [], features="identity", ridge=0.1, **QUICK | {"trials": 1})
    assert table("out/results.csv").train_error[0] == pytest.approx(expected.table.train_error[0])
    write(f"new_{name}", x[:2], y[:2])
    predicted = ni.load_model("out").predict(f"new_{name}").astype(int)
    assert predicted.tolist() == expected.best.predict(x[:2]).tolist()


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", '{"a": 1, "y": 2}\n{"a": 1,\n', "line 2 of a.jsonl is not JSON"),
        ("a.jsonl", "[1, 2]\n", "line 1 of a.jsonl must be an object"),
        ("a.safetensors", "no tensors", "cannot read a.safetensors"),
        ("a.mat", "no matrix" * 30, "cannot read a.mat"),
        ("a.svm", "1 2:x\n", "cannot read a.svm as a LIBSVM file"),
    ],
)
def test_a_damaged_file_is_named(name, contents, message):
    Path(name).write_text(contents)
    with pytest.raises(ValueError, match=message):
        dataset(path=name, target="y")


RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(600, 5))


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.arange(600) % 25, 25),
        (np.arange(600) % 25 + 1.0, 25),
        (np.delete(np.arange(25), 9)[np.arange(600) % 24], 24),
        (RNG.integers(0, 60, 600), 60),
        (np.arange(600) % 25 + 18, None),
        (np.minimum(RNG.geometric(0.15, 600), 24 + RNG.integers(0, 8, 600)), None),  # a count
        (np.argsort(np.argsort(NOISE[:, 0] + RNG.normal(size=600))) // 20, None),  # a rank that an input follows
    ],
)
def test_many_whole_numbers_are_classes_or_values_alike_in_a_table_and_an_array(y, classes):
    frame_of(NOISE, y).to_csv("a.csv", index=False)
    np.savez("a.npz", x=NOISE, y=y)
    for found in (dataset(path="a.csv", target="y"), dataset("arrays", path="a.npz")):
        assert (found.target.classes and len(found.target.classes)) == classes


X = RNG.normal(size=(80, 3))
Y = (X[:, 0] > 0).astype(int)


@pytest.mark.parametrize(
    "data",
    [
        {"drop": [1]},
        {"categorical": [4]},
        {"missing_values": [-999]},
        {"group": 4},
        {"time": 2, "drop": [2]},
        {"missing": "drop"},
        {},
    ],
)
@pytest.mark.quick_cases(2)
def test_the_keys_for_columns_act_on_a_matrix_as_on_a_table(data):
    x = np.column_stack([X, np.arange(80) % 16])
    x[5, 2] = -999
    if data.keys() <= {"missing"}:
        x[7, 0] = np.nan
    from_table, from_matrix = (ni.compare(*given, [], data=data, **QUICK) for given in [(frame_of(x, Y), "y"), (x, Y)])
    pd.testing.assert_frame_equal(from_matrix.table[SCORES], from_table.table[SCORES])
    assert (from_matrix.table.test_error[0] > 0.3) == (data == {"drop": [1]})
    assert (
        from_matrix.best.predict(x[10:]).tolist() == from_table.best.predict(frame_of(x, Y)[10:]).astype(int).tolist()
    )


def test_a_dropped_column_of_a_matrix_is_dropped_in_its_test_part_and_in_new_samples():
    leaky = np.column_stack([Y + 0.01 * X[:, 1], X[:, 1:]])
    result = ni.compare(leaky[:50], Y[:50], [], test=(leaky[50:], Y[50:]), data={"drop": 1}, **QUICK)
    assert result.table.input_dim[0] == 2 and result.table.test_error[0] > 0.25
    result.best.save("model.npz")
    model = ni.load_model("model.npz")
    assert model.predict(leaky).tolist() == model.predict(torch.tensor(leaky * [-1, 1, 1])).tolist()


@pytest.mark.parametrize(
    ("x", "keys", "message"),
    [
        (X, {"data": {"sheet": "one"}}, "data.sheet is for spreadsheets"),
        (X, {"data": {"path": "a.npz"}}, "data.path is for data that is read from files"),
        (X, {"data": {"test_fraction": 0.5}, "test": (X, Y)}, "data.test_fraction .* its own test part"),
        (X, {"data": {"drop": [0]}}, "data.drop: there is no column '0'"),
        (X, {"data": {"group": 1}, "groups": np.arange(80) // 2}, "groups cannot be given together"),
        (X[:, None], {"data": {"drop": [1]}}, "data.drop is for tables and dense matrices"),
        (scipy.sparse.csr_array(X), {"data": {"drop": [1]}}, "data.drop is for tables and dense matrices"),
        (pd.DataFrame(X), {"data": {"delimiter": ";"}}, "data.delimiter is for delimited text"),
        (pd.DataFrame(X), {"data": {"target": "0"}}, "data.target contradicts"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(x, keys, message):
    with pytest.raises(ValueError, match=message):
        ni.compare(x, Y, [], **keys)


@pytest.mark.parametrize(
    "command", ["data.drop=[a]", "data=diabetes data.header=false", "data=table data.path=a.parquet data.sheet=one"]
)
def test_the_command_refuses_a_key_that_its_data_has_no_use_for(command):
    frame_of(X, Y).to_parquet("a.parquet")
    with pytest.raises(SystemExit, match="would have no effect"):
        noiseinj(*command.split())


def test_compare_names_the_keys_for_parts_that_the_run_lacks(capsys):
    ni.compare(X, Y, [], features="identity", noise={"std": 1}, sgd={"lr": 1}, seed=1, **QUICK)
    assert "nothing that noise.std, sgd.lr, num_features would change" in capsys.readouterr().err


def test_float32_columns_with_a_large_mean_are_no_constants():
    x = (8000 + 0.05 * X).astype(np.float32)
    for given in (x, x[:, None]):
        result = ni.compare(given, Y, [], features="identity", data={"scaling": "each"}, **QUICK)
        assert result.table.test_error[0] <= 0.1


@pytest.mark.parametrize("y", [X[:, 0], Y])
def test_hidden_test_targets_are_refused(y):
    frame_of(X, y).to_csv("a.csv", index=False)
    frame_of(X + 1, -1).to_csv("hidden.csv", index=False)
    with pytest.raises(ValueError, match="every test target is -1"):
        dataset(path="a.csv", target="y", test_path="hidden.csv")
    with pytest.raises(ValueError, match="every test target is -1"):
        ni.compare(X, y, test=(X + 1, np.full(80, -1)))


def test_a_test_part_of_one_class_is_pointed_out():
    assert "every test target is 0" in ni.compare(X, Y, [], test=(X + 1, 0 * Y), **QUICK).verdict


@pytest.mark.parametrize("words", [("vitamin A", "vitamin B"), ("电影 好", "电影 差"), ("电影好看", "电影难看")])
@pytest.mark.quick_cases(1)
def test_words_of_one_character_count(words):
    filler = ["".join(RNG.choice(list("天地人山水火木金土日月"), 6)) for _ in Y]
    texts = [words[label] + " " * (" " in words[0]) + more for label, more in zip(Y, filler, strict=True)]
    assert ni.compare(texts, Y, [], trials=2, device="cpu").table.test_error[0] == 0
