"""The saved model: the recommended setting, fitted on all rows."""

import contextlib
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj._util.instantiation import TARGET, targets_in
from torch_noiseinj._util.printing import say, warn
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.analysis.recommendation import best_point
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.coverage import as_built_in
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.user_code import UserCode
from torch_noiseinj.data import Source
from torch_noiseinj.data.model_file import MODEL, Metadata
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.data.saved_averaging import BuiltIn, SavedAveraging
from torch_noiseinj.data.saved_model import SavedModel, load_model
from torch_noiseinj.features.saved_activation import name_to_import
from torch_noiseinj.fit.averaging.by_contents import Averaging
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.losses import LOSSES
from torch_noiseinj.metrics import class_index
from torch_noiseinj.report.labels import condition_label, joined, method_at, penalty_name
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.outputs import fallback_name
from torch_noiseinj.store.records import Results, RunRecord


class _Saved(NamedTuple):
    """A model and its file."""

    path: Path
    model: SavedModel


def _saved_already(store: Store, origin: dict[str, Any]) -> _Saved | None:
    """Return the folder's model if it can be kept, and otherwise ``None``.

    It can be kept if a run wrote it, nobody has changed it since, and its metadata has every entry of ``origin``, which
    says from which point and which run a model comes.
    """
    if MODEL in store.outputs.unchanged():
        with contextlib.suppress(ValueError):
            model = load_model(store.folder / MODEL)
            if origin.items() <= model.metadata.training.items():
                return _Saved(store.folder / MODEL, model)
    return None


def _as_built_in(point: Point, level: float, augmentation: Augmentation) -> BuiltIn | None:
    """Describe a point's augmentation by a method's name, or return ``None`` if that would not rebuild it.

    A user's object has such a name too if it is just one of the package's methods, as ``GaussianNoise(0.5)`` is.
    """
    if not point.has_custom_method:
        return BuiltIn(method=point.method, level=level, settings=point.method_settings)
    named = as_built_in(augmentation)
    return None if named is None else BuiltIn(**named._asdict())


def _averaging(point: Point, level: float, design: Design, user_code: UserCode | None) -> SavedAveraging | None:
    """Return what a saved model needs in order to average its predictions over ``test_copies``; or else ``None``.

    A built-in augmentation is stored by its name. Of a user's own, the model stores the recipe, which is the
    ``_target_`` and the arguments that build it, if the command gave one.
    """
    if not point.test_copies or design.augmentation is None:
        return None
    seed, inputs = derive_seed(design.seed, Stream.TEST_COPIES), design.x.shape[1]
    averaging = Averaging(design.augmentation, point.test_copies, seed, design.form)
    if built_in := _as_built_in(point, level, design.augmentation):
        return SavedAveraging.of_built_in(averaging, inputs, built_in)
    entry = None if user_code is None else user_code.entries()[point.method]
    recipe = entry.at(level) if entry is not None and entry.recipe.get(TARGET) else {}
    return SavedAveraging.of_users_own(averaging, inputs, design.features.for_saving(), point.method, level, recipe)


def fit_model(
    point: Point,
    source: Source,
    procedure: Procedure,
    seed: int,
    origin: dict[str, Any],
    user_code: UserCode | None = None,
) -> SavedModel:
    """Tune and fit a point on all samples of the source, and return a model that can predict for new ones.

    ``origin`` goes into the model's metadata, beside the chosen strength and ridge. ``user_code`` has the recipe of a
    user's augmentation, which a model with ``test_copies`` records.
    """
    x, y, classes, preprocessing, units = source.all_rows(seed)
    design = procedure.design(point, x, seed)
    (fit,) = procedure.train(design, y, [point], units)
    level = procedure.level_of(point, fit)
    design = fit.design_from(design)  # now with the chosen augmentation, and with any trained features
    estimate = None if fit.selection is None else fit.selection.score
    training = origin | {"level": level, "ridge": fit.ridge, "estimated_error": estimate, "rows": len(x)}
    weights, intercept = fit.readout
    if classes is not None:  # note the classes that the model predicts for none of its own training samples
        (outputs,) = fit.inputs_for(design.x).outputs(design, [weights])
        predicted = set(class_index(outputs + intercept).tolist())
        training["never_predicted"] = [str(name) for index, name in enumerate(classes) if index not in predicted]
    metadata = Metadata(classes=classes, logits=LOSSES[point.loss].classifies, training=training)
    averaging = _averaging(point, level, design, user_code)
    readout = weights.cpu().numpy(), intercept.cpu().numpy()
    return SavedModel(design.features.for_saving(), *readout, preprocessing, metadata, averaging)


