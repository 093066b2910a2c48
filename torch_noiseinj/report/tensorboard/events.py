"""What TensorBoard shows of the charts.

Each series has an ``empirical`` and a ``theory`` run with the same tags, which Time Series overlays. The tab Custom
Scalars can draw only one kind of line, and gives each run one colour. So there a method has a single run, in which the
line with its squares is the measurement, and a shaded band is the prediction. The printed address lists only those
runs.
"""

import io
import itertools
import math
import re
import urllib.parse
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from torch.utils.tensorboard import summary

from torch_noiseinj.analysis.agreement import allowed_gap
from torch_noiseinj.analysis.curves import BEST_POSSIBLE, GAINS, Chart, Curve
from torch_noiseinj.config.quantities import TRAIN_ERROR
from torch_noiseinj.report import labels
from torch_noiseinj.report.labels import joined
from torch_noiseinj.report.tensorboard.event_files import Summaries, write_runs
from torch_noiseinj.report.tensorboard.hparams import Session, session_runs

MOST_TICKED = 40  # if more runs are listed, TensorBoard opens with none of them drawn
MOST_SERIES = 100  # with the sessions, their files must stay below the usual limit of 1,024 open ones
_COLOURS = 7  # that TensorBoard has for its runs
_LONGEST_FOLDER_NAME = 150  # bytes, which leaves room for a checksum within the usual limit of 255
_RGBA = 4  # TensorBoard's number for that colour space

Scalars = list[tuple[float, float, float]]  # x, value and half the band's width; on the same step, the later one wins


class _StepScale(NamedTuple):
    """How places on an x axis become TensorBoard's steps, which are integers."""

    tag_ending: str  # which tells the reader about the scale
    caption: str  # the same for a chart's title
    factor: int
    is_logarithmic: bool = False

    def step(self, x: float) -> int:
        return round(self.factor * (math.log10(x) if self.is_logarithmic else x))


def _step_scale(axis: str, x: list[float]) -> _StepScale:
    """Choose a scale on which the ascending places ``x`` along ``axis`` fall on different integer steps."""
    if not x:
        return _StepScale("", "", 0)
    if labels.is_count(axis) or axis == "layer":
        return _StepScale(f"_vs_{axis}", f" by {labels.key_caption(axis)}", 1)
    if axis == "ridge":
        return _StepScale("_vs_log10_ridge_x1000", " by 1000 × log₁₀ ridge", 1000, is_logarithmic=True)
    smallest_gap = np.diff(x).min(initial=1)
    decimals = math.ceil(-math.log10(smallest_gap) - 1e-9)  # a rounding error must not add a decimal
    factor = 10 ** min(9, max(3, decimals))
    return _StepScale(f"_vs_{axis}_x{factor}", f" by {factor} × {labels.key_caption(axis)}", factor)


def _band_tags(tag: str) -> dict[str, str]:
    """Return the tags of the line and of the band's ends that Custom Scalars draws for the values under ``tag``."""
    return {part: f"with_band/{tag}/{part}" for part in ("value", "lower", "upper")}


def _title(chart: Chart, scale: _StepScale, is_validated: bool) -> str:
    """Return a chart's title in Custom Scalars, such as ``relu: test error by copies``."""
    quantity = chart.quantity.replace("train_", "training ").replace("_", " ")
    if chart.quantity in GAINS:
        quantity, _, _unit = labels.quantity_label(chart).partition("\n")
    prefix = "cross-validated " if is_validated else ""
    names = ", ".join(f"step {step} is {name}" for step, name in enumerate(chart.names_on_axis))
    return joined([labels.chart_caption(chart), prefix + quantity + scale.caption, names], ": ")


def _folder_name(label: str) -> str:
    """Return a label as a safe name for a folder. If it has to change, a checksum keeps it apart from similar ones."""
    safe = re.sub(r"[^\w =,.+\[\]-]", "_", label)
    name = safe.encode()[:_LONGEST_FOLDER_NAME].decode(errors="ignore")
    return name if name == label else f"{name} {zlib.crc32(label.encode()):08x}"


def _scalars_by_run(curve: Curve, chart_x: list[float]) -> dict[str, Scalars]:
    """Return a curve's values as (x, value, error bar), by the last part of the name of their TensorBoard run.

    ``empirical`` has the measurements, and ``theory`` the prediction. If the curve has two predictions, ``theory`` is
    for an infinite size and ``theory_finite`` for the real one. ``closed_form`` is the minimum that SGD approaches.
    A single value without a place on the x axis is repeated at all of the chart's places, ``chart_x``.
    """
    places = curve.x or chart_x or [0.0]  # a chart without an x axis has the single step 0
    repeats = len(places) // len(curve.predicted)  # 1, unless the curve is such a single value
    scalars = {"empirical": [(x, mean, se) for x, (mean, se) in zip(places, curve.measured * repeats, strict=True)]}
    theories = {"theory": curve} if curve.limit is None else {"theory": curve.limit, "theory_finite": curve}
    for run, theory in theories.items():
        fine_x, fine_values = theory.smooth or ([], [])
        all_x, all_values = fine_x + places, fine_values + theory.predicted * repeats
        scalars[run] = [(x, value, 0.0) for x, value in zip(all_x, all_values, strict=True)]
    if curve.forecast:  # the band is as wide as the interval, but symmetric
        scalars["forecast"] = [(samples, score, (high - low) / 2) for samples, score, low, high in curve.forecast]
    if curve.closed_form is not None:
        scalars["closed_form"] = [(x, curve.closed_form, 0.0) for x in places]
    return scalars


