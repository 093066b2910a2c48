"""Speed and memory, as ratios measured in one run. Name some sections, or none for all but the last three.

runs       ordinary jobs as whole processes, against the last release: time, peak memory and test errors
interfaces the fit functions, estimators, compare, predict and report against scripts with scikit-learn
start      --help, a mistyped key and a bad value against import torch
tuning     the candidates of one split against scikit-learn's grid search
sweep      20 widths against a ridge solver called once for each, and against the floor
theory     a 10,000-point curve against the printed saddle; tuning; a 50 by 50 winner map
limit      copies=inf against 2,000 sampled copies
loo        exact leave-one-sample-out against refits, and the rank-one form against it
logistic   a path of 10 ridges against a loop over scikit-learn's; the theory's curves
trained    39 candidates as one batched network against a loop over them
scaling    time against copies and samples; peak memory against copies and at 16,000 features
growth     a whole trial at ten times the samples, and at ten times the classes
images     a folder with 1.5 GB of pixels, and one with ten times as many
probe      logistic probes on 77 and 1,000 classes, against the last release and LogisticRegressionCV
figure     the paper's figure 1, as a whole process
"""

import argparse
import itertools
import math
import multiprocessing
import platform
import resource
import runpy
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import whole_runs
from interfaces import interfaces
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from threadpoolctl import threadpool_limits
from timing import timed
from torch import Tensor, nn

import torch_noiseinj as ni
from torch_noiseinj._util.streams import Stream
from torch_noiseinj.activations import ACTIVATIONS
from torch_noiseinj.augment import AUGMENTATIONS, Augmentation
from torch_noiseinj.augment.base import has_known_distribution
from torch_noiseinj.features import as_layer
from torch_noiseinj.fit.arguments import checked_design
from torch_noiseinj.fit.averaging.held_out import HeldOut
from torch_noiseinj.fit.closed_form.path import solve_path
from torch_noiseinj.fit.end_to_end.descent import Budget, Descent, batches
from torch_noiseinj.fit.end_to_end.learners import Candidate
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.draws import draws
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.search import select
from torch_noiseinj.fit.solution import FitRequest
from torch_noiseinj.losses import SQUARED, probabilities
from torch_noiseinj.metrics import SQUARED_ERROR, WRONG_CLASSES

NOISE, DROPOUT = ni.GaussianNoise(0.5), ni.Dropout(0.3)
INPUTS, SAMPLES, COPIES, WIDTHS, TEST, RIDGE = 500, 1000, 20, range(100, 2001, 100), 4000, 1e-3
SETTING: dict[str, Any] = {"teacher": ni.Teacher("sign"), "samples_per_dim": 2, "copies": 20}


