"""The result at each point of a run, and which of those results can be compared with each other."""

import collections
import functools
import math
import operator
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.estimates import (
    ROUNDING,
    Difference,
    Estimate,
    Sharing,
    estimate,
    paired_difference,
    rounded,
)
from torch_noiseinj.analysis.layout import Facet, Series, Term, make_facets, term
from torch_noiseinj.analysis.measurements import DISTANCE, TrialScores, all_quantities, estimated, trial_scores
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.config.key import Role
from torch_noiseinj.config.points import FACET_FIELDS, METHOD_KEYS, SWEPT_KEYS, Point
from torch_noiseinj.config.quantities import ERROR, TRAIN_ERROR
from torch_noiseinj.config.user_code import Custom
from torch_noiseinj.samples.partitions import VALIDATION_PART, VALIDATION_SHARE
from torch_noiseinj.store.records import APPROXIMATE, Measurement, Results, RunRecord

# Points that agree in the first of these, and so differ only in their methods and the second, compete with each other.
PROBLEM_FIELDS = (*FACET_FIELDS, *(name for name, key in SWEPT_KEYS.items() if key.role is Role.SIZE))
TREATMENT_FIELDS = tuple(name for name, key in SWEPT_KEYS.items() if key.role is Role.TREATMENT)
# How a point regularises, apart from its strength and its ridge, which may differ between its trials.
_METHOD_FIELDS = ("method", *(name for name in TREATMENT_FIELDS if name != "ridge"))
_SHARED_FIELDS = tuple(name for name in TREATMENT_FIELDS if name != "ridge" and name not in METHOD_KEYS)


class EdgeChoice(NamedTuple):
    """A tuned value that is the lowest or the highest of its candidates, so that a better one may lie beyond them."""

    value: float
    key: str  # that lists the candidates, such as ``tuning.ridge``; for a user's method, the name of its strength
    is_custom: bool = False  # whether the candidates are those of a user's method


