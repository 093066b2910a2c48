"""How often the 95% intervals on one table cover the truth, for several ways to split it, as a Markdown table.

Each data set is a fresh draw from a known distribution. Its trials split it at random, fit two linear ridge models, and
are averaged as a run averages them. The truth is the mean score of such fits over all data sets. The fits are small
enough to simulate thousands of runs in minutes, which whole runs are not.
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy import stats

from torch_noiseinj.analysis.estimates import Sharing, estimate
from torch_noiseinj.samples.partitions import BLOCKS

ROWS, INPUTS = 2000, 20
RIDGES = 0.02, 0.5  # of the two models whose paired gain is measured
TASKS = "classes", "values", "heavy tails"


class Splitting(NamedTuple):
    """The keys that say how a run splits its table."""

    test_fraction: float
    train_samples: int | None = None


SPLITTINGS = (
    Splitting(0.25),
    Splitting(0.5),
    Splitting(0.92),
    Splitting(0.98),
    Splitting(0.25, 60),
    Splitting(0.25, 450),
)
HEADER = "target", "test fraction", "training rows", "of", "covers", "standard error / true one", "the same, uncapped"


def trial_scores(x: np.ndarray, y: np.ndarray, task: str, training_rows: int, test_rows: int) -> np.ndarray:
    """Fit on the first rows and test on the last. Return the first model's error and the second one's gain.

    Each is followed by its values without each block of the test rows.
    """
    train, test = slice(training_rows), slice(-test_rows, None)
    covariance, cross = x[train].T @ x[train] / training_rows, x[train].T @ y[train] / training_rows
    outputs = np.array([x[test] @ np.linalg.solve(covariance + ridge * np.eye(INPUTS), cross) for ridge in RIDGES])
    losses = (np.sign(outputs) != y[test]).astype(float) if task == "classes" else (outputs - y[test]) ** 2
    block_means = np.array([losses[0], losses[0] - losses[1]]).reshape(2, BLOCKS, -1).mean(2)
    means = block_means.mean(1, keepdims=True)
    return np.hstack([means, (BLOCKS * means - block_means) / (BLOCKS - 1)])


def simulate(task: str, splitting: Splitting, sets: int, trials: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return for each data set the mean error and gain, their standard errors, and those without the cap."""
    rng = np.random.default_rng([TASKS.index(task), SPLITTINGS.index(splitting)])
    test_rows = round(splitting.test_fraction * ROWS)
    training_rows = splitting.train_samples or ROWS - test_rows
    sharing = Sharing(test_rows / training_rows, test_rows / ROWS, training_rows / ROWS)
    without_cap = Sharing(sharing.test_train_ratio)
    results = []
    for _ in range(sets):
        x = rng.standard_normal((ROWS, INPUTS)) * np.geomspace(0.3, 3, INPUTS)
        noise = 2 * rng.standard_t(5, ROWS) if task == "heavy tails" else 0.7 * rng.standard_normal(ROWS)
        y = x.sum(1) / INPUTS**0.5 + noise
        y = np.sign(y) if task == "classes" else y
        orders = (rng.permutation(ROWS) for _ in range(trials))
        scores = np.stack([trial_scores(x[order], y[order], task, training_rows, test_rows) for order in orders], 1)
        results.append([(*estimate(values, sharing), estimate(values, without_cap).se) for values in scores])
    means, errors, uncapped = np.moveaxis(np.array(results), 2, 0)
    return means, errors, uncapped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=400, help="data sets for each row of the table")
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    for task in TASKS:
        for splitting in SPLITTINGS:
            means, errors, uncapped = simulate(task, splitting, options.sets, options.trials)
            covers = (np.abs(means - means.mean(0)) <= stats.t.ppf(0.975, options.trials - 1) * errors).mean(0)
            rows = splitting.train_samples or round((1 - splitting.test_fraction) * ROWS)
            for index, name in enumerate(("error", "gain")):
                ratios = (
                    f"{np.sqrt(np.mean(se[:, index] ** 2) / means[:, index].var()):.1f}" for se in (errors, uncapped)
                )
                cells = task, f"{splitting.test_fraction:g}", f"{rows:,}", name, f"{covers[index]:.1%}", *ratios
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
