import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

import torch_noiseinj as ni
from runs import events, noiseinj, run, source_of, stored, table
from torch_noiseinj import load_model
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.data.columns.encoding import encode, learn_columns

SMALL = "num_features=20", "copies=3", "trials=2", "tuning.std=[0,0.3]", "tuning.rate=[0,0.1]", "device=cpu"
OWN = "data=table", "data.path=ma table é.csv", "data.target=y", *SMALL


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(500, 30, 80), "b": rng.normal(size=80), "kind": rng.choice(["u", "v"], 80)})
    frame["y"] = (frame.a - 500) / 30 + 2 * (frame.kind == "u") + 0.1 * rng.normal(size=80)
    frame.to_csv("ma table é.csv", index=False)
    return frame


def encoded(frame, train):
    scaled = StandardScaler().fit(frame.loc[train, ["a", "b"]]).transform(frame[["a", "b"]])
    indicators = pd.get_dummies(frame.kind).to_numpy(float)
    return torch.tensor(np.c_[scaled, indicators - indicators[train].mean(0)])


def peer_predictions(frame, train, method, level, ridge, seed):
    x, model = encoded(frame, train), ni.RandomFeatures(4, 20, seed=seed, bias_std=0.5)
    augmentation = {"none": None, "noise": ni.GaussianNoise(level), "dropout": ni.Dropout(level)}[method]
    rows = ni.augmented_features(model, x[train], augmentation=augmentation, copies=3, seed=seed)
    peer = Ridge(3 * len(train) * ridge).fit(rows.flatten(0, 1), np.tile(frame.y[train], 3))
    return peer.predict(model.features(x))


def test_each_split_is_scikit_learns_fit_scored_on_the_test_rows(frame, capsys):
    rows = run(*OWN)
    record, measurements, _ = stored()
    for index in range(2):
        seed = derive_seed(0, Stream.TRIAL, index)
        train, test = source_of().rows(seed)
        assert (len(test), sorted([*train, *test])) == (20, list(range(80)))
        for point, found in zip(record.points, (trials[index] for trials in measurements), strict=True):
            errors = (peer_predictions(frame, train, point.method, found.level, found.ridge, seed) - frame.y) ** 2
            assert found.scores["test_error"] == pytest.approx(errors[test].mean(), rel=1e-7)
    assert rows[["train_error_theory", "test_error_theory"]].isna().all(axis=None)
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("80 rows, 3 input columns", "regression", "gain over the plain"))
    assert not any(name.endswith("theory") for name in events("out/tensorboard"))  # too few rows for a population


def test_the_test_rows_have_no_say_in_scaling_or_tuning(frame):
    run(*OWN, "trials=1")
    _, test = source_of().rows(derive_seed(0, Stream.TRIAL, 0))
    frame.loc[test, ["a", "b", "y"]] *= -7
    frame.to_csv("ma table é.csv", index=False)
    with pytest.raises(SystemExit, match=r"data.path \(its contents\)"):
        run(*OWN, "trials=1")
    run(*OWN, "trials=1", out="changed")
    for before, after in zip(stored().measurements, stored("changed").measurements, strict=True):
        old, new, on_test = before[0], after[0], {"scores", "traces"}
        assert new.scores["train_error"] == old.scores["train_error"]
        assert new.scores["test_error"] > 10 * old.scores["test_error"]
        assert new.model_dump(exclude=on_test) == old.model_dump(exclude=on_test)


@pytest.mark.parametrize(("scaling", "variances"), [("each", [1, 1, 0]), ("shared", [2.7, 0.3, 0])])
def test_scaling_is_for_each_column_or_shared(scaling, variances):
    inputs = pd.DataFrame({"wide": [7.0, 13], "narrow": [0.0, 2], "constant": [5.0, 5]})
    x = encode(learn_columns(inputs, scaling), inputs).numpy()
    np.testing.assert_allclose([x.mean(0), x.var(0)], [[0, 0, 0], variances], atol=1e-12)


