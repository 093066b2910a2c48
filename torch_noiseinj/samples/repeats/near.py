"""Finding samples that are near duplicates of each other, as after rounding, resizing, or measuring a subject again.

Such a sample's k nearest neighbours are its duplicates, and then comes a *gap*: the next one is much further away.
The *ratio* of a gap is d_k / d_{k+1}, where d_k is the distance to the k-th neighbour, so a wide gap has a small ratio.

Among samples that are spread evenly in D dimensions, the steps s_k = k·log(d_{k+1}/d_k) are independent, and
exponential with the mean 1/D. So whatever D is, the chance that a step is at least s times the sum of the next w steps
is (1 + s)^-w. That is a gap's p-value. Gaps count only if it is small, and if they become far rarer once each column is
shuffled. The gaps that come from discrete columns survive the shuffling.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj.samples.partitions import linked
from torch_noiseinj.samples.repeats.exact import equal_rows
from torch_noiseinj.samples.repeats.inputs import Comparable
from torch_noiseinj.samples.repeats.vectors import HELD_ENTRIES, as_vectors, column_scales

# A cluster of duplicates has at most so many rows, and at most these shares of all rows and of its class. A larger one
# is part of the data's shape, such as a tight class, and could not be held out.
_LARGEST_CLUSTER, _LARGEST_SHARE_OF_ROWS, _LARGEST_SHARE_OF_CLASS = 500, 1 / 8, 0.4
_LARGEST_MERGED = 2  # times those limits: two clusters may merge, but a long chain of pairs is no set of duplicates

_FOLLOWING_STEPS = 20  # w in the formula above
# Squared distances are raised to at least this share of the typical squared norm, below which they are mere rounding,
# plus a tiny number that keeps them above 0.
_RELATIVE_ROUNDING, _TINY = 1e-12, 1e-200

_SAMPLED_ROWS = 1000  # the neighbours of so many random rows decide whether all rows are searched
# The full search compares only the rows within a cell of nearby rows. It is repeated for several random divisions into
# cells, since one division may separate a pair.
_CELL_ROWS, _DIVISIONS = 4096, 3
# Duplicates are common, or rare, if this share of the rows has one. Still rarer ones are not sought, since they can
# change the error rate by no more than their share.
_COMMON, _RARE = 0.3, 0.005
_DUPLICATE_DISTANCE_QUANTILE = 0.95  # of the distances between known duplicates; see ``_pairs_at_one_scale``

# Fewer clusters than this, with at least so many neighbours each, may be regimes of the data instead of duplicates.
_MANY_CLUSTERS, _LARGE_CLUSTER = 25, 10
_TIGHT_ENOUGH = 0.15  # such clusters are duplicates only if the ratio of their gaps is at most this
_MOST_ROWS, _TIGHT_ENOUGH_FOR_MOST_ROWS = 0.7, 0.05  # a stricter ratio, where more than this share of rows lies in them
_SHRINKAGE_IN_REGIMES = 3  # within regimes, only clusters that are so many times smaller are sought


class _Criterion(NamedTuple):
    """Conditions under which the gaps in a data set count as evidence of near duplicates."""

    ratio: float  # the distance before a gap is at most this share of the distance after it
    false_discovery_rate: float  # of the rows that pass, at most this share are expected to pass by chance
    least_share: float  # more than this share of all rows must pass
    least_clusters: int = 0  # the rows that pass must form at least so many clusters


_CRITERIA = (
    # Ordinary data, such as handwriting, has some narrow gaps, often around its few classes. So narrow gaps count only
    # if many rows have one, and the narrowest only if there are many clusters.
    _Criterion(0.85, 0.2, _COMMON, least_clusters=_MANY_CLUSTERS),
    _Criterion(0.5, 0.2, _COMMON),
    _Criterion(0.25, 0.01, _RARE),
    _Criterion(0.05, 0.01, _RARE),
)


class _Gaps(NamedTuple):
    """The nearest neighbours of some rows, and the gap in distance after each neighbour.

    ``vectors`` holds all samples. The other arrays have the shape (rows, k), from the nearest neighbour on.
    """

    vectors: np.ndarray
    neighbours: np.ndarray  # as indices into ``vectors``
    distances: np.ndarray
    ratios: np.ndarray  # d_k / d_{k+1}
    p_values: np.ndarray  # the chance of such a gap among independent samples, corrected for the search over k

    def most_significant(self, ratio: float) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each row, the p-value of its most significant gap, and the number of neighbours before that gap.

        Only the gaps with d_k / d_{k+1} at most ``ratio`` count. The p-value is infinite if the row has none, or if the
        last two neighbours before the gap are not near each other.
        """
        p_values = np.where(self.ratios <= ratio, self.p_values, np.inf)
        rows, last = np.arange(len(p_values)), p_values.argmin(1)
        # Duplicates are near each other too. The neighbours of a point on a grid are not, though a gap follows them.
        last_neighbours = self.vectors[self.neighbours[rows, last]]
        previous_neighbours = self.vectors[self.neighbours[rows, np.maximum(last - 1, 0)]]
        separations = np.linalg.norm(last_neighbours - previous_neighbours, axis=1)
        are_close = separations * self.ratios[rows, last] <= ratio * self.distances[rows, last]
        return np.where(are_close, p_values[rows, last], np.inf), last + 1


