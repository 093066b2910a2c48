"""One row for each point: the mean over the trials, its standard error, and the prediction."""

import collections
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.config.points import FACET_FIELDS, Point
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR, without_block
from torch_noiseinj.config.user_code import Custom
from torch_noiseinj.samples.partitions import BLOCKS
from torch_noiseinj.store.records import APPROXIMATE, Measurement, Prediction, Results, RunRecord

AGREEMENT_RULE = "3 standard errors + 3% + 0.001"
_ROUNDING = 1e-11  # numbers that differ by less than this share of their size are the same


class Estimate(NamedTuple):
    """NaN stands for what too few trials cannot give."""

    mean: float
    se: float


def jackknife_variance(without_blocks: Array) -> float:
    """The variance of a score, from its values without each block. NaN stands for a block that does not exist."""
    values = without_blocks[~np.isnan(without_blocks)]
    return float(values.var() * (len(values) - 1)) if len(values) else 0.0


def mean_without_rounding(values: Array) -> float:
    """Values that cancel give exactly 0."""
    mean = float(values.mean())
    return 0.0 if abs(mean) < _ROUNDING * np.abs(values).max() else mean


def estimate(values: Any, overlap: float = 0.0, has_same_test_rows: bool = False) -> Estimate:
    """From a value in each trial, which may be followed by its values without each block of the trial's test rows.

    Random splits of one table share rows. Nadeau and Bengio's correction adds ``overlap`` = test/training rows.
    """
    if not len(values):
        return Estimate(math.nan, math.nan)
    table = np.asarray(values, dtype=np.float64).reshape(len(values), -1)
    scores, without_blocks = table[:, 0], table[:, 1:]
    if len(scores) == 1:
        return Estimate(float(scores[0]), math.nan)
    spread = scores.var(ddof=1)
    if has_same_test_rows:  # then the trials do not show how much the choice of those rows matters
        variance = spread / len(scores) + jackknife_variance(without_blocks.mean(0))
    else:
        # The overlap stands for the chance in the table itself, which no number of trials removes. The spread between
        # trials understates that: stratified splits all have the table's class shares, though these are a sample too.
        # So it counts as no less than the spread that drawing the test rows at random would give.
        by_test_rows = np.mean([jackknife_variance(each) for each in without_blocks]) / (1 + overlap)
        variance = spread / len(scores) + overlap * max(spread, by_test_rows)
    return Estimate(mean_without_rounding(scores), math.sqrt(variance))


def with_blocks(run: RunRecord, scores: dict[str, float], quantity: str) -> Array:
    """One trial's part in ``estimate``, with NaN for what the trial did not store."""
    names = [quantity, *(without_block(quantity, block) for block in range(BLOCKS if run.data.own_size else 0))]
    return np.array([scores.get(name, math.nan) for name in names])


def agrees(measured: Estimate, predicted: float) -> bool | None:
    """``None`` where there is no prediction, or fewer than two trials."""
    if math.isnan(measured.se) or math.isnan(predicted):
        return None
    reach = 3 * measured.se + 0.03 * abs(predicted) + 0.001
    return math.isfinite(predicted) and abs(measured.mean - predicted) <= reach


def rounded(value: float) -> float:
    """Without the last digits, which depend on the number of threads."""
    return float(f"{value:.8g}")


