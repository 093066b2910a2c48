"""``train_features=true`` in whole runs: what it learns, what it leaves alone, what it refuses and what it reports."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import torch_noiseinj as ni
from runs import events, noiseinj, run, table
from torch_noiseinj.fit.end_to_end import trainer

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4))
VALUES = np.abs(X[:, 0]) - np.abs(X[:, 1])
LABELS = np.array(["a", "b", "c"])[X[:, :3].argmax(1)]
BRIEF = {"steps": 30, "weight_decay": [0, 0.01]}
QUICK = {"trials": 2, "baselines": False, "learning_curves": False, "copies": 2, "tuning": {"std": [0, 0.5]}}
SYNTHETIC = [
    *("input_dim=10", "samples_per_dim=4", "num_features=8", "copies=2", "test_samples=100", "device=cpu"),
    *("trainer.steps=12", "trainer.weight_decay=[0,0.01]", "methods=[none,noise]"),
]
BOTH = "train_features=[false,true]"


def trained(x=X, y=VALUES, methods=("noise",), **keys):
    width = {} if "features" in keys else {"num_features": 12}
    return ni.compare(x, y, methods, **QUICK | width | {"train_features": True, "trainer": BRIEF} | keys)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.1))


def test_trained_features_learn_a_target_that_frozen_ones_cannot():
    x = RNG.normal(size=(1000, 20))
    y, options = np.abs(x[:, 0]) - np.abs(x[:, 1]), {"weight_decay": [1e-3]}
    result = trained(x, y, [], num_features=40, train_features=[False, True], trainer=options)
    frozen_error, trained_error = result.table.sort_values("train_features").test_error
    assert trained_error < 0.3 * frozen_error
    assert result.tables["trained"].over_frozen_gain[0] == pytest.approx(frozen_error - trained_error, rel=1e-4)
    new = RNG.normal(size=(500, 20))
    assert np.mean((result.best.predict(new) - np.abs(new[:, 0]) + np.abs(new[:, 1])) ** 2) < 0.3 * frozen_error


def test_on_random_labels_neither_the_test_error_nor_its_estimate_beats_chance():
    x, y = RNG.normal(size=(600, 30)), RNG.integers(0, 2, 600)
    result = trained(x, y, num_features=60, trials=3, trainer=BRIEF | {"steps": 100})
    # One standard error of a single trial, with 150 test samples and 90 validation samples.
    assert np.abs(result.table.test_error - 0.5).max() < 2 * 0.5 / np.sqrt(150)
    assert np.abs(result.table.test_error_estimated - 0.5).max() < 2 * 0.5 / np.sqrt(90)


def test_the_test_labels_change_no_choice():
    tables = [trained(test=(X[:40] + 9, y)).table for y in (VALUES[:40], -VALUES[:40])]
    choices = ["level", "ridge", "last_step", "train_error", "test_error_estimated"]
    pd.testing.assert_frame_equal(tables[0][choices], tables[1][choices])
    assert (tables[0].test_error != tables[1].test_error).all()


@pytest.fixture
def validation_parts(monkeypatch):
    """The first column of the samples that the candidates trained on, and of those that they were judged on."""
    parts, train_candidates = [], trainer._Search.train_candidates

    def recorded(search):
        parts.append(
            (search.design.x[search.training_samples, 0].numpy(), search.design.x[search.judge.samples, 0].numpy())
        )
        train_candidates(search)

    monkeypatch.setattr(trainer._Search, "train_candidates", recorded)
    return parts


def test_repeated_samples_stay_on_one_side_of_the_validation_split(validation_parts):
    trained(np.tile(X[:50], (3, 1)), np.tile(VALUES[:50], 3))
    assert len(validation_parts) == 2 and not any(set(fitted) & set(judged) for fitted, judged in validation_parts)


def test_a_series_is_validated_on_its_future(validation_parts):
    frame = pd.DataFrame({"trend": np.sort(X[:, 0]), "x": X[:, 1], "y": VALUES})
    frame["day"] = pd.date_range("2020-01-01", periods=len(frame))
    trained(frame.sample(frac=1, random_state=0), "y", data={"time": "day"})
    assert validation_parts and all(fitted.max() < judged.min() for fitted, judged in validation_parts)


def test_the_users_network_stays_as_it_was_and_the_result_has_the_trained_copy():
    mine = network().eval()
    before = copy.deepcopy(mine.state_dict())
    best = trained(y=X[:, 0], features=mine).best
    assert all(torch.equal(value, before[name]) for name, value in mine.state_dict().items())
    assert not mine.training and all(weights.grad is None for weights in mine.parameters())
    after = best.network.state_dict()
    assert not any(torch.equal(after[name], before[name]) for name in ("0.weight", "1.running_mean"))
    best.save("model.npz")
    np.testing.assert_allclose(ni.load_model("model.npz", network=mine).predict(X), best.predict(X))
    assert all(torch.equal(value, before[name]) for name, value in mine.state_dict().items())


def test_layers_that_the_user_froze_do_not_train():
    mine = nn.Sequential(nn.Linear(4, 6).requires_grad_(False), nn.Tanh(), nn.Linear(6, 6))
    copied = trained(y=X[:, 0], methods=[], features=mine).best.network
    assert torch.equal(copied[0].weight, mine[0].weight) and not torch.equal(copied[2].weight, mine[2].weight)


def test_a_trained_classifier_saves_and_predicts_like_any_other():
    result = trained(y=LABELS, methods=["dropout"], loss="logistic", trainer=BRIEF | {"steps": 100}, out="out")
    assert result.table.test_error.max() < 0.3  # chance is 0.67
    expected = result.best.predict_proba(X)
    for model in (ni.load_model("out/model.npz"), pickle.loads(pickle.dumps(result.best))):
        np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-12)


class Detached(nn.Linear):
    def forward(self, x):
        return super().forward(x).detach()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"features": "identity"}, "not one layer of weights"),
        ({"features": torch.tanh}, "is a plain function"),
        ({"features": nn.Tanh()}, "has no parameters"),
        ({"features": Detached(4, 5)}, "detached from the gradients"),
        ({"features": network(), "trainer": {"batch_size": 1}}, "trainer.batch_size"),
        ({"activation": "sign"}, "activation=sign, because its gradient is 0"),
        ({"trainer": {"weight_decay": [-1]}}, "trainer.weight_decay"),
        ({"trainer": {"steps": 0}}, "trainer.steps"),
    ],
)
def test_what_cannot_train_is_refused_before_any_trial(measured, keys, cause):
    with pytest.raises(ValueError, match=cause):
        trained(**keys)
    assert not measured


def test_a_candidate_that_diverges_drops_out_with_a_notice():
    with pytest.warns(ni.NumericalWarning, match=r"2 of 4 candidates diverged .* GaussianNoise"):
        result = trained(tuning={"std": [0, 1e6]})
    assert result.table.level.max() == 0 and np.isfinite(result.table.test_error).all()
    with pytest.raises(ni.NumericalError, match="diverged for every candidate"):
        trained(trainer=BRIEF | {"lr": 1e6})


def test_averaging_at_test_time_changes_only_the_perturbed_methods():
    errors = trained(noise={"std": 1}, test_copies=[0, 4]).table.groupby("method").test_error
    assert errors.nunique().to_dict() == {"noise": 2, "none": 1}


def test_the_report_has_both_sides_and_predicts_only_the_frozen_one(capsys):
    results = run(*SYNTHETIC, BOTH, "trials=3")
    text = capsys.readouterr().out
    assert "Frozen and trained features on the same samples" in text and text.count("frozen verdict") == 1
    frozen, learnt = (results[results.train_features == side].set_index("method") for side in (False, True))
    assert frozen.test_error_theory.notna().all() and learnt.test_error_theory.isna().all()
    assert learnt.note.str.contains("for frozen features").all()
    alone = run(*SYNTHETIC, "trials=3", out="alone").set_index("method")
    pd.testing.assert_series_equal(frozen.test_error, alone.test_error)
    sides = table("out/trained.csv").set_index("method")
    assert dict(sides.over_frozen_gain) == pytest.approx(dict(frozen.test_error - learnt.test_error), abs=1e-5)
    tags = {tag for scalars in events("out/tensorboard").values() for tag in scalars}
    assert all(
        any(name in tag and "step" in tag for tag in tags)
        for name in ("train_error", "validation_loss", "validation_score")
    )


@pytest.mark.slow
def test_resuming_growing_shards_and_sweeps_give_the_numbers_of_one_run(finished, measured):
    expected = table(finished(*SYNTHETIC, BOTH, "trials=3", out="whole") + "/trained.csv")
    measured.stop = len(measured) + 1
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run(*SYNTHETIC, BOTH, "trials=3", out="resumed")
    noiseinj("out=resumed")
    run(*SYNTHETIC, "trials=2", out="grown")
    run(*SYNTHETIC, BOTH, "trials=3", out="grown")
    noiseinj("-m", *SYNTHETIC, BOTH, "trials=3", "shards=2", "shard=0,1", "out=shards")
    noiseinj("-m", *SYNTHETIC, "train_features=false,true", "trials=3", "out=sweep")
    for folder in ("resumed", "grown", "shards", "sweep"):
        pd.testing.assert_frame_equal(table(f"{folder}/trained.csv")[expected.columns], expected)


def test_a_stored_run_refuses_another_training_budget(finished):
    finished(*SYNTHETIC, BOTH, "trials=3")
    with pytest.raises(SystemExit, match=r"trainer\.steps"):
        noiseinj("out=out", "trainer.steps=13", "trials=4")


@pytest.mark.parametrize(
    ("options", "caveat"), [({"lr": 1e-9}, "made every method worse"), ({"steps": 20}, "still improving")]
)
def test_the_report_warns_where_the_training_was_poor(options, caveat):
    assert caveat in trained(y=X[:, 0], train_features=[False, True], trials=3, trainer=BRIEF | options).verdict
