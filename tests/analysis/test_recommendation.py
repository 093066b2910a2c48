import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import load_breast_cancer, load_digits

import torch_noiseinj as ni
from runs import run, stored, table
from torch_noiseinj import cli, load_model
from torch_noiseinj.analysis.estimates import Sharing, estimate
from torch_noiseinj.analysis.findings import analyse
from torch_noiseinj.analysis.ranking import Caveat, Outcome
from torch_noiseinj.analysis.recommendation import Reason
from torch_noiseinj.analysis.rows import make_rows
from torch_noiseinj.run.trial import Trials

RUN = ["data=table", "data.path=t.csv", "data.target=y", "methods=[none,noise]", "copies=4", "trials=3", "device=cpu"]
RUN += ["learning_curves=false", "baselines=false"]


@pytest.fixture(autouse=True)
def line():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 20))).add_prefix("x")
    frame.assign(y=frame.x0 + 0.5 * rng.normal(size=200)).to_csv("t.csv", index=False)


def recommended():
    """The one recommended row, which must be what was saved."""
    (row,) = table("out/verdict.csv").query("recommended").itertuples()
    training, (advice,) = load_model("out/model.npz").metadata.training, table("out/recommendation.csv").itertuples()
    assert (training["level"], training["ridge"]) == pytest.approx((advice.level, advice.ridge))
    return row


def conclusions():
    """Return the one ranking and the one recommendation of the run in ``out``."""
    (variant,) = analyse(stored()).variants
    (ranking,), (recommendation,) = variant.rankings, variant.recommendations
    return ranking, recommendation


def test_strength_0_is_plain_ridge():
    run(*RUN, "num_features=40", "tuning.std=[0,30]")
    ranking, recommendation = conclusions()
    assert "noise" in ranking.unhelpful_methods and ranking.verdict.outcome is Outcome.ALL_PLAIN
    assert (recommendation.point.method, recommendation.reason) == ("none", Reason.NONE_BETTER)
    assert (recommended().method, recommended().rank) == ("tuned plain ridge", 1)
    assert table("out/verdict.csv").loc[1, ["gain", "gain_low", "gain_high"]].tolist() == [0, 0, 0]


def test_a_method_that_is_clearly_better_is_recommended_with_a_caveat_at_a_fixed_ridge(capsys):
    run(*RUN, "num_features=120", "ridge=1e-5", "tuning.std=[0.1,0.5]")
    ranking, recommendation = conclusions()
    assert recommendation.point.values(("method", "level", "ridge")) == ("noise", 0.5, 1e-5)
    assert (recommendation.reason, ranking.caveat) == (Reason.BEATS_PLAIN, Caveat.FIXED_RIDGE)
    assert recommended().method == "noise"
    printed = capsys.readouterr().out  # the advice and its caveat must reach the user
    assert "Recommended: noise at strength 0.5, ridge 1e-05" in printed and "set ridge=tuned" in printed


def coin_flips(seed, rows=5000):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 10)), rng.integers(2, size=rows)


@pytest.mark.slow
def test_more_trials_do_not_turn_the_luck_of_tuning_into_a_recommendation():
    keys = {"num_features": 30, "copies": 2, "trials": 40, "learning_curves": False, "baselines": False}
    result = ni.compare(*coin_flips(0), ["noise"], data={"max_rows": 60}, tuning={"patience": None}, **keys)
    assert result.tables["verdict"].query("recommended").method.tolist() == ["tuned plain ridge"]
    assert result.recommendation["evidence"] == "none"
    plain, noise = result.table.test_error_estimated
    assert noise == pytest.approx(plain, abs=3 * 0.5 / math.sqrt(45 * 40 / 2))


def test_the_interval_of_the_recommendation_widens_with_the_number_of_methods():
    run(*RUN, "num_features=120", "ridge=1e-5", "noise.std=[0.5,1,2]")
    _, among_three = conclusions()
    run(*RUN, "num_features=120", "ridge=1e-5", f"noise.std={among_three.point.level}", out="one")
    (alone,) = analyse(stored("one")).variants[0].recommendations
    (mean, _, high), (same_mean, _, wider) = alone.lead.gain, among_three.lead.gain
    assert same_mean == pytest.approx(mean)
    assert (wider - mean) / (high - mean) == pytest.approx(stats.t.ppf(1 - 0.025 / 3, 19) / stats.t.ppf(0.975, 19))
    assert (mean - alone.lead.likely_gain) / (high - mean) == pytest.approx(
        stats.t.ppf(0.8, 19) / stats.t.ppf(0.975, 19)
    )


