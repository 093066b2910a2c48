"""The whole comparison in one call, on samples and code that are in memory."""

import functools
import tempfile
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from torch_noiseinj._util.devices import full_precision
from torch_noiseinj._util.printing import forgiving_output, say, verbosity
from torch_noiseinj._util.trees import flatten, merged
from torch_noiseinj.analysis.recommendation import best_point
from torch_noiseinj.augment.family import family_of
from torch_noiseinj.config.files import default_keys, defaults, experiment_keys
from torch_noiseinj.config.user_code import SWEEP, TUNE
from torch_noiseinj.data.arrays import kind_of
from torch_noiseinj.data.generated import Drawn, Mixture
from torch_noiseinj.data.saved_model import SavedModel
from torch_noiseinj.data.synthetic import FUNCTION, Synthetic
from torch_noiseinj.errors import AmbiguousDataError
from torch_noiseinj.features.network import Network
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.probe import FrozenFeatures
from torch_noiseinj.report.render import render
from torch_noiseinj.run.best_model import fit_model
from torch_noiseinj.run.experiment import Experiment, finish, measure, prepare
from torch_noiseinj.run.passed_samples import Keys, MakeSource, array_source, passed_samples, table_source
from torch_noiseinj.run.result import Result
from torch_noiseinj.run.user_code import PassedObjects
from torch_noiseinj.samples.batches import are_texts
from torch_noiseinj.store.configuration import parse_config
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.identity import warn_of_keys_without_effect
from torch_noiseinj.store.records import Results
from torch_noiseinj.teacher import Teacher

_KEYS_FOR_FUNCTIONS = {"data": {"name": Drawn.name}, "input_dim": None}  # the function decides the number of inputs


def _dotted_name(function: Any) -> str:
    """Return the name under which a run records a user's function: its module and its name, as a command has it."""
    named = function if isinstance(function, types.FunctionType | types.BuiltinFunctionType | type) else type(function)
    return f"{named.__module__ or 'user'}.{named.__name__}"


