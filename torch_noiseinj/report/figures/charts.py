"""Drawing a chart: the prediction is a line, and a measurement is a marker with its error bar."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from torch_noiseinj.analysis.curves import DENSITY, GAIN, GAINS, NOISE_GAIN, Chart, Curve
from torch_noiseinj.analysis.jobs import Search
from torch_noiseinj.analysis.layout import is_logarithmic
from torch_noiseinj.config.points import MODEL_KEYS
from torch_noiseinj.config.quantities import BIAS, TRAIN_ERROR, VARIANCE
from torch_noiseinj.report import labels
from torch_noiseinj.report.figures.panels import along_widths, as_grid
from torch_noiseinj.report.figures.plots import MOST_CHARTS, MOST_IN_GRID, MOST_IN_LEGEND, Plot
from torch_noiseinj.report.figures.style import (
    Look,
    Style,
    colour_of,
    literal,
    looks,
    make_x_logarithmic,
    neutral_looks,
    widen_y_axis,
    wrapped,
)

_FORMULATION_MARKERS = {"gaussian": "x", "limiting": "+"}
_LETTERS_ALONG_AXIS = 60  # that the names of methods side by side share
_INTERVAL_GAP, _INTERVALS_WIDTH = 4, 12  # points: between the intervals at one x, and at most for all of them
_MOST_UPRIGHT_NAMES = 5  # more are turned by 90 degrees

# The interpolation peak must not flatten the rest of a chart.
_LOGARITHMIC_PEAK = 8  # the y axis is logarithmic if the largest value is more than this many times the median
_HEADROOM = 3  # the y axis ends at this many times the largest value, even if a finer curve goes higher
# Nor must a large gain hide a small one that is clear. If the axis spans this many times the small one,
# it is linear only near 0.
_LOGARITHMIC_GAINS = 25
_LEAST_SHARE_OF_HEIGHT = 0.15  # that the curves keep, when the axis is stretched down to the best possible error
_BOUND_LINE: dict[str, Any] = {"color": "black", "ls": (0, (6, 2, 1, 2))}  # for that error


def _thin_line(look: Look, style: Style) -> dict[str, Any]:
    """Return Matplotlib's options for a curve's error bars and secondary lines."""
    return {"color": look.colour, "lw": style.scale}


def _main_line(look: Look, style: Style, is_dashed: bool) -> dict[str, Any]:
    """Return Matplotlib's options for a curve's main line. In print, each curve keeps the dashes of its look."""
    dashes = "--" if is_dashed and not style.is_paper else look.dashes
    return {"color": look.colour, "lw": 1.4 * style.scale, "ls": dashes}


def _hollow_marks(marker: str, style: Style) -> dict[str, Any]:
    """Return Matplotlib's options for the markers of measurements."""
    return {"marker": marker, "ms": 4.5 * style.scale, "mfc": "white", "mew": style.scale}


def _is_predicted(curve: Curve) -> bool:
    return not np.isnan(curve.predicted).all()


def _draw_flat_curve(axes: Axes, curve: Curve, look: Look, style: Style) -> dict[str, Any]:
    """Draw a value that has no place on the x axis as a horizontal line, and its error bar as a band.

    Return the options of its entry in the legend.
    """
    (mean, half_width), line = curve.measured[0], _main_line(look, style, is_dashed=True)
    axes.axhline(curve.predicted[0] if _is_predicted(curve) else mean, **line)
    if np.isfinite(mean + half_width):
        axes.axhspan(mean - half_width, mean + half_width, color=look.colour, alpha=0.15, lw=0)
    if curve.limit is not None:
        axes.axhline(curve.limit.predicted[0], ls=":", **_thin_line(look, style))
    return line


def _draw_predictions(axes: Axes, curve: Curve, x: list[float], look: Look, style: Style) -> None:
    """Draw a curve's prediction as its main line, and its limit and its closed form as thin dotted ones."""
    line, thin = _main_line(look, style, is_dashed=curve.series.formulation == "limiting"), _thin_line(look, style)
    if len(x) == 1:  # a single value gets a short bar
        axes.plot(x, curve.predicted, "_", color=look.colour, ms=30 * style.scale, mew=1.5 * style.scale)
    else:
        axes.plot(*(curve.smooth or (x, curve.predicted)), **line)
    if (limit := curve.limit) is not None:
        dotted_or_marked = ":" if len(x) > 1 else "1"  # "1" is Matplotlib's three-pointed star
        axes.plot(*(limit.smooth or (x, limit.predicted)), dotted_or_marked, **thin)
    if curve.closed_form is not None:
        axes.axhline(curve.closed_form, ls=":", **thin)