def data(samples: int, inputs: int, device: str, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Return Gaussian inputs, and the sign of their first column as the target."""
    x = torch.from_numpy(np.random.default_rng(seed).standard_normal((samples, inputs))).to(device)
    return x, x[:, :1].sign()


def product_rate(dtype: torch.dtype, device: str) -> float:
    """Return the most operations per second that torch or NumPy reaches on a square product."""
    size = 2000 if device == "cpu" else 8192
    a = torch.rand(size, size, dtype=dtype, device=device)
    operands: list[Any] = [a, a.numpy()] if device == "cpu" else [a]
    return max(2 * size**3 / timed(partial(each.__matmul__, each), 3)[0] for each in operands)


def ours(design: Design, y: Tensor, test: HeldOut) -> list[float]:
    """Fit all widths with this package, in one pass. Return each width's share of wrong test classes."""
    solutions = solve_path(design, Targets(y), [FitRequest(width, COPIES, RIDGE) for width in WIDTHS])
    return test.scores(design, WRONG_CLASSES, [each.weights for each in solutions])


def peer(design: Design, augmentation: Augmentation, y: Tensor, test: HeldOut) -> tuple[list[float], float]:
    """Fit each width on its own with a standard ridge solver, on the same copies as ours, which are drawn once.

    Return each width's share of wrong test classes, and the seconds that were spent inside the solver.
    """
    noise, x = augmentation.stage == "input", design.x[:].to(design.dtype)
    layer, rows_of = as_layer(design.features, "the peer"), (slice(0, COPIES), slice(0, SAMPLES))
    like = x if noise else x.new_empty(0, design.width)
    draw = draws(augmentation.draw, like, design.seed, (Stream.COPIES,), *rows_of, tiled=not noise)
    inputs = augmentation.perturb(x, draw) if noise else x
    stacked, penalty, errors, solving = y.repeat(COPIES, 1).to(x), SAMPLES * COPIES * RIDGE, [], 0.0
    for width in WIDTHS:
        matrix = layer.matrix[:, :width].to(x)
        rows = layer.activation(inputs @ matrix if noise else inputs @ matrix * draw[..., :width]).flatten(0, 1)
        start = time.perf_counter()
        if x.is_cuda:
            factor = torch.linalg.cholesky(rows.T @ rows + penalty * torch.eye(width).to(x))
            w = torch.cholesky_solve(rows.T @ stacked, factor).cpu()
        else:
            model = Ridge(penalty, fit_intercept=False, solver="cholesky").fit(rows.numpy(), stacked.numpy())
            w = torch.from_numpy(model.coef_).view(-1, 1)
        solving += time.perf_counter() - start
        outputs = layer.activation(test.x[:].to(x) @ matrix) @ w.to(x)
        errors.append(float((outputs.sign() != test.y).double().mean()))
    return errors, solving


def sweep(device: str) -> None:
    """Print the time of a sweep over widths, against a loop over a standard solver and the arithmetic's floor."""
    (x, y), test = data(SAMPLES, INPUTS, device), HeldOut(*data(TEST, INPUTS, device, 1))
    rows, width = SAMPLES * COPIES, WIDTHS[-1]
    cases = [(NOISE, "relu", torch.float64), (DROPOUT, "relu", torch.float64), (NOISE, "sign", torch.float32)]
    rates = {dtype: product_rate(dtype, device) for dtype in (torch.float64, torch.float32)}
    print("Best product rate:", ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in rates.items()))
    print("| method | activation | dtype | ours | speed-up | over its solver alone | of floor | largest error gap |")
    print("|---" * 8 + "|")
    for augmentation, activation, dtype in cases:
        model = ni.RandomFeatures(INPUTS, width, activation, 0, device=device, dtype=dtype)
        design = checked_design(model, x, augmentation, 0)
        slow, (expected, solving) = timed(partial(peer, design, augmentation, y, test))
        seconds, errors = timed(partial(ours, design, y, test), 2)
        projected = (rows if augmentation is NOISE else SAMPLES) + TEST
        floor = (2 * projected * INPUTS * width + rows * width**2 + width**3 / 3) / rates[dtype]
        print(
            f"| {augmentation.method} | {activation} | {str(dtype)[6:]} | {seconds:.2f} s | {slow / seconds:.1f}× "
            f"| {solving / seconds:.1f}× | {floor / seconds:.0%} | {np.abs(np.subtract(errors, expected)).max():.5f} |"
        )


