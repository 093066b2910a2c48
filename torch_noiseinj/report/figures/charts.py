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


def _predicted_line(curve: Curve, x: list[float]) -> tuple[list[float], list[float]]:
    """Return x and y of a curve's prediction: on its fine grid if it has one, and otherwise at the places ``x``."""
    return curve.smooth or (x, curve.predicted)


def _draw_flat_curve(axes: Axes, curve: Curve, look: Look, style: Style) -> dict[str, Any]:
    """Draw a value that has no place on the x axis as a horizontal line, and its error bar as a band.

    Return the options of its entry in the legend.
    """
    mean, half_width = curve.measured[0]
    line = _main_line(look, style, is_dashed=True)
    axes.axhline(curve.predicted[0] if _is_predicted(curve) else mean, **line)
    if np.isfinite(mean + half_width):
        axes.axhspan(mean - half_width, mean + half_width, color=look.colour, alpha=0.15, lw=0)
    if curve.limit is not None:
        axes.axhline(curve.limit.predicted[0], ls=":", **_thin_line(look, style))
    return line


def _draw_predictions(axes: Axes, curve: Curve, x: list[float], line: dict[str, Any], look: Look, style: Style) -> None:
    """Draw a curve's prediction as its main line, for which ``line`` has Matplotlib's options.

    Thin dotted lines show the prediction for an infinite size and, for SGD, the error of the exact minimum.
    """
    if len(x) == 1:  # a single value gets a short bar
        axes.plot(x, curve.predicted, "_", color=look.colour, ms=30 * style.scale, mew=1.5 * style.scale)
    else:
        axes.plot(*_predicted_line(curve, x), **line)
    if curve.limit is not None:
        dotted_or_marked = ":" if len(x) > 1 else "1"  # "1" is Matplotlib's three-pointed star
        axes.plot(*_predicted_line(curve.limit, x), dotted_or_marked, **_thin_line(look, style))
    if curve.closed_form is not None:
        axes.axhline(curve.closed_form, ls=":", **_thin_line(look, style))


def _draw_curve(axes: Axes, curve: Curve, x: list[float], look: Look, style: Style) -> dict[str, Any]:
    """Draw a curve at the places ``x``: its predictions, any cross-validated gains, and its measurements.

    Return the options of its entry in the legend.
    """
    line = _main_line(look, style, is_dashed=curve.series.formulation == "limiting")
    _draw_predictions(axes, curve, x, line, look, style)
    if (validated := curve.validated) is not None and validated.x is not None:
        gains, half_widths = np.transpose(validated.measured)
        axes.plot(validated.x, gains, marker=".", **line)
        axes.fill_between(validated.x, gains - half_widths, gains + half_widths, color=look.colour, alpha=0.18, lw=0)
    if curve.forecast:
        samples, scores, lows, highs = np.transpose(curve.forecast)
        axes.plot(samples, scores, ".--", color=look.colour, lw=line["lw"])
        axes.fill_between(samples, lows, highs, color=look.colour, alpha=0.15, lw=0)
    means, error_bars = np.transpose(curve.measured)
    marker = "" if np.isnan(means).all() else _FORMULATION_MARKERS.get(curve.series.formulation, look.marker)
    marks = _hollow_marks(marker, style)
    axes.errorbar(x, means, error_bars, ls="", capsize=2 * style.scale, zorder=3, **_thin_line(look, style), **marks)
    has_line = _is_predicted(curve) or validated is not None
    return line | marks if has_line else line | marks | {"ls": ""}


