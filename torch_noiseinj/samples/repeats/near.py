"""Samples that are near copies of each other, as after rounding, resizing, or measuring one subject again.

Such a sample's k nearest neighbours are its copies, and then comes a gap. Among samples that are spread evenly in D
dimensions, the steps s_k = k·log(d_{k+1}/d_k) between the distances d_k to the neighbours are independent, and
exponential with the mean 1/D. So whatever D is, the chance that a step is at least s times the sum of the next w steps
is (1 + s)^-w. Gaps count only if this chance is small, and if shuffled columns have far fewer of them, which discrete
columns do not.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj.samples.partitions import linked
from torch_noiseinj.samples.repeats.exact import equal_rows
from torch_noiseinj.samples.repeats.inputs import Comparable
from torch_noiseinj.samples.repeats.points import HELD_ENTRIES, as_points, column_scales

MOST_COPIES = 500  # of one sample
# A larger cluster is part of the data's shape, such as a tight class, and could not be held out.
_LARGEST_SHARE_OF_ROWS, _LARGEST_SHARE_OF_CLASS = 1 / 8, 0.4
_LARGEST_MERGED = 2  # times those limits: two clusters may merge, but a long chain of pairs is no set of copies
_FOLLOWING_STEPS = 20  # w in the formula above
_PROBED_ROWS = 1000  # whose neighbours decide whether all rows are searched
# All rows are searched within cells of nearby rows. A pair that one division into cells parts, another will not.
_CELL_ROWS, _DIVISIONS = 4096, 3
# Shares of the rows. Rarer near copies are not sought: they can move a share of wrong classes by no more than that.
_COMMON, _RARE = 0.3, 0.005
_MANY_CLUSTERS, _LARGE_CLUSTER = 25, 10  # fewer clusters with more neighbours than that may be regimes of the data
# Such clusters are copies only if they are tighter than this, as the ratio across their gap. If most rows lie in them,
# they must be tighter still.
_TIGHT_ENOUGH, _MOST_ROWS, _TIGHT_ENOUGH_FOR_MOST_ROWS = 0.15, 0.7, 0.05


class _Standard(NamedTuple):
    """When gaps count as evidence of copies."""

    ratio: float  # the distance before the gap is at most this share of the distance after it
    false_share: float  # of the rows that pass, at most this share are expected to pass by chance
    least_share: float  # of all rows, at least this share must pass
    least_clusters: int = 0  # that those rows form


_STANDARDS = (
    # Ordinary data, such as handwriting, has some narrow gaps, often around its few classes. So narrow gaps count only
    # if many rows have one, and the narrowest only if there are many clusters.
    _Standard(0.85, 0.2, _COMMON, least_clusters=_MANY_CLUSTERS),
    _Standard(0.5, 0.2, _COMMON),
    _Standard(0.25, 0.01, _RARE),
    _Standard(0.05, 0.01, _RARE),
)


class _Gaps(NamedTuple):
    """For each of some rows, as (rows, k): its neighbours from the nearest on, and the gap after each."""

    points: np.ndarray
    neighbours: np.ndarray
    distances: np.ndarray
    ratios: np.ndarray  # d_k / d_{k+1}
    chances: np.ndarray  # of such a gap among independent samples, allowing for the search over k

    def clearest(self, ratio: float) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the chance of its clearest gap below ``ratio``, and the number of neighbours before it."""
        chances = np.where(self.ratios <= ratio, self.chances, np.inf)
        rows, last = np.arange(len(chances)), chances.argmin(1)
        # Copies are near each other too. The neighbours of a point on a grid are not, though a gap follows them.
        outermost = (self.points[self.neighbours[rows, each]] for each in (last, np.maximum(last - 1, 0)))
        are_close = (
            np.linalg.norm(np.subtract(*outermost), axis=1) * self.ratios[rows, last]
            <= ratio * self.distances[rows, last]
        )
        return np.where(are_close, chances[rows, last], np.inf), last + 1


