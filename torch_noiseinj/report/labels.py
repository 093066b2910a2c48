"""What runs, facets, series and points are called. These texts are shown, and never read back."""

from collections.abc import Iterable

from torch_noiseinj.analysis.layout import AXES, Facet, Series, Term, coordinate, term
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.points import CONDITION_KEYS, MODEL_KEYS, SWEPT_KEYS, Condition, Point
from torch_noiseinj.config.quantities import TRAIN_ERROR, on_clean
from torch_noiseinj.store.records import RunRecord

_LOSS_UNITS = {"squared": "half the mean squared error", "logistic": "mean log-loss, in nats"}


def joined(parts: Iterable[str | None], separator: str) -> str:
    """The parts that say something."""
    return separator.join(part for part in parts if part)


def term_label(term: Term) -> str:
    return f"{term.key}={term.value if isinstance(term.value, str) else format(term.value, '.10g')}"


def label_parts(name: str, formulation: str, terms: Iterable[Term]) -> list[str]:
    return [name, *([] if formulation == "augmented" else [formulation]), *map(term_label, terms)]


def condition_label(condition: Condition) -> str:
    return condition.corruption or term_label(Term("test_std", condition.test_std))


def method_at(point: Point) -> str:
    """Of a point with a level."""
    if point.method == "none" or (point.level == 0 and point.plain_at_zero):
        return "plain ridge"
    return f"{point.method} at strength {point.level:.3g}" if point.level_name else point.method


def method_label(method: str) -> str:
    return "plain ridge" if method == "none" else method


def level_label(points: Iterable[Point]) -> str:
    """What the strength of these points is; empty if they have none."""
    return " or ".join(dict.fromkeys(f"{point.method} {point.level_name}" for point in points if point.level_name))


def quantity_label(run: RunRecord, quantity: str, points: Iterable[Point] = ()) -> str:
    """With its unit. That of the training error depends on the loss of the ``points``."""
    if quantity == TRAIN_ERROR:
        units = dict.fromkeys(_LOSS_UNITS.get(point.loss, f"mean {point.loss} loss") for point in points)
        return f"training error\n({' or '.join(units)})"
    metric = next(each for each in run.metrics if quantity in (each.quantity, on_clean(each.quantity)))
    unit = metric.unit.replace(", ", ",\n") if len(metric.unit) > 32 else metric.unit
    return f"test {metric.label}\n({unit})"


def series_label(series: Series) -> str:
    return " ".join(label_parts(series.method, series.formulation, series.terms))


def facet_title(facet: Facet) -> str:
    return ", ".join(facet.names)


def place(facet: Facet, series: Series, point: Point) -> str:
    """Where on the facet's axis a point lies."""
    return "" if series.x is None else term_label(term(point, facet.axis))


def point_name(facet: Facet, series: Series, point: Point) -> str:
    return joined([facet_title(facet), joined([series_label(series), place(facet, series, point)], " ")], ": ")


def describe(*runs: RunRecord) -> str:
    """What all points have in common, in one line."""
    first, *others = map(_shared_parts, runs)
    return ", ".join(part for part in first if all(part in each for each in others))


def _shared_parts(run: RunRecord) -> list[str]:
    parts = [run.data.title]
    for field in (*MODEL_KEYS, *CONDITION_KEYS, "input_dim"):
        values = {getattr(point, field) for point in run.points}
        unnamed = (None,) if field == "input_dim" or SWEPT_KEYS[field].always_named else (None, default_of(field))
        if len(values) == 1 and (value := values.pop()) not in unnamed:
            parts.append(f"{field}={value}")
    if any(point.features == "pretrained" for point in run.points):
        parts += [f"pretrained.{key}={value}" for key, value in run.config.user_code.pretrained if value]
    for axis in AXES:
        if axis != "level" and not (axis == "samples_per_dim" and run.data.own_size):
            terms = {term(point, axis) for point in run.points if coordinate(point, axis) is not None}
            if len(terms) == 1:
                parts.append(term_label(terms.pop()))
    if run.config.training.solver != default_of("solver"):
        parts.append(f"solver={run.config.training.solver}")
    return parts
