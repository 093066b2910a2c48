"""The mean loss over infinitely many copies, whose outputs are taken to be Gaussian.

A copy's entries are perturbed independently, with the variances v_j. Its outputs c and d then have the covariance
Σ_j v_j·w_jc·w_jd. The weights act on the loss through that covariance as well as through the outputs' means.
"""

import functools
import math
from typing import NamedTuple, Protocol

import numpy as np
import scipy.linalg
import torch
from scipy.special import ndtri
from torch import Tensor

from torch_noiseinj.fit.rows.blocks import Block
from torch_noiseinj.losses import SQUARED, Loss

NODES = 16  # of the Gauss-Hermite rule that averages a loss over one Gaussian output
_NODES_FOR_SQUARED = 2  # which are exact for a quadratic
_LEAST_VARIANCE = 1e-12  # is added to an output's variance, since the gradient divides by its square root

SOFTMAX_NODES, COARSE_SOFTMAX_NODES = 256, 32  # for a fit, and for the folds that only rank candidates
_NODES_AT_ONCE = 16
_MOST_CORRELATED_CLASSES = 10  # with more, a covariance matrix for each sample costs too much, and matters little
_SHRINKAGE = 1e-3  # of each covariance toward a multiple of the identity, which keeps its Cholesky factor smooth


class Expectation(NamedTuple):
    """The mean loss of each row of a block, and its derivatives. All include the rows' weights."""

    losses: Tensor  # (rows, problems)
    slopes: Tensor  # in the outputs' means, as (rows, problems, outputs)
    through_variance: Tensor  # the gradient in the weights on the perturbed entries, through the outputs' covariance


class GaussianOutputs(Protocol):
    """A rule that averages a loss over the outputs of a block's rows, given their ``means``.

    ``entry_weights`` are the weights on the perturbed entries, as (entries, problems, outputs).
    """

    def expectation(
        self, block: Block, means: Tensor, entry_weights: Tensor, y: Tensor, row_weights: Tensor
    ) -> Expectation: ...

    def curvatures(self, block: Block, means: Tensor, entry_weights: Tensor, y: Tensor) -> Tensor: ...


