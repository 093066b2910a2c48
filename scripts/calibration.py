"""How often a run misleads on labels that are coin flips, as the rows of a Markdown table.

On such labels every model has the true error 0.5, and every method the true gain 0. The baselines are switched off, so
a false recommendation is not withheld for being no better than a constant. Default runs can only recommend less often.
"""

import argparse
import contextlib
import functools
import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
import torch
from tqdm import tqdm

import torch_noiseinj as ni

SAMPLES, INPUTS = 120, 20
KINDS = {
    "distinct": f"{SAMPLES} distinct rows",
    "repeated": f"{SAMPLES} samples, each 1 to 4 times",
    "drawn": f"{SAMPLES} rows drawn from 5,000 in each trial",
}
HEADER = (
    "data",
    "trials",
    "recommends a method",
    "error ± 1.96 standard errors covers 0.5",
    "gain's interval covers 0",
    "mean test error",
    "mean estimate",
)


class Outcome(NamedTuple):
    """Of one run. All but the first are means over its methods."""

    recommends_a_method: bool
    covers_error: float
    covers_gain: float
    test_error: float
    estimate: float


def coin_flips(kind: str, seed: int) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """The inputs, the labels, and the ``data`` keys of their run."""
    rng, samples = np.random.default_rng([list(KINDS).index(kind), seed]), 5000 if kind == "drawn" else SAMPLES
    x, y = rng.standard_normal((samples, INPUTS)), rng.integers(2, size=samples)
    rows = np.repeat(np.arange(samples), rng.integers(1, 5, samples) if kind == "repeated" else 1)
    return x[rows], y[rows], {"max_rows": SAMPLES} if kind == "drawn" else {}


def outcome(kind: str, trials: int, seed: int) -> Outcome:
    x, y, data = coin_flips(kind, seed)
    keys: dict[str, Any] = {
        "num_features": 60,
        "copies": 8,
        "learning_curves": False,
        "baselines": False,
        "device": "cpu",
    }
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = ni.compare(x, y, ["noise", "dropout"], data=data, trials=trials, seed=seed, **keys)
    table, gains = result.table, result.tables["verdict"].query("method != 'tuned plain ridge'")
    reach = 1.96 * table.test_error_se
    return Outcome(
        bool(gains.recommended.any()),
        ((table.test_error - 0.5).abs() <= reach).mean(),
        ((gains.gain_low <= 0) & (gains.gain_high >= 0)).mean(),
        table.test_error.mean(),
        table.test_error_estimated.mean(),
    )


def _use_one_thread() -> None:
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100, help="data sets for each row of the table")
    parser.add_argument("--trials", type=int, nargs="+", default=[10, 50])
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), _use_one_thread) as pool:
        for kind in options.kinds:
            for trials in options.trials:
                runs = pool.map(functools.partial(outcome, kind, trials), range(options.sets))
                mean = Outcome(*np.mean(list(tqdm(runs, total=options.sets, leave=False, disable=None)), 0))
                cells = [
                    KINDS[kind],
                    str(trials),
                    *(f"{share:.1%}" for share in mean[:3]),
                    *(f"{each:.3f}" for each in mean[3:]),
                ]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
