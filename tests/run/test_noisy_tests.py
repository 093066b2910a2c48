import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from oracles import problem
from runs import TINY, events, run, table
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.averaging.held_out import HeldOutInputs
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out
from torch_noiseinj.fit.selection.folds import Folds, by_folds
from torch_noiseinj.samples.partitions import Units

SETTING = {"activation": "relu", "teacher": ni.Teacher("relu"), "samples_per_dim": 2, "features_per_sample": 1}


def test_the_theory_tunes_for_each_level():
    best = ni.theory.tune(ni.GaussianNoise, copies=math.inf, test_std=[0, 1.5], **SETTING)
    levels, ridges = np.linspace(0, 4, 41), np.geomspace(1e-4, 100, 41)[:, None]
    for test_std, error in zip([0, 1.5], best.test_error, strict=True):
        grid = ni.theory.predict(
            augmentation=ni.GaussianNoise(levels), ridge=ridges, copies=math.inf, test_std=test_std, **SETTING
        )
        assert error <= grid.test_error.min() < 1.01 * error
    assert best.level[1] > best.level[0]


@pytest.mark.renders
@pytest.mark.parametrize("teacher", ["sign", "relu"])
@pytest.mark.slow
def test_measurements_under_test_noise_agree_with_the_theory(teacher):
    sizes = "input_dim=100", "features_per_sample=0.5", "copies=4", "trials=8", "test_samples=1000", "device=cpu"
    rows = run(*sizes, f"teacher={teacher}", "test_std=[0,1]", "ridge=0.1", "noise.std=[0.5,1]", "methods=[none,noise]")
    clean, noisy = (rows[rows.test_std == each].reset_index() for each in (0, 1))
    assert rows.agrees.all() and (noisy.test_error > clean.test_error + 3 * noisy.test_error_se).all()
    assert noisy.clean_test_error.equals(clean.test_error)
    assert noisy.clean_test_error_theory.equals(clean.test_error_theory)
    trade = table("out/robustness.csv")
    np.testing.assert_allclose(trade[["clean", "corrupted"]], noisy[["clean_test_error", "test_error"]])
    assert Path("out/robustness.pdf").exists()
    assert any("test_std_1/test_error" in tag for tag in events("out/tensorboard")["noise/theory"])


@pytest.mark.slow
def test_a_level_can_be_added_to_a_stored_run(measured):
    fresh = run(*TINY, "test_std=[0,1]", out="fresh")
    run(*TINY)
    measured.points.clear()
    pd.testing.assert_frame_equal(run("test_std=[0,1]"), fresh)
    assert {point.test_std for point in measured.points} == {1}


@pytest.mark.parametrize("scheme", ["rank_one", "exact", "folds"])
def test_held_out_samples_are_predicted_from_their_corrupted_inputs_by_clean_fits(scheme):
    (x, y), corrupted = problem(12, 3, 1), problem(12, 3, seed=1)[0]
    design, targets = checked_design(ni.FrozenFeatures(), x, None, 0), Targets(y, None, True)
    if scheme == "folds":
        found = by_folds(design, targets, 1, Folds.of(Units(np.arange(12)), 12, 0))([1 / 11], HeldOutInputs(corrupted))
    else:
        found = getattr(leave_one_out, scheme)(design, targets, 1)([1 / 12], HeldOutInputs(corrupted))
    fits = [Ridge(1).fit(x[torch.arange(12) != i], y[torch.arange(12) != i]) for i in range(12)]
    np.testing.assert_allclose(found.ravel(), [fit.predict(corrupted[i, None]).item() for i, fit in enumerate(fits)])


def test_each_level_is_tuned_for_itself():
    """For y = x and test noise 1, the best slope is 1/2, which ridge 1 gives; its error is 1/2, and 1/4 when clean."""
    x = np.random.default_rng(0).normal(size=(4000, 1))
    result = ni.compare(x, x[:, 0], {}, features="identity", test_std=[0, 1], trials=2, learning_curves=False)
    clean, noisy = result.table.itertuples()
    assert clean.ridge < 1e-3 and noisy.ridge == 1
    relative = 3 * math.sqrt(2 / 1000)
    assert (noisy.test_error, noisy.clean_test_error) == pytest.approx((0.5, 0.25), rel=relative)
    linear = result.tables["baselines"].query("baseline == 'linear'").set_index("test_std").test_error
    assert linear.tolist() == pytest.approx([0, 1], rel=relative, abs=1e-6)
    assert result.tables["verdict"].recommended.tolist() == [True, True]
