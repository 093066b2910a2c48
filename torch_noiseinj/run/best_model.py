"""The saved model: the recommended setting, fitted on all rows."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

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
from torch_noiseinj.store.records import Results


def _saved_already(store: Store, wanted: dict[str, Any]) -> tuple[Path, dict[str, Any]] | None:
    if MODEL in store.outputs.unchanged():
        with contextlib.suppress(ValueError):
            training = load_model(store.folder / MODEL).metadata.training
            if wanted.items() <= training.items():
                return store.folder / MODEL, training
    return None


def fit_model(point: Point, source: Source, procedure: Procedure, seed: int, wanted: dict[str, Any]) -> SavedModel:
    x, y, classes, preprocessing, units = source.all_rows(seed)
    design = procedure.design(point, x, seed)
    (fit,) = procedure.train(design, y, [point], units)
    estimate = None if fit.selection is None else fit.selection.score
    training = wanted | {
        "level": procedure.level_of(point, fit),
        "ridge": fit.ridge,
        "estimated_error": estimate,
        "rows": len(x),
    }
    if classes is not None:
        (outputs,) = HeldOut(design.x, y.to(design.x.device)).outputs(design, [fit.solution.weights])
        predicted = set(class_index(outputs + fit.solution.intercept).tolist())
        training["never_predicted"] = [str(name) for index, name in enumerate(classes) if index not in predicted]
    weights, intercept = (each.cpu().numpy() for each in (fit.solution.weights, fit.solution.intercept))
    metadata = Metadata(classes=classes, logits=LOSSES[point.loss].classifies, training=training)
    return SavedModel(design.features.for_saving(), weights, intercept, preprocessing, metadata)


def _write(store: Store, model: SavedModel) -> tuple[Path, dict[str, Any]] | None:
    contents, training = model.packed(), model.metadata.training
    with store.lock():
        path = store.outputs.write({MODEL: contents}).get(MODEL)
        if path == store.folder / MODEL:
            store.outputs.remove([stand_in(MODEL)])
    return None if path is None else (path, training)


def save_best_model(store: Store, results: Results, source: Source, procedure: Procedure, depends_on: object) -> None:
    """A stored model is kept only if it is of the same point, and of the same data and keys: ``depends_on``."""
    point = best_point(results)
    wanted = {"point": point.model_dump_json(), "run": short_hash(depends_on)}
    seed = results.run.config.schedule.seed
    saved = _saved_already(store, wanted) or _write(store, fit_model(point, source, procedure, seed, wanted))
    if saved is not None:
        path, training = saved
        name = method_at(point.model_copy(update={"level": training["level"]}))
        has_others = any(each.condition != point.condition for each in results.run.points)
        setting = joined(
            [name, f"ridge {training['ridge']:.3g}", f"for {condition_label(point.condition)}" if has_others else ""],
            ", ",
        )
        rows = f"{'all ' if results.run.config.source.data.max_rows is None else ''}{training['rows']:,} rows"
        named = [
            f"--network {each}" for each in dict.fromkeys(targets_in(results.run.config.user_code.network).values())
        ]
        print(f"Saved, refitted on {rows}: {setting}")
        print(f"  noiseinj predict {' '.join([shlex.quote(str(path)), 'NEW_DATA', *named])}")
        if ignored := training.get("never_predicted"):
            warn(
                f"the saved model never predicts {listed(ignored)}, even on its own rows. If every class matters, set "
                "class_weight=balanced metric=balanced_error"
            )