def _draw_training_curve(axes: Axes, curve: Curve, x: list[float], look: Look, style: Style) -> dict[str, Any]:
    """Draw a curve that is measured along the steps of training, and has no prediction, as a line with a band.

    Return the options of its entry in the legend.
    """
    line = _main_line(look, style, is_dashed=False)
    means, error_bars = np.transpose(curve.measured)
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
    if chart.names_on_axis:
        is_long = max(map(len, chart.names_on_axis)) * len(x) > _LETTERS_ALONG_AXIS / 2
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_long else {}
        axes.set_xticks(range(len(chart.names_on_axis)), list(map(literal, chart.names_on_axis)), **slant)
        axes.set_xlim(-0.5, len(chart.names_on_axis) - 0.5)
    elif logarithmic and x[0] == 0:  # the axis is then linear from 0 to the next place
        axes.set_xscale("symlog", linthresh=x[1])
    elif logarithmic:
        make_x_logarithmic(axes, x[0], x[-1])
    elif len(x) > 1 and x[-1] - x[0] >= 1 and all(value % 1 == 0 for value in x):  # whole numbers get whole ticks
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _scale_gain_axis(axes: Axes, chart: Chart) -> None:
    """Draw a line at 0, and scale the y axis so that every clear gain, whose interval excludes 0, is seen to be so."""
    axes.axhline(0, color="black", lw=0.6)
    gains, half_widths = np.transpose([estimate for curve in chart.curves for estimate in curve.measured])
    sizes = np.abs(gains)
    clear = sizes[sizes > half_widths]
    # If the smallest clear gain is tiny, the axis is linear only up to the next power of ten above that gain.
    if clear.size and np.ptp(axes.get_ylim()) > _LOGARITHMIC_GAINS * clear.min():
        axes.set_yscale("symlog", linthresh=10 ** math.ceil(math.log10(clear.min())), subs=range(2, 10))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.autoscale(axis="y")
    # A smooth prediction may peak far beyond the values at the points, and is then cut off.
    predicted = np.abs([value for curve in chart.curves for value in curve.predicted])
    largest = np.fmax.reduce(np.concatenate([sizes, sizes + half_widths, predicted]))  # fmax ignores NaN
    low, high = axes.get_ylim()
    if largest > 0 and max(-low, high) > _HEADROOM * largest:
        axes.set_ylim(max(low, -_HEADROOM * largest), min(high, _HEADROOM * largest))


def _draw_labelled_bound(axes: Axes, curve: Curve, label: str, style: Style) -> None:
    """Draw one curve of the best possible error, and write the ``label`` just below its lowest place."""
    lowest, alignment = min(curve.predicted), "left"
    if curve.x is None:  # a horizontal line, whose label is at the left edge of the axes
        axes.axhline(lowest, lw=0.9 * style.scale, label=label, **_BOUND_LINE)
        x, coordinates = 0.02, axes.get_yaxis_transform()
    else:
        axes.plot(*_predicted_line(curve, curve.x), lw=0.9 * style.scale, label=label, **_BOUND_LINE)
        x, coordinates = curve.x[curve.predicted.index(lowest)], axes.transData
        alignment = "right" if x == curve.x[-1] else "left"
    options: dict[str, Any] = {"ha": alignment, "va": "top", "fontsize": "small", "textcoords": "offset points"}
    axes.annotate(label, (x, lowest), xytext=(0, -2), xycoords=coordinates, **options)


def _draw_best_possible(axes: Axes, chart: Chart, style: Style) -> None:
    """Draw the lowest error that any method can reach, and extend the y axis down to it.

    The axis has already been fitted to the curves. If it would have to stretch so far that they become flat, a note at
    its lower end gives the value instead.
    """
    low, high = axes.get_ylim()
    has_log_scale = axes.get_yscale() == "log"
    notes = []
    for curve in chart.best_possible:
        lowest, name = min(curve.predicted), labels.series_caption(curve.series, chart)
        label = f"{name}: {lowest:.3g}" if curve.x is None else name
        with np.errstate(divide="ignore"):  # these three are heights on the axis as it is drawn
            bound, bottom, top = np.log([lowest, low, high]) if has_log_scale else (lowest, low, high)
        if top - bottom < _LEAST_SHARE_OF_HEIGHT * (top - bound):
            notes.append(f"↓ {label}" if curve.x is None else f"↓ {label}: down to {lowest:.3g}")
        else:
            _draw_labelled_bound(axes, curve, label, style)
            below_label = bound - (0.16 if style.is_paper else 0.09) * (top - bound)
            axes.set_ylim(min(axes.get_ylim()[0], math.exp(below_label) if has_log_scale else below_label), high)
    if notes:
        axes.text(0.02, 0.01, "\n".join(notes), transform=axes.transAxes, fontsize="small", va="bottom")


