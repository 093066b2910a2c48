"""The one setting to use on given samples: plain ridge, unless another is clearly better by cross-validation."""

from typing import NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.gains import validated_gain
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.points import MODEL_KEYS, Point
from torch_noiseinj.report.baselines import has_no_useful_model
from torch_noiseinj.report.labels import condition_label, joined, method_at
from torch_noiseinj.report.terminal import gain_text
from torch_noiseinj.store.records import Results


class Recommendation(NamedTuple):
    row: Row
    reason: str
    is_advice: bool = True  # if not, the run has no useful model, and this is only the one that it saves

    @property
    def point(self) -> Point:
        """With the strength and the ridge that the reports list."""
        settings = {field: self.row.setting(field) for field in ("level", "ridge")}
        return self.row.point.model_copy(
            update=settings | ({"method": "none", "copies": 1, "parameter": None} if self.row.is_mostly_plain else {})
        )

    def text(self, rows: list[Row]) -> str:
        point = self.point
        parts = [method_at(point), f"ridge {point.ridge:.3g}"]
        for field in (*MODEL_KEYS, "num_features", *([] if self.row.is_mostly_plain else ["copies"])):
            compared = [row for row in rows if field != "copies" or not row.is_mostly_plain]
            if (
                len({getattr(row.point, field) for row in compared}) > 1
                and (value := getattr(point, field)) is not None
            ):
                parts.append(f"{field}={value if isinstance(value, str) else format(value, '.10g')}")
        has_others = any(row.point.condition != point.condition for row in rows)
        where = f" for {condition_label(point.condition)}" if has_others else ""
        if not self.is_advice:
            return f"Nothing is recommended{where}, since no method has found more than a constant."
        return joined([f"Recommended{where}: {', '.join(parts)}.", self.reason], "\n  ")


def recommend(results: Results, rows: list[Row]) -> list[Recommendation]:
    """One for each test condition; none unless the run is on given samples, and all have comparable estimates."""
    shared = set.intersection(*(set(row.trials) for row in rows))
    measurements = [each for row in rows for each in row.trials.values()]
    schemes = {each.scheme for each in measurements}  # the jobs of a sweep may differ in it
    has_intervals = any(each.estimate_blocks for each in measurements)
    if not (results.run.data.own_size and shared and has_intervals) or len(schemes) > 1:
        return []
    conditions = group_by(rows, lambda row: row.point.condition).values()
    return [_best(group, has_no_useful_model(results, group)) for group in conditions]


def _best(rows: list[Row], is_useless: bool) -> Recommendation:
    """The test rows choose nothing. But if they show that no model beats a constant, no method is recommended."""
    ranked = sorted(rows, key=lambda row: row.validated_cost)
    others = [row for row in ranked if not row.is_mostly_plain]
    plain = [row for row in ranked if row.point.method == "none"] or [row for row in ranked if row.is_mostly_plain]
    if not plain and is_useless:
        return Recommendation(others[0], "", is_advice=False)
    if not plain:
        return Recommendation(others[0], "It is the best by cross-validation, but plain ridge (none) was not run.")
    rivals = sum(row.point.method != "none" for row in rows)
    if not others:
        return Recommendation(plain[0], "For every method, the median strength chosen is 0." if rivals else "")
    if is_useless:
        return Recommendation(plain[0], "No method is recommended over it, since none has found more than a constant.")
    # Each rival is one more chance of a lead by luck, so the intervals widen with their number.
    gains = {row: validated_gain(row, plain[0], rivals) for row in others}
    allowance = f" That interval allows for comparing {rivals} settings with plain ridge." if rivals > 1 else ""
    for row, gain in gains.items():
        if gain.low > 0:
            return Recommendation(
                row, f"By cross-validation it beats plain ridge by {gain_text(gain, row)}.{allowance}"
            )
    best = others[0]
    return Recommendation(
        plain[0],
        f"No other method is clearly better by cross-validation, in which the test rows have no say: "
        f"{best.point.method} gains {gain_text(gains[best], best)}.{allowance}",
    )
