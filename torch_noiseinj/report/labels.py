"""What keys, points, series, charts and runs are called. These texts are shown, and never read back.

A *label* is for the terminal and the CSV files. It uses the keys, since those can be typed again. A *caption* is for
figures, typeset tables and TensorBoard's charts. It uses words, for a paper's reader who knows no key.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch_noiseinj._util.checks import required
from torch_noiseinj.analysis.curves import DENSITY, GAIN, NOISE_GAIN, SQUARED_ERROR, Chart, Curve, condition_terms
from torch_noiseinj.analysis.layout import ALL_ROWS, AXES, NO_AXIS, Series, Term, axes_of, coordinate, term
from torch_noiseinj.analysis.ranking import Ranking
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.augment import METHODS
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.points import (
    CONDITION_KEYS,
    DATA_KEYS,
    MODEL_KEYS,
    SWEPT_KEYS,
    Condition,
    Point,
    default_value,
    field_of,
    key_of,
)
from torch_noiseinj.config.quantities import (
    BIAS,
    TEST_ERROR,
    TRAIN_ERROR,
    VALIDATION_LOSS,
    VALIDATION_SCORE,
    VARIANCE,
    on_clean,
)
from torch_noiseinj.store.records import RunRecord
from torch_noiseinj.store.sweep import is_list

_LOSS_UNITS = {"squared": "half the mean squared error", "logistic": "mean log-loss, in nats"}
_UNREMARKABLE = (Term("test_copies", 0), Term("train_samples", ALL_ROWS))  # which a title leaves out
_LONGEST_UNIT = 32  # letters; a longer unit is broken into lines on an axis
_FORMULATIONS = {"augmented": "", "gaussian": "Gaussian equivalent", "limiting": "limit"}
_COUNT, _ONLY_VALUE = "{value} {name}", "{value}"  # as in "20 copies", and in "relu"


class KeyWords(NamedTuple):
    """How captions speak of a key. What is left empty is made from the key itself."""

    name: str = ""
    axis: str = ""  # the label of an axis along it
    with_value: str = ""  # the pattern for the key with one of its values


_KEY_WORDS = {
    "name": KeyWords("data", with_value=_ONLY_VALUE),
    "data": KeyWords(with_value=_ONLY_VALUE),
    "data.name": KeyWords("data", with_value=_ONLY_VALUE),
    "data.path": KeyWords("file", with_value=_ONLY_VALUE),
    "pretrained.name": KeyWords("encoder", with_value=_ONLY_VALUE),
    "activation": KeyWords(with_value=_ONLY_VALUE),
    "corruption": KeyWords(with_value=_ONLY_VALUE),
    "panel": KeyWords(with_value="({value})"),
    "teacher.name": KeyWords("teacher"),
    "teacher.function": KeyWords("teacher"),
    "level": KeyWords("strength"),
    "features_per_sample": KeyWords(axis="features per sample, k/n", with_value="k/n = {value}"),
    "samples_per_dim": KeyWords("samples per input", "samples per input, n/p", "n/p = {value}"),
    "input_dim": KeyWords("inputs", "inputs", _COUNT),
    "num_features": KeyWords("features", "features", _COUNT),
    "samples": KeyWords("samples", "training samples", _COUNT),
    "train_samples": KeyWords("training samples", "training samples", _COUNT),
    "shots": KeyWords("labels per class", "labels per class", _COUNT),
    "copies": KeyWords("copies", "copies of each sample", _COUNT),
    "test_copies": KeyWords("test copies", "copies averaged at test time", _COUNT),
    "step": KeyWords("step", "training step", _COUNT),
    "train_features": KeyWords("trained features"),
    "layer": KeyWords(with_value="at {name} {value}"),
    "distribution": KeyWords(with_value=_ONLY_VALUE),
    "classes": KeyWords("classes", "classes", _COUNT),
    "separation": KeyWords("separation"),
    "test_std": KeyWords("test noise", "noise on the test inputs"),
    "flip_prob": KeyWords("label flip rate", "label noise: probability of a flipped label"),
    "noise_std": KeyWords("label noise", "label noise: standard deviation"),
    "label_noise": KeyWords(axis="noise on the training labels"),
    "spread": KeyWords("variance spread", "spread: largest / smallest input variance"),
    "power": KeyWords("variance decay", "power: decay of the input variances"),
    "alignment": KeyWords(axis="alignment of the signal with loud inputs"),
    "sgd.lr": KeyWords("learning rate"),
    "trainer.lr": KeyWords("learning rate"),
    "nu": KeyWords(axis="standardised ν"),
}


class ModelWords(NamedTuple):
    """The words that depend on whether a model's features train."""

    features: str
    penalty: str  # what its ``ridge`` is
    validation: str  # how it is scored on the training rows


