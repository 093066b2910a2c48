"""The benchmark's whole processes: their time and peak memory, some of them beside those of the last release."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "c91a82b"
COMMAND = ["-m", "torch_noiseinj"]
# The tables of the default run, with their targets. The shortcuts of its tuning were chosen on the first alone.
TABLES = {"wine.csv": "quality", "abalone.csv": "9", "credit.csv": "default"}
# Gaussian classes that scatter mostly along a few directions, as embeddings do. Each has 5 training samples.
EMBEDDINGS = """
import math, sys, time, numpy as np, sklearn.linear_model, threadpoolctl, torch, torch_noiseinj as ni
from torch_noiseinj.estimator import AugmentedLogisticClassifier
classes, width, job = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
rng, y = np.random.default_rng(0), np.arange(10 * classes) % classes
x = rng.normal(size=(classes, width))[y] + 2.4 * rng.normal(size=(len(y), width))
x = (x / np.arange(1, width + 1) ** 0.5) @ np.linalg.qr(rng.normal(size=(width, width)))[0]
(x, x_test), (y, y_test) = np.split(x / x.std(), 2), np.split(y, 2)
keys = {"test": (x_test, y_test), "trials": 1, "baselines": False, "learning_curves": False, "verbose": False}
linear = {"features": "identity", "loss": "logistic", "copies": math.inf}
peer = sklearn.linear_model.LogisticRegressionCV(max_iter=1000)
same_ridges = 1 / (len(y) * np.geomspace(1e-4, 1e4, 10))
plain = AugmentedLogisticClassifier(features="identity", method="none", ridge=same_ridges)
jobs = {
    "three": lambda: ni.compare(x, y, ["noise", "inverted_dropout"], **linear, **keys).best,
    "plain": lambda: plain.fit(x, y),
    "peer": lambda: peer.fit(x, y),
    "probe": lambda: ni.compare(x, y, experiment="probe", **keys).best,
    "class noise": lambda: ni.compare(x, y, ["class_noise"], experiment="probe", **keys).best,
}
if job in ("plain", "peer"):  # on more threads, scikit-learn is slower
    torch.set_num_threads(1), threadpoolctl.threadpool_limits(1)
ni.compare  # which imports it
start = time.perf_counter()
model = jobs[job]()
open("timed", "w").write(f"{time.perf_counter() - start} {np.mean(model.predict(x_test) != y_test):.3f}")
"""
# A child starts from its parent's peak memory, so this small process stands between the benchmark and the job.
_WITH_PEAK = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status)
"""


class Process(NamedTuple):
    seconds: float
    gigabytes: float  # of resident memory, at its peak
    errors: str  # the mean test error of each method, if it wrote results


