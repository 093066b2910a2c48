"""Which method wins: a ranked table, and one sentence that claims no more than the trials show."""

import math
from typing import Any, NamedTuple

from scipy.stats import t as student

from torch_noiseinj.experiment.plan import group_by
from torch_noiseinj.experiment.records import RunRecord
from torch_noiseinj.experiment.report.layout import Facet, term
from torch_noiseinj.experiment.report.rows import Row, problem_of
from torch_noiseinj.experiment.report.terminal import number, table, with_se
from torch_noiseinj.theory.convergence import copies_needed


class Entry(NamedTuple):
    name: str
    row: Row


def gain(row: Row, over: Row) -> tuple[float, float, float]:
    """How much lower the test error is, with the ends of its paired 95% interval."""
    mean, se = over.minus(row)
    reach = float(student.ppf(0.975, len(row.measurements) - 1)) * se
    return mean, mean - reach, mean + reach


def _interval(row: Row, over: Row) -> str:
    mean, low, high = (number(value, beside=row.score) for value in gain(row, over))
    return f"{mean} (95% interval {low} to {high})"


def sentence(ranked: list[Entry], plain: Entry | None) -> str:
    """The winner has to beat every rival, so the claim needs no correction for their number."""
    # A method at strength 0 is plain ridge under another name.
    idle = [each for each in ranked if plain and each is not plain and each.row.point.level == 0]
    idle = [each for each in idle if plain and each.row.point.ridge == plain.row.point.ridge]
    best, *rivals = (each for each in ranked if each not in idle)
    if not rivals:
        return (
            f"There is no clear difference: every method is {best.name} at its best."
            if idle
            else f"Only {best.name} was run."
        )
    if not best.row.measurements:
        margin = number(rivals[0].row.score - best.row.score, beside=best.row.score)
        return f"By theory alone, {best.name} is best, {margin} ahead of {rivals[0].name}; no trial has confirmed it."
    if len(best.row.measurements) == 1:
        return "There is no clear difference after a single trial; raise trials."
    close = [each for each in rivals if not gain(best.row, each.row)[1] > 0]
    if not close:
        lead = _interval(best.row, rivals[0].row)
        return f"The winner is {best.name}: its test error is lower than that of {rivals[0].name} by {lead}."
    text = f"There is no clear difference between {best.name} and {' or '.join(each.name for each in close)}"
    if plain in rivals and plain not in close and plain is not None:
        text += f", but {best.name} beats {plain.name} by {_interval(best.row, plain.row)}"
    return text + "."


def _copies_needed(run: RunRecord, row: Row) -> float:
    point = row.point
    if run.table or point.augmentation is None or point.ridge is None:
        return math.nan
    return copies_needed(
        augmentation=point.augmentation,
        activation=point.activation,
        teacher=run.config.teacher.build(),
        samples_per_dim=point.samples_per_dim,
        features_per_sample=point.features_per_sample,
        ridge=point.ridge,
        margin=run.config.copies_margin,
    )


def _entries(facet: Facet) -> list[Entry]:
    entries = []
    for series in facet.series:
        words = [word for word in series.label.split() if not word.endswith("=tuned")]
        for row in series.rows:
            point = row.point
            name = ["tuned " * point.ridge_tuned + "plain ridge" if point.method == "none" else words[0], *words[1:]]
            if series.x is not None and facet.axis in ("copies", "level", "ridge"):
                name.append(term(point, facet.axis))
            entries.append(Entry(" ".join(name), row))
    return entries


def verdicts(run: RunRecord, facets: list[Facet]) -> tuple[str, list[dict[str, Any]]]:
    """The text and the CSV records, with one contest for each problem."""
    blocks, records = [], []
    for facet in facets:
        contests = group_by(_entries(facet), lambda entry: problem_of(entry.row.point))
        for entries in contests.values():
            ranked = sorted(
                entries, key=lambda each: (each.row.rounded(each.row.score), each.row.point.method != "none")
            )
            plain = next((each for each in ranked if each.row.point.method == "none"), None)
            sizes = [term(ranked[0].row.point, axis) for axis in ("samples_per_dim", "features_per_sample")]
            title = ", ".join(filter(None, [facet.title, *sizes * (len(contests) > 1)]))
            lines = []
            for rank, (name, row) in enumerate(ranked, 1):
                mean, low, high = gain(row, plain.row) if plain and row is not plain.row else (math.nan,) * 3
                needed, estimated = _copies_needed(run, row), row.measured("estimated_error").mean
                records.append(
                    {
                        "problem": title,
                        "rank": rank,
                        "method": name,
                        "level": row.setting("level"),
                        "ridge": row.setting("ridge"),
                        "test_error_theory": row.predicted["test_error"],
                        "test_error_estimated": row.rounded(estimated),
                        "test_error": row.rounded(row.measured("test_error").mean),
                        "gain": row.rounded(mean),
                        "gain_low": row.rounded(low),
                        "gain_high": row.rounded(high),
                        "copies_needed": needed,
                    }
                )
                centre, *ends = (number(value, "+", row.score) for value in (mean, low, high))
                lines.append(
                    [
                        f"{rank}. {name}",
                        "" if row.point.method == "none" else f"{row.setting('level'):.3g}",
                        f"{row.setting('ridge'):.3g}",
                        number(row.predicted["test_error"]),
                        number(estimated),
                        with_se(row.measured("test_error")),
                        centre + f" [{', '.join(ends)}]" * all(ends),
                        "" if math.isnan(needed) else f"{needed:g}",
                    ]
                )
            header = ["method", "strength", "ridge", "predicted", "estimated", "measured", "gain over ridge [95%]"]
            notes = [f"  {name}: {note}" for name, row in ranked if (note := row.note(run.config.tuning))]
            body = [title, table([*header, "copies needed"], lines), *notes, sentence(ranked, plain)]
            blocks.append("\n".join(filter(None, body)))
    return "\n\n".join(blocks), records
