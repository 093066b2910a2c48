"""A ranking as a printed table, and its verdict as one sentence."""

import math

from torch_noiseinj.analysis.contrasts import gain_over
from torch_noiseinj.analysis.ranking import Caveat, Outcome, Ranking
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.quantities import LAST_STEP
from torch_noiseinj.report.labels import contender_name, joined, penalty_name, plain_name, ranking_title, row_note
from torch_noiseinj.report.text.formatting import (
    MOST_LINES,
    aligned_table,
    gain_cell,
    gain_text,
    more_lines_note,
    number,
    with_se,
)

_MOST_RIVALS = 4  # that a sentence names
CAVEATS = {
    None: "",
    Caveat.FIXED_RIDGE: "The ridge was fixed, and with a tuned one the plain model may do as well: set ridge=tuned.",
    Caveat.NO_PLAIN: "The plain model may do as well: add none to methods.",
}


def _name_in_verdict(row: Row, ranking: Ranking) -> str:
    """Return what a verdict calls a row. A method at strength 0 stands in for plain ridge there."""
    stands_in = row.is_plain and row.point.method != "none"
    return f"{plain_name(row.point)} (strength 0)" if stands_in else contender_name(row, ranking)


def _unclear_sentence(ranking: Ranking) -> str:
    """Name the rivals that are too close to the best to call, and say so if the best does beat plain ridge."""
    verdict = ranking.verdict
    best = _name_in_verdict(verdict.best, ranking)
    rivals = [_name_in_verdict(row, ranking) for row in verdict.rivals]
    if len(rivals) > _MOST_RIVALS + 1:
        rivals[_MOST_RIVALS:] = [f"{len(rivals) - _MOST_RIVALS} others"]
    either = "either " if len(rivals) > 1 else ""
    text = f"There is no clear difference between {best} and {either}{' or '.join(rivals)}"
    if verdict.clear_gain_over_plain is not None and ranking.plain is not None:
        lead = gain_text(verdict.clear_gain_over_plain, verdict.best)
        text += f", but {best} beats {contender_name(ranking.plain, ranking)} by {lead}"
        text += ", by an interval that is widened because several methods could have led"
    return f"{text}."


def _verdict_sentence(ranking: Ranking) -> str:
    """Say in one sentence who wins a ranking, or why nobody clearly does."""
    verdict = ranking.verdict
    best, lead = _name_in_verdict(verdict.best, ranking), gain_text(verdict.lead, verdict.best)
    match verdict.outcome:
        case Outcome.ONLY_ONE:
            return f"Only {best} was run."
        case Outcome.ALL_PLAIN:
            return f"There is no clear difference: every method did best at strength 0, where it is {best}."
        case Outcome.NO_TRIALS:
            return "No trial has finished."
        case Outcome.SINGLE_TRIAL:
            return "There is no clear difference after a single trial; raise trials."
        case Outcome.THEORY_ALONE:
            runner_up = _name_in_verdict(verdict.rivals[0], ranking)
            return f"By theory alone, {best} is best, {lead} ahead of {runner_up}; no trial has confirmed it."
        case Outcome.WINNER:
            runner_up = _name_in_verdict(verdict.rivals[0], ranking)
            metric = verdict.best.metric
            better = "higher" if metric.higher_is_better else "lower"
            return f"The winner is {best}: its test {metric.label} is {better} than that of {runner_up} by {lead}."
        case Outcome.UNCLEAR:
            return _unclear_sentence(ranking)


def _cells(row: Row, plain: Row | None) -> dict[str, str]:
    """Return a row's cells in a ranking's table, by their headings. ``plain`` is the row that the gains are over."""
    quantity, copies_needed = row.metric.quantity, row.prediction.copies_needed
    level_range = " ({:.3g} to {:.3g})".format(*row.level_range) if len(row.chosen_levels) > 1 else ""
    last_step = row.measured(LAST_STEP).mean  # only features that train have one
    plain_word = "ridge" if plain_name(row.point) == "plain ridge" else "plain"
    return {
        "strength": f"{row.shown_level:.3g}{level_range}" if row.point.level_name else "",
        penalty_name(row.point): f"{row.ridge:.3g}",
        "last step": "" if math.isnan(last_step) else f"{last_step:.0f}",
        "predicted": number(row.predicted(quantity)),
        "estimated": number(row.cross_validated),
        "measured": with_se(row.measured(quantity)),
        f"gain over {plain_word} [95%]": gain_cell(gain_over(row, plain), row),
        "copies needed": "" if copies_needed is None else f"{copies_needed:g}",
    }


def _unhelpful_notes(ranking: Ranking) -> list[str]:
    """Return a line for each tuned method whose strength was always 0."""
    rows = [row for row in ranking.rows if row.point.level_tuned and row.point.method in ranking.unhelpful_methods]
    line = "  {} does not help here: its best strength is 0, which is {}"
    return list(dict.fromkeys(line.format(row.point.method, plain_name(row.point)) for row in rows))


def ranking_text(ranking: Ranking, with_verdict: bool = True) -> str:
    """Return a ranking's table and the notes on its rows, and then its verdict with any caveat."""
    lines, notes = [], []
    for rank, row in enumerate(ranking.rows[:MOST_LINES], 1):
        name = contender_name(row, ranking)
        lines.append({"method": f"{rank}. {name}"} | _cells(row, ranking.plain))
        if note := row_note(row):
            notes.append(f"  {name}: {note}")
    remarks = set(map(row_note, ranking.rows))
    if len(notes) > 1 and len(remarks) == 1:  # a note that all rows share is given once
        notes = [f"  every method: {remarks.pop()}"]
    table = aligned_table(list(lines[0]), [list(line.values()) for line in lines])
    notes.append(more_lines_note(len(ranking.rows), "verdict.csv"))
    if with_verdict:
        notes += [*_unhelpful_notes(ranking), _verdict_sentence(ranking), CAVEATS[ranking.caveat]]
    return joined([ranking_title(ranking), table, *notes], "\n")


def verdict_lines(rankings: list[Ranking]) -> str:
    """Return several rankings in brief: one line with the verdict of each, and then their caveats."""
    lines = [joined([ranking_title(ranking), _verdict_sentence(ranking)], ": ") for ranking in rankings[:MOST_LINES]]
    caveats = dict.fromkeys(CAVEATS[ranking.caveat] for ranking in rankings)
    return joined([*lines, more_lines_note(len(rankings), "verdict.csv"), *caveats], "\n")
