"""The paragraphs on a sweep's jobs: how they differ, how each variant did, and what each swept key gains."""

from torch_noiseinj.analysis.contrasts import count_clear
from torch_noiseinj.analysis.jobs import Difference, KeyEffect, Search, key_effects
from torch_noiseinj.analysis.rows import best_row
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.report.labels import joined, terms_label
from torch_noiseinj.report.text.formatting import (
    MOST_LINES,
    aligned_table,
    first_few,
    gain_text,
    more_lines_note,
    number,
    with_se,
)
from torch_noiseinj.store.sweep import Sweep

_MOST_KEYS = 8  # that the heading names


def jobs_text(sweep: Sweep) -> str:
    """Say how many runs the sweep has, in which keys they differ, and how their seeds are averaged."""
    jobs = sweep.jobs
    keys = list(jobs[0].keys)
    if len(keys) > _MOST_KEYS:
        named = keys[: _MOST_KEYS - 1]
        keys = [*named, f"{len(keys) - len(named)} more keys"]
    text = "1 run" if len(jobs) == 1 else f"{len(jobs)} runs, which differ in {', '.join(keys) or 'no key'}"
    seeds = {job.keys.get("seed") for job in jobs}
    if len(seeds) == 1:
        return f"{text}."
    if sweep.has_every_seed_everywhere:
        return f"{text}. Means are over the trials of {len(seeds)} seeds."
    return (
        f"{text}. Not every setting has every seed: each mean is over the seeds that its setting has, and each "
        "difference over those that both settings have."
    )


def variants_table(variants: list[Variant]) -> str:
    """Return a table with the scores of each variant at its best point."""
    lines = []
    for variant in variants[:MOST_LINES]:
        best, quantity = best_row(variant.rows), variant.run.metric.quantity
        scores = [with_se(best.measured(quantity)), number(best.predicted(quantity)), number(best.cross_validated)]
        advised = dict.fromkeys(each.point.method for each in variant.recommendations if each.is_advice)
        name, metric = terms_label(variant.terms), quantity.replace("_", " ")
        lines.append([name, best.point.method, metric, *scores, ", ".join(advised)])
    header = ["at its best point", "method", "metric", "measured", "predicted", "estimated", "recommended"]
    return joined([aligned_table(header, lines), more_lines_note(len(variants), "results.csv")], "\n")


def _effect_line(effect: KeyEffect) -> str:
    """Say what one change of a swept key gains: with its interval at a single point, or else summed up over all."""
    first = effect.differences[0]
    context = f" ({terms_label(effect.context)})" if effect.context else ""
    change = f"{terms_label(first.setting)} against {terms_label(first.reference)}{context}"
    row, gains = first.contrast.row, [difference.contrast.gain() for difference in effect.differences]
    if len(gains) == 1:
        return f"{change}: gain {gain_text(gains[0], row)}"
    means, (wins, losses) = [gain.mean for gain in gains], count_clear(gains)
    least, most = number(min(means), "+", row.score), number(max(means), "+", row.score)
    return f"{change}: clearly better at {wins} of {len(gains)} points and worse at {losses}; gains {least} to {most}"


def effects_text(differences: list[Difference]) -> str:
    """List what each change of a swept key gains. The text is empty if no jobs could be paired."""
    if not differences:
        return ""
    lines = first_few(list(map(_effect_line, key_effects(differences))), "in differences.csv")
    return "\n  ".join(["Paired on the same data, where a gain above 0 is better:", *lines])


def search_text(search: Search) -> str:
    """Say which job of a search got the best score, and what it scored on the test part."""
    keys = ", ".join(f"{key}={values[search.best]}" for key, values in search.values.items())
    text = f"The best job has {keys}. Its {search.kind} {search.metric.label} is {number(search.scores[search.best])}."
    if search.kind == "cross-validated":
        test_score = with_se(search.rows[search.best].measured(search.metric.quantity))
        text += f"\nThe best of many estimates is too good, so quote its test {search.metric.label}: {test_score}."
    return f"{text}\nsearch.png has the score against each searched key, and summary.txt the rankings."
