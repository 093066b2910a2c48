"""The probe experiment, ``shots``, and the baselines on embeddings."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import torch_noiseinj as ni
from runs import run, source_of, table
from torch_noiseinj.diagnostics.baselines import are_embeddings

QUICK = {"trials": 1, "verbose": False}


def embeddings(samples, width=128, count=4, seed=0):
    """Classes that scatter mostly along a few shared directions, and the shrunk discriminant is nearly the best."""
    rng, y = np.random.default_rng(seed), np.arange(samples) % count
    shared = rng.normal(size=(samples, 8)) @ rng.normal(size=(8, width))
    return shared + rng.normal(size=(samples, width)) + 0.25 * rng.normal(size=(count, width))[y], y


def test_the_probe_saves_a_model_with_probabilities_that_matches_the_discriminant():
    x, y = embeddings(2080)
    result = ni.compare(x[:80], y[:80], test=(x[80:], y[80:]), experiment="probe", **QUICK)
    assert result.table.method.tolist() == ["none", "feature_noise", "inverted_dropout", "class_noise"]
    assert set(result.tables["baselines"].baseline) == {"constant", "linear", "logistic", "discriminant"}
    chances = result.best.predict_proba(x[80:]).to_numpy()
    peer = LinearDiscriminantAnalysis("lsqr", shrinkage="auto").fit(x[:80], y[:80])
    assert np.mean(chances.argmax(1) == y[80:]) > peer.score(x[80:], y[80:]) - 3 * np.sqrt(0.25 / 2000)
    assert chances.sum(1) == pytest.approx(1) and result.summary.count("is an approximation") == 1


@pytest.mark.slow
def test_the_probe_does_not_depend_on_the_unit_of_the_embeddings():
    x, y = embeddings(60, width=20)
    small, large = (ni.compare(unit * x, y, experiment="probe", baselines=False, **QUICK) for unit in (2**-6, 2**4))
    assert small.table.test_error_estimated.tolist() == pytest.approx(large.table.test_error_estimated, abs=0.02)
    assert small.table.level.tolist() == (large.table.level / [1, 2**10, 1, 1]).tolist()


@pytest.mark.slow
def test_an_encoder_sees_each_sample_once():
    seen, weights = [], torch.randn(128, 16, generator=torch.Generator().manual_seed(0))

    def encoder(batch):
        seen.append(len(batch))
        return batch.float() @ weights

    x, y = embeddings(1000)
    ni.compare(x, y, features=encoder, experiment="probe", shots=[3, 6], trials=2, verbose=False)
    assert 1000 <= sum(seen) < 1100  # a few are tried first, to find the width of the features


def test_shots_draws_so_many_of_each_class_anew_in_each_trial():
    x, y = embeddings(200, width=6)
    np.savez("d.npz", x=x, y=np.minimum(y, 2))
    keys = "data=arrays", "data.path=d.npz", "features=identity", "methods=none", "learning_curves=false"
    results = run(*keys, "shots=[3,10]", "trials=2")
    assert results[["shots", "samples"]].values.tolist() == [[3, 9], [10, 30]]
    (first, test), (second, _) = (source_of().at({"shots": 3}).rows(seed) for seed in (0, 1))
    assert np.bincount(np.minimum(y, 2)[first]).tolist() == [3, 3, 3] and set(first) != set(second)
    assert sorted([*first, *test]) == list(range(200))
    assert table("out/recommendation.csv").shots.tolist() == [3, 10]
    with pytest.raises(SystemExit, match="the class '0' has only 50"):
        run(*keys, "shots=51", out="many")
    with pytest.raises(ValueError, match="needs a target of classes"):
        ni.compare(x, x[:, 0] + x[:, 1], shots=3)


def test_embeddings_are_told_from_pixels_and_narrow_tables():
    x, _ = embeddings(100)
    assert are_embeddings(x) and are_embeddings(np.maximum(x + 1, 0))
    assert not are_embeddings(x[:, :50]) and not are_embeddings(x.round())


def test_a_run_that_a_baseline_beats_on_embeddings_names_the_probe():
    x, y = embeddings(600)
    keys = {"methods": ["none"], "baselines": True, "learning_curves": False, "trials": 3}
    result = ni.compare(x, y, num_features=10, **keys)
    assert "try experiment=probe" in result.verdict and "boosting" not in result.verdict
    assert "experiment=probe" not in ni.compare(x, y, features="identity", **keys).verdict


def test_an_unknown_experiment_lists_the_known_ones():
    with pytest.raises(ValueError, match="probe"):
        ni.compare(*embeddings(40), experiment="prob")


def test_class_noise_as_an_object_is_the_method_of_that_name():
    x, y = embeddings(40, width=10)
    keys = QUICK | {"experiment": "probe", "baselines": False}
    named = ni.compare(x, y, ["class_noise"], tuning={"std": [1, 2], "patience": None}, **keys).table
    passed = ni.compare(x, y, {"mine": ni.ClassNoise([1, 2])}, **keys).table
    assert passed[["level", "ridge", "test_error"]].equals(named[["level", "ridge", "test_error"]])
    with pytest.raises(ValueError, match="pass it by itself"):
        ni.compare(x, y, {"mine": ni.Chain(ni.GaussianNoise(1), ni.ClassNoise(1))}, **keys)


@pytest.mark.parametrize("seed", [2, 23])
def test_the_expected_error_is_never_worse_than_a_guess(seed):
    x = np.random.default_rng(seed).normal(size=(40, 64))
    advice = ni.compare(x, np.arange(40) % 4, ["class_noise"], experiment="probe", **QUICK).recommendation
    assert 0.75 - 3 * advice["score_se"] < advice["score"] <= 0.75
