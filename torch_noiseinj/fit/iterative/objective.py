"""The mean of a convex loss over the copies, with its gradient.

One objective holds several problems that share their rows and differ in how they weight the samples, as the folds of a
cross-validation do, so that one pass over the rows serves all. Weights are (width + 1, problems, outputs), and their
last row is the intercept.
"""

import torch
from torch import Tensor

from torch_noiseinj.fit.iterative.gaussian_outputs import gaussian_outputs
from torch_noiseinj.fit.memory import FULL_HESSIAN_SIZE
from torch_noiseinj.fit.rows.blocks import Block, Blocks
from torch_noiseinj.losses import Loss


class Objective:
    """The weighted mean loss on the rows of ``blocks``, without a penalty. Calling it gives values and gradients.

    ``sample_weights`` is (samples, problems).
    """

    rounding = 1e-14  # the relative rounding error of the loss at zero weights, and of its gradient

    def __init__(self, blocks: Blocks, y: Tensor, sample_weights: Tensor, intercept: bool, loss: Loss) -> None:
        self.blocks, self.y, self.intercept, self.loss = blocks, y, intercept, loss
        # The weight of one row of each sample. In each problem, those of all rows sum to 1.
        self.row_weights = sample_weights / (blocks.rows_per_sample * sample_weights.sum(0))
        self.width = blocks.design.width
        # Whether a whole matrix over the features is affordable as the Hessian, and not only its diagonal.
        self.has_full_hessian = self.width <= FULL_HESSIAN_SIZE and blocks.design.has_dense_rows
        # Whether there are more than two classes, and a Hessian over the weights of all of them is affordable.
        has_few_classes = loss.classifies and 1 < y.shape[1] <= FULL_HESSIAN_SIZE / self.width
        self.has_softmax_hessian = has_few_classes and self.has_full_hessian and not blocks.is_limit
        is_cross_validation = sample_weights.shape[1] > 1
        self._gaussian = gaussian_outputs(loss, y, may_be_coarse=is_cross_validation) if blocks.is_limit else None

    def zeros(self) -> Tensor:
        """Return weights that are all 0, as (width + 1, problems, outputs)."""
        return self.y.new_zeros(self.width + 1, self.row_weights.shape[1], self.y.shape[1])

    def uncentred(self, weights: Tensor) -> Tensor:
        """Convert weights for the centred features to weights for the original ones. Only the intercept changes."""
        return torch.cat([weights[:-1], weights[-1:] - torch.tensordot(self.blocks.centre, weights[:-1], 1)])

    def outputs(self, block: Block, weights: Tensor) -> Tensor:
        """Return the outputs for the block's rows, as (rows, problems, outputs)."""
        return block.rows.times(weights[:-1]) + weights[-1]

    def __call__(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return each problem's mean loss and its gradient, from one pass over the rows.

        For infinitely many copies, a row is a sample's mean, and ``_gaussian`` averages the loss over its outputs. The
        weights then also act through the outputs' variance, which adds the gradient ``by_entry``. That gradient is in
        the weights on the perturbed entries, which the block's ``mixing`` matrix, if any, turns into the features.
        """
        mean_loss, gradient = weights.new_zeros(weights.shape[1]), torch.zeros_like(weights)
        for block in self.blocks:
            y, row_weights = self.y[block.samples, None], self.row_weights[block.samples, :, None]
            outputs = self.outputs(block, weights)
            if self._gaussian is None:
                losses = (row_weights * self.loss.value(outputs, y)).sum(-1)
                slopes = row_weights * self.loss.slope(outputs, y)
            else:
                entry_weights = block.entry_weights(weights[:-1])
                losses, slopes, by_entry = self._gaussian.expectation(block, outputs, entry_weights, y, row_weights)
                gradient[:-1] += by_entry if block.mixing is None else block.mixing.transposed_times(by_entry)
            mean_loss += losses.sum(0)
            gradient[:-1] += block.rows.transposed_times(slopes)
            if self.intercept:
                gradient[-1] += slopes.sum(0)
        return mean_loss, gradient

    def loss_curvatures(self, block: Block, weights: Tensor) -> Tensor:
        """Return the loss's second derivative in each output of the block's rows, as (rows, problems, outputs)."""
        y, outputs = self.y[block.samples, None], self.outputs(block, weights)
        if self._gaussian is None:
            return self.loss.curvature(outputs, y)
        return self._gaussian.curvatures(block, outputs, block.entry_weights(weights[:-1]), y)

    def largest_output(self, weights: Tensor) -> float:
        """Return the largest magnitude of any output at these ``weights``."""
        return max(float(self.outputs(block, weights).abs().max()) for block in self.blocks)
