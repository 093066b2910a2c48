import math
import warnings

import mpmath as mp
import numpy as np
import pytest
import torch

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, NAMES, distance, least_squares, problem
from torch_noiseinj._util import products
from torch_noiseinj.fit import sizes
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.closed_form.path import solve_path
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import FitRequest


@pytest.mark.parametrize("seed", range(120))
def test_closed_form_equals_least_squares_on_the_materialised_copies(seed):
    rng = np.random.default_rng(seed)
    samples, inputs, width = (int(rng.choice(choices)) for choices in ([1, 20, 60, 300], [8, 30], [1, 20, 60, 150]))
    x, y = problem(samples, inputs, [None, 1, 3][seed % 3], seed)
    model = ni.RandomFeatures(inputs, width, NAMES[seed % 8], seed=seed)
    copies = {"augmentation": [None, *AUGMENTATIONS][seed % 5], "copies": int(rng.choice([1, 3, 11])), "seed": seed}
    ridge = rng.choice([0, 1e-6, 1e-3, 10])
    result = ni.fit_ridge(model, x, y, ridge=ridge, **copies)
    w, error = least_squares(ni.augmented_features(model, x, **copies), y, ridge)
    assert np.linalg.norm(model.readout.detach() - torch.tensor(w)) <= 1e-8 * np.linalg.norm(w)
    assert result.train_error == pytest.approx(error, rel=1e-8, abs=1e-10)
    assert result.objective == pytest.approx(error + ridge * np.sum(w**2) / 2, rel=1e-8, abs=1e-10)
    assert model(x).shape == y.shape


@pytest.mark.parametrize("augmentation", AUGMENTATIONS, ids=repr)
def test_copies_are_independent_and_distributed_as_the_module_makes_them(augmentation):
    torch.manual_seed(0)
    model, x = ni.RandomFeatures(5, 200, "sigmoid", seed=0), torch.linspace(-1, 2, 5).expand(600, 5)
    ours = ni.augmented_features(model, x, augmentation=augmentation, copies=10)
    theirs = model.features(x.repeat(10, 1), augmentation)
    for power in (1, 2):
        a, b = ours.flatten(0, 1) ** power, theirs**power
        assert ((a.mean(0) - b.mean(0)).abs() < 4.5 * ((a.var(0) + b.var(0)) / 6000).sqrt()).all()
    noise = ours - ours.mean((0, 1))
    for a, b in ((noise[0], noise[1]), (noise[:, :256], noise[:, 256:512])):
        products = (a * b).mean(-1).flatten()
        assert abs(products.mean()) < 4 * products.std() / math.sqrt(len(products))


@pytest.mark.parametrize("augmentation", [None, *AUGMENTATIONS], ids=repr)
@pytest.mark.parametrize("activation", ["relu", "sign"])
@pytest.mark.quick_cases(3)
def test_each_point_of_a_path_equals_a_separate_fit(augmentation, activation):
    x, y = problem(70, 12)
    copies = [1, 2, 9] + [math.inf] * (augmentation is None or augmentation.distribution_is_exact)
    requests = [FitRequest(k, c, r) for k in (5, 70, 140, 300) for c in copies for r in (1e-4, 0.1)]
    design = checked_design(ni.RandomFeatures(12, 300, activation, seed=3), x, augmentation, 4)
    for request, solution in zip(requests, solve_path(design, Targets(y[:, None]), requests, 1e-13), strict=True):
        model = ni.RandomFeatures(12, request.width, activation, seed=3)
        fit = {"copies": request.copies, "ridge": request.ridge, "seed": 4, "tolerance": 1e-13}
        result = ni.fit_ridge(model, x, y, augmentation=augmentation, **fit)
        assert distance(solution.weights[:, 0], model.readout) < 1e-8
        assert solution.train_error == pytest.approx(result.train_error, rel=1e-7, abs=1e-12)


