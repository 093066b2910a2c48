"""The last paragraph of a synthetic run that ranks nothing: what each method did, and what to try next."""

import shlex

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.trees import flatten
from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.analysis.gains import gain, predicted_gain
from torch_noiseinj.analysis.layout import Term
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, Row
from torch_noiseinj.config.declared import is_under, keys_with
from torch_noiseinj.config.key import Effect
from torch_noiseinj.config.points import SWEPT_KEYS, key_of
from torch_noiseinj.config.reference import typed
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.report.labels import joined, method_label, plain_name, terms_label
from torch_noiseinj.report.text.formatting import number
from torch_noiseinj.store.configuration import level_key, parse_config
from torch_noiseinj.store.records import RunRecord, TunedPrediction

_NEGLIGIBLE_SHARE = 0.01  # of plain ridge's test error


def _method_sentence(pairs: list[tuple[Row, Row]]) -> str:
    """Say how often one method beat the plain model, and how often it lost. ``pairs`` has its rows with theirs."""
    (row, plain_row), count = pairs[0], len(pairs)
    method, plain = row.point.method, plain_name(plain_row.point)
    if any(row.trials for row, _ in pairs):
        gains = [gain(*pair) for pair in pairs]
        wins, losses = sum(each.low > 0 for each in gains), sum(each.high < 0 for each in gains)
        better, worse = "was clearly better", "clearly worse"
    else:
        predicted = [predicted_gain(*pair) for pair in pairs]
        wins, losses = sum(each > 0 for each in predicted), sum(each < 0 for each in predicted)
        better, worse = "is predicted to be better", "worse"
    if count > 1:
        return f"{method} {better} than {plain} at {wins} of {count} points, and {worse} at {losses}."
    if wins or losses:
        return f"{method} {better if wins else better.replace('better', 'worse')} than {plain}."
    return f"{method} could not be told from {plain}."


def _tuned_sentences(run: RunRecord, tuned: list[TunedPrediction]) -> list[str]:
    """Say what the theory predicts once every method is tuned, and which of them would then still help."""
    point = tuned[0].point
    varied = [
        field for field in SWEPT_KEYS if field in PROBLEM_FIELDS and len(run.config.grid.all_values(key_of(field))) > 1
    ]
    if point.fixed_width:
        varied = [field for field in varied if field != "features_per_sample"]
    where = terms_label(Term(key_of(field), getattr(point, field)) for field in varied)
    errors = ", ".join(f"{method_label(each.point.method)} {number(each.test_error)}" for each in tuned)
    plain = next(each.test_error for each in tuned if each.point.method == "none")
    helpful = [each.point.method for each in tuned if each.test_error < (1 - _NEGLIGIBLE_SHARE) * plain]
    who = " and ".join(helpful) + " would still" if helpful else "no method would"
    return [
        "But a method also acts as a ridge, so a fair contest tunes the ridge and the strengths.",
        f"The theory then predicts these test errors{where and f' at {where}'}: {errors}.",
        f"So {who} beat tuned plain ridge there by more than {_NEGLIGIBLE_SHARE:.0%} of its error.",
    ]


def _next_command(run: RunRecord, tuned: list[TunedPrediction]) -> str:
    """Return the command that measures the ``tuned`` predictions: the run's own, on their problem, with all tuned."""
    point = next(each.point for each in tuned if each.point.method != "none")
    keys, defaults = flatten(run.config.tree()), flatten(parse_config({}).tree())
    keys |= run.config.grid.by_panel[point.panel]
    keys |= {key_of(field): [getattr(point, field)] for field in SWEPT_KEYS if len(keys[key_of(field)] or ()) > 1}
    keys |= {level_key(each.point.method): TUNED for each in tuned if each.point.method != "none"}
    keys |= {
        "methods": [each.point.method for each in tuned],
        "ridge": TUNED,
        "trials": keys["trials"] or defaults["trials"],
    }
    left_out = "panels", *keys_with(Effect.PLACE, Effect.REPORTS)
    changed = {key: value for key, value in keys.items() if value != defaults.get(key) and not is_under(key, left_out)}
    overrides = []
    for key, value in changed.items():
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if value is not None:  # as for a key that only another method has
            overrides.append(f"{key.replace('teacher.name', 'teacher')}={typed(value)}")
    return shlex.join(["noiseinj", *overrides, "verdict=true"])


def conclusion_text(findings: Findings) -> str:
    """Sum up a synthetic run that compares methods with the plain model. The text is empty for any other run."""
    run, tuned = findings.run, findings.tuned_predictions
    pairs = [(row, row.baseline) for row in findings.rows if row.baseline and row.baseline.point.method == "none"]
    pairs = [pair for pair in pairs if len(pair[0].trials) > 1 or (not pair[0].trials and pair[0].prediction.finite)]
    if run.data.own_size or not (pairs or tuned):
        return ""
    ridges = {row.point.as_asked().ridge for row in findings.rows}
    heading = (
        f"Conclusion, at the fixed ridge {ridges.pop():g}:"
        if len(ridges) == 1 and None not in ridges
        else "Conclusion:"
    )
    lines = [heading, *map(_method_sentence, group_by(pairs, lambda pair: pair[0].point.method).values())]
    if tuned:
        lines += _tuned_sentences(run, tuned)
        if run.config.user_code.fingerprints:  # a function that was passed in Python has no name to type
            lines.append("To measure that, set the ridge and the strengths to tuned, and verdict to true.")
        else:
            lines += ["To measure that, run next:", f"  {_next_command(run, tuned)}"]
    return joined(lines, "\n  ")