@dataclass(eq=False)
class Row:
    """The result at one point of a run, over all its trials. It becomes one line of results.csv."""

    run: RunRecord
    position: int  # among the run's points
    trials: dict[int, Measurement]
    facet: Facet  # the chart that shows it
    series: Series  # its curve in that chart
    chart_order: int  # its place if the run's rows are listed by facet, by series, and along the axis
    baseline: "Row | None" = None  # the row that this one is compared with, which is usually plain ridge
    has_all_rows: bool = False  # whether its ``trials`` are the cross-validations on all rows, one for each seed

    def __post_init__(self) -> None:
        self.point = self.run.points[self.position]
        self.prediction = required("predictions", self.run.predictions).points[self.position]
        self.metric = self.run.metric
        self.measurements = all_quantities(self.trials, self.run)
        # Many reports ask for the same values, so each is computed once.
        self._scores: dict[str, TrialScores] = {}
        self._means: dict[str, Estimate] = {}
        self._differences: dict[tuple[Row, str], Difference] = {}

    @property
    def place(self) -> Term | None:
        """Where the point lies on its facet's x axis, or ``None`` if it has no place there."""
        return None if self.series.x is None else term(self.point, self.facet.axis)

    @property
    def has_score(self) -> bool:
        """Whether the point was measured, or is at least predicted."""
        return bool(self.trials or self.prediction.finite)

    def rounded(self, value: float) -> float:
        """Round a score to the digits that are reproducible on this run's data."""
        decimals = self.run.data.decimals
        return rounded(value if decimals is None else round(value, decimals))

    @functools.cached_property
    def sharing(self) -> Sharing:
        """How many samples the point's trials have in common, for the standard errors.

        The run's record describes a split with its whole training part. A point with ``train_samples`` keeps only the
        fraction ``kept_share`` of that part, so its trials share fewer training samples.
        """
        data = self.run.data
        if self.has_all_rows:
            return Sharing()
        if self.point.shots and data.overlap:  # then a trial tests on all the other rows
            share = min(self.point.samples / data.model_rows, data.training_share)
            return Sharing((1 - share) / share, test_share=1 - share, training_share=share)
        training_rows = data.training_rows or self.point.samples  # the record has 0 if it does not know
        kept_share = self.point.samples / training_rows
        return Sharing(
            test_train_ratio=data.overlap / kept_share,  # ``overlap`` is that ratio for the whole training part
            test_share=data.training_share * data.test_rows / training_rows,
            training_share=data.training_share * kept_share,
            has_same_test_rows=data.test_blocks > 0,  # only a fixed test part has such jackknife blocks
        )

    @property
    def validated_share(self) -> float:
        """The chance that a trial holds out a training sample that another has held out too.

        Cross-validation holds out every sample in turn. Trained features hold out one part, drawn anew in each trial
        unless it is the latest one.
        """
        return VALIDATION_SHARE if {trial.scheme for trial in self.trials.values()} == {VALIDATION_PART} else 1.0

    @functools.cached_property
    def on_all_rows(self) -> "Row | None":
        """The same point as it was cross-validated on all rows of the data, if it was. That has no test scores."""
        by_seed = self.run.all_rows[self.position] if self.run.all_rows else {}
        return replace(self, trials=by_seed, baseline=None, has_all_rows=True) if by_seed else None

    @functools.cached_property
    def has_tuning_costs(self) -> bool:
        """Whether its trials recorded the cost by which tuning chooses, as those before format 4 did not."""
        return all(trial.costs for trial in self.trials.values())

    def averaged(self, by_trial: Array) -> Estimate:
        """Average scores of shape (trials, 1 + blocks), with a standard error that allows for the run's splits."""
        return estimate(by_trial, self.sharing)

    def scores(self, quantity: str) -> TrialScores:
        """Return the quantity's value in each of the point's trials."""
        if quantity not in self._scores:
            self._scores[quantity] = trial_scores(self.measurements, quantity, self.run)
        return self._scores[quantity]

    def measured(self, quantity: str) -> Estimate:
        """Return the quantity's mean over the trials, and its standard error."""
        if quantity not in self._means:
            # The test samples have no effect on the training error.
            sharing = self.sharing._replace(test_share=0.0) if quantity == TRAIN_ERROR else self.sharing
            self._means[quantity] = estimate(self.scores(quantity).values, sharing)
        return self._means[quantity]

    def predicted(self, quantity: str) -> float:
        """Return the theory's prediction at the point's own size, or NaN. Measurements are checked against this."""
        return self.prediction.finite.get(quantity, math.nan)

    def limit(self, quantity: str) -> float:
        """Return the paper's prediction, which is for an infinite size, or NaN."""
        return self.prediction.scores.get(quantity, math.nan)

    def differences(self, other: "Row", quantity: str) -> Array:
        """Return this row's scores minus the other's, in each trial that both have. Rounding errors count as 0."""
        scores, other_scores = self.scores(quantity).paired_with(other.scores(quantity))
        differences = scores - other_scores
        return np.where(np.abs(differences) <= ROUNDING * np.abs(other_scores), 0, differences)

    def minus(self, other: "Row", quantity: str) -> Difference:
        """Return the mean of the paired differences from the other row, and its standard error.

        Both rows remember the result, so each pair is computed once, from whichever side asks first.
        """
        if (other, quantity) not in self._differences:
            found = paired_difference(self.differences(other, quantity), self.sharing)
            self._differences[other, quantity] = found
            other._differences[self, quantity] = found._replace(mean=0.0 - found.mean)  # unlike -x, never -0.0
        return self._differences[other, quantity]

    def measured_difference(self, quantity: str) -> Estimate:
        """Return the mean of the paired differences from the baseline row; NaN if there is no such row."""
        if self.baseline is None:
            return Estimate(math.nan, math.nan)
        mean, se, _ = self.minus(self.baseline, quantity)
        return Estimate(mean, se)

    def predicted_difference(self, quantity: str) -> float:
        """Return the prediction at the point's own size, minus that of the baseline row; NaN without one."""
        return math.nan if self.baseline is None else self.predicted(quantity) - self.baseline.predicted(quantity)

    def limit_difference(self, quantity: str) -> float:
        """Return the prediction for an infinite size, minus that of the baseline row; NaN without one."""
        return math.nan if self.baseline is None else self.limit(quantity) - self.baseline.limit(quantity)

    @property
    def cross_validated(self) -> float:
        """The cross-validated estimate of the run's metric, averaged over the trials."""
        return self.scores(estimated(self.metric.quantity)).mean

    @property
    def distance(self) -> float:
        """The Kolmogorov distance that the check of Gaussian equivalence found, averaged over the trials."""
        return self.scores(DISTANCE).mean

    @property
    def level(self) -> float:
        """The point's strength or, if each trial chose its own, the median choice."""
        if self.point.level is not None:
            return self.point.level
        return _median_choice(trial.level for trial in self.trials.values())

    @property
    def ridge(self) -> float:
        """The point's ridge or, if each trial chose its own, the median choice."""
        if self.point.ridge is not None:
            return self.point.ridge
        trials = list(self.trials.values())
        if self.point.level is None:  # the best ridge depends on the strength, so only the median strength counts
            level = self.level
            trials = [trial for trial in trials if trial.level == level]
        return _median_choice(trial.ridge for trial in trials)

    @property
    def tuned_fields(self) -> list[str]:
        """Which of ``level`` and ``ridge`` were set to ``tuned``."""
        return [name for name in ("level", "ridge") if getattr(self.point, f"{name}_tuned")]

    @property
    def shown_level(self) -> float:
        """The strength that the reports list. It is NaN for a user's method that has no strength."""
        return math.nan if self.point.parameter == "" else self.level

    @property
    def chosen_levels(self) -> dict[float, int]:
        """How many trials chose each strength, from the weakest on. It is empty unless each trial chose its own."""
        if self.point.level is not None:
            return {}
        counts = collections.Counter(trial.level for trial in self.trials.values() if trial.level is not None)
        return dict(sorted(counts.items()))

    @property
    def level_range(self) -> tuple[float, float]:
        """The lowest and the highest strength that any trial used."""
        levels = self.chosen_levels or [self.shown_level]
        return min(levels), max(levels)

    @property
    def mean_level(self) -> float:
        """The mean strength over the trials. Unlike the median, it is 0 only if all of them chose plain ridge."""
        counts = self.chosen_levels
        return rounded(statistics.fmean(counts, list(counts.values()))) if counts else self.level

    @property
    def is_plain(self) -> bool:
        """Whether every trial had strength 0, at which a method is plain ridge under another name."""
        return self.is_mostly_plain and len(self.chosen_levels) <= 1

    @property
    def is_mostly_plain(self) -> bool:
        """Whether the method is plain ridge at its median strength."""
        return self.level == 0 and self.point.plain_at_zero

    def is_same_model(self, other: "Row") -> bool:
        """Return whether both rows fitted the very same model in every trial that they share.

        Two different methods can do so too, if both have strength 0.
        """
        if problem_of(self.point) != problem_of(other.point):
            return False
        is_same_method = self.point.values(_METHOD_FIELDS) == other.point.values(_METHOD_FIELDS)
        if not (is_same_method or (self.is_plain and other.is_plain)):
            return False
        shared_trials = self.trials.keys() & other.trials.keys()
        return all(self._level_and_ridge(trial) == other._level_and_ridge(trial) for trial in shared_trials)

    def _level_and_ridge(self, trial: int) -> tuple[float | None, float | None]:
        """Return the strength and the ridge that one trial used, whether it chose them or the point fixes them."""
        chosen = self.trials[trial]
        was_cross_validated = chosen.ridge is not None
        return (chosen.level, chosen.ridge) if was_cross_validated else (self.point.level, self.point.ridge)

    @property
    def counts_wrong_classes(self) -> bool:
        """Whether the run's metric is a share of wrong classes."""
        return self.run.data.task == "classification" and self.metric.name in (ERROR, "balanced_error")

    @property
    def is_approximate(self) -> bool:
        """Whether any trial only approximated infinitely many copies."""
        return any(trial.solver == APPROXIMATE for trial in self.trials.values())

    @property
    def edge_choices(self) -> list[EdgeChoice]:
        """The tuned strength and the tuned ridge, if they are the lowest or the highest of their candidates.

        A point's ``level`` or ``ridge`` is ``None`` if each trial chose its own from a list of candidates.
        """
        point, training = self.point, self.run.config.training
        candidates: dict[EdgeChoice, Any] = {}  # each tuned value, with the list from which it was chosen
        is_custom_method = point.parameter is not None
        if point.level is None and is_custom_method:
            custom = Custom.parse(point.method, self.run.config.user_code.custom[point.method])
            candidates[EdgeChoice(self.level, point.level_name, is_custom=True)] = custom.values
        elif point.level is None and self.level != AUGMENTATIONS[point.method].strongest_level:
            # The strengths that were tried differ from the listed ones under ``tuning.relative_std``.
            tried = {candidate.level for trial in self.trials.values() for candidate in trial.candidates}
            strengths = tried or getattr(training.tuning, point.level_name)
            candidates[EdgeChoice(self.level, f"tuning.{point.level_name}")] = strengths
        if point.train_features:  # their ridge is the weight decay
            candidates[EdgeChoice(self.ridge, "trainer.weight_decay")] = training.trainer.weight_decay
        elif point.ridge is None and not training.tuning.extend_ridge:  # an extended search goes beyond the list
            candidates[EdgeChoice(self.ridge, "tuning.ridge")] = training.tuning.ridge
        return [choice for choice, values in candidates.items() if _is_at_an_end(choice.value, values)]

    @property
    def score(self) -> float:
        """The test score by the run's metric: the measured mean or, without any trial, the prediction."""
        quantity = self.metric.quantity
        return self.measured(quantity).mean if self.trials else self.predicted(quantity)

    @property
    def validated_cost(self) -> float:
        """A key that sorts rows from best to worst by cross-validation, in which the test rows play no part."""
        cost = self.metric.cost(self.rounded(self.cross_validated))
        return math.inf if math.isnan(cost) else cost

    @property
    def cost(self) -> tuple[bool, float]:
        """A key that sorts rows from best to worst by their test score. Rows that are only predicted come last."""
        cost = self.metric.cost(self.rounded(self.score))
        return not self.trials, math.inf if math.isnan(cost) else cost


