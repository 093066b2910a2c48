"""How well theory and measurement agree, in words."""

from collections.abc import Callable
from typing import TypeVar

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis import agreement
from torch_noiseinj.analysis.curves import Chart
from torch_noiseinj.analysis.rows import Row, in_chart_order
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR
from torch_noiseinj.report.labels import chart_title, distance_label, joined, point_name
from torch_noiseinj.report.text.formatting import MOST_NAMED, first_few, number, with_se

Checked = TypeVar("Checked")


def _tally_text(
    plural: str, things: list[Checked], check: Callable[[Checked], bool | None], describe: Callable[[Checked], str]
) -> str:
    """Say how many of the things agree with the theory, and ``describe`` the first that do not.

    ``plural`` is what they are called. ``check`` gives ``None`` for one that cannot be judged, and if none can be, the
    text is empty.
    """
    judged = [thing for thing in things if check(thing) is not None]
    if not judged:
        return ""
    misses = [f"outside: {describe(thing)}" for thing in judged if not check(thing)]
    share = f"{len(judged) - len(misses)} of {len(judged)} {plural} ({1 - len(misses) / len(judged):.1%})"
    heading = f"Agreement: {share} lie within {agreement.TOLERANCE} of the prediction."
    return "\n  ".join([heading, *first_few(misses)])


def _missed_errors(row: Row) -> str:
    """Name a point, and give those of its errors that disagree with the theory beside their predictions."""
    missed = [quantity for quantity in PREDICTED if not agreement.quantity_agrees(row, quantity)]
    errors = [f"{name} {with_se(row.measured(name))}, predicted {number(row.predicted(name))}" for name in missed]
    return f"{point_name(row)}: {'; '.join(errors)}"


def _missed_difference(row: Row) -> str:
    """Name a point, and give its measured and its predicted difference in test error from its baseline row."""
    baseline_method = required("baseline", row.baseline).point.method
    measured = with_se(row.measured_difference(TEST_ERROR), "+")
    predicted = number(row.predicted_difference(TEST_ERROR), "+")
    return f"{point_name(row)}, minus {baseline_method}: {measured}, predicted {predicted}"


def _doubts(rows: list[Row]) -> str:
    """Return a warning that lists the points whose prediction is doubtful; empty if there are none."""
    doubtful = [row for row in rows if row.prediction.doubtful]
    if not doubtful:
        return ""
    heading = (
        f"Warning: at {len(doubtful)} of the {len(rows)} points the prediction is doubtful, because the "
        "regularisation is so heavy that the error depends strongly on the size of the problem. Trust the measurement, "
        "or raise input_dim."
    )
    return "\n  doubtful: ".join([heading, *map(point_name, doubtful[:MOST_NAMED])])


def agreement_text(variant: Variant, names_misses: bool = True) -> str:
    """Say how well the points agree with the theory. The text is empty if the theory predicts none of them."""
    rows, training = in_chart_order(variant.rows), variant.run.config.training
    if not any(row.prediction.scores for row in rows):
        return ""
    if max(len(row.trials) for row in rows) == 1:
        lines = ["Agreement with the theory needs two trials or more."]
    else:
        lines = [_tally_text("points", rows, agreement.errors_agree, _missed_errors)]
        lines.append(_tally_text("paired differences", rows, agreement.difference_agrees, _missed_difference))
        lines = lines if names_misses else [tally.partition("\n")[0] for tally in lines]
    if sampled := sum(row.prediction.is_sampled for row in rows):
        lines.append(f"At {sampled} of the {len(rows)} points the theory has no closed form, and was sampled.")
    if variant.results.finished and training.solver == "sgd" and training.sgd.steps:
        lines.append(f"Those predictions are for the minimum, which {training.sgd.steps} steps may not reach.")
    return joined([*lines, _doubts(rows)], "\n")


def missing_predictions(rows: list[Row]) -> str:
    """Return a line for each reason for which some points have no prediction, with the number of those points."""
    by_note = group_by(rows, lambda row: row.prediction.note)
    lines = [f"For {len(group)} of the {len(rows)} points there is {note}." for note, group in by_note.items() if note]
    return "\n".join(lines)


def _missed_bin(value: agreement.CurveValue) -> str:
    """Name a bin of a density, and give its measured and its predicted height."""
    where = f"{chart_title(value.chart)} at ν={value.x:g}"
    return f"{where}: {with_se(value.measured)}, predicted {number(value.predicted)}"


def _density_text(charts: list[Chart]) -> str:
    """Say how far the densities of the equivalence check are from their predictions; empty if there are none."""
    if not charts:
        return ""
    lines = ["Gaussian equivalence, by the Kolmogorov distance:"]
    lines += [f"  {chart_title(chart)}: {distance_label(chart.curves[0], chart.run)}" for chart in charts[:MOST_NAMED]]
    bins = agreement.curve_values(charts)
    return "\n".join([*lines, _tally_text("density bins", bins, agreement.CurveValue.agrees, _missed_bin)])


def _gap_text(subject: str, gap: float | None, where: str) -> str:
    """Say how far the prediction of the ``subject`` is off at most; empty if there is no gap to tell of."""
    return "" if gap is None else f"{subject} is at most {gap:.1%} off the measured one, {where}."


def _sgd_text(charts: list[Chart]) -> str:
    """Say how far the curves of SGD are from their predictions, after the first few steps."""
    gap = agreement.largest_gap(charts, agreement.FIRST_SGD_STEP)
    return _gap_text("In the curves of SGD, the predicted error", gap, f"from step {agreement.FIRST_SGD_STEP} on")


def learning_text(charts: list[Chart]) -> str:
    """Say how far the learning curves along the samples are from their predictions."""
    gap = agreement.largest_gap([chart for chart in charts if chart.axis == "samples"], start=0)
    return _gap_text("In the learning curves, the predicted error", gap, "where there is one")


def checks_text(charts: dict[str, list[Chart]]) -> str:
    """Return a paragraph each on how the densities and the curves of SGD agree with the theory."""
    return joined([_density_text(charts.get("equivalence", [])).strip(), _sgd_text(charts.get("sgd", []))], "\n\n")
