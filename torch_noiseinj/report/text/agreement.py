"""How well theory and measurement agree, in words."""

from collections.abc import Callable
from typing import TypeVar

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.agreement import (
    ALLOWED_DISTANCE,
    ALLOWED_SHARE,
    ALLOWED_STANDARD_ERRORS,
    CurveValue,
    LargestGap,
    LearningAgreement,
    Tally,
    quantity_agrees,
)
from torch_noiseinj.analysis.findings import CurveFindings, Findings
from torch_noiseinj.analysis.rows import PlacedRow, Row
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR
from torch_noiseinj.report.labels import chart_title, distance_label, joined, point_name
from torch_noiseinj.report.text.formatting import MOST_NAMED, number, with_se

_TOLERANCE = f"{ALLOWED_STANDARD_ERRORS} standard errors + {ALLOWED_SHARE:.0%} + {ALLOWED_DISTANCE}"

Checked = TypeVar("Checked")


def _tally_text(tally: Tally[Checked], plural: str, describe_miss: Callable[[Checked], str]) -> str:
    """Say how many of the checked things agree with the theory, and list the first that do not.

    ``plural`` is what those things are called. The text is empty if none could be checked.
    """
    if not tally.judged:
        return ""
    misses = len(tally.misses)
    share = f"{tally.judged - misses} of {tally.judged} {plural} ({1 - misses / tally.judged:.1%})"
    lines = [f"Agreement: {share} lie within {_TOLERANCE} of the prediction."]
    lines += [f"  outside: {describe_miss(miss)}" for miss in tally.misses[:MOST_NAMED]]
    if misses > MOST_NAMED:
        lines.append(f"  and {misses - MOST_NAMED} more")
    return "\n".join(lines)


def _missed_errors(placed: PlacedRow) -> str:
    """Name a point, and give those of its errors that disagree with the theory beside their predictions."""
    row = placed.row
    errors = [
        f"{quantity} {with_se(row.measured(quantity))}, predicted {number(row.predicted(quantity))}"
        for quantity in PREDICTED
        if not quantity_agrees(row, quantity)
    ]
    return f"{point_name(placed)}: {'; '.join(errors)}"


def _missed_difference(placed: PlacedRow) -> str:
    """Name a point, and give its measured and its predicted difference in test error from its baseline row."""
    row = placed.row
    baseline_method = required("baseline", row.baseline).point.method
    measured = with_se(row.measured_difference(TEST_ERROR), "+")
    predicted = number(row.predicted_difference(TEST_ERROR), "+")
    return f"{point_name(placed)}, minus {baseline_method}: {measured}, predicted {predicted}"


def _doubts(doubtful: list[PlacedRow], point_count: int) -> str:
    """Return a warning that lists the points whose prediction is doubtful; empty if there are none."""
    if not doubtful:
        return ""
    heading = (
        f"Warning: at {len(doubtful)} of the {point_count} points the prediction is doubtful, because the "
        "regularisation is so heavy that the error depends strongly on the size of the problem. Trust the measurement, "
        "or raise input_dim."
    )
    return "\n  doubtful: ".join([heading, *map(point_name, doubtful[:MOST_NAMED])])


def agreement_text(findings: Findings) -> str:
    """Say how well the run's points agree with the theory. The text is empty if the theory predicts none of them."""
    agreement, training = findings.agreement, findings.run.config.training
    if agreement is None:
        return ""
    if max(len(row.trials) for row in findings.rows) == 1:
        lines = ["Agreement with the theory needs two trials or more."]
    else:
        lines = [
            _tally_text(agreement.errors, "points", _missed_errors),
            _tally_text(agreement.differences, "paired differences", _missed_difference),
        ]
    if findings.results.finished and training.solver == "sgd" and training.sgd.steps:
        lines.append(f"Those predictions are for the minimum, which {training.sgd.steps} steps may not reach.")
    return joined([*lines, _doubts(agreement.doubtful, len(findings.rows))], "\n")


def missing_predictions(rows: list[Row]) -> str:
    """Return a line for each reason for which some points have no prediction, with the number of those points."""
    by_note = group_by(rows, lambda row: row.prediction.note)
    lines = [f"For {len(group)} of the {len(rows)} points there is {note}." for note, group in by_note.items() if note]
    return "\n".join(lines)


def _missed_bin(value: CurveValue) -> str:
    """Name a bin of a density, and give its measured and its predicted height."""
    where = f"{chart_title(value.chart)} at ν={value.x:g}"
    return f"{where}: {with_se(value.measured)}, predicted {number(value.predicted)}"


def _density_text(curves: CurveFindings) -> str:
    """Say how far the densities of the equivalence check are from their predictions; empty if there are none."""
    if not curves.densities:
        return ""
    lines = ["Gaussian equivalence, by the Kolmogorov distance:"]
    for chart in curves.densities[:MOST_NAMED]:
        lines.append(f"  {chart_title(chart)}: {distance_label(chart.curves[0], chart.run)}")
    return "\n".join([*lines, _tally_text(curves.density_bins, "density bins", _missed_bin)])


def _gap_text(gap: LargestGap | None, subject: str, start: str) -> str:
    """Say how far the prediction of the ``subject`` is off at most. ``start`` words where the comparison starts."""
    if gap is None:
        return ""
    return f"{subject} is at most {gap.value.gap:.1%} off the measured one, {start.format(gap.start)}."


def _learning_text(agreement: LearningAgreement) -> str:
    """Say how far the learning curves are from their predictions, and warn if heavy tails are the likely cause."""
    start = "with {} or more training samples"
    lines = [
        _gap_text(agreement.squared_error, "In the learning curves, the predicted squared error", start),
        _gap_text(agreement.wrong_classes, "The predicted share of wrong classes", start),
    ]
    if agreement.heavy_tails is not None:
        lines.append(
            "Warning: heavy tails make these predictions unreliable: 1% of the samples carry "
            f"{agreement.heavy_tails:.0%} of the outputs' variance. Rare large inputs can cause this; try "
            "data.scaling=shared, or logarithms."
        )
    return joined(lines, "\n")


def curve_paragraphs(curves: CurveFindings) -> list[str]:
    """Return a paragraph each on how the densities, the SGD curves and the learning curves agree with the theory."""
    sgd = _gap_text(curves.sgd_gap, "In the curves of SGD, the predicted error", "from step {} on")
    return [_density_text(curves), sgd, _learning_text(curves.learning_agreement)]
