"""The saved model: the recommended setting, fitted on all rows."""

import contextlib
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj._util.instantiation import targets_in
from torch_noiseinj._util.printing import warn
from torch_noiseinj.analysis.recommendation import best_point
from torch_noiseinj.config.points import Point
from torch_noiseinj.data import Source
from torch_noiseinj.data.model_file import MODEL, Metadata
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.data.saved_model import SavedModel, load_model
from torch_noiseinj.fit import HeldOut
from torch_noiseinj.losses import LOSSES
from torch_noiseinj.metrics import class_index
from torch_noiseinj.report.labels import condition_label, joined, method_at
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.outputs import stand_in
from torch_noiseinj.store.records import Results, RunRecord


class _Saved(NamedTuple):
    """A model's file, and the facts about its training that the file holds."""

    path: Path
    training: dict[str, Any]


def _saved_already(store: Store, origin: dict[str, Any]) -> _Saved | None:
    """Return the folder's model if a run wrote it, nobody has changed it, and its metadata has that ``origin``."""
    if MODEL in store.outputs.unchanged():
        with contextlib.suppress(ValueError):
            training = load_model(store.folder / MODEL).metadata.training
            if origin.items() <= training.items():
                return _Saved(store.folder / MODEL, training)
    return None


def fit_model(point: Point, source: Source, procedure: Procedure, seed: int, origin: dict[str, Any]) -> SavedModel:
    """Tune and fit a point on all samples of the source, and return a model that can predict for new ones.

    ``origin`` goes into the model's metadata, beside the chosen strength and ridge.
    """
    x, y, classes, preprocessing, units = source.all_rows(seed)
    design = procedure.design(point, x, seed)
    (fit,) = procedure.train(design, y, [point], units)
    estimate = None if fit.selection is None else fit.selection.score
    training = origin | {
        "level": procedure.level_of(point, fit),
        "ridge": fit.ridge,
        "estimated_error": estimate,
        "rows": len(x),
    }
    if classes is not None:
        (outputs,) = HeldOut(design.x, y.to(design.x.device)).outputs(design, [fit.solution.weights])
        predicted = set(class_index(outputs + fit.solution.intercept).tolist())
        training["never_predicted"] = [str(name) for index, name in enumerate(classes) if index not in predicted]
    weights, intercept = fit.solution.weights.cpu().numpy(), fit.solution.intercept.cpu().numpy()
    metadata = Metadata(classes=classes, logits=LOSSES[point.loss].classifies, training=training)
    return SavedModel(design.features.for_saving(), weights, intercept, preprocessing, metadata)


def _write(store: Store, model: SavedModel) -> _Saved | None:
    """Write a model into the run's folder. Return where it went, or ``None`` if a file of the user's is in the way."""
    contents = model.packed()
    with store.lock():
        path = store.outputs.write({MODEL: contents}).get(MODEL)
        if path == store.folder / MODEL:
            store.outputs.remove([stand_in(MODEL)])
    return None if path is None else _Saved(path, model.metadata.training)


def _announce(saved: _Saved, point: Point, run: RunRecord) -> None:
    """Print which setting was saved, and the command that predicts with it. Warn if it ignores a class."""
    training = saved.training
    setting = [method_at(point.model_copy(update={"level": training["level"]})), f"ridge {training['ridge']:.3g}"]
    if any(other.condition != point.condition for other in run.points):
        setting.append(f"for {condition_label(point.condition)}")
    rows = f"{'all ' if run.config.source.data.max_rows is None else ''}{training['rows']:,} rows"
    networks = [f"--network {target}" for target in dict.fromkeys(targets_in(run.config.user_code.network).values())]
    print(f"Saved, refitted on {rows}: {joined(setting, ', ')}")
    print(f"  noiseinj predict {' '.join([shlex.quote(str(saved.path)), 'NEW_DATA', *networks])}")
    if ignored := training.get("never_predicted"):
        warn(
            f"the saved model never predicts {listed(ignored)}, even on its own rows. If every class matters, set "
            "class_weight=balanced metric=balanced_error"
        )


def save_best_model(store: Store, results: Results, source: Source, procedure: Procedure, depends_on: object) -> None:
    """Fit the recommended point on all samples, save it in the run's folder, and tell the user how to predict.

    A model that is there already is kept if it is of the same point and of the same data and keys, ``depends_on``.
    """
    point = best_point(results)
    origin = {"point": point.model_dump_json(), "run": short_hash(depends_on)}
    seed = results.run.config.schedule.seed
    saved = _saved_already(store, origin) or _write(store, fit_model(point, source, procedure, seed, origin))
    if saved is not None:
        _announce(saved, point, results.run)
