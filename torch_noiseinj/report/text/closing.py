"""The closing text of a run or a sweep: which paragraphs it has in which order, and those on a sweep's jobs."""

from torch_noiseinj.analysis.contrasts import count_clear
from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.analysis.jobs import Difference, KeyEffect, Search, key_effects
from torch_noiseinj.analysis.rows import best_row
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.migrations.runs import CROSS_VALIDATION
from torch_noiseinj.report.labels import approximation_note, count_range, joined, shared_settings, terms_label
from torch_noiseinj.report.text.advice import advice_text, baseline_text
from torch_noiseinj.report.text.agreement import agreement_text, checks_text, learning_text, missing_predictions
from torch_noiseinj.report.text.carry_over import carry_over_text
from torch_noiseinj.report.text.conclusion import conclusion_text
from torch_noiseinj.report.text.duels import duels_text
from torch_noiseinj.report.text.formatting import first_few, gain_text, number, short_table, with_se
from torch_noiseinj.report.text.ranking import ranking_text, verdict_lines
from torch_noiseinj.report.text.scores import bias_variance_text, score_tables, scores_without_repeats
from torch_noiseinj.samples.partitions import LEAVE_ONE_OUT, VALIDATION_PART
from torch_noiseinj.store.records import OUTDATED, Results, RunRecord
from torch_noiseinj.store.sweep import Sweep

_MOST_VERDICTS = 9  # rankings that get a printed sentence each; more of them are summed up
_MOST_RANKINGS = 4  # of a variant of a sweep, that summary.txt has in full
_MOST_IN_FULL = 3  # variants whose own text is printed
_BRIEF_LINES = 6  # of the printed table of scores
_MOST_KEYS = 8  # that the heading of a sweep names


def _heading(results: Results) -> str:
    """Say what was run, which score is reported, over how many trials, and how it was cross-validated."""
    run, planned = results.run, results.run.config.schedule.trials
    trials = count_range(map(len, results.measurements))  # while a run grows, its new points have fewer
    if not (planned or any(results.measurements)):
        basis = "theory alone"
    elif results.finished == planned:
        basis = f"{trials} trials, ± one standard error"
    else:
        basis = f"{trials} of {planned} trials so far, ± one standard error"
    lines = [terms_label(shared_settings(run)), f"Test {run.metric.label} ({run.metric.unit}), {basis}"]
    return joined([*lines, _schemes_text(results)], "\n")


def _schemes_text(results: Results) -> str:
    """Say how the trials held out training samples to tune on; empty if they did not."""
    schemes = {trial.scheme for by_trial in results.measurements for trial in by_trial.values() if trial.scheme}
    sentences = []
    if cross_validations := {scheme for scheme in schemes if not scheme.startswith(VALIDATION_PART)}:
        how = " or ".join(_scheme_label(scheme, results.run) for scheme in sorted(cross_validations))
        sentences.append(f"Each trial cross-validates its training rows: {how}.")
    if schemes != cross_validations:
        sentences.append("Trained features choose their strength, weight decay and last step on a validation part.")
    return " ".join(sentences)


def _scheme_label(scheme: str, run: RunRecord) -> str:
    """Name a scheme of cross-validation, with the form of leaving one out if the user chose one."""
    form = run.config.training.tuning.leave_one_out
    return f"{scheme} ({form})" if scheme == LEAVE_ONE_OUT and form != "auto" else scheme


def _warnings(run: RunRecord) -> list[str]:
    """Return the warnings that the run's scores may mislead, because of its data or of the release that made it."""
    warnings = [f"Warning: {caution}." for caution in run.data.cautions]
    if run.outdated_by == CROSS_VALIDATION:
        reason = OUTDATED[CROSS_VALIDATION]
        warnings.insert(0, f"Warning: this run's scores and advice may be too good, because {reason}. Run it anew.")
    return warnings


def _paragraphs(*paragraphs: str) -> str:
    return joined((paragraph.strip() for paragraph in paragraphs), "\n\n")


def _cautions(variant: Variant) -> str:
    """Return all that should temper one's trust in the scores."""
    return _paragraphs(scores_without_repeats(variant.rows), *_warnings(variant.run))


def _verdict(variant: Variant) -> str:
    """Return what a variant found. On real data that is its recommendation, and nothing else gives a verdict."""
    if variant.recommendations:
        return f"{advice_text(variant)}\n{_schemes_text(variant.results)}"
    contested = [ranking for ranking in variant.rankings if len(ranking.rows) > 1]
    if len(variant.rankings) == 1:
        verdict = ranking_text(variant.rankings[0])
    elif 0 < len(contested) <= _MOST_VERDICTS:
        verdict = verdict_lines(contested)
    else:
        verdict = conclusion_text(variant)
    has_other_caveat = variant.predictions.tuned or 0 < len(contested) <= _MOST_VERDICTS
    duels = duels_text(variant.duels, with_caveat=not has_other_caveat)
    return joined([verdict, duels, *map(baseline_text, variant.baselines.values())], "\n")


def answer_text(findings: Findings) -> str:
    """Return the part of the closing text that says what a run found; empty if no part of it sums the run up."""
    return (
        "" if findings.sweep.is_merged else _paragraphs(*(part(findings.variants[0]) for part in (_verdict, _cautions)))
    )