def test_a_sweep_makes_each_copy_once_and_factorises_once(monkeypatch):
    rows, factorisations, cholesky = [], [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda *a, **k: factorisations.append(1) or cholesky(*a, **k))
    model = ni.RandomFeatures(5, 40, lambda h: rows.append(h.numel() // 40) or h.relu(), seed=0)
    x, y = problem(100, 5)
    requests = [FitRequest(width, copies, 1e-2) for width in range(1, 41) for copies in (2, 30, 100)]
    solve_path(checked_design(model, x, ni.GaussianNoise(0.5), 0), Targets(y[:, None]), requests)
    assert (sum(rows), len(factorisations)) == (100 * 100, 3)
    assert max(rows) <= sizes.CHUNK_ROWS


@pytest.mark.parametrize("augmentation", AUGMENTATIONS[:2], ids=repr)
def test_the_chunk_size_does_not_change_the_copies(monkeypatch, augmentation):
    model, (x, _) = ni.RandomFeatures(4, 130, seed=0), problem(700, 4)
    before = ni.augmented_features(model, x, augmentation=augmentation, copies=3)
    monkeypatch.setattr(sizes, "CHUNK_ROWS", 256)
    assert distance(ni.augmented_features(model, x, augmentation=augmentation, copies=3), before) < 1e-15


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("tiled_from", "int8"), [(0, True), (0, False), (math.inf, False)])
@pytest.mark.parametrize("ternary", [False, True])
def test_every_route_gives_the_product(monkeypatch, dtype, tiled_from, int8, ternary):
    monkeypatch.setattr(products, "_TILED_FROM", tiled_from)
    monkeypatch.setattr(products, "_FAST_INT8", int8 and products._FAST_INT8)
    rows = torch.randint(-1, 2, (301, 777), generator=torch.Generator().manual_seed(0)).to(dtype)
    gram = torch.ones(777, 777, dtype=torch.float64)
    products.add_gram(gram, rows, ternary)
    assert torch.equal(gram.tril(), (1 + rows.T @ rows).double().tril())
    assert torch.equal(products.product(rows.view(7, 43, -1), rows.T[:, :5]).flatten(0, 1), rows @ rows.T[:, :5])


@pytest.mark.parametrize(
    ("activation", "samples", "ridge", "solver"),
    [("relu", 200, 1e-3, "cholesky"), ("relu", 10, 0, "dual"), ("identity", 200, 0, "svd")],
)
def test_the_result_names_the_solver(activation, samples, ridge, solver):
    model = ni.RandomFeatures(8, 50, activation, seed=0)
    assert ni.fit_ridge(model, *problem(samples, 8), ridge=ridge).solver == solver


@pytest.mark.parametrize("ridge", [1e-8, 1e-12, 1e-15, 1e-16, 0])
@mp.workdps(60)
def test_ill_conditioned_fits_are_right_or_refused(ridge):
    x, y = problem(40, 1)
    model = ni.RandomFeatures(1, 24, "tanh", seed=0)
    if ridge < 1e-15:
        with pytest.raises(ni.NumericalError, match="Use ridge="):
            ni.fit_ridge(model, x, y, ridge=ridge)
        assert not model.readout.any()
        return
    ni.fit_ridge(model, x, y, ridge=ridge)
    a = mp.matrix(model.features(x).tolist())
    w = mp.lu_solve(a.T * a + 40 * mp.mpf(ridge) * mp.eye(24), a.T * mp.matrix(y.tolist()))
    assert distance(model.readout, np.array(w.tolist(), dtype=float)[:, 0]) < 1e-6


@pytest.mark.parametrize("activation", ["relu", "tanh", "softplus"])
@pytest.mark.parametrize(("samples", "ridge"), [(200, 1e-2), (200, 1e-4), (200, 1e-6), (200, 1e-8), (2000, 1e-4)])
def test_float32_is_accurate_or_says_that_it_used_float64(activation, samples, ridge):
    x, y = problem(samples, 100)
    single = ni.RandomFeatures(100, 200, activation, seed=0).float()
    double = ni.RandomFeatures(matrix=single.F, activation=activation)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ni.fit_ridge(single, x, y, ridge=ridge)
    ni.fit_ridge(double, x, y, ridge=ridge)
    assert distance(single.readout, double.readout) < (1e-6 if caught else 2e-3)
    if ridge in (1e-2, 1e-8):
        assert any("float64" in str(warning.message) for warning in caught) == (ridge == 1e-8)


def test_float32_ignores_and_restores_the_users_precision_settings():
    x, y = problem(300, 30)
    seen = []
    model = ni.RandomFeatures(30, 60, lambda h: seen.append(torch.backends.cuda.matmul.fp32_precision) or h.relu(), 0)
    expected = ni.fit_ridge(model.float(), x, y)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert ni.fit_ridge(model, x, y) == expected
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) <= {"ieee", "none"} and seen[-1] == "ieee"


@pytest.mark.parametrize("precision", ["none", "tf32"])
def test_a_fit_does_not_pin_a_precision_that_was_inherited(precision):
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    for backend in backends:
        backend.fp32_precision = "none"
    try:
        torch.backends.fp32_precision = precision
        ni.fit_ridge(ni.RandomFeatures(3, 5, seed=0), *problem(20, 3))
        assert [backend.fp32_precision for backend in backends] == [precision] * 2
        torch.backends.fp32_precision = "ieee"
        assert [backend.fp32_precision for backend in backends] == ["ieee"] * 2
    finally:
        torch.backends.fp32_precision = "none"


@pytest.mark.parametrize("fit", [ni.fit_ridge, ni.fit_sgd])
def test_integer_inputs_work_and_the_global_generator_is_left_alone(fit):
    x, y = np.arange(24).reshape(8, 3) % 5, np.arange(8)
    models, state = [ni.RandomFeatures(3, 4, seed=0) for _ in range(2)], torch.get_rng_state()
    fit(models[0], x, y, augmentation=ni.GaussianNoise(0.5).eval(), copies=2, ridge=1)
    fit(models[1], torch.tensor(1.0 * x), (1.0 * y).tolist(), augmentation=ni.GaussianNoise(0.5), copies=2, ridge=1)
    assert torch.equal(models[0].readout, models[1].readout)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fit", [ni.fit_ridge, ni.fit_sgd])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.full((8, 3), np.nan)}, "x contains NaN"),
        ({"y": np.full(8, np.inf)}, "y contains NaN"),
        ({"x": np.ones((8, 4))}, "x must have shape"),
        ({"x": np.full((8, 3), 1e200)}, "overflow"),
        ({"y": np.ones(7)}, "y must have shape"),
        ({"y": list("abcdefgh")}, "real numbers"),
        ({"ridge": -1}, "ridge"),
        ({"copies": 2.5}, "copies"),
        ({"seed": -1}, "seed"),
        ({"augmentation": "dropout"}, "module or function"),
        ({"augmentation": ni.Dropout([0.1, 0.2])}, "single number"),
    ],
)
def test_bad_arguments_are_named(fit, change, message):
    with pytest.raises(ValueError, match=message):
        fit(ni.RandomFeatures(3, 4, seed=0), **{"x": np.ones((8, 3)), "y": np.ones(8)} | change)


def test_a_fit_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(MemoryError, match="num_features"):
        ni.fit_ridge(ni.RandomFeatures(1, 10**6), *problem(10, 1), augmentation=ni.Dropout(0.1), copies=10**6)