def theory(device: str) -> None:
    """Print the times of a theory curve (against solving the paper's saddle point), of tuning, and of a winner map."""
    saddle = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "oracles.py"))["printed_saddle"]
    eta, mu, clean = np.linspace(0.1, 3, 10_000), ni.theory.moments("sign", NOISE), ni.theory.moments("sign")
    curve = partial(ni.theory.predict, activation="sign", augmentation=NOISE, ridge=RIDGE, **SETTING)
    seconds, result = timed(partial(curve, features_per_sample=eta), 3)
    slow, expected = timed(lambda: [saddle(mu, clean, SETTING["teacher"], 20, 2, e, RIDGE)[1] for e in eta[::200]])
    gap = np.abs(result.test_error[::200] - expected).max()
    print(
        f"10,000-point curve: {seconds * 1e3:.1f} ms, 1/{200 * slow / seconds:,.0f} of the saddle's time, gap {gap:.0e}"
    )

    tune: Callable[..., Any] = partial(ni.theory.tune, **SETTING)
    cases = itertools.product(ACTIVATIONS, filter(has_known_distribution, AUGMENTATIONS.values()))
    times = [timed(partial(tune, kind, activation=name, features_per_sample=1))[0] for name, kind in cases]
    print(f"tune, first call for each activation and method: median {np.median(times):.2f} s, most {max(times):.2f} s")
    grid = {"features_per_sample": np.geomspace(0.1, 10, 50), "samples_per_dim": np.geomspace(0.25, 16, 50)[:, None]}
    seconds, _ = timed(lambda: [tune(kind, activation="sign", **grid) for kind in (None, ni.GaussianNoise, ni.Dropout)])
    print(f"50 by 50 winner map of none, noise and dropout: {seconds:.0f} s")


def limit(device: str) -> None:
    """Print the time and the accuracy of the exact fit on infinitely many copies, against 2,000 sampled ones."""
    print("| input_dim | method | activation | exact | 2,000 copies | ratio | exact is off by | copies are off by |")
    print("|---" * 8 + "|")
    cases = [(300, NOISE, "relu"), (300, NOISE, "sign"), (300, NOISE, "tanh"), (300, DROPOUT, "relu")]
    for inputs, augmentation, activation in [*cases, (30, NOISE, "relu"), (3, NOISE, "relu"), (3, NOISE, "sign")]:
        x, y = data(300, inputs, device)
        design = checked_design(ni.RandomFeatures(inputs, 500, activation, 0, device=device), x, augmentation, 0)
        fit = partial(solve_path, design, Targets(y))
        (truth,) = fit([FitRequest(500, math.inf, RIDGE)], 1e-11)
        runs = [timed(partial(fit, [FitRequest(500, copies, RIDGE)])) for copies in (math.inf, 2000)]
        gaps = [float((result.weights - truth.weights).norm() / truth.weights.norm()) for _, (result,) in runs]
        print(
            f"| {inputs} | {augmentation.method} | {activation} | {runs[0][0]:.2f} s | {runs[1][0]:.1f} s "
            f"| {runs[1][0] / runs[0][0]:.1f}× | {gaps[0]:.0e} | {gaps[1]:.0e} |"
        )


def loo(device: str) -> None:
    """Print the time of exact leave-one-sample-out against refits, and of its rank-one form against the exact one."""
    x, y = data(1000, 64, device)
    design = checked_design(ni.RandomFeatures(64, 500, "relu", 0, device=device), x, NOISE, 0)
    seconds, result = timed(lambda: leave_one_out.exact(design, Targets(y), 4)([RIDGE]), 2)
    rows, penalty = design.materialised(4), 4000 * RIDGE * torch.eye(500).to(x)

    def refit(sample: int) -> float:
        keep = torch.arange(1000, device=device) != sample
        a, b = rows[:, keep].flatten(0, 1), y[keep].repeat(4, 1)
        return float(design.clean(x[sample, None])[0] @ torch.linalg.solve(a.T @ a + penalty, a.T @ b))

    slow, expected = timed(lambda: [refit(sample) for sample in range(1000)])
    gap = np.abs(result.cpu().numpy().ravel() - expected).max()
    print(
        f"leave-one-sample-out, 1,000 samples: {seconds:.2f} s, {slow / seconds:.0f}× as fast as refits, gap {gap:.0e}"
    )
    ridges = np.geomspace(1e-4, 100, 13).tolist()

    def errors(form: str, copies: int) -> Tensor:
        return (getattr(leave_one_out, form)(design, Targets(y), copies)(ridges) - y).square().mean((1, 2))

    for copies in (4, 20, 100):
        (fast, rank_one), (slow, exact) = (timed(partial(errors, form, copies), 2) for form in ("rank_one", "exact"))
        print(
            f"rank-one form, {copies} copies, 13 ridges: {fast:.2f} s, {slow / fast:.1f}× as fast as the exact form, "
            f"errors within {float((rank_one / exact - 1).abs().max()):.1%}"
        )


