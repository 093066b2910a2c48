"""The bundled tables: each method's estimated and actual error, beside RidgeCV on stacked copies."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

import torch_noiseinj as ni
from torch_noiseinj.experiment.records import RunRecord
from torch_noiseinj.experiment.report.rows import estimate, make_rows
from torch_noiseinj.experiment.store import Store
from torch_noiseinj.experiment.table_trial import split
from torch_noiseinj.fit.scoring import losses
from torch_noiseinj.streams import Stream, derive_seed
from torch_noiseinj.tables.encoding import encode, learn_columns
from torch_noiseinj.tables.table import Table, load_table


def stacked_ridge_cv(run: RunRecord, table: Table, trial: int) -> tuple[float, float]:
    """The estimated and the test error when RidgeCV chooses noise and ridge, on the trial's own split and F."""
    seed, point = derive_seed(run.config.seed, Stream.TRIAL, trial), run.points[-1]
    train, test = split(run.config, table, seed)
    x = torch.from_numpy(encode(learn_columns(table.inputs.iloc[train], run.config.data.scaling), table.inputs))
    model, copies = ni.RandomFeatures(x.shape[1], point.num_features, point.activation, seed), int(point.copies)
    y = np.tile(table.y[train], (copies, 1))
    alphas = len(y) * np.array(run.config.tuning.ridge)

    def fit(std: float) -> RidgeCV:
        rows = ni.augmented_features(model, x[train], augmentation=ni.GaussianNoise(std), copies=copies, seed=seed)
        # With a scoring, the stored results are the leave-one-row-out predictions.
        return RidgeCV(alphas, scoring="neg_mean_squared_error", store_cv_results=True).fit(rows.flatten(0, 1), y)

    def error(outputs: np.ndarray, truth: np.ndarray) -> float:
        pair = torch.from_numpy(outputs.reshape(truth.shape)), torch.from_numpy(truth)
        return float(losses(*pair, table.classes is not None).mean())

    best = max((fit(std) for std in run.config.tuning.std if std > 0), key=lambda each: each.best_score_)
    left_out = best.cv_results_[..., np.abs(alphas - best.alpha_).argmin()]
    return error(left_out, y), error(best.predict(model.features(x[test])), table.y[test])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/tables"))
    parser.add_argument("--splits", type=int, default=20)
    options = parser.parse_args()
    lines = ["| table | method | estimated | had | minus plain ridge, paired |", "|---" * 5 + "|"]
    for name in ("digits", "breast_cancer", "diabetes"):
        arguments = [f"data={name}", f"trials={options.splits}", f"out={options.out / name}"]
        subprocess.run([sys.executable, "-m", "torch_noiseinj", *arguments], check=True)
        store = Store(options.out / name)
        run = store.load()
        rows, table = make_rows(store.results(run)), load_table(run.config.data)
        errors = {row.point.method: (row.values("estimated_error"), row.values("test_error")) for row in rows}
        stacked = np.array([stacked_ridge_cv(run, table, trial) for trial in range(options.splits)])
        errors["RidgeCV on stacked copies"] = stacked[:, 0], stacked[:, 1]
        digits = 4 if table.classes else 0
        for method, (estimated, had) in errors.items():
            own, paired = (estimate(values, rows[0].overlap) for values in (had, had - errors["none"][1]))
            cells = [name, method, f"{estimated.mean():.{digits}f}", f"{own.mean:.{digits}f} ± {own.se:.{digits}f}"]
            cells.append(f"{paired.mean:+.{digits}f} ± {paired.se:.{digits}f}" * (method != "none"))
            lines.append(f"| {' | '.join(cells)} |")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
