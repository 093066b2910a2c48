"""Which method wins: a ranked table, and one sentence that claims no more than the trials show."""

import math
from typing import Any, NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.gains import NO_GAIN, Gain, gain
from torch_noiseinj.analysis.layout import Facet, Series, term
from torch_noiseinj.analysis.rows import Row, problem_of
from torch_noiseinj.config.quantities import TEST_ERROR
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.report.labels import facet_title, joined, label_parts, term_label
from torch_noiseinj.report.terminal import MOST_LINES, gain_text, number, table, with_se

_MOST_RIVALS = 4  # that a sentence names
_HEADER = (
    "method",
    "strength",
    "ridge",
    "predicted",
    "estimated",
    "measured",
    "gain over ridge [95%]",
    "copies needed",
)


class Entry(NamedTuple):
    name: str
    row: Row


def _contenders(ranked: list[Entry], plain: Entry | None) -> list[Entry]:
    """Strength 0 is plain ridge: it leaves the contest to that, or else stands in for it."""
    zeros = [each for each in ranked if each.row.is_plain and each.row.point.method != "none"]
    stand_ins = [] if plain else zeros[:1]
    return [
        Entry("plain ridge (strength 0)", each.row) if each in stand_ins else each
        for each in ranked
        if each not in zeros or each in stand_ins
    ]


def _choices(ranked: list[Entry]) -> list[str]:
    """A line for each tuned method whose strength varied between the trials, or was always 0."""
    helpful, lines = {row.point.method for _, row in ranked if not row.is_plain}, []
    for name, row in ranked[:MOST_LINES]:
        if len(row.chosen_levels) > 1:
            counts = ", ".join(f"{count} chose {level:.3g}" for level, count in row.chosen_levels.items())
            lines.append(f"  {name}'s strength varied: of the {len(row.trials)} trials, {counts}")
        elif row.point.level_tuned and (method := row.point.method) not in helpful:
            lines.append(f"  {method} does not help here: its best strength is 0, which is plain ridge")
    return list(dict.fromkeys(lines))


def _caveat(ranked: list[Entry]) -> str:
    """An augmentation also acts as a ridge, so it beats too small a ridge for that reason alone."""
    if all(each.row.is_plain for each in ranked):
        return ""
    has_plain, ridges = any(each.row.is_plain for each in ranked), {each.row.point.ridge for each in ranked}
    if not any(each.row.point.ridge_tuned for each in ranked) and (has_plain or len(ridges) == 1):
        return "The ridge was fixed, and tuned plain ridge may do as well: set ridge=tuned."
    return "" if has_plain else "Plain ridge may do as well: add none to methods."


def sentence(ranked: list[Entry], plain: Entry | None) -> str:
    """The winner has to beat every rival, so the claim needs no correction for their number."""
    best, *rivals = _contenders(ranked, plain)
    if len(ranked) == 1:
        return f"Only {best.name} was run."
    if not rivals:
        return f"There is no clear difference: every method is {best.name} at its best."
    if not best.row.trials:
        if math.isnan(best.row.score + rivals[-1].row.score):
            return "No trial has finished."
        margin = number(rivals[0].row.score - best.row.score, beside=best.row.score)
        return f"By theory alone, {best.name} is best, {margin} ahead of {rivals[0].name}; no trial has confirmed it."
    if len(best.row.trials) == 1:
        return "There is no clear difference after a single trial; raise trials."
    close = [each for each in rivals if not gain(best.row, each.row).low > 0]
    if not close:
        metric, lead = best.row.run.metric, gain_text(gain(best.row, rivals[0].row), best.row)
        better = f"its test {metric.label} is {'higher' if metric.higher_is_better else 'lower'}"
        return f"The winner is {best.name}: {better} than that of {rivals[0].name} by {lead}."
    names = [each.name for each in close]
    if len(names) > _MOST_RIVALS + 1:
        names[_MOST_RIVALS:] = [f"{len(names) - _MOST_RIVALS} others"]
    text = f"There is no clear difference between {best.name} and {' or '.join(names)}"
    if plain in rivals and plain not in close and plain is not None:
        over_plain = gain(best.row, plain.row, comparisons=len(rivals))  # any of the methods could have been the best
        text += (
            f", but {best.name} beats {plain.name} by {gain_text(over_plain, best.row)}" if over_plain.low > 0 else ""
        )
    return text + "."


