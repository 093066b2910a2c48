"""Which method wins: a ranked table, and one sentence that claims no more than the trials show."""

import math
from typing import Any, NamedTuple

from scipy.special import stdtrit

from torch_noiseinj.experiment.layout import Facet, Series, term
from torch_noiseinj.experiment.records import TEST_ERROR
from torch_noiseinj.grouping import group_by
from torch_noiseinj.report.labels import facet_title, joined, label_parts, term_label
from torch_noiseinj.report.rows import Row, problem_of
from torch_noiseinj.report.terminal import number, table, with_se
from torch_noiseinj.schema import TUNED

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


class Gain(NamedTuple):
    """How much better a score is, with the ends of its paired 95% interval."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan


def gain(row: Row, over: Row) -> Gain:
    return paired_gain(row, over.differences(row, row.run.metric.quantity))


def paired_gain(row: Row, differences: list[float]) -> Gain:
    """From a rival's score minus the row's, in each trial."""
    mean, se = row.averaged([row.run.metric.cost(each) for each in differences])
    reach = float(stdtrit(len(differences) - 1, 0.975)) * se  # Student's quantile
    return Gain(mean, mean - reach, mean + reach)


def _interval(row: Row, over: Row) -> str:
    mean, low, high = (number(value, beside=row.score) for value in gain(row, over))
    return f"{mean} (95% interval {low} to {high})"


def _is_plain_ridge(entry: Entry, plain: Entry | None) -> bool:
    """A method at strength 0 is plain ridge under another name."""
    if plain is None or entry is plain:
        return False
    return entry.row.point.level == 0 and entry.row.point.ridge == plain.row.point.ridge


def sentence(ranked: list[Entry], plain: Entry | None) -> str:
    """The winner has to beat every rival, so the claim needs no correction for their number."""
    best, *rivals = (each for each in ranked if not _is_plain_ridge(each, plain))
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
        metric, lead = best.row.run.metric, _interval(best.row, rivals[0].row)
        better = f"its test {metric.label} is {'higher' if metric.higher_is_better else 'lower'}"
        return f"The winner is {best.name}: {better} than that of {rivals[0].name} by {lead}."
    text = f"There is no clear difference between {best.name} and {' or '.join(each.name for each in close)}"
    if plain in rivals and plain not in close and plain is not None:
        text += f", but {best.name} beats {plain.name} by {_interval(best.row, plain.row)}"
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
    record = {"level": row.setting("level"), "ridge": row.setting("ridge")}
    for each in dict.fromkeys([TEST_ERROR, quantity]):
        record[f"{each}_theory"] = row.predicted(each)
        record[f"{each}_estimated"] = row.rounded(row.cross_validated if each == quantity else math.nan)
        record[each] = row.rounded(row.measured(each).mean)
    record |= dict(zip(("gain", "gain_low", "gain_high"), map(row.rounded, over_ridge), strict=True))
    return record | {"copies_needed": row.prediction.copies_needed}


def _cells(row: Row, over_ridge: Gain) -> list[str]:
    quantity, needed = row.run.metric.quantity, row.prediction.copies_needed
    centre, low, high = (number(value, "+", row.score) for value in over_ridge)
    return [
        "" if row.point.method == "none" else f"{row.setting('level'):.3g}",
        f"{row.setting('ridge'):.3g}",
        number(row.predicted(quantity)),
        number(row.cross_validated),
        with_se(row.measured(quantity)),
        f"{centre} [{low}, {high}]" if low and high else centre,
        "" if needed is None else f"{needed:g}",
    ]


def _contest(title: str, entries: list[Entry]) -> tuple[str, list[dict[str, Any]]]:
    ranked = sorted(entries, key=lambda each: (each.row.cost, each.row.point.method != "none"))
    plain = next((each for each in ranked if each.row.point.method == "none"), None)
    lines, records = [], []
    for rank, (name, row) in enumerate(ranked, 1):
        over_ridge = gain(row, plain.row) if plain and row is not plain.row else Gain()
        records.append({"problem": title, "rank": rank, "method": name} | _record(row, over_ridge))
        lines.append([f"{rank}. {name}", *_cells(row, over_ridge)])
    notes = [f"  {name}: {row.note}" for name, row in ranked if row.note]
    return joined([title, table(_HEADER, lines), *notes, sentence(ranked, plain)], "\n"), records


def verdicts(facets: list[Facet], rows: list[Row]) -> tuple[str, list[dict[str, Any]]]:
    """The text and the CSV records, with one contest for each problem."""
    blocks, records = [], []
    for facet in facets:
        everyone = [_entry(facet, series, rows[index]) for series in facet.series for index in series.points]
        contests = group_by(everyone, lambda entry: problem_of(entry.row.point))
        axes = ("samples_per_dim", "features_per_sample") if len(contests) > 1 else ()
        for entries in contests.values():
            sizes = [term_label(term(entries[0].row.point, axis)) for axis in axes]
            text, contest_records = _contest(joined([facet_title(facet), *sizes], ", "), entries)
            blocks.append(text)
            records += contest_records
    return "\n\n".join(blocks), records