def _named_activations(activation: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return the value of the key ``activation`` for names, functions or a list of both, and the functions by name.

    Different functions with one name, such as two lambdas, are numbered.
    """
    names, functions = [], dict[str, Any]()
    for choice in activation if isinstance(activation, list | tuple) else [activation]:
        name = choice
        if callable(choice):
            name = _dotted_name(choice)
            name = f"{name} {len(functions) + 1}" if name in functions else name
            functions[name] = choice
        names.append(name)
    return names, functions


def _synthetic_source(teacher: Keys) -> tuple[Keys, MakeSource]:
    """Return the keys of the synthetic problem with this teacher, and a function that makes its data source.

    ``teacher`` has the keys ``teacher.*``, among which ``function`` may be a dotted name, a function or a ``Teacher``.
    """
    keys, teacher_object = dict(teacher), None
    if callable(function := keys.get("function")):
        teacher_object = function if isinstance(function, Teacher) else Teacher(function)
        default_noise = {"flip_prob": teacher_object.flip_prob, "noise_std": teacher_object.noise_std}
        keys = default_noise | keys | _keys_of(teacher_object)
    elif function is not None:  # a dotted name
        keys.setdefault("name", FUNCTION)
    return merged(defaults(), {"teacher": keys}), lambda options: Synthetic(options, teacher_object)


def _keys_of(teacher: Teacher) -> Keys:
    """Return the keys ``teacher.name`` and ``teacher.function`` that stand for a ``Teacher``."""
    if type(teacher) is not Teacher:  # a subclass of the user's
        return {"name": FUNCTION, "function": _dotted_name(teacher)}
    if teacher.function is None:  # a built-in teacher
        return {"name": teacher.name, "function": None}
    return {"name": FUNCTION, "function": _dotted_name(teacher.function)}


def _plain(value: Any) -> Any:
    """Convert the value of a key to plain Python, as the command line would give it: lists, numbers and text."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path | torch.device) else value


def _nested(keys: Keys) -> Keys:
    """Return the keys with dotted ones moved into their groups, so that ``**{"noise.std": 1}`` works too."""
    tree = {key: value for key, value in keys.items() if "." not in key}
    for key in keys.keys() - tree.keys():  # the dotted ones
        group, _, name = key.partition(".")
        group_keys = tree.get(group, {})
        if not isinstance(group_keys, Mapping):  # as in teacher="sign" or teacher=torch.tanh beside "teacher.flip_prob"
            group_keys = {"name": group_keys} if isinstance(group_keys, str) else {"function": group_keys}
        tree[group] = _nested({**group_keys, name: keys[key]})
    return tree


def _feature_choice(features: Any, default: str) -> tuple[str, Network | None]:
    """Return the value of the key ``features`` for that argument of ``compare``, and the network if it is one."""
    if features is None or isinstance(features, str):
        return features or default, None
    if isinstance(features, RandomFeatures):
        raise ValueError(
            "features cannot be a RandomFeatures, as each trial draws its own. Instead, "
            "set num_features, activation and bias_std"
        )
    network = features.runner() if isinstance(features, FrozenFeatures) else Network(features)
    return "identity" if network is None else "network", network


def _custom_methods(augmentations: Mapping[str, Any]) -> tuple[Keys, dict[str, dict[float, Any]]]:
    """Return the keys under ``custom`` that record the user's augmentations, and the objects by name and strength.

    An augmentation with a list of strengths becomes one object for each, among which the run tunes. The keys are those
    that a command would set, such as ``{"mine": {"_tune_": {"std": [0.5, 1]}}}``.
    """
    keys, objects = {}, {}
    for name, augmentation in augmentations.items():
        level_name, objects[name] = family_of(augmentation)
        levels = list(objects[name])
        if any(getattr(part, "per_column", False) for part in objects[name][levels[0]].modules()):
            say(f"{name} has an array of strengths, which means one for each column. To tune over them, pass a list.")
        use_of_levels = TUNE if len(levels) > 1 else SWEEP
        keys[name] = {} if level_name is None else {use_of_levels: {level_name: levels}}
    return keys, objects


def _user_methods(methods: Any) -> dict[str, Any]:
    """Check the argument ``methods`` of ``compare``, and return the augmentations in it. A list of names has none."""
    if isinstance(methods, Mapping):
        return {name: method for name, method in methods.items() if not (name == "none" and method is None)}
    are_names = isinstance(methods, list | tuple) and all(isinstance(name, str) for name in methods)
    if methods is not None and not are_names:
        raise ValueError("methods must be a dict from names to augmentations, or a list of built-in methods' names")
    return {}


def _fit_best_model(experiment: Experiment, results: Results) -> SavedModel:
    """Fit the recommended setting on all samples. ``Result.best`` calls this when it is first read."""
    config, source, procedure, _ = experiment
    if not source.saves_model:
        raise ValueError("a run on synthetic data has no model to keep, since each trial draws a problem of its own")
    with full_precision(procedure.device), torch.no_grad():
        return fit_model(best_point(results), source, procedure, config.schedule.seed, {})


@forgiving_output()
def compare(
    x: Any = None,
    y: Any = None,
    methods: Any = None,
    *,
    features: Any = None,
    test: Any = None,
    corruptions: Mapping[str, Any] | None = None,
    groups: Any = None,
    verbose: bool = True,
    **keys: Any,
) -> Result:
    """Tune each method, train it on the same splits, and score it on held-out samples.

    Args:
        x, y: Samples of any shape and their targets; or a Dataset or DataLoader of both; or a data frame, where ``y``
            may name a column. A matrix is standardised, and bytes shaped like images are scaled to [0, 1], unless a
            network of yours reads them. ``data="images"`` or ``data="arrays"`` settles which they are.
            Sparse matrices, and texts as bags of words, get a linear model unless ``features`` says otherwise.
            Without ``x``, it runs on synthetic data, with the same defaults as the command. ``x`` may also be a
            function ``draw(count)`` or ``draw(count, numpy_generator)`` that returns so many new samples as ``(x, y)``.
        methods: A dict from names to augmentations, in which a list of strengths is tuned; or a list of the names of
            built-in methods. Plain ridge, ``"none"``, is always there.
        features: ``"random"``, ``"identity"``, ``"pretrained"``, a ``FrozenFeatures``, or a module or function.
        test: ``(x_test, y_test)``, a Dataset or a DataLoader, in place of random splits.
        corruptions: A dict from names to augmentations of the test inputs. Each is tuned for, and scored, apart.
        groups: A label for each sample. Those with the same one stay on one side of every split.
        verbose: ``False`` prints nothing, not even a progress bar. Notes on the data stay in the result's text.
        keys: Any other key of the command line, such as ``test_std=[0, 1]``, ``trials=5``, ``experiment="probe"``,
            ``data={"max_rows": 500}``, or ``out="runs/mine"`` to keep the run and its reports. ``activation`` may be
            a function. Without ``x``, ``teacher`` may be a name, a function or a ``Teacher``.
    """
    with verbosity(verbose):
        try:
            experiment = _experiment(x, y, methods, features, test, corruptions, groups, keys)
        except AmbiguousDataError as question:
            raise question.for_python() from None
        return _run(experiment)


def _experiment(
    x: Any, y: Any, methods: Any, features: Any, test: Any, corruptions: Any, groups: Any, keys: Keys
) -> Experiment:
    """Check the arguments of ``compare``, and turn them into a run that is ready to start.

    ``tree`` collects the keys that suit the data and that follow from the arguments. The caller's own ``keys`` overrule
    those. Objects that no key can hold, such as a network, go to the run beside its configuration.
    """
    methods = [methods] if isinstance(methods, str) else methods
    user_methods, corruptions = _user_methods(methods), dict(corruptions or {})
    if shared := user_methods.keys() & corruptions.keys():
        raise ValueError(f"{min(shared)!r} names both a method and a corruption; rename one of them")
    if isinstance(keys.get("data"), str):
        keys["data"] = {"name": keys["data"]}
    keys = _nested(_plain(keys))
    preset = {} if (name := keys.pop("experiment", None)) is None else experiment_keys(name, keeps_data=x is not None)
    features = preset.get("features") if features is None else features
    activations: dict[str, Any] = {}
    if "activation" in keys:
        keys["activation"], activations = _named_activations(keys["activation"])

    make_source: MakeSource
    data_keys = keys.get("data", {})
    data_name = Drawn.name if callable(x) else merged(preset.get("data", {}), data_keys).get("name", Synthetic.name)
    if x is None or callable(x):
        has_other_data = y is not None or test is not None or groups is not None
        if has_other_data or (x is None and data_name not in (Synthetic.name, Mixture.name)):
            raise ValueError("without samples as x, compare runs on synthetic data, and takes no other data")
        features_name, network = _feature_choice(features, "random")
    if callable(x):
        tree, make_source = merged(defaults(), _KEYS_FOR_FUNCTIONS), functools.partial(Drawn, function=x)
    elif x is None and data_name == Mixture.name:
        tree, make_source = default_keys(Mixture.name), Mixture
    elif x is None:
        teacher, preset_teacher = keys.pop("teacher", {}), preset.pop("teacher", {})
        # Another teacher, by name or as a function, keeps the experiment's noise on the labels.
        teacher = (
            teacher if isinstance(teacher, Mapping) else {"name" if isinstance(teacher, str) else "function": teacher}
        )
        tree, make_source = _synthetic_source(preset_teacher | teacher)
    else:
        if not isinstance(keys.get("teacher", {}), Mapping):
            raise ValueError("teacher makes the labels of the synthetic problem, so it cannot be given together with x")
        samples, are_classes = passed_samples(x, y, test, groups)
        x = samples.train.x
        features_name, network = _feature_choice(features, kind_of(x).default_features)
        are_bags_of_words = are_texts(x) and network is None and features_name != "pretrained"
        if isinstance(x, pd.DataFrame) or are_bags_of_words:
            tree, make_source = table_source(samples, data_keys)
        else:
            tree, make_source = array_source(samples, features_name, network, data_keys.get("name"))
        if are_classes:
            tree = merged(tree, {"data": {"task": "classification"}})
    custom, objects = _custom_methods(user_methods | corruptions)
    if features_name != "pretrained":
        preset.pop("pretrained", None)
    tree = merged(tree, preset)
    tree |= {"features": features_name, "custom": custom, "corruptions": list(corruptions)}
    if methods is not None:
        tree["methods"] = list(dict.fromkeys(["none", *methods]))
    config = parse_config(merged(tree, keys))
    experiment = prepare(config, lambda: make_source(config.source), PassedObjects(objects, network, activations))
    warn_of_keys_without_effect(config, flatten(keys))
    return experiment


def _run(experiment: Experiment) -> Result:
    """Do the trials in the folder ``out``, with its reports, or else in a temporary one without any."""
    with tempfile.TemporaryDirectory() as scratch:
        out = experiment.config.schedule.out
        store = Store(Path(out or scratch).expanduser())
        record = measure(experiment, store, publishes=out is not None)
        if out is not None:
            finish(experiment, store, record)
        results = store.results(record)
    return Result(render(results), functools.partial(_fit_best_model, experiment, results))
