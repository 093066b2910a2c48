"""Counts with which a run would never end are refused before it starts."""

import json
from pathlib import Path

import numpy as np
import pytest

import torch_noiseinj as ni
from runs import TINY, run


@pytest.mark.parametrize(
    "key", ["copies=1e12", "copies=[2,1e7]", "test_copies=1e12", "trials=100000000000", "sgd.steps=1e12"]
)
def test_the_command_states_the_limit(key):
    with pytest.raises(SystemExit, match=rf"{key.partition('=')[0]}=\d+ is above the limit of 1,000,000"):
        run(*TINY, key)
    assert not Path("out").exists()


def test_the_fits_and_the_estimators_state_it_too():
    x, model, noise = np.eye(12), ni.RandomFeatures(12, 5), ni.GaussianNoise(1)
    for fit in (ni.fit_ridge, ni.fit_logistic, ni.fit_sgd):
        with pytest.raises(ValueError, match="above the limit of 1,000,000; for infinitely many, use inf"):
            fit(model, x, 2 * x[0] - 1, augmentation=noise, copies=10**12, ridge=1)
    for name in ("copies", "test_copies"):
        with pytest.raises(ValueError, match=f"^{name}=1000000000000 is above the limit"):
            ni.AugmentedRidgeRegressor(5, **{name: 1e12}).fit(x, x[0])


def test_the_theory_alone_takes_any_number_of_copies():
    rows = run(*TINY, "methods=noise", "features_per_sample=1", "copies=[1e12,inf]", "trials=0")
    assert rows.test_error_theory[0] == pytest.approx(rows.test_error_theory[1])


def test_an_interrupted_run_that_asked_for_more_trials_still_opens(finished):
    record = Path(finished(*TINY), "run.json")
    stored = json.loads(record.read_text())
    stored["config"]["trials"] = 10**11
    record.write_text(json.dumps(stored))
    assert set(ni.load_run("out").table.trials) == {3}
