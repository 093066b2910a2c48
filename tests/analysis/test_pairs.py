"""Every method against every other, and noise against dropout."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import torch_noiseinj as ni
from runs import TINY, events, run
from torch_noiseinj.analysis.contrasts import MOST_COMBINATIONS

POINT = *TINY, "features_per_sample=1"
VALUES = ["gain", "gain_low", "gain_high", "gain_theory", "gain_theory_finite"]


def test_each_pair_has_the_interval_of_a_paired_t_test_and_its_prediction(finished):
    finished(*TINY)
    result = ni.load_run("out")
    pairs, rows = result.tables["pairs"], result.table.reset_index().set_index(["method", "features_per_sample"])
    errors = result.measurements.query("quantity == 'test_error'").groupby("setting").value.agg(list)
    assert list(pairs)[:5] == ["method", "rival", *VALUES[:3]] and len(pairs) == 3 * 6
    for pair in pairs.itertuples():
        own, rival = (rows.loc[method, pair.features_per_sample] for method in (pair.method, pair.rival))
        interval = stats.ttest_rel(errors[rival["index"]], errors[own["index"]]).confidence_interval()
        assert (pair.gain_low, pair.gain_high) == pytest.approx(interval)
        assert pair.gain == pytest.approx(rival.test_error - own.test_error, abs=1e-7)
        assert pair.gain_theory_finite == pytest.approx(rival.test_error_theory_finite - own.test_error_theory_finite)


def test_pairs_share_their_ridge_and_copies_and_no_two_lines_look_alike():
    run(*POINT, "trials=0", "methods=[noise,none,dropout]", "noise.std=[0.5,1]", "ridge=[0.1,1]", "copies=[2,4]")
    pairs = ni.load_run("out").tables["pairs"]
    assert not pairs.drop(columns=VALUES).duplicated().any() and (pairs.ridge == pairs.rival_ridge).all()
    duels = pairs.query("method == 'noise' & rival == 'dropout'")
    assert len(duels) == 8 and (duels.copies == duels.rival_copies).all()
    assert len(pairs.query("method == 'none'")) == 12


def test_long_lists_of_strengths_meet_only_the_best_of_the_other():
    rows = run(*POINT, "trials=0", "methods=[noise,dropout]", "noise.std=lin:0.1:2:11", "dropout.rate=lin:0.1:0.9:11")
    best = rows.loc[rows.groupby("method").test_error_theory_finite.idxmin()].set_index("method").level
    pairs = ni.load_run("out").tables["pairs"].query("method == 'noise'")
    assert MOST_COMBINATIONS < 11 * 11 and len(pairs) == 21
    assert ((pairs.level == best.noise) | (pairs.rival_level == best.dropout)).all()


def test_one_method_has_no_pairs():
    run(*POINT, "trials=0", "methods=noise", "noise.std=[0.5,1]")
    assert not Path("out/pairs.csv").exists()


@pytest.mark.slow
def test_a_sweep_pairs_the_methods_of_different_jobs(finished):
    finished(*TINY)
    run("-m", *TINY, "methods=noise,dropout", out="swept")
    listed = ni.load_run("out").tables["pairs"].query("method != 'none' & rival != 'none'")
    np.testing.assert_allclose(ni.load_run("swept").tables["pairs"][VALUES], listed[VALUES])


def test_the_verdict_says_how_noise_did_against_each_dropout():
    run(*POINT, "methods=[noise,dropout,input_dropout]", "dropout.rate=0", "noise.std=1", "trials=12")
    result = ni.load_run("out")
    pair = result.tables["pairs"].set_index(["method", "rival"]).loc["noise", "dropout"]
    interval = f"{pair.gain:.4f} (95% interval {pair.gain_low:.4f} to {pair.gain_high:.4f})"
    assert f"noise beats dropout (at strength 0, which is plain ridge) by {interval}" in result.verdict
    duels = result.verdict.partition("Noise against dropout")[2].splitlines()
    assert "input_dropout" in duels[2] and "ridge=tuned" in duels[3]


def test_a_higher_score_is_a_gain_and_a_users_methods_meet_too():
    values = np.random.default_rng(0).normal(size=(80, 4))
    methods = {"my noise": ni.GaussianNoise(5.0), "my dropout": ni.InputDropout(0.05)}
    quick = {"ridge": 0.01, "trials": 4, "num_features": 20, "learning_curves": False, "baselines": False}
    result = ni.compare(values[:, 1:], values.sum(1), methods, metric="r2", **quick)
    pair, r2 = result.tables["pairs"].iloc[-2], result.table.set_index("method").test_r2
    assert pair.gain == pytest.approx(r2[pair.method] - r2[pair.rival], abs=1e-6)
    assert "my dropout is clearly better than my noise" in result.verdict
    assert "gain of my noise over my dropout" in result.plot("gains").axes[-1].get_ylabel()


def test_the_figure_and_tensorboard_have_the_gains_beside_their_predictions(finished):
    finished(*TINY)
    result = ni.load_run("out")
    pairs = result.tables["pairs"].query("method == 'noise' & rival == 'dropout'")
    over_plain, head_to_head = result.plot("gains").axes
    assert len(over_plain.containers) == 2 and Path("out/gains.png").exists()
    (bars,) = head_to_head.containers
    ends = np.array(bars.lines[2][0].get_segments())[..., 1]
    np.testing.assert_allclose(ends, pairs[["gain_low", "gain_high"]], atol=1e-7)
    predicted = np.interp(pairs.features_per_sample, *head_to_head.lines[0].get_data())
    np.testing.assert_allclose(predicted, pairs.gain_theory_finite, atol=1e-7)
    logged = events("out/tensorboard")["dropout rate=0.3/empirical"]["gains/gain_of_noise_vs_features_per_sample_x1000"]
    np.testing.assert_allclose([value for _, value in logged], pairs.gain, atol=1e-6)
