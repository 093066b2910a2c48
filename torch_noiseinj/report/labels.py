"""What runs, charts, series and points are called. These texts are shown, and never read back."""

from collections.abc import Iterable

from torch_noiseinj.analysis.curves import DENSITY, GAIN, NOISE_GAIN, SQUARED_ERROR, Chart, Curve, condition_terms
from torch_noiseinj.analysis.layout import ALL_ROWS, AXES, NO_AXIS, Series, Term, coordinate, place_on_axis, term
from torch_noiseinj.analysis.ranking import Contender, Ranking
from torch_noiseinj.analysis.rows import PlacedRow, Row
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.points import (
    CONDITION_KEYS,
    DATA_KEYS,
    MODEL_KEYS,
    SWEPT_KEYS,
    Condition,
    Point,
    default_value,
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

_LOSS_UNITS = {"squared": "half the mean squared error", "logistic": "mean log-loss, in nats"}
_UNREMARKABLE = (Term("test_copies", 0), Term("train_samples", ALL_ROWS))  # which a title leaves out
_LONGEST_UNIT = 32  # letters; a longer unit is broken into lines on an axis
# An axis that is not among these is labelled with the words of its key.
_AXIS_LABELS = {
    "features_per_sample": "features per sample, k/n",
    "samples_per_dim": "samples per input, n/p",
    "num_features": "features",
    "input_dim": "inputs",
    "test_std": "noise on the test inputs",
    "copies": "copies of each sample",
    "test_copies": "copies averaged at test time",
    "train_samples": "training samples",
    "spread": "spread: largest / smallest input variance",
    "power": "power: decay of the input variances",
    "alignment": "alignment of the signal with loud inputs",
    "flip_prob": "label noise: probability of a flipped label",
    "noise_std": "label noise: standard deviation",
    "label_noise": "noise on the training labels",
    "step": "training step",
    "nu": "standardised ν",
    "samples": "training samples",
    NO_AXIS: "",
}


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


def label_parts(name: str, formulation: str, terms: Iterable[Term]) -> list[str]:
    """Return the words of a series' label: its name, its formulation unless that is the usual one, and its terms."""
    return [name, *([] if formulation == "augmented" else [formulation]), *map(term_label, terms)]


def series_label(series: Series) -> str:
    """Return what a series is called in a legend or a table, such as ``noise std=0.5``."""
    return " ".join(label_parts(*series.identity))


def condition_label(condition: Condition, run: RunRecord) -> str:
    """Return what tells a condition from the run's others, such as ``test_std=0.1``; empty if there are none."""
    return title_of(condition_terms(condition, run))


def axis_label(axis: str) -> str:
    """Return the label of an axis along a point's field, or along any other key."""
    return _AXIS_LABELS.get(axis, key_of(axis).replace(".", " ").replace("_", " "))


def plain_name(point: Point) -> str:
    """Return what the method ``none`` is called for a point's model."""
    if point.train_features:
        return "plain training"
    return {"squared": "plain ridge", "logistic": "plain logistic regression"}.get(point.loss, "plain model")


def penalty_name(point: Point) -> str:
    """Return what a point's ``ridge`` is called."""
    return "weight decay" if point.train_features else "ridge"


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


def point_name(placed: PlacedRow) -> str:
    """Return a name that tells a row's point from all others of its run."""
    facet, series, row = placed
    return _place_label(facet.terms, series, place_on_axis(facet, series, row.point))


def contender_name(contender: Contender) -> str:
    """Return what a row is called in a ranking, such as ``tuned plain ridge`` or ``noise std=0.5``."""
    point = contender.row.point
    if contender.stands_in_for_plain:
        return f"{plain_name(point)} (strength 0)"
    is_tuned_plain = point.method == "none" and point.ridge_tuned
    name = f"tuned {plain_name(point)}" if is_tuned_plain else method_label(point.method, point)
    return " ".join(label_parts(name, point.formulation, contender.terms))


def ranking_title(ranking: Ranking) -> str:
    """Return what tells a ranking from the run's others; empty if there are none."""
    return joined([title_of(ranking.facet.terms), terms_label(ranking.sizes)], ", ")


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
    by_sampling = "" if run.predictions is None else f" (sampling alone: up to {run.predictions.sampling_distance:.3f})"
    return f"distance {curve.distance:.3f}{by_sampling}"


def approximation_note(row: Row) -> str:
    """Return a sentence that says that the row's infinitely many copies are approximate; empty if they are not."""
    if not row.is_approximate:
        return ""
    return f"For {row.point.method}, copies=inf is an approximation: it takes a copy's output to be Gaussian."


def row_note(row: Row) -> str:
    """Return the remarks on a row: those stored with its point and prediction, and where tuning hit a list's end."""
    notes = [row.point.note.replace("plain ridge", plain_name(row.point)), row.prediction.note]
    for value, key, is_custom in row.edge_choices:
        group = "trainer" if key == "weight_decay" else "tuning"
        candidates = f"the list of {key}" if is_custom else f"{group}.{key}"
        notes.append(f"{value:g} is at an end of {candidates}, so a wider list may do better")
    return joined(notes, "; ")


def describe(*runs: RunRecord) -> str:
    """Return one line with the data and the settings that all points of all the runs have in common."""
    return terms_label(shared_settings(*runs))


def shared_settings(*runs: RunRecord) -> list[Term]:
    """Return the data and the notable settings that all points of all the runs have in common."""
    first, *others = map(_settings_of_run, runs)
    return [setting for setting in first if all(setting in other for other in others)]


def data_title(run: RunRecord) -> list[Term]:
    """Return what a run's data is called, or its teacher."""
    # The title of a run from an earlier release has the label noise too.
    stored = [Term(*part.partition("=")[::2]) for part in run.data.title.split(", ")]
    if run.name is None:
        return stored
    return [Term("data", run.name), *(setting for setting in stored if setting.key != "data")]


def data_settings(points: list[Point], fields: Iterable[str] = DATA_KEYS) -> list[Term]:
    """Return each of the ``fields`` that all points share, unless it has its default value."""
    values = {field: {getattr(point, field) for point in points} for field in fields}
    shared = [Term(field, *values[field]) for field in values if len(values[field]) == 1]
    return [term for term in shared if term.value != default_value(term.key)]


def _settings_of_run(run: RunRecord) -> list[Term]:
    """Return the title of the run's data, and each notable setting that all its points share."""
    settings = [*data_title(run), *data_settings(run.points)]
    for field in (*MODEL_KEYS, *CONDITION_KEYS, "input_dim"):
        values = {getattr(point, field) for point in run.points}
        is_always_named = field == "input_dim" or SWEPT_KEYS[field].always_named
        unremarkable = (None,) if is_always_named else (None, default_of(field))
        if len(values) == 1 and (value := values.pop()) not in unremarkable:
            settings.append(Term(field, value))
    if any(point.features == "pretrained" for point in run.points):
        settings += [Term(f"pretrained.{key}", value) for key, value in run.config.user_code.pretrained if value]
    for axis in AXES:
        if axis not in ("level", *DATA_KEYS) and not (axis == "samples_per_dim" and run.data.own_size):
            terms = {term(point, axis) for point in run.points if coordinate(point, axis) is not None}
            if len(terms) == 1 and terms.isdisjoint(_UNREMARKABLE):
                settings.append(terms.pop())
    if run.config.training.solver != default_of("solver"):
        settings.append(Term("solver", run.config.training.solver))
    return list({setting.key: setting for setting in settings}.values())


def count_range(counts: Iterable[int]) -> str:
    """Return ``5`` if all counts are 5, or else their range, such as ``3 to 6``."""
    distinct = sorted(set(counts))
    return str(distinct[0]) if len(distinct) == 1 else f"{distinct[0]} to {distinct[-1]}"
