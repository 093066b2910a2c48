"""The answer of a synthetic run that has many problems, or ranks none: what each method did, and what to try next."""

import shlex

import numpy as np

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.trees import Tree, flatten
from torch_noiseinj.analysis.contrasts import Contrast, baseline_contrasts, count_clear
from torch_noiseinj.analysis.layout import Term
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, fixed_ridge
from torch_noiseinj.analysis.variants import Variant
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


def _method_sentence(contrasts: list[Contrast]) -> str:
    """Say how often one method beat the plain model, and how often it lost, given its contrasts with that model."""
    method, plain = contrasts[0].row.point.method, plain_name(contrasts[0].rival.point)
    if any(contrast.row.trials for contrast in contrasts):
        wins, losses = count_clear([contrast.gain() for contrast in contrasts])
        verb, worse = "was clearly", "clearly worse"
    else:
        predicted = np.array([contrast.predicted_gain() for contrast in contrasts])
        wins, losses = int(np.count_nonzero(predicted > 0)), int(np.count_nonzero(predicted < 0))
        verb, worse = "is predicted to be", "worse"
    if len(contrasts) > 1:
        return f"{method} {verb} better than {plain} at {wins} of {len(contrasts)} points, and {worse} at {losses}."
    if wins or losses:
        return f"{method} {verb} {'better' if wins else 'worse'} than {plain}."
    return f"{method} could not be told from {plain}."


def _tuned_sentences(run: RunRecord, tuned: list[TunedPrediction]) -> list[str]:
    """Say what the theory predicts once every method is tuned, and which of them would then still help."""
    point = tuned[0].point
    # The predictions are for one problem, which is named by those of its keys that have several values in the run.
    listed = [field for field in SWEPT_KEYS if len(run.config.grid.all_values(key_of(field))) > 1]
    unused_width = "features_per_sample" if point.fixed_width else None
    varied = [field for field in listed if field in PROBLEM_FIELDS and field != unused_width]
    problem = terms_label(Term(key_of(field), getattr(point, field)) for field in varied)
    where = f" at {problem}" if problem else ""
    errors = ", ".join(f"{method_label(each.point.method)} {number(each.test_error)}" for each in tuned)
    plain = next(each.test_error for each in tuned if each.point.method == "none")
    helpful = [each.point.method for each in tuned if each.test_error < (1 - _NEGLIGIBLE_SHARE) * plain]
    who = " and ".join(helpful) + " would still" if helpful else "no method would"
    return [
        f"But a method also acts as a ridge. With all tuned, the theory predicts{where}: {errors}.",
        f"So {who} beat tuned plain ridge there by more than {_NEGLIGIBLE_SHARE:.0%} of its error.",
    ]


def _tuned_settings(run: RunRecord, tuned: list[TunedPrediction]) -> Tree:
    """Return the keys of a run that would measure the ``tuned`` predictions, by their dotted names.

    They are this run's keys, narrowed to the one problem that was predicted, with the ridge and the strengths tuned.
    """
    augmented = [each.point for each in tuned if each.point.method != "none"]
    point = augmented[0]
    keys = flatten(run.config.tree()) | run.config.grid.by_panel[point.panel]
    # A key with a list of several values keeps only the value of that problem.
    keys |= {key_of(field): [getattr(point, field)] for field in SWEPT_KEYS if len(keys[key_of(field)] or ()) > 1}
    keys |= {level_key(each.method): TUNED for each in augmented}
    return keys | {"methods": [each.point.method for each in tuned], "ridge": TUNED}


def _command_line(keys: Tree) -> str:
    """Return the command that measures and ranks the methods with these keys. It names only those that it must."""
    defaults = flatten(parse_config({}).tree())
    keys = keys | {"trials": keys["trials"] or defaults["trials"]}  # 0 trials would measure nothing
    left_out = "panels", *keys_with(Effect.PLACE, Effect.REPORTS)  # the last two kinds do not change the results
    changed = {key: value for key, value in keys.items() if value != defaults.get(key) and not is_under(key, left_out)}
    overrides = []
    for key, value in changed.items():
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if value is not None:  # as for a key that only another method has
            overrides.append(f"{key.replace('teacher.name', 'teacher')}={typed(value)}")
    return shlex.join(["noiseinj", *overrides, "verdict=true"])


def conclusion_text(variant: Variant) -> str:
    """Sum up a synthetic run that compares methods with the plain model. The text is empty for any other run."""
    run, tuned = variant.run, variant.predictions.tuned
    judged = [row for row in variant.rows if row.has_score and len(row.trials) != 1]  # one trial gives no interval
    contrasts = [contrast for contrast in baseline_contrasts(judged) if contrast.rival.point.method == "none"]
    if run.data.is_real or not (contrasts or tuned):
        return ""
    ridge = fixed_ridge(variant.rows)
    lines = ["Conclusion:" if ridge is None else f"Conclusion, at the fixed ridge {ridge:g}:"]
    lines += map(_method_sentence, group_by(contrasts, lambda contrast: contrast.row.point.method).values())
    if tuned:
        lines += _tuned_sentences(run, tuned)
        if run.config.user_code.fingerprints:  # a function that was passed in Python has no name to type
            lines.append("To measure that, set the ridge and the strengths to tuned, and verdict to true.")
        else:
            lines += ["To measure that, run next:", f"  {_command_line(_tuned_settings(run, tuned))}"]
    return joined(lines, "\n  ")
