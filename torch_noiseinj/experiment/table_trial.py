"""One split of a real table. Scaling and tuning see the training rows only."""

from dataclasses import replace

import numpy as np
import torch

from torch_noiseinj.activations import get_activation
from torch_noiseinj.augment import AUGMENTATIONS, check_augmentation, make_augmentation
from torch_noiseinj.checks import as_tensor
from torch_noiseinj.experiment.config import Config
from torch_noiseinj.experiment.learning_curves import learning_curves
from torch_noiseinj.experiment.plan import group_by, held_out_rows
from torch_noiseinj.experiment.records import Measurement, Point
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.path import solve_path
from torch_noiseinj.fit.scoring import HeldOut
from torch_noiseinj.fit.selection import FOLDS, MOST_COPIES, Selection, select
from torch_noiseinj.fit.solvers import Request, Solution
from torch_noiseinj.model import draw_matrix
from torch_noiseinj.streams import Stream, numpy_stream
from torch_noiseinj.tables.encoding import encode, learn_columns
from torch_noiseinj.tables.saved import Metadata, TableModel
from torch_noiseinj.tables.table import Table

LEAVE_ONE_OUT_ROWS = 20_000  # above this, folds estimate as well in a third of the time


def split(config: Config, table: Table, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the training rows and of the test rows."""
    order, rows = numpy_stream(seed, Stream.SPLIT).permutation(len(table.y)), held_out_rows(config, table)
    return order[rows:], order[:rows]


def _tuned_fit(
    config: Config, point: Point, x: torch.Tensor, targets: Targets, classifies: bool, seed: int
) -> tuple[Design, Selection, Solution]:
    matrix = draw_matrix(point.feature_matrix, x.shape[1], point.num_features, seed).to(x.device)
    design = Design(x, matrix, get_activation(point.activation), None, seed, getattr(torch, config.dtype))
    levels = getattr(config.tuning, AUGMENTATIONS[point.method].level_name) if point.level is None else [point.level]
    augmentations = [make_augmentation(point.method, level) for level in levels]
    ridges = config.tuning.ridge if point.ridge is None else [point.ridge]
    # Plain ridge follows the other methods into folds, so that their estimates can be compared.
    large = len(x) > LEAVE_ONE_OUT_ROWS or max(config.copies or [1]) > MOST_COPIES
    folds = config.tuning.folds or (FOLDS if large else None)
    chosen = select(design, targets, augmentations, ridges, point.copies, classifies, folds)
    design = replace(design, augmentation=check_augmentation(chosen.augmentation))
    return design, chosen, solve_path(design, targets, [Request(design.width, point.copies, chosen.ridge)])[0]


def _level(chosen: Selection) -> float:
    return 0.0 if chosen.augmentation is None else chosen.augmentation.strength


def measure(config: Config, points: list[Point], table: Table, seed: int, device: torch.device) -> list[Measurement]:
    train, test = split(config, table, seed)
    columns = learn_columns(table.inputs.iloc[train], config.data.scaling)
    x, x_test = (as_tensor("x", encode(columns, table.inputs.iloc[rows]), device) for rows in (train, test))
    y, y_test = (as_tensor("y", table.y[rows], device) for rows in (train, test))
    targets, held_out = Targets(y, intercept=True), HeldOut(x_test, y_test, table.classes is not None)
    with_curves = {group[-1] for group in group_by(points, lambda point: point.method).values()}
    measurements = []
    for point in points:
        design, chosen, solution = _tuned_fit(config, point, x, targets, held_out.classifies, seed)
        wanted = config.learning_curves and point in with_curves
        measurements.append(
            Measurement(
                train_error=solution.train_error,
                test_error=held_out.errors(design.clean, design.width, [solution.weights], [solution.intercept])[0],
                solver=solution.solver,
                level=_level(chosen),
                ridge=chosen.ridge,
                estimated_error=chosen.error,
                scheme=chosen.scheme,
                traces=learning_curves(design, y, held_out, point.copies, chosen.ridge) if wanted else {},
            )
        )
    return measurements


def fit_on_all_rows(config: Config, point: Point, table: Table, device: torch.device) -> TableModel:
    columns = learn_columns(table.inputs, config.data.scaling)
    x, y = as_tensor("x", encode(columns, table.inputs), device), as_tensor("y", table.y, device)
    design, chosen, solution = _tuned_fit(
        config, point, x, Targets(y, intercept=True), table.classes is not None, config.seed
    )
    training = {
        "point": point.model_dump_json(),
        "level": _level(chosen),
        "ridge": chosen.ridge,
        "estimated_error": chosen.error,
        "rows": len(x),
    }
    metadata = Metadata(
        activation=point.activation, columns=columns, target=table.target, classes=table.classes, training=training
    )
    return TableModel(metadata, *(part.cpu().numpy() for part in (design.matrix, solution.weights, solution.intercept)))
