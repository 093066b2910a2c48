"""The parts of a sweep that no one run could hold together: what each shows, and their charts side by side."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.trees import Tree
from torch_noiseinj.analysis.baselines import compare_with_baselines
from torch_noiseinj.analysis.carry_over import carry_overs
from torch_noiseinj.analysis.contrasts import noise_against_dropout
from torch_noiseinj.analysis.curves import Chart, Curve, gain_charts, merge_close_predictions, score_charts
from torch_noiseinj.analysis.forecast import outlook_of
from torch_noiseinj.analysis.layout import NO_AXIS, Term
from torch_noiseinj.analysis.ranking import rank_methods
from torch_noiseinj.analysis.recommendation import recommend
from torch_noiseinj.analysis.rows import Row, make_rows
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import BIAS, TRAIN_ERROR, VARIANCE, on_clean
from torch_noiseinj.store.records import Predictions
from torch_noiseinj.store.sweep import NAME, Job, Sweep, pooled

_FEW_KEYS = 3  # if the variants differ in no more keys than this, they are named by all of them


class Variant:
    """What those jobs of a sweep show that differ only in their points and seeds, and so are pooled into one run.

    A job is what one command ran. A sweep has several variants if its jobs differ in a key that a single run cannot
    list, such as ``solver`` or ``input_dim``. A run on its own is the one variant of a sweep with one job.
    """

    def __init__(self, sweep: Sweep, jobs: list[Job], terms: tuple[Term, ...]) -> None:
        self.jobs = jobs
        self.terms = terms  # enough to tell it from the other variants
        self.data_terms = tuple(term for term in self.terms if term.key in sweep.data_keys)
        self.results = pooled(sweep, jobs) if sweep.is_merged else jobs[0].results
        self.run = self.results.run
        self.rows = rows = make_rows(self.results)  # in the order of the run's points
        self._row_of_point = {row.point.as_asked(): row for row in rows}
        wants_ranking = sweep.is_merged or self.run.config.reporting.verdict
        has_scores = any(not math.isnan(row.score) for row in rows)
        self.rankings = rank_methods(rows) if wants_ranking and has_scores else []
        self.baselines = compare_with_baselines(rows, self.results.baselines)
        self.recommendations = recommend(rows, self.baselines)
        self.outlooks = [outlook for outlook in map(outlook_of, self.recommendations) if outlook is not None]
        self.duels = noise_against_dropout(rows)
        self.carry_overs = carry_overs(rows)  # frozen beside trained features

    @property
    def predictions(self) -> Predictions:
        return required("predictions", self.run.predictions)

    def rows_of(self, job: Job) -> list[Row]:
        """Return the pooled rows at the points of one of the jobs, in that job's order."""
        return [self._row_of_point[point.as_asked()] for point in job.results.run.points]

    def rows_with_keys(self) -> list[tuple[Tree, Row]]:
        """Return each pooled row, with the swept keys of the jobs that measured it."""
        jobs_of: dict[Point, list[Job]] = {}
        for job in self.jobs:
            for point in job.results.run.points:
                jobs_of.setdefault(point.as_asked(), []).append(job)
        return [(shared_keys(jobs_of[row.point.as_asked()]), row) for row in self.rows]

    def charts(self) -> dict[str, list[Chart]]:
        """Return the charts of the variant's scores and gains, by their kind."""
        run, metric = self.run, self.run.metric
        corrupted = [row for row in self.rows if row.point.condition.is_corrupted]
        return {
            "metric": score_charts(self.rows, [metric.quantity]),
            "training_error": score_charts(self.rows, [TRAIN_ERROR]),
            "other_metrics": score_charts(self.rows, [other.quantity for other in run.metrics if other != metric]),
            "bias_variance": score_charts(self.rows, [BIAS, VARIANCE] if run.config.diagnostics.bias_variance else []),
            "corrupted": score_charts(corrupted, [metric.quantity]),
            "clean": score_charts(corrupted, [on_clean(metric.quantity)]),  # the same models on clean test inputs
            "gains": gain_charts(self.rows, self.duels),
        }


def shared_keys(jobs: list[Job]) -> Tree:
    """Return each swept key's value, or ``None`` if the jobs differ in it. ``seed`` is the tuple of all their seeds."""
    keys = {key: value if all(job.keys[key] == value for job in jobs) else None for key, value in jobs[0].keys.items()}
    if "seed" in keys:
        keys["seed"] = tuple(sorted({job.keys["seed"] for job in jobs}))
    return keys


def terms_of(job: Job, keys: Iterable[str]) -> tuple[Term, ...]:
    """Return a job's values of some swept keys as terms. Whatever is not a number becomes text."""
    values = {key: job.keys[key] for key in keys}
    return tuple(Term(key, value if type(value) in (int, float) else str(value)) for key, value in values.items())