def _draw_curve(axes: Axes, curve: Curve, x: list[float], look: Look, style: Style) -> dict[str, Any]:
    """Draw a curve at the places ``x``: its predictions, any cross-validated gains, and its measurements.

    Return the options of its entry in the legend.
    """
    line = _main_line(look, style, is_dashed=curve.series.formulation == "limiting")
    _draw_predictions(axes, curve, x, look, style)
    if (validated := curve.validated) is not None and validated.x is not None:
        gains, half_widths = np.transpose(validated.measured)
        axes.plot(validated.x, gains, marker=".", **line)
        axes.fill_between(validated.x, gains - half_widths, gains + half_widths, color=look.colour, alpha=0.18, lw=0)
    means, error_bars = np.transpose(curve.measured)
    marker = "" if np.isnan(means).all() else _FORMULATION_MARKERS.get(curve.series.formulation, look.marker)
    marks = _hollow_marks(marker, style)
    axes.errorbar(x, means, error_bars, ls="", capsize=2 * style.scale, zorder=3, **_thin_line(look, style), **marks)
    has_line = _is_predicted(curve) or validated is not None
    return line | marks | ({} if has_line else {"ls": ""})


def _draw_training_curve(axes: Axes, curve: Curve, x: list[float], look: Look, style: Style) -> dict[str, Any]:
    """Draw a curve that is measured along the steps of training, and has no prediction, as a line with a band.

    Return the options of its entry in the legend.
    """
    line, (means, error_bars) = _main_line(look, style, is_dashed=False), np.transpose(curve.measured)
    axes.plot(x, means, **line)
    axes.fill_between(x, means - error_bars, means + error_bars, color=look.colour, alpha=0.18, lw=0)
    return line


def _name_curves_on_x_axis(axes: Axes, chart: Chart) -> None:
    """Write each curve's name below it, in a chart whose curves are single values that stand side by side."""
    width = _LETTERS_ALONG_AXIS // min(len(chart.curves), 4)
    names = [wrapped(labels.series_caption(curve.series, chart).replace(", ", "\n"), width) for curve in chart.curves]
    rotation = 90 if len(names) > _MOST_UPRIGHT_NAMES else 0
    axes.set_xticks(range(len(names)), names, fontsize="small", rotation=rotation)
    axes.set_xlim(-0.6, len(names) - 0.4)


def _scale_x_axis(axes: Axes, chart: Chart) -> None:
    """Make the x axis logarithmic if the chart's places call for it, and choose ticks that suit them."""
    x, logarithmic = chart.x, is_logarithmic(chart.axis, chart.x)
    if logarithmic and x[0] == 0:
        axes.set_xscale("symlog", linthresh=x[1])
    elif logarithmic:
        make_x_logarithmic(axes, x[0], x[-1])
    elif len(x) > 1 and x[-1] - x[0] >= 1 and all(value % 1 == 0 for value in x):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _scale_gain_axis(axes: Axes, chart: Chart) -> None:
    """Draw a line at 0, and choose a scale on which the smallest gain whose interval excludes 0 stands clear of it."""
    axes.axhline(0, color="black", lw=0.6)
    gains, half_widths = np.transpose([estimate for curve in chart.curves for estimate in curve.measured])
    sizes = np.abs(gains)
    predicted = np.abs([value for curve in chart.curves for value in curve.predicted])
    clear = sizes[sizes > half_widths]
    largest = np.fmax.reduce([*np.fmax(sizes, sizes + half_widths), *predicted])
    if clear.size and np.ptp(axes.get_ylim()) > _LOGARITHMIC_GAINS * clear.min():
        axes.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(clear.min())), subs=range(2, 10))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.autoscale(axis="y")
    low, high = axes.get_ylim()
    if largest > 0 and max(-low, high) > _HEADROOM * largest:
        axes.set_ylim(max(low, -_HEADROOM * largest), min(high, _HEADROOM * largest))


