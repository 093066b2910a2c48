"""Sparse inputs, and free text as bags of words."""

import math
import pickle
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

import torch_noiseinj as ni
from oracles import distance, least_squares
from runs import noiseinj, run, table
from torch_noiseinj.data import tables as table_source
from torch_noiseinj.estimator import AugmentedLogisticClassifier, AugmentedRidgeClassifier
from torch_noiseinj.samples.sparse import as_sparse, take

RNG = np.random.default_rng(0)
DENSE = (RNG.random((120, 40)) < 0.15) * RNG.uniform(0.5, 2, (120, 40))
DENSE[7] = 0
SPARSE = scipy.sparse.csr_matrix(DENSE)
LABELS = (DENSE[:, :20].sum(1) - DENSE[:, 20:].sum(1) + RNG.normal(size=120) > 0).astype(int)
TEXTS = [" ".join([f"Wörd{i}" for i in np.flatnonzero(row)] + [f"once{number}."]) for number, row in enumerate(DENSE)]
FRAME = pd.DataFrame({"the text": TEXTS, "y": np.array(["bad", "good"])[LABELS]})
DATA = ["data=table", "data.path=t.csv", "data.target=y", "trials=2", "device=cpu"]
WORDS = [*DATA, "data.text=['the text']", "features=identity", "methods=[none,input_dropout]", "tuning.rate=[0.2,0.9]"]


@pytest.fixture(autouse=True)
def file():
    FRAME.to_csv("t.csv", index=False)


@pytest.mark.parametrize("seed", range(5))
def test_rows_are_taken_as_from_a_dense_matrix(seed):
    index = torch.tensor(np.random.default_rng(seed).integers(120, size=seed * 50))
    for rows in (index, slice(seed, 20 * seed), slice(None)):
        assert torch.equal(take(as_sparse("x", SPARSE), rows).to_dense(), torch.tensor(DENSE)[rows])


@pytest.mark.parametrize("fit", [ni.fit_ridge, ni.fit_logistic])
@pytest.mark.parametrize(
    "augmentation", [None, ni.InputDropout(0.6), ni.Dropout(0.3), ni.InvertedDropout(0.3), ni.GaussianNoise(0.3)]
)
@pytest.mark.parametrize("x", [SPARSE, SPARSE.tocsc(), torch.tensor(DENSE).to_sparse()], ids=["csr", "csc", "torch"])
def test_the_limit_is_that_of_dense_inputs(fit, augmentation, x):
    sparse, dense = ni.FrozenFeatures(), ni.FrozenFeatures()
    settings = {"augmentation": augmentation, "copies": math.inf, "intercept": True}
    found, expected = fit(sparse, x, LABELS, **settings), fit(dense, DENSE, LABELS, **settings)
    assert distance(sparse(x), dense(DENSE)) < 1e-5
    assert found.objective == pytest.approx(expected.objective, rel=1e-9)


def test_finite_copies_drop_entries_and_are_fitted_exactly():
    model, copies = ni.FrozenFeatures(), {"augmentation": ni.InputDropout(0.25), "copies": 9, "seed": 2}
    rows = ni.augmented_features(model, SPARSE, **copies).to_dense()
    ratios = (rows / torch.tensor(DENSE))[:, DENSE > 0]
    assert set(ratios.flatten().round(decimals=9).tolist()) == {0, round(4 / 3, 9)} and not rows[:, DENSE == 0].any()
    assert abs((ratios == 0).double().mean() - 0.25) < 4 * (0.25 * 0.75 / ratios.numel()) ** 0.5
    y = np.c_[LABELS, DENSE[:, 0]]
    ni.fit_ridge(model, SPARSE, y, ridge=0.01, **copies)
    assert distance(model.readout, least_squares(rows, y, 0.01)[0]) < 1e-5