def _summaries(values: Iterable[tuple[float, dict[str, float]]], scale: _StepScale) -> Summaries:
    """Turn pairs of x and the values by tag into TensorBoard's summaries, in the order of their steps.

    What TensorBoard cannot draw is left out: values that are not finite, and x = 0 on a logarithmic scale.
    """
    by_step = {
        scale.step(x): by_tag
        for x, by_tag in values
        if all(map(math.isfinite, by_tag.values())) and not (scale.is_logarithmic and x == 0)
    }
    return [
        (step, Summary(value=[{"tag": tag, "simple_value": value} for tag, value in by_tag.items()]))
        for step, by_tag in sorted(by_step.items())
    ]


def _theory_band(measured: Scalars, predicted: list[float], is_gain: bool) -> Scalars:
    """Return (x, prediction, half width) at each measured x: the band within which a measurement agrees with theory.

    A band of one standard error would mostly hide under the line. A gain's band is as wide as its 95% interval. A
    single ``predicted`` value holds at every x.
    """
    band = []
    for (x, _, error_bar), prediction in zip(measured, itertools.cycle(predicted)):
        error_bar = 0 if math.isnan(error_bar) else error_bar
        has_interval = is_gain and error_bar != 0
        band.append((x, prediction, error_bar if has_interval else allowed_gap(error_bar, prediction)))
    return band


def _line_and_band(line: Scalars, band: Scalars, tag: str) -> list[tuple[float, dict[str, float]]]:
    """Return for each x the values of the three tags that Custom Scalars draws: the line and the band's two ends."""
    tags, values = _band_tags(tag), []
    for (x, on_line, _), (_, centre, half_width) in zip(line, band, strict=True):
        reach = 0 if math.isnan(half_width) else half_width
        values.append((x, {tags["value"]: on_line, tags["lower"]: centre - reach, tags["upper"]: centre + reach}))
    return values


def _heading(category: str, chart: Chart) -> str:
    """Return the heading under which a chart stands in Custom Scalars, which says what its lines and bands are."""
    measured = [curve for curve in chart.curves if any(math.isfinite(mean) for mean, _ in curve.measured)]
    error_bar = "95% interval" if chart.quantity in GAINS else "standard error"
    if not any(map(_has_theory, measured)):
        band = f"its {error_bar}"
    else:
        band = "theory" if all(map(_has_theory, measured)) else f"theory, or else the {error_bar}"
    legend = f"Line with squares: measured. Shaded band: {band}." if measured else "Line: theory."
    if any(curve.forecast for curve in chart.curves):
        legend += " Runs that end in /forecast are not measured."
    is_training_error = category == "results" and chart.quantity == TRAIN_ERROR  # so that test errors come first
    return f"{'Training error' if is_training_error else category.replace('_', ' ').capitalize()}. {legend}"


def _has_theory(curve: Curve) -> bool:
    return all(map(math.isfinite, curve.predicted))


