"""The whole comparison in one call, on samples and code that are in memory."""

import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj._util.devices import full_precision
from torch_noiseinj._util.printing import forgiving_output, warn
from torch_noiseinj._util.schema import flatten, merged
from torch_noiseinj._util.tensors import is_sparse
from torch_noiseinj.analysis.recommendation import best_point
from torch_noiseinj.augment.family import family_of
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.config.files import default_keys
from torch_noiseinj.config.user_code import SWEEP, TUNE
from torch_noiseinj.data.arrays import are_pillow_images
from torch_noiseinj.data.given import Arrays, Images, Table
from torch_noiseinj.data.loading import Frames, load_arrays, load_table
from torch_noiseinj.data.sample_files import Labelled, Samples
from torch_noiseinj.data.source import Source
from torch_noiseinj.data.torch_datasets import items_of
from torch_noiseinj.features.network import Network
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.probe import FrozenFeatures
from torch_noiseinj.report.render import render
from torch_noiseinj.run.best_model import fit_model
from torch_noiseinj.run.experiment import Experiment, finish, measure, prepare
from torch_noiseinj.run.result import Result
from torch_noiseinj.run.user_code import Objects
from torch_noiseinj.samples.batches import are_byte_images, are_texts, is_image
from torch_noiseinj.store.configuration import parse_config
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.identity import keys_without_effect
from torch_noiseinj.store.records import Results

Keys = dict[str, Any]
MakeSource = Callable[[SourceOptions], Source]

_TEXT = "text"  # the column that a list of texts becomes, for bags of words
_GROUP = "(group)"  # the column that ``groups`` becomes in a data frame
_FOR_SPARSE_INPUTS = {"methods": ["none", "input_dropout"]}


def _plain(value: Any) -> Any:
    """The value as the command line would give it."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(each) for each in value]
    return str(value) if isinstance(value, Path | torch.device) else value


def _on_cpu(values: Any) -> Any:
    """A tensor, or a list of them, as one tensor on the CPU. Each trial moves its own split to the device."""
    if isinstance(values, list | tuple) and values and all(map(torch.is_tensor, values)):
        values = torch.stack(values)
    return values.detach().cpu() if torch.is_tensor(values) else values


def _parts(x: Any, y: Any, test: Any, groups: Any) -> tuple[Labelled, Labelled | None]:
    """The training samples and any test samples, from the arguments of ``compare``."""
    numbering = None
    if isinstance(x, Dataset | DataLoader):
        if y is not None:
            raise ValueError("a Dataset must give pairs of an input and its target, and then takes no y")
        x, y, numbering = items_of(x)
    if y is None:
        raise ValueError("compare needs the targets y, or a Dataset that has them")
    if isinstance(test, Dataset | DataLoader):
        test = items_of(test, numbering)[:2]
    elif isinstance(test, pd.DataFrame) and isinstance(y, str):
        test = test, y
    elif test is not None and not (isinstance(test, list | tuple) and len(test) == 2):
        raise ValueError("test must be a pair (x_test, y_test), or a Dataset")
    return Labelled(*map(_on_cpu, (x, y, groups))), test and Labelled(*map(_on_cpu, test))


def _frame(part: Labelled, target: str) -> pd.DataFrame:
    """The inputs with the target and any groups among their columns. ``y`` and ``groups`` may name columns."""
    frame = pd.DataFrame({_TEXT: list(part.x)}) if are_texts(part.x) else pd.DataFrame(part.x)
    if not isinstance(part.y, str):
        if target in frame:
            raise ValueError(f"the data frame has the column {target!r} already; give its name as y, or drop it")
        if np.shape(part.y) not in ((len(frame),), (len(frame), 1)):
            raise ValueError(f"y must be a column's name, or one target for each of the {len(frame)} rows")
        frame = frame.assign(**{target: np.ravel(np.asarray(part.y))})
    elif part.y != target:
        frame = frame.rename(columns={part.y: target})
    if part.groups is None or isinstance(part.groups, str):
        return frame
    return frame.assign(**{_GROUP: np.asarray(part.groups)})


def _table_source(train: Labelled, test: Labelled | None, data: Keys) -> tuple[Keys, MakeSource]:
    target = train.y if isinstance(train.y, str) else str(getattr(train.y, "name", None) or "target")
    group = train.groups if train.groups is None or isinstance(train.groups, str) else _GROUP
    settled = {"name": Table.name, "target": target} | ({} if group is None else {"group": group})
    if clashing := [key for key, value in settled.items() if data.get(key, value) != value]:
        raise ValueError(f"data.{clashing[0]} contradicts the other arguments, which make it {settled[clashing[0]]!r}")
    keys = merged(default_keys(Table.name), {"data": settled})
    if are_texts(train.x):
        keys = merged(keys, {"data": {"text": [_TEXT]}, **_FOR_SPARSE_INPUTS})
    frames = Frames(_frame(train, target), None if test is None else _frame(test, target))
    return keys, lambda options: Table(options, load_table(options, frames))


def _with_raw_pixels(part: Labelled) -> Labelled:
    """Pillow's images as NumPy sees them, for a network of the user's."""
    return part._replace(x=np.stack(part.x)) if are_pillow_images(part.x) else part


def _array_source(
    train: Labelled, test: Labelled | None, features: str, network: Network | None, name: str | None
) -> tuple[Keys, MakeSource]:
    """``name`` is the user's ``data.name``, which overrules what the samples seem to be."""
    is_own_network = network is not None and not hasattr(network.function, "reads")
    if are_pillow_images(train.x) and name != Images.name and (is_own_network or name is not None):
        train, test = _with_raw_pixels(train), test and _with_raw_pixels(test)
    x = train.x
    shape = (x.shape[1],) if is_sparse(x) else () if are_texts(x) else np.shape(x[0] if len(x) else ())
    if name is None:
        is_encoder = features == "pretrained" or (network is not None and not is_own_network)
        are_images = are_pillow_images(x) or (is_image(shape) and is_encoder) or (are_byte_images(x) and not network)
        name = Images.name if are_images else Arrays.name
    check_choice("data", name, (Arrays.name, Images.name))
    kind, keys = Images if name == Images.name else Arrays, default_keys(name)
    if is_sparse(x):
        keys |= _FOR_SPARSE_INPUTS
    elif len(shape) == 1 and features in ("random", "identity"):  # a matrix gets the defaults of a table
        keys = merged(keys, {"data": {"scaling": "each"}, "baselines": True})
    elif not shape:
        keys["methods"] = ["none", "inverted_dropout", "feature_noise"]
    return keys, lambda options: kind(options, load_arrays(options, Samples(train, test)))


