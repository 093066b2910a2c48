"""The closing text of a sweep."""

from typing import NamedTuple

from torch_noiseinj.analysis.differences import KeyEffect
from torch_noiseinj.analysis.rows import best_row
from torch_noiseinj.analysis.sweep import Search, SweepFindings
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.report.labels import joined, terms_label
from torch_noiseinj.report.text.closing import closing_text
from torch_noiseinj.report.text.formatting import (
    MOST_LINES,
    MOST_NAMED,
    aligned_table,
    gain_text,
    more_lines_note,
    number,
    with_se,
)

_MOST_IN_FULL = 3  # variants whose whole text is printed
_MOST_KEYS = 8  # that the heading names


class SweepText(NamedTuple):
    """The closing text of a sweep in its two lengths."""

    printed: str
    summary: str  # for summary.txt, which has every variant in full


def _heading(findings: SweepFindings) -> str:
    """Say how many runs the sweep has, in which keys they differ, and how their seeds are averaged."""
    jobs = findings.sweep.jobs
    keys = list(jobs[0].keys)
    if len(keys) > _MOST_KEYS:
        named = keys[: _MOST_KEYS - 1]
        keys = [*named, f"{len(keys) - len(named)} more keys"]
    text = "1 run" if len(jobs) == 1 else f"{len(jobs)} runs, which differ in {', '.join(keys) or 'no key'}"
    if len(findings.seeds) == 1:
        return f"{text}."
    if findings.has_every_seed_everywhere:
        return f"{text}. Means are over the trials of {len(findings.seeds)} seeds."
    return (
        f"{text}. Not every setting has every seed: each mean is over the seeds that its setting has, and each "
        "difference over those that both settings have."
    )


def _variant_text(variant: Variant) -> str:
    """Return a variant's closing text, under a heading with its name if the sweep has other variants."""
    heading = f"== {terms_label(variant.terms)} ==" if variant.terms else ""
    return joined([heading, closing_text(variant.findings, in_sweep=True)], "\n")


def _overview(variants: list[Variant]) -> str:
    """Return a table with the scores of each variant at its best point."""
    lines = []
    for variant in variants[:MOST_LINES]:
        best, quantity = best_row(variant.findings.rows), variant.findings.run.metric.quantity
        scores = [with_se(best.measured(quantity)), number(best.predicted(quantity)), number(best.cross_validated)]
        advised = dict.fromkeys(each.point.method for each in variant.findings.recommendations if each.is_advice)
        lines.append(
            [terms_label(variant.terms), best.point.method, quantity.replace("_", " "), *scores, ", ".join(advised)]
        )
    table = aligned_table(
        ["at its best point", "method", "metric", "measured", "predicted", "estimated", "recommended"], lines
    )
    return joined([table, more_lines_note(len(variants), "results.csv")], "\n")


def _effect_line(effect: KeyEffect) -> str:
    """Say what one change of a swept key gains: with its interval at a single point, or else summed up over all."""
    first, count = effect.differences[0], len(effect.differences)
    context = f" ({terms_label(effect.context)})" if effect.context else ""
    change = f"{terms_label(first.setting)} against {terms_label(first.reference)}{context}"
    if count == 1:
        return f"  {change}: gain {gain_text(first.gain, first.row)}"
    gains = [difference.gain.mean for difference in effect.differences]
    least, most = (number(gain, "+", first.row.score) for gain in (min(gains), max(gains)))
    tally = f"clearly better at {effect.clearly_better} of {count} points and worse at {effect.clearly_worse}"
    return f"  {change}: {tally}; gains {least} to {most}"


def _effects_text(effects: list[KeyEffect]) -> str:
    """List what each change of a swept key gains. The text is empty if no jobs could be paired."""
    if not effects:
        return ""
    lines = ["Paired on the same data, where a gain above 0 is better:", *map(_effect_line, effects[:MOST_NAMED])]
    if len(effects) > MOST_NAMED:
        lines.append(f"  and {len(effects) - MOST_NAMED} more in differences.csv")
    return "\n".join(lines)


def _search_text(search: Search) -> str:
    """Say which job of a search got the best score, and what it scored on the test part."""
    keys = ", ".join(f"{key}={values[search.best]}" for key, values in search.values.items())
    text = f"The best job has {keys}. Its {search.kind} {search.metric.label} is {number(search.scores[search.best])}."
    if search.kind == "cross-validated":
        test_score = with_se(search.rows[search.best].measured(search.metric.quantity))
        text += f"\nThe best of many estimates is too good, so quote its test {search.metric.label}: {test_score}."
    return f"{text}\nsearch.png has the score against each searched key, and summary.txt the rankings."


def sweep_text(findings: SweepFindings) -> SweepText:
    """Put a sweep's findings into words: those of each variant, an overview of the variants, and the paired gains."""
    heading, variants = _heading(findings), findings.variants
    in_full = list(map(_variant_text, variants))
    printed = in_full if len(variants) <= _MOST_IN_FULL else ["summary.txt has the findings for each line below."]
    ending = [_overview(variants) if len(variants) > 1 else "", _effects_text(findings.effects)]
    if findings.search is not None:
        heading = f"{heading}\n{_search_text(findings.search)}"
    summary = joined([heading, *in_full, *ending], "\n\n")
    return SweepText(heading if findings.search else joined([heading, *printed, *ending], "\n\n"), summary)