def _draw_best_possible(axes: Axes, chart: Chart, style: Style) -> None:
    """Draw and label the lowest error that any method can reach, after the y axis has been fitted to the curves.

    If the axis would have to stretch so far that the curves become flat, only a note at its lower end gives the value.
    """
    low, high = axes.get_ylim()
    has_log_scale, notes = axes.get_yscale() == "log", []
    for curve in chart.best_possible:
        lowest, label = min(curve.predicted), labels.series_caption(curve.series, chart)
        with np.errstate(divide="ignore"):
            bound, bottom, top = np.log([lowest, low, high]) if has_log_scale else (lowest, low, high)
        label += f": {lowest:.3g}" if curve.x is None else ""
        if top - bottom < _LEAST_SHARE_OF_HEIGHT * (top - bound):
            notes.append(f"↓ {label}" if curve.x is None else f"↓ {label}: down to {lowest:.3g}")
            continue
        if curve.x is None:
            axes.axhline(lowest, lw=0.9 * style.scale, label=label, **_BOUND_LINE)
            place, coordinates = (0.02, lowest), axes.get_yaxis_transform()
        else:
            axes.plot(*(curve.smooth or (curve.x, curve.predicted)), lw=0.9 * style.scale, label=label, **_BOUND_LINE)
            place, coordinates = (curve.x[curve.predicted.index(lowest)], lowest), axes.transData
        is_at_right_end = curve.x is not None and place[0] == curve.x[-1]
        alignment: dict[str, Any] = {"ha": "right" if is_at_right_end else "left", "va": "top", "fontsize": "small"}
        axes.annotate(label, place, (0, -2), xycoords=coordinates, textcoords="offset points", **alignment)
        end = bound - (0.16 if style.is_paper else 0.09) * (top - bound)  # which leaves room for the label
        axes.set_ylim(min(axes.get_ylim()[0], math.exp(end) if has_log_scale else end), high)
    if notes:
        axes.text(0.02, 0.01, "\n".join(notes), transform=axes.transAxes, fontsize="small", va="bottom")


def _scale_y_axis(axes: Axes, chart: Chart) -> None:
    """Fit the y axis to the chart's quantity: from 0 for a density, with a line at 0 for gains, and tame any peak."""
    means = [measured.mean for curve in chart.curves for measured in curve.measured]
    values = np.array([*means, *(predicted for curve in chart.curves for predicted in curve.predicted)])
    values = values[np.isfinite(values)]
    if chart.quantity == DENSITY:
        axes.set_ylim(0, 1.2 * values.max())
    elif chart.quantity in GAINS:
        _scale_gain_axis(axes, chart)
    elif chart.quantity in (BIAS, VARIANCE) and values.size and values.max() <= _LOGARITHMIC_PEAK * np.median(values):
        axes.set_ylim(min(0, axes.get_ylim()[0]), 1.05 * axes.get_ylim()[1])  # parts of a sum compare best from 0
    elif chart.quantity != TRAIN_ERROR and values.size and values.min() > 0:
        if values.max() > _LOGARITHMIC_PEAK * np.median(values):
            axes.set_yscale("log")
        if axes.get_ylim()[1] > _HEADROOM * values.max():
            axes.set_ylim(0.8 * values.min(), _HEADROOM * values.max())


def _separate_intervals(axes: Axes) -> None:
    """Move each curve's markers and bars a little sideways, so that those at the same x do not hide each other."""
    count = len(axes.containers)
    for index, container in enumerate(axes.containers):
        inches = (index - (count - 1) / 2) * min(_INTERVAL_GAP, _INTERVALS_WIDTH / count) / 72
        for artist in container.get_children():
            artist.set_transform(axes.transData + ScaledTranslation(inches, 0, axes.figure.dpi_scale_trans))


def _name_sides(axes: Axes, chart: Chart) -> None:
    """Write above and below the line at 0 which method is better there, and make room for both on the axis."""
    widen_y_axis(axes, below=0.08, above=0.08)
    options: dict[str, Any] = {"transform": axes.transAxes, "fontsize": "small", "color": "0.3", "ha": "right"}
    axes.text(0.99, 0.99, literal(f"↑ {labels.method_caption(chart.compared_method)} is better"), va="top", **options)
    axes.text(0.99, 0.01, "↓ dropout is better", va="bottom", **options)


