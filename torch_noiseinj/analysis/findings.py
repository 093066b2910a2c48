"""Everything that the measurements of a sweep show. A run on its own is a sweep of one job."""

from torch_noiseinj.analysis.curves import Chart, trace_charts
from torch_noiseinj.analysis.jobs import paired_differences, search_of
from torch_noiseinj.analysis.rows import make_rows
from torch_noiseinj.analysis.variants import Variant, numeric_axis, side_by_side, variants_of
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.config.points import key_of
from torch_noiseinj.store.configuration import level_key
from torch_noiseinj.store.records import Results
from torch_noiseinj.store.sweep import Sweep, sweep_of_one


class Findings:
    """What a run or a sweep shows, as data. The reports only put it into words, tables and figures."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.variants = variants_of(sweep)
        self.rows = [row for variant in self.variants for row in variant.rows]
        # Each job's own rows, whose trials are not pooled with those of other jobs.
        self.job_rows = [make_rows(job.results) for job in sweep.jobs] if sweep.is_merged else [self.rows]
        self.differences = paired_differences(sweep, self.variants)
        self.search = search_of(sweep, self.job_rows)
        self.charts = _charts(sweep, self.variants)

    @property
    def is_about_strengths(self) -> bool:
        """Whether only methods and their strengths are compared, on real data. Gains then say more than errors."""
        is_one_data_set = len(self.variants) == 1 and self.variants[0].run.data.is_real
        return is_one_data_set and all(row.facet.is_about_strengths for row in self.rows)

    @property
    def data_notes(self) -> list[str]:
        """The sentences that say what was decided about the user's data."""
        notes = [note for variant in self.variants for note in variant.run.data.description]
        return list(dict.fromkeys(notes)) if self.sweep.is_merged else notes

    @property
    def panel_keys(self) -> list[str]:
        """The swept keys along which a figure lays out its charts as a grid, or none if the sweep does not form one.

        A dimension of the sweep is a key, or several keys that always change together. A grid needs exactly two
        dimensions, other than those that vary within one chart: the methods, and whatever key sets the x axis.
        """
        axes = {chart.axis for chart in self.charts["metric"]}
        # The user sets an x axis by keys of other names, such as ``noise.std`` for ``level``.
        strengths = set(map(level_key, AUGMENTATIONS)) if "level" in axes else set()
        widths = {"num_features"} if "features_per_sample" in axes else set()
        within_chart = {"methods", *axes, *map(key_of, axes), *strengths, *widths}
        dimensions = [keys for keys in self.sweep.dimensions if within_chart.isdisjoint(keys)]
        return [key for keys in dimensions for key in keys] if len(dimensions) == 2 else []


def _charts(sweep: Sweep, variants: list[Variant]) -> dict[str, list[Chart]]:
    """Return all charts by their kind, such as ``metric`` or ``gains``, with the variants' curves in shared charts.

    Only a run on its own has the charts of what its trials recorded, such as learning curves.
    """
    own_charts = {variant: variant.charts() for variant in variants}
    swept_axis = numeric_axis(variants)
    has_real_data = any(variant.run.data.is_real for variant in variants)
    charts = {}
    for kind in own_charts[variants[0]]:
        keeps_own_axis = kind == "gains" and has_real_data  # there the gains lie along the strength
        of_kind = {variant: own_charts[variant][kind] for variant in variants}
        charts[kind] = side_by_side(of_kind, None if keeps_own_axis else swept_axis)
    if not sweep.is_merged:  # a run on its own
        # ``side_by_side`` has dropped one of any two predictions that nearly agree, but a run's gains keep both.
        charts["gains"] = own_charts[variants[0]]["gains"]
        forecasts = {row: each for outlook in variants[0].outlooks for row, each in outlook.forecasts.items()}
        charts |= trace_charts(variants[0].rows, forecasts)
    return charts


def analyse(results: Results | Sweep) -> Findings:
    """Return the findings of a run or of a sweep."""
    return Findings(results if isinstance(results, Sweep) else sweep_of_one(results))
