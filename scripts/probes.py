"""The package's probe beside three of scikit-learn's, on embeddings with few labels, as Markdown tables.

Every probe gets the same draws of the training samples, and is scored on the same test part.
"""

import argparse
import functools
import gzip
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeClassifierCV

import torch_noiseinj as ni

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROWS = 2000  # of the pool to draw from, and of the test part, where a data set is not used whole
Parts = tuple[Any, np.ndarray, Any, np.ndarray]  # the inputs and the labels of the pool, and of the test part


def banking77(options: argparse.Namespace) -> Parts:
    train, test = (pd.read_csv(options.texts / f"banking77_{part}.csv") for part in ("train", "test"))
    return train.text.tolist(), train.category.to_numpy(str), test.text.tolist(), test.category.to_numpy(str)


def subjectivity(options: argparse.Namespace) -> Parts:
    rows = pd.read_csv(options.texts / "subjectivity.csv").sample(2 * ROWS, random_state=0)
    texts, labels = rows.sentence.tolist(), rows.label.to_numpy(str)
    return texts[:ROWS], labels[:ROWS], texts[ROWS:], labels[ROWS:]


def fashion(options: argparse.Namespace) -> Parts:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((options.fashion / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    images = [read(f"{part}-images-idx3", 16).reshape(-1, 1, 28, 28)[:ROWS] / 255 for part in ("train", "t10k")]
    labels = [read(f"{part}-labels-idx1", 8)[:ROWS] for part in ("train", "t10k")]
    return images[0], labels[0], images[1], labels[1]


class Pair(NamedTuple):
    read: Callable[[argparse.Namespace], Parts]
    encoder: str
    draws: int  # of the training samples. With fewer classes, the errors vary more between them
    image_size: int | None = None


PAIRS = {
    "Banking77, MiniLM": Pair(banking77, MINILM, 6),
    "Fashion-MNIST, DINOv2": Pair(fashion, "facebook/dinov2-small", 24, 56),
    "Fashion-MNIST, ResNet-50": Pair(fashion, "microsoft/resnet-50", 12, 64),
    "subjectivity, MiniLM": Pair(subjectivity, MINILM, 24),
}


def embedded(name: str, options: argparse.Namespace) -> Parts:
    """Return the pair's samples as embeddings, which are computed once and kept in the folder ``--out``."""
    pair, path = PAIRS[name], options.out / f"{name}.npz"
    if not path.exists():
        x, y, x_test, y_test = pair.read(options)
        model = ni.FrozenFeatures.pretrained(pair.encoder, image_size=pair.image_size)
        options.out.mkdir(parents=True, exist_ok=True)
        np.savez(path, model.features(x).numpy(), y, model.features(x_test).numpy(), y_test)
    x, y, x_test, y_test = np.load(path).values()
    return x, y, x_test, y_test


def first_of_each_class(order: np.ndarray, y: np.ndarray, shots: int) -> np.ndarray:
    return order[pd.Series(y[order]).groupby(y[order]).cumcount() < shots]


def our_errors(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray, seed: int) -> dict[str, float]:
    """Return the test errors of the plain probe, of class noise, and of the model that the run saves."""
    keys: dict[str, Any] = {"experiment": "probe", "trials": 1, "baselines": False, "verbose": False, "seed": seed}
    result = ni.compare(x, y, test=(x_test, y_test), **keys)
    errors = result.table.set_index("method").test_error
    saved = np.mean(result.best.predict(x_test) != y_test)
    return {"plain": errors["none"], "class noise": errors["class_noise"], "saved": saved}


def peers_errors(x: np.ndarray, y: np.ndarray, x_test: np.ndarray, y_test: np.ndarray) -> dict[str, float]:
    """The peers get centred features of mean variance 1, which their lists of penalties suit."""
    centre, spread = x.mean(0), np.sqrt(x.var(0).mean())
    peers = {
        "ridge": RidgeClassifierCV(len(y) * np.geomspace(1e-4, 100, 13)),
        "logistic": LogisticRegressionCV(max_iter=1000),
        "discriminant": LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
    }
    fitted = {name: peer.fit((x - centre) / spread, y) for name, peer in peers.items()}
    return {name: 1 - peer.score((x_test - centre) / spread, y_test) for name, peer in fitted.items()}


def with_interval(gains: pd.Series) -> str:
    return f"{gains.mean():+.3f} ± {stats.t.ppf(0.975, len(gains) - 1) * gains.sem():.3f}"


def compare_probes(name: str, options: argparse.Namespace) -> None:
    x, y, x_test, y_test = embedded(name, options)
    for shots in options.shots:
        lines = []
        for seed in range(options.draws or PAIRS[name].draws):
            rows = first_of_each_class(np.random.default_rng(seed).permutation(len(y)), y, shots)
            parts = x[rows], y[rows], x_test, y_test
            lines.append(peers_errors(*parts) | our_errors(*parts, seed))
        errors = pd.DataFrame(lines)
        best_peer = errors[errors.iloc[:, :3].mean().idxmin()]
        gains = with_interval(best_peer - errors.saved), with_interval(errors.plain - errors["class noise"])
        print(f"| {name} | {shots} | {' | '.join([*errors.mean().map('{:.3f}'.format), *gains])} |", flush=True)


def mteb(options: argparse.Namespace) -> None:
    """MTEB draws 8 samples of each class, ten times, by reshuffling one order with the same seed."""
    x, y, x_test, y_test = embedded("Banking77, MiniLM", options)
    order, lines = np.arange(len(y)), []
    for seed in range(10):
        np.random.RandomState(42).shuffle(order)
        rows = first_of_each_class(order, y, 8)
        theirs = 1 - LogisticRegression(max_iter=100).fit(x[rows], y[rows]).score(x_test, y_test)
        lines.append({"MTEB's classifier": theirs} | our_errors(x[rows], y[rows], x_test, y_test, seed))
    accuracies = 1 - pd.DataFrame(lines)
    print(accuracies.mean().map("{:.2%}".format).to_string())
    print("gain of the saved model:", with_interval(accuracies.saved - accuracies["MTEB's classifier"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="the folder of banking77_train.csv, _test.csv and subjectivity.csv")
    parser.add_argument("fashion", type=Path, help="the folder of Fashion-MNIST's four gzipped IDX files")
    parser.add_argument("--only", nargs="+", default=[""], help="the pairs with one of these in their name, or MTEB")
    parser.add_argument("--shots", type=int, nargs="+", default=[5, 16, 50])
    parser.add_argument("--draws", type=int, help="of the training samples, in place of each pair's own number")
    parser.add_argument("--out", type=Path, default=Path("runs/embeddings"))
    options = parser.parse_args()
    for category in (ConvergenceWarning, FutureWarning):  # of the peers
        warnings.simplefilter("ignore", category)
    header = "data and encoder | labels per class | ridge | logistic | discriminant | plain | class noise | saved"
    print(f"| {header} | gain over the best peer | gain of class noise |\n{'|---' * 10}|")
    jobs = {name: functools.partial(compare_probes, name) for name in PAIRS} | {"MTEB": mteb}
    with torch.no_grad():
        for name, job in jobs.items():
            if any(word in name for word in options.only):
                job(options)


if __name__ == "__main__":
    main()