def _median_choice(choices: Iterable[float | None]) -> float:
    """Return the lower median, which is a value that some trial really chose; NaN if none chose any."""
    values = [value for value in choices if value is not None]
    return statistics.median_low(values) if values else math.nan


def _is_at_an_end(chosen: float, candidates: Any) -> bool:
    """Return whether a tuned value is the lowest or highest of several listed candidates. Nothing lies below 0."""
    if chosen == 0 or candidates == "auto" or len(candidates) < 2:
        return False
    return chosen in (min(candidates), max(candidates))


def problem_of(point: Point) -> tuple[Any, ...]:
    """Return a key that is equal for points that differ only in how they regularise, and so compete with each other."""
    return point.values(PROBLEM_FIELDS)


def _asked_ridge(point: Point) -> float | None:
    """Return the ridge that the user gave, or ``None`` if it is tuned."""
    return None if point.ridge_tuned else point.ridge


def _settings_beside_strength(point: Point) -> tuple[Any, ...]:
    """Return those of a point's ways to regularise that other methods have too: its ridge, formulation and copies."""
    return _asked_ridge(point), *point.values(_SHARED_FIELDS)


def by_problem(rows: Iterable[Row]) -> list[list[Row]]:
    """Group the rows that compete with each other."""
    return list(group_by(rows, lambda row: problem_of(row.point)).values())


