"""How often the recommendation is wrong in either direction, on problems whose truth is known, as Markdown tables.

Each data set of a problem is a fresh draw, with thousands of further samples on which the saved model's true error is
measured. The script uses only the documented interface, so with ``PYTHONPATH`` it can measure another release.
"""

import argparse
import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import threadpoolctl
import torch
from sklearn import datasets
from sklearn.preprocessing import scale

import torch_noiseinj as ni

FURTHER = 10_000  # samples of a simulated problem, on which the true error is measured
Samples = tuple[np.ndarray, np.ndarray]  # the inputs and the targets; the first rows are the data set


class Problem(NamedTuple):
    draw: Callable[[np.random.Generator], Samples]
    rows: int
    keys: dict[str, Any]  # of its run
    sets: int = 20


def teacher(
    rng: np.random.Generator, inputs: int, flips: float = 0, threshold: float = 0, spread: float = 1
) -> Samples:
    """Gaussian inputs whose class depends on one direction. Their variances differ by the factor ``spread``."""
    z, direction = rng.standard_normal((FURTHER, inputs)), rng.standard_normal(inputs)
    y = (z @ direction / np.linalg.norm(direction) > threshold) ^ (rng.random(FURTHER) < flips)
    variances = np.geomspace(1, spread, inputs)
    return z * np.sqrt(variances / variances.mean()), y


def linear(rng: np.random.Generator) -> Samples:
    x = rng.standard_normal((FURTHER, 40))
    return x, x @ rng.standard_normal(40) / 40**0.5 + rng.standard_normal(FURTHER)


def coin_flips(rng: np.random.Generator, share: float = 0.5, repeats: bool = False) -> Samples:
    x, y = rng.standard_normal((FURTHER, 20)), rng.random(FURTHER) < share
    rows = np.repeat(np.arange(FURTHER), rng.integers(1, 5, FURTHER) if repeats else 1)
    return x[rows], y[rows]


def bundled(rng: np.random.Generator, name: str, evenly: bool = False) -> Samples:
    """A table of scikit-learn's, shuffled. With ``evenly``, its first rows take turns in the classes."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = rng.permutation(len(y))
    if evenly:
        order = order[np.argsort(pd.Series(y[order]).groupby(y[order]).cumcount().to_numpy(), kind="stable")]
    return x[order], y[order]


def standardised_digits(rng: np.random.Generator) -> Samples:
    x, y = bundled(rng, "digits")
    return scale(x), y


of = functools.partial
SMALL = {"num_features": 60, "copies": 8}
UNSCALED = {"data": {"scaling": "none"}}
SIGN = {"activation": "sign", "bias_std": 0, "copies": 60}
LINEAR = {"features": "identity", "methods": ["noise", "input_dropout"]}
PROBLEMS = {
    "coin flips": Problem(coin_flips, 120, SMALL, 200),
    "coin flips, 20% heads": Problem(of(coin_flips, share=0.2), 120, SMALL, 100),
    "coin flips, each row 1 to 4 times": Problem(of(coin_flips, repeats=True), 300, SMALL, 100),
    "coin flips, 5 folds": Problem(coin_flips, 120, SMALL | {"tuning": {"folds": 5}}, 100),
    "linear values, linear model": Problem(linear, 200, LINEAR, 100),
    "linear classes, linear model": Problem(of(teacher, inputs=40, flips=0.1), 200, LINEAR, 100),
    "equal variances, 600 sign features": Problem(
        of(teacher, inputs=300), 600, SIGN | {"num_features": 600, "methods": ["noise"]}, 100
    ),
    "equal variances, 200 sign features": Problem(of(teacher, inputs=100), 200, SIGN | {"num_features": 200}),
    "unequal variances": Problem(
        of(teacher, inputs=200, flips=0.1, spread=100),
        200,
        UNSCALED | {"activation": "tanh", "num_features": 400, "copies": 60, "methods": ["noise", "input_dropout"]},
    ),
    "classes of 16% and 84%": Problem(of(teacher, inputs=30, threshold=1), 200, {"num_features": 200}),
    "digits, test noise 1": Problem(standardised_digits, 600, UNSCALED | {"test_std": 1}, 10),
    "digits, 5 of each class": Problem(of(bundled, name="digits", evenly=True), 50, {"num_features": 200}, 40),
    "digits, 300 rows": Problem(of(bundled, name="digits"), 300, {"num_features": 200}),
    "breast cancer, 40 rows": Problem(of(bundled, name="breast_cancer"), 40, {"num_features": 200}, 40),
    "breast cancer, 200 rows": Problem(of(bundled, name="breast_cancer"), 200, {"num_features": 200}),
    "diabetes, 150 rows": Problem(of(bundled, name="diabetes"), 150, {"num_features": 200}),
}


def outcome(name: str, trials: int, seed: int) -> dict[str, float]:
    """Run one data set of a problem, and measure the saved model and plain ridge on the further samples."""
    problem, rng = PROBLEMS[name], np.random.default_rng([list(PROBLEMS).index(name), seed])
    x, y = problem.draw(rng)
    new_x, new_y = x[problem.rows :], y[problem.rows :]
    new_x = new_x + problem.keys.get("test_std", 0) * rng.standard_normal(new_x.shape)
    keys: dict[str, Any] = {"methods": ["noise", "dropout"], "learning_curves": False, "baselines": False}
    keys |= problem.keys | {"seed": seed, "verbose": False, "data": problem.keys.get("data", {}) | {"split": "random"}}
    run = functools.partial(ni.compare, x[: problem.rows], y[: problem.rows])

    def true_error(result: ni.Result) -> float:
        predicted = result.best.predict(new_x)
        return np.mean((predicted - new_y) ** 2 if predicted.dtype.kind == "f" else predicted != new_y)

    result = run(**keys, trials=trials)
    advice, error = result.recommendation or {}, true_error(result)
    has_method = advice["method"] != "none"
    keys["methods"] = ["none"]
    plain_error = true_error(run(**keys, trials=trials)) if has_method else error
    is_clear = advice.get("evidence", "clear" if has_method else "none") == "clear"
    return {
        "any method": has_method,
        "clear": is_clear,
        "clear, but worse": is_clear and error > plain_error,
        "true error": error,
        "of plain ridge": plain_error,
        "expected": advice["score"],
        "expected ± 1.96 se covers": abs(advice["score"] - error) <= 1.96 * advice.get("score_se", 0),
    }


def _use_one_thread() -> None:
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run only the problems with one of these in their name")
    parser.add_argument("--sets", type=int, help="data sets for each problem, in place of its own number")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    names = [name for name in PROBLEMS if any(word in name for word in options.words)]
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), _use_one_thread) as pool:
        for name in names:
            seeds = range(options.sets or PROBLEMS[name].sets)
            means = pd.DataFrame(pool.map(functools.partial(outcome, name, options.trials), seeds)).mean()
            if name == names[0]:
                print(f"| problem | data sets | {' | '.join(means.index)} |\n{'|---' * (2 + len(means))}|")
            errors = "true error", "of plain ridge", "expected"
            cells = [f"{mean:.4g}" if column in errors else f"{mean:.0%}" for column, mean in means.items()]
            print(f"| {name} | {len(seeds)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
