"""The answer of a run on real data: what to use, how sure that is, what to expect, and one table."""

import math

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.baselines import BaselineComparison, BaselineResult, LeadOverConstant
from torch_noiseinj.analysis.contrasts import Contrast, Lead, gain_over
from torch_noiseinj.analysis.forecast import FACTORS, Outlook
from torch_noiseinj.analysis.layout import COPY_FIELDS, Term
from torch_noiseinj.analysis.ranking import caveat_of
from torch_noiseinj.analysis.recommendation import Reason, Recommendation
from torch_noiseinj.analysis.rows import Row, best_of_each_method, by_validation
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.config.points import METHOD_KEYS, MODEL_KEYS, key_of
from torch_noiseinj.config.quantities import PROBE_BASELINES, TEST_ERROR
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.report import labels
from torch_noiseinj.report.labels import joined
from torch_noiseinj.report.text.formatting import gain_cell, number, short_table, with_se
from torch_noiseinj.report.text.ranking import CAVEATS

# If a method could gain more than this share of the error, the samples are too few to call its gain small. For classes
# it must also be more than this many wrong classes for each sample.
_LARGE_SHARE, _LARGE_FOR_CLASSES = 0.1, 0.01
_LEADS = {
    LeadOverConstant.NONE: "On the test part, no method is better than a constant.",
    LeadOverConstant.NEGLIGIBLE: "On the test part, no method is noticeably better than a constant.",
}
_REASONS_WITHOUT_GAIN = {
    Reason.PLAIN_NOT_RUN: "It is the best by {how}, but {plain} (none) was not run.",
    Reason.ONLY_PLAIN_RUN: "",
    Reason.NO_USEFUL_MODEL: "This run has found no useful model: none could be told from a constant prediction.",
}


def _baseline_score(baseline: BaselineResult, best: Row) -> str:
    """Name a baseline with its score. That of only some splits needs the best row's on the same ones beside it."""
    score = baseline.scores[best.metric.quantity].mean
    text = f"{baseline.name} {number(score)}"
    if baseline.trials >= len(best.trials):
        return text
    of_best = score - best.metric.cost(baseline.gain.mean)
    return f"{text} (on {baseline.trials} of them, where the best method has {number(of_best)})"


def baseline_text(comparison: BaselineComparison, is_called_useless: bool = False) -> str:
    """Give the baselines' test scores, and say so if the methods do not beat them, unless that has been said."""
    best = comparison.best
    condition = labels.condition_label(best.point.condition, best.run)
    scores = [_baseline_score(each, best) for each in comparison.baselines]
    sentences = [f"Baselines on the same splits{f', for {condition}' if condition else ''}: {', '.join(scores)}."]
    if not is_called_useless:
        sentences.append(_LEADS.get(comparison.lead_over_constant, ""))
    if comparison.clearly_better:
        sentences.append(f"Clearly better than every method: {' and '.join(comparison.clearly_better)}.")
        has_embeddings = any(each.name in PROBE_BASELINES for each in comparison.baselines)
        is_probe = any(point.method == "class_noise" and point.loss == "logistic" for point in best.run.points)
        if has_embeddings and not is_probe:
            sentences.append("On embeddings such as these, try experiment=probe.")
    return joined(sentences, " ")


def _validation_name(row: Row) -> str:
    """Say on which samples a recommendation was decided."""
    if row.has_all_rows:
        return f"cross-validation on {row.run.data.model_rows:,} rows"
    return f"{labels.model_words(row.point).validation} on the training rows"


def _lead_size(row: Row, lead: Lead, whose: str = "") -> str:
    """Name the cost by which a row was chosen, and give its lead in that with the interval."""
    cost = "log-loss" if row.counts_wrong_classes and row.has_tuning_costs else row.metric.label
    mean, low, high = (number(value, beside=lead.gain.mean) for value in lead.gain)
    return f"the {cost}{whose} by {mean} (95% interval {low} to {high})"


def _lead_text(recommendation: Recommendation) -> str:
    """Say how sure the lead of the recommended method is, and how large it is in the cost by which it was chosen."""
    row, lead = recommendation.validated, recommendation.lead
    how_sure = "uncertain" if lead.evidence == "none" else lead.evidence
    size = _lead_size(row, lead, f" of {labels.plain_name(row.point)}")
    return f"A gain is {how_sure}: by {_validation_name(row)}, it improves {size}."


def _limits_text(recommendation: Recommendation) -> str:
    """Say how much each method could gain at most, or that the samples are too few to tell."""
    row = recommendation.validated
    # The error is what a perfect model would remove. A metric for which higher is better is taken to end at 1.
    error = abs(row.metric.higher_is_better - row.cross_validated)
    of_what = f"1 - {row.metric.label}" if row.metric.higher_is_better else f"the {row.metric.label}"
    large = max(_LARGE_SHARE * error, _LARGE_FOR_CLASSES if row.run.data.task == "classification" else 0)
    gains = {method: max(gain, 0) for method, gain in recommendation.greatest_gains.items()}
    if not gains:
        return f"No method is likely to help, by {_validation_name(row)}."
    if max(gains.values()) >= error:  # a share of the error would say nothing
        return "There are too few samples to tell how much a method could gain."
    (first, share), *others = ((method, max(math.ceil(100 * gain / error), 1)) for method, gain in gains.items())
    rest = "".join(f", {method} {percent}%" for method, percent in others)
    if max(gains.values()) > large:
        return f"There are too few samples to tell: {first} could gain up to {share}% of {of_what}{rest}."
    return f"No method is likely to help: {first} gains at most {share}% of {of_what} here{rest}."