def _write(store: Store, model: SavedModel) -> _Saved | None:
    """Write a model into the run's folder. Return where it went, or ``None`` if a file of the user's is in the way."""
    contents = model.packed()
    with store.lock():
        path = store.outputs.write({MODEL: contents}).get(MODEL)
        if path == store.folder / MODEL:  # then a model.new.npz from an earlier command is out of date
            store.outputs.remove([fallback_name(MODEL)])
    return None if path is None else _Saved(path, model)


def _options_for_user_code(model: SavedModel, run: RunRecord) -> list[str]:
    """Return the options by which ``noiseinj predict`` gets the user's code that the model needs."""
    network_targets = dict.fromkeys(targets_in(run.config.user_code.network).values())
    options = [f"--network {target}" for target in network_targets]
    if (activation := model.own_activation) is not None:
        options.append(f"--activation {name_to_import(activation.name)}")
    if model.averaging is not None and (own := model.averaging.users_own) is not None:
        options += [f"--augmentation {target}" for target in own.targets or ["MODULE.FUNCTION"]]
    return options


def _announce(saved: _Saved, point: Point, run: RunRecord) -> None:
    """Print which setting was saved, and the command that predicts with it. Warn if it ignores a class."""
    training = saved.model.metadata.training
    setting = [
        method_at(point.model_copy(update={"level": training["level"]})),
        f"{penalty_name(point)} {training['ridge']:.3g}",
    ]
    if point.train_features:
        setting.append("with trained features")
    if copies := saved.model.test_copies:
        setting.append(f"averaged over {copies:g} test copies")
    if point.condition.changes_training:
        setting.append(f"tuned again. Its method was recommended for {condition_label(point.condition, run)}")
    elif any(other.condition != point.condition for other in run.points):
        setting.append(f"for {condition_label(point.condition, run)}")
    rows = f"{'all ' if run.config.source.data.max_rows is None else ''}{training['rows']:,} rows"
    options = _options_for_user_code(saved.model, run)
    say(f"Saved, refitted on {rows}: {joined(setting, ', ')}")
    say(f"  noiseinj predict {' '.join([shlex.quote(str(saved.path)), 'NEW_DATA', *options])}")
    if ignored := training.get("never_predicted"):
        warn(
            f"the saved model never predicts {listed(ignored)}, even on its own rows. If every class matters, set "
            "class_weight=balanced metric=balanced_error"
        )


def save_best_model(store: Store, results: Results, source: Source, procedure: Procedure, depends_on: object) -> None:
    """Fit the recommended point on all samples, save it in the run's folder, and tell the user how to predict.

    ``depends_on`` holds the data and the keys that the fit depends on, and its hash is stored with the model. A model
    that is there already is kept if it has the same point and the same hash.
    """
    point = best_point(results)
    origin = {"point": point.model_dump_json(), "run": short_hash(depends_on)}
    seed, user_code = results.run.config.schedule.seed, results.run.config.user_code
    saved = _saved_already(store, origin) or _write(store, fit_model(point, source, procedure, seed, origin, user_code))
    if saved is not None:
        _announce(saved, point, results.run)