@pytest.mark.parametrize(
    ("candidates", "ends"),
    [
        (("tuning.ridge=[1e3,1e4]", "tuning.std=0", "tuning.extend_ridge=false"), ["tuning.ridge"]),
        (("tuning.ridge=[1e3,1e4]", "tuning.std=0"), []),
        (("tuning.ridge=[0,1e4]", "tuning.std=[5,50]"), ["tuning.std"]),
        (("tuning.ridge=[1e-2,1e4]", "tuning.std=[0,50]"), []),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_choice_at_an_end_of_its_candidates_is_named(frame, candidates, ends):
    note = str(run(*OWN, "methods=noise", *candidates).note[0])
    for text in (note, Path("out/summary.txt").read_text("utf-8")):
        assert sorted(set(re.findall(r"at an end of ([\w.]+)", text))) == sorted(ends)


def test_the_saved_model_is_the_recommended_one_refitted_on_all_rows(frame, capsys):
    run(*OWN)
    (row,) = table("out/verdict.csv").query("recommended").itertuples()
    training = load_model("out/model.npz").metadata.training
    method = json.loads(training["point"])["method"]
    assert (training["level"], training["ridge"]) == (row.level, row.ridge)
    expected = peer_predictions(frame, np.arange(80), method, training["level"], training["ridge"], 0)
    frame[["kind", "b", "a"]].rename(columns=str.upper).to_csv("new.csv", sep=";", decimal=",", index=False)
    capsys.readouterr()
    noiseinj("predict", "out", "new.csv")
    np.testing.assert_allclose(table(io.StringIO(capsys.readouterr().out)).prediction, expected, atol=1e-8)
    np.testing.assert_allclose(load_model("out/model.npz").predict(frame[:1]), expected[:1], atol=1e-8)
    with pytest.warns(UserWarning, match="never saw"):
        load_model("out/model.npz").predict(frame.assign(kind="w"))


def test_tiny_targets_keep_their_digits(frame):
    rows = run(*OWN)
    frame.assign(y=frame.y * 1e-8).to_csv("ma table é.csv", index=False)
    for column, values in run(*OWN, out="tiny")[["test_error", "test_error_se"]].items():
        np.testing.assert_allclose(values, 1e-16 * rows[column], rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "scheme"),
    [
        (["copies=inf"], "leave-one-sample-out"),
        (["copies=inf", "tuning.leave_one_out=exact"], "5-fold"),
        (["ridge=[0,1]", "num_features=70"], "5-fold"),
    ],
)
def test_all_methods_are_estimated_by_one_scheme(frame, keys, scheme):
    run(*OWN, *keys, "learning_curves=false")
    assert {each.scheme for trials in stored().measurements for each in trials.values()} == {scheme}


@pytest.mark.slow
def test_predicted_labels_stay_text_in_a_spreadsheet(frame):
    frame.assign(y=np.where(frame.kind == "u", "=1+1", "-1x")).to_csv("ma table é.csv", index=False)
    run(*OWN)
    noiseinj("predict", "out/model.npz", "ma table é.csv", "--out", "labels.csv")
    assert table("labels.csv").prediction.tolist() == np.where(frame.kind == "u", "'=1+1", "'-1x").tolist()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_predict_refuses_what_it_cannot_use(frame):
    run(*OWN, "methods=none")
    frame.drop(columns="b").to_csv("narrow.csv")
    frame.assign(b=frame.b.astype(object).mask(frame.index == 3, "soon")).to_csv("gap.csv")
    np.savez("pickled.npz", metadata=np.array(Payload()))
    np.savez("newer.npz", metadata=json.dumps({"format": 99}))
    Path("cut.npz").write_bytes(Path("out/model.npz").read_bytes()[:500])
    for arguments, message in [
        (("out", "narrow.csv"), "no column 'b'"),
        (("out", "gap.csv"), "'b' has 'soon' in line 5"),
        (("out", "narrow.csv", "--out", "gap.csv"), "exists already"),
        (("pickled.npz", "gap.csv"), "not a model"),
        (("cut.npz", "gap.csv"), "damaged"),
        (("newer.npz", "gap.csv"), "upgrade"),
    ]:
        with pytest.raises(SystemExit, match=message):
            noiseinj("predict", *arguments)
    assert not Path("ran").exists()


@pytest.mark.parametrize(("name", "chance"), [("digits", 0.9), ("breast_cancer", 0.37), ("diabetes", 5930)])
@pytest.mark.quick_cases(1)
def test_the_bundled_tables_are_learnt(name, chance):
    rows = run(f"data={name}", *SMALL, "num_features=[10,60]", "learning_curves=false", "baselines=false")
    assert (rows.query("num_features == 60").test_error < 0.7 * chance).all()


@pytest.mark.slow
def test_learning_curves_on_digits_agree_with_their_prediction():
    run(
        "data=digits",
        "num_features=150",
        "copies=4",
        "noise.std=0.5",
        "dropout.rate=0.3",
        "ridge=1e-2",
        "trials=4",
        "baselines=false",
    )
    curves = table("out/learning_curves.csv").dropna(subset="predicted")
    assert curves.x.tolist() == [42, 84, 168] * 3
    assert ((curves.predicted - curves.measured).abs() < 3 * curves.measured_se + 0.03 * curves.predicted).all()


@pytest.mark.parametrize("unit", [1e-4, 0.03, 1, 100, 1e6])
@pytest.mark.quick_cases(1)
def test_the_summary_keeps_its_digits_in_any_unit_of_the_target(frame, unit):
    frame.assign(y=frame.y * unit).to_csv("ma table é.csv", index=False)
    run(*OWN, "learning_curves=false")
    _expected, *printed = [
        float(mean) for mean in re.findall(r"(\S+) ± \d", Path("out/summary.txt").read_text("utf-8"))
    ]
    errors = table("out/verdict.csv").test_error
    rounding = np.where(errors.between(0.01, 10), 5e-5, 5e-5 * errors)  # four decimals, or five significant digits
    assert len(printed) == 2 * len(errors) == 6  # in the answer, and in the ranking
    assert (np.abs(printed[3:] - errors) <= rounding).all()
