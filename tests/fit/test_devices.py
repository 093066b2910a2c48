import contextlib
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_noiseinj as ni
from oracles import AUGMENTATIONS, distance, least_squares, problem
from runs import TINY, noiseinj, run, stored
from simulated_gpu import simulated_gpu
from torch_noiseinj._util import devices, memory
from torch_noiseinj._util.devices import resolve_device
from torch_noiseinj.augment import AUGMENTATIONS as AUGMENTATIONS_BY_NAME
from torch_noiseinj.cli import job, overrides
from torch_noiseinj.estimator import AugmentedRidgeRegressor
from torch_noiseinj.fit import sizes
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.closed_form import sums
from torch_noiseinj.fit.iterative.lbfgs import RidgePath, objective_of
from torch_noiseinj.fit.rows.draws import draws
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.search import select
from torch_noiseinj.losses import LOGISTIC
from torch_noiseinj.metrics import SQUARED_ERROR

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_gpu)])
def device(request):
    with simulated_gpu() if request.param == "simulated" else contextlib.nullcontext():
        yield "cuda"


@pytest.mark.parametrize("augmentation", [None, *AUGMENTATIONS], ids=repr)
@pytest.mark.parametrize(
    ("activation", "samples", "ridge"), [("sign", 300, 1e-3), ("relu", 9, 0), ("identity", 300, 0)]
)
def test_the_closed_form_is_right_on_the_device(device, augmentation, activation, samples, ridge):
    (x, y), model = (problem(samples, 20), ni.RandomFeatures(20, 150, activation, seed=0, device=device))
    ni.fit_ridge(model, x, y, augmentation=augmentation, copies=3, ridge=ridge)
    rows = ni.augmented_features(model, x, augmentation=augmentation, copies=3)
    assert model.readout.device.type == rows.device.type == device
    assert distance(model.readout.cpu(), least_squares(rows.cpu(), y, ridge)[0]) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("augmentation", AUGMENTATIONS[:2], ids=repr)
@pytest.mark.parametrize("activation", ["relu", "tanh", torch.relu])
def test_sgd_reaches_the_limit_on_the_device(device, augmentation, activation):
    (x, y), model = problem(40, 3), ni.RandomFeatures(3, 12, activation, seed=0, device=device)
    fit = {"augmentation": augmentation, "copies": math.inf, "ridge": 0.1}
    expected = ni.fit_ridge(model, x, y, **fit).objective
    assert ni.fit_sgd(model, x, y, steps=300, **fit).objective == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("copies", [3, math.inf])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.quick_cases(2)
def test_the_logistic_fit_is_a_minimum_on_the_device(device, is_sparse, copies):
    x, y = problem(200, 8)
    x, labels = x.relu().to_sparse() if is_sparse else x, y > 0
    model, fit = ni.FrozenFeatures(device=device), {"augmentation": ni.InputDropout(0.3), "copies": copies}
    expected = ni.fit_logistic(model, x, labels, ridge=0.05, intercept=True, **fit).objective
    assert model.readout.device.type == device
    found = ni.fit_sgd(model, x, labels, ridge=0.05, intercept=True, loss="logistic", steps=300, **fit).objective
    assert found == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("folds", [None, 3])
def test_the_estimator_fits_on_the_device(device, folds):
    x, y = (tensor.numpy() for tensor in problem(200, 5))
    estimator = AugmentedRidgeRegressor(30, level=[0.1, 3], copies=2, folds=folds, random_state=0, device=device)
    assert estimator.fit(x, y, sample_weight=1 + y**2).level_ == 0.1
    assert estimator.score(x, y) > 0.5


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("test_copies", [4, math.inf])
def test_averaged_predictions_are_cross_validated_on_the_device(device, test_copies, folds):
    x, y = (tensor.numpy() for tensor in problem(100, 5))
    both = ni.Chain(ni.GaussianNoise([0.1, 3]), ni.Dropout(0.1))
    settings = {"copies": 2, "test_copies": test_copies, "folds": folds, "random_state": 0, "device": device}
    estimator = AugmentedRidgeRegressor(30, method=both, **settings).fit(x, y)
    assert estimator.level_ == 0.1 and estimator.score(x, y) > 0.5