def _features(features: Any) -> tuple[str, Network | None]:
    if features is None or isinstance(features, str):
        return features or "random", None
    if isinstance(features, RandomFeatures):
        raise ValueError("each trial draws random features of its own: set num_features, activation and bias_std")
    network = features.runner() if isinstance(features, FrozenFeatures) else Network(features)
    return "identity" if network is None else "network", network


def _custom(given: Mapping[str, Any]) -> tuple[Keys, dict[str, dict[float, Any]]]:
    """The keys that record the user's augmentations, and those augmentations by their name and strength."""
    keys, objects = {}, {}
    for name, augmentation in given.items():
        level_name, objects[name] = family_of(augmentation)
        levels = list(objects[name])
        if any(getattr(part, "per_column", False) for part in objects[name][levels[0]].modules()):
            print(f"{name} has an array of levels, and so one for each column. To tune over them, pass a list.")
        keys[name] = {} if level_name is None else {TUNE if len(levels) > 1 else SWEEP: {level_name: levels}}
    return keys, objects


def _best(experiment: Experiment, results: Results) -> Any:
    config, source, procedure, _ = experiment
    with full_precision(procedure.device), torch.no_grad():
        return fit_model(best_point(results), source, procedure, config.schedule.seed, {})


@forgiving_output()
def compare(
    x: Any,
    y: Any = None,
    methods: Any = None,
    *,
    features: Any = None,
    test: Any = None,
    corruptions: Mapping[str, Any] | None = None,
    groups: Any = None,
    **keys: Any,
) -> Result:
    """Tune each method, train it on the same splits, and score it on held-out samples.

    Args:
        x, y: Samples of any shape and their targets; or a Dataset or DataLoader of both; or a data frame, where ``y``
            may name a column. A matrix is standardised, and bytes shaped like images are scaled to [0, 1], unless a
            network of yours reads them. ``data="images"`` or ``data="arrays"`` settles which they are.
            Sparse matrices, and texts as bags of words, get a linear model unless ``features`` says otherwise.
        methods: A dict from names to augmentations, in which a list of strengths is tuned; or a list of the names of
            built-in methods. Plain ridge, ``"none"``, is always there.
        features: ``"random"``, ``"identity"``, ``"pretrained"``, a ``FrozenFeatures``, or a module or function.
        test: ``(x_test, y_test)``, a Dataset or a DataLoader, in place of random splits.
        corruptions: A dict from names to augmentations of the test inputs. Each is tuned for, and scored, apart.
        groups: A label for each sample. Those with the same one stay on one side of every split.
        keys: Any other key of the command line, such as ``test_std=[0, 1]``, ``trials=5``, ``seed=0``, ``copies=8``,
            ``data={"max_rows": 500}``, or ``out="runs/mine"`` to keep the run and its reports.
    """
    corruptions, own = dict(corruptions or {}), {}
    if isinstance(methods, Mapping):
        own = {name: each for name, each in methods.items() if not (name == "none" and each is None)}
    elif isinstance(methods, str):
        methods = [methods]
    elif methods is not None and not (isinstance(methods, list | tuple) and are_texts(["none", *methods])):
        raise ValueError("methods must be a dict from names to augmentations, or a list of built-in methods' names")
    if shared := own.keys() & corruptions.keys():
        raise ValueError(f"{min(shared)!r} names both a method and a corruption; rename one of them")
    if isinstance(keys.get("data"), str):
        keys["data"] = {"name": keys["data"]}
    keys = _plain(keys)

    train, test = _parts(x, y, test, groups)
    is_linear = features is None and (is_sparse(train.x) or are_texts(train.x))
    name, network = _features("identity" if is_linear else features)
    if isinstance(train.x, pd.DataFrame) or (are_texts(train.x) and network is None and name != "pretrained"):
        tree, make_source = _table_source(train, test, keys.get("data", {}))
    else:
        tree, make_source = _array_source(train, test, name, network, keys.get("data", {}).get("name"))
    custom, objects = _custom(own | corruptions)
    tree |= {"features": name, "custom": custom, "corruptions": list(corruptions)}
    if methods is not None:
        tree["methods"] = list(dict.fromkeys(["none", *methods]))
    config = parse_config(merged(tree, keys))
    experiment = prepare(config, lambda: make_source(config.source), Objects(objects, network))
    if unused := keys_without_effect(config, flatten(keys)):
        warn(f"this run has nothing that {', '.join(unused)} would change")

    with tempfile.TemporaryDirectory() as scratch:
        out = config.schedule.out
        store = Store(Path(out or scratch).expanduser())
        record = measure(experiment, store, publishes=out is not None)
        if out is not None:
            finish(experiment, store, record)
        results = store.results(record)
    return Result(render(results), functools.partial(_best, experiment, results))
