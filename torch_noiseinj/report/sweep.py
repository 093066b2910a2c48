"""Every report of a sweep. Its trials are pooled over the seeds."""

import functools
import math
from typing import Any

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.schema import Tree
from torch_noiseinj.analysis.rows import Row, best_row, make_rows
from torch_noiseinj.config.points import Point
from torch_noiseinj.report.charts import Chart, full_charts
from torch_noiseinj.report.closing import closing
from torch_noiseinj.report.contents import Report
from torch_noiseinj.report.differences import differences, differences_text
from torch_noiseinj.report.gain_charts import gain_charts, is_about_strengths
from torch_noiseinj.report.hparams import sessions
from torch_noiseinj.report.labels import describe, joined
from torch_noiseinj.report.render import add_charts
from torch_noiseinj.report.results import csv_record
from torch_noiseinj.report.terminal import MOST_LINES, number, table, with_se
from torch_noiseinj.report.typeset import results_table
from torch_noiseinj.report.variants import Variant, numeric_axis, shared_keys, side_by_side, variants_of
from torch_noiseinj.store.sweep import Job, Sweep

_MOST_IN_FULL = 3  # variants whose whole text is printed


def _keyed_rows(variant: Variant) -> list[tuple[Tree, Row]]:
    """Each row, with the keys of the jobs that it is from."""
    jobs: dict[Point, list[Job]] = {}
    for job in variant.jobs:
        for point in job.results.run.points:
            jobs.setdefault(point.as_asked(), []).append(job)
    return [(shared_keys(jobs[point]), row) for point, row in variant.rows.items()]


def _record(keys: Tree, row: Row) -> dict[str, Any]:
    """Where a key has a column already, that says more, such as the value of a tuned ridge."""
    return keys | csv_record(row) | ({"seed": keys["seed"]} if "seed" in keys else {})


def _errors(variant: Variant) -> list[Chart]:
    return full_charts(variant.facets, list(variant.rows.values()), [variant.results.run.metric.quantity])


def _gains(variant: Variant) -> list[Chart]:
    return gain_charts(variant.facets, list(variant.rows.values()))


def _add_charts(report: Report, sweep: Sweep, variants: list[Variant]) -> None:
    gains = side_by_side(variants, sweep.data_keys, None, _gains)
    errors = side_by_side(variants, sweep.data_keys, numeric_axis(variants), _errors)
    gains_lead = len(variants) == 1 and all(map(is_about_strengths, variants[0].facets))
    groups = {"gains": gains, "results": errors} if gains_lead else {"results": errors, "gains": gains}
    counts = sorted({len(row.trials) for variant in variants for row in variant.rows.values()})
    trials = " to ".join(dict.fromkeys(map(str, (counts[0], counts[-1]))))
    add_charts(report, groups, describe(*(variant.results.run for variant in variants)), trials, gains_lead)


def _heading(sweep: Sweep) -> str:
    jobs, keys = sweep.jobs, list(sweep.jobs[0].keys)
    if len(keys) > 8:
        keys[7:] = [f"{len(keys) - 7} more keys"]
    text = "1 run" if len(jobs) == 1 else f"{len(jobs)} runs, which differ in {', '.join(keys) or 'no key'}"
    seeds = {job.keys.get("seed") for job in jobs}
    if len(seeds) == 1:
        return f"{text}."
    settings = group_by(jobs, lambda job: tuple(job.keys[key] for keys in sweep.dimensions for key in keys))
    if all({job.keys["seed"] for job in each} == seeds for each in settings.values()):
        return f"{text}. Means are over the trials of {len(seeds)} seeds."
    return f"{text}. Not every setting has every seed: means are over its own, and differences over the shared ones."


def _overview(variants: list[Variant]) -> str:
    lines = []
    for variant in variants[:MOST_LINES]:
        best, quantity = best_row(variant.rows.values()), variant.results.run.metric.quantity
        scores = [with_se(best.measured(quantity)), number(best.predicted(quantity)), number(best.cross_validated)]
        lines.append([variant.label, best.point.method, quantity.replace("_", " "), *scores])
    text = table(["at its best point", "method", "metric", "measured", "predicted", "estimated"], lines)
    return joined(
        [text, f"({len(variants) - len(lines)} more are in results.csv)" * (len(variants) > len(lines))], "\n"
    )


def render_sweep(sweep: Sweep) -> Report:
    variants = variants_of(sweep)
    keyed = [pair for variant in variants for pair in _keyed_rows(variant)]
    terms = [dict(variant.terms) for variant in variants for _ in variant.rows]
    report = Report(math.nan, functools.partial(results_table, [row for _, row in keyed], terms))
    report.add_table("results", [_record(keys, row) for keys, row in keyed])
    _add_charts(report, sweep, variants)

    each_job = []
    for job in sweep.jobs:
        rows = make_rows(job.results)
        each_job += [{"job": job.folder} | _record(job.keys, row) for row in rows]
        report.events.sessions += sessions(rows, job.keys)
    report.add_table("jobs", each_job)
    paired = differences(sweep, variants)
    report.add_table("differences", [each.record() for each in paired])

    texts, verdicts, baselines = [], [], []
    for variant in variants:
        found = closing(variant.results, variant.facets, list(variant.rows.values()), [], is_sweep=True)
        keys = {key: variant.jobs[0].keys[key] for key in sweep.variant_keys}
        texts.append(joined([variant.label and f"== {variant.label} ==", found.text], "\n"))
        verdicts += [keys | record for record in found.verdict]
        baselines += [keys | record for record in found.baselines]
    report.add_table("verdict", verdicts)
    report.add_table("baselines", baselines)

    ending = [_overview(variants) if len(variants) > 1 else "", differences_text(paired)]
    shown = texts if len(variants) <= _MOST_IN_FULL else ["summary.txt has the findings for each line below."]
    report.text = joined([_heading(sweep), *shown, *ending], "\n\n")
    report.add_summary(joined([_heading(sweep), *texts, *ending], "\n\n"))
    return report