def _entry(facet: Facet, series: Series, row: Row) -> Entry:
    name = series.method
    if name == "none":
        name = "tuned plain ridge" if row.point.ridge_tuned else "plain ridge"
    terms = [each for each in series.terms if each.value != TUNED]
    if series.x is not None and facet.axis in ("copies", "level", "ridge"):
        terms.append(term(row.point, facet.axis))
    return Entry(" ".join(label_parts(name, series.formulation, terms)), row)


def _record(row: Row, over_ridge: Gain) -> dict[str, Any]:
    """The gain and the ranking are by the run's metric."""
    quantity = row.run.metric.quantity
    record = {"level": row.shown_level, "ridge": row.setting("ridge")}
    for each in dict.fromkeys([TEST_ERROR, quantity]):
        record[f"{each}_theory"] = row.limit(each)
        record[f"{each}_estimated"] = row.rounded(row.cross_validated if each == quantity else math.nan)
        record[each] = row.rounded(row.measured(each).mean)
    more = {"copies_needed": row.prediction.copies_needed, f"{TEST_ERROR}_theory_finite": row.predicted(TEST_ERROR)}
    more["level_min"], more["level_max"] = row.level_range
    return record | over_ridge.columns(row) | more


def _cells(row: Row, over_ridge: Gain) -> list[str]:
    quantity, needed = row.run.metric.quantity, row.prediction.copies_needed
    centre, low, high = (number(value, "+", row.score) for value in over_ridge)
    interval = " (the same model)" if over_ridge is NO_GAIN else f" [{low}, {high}]" if low and high else ""
    varied = " ({:.3g} to {:.3g})".format(*row.level_range) if len(row.chosen_levels) > 1 else ""
    return [
        f"{row.shown_level:.3g}{varied}" if row.point.level_name else "",
        f"{row.setting('ridge'):.3g}",
        number(row.predicted(quantity)),
        number(row.cross_validated),
        with_se(row.measured(quantity)),
        centre + interval,
        "" if needed is None else f"{needed:g}",
    ]


class Contest(NamedTuple):
    text: str
    line: str  # its sentence alone
    caveat: str
    records: list[dict[str, Any]]


def _contest(title: str, entries: list[Entry], recommended: list[Row]) -> Contest:
    ranked = sorted(entries, key=lambda each: (each.row.cost, each.row.point.method != "none"))
    plain = next((each for each in ranked if each.row.point.method == "none"), None)
    lines, records = [], []
    for rank, (name, row) in enumerate(ranked, 1):
        over_ridge = gain(row, plain.row) if plain and row is not plain.row else Gain()
        records.append({"problem": title, "rank": rank, "method": name} | _record(row, over_ridge))
        records[-1]["recommended"] = row in recommended if recommended else None
        lines.append([f"{rank}. {name}", *_cells(row, over_ridge)])
    notes = [f"  {name}: {row.note}" for name, row in ranked[:MOST_LINES] if row.note]
    if len(lines) > MOST_LINES:
        notes.append(f"({len(lines) - MOST_LINES} more are in verdict.csv)")
    closing, caveat = sentence(ranked, plain), _caveat(ranked)
    parts = [title, table(_HEADER, lines[:MOST_LINES]), *notes, *_choices(ranked), closing, caveat]
    return Contest(joined(parts, "\n"), joined([title, closing], ": "), caveat, records)


def contests(facets: list[Facet], rows: list[Row], recommended: list[Row]) -> list[Contest]:
    """One for each problem."""
    found = []
    for facet in facets:
        everyone = [_entry(facet, series, rows[index]) for series in facet.series for index in series.points]
        problems = group_by(everyone, lambda entry: problem_of(entry.row.point))
        axes = ("samples_per_dim", "features_per_sample") if len(problems) > 1 else ()
        for entries in problems.values():
            sizes = [term_label(term(entries[0].row.point, axis)) for axis in axes]
            found.append(_contest(joined([facet_title(facet), *sizes], ", "), entries, recommended))
    return found