def _draw_chart(chart: Chart, peers: list[Curve], axes: Axes, style: Style) -> list[Line2D]:
    """Draw a chart into the axes, and return the entries of its legend. A chart without an x axis needs none.

    ``peers`` are curves of other charts. A curve looks like a peer of the same setting, and unlike the other peers.
    """
    has_x_axis, entries, curves = bool(chart.x), [], [*peers, *chart.curves]
    all_looks = neutral_looks(curves) if chart.quantity == NOISE_GAIN else looks(curves, style)
    for index, (curve, look) in enumerate(zip(chart.curves, all_looks[len(peers) :], strict=True)):
        if chart.quantity in GAINS:  # a second prediction would crowd the intervals
            curve = replace(curve, limit=None)
        if curve.x is None and has_x_axis:
            options = _draw_flat_curve(axes, curve, look, style)
        else:
            draw = _draw_training_curve if chart.follows_training else _draw_curve
            options = draw(axes, curve, curve.x or [index], look, style)
        entries.append(Line2D([], [], label=literal(labels.legend_caption(curve, chart)), **options))
    if not has_x_axis:
        _name_curves_on_x_axis(axes, chart)
    _scale_x_axis(axes, chart)
    _scale_y_axis(axes, chart)
    _draw_best_possible(axes, chart, style)
    x_label = labels.strength_caption(chart.points) if chart.axis == "level" else labels.axis_label(chart.axis)
    axes.set(xlabel=literal(x_label), ylabel=literal(labels.quantity_label(chart)))
    if has_x_axis and (chart.quantity in GAINS or not any(map(_is_predicted, chart.curves))):
        _separate_intervals(axes)
    if chart.quantity == NOISE_GAIN:
        _name_sides(axes, chart)
    style.finish_axes(axes, labels.chart_caption(chart))
    return entries[:MOST_IN_LEGEND] if has_x_axis else []


def _explain_symbols(charts: list[Chart], trials: str) -> str:
    """Say what the lines, markers and bands of the charts stand for. ``trials`` is their number, such as ``3 to 6``."""
    if charts[0].follows_training:
        return f"The candidate that each trial chose: mean of {trials} trials ± standard error. Nothing is predicted."
    curves, are_gains = [curve for chart in charts for curve in chart.curves], charts[0].quantity in GAINS
    sentences = ["Lines: predicted."] if any(map(_is_predicted, curves)) else []
    if not are_gains and any(curve.limit is not None for curve in curves):
        sentences.append("Thin dotted lines: the limit of an infinite size.")
    if trials != "0":
        if are_gains:
            sentences.append(f"Markers: on the test part, mean of {trials} trials with its paired 95% interval.")
        else:
            traced_trials = max(curve.trials or 0 for curve in curves)
            sentences.append(f"Markers: mean of {traced_trials or trials} trials ± standard error.")
        if any(curve.x is None and chart.x for chart in charts for curve in chart.curves):
            sentences.append("Bands: the same, for what has no place on the axis.")
    if any(curve.validated for curve in curves):
        sentences.append("A tuned one stands at its mean strength. Lines and bands: by cross-validation.")
    if any(curve.closed_form is not None for curve in curves):
        sentences.append("Dotted: the closed form.")
    return " ".join(sentences)


def _peers(chart: Chart, shown: list[Chart], error_charts: Sequence[Chart]) -> list[Curve]:
    """Return the curves of other charts with whose looks those of a chart of gains must agree.

    These are the errors of the same settings, if one chart has them all, and else the figure's other gains of its kind.
    """
    if chart.quantity not in GAINS:
        return []
    if chart.quantity == GAIN:
        families = {curve.family for curve in chart.curves}
        for errors in error_charts:
            is_same_facet = errors.data_terms == chart.data_terms and set(errors.terms) <= set(chart.terms)
            if is_same_facet and families <= {curve.family for curve in errors.curves}:
                return errors.curves
    return [curve for other in shown if other.quantity == chart.quantity for curve in other.curves]


