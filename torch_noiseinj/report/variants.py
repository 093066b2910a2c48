"""The parts of a sweep that no one run could hold together, and their charts side by side."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.schema import Tree
from torch_noiseinj.analysis.layout import NO_AXIS, Facet, Term, make_facets
from torch_noiseinj.analysis.rows import Row, make_rows
from torch_noiseinj.config.points import Point
from torch_noiseinj.report.charts import Chart, Curve, simplified
from torch_noiseinj.report.labels import joined, term_label
from torch_noiseinj.store.pool import pooled
from torch_noiseinj.store.records import Results
from torch_noiseinj.store.sweep import Job, Sweep


class Variant(NamedTuple):
    terms: list[Term]  # enough to tell it from the others
    jobs: list[Job]
    results: Results
    facets: list[Facet]
    rows: dict[Point, Row]  # by the point as it was asked for

    @property
    def label(self) -> str:
        return ", ".join(map(term_label, self.terms))


def shared_keys(jobs: list[Job]) -> Tree:
    """Each key's value where the jobs agree on it, and all their seeds."""
    first = jobs[0].keys
    keys = {key: value if all(job.keys[key] == value for job in jobs) else None for key, value in first.items()}
    if "seed" in keys:
        keys["seed"] = " ".join(map(str, sorted({job.keys["seed"] for job in jobs})))
    return keys


def terms_of(job: Job, keys: Iterable[str]) -> list[Term]:
    values = {key: job.keys[key] for key in keys}
    return [Term(key, value if type(value) in (int, float) else str(value)) for key, value in values.items()]


def _telling(sweep: Sweep) -> list[str]:
    """Keys that tell the variants apart. Names come first, since they bring other keys with them."""
    keys: list[str] = []
    for key in sorted(sweep.variant_keys, key=lambda key: not key.endswith(".name")):
        before, after = ({tuple(map(job.keys.get, each)) for job in sweep.jobs} for each in (keys, [*keys, key]))
        if len(after) > len(before) or len(sweep.variant_keys) <= 3:
            keys.append(key)
    return keys


def variants_of(sweep: Sweep) -> list[Variant]:
    seeds, telling, found = sorted({job.results.run.config.schedule.seed for job in sweep.jobs}), _telling(sweep), []
    for jobs in group_by(sweep.jobs, lambda job: tuple(map(job.keys.get, sweep.variant_keys))).values():
        results = pooled(jobs, seeds)
        rows = {row.point.as_asked(): row for row in make_rows(results)}
        found.append(Variant(terms_of(jobs[0], telling), jobs, results, make_facets(results.run), rows))
    return found


def numeric_axis(variants: list[Variant]) -> str | None:
    """Where the points make no curves, the numeric key with the most values does."""
    if any(facet.axis != NO_AXIS for variant in variants for facet in variant.facets):
        return None
    columns = [set(terms) for terms in zip(*(variant.terms for variant in variants), strict=True)]
    numeric = [each for each in columns if all(not isinstance(x, str) and math.isfinite(x) for _, x in each)]
    return max(numeric, key=len).pop().key if numeric else None


def _along(curves: list[tuple[Any, Curve]]) -> Curve:
    """Single values, with their places on the axis, as one curve."""
    x, own = zip(*sorted(curves, key=lambda each: each[0]), strict=True)
    curve = Curve(own[0].series, list(x), [each.measured[0] for each in own], [each.predicted[0] for each in own])
    return replace(curve, limit=replace(curve, predicted=[(each.limit or each).predicted[0] for each in own]))


def side_by_side(
    variants: list[Variant], data_keys: list[str], axis: str | None, charts_of: Callable[[Variant], list[Chart]]
) -> list[Chart]:
    """Variants on the same data share their charts, and others get their own."""
    charts: dict[Hashable, Chart] = {}
    curves: dict[Hashable, list[tuple[Any, Curve]]] = {}
    for variant in variants:
        terms = [each for each in variant.terms if each.key != axis]
        in_title = [term_label(each) for each in terms if each.key in data_keys]
        in_label = tuple(each for each in terms if each.key not in data_keys)
        for chart in charts_of(variant):
            title = joined([*in_title, chart.title], ", ")
            key = title, chart.axis, chart.y_label
            charts.setdefault(key, replace(chart, title=title, axis=axis or chart.axis))
            for curve in chart.curves:
                series = curve.series._replace(terms=(*curve.series.terms, *in_label))
                twin = curve.stands_in_for and curve.stands_in_for._replace(
                    terms=(*curve.stands_in_for.terms, *in_label)
                )
                x = next((each.value for each in variant.terms if each.key == axis), None)
                curves.setdefault(key, []).append((x, replace(curve, series=series, stands_in_for=twin)))
    for place, chart in charts.items():
        alike = group_by(curves[place], lambda each: each[1].label).values()
        own = [_along(group) for group in alike] if axis else [curve for _, curve in curves[place]]
        chart.curves = list(map(simplified, own))
    return list(charts.values())
