"""How noise did against dropout, in words."""

import math

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.gains import NO_GAIN
from torch_noiseinj.analysis.pairs import Duel, Pair
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.report.labels import joined, plain_name, terms_label, title_of
from torch_noiseinj.report.text.formatting import gain_text, number

_MOST_SENTENCES = 9  # for one kind of dropout; more comparisons are counted instead
_MOST_PLACES = 3  # that such a count names
_NEGLIGIBLE_SHARE = 1e-6  # of the score. A smaller predicted gain comes from the tolerance of the tuning
_FIXED_RIDGE = "The ridge was fixed, so a method may lead only because it also acts as a ridge: try ridge=tuned."


def _predicted(pair: Pair) -> float:
    """Return a pair's predicted gain, which is exactly 0 if the theory takes both methods for equally good."""
    return 0.0 if abs(pair.predicted_gain) < _NEGLIGIBLE_SHARE * abs(pair.row.score) else pair.predicted_gain


def _name(row: Row, duel: Duel) -> str:
    """Return a row's method, with its strength if that was picked from a list or leaves only plain ridge."""
    if row.is_plain:
        return f"{row.point.method} (at strength 0, which is {plain_name(row.point)})"
    names_strength = duel.is_best_of_several and row.point.level_name and row.point.level is not None
    return f"{row.point.method} at {row.point.level_name} {row.level:.3g}" if names_strength else row.point.method


def _prediction_text(pair: Pair) -> str:
    """Return the clause that gives a pair's predicted gain; empty if it has none."""
    predicted = number(_predicted(pair), beside=pair.row.score)
    return predicted and f"; the theory predicts {predicted}"


def _sentence(duel: Duel) -> str:
    """Say which side of a duel is better and by how much, or that the trials do not tell."""
    pair = duel.pair
    if pair.gain is NO_GAIN:
        point = pair.row.point
        return f"{point.method} and {pair.rival.point.method} are the same model here, {plain_name(point)}."
    is_measured = not math.isnan(pair.gain.mean)
    lead = pair.gain.mean if is_measured else _predicted(pair)
    if lead < 0:
        pair = pair.reversed()
    leader, other = _name(pair.row, duel), _name(pair.rival, duel)
    if math.isnan(lead):
        return f"no trial has compared {leader} with {other}."
    if not is_measured and lead == 0:
        return f"by theory alone, {leader} and {other} are equally good."
    if not is_measured:
        return f"by theory alone, {leader} is {number(abs(lead), beside=pair.row.score)} ahead of {other}."
    by_how_much = f"{gain_text(pair.gain, pair.row)}{_prediction_text(pair)}"
    if pair.gain.low > 0:
        return f"{leader} beats {other} by {by_how_much}."
    return f"neither is clearly better: {leader} leads {other} by {by_how_much}."


def _place(duel: Duel) -> str:
    """Return what tells a duel from the run's others with the same kind of dropout; empty if there are none."""
    return joined([title_of(duel.facet.terms), terms_label(duel.terms)], ", ")


def _wins_text(wins: list[tuple[Duel, float]]) -> str:
    """Say how often a method won, by how much at most, and where. ``wins`` has each such duel with the lead."""
    if not wins:
        return "in none"
    duel, largest = max(wins, key=lambda win: win[1])
    where = "; ".join(_place(duel) for duel, _ in wins) if len(wins) <= _MOST_PLACES else f"most at {_place(duel)}"
    return f"in {len(wins)}, by up to {number(largest, beside=duel.pair.row.score)} ({where})"


def _count_sentence(duels: list[Duel]) -> str:
    """Say in how many of its duels with one kind of dropout noise is better, and in how many that dropout is."""
    noise, dropout = duels[0].pair.row.point.method, duels[0].pair.rival.point.method
    if any(duel.pair.row.trials for duel in duels):
        beats = "clearly beats"
        leads = [(duel, duel.pair.gain.mean) for duel in duels if duel.pair.gain.low > 0 or duel.pair.gain.high < 0]
    else:
        beats = "is predicted to beat"
        leads = [(duel, _predicted(duel.pair)) for duel in duels if abs(_predicted(duel.pair)) > 0]
    wins = _wins_text([(duel, lead) for duel, lead in leads if lead > 0])
    losses = _wins_text([(duel, -lead) for duel, lead in leads if lead < 0])
    return f"of {len(duels)} comparisons, {noise} {beats} {dropout} {wins}, and {dropout} {beats} {noise} {losses}."


def duels_text(duels: list[Duel], *, with_caveat: bool) -> str:
    """Say how noise did against each kind of dropout. The text is empty if the run does not have both.

    ``with_caveat`` adds a warning if the run has only one, fixed ridge.
    """
    if not duels:
        return ""
    lines = []
    for group in group_by(duels, lambda duel: duel.pair.rival.point.method).values():
        if len(group) > _MOST_SENTENCES:
            lines.append(_count_sentence(group))
        else:
            lines += [joined([_place(duel), _sentence(duel)], ": ") for duel in group]
    ridges = {duel.pair.row.point.as_asked().ridge for duel in duels if not duel.pair.row.point.train_features}
    if with_caveat and len(ridges) == 1 and None not in ridges:
        lines.append(_FIXED_RIDGE)
    strengths = ", each at its best strength" if any(duel.is_best_of_several for duel in duels) else ""
    return "\n  ".join(
        [f"Noise against dropout, paired on the same data{strengths} (pairs.csv has all pairs):", *lines]
    )
