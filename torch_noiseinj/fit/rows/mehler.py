"""The covariance of the features under Gaussian input noise, to a stated tolerance.

Feature j of a copy is σ(h_j + s_j·v_j), where s_j = std·‖f_j‖ and the v_j are standard normal with the
cosines C of F's columns as correlations. By Mehler's formula the covariance of features j and l is
Σ_m C_jl^m·c_mj·c_ml, over their Hermite coefficients c_m. After m terms the rest is at most
|C_jl|^(m+1)·√(t_j·t_l), where t is the variance that the terms have not yet explained. That bound ends the
series. It falls slowly for nearly parallel columns, so those few pairs are integrated directly instead.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_noiseinj._util.products import add_gram
from torch_noiseinj._util.quadrature import blurred_cuts, normal_rule
from torch_noiseinj.activations import Activation, hermite_functions

# Hermite coefficients that need quadrature are computed for a batch of orders at once, within these limits.
_FIRST_ORDERS, _MOST_ORDERS, _MOST_COEFFICIENTS = 16, 1024, 2**24
_CHECK_INTERVAL = 4  # orders between the checks of which pairs of features have not converged
_NEGLIGIBLE_POWER = 1e-30  # smaller powers of a cosine become 0, since subnormal numbers are very slow
_PARALLEL_SINE = 1e-7  # columns with a smaller sine between them are parallel up to rounding
_WIDE_NOISE = 40  # noise whose std is more than this many of the activation's node spacings needs many nodes

# Rough times in nanoseconds, which decide between more terms and direct integration. They affect only the speed.
_NS_PER_ORDER = 1e5  # of the series, whatever its size
_NS_PER_PAIR_AND_ORDER = 3  # for updating the sum
_SAMPLES_PER_NS = 80  # in the Gram product of one pair and one order


def _entries_at_once(device: torch.device) -> int:
    """Return for how many pre-activations the quadrature nodes are held in memory at the same time."""
    return 4096 if device.type == "cpu" else 32_768


def _batches_of_orders(activation: Activation, entries: int, largest_std: float) -> Iterator[tuple[range, float]]:
    """Yield without end the Hermite orders 1, 2, 3, ... in batches, each with the node spacing that it needs.

    For a smooth activation, a batch holds as many orders as came before it, within limits for the memory of that many
    ``entries``. With kinks or jumps each order is costly, so the batches stay small.
    """
    first_order = 1
    while True:
        count = _FIRST_ORDERS
        if not activation.breaks:
            count = max(count, min(first_order, _MOST_ORDERS, _MOST_COEFFICIENTS // entries))
        orders = range(first_order, first_order + count)
        # The nodes must resolve both the oscillation of the highest Hermite function and the activation.
        yield orders, min(math.pi / (3 + math.sqrt(orders.stop)), activation.spacing / largest_std)
        first_order = orders.stop


def _integrated_terms(
    activation: Activation, h: Tensor, stds: Tensor, orders: range, spacing: float, table: Tensor | None
) -> Tensor:
    """Integrate the mean, the variance and the Hermite coefficients of these ``orders`` of σ(h + stds·v).

    The result stacks them as (2 + orders, *h.shape). ``table`` has the weighted Hermite functions, as (orders, nodes),
    if all entries of ``h`` share their nodes. It is ``None`` if each has its own, around σ's kinks and jumps.
    """
    at_once = _entries_at_once(h.device)
    terms = h.new_empty(2 + len(orders), h.numel())
    h_pieces, std_pieces = h.flatten().split(at_once), stds.expand_as(h).flatten().split(at_once)
    for h_piece, std_piece, out in zip(h_pieces, std_pieces, terms.split(at_once, 1), strict=True):
        values, nodes, weights = activation.sample(h_piece, std_piece, spacing)
        out[0] = (values * weights).sum(-1)  # the mean
        deviations = values - out[0, :, None]
        out[1] = (deviations * deviations * weights).sum(-1)  # the variance
        if table is None:
            at_nodes = itertools.islice(hermite_functions(nodes, weights * deviations), orders.start, orders.stop)
            out[2:] = torch.stack([summands.sum(-1) for summands in at_nodes])
        else:
            out[2:] = table @ deviations.T
    return terms.view(-1, *h.shape)


def _expansion_by_quadrature(activation: Activation, h: Tensor, stds: Tensor) -> Iterator[Tensor]:
    """Yield the mean and the variance of σ(h + stds·v) for a standard normal v, and then its Hermite coefficients.

    The coefficients go on without end from order 1, and everything has the shape of ``h``. This stands in for
    ``Activation.expansion`` where an activation has no closed form.
    """
    previous_spacing = None
    for batch_number, (orders, spacing) in enumerate(_batches_of_orders(activation, h.numel(), float(stds.max()))):
        table = None
        if not activation.breaks:  # all entries share their nodes, and so the Hermite functions at those nodes
            if spacing != previous_spacing:  # otherwise the recurrence goes on from the previous batch
                nodes, weights = normal_rule(spacing, cuts=h.new_empty(0))
                coming_functions = itertools.islice(hermite_functions(nodes, weights), orders.start, None)
                previous_spacing = spacing
            table = torch.stack([next(coming_functions) for _ in orders])
        mean, variance, *coefficients = _integrated_terms(activation, h, stds, orders, spacing, table)
        yield from [mean, variance, *coefficients] if batch_number == 0 else coefficients


class NoiseCovariance:
    """Computes the covariance R of the features σ(x·matrix) when Gaussian noise of that ``std`` is added to x.

    Each entry R_jl is right to ``tolerance``·√(R_jj·R_ll).
    """

    def __init__(self, activation: Activation, matrix: Tensor, std: float, tolerance: float) -> None:
        self.activation, self.tolerance = activation, tolerance
        norms = matrix.norm(dim=0)
        self.stds = std * norms  # of the noise in each pre-activation
        self.std_in_spacings = float(self.stds.max()) / activation.spacing
        unit_columns = matrix / norms.clamp(min=1e-300)
        self.cosines = (unit_columns.T @ unit_columns).clamp_(-1, 1).tril_(-1)
        self.largest_cosine = float(self.cosines.abs().max())

    def add_to(self, covariance: Tensor, h: Tensor, sample_weights: Tensor) -> Tensor:
        """Add each sample's covariance, times its weight, to the lower triangle of ``covariance``.

        ``h`` holds the samples' clean pre-activations. Return their mean features under the noise.

        Each order of Mehler's series adds cosines^order times the Gram matrix of that order's Hermite coefficients to
        ``total``. The series ends once its rest is within the tolerance for all pairs of features, or once it is
        cheaper to integrate the remaining pairs directly.
        """
        expansion = self.activation.expansion
        terms = expansion(h, self.stds) if expansion else _expansion_by_quadrature(self.activation, h, self.stds)
        is_noisy = self.stds > 0  # a zero column of F stays at σ(0), even where σ jumps there
        mean = torch.where(is_noisy, next(terms), self.activation(h))
        variance = sample_weights @ next(terms) * is_noisy
        root_weights = sample_weights.sqrt()[:, None]
        unexplained = variance.clone()  # the part of each feature's variance that the orders so far leave
        cosine_power = self.cosines.clone()  # to the power of the next order
        total, gram = torch.zeros_like(self.cosines), torch.zeros_like(self.cosines)
        for order, coefficients in enumerate(terms, 1):
            add_gram(gram.zero_(), coefficients * root_weights)
            total.addcmul_(cosine_power, gram)
            cosine_power *= self.cosines
            unexplained -= gram.diagonal()
            is_checked = order % _CHECK_INTERVAL == 0
            if not is_checked and h.device.type != "cpu":  # each look at the result makes the host wait for a GPU
                continue
            unexplained_std = (unexplained / variance.clamp(min=1e-300)).clamp(0, 1).sqrt()  # relative to the whole
            largest_rest = self.largest_cosine ** (order + 1) * float(unexplained_std.max()) ** 2
            if not largest_rest > self.tolerance:  # NaN ends the series too
                break
            if is_checked:
                cosine_power.masked_fill_(cosine_power.abs() < _NEGLIGIBLE_POWER, 0)
                error_bounds = torch.abs(cosine_power, out=gram).mul_(unexplained_std).mul_(unexplained_std[:, None])
                unconverged = error_bounds > self.tolerance
                if self._integration_is_cheaper(unconverged, order, *h.shape):
                    rows, columns = unconverged.nonzero().T
                    total[rows, columns] = self._integrate_pairs(h, mean, sample_weights, rows, columns)
                    break
        total.diagonal().copy_(variance)
        covariance += total
        return mean

    def _rough_times(self, unconverged: Tensor, order: int) -> tuple[float, float]:
        """Return rough nanoseconds for one sample: of one Hermite coefficient, and of integrating one pair of features.

        The figures affect only the speed. ``unconverged`` marks the pairs that would be integrated. Under wide noise,
        both times grow with the number of nodes, which is in proportion to ``std_in_spacings``.
        """
        if self.activation.expansion:  # the coefficients have a closed form
            return 5.0, 4e3
        if self.activation.breaks:  # each entry needs nodes of its own
            return 50.0 * order, 4e5
        if self.std_in_spacings <= _WIDE_NOISE:
            return 50.0 + order, 4e4
        # A pair takes the nodes along one column times the nodes across it.
        largest_sine = float((1 - self.cosines**2).mul_(unconverged).max().sqrt())
        return self.std_in_spacings, 1e3 * self.std_in_spacings * (0.2 + self.std_in_spacings * largest_sine)

    def _integration_is_cheaper(self, unconverged: Tensor, order: int, samples: int, width: int) -> bool:
        """Whether integrating the ``unconverged`` pairs of features takes less time than ``order`` more terms."""
        coefficient_time, pair_time = self._rough_times(unconverged, order)
        gram_time = width**2 * (_NS_PER_PAIR_AND_ORDER + samples / _SAMPLES_PER_NS)
        term_time = _NS_PER_ORDER + gram_time + samples * width * coefficient_time
        return int(unconverged.sum()) * samples * pair_time <= order * term_time

    def _integrate_pairs(
        self, h: Tensor, mean: Tensor, sample_weights: Tensor, rows: Tensor, columns: Tensor
    ) -> Tensor:
        """Return the covariance of features ``rows[i]`` and ``columns[i]`` for each i, as a weighted sum over samples.

        The quadrature runs over the standardised noise v of the first feature. The second feature's noise is along·v,
        plus an independent part of the std ``across``. So given v, its mean is σ smoothed by that part. All
        combinations of a pair and a sample are numbered, and integrated a batch at a time.
        """
        activation, covariances = self.activation, h.new_zeros(len(rows))
        spacing, at_once = activation.spacing / float(self.stds.max()), _entries_at_once(h.device) // 4
        for start in range(0, len(rows) * len(h), at_once):
            index = torch.arange(start, min(start + at_once, len(rows) * len(h)), device=h.device)
            pair, sample = index // len(h), index % len(h)
            first, second = rows[pair], columns[pair]
            cosine, h_first, h_second = self.cosines[first, second], h[sample, first], h[sample, second]
            sine = (1 - cosine**2).sqrt()
            if not activation.breaks:  # parallel columns need no smoothing
                sine = torch.where(sine < _PARALLEL_SINE, 0, sine)
            along, across = self.stds[second] * cosine, self.stds[second] * sine
            second_cuts = blurred_cuts(activation.cuts(h_second, along), (across / along)[:, None])
            v, weights = normal_rule(spacing, torch.cat([activation.cuts(h_first, self.stds[first]), second_cuts], -1))
            first_values = activation(h_first[:, None] + self.stds[first, None] * v)
            second_values = activation.smoothed(h_second[:, None] + along[:, None] * v, across[:, None])
            products = (first_values - mean[sample, first, None]) * (second_values - mean[sample, second, None])
            covariances.index_add_(0, pair, sample_weights[sample] * (products * weights).sum(-1))
        return covariances