def _scale_y_axis(axes: Axes, chart: Chart) -> None:
    """Fit the y axis to the chart's quantity: from 0 for a density, with a line at 0 for gains, and tame any peak.

    The interpolation peak would flatten the rest of a chart. So a high peak makes the axis logarithmic, and a smooth
    prediction that rises far above all the points is cut off.
    """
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
        # The shifts are centred on 0. The gaps are in typographic points, of which an inch has 72.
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

    ``peers`` are curves of other charts. They take part in the choice of colours and markers, so that one setting looks
    the same in all charts, but they are not drawn.
    """
    has_x_axis = bool(chart.x)  # without one, the curves are single values that stand side by side
    with_peers = [*peers, *chart.curves]
    all_looks = neutral_looks(with_peers) if chart.quantity == NOISE_GAIN else looks(with_peers, style)
    entries = []
    for index, (curve, look) in enumerate(zip(chart.curves, all_looks[len(peers) :], strict=True)):
        if chart.quantity in GAINS:  # a second prediction would crowd the intervals
            curve = replace(curve, limit=None)
        if curve.x is None and has_x_axis:
            options = _draw_flat_curve(axes, curve, look, style)
        else:
            draw = _draw_training_curve if chart.follows_training else _draw_curve
            options = draw(axes, curve, curve.x or [index], look, style)
            if chart.run.data.is_real and labels.is_count(chart.axis) and not chart.follows_training:
                axes.plot(curve.x or [], [mean for mean, _ in curve.measured], ":", **_thin_line(look, style))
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
    if starts := [curve.forecast[0].samples for curve in chart.curves if curve.forecast]:
        axes.text(min(starts), 0.98, "forecast", transform=axes.get_xaxis_transform(), va="top", style="italic")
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
            # Some curves, such as learning curves, are measured in fewer trials, and then say in how many.
            traced_trials = max(curve.trials or 0 for curve in curves)
            sentences.append(f"Markers: mean of {traced_trials or trials} trials ± standard error.")
        if any(curve.x is None and chart.x for chart in charts for curve in chart.curves):
            sentences.append("Bands: the same, for what has no place on the axis.")
    if any(curve.forecast for curve in curves):
        sentences.append("Dashed: a forecast from the expected error on all rows, with its 90% interval.")
    if any(curve.validated for curve in curves):
        sentences.append("A tuned one stands at its mean strength. Lines and bands: by validation.")
    if any(curve.closed_form is not None for curve in curves):
        sentences.append("Dotted: the closed form.")
    return " ".join(sentences)


def _peers(chart: Chart, shown: list[Chart], error_charts: Sequence[Chart]) -> list[Curve]:
    """Return the curves of other charts whose colours and markers a chart of gains should match. Others need none.

    If one of the ``error_charts`` has a curve for each of the chart's settings, its curves are returned. Otherwise they
    are the curves of all ``shown`` charts with the same quantity. A curve's ``family`` identifies its setting.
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
    """Return the figure of the first few charts. ``trials`` is their number of trials as text, such as ``3 to 6``.

    Charts for all combinations of two keys form a grid. If the charts alternate between two quantities, such as test
    and training error, the second of each pair goes below the first. A curve of gains gets the colour and the marker
    that its series has in ``error_charts``.
    """
    are_learning_curves = charts[0].axis == "samples"
    grid = None if are_learning_curves else as_grid(charts)
    shown, columns = charts[:MOST_CHARTS], None
    if grid is not None:
        shown, columns = grid
        if len(shown) > MOST_CHARTS or len({chart.quantity for chart in shown}) > 2:  # only one quantity has room
            shown = [chart for chart in shown if chart.quantity == shown[0].quantity][:MOST_IN_GRID]
    if _are_pairs(shown) and shown[0].axis == "samples":
        # Each test condition has two pairs of learning curves. An even number of conditions stand two abreast.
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
    if any(isinstance(value, str) or value in (None, math.inf) for value in values):  # then all become categories
        values = [literal(labels.value_caption(value)) for value in values]
        axes.margins(x=0.2)
    elif min(values) > 0 and is_logarithmic(key, sorted(set(values))):
        make_x_logarithmic(axes, min(values), max(values))
    grey = colour_of("none")
    entries = axes.plot(values, search.scores, ls="", label="a job", color=grey, **_hollow_marks("o", style))
    best = values[search.best], search.scores[search.best]
    entries += axes.plot(*best, "*", label="the best job", color="black", ms=11 * style.scale)
    axes.set(xlabel=literal(labels.key_caption(key)), ylabel=literal(f"{search.kind} {search.metric.label}"))
    style.finish_axes(axes, "")
    return entries


def search_plot(search: Search, title: str) -> Plot:
    """Return the figure of a search by a sweeper such as Optuna, with a chart for each of its keys."""
    drawers = [partial(_draw_scores, search, key) for key in search.values]
    return Plot(f"{title}\nThe score that the sweeper got from each job.", drawers[:MOST_CHARTS])