def measured(arguments: list[str], code: Path = ROOT, fails: bool = False) -> Process:
    """Run Python with these arguments in an empty folder, with the package that is in the folder ``code``."""
    environment = os.environ | {"PYTHONPATH": str(code), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-S", "-c", _WITH_PEAK, sys.executable, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        elapsed = time.perf_counter() - start
        if bool(done.returncode) != fails:
            sys.exit(done.stderr)
        if Path(folder, "timed").exists():  # by the job itself, which leaves out its imports and its data
            seconds, error = Path(folder, "timed").read_text().split()
            return Process(float(seconds), int(done.stdout) / 1e9, error)
        tables = [pd.read_csv(path) for path in Path(folder).glob("runs/*/results.csv")]
    errors = [
        f"{name} {error:.4g}" for rows in tables for name, error in rows.groupby("method").test_error.mean().items()
    ]
    return Process(elapsed, int(done.stdout) / 1e9, ", ".join(errors))


@contextlib.contextmanager
def _release() -> Iterator[Path]:
    """Give a folder with the code of the last release, already compiled."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        yield Path(folder)


def _table(path: Path, rows: int, columns: int, classes: int = 0) -> list[str]:
    """Write a table of Gaussian inputs, with values or that many ``classes`` as its target. Return its keys."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(x := rng.standard_normal((rows, columns))).add_prefix("x")
    scores = x @ rng.standard_normal((columns, max(classes, 1))) / np.sqrt(columns)
    scores += rng.standard_normal(scores.shape) / 2
    frame["y"] = [f"class {label}" for label in scores.argmax(1)] if classes else scores[:, 0] + np.sin(2 * x[:, 0])
    frame.to_parquet(path)
    return ["data=table", f"data.path={path}", "data.target=y"]


def _jobs(tables: Path | None) -> dict[str, list[str]]:
    """Return the keys of each ordinary job, by its name."""
    if tables is None:
        print(f"For the rows of {', '.join(TABLES)}, name their folder with --tables.\n")
        return {"the default run": []}
    of_tables = {
        f"`{name}`": ["data=table", f"data.path={(tables / name).resolve()}", f"data.target={target}"]
        for name, target in TABLES.items()
    }
    return {"the default run": [], **of_tables}


def runs(device: str, tables: Path | None) -> None:
    """Print the time, the peak memory and the test errors of ordinary jobs, beside those of the last release.

    The release has no probe, so that is set beside our default run.
    """
    print("| job | ours | peak memory | other | speed-up | our errors | the other's |\n" + "|---" * 7 + "|")

    def print_line(name: str, ours: Process, other: Process) -> None:
        print(
            f"| {name} | {ours.seconds:.1f} s | {ours.gigabytes:.2f} GB | {other.seconds:.1f} s "
            f"| {other.seconds / ours.seconds:.1f}× | {ours.errors} | {other.errors} |",
            flush=True,
        )

    done = []
    with tempfile.TemporaryDirectory() as folder, _release() as released:
        for name, keys in _jobs(tables).items():
            done.append(ours := measured(arguments := [*COMMAND, *keys, f"device={device}"]))
            print_line(name, ours, measured(arguments, released))
        rng, y = np.random.default_rng(0), np.arange(200) % 10
        x = (rng.normal(size=(10, 384))[y] + 4 * rng.normal(size=(200, 384))) / np.arange(1, 385) ** 0.5
        np.savez(path := Path(folder, "embeddings.npz"), x=x @ np.linalg.qr(rng.normal(size=(384, 384)))[0], y=y)
        probe_run = measured([*COMMAND, "experiment=probe", f"data.path={path}", f"device={device}"])
        print_line("`experiment=probe`, beside our default run", probe_run, done[0]._replace(errors=""))


def probe(device: str) -> None:
    """Print the times of logistic probes on the CPU, with 5 samples of each class, beside the release and a peer."""

    def job(name: str, classes: int = 77, width: int = 384, code: Path = ROOT) -> Process:
        return measured(["-c", EMBEDDINGS, str(classes), str(width), name], code)

    print("| job | ours | peak memory | other | speed-up | our error | the other's |\n" + "|---" * 7 + "|")
    with _release() as released:
        pairs = {
            "three methods, against the release": (job("three"), job("three", code=released)),
            "the plain probe, against LogisticRegressionCV": (job("plain"), job("peer")),
        }
    for name, (ours, other) in pairs.items():
        print(
            f"| {name} | {ours.seconds:.1f} s | {ours.gigabytes:.2f} GB | {other.seconds:.1f} s "
            f"| {other.seconds / ours.seconds:.1f}× | {ours.errors} | {other.errors} |"
        )
    for name, classes, width in (("probe", 77, 384), ("class noise", 1000, 768)):
        ours = job(name, classes, width)
        print(f"| {name}, {classes} classes | {ours.seconds:.0f} s | {ours.gigabytes:.2f} GB | | | {ours.errors} | |")


def _print_growth(what: str, usual: Process, tenfold: Process) -> None:
    print(
        f"| {what} | {usual.seconds:.0f} s | {usual.gigabytes:.2f} GB | {tenfold.seconds / usual.seconds:.1f}× "
        f"| {tenfold.gigabytes / usual.gigabytes:.2f}× |",
        flush=True,
    )


_GROWTH_HEADER = "| ten times | time before | memory before | time | memory |\n" + "|---" * 5 + "|"


def growth(device: str) -> None:
    """Print how one trial on a table of 30 inputs grows with ten times the samples, and ten times the classes."""
    cases = {
        "5,000 samples": [(5000, 0), (50_000, 0)],
        "10 classes": [(4000, 10), (4000, 100)],
    }
    print(_GROWTH_HEADER)
    with tempfile.TemporaryDirectory() as folder:
        for name, sizes in cases.items():
            tables = (_table(Path(folder, "table.parquet"), rows, 30, classes) for rows, classes in sizes)
            _print_growth(name, *(measured([*COMMAND, *keys, "trials=1", f"device={device}"]) for keys in tables))


def _write_images(folder: Path, numbers: range) -> None:
    """Write colour images of 224 by 224 pixels, each of 8 by 8 random patches. One class is redder than the other."""
    for number in numbers:
        patches = np.random.default_rng(number).integers(0, 235, (8, 8, 3), np.uint8)
        patches[..., 0] += 20 * (number % 2)
        (path := folder / f"class_{number % 2}" / f"{number}.jpg").parent.mkdir(exist_ok=True)
        Image.fromarray(patches).resize((224, 224), Image.Resampling.NEAREST).save(path)


def images(device: str) -> None:
    """Print the time and memory of a trial with flips on 1.5 GB of pixels, and how both grow with ten times as many."""
    network = ["features=network", "network._target_=scripts.small_network.for_photos"]
    keys = [*network, "methods=[none,flip]", "flip.probability=0.5", "copies=2", "trials=1", f"device={device}"]
    with tempfile.TemporaryDirectory() as folder:
        command, jobs = [*COMMAND, "data=images", f"data.path={folder}", *keys], []
        for numbers in (range(10_000), range(10_000, 100_000)):
            _write_images(Path(folder), numbers)
            jobs.append(measured(command))
    print(_GROWTH_HEADER)
    _print_growth("10,000 images", *jobs)


def start(device: str) -> None:
    """Print the times of the help and of two refusals, against that of importing torch."""
    refused = ["trails=3", "activation=rleu"]
    cases = {"import torch": ["-c", "import torch"]} | {name: [*COMMAND, name] for name in ["--help", *refused]}
    rounds = [[measured(each, fails=name in refused).seconds for name, each in cases.items()] for _ in range(5)]
    times = np.min(rounds, 0)
    print("| command | time | over `import torch` |\n" + "|---" * 3 + "|")
    for name, seconds in zip(cases, times, strict=True):
        print(f"| `{name}` | {seconds:.2f} s | {seconds / times[0]:.2f} |")


def figure(device: str) -> None:
    """Print the time of the paper's figure 1."""
    print(f"figure 1, whole process: {measured([*COMMAND, 'experiment=fig1', f'device={device}']).seconds:.0f} s")