def peer_search(design: Design, y: Tensor, candidates: list[Any], ridges: list[float]) -> tuple[int, float]:
    """Tune by scikit-learn's grid search. Return the position of the best augmentation, and the best ridge.

    Each candidate's copies are made once. The folds keep a sample's copies together, and score it on clean features.
    """
    clean, scores = design.clean(design.x).cpu().numpy(), []
    for candidate in candidates:
        made = replace(design, augmentation=candidate).materialised(COPIES if candidate else 1).cpu().numpy()
        rows, index = np.concatenate([*made, clean]), np.arange((len(made) + 1) * len(y)).reshape(-1, len(y))
        folds = [(index[:-1, seen].ravel(), index[-1, held]) for seen, held in KFold(5).split(clean)]
        grid = {"alpha": [len(folds[0][0]) * ridge for ridge in ridges]}
        search = GridSearchCV(Ridge(solver="cholesky"), grid, scoring="neg_mean_squared_error", cv=folds, refit=False)
        scores.append(search.fit(rows, y.repeat(len(index), 1).cpu().numpy()).cv_results_["mean_test_score"])
    row, column = np.unravel_index(np.argmax(scores), np.shape(scores))
    return int(row), ridges[column]


def tuning(device: str) -> None:
    """Print the time of tuning, ours and scikit-learn's, on data of wine.csv's size with a run's default candidates."""
    inputs, noise = data(6000, 12, device)[0].split(11, 1)
    outputs = inputs[:, :2].sin().prod(1, keepdim=True) + noise / 2
    (x, x_test), (y, y_test) = inputs.tensor_split([1200]), outputs.tensor_split([1200])
    design = checked_design(ni.RandomFeatures(11, 500, "relu", 0, bias_std=0.5, device=device), x, None, 0)
    methods: list[list[Any]] = [
        [None, *map(ni.GaussianNoise, (0.1, 0.25, 0.5, 1, 2))],
        [None, *map(ni.Dropout, (0.05, 0.1, 0.25, 0.5, 0.75, 0.9))],
    ]
    ridges, targets = np.geomspace(1e-4, 100, 13).tolist(), Targets(y, None, True)

    def search(patience: int | None) -> list[tuple[int, float]]:
        validation = Validation(SQUARED_ERROR, in_float32=True, patience=patience)
        return [select(design, targets, each, ridges, COPIES, validation)[0][:2] for each in methods]

    def report(name: str, seconds: float, choices: list[tuple[int, float]]) -> None:
        errors = []
        for candidates, (row, ridge) in zip(methods, choices, strict=True):
            (fit,) = solve_path(
                replace(design, augmentation=candidates[row]), targets, [FitRequest(500, COPIES, ridge)]
            )
            errors.append(float((design.clean(x_test) @ fit.weights + fit.intercept - y_test).square().mean()))
        print(f"| {name} | {seconds:.2f} s | {slow / seconds:.0f}× | {errors[0]:.4f} | {errors[1]:.4f} |")

    print("| search | time | speed-up | test error with noise | with dropout |\n" + "|---" * 5 + "|")
    slow, choices = timed(lambda: [peer_search(design, y, each, ridges) for each in methods])
    report("scikit-learn's", slow, choices)
    report("ours, over all candidates", *timed(partial(search, None), 3))
    report("ours, as a run does it", *timed(partial(search, 2), 3))