def by_method(rows: Iterable[Row]) -> dict[str, list[Row]]:
    return group_by(rows, lambda row: row.point.method)


def by_treatment(rows: Iterable[Row]) -> list[list[Row]]:
    """Group the rows of one method on one problem so that those in a group differ only in their strengths."""
    return list(group_by(rows, lambda row: _settings_beside_strength(row.point)).values())


def by_validation(rows: Iterable[Row]) -> list[list[Row]]:
    """Group the rows whose estimates on the training rows can be paired: with frozen features, then with trained.

    Frozen features are cross-validated, whereas trained ones hold out a single validation part.
    """
    groups = group_by(rows, lambda row: row.point.train_features)
    return [groups[is_trained] for is_trained in sorted(groups)]


def in_chart_order(rows: Iterable[Row]) -> list[Row]:
    """Return the rows in the order in which the reports show them: by facet, by series, and along the axis."""
    return sorted(rows, key=lambda row: row.chart_order)


def by_facet(rows: Iterable[Row]) -> list[list[Row]]:
    """Group the rows that share a chart, in the order in which the reports show them."""
    return list(group_by(in_chart_order(rows), lambda row: id(row.facet)).values())


def by_series(rows: Iterable[Row]) -> list[list[Row]]:
    """Group the rows that share a curve, in the order in which the reports show them."""
    return list(group_by(in_chart_order(rows), lambda row: id(row.series)).values())


