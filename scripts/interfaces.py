"""The benchmark of each interface that users call, beside what they would otherwise write with scikit-learn."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import torch
import whole_runs
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import timed

import torch_noiseinj as ni

INPUTS, WIDTH, COPIES, STDS, RIDGES = 20, 300, 10, [0, 0.25, 0.5], [1e-3, 1e-2, 1e-1, 1]
SIZES, PREDICTED_SIZES = (300, 3000), (300, 300_000)
PEER_PREDICT = """
import sys, joblib, pandas as pd
pd.Series(joblib.load(sys.argv[1]).predict(pd.read_csv(sys.argv[2]))).to_csv("predictions.csv")
"""
PEER_REPORT = """
import sys, matplotlib.pyplot as plt, pandas as pd
table = pd.read_csv(sys.argv[1] + "/results.csv")
errors = table.pivot_table("test_error", "num_features", "method")
errors.plot(), plt.savefig("results.png"), plt.savefig("results.pdf"), errors.to_csv("errors.csv")
"""


def _samples(count: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(count).standard_normal((count, INPUTS + 1))
    return x[:, 1:], np.sin(x[:, 1]) + x[:, 2] * x[:, 3] / 2 + x[:, 0] / 2


def _features(x: np.ndarray, std: float = 0) -> np.ndarray:
    """Return the random features of the samples, or with a ``std`` those of their noisy copies, one after another."""
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((INPUTS, WIDTH)) / np.sqrt(INPUTS)
    copies = np.tile(x, (COPIES, 1)) + std * rng.standard_normal((COPIES * len(x), INPUTS)) if std else x
    return np.maximum(copies @ matrix, 0)


def _peer_fit(x: np.ndarray, y: np.ndarray, std: float = 0.5, ridge: float = 1e-2) -> Ridge:
    rows = _features(x, std)
    return Ridge(len(rows) * ridge).fit(rows, np.resize(y, len(rows)))


def _peer_tuned(x: np.ndarray, y: np.ndarray) -> Ridge:
    """Tune by a grid search whose folds keep a sample's copies together, and score it on its clean features."""
    scores = []
    for std in STDS:
        rows = np.concatenate([_features(x, std), _features(x)])
        index = np.arange(len(rows)).reshape(-1, len(x))
        folds = [(index[:-1, seen].ravel(), index[-1, held]) for seen, held in KFold().split(x)]
        search = GridSearchCV(Ridge(), {"alpha": [len(folds[0][0]) * each for each in RIDGES]}, cv=folds, refit=False)
        scores.append(search.fit(rows, np.resize(y, len(rows))).cv_results_["mean_test_score"])
    std_index, ridge_index = np.unravel_index(np.argmax(scores), np.shape(scores))
    return _peer_fit(x, y, STDS[std_index], RIDGES[ridge_index])


def _peer_comparison(x: np.ndarray, y: np.ndarray) -> None:
    for train, test in ShuffleSplit(3, test_size=0.25, random_state=0).split(x):
        _peer_tuned(x[train], y[train]).score(_features(x[test]), y[test])


def _fit(x: np.ndarray, y: np.ndarray) -> None:
    model = ni.RandomFeatures(INPUTS, WIDTH, "relu", seed=0, device="cpu")
    ni.fit_ridge(model, x, y, augmentation=ni.GaussianNoise(0.5), copies=COPIES, ridge=1e-2, intercept=True)


def _estimator(x: np.ndarray, y: np.ndarray) -> None:
    ni.AugmentedRidgeRegressor(num_features=WIDTH, level=STDS, ridge=RIDGES, copies=COPIES, device="cpu").fit(x, y)


def _compare(x: np.ndarray, y: np.ndarray) -> None:
    keys: dict[str, Any] = {"num_features": WIDTH, "copies": COPIES, "tuning": {"std": STDS, "ridge": RIDGES}}
    ni.compare(x, y, ["noise"], trials=3, device="cpu", baselines=False, learning_curves=False, verbose=False, **keys)


def _print_line(job: str, size: str, *works: Callable[[], Any]) -> None:
    """Time our work and the peer's twice each, since a first call may have to import something."""
    ours, peer = (timed(work, repeats=2)[0] for work in works)
    print(f"| {job} | {size} | {ours:.2f} s | {peer:.2f} s | {peer / ours:.1f}× |", flush=True)


def _as_processes(job: str, size: str, ours: list[str], peer: list[str]) -> None:
    commands = [*whole_runs.COMMAND, *ours], ["-c", *peer]
    _print_line(job, size, *(partial(whole_runs.measured, command) for command in commands))


def interfaces(device: str) -> None:
    """Print the time of each interface on the CPU, for a small and a large input, beside that of a peer."""
    print("| interface | input | ours | peer | speed-up |\n" + "|---" * 5 + "|")
    pairs = {
        "`ni.fit_ridge`": (_fit, _peer_fit),
        "a tuned estimator": (_estimator, _peer_tuned),
        "`ni.compare`, 3 trials": (_compare, _peer_comparison),
    }
    for job, works in pairs.items():
        for size in SIZES:
            _print_line(job, f"{size:,} rows", *(partial(work, *_samples(size)) for work in works))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        x, y = _samples(SIZES[0])
        frame, run, peer = pd.DataFrame(x).add_prefix("x"), Path(folder, "run"), Path(folder, "peer.joblib")
        ni.compare(frame, y, [], num_features=WIDTH, trials=2, out=run, verbose=False)
        network = MLPRegressor(hidden_layer_sizes=WIDTH, tol=1)  # only its predictions are timed
        joblib.dump(make_pipeline(StandardScaler(), network).fit(frame, y), peer)
        for size in PREDICTED_SIZES:
            pd.DataFrame(_samples(size)[0]).add_prefix("x").round(6).to_csv(new := f"{folder}/new.csv", index=False)
            ours = ["predict", str(run / "model.npz"), new, "--out", "predictions.csv"]
            _as_processes("`noiseinj predict`", f"{size:,} rows", ours, [PEER_PREDICT, str(peer), new])
        for trials in (10, 300):
            stored = f"{folder}/run{trials}"
            command = [sys.executable, *whole_runs.COMMAND, "input_dim=20", f"trials={trials}", f"out={stored}"]
            subprocess.run(command, check=True, capture_output=True)
            _as_processes("`noiseinj report`", f"{trials} trials", ["report", stored], [PEER_REPORT, stored])
