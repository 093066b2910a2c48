"""What makes a run fast must not change its answer."""

import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

import torch_noiseinj as ni
from oracles import problem
from runs import TINY, run, stored, table
from torch_noiseinj._util import products
from torch_noiseinj._util.threads import check_wanted, side_by_side
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.closed_form import sums
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import search
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.search import select
from torch_noiseinj.losses import LOGISTIC
from torch_noiseinj.metrics import METRICS, SQUARED_ERROR
from torch_noiseinj.run.trial import Trials
from torch_noiseinj.theory.covariances import Pool, readouts

TABLE = ["data=diabetes", "num_features=30", "copies=3", "device=cpu"]


@pytest.fixture
def threads():
    torch.set_num_threads(3)
    yield
    assert torch.get_num_threads() == 3
    torch.set_num_threads(1)


@pytest.mark.parametrize("shape", [(100, 600), (3100, 130)])
def test_products_in_parts_equal_whole_ones(threads, shape):
    rng = np.random.default_rng(0)
    rows, other = (torch.from_numpy(rng.normal(size=size)) for size in (shape, (shape[1], 600)))
    total = torch.ones(shape[1], shape[1], dtype=torch.float64)
    products.add_gram(total, rows)
    torch.testing.assert_close(total.tril(), (1 + rows.T @ rows).tril())
    torch.testing.assert_close(products.product(rows, other), rows @ other)


@pytest.mark.parametrize(
    "command",
    [[*TINY, "methods=[none,half_noise,dropout]", "half_noise.std=1", "num_features=300", "copies=100"], TABLE],
    ids=["synthetic", "table"],
)
@pytest.mark.slow
def test_trials_side_by_side_equal_those_in_turn(threads, monkeypatch, command):
    used, measure = set(), Trials.measure
    monkeypatch.setattr(Trials, "measure", lambda *given: used.add(threading.get_ident()) or measure(*given))
    found = run(*command, "trials=3")
    assert len(used) == 3
    monkeypatch.setattr("torch_noiseinj._util.threads._SMALL_BYTES", 0)
    pd.testing.assert_frame_equal(run(*command, "trials=3", out="in_turn"), found, rtol=1e-9)
    assert len(used) == 4


def test_a_failure_ends_the_work_beside_it(threads):
    def work(item):
        assert torch.get_num_threads() == 1
        while item == "endless":
            check_wanted()
            time.sleep(0.01)
        return 1 / item

    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(side_by_side(work, ["endless", 2, 0, 4], 2))
    assert found == [0.5]


def test_a_thread_that_starts_meanwhile_gets_all_of_torchs_threads(threads):
    def work(item):
        with ThreadPoolExecutor(1) as outsider:
            return torch.get_num_threads(), outsider.submit(torch.get_num_threads).result()

    assert list(side_by_side(work, range(3), 3)) == [(1, 3)] * 3


def tuned(augmentations, ridges, weights=None, **validation):
    x, y = problem(120, 5)
    design = checked_design(ni.RandomFeatures(5, 60, seed=0), x, None, 0)
    targets = Targets(y[:, None], weights, True)
    return select(design, targets, augmentations, ridges, 60, Validation(SQUARED_ERROR, **validation))[0]


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("weights", [None, torch.linspace(0.1, 3, 120).double()], ids=["equal", "weighted"])
def test_tuning_in_float32_scores_as_float64_does(monkeypatch, folds, weights):
    monkeypatch.setattr(sums, "_FLOAT32_FROM", 0)
    monkeypatch.setattr(search, "_ENOUGH_ROWS", 10**6)
    candidates = [ni.GaussianNoise(0.1), ni.GaussianNoise(2), ni.Dropout(0.5)]
    rough, fine = (tuned(candidates, [1e-4, 1], weights, folds=folds, in_float32=each).scores for each in (True, False))
    assert 0 < np.abs(rough / fine - 1).max() < 1e-4
    rough, fine = (
        tuned(candidates[1:], [1e-9], weights, folds=folds, in_float32=each).scores for each in (True, False)
    )
    np.testing.assert_array_equal(rough, fine)  # too small a ridge for float32


@pytest.mark.parametrize("folds", [None, 3])
def test_plentiful_copies_are_ranked_on_cheaper_ones_with_nearly_the_same_scores(monkeypatch, folds):
    monkeypatch.setattr(sums, "_FLOAT32_FROM", 0)
    made, sums_of = set(), sums.Sums.of

    def noting(design, targets, copies, **settings):
        made.add((design.augmentation.method, copies))
        return sums_of(design, targets, copies, **settings)

    monkeypatch.setattr(sums.Sums, "of", noting)
    candidates = [ni.GaussianNoise(0.25), ni.Dropout(0.25)]
    fine = tuned(candidates, [1e-2, 1], folds=folds).scores
    assert made == {("noise", 60), ("dropout", 60)}
    rough = tuned(candidates, [1e-2, 1], folds=folds, in_float32=True).scores
    assert made == {("noise", 60), ("dropout", 60), ("noise", 10), ("dropout", math.inf)}
    np.testing.assert_allclose(rough, fine, rtol=0.05)  # on 120 samples, other copies alone move a score by 2%


