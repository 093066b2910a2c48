"""A fit's test scores if it had had fewer training samples, or another number of copies.

The smaller training sets lie within each other and within the fit's own, and all are scored on its test part. So the
curve along the samples ends at the fit's own score.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.config.quantities import TEST_ERROR, quantity_of
from torch_noiseinj.diagnostics.population import Population
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.fit.averaging.held_out import HeldOut
from torch_noiseinj.fit.closed_form.path import has_closed_form
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.labelled import with_labels
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.calibration import constant_outputs
from torch_noiseinj.fit.solution import FitRequest, Solution
from torch_noiseinj.fit.solver import ClosedForm, Fit
from torch_noiseinj.losses import LOGISTIC, Loss, probabilities
from torch_noiseinj.metrics import SQUARED_ERROR, Metric, class_index
from torch_noiseinj.samples.partitions import Units
from torch_noiseinj.samples.sparse import take

_SOLVER = ClosedForm(tolerance=1e-5, pools=True)  # L-BFGS needs no more digits for a curve
_FEWEST_SAMPLES, _FEWEST_OF_A_CLASS = 8, 2  # on a curve; the second on average
_MOST_HALVINGS = 6
_COPIES, _COPIES_AT = (1, 2, 4, 8, 16), 200  # the curve along the copies, and the samples at which it is measured
# The theory draws from a population, which the training samples can stand for only if they are so many times as many.
_POPULATION_FACTOR = 8
_LEAST_PREDICTED, _MOST_PREDICTED_ROWS = 30, 8000  # samples: from which on it is accurate, and that it takes at most
_LEAST_SCORED = 200  # test samples. Only one trial has the theory, and on fewer its score would be mostly luck


def order_of_samples(classes: np.ndarray | None, units: Units, seed: int) -> np.ndarray:
    """Return the samples in an order whose every beginning is a fair smaller training set.

    A series in time starts with its latest samples. Otherwise the units come whole and in random order, in which the
    classes take turns by their shares. One sample of each class goes first, so that every fit knows all classes.
    """
    _, first_rows = np.unique(units.labels, return_index=True)
    rng, places = numpy_stream(seed, Stream.CURVES), -np.arange(units.size, dtype=float)
    if not units.timed:
        strata = np.zeros(units.size) if classes is None else classes[first_rows]
        for stratum in np.unique(strata):
            count = np.count_nonzero(strata == stratum)
            places[strata == stratum] = (rng.permutation(count) + rng.random()) / count
    order = np.argsort(places[units.labels], kind="stable")
    if classes is None:
        return order
    _, leading = np.unique(classes[order], return_index=True)
    return np.concatenate([order[leading], np.delete(order, leading)])


@dataclass(frozen=True)
class LearningCurves:
    """Repeats a ``fit`` of the ``design`` on parts of its training samples, with the strength that it chose."""

    design: Design
    y: Tensor
    units: Units | None
    fit: Fit
    loss: Loss
    metric: Metric
    test: HeldOut
    weights_for: Callable[[Tensor], Tensor | None]  # the class weights of some targets
    scales_ridge: bool  # whether the ridge was tuned, and so must change with the number of samples

    def _ridge_at(self, samples: int) -> float:
        """Return the ridge for so many samples. A tuned one keeps its penalty on the summed loss, as a prior would."""
        return self.fit.ridge * len(self.y) / samples if self.scales_ridge else self.fit.ridge

    def _targets(self, rows: Tensor | slice) -> Targets:
        return Targets(self.y[rows], self.weights_for(self.y[rows]), intercept=True)

    def _refit(self, rows: Tensor, copy_counts: list[float]) -> list[Solution]:
        """Fit on those ``rows``, with each number of copies.

        A calibration enlarges what the outputs add to a constant. So for a calibrated classifier, the constant of these
        rows is replaced by that of all, for which it was made.
        """
        targets, whole = self._targets(rows), self._targets(slice(None))
        requests = [FitRequest(self.design.width, count, self._ridge_at(len(rows))) for count in copy_counts]
        solutions = _SOLVER.solve(with_labels(self.design.subset(rows), targets), targets, requests, self.loss)
        if self.fit.calibration is None:
            return solutions
        of_rows, of_all = (constant_outputs(each.centre(each.y), self.loss) for each in (targets, whole))
        return [solution._replace(intercept=solution.intercept - of_rows + of_all) for solution in solutions]

    def _scores(self, outputs: Tensor) -> dict[str, float]:
        """Score the ``outputs`` on the test part. The keys end the names of the traces, and "" is the squared error.

        For logits that is the squared error of the probabilities, as targets of ±1.
        """
        calibration, y, weights = self.fit.calibration, self.test.y, self.y.new_ones(len(self.test.y))
        loss, outputs = (self.loss, outputs) if calibration is None else (LOGISTIC, calibration(outputs))
        estimates = 2 * probabilities(outputs)[:, -y.shape[1] :] - 1 if loss.classifies else outputs
        scores = {"": float(SQUARED_ERROR.function(estimates, y, weights))}
        if self.metric is not SQUARED_ERROR:
            scores[f"_{quantity_of(self.metric.name)}"] = float(
                self.metric.function(loss.comparable(outputs), y, weights)
            )
        return scores

    def _predicted_errors(self, sizes: list[int]) -> list[float]:
        """Return the theory's error at the first few ``sizes``. It is NaN where the samples are too few for it."""
        design, population = self.design.subset(slice(_MOST_PREDICTED_ROWS)), self.y[:_MOST_PREDICTED_ROWS]
        sizes = [size for size in sizes if size * _POPULATION_FACTOR <= len(population) + _POPULATION_FACTOR]
        if max(sizes, default=0) < _LEAST_PREDICTED or len(self.test.y) < _LEAST_SCORED:
            return []
        theory = Population(design, Targets(population, intercept=True), self.fit.spec.copies)
        features, y = design.clean(take(self.test.x, slice(_MOST_PREDICTED_ROWS))), self.test.y[:_MOST_PREDICTED_ROWS]
        errors, calibration = [], self.fit.calibration
        for size in sizes:
            if size < _LEAST_PREDICTED:
                errors.append(math.nan)
                continue
            outputs = theory.fits(design.width, size, self._ridge_at(size), calibration is not None).outputs(features)
            outputs = outputs if calibration is None else calibration(outputs)
            scores = self.metric.function(outputs, y, y.new_ones(len(y)))
            errors.append(float(torch.as_tensor(scores).mean()))
        return errors

    def traces(self, nominal_samples: int, predicts: bool) -> dict[str, Trace]:
        """Return the curves along the samples, which halve from ``nominal_samples`` on, and along the copies.

        Where a trial's groups make its number of samples differ from the nominal one, it takes the same shares of its
        own. With ``predicts``, the curve of the error along the samples has the theory's values too.
        """
        classes = class_index(self.y).cpu().numpy() if self.metric.task == "classification" else None
        units = self.units or Units(np.arange(len(self.y)))
        order = torch.from_numpy(order_of_samples(classes, units, self.design.seed)).to(self.y.device)
        fewest = max(_FEWEST_SAMPLES, _FEWEST_OF_A_CLASS * self.y.shape[1])
        shares = [2.0**-count for count in range(_MOST_HALVINGS, 0, -1) if nominal_samples >> count >= fewest]
        sizes = [max(round(share * len(order)), self.y.shape[1] + 1) for share in shares]
        solutions = [self._refit(order[:size], [self.fit.spec.copies])[0] for size in sizes] + [self.fit.solution]
        axes: dict[str, list[float]] = {"samples": [round(share * nominal_samples) for share in (*shares, 1)]}
        if has_closed_form(self.design, self.loss):
            most_copies = max(self.fit.spec.copies, 2) if self.design.features.is_costly else math.inf
            axes["copies"] = [count for count in _COPIES if count <= most_copies]
            solutions += self._refit(order[:_COPIES_AT], axes["copies"])
        all_outputs = self.fit.inputs_for(self.test.x).outputs(self.design, [each.weights for each in solutions])
        scores = [self._scores(outputs + each.intercept) for outputs, each in zip(all_outputs, solutions, strict=True)]
        traces = {}
        for axis, x in axes.items():
            on_axis, scores = scores[: len(x)], scores[len(x) :]
            for ending in on_axis[0]:
                if all(math.isfinite(score[ending]) for score in on_axis):
                    traces[axis + ending] = Trace(x=x, measured=[score[ending] for score in on_axis], predicted=[])
        name = "samples" if self.metric is SQUARED_ERROR else f"samples_{TEST_ERROR}"
        if predicts and name in traces:
            traces[name] = traces[name].model_copy(update={"predicted": self._predicted_errors(sizes)})
        return traces