def _naming_keys(sweep: Sweep) -> list[str]:
    """Return the swept keys by which the variants are named.

    A few keys are all kept, unless the user named the runs. Otherwise a key is kept only if it tells more variants
    apart than the keys before it. The run's ``name`` and keys such as ``teacher.name`` are tried first, since other
    keys change along with them.
    """

    def distinct_settings(keys: list[str]) -> int:
        return len(sweep.jobs_by(keys))

    naming_keys: list[str] = []
    are_few = len(sweep.variant_keys) <= _FEW_KEYS and NAME not in sweep.variant_keys
    names_first = sorted(sweep.variant_keys, key=lambda key: (key == NAME, key.endswith(".name")), reverse=True)
    for key in names_first:
        if are_few or distinct_settings([*naming_keys, key]) > distinct_settings(naming_keys):
            naming_keys.append(key)
    return naming_keys


def variants_of(sweep: Sweep) -> list[Variant]:
    """Divide a sweep's jobs into variants, and analyse each."""
    naming_keys = _naming_keys(sweep)
    return [Variant(sweep, jobs, terms_of(jobs[0], naming_keys)) for jobs in sweep.jobs_by(sweep.variant_keys)]


def numeric_axis(variants: list[Variant]) -> str | None:
    """Return the swept key that serves as the x axis across the variants: the numeric one with the most values.

    Return ``None`` if no key is numeric, or if some variant's own points already vary along an x axis.
    """
    if any(row.facet.axis != NO_AXIS for variant in variants for row in variant.rows):
        return None
    settings = [dict(variant.terms) for variant in variants]
    values = {key: {setting[key] for setting in settings} for key in settings[0]}
    numeric = [key for key in values if all(not isinstance(x, str) and math.isfinite(x) for x in values[key])]
    return max(numeric, key=lambda key: len(values[key]), default=None)


def _joined_curve(placed_values: list[tuple[Any, Curve]]) -> Curve:
    """Join curves of a single value each, which are given with their places on the x axis, into one curve."""
    x, curves = zip(*sorted(placed_values, key=lambda placed: placed[0]), strict=True)
    measured = [curve.measured[0] for curve in curves]
    joined = Curve(curves[0].series, list(x), measured, [curve.predicted[0] for curve in curves])
    # A curve without a separate prediction for an infinite size gives its only prediction.
    limit = replace(joined, predicted=[(curve.limit or curve).predicted[0] for curve in curves])
    return replace(joined, limit=limit)


def _merged_curves(placed: list[tuple[Any, Curve]], axis: str | None) -> list[Curve]:
    """Return the variants' curves for one chart: as they are or, given their places along an ``axis``, joined."""
    if axis is None:
        curves = [curve for _, curve in placed]
    else:
        by_series = group_by(placed, lambda placed_curve: placed_curve[1].series.identity)
        curves = [_joined_curve(values) for values in by_series.values()]
    return list(map(merge_close_predictions, curves))


def _merged_chart(placed: list[tuple[Any, Chart]], axis: str | None) -> Chart:
    """Return one chart with the curves of several, which are given with their places along the ``axis``, if any."""
    _, first = placed[0]
    curves = _merged_curves([(x, curve) for x, chart in placed for curve in chart.curves], axis)
    # Several charts may have the same curve of the best possible error, so only one is kept for each x and series.
    bounds = {(x, curve.series.identity): (x, curve) for x, chart in placed for curve in chart.best_possible}
    best_possible = _merged_curves(list(bounds.values()), axis)
    return replace(first, axis=axis or first.axis, curves=curves, best_possible=best_possible)


def side_by_side(charts_by_variant: dict[Variant, list[Chart]], axis: str | None) -> list[Chart]:
    """Merge the variants' charts of one kind. Charts are merged if they show the same thing on the same data.

    Each curve's name gets the terms of its variant. If ``axis`` names a swept key, each variant has a single value for
    each series, and those values are joined into a curve along that key. A curve keeps both its predictions, for the
    finite and for an infinite size, only if they visibly differ.
    """
    placed: dict[Hashable, list[tuple[Any, Chart]]] = {}  # the charts to merge, each with its variant's x
    for variant, charts in charts_by_variant.items():
        x = None if axis is None else dict(variant.terms).get(axis)
        data_terms = tuple(term for term in variant.data_terms if term.key != axis)
        curve_terms = tuple(term for term in variant.terms if term.key != axis and term not in data_terms)
        for chart in charts:
            identity = data_terms, chart.terms, chart.axis, chart.quantity, chart.run.metric.unit, chart.compared_method
            curves = [curve.renamed(add=curve_terms) for curve in chart.curves]
            placed.setdefault(identity, []).append((x, replace(chart, data_terms=data_terms, curves=curves)))
    return [_merged_chart(group, axis) for group in placed.values()]
