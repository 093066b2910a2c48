"""Scoring predictions on all samples, and again without each block of them.

How much the score moves when a block is left out tells how much it depends on which samples were drawn.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj.metrics import Metric

_ENTRIES_AT_ONCE = 2**21  # models × blocks × samples that are scored together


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
        """Score the ``outputs`` of several models, which are (models, samples, outputs). Each model gets a row.

        A row has the score on all samples, followed by the score without each block. Where that is undefined, as when
        a block holds all of a class, the score on all samples takes its place.
        """
        if metric.is_batched:
            parts = outputs.split(max(1, _ENTRIES_AT_ONCE // self.weights.numel()))
            scores = torch.cat([torch.as_tensor(metric.function(part, self.y, self.weights)) for part in parts])
        else:
            subsets = [torch.from_numpy(np.flatnonzero(kept)).to(self.y.device) for kept in self._kept]
            scores = self.y.new_empty(len(outputs), len(subsets))
            for model, output in enumerate(outputs):
                for subset, kept in enumerate(subsets):
                    score = metric.function(output[kept], self.y[kept], self._sample_weights[kept])
                    scores[model, subset] = float(score)
        return torch.where(scores.isfinite(), scores, scores[:, :1])
