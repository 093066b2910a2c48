"""The closing text of a run, and the tables that go with it."""

import math
from typing import Any, NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.layout import Facet
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.migrations.runs import CROSS_VALIDATION
from torch_noiseinj.report import terminal
from torch_noiseinj.report.baselines import baseline_records, baseline_text
from torch_noiseinj.report.labels import condition_label, describe, joined
from torch_noiseinj.report.recommendation import recommend
from torch_noiseinj.report.verdict import contests
from torch_noiseinj.samples.partitions import LEAVE_ONE_OUT
from torch_noiseinj.store.records import OUTDATED, Results

_MOST_RANKINGS = 4  # of a sweep; more of them get a sentence each


class Closing(NamedTuple):
    text: str
    verdict: list[dict[str, Any]]
    baselines: list[dict[str, Any]]


def trial_count(results: Results) -> str:
    """While a run grows, its new points have fewer trials than the others."""
    most = max(map(len, results.measurements))
    return str(most) if most == results.finished else f"{results.finished} to {most}"


def heading(results: Results) -> str:
    run, planned = results.run, results.run.config.schedule.trials
    if not (planned or any(results.measurements)):
        count = "theory alone"
    elif results.finished == planned:
        count = f"{trial_count(results)} trials, ± one standard error"
    else:
        count = f"{trial_count(results)} of {planned} trials so far, ± one standard error"
    lines = [describe(run), f"Test {run.metric.label} ({run.metric.unit}), {count}"]
    if schemes := {each.scheme for trials in results.measurements for each in trials.values() if each.scheme}:
        asked = run.config.training.tuning.leave_one_out
        form = {} if asked == "auto" else {LEAVE_ONE_OUT: f"{LEAVE_ONE_OUT} ({asked})"}
        how = " or ".join(form.get(scheme, scheme) for scheme in sorted(schemes))
        lines.append(f"Estimated by {how} on the training rows. A tuned strength or ridge is the median choice.")
    return "\n".join(lines)


def _findings(results: Results, facets: list[Facet], rows: list[Row], ranks: bool) -> list[str]:
    run, parts = results.run, []
    if any(row.prediction.scores for row in rows):
        lines = [terminal.agreement(facets, rows), terminal.paired_agreement(facets, rows)]
        if max(map(len, results.measurements)) == 1:
            lines = ["Agreement with the theory needs two trials or more."]
        if results.finished and run.config.training.solver == "sgd" and (steps := run.config.training.sgd.steps):
            lines.append(f"Those predictions are for the minimum, which {steps} steps may not reach.")
        parts.append(joined([*lines, terminal.doubts(facets, rows)], "\n"))
    if not ranks:  # a ranking has its own notes
        parts.append(terminal.unpredicted(rows))
    parts.append(terminal.approximations(rows))
    return parts


def closing(results: Results, facets: list[Facet], rows: list[Row], remarks: list[str], is_sweep: bool) -> Closing:
    """A sweep always has a verdict. ``remarks`` are further findings."""
    run, recommendations = results.run, recommend(results, rows)
    has_scores = any(not math.isnan(row.score) for row in rows)
    found = []
    if has_scores and (is_sweep or run.config.reporting.verdict):
        found = contests(facets, rows, [each.row for each in recommendations if each.is_advice])
    rivalries = [each for each in found if len(each.records) > 1]
    ranks = (bool(rivalries) and len(found) <= _MOST_RANKINGS) if is_sweep else bool(found)
    parts = [heading(results), "" if ranks else terminal.closing_table(facets, rows)]
    parts += [*_findings(results, facets, rows, ranks), *remarks]
    if ranks:
        parts += [each.text for each in found]
    else:
        lines = [each.line for each in rivalries[: terminal.MOST_LINES]]
        if len(lines) < len(rivalries):
            lines.append(f"({len(rivalries) - len(lines)} more are in verdict.csv)")
        parts.append(joined([*lines, *dict.fromkeys(each.caveat for each in rivalries)], "\n"))

    baselines = []
    conditions = group_by(rows, lambda row: row.point.condition) if results.baselines else {}
    for condition, group in conditions.items():
        leader = min(group, key=lambda row: row.cost)
        baselines += baseline_records(results, leader)
        parts.append(baseline_text(results, leader, f", for {condition_label(condition)}" * (len(conditions) > 1)))
    parts.append(terminal.scores_without_repeats(facets, rows))
    if run.outdated_by == CROSS_VALIDATION:
        reason = OUTDATED[CROSS_VALIDATION]
        parts.append(f"Warning: this run's scores and advice may be too good, because {reason}. Run it anew.")
    parts += [f"Warning: {caution}." for caution in run.data.cautions]
    parts.append("\n".join(each.text(rows) for each in recommendations))
    text = joined((part.strip() for part in parts), "\n\n")
    return Closing(text, [record for each in found for record in each.records], baselines)
