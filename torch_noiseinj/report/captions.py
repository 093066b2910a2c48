"""What figures, typeset tables and TensorBoard's charts call things: words for a paper's reader, who knows no key.

The terminal and the CSV files use the keys instead, as ``labels.py`` writes them, since those can be typed again.
"""

import math
from collections.abc import Iterable
from typing import Any

from torch_noiseinj.analysis.curves import DENSITY, NOISE_GAIN, Chart, Curve
from torch_noiseinj.analysis.layout import Series, Term
from torch_noiseinj.augment import METHODS
from torch_noiseinj.config.points import Point, field_of
from torch_noiseinj.report.labels import distance_label, joined, method_label, shared_settings
from torch_noiseinj.store.records import RunRecord

# What a key is called, where its own words would not do.
_KEY_WORDS = {
    "name": "data",
    "data.name": "data",
    "data.path": "file",
    "teacher.name": "teacher",
    "teacher.function": "teacher",
    "pretrained.name": "encoder",
    "level": "strength",
    "input_dim": "inputs",
    "num_features": "features",
    "samples_per_dim": "samples per input",
    "train_samples": "training samples",
    "train_features": "trained features",
    "test_copies": "test copies",
    "test_std": "test noise",
    "flip_prob": "label flip rate",
    "noise_std": "label noise",
    "spread": "variance spread",
    "power": "variance decay",
    "sgd.lr": "learning rate",
    "trainer.lr": "learning rate",
}
_SYMBOLS = {"features_per_sample": "k/n", "samples_per_dim": "n/p"}  # the axes' labels explain them
_COUNTS = ("input_dim", "num_features", "samples", "train_samples", "copies", "test_copies")
_NAMES = ("name", "data", "data.name", "data.path", "activation", "corruption", "pretrained.name")  # need no key
_FORMULATIONS = {"augmented": "", "gaussian": "Gaussian equivalent", "limiting": "limit"}


def key_caption(key: str) -> str:
    """Return what a key, or a field of a point, is called, such as ``label flip rate`` for ``teacher.flip_prob``."""
    field = field_of(key)
    return _KEY_WORDS.get(field) or field.removeprefix("data.").replace(".", " ").replace("_", " ").strip()


def value_caption(value: Any) -> str:
    """Return a key's value: text as it is, a whole number in full, and any other number to four digits."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return str(value)
    return "∞" if value == math.inf else f"{value:.10g}" if value % 1 == 0 else f"{value:.4g}"


def method_caption(method: str, point: Point | None = None) -> str:
    """Return a method's name in words, for the model of ``point``. A user's own method keeps its name."""
    if method == "noise_dropout":
        return "noise and dropout"
    label = method_label(method, point)
    return label.replace("_", " ") if method in METHODS else label


def term_caption(term: Term) -> str:
    """Return a key with its value in words, such as ``20 copies``, ``k/n = 1.5`` or ``logistic loss``."""
    field, value = field_of(term.key), value_caption(term.value)
    if field in _NAMES:
        return value
    if field == "method":
        return method_caption(value)
    if field == "panel":
        return f"({value})"
    if field == "train_features":
        return "trained features" if term.value else "frozen features"
    if field in _SYMBOLS:
        return f"{_SYMBOLS[field]} = {value}"
    if field in _COUNTS:
        return f"{value} {key_caption(field)}".replace("copies", "copy" if value == "1" else "copies")
    is_word = isinstance(term.value, str) and not term.value.startswith("[")
    return f"{value} {key_caption(field)}" if is_word else f"{key_caption(field)} {value}"


def terms_caption(terms: Iterable[Term]) -> str:
    """Return terms as a title, such as ``(a) relu, test noise 0.1``. A panel's name goes first."""
    terms = list(terms)
    panels, others = ([t for t in terms if (t.key == "panel") == is_panel] for is_panel in (True, False))
    return joined([*map(term_caption, panels), joined(map(term_caption, others), ", ")], " ")


def setting_caption(name: str, formulation: str, terms: Iterable[Term]) -> str:
    """Return a method's ``name`` with its formulation and its terms, such as ``noise, std 0.5, limit``."""
    return joined([name, *map(term_caption, terms), _FORMULATIONS.get(formulation, formulation)], ", ")


def series_caption(series: Series, chart: Chart) -> str:
    """Return what one of a chart's series is called."""
    return setting_caption(method_caption(series.method, chart.points[0]), series.formulation, series.terms)


def legend_caption(curve: Curve, chart: Chart) -> str:
    """Return a curve's entry in a legend. A head-to-head curve names both sides, as in ``noise over dropout``."""
    if curve.distance is not None:
        return distance_label(curve, chart.run)
    caption = series_caption(curve.series, chart)
    return f"{method_caption(chart.compared_method)} over {caption}" if chart.quantity == NOISE_GAIN else caption


def chart_caption(chart: Chart) -> str:
    """Return what tells a chart from the others of its figure. A density is named after its one point."""
    caption = terms_caption([*chart.data_terms, *chart.terms])
    if chart.quantity != DENSITY:
        return caption
    point = joined([series_caption(chart.curves[0].series, chart), chart.place and term_caption(chart.place)], ", ")
    return joined([caption, point], ": ")


def strength_caption(points: Iterable[Point]) -> str:
    """Return what the strength of these points is, such as ``noise std or dropout rate``; empty if they have none."""
    strengths = (f"{method_caption(point.method)} {point.level_name}" for point in points if point.level_name)
    return " or ".join(dict.fromkeys(strengths))


def runs_caption(*runs: RunRecord) -> str:
    """Return a figure's title: the data, and the settings that all points of all the runs have in common."""
    return terms_caption(shared_settings(*runs))
