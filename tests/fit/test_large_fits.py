"""Large fits take shortcuts, which are tried here on small ones against least squares on the materialised rows."""

import threading

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import torch_noiseinj as ni
from oracles import distance, problem
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.closed_form import factorisations, kept_rows
from torch_noiseinj.fit.closed_form import sums as sums_module
from torch_noiseinj.fit.closed_form.path import solve_path
from torch_noiseinj.fit.closed_form.sums import Sums
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.leave_one_out import rank_one
from torch_noiseinj.fit.solution import FitRequest

NOISE, DROPOUT = ni.GaussianNoise(0.5), ni.Dropout(0.3)


@pytest.fixture
def makers(monkeypatch):
    """Four threads, which samples even a small fit. The set holds the first sample of each slice that a worker made."""
    found, chunks = set(), Design.chunks

    def watched(self, first, last, samples=slice(None)):
        if threading.current_thread() is not threading.main_thread():
            found.add(samples.start)
        return chunks(self, first, last, samples)

    monkeypatch.setattr(Design, "chunks", watched)
    monkeypatch.setattr(sums_module, "_LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(sums_module, "_LEAST_ROWS", 1)
    torch.set_num_threads(4)
    yield found
    assert torch.get_num_threads() == 4
    torch.set_num_threads(1)


def setting(augmentation, samples=1000, inputs=30, weighted=True, scale=1):
    x, y = problem(samples, inputs, 2)
    weights = torch.linspace(0.1, 3, samples).double() if weighted else None
    design = checked_design(ni.RandomFeatures(inputs, 60, seed=0), scale * x, augmentation, 0)
    return design, Targets(y + 5, weights, weighted)


def assert_least_squares(design, targets, requests, tolerance=1e-10):
    for (width, copies, ridge), found in zip(requests, solve_path(design, targets, requests), strict=True):
        rows = design.materialised(copies)[..., :width].flatten(0, 1).numpy()
        y, weights = targets.y.repeat(copies, 1).numpy(), targets.sample_weights.repeat(copies).numpy()
        model = Ridge(ridge * weights.sum(), fit_intercept=targets.intercept, solver="svd").fit(rows, y, weights)
        assert distance(found.weights, model.coef_.T) < tolerance
        np.testing.assert_allclose(found.intercept, model.intercept_, atol=100 * tolerance)
        error = np.average(np.square(y - model.predict(rows)).sum(1), weights=weights) / 2
        assert found.train_error == pytest.approx(error, rel=100 * tolerance)


@pytest.mark.parametrize("augmentation", [None, NOISE, DROPOUT], ids=repr)
@pytest.mark.parametrize(("samples", "starts"), [(1000, {0, 256, 512, 768}), (1500, {0, 768}), (300, set())])
def test_thread_slices_of_the_samples_sum_to_the_whole(makers, augmentation, samples, starts):
    assert_least_squares(*setting(augmentation, samples), [FitRequest(60, 1, 1e-3), FitRequest(40, 3, 1e-2)])
    assert makers == starts


@pytest.mark.parametrize("in_float32", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_thread_slices_leave_out_the_same_samples(makers, monkeypatch, in_float32, mode):
    with mode():
        shared = rank_one(*setting(DROPOUT), 4, in_float32)([1e-2, 1])
    assert len(makers) == 4
    monkeypatch.setattr(sums_module, "_MOST_SLICES", 1)
    assert distance(shared, rank_one(*setting(DROPOUT), 4, in_float32)([1e-2, 1])) < (1e-6 if in_float32 else 1e-12)


def test_a_users_module_and_a_small_memory_get_no_threads(makers, monkeypatch):
    assert_least_squares(*setting(torch.nn.Dropout(0.2)), [FitRequest(60, 2, 1e-3)])
    monkeypatch.setattr(sums_module, "capacity", lambda device: 10**8)
    assert_least_squares(*setting(NOISE), [FitRequest(60, 2, 1e-3)])
    assert not makers


@pytest.fixture
def steps(monkeypatch):
    """Even a narrow fit keeps its rows. The list has each correction, and each return to float64."""
    found, redo = [], Sums.redo_in_float64
    monkeypatch.setattr(kept_rows, "_FEATURES_PER_COLUMN", 0)
    monkeypatch.setattr(
        factorisations, "gram_times", lambda *given: found.append("correct") or kept_rows.gram_times(*given)
    )
    monkeypatch.setattr(Sums, "redo_in_float64", lambda self: found.append("redo") or redo(self))
    return found


@pytest.mark.parametrize("augmentation", [None, NOISE, DROPOUT], ids=repr)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_float32_gram_matrix_leads_to_the_float64_weights(steps, makers, augmentation, weighted):
    requests = [FitRequest(60, 1, 1e-3), FitRequest(25, 3, 1e-3), FitRequest(60, 3, 1e-3), FitRequest(40, 3, 10)]
    assert_least_squares(*setting(augmentation, weighted=weighted), requests)
    assert set(steps) == {"correct"}
    assert len(makers) == 4


@pytest.mark.parametrize("inputs", [1, 2, 5])
@pytest.mark.parametrize("ridge", [1e-3, 1e-4, 1e-5, 1e-6, 1e-7])
def test_corrected_weights_keep_the_bound_of_float64(steps, inputs, ridge):
    requests = [FitRequest(20, 2, ridge), FitRequest(60, 2, ridge), FitRequest(60, 3, ridge)]
    assert_least_squares(*setting(NOISE, inputs=inputs), requests, factorisations.FLOAT64_BOUND)
    assert steps


def test_a_ridge_too_small_for_float32_returns_to_float64_once(steps):
    assert_least_squares(*setting(NOISE, inputs=1), [FitRequest(60, 2, 1e-6), FitRequest(60, 3, 1e-6)], 1e-8)
    assert steps.index("redo") == len(steps) - 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scale", "ridge"), [(1e40, 1e77), (1e20, 1e37), (1e-25, 1e-53), (1e-25, 1e-3), (1, 0)])
def test_features_beyond_the_range_of_float32_are_fitted(steps, scale, ridge):
    assert_least_squares(*setting(NOISE, scale=scale), [FitRequest(60, 2, ridge)])


def test_constant_targets_need_one_correction(steps):
    design, targets = setting(NOISE)
    (found,) = solve_path(design, Targets(0 * targets.y), [FitRequest(60, 2, 1e-3)])
    assert not found.weights.any()
    assert steps == ["correct"]


def test_many_rows_are_not_kept(steps, monkeypatch):
    monkeypatch.setattr(kept_rows, "MOST_KEPT_BYTES", 8 * 60 * 2000)
    assert_least_squares(*setting(NOISE), [FitRequest(60, 3, 1e-3)])
    assert not steps


def test_a_users_activation_gets_no_threads_and_may_overwrite_its_last_result(steps, makers):
    buffer, (x, y) = torch.empty(10_000, 60).double(), problem(1000, 30)
    models = [ni.RandomFeatures(30, 60, each, 0) for each in (lambda h: torch.tanh(h, out=buffer[: len(h)]), "tanh")]
    for model, is_built_in in zip(models, (False, True), strict=True):
        ni.fit_ridge(model, x, y, augmentation=NOISE, copies=16)
        assert bool(steps) == bool(makers) == is_built_in
    assert distance(models[0].readout, models[1].readout) < 1e-10