class Events:
    """Collects what a report shows in TensorBoard, until ``write`` puts it into event files."""

    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self._runs: dict[str, Summaries] = defaultdict(list)
        self._series: set[str] = set()  # the folders of the series that have runs
        self._images_and_texts: list[Summary] = []
        self._layout: dict[str, list[layout_pb2.Chart]] = defaultdict(list)  # of the tab Custom Scalars, by heading

    def _admit(self, series_folder: str) -> bool:
        """Return whether a series may have runs. Only the first ``MOST_SERIES`` that ask are admitted."""
        if len(self._series) < MOST_SERIES:
            self._series.add(series_folder)
        return series_folder in self._series

    def _add_curve(self, curve: Curve, chart_x: list[float], is_gain: bool, tag: str, scale: _StepScale) -> bool:
        """Add a curve's measurements and predictions to their TensorBoard runs. Return whether anything was added.

        Each value is written twice: under ``tag`` for the tab Time Series, and with a shaded band for the tab Custom
        Scalars. The band of the measurements shows the theory if there is one, and otherwise their own error bars.
        """
        folder = _folder_name(labels.series_label(curve.series))
        if not self._admit(folder):  # there are too many series
            return False
        has_added = False
        for run, scalars in _scalars_by_run(curve, chart_x).items():
            for_time_series = _summaries([(x, {tag: value}) for x, value, _ in scalars], scale)
            if not for_time_series:
                continue
            band_shows_theory = run == "empirical" and _has_theory(curve)
            band = _theory_band(scalars, curve.predicted, is_gain) if band_shows_theory else scalars
            for_custom_scalars = _summaries(_line_and_band(scalars, band, tag), scale)
            if len(chart_x) < 2:  # a band at a single step would be invisible, so it is repeated at the next
                for_custom_scalars += [(step + 1, summary) for step, summary in for_custom_scalars]
            self._runs[f"{folder}/{run}"] += for_time_series + for_custom_scalars
            has_added = True
        return has_added

    def add_charts(self, category: str, charts: list[Chart]) -> None:
        """Add the charts under ``category``. Each is followed by one of its cross-validated gains, if it has any."""
        for chart in charts:
            self._add_chart(category, chart, is_validated=False)
            if validated := [curve.validated for curve in chart.curves if curve.validated is not None]:
                self._add_chart(category, replace(chart, curves=validated), is_validated=True)

    def _add_chart(self, category: str, chart: Chart, is_validated: bool) -> None:
        """Add a chart's curves as scalars, and a chart of them under ``category`` in the tab Custom Scalars."""
        chart_x, is_gain = chart.x, chart.quantity in GAINS
        scale = _step_scale(chart.axis, chart_x)
        quantity = f"cross_validated_{chart.quantity}" if is_validated else chart.quantity
        name = joined([labels.chart_title(chart), quantity + scale.tag_ending], "/")
        tag = f"{category}/{re.sub(r'[^A-Za-z0-9_./-]+', '_', name)}"
        curves = *chart.curves, *chart.best_possible
        has_values = [self._add_curve(curve, chart_x, is_gain, tag, scale) for curve in curves]
        if any(has_values):  # every run has all three of a chart's tags or none, or else TensorBoard complains
            shown = layout_pb2.Chart(title=_title(chart, scale, is_validated), margin={"series": [_band_tags(tag)]})
            self._layout[_heading(category, chart)].append(shown)

    def add_image(self, name: str, png: bytes) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        # Time Series sorts by tag, so this name puts the images after the curves.
        image = Summary.Image(height=height, width=width, colorspace=_RGBA, encoded_image_string=png)
        self._images_and_texts.append(Summary(value=[Summary.Value(tag=f"with_true_axes/{name}", image=image)]))

    def add_text(self, name: str, text: str) -> None:
        code_block = "\n".join(f"    {line}" for line in text.splitlines())  # so that Markdown leaves it alone
        self._images_and_texts.append(summary.text(name, code_block))

    def _listed_runs(self) -> tuple[list[str], str]:
        """Return the runs that TensorBoard should list when it opens, and a regular expression that selects them.

        Those are the runs of the measurements, or of the predictions if nothing was measured, and the runs of the best
        possible error and of forecasts. If they are too many, only as many are listed as TensorBoard has colours.
        """
        kind = "empirical" if any(name.endswith("/empirical") for name in self._runs) else "theory"
        names = [name for name in self._runs if name.endswith(f"/{kind}")]
        extras = {
            pattern: [name for name in self._runs if re.search(pattern, name) and name not in names]
            for pattern in (f"^{BEST_POSSIBLE}", "forecast$")
        }
        if len(listed := [*names, *itertools.chain(*extras.values())]) <= MOST_TICKED:
            return listed, "|".join([f"{kind}$", *filter(extras.get, extras)])
        return names[:_COLOURS], f"^({'|'.join(map(re.escape, names[:_COLOURS]))})$"

    @property
    def address(self) -> str:
        """The address at which a local TensorBoard shows the charts, unsmoothed and with the right runs listed."""
        _, pattern = self._listed_runs()
        return f"http://localhost:6006/?smoothing=0#custom_scalars&regexInput={urllib.parse.quote(pattern, safe='')}"

    def _layout_summary(self) -> Summary:
        """Return the summary that tells the tab Custom Scalars which charts to show."""
        layout = layout_pb2.Layout(category=[{"title": name, "chart": charts} for name, charts in self._layout.items()])
        tensor = {"dtype": "DT_STRING", "string_val": [layout.SerializeToString()]}
        plugin = metadata.create_summary_metadata()
        return Summary(value=[Summary.Value(tag=metadata.CONFIG_SUMMARY_TAG, metadata=plugin, tensor=tensor)])

    def write(self, folder: Path) -> None:
        """Bring the event files in ``folder`` up to date with all that was collected."""
        listed, _ = self._listed_runs()
        runs = {name: self._runs[name] for name in (*listed, *self._runs)}  # the first get the most distinct colours
        # Images, texts and the layout go into a listed run, since TensorBoard would hide them in any other.
        host = listed[0] if listed else "report"
        hosted = [(0, extra) for extra in (*self._images_and_texts, self._layout_summary())]
        runs[host] = [*runs.get(host, ()), *hosted]
        write_runs(folder, runs | session_runs(self.sessions))