@pytest.mark.parametrize(("loss", "fit"), [("squared", ni.fit_ridge), ("logistic", ni.fit_logistic)])
@pytest.mark.parametrize("copies", [3, math.inf])
@pytest.mark.quick_cases(1)
def test_sgd_takes_sparse_inputs(loss, fit, copies):
    model = ni.FrozenFeatures()
    settings = {"augmentation": ni.InputDropout(0.3), "copies": copies, "ridge": 0.03, "intercept": True}
    fit(model, SPARSE, LABELS, **settings)
    expected = model(SPARSE).detach()
    ni.fit_sgd(model, SPARSE, LABELS, loss=loss, steps=1000, **settings)
    assert distance(model(SPARSE), expected) < 0.05


@pytest.mark.parametrize("kind", [AugmentedRidgeClassifier, AugmentedLogisticClassifier])
@pytest.mark.parametrize("copies", [2, math.inf])
@pytest.mark.quick_cases(1)
def test_estimators_tune_on_inputs_that_could_not_be_dense(kind, copies):
    """12,000 by 200,000 numbers would take 19 GB."""
    x = scipy.sparse.hstack([scipy.sparse.vstack([SPARSE] * 100), scipy.sparse.csr_matrix((12_000, 200_000))])
    model = kind(features="identity", method="input_dropout", level=0.1, copies=copies, ridge=[0.1, 1e9], folds=2)
    assert model.fit(x, np.tile(LABELS, 100)).ridge_ == 0.1
    assert model.score(x.tocsr()[:120], LABELS) > 0.8


def test_what_would_make_them_dense_is_refused():
    with pytest.raises(ValueError, match="noise may fill in the zeros"):
        ni.fit_logistic(ni.FrozenFeatures(), SPARSE, LABELS, augmentation=ni.GaussianNoise(1), copies=2)
    for model in (ni.RandomFeatures(40, 5), ni.FrozenFeatures(torch.tanh)):
        with pytest.raises(ValueError, match="x is sparse"):
            ni.fit_ridge(model, SPARSE, LABELS)
    with pytest.raises(ValueError, match="x contains NaN"):
        ni.fit_ridge(ni.FrozenFeatures(), SPARSE * np.nan, LABELS)
    for setting in ("methods=noise", "test_std=1"):
        with pytest.raises(SystemExit, match="fill in the zeros"):
            run(*WORDS, setting)


def test_a_run_learns_its_words_from_the_training_part_and_saves_them():
    frame = FRAME.assign(size=DENSE[:, 0] * 1000, title=[text[:11] for text in TEXTS])
    frame.loc[100:, "the text"] += " unseen"
    frame.loc[[3, 103], "title"] = None
    frame[:100].to_csv("t.csv", index=False)
    frame[100:].to_csv("test.csv", index=False)
    settings = "data.text=['the text',title]", "data.test_path=test.csv", "loss=logistic", "methods=none", "ridge=0.01"
    (row,) = run(*WORDS, *settings).itertuples()
    parts = [(frame[["size"]] - frame["size"][:100].mean()) / frame["size"][:100].std(ddof=0)]
    for texts in (frame["the text"], frame.title.fillna("")):
        parts.append(CountVectorizer(binary=True, min_df=2).fit(texts[:100]).transform(texts).toarray())
    x = np.hstack(parts)
    expected = LogisticRegression(C=1, tol=1e-10, max_iter=1000).fit(x[:100], frame.y[:100])
    assert row.test_error == pytest.approx(1 - expected.score(x[100:], frame.y[100:]))
    noiseinj("predict", "out", "test.csv", "--out", "p.csv")
    np.testing.assert_allclose(table("p.csv").probability_good, expected.predict_proba(x[100:])[:, 1], atol=1e-5)
    model = pickle.loads(pickle.dumps(ni.load_model("out")))
    assert model.predict(table("test.csv")).tolist() == table("p.csv").prediction.tolist()


