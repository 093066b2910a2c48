"""The log-loss over the copies, from only their mean for each sample and their covariance Σ, pooled over the samples.

For Gaussian copies of a sample of class y, Jensen's inequality bounds the mean log-loss by the plain one at the logits

    o_c + v_c/2,   where   v_c = (w_c - w_y)ᵀ·Σ·(w_c - w_y)   is the variance of the difference between two logits.

That bound is convex, and costs the same for any number of copies. It is the objective of class noise at ``copies=inf``.
It also stands in for other copies where candidates are only compared. There it is damped, since it overstates a large
variance: v/2 becomes d·(√(1 + v/d) - 1), which grows only like the standard deviation.

The rows are rotated to the eigenbasis of their total covariance. A diagonal is a good Hessian there, at every ridge,
and float32 is precise enough whatever the scales of the features are.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.products import add_gram, symmetrised
from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.augment.base import has_known_distribution
from torch_noiseinj.augment.class_noise import ClassNoise, class_residuals
from torch_noiseinj.fit.iterative.curvature import InverseHessian
from torch_noiseinj.fit.memory import check_width_fits, is_poolable, pooled_bytes
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import DEFAULT_TOLERANCE
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import NOT_FINITE
from torch_noiseinj.losses import LOGISTIC, Loss
from torch_noiseinj.metrics import class_index

DAMPING = 1.0  # d in the formula above
_LEAST_SHARE = 1e-12  # stands for the share of a class that a problem lacks
_LEAST_CURVATURE = 1e-11  # of any direction, relative to the largest
_LEAST_LOG_PROBABILITY = -50  # keeps subnormal numbers, which are slow, out of the products
_EASY_DIVISOR = 3000  # at a ridge of the total variance over this, a fit still converges quickly from zero weights
_ROUNDING = {torch.float64: 1e-14, torch.float32: 1e-6}  # of the loss, relative to its size


def can_pool(design: Design, loss: Loss) -> bool:
    """Whether this module applies, and its matrices are affordable. Class noise has no other way."""
    if loss is not LOGISTIC or not (design.has_dense_rows and design.has_real_copies):
        return False
    return design.needs_labels or is_poolable(design.size(1), is_augmented=design.is_augmented)


def _gram(rows: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of the rows' outer products, in float64."""
    lower = weights.new_zeros(rows.shape[1], rows.shape[1])
    add_gram(lower, rows * weights.sqrt().to(rows)[:, None])
    return symmetrised(lower)


def _times(matrices: Tensor, by_problem: Tensor) -> Tensor:
    """Return ``matrices @ by_problem``. One matrix that all problems share takes a single product, which is faster."""
    thin = by_problem.mT.contiguous()  # a product is also faster with the thin factor first
    return (thin @ (matrices[0] if len(matrices) == 1 else matrices).mT).mT