@dataclass(eq=False)
class Row:
    run: RunRecord
    point: Point
    trials: dict[int, Measurement]
    prediction: Prediction
    baseline: "Row | None" = None

    def rounded(self, value: float) -> float:
        decimals = self.run.data.decimals
        return rounded(value if decimals is None else round(value, decimals))

    def averaged(self, values: Any) -> Estimate:
        return estimate(values, self.run.data.overlap, self.run.data.test_blocks > 0)

    def values(self, quantity: str) -> dict[int, Array]:
        return {index: with_blocks(self.run, each.scores, quantity) for index, each in self.trials.items()}

    def measured(self, quantity: str) -> Estimate:
        return self.averaged(list(self.values(quantity).values()))

    def predicted(self, quantity: str) -> float:
        """The prediction at the point's own size, by which the run is judged."""
        return self.prediction.finite.get(quantity, math.nan)

    def limit(self, quantity: str) -> float:
        """The paper's prediction, for an infinite size."""
        return self.prediction.scores.get(quantity, math.nan)

    def agrees(self, quantity: str) -> bool | None:
        return agrees(self.measured(quantity), self.predicted(quantity))

    @property
    def agrees_throughout(self) -> bool | None:
        verdicts = [self.agrees(quantity) for quantity in PREDICTED]
        return None if None in verdicts else all(verdicts)

    def differences(self, other: "Row", quantity: str) -> list[Array]:
        """This row's score minus the other's, in each trial that both have. Mere rounding is no difference."""
        theirs = other.values(quantity)
        pairs = [(own, theirs[index]) for index, own in self.values(quantity).items() if index in theirs]
        return [np.where(np.isclose(a, b, rtol=_ROUNDING, atol=0), 0, a - b) for a, b in pairs]

    def measured_difference(self, quantity: str) -> Estimate:
        return self.averaged([] if self.baseline is None else self.differences(self.baseline, quantity))

    def predicted_difference(self, quantity: str, theory: Callable[["Row", str], float] = predicted) -> float:
        return math.nan if self.baseline is None else theory(self, quantity) - theory(self.baseline, quantity)

    @property
    def difference_agrees(self) -> bool | None:
        """A sharper test than that of the errors themselves, whose 3% is more than most gains."""
        return agrees(self.measured_difference(TEST_ERROR), self.predicted_difference(TEST_ERROR))

    @property
    def cross_validated(self) -> float:
        return self.averaged([each.estimate for each in self.trials.values()]).mean

    @property
    def distance(self) -> float:
        return self.averaged([each.distance for each in self.trials.values()]).mean

    def setting(self, field: str) -> float:
        """The level or the ridge; where each trial chose its own, the median choice."""
        value = getattr(self.point, field)
        if value is not None:
            return value
        trials = list(self.trials.values())
        if field == "ridge" and self.point.level is None:
            level = self.setting("level")
            trials = [each for each in trials if each.level == level]  # the best ridge depends on the level
        return statistics.median_low(getattr(each, field) for each in trials) if trials else math.nan

    @property
    def shown_level(self) -> float:
        """NaN for a custom method without a strength."""
        return math.nan if self.point.parameter == "" else self.setting("level")

    @property
    def chosen_levels(self) -> dict[float, int]:
        """If each trial chose its own strength: how many chose each, from the weakest on."""
        levels = (each.level for each in self.trials.values() if self.point.level is None and each.level is not None)
        return dict(sorted(collections.Counter(levels).items()))

    @property
    def level_range(self) -> tuple[float, float]:
        """The lowest and the highest strength that any trial used."""
        levels = self.chosen_levels or [self.shown_level]
        return min(levels), max(levels)

    @property
    def mean_level(self) -> float:
        """Unlike the median, the mean over the trials is 0 only if all of them chose plain ridge."""
        counts = self.chosen_levels
        return rounded(statistics.fmean(counts, list(counts.values()))) if counts else self.setting("level")

    @property
    def is_plain(self) -> bool:
        """Whether every trial had strength 0, at which a method is plain ridge under another name."""
        return self.is_mostly_plain and len(self.chosen_levels) <= 1

    @property
    def is_mostly_plain(self) -> bool:
        """Whether the median strength is 0."""
        return self.setting("level") == 0 and self.point.plain_at_zero

    def is_same_model(self, other: "Row") -> bool:
        """Whether both fitted the very same model in every trial, so that no sample could tell them apart."""
        own, theirs = self.point, other.point
        is_same_method = (own.method, own.copies, own.formulation) == (theirs.method, theirs.copies, theirs.formulation)
        if problem_of(own) != problem_of(theirs) or not (is_same_method or (self.is_plain and other.is_plain)):
            return False
        return all(self._choice(index) == other._choice(index) for index in self.trials.keys() & other.trials.keys())

    def _choice(self, trial: int) -> tuple[float | None, ...]:
        """The level and the ridge in that trial."""
        chosen = self.trials[trial]
        return (self.point.level, self.point.ridge) if chosen.ridge is None else (chosen.level, chosen.ridge)

    @property
    def approximation(self) -> str:
        if not any(each.solver == APPROXIMATE for each in self.trials.values()):
            return ""
        return f"For {self.point.method}, copies=inf is an approximation: it takes a copy's output to be Gaussian."

    @property
    def note(self) -> str:
        """What qualifies the row, such as a choice at an end of its candidates, other than 0."""
        notes = [self.point.note, self.prediction.note]
        keys = {} if self.point.level is not None else {"level": self.point.level_name}
        if self.point.ridge is None and not self.run.config.training.tuning.extend_ridge:
            keys["ridge"] = "ridge"
        for field, key in keys.items():
            if field == "level" and self.point.parameter is not None:
                name = self.point.method
                key, candidates = (
                    f"the list of {key}",
                    Custom.parse(name, self.run.config.user_code.custom[name]).values,
                )
            else:
                key, candidates = f"tuning.{key}", getattr(self.run.config.training.tuning, key)
            chosen = self.setting(field)
            if chosen and candidates != "auto" and len(candidates) > 1 and chosen in (min(candidates), max(candidates)):
                notes.append(f"{chosen:g} is at an end of {key}, so a wider list may do better")
        return "; ".join(filter(None, notes))

    @property
    def score(self) -> float:
        """By the run's metric: measured, or else predicted."""
        quantity = self.run.metric.quantity
        return self.measured(quantity).mean if self.trials else self.predicted(quantity)

    @property
    def validated_cost(self) -> float:
        """By cross-validation, so that the test rows have no say. Lower is better."""
        cost = self.run.metric.cost(self.rounded(self.cross_validated))
        return math.inf if math.isnan(cost) else cost

    @property
    def cost(self) -> tuple[bool, float]:
        """The best row has the lowest. A measured row comes before one that is only predicted."""
        cost = self.run.metric.cost(self.rounded(self.score))
        return not self.trials, math.inf if math.isnan(cost) else cost


