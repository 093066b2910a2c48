import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import load_breast_cancer

import torch_noiseinj as ni
from runs import run, stored, table
from torch_noiseinj import cli, load_model
from torch_noiseinj.analysis.contrasts import Contrast
from torch_noiseinj.analysis.estimates import Sharing, estimate
from torch_noiseinj.analysis.findings import analyse
from torch_noiseinj.analysis.ranking import Caveat, Outcome
from torch_noiseinj.analysis.recommendation import Reason
from torch_noiseinj.analysis.rows import make_rows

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
    training = load_model("out/model.npz").metadata.training
    assert (training["level"], training["ridge"]) == pytest.approx((row.level, row.ridge))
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
    assert (recommendation.point.method, recommendation.reason) == ("none", Reason.ALL_CHOSE_ZERO)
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


def test_more_trials_do_not_turn_the_luck_of_tuning_into_a_recommendation():
    keys = {"num_features": 30, "copies": 2, "trials": 40, "learning_curves": False, "baselines": False}
    result = ni.compare(*coin_flips(0), ["noise"], data={"max_rows": 60}, tuning={"patience": None}, **keys)
    assert result.tables["verdict"].query("recommended").method.tolist() == ["tuned plain ridge"]
    assert result.table.test_error_estimated.tolist() == pytest.approx([0.5, 0.5], abs=3 * 0.5 / math.sqrt(45 * 40 / 2))


def test_the_interval_of_the_recommendation_widens_with_the_number_of_methods():
    run(*RUN, "num_features=120", "ridge=1e-5", "noise.std=[0.5,1,2]")
    plain, *others = make_rows(stored())
    best = min(others, key=lambda row: row.cross_validated)
    alone, among_three = (Contrast(best, plain).validated_gain(count) for count in (1, 3))
    ratio = (among_three.high - among_three.mean) / (alone.high - alone.mean)
    assert ratio == pytest.approx(stats.t.ppf(1 - 0.025 / 3, 19) / stats.t.ppf(0.975, 19))
    _, recommendation = conclusions()
    assert (recommendation.gain, recommendation.comparisons) == (among_three, 3)


@pytest.mark.parametrize("methods", ["[none,noise]", "noise"])
def test_no_method_is_recommended_where_there_is_no_useful_model(methods):
    """At so small a ridge, noise really is far better than plain ridge. It is still worse than a constant."""
    table("t.csv").drop(columns="x0").to_csv("t.csv", index=False)
    keys = *RUN, f"methods={methods}", "num_features=120", "ridge=1e-5", "noise.std=0.5"
    run(*keys, out="without_baselines")
    assert table("without_baselines/verdict.csv").query("recommended").method.tolist() == ["noise std=0.5"]
    run(*keys, "baselines=true")
    (variant,) = analyse(stored()).variants
    (comparison,), (recommendation,) = variant.baselines.values(), variant.recommendations
    assert comparison.has_no_useful_model
    assert recommendation.reason is (Reason.NOTHING_TO_RECOMMEND if methods == "noise" else Reason.NO_USEFUL_MODEL)
    assert "noise std=0.5" not in table("out/verdict.csv").query("recommended == True").method.tolist()


@pytest.mark.parametrize("seed", range(3))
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
            assert f"({min(levels):g} to {max(levels):g})" in result.verdict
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