def test_scarce_copies_are_ranked_as_they_are():
    design = checked_design(ni.RandomFeatures(5, 60, seed=0), problem(120, 5)[0], ni.Dropout(0.5), 0)
    assert [search._copies_for_ranking(design, copies) for copies in (9, 10)] == [9, math.inf]


@pytest.mark.parametrize("classes", [2, 3])
def test_the_short_logistic_search_in_float32_chooses_as_the_whole_one_does(classes):
    x, scores = problem(120, 5, outputs=classes)
    noisy = scores + torch.tensor(np.random.default_rng(0).normal(size=scores.shape))
    y = (2 * torch.eye(classes).double()[noisy.argmax(1)] - 1)[:, int(classes == 2) :]
    design, metric = checked_design(ni.RandomFeatures(5, 30, seed=0), x, None, 0), METRICS["classification"]["log_loss"]
    candidates, ridges = [None, ni.GaussianNoise(0.3), ni.GaussianNoise(1)], np.geomspace(1e-6, 100, 13).tolist()
    (short,), (whole,) = (
        select(design, Targets(y, None, True), candidates, ridges, 4, validation, LOGISTIC)
        for validation in (Validation(metric, in_float32=True, patience=2), Validation(metric))
    )
    was_tried = ~np.isnan(short.scores)
    assert (short.row, short.ridge) == (whole.row, whole.ridge) and was_tried.mean() < 0.7
    np.testing.assert_allclose(short.scores[was_tried], whole.scores[was_tried], rtol=2e-3)


def test_the_search_ends_two_strengths_past_the_best():
    candidates = [ni.GaussianNoise(std) for std in (0, 0.1, 0.25, 0.5, 1, 2, 4, 8)]
    short, whole = (tuned(candidates, [1e-4, 1e-2], patience=each) for each in (2, None))
    assert (short.row, short.ridge, short.score) == (whole.row, whole.ridge, whole.score)
    assert len(short.scores) == whole.row + 3 < len(whole.scores)


@pytest.mark.parametrize("change", ["tuning.std=[1,2,4,0.1]", "ridge=1e-2"])
def test_the_search_tries_all_where_the_error_may_fall_again(monkeypatch, change):
    tried, draw = set(), ni.GaussianNoise.perturb
    monkeypatch.setattr(ni.GaussianNoise, "perturb", lambda self, *given: tried.add(self.std) or draw(self, *given))
    command = [*TABLE, "methods=noise", "trials=1", "learning_curves=false", "baselines=false", "tuning.std=[1,2,4,8]"]
    run(*command, out="short")
    assert tried == {1, 2, 4}
    run(*command, change)
    assert len(tried) == 4


@pytest.mark.slow
def test_the_first_trials_can_have_learning_curves_and_the_others_get_them_later():
    def with_curves():
        return [index for index, each in stored().measurements[0].items() if each.traces]

    command = [*TABLE, "methods=none", "baselines=false", "trials=4"]
    expected = run(*command, "curve_trials=3")
    assert with_curves() == [0, 1, 2]
    pd.testing.assert_frame_equal(run("curve_trials=null"), expected)
    assert with_curves() == [0, 1, 2, 3]
    run(*command, out="fresh")
    pd.testing.assert_frame_equal(table("out/learning_curves.csv"), table("fresh/learning_curves.csv"))


def test_boosting_runs_in_the_first_three_trials_and_the_text_says_so(capsys):
    run(*TABLE, "methods=none", "learning_curves=false", "trials=4")
    assert table("out/baselines.csv").set_index("baseline").trials.to_dict() == {
        "constant": 4,
        "linear": 4,
        "boosting": 3,
    }
    quoted = re.search(r"boosting [\d.]+ \(on 3 of them, where the best method has (.*)\)", capsys.readouterr().out)
    of_three = np.mean([stored().measurements[0][trial].scores["test_error"] for trial in range(3)])
    assert float(quoted[1]) == pytest.approx(of_three, rel=1e-3)


def test_a_prediction_survives_an_indefinite_estimate():
    between, within = (torch.tensor(diagonal).double().diag() for diagonal in ([1, -0.3], [0.1, 0.1]))
    cross, one = torch.ones(2, 1).double(), torch.ones(1, 1).double()
    found = readouts(Pool(between, within, None, cross, one, cross.T, one), 10**6, math.inf, torch.zeros(2).double())
    np.testing.assert_allclose(found.mean[:, 0], [1 / 1.1, -5], rtol=1e-4)
