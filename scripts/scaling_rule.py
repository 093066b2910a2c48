"""Noise against input dropout on real data, as the inputs go from their own scales to equal ones.

Each column is divided by its standard deviation to a power. At 0 it keeps its scale, and at 1 all have the same
variance. The scales come from the training pool alone, and the test part is the same throughout.
"""

import argparse
import contextlib
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import torch_noiseinj as ni

POWERS = (0, 0.5, 1)
HEADER = "data", "power", "plain ridge", "noise", "input dropout", "gain of dropout over noise"
# In a linear model, infinitely many copies are exact for both methods.
LINEAR: dict[str, Any] = {"features": "identity", "copies": math.inf, "baselines": False, "learning_curves": False}


def rescaled(train: Any, test: Any, power: float) -> tuple[Any, Any]:
    """Divide each column by its standard deviation to that power, and then scale all to the mean variance 1."""
    scaler = StandardScaler(with_mean=False).fit(train)
    deviations = scaler.scale_
    scaler.scale_ = deviations**power * np.sqrt(np.mean(deviations ** (2 - 2 * power)))
    return scaler.transform(train), scaler.transform(test)


def table_row(name: str, power: float, result: Any) -> str:
    """Return a comparison's three test errors, and the paired gain of dropout over noise, as a row in Markdown."""
    pairs = result.tables["pairs"].set_index(["method", "rival"])
    gain, low, high = pairs.loc[("input_dropout", "noise"), ["gain", "gain_low", "gain_high"]]
    cells = [name, f"{power:g}", *(f"{error:.3f}" for error in result.table.test_error)]
    return f"| {' | '.join(cells)} | {gain:+.3f} [{low:+.3f}, {high:+.3f}] |"


def compare_scalings(name: str, parts: list[Any], training_rows: int, **keys: Any) -> None:
    """Print a row for each power. ``parts`` are the training and the test inputs, and then their labels."""
    x, x_test, y, y_test = parts
    for power in POWERS:
        train, test = rescaled(x, x_test, power)
        data = {"scaling": "none", "max_rows": training_rows}
        with contextlib.redirect_stdout(sys.stderr):
            result = ni.compare(train, y, ["noise", "input_dropout"], test=(test, y_test), data=data, **LINEAR, **keys)
        print(table_row(name, power, result), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjectivity", type=Path, help="the CSV file with the columns sentence and label")
    frame = pd.read_csv(parser.parse_args().subjectivity)
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")

    x, y = load_breast_cancer(return_X_y=True)
    compare_scalings("breast cancer", train_test_split(x, y, test_size=0.5, random_state=0, stratify=y), 100, trials=20)

    texts, test_texts, *labels = train_test_split(frame.sentence, frame.label.to_numpy(), random_state=0)
    words = CountVectorizer(binary=True, min_df=5, dtype=np.float64).fit(texts)
    parts = [words.transform(texts), words.transform(test_texts), *labels]
    compare_scalings("subjectivity", parts, 2000, trials=5, loss="logistic")


if __name__ == "__main__":
    main()
