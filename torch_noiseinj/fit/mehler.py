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

_BATCH = 16  # orders from the first pass of quadrature; later passes take as many as came before, if they fit
_BATCH_ENTRIES = 2**24
_WIDE = 40  # noise of more than this many of the activation's spacings needs many nodes
_CHECKED = 4  # orders between the looks at which pairs are still open


def _piece(device: torch.device) -> int:
    """How many entries' quadrature nodes are held at once."""
    return 4096 if device.type == "cpu" else 32_768


def _by_quadrature(activation: Activation, h: Tensor, s: Tensor) -> Iterator[Tensor]:
    """What ``Activation.expansion`` yields, for an activation that has none."""
    size, widest = _piece(h.device), float(s.max())
    pieces = list(zip(h.flatten().split(size), s.expand_as(h).flatten().split(size), strict=True))
    orders, last_spacing = range(1, 1), math.nan
    functions: Iterator[Tensor] = iter(())  # on the rule that all entries share, from the next order on
    while True:
        count = _BATCH if activation.breaks else max(_BATCH, min(orders.stop, 1024, _BATCH_ENTRIES // h.numel()))
        orders = range(orders.stop, orders.stop + count)
        spacing = min(math.pi / (3 + math.sqrt(orders.stop)), activation.spacing / widest)
        terms, table = h.new_empty(2 + count, h.numel()), None
        for piece, out in zip(pieces, terms.split(size, 1), strict=True):
            values, nodes, weights = activation.sample(*piece, spacing=spacing)
            out[0] = (values * weights).sum(-1)
            values = values - out[0, :, None]
            out[1] = (values * values * weights).sum(-1)
            if activation.breaks:
                terms_at_nodes = itertools.islice(hermite_functions(nodes, weights * values), orders.start, orders.stop)
                out[2:] = torch.stack([each.sum(-1) for each in terms_at_nodes])
            else:  # all entries share one rule
                if spacing != last_spacing:
                    functions = itertools.islice(hermite_functions(nodes, weights), orders.start, None)
                    last_spacing = spacing
                table = torch.stack(list(itertools.islice(functions, count))) if table is None else table
                out[2:] = table @ values.T
        yield from terms[0 if orders.start == 1 else 2 :].view(-1, *h.shape)


class NoiseCovariance:
    """Each entry (j, l) is right to ``tolerance``·√(R_jj·R_ll)."""

    def __init__(self, activation: Activation, matrix: Tensor, std: float, tolerance: float) -> None:
        self.activation, self.tolerance = activation, tolerance
        norms = matrix.norm(dim=0)
        self.scales = std * norms
        self.spacings = float(self.scales.max()) / activation.spacing
        unit = matrix / norms.clamp(min=1e-300)
        self.cosines = (unit.T @ unit).clamp_(-1, 1).tril_(-1)
        self.closest = float(self.cosines.abs().max())

    def add_to(self, covariance: Tensor, h: Tensor, masses: Tensor) -> Tensor:
        """Add Σ mass·covariance of these samples to the lower triangle, and return their mean features."""
        expansion = self.activation.expansion
        terms = expansion(h, self.scales) if expansion else _by_quadrature(self.activation, h, self.scales)
        noisy = self.scales > 0  # a zero column of F stays at σ(0), even where σ jumps there
        mean, variance = torch.where(noisy, next(terms), self.activation(h)), masses @ next(terms) * noisy
        root, unexplained = masses.sqrt()[:, None], variance.clone()
        total, power, gram = (torch.zeros_like(self.cosines) for _ in range(3))
        power += self.cosines
        for order, term in enumerate(terms, 1):
            add_gram(gram.zero_(), term * root)
            total.addcmul_(power, gram)
            power *= self.cosines
            unexplained -= gram.diagonal()
            if order % _CHECKED and h.device.type != "cpu":  # a look makes the host wait
                continue
            share = (unexplained / variance.clamp(min=1e-300)).clamp(0, 1).sqrt()
            if not self.closest ** (order + 1) * float(share.max()) ** 2 > self.tolerance:
                break
            if order % _CHECKED == 0:
                power.masked_fill_(power.abs() < 1e-30, 0)  # subnormal numbers are very slow
                slow = torch.abs(power, out=gram).mul_(share).mul_(share[:, None]) > self.tolerance
                if self._integration_is_cheaper(slow, order, *h.shape):
                    rows, columns = slow.nonzero().T
                    total[rows, columns] = self._integrate(h, mean, masses, rows, columns)
                    break
        total.diagonal().copy_(variance)
        covariance += total
        return mean

    def _integration_is_cheaper(self, slow: Tensor, order: int, samples: int, width: int) -> bool:
        """Whether the ``slow`` pairs cost less than doubling the series. The figures are rough nanoseconds."""
        pairs = int(slow.sum())
        if self.activation.expansion:
            entry, pair = 5.0, 4e3
        elif self.activation.breaks:
            entry, pair = 50.0 * order, 4e5
        elif self.spacings > _WIDE:  # a pair takes nodes along one column times nodes across it
            sine = float((1 - self.cosines**2).mul_(slow).max().sqrt())
            entry, pair = self.spacings, 1e3 * self.spacings * (0.2 + self.spacings * sine)
        else:
            entry, pair = 50.0 + order, 4e4
        return pairs * samples * pair <= order * (1e5 + width**2 * (3 + samples / 80) + samples * width * entry)

    def _integrate(self, h: Tensor, mean: Tensor, masses: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Σ mass·covariance of the pairs: given v_j, feature l is σ smoothed by the rest of its noise."""
        activation, result = self.activation, h.new_zeros(len(rows))
        spacing, size = activation.spacing / float(self.scales.max()), _piece(h.device) // 4
        for start in range(0, len(rows) * len(h), size):
            index = torch.arange(start, min(start + size, len(rows) * len(h)), device=h.device)
            pair, sample = index // len(h), index % len(h)
            j, other = rows[pair], columns[pair]
            cosine, h_j, h_l = self.cosines[j, other], h[sample, j], h[sample, other]
            sine = (1 - cosine**2).sqrt()
            if not activation.breaks:  # columns that are parallel up to rounding need no smoothing
                sine = torch.where(sine < 1e-7, 0, sine)
            along, across = self.scales[other] * cosine, self.scales[other] * sine
            blurred = blurred_cuts(activation.cuts(h_l, along), (across / along)[:, None])
            v, weights = normal_rule(spacing, torch.cat([activation.cuts(h_j, self.scales[j]), blurred], -1))
            first = activation(h_j[:, None] + self.scales[j, None] * v) - mean[sample, j, None]
            second = activation.smoothed(h_l[:, None] + along[:, None] * v, across[:, None])
            values = (first * (second - mean[sample, other, None]) * weights).sum(-1)
            result.index_add_(0, pair, masses[sample] * values)
        return result