def peer_logistic(rows: np.ndarray, labels: np.ndarray, ridges: np.ndarray, **settings: Any) -> list[Any]:
    """Fit scikit-learn's logistic regression at each ridge. Return its weights (features, classes) and intercepts."""
    model, path = LogisticRegression(max_iter=10_000, **settings), []
    for ridge in ridges:
        model.set_params(C=1 / (len(rows) * ridge)).fit(rows, labels)
        path.append((model.coef_.T.copy(), model.intercept_.copy()))
    return path


def logistic_path(device: str, classes: int) -> None:
    """Print table rows with the time and the accuracy of a path of logistic fits: ours, and scikit-learn's.

    scikit-learn gets the copies for free. "Off by" is the largest gap in a probability from a far stricter fit.
    """
    x, y = data(1000, 100, device)
    labels, ridges = (y[:, 0] > 0).long() if classes == 2 else x[:, :classes].argmax(1), np.geomspace(1, 1e-5, 10)
    model = ni.RandomFeatures(100, 500, "relu", 0, device=device)
    copies: dict[str, Any] = {"augmentation": NOISE, "copies": 8}
    rows, clean = ni.augmented_features(model, x, **copies).flatten(0, 1).cpu().numpy(), model.features(x).cpu()

    def probabilities_of(path: list[Any]) -> Tensor:
        pairs = [[torch.as_tensor(each).cpu() for each in pair] for pair in path]
        return probabilities(torch.stack([clean @ w.view(len(w), -1) + b for w, b in pairs]))

    fit: Callable[..., Any] = partial(ni.fit_logistic, model, x, labels, ridge=ridges, intercept=True, **copies)
    truth, (seconds, ours) = probabilities_of(fit(tolerance=1e-18).path), timed(fit, 2)
    print(f"| {classes} | ours | {seconds:.1f} s | | {(probabilities_of(ours.path) - truth).abs().max():.0e} |")
    for settings in ({}, {"tol": 1e-7, "warm_start": True}, {"tol": 1e-6, "solver": "newton-cholesky"}):
        slow, path = timed(partial(peer_logistic, rows, labels.repeat(8).cpu().numpy(), ridges, **settings))
        name = ", ".join(f"{key}={value}" for key, value in settings.items()) or "defaults"
        off_by = (probabilities_of(path) - truth).abs().max()
        print(f"| {classes} | {name} | {slow:.1f} s | {slow / seconds:.1f}× | {off_by:.0e} |")


def logistic(device: str) -> None:
    """Print the times of logistic fits against scikit-learn on one thread, and of the theory's logistic curves."""
    print("| classes | fit | time | over ours | off by |\n" + "|---" * 5 + "|")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1):  # on more, scikit-learn's two thread pools get in each other's way
        for classes in (2, 4):
            logistic_path(device, classes)
    torch.set_num_threads(threads)
    curve = partial(ni.theory.predict, activation="relu", augmentation=NOISE, ridge=RIDGE, loss="logistic")
    for copies in (1, 8, math.inf):
        seconds, _ = timed(partial(curve, features_per_sample=np.linspace(0.1, 3, 50), **SETTING | {"copies": copies}))
        print(f"50-point logistic curve, copies={copies}: {seconds:.1f} s")