def reason_text(recommendation: Recommendation) -> str:
    """Say why a setting is recommended: by how much it beats plain ridge, or how little a method could."""
    row = recommendation.validated
    if recommendation.reason in _REASONS_WITHOUT_GAIN:
        plain, how = labels.plain_name(row.point), _validation_name(row)
        return _REASONS_WITHOUT_GAIN[recommendation.reason].format(plain=plain, how=how)
    return _lead_text(recommendation) if recommendation.reason is Reason.BEATS_PLAIN else _limits_text(recommendation)


def _duel_text(contrast: Contrast, lead: Lead) -> str:
    """Say whether the better one of noise and a kind of dropout, which is the contrast's row, is really better."""
    ahead, behind = contrast.row.point.method, contrast.rival.point.method
    if contrast.row.is_mostly_plain and contrast.rival.is_mostly_plain:
        return f"{ahead} and {behind} both did best at strength 0"
    if lead.evidence == "none":
        return f"{ahead} cannot be told from {behind}"
    if contrast.row.is_mostly_plain:  # it is ahead only by doing nothing
        return f"{ahead} did best at strength 0, and {behind} does harm"
    return f"{ahead} is {'clearly' if lead.evidence == 'clear' else 'likely'} better than {behind}"


def _setting_text(recommendation: Recommendation, rows: list[Row]) -> str:
    """Name the recommended method with its strength and its ridge, and then any further key that involved a choice.

    A key of the model involved a choice if any of the run's ``rows`` differ in it. For a key of the augmentation, such
    as ``copies``, only those rows count that are augmented and, like the recommended one, are frozen or trained.
    """
    point = recommendation.point
    alternatives = dict.fromkeys((*MODEL_KEYS, "num_features"), rows)  # for each key, the rows that may differ in it
    if not recommendation.validated.is_mostly_plain:  # plain ridge has no copies
        comparable = next(group for group in by_validation(rows) if recommendation.row in group)
        augmented = [row for row in comparable if row.point.method != "none"]
        alternatives |= dict.fromkeys((*COPY_FIELDS, *METHOD_KEYS), augmented)
    parts = [labels.method_at(point), f"{labels.penalty_name(point)} {point.ridge:.3g}"]
    for key, others in alternatives.items():
        value = getattr(point, key)
        if value is not None and (key == "layer" or len({getattr(row.point, key) for row in others}) > 1):
            parts.append(labels.term_label(Term(key_of(key), value)))
    return ", ".join(parts)


def _training_text(recommendation: Recommendation) -> str:
    """Say why trained features are recommended over frozen ones, or the reverse; empty unless the run has both."""
    if (lead := recommendation.lead_of_trained) is None:
        return ""
    verdicts = {"clear": "clearly better", "likely": "likely better", "none": "not likely to be better"}
    verdict = "clearly worse" if lead.gain.is_clear_loss else verdicts[lead.evidence]
    size = _lead_size(recommendation.row, lead)
    return f"Trained features are {verdict} than frozen ones: by validation, they improve {size}."


def _expectation_text(recommendation: Recommendation) -> str:
    """Say which score to expect of the recommended setting on new samples; empty if it could not be measured."""
    run, score = recommendation.row.run, recommendation.expected_score
    if math.isnan(score.mean):
        return ""
    is_squared = run.data.task == "regression" and run.metric.quantity == TEST_ERROR
    root = f"; its root is {number(math.sqrt(score.mean))}" if is_squared else ""
    return f"Expected {run.metric.label} on new samples: {with_se(score)} ({run.metric.unit}{root})."


def _worth_text(outlook: Outlook) -> str:
    """Say what the recommended method is worth in labels, and whether its gain shrinks with more of them."""
    worth, method = outlook.worth, labels.method_caption(outlook.recommendation.row.point.method)
    if math.isnan(worth):
        return ""
    if worth < 2:
        more = f"{max(5 * round(20 * (worth - 1)), 1)}% more labels"
    else:
        more = f"{worth:.1f} times the labels" if worth < FACTORS[-1] else f"over {FACTORS[-1]} times the labels"
    is_clear = gain_over(outlook.recommendation.row, outlook.recommendation.plain).is_clear_win
    doubt = "" if is_clear else ", but that could be chance"
    text = f"On the test part, {method} gains as much as {more} would{doubt}."
    gains = " to ".join(f"{number(gain)} at {samples:,}" for samples, gain in outlook.shrinking_gain.items())
    return f"{text} Its gain shrinks as the samples grow, from {gains}." if gains else text


