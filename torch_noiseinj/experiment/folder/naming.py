"""The folder of a run without ``out``. Its name does not change when a release adds a key."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

from torch_noiseinj.experiment.folder.identity import CONTENTS, Work, identity
from torch_noiseinj.experiment.folder.store import Store
from torch_noiseinj.hashing import short_hash
from torch_noiseinj.schema import flatten

RUNS = Path("runs")
# The keys that names have always been made from, in their order. Never edit these lists.
_SWEEP = (
    *("methods", "noise.std", "dropout.rate", "inverted_dropout.rate", "input_dropout.rate", "formulation"),
    *("activation", "feature_matrix", "input_dim", "samples_per_dim", "features_per_sample", "num_features"),
    *("copies", "ridge"),
)
_REST = (
    *("teacher.name", "teacher.flip_prob", "teacher.noise_std", "data.name", "data.target", "data.task"),
    *("data.delimiter", "data.decimal", "data.encoding", "data.drop", "data.categorical", "data.missing"),
    *("data.scaling", "data.test_fraction", "tuning.std", "tuning.rate", "tuning.ridge", "tuning.folds"),
    *("test_samples", "solver", "sgd.steps", "sgd.batch_size", "sgd.lr", "sgd.momentum", "sgd.average"),
    *("seed", "dtype", "equivalence", "learning_curves"),
)


def _name(work: Work) -> str:
    """A later key counts only where it has an effect, and another value than runs had without it."""
    config, keys = work.config, flatten(work.config.tree())
    panels = [f"panels.{panel}.{key}" for panel in config.grid.panels for key in (*_SWEEP, "x_axis")]
    named: dict[str, Any] = {key: keys[key] for key in (*_SWEEP, *panels, *_REST)} | {CONTENTS: work.digest}
    if named["data.missing"] == "impute":  # the default was "error"; where that matters, the digest differs
        named["data.missing"] = "error"
    unusual = flatten(config.tree(exclude_defaults=True))
    named |= {key: keys[key] for key in sorted((identity(*work).keys & unusual.keys()) - named.keys())}
    return f"{config.source.data.name}-{short_hash(named)}"


def _holds(folder: Path, work: Work) -> bool:
    with contextlib.suppress(ValueError, OSError):  # another run's trouble is not this one's
        store = Store(folder)
        stored = store.work()
        return stored is not None and identity(*stored) == identity(*work) and not store.is_outdated()
    return False


def default_folder(work: Work, runs: Path = RUNS) -> Path:
    """The folder that holds this run already, whatever the keys without an effect were then; or else a new one."""
    own = runs / _name(work)
    for folder in (own, *sorted(runs.glob(f"{work.config.source.data.name}-{'[0-9a-f]' * 8}*"))):
        if _holds(folder, work):
            return folder
    # The run that had this name may have grown into another.
    names = itertools.chain([own], (Path(f"{own}-{number}") for number in itertools.count(2)))
    return next(folder for folder in names if Store(folder).work() is None)
