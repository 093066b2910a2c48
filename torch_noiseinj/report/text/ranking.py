"""A ranking as a printed table, and its verdict as one sentence."""

from torch_noiseinj.analysis.gains import Gain
from torch_noiseinj.analysis.ranking import Caveat, Outcome, Ranking
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.points import Point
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
_CAVEATS = {
    None: "",
    Caveat.FIXED_RIDGE: "The ridge was fixed, and with a tuned one the plain model may do as well: set ridge=tuned.",
    Caveat.NO_PLAIN: "The plain model may do as well: add none to methods.",
}


def _unclear_sentence(ranking: Ranking) -> str:
    """Name the rivals that are too close to the best to call, and say so if the best does beat plain ridge."""
    verdict = ranking.verdict
    best, rivals = contender_name(verdict.best), list(map(contender_name, verdict.rivals))
    if len(rivals) > _MOST_RIVALS + 1:
        rivals[_MOST_RIVALS:] = [f"{len(rivals) - _MOST_RIVALS} others"]
    text = f"There is no clear difference between {best} and {'either ' * (len(rivals) > 1)}{' or '.join(rivals)}"
    if verdict.clear_gain_over_plain is not None and ranking.plain is not None:
        lead = gain_text(verdict.clear_gain_over_plain, verdict.best.row)
        text += f", but {best} beats {contender_name(ranking.plain)} by {lead}"
        text += ", by an interval that is widened because several methods could have led"
    return f"{text}."


def verdict_sentence(ranking: Ranking) -> str:
    """Say in one sentence who wins a ranking, or why nobody clearly does."""
    verdict = ranking.verdict
    best, row = contender_name(verdict.best), verdict.best.row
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
            runner_up, lead = contender_name(verdict.rivals[0]), gain_text(verdict.lead, row)
            return f"By theory alone, {best} is best, {lead} ahead of {runner_up}; no trial has confirmed it."
        case Outcome.WINNER:
            runner_up, lead = contender_name(verdict.rivals[0]), gain_text(verdict.lead, row)
            better = "higher" if row.run.metric.higher_is_better else "lower"
            return (
                f"The winner is {best}: its test {row.run.metric.label} is {better} than that of {runner_up} by {lead}."
            )
        case Outcome.UNCLEAR:
            return _unclear_sentence(ranking)


def _cells(row: Row, gain_over_plain: Gain) -> list[str]:
    """Return a row's cells in a ranking's table, from its strength to the number of copies that it needs."""
    quantity, copies_needed = row.run.metric.quantity, row.prediction.copies_needed
    level_range = " ({:.3g} to {:.3g})".format(*row.level_range) if len(row.chosen_levels) > 1 else ""
    return [
        f"{row.shown_level:.3g}{level_range}" if row.point.level_name else "",
        f"{row.ridge:.3g}",
        f"{row.measured(LAST_STEP).mean:.0f}" if row.point.train_features and row.trials else "",
        number(row.predicted(quantity)),
        number(row.cross_validated),
        with_se(row.measured(quantity)),
        gain_cell(gain_over_plain, row),
        "" if copies_needed is None else f"{copies_needed:g}",
    ]


def _header(point: Point) -> list[str]:
    """Return the headings of the table that ranks the methods of a point's model."""
    over_plain = f"gain over {'ridge' if plain_name(point) == 'plain ridge' else 'plain'} [95%]"
    return [
        "method",
        "strength",
        penalty_name(point),
        "last step",
        "predicted",
        "estimated",
        "measured",
        over_plain,
        "copies needed",
    ]


def _tuning_notes(ranking: Ranking) -> list[str]:
    """Return a line for each tuned method whose strength varied between the trials, or was always 0."""
    unhelpful, lines = ranking.unhelpful_methods, []
    for contender in ranking.contenders[:MOST_LINES]:
        name, row = contender_name(contender), contender.row
        if len(row.chosen_levels) > 1:
            counts = ", ".join(f"{count} chose {level:.3g}" for level, count in row.chosen_levels.items())
            lines.append(f"  {name}: tuning chose different strengths. Of the {len(row.trials)} trials, {counts}")
        elif row.point.level_tuned and row.point.method in unhelpful:
            lines.append(
                f"  {row.point.method} does not help here: its best strength is 0, which is {plain_name(row.point)}"
            )
    return list(dict.fromkeys(lines))


def ranking_text(ranking: Ranking) -> str:
    """Return a ranking in full: its table, the notes on its rows, its verdict, and any caveat."""
    lines, notes = [], []
    for index, contender in enumerate(ranking.contenders[:MOST_LINES]):
        name = contender_name(contender)
        lines.append([f"{index + 1}. {name}", *_cells(contender.row, ranking.gains_over_plain[index])])
        if note := row_note(contender.row):
            notes.append(f"  {name}: {note}")
    remarks = {row_note(contender.row) for contender in ranking.contenders}
    if len(notes) > 1 and len(remarks) == 1:
        notes = [f"  every method: {remarks.pop()}"]
    parts = [ranking_title(ranking), aligned_table(_header(ranking.contenders[0].row.point), lines), *notes]
    parts += [more_lines_note(len(ranking.contenders), "verdict.csv"), *_tuning_notes(ranking)]
    return joined([*parts, verdict_sentence(ranking), _CAVEATS[ranking.caveat]], "\n")


def verdict_lines(rankings: list[Ranking]) -> str:
    """Return several rankings in brief: one line with the verdict of each, and then their caveats."""
    lines = [joined([ranking_title(ranking), verdict_sentence(ranking)], ": ") for ranking in rankings[:MOST_LINES]]
    caveats = dict.fromkeys(_CAVEATS[ranking.caveat] for ranking in rankings)
    return joined([*lines, more_lines_note(len(rankings), "verdict.csv"), *caveats], "\n")
