"""One trial: split → features of copies → select → fit → score. Its points share the split and the features."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.config.points import DATA_KEYS, MODEL_KEYS, Condition, Point
from torch_noiseinj.config.quantities import (
    BIAS,
    CONSTANT,
    LAST_STEP,
    PREDICTED,
    TRAIN_ERROR,
    VARIANCE,
    on_clean,
    quantity_of,
)
from torch_noiseinj.config.run import Diagnostics
from torch_noiseinj.data import Size, Source, Split
from torch_noiseinj.diagnostics.baselines import BASELINES, BaselineData, as_matrix, baselines_for, logits_of
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.features import Fixed
from torch_noiseinj.fit.averaging.held_out import HeldOut
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import is_approximate
from torch_noiseinj.fit.solver import Fit
from torch_noiseinj.losses import LOGISTIC, LOSSES, SQUARED
from torch_noiseinj.run import traces
from torch_noiseinj.run.procedure import Procedure, feature_map_of
from torch_noiseinj.run.scorer import Scorer, defined
from torch_noiseinj.samples.sparse import checked_rows, take
from torch_noiseinj.samples.streamed import Rows
from torch_noiseinj.store.records import APPROXIMATE, Candidate, Measurement


def _on_device(split: Split, device: torch.device) -> Split:
    """Check a split's shapes and values, and move it to the device, with float64 targets as (samples, outputs)."""
    x, x_test = checked_rows("x", split.x, device), checked_rows("x_test", split.x_test, device)
    y, y_test = as_tensor("y", split.y, device), as_tensor("y_test", split.y_test, device)
    if not (x.ndim == 2 and x.shape[1:] == x_test.shape[1:] and len(x) == len(y) and len(x_test) == len(y_test)):
        shapes = ", ".join(str(tuple(part.shape)) for part in (x, y, x_test, y_test))
        raise ValueError(
            f"a split needs inputs as (samples, inputs) and a target for each, but has the shapes {shapes}"
        )
    direction = None if split.direction is None else split.direction.to(device)
    y, y_test = y.reshape(len(x), -1), y_test.reshape(len(x_test), -1)
    return split._replace(x=x, y=y, x_test=x_test, y_test=y_test, direction=direction)


def _test_outputs(design: Design, x_test: Rows, fits: dict[Point, Fit]) -> dict[Point, Tensor]:
    """Return the outputs of each point's solution for the test inputs.

    Points that predict from the same inputs through the same features share one pass over them.
    """
    if any(fit.solution.descent for fit in fits.values()):
        design = design.in_float64()  # SGD's curves are in float64, and their last value must equal the final score

    def pass_of(point: Point) -> Hashable:
        """Return a key that is equal for the points that can share a pass."""
        fit = fits[point]
        averaging = (fit.augmentation, point.test_copies) if point.averages_predictions else None
        return averaging, id(fit.features)

    outputs = {}
    for group in group_by(fits, pass_of).values():
        first, solutions = fits[group[0]], [fits[point].solution for point in group]
        readouts = [solution.weights for solution in solutions]
        without_intercepts = first.inputs_for(x_test).outputs(first.design_from(design), readouts)
        for point, solution, values in zip(group, solutions, without_intercepts, strict=True):
            outputs[point] = values + solution.intercept
    return outputs


def _as_scored(outputs: dict[Point, Tensor], fits: dict[Point, Fit]) -> dict[Point, Tensor]:
    """Return the points' ``outputs`` in the form that the metrics take. A tuned classifier's are calibrated."""
    scored = {}
    for point, values in outputs.items():
        calibration = fits[point].calibration
        scored[point] = (
            LOGISTIC.comparable(calibration(values)) if calibration else LOSSES[point.loss].comparable(values)
        )
    return scored


def _bias_and_variance(outputs: Tensor, other_outputs: Tensor, label_means: Tensor) -> dict[str, float]:
    """Estimate the squared bias and the variance of a method from two fits on independent training samples.

    The fits' errors against the noiseless ``label_means`` share only the bias, so their product estimates its square
    without any bias of its own. Half the squared difference of the outputs does the same for the variance.

        bias² = mean((outputs - label_means) · (other_outputs - label_means))

        variance = mean((outputs - other_outputs)²) / 2
    """
    bias = ((outputs - label_means) * (other_outputs - label_means)).mean()
    return defined({BIAS: float(bias), VARIANCE: float((outputs - other_outputs).square().mean() / 2)})


