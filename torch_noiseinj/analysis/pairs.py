"""Head to head: the paired gain of each method over each other one, and of noise over each kind of dropout."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.gains import Gain, gain, predicted_gain
from torch_noiseinj.analysis.layout import Facet, Term, coordinate, term
from torch_noiseinj.analysis.rows import (
    PlacedRow,
    Row,
    best_row,
    closest_rows,
    placed_rows,
    problem_of,
    shared_treatment,
)
from torch_noiseinj.config.points import METHOD_KEYS

# Two methods with long lists of strengths would give more pairs than anyone reads. Beyond this many combinations, each
# strength meets only the other method's best one.
MOST_COMBINATIONS = 100
_STRENGTHS = ("level", *METHOD_KEYS)  # the fields of a point that say how strongly its method perturbs


class Pair(NamedTuple):
    """Two methods on the same problem, and the gain of the first over its rival."""

    row: Row
    rival: Row
    gain: Gain

    @property
    def predicted_gain(self) -> float:
        return predicted_gain(self.row, self.rival)

    def reversed(self) -> "Pair":
        """Return the same comparison from the rival's side."""
        mean, low, high = self.gain
        return Pair(self.rival, self.row, Gain(0.0 - mean, 0.0 - high, 0.0 - low))  # unlike -x, this never gives -0.0


class Duel(NamedTuple):
    """Noise against one kind of dropout in one comparison, each at the best of its strengths."""

    facet: Facet
    noise: PlacedRow
    pair: Pair  # of noise and the dropout
    terms: tuple[Term, ...]  # what sets it apart from the facet's other duels with this kind of dropout
    is_best_of_several: bool  # whether either side had a list of strengths


def _by_treatment(rows: list[Row]) -> list[list[Row]]:
    """Group the rows of one method on one problem so that those in a group differ only in their strengths."""
    return list(group_by(rows, lambda row: shared_treatment(row.point)).values())


def _matches(rows: list[Row], rivals: list[Row]) -> Iterator[tuple[list[Row], list[Row]]]:
    """Match two methods' rows on one problem so that ridge, copies and the like agree as far as they can.

    Each side of a match has all strengths of its method. Every row is in at least one match.
    """
    groups, rival_groups = ({group[0]: group for group in _by_treatment(side)} for side in (rows, rivals))
    matches = [(row, rival) for row, closest in closest_rows(groups, rival_groups).items() for rival in closest]
    matched = {rival for _, rival in matches}
    unmatched = [rival for rival in rival_groups if rival not in matched]
    matches += [(row, rival) for rival, closest in closest_rows(unmatched, groups).items() for row in closest]
    for row, rival in matches:
        yield groups[row], rival_groups[rival]


def best_setting(rows: list[Row]) -> Row:
    """Return the best of a method's rows: by the prediction if all have one, since the test part then has no say."""
    metric = rows[0].run.metric
    predicted = {row: metric.cost(row.predicted(metric.quantity)) for row in rows}
    return best_row(rows) if any(map(math.isnan, predicted.values())) else min(rows, key=predicted.__getitem__)


def _combinations(rows: list[Row], rivals: list[Row]) -> list[tuple[Row, Row]]:
    """Combine each strength with each of the rival's or, if those are too many, with the rival's best."""
    if len(rows) * len(rivals) <= MOST_COMBINATIONS:
        return list(itertools.product(rows, rivals))
    best, best_rival = best_setting(rows), best_setting(rivals)
    return [(row, best_rival) for row in rows] + [(best, rival) for rival in rivals if rival is not best_rival]


def all_pairs(rows: list[Row]) -> list[Pair]:
    """Compare every two methods on each problem. Each pair is followed by the same one from the rival's side."""
    pairs = []
    for problem in group_by(rows, lambda row: problem_of(row.point)).values():
        by_method = group_by(problem, lambda row: row.point.method)
        for earlier, later in itertools.combinations(by_method.values(), 2):
            for match in _matches(later, earlier):
                for row, rival in _combinations(*match):
                    pair = Pair(row, rival, gain(row, rival))
                    pairs += [pair, pair.reversed()]
    return pairs


def _noise_and_dropouts(rows: list[Row]) -> tuple[str | None, list[str]]:
    """Return the run's method of noise, if it has one, and its kinds of dropout. Their names tell, a user's too."""
    methods = list(dict.fromkeys(row.point.method for row in rows))
    noises, dropouts = ([method for method in methods if word in method.lower()] for word in ("noise", "dropout"))
    only_noises = [method for method in noises if method not in dropouts]
    noise = "noise" if "noise" in methods else next(iter(only_noises), None)
    return noise, [method for method in dropouts if method not in noises]


def _facet_duels(facet: Facet, placed: dict[Row, PlacedRow], noise: str, dropout: str) -> list[Duel]:
    """Return the duels of noise with one kind of dropout among the rows of one facet."""
    duels = []
    for problem in group_by(placed, lambda row: problem_of(row.point)).values():
        by_method = group_by(problem, lambda row: row.point.method)
        if noise in by_method and dropout in by_method:
            for rows, rivals in _matches(by_method[noise], by_method[dropout]):
                row, rival = best_setting(rows), best_setting(rivals)
                pair = Pair(row, rival, gain(row, rival))
                duels.append(Duel(facet, placed[row], pair, (), is_best_of_several=len(rows) + len(rivals) > 2))
    axes = [axis for axis in (*facet.varying, "formulation") if axis not in _STRENGTHS]
    axes = [axis for axis in axes if len({coordinate(duel.pair.row.point, axis) for duel in duels}) > 1]
    return [duel._replace(terms=tuple(term(duel.pair.row.point, axis) for axis in axes)) for duel in duels]


def noise_against_dropout(facets: list[Facet], rows: list[Row]) -> list[Duel]:
    """Compare noise with each kind of dropout that the run has, in each of its comparisons."""
    noise, dropouts = _noise_and_dropouts(rows)
    if noise is None:
        return []
    duels = []
    for facet in facets:
        placed = {placed.row: placed for placed in placed_rows([facet], rows)}
        for dropout in dropouts:
            duels += _facet_duels(facet, placed, noise, dropout)
    return duels