def _moments_of_copies(design: Design, copies: float, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's mean features, and the covariance of its copies pooled by each column of ``weights``."""
    means = design.in_float64().clean_features()
    covariances = weights.new_zeros(weights.shape[1], design.width, design.width)
    if copies == math.inf:
        for samples, of_samples in design.limit(weights[:, 0], covariances[0], DEFAULT_TOLERANCE):
            means[samples] = of_samples
        return means, symmetrised(covariances[0])[None]
    shifts = torch.zeros_like(means)  # from the clean features to the mean, which are small beside any large offset
    for _, samples, features in design.chunks(0, int(copies)):
        deviations = features - means[samples].to(features)
        shifts[samples] += deviations.sum(0) / copies
        for covariance, of_samples in zip(covariances, weights[samples].T, strict=True):
            covariance += _gram(deviations.flatten(0, 1), of_samples.repeat(len(deviations)) / copies)
    return means + shifts, covariances - torch.stack([_gram(shifts, column) for column in weights.T])


def _span_of_solutions(rows: Tensor, covariances: Tensor | None) -> Tensor | None:
    """Return an orthonormal basis of a subspace that holds the best weights, or ``None`` if none is known.

    Without a covariance, or with the same variance in every direction, those lie in the span of the rows. Under a
    diagonal covariance D they have the form (D + a ridge)⁻¹·rowsᵀ·a, which the rows and one such set approximate.
    """
    directions = rows
    if covariances is not None:
        variances = covariances[0].diagonal()
        if len(covariances) > 1 or covariances.count_nonzero() > variances.count_nonzero():
            return None
        if variances.max() > variances.min():
            directions = torch.cat([rows, rows / (variances + variances.mean())])
    return torch.linalg.qr(directions.T).Q if len(directions) < rows.shape[1] else None


class DiagonalHessian(NamedTuple):
    """An estimate of the Hessian in the eigenbasis, as (width + 1, problems, 1)."""

    diagonal: Tensor

    def inverse(self, ridge: float) -> InverseHessian:
        with_ridge = self.diagonal.clone()
        with_ridge[:-1] += ridge + _LEAST_CURVATURE * self.diagonal[:-1].amax(0) + torch.finfo(with_ridge.dtype).tiny
        # L-BFGS may pass two gradients side by side, along the axis of the problems.
        return lambda gradient: gradient / with_ridge.repeat(1, gradient.shape[1] // with_ridge.shape[1], 1)


class PooledObjective:
    """The objective above, without a ridge, for one problem in each column of ``sample_weights``.

    Weights are (width + 1, problems, outputs) in the eigenbasis, and their last row is the intercept. At weights of 0
    the model predicts the class shares. ``_rows``, ``_covariances`` and ``_bases`` have a leading axis with an entry
    for each problem, or a single entry that all share.
    """

    loss, has_softmax_hessian, hessian_cost = LOGISTIC, False, 1.0

    def __init__(
        self, design: Design, targets: Targets, copies: float, sample_weights: Tensor, dtype: torch.dtype
    ) -> None:
        size, outputs = design.size(copies), targets.y.shape[1]
        check_width_fits(pooled_bytes(size, outputs, sample_weights.shape[1], design.is_augmented), size)
        weights, self.classes = sample_weights / sample_weights.sum(0), class_index(targets.y)
        self.intercept, self.rounding = targets.intercept, _ROUNDING[dtype]
        self.damping = math.inf if design.needs_labels and copies == math.inf else DAMPING
        rows, covariances, weights_of_bases = self._moments(design, targets, copies, weights)
        totals = torch.stack([_gram(rows - self.intercept * column @ rows, column) for column in weights_of_bases.T])
        if not totals.isfinite().all():
            raise ValueError(NOT_FINITE)
        variances, self._bases = torch.linalg.eigh(totals if covariances is None else totals + covariances)
        self._variances, self._rows = variances.clamp(min=0).T[..., None].to(dtype), (rows @ self._bases).to(dtype)
        self.easy_ridge = float(variances.sum(1).mean()) / _EASY_DIVISOR
        self._covariances = None if covariances is None else (self._bases.mT @ covariances @ self._bases).to(dtype)
        self._centres = (self.intercept * weights.T[:, None]).to(dtype) @ self._rows  # of each problem's rows
        self.y, self.row_weights = targets.y.to(dtype), weights.to(dtype)
        shares = (weights.T @ (targets.y + 1) / 2).clamp(_LEAST_SHARE, 1 - _LEAST_SHARE)
        self._prior = (self.intercept * (shares.logit() if outputs == 1 else shares.log()))[:, None].to(dtype)
        self._curvature = self._prior.new_zeros(weights.shape[1], 1)  # the mean one at the last evaluation

    def _moments(
        self, design: Design, targets: Targets, copies: float, weights: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the centred mean rows, the pooled covariances if any, and the sample weights behind each of those.

        Where few samples confine the best weights to a subspace, all are in a basis of it, ``_span``.
        """
        augmentation, covariances, self._span = design.augmentation, None, None
        # A covariance that holds labels, or shows where a sample lies, must not include a problem's held-out samples.
        weights = weights.mean(1, keepdim=True) if has_known_distribution(augmentation) else weights
        if augmentation is None or design.needs_labels:
            rows = design.in_float64().clean_features()
        else:
            rows, covariances = _moments_of_copies(design, copies, weights)
        self._origin = targets.centre(rows)
        rows = rows - self._origin
        if (span := _span_of_solutions(rows, covariances)) is not None:
            self._span, rows = span, rows @ span
            covariances = None if covariances is None else span.T * covariances.diagonal(dim1=1, dim2=2) @ span[None]
        if isinstance(augmentation, ClassNoise):
            factors = (augmentation.strength * class_residuals(rows, self.classes, column) for column in weights.T)
            covariances = torch.stack([_gram(factor, torch.ones_like(weights[:, 0])) for factor in factors])
        return rows, covariances, weights

    def zeros(self) -> Tensor:
        return self.y.new_zeros(self._rows.shape[2] + 1, self.row_weights.shape[1], self.y.shape[1])

    def _logits(self, weights: Tensor) -> Tensor:
        """Return the logits of the mean rows, as (problems, samples, outputs)."""
        by_problem = weights[:-1].transpose(0, 1)
        intercepts = self._prior + weights[-1][:, None] - self._centres @ by_problem
        return intercepts + _times(self._rows, by_problem)

    def largest_output(self, weights: Tensor) -> float:
        return float((self._logits(weights) - self._prior).abs().max())

    def uncentred(self, weights: Tensor) -> Tensor:
        """Convert weights to the original features, in float64."""
        by_problem = weights[:-1].transpose(0, 1)
        intercepts = (self._prior + weights[-1][:, None] - self._centres @ by_problem).double()
        original = _times(self._bases, by_problem.double())
        original = original if self._span is None else self._span @ original
        return torch.cat([original, intercepts - self._origin[None] @ original], 1).transpose(0, 1)

    def _margins(self, variances: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return what the ``variances`` v add to the logits of wrong classes, and twice its derivative in v."""
        if self.damping == math.inf:
            return variances / 2, 1.0
        roots = (1 + variances / self.damping).sqrt()
        return variances / (1 + roots), 1 / roots

    def __call__(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return each problem's mean loss and its gradient."""
        check_wanted()
        logits, row_weights = self._logits(weights), self.row_weights.T[..., None]
        is_binary, by_problem = logits.shape[-1] == 1, weights[:-1].transpose(0, 1)
        if self._covariances is not None:
            scattered = _times(self._covariances, by_problem)  # Σ·w
            products = by_problem.mT @ scattered
            squares = products.diagonal(dim1=1, dim2=2)
            # The variance of the only logit, or of the difference between each two.
            variances = products if is_binary else squares[:, None] + squares[..., None] - products - products.mT
            margins, margin_slopes = self._margins(variances.clamp(min=0))
            logits += -self.y * margins if is_binary else margins[:, self.classes]
        if is_binary:
            losses, slopes = LOGISTIC.value(logits, self.y), LOGISTIC.slope(logits, self.y)
            misses = slopes.abs()  # the probability of the wrong classes
        else:
            true_classes = self.classes.expand(len(logits), -1)[..., None]
            log_probabilities = logits.log_softmax(-1)
            losses = -log_probabilities.gather(-1, true_classes)
            slopes = log_probabilities.clamp_(min=_LEAST_LOG_PROBABILITY).exp_().scatter_(-1, true_classes, 0)
            misses = slopes.sum(-1, keepdim=True)  # unlike 1 - the true class's probability, this stays precise
            losses = losses.where(misses > 0.5, -(-misses).log1p())
            slopes.scatter_(-1, true_classes, -misses)
        slopes *= row_weights
        curvatures = misses * (1 - misses) if is_binary else misses * (2 - misses) / logits.shape[-1]
        self._curvature = (row_weights * curvatures).sum(1)
        of_intercept = slopes.sum(1, keepdim=True)
        gradient = _times(self._rows.mT, slopes) - self._centres.mT * of_intercept
        if self._covariances is not None and is_binary:
            gradient += scattered * margin_slopes * (row_weights * misses).sum(1, keepdim=True)
        elif self._covariances is not None:
            of_pairs = torch.zeros_like(products).index_add_(1, self.classes, slopes) * margin_slopes
            of_pairs = of_pairs + of_pairs.mT
            gradient += scattered @ (of_pairs.sum(-1).diag_embed() - of_pairs)
        gradient = torch.cat([gradient.transpose(0, 1), self.intercept * of_intercept.transpose(0, 1)])
        return (row_weights * losses).sum((1, 2)), gradient

    def hessian(self, weights: Tensor, softmax: bool = False) -> DiagonalHessian:
        """Return the variance in each direction, times the loss's mean curvature where it was last evaluated."""
        curvature = self._curvature.clamp(min=_LEAST_CURVATURE)
        return DiagonalHessian(torch.cat([self._variances * curvature, curvature[None]]))