def _variant_texts(variant: Variant, findings: Findings) -> tuple[str, str]:
    """Put a variant into words: briefly, and in full for summary.txt. Both begin with what it found.

    The brief text has one small table. The full one has every ranking, and what the diagnostics show.
    """
    rows, rankings, heading = variant.rows, variant.rankings, _heading(variant.results)
    name = f"== {terms_label(variant.terms)} ==" if variant.terms else ""
    verdict = joined([name, _verdict(variant)], "\n")
    asked_for = carry_over_text(variant.carry_overs), bias_variance_text(rows), checks_text(findings.charts)
    brief_scores = ""
    if not variant.recommendations:  # which come with a table of their own
        table = (
            "" if len(rankings) == 1 else joined([score_tables(rows, _BRIEF_LINES), missing_predictions(rows)], "\n")
        )
        brief_scores = joined([heading, table, agreement_text(variant, names_misses=False)], "\n")

    tables = [score_tables(rows), missing_predictions(rows)]
    if rankings and (len(rankings) <= _MOST_RANKINGS or not findings.sweep.is_merged):
        is_shown_above = len(rankings) == 1 and not variant.recommendations
        tables = [] if is_shown_above else [ranking_text(each, not variant.recommendations) for each in rankings]
    learning = learning_text(findings.charts.get("learning_curves", []))
    details = heading, *tables, approximation_note(*rows), agreement_text(variant), learning
    return (
        _paragraphs(verdict, _cautions(variant), brief_scores, *asked_for),
        _paragraphs(verdict, _cautions(variant), *details, *asked_for),
    )


def _jobs_text(sweep: Sweep) -> str:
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


def _variants_table(variants: list[Variant]) -> str:
    """Return a table with the scores of each variant at its best point."""
    lines = []
    for variant in variants:
        best, quantity = best_row(variant.rows), variant.run.metric.quantity
        scores = [with_se(best.measured(quantity)), number(best.predicted(quantity)), number(best.cross_validated)]
        advised = dict.fromkeys(each.point.method for each in variant.recommendations if each.is_advice)
        name, metric = terms_label(variant.terms), quantity.replace("_", " ")
        lines.append([name, best.point.method, metric, *scores, ", ".join(advised)])
    header = ["at its best point", "method", "metric", "measured", "predicted", "estimated", "recommended"]
    return short_table(header, lines, "results.csv")


def _effect_line(effect: KeyEffect) -> str:
    """Say what one change of a swept key gains: with its interval at a single point, or else summed up over all."""
    first = effect.differences[0]
    context = f" ({terms_label(effect.context)})" if effect.context else ""
    change = f"{terms_label(first.setting)} against {terms_label(first.reference)}{context}"
    row, gains = first.contrast.row, [difference.contrast.gain() for difference in effect.differences]
    if len(gains) == 1:
        return f"{change}: gain {gain_text(gains[0], row)}"
    wins, losses = count_clear(gains)
    means = [gain.mean for gain in gains]
    least, most = number(min(means), "+", row.score), number(max(means), "+", row.score)
    return f"{change}: clearly better at {wins} of {len(gains)} points and worse at {losses}; gains {least} to {most}"


def _effects_text(differences: list[Difference]) -> str:
    """List what each change of a swept key gains. The text is empty if no jobs could be paired."""
    if not differences:
        return ""
    lines = first_few(list(map(_effect_line, key_effects(differences))), "in differences.csv")
    return "\n  ".join(["Paired on the same data, where a gain above 0 is better:", *lines])


def _search_text(search: Search) -> str:
    """Say which job of a search got the best score, and what it scored on the test part."""
    keys = ", ".join(f"{key}={values[search.best]}" for key, values in search.values.items())
    text = f"The best job has {keys}. Its {search.kind} {search.metric.label} is {number(search.scores[search.best])}."
    if search.kind == "cross-validated":
        test_score = with_se(search.rows[search.best].measured(search.metric.quantity))
        text += f"\nThe best of many estimates is too good, so quote its test {search.metric.label}: {test_score}."
    return f"{text}\nsearch.png has the score against each searched key, and summary.txt the rankings."


def closing_texts(findings: Findings) -> tuple[str, str]:
    """Return the text to print, and the longer one for summary.txt, which has every variant in full.

    A search prints only its heading, and a sweep with many variants prints only the table that compares them.
    """
    briefly, in_full = zip(*(_variant_texts(variant, findings) for variant in findings.variants), strict=True)
    if not findings.sweep.is_merged:
        return briefly[0], "\n".join([*findings.data_notes, in_full[0]])
    heading = joined([_jobs_text(findings.sweep), findings.search and _search_text(findings.search)], "\n")
    ending = [_variants_table(findings.variants) if len(in_full) > 1 else "", _effects_text(findings.differences)]
    summary = joined([heading, *in_full, *ending], "\n\n")
    if findings.search is not None:
        return heading, summary
    return joined([heading, *(briefly if len(briefly) <= _MOST_IN_FULL else ()), *ending], "\n\n"), summary