def _gaps(points: Tensor, rows: np.ndarray, most_neighbours: np.ndarray) -> _Gaps:
    """The gaps around ``rows`` of the ``points``. Each may have its ``most_neighbours`` before its gap."""
    following = min(_FOLLOWING_STEPS, len(points) // 2)
    last = max(1, min(int(most_neighbours.max()), len(points) - following - 2))
    squared_norms, nearest = points.square().sum(1), []
    for part in np.array_split(rows, -(-len(rows) * len(points) // HELD_ENTRIES)):
        partial_squares = torch.addmm(squared_norms, points[part], points.T, alpha=-2)  # they lack the row's own norm
        partial_squares[np.arange(len(part)), part] = np.inf  # a row is not its own neighbour
        nearest.append(partial_squares.topk(last + following + 1, largest=False))
    squares, neighbours = (torch.cat(each).numpy() for each in zip(*nearest, strict=True))
    rounding = 1e-12 * float(squared_norms.median()) + 1e-200
    distances = np.sqrt(np.maximum(squares + squared_norms.numpy()[rows, None], rounding))
    k = np.arange(1, distances.shape[1])
    ratios = distances[:, :-1] / distances[:, 1:]
    steps = -k * np.log(ratios)
    totals = steps.cumsum(1)
    # On a grid many distances are equal, and would suggest more dimensions than there are.
    following_steps = np.maximum(totals[:, following:] - totals[:, :last], following / points.shape[1])
    chances = (1 + steps[:, :last] / following_steps) ** -following * (k * (k + 1))[:last]  # the 1/k(k+1) add up to 1
    chances[k[:last] > most_neighbours[:, None]] = np.inf
    return _Gaps(points.numpy(), neighbours[:, :last], distances[:, :last], ratios[:, :last], chances)


def _probe(points: Tensor, most_neighbours: np.ndarray) -> _Gaps:
    rows = np.random.default_rng(0).permutation(len(points))[:_PROBED_ROWS]
    return _gaps(points, rows, most_neighbours[rows])


def _largest_chance(chances: np.ndarray, false_share: float) -> float:
    """Benjamini and Hochberg's threshold, up to which the ``chances`` are discoveries; 0 if there are none."""
    bounds = false_share * np.arange(1, len(chances) + 1) / len(chances)
    return float(bounds[np.sort(chances) <= bounds].max(initial=0))


def _cells(points: Tensor, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve the ``rows`` along random directions until they are few enough."""
    if len(rows) <= _CELL_ROWS:
        yield rows
        return
    heights = points.numpy()[rows] @ rng.standard_normal(points.shape[1])
    for half in np.array_split(rows[np.argsort(heights)], 2):
        yield from _cells(points, half, rng)


def _pairs(
    points: Tensor, most_neighbours: np.ndarray, ratio: float, chance: float, radius: float
) -> Iterator[np.ndarray]:
    """Each row that has a gap within ``ratio`` and ``chance``, with each neighbour before it, as (2, pairs).

    A row without such a gap is paired with its nearest neighbour, if that lies within ``radius``.
    """
    rng = np.random.default_rng(0)
    for _ in range(1 if len(points) <= _CELL_ROWS else _DIVISIONS):
        for cell in _cells(points, np.arange(len(points)), rng):
            gaps = _gaps(points[cell], np.arange(len(cell)), most_neighbours[cell])
            chances, counts = gaps.clearest(ratio)
            counts = np.where(chances <= chance, counts, (gaps.distances[:, 0] < radius) & (most_neighbours[cell] > 0))
            rows, ranks = np.nonzero(np.arange(gaps.ratios.shape[1]) < counts[:, None])
            yield np.array([cell[rows], cell[gaps.neighbours[rows, ranks]]])


def _pairs_at_one_scale(inputs: Comparable, most_neighbours: np.ndarray, scales: np.ndarray) -> Iterator[np.ndarray]:
    points, by_chance = as_points(inputs, scales), None
    probed = _probe(points, most_neighbours)
    for standard in _STANDARDS:
        chances, counts = probed.clearest(standard.ratio)
        threshold = _largest_chance(chances, standard.false_share)
        passes = chances <= threshold
        clusters = len(points) * np.mean(passes / (counts + 1))
        if passes.mean() <= standard.least_share or clusters < standard.least_clusters:
            continue
        typical_count = int(np.median(counts[passes]))
        if clusters < _MANY_CLUSTERS and typical_count >= _LARGE_CLUSTER:
            tightness = np.median(probed.ratios[passes, counts[passes] - 1])
            if tightness > (_TIGHT_ENOUGH_FOR_MOST_ROWS if passes.mean() > _MOST_ROWS else _TIGHT_ENOUGH):
                # Like a few settings, a few regimes will come again in new data. There may be copies within them.
                yield from _pairs_at_one_scale(inputs, np.minimum(most_neighbours, typical_count // 3), scales)
                return
        if by_chance is None:
            shuffled = inputs.shuffled(np.random.default_rng(0))
            distinct = np.unique(equal_rows(shuffled))
            by_chance = _probe(as_points(shuffled.select(distinct), scales), most_neighbours[distinct])
        expected = (by_chance.clearest(standard.ratio)[0] <= threshold).mean() * len(passes)
        if passes.sum() > 2 * expected + 3 * expected**0.5:
            reach = np.minimum(most_neighbours, 2 * counts[passes].max() + 1)
            # Where copies are common, some lie too near another sample to show a gap. They are as near to each other
            # as the copies that do show one.
            widths = probed.distances[passes, counts[passes] - 1]
            radius = np.quantile(widths, 0.95) if standard.least_share == _COMMON else 0
            yield from _pairs(points, reach, standard.ratio, threshold, float(radius))
            return


def near_pairs(inputs: Comparable, class_sizes: np.ndarray | None) -> np.ndarray:
    """The positions of pairs of near copies, as (2, pairs), among ``inputs`` of which no two are equal.

    ``class_sizes`` has the number of samples in each one's class, if there are classes.
    """
    largest = np.full(inputs.samples, min(MOST_COPIES, _LARGEST_SHARE_OF_ROWS * inputs.samples))
    if class_sizes is not None:
        largest = np.minimum(largest, _LARGEST_SHARE_OF_CLASS * class_sizes)
    most_neighbours, pairs = largest.astype(int) - 1, [np.empty((2, 0), int)]
    if most_neighbours.max() > 0:
        for scales in column_scales(inputs.numbers):
            pairs += _pairs_at_one_scale(inputs, most_neighbours, scales)
    found = np.hstack(pairs)
    clusters = linked(inputs.samples, *found)
    is_too_large = np.bincount(clusters)[clusters] > _LARGEST_MERGED * largest
    return found[:, ~is_too_large[found].any(0)]
