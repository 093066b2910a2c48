"""The mean of a convex loss over the copies, with its gradient.

One objective holds several problems that share their rows and differ in how they weight the samples, as the folds of a
cross-validation do, so that one pass over the rows serves all. Weights are (width + 1, problems, outputs), and their
last row is the intercept.
"""

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj.fit.rows.blocks import Block, Blocks
from torch_noiseinj.losses import SQUARED, Loss

NODES = 16  # of the Gauss-Hermite rule that averages a loss over the Gaussian output of infinitely many copies
_NODES_FOR_SQUARED = 2  # which are exact for a quadratic
_LEAST_VARIANCE = 1e-12  # is added to an output's variance, since the gradient divides by its square root


class Objective:
    """The weighted mean loss on the rows of ``blocks``, without a penalty. Calling it gives values and gradients.

    ``sample_weights`` is (samples, problems).
    """

    def __init__(self, blocks: Blocks, y: Tensor, sample_weights: Tensor, intercept: bool, loss: Loss) -> None:
        self.blocks, self.y, self.intercept, self.loss = blocks, y, intercept, loss
        # The weight of one row of each sample. In each problem, those of all rows sum to 1.
        self.row_weights = sample_weights / (blocks.rows_per_sample * sample_weights.sum(0))
        self.width = blocks.design.width
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES_FOR_SQUARED if loss is SQUARED else NODES)
        self._nodes, self._node_weights = y.new_tensor(nodes), y.new_tensor(weights / weights.sum())

    def zeros(self) -> Tensor:
        """Return weights that are all 0, as (width + 1, problems, outputs)."""
        return self.y.new_zeros(self.width + 1, self.row_weights.shape[1], self.y.shape[1])

    def uncentred(self, weights: Tensor) -> Tensor:
        """Convert weights for the centred features to weights for the original ones. Only the intercept changes."""
        return torch.cat([weights[:-1], weights[-1:] - torch.tensordot(self.blocks.centre, weights[:-1], 1)])

    def outputs(self, block: Block, weights: Tensor) -> Tensor:
        """Return the outputs for the block's rows, as (rows, problems, outputs)."""
        return block.rows.times(weights[:-1]) + weights[-1]

    def _outputs_at_nodes(self, block: Block, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Gaussian outputs of infinitely many copies at each quadrature node, and their standard deviation.

        The nodes make the first axis of the outputs.
        """
        assert block.variances is not None
        std = block.variances.times(block.entry_weights(weights[:-1]).square()).add_(_LEAST_VARIANCE).sqrt_()
        return torch.addcmul(self.outputs(block, weights), self._nodes.view(-1, 1, 1, 1), std), std

    def _mean_over_nodes(self, values: Tensor, factors: Tensor | float = 1.0) -> Tensor:
        """Return the Gaussian expectation of factors·values, both of which are given at the quadrature nodes."""
        return torch.tensordot(self._node_weights * factors, values, 1)

    def __call__(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean loss and its gradient for each of several readouts, from one pass over the rows.

        With infinitely many copies, a sample's output is taken to be Gaussian, and its loss is averaged by quadrature.
        """
        mean_loss, gradient = weights.new_zeros(weights.shape[1]), torch.zeros_like(weights)
        for block in self.blocks:
            y, row_weights = self.y[block.samples, None], self.row_weights[block.samples, :, None]
            if block.variances is None:
                outputs = self.outputs(block, weights)
                losses, slopes = self.loss.value(outputs, y), self.loss.slope(outputs, y)
            else:  # the weights act on the loss through both the mean and the standard deviation of the output
                outputs, std = self._outputs_at_nodes(block, weights)
                losses = self._mean_over_nodes(self.loss.value(outputs, y))
                slopes_at_nodes = self.loss.slope(outputs, y)
                slopes = self._mean_over_nodes(slopes_at_nodes)
                slopes_in_std = self._mean_over_nodes(slopes_at_nodes, self._nodes)
                by_entry = block.summed_variances(row_weights * slopes_in_std / std) * block.entry_weights(weights[:-1])
                gradient[:-1] += by_entry if block.mixing is None else block.mixing.transposed_times(by_entry)
            slopes = row_weights * slopes
            mean_loss += (row_weights * losses).sum((0, 2))
            gradient[:-1] += block.rows.transposed_times(slopes)
            if self.intercept:
                gradient[-1] += slopes.sum(0)
        return mean_loss, gradient

    def loss_curvatures(self, block: Block, weights: Tensor) -> Tensor:
        """Return the loss's second derivative in each output of the block's rows, as (rows, problems, outputs)."""
        y = self.y[block.samples, None]
        if block.variances is None:
            return self.loss.curvature(self.outputs(block, weights), y)
        outputs, _ = self._outputs_at_nodes(block, weights)
        return self._mean_over_nodes(self.loss.curvature(outputs, y))
