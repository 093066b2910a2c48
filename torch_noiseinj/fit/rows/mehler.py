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

# Hermite coefficients that need quadrature are computed for a batch of orders at once. Later batches hold as many
# orders as came before them, within these limits.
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


def _expansion_by_quadrature(activation: Activation, h: Tensor, stds: Tensor) -> Iterator[Tensor]:
    """Yield the mean and the variance of σ(h + stds·v) for a standard normal v, and then its Hermite coefficients.

    The coefficients go on without end from order 1, and everything has the shape of ``h``. This stands in for
    ``Activation.expansion`` where an activation has no closed form.
    """
    piece_size, largest_std = _entries_at_once(h.device), float(stds.max())
    pieces = list(zip(h.flatten().split(piece_size), stds.expand_as(h).flatten().split(piece_size), strict=True))
    orders, last_spacing = range(1, 1), math.nan
    # A smooth activation uses the same nodes for all entries. These are the coming orders' Hermite functions at them.
    shared_functions: Iterator[Tensor] = iter(())
    while True:
        count = _FIRST_ORDERS
        if not activation.breaks:
            count = max(count, min(orders.stop, _MOST_ORDERS, _MOST_COEFFICIENTS // h.numel()))
        orders = range(orders.stop, orders.stop + count)
        # The nodes must resolve both the oscillation of the highest Hermite function and the activation.
        spacing = min(math.pi / (3 + math.sqrt(orders.stop)), activation.spacing / largest_std)
        terms, table = h.new_empty(2 + count, h.numel()), None  # the mean, the variance, and the coefficients
        for piece, out in zip(pieces, terms.split(piece_size, 1), strict=True):
            values, nodes, weights = activation.sample(*piece, spacing=spacing)
            out[0] = (values * weights).sum(-1)
            deviations = values - out[0, :, None]
            out[1] = (deviations * deviations * weights).sum(-1)
            if activation.breaks:  # each entry has nodes of its own, around its kinks and jumps
                at_nodes = itertools.islice(hermite_functions(nodes, weights * deviations), orders.start, orders.stop)
                out[2:] = torch.stack([summands.sum(-1) for summands in at_nodes])
                continue
            if spacing != last_spacing:
                shared_functions = itertools.islice(hermite_functions(nodes, weights), orders.start, None)
                last_spacing = spacing
            if table is None:
                table = torch.stack(list(itertools.islice(shared_functions, count)))
            out[2:] = table @ deviations.T
        yield from terms[0 if orders.start == 1 else 2 :].view(-1, *h.shape)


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
        """
        expansion = self.activation.expansion
        terms = expansion(h, self.stds) if expansion else _expansion_by_quadrature(self.activation, h, self.stds)
        is_noisy = self.stds > 0  # a zero column of F stays at σ(0), even where σ jumps there
        mean = torch.where(is_noisy, next(terms), self.activation(h))
        variance = sample_weights @ next(terms) * is_noisy
        root_weights, unexplained = sample_weights.sqrt()[:, None], variance.clone()
        total, gram, cosine_power = torch.zeros_like(self.cosines), torch.zeros_like(self.cosines), self.cosines.clone()
        for order, coefficients in enumerate(terms, 1):
            add_gram(gram.zero_(), coefficients * root_weights)
            total.addcmul_(cosine_power, gram)
            cosine_power *= self.cosines
            unexplained -= gram.diagonal()
            is_checked = order % _CHECK_INTERVAL == 0
            if not is_checked and h.device.type != "cpu":  # each look at the result makes the host wait for a GPU
                continue
            unexplained_std = (unexplained / variance.clamp(min=1e-300)).clamp(0, 1).sqrt()  # relative to the whole
            if not self.largest_cosine ** (order + 1) * float(unexplained_std.max()) ** 2 > self.tolerance:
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

    def _unit_times(self, unconverged: Tensor, order: int) -> tuple[float, float]:
        """Return rough nanoseconds, for one sample: of one Hermite coefficient, and of integrating one pair."""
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
        coefficient_time, pair_time = self._unit_times(unconverged, order)
        gram_time = width**2 * (_NS_PER_PAIR_AND_ORDER + samples / _SAMPLES_PER_NS)
        term_time = _NS_PER_ORDER + gram_time + samples * width * coefficient_time
        return int(unconverged.sum()) * samples * pair_time <= order * term_time

    def _integrate_pairs(
        self, h: Tensor, mean: Tensor, sample_weights: Tensor, rows: Tensor, columns: Tensor
    ) -> Tensor:
        """Return the covariance of features ``rows[i]`` and ``columns[i]`` for each i, as a weighted sum over samples.

        The quadrature runs over the noise v of the first feature. Given v, the second feature's mean is σ smoothed by
        the part of its noise that is independent of v.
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
