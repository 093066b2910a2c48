"""Running the command in this process or in another, and reading what it wrote."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from torch_noiseinj import cli
from torch_noiseinj._util.trees import merged
from torch_noiseinj.config.files import default_keys
from torch_noiseinj.store.configuration import parse_config
from torch_noiseinj.store.folder import Store

TINY = ["input_dim=20", "features_per_sample=[0.5,1,2]", "copies=3", "trials=3", "test_samples=200", "device=cpu"]
COMMAND = [sys.executable, "-m", "torch_noiseinj"]


def noiseinj(*arguments):
    with mock.patch.object(sys, "argv", ["noiseinj", *map(str, arguments)]), mock.patch.dict("os.environ"):
        cli.main()


def in_subprocess(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def run(*arguments, out="out"):
    noiseinj(*arguments, f"out={out}")
    return table(Path(out) / "results.csv")


def table(path):
    return pd.read_csv(path)


def stored(folder="out"):
    store = Store(Path(folder))
    return store.results(store.load())


def source_of(folder="out"):
    config = stored(folder).run.config
    return config.source_kind(config.source)


def dataset(kind="table", **data):
    """The data set that those keys of the group ``data`` give."""
    config = parse_config(merged(default_keys(kind), {"data": data}))
    return config.source_kind.load(config.source)


def events(folder):
    """{run: {tag: [(step, value), ...]}} as TensorBoard's own reader sees them."""
    found = {}
    for path in {file.parent for file in Path(folder).rglob("*tfevents*")}:
        reader = EventAccumulator(str(path), {"scalars": 0}).Reload()
        scalars = {tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
        found[path.relative_to(folder).as_posix()] = scalars
    return found


def hparams(folder):
    """The settings of each line in the HParams tab."""
    found = []
    for path in Path(folder).glob("hparams/*"):
        content = EventAccumulator(str(path)).Reload().PluginTagToContent("hparams")["_hparams_/session_start_info"]
        settings = HParamsPluginData.FromString(content).session_start_info.hparams
        found.append({key: getattr(value, value.WhichOneof("kind")) for key, value in settings.items()})
    return found