def model_words(point: Point) -> ModelWords:
    if point.train_features:
        return ModelWords("trained", "weight decay", "validation")
    return ModelWords("frozen", "ridge", "cross-validation")


def _key_words(key: str) -> KeyWords:
    return _KEY_WORDS.get(field_of(key), KeyWords())


def is_count(key: str) -> bool:
    """Return whether a key counts something, so that its values are whole numbers."""
    return _key_words(key).with_value == _COUNT


def joined(parts: Iterable[str | None], separator: str) -> str:
    """Join the parts with the separator, leaving out those that are empty or ``None``."""
    return separator.join(part for part in parts if part)


def term_label(term: Term) -> str:
    """Return a term as ``key=value``."""
    if isinstance(term.value, bool):
        return f"{term.key}={str(term.value).lower()}"
    return f"{term.key}={term.value if isinstance(term.value, str) else format(term.value, '.10g')}"


def terms_label(terms: Iterable[Term]) -> str:
    """Return terms as ``activation=relu, ridge=0.1``."""
    return ", ".join(map(term_label, terms))


def title_of(terms: Iterable[Term]) -> str:
    """Return terms as a title, such as ``relu, test_std=0.1``. A name speaks for itself, so it goes without its key."""
    return ", ".join(
        term.value if isinstance(term.value, str) and term.key not in AXES else term_label(term) for term in terms
    )


def setting_label(name: str, formulation: str, terms: Iterable[Term]) -> str:
    """Return a method's ``name``, its formulation unless that is the usual one, and its terms."""
    return joined([name, "" if formulation == "augmented" else formulation, *map(term_label, terms)], " ")


def series_label(series: Series) -> str:
    """Return what a series is called in a legend or a table, such as ``noise std=0.5``."""
    return setting_label(*series.identity)


def condition_label(condition: Condition, run: RunRecord) -> str:
    """Return what tells a condition from the run's others, such as ``test_std=0.1``; empty if there are none."""
    return title_of(condition_terms(condition, run))


def axis_label(axis: str) -> str:
    """Return the label of an axis along a point's field, or along any other key."""
    if axis == NO_AXIS:
        return ""
    return _key_words(axis).axis or key_of(axis).replace(".", " ").replace("_", " ")


def plain_name(point: Point) -> str:
    """Return what the method ``none`` is called for a point's model."""
    if point.train_features:
        return "plain training"
    return {"squared": "plain ridge", "logistic": "plain logistic regression"}.get(point.loss, "plain model")


def penalty_name(point: Point) -> str:
    """Return what a point's ``ridge`` is called."""
    return model_words(point).penalty


def method_at(point: Point) -> str:
    """Return a point's method with its strength, such as ``noise at strength 0.5``. The strength must be a number."""
    if point.method == "none" or (point.level == 0 and point.plain_at_zero):
        return plain_name(point)
    return f"{point.method} at strength {point.level:.3g}" if point.level_name else point.method


def method_label(method: str, point: Point | None = None) -> str:
    """Return a method's name for readers who do not know what ``none`` is, in the model of any ``point``."""
    if method != "none":
        return method
    return "plain ridge" if point is None else plain_name(point)


def _place_label(facet_terms: Iterable[Term], series: Series, place: Term | None) -> str:
    """Return the name of one point, such as ``relu: noise std=0.5 copies=4``, from its facet, series and place."""
    within_facet = joined([series_label(series), None if place is None else term_label(place)], " ")
    return joined([title_of(facet_terms), within_facet], ": ")


def point_name(row: Row) -> str:
    """Return a name that tells a row's point from all others of its run."""
    return _place_label(row.facet.terms, row.series, row.place)


def contender_name(row: Row, ranking: Ranking) -> str:
    """Return what a row is called in a ranking, such as ``tuned plain ridge`` or ``noise std=0.5``."""
    point = row.point
    is_tuned_plain = point.method == "none" and point.ridge_tuned
    name = f"tuned {plain_name(point)}" if is_tuned_plain else method_label(point.method, point)
    return setting_label(name, point.formulation, ranking.terms_of(row))


def ranking_title(ranking: Ranking) -> str:
    """Return what tells a ranking from the run's others; empty if there are none."""
    return joined([title_of(ranking.rows[0].facet.terms), terms_label(ranking.sizes)], ", ")


def chart_title(chart: Chart) -> str:
    """Return what tells a chart from the others of its figure. A density is named after its one point."""
    if chart.quantity == DENSITY:
        return _place_label(chart.terms, chart.curves[0].series, chart.place)
    return joined([terms_label(chart.data_terms), title_of(chart.terms)], ", ")