def _nearest_neighbours(vectors: Tensor, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the ``count`` nearest other ``vectors`` to each of ``rows``, and the distances to them.

    Both have the shape (rows, count), from the nearest on. No distance is 0.
    """
    squared_norms = vectors.square().sum(1)
    nearest = []
    for chunk in np.array_split(rows, math.ceil(len(rows) * len(vectors) / HELD_ENTRIES)):
        # These squared distances lack the row's own squared norm, which does not change their order.
        partial_squares = torch.addmm(squared_norms, vectors[chunk], vectors.T, alpha=-2)
        partial_squares[np.arange(len(chunk)), chunk] = np.inf  # a row is not its own neighbour
        nearest.append(partial_squares.topk(count, largest=False))
    neighbours = torch.cat([top.indices for top in nearest]).numpy()
    squares = torch.cat([top.values for top in nearest]).numpy() + squared_norms.numpy()[rows, None]
    rounding = _RELATIVE_ROUNDING * float(squared_norms.median()) + _TINY
    return neighbours, np.sqrt(np.maximum(squares, rounding))


def _gaps(vectors: Tensor, rows: np.ndarray, most_neighbours: np.ndarray) -> _Gaps:
    """Find the nearest neighbours of ``rows`` among all ``vectors``, and the p-value of the gap in distance after each.

    ``most_neighbours`` says for each of the rows how many neighbours may come before a gap. Later gaps get an infinite
    p-value.
    """
    window = min(_FOLLOWING_STEPS, len(vectors) // 2)
    count = max(1, min(int(most_neighbours.max()), len(vectors) - window - 2))
    neighbours, distances = _nearest_neighbours(vectors, rows, count + window + 1)
    k = np.arange(1, distances.shape[1])
    ratios = distances[:, :-1] / distances[:, 1:]
    steps = -k * np.log(ratios)
    totals = steps.cumsum(1)
    # On a grid many distances are equal, and would suggest more dimensions than there are. Hence the lower bound.
    following_steps = np.maximum(totals[:, window:] - totals[:, :count], window / vectors.shape[1])
    p_values = (1 + steps[:, :count] / following_steps) ** -window
    p_values = p_values * (k * (k + 1))[:count]  # Bonferroni's correction, with the weights 1/k(k+1), which add up to 1
    p_values[k[:count] > most_neighbours[:, None]] = np.inf
    return _Gaps(vectors.numpy(), neighbours[:, :count], distances[:, :count], ratios[:, :count], p_values)


def _gaps_of_random_rows(vectors: Tensor, most_neighbours: np.ndarray) -> _Gaps:
    """Return the gaps around a fixed random subset of the rows, as a cheap test of whether there are duplicates."""
    rows = np.random.default_rng(0).permutation(len(vectors))[:_SAMPLED_ROWS]
    return _gaps(vectors, rows, most_neighbours[rows])


def _gaps_after_shuffling(inputs: Comparable, most_neighbours: np.ndarray, scales: np.ndarray) -> _Gaps:
    """Return the gaps that chance alone gives: those around random rows once each column is shuffled separately."""
    shuffled = inputs.shuffled(np.random.default_rng(0))
    distinct = np.unique(equal_rows(shuffled))
    return _gaps_of_random_rows(as_vectors(shuffled.select(distinct), scales), most_neighbours[distinct])


def _significance_threshold(p_values: np.ndarray, false_discovery_rate: float) -> float:
    """Return the Benjamini-Hochberg threshold up to which ``p_values`` are significant, or 0 if none is."""
    bounds = false_discovery_rate * np.arange(1, len(p_values) + 1) / len(p_values)
    return float(bounds[np.sort(p_values) <= bounds].max(initial=0))


def _cells(vectors: Tensor, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Divide ``rows`` into cells of at most ``_CELL_ROWS`` nearby rows, by halving them along random directions."""
    if len(rows) <= _CELL_ROWS:
        yield rows
        return
    positions = vectors.numpy()[rows] @ rng.standard_normal(vectors.shape[1])
    for half in np.array_split(rows[np.argsort(positions)], 2):
        yield from _cells(vectors, half, rng)


def _search_all_rows(
    vectors: Tensor, most_neighbours: np.ndarray, ratio: float, largest_p_value: float, radius: float
) -> Iterator[np.ndarray]:
    """Search all rows for near duplicates, and yield the pairs as arrays of indices with the shape (2, pairs).

    A row that has a gap in its neighbours' distances, within ``ratio`` and ``largest_p_value``, is paired with every
    neighbour before that gap. Any other row is paired with its nearest neighbour, if that lies within ``radius``.
    """
    rng = np.random.default_rng(0)
    for _ in range(1 if len(vectors) <= _CELL_ROWS else _DIVISIONS):
        for cell in _cells(vectors, np.arange(len(vectors)), rng):
            gaps = _gaps(vectors[cell], np.arange(len(cell)), most_neighbours[cell])
            p_values, counts = gaps.most_significant(ratio)
            has_one_within_radius = (gaps.distances[:, 0] < radius) & (most_neighbours[cell] > 0)
            counts = np.select([p_values <= largest_p_value, has_one_within_radius], [counts, 1], default=0)
            rows, ranks = np.nonzero(np.arange(gaps.ratios.shape[1]) < counts[:, None])
            yield np.array([cell[rows], cell[gaps.neighbours[rows, ranks]]])


def _are_regimes(clusters: float, typical_neighbours: int, typical_ratio: float, share_of_rows: float) -> bool:
    """Return whether clusters of samples are so few, large and loose that they are regimes of the data, not duplicates.

    ``typical_ratio`` is a cluster's width over its distance to other samples. ``share_of_rows`` lie in the clusters.
    """
    largest_ratio = _TIGHT_ENOUGH_FOR_MOST_ROWS if share_of_rows > _MOST_ROWS else _TIGHT_ENOUGH
    return clusters < _MANY_CLUSTERS and typical_neighbours >= _LARGE_CLUSTER and typical_ratio > largest_ratio


def _is_far_above(count: int, expected: float) -> bool:
    """Return whether a ``count`` exceeds twice its ``expected`` value by three Poisson standard deviations."""
    return count > 2 * expected + 3 * expected**0.5


def _pairs_at_one_scale(inputs: Comparable, most_neighbours: np.ndarray, scales: np.ndarray) -> Iterator[np.ndarray]:
    """Yield pairs of near duplicates, as index arrays (2, pairs), with the numeric columns divided by ``scales``.

    The criteria are tried in turn on a random subset of the rows. With the first one that enough rows pass, and far
    more than in shuffled data, all rows are searched. ``most_neighbours`` limits each sample's number of duplicates.
    """
    vectors = as_vectors(inputs, scales)
    sampled_gaps = _gaps_of_random_rows(vectors, most_neighbours)
    gaps_by_chance = functools.cache(lambda: _gaps_after_shuffling(inputs, most_neighbours, scales))
    for criterion in _CRITERIA:
        p_values, counts = sampled_gaps.most_significant(criterion.ratio)
        threshold = _significance_threshold(p_values, criterion.false_discovery_rate)
        passes = p_values <= threshold
        # A row with k duplicates is 1/(k + 1) of a cluster.
        clusters = len(vectors) * np.mean(np.where(passes, 1 / (counts + 1), 0))
        if passes.mean() <= criterion.least_share or clusters < criterion.least_clusters:
            continue

        duplicate_counts = counts[passes]
        typical_count = int(np.median(duplicate_counts))
        typical_ratio = np.median(sampled_gaps.ratios[passes, duplicate_counts - 1])
        if _are_regimes(clusters, typical_count, typical_ratio, passes.mean()):
            # Regimes will come again in new data, so they are no repeats. But there may be duplicates within them.
            fewer_neighbours = np.minimum(most_neighbours, typical_count // _SHRINKAGE_IN_REGIMES)
            yield from _pairs_at_one_scale(inputs, fewer_neighbours, scales)
            return

        passes_by_chance = gaps_by_chance().most_significant(criterion.ratio)[0] <= threshold
        if _is_far_above(passes.sum(), passes_by_chance.mean() * len(passes)):
            # Search for clusters of up to twice the largest size that the subset showed.
            searched_neighbours = np.minimum(most_neighbours, 2 * duplicate_counts.max() + 1)
            # Where duplicates are common, some lie too near another sample to show a gap. They are as near to each
            # other as the duplicates that do show one.
            widths = sampled_gaps.distances[passes, duplicate_counts - 1]
            radius = np.quantile(widths, _DUPLICATE_DISTANCE_QUANTILE) if criterion.least_share == _COMMON else 0
            yield from _search_all_rows(vectors, searched_neighbours, criterion.ratio, threshold, float(radius))
            return


def near_pairs(inputs: Comparable, class_sizes: np.ndarray | None) -> np.ndarray:
    """Return the indices of the pairs of near duplicates, as (2, pairs), among ``inputs`` of which no two are equal.

    ``class_sizes`` has the number of samples in each sample's class, if there are classes. Pairs that chain into a
    cluster too large to be held out are dropped.
    """
    largest_cluster = np.full(inputs.samples, min(_LARGEST_CLUSTER, _LARGEST_SHARE_OF_ROWS * inputs.samples))
    if class_sizes is not None:
        largest_cluster = np.minimum(largest_cluster, _LARGEST_SHARE_OF_CLASS * class_sizes)
    most_neighbours = largest_cluster.astype(int) - 1
    batches_of_pairs = [np.empty((2, 0), int)]
    if most_neighbours.max() > 0:
        for scales in column_scales(inputs.numbers):
            batches_of_pairs += _pairs_at_one_scale(inputs, most_neighbours, scales)
    pairs = np.hstack(batches_of_pairs)
    clusters = linked(inputs.samples, *pairs)
    is_too_large = np.bincount(clusters)[clusters] > _LARGEST_MERGED * largest_cluster
    return pairs[:, ~is_too_large[pairs].any(0)]
