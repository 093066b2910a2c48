"""Head to head: which rows to contrast so that each method meets each other one, and noise each dropout."""

import itertools
from typing import NamedTuple

from torch_noiseinj.analysis.contrasts import Contrast
from torch_noiseinj.analysis.layout import STRENGTH_FIELDS, Term, distinguishing_terms
from torch_noiseinj.analysis.rows import Row, best_setting, by_facet, by_method, by_problem, by_treatment, closest_rows

# Two methods with long lists of strengths would give more pairs than anyone reads. Beyond this many combinations, each
# strength meets only the other method's best one.
MOST_COMBINATIONS = 100


class Duel(NamedTuple):
    """Noise against one kind of dropout in one comparison, each at the best of its strengths."""

    contrast: Contrast  # of noise with the dropout
    terms: tuple[Term, ...]  # what sets it apart from the facet's other duels with this kind of dropout
    is_best_of_several: bool  # whether either side had a list of strengths


def _matches(rows: list[Row], rivals: list[Row]) -> list[tuple[list[Row], list[Row]]]:
    """Match two methods' rows on one problem so that ridge, copies and the like agree as far as they can.

    Each side of a match has all strengths of its method. Every row is in at least one match.
    """
    groups = {group[0]: group for group in by_treatment(rows)}  # the first row of each group stands for it
    rival_groups = {group[0]: group for group in by_treatment(rivals)}
    matches = [(row, rival) for row, closest in closest_rows(groups, rival_groups).items() for rival in closest]
    matched = {rival for _, rival in matches}
    unmatched = [rival for rival in rival_groups if rival not in matched]
    matches += [(row, rival) for rival, closest in closest_rows(unmatched, groups).items() for row in closest]
    return [(groups[row], rival_groups[rival]) for row, rival in matches]


def _combinations(rows: list[Row], rivals: list[Row]) -> list[tuple[Row, Row]]:
    """Combine each strength with each of the rival's or, if those are too many, with the rival's best."""
    if len(rows) * len(rivals) <= MOST_COMBINATIONS:
        return list(itertools.product(rows, rivals))
    best, best_rival = best_setting(rows), best_setting(rivals)
    return [(row, best_rival) for row in rows] + [(best, rival) for rival in rivals if rival is not best_rival]


def all_pairs(rows: list[Row]) -> list[Contrast]:
    """Contrast every two methods on each problem. Each contrast is followed by the same one from the rival's side."""
    contrasts = []
    for problem in by_problem(rows):
        for earlier, later in itertools.combinations(by_method(problem).values(), 2):
            for strengths, rival_strengths in _matches(later, earlier):
                for row, rival in _combinations(strengths, rival_strengths):
                    contrasts += [Contrast(row, rival), Contrast(rival, row)]
    return contrasts


def _duels_in_facet(rows: list[Row], noise: str, dropout: str) -> list[Duel]:
    """Return the duels of noise with one kind of dropout among the rows of one facet."""
    matches = []
    for methods in map(by_method, by_problem(rows)):
        if noise in methods and dropout in methods:
            matches += _matches(methods[noise], methods[dropout])
    contrasts = [Contrast(best_setting(noises), best_setting(dropouts)) for noises, dropouts in matches]
    points = [contrast.row.point for contrast in contrasts]
    axes = [axis for axis in (*rows[0].facet.varying, "formulation") if axis not in STRENGTH_FIELDS]
    return [
        Duel(contrast, distinguishing_terms(contrast.row.point, points, axes), len(noises) > 1 or len(dropouts) > 1)
        for contrast, (noises, dropouts) in zip(contrasts, matches, strict=True)
    ]


def noise_against_dropout(rows: list[Row]) -> list[Duel]:
    """Compare noise with each kind of dropout in each facet. A method's name tells which it is, even a user's own."""
    names = {method: method.lower() for method in by_method(rows)}
    noises = [method for method, name in names.items() if "noise" in name and "dropout" not in name]
    dropouts = [method for method, name in names.items() if "dropout" in name and "noise" not in name]
    if not noises:
        return []
    noise = "noise" if "noise" in noises else noises[0]
    return [duel for facet in by_facet(rows) for dropout in dropouts for duel in _duels_in_facet(facet, noise, dropout)]