def _are_pairs(charts: list[Chart]) -> bool:
    """Return whether two quantities take turns in the charts, such as the test and the training error."""
    quantities = [chart.quantity for chart in charts]
    return len(set(quantities)) == 2 and quantities == quantities[:2] * (len(charts) // 2)


def _can_share_y_axes(charts: list[Chart], is_grid: bool) -> bool:
    """Return whether the charts are worth comparing by height: a grid, or several models, on the same data."""
    has_same_data = len({(chart.run.name, chart.run.data.title, chart.run.metric.unit) for chart in charts}) == 1
    compares_models = all(chart.run.data.is_real and dict(chart.terms).keys() & MODEL_KEYS for chart in charts)
    has_same_quantities = _are_pairs(charts) or len({chart.quantity for chart in charts}) == 1
    return has_same_data and has_same_quantities and (is_grid or compares_models)


def plot_of(charts: list[Chart], title: str, trials: str, error_charts: Sequence[Chart] = ()) -> Plot:
    """Return the figure of the first few charts. If two quantities take turns, the second goes below the first.

    Charts for all combinations of two keys form a grid, with a row for each value of one and a column for each of the
    other. The gain of a series gets the colour and the marker that the series has in ``error_charts``.
    """
    shown, columns = charts[:MOST_CHARTS], None
    grid = None if charts[0].axis == "samples" else as_grid(charts)  # learning curves have a layout of their own
    if grid is not None:
        shown, columns = grid
        if len(shown) > MOST_CHARTS or len({chart.quantity for chart in shown}) > 2:
            shown = [chart for chart in shown if chart.quantity == shown[0].quantity][:MOST_IN_GRID]
    if _are_pairs(shown) and shown[0].axis == "samples":  # learning curves, of which each test condition has two pairs
        columns = 4 if len(shown) % 8 == 0 else 2
    drawers = [partial(_draw_chart, along_widths(chart), _peers(chart, shown, error_charts)) for chart in shown]
    shares_y = _can_share_y_axes(shown, is_grid=grid is not None)
    return Plot(f"{title}\n{_explain_symbols(charts, trials)}", drawers, _are_pairs(shown), columns, shares_y)


def _draw_robustness(clean_chart: Chart, chart: Chart, axes: Axes, style: Style) -> list[Line2D]:
    """Draw the clean scores along x and the corrupted ones of ``chart`` along y. Return the entries of the legend."""
    entries = []
    for clean, corrupted, look in zip(clean_chart.curves, chart.curves, looks(chart.curves, style), strict=True):
        x, x_se = np.transpose(clean.measured)
        y, y_se = np.transpose(corrupted.measured)
        marks: dict[str, Any] = {"color": look.colour, "marker": look.marker, "ms": 5 * style.scale, "mfc": "white"}
        # Without a predicted line, dots join the markers of one series.
        marks["ls"] = ":" if not _is_predicted(corrupted) and len(x) > 1 else ""
        axes.errorbar(x, y, y_se, x_se, capsize=2 * style.scale, lw=style.scale, **marks)
        line = _main_line(look, style, is_dashed=False)
        axes.plot(clean.predicted, corrupted.predicted, marker="x" if len(x) == 1 else "", **line)
        entries.append(Line2D([], [], label=literal(labels.series_caption(corrupted.series, chart)), **marks))
    axes.set(xlabel=f"clean {labels.quantity_label(clean_chart)}", ylabel=f"corrupted {labels.quantity_label(chart)}")
    style.finish_axes(axes, labels.chart_caption(chart))
    return entries


def robustness_plot(clean: list[Chart], corrupted: list[Chart], title: str, trials: str) -> Plot:
    """Return the figure of clean against corrupted scores, with a chart for each of the first few test conditions."""
    drawers = [partial(_draw_robustness, *charts) for charts in zip(clean, corrupted, strict=True)]
    return Plot(f"{title}\n{_explain_symbols(corrupted, trials)}", drawers[:MOST_CHARTS])


def _draw_scores(search: Search, key: str, axes: Axes, style: Style) -> list[Line2D]:
    """Draw the jobs' scores against their values of one key, and return the entries of the legend."""
    values: list[Any] = search.values[key]
    if any(isinstance(value, str) or value in (None, float("inf")) for value in values):
        values = [literal(labels.value_caption(value)) for value in values]
        axes.margins(x=0.2)
    elif min(values) > 0 and is_logarithmic(key, sorted(set(values))):
        make_x_logarithmic(axes, min(values), max(values))
    entries = axes.plot(
        values, search.scores, ls="", label="a job", color=colour_of("none"), **_hollow_marks("o", style)
    )
    best = values[search.best], search.scores[search.best]
    entries += axes.plot(*best, "*", label="the best job", color="black", ms=11 * style.scale)
    axes.set(xlabel=literal(labels.key_caption(key)), ylabel=literal(f"{search.kind} {search.metric.label}"))
    style.finish_axes(axes, "")
    return entries


def search_plot(search: Search, title: str) -> Plot:
    """Return the figure of a search by a sweeper such as Optuna, with a chart for each of its keys."""
    drawers = [partial(_draw_scores, search, key) for key in search.values]
    return Plot(f"{title}\nThe score that the sweeper got from each job.", drawers[:MOST_CHARTS])