def quantity_label(chart: Chart) -> str:
    """Return the label of a chart's y axis: its quantity and, on a second line, the unit."""
    run, quantity = chart.run, chart.quantity
    if quantity == DENSITY:
        return "probability density"
    if quantity == GAIN:
        return f"gain over {method_label(chart.compared_method, chart.points[0])}\n({run.metric.unit})"
    if quantity == NOISE_GAIN:
        rivals = {curve.series.method for curve in chart.curves}
        rival = rivals.pop().replace("_", " ") if len(rivals) == 1 else "each dropout"
        return f"gain of {chart.compared_method.replace('_', ' ')} over {rival}\n({run.metric.unit})"
    if quantity in (BIAS, VARIANCE):
        return f"{'squared bias' if quantity == BIAS else 'variance'}\n(part of the mean squared error)"
    if quantity == VALIDATION_SCORE:
        return f"validation {run.metric.label}\n({run.metric.unit})"
    if quantity in (TRAIN_ERROR, VALIDATION_LOSS):
        units = dict.fromkeys(_LOSS_UNITS.get(point.loss, f"mean {point.loss} loss") for point in chart.points)
        return f"{'training error' if quantity == TRAIN_ERROR else 'validation loss'}\n({' or '.join(units)})"
    if quantity == SQUARED_ERROR:
        if run.data.task == "classification":
            return "test error\n(mean squared, on targets of ±1)"
        quantity = TEST_ERROR  # for regression these two are the same
    metric = next(metric for metric in run.metrics if quantity in (metric.quantity, on_clean(metric.quantity)))
    unit = metric.unit.replace(", ", ",\n") if len(metric.unit) > _LONGEST_UNIT else metric.unit
    return f"test {metric.label}\n({unit})"


def distance_label(curve: Curve, run: RunRecord) -> str:
    """Return a density's distance from its prediction, beside the distance that mere sampling would give."""
    by_sampling = required("predictions", run.predictions).sampling_distance
    return f"distance {curve.distance:.3f} (sampling alone: up to {by_sampling:.3f})"


def approximation_note(*rows: Row) -> str:
    """Return a sentence that names the methods whose infinitely many copies are approximate; empty if none are."""
    methods = ", ".join(dict.fromkeys(row.point.method for row in rows if row.is_approximate))
    return methods and f"For {methods}, copies=inf is an approximation of the mean loss over the copies."


def edge_note(row: Row) -> str:
    """Return a remark on each of the row's tuned values that lies at an end of its list."""
    notes = []
    for value, key, is_custom in row.edge_choices:
        candidates = f"the list of {key}" if is_custom else key
        notes.append(f"{value:g} is at an end of {candidates}, so a wider list may do better")
    return "; ".join(notes)


def row_note(row: Row) -> str:
    """Return the remarks on a row: those stored with its point and prediction, and where tuning hit a list's end."""
    stored = row.point.note.replace("plain ridge", plain_name(row.point))
    return joined([stored, row.prediction.note, edge_note(row)], "; ")


def shared_settings(*runs: RunRecord) -> list[Term]:
    """Return the data and the notable settings that all points of all the runs have in common."""
    first, *others = map(_settings_of_run, runs)
    return [setting for setting in first if all(setting in other for other in others)]


def data_title(run: RunRecord) -> list[Term]:
    """Return the terms that name a run's data or its teacher. A name that the user gave replaces that of the data."""
    # The stored title is text such as "teacher=sign". That of a run from an earlier release has the label noise too.
    parts = [part.partition("=") for part in run.data.title.split(", ")]
    terms = [Term(key, value) for key, _, value in parts]
    if run.name is None:
        return terms
    return [Term("data", run.name), *(setting for setting in terms if setting.key != "data")]


def data_settings(points: list[Point], fields: Iterable[str] = DATA_KEYS) -> list[Term]:
    """Return each of the ``fields`` that all points share, unless it has its default value."""
    values = {field: {getattr(point, field) for point in points} for field in fields}
    shared = [Term(field, *values[field]) for field in values if len(values[field]) == 1]
    return [term for term in shared if term.value != default_value(term.key)]