@pytest.mark.parametrize(
    "settings",
    [
        [*TINY, "formulation=[augmented,gaussian,limiting]", "copies=[2,inf]", "dtype=float32"],
        [*TINY, "solver=sgd", "sgd.steps=20", "equivalence=true", "features_per_sample=1"],
        [*TINY, "loss=logistic", "methods=[none,dropout]", "copies=[2,inf]", "features_per_sample=1"],
        ["data=breast_cancer", "loss=logistic", "num_features=20", "copies=2", "trials=2", "tuning.ridge=[0.01,1]"],
        ["data=diabetes", "num_features=20", "copies=2", "trials=2"],
        ["data=diabetes", "num_features=8", "trials=2", "train_features=true", "trainer.steps=3", "tuning.rate=[0.1]"],
    ],
)
@pytest.mark.slow
def test_runs_stay_on_the_device(device, settings):
    assert run(*settings, f"device={device}").test_error.notna().all()


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3), nn.ReLU(), nn.Flatten())


@pytest.mark.parametrize(
    "keys",
    [
        {"methods": ["noise", "class_noise"], "features": convolutions(), "loss": "logistic"},
        {"methods": ["layer_noise", "layer_dropout"], "features": convolutions(), "layer": "1"},
        {"methods": ["class_noise"], "features": "identity", "trials": 4},  # several at once
    ],
)
@pytest.mark.quick_cases(2)
def test_a_convolutional_network_class_noise_and_a_hidden_layer_on_the_device(device, keys):
    y = torch.arange(90) % 3
    x = torch.randn(90, 1, 6, 6, generator=torch.Generator().manual_seed(0)) + 2 * y.view(-1, 1, 1, 1)
    quick = {"trials": 2, "copies": 2, "tuning": {"std": [0.1], "rate": [0.1], "ridge": [0.1]}, "verbose": False}
    assert (ni.compare(x, y, device=device, learning_curves=False, **quick | keys).table.test_error < 0.4).all()


def test_a_wide_fit_sums_in_float32_on_the_device_and_is_right_in_float64(device, monkeypatch):
    dtypes, add_gram = set(), sums.add_gram
    monkeypatch.setattr(sums, "add_gram", lambda gram, rows, *more: dtypes.add(rows.dtype) or add_gram(gram, rows))
    (x, y), model = problem(500, 30), ni.RandomFeatures(30, 1000, seed=0, device=device)
    fit = {"augmentation": ni.GaussianNoise(0.5), "copies": 8}
    ni.fit_ridge(model, x, y, ridge=0.1, **fit)
    expected = least_squares(ni.augmented_features(model, x, **fit).cpu(), y, 0.1)[0]
    assert dtypes == {torch.float32} and distance(model.readout.cpu(), expected) < 3e-8


def test_a_gpu_factorises_in_the_lower_mode(monkeypatch):
    modes, factorise = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda *a, **k: modes.append(k.get("upper")) or factorise(*a, **k))
    counts(ni.fit_ridge)
    assert modes == [None]


@pytest.mark.parametrize(("gigabytes", "width", "factor"), [(8, 8000, 1), (8, 500, 4), (80, 4000, 4)])
def test_chunks_on_a_gpu_are_larger_only_if_memory_is_free(monkeypatch, gigabytes, width, factor):
    monkeypatch.setattr(sizes, "capacity", lambda device: gigabytes * 1e9)
    assert sizes.chunk_rows(100, width, torch.device("cuda")) == factor * sizes.chunk_rows(100, width, devices.CPU)


def test_convolutions_lose_tf32_within_the_fits_and_get_it_back():
    cudnn, seen = torch.backends.cudnn, set()

    def network(batch):
        seen.add((cudnn.conv.fp32_precision, cudnn.allow_tf32))
        return batch

    with simulated_gpu():
        ni.fit_ridge(ni.FrozenFeatures(network, device="cuda"), *problem(20, 3))
    assert seen == {("ieee", False)}
    assert (cudnn.conv.fp32_precision, cudnn.allow_tf32) == ("tf32", True)


def test_code_that_runs_only_on_the_cpu_is_moved_there_once_with_a_warning():
    seen = []

    def network(batch):
        seen.append(batch.is_cuda)
        return batch.numpy()

    with simulated_gpu(), pytest.warns(UserWarning, match="network fails on cuda:0, so it runs on the CPU") as caught:
        ni.fit_ridge(ni.FrozenFeatures(network, batch_size=5, device="cuda"), *problem(20, 3))
    assert seen[0] and not any(seen[1:]) and len(caught) == 1


def test_an_augmentation_has_the_same_fingerprint_on_every_device():
    def fingerprints(device):
        methods = {"own": lambda batch: batch + torch.randn_like(batch)}
        keys = {"trials": 1, "copies": 2, "num_features": 5, "learning_curves": False, "verbose": False}
        ni.compare(*problem(40, 3), methods, device=device, out=device, **keys)
        return stored(device).run.config.user_code.fingerprints

    with simulated_gpu():
        assert fingerprints("cuda") == fingerprints("cpu") != {}


