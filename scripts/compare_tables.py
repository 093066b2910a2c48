"""The bundled tables: each method's estimated and actual error, beside RidgeCV on stacked copies."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

import torch_noiseinj as ni
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.analysis.rows import make_rows
from torch_noiseinj.config.quantities import ERROR, TEST_ERROR
from torch_noiseinj.data import Size, Source
from torch_noiseinj.fit.selection.ridge_scale import RELATIVE_RIDGES
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.records import RunRecord


def stacked_ridge_cv(run: RunRecord, source: Source, trial: int) -> tuple[float, float]:
    """The estimated and the test error when RidgeCV chooses noise and ridge, on the trial's own split and F."""
    seed, point = derive_seed(run.config.schedule.seed, Stream.TRIAL, trial), run.points[-1]
    split = source.split(seed, Size(point.input_dim, point.samples, point.samples_per_dim))
    model = ni.RandomFeatures(point.input_dim, point.num_features, str(point.activation), seed, bias_std=point.bias_std)
    copies = int(point.copies)
    y = np.tile(split.y, (copies, 1))
    alphas = len(y) * np.array(RELATIVE_RIDGES)

    def fit(std: float) -> RidgeCV:
        rows = ni.augmented_features(model, split.x, augmentation=ni.GaussianNoise(std), copies=copies, seed=seed)
        # With a scoring, the stored results are the leave-one-row-out predictions.
        return RidgeCV(alphas, scoring="neg_mean_squared_error", store_cv_results=True).fit(rows.flatten(0, 1), y)

    def error(outputs: np.ndarray, truth: np.ndarray) -> float:
        pair = torch.from_numpy(outputs.reshape(truth.shape)), torch.from_numpy(truth)
        return float(METRICS[source.task][ERROR].function(*pair, torch.ones(len(truth), dtype=torch.float64)))

    best = max((fit(std) for std in run.config.tree()["tuning"]["std"] if std > 0), key=lambda each: each.best_score_)
    left_out = best.cv_results_[..., np.abs(alphas - best.alpha_).argmin()]
    return error(left_out, y), error(best.predict(model.features(split.x_test)), split.y_test.numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/tables"))
    parser.add_argument("--splits", type=int, default=20)
    options = parser.parse_args()
    lines = ["| table | method | estimated error | test error | minus plain ridge, paired |", "|---" * 5 + "|"]
    for name in ("digits", "breast_cancer", "diabetes"):
        arguments = [f"data={name}", f"trials={options.splits}", "baselines=false", f"out={options.out / name}"]
        subprocess.run([sys.executable, "-m", "torch_noiseinj", *arguments], check=True)
        store = Store(options.out / name)
        run = store.load()
        config, rows = run.config, make_rows(store.results(run))
        source = config.source_kind(config.source)
        errors = {
            row.point.method: np.array([(each.estimate, each.scores[TEST_ERROR]) for each in row.trials.values()]).T
            for row in rows
        }
        stacked = np.array([stacked_ridge_cv(run, source, trial) for trial in range(options.splits)])
        errors["RidgeCV on stacked copies"] = stacked.T
        digits = 4 if source.task == "classification" else 0
        for method, (estimated, had) in errors.items():
            own, paired = (rows[0].averaged(values[:, None]) for values in (had, had - errors["none"][1]))
            cells = [name, method, f"{estimated.mean():.{digits}f}", f"{own.mean:.{digits}f} ± {own.se:.{digits}f}"]
            cells.append("" if method == "none" else f"{paired.mean:+.{digits}f} ± {paired.se:.{digits}f}")
            lines.append(f"| {' | '.join(cells)} |")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