def _settings_of_run(run: RunRecord) -> list[Term]:
    """Return the terms for a run's title: its data, and each notable setting that all its points share."""
    settings = [*data_title(run), *data_settings(run.points)]
    # The model and the test condition. A default is left out, except for the keys that every title names.
    for field in (*MODEL_KEYS, *CONDITION_KEYS, "input_dim"):
        values = {getattr(point, field) for point in run.points}
        is_always_named = field == "input_dim" or SWEPT_KEYS[field].always_named
        unremarkable = (None,) if is_always_named else (None, default_of(field))
        if len(values) == 1 and (value := values.pop()) not in unremarkable:
            settings.append(Term(field, value))
    if any(point.features == "pretrained" for point in run.points):
        settings += [Term(f"pretrained.{key}", value) for key, value in run.config.user_code.pretrained if value]
    # The sizes, the copies and the ridge: keys that could be an x axis, but have only one value in this run.
    for axis in axes_of(run):
        if axis not in ("level", *DATA_KEYS):
            terms = {term(point, axis) for point in run.points if coordinate(point, axis) is not None}
            if len(terms) == 1 and terms.isdisjoint(_UNREMARKABLE):
                settings.append(terms.pop())
    if run.config.training.solver != default_of("solver"):
        settings.append(Term("solver", run.config.training.solver))
    return list({setting.key: setting for setting in settings}.values())  # each key once


def count_range(counts: Iterable[int]) -> str:
    """Return ``5`` if all counts are 5, or else their range, such as ``3 to 6``."""
    distinct = sorted(set(counts))
    return str(distinct[0]) if len(distinct) == 1 else f"{distinct[0]} to {distinct[-1]}"


def key_caption(key: str) -> str:
    """Return what a key, or a field of a point, is called, such as ``label flip rate`` for ``teacher.flip_prob``."""
    return _key_words(key).name or field_of(key).removeprefix("data.").replace(".", " ").replace("_", " ").strip()


def value_caption(value: Any) -> str:
    """Return a key's value: text as it is, a whole number in full, and any other number to four digits."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return str(value)
    if value == math.inf:
        return "∞"
    return f"{value:.10g}" if value % 1 == 0 else f"{value:.4g}"


def method_caption(method: str, point: Point | None = None) -> str:
    """Return a method's name in words, for the model of ``point``. A user's own method keeps its name."""
    if method == "noise_dropout":
        return "noise and dropout"
    label = method_label(method, point)
    return label.replace("_", " ") if method in METHODS else label


def term_caption(term: Term) -> str:
    """Return a key with its value in words, such as ``20 copies``, ``k/n = 1.5`` or ``logistic loss``."""
    name, value = key_caption(term.key), value_caption(term.value)
    if term.key == "method":
        return method_caption(value)
    if term.key == "train_features":
        return "trained features" if term.value else "frozen features"
    if pattern := _key_words(term.key).with_value:  # such as "{value} {name}"
        return pattern.format(name=name.replace("copies", "copy") if value == "1" else name, value=value)
    is_word = isinstance(term.value, str) and not is_list(term.value)
    return f"{value} {name}" if is_word else f"{name} {value}"


def terms_caption(terms: Collection[Term]) -> str:
    """Return terms as a title, such as ``(a) relu, test noise 0.1``. A panel's name goes first."""
    panels = [term_caption(term) for term in terms if term.key == "panel"]
    others = [term_caption(term) for term in terms if term.key != "panel"]
    return joined([*panels, joined(others, ", ")], " ")


def setting_caption(name: str, formulation: str, terms: Iterable[Term]) -> str:
    """Return a method's ``name`` with its formulation and its terms, such as ``noise, std 0.5, limit``."""
    return joined([name, *map(term_caption, terms), _FORMULATIONS.get(formulation, formulation)], ", ")


def series_caption(series: Series, chart: Chart) -> str:
    """Return what one of a chart's series is called."""
    return setting_caption(method_caption(series.method, chart.points[0]), series.formulation, series.terms)


def legend_caption(curve: Curve, chart: Chart) -> str:
    """Return a curve's entry in a legend, which is usually the name of its series.

    A density is the only curve of its chart, so its entry gives its Kolmogorov distance from the prediction instead. In
    a chart of the gain of noise over dropout, the entry names both methods, as in ``noise over dropout``.
    """
    if chart.quantity == DENSITY:
        return distance_label(curve, chart.run)
    caption = series_caption(curve.series, chart)
    return f"{method_caption(chart.compared_method)} over {caption}" if chart.quantity == NOISE_GAIN else caption


def chart_caption(chart: Chart) -> str:
    """Return what tells a chart from the others of its figure. A density is named after its one point."""
    caption = terms_caption([*chart.data_terms, *chart.terms])
    if chart.quantity != DENSITY:
        return caption
    place = "" if chart.place is None else term_caption(chart.place)
    return joined([caption, joined([series_caption(chart.curves[0].series, chart), place], ", ")], ": ")


def strength_caption(points: Iterable[Point]) -> str:
    """Return what the strength of these points is, such as ``noise std or dropout rate``; empty if they have none."""
    strengths = (f"{method_caption(point.method)} {point.level_name}" for point in points if point.level_name)
    return " or ".join(dict.fromkeys(strengths))
