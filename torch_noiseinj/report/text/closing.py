"""The closing text of a run, or of one variant of a sweep."""

from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.migrations.runs import CROSS_VALIDATION
from torch_noiseinj.report.labels import approximation_note, count_range, describe, joined
from torch_noiseinj.report.text.advice import baseline_text, recommendation_text
from torch_noiseinj.report.text.agreement import agreement_text, curve_paragraphs, missing_predictions
from torch_noiseinj.report.text.bias_variance import bias_variance_text
from torch_noiseinj.report.text.carry_over import carry_over_text
from torch_noiseinj.report.text.conclusion import conclusion_text
from torch_noiseinj.report.text.duels import duels_text
from torch_noiseinj.report.text.ranking import ranking_text, verdict_lines
from torch_noiseinj.report.text.scores import score_tables, scores_without_repeats
from torch_noiseinj.samples.partitions import LEAVE_ONE_OUT, VALIDATION_PART
from torch_noiseinj.store.records import OUTDATED, Results, RunRecord

_MOST_RANKINGS = 4  # that a variant of a sweep prints in full; more of them get a sentence each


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
    lines = [describe(run), f"Test {run.metric.label} ({run.metric.unit}), {basis}"]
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


def _paragraphs(paragraphs: list[str]) -> str:
    return joined((paragraph.strip() for paragraph in paragraphs), "\n\n")


def _advice(findings: Findings) -> str:
    """Return the recommendations, how noise did against dropout, and all that should temper one's trust in them."""
    recommendations = (
        recommendation_text(recommendation, findings.rows) for recommendation in findings.recommendations
    )
    return _paragraphs(
        [
            "\n".join(recommendations),
            # A ranking and a conclusion have caveats of their own.
            duels_text(findings.duels, with_caveat=not (findings.rankings or findings.tuned_predictions)),
            *map(baseline_text, findings.baselines.values()),
            scores_without_repeats(findings),
            *_warnings(findings.run),
        ]
    )


def answer_text(findings: Findings) -> str:
    """Return the part of the closing text that says what the run found; empty if no part of it sums the run up."""
    if findings.recommendations:
        return _advice(findings)
    return verdict_lines(findings.rankings) or conclusion_text(findings)


def closing_text(findings: Findings, *, in_sweep: bool = False) -> str:
    """Put a run's findings into words.

    On real data, the recommendation comes first, and the evidence for it follows. On synthetic data, the scores and
    their agreement with the theory come first, and the conclusion last. ``in_sweep`` gives the shorter text for a
    variant of a sweep, which leaves out the diagnostic curves.
    """
    rows, rankings = findings.rows, findings.rankings
    contested = [ranking for ranking in rankings if len(ranking.contenders) > 1]
    prints_rankings = (bool(contested) and len(rankings) <= _MOST_RANKINGS) if in_sweep else bool(rankings)
    advice = _advice(findings)
    return _paragraphs(
        [
            advice if findings.recommendations else "",
            _heading(findings.results),
            "" if prints_rankings else score_tables(findings),
            agreement_text(findings),
            "" if prints_rankings else missing_predictions(rows),  # a ranking has these among its notes
            *(map(ranking_text, rankings) if prints_rankings else [verdict_lines(contested)]),
            "" if findings.recommendations else advice,
            carry_over_text(findings.carry_overs),
            bias_variance_text(findings),
            joined(dict.fromkeys(map(approximation_note, rows)), " "),
            *([] if in_sweep else curve_paragraphs(findings.curves)),
            "" if rankings else conclusion_text(findings),
        ]
    )