def _forecast_text(outlook: Outlook) -> str:
    """Give the recommended model's forecast for the most samples, or say why there is none."""
    if not (forecasts := outlook.forecasts.get(outlook.recommendation.row)):
        return outlook.why_no_forecast and f"No forecast for more samples with this model: {outlook.why_no_forecast}."
    samples, score, low, high = forecasts[-1]
    interval = f"90% interval {number(low, beside=score)} to {number(high, beside=score)}"
    return f"Forecast for {FACTORS[-1]} times the samples ({samples:,}): {number(score)} ({interval})."


def _test_part_text(recommendation: Recommendation, shown: list[Row]) -> str:
    """Say so if the gains on the test part, which the table has for the ``shown`` rows, point the other way."""
    row, plain = recommendation.row, recommendation.plain
    if recommendation.reason is Reason.BEATS_PLAIN:
        gain = gain_over(row, plain)
        if gain.is_clear_loss:
            return "The test part disagrees, as the table shows. It has no say in the choice, so treat that with care."
        return "The test part does not show that gain, but is too small to rule it out." if gain.mean <= 0 else ""
    winners = dict.fromkeys(other.point.method for other in shown if gain_over(other, plain).is_clear_win)
    return f"Only the test part, which has no say in the choice, favours {' and '.join(winners)}." if winners else ""


def _shown_rows(recommendation: Recommendation, rows: list[Row]) -> list[Row]:
    """Return one row of each method and layer in a recommendation's condition: the one it speaks of, or the best."""
    in_condition = [row for row in rows if row.point.condition == recommendation.row.point.condition]
    named = [row for row in (recommendation.row, recommendation.plain) if row is not None]
    at_each_layer = group_by(in_condition, lambda row: row.point.layer).values()
    best = [row for group in at_each_layer for row in best_of_each_method(group)]
    by_kind = {row.point.values(("method", "layer", "train_features")): row for row in best + named}
    return list(by_kind.values())


def _recommendation_text(recommendation: Recommendation, variant: Variant) -> str:
    """Say which setting is recommended, why, and which score to expect of it."""
    rows, outlooks = variant.rows, [each for each in variant.outlooks if each.recommendation is recommendation]
    condition = labels.condition_label(recommendation.row.point.condition, recommendation.row.run)
    where = f" for {condition}" if condition else ""
    if not recommendation.is_advice:
        return f"Nothing is recommended{where}, since no method has found more than a constant."
    has_duels = recommendation.duels and recommendation.reason is not Reason.NO_USEFUL_MODEL
    duels = "; ".join(_duel_text(*duel) for duel in recommendation.duels)
    lines = [
        f"Recommended{where}: {_setting_text(recommendation, rows)}.",
        reason_text(recommendation),
        _expectation_text(recommendation),
        *map(_worth_text, outlooks),
        *map(_forecast_text, outlooks),
        _training_text(recommendation),
        f"Noise against dropout, by validation: {duels}." if has_duels else "",
        _test_part_text(recommendation, _shown_rows(recommendation, rows)),
        f"The choice {edge}." if (edge := labels.edge_note(recommendation.validated)) else "",
    ]
    return joined(lines, "\n  ")


def _row_name(row: Row) -> str:
    """Name a row's method, with what sets it apart from the run's other rows but for its tuned values."""
    terms = [term for term in (*row.series.terms, row.place) if term is not None and term.value != TUNED]
    name = labels.setting_label(labels.method_label(row.point.method, row.point), row.point.formulation, terms)
    return joined([labels.title_of(row.facet.terms), name], ": ")


def _test_table(variant: Variant) -> str:
    """Return the test scores of each method's best row, and their gains over the plain model."""
    lines = []
    for recommendation in variant.recommendations:
        for row in _shown_rows(recommendation, variant.rows):
            is_same_kind = row.point.train_features == recommendation.row.point.train_features
            gain = gain_over(row, recommendation.plain if is_same_kind else row.baseline)
            lines.append([_row_name(row), with_se(row.measured(row.metric.quantity)), gain_cell(gain, row)])
    trials = labels.count_range(len(row.trials) for row in variant.rows)
    rows = labels.count_range(row.point.samples for row in variant.rows)
    so_far = " so far" if variant.results.finished < variant.run.config.schedule.trials else ""
    title = f"{trials} trial{'' if trials == '1' else 's'}{so_far} on {rows} training rows"
    header = [title, f"test {variant.run.metric.label}", "gain over the plain model [95%]"]
    return short_table(header, lines, "results.csv")


def advice_text(variant: Variant) -> str:
    """Return the recommendation for each test condition, and then the test scores beside those of the baselines."""
    recommendations = [_recommendation_text(each, variant) for each in variant.recommendations]
    useless = Reason.NO_USEFUL_MODEL, Reason.NOTHING_TO_RECOMMEND
    called_useless = {each.row.point.condition for each in variant.recommendations if each.reason in useless}
    baselines = [baseline_text(each, condition in called_useless) for condition, each in variant.baselines.items()]
    caveat = CAVEATS[caveat_of(variant.rows)]
    return joined([joined([*recommendations, caveat], "\n"), "\n".join([_test_table(variant), *baselines])], "\n\n")
