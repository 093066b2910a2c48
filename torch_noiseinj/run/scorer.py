"""Every score that a trial stores of one model's outputs on the test part."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import quantity_of, without_block, without_repeats
from torch_noiseinj.data import Split
from torch_noiseinj.fit.selection.jackknife import Jackknife
from torch_noiseinj.losses import LOSSES
from torch_noiseinj.metrics import METRICS, Task
from torch_noiseinj.samples.partitions import BLOCKS, blocks_of_test_part


def defined(scores: dict[str, float]) -> dict[str, float]:
    """Return the scores without those that are not finite, such as the AUC of a test part that lacks a class."""
    return {quantity: value for quantity, value in scores.items() if math.isfinite(value)}


class Scorer:
    """Computes every metric of a task on the test part of one split.

    Real data is also scored without each block of test rows, which the intervals need, and without the test rows that
    repeat training samples.
    """

    def __init__(self, split: Split, task: Task) -> None:
        """Prepare a jackknife over all test rows, and one over the new rows, which repeat no training sample.

        A jackknife scores its rows as a whole, and then without each of their blocks. Synthetic data has no blocks.
        """
        y, units = split.y_test, split.test_units
        self._metrics = list(METRICS[task].values())
        blocks = [] if units is None else blocks_of_test_part(units)
        if split.shared_blocks is not None and len(blocks) == BLOCKS:  # gains need the blocks that all trials share
            blocks += [np.flatnonzero(split.shared_blocks == block) for block in range(BLOCKS)]
        self._all_rows = Jackknife(y, y.new_ones(len(y)), blocks)
        self._new_rows: tuple[Tensor, Jackknife] | None = None  # their positions, and their jackknife
        if units is not None and split.test_is_new is not None and split.test_is_new.sum() > 1:
            rows = np.flatnonzero(split.test_is_new)
            positions = torch.from_numpy(rows).to(y.device)
            blocks = blocks_of_test_part(units.select(rows))
            self._new_rows = positions, Jackknife(y[positions], y.new_ones(len(rows)), blocks)

    def scores(self, outputs: Tensor, logits: Tensor | None) -> list[dict[str, float]]:
        """Score the test outputs of several models, as (models, samples, outputs), by every metric.

        Without ``logits``, the metrics that need them are left out. A GPU is waited for only once.
        """
        by_quantity: dict[str, Tensor] = {}  # (models, 1 + blocks): the score on all rows, then without each block
        for metric in self._metrics:
            scored = logits if metric.needs_logits else outputs
            if scored is None:
                continue
            quantity = quantity_of(metric.name)
            by_quantity[quantity] = self._all_rows.scores(metric, scored)
            if self._new_rows is not None:
                rows, jackknife = self._new_rows
                by_quantity[without_repeats(quantity)] = jackknife.scores(metric, scored[:, rows])
        names = []  # of the columns of all those tensors, side by side
        for quantity, scores in by_quantity.items():
            names += [quantity, *(without_block(quantity, block) for block in range(scores.shape[1] - 1))]
        table = torch.cat(list(by_quantity.values()), 1).tolist()
        return [defined(dict(zip(names, values, strict=True))) for values in table]

    def of_points(self, outputs: Mapping[Point, Tensor]) -> dict[Point, dict[str, float]]:
        """Score the test ``outputs`` of many points together."""
        scores: dict[Point, dict[str, float]] = {}
        for are_logits, points in group_by(outputs, lambda point: LOSSES[point.loss].classifies).items():
            stacked = torch.stack([outputs[point] for point in points])
            scores.update(zip(points, self.scores(stacked, stacked if are_logits else None), strict=True))
        return scores
