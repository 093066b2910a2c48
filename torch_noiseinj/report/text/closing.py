"""The closing text of a run or a sweep: which paragraphs it has in which order, and those on a sweep's jobs."""

from torch_noiseinj.analysis.contrasts import count_clear
from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.analysis.jobs import Difference, KeyEffect, Search, key_effects
from torch_noiseinj.analysis.rows import best_row
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.migrations.runs import CROSS_VALIDATION
from torch_noiseinj.report.labels import approximation_note, count_range, joined, shared_settings, terms_label
from torch_noiseinj.report.text.advice import baseline_text, recommendation_text
from torch_noiseinj.report.text.agreement import agreement_text, missing_predictions, traces_text
from torch_noiseinj.report.text.carry_over import carry_over_text
from torch_noiseinj.report.text.conclusion import conclusion_text
from torch_noiseinj.report.text.duels import duels_text
from torch_noiseinj.report.text.formatting import first_few, gain_text, number, short_table, with_se
from torch_noiseinj.report.text.ranking import ranking_text, verdict_lines
from torch_noiseinj.report.text.scores import bias_variance_text, score_tables, scores_without_repeats
from torch_noiseinj.samples.partitions import LEAVE_ONE_OUT, VALIDATION_PART
from torch_noiseinj.store.records import OUTDATED, Results, RunRecord
from torch_noiseinj.store.sweep import Sweep

_MOST_RANKINGS = 4  # that a variant of a sweep prints in full; more of them get a sentence each
_MOST_IN_FULL = 3  # variants whose whole text is printed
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
    schemes = {trial.scheme for by_trial in results.measurements for trial in by_trial.values() if trial.scheme}
    if cross_validations := schemes - {VALIDATION_PART}:
        how = " or ".join(_scheme_label(scheme, run) for scheme in sorted(cross_validations))
        lines.append(f"Estimated by {how} on the training rows. A tuned strength or ridge is the median choice.")
    if VALIDATION_PART in schemes:
        lines.append(
            "Trained features choose their strength, weight decay and last step on a validation part of the training "
            "rows. The median choice is shown."
        )
    return "\n".join(lines)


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


def _advice(variant: Variant) -> str:
    """Return the recommendations, how noise did against dropout, and all that should temper one's trust in them."""
    recommendations = "\n".join(recommendation_text(each, variant.rows) for each in variant.recommendations)
    has_other_caveat = variant.rankings or variant.predictions.tuned  # a ranking and a conclusion have their own
    duels = duels_text(variant.duels, with_caveat=not has_other_caveat)
    baselines = map(baseline_text, variant.baselines.values())
    warnings = _warnings(variant.run)
    return _paragraphs(recommendations, duels, *baselines, scores_without_repeats(variant.rows), *warnings)


def answer_text(findings: Findings) -> str:
    """Return the part of the closing text that says what a run found; empty if no part of it sums the run up."""
    if findings.sweep.is_merged:
        return ""
    (variant,) = findings.variants
    if variant.recommendations:
        return _advice(variant)
    return verdict_lines(variant.rankings) if variant.rankings else conclusion_text(variant)


def _evidence(variant: Variant, is_brief: bool) -> str:
    """Return the scores and their agreement with the theory, in one of two forms.

    The long form prints every ranking in full. The short form has tables of scores, and one sentence for each ranking.
    It is used if there are no rankings or, with ``is_brief``, if they are many or none of them has two rows to compare.
    """
    rows, rankings = variant.rows, variant.rankings
    contested = [ranking for ranking in rankings if len(ranking.rows) > 1]
    has_room = not is_brief or (contested and len(rankings) <= _MOST_RANKINGS)
    if rankings and has_room:  # the notes in a full ranking already say why a prediction is missing
        return _paragraphs(agreement_text(variant), *map(ranking_text, rankings))
    return _paragraphs(score_tables(rows), agreement_text(variant), missing_predictions(rows), verdict_lines(contested))


def _variant_text(variant: Variant, findings: Findings) -> str:
    """Put a variant into words, under a heading with its name if the sweep has others.

    On real data, the recommendation comes first, and the evidence for it follows. On synthetic data, the scores and
    their agreement with the theory come first, and the conclusion last.
    """
    advice = _advice(variant)
    evidence = [_heading(variant.results), _evidence(variant, is_brief=findings.sweep.is_merged)]
    main_part = [advice, *evidence] if variant.recommendations else [*evidence, advice]
    text = _paragraphs(
        *main_part,
        carry_over_text(variant.carry_overs),
        bias_variance_text(variant.rows),
        joined(dict.fromkeys(map(approximation_note, variant.rows)), " "),
        traces_text(findings.charts),
        "" if variant.rankings else conclusion_text(variant),
    )
    return f"== {terms_label(variant.terms)} ==\n{text}" if variant.terms else text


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
    in_full = [_variant_text(variant, findings) for variant in findings.variants]
    if not findings.sweep.is_merged:
        return in_full[0], "\n".join([*findings.data_notes, in_full[0]])
    heading = joined([_jobs_text(findings.sweep), findings.search and _search_text(findings.search)], "\n")
    ending = [_variants_table(findings.variants) if len(in_full) > 1 else "", _effects_text(findings.differences)]
    summary = joined([heading, *in_full, *ending], "\n\n")
    if findings.search is not None:
        return heading, summary
    if len(in_full) > _MOST_IN_FULL:
        return joined([heading, "summary.txt has the findings for each line below.", *ending], "\n\n"), summary
    return summary, summary