def plain_loop(model: ni.RandomFeatures, x: Tensor, y: Tensor, candidate: Candidate, budget: Budget) -> None:
    """Train one candidate as a PyTorch user would, with the same fused optimiser as ours."""
    first, readout = nn.Linear(*model.F.shape), nn.Linear(model.F.shape[1], y.shape[1])
    network = nn.Sequential(candidate.augmentation or nn.Identity(), first, nn.ReLU(), readout).to(x.device)
    optimizer = torch.optim.Adam(network.parameters(), 0.01, weight_decay=candidate.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, budget.steps)
    for rows in itertools.islice(batches(len(x), budget.batch_size, 0, x.device), budget.steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()


def trained(device: str) -> None:
    """Print the time of training 13 strengths by 3 weight decays as one batched network, and one after another."""
    (x, y), budget = data(1000, 60, device), Budget(steps=500, batch_size=64, lr=None)
    strengths = 0.05, 0.1, 0.25, 0.5, 0.75, 0.9
    methods = [None, *map(ni.GaussianNoise, strengths), *map(ni.InputDropout, strengths)]
    candidates = [Candidate(*pair) for pair in itertools.product(methods, (0, 1e-3, 0.1))]

    def batched(model: ni.RandomFeatures) -> None:
        descent = Descent(checked_design(model, x, None, 0), Targets(y).checked(), candidates, SQUARED, budget)
        descent.advance_to(budget.steps)

    def loop(model: ni.RandomFeatures) -> None:
        for candidate in candidates:
            plain_loop(model, x.float(), y.float(), candidate, budget)

    print("| width | batched | loop | speed-up |\n" + "|---" * 4 + "|")
    for width in (40, 120, 500):
        model = ni.RandomFeatures(60, width, "relu", 0, device=device, dtype=torch.float32)
        fast, slow = (timed(partial(work, model), 2)[0] for work in (batched, loop))
        print(f"| {width} | {fast:.1f} s | {slow:.1f} s | {slow / fast:.1f}× |")


def peak_memory(device: str, samples: int, width: int, copies: int) -> float:
    """Run one fit, and return the process's peak memory in GB. So it must be called in a fresh process."""
    model = ni.RandomFeatures(100, width, "relu", 0, device=device)
    ni.fit_ridge(model, *data(samples, 100, device), augmentation=NOISE, copies=copies, ridge=1e-2)
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def scaling(device: str) -> None:
    """Print how a fit's time grows with the copies and the samples, and its peak memory with the copies and width."""
    x, y = data(10_000, INPUTS, device)
    design = checked_design(ni.RandomFeatures(INPUTS, 1000, "relu", 0, device=device), x, NOISE, 0)

    def seconds(samples: int, copies: int) -> float:
        part = replace(design, x=x[:samples])
        return timed(partial(solve_path, part, Targets(y[:samples]), [FitRequest(1000, copies, RIDGE)]), 3)[0]

    base, copies, samples = seconds(1000, 10), seconds(1000, 100), seconds(10_000, 10)
    print(f"time for ten times the copies: {copies / base:.1f}×; for ten times the samples: {samples / base:.1f}×")
    # A forked child would start from this process's peak.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        few, many, wide = pool.map(partial(peak_memory, device), (300, 300, 4200), (1000, 1000, 16_000), (100, 1000, 4))
    print(f"peak memory: {few:.2f} GB at 100 copies, {many / few - 1:+.1%} at 1,000; {wide:.1f} GB at 16,000 features")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: each that there is")
    parser.add_argument("--tables", type=Path, help="the folder with wine.csv, abalone.csv and credit.csv")
    options = parser.parse_args()
    usual: dict[str, Callable[[str], None]] = {
        "runs": partial(whole_runs.runs, tables=options.tables),
        **{each.__name__: each for each in (interfaces, whole_runs.start, tuning, sweep, theory, limit, loo, logistic)},
        **{each.__name__: each for each in (trained, scaling, whole_runs.growth)},
    }
    further = whole_runs.images, whole_runs.probe, whole_runs.figure
    sections = usual | {each.__name__: each for each in further}
    names = options.sections or list(usual)
    if unknown := set(names) - set(sections):
        parser.error(f"unknown section {unknown.pop()}; choose from {', '.join(sections)}")
    print(f"torch {torch.__version__}, NumPy {np.__version__}, {torch.get_num_threads()} threads")
    for device in [options.device] if options.device else ["cpu"] + ["cuda"] * torch.cuda.is_available():
        print(f"\n# {torch.cuda.get_device_name() if device == 'cuda' else f'CPU ({platform.machine()})'}")
        for name in names:
            if name not in ("theory", "start", "interfaces") or device == "cpu":
                print(f"\n## {name}\n", flush=True)
                sections[name](device)


if __name__ == "__main__":
    main()