@pytest.mark.parametrize(
    ("gpus", "keys", "workers"), [(0, [], 8), (2, [], 2), (2, ["device=cpu"], 8), (2, ["device=cuda:1"], 1)]
)
def test_the_parallel_launcher_starts_one_process_for_each_gpu(monkeypatch, gpus, keys, workers):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    arguments, _ = overrides.prepare(["-m", "hydra/launcher=parallel", "seed=range(20)", *keys])
    assert f"hydra.launcher.n_jobs={workers}" in arguments


@pytest.mark.quick_cases(1)
def test_a_gpu_gives_the_cpus_exact_fits(device):
    settings = *TINY, "copies=inf", "teacher=relu"
    cpu, cuda = (run(*settings, f"device={name}", out=name) for name in ("cpu", "cuda"))
    assert cuda.test_error.tolist() == pytest.approx(cpu.test_error.tolist(), rel=1e-6)


def test_fewer_copies_samples_or_features_get_a_part_of_the_same_draws(device):
    def drawn(copies, samples, columns):
        like = torch.empty(0, columns, device=device)
        return draws(ni.FeatureNoise(1).draw, like, 0, (1,), copies, samples, tiled=True).cpu()

    whole = drawn(slice(0, 10), slice(0, 1100), 520)
    assert torch.equal(drawn(slice(7, 9), slice(768, 1030), 515), whole[7:9, 768:1030, :515])
    assert len(whole[::8, ::1024, ::512].unique()) == 8  # no cell repeats another
    assert abs(whole.mean()) < 4 / math.sqrt(whole.numel())


def test_the_simulated_gpu_refuses_what_cuda_would():
    with simulated_gpu() as gpu:
        there, here = torch.ones(3, device="cuda"), torch.ones(3)
        assert float((there[:2] * here[0]).sum()) == 2
        assert (gpu.launches.total(), gpu.waits.total()) == (3, 1)
        with pytest.raises(RuntimeError, match="both the GPU and the CPU"):
            there[1:] + here[1:]
        with pytest.raises(TypeError, match="NumPy"):
            (there + 1).numpy()
        with pytest.raises(RuntimeError, match="generator"):
            torch.rand(3, device="cuda", generator=torch.Generator())


def counts(work):
    with simulated_gpu() as gpu:
        work(ni.RandomFeatures(10, 200, seed=0, device="cuda"), *problem(300, 10))
    return gpu.launches, gpu.waits.total()


@pytest.mark.parametrize(("form", "most_launches"), [("rank_one", 400), ("exact", 700)])
def test_leaving_one_out_waits_as_seldom_for_many_ridges_as_for_one(form, most_launches):
    def tune(ridges, model, x, y):
        design, targets = checked_design(model, x, None, 0), Targets(y[:, None].to("cuda"))
        select(design, targets, [ni.Dropout(0.3)], ridges, 20, Validation(SQUARED_ERROR, form=form))

    (_, few), (launches, many) = (counts(partial(tune, [1 + i for i in range(count)])) for count in (1, 13))
    assert few == many < 20
    assert launches.total() < most_launches


def test_more_copies_add_no_wait_and_masks_take_few_calls():
    (launches, few), (_, many) = (
        counts(partial(ni.fit_ridge, augmentation=ni.Dropout(0.3), copies=copies)) for copies in (16, 100)
    )
    assert few == many
    assert launches["rand"] == 2


@pytest.mark.parametrize(
    "augmentation",
    [AUGMENTATIONS_BY_NAME["half_noise"](0.5), ni.GaussianNoise(torch.linspace(0, 1, 16)), ni.Shift(1), ni.Flip()],
    ids=["half_noise", "by_column", "shift", "flip"],
)
@pytest.mark.quick_cases(1)
def test_no_augmentation_waits_more_often_than_plain_noise(augmentation):
    def waits(augmentation):
        x, y = problem(1500, 16)
        with simulated_gpu() as gpu:
            model = ni.FrozenFeatures(torch.nn.Flatten(), device="cuda")
            ni.fit_ridge(model, x.view(-1, 1, 4, 4), y, augmentation=augmentation, copies=20)
        return gpu.waits.total()

    assert waits(augmentation) <= waits(ni.GaussianNoise(0.5)) + 1  # which is for moving the strengths to the device