def best_row(rows: Iterable[Row]) -> Row:
    """The row whose score may be quoted as the best. On given samples, the test rows have no say in which it is."""
    return min(
        rows, key=lambda row: (row.validated_cost, row.point.method != "none") if row.run.data.own_size else row.cost
    )


def make_rows(results: Results) -> list[Row]:
    run = results.run
    parts = zip(run.points, results.measurements, required("predictions", run.predictions).points, strict=True)
    rows = [Row(run, point, trials, prediction) for point, trials, prediction in parts]
    _add_baselines(rows)
    return rows


def problem_of(point: Point) -> tuple[Any, ...]:
    """Points with the same problem differ only in how they regularise."""
    return point.values((*FACET_FIELDS, "samples_per_dim", "features_per_sample"))


def _add_baselines(rows: list[Row]) -> None:
    """Compare with plain ridge; in a run without it, with the first method, if that has one strength."""
    for group in group_by(rows, lambda row: (problem_of(row.point), row.point.as_asked().ridge)).values():
        by_method = group_by(group, lambda row: row.point.method)
        candidates = by_method.get("none") or by_method[group[0].point.method]
        for row in group:
            if row.point.method != candidates[0].point.method:
                own = row.point
                gaps = [(c.point.formulation != own.formulation, c.point.copies != own.copies) for c in candidates]
                if gaps.count(min(gaps)) == 1:
                    row.baseline = candidates[gaps.index(min(gaps))]