@dataclass(frozen=True)
class Trials:
    """Measures any of a run's points in any of its trials. A result does not depend on which others are asked for."""

    source: Source
    procedure: Procedure
    sizes: dict[int, Size]  # the largest for each input_dim; smaller ones take its leading samples
    with_curves: frozenset[Point]  # the points that get learning curves
    curve_trials: int | None  # how many of the first trials have those curves; None for all
    predicts_curves: bool  # whether this trial adds the theory to them, which costs three times as much
    equivalence: bool  # whether to check that each model's outputs are Gaussian
    bias_variance: bool  # whether to fit each point a second time, to measure its bias and variance
    with_baselines: dict[Condition, Point]  # the test conditions that get baselines, each with a point that has it
    rivals_of_trained: frozenset[Point]  # the points with frozen features, if some on given data train theirs
    probes: bool  # whether the run has class noise, and so is a probe of its features

    @classmethod
    def of(cls, source: Source, procedure: Procedure, diagnostics: Diagnostics, points: list[Point]) -> Self:
        """Set up the trials of a run's points, and decide which of them get learning curves and baselines."""
        sizes = sorted(Size(point.input_dim, point.samples, point.samples_per_dim) for point in points)
        # In both of these dicts, the last entry for a key is the one that stays.
        largest = {size.inputs: size for size in sizes}
        one_of_condition = {point.condition: point for point in points}
        has_baselines = diagnostics.baselines and "baselines" in source.keys
        has_rivals = source.saves_model and not all(procedure.solver_of(point).cross_validates for point in points)
        return cls(
            source,
            procedure,
            sizes=largest,
            with_curves=frozenset(point for point in points if traces.has_learning_curves(point, source, diagnostics)),
            curve_trials=diagnostics.curve_trials,
            predicts_curves=True,
            equivalence=diagnostics.equivalence,
            bias_variance=diagnostics.bias_variance,
            with_baselines=one_of_condition if has_baselines else {},
            rivals_of_trained=frozenset(filter(procedure.cross_validates, points) if has_rivals else ()),
            probes=any(map(procedure.needs_labels, {point.method: point for point in points}.values())),
        )

    def _has_bias_and_variance(self, point: Point) -> bool:
        return self.bias_variance and point.loss == SQUARED.name

    def for_trial(self, number: int) -> Self:
        """Return these settings for the trial of that number: only the first ones may measure learning curves."""
        has_curves = self.curve_trials is None or number < self.curve_trials
        with_curves = self.with_curves if has_curves else frozenset()
        return replace(self, with_curves=with_curves, predicts_curves=number == 0)

    def is_done(self, point: Point, measurement: Measurement | None) -> bool:
        """Whether a stored measurement has all that is now wanted of the point: its scores, and any learning curve."""
        if measurement is None or quantity_of(self.procedure.metric.name) not in measurement.scores:
            return False
        if self._has_bias_and_variance(point) and VARIANCE not in measurement.scores:
            return False
        if point in self.rivals_of_trained and measurement.costs and not measurement.validation_part_costs:
            return False
        has_learning_curves = "samples" in measurement.traces  # the curve over the number of training samples
        return has_learning_curves or point not in self.with_curves

    def measure(self, points: list[Point], seed: int) -> dict[Point, Measurement]:
        """Draw the split of the trial with that seed, and tune, fit and score each of the points on it."""
        measurements: dict[Point, Measurement] = {}
        by_data = group_by(points, lambda point: point.values(("input_dim", "train_samples", *DATA_KEYS)))
        for with_same_data in by_data.values():
            split = self._split_for(with_same_data[0], seed, self.procedure.device)
            for group in group_by(with_same_data, feature_map_of).values():
                measurements |= self._measure_with_one_feature_map(group, split, seed)
        return measurements

    def on_all_rows(self, points: list[Point], seed: int) -> dict[Point, Measurement]:
        """Tune and cross-validate the points on all samples that the saved model trains on. Nothing is left to test."""
        x, y, _, _, units = self.source.all_rows(seed)
        measurements = {}
        for group in group_by(points, lambda point: (feature_map_of(point), point.values(MODEL_KEYS))).values():
            design = self.procedure.design(max(group, key=lambda point: point.num_features), x, seed)
            for point, fit in zip(group, self.procedure.train(design, y, group, units), strict=True):
                fields = self._selection_fields(point, fit)
                measurements[point] = Measurement(scores={}, solver=self._solver_name(point, fit), **fields)
        return measurements

    def _split_for(self, point: Point, seed: int, device: torch.device) -> Split:
        """Draw the split of the trial with that seed, with the point's label noise and other settings of the data."""
        return _on_device(self.source.at(point.data_settings).split(seed, self.sizes[point.input_dim]), device)

    def baselines(self, number: int, seed: int) -> Callable[[], dict[str, dict[str, float]]]:
        """Prepare the baselines of the trial with that number and seed, and return a function that scores them.

        The scores are keyed by ``Condition.key``. Conditions with the same training part share their fits. The function
        needs neither a GPU nor any code of the user's, so it may run in another thread.
        """
        groups = group_by(self.with_baselines.values(), lambda point: (point.label_noise, point.train_samples))
        fits = [self._baselines_on_one_split(points, number, seed) for points in groups.values()]
        return lambda: {key: scores for fit in fits for key, scores in fit().items()}

    def _baselines_on_one_split(
        self, points: list[Point], number: int, seed: int
    ) -> Callable[[], dict[str, dict[str, float]]]:
        """Prepare the baselines for ``points`` that share a training part, and have one condition each.

        Return a function that fits each baseline once, and scores it under every condition. For that, the test inputs
        of all conditions are stacked. Texts and IDs get only the constant prediction, unless the run is a probe.
        """
        split = self._split_for(points[0], seed, CPU)
        y, weights = split.y.numpy(), self.procedure.weights(split.y)
        sample_weights = np.ones(len(y)) if weights is None else weights.numpy()
        # These designs serve only to corrupt the test inputs, so one training sample is enough for them.
        designs = {point.condition: self.procedure.design(point, take(split.x, slice(1)), seed) for point in points}
        tests = [self._test_part(design, split, condition).x.to(CPU) for condition, design in designs.items()]
        design, x = next(iter(designs.values())), split.x
        is_probe = self.probes and isinstance(design.features, Fixed)
        if is_probe:  # then the baselines get the same features
            features = [design.in_float64().clean(rows.to(design.x.device)).to(CPU) for rows in (x, *tests)]
            x, tests = features[0], [*features[1:]]
        is_wide = self.source.is_wide and not is_probe
        x, x_test = as_matrix([x], is_wide), as_matrix(tests, is_wide)
        problem = BaselineData(x, y, sample_weights, x_test, self.source.task, seed, split.units)
        has_numbers = all(design.form is None or design.form.is_continuous for design in designs.values())

        def fit() -> dict[str, dict[str, float]]:
            scores, scorer = {}, Scorer(split, self.source.task)
            names = baselines_for(problem, is_probe, number) if has_numbers or is_probe else [CONSTANT]
            for name in names:
                stacked = torch.from_numpy(BASELINES[name](problem)).double()
                outputs = stacked.unflatten(0, (len(designs), -1))  # (conditions, test samples, outputs)
                for condition, found in zip(designs, scorer.scores(outputs, logits_of(name, outputs)), strict=True):
                    scores[condition.key(name)] = found
            return scores

        return fit

    def _test_part(self, design: Design, split: Split, condition: Condition) -> HeldOut:
        """Return the split's test samples, with their inputs corrupted as the condition says."""
        x = split.x_test.to(design.x.device)
        return HeldOut(self.procedure.corrupted(design, x, condition, Stream.TEST), split.y_test)

    def _training_rows(self, point: Point) -> slice:
        """Return which rows of the training part a point trains on: as many of the first ones as it has samples.

        The largest size takes all rows, whose number varies with the groups that a trial draws. So does a point
        with ``train_samples``, which has a training part of its own.
        """
        takes_all = point.train_samples is not None or point.samples == self.sizes[point.input_dim].samples
        return slice(None if takes_all else point.samples)

    def _train(self, points: list[Point], design: Design, split: Split) -> dict[Point, Fit]:
        """Tune and fit the points. Those with the same samples and the same model are trained together."""
        fits: dict[Point, Fit] = {}
        groups = group_by(points, lambda point: (point.samples, point.formulation, *point.values(MODEL_KEYS)))
        for group in groups.values():
            rows = self._training_rows(group[0])
            units = None if split.units is None else split.units.select(rows)
            trained = self.procedure.train(design.subset(rows), split.y[rows], group, units)
            fits.update(zip(group, trained, strict=True))
        return fits

    def _costs_on_validation_part(self, points: list[Point], design: Design, split: Split) -> dict[Point, list[float]]:
        """Tune the frozen points on the samples that trained ones are validated on, so that the two can be paired."""
        on_one_part = replace(self, procedure=replace(self.procedure, has_one_validation_part=True))
        fits = on_one_part._train([point for point in points if point in self.rivals_of_trained], design, split)
        return {point: fit.selection.nested.costs.tolist() for point, fit in fits.items() if fit.selection}

    def _measure_with_one_feature_map(self, points: list[Point], split: Split, seed: int) -> dict[Point, Measurement]:
        """Tune, fit and score points that share a feature map. It is drawn once, for the widest of them."""
        design = self.procedure.design(max(points, key=lambda point: point.num_features), split.x, seed)
        fits = self._train(points, design, split)
        rival_costs = self._costs_on_validation_part(points, design, split)
        scorer = Scorer(split, self.source.task)
        tracer = traces.Tracer(design, split, self.procedure, self.with_curves, self.predicts_curves, self.equivalence)
        clean_outputs = _test_outputs(design, split.x_test, fits)
        clean_scores = scorer.of_points(_as_scored(clean_outputs, fits))

        measurements = {}
        for condition, group in group_by(fits, lambda point: point.condition).items():
            test = self._test_part(design, split, condition)
            outputs, scores = clean_outputs, clean_scores
            if condition.is_corrupted:
                outputs = _test_outputs(design, test.x, {point: fits[point] for point in group})
                scores = scorer.of_points(_as_scored(outputs, fits))
                for point in group:
                    scores[point] |= {on_clean(quantity): score for quantity, score in clean_scores[point].items()}
            to_refit = {point: outputs[point] for point in group if self._has_bias_and_variance(point)}
            bias_variance = self._biases_and_variances(to_refit, design, test) if to_refit else {}
            for point in group:
                all_scores = self._checked_scores(point, fits[point], scores[point] | bias_variance.get(point, {}))
                measurements[point] = Measurement(
                    scores=all_scores,
                    solver=self._solver_name(point, fits[point]),
                    validation_part_costs=rival_costs.get(point, []),
                    **self._selection_fields(point, fits[point]),
                    **tracer.fields(point, fits[point], self._training_rows(point), test),
                )
        return {point: measurements[point] for point in fits}

    def _biases_and_variances(
        self, outputs: dict[Point, Tensor], design: Design, test: HeldOut
    ) -> dict[Point, dict[str, float]]:
        """Measure the bias and the variance of the points that gave these ``outputs`` on the ``test`` samples.

        Each point is fitted again on a second split, with the same features and teacher, but with other training
        samples and other copies. That split has the same test inputs, and its ``y_test`` holds their labels without
        noise.
        """
        first = next(iter(outputs))
        source = self.source.at(first.data_settings)
        second = _on_device(source.second_split(design.seed, self.sizes[first.input_dim]), self.procedure.device)
        other_design = replace(design, x=second.x, seed=derive_seed(design.seed, Stream.TRIAL))
        other_outputs = _test_outputs(other_design, test.x, self._train(list(outputs), other_design, second))
        return {point: _bias_and_variance(outputs[point], other_outputs[point], second.y_test) for point in outputs}

    def _checked_scores(self, point: Point, fit: Fit, test_scores: dict[str, float]) -> dict[str, float]:
        """Return the ``test_scores`` together with those of the training.

        Raise if the training error, the test error or the run's metric is missing because it was not finite.
        """
        scores = defined({TRAIN_ERROR: fit.solution.train_error}) | test_scores
        if fit.history is not None:
            scores[LAST_STEP] = fit.history.last_step
        if lacking := {*PREDICTED, quantity_of(self.procedure.metric.name)} - scores.keys():
            raise NumericalError(
                f"{min(lacking)} is undefined or overflows for method {point.method} on this data. Look for huge "
                "values in the data, or choose another metric"
            )
        return scores

    def _solver_name(self, point: Point, fit: Fit) -> str:
        """Return the solver's name as a measurement records it, which says so if the objective was approximated."""
        is_limit = point.copies == math.inf and not self.procedure.solver_of(point).draws_copies
        if is_limit and is_approximate(
            LOSSES[point.loss], check_augmentation(fit.augmentation), len(fit.solution.intercept)
        ):
            return APPROXIMATE
        return fit.solution.solver

    def _selection_fields(self, point: Point, fit: Fit) -> dict[str, Any]:
        """Return the fields of a measurement that tell what cross-validation chose and estimated, if there was one.

        An estimate is a nested score: each block of training samples is scored by the candidate that is best on the
        other blocks. It comes with its values without each block. ``nested_by_row`` has one for each strength, by its
        position among the ``levels``.
        """
        if (chosen := fit.selection) is None:
            return {}
        levels = self.procedure.levels(point)
        tried = [
            Candidate(level=levels[position], estimate=scores[0], estimate_blocks=scores[1:].tolist())
            for position, (scores, _) in chosen.nested_by_row.items()
            if np.isfinite(scores).all()
        ]
        scores, costs = chosen.nested
        if not np.isfinite([scores, costs]).all():
            raise NumericalError(
                f"metric={self.procedure.metric.name} is undefined or overflows in the cross-validation of "
                f"{point.method}. Choose another metric"
            )
        return {
            "level": self.procedure.level_of(point, fit),
            "ridge": fit.ridge,
            "estimate": scores[0],
            "estimate_blocks": scores[1:].tolist(),
            "costs": costs.tolist(),
            "constant_costs": chosen.constant_costs.tolist() if np.isfinite(chosen.constant_costs).all() else [],
            "candidates": tried if len(levels) > 1 else [],
            "scheme": chosen.scheme,
        }
