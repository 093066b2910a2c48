"""How often the 95% intervals on one table cover the truth, for several ways to split it, as a Markdown table.

Each data set is a fresh draw from a known distribution. Its trials split it at random, fit two linear ridge models, and
are averaged as a run averages them. The truth is the mean score of such fits over all data sets. The fits are small
enough to simulate thousands of runs in minutes, which whole runs are not.
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy import stats

from torch_noiseinj.analysis.estimates import Sharing, estimate, paired_difference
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
    Splitting(0.92),
    Splitting(0.25, 60),
)
HEADER = "target", "test fraction", "training rows", "an error", "a gain"


def without_each(losses: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return the mean of each line of ``losses`` without each block. ``blocks`` has the block of each column."""
    is_kept = blocks[:, None] != np.arange(BLOCKS)
    return losses @ is_kept / is_kept.sum(0)


def trial_scores(x: np.ndarray, y: np.ndarray, task: str, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Return the first model's error and the second one's gain, each in the layout in which a trial stores it.

    Each is followed by its values without each of the trial's own blocks, and without each that all trials share.
    """
    covariance, cross = x[train].T @ x[train] / len(train), x[train].T @ y[train] / len(train)
    outputs = np.array([x[test] @ np.linalg.solve(covariance + ridge * np.eye(INPUTS), cross) for ridge in RIDGES])
    losses = (np.sign(outputs) != y[test]).astype(float) if task == "classes" else (outputs - y[test]) ** 2
    losses = np.array([losses[0], losses[0] - losses[1]])
    own, shared = without_each(losses, np.arange(len(test)) % BLOCKS), without_each(losses, test % BLOCKS)
    return np.column_stack([losses.mean(1), own, shared])


def simulate(task: str, splitting: Splitting, sets: int, trials: int) -> np.ndarray:
    """Return the means, their standard errors and their degrees of freedom, each as (data sets, error or gain)."""
    rng = np.random.default_rng([TASKS.index(task), SPLITTINGS.index(splitting)])
    test_rows = round(splitting.test_fraction * ROWS)
    training_rows = splitting.train_samples or ROWS - test_rows
    sharing = Sharing(test_rows / training_rows, test_rows / ROWS, training_rows / ROWS)
    results = []
    for _ in range(sets):
        x = rng.standard_normal((ROWS, INPUTS)) * np.geomspace(0.3, 3, INPUTS)
        noise = 2 * rng.standard_t(5, ROWS) if task == "heavy tails" else 0.7 * rng.standard_normal(ROWS)
        y = x.sum(1) / INPUTS**0.5 + noise
        y = np.sign(y) if task == "classes" else y
        orders = (rng.permutation(ROWS) for _ in range(trials))
        scores = [trial_scores(x, y, task, order[:training_rows], order[-test_rows:]) for order in orders]
        errors, gains = np.stack(scores, 1)
        results.append([(*estimate(errors, sharing), trials - 1), paired_difference(gains, sharing)])
    return np.moveaxis(np.array(results), 2, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=1000, help="data sets for each row of the table")
    parser.add_argument("--trials", type=int, default=10)
    options = parser.parse_args()
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    for task in TASKS:
        for splitting in SPLITTINGS:
            means, errors, degrees = simulate(task, splitting, options.sets, options.trials)
            covers = (np.abs(means - means.mean(0)) <= stats.t.ppf(0.975, degrees) * errors).mean(0)
            ratios = np.sqrt(np.mean(errors**2, 0) / means.var(0))  # of the reported standard error to the true one
            rows = splitting.train_samples or round((1 - splitting.test_fraction) * ROWS)
            cells = [f"{share:.1%} ({ratio:.1f})" for share, ratio in zip(covers, ratios, strict=True)]
            print(f"| {task} | {splitting.test_fraction:g} | {rows:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
