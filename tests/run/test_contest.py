"""Runs on inputs of unequal variance, with averaging, with both methods at once, and with bias and variance."""

import re

import numpy as np
import pandas as pd
import pytest

import torch_noiseinj as ni
from runs import TINY, run, table

SIZE = ["input_dim=150", "samples_per_dim=1", "features_per_sample=1.5", "test_samples=500", "trials=20", "copies=5"]
UNEQUAL = [*SIZE, "inputs.spread=30", "inputs.alignment=[0,2]", "ridge=0.3", "activation=tanh", "device=cpu"]


def assert_agree(rows, quantity):
    """Four standard errors, since many points are tested at once."""
    gaps = (rows[quantity] - rows[f"{quantity}_theory_finite"]) / rows[f"{quantity}_se"]
    assert gaps.notna().all() and gaps.abs().max() < 4, gaps


@pytest.mark.slow
def test_the_measured_errors_bias_and_variance_agree_with_their_predictions():
    methods = "methods=[none,input_dropout,noise_dropout]", "noise_dropout.std=0.5", "test_copies=[0,2]"
    rows = run(*UNEQUAL, *methods, "teacher=identity", "teacher.noise_std=0.3", "bias_variance=true")
    assert len(rows) == 10
    for quantity in ("test_error", "train_error", "bias", "variance"):
        assert_agree(rows, quantity)
    np.testing.assert_allclose(rows.bias + rows.variance + 0.3**2, rows.test_error, atol=3 * rows.test_error_se.max())


@pytest.mark.slow
def test_the_linear_model_agrees_with_its_prediction_under_every_method():
    methods = "methods=[none,noise,dropout,inverted_dropout,input_dropout,feature_noise]", "feature_noise.std=0.5"
    assert_agree(run(*UNEQUAL, *methods, "features=identity", "teacher.flip_prob=0.1"), "test_error")


def test_with_too_few_effective_inputs_the_sampled_theory_predicts_and_tunes():
    rows = run(*TINY, "inputs.power=[0,2]", "features_per_sample=1", "ridge=tuned", "methods=none")
    assert rows.theory.tolist() == ["closed_form", "sampled"] and rows.test_error_estimated.isna().all()


def test_averaging_under_test_noise_gets_the_sampled_theory():
    rows = run(*TINY, "features_per_sample=1", "methods=[none,noise]", "test_std=[0,1]", "test_copies=2", "ridge=tuned")
    assert rows.theory.tolist() == ["closed_form"] * 3 + ["sampled"]


@pytest.mark.slow
def test_a_run_grows_by_the_new_keys_to_the_results_of_a_fresh_one():
    command = [*TINY, "features_per_sample=1", "methods=[none,noise_dropout]", "noise_dropout.std=0.5"]
    more = ["inputs.spread=[1,2]", "test_copies=[0,3]", "noise_dropout.rate=[0.2,0.5]", "bias_variance=true"]
    run(*command)
    pd.testing.assert_frame_equal(run(*more), run(*command, *more, out="fresh"), rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "idle"),
    [
        (["inputs.alignment=0", "input_dropout.rate=0.5"], "input_dropout.rate, inputs.alignment"),
        (["inputs.alignment=0", "inputs.spread=[1,2]", "teacher=relu", "teacher.noise_std=1", "style=paper"], None),
    ],
)
@pytest.mark.quick_cases(2)
def test_a_key_that_changes_nothing_is_pointed_out(keys, idle, capsys):
    run("trials=0", "features_per_sample=1", *keys)
    assert re.findall("has nothing that (.*) would change", capsys.readouterr().err) == ([idle] if idle else [])


def test_noise_and_dropout_without_noise_is_dropout():
    command = [*TINY, "methods=[dropout,noise_dropout]", "features_per_sample=1", "trials=0"]
    rows = run(*command, "noise_dropout.std=0", "noise_dropout.rate=0.3")
    assert rows.test_error_theory[0] == pytest.approx(rows.test_error_theory[1])


@pytest.mark.parametrize("axes", ["[inputs.spread,teacher.flip_prob]", "[spread,flip_prob]"])
@pytest.mark.quick_cases(2)
def test_a_cell_of_the_winner_map_is_the_tuned_error_there(axes):
    run("trials=0", "input_dim=200", "features_per_sample=1", "methods=[none,noise]", f"map_axes={axes}", "maps=2")
    corner = table("out/winner_map.csv").iloc[-1]
    assert (corner.spread, corner.flip_prob) == pytest.approx((1000, 0.4))
    setting = {"activation": "relu", "samples_per_dim": 2, "features_per_sample": 1, "samples": 400}
    variances, teacher = ni.theory.input_variances(200, 1000), ni.Teacher(flip_prob=0.4)
    best = ni.theory.tune(ni.GaussianNoise, teacher=teacher, variances=variances, **setting)
    assert corner.filter(like="noise").item() == pytest.approx(best.test_error)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["inputs.spread=0.5"], "at least 1"),
        (["test_copies=1.5"], "test_copies must"),
        (["map_axes=[copies]"], "two independent keys"),
        (["map_axes=[copies,activation]"], "map_axes"),
        (["map_axes=[copies,ridge]", "methods=none"], "a method that the theory covers"),
        (["inputs.spread=2", "input_dim=200", "formulation=gaussian"], "needs the paper's setting"),
        (["test_copies=2", "equivalence=true"], "needs the paper's setting"),
        (["bias_variance=true", "loss=logistic"], "needs loss=squared"),
        (["test_copies=inf", "methods=half_noise"], "law"),
        (["inputs.spread=10", "input_dim=1000000"], "GB of memory"),
    ],
)
@pytest.mark.quick_cases(3)
def test_what_cannot_work_is_refused_before_the_first_trial(keys, message, measured):
    with pytest.raises(SystemExit, match=message):
        run(*TINY, *keys)
    assert not measured
