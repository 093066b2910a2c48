"""Scoring predictions on all samples, and again without each block of them.

How much the score moves when a block is left out tells how much it depends on which samples were drawn.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj.metrics import Metric


class Jackknife:
    """Scores outputs against the targets ``y``: on all samples, and again without each of the ``blocks`` of samples.

    ``weights`` are the sample weights. There may be no blocks.
    """

    def __init__(self, y: Tensor, weights: Tensor, blocks: Sequence[np.ndarray]) -> None:
        self.y, self._sample_weights = y, weights
        self._kept = np.ones((1 + len(blocks), len(y)), bool)
        for kept, block in zip(self._kept[1:], blocks, strict=True):
            kept[block] = False
        # The first row weights all samples. Each further row gives one block the weight 0.
        self.weights = weights * torch.from_numpy(self._kept).to(y.device) if blocks else weights[None]

    @property
    def kept_shares(self) -> np.ndarray:
        """For each block, the share of the total weight that is left without it."""
        totals = self.weights.sum(1).cpu().numpy()
        return totals[1:] / totals[0]

    def scores(self, metric: Metric, outputs: Tensor) -> Tensor:
        """Return the score of ``outputs`` on all samples, followed by the score without each block.

        Where the score is undefined without a block, as when that block holds all of a class, the score on all samples
        takes its place.
        """
        if metric.takes_weight_matrix:
            scores = torch.as_tensor(metric.function(outputs, self.y, self.weights), device=self.y.device)
        else:
            subsets = (torch.from_numpy(np.flatnonzero(kept)).to(self.y.device) for kept in self._kept)
            values = [metric.function(outputs[rows], self.y[rows], self._sample_weights[rows]) for rows in subsets]
            scores = self.y.new_tensor([float(value) for value in values])
        return torch.where(scores.isfinite(), scores, scores[0])
