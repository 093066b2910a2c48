"""The comparison with the baselines and the recommendation, in words."""

import math

from torch_noiseinj._util.checks import required
from torch_noiseinj.analysis.layout import COPY_FIELDS, Term
from torch_noiseinj.analysis.recommendation import BaselineComparison, LeadOverConstant, Reason, Recommendation
from torch_noiseinj.analysis.rows import Row, by_validation
from torch_noiseinj.config.points import METHOD_KEYS, MODEL_KEYS, key_of
from torch_noiseinj.config.quantities import TEST_ERROR
from torch_noiseinj.report import labels
from torch_noiseinj.report.labels import joined
from torch_noiseinj.report.text.formatting import gain_text, number, with_se

_LEADS = {
    LeadOverConstant.NONE: "No method is better than a constant, so this run has found no useful model.",
    LeadOverConstant.NEGLIGIBLE: (
        "No method is noticeably better than a constant, so this run has found no useful model."
    ),
    LeadOverConstant.UNCLEAR: (
        "No method is clearly better than a constant: the lead is within the noise of these trials."
    ),
    LeadOverConstant.CLEAR: "",
}
_REASONS_WITHOUT_GAIN = {
    Reason.PLAIN_NOT_RUN: "It is the best by {how}, but {plain} (none) was not run.",
    Reason.ONLY_PLAIN_RUN: "",
    Reason.ALL_CHOSE_ZERO: "No method helped: in at least half of the trials, each did best at strength 0.",
    Reason.NO_USEFUL_MODEL: "No method is recommended over it, since none has found more than a constant.",
}


def baseline_text(comparison: BaselineComparison) -> str:
    """Give the baselines' scores beside the best method's, and say so if that method does not beat them."""
    best = comparison.best
    quantity = best.metric.quantity
    condition = labels.condition_label(best.point.condition, best.run)
    where = f", for {condition}" if condition else ""
    scores = ", ".join(f"{baseline.name} {number(baseline.scores[quantity].mean)}" for baseline in comparison.baselines)
    lines = [f"Baselines on the same splits{where}: {scores}; the best method has {number(best.score)}."]
    lines.append(_LEADS[comparison.lead_over_constant])
    if comparison.clearly_better:
        lines.append(f"Clearly better than every method: {' and '.join(comparison.clearly_better)}.")
    return joined(lines, "\n")


def _challenger_name(challenger: Row, recommended: Row) -> str:
    """Name a method with those settings of its model in which it differs from the recommended one."""
    values = {key: getattr(challenger.point, key) for key in (*MODEL_KEYS, "num_features")}
    terms = [Term(key, value) for key, value in values.items() if value not in (None, getattr(recommended.point, key))]
    return joined([challenger.point.method, labels.terms_label(terms)], " with ")


def reason_text(recommendation: Recommendation) -> str:
    """Say why a setting is recommended, with the cross-validated gain over plain ridge if that decided."""
    point = recommendation.row.point
    plain, how = labels.plain_name(point), labels.model_words(point).validation
    if recommendation.reason in _REASONS_WITHOUT_GAIN:
        return _REASONS_WITHOUT_GAIN[recommendation.reason].format(plain=plain, how=how)
    challenger = required("challenger", recommendation.challenger)
    gain = gain_text(recommendation.gain, challenger)
    if recommendation.reason is Reason.BEATS_PLAIN:
        text = f"By {how} it beats {plain} by {gain}."
    else:
        text = (
            f"No other method is clearly better by {how} on the training rows. The best one with a strength above 0 is "
            f"{_challenger_name(challenger, recommendation.row)}, whose gain is {gain}."
        )
    if recommendation.comparisons > 1:
        text += f" That interval is widened, since {recommendation.comparisons} settings were compared with {plain}."
    return text


def _setting_text(recommendation: Recommendation, rows: list[Row]) -> str:
    """Name the recommended method with its strength and its ridge, and then any further key that involved a choice.

    A key of the model involved a choice if any of the run's ``rows`` differ in it. For a key of the augmentation, such
    as ``copies``, only those rows count that are augmented and, like the recommended one, are frozen or trained.
    """
    point = recommendation.point
    alternatives = dict.fromkeys((*MODEL_KEYS, "num_features"), rows)  # for each key, the rows that may differ in it
    if not recommendation.row.is_mostly_plain:  # plain ridge has no copies
        comparable = next(group for group in by_validation(rows) if recommendation.row in group)
        augmented = [row for row in comparable if not row.is_mostly_plain]
        alternatives |= dict.fromkeys((*COPY_FIELDS, *METHOD_KEYS), augmented)
    parts = [labels.method_at(point), f"{labels.penalty_name(point)} {point.ridge:.3g}"]
    for key, others in alternatives.items():
        value = getattr(point, key)
        if value is not None and len({getattr(row.point, key) for row in others}) > 1:
            parts.append(labels.term_label(Term(key_of(key), value)))
    return ", ".join(parts)


def _training_text(recommendation: Recommendation) -> str:
    """Say why trained features are recommended over frozen ones, or the reverse; empty unless the run has both."""
    row, other = recommendation.row, recommendation.other_kind
    if other is None:
        return ""
    kind, other_kind = labels.model_words(row.point).features.capitalize(), labels.model_words(other.point).features
    return (
        f"{kind} features have the better estimate on the training rows: {number(row.cross_validated)}, against "
        f"{number(other.cross_validated)} for {other_kind} ones."
    )


def _expectation_text(recommendation: Recommendation) -> str:
    """Say which score to expect of the recommended setting on new samples; empty if it could not be measured."""
    run, score = recommendation.row.run, recommendation.expected_score
    if math.isnan(score.mean):
        return ""
    is_squared = run.data.task == "regression" and run.metric.quantity == TEST_ERROR
    root = f"; its root is {number(math.sqrt(score.mean))}" if is_squared else ""
    return f"Expected {run.metric.label} on new samples: {with_se(score)} ({run.metric.unit}{root})."


def recommendation_text(recommendation: Recommendation, rows: list[Row]) -> str:
    """Say which setting is recommended among the run's ``rows``, which score to expect of it, and why it was chosen."""
    condition = labels.condition_label(recommendation.row.point.condition, recommendation.row.run)
    where = f" for {condition}" if condition else ""
    if not recommendation.is_advice:
        return f"Nothing is recommended{where}, since no method has found more than a constant."
    advice = f"Recommended{where}: {_setting_text(recommendation, rows)}."
    grounds = _expectation_text(recommendation), _training_text(recommendation), reason_text(recommendation)
    return joined([advice, *grounds], "\n  ")
