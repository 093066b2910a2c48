"""How noise did against dropout, in words.

A *duel* is one such comparison. In its contrast, the row is the noise and the rival is the dropout.
"""

import math

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.contrasts import NO_GAIN, Contrast, Duel
from torch_noiseinj.analysis.rows import Row, fixed_ridge
from torch_noiseinj.report.labels import joined, plain_name, terms_label, title_of
from torch_noiseinj.report.text.formatting import gain_text, number

_MOST_SENTENCES = 6  # for one kind of dropout; more comparisons are counted instead
_MOST_PLACES = 3  # that such a count names
_NEGLIGIBLE_SHARE = 1e-6  # of the score. A smaller predicted gain comes from the tolerance of the tuning
_FIXED_RIDGE = "The ridge was fixed, so a method may lead only because it also acts as a ridge: try ridge=tuned."


def _predicted(contrast: Contrast) -> float:
    """Return a contrast's predicted gain, which is exactly 0 if the theory takes both methods for equally good."""
    gain = contrast.predicted_gain()
    return 0.0 if abs(gain) < _NEGLIGIBLE_SHARE * abs(contrast.row.score) else gain


def _name(row: Row, duel: Duel) -> str:
    """Return a row's method, with its strength if that was picked from a list or leaves only plain ridge."""
    if row.is_plain:
        return f"{row.point.method} (at strength 0, which is {plain_name(row.point)})"
    names_strength = duel.is_best_of_several and row.point.level_name and row.point.level is not None
    return f"{row.point.method} at {row.point.level_name} {row.level:.3g}" if names_strength else row.point.method


def _sentence(duel: Duel) -> str:
    """Say which side of a duel is better and by how much, or that the trials do not tell."""
    noise, dropout = duel.contrast
    gain = duel.contrast.gain()
    if gain is NO_GAIN:
        return f"{noise.point.method} and {dropout.point.method} are the same model here, {plain_name(noise.point)}."
    is_measured = not math.isnan(gain.mean)
    lead = gain.mean if is_measured else _predicted(duel.contrast)
    ahead = Contrast(dropout, noise) if lead < 0 else duel.contrast  # the contrast from the leader's side
    leader, other = _name(ahead.row, duel), _name(ahead.rival, duel)
    if math.isnan(lead):
        return f"no trial has compared {leader} with {other}."
    if not is_measured and lead == 0:
        return f"by theory alone, {leader} and {other} are equally good."
    if not is_measured:
        return f"by theory alone, {leader} is {number(abs(lead), beside=ahead.row.score)} ahead of {other}."
    predicted = number(_predicted(ahead), beside=ahead.row.score)
    by_how_much = gain_text(ahead.gain(), ahead.row) + (f"; the theory predicts {predicted}" if predicted else "")
    if ahead.gain().is_clear_win:
        return f"{leader} beats {other} by {by_how_much}."
    return f"neither is clearly better: {leader} leads {other} by {by_how_much}."


def _place(duel: Duel) -> str:
    """Return what tells a duel from the run's others with the same kind of dropout; empty if there are none."""
    return joined([title_of(duel.contrast.row.facet.terms), terms_label(duel.terms)], ", ")


def _wins_text(wins: dict[Duel, float]) -> str:
    """Say how often a method won, by how much at most, and where. ``wins`` has its lead in each such duel."""
    if not wins:
        return "in none"
    duel = max(wins, key=lambda duel: wins[duel])
    where = "; ".join(map(_place, wins)) if len(wins) <= _MOST_PLACES else f"most at {_place(duel)}"
    return f"in {len(wins)}, by up to {number(wins[duel], beside=duel.contrast.row.score)} ({where})"


def _count_sentence(duels: list[Duel]) -> str:
    """Say in how many of its duels with one kind of dropout noise is better, and in how many that dropout is."""
    noise, dropout = duels[0].contrast.row.point.method, duels[0].contrast.rival.point.method
    if any(duel.contrast.row.trials for duel in duels):
        beats = "clearly beats"
        gains = {duel: duel.contrast.gain() for duel in duels}
        leads = {duel: gain.mean for duel, gain in gains.items() if gain.is_clear_win or gain.is_clear_loss}
    else:
        beats = "is predicted to beat"
        leads = {duel: _predicted(duel.contrast) for duel in duels}
    wins = _wins_text({duel: lead for duel, lead in leads.items() if lead > 0})
    losses = _wins_text({duel: -lead for duel, lead in leads.items() if lead < 0})
    return f"of {len(duels)} comparisons, {noise} {beats} {dropout} {wins}, and {dropout} {beats} {noise} {losses}."


def duels_text(duels: list[Duel], *, with_caveat: bool) -> str:
    """Say how noise did against each kind of dropout. The text is empty if the run does not have both.

    ``with_caveat`` adds a warning if the run has only one, fixed ridge.
    """
    if not duels:
        return ""
    lines = []
    for group in group_by(duels, lambda duel: duel.contrast.rival.point.method).values():
        if len(group) > _MOST_SENTENCES:
            lines.append(_count_sentence(group))
        else:
            lines += [joined([_place(duel), _sentence(duel)], ": ") for duel in group]
    if with_caveat and fixed_ridge([duel.contrast.row for duel in duels], ignore_weight_decay=True) is not None:
        lines.append(_FIXED_RIDGE)
    strengths = ", each at its best strength" if any(duel.is_best_of_several for duel in duels) else ""
    heading = f"Noise against dropout{strengths}:"
    return (" " if len(lines) == 1 else "\n  ").join([heading, *lines])