class SeparateOutputs:
    """Gauss-Hermite quadrature, for a loss that is a sum over the outputs."""

    def __init__(self, loss: Loss, like: Tensor) -> None:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES_FOR_SQUARED if loss is SQUARED else NODES)
        self.loss, self.nodes, self.weights = loss, like.new_tensor(nodes), like.new_tensor(weights / weights.sum())

    def _at_nodes(self, block: Block, means: Tensor, entry_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs at each node, along a new first axis, and their standard deviation."""
        std = block.output_variances(entry_weights.square()).add_(_LEAST_VARIANCE).sqrt_()
        return torch.addcmul(means, self.nodes.view(-1, 1, 1, 1), std), std

    def expectation(
        self, block: Block, means: Tensor, entry_weights: Tensor, y: Tensor, row_weights: Tensor
    ) -> Expectation:
        """Average the loss and its slope over each Gaussian output, by quadrature.

        An output's variance is Σ_j v_j·w_j², so its std has the derivative v_j·w_j/std in the entry's weight w_j. That,
        times the loss's slope in the std, is the gradient through the variance.
        """
        outputs, std = self._at_nodes(block, means, entry_weights)
        losses = torch.tensordot(self.weights, self.loss.value(outputs, y), 1)
        slopes = self.loss.slope(outputs, y)  # at each node
        slopes_in_std = torch.tensordot(self.weights * self.nodes, slopes, 1)
        return Expectation(
            losses=(row_weights * losses).sum(-1),
            slopes=row_weights * torch.tensordot(self.weights, slopes, 1),
            through_variance=block.summed_variances(row_weights * slopes_in_std / std) * entry_weights,
        )

    def curvatures(self, block: Block, means: Tensor, entry_weights: Tensor, y: Tensor) -> Tensor:
        outputs, _ = self._at_nodes(block, means, entry_weights)
        return torch.tensordot(self.weights, self.loss.curvature(outputs, y), 1)


@functools.cache
def _normal_nodes(count: int, dimensions: int) -> np.ndarray:
    """Return evenly spread points that stand for a standard normal vector, as (count, dimensions).

    They come in opposite pairs and have exactly its covariance, so they integrate every cubic exactly.
    """
    from scipy.stats import qmc  # slow to import

    half = ndtri(qmc.Sobol(dimensions, seed=0).random(count // 2))
    half = half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half))).T
    return np.concatenate([half, -half])


class SoftmaxOutputs:
    """Quasi-Monte Carlo for the cross-entropy of more than two classes, which couples their logits.

    Moving all logits alike changes nothing, so they are described by the coordinates ``logits @ from_logits``, which
    ignore such a move. A node is a standard normal vector, and each row's ``factors`` turn it into random coordinates.
    This class is for many classes. Its coordinates are the centred logits, which it takes to be independent. It raises
    their variances so that their differences keep the right mean variance.
    """

    def __init__(self, classes: int, nodes: int, like: Tensor) -> None:
        self.from_logits = like.new_tensor(self._to_coordinates(classes))
        count = max(nodes, 2 ** math.ceil(math.log2(4 * classes)))
        self.nodes = like.new_tensor(_normal_nodes(count, self.from_logits.shape[1]))

    def _to_coordinates(self, classes: int) -> np.ndarray:
        return (np.eye(classes) - 1 / classes) * math.sqrt(classes / (classes - 1))

    def _factors(self, block: Block, weights: Tensor) -> Tensor:
        """Return what turns a standard normal node into each row's random coordinates: their standard deviations."""
        return block.output_variances(weights.square()).add_(_LEAST_VARIANCE).sqrt_()

    def _deviations(self, factors: Tensor, nodes: Tensor) -> Tensor:
        """Return how far the logits lie from their means at the ``nodes``, as (rows, problems, classes, nodes)."""
        return factors[..., None] * nodes.T

    def _products_with_nodes(self, probabilities: Tensor, nodes: Tensor) -> Tensor:
        """Sum the probabilities times the nodes, from which the loss's slopes in the factors follow."""
        return (probabilities * nodes.T).sum(-1, keepdim=True)

    def _gradient_through_variance(self, block: Block, weights: Tensor, factors: Tensor, products: Tensor) -> Tensor:
        """Return the gradient in the coordinates' ``weights`` that arises because they change the ``factors``."""
        return block.summed_variances(products[..., 0] / factors) * weights

    def _log_probabilities(self, means: Tensor, factors: Tensor, nodes: Tensor) -> Tensor:
        return (self._deviations(factors, nodes) + means[..., None]).log_softmax(-2)

    def expectation(
        self, block: Block, means: Tensor, entry_weights: Tensor, y: Tensor, row_weights: Tensor
    ) -> Expectation:
        """Average the loss and its derivatives over the nodes, a few of which are taken at a time.

        At a node, the logits are ``means`` plus deviations that are linear in the node and in the ``factors``. The
        loss's slope in the logits is probabilities - is_true, so its slope in the factors is the mean of that times the
        node.
        """
        weights, is_true = entry_weights @ self.from_logits, (y + 1) / 2  # the second is 1 only for a sample's class
        factors = self._factors(block, weights)
        log_probabilities, probabilities, products = means.new_zeros(3)  # each is a sum over the nodes
        for nodes in self.nodes.split(_NODES_AT_ONCE):
            at_nodes = self._log_probabilities(means, factors, nodes)
            log_probabilities = log_probabilities + at_nodes.sum(-1)
            probabilities = probabilities + at_nodes.exp_().sum(-1)
            products = products + self._products_with_nodes(at_nodes, nodes)
        # The true class drops out of those products, because the nodes sum to 0.
        mean_products = products * row_weights[..., None] / len(self.nodes)
        through_variance = self._gradient_through_variance(block, weights, factors, mean_products)
        return Expectation(
            losses=-(row_weights * is_true * log_probabilities).sum(-1) / len(self.nodes),
            slopes=row_weights * (probabilities / len(self.nodes) - is_true),
            through_variance=through_variance @ self.from_logits.T,
        )

    def curvatures(self, block: Block, means: Tensor, entry_weights: Tensor, y: Tensor) -> Tensor:
        factors = self._factors(block, entry_weights @ self.from_logits)
        probabilities = self._log_probabilities(means, factors, self.nodes[:_NODES_AT_ONCE]).exp_()
        return (probabilities * (1 - probabilities)).mean(-1)


class CorrelatedSoftmaxOutputs(SoftmaxOutputs):
    """The same rule for few classes. It has classes - 1 orthogonal coordinates, and their full covariance."""

    def _to_coordinates(self, classes: int) -> np.ndarray:
        return scipy.linalg.helmert(classes).T

    def _factors(self, block: Block, weights: Tensor) -> Tensor:
        """Return the Cholesky factor of each row's covariance of the coordinates."""
        covariances = _shrunk(block.output_variances(weights[..., None] * weights[..., None, :]))
        covariances.diagonal(0, -2, -1).add_(_LEAST_VARIANCE)
        return torch.linalg.cholesky_ex(covariances).L

    def _deviations(self, factors: Tensor, nodes: Tensor) -> Tensor:
        return self.from_logits @ factors @ nodes.T

    def _products_with_nodes(self, probabilities: Tensor, nodes: Tensor) -> Tensor:
        return probabilities @ nodes

    def _gradient_through_variance(self, block: Block, weights: Tensor, factors: Tensor, products: Tensor) -> Tensor:
        slopes = _shrunk(_slopes_in_covariance(factors, self.from_logits.T @ products))
        return 2 * (block.summed_variances(slopes) * weights[..., None, :]).sum(-1)


def _shrunk(matrices: Tensor) -> Tensor:
    """Move each matrix a little toward the multiple of the identity that has its trace, in place.

    This linear map is its own adjoint, so it also carries a gradient back through itself.
    """
    diagonal = matrices.diagonal(0, -2, -1)
    mean = diagonal.mean(-1, keepdim=True)
    matrices *= 1 - _SHRINKAGE
    diagonal += _SHRINKAGE * mean
    return matrices


def _slopes_in_covariance(factors: Tensor, slopes_in_factors: Tensor) -> Tensor:
    """Turn derivatives D in the Cholesky factors L into derivatives in the covariances LLᵀ (Murray, 2016).

    The result is L⁻ᵀ·M·L⁻¹, where the symmetric matrix M has half the lower triangle of LᵀD.
    """
    inner = (factors.mT @ slopes_in_factors.tril()).tril_()
    inner = (inner + inner.tril(-1).mT) / 2
    identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
    inverses = torch.linalg.solve_triangular(factors, identity, upper=False)
    return inverses.mT @ inner @ inverses


def gaussian_outputs(loss: Loss, y: Tensor, may_be_coarse: bool) -> GaussianOutputs:
    """Return the rule that suits the ``loss`` on the targets ``y``. ``may_be_coarse`` allows fewer nodes."""
    if loss.classifies and y.shape[1] > 1:
        rule = CorrelatedSoftmaxOutputs if y.shape[1] <= _MOST_CORRELATED_CLASSES else SoftmaxOutputs
        return rule(y.shape[1], COARSE_SOFTMAX_NODES if may_be_coarse else SOFTMAX_NODES, y)
    return SeparateOutputs(loss, y)