@pytest.mark.parametrize("methods", ["[none,noise]", "noise"])
@pytest.mark.parametrize("baselines", ["true", "false"])
@pytest.mark.quick_cases(1)
def test_no_method_is_recommended_where_there_is_no_useful_model(methods, baselines):
    """At so small a ridge, noise really is far better than plain ridge. It is still worse than a constant."""
    table("t.csv").drop(columns="x0").to_csv("t.csv", index=False)
    run(*RUN, f"methods={methods}", "num_features=120", "ridge=1e-5", "noise.std=0.5", f"baselines={baselines}")
    _, recommendation = conclusions()
    assert recommendation.reason is (Reason.NOTHING_TO_RECOMMEND if methods == "noise" else Reason.NO_USEFUL_MODEL)
    assert "noise std=0.5" not in table("out/verdict.csv").query("recommended == True").method.tolist()


QUICK = {"learning_curves": False, "baselines": False, "trials": 2}


@pytest.mark.slow
def test_a_gain_that_wrong_classes_cannot_confirm_is_found_and_the_test_part_has_no_say():
    """The true gain is about 0.025, and a count of wrong classes on 600 samples has a standard error of 0.016."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2600, 300))
    y = x @ rng.normal(size=300) > 0
    keys = QUICK | {"activation": "sign", "bias_std": 0, "num_features": 600, "copies": 30, "trials": 1}
    keys["tuning"] = {"std": [0, 0.5]}
    right, wrong = (ni.compare(x[:600], y[:600], ["noise"], test=(x[600:], z), **keys) for z in (y[600:], ~y[600:]))
    assert right.recommendation["method"] == "noise" and right.recommendation["evidence"] != "none"
    assert right.recommendation["score"] == right.table.test_error[1] < right.table.test_error[0]
    assert wrong.recommendation | {"score": 0} == right.recommendation | {"score": 0}
    assert "The test part" in wrong.verdict and "The test part" not in right.verdict


@pytest.mark.parametrize(("rows", "words"), [(3000, "noise gains at most 1% of the error"), (24, "too few samples")])
def test_when_nothing_helps_the_answer_says_how_little_it_could(rows, words):
    """In a linear model, noise is only a ridge."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 4))
    result = ni.compare(x, x.sum(1) + rng.normal(size=rows), ["noise"], features="identity", **QUICK)
    assert result.recommendation["evidence"] == "none" and words in result.recommendation["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("folds", [None, 5])
def test_the_expected_error_is_that_of_the_saved_model_with_few_labels(folds):
    x, y = load_digits(return_X_y=True)
    misses = []  # of the recommendation, and of the trials, which train on three quarters of the samples
    for seed in range(100):
        rng = np.random.default_rng(seed)
        rows = rng.permutation(
            np.concatenate([rng.choice(np.flatnonzero(y == c), 5, replace=False) for c in range(10)])
        )
        keys = QUICK | {"data": {"split": "random", "scaling": "shared"}, "tuning": {"folds": folds}, "trials": 6}
        result = ni.compare(x[rows], y[rows], [], features="identity", **keys)
        truth = np.mean(result.best.predict(np.delete(x, rows, 0)) != np.delete(y, rows))
        misses.append((result.recommendation["score"] - truth, result.table.test_error[0] - truth))
    (miss, of_trials), (se, _) = np.mean(misses, 0), np.std(misses, 0) / 10
    assert abs(miss) < 3 * se < of_trials


@pytest.mark.slow
def test_the_cross_validation_on_all_rows_is_stored_once_and_grows_with_the_run(monkeypatch):
    run(*RUN, "num_features=20")
    before = stored().run.all_rows
    assert [list(by_seed) for by_seed in before] == [[0], [0]]
    asked, on_all_rows = [], Trials.on_all_rows
    monkeypatch.setattr(Trials, "on_all_rows", lambda *given: asked.append(given[1]) or on_all_rows(*given))
    run("trials=4")
    run("methods=[none,noise,dropout]")
    assert [[point.method for point in points] for points in asked] == [["dropout"]]
    assert stored().run.all_rows[:2] == before and stored().run.all_rows[2]


def test_the_answer_of_a_default_run_has_at_most_20_lines_and_one_verdict(capsys):
    run("data=diabetes", "num_features=30", "trials=3", "device=cpu")
    printed, summary = capsys.readouterr().out, Path("out/summary.txt").read_text()
    answer = printed[printed.index("Recommended") :]
    assert len(answer.splitlines()) <= 20 and "Noise against dropout" in answer and "summary.txt" in answer
    assert "Test error" in summary and "Test error" not in answer
    assert "winner" not in summary and "no clear difference" not in summary


def test_no_wider_list_is_advised_at_the_strongest_flip():
    images = np.random.default_rng(0).normal(size=(120, 1, 4, 4))
    keys = QUICK | {"features": "identity", "data": "images", "ridge": 1e-6}
    y = images.sum((1, 2, 3)) + np.random.default_rng(1).normal(size=120)  # which a flip leaves as it is
    for strongest in (0.5, 0.3):
        table = ni.compare(images, y, ["flip"], tuning={"probability": [0, strongest]}, **keys).table
        assert table.level[1] == strongest and ("wider list" in str(table.note[1])) == (strongest < 0.5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.quick_cases(1)
def test_the_verdict_is_consistent(seed):
    x, y = load_breast_cancer(return_X_y=True)
    keys = {"num_features": 30, "copies": 3, "trials": 5, "learning_curves": False, "baselines": False, "out": "out"}
    result = ni.compare(x[seed::3], y[seed::3], seed=seed, **keys)
    verdict = result.tables["verdict"]
    assert verdict.test_error.is_monotonic_increasing
    for row in make_rows(stored())[1:]:
        (line,) = verdict[verdict.method == row.point.method].itertuples()
        levels = [each.level for each in row.trials.values()]
        assert (line.level_min, line.level, line.level_max) == (min(levels), np.median(levels), max(levels))
        assert line.gain == 0 or abs(line.gain) > 1e-3  # a whole test row in one trial, and no rounding
        assert (line.gain_low < line.gain < line.gain_high) if any(levels) else (line.gain_low == line.gain_high == 0)
        if min(levels) < max(levels):
            assert f"({min(levels):g} to {max(levels):g})" in result.summary
            assert f"$[{min(levels):g}, {max(levels):g}]$" in result.to_latex()
    assert (verdict.level_min < verdict.level_max).any()


def test_differences_that_cancel_give_exactly_0():
    assert np.mean([0.1, 0.2, -0.3]) != 0 and estimate(np.array([[0.1], [0.2], [-0.3]]), Sharing()).mean == 0


def test_models_that_never_disagree_are_not_certainly_equal():
    x = np.repeat([-1.0, 1], 40) + np.linspace(0, 0.1, 80)
    pd.DataFrame({"x": x, "y": x > 0}).to_csv("t.csv", index=False)
    run(*RUN, "noise.std=0.1", "num_features=10", "baselines=true")
    noise = table("out/verdict.csv").iloc[1]
    assert (noise.gain_low, noise.gain, noise.gain_high) == (-3 / 20, 0, 3 / 20)  # the rule of three
    constant = table("out/baselines.csv").iloc[0]
    assert 0 < constant.gain_low < constant.gain == 0.5


def test_a_sweeper_gets_the_cross_validated_score_by_default(monkeypatch):
    scores, run_job = [], cli.command.run_job
    monkeypatch.setattr(cli.command, "run_job", lambda *arguments: scores.append(run_job(*arguments)))
    rows = run(*RUN, "num_features=20")
    run("objective=test")
    assert scores == pytest.approx([rows.test_error_estimated.min(), rows.test_error.min()])


@pytest.mark.slow
def test_recommend_best_takes_a_lead_that_is_too_small_to_be_likely():
    """Weak noise stands in for a ridge that is a little too small, so it leads by little or trails by little."""
    keys = QUICK | {"features": "identity", "ridge": 0.02, "copies": math.inf, "noise": {"std": 0.15}, "verbose": False}
    outcomes = set()
    for seed in range(12):
        x = np.random.default_rng(seed).normal(size=(60, 9))
        likely, best = (
            ni.compare(x[:, 1:], x[:, 0] + 2 * x[:, 1], ["noise"], recommend=rule, **keys)
            for rule in ("likely", "best")
        )
        outcome = likely.recommendation["method"], best.recommendation["method"], best.recommendation["evidence"]
        assert ("A gain is uncertain" in best.verdict) == (outcome == ("none", "noise", "none"))
        outcomes.add(outcome[:2])
    assert {("none", "noise"), ("none", "none")} <= outcomes and ("noise", "none") not in outcomes