def fixed_ridge(rows: Iterable[Row], *, ignore_weight_decay: bool = False) -> float | None:
    """Return the one ridge that all the rows were asked to have; ``None`` if they differ in it, or tune it."""
    ridges = {_asked_ridge(row.point) for row in rows if not (ignore_weight_decay and row.point.train_features)}
    return ridges.pop() if len(ridges) == 1 else None


def best_row(rows: Iterable[Row]) -> Row:
    """Return the best row: by cross-validation on real data, and by the test score on generated data.

    On real data, picking by the test score would make that score look too good. There, plain ridge wins a tie.
    """

    def sort_key(row: Row) -> tuple[float, float]:
        is_augmented = row.point.method != "none"  # False sorts first
        return (row.validated_cost, is_augmented) if row.run.data.is_real else row.cost

    return min(rows, key=sort_key)


def best_setting(rows: list[Row]) -> Row:
    """Return the best of a method's rows: by the prediction if all have one, since the test part then has no say."""
    costs = {row: row.metric.cost(row.predicted(row.metric.quantity)) for row in rows}
    return best_row(rows) if any(map(math.isnan, costs.values())) else min(rows, key=lambda row: costs[row])


def best_of_each_method(rows: list[Row]) -> list[Row]:
    """Return the best row of each method in each condition, and for each setting of the data, such as label noise.

    Frozen and trained features each get their own.
    """
    fields = "method", "train_features", "condition"
    groups = group_by(rows, lambda row: (*row.point.values(fields), *row.point.data_settings.values()))
    return [best_row(group) for group in groups.values()]


def make_rows(results: Results) -> list[Row]:
    """Return one row for each of the run's points, in their order, each linked to its baseline row."""
    rows: list[Row] = []
    for facet in make_facets(results.run):
        for series in facet.series:
            for position in series.points:
                trials = results.measurements[position]
                rows.append(Row(results.run, position, trials, facet, series, chart_order=len(rows)))
    rows.sort(key=lambda row: row.position)
    _link_baselines(rows)
    return rows


def _link_baselines(rows: list[Row]) -> None:
    """Set each row's ``baseline``, the row that it is compared with: plain ridge on the same problem and ridge.

    If plain ridge was not run, the first method takes its place. A row gets no baseline if several match equally well.
    """
    for group in group_by(rows, lambda row: (problem_of(row.point), _asked_ridge(row.point))).values():
        methods = by_method(group)
        baseline_method = "none" if "none" in methods else group[0].point.method
        others = [row for row in group if row.point.method != baseline_method]
        for row, closest in closest_rows(others, methods[baseline_method]).items():
            row.baseline = closest[0] if len(closest) == 1 else None


def closest_rows(rows: Iterable[Row], candidates: Iterable[Row]) -> dict[Row, list[Row]]:
    """Return for each row the candidates that best match its ridge, then its formulation, and then its copies."""
    settings_of = {candidate: _settings_beside_strength(candidate.point) for candidate in candidates}
    by_ridge = group_by(settings_of.keys(), lambda candidate: _asked_ridge(candidate.point))
    closest = {}
    for row in rows:
        settings = _settings_beside_strength(row.point)
        # For speed, only the candidates with the row's ridge are examined, if there are any.
        examined = by_ridge.get(_asked_ridge(row.point), settings_of.keys())
        # Each candidate gets a list that says for each setting whether it differs from the row's. Lists compare from
        # their first entries on, so an earlier mismatch outweighs all later ones.
        mismatches = {candidate: list(map(operator.ne, settings, settings_of[candidate])) for candidate in examined}
        least = min(mismatches.values())
        closest[row] = [candidate for candidate in examined if mismatches[candidate] == least]
    return closest