@pytest.mark.slow
def test_a_table_of_free_text_says_which_keys_work():
    with pytest.raises(SystemExit, match="For bags of words, set") as refusal:
        run(*DATA)
    rows = run(*DATA, *shlex.split(re.search("bags of words, set (.*)", str(refusal.value))[1]))
    assert rows.loss.tolist() == ["logistic"] * 2 and (rows.test_error < 0.35).all()
    assert table("out/baselines.csv").baseline.tolist() == ["constant", "linear"]


@pytest.mark.slow
def test_words_take_the_squared_loss_many_classes_and_random_features(monkeypatch):
    FRAME.assign(y=np.array(list("abc"))[DENSE[:, :3].argmax(1)]).to_csv("t.csv", index=False)
    assert (run(*WORDS, "loss=[squared,logistic]", "copies=2", "tuning.ridge=[0.001,0.1]").test_error < 0.15).all()
    assert run(*WORDS, "features=random", "copies=2", out="random").test_error.min() < 0.15
    assert len(ni.load_model("random").predict(FRAME)) == 120
    monkeypatch.setattr(table_source, "MAX_CELLS", 1000)
    with pytest.raises(SystemExit, match="stay sparse: set features=identity"):
        run(*WORDS, "features=random", out="large")


def test_a_linear_model_takes_a_training_part_that_lacks_a_category():
    FRAME.assign(town=["rare"] + ["a", "b"] * 59 + ["a"], size=DENSE[:, 0]).to_csv("t.csv", index=False)
    rows = run(*DATA, "features=identity", "data.categorical=[town]", "methods=none", "trials=8")
    assert "test" in table("out/splits.csv").iloc[0].tolist() and rows.trials.tolist() == [8]


def test_compare_takes_texts_and_sparse_matrices():
    settings = {"loss": "logistic", "copies": math.inf, "trials": 2, "tuning": {"rate": [0.5], "ridge": [1e-3, 0.1]}}
    x = scipy.sparse.csr_matrix(DENSE > 0)
    texts, sparse = (
        ni.compare(each[:90], LABELS[:90], test=(each[90:], LABELS[90:]), **settings) for each in (TEXTS, x)
    )
    np.testing.assert_allclose(texts.table.test_log_loss, sparse.table.test_log_loss, rtol=1e-5)
    assert sparse.table.method.tolist() == ["none", "input_dropout"]
    for inputs in (x, x.toarray()):  # the scale of the logits comes from the rough fits of the folds
        np.testing.assert_allclose(sparse.best.predict_proba(inputs), texts.best.predict_proba(TEXTS), atol=1e-3)
    with pytest.raises(ValueError, match="sparse inputs need features=identity"):
        ni.compare(x, LABELS, features="random")


def test_texts_as_people_have_them():
    hindi = np.where(LABELS, "यह फिल्म सुंदर जीती", "यह फिल्म बंदर हारी").tolist()
    frame = pd.DataFrame({"review": ["film " * 30_000, *hindi[1:]], "note": None, "y": LABELS})
    frame.loc[[5, 6], "note"] = "café", "cafe\u0301"
    frame.to_csv("t.csv", index=False)
    (row,) = run(*WORDS, "data.text=[review,note]", "loss=logistic", "methods=none", "ridge=0.01").itertuples()
    model = ni.load_model("out")
    assert row.test_error < 0.04 and [len(each.words) for each in model.preprocessing.columns] == [6, 1]
    new = pd.DataFrame({"review": [hindi[1], np.nan, hindi[1]], "note": np.nan}, index=[10, 11, 12])
    assert model.predict_proba(new).index.tolist() == [10, 11, 12]


@pytest.mark.slow
def test_words_of_three_classes_take_infinitely_many_copies_and_have_a_linear_baseline():
    topics = DENSE[:, :39].reshape(120, 3, 13).sum(2).argmax(1)
    FRAME.assign(y=np.array(["art", "law", "sport"])[topics]).to_csv("t.csv", index=False)
    rows = run(*WORDS, "loss=logistic", "copies=inf", "tuning.ridge=[0.001,0.01]")
    constant, linear = table("out/baselines.csv").test_error
    assert max(linear, *rows.test_error) < 0.7 * constant