@pytest.mark.slow
def test_a_trial_waits_as_seldom_for_many_points_as_for_few():
    def counted(ridges):
        with simulated_gpu() as gpu:
            noiseinj(
                "input_dim=40", "trials=1", "test_samples=200", "device=cuda", f"ridge={ridges}", f"out={len(ridges)}"
            )
        return gpu.launches.total(), gpu.waits.total()

    (launches, few), (_, many) = counted("0.1"), counted("[0.1,0.3,1]")
    assert launches < 900 and many == few < 40


def test_lbfgs_waits_once_in_each_iteration():
    x, y = problem(200, 30, outputs=1)
    with simulated_gpu() as gpu:
        design = checked_design(ni.FrozenFeatures(device="cuda"), x.relu().to_sparse(), None, 0)
        targets = Targets(y.sign().to("cuda"))
        path = RidgePath(objective_of(design, targets, 1, LOGISTIC, targets.sample_weights[:, None]))
        before = gpu.waits.total()
        path.at(1e-4)
    assert path.passes > 15
    assert gpu.waits.total() - before < 1.5 * path.passes  # the rest is for renewing the Hessian, and for the end


def test_sgd_waits_only_at_the_steps_that_it_logs():
    (_, few), (_, many) = (counts(partial(ni.fit_sgd, steps=steps)) for steps in (64, 256))
    assert many - few <= 16


def test_a_run_on_a_gpu_is_refused_if_the_host_cannot_make_its_data(monkeypatch):
    monkeypatch.setattr(memory, "_cgroup_limits", lambda: [10**8])
    with simulated_gpu(), pytest.raises(SystemExit, match=r"cpu has 0\.1 GB.*test_samples"):
        noiseinj("device=cuda", "test_samples=100000")


def test_numpy_input_never_reaches_a_float32_models_device_as_float64():
    """MPS has no float64."""
    with simulated_gpu() as gpu:
        model, moved = ni.RandomFeatures(4, 6, seed=0, device="cuda", dtype=torch.float32), []
        move = gpu._moved
        gpu._moved = lambda tensor, to_gpu: moved.append((tensor.dtype, to_gpu)) or move(tensor, to_gpu)
        assert model(problem(5, 4)[0].numpy()).is_cuda
    assert [dtype for dtype, to_gpu in moved if to_gpu] == [torch.float32]


def test_parallel_jobs_take_the_gpus_in_turn(monkeypatch):
    taken = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(job, "run", lambda *_: 0.0)
    monkeypatch.setattr(job, "leave_note", lambda *_: None)
    noiseinj("-m", "hydra/launcher=parallel", "hydra.launcher.n_jobs=1", "seed=0,1,2")
    assert taken == [0, 1, 0]
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(devices, "_why_unusable", lambda gpu: None)
    assert resolve_device("auto") == torch.device("cuda:1")


@needs_gpu
def test_tf32_does_not_reach_the_fit():
    (x, y), model = (problem(2000, 200), ni.RandomFeatures(200, 600, seed=0, device="cuda", dtype=torch.float32))
    ni.fit_ridge(model, x, y, ridge=1e-2)
    expected = model.readout.detach().clone()
    torch.set_float32_matmul_precision("high")
    try:
        ni.fit_ridge(model, x, y, ridge=1e-2)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert distance(model.readout, expected) < 1e-6


@pytest.mark.parametrize("listed", [0, 1])
def test_cuda_without_a_gpu_that_starts_is_refused(monkeypatch, listed):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: listed)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"device=cuda, but torch sees 0 GPUs.*driver"):
        noiseinj("device=cuda")


def test_auto_passes_over_a_device_without_float64(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.warns(ni.NumericalWarning, match="MPS has no float64"):
        assert resolve_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("line", "folder", "file", "unlimited"),
    [("0::/job/step", ".", "memory.max", "max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes", 2**63)],
)
def test_the_memory_limit_of_a_job_is_heeded(monkeypatch, line, folder, file, unlimited):
    Path(folder, "job/step").mkdir(parents=True)
    Path(folder, "job", file).write_text("100000000\n")
    Path(folder, "job/step", file).write_text(f"{unlimited}\n")
    Path("cgroup").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "CGROUPS", Path())
    monkeypatch.setattr(memory, "MEMBERSHIP", Path("cgroup"))
    monkeypatch.setattr("torch_noiseinj.model.draw_matrix", None)  # the refusal comes before F is drawn
    with pytest.raises(MemoryError, match=r"cpu has 0\.1 GB: lower num_features"):
        AugmentedRidgeRegressor(10**5).fit(*problem(20, 3))


def test_a_gpu_has_only_what_other_processes_leave(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3, 80))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 4)
    assert memory.capacity(torch.device("cuda:0")) == 7
