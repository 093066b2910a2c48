"""Choosing a strength, a weight decay and a step to stop at on a validation part, and then training on all samples.

A *spec* asks for one trained model, and lists the augmentations and the weight decays (``ridges``) to choose from. A
*candidate* is one pair of those. An *option* is a candidate together with a checkpoint at which to stop its training.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.modules import seeded
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj._util.trees import flatten
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.training import TrainerOptions, Training, WhatIsTuned
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.errors import NumericalError, NumericalWarning
from torch_noiseinj.features import Frozen
from torch_noiseinj.features.trainable import check_can_train
from torch_noiseinj.fit.averaging.held_out import HeldOutInputs
from torch_noiseinj.fit.end_to_end.descent import Budget, Descent, TrainedModel
from torch_noiseinj.fit.end_to_end.learners import Candidate
from torch_noiseinj.fit.end_to_end.perturbations import why_gradients_stop
from torch_noiseinj.fit.memory import end_to_end_bytes
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.folds import Folds
from torch_noiseinj.fit.selection.judge import HeldOutJudge
from torch_noiseinj.fit.selection.ridge_search import Scored, best_of
from torch_noiseinj.fit.selection.search import Selection
from torch_noiseinj.fit.solution import Solution, TrainingHistory
from torch_noiseinj.fit.solver import Candidates, Fit, Solver, Workload
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.samples.partitions import IN_TIME_ORDER, VALIDATION_PART, Units

_LEAST_STEPS, _LEAST_EPOCHS = 500, 30  # of training, unless the steps are given
_CHECKPOINTS = 12  # at which training may stop
_COPIES_FOR_TRAINING_ERROR = 4


def checkpoints(steps: int) -> list[int]:
    """Return the steps at which training may stop. They lie closer together early on, where more changes."""
    return sorted({math.ceil(steps * number**2 / _CHECKPOINTS**2) for number in range(1, _CHECKPOINTS + 1)})


@dataclass
class _Record:
    """What became of one candidate, at each checkpoint."""

    # The scores on the validation samples, for each way in which a spec with this candidate shows those to it.
    scores: dict[HeldOutInputs, list[Scored]] = field(default_factory=dict)
    train_errors: list[float] = field(default_factory=list)
    has_diverged: bool = False


class _Option(NamedTuple):
    """A candidate with a checkpoint to stop at."""

    augmentation_index: int  # the position of its augmentation among the spec's
    candidate: Candidate
    checkpoint: int
    scored: Scored


def _candidates(spec: Candidates) -> Iterator[tuple[int, Candidate]]:
    """Yield each of a spec's candidates, as (the position of its augmentation, the candidate)."""
    for augmentation_index, augmentation in enumerate(spec.augmentations):
        for weight_decay in spec.ridges:
            yield augmentation_index, Candidate(check_augmentation(augmentation), weight_decay)


def _best_at(weight_decay: float, scores: list[Scored]) -> Scored | None:
    """Return the best of those ``scores`` that have this weight decay, if there are any."""
    at_checkpoints = [scored for scored in scores if scored.ridge == weight_decay]
    return at_checkpoints[best_of(at_checkpoints)] if at_checkpoints else None


def _describe(candidate: Candidate) -> str:
    return f"{candidate.augmentation or 'plain training'} with weight decay {candidate.weight_decay:g}"


class _Search:
    """Trains the candidates of specs that have the same width, and makes each spec's final fit."""

    def __init__(self, design: Design, targets: Targets, specs: Sequence[Candidates], loss: Loss, budget: Budget):
        """Split off the validation samples, and start an empty record for each distinct candidate of the ``specs``.

        A record has a list of scores for each form of the validation inputs that a spec asks for, such as noisy ones.
        """
        self.design, self.targets, self.loss, self.budget = design, targets, loss, budget
        self.checkpoints = checkpoints(budget.steps)
        validation = required("validation", specs[0].validation)
        units = validation.units or Units(np.arange(len(design.x)))
        folds = Folds.with_one_validation_part(units, design.seed)
        training_samples, held_out = folds.parts
        self.training_samples = torch.from_numpy(training_samples).to(design.x.device)
        self.judge = HeldOutJudge(targets, held_out, folds.training_means(targets), validation, loss, design.seed)
        self.scheme = VALIDATION_PART + IN_TIME_ORDER if units.timed else VALIDATION_PART
        self.records: dict[Candidate, _Record] = {}
        self._final_models: dict[tuple[Candidate, int], TrainedModel | None] = {}
        for spec in specs:
            for _, candidate in _candidates(spec):
                record = self.records.setdefault(candidate, _Record())
                record.scores[spec.inputs.under(candidate.augmentation)] = []

    def _scores_of(self, candidate: Candidate, spec: Candidates) -> list[Scored]:
        """Return a candidate's score at each checkpoint, on the validation samples as the spec shows them."""
        return self.records[candidate].scores[spec.inputs.under(candidate.augmentation)]

    def _seeded(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a user's network draws the same numbers, as for its own dropout, in every run."""
        if isinstance(self.design.features, Frozen):
            return seeded(self.design.x.device, derive_seed(self.design.seed, Stream.BATCHES, 1))
        return contextlib.nullcontext()

    def train_candidates(self) -> None:
        """Train every candidate without the validation samples, and score it on those at each checkpoint."""
        design, targets = self.design.subset(self.training_samples), self.targets.subset(self.training_samples)
        if isinstance(design.features, Frozen):  # a user's network trains one candidate at a time
            trained_together = [[candidate] for candidate in self.records]
        else:
            trained_together = [list(self.records)]
        for candidates in trained_together:
            with self._seeded():
                descent = Descent(design, targets, candidates, self.loss, self.budget)
                for step in self.checkpoints:
                    self._record_checkpoint(descent, candidates, descent.advance_to(step))
                    if descent.has_diverged.all():
                        break

    def _record_checkpoint(self, descent: Descent, candidates: list[Candidate], train_errors: np.ndarray) -> None:
        """Score the candidates of a descent on the validation samples, and add that to their records."""
        # These have an entry for each candidate and each form of the validation inputs, such as clean or noisy ones.
        weight_decays, outputs, score_lists = [], [], []
        for position, candidate in enumerate(candidates):
            record = self.records[candidate]
            record.has_diverged = bool(descent.has_diverged[position])
            if record.has_diverged:
                continue
            record.train_errors.append(float(train_errors[position]))
            model = descent.model(position)
            design = replace(self.design, features=model.features, augmentation=candidate.augmentation)
            for inputs, score_list in record.scores.items():
                features = inputs.features(design, (Stream.FOLDS,), self.judge.samples)
                outputs.append(features.times(model.weights.to(design.dtype)).double() + model.intercept)
                weight_decays.append(candidate.weight_decay)
                score_lists.append(score_list)
        if outputs:  # all are scored together, so that the host waits for a GPU only once
            for score_list, scored in zip(score_lists, self.judge(weight_decays, torch.stack(outputs)), strict=True):
                score_list.append(scored)

    def _options(self, spec: Candidates) -> list[_Option]:
        """Return every checkpoint of those of a spec's candidates that have not diverged. Raise if all have."""
        options = []
        for augmentation_index, candidate in _candidates(spec):
            if not self.records[candidate].has_diverged:
                for checkpoint, scored in enumerate(self._scores_of(candidate, spec)):
                    options.append(_Option(augmentation_index, candidate, checkpoint, scored))
        if not options:
            _, example = next(_candidates(spec))
            causes = "trainer.lr" if example.augmentation is None else "the strength or trainer.lr"
            raise NumericalError(
                f"training diverged for every candidate, starting with {_describe(example)}. Lower {causes}, or scale "
                "the inputs"
            )
        return options

    def _final_model(self, option: _Option) -> TrainedModel | None:
        """Train an option on all samples. The result is ``None`` if it diverges there."""
        key = option.candidate, option.checkpoint
        if key not in self._final_models:
            with self._seeded():
                descent = Descent(self.design, self.targets, [option.candidate], self.loss, self.budget)
                for step in self.checkpoints[: option.checkpoint + 1]:
                    descent.advance_to(step)
            self._final_models[key] = None if descent.has_diverged[0] else descent.model(0)
        return self._final_models[key]

    def _train_error(self, model: TrainedModel, candidate: Candidate) -> float:
        """Return a model's mean loss on a few fresh copies of all samples, without the penalty."""
        design = replace(self.design, features=model.features, augmentation=candidate.augmentation).in_float64()
        copies = _COPIES_FOR_TRAINING_ERROR if design.is_augmented else 1
        row_weights, total = self.targets.row_weights(copies), model.weights.new_zeros(())
        for chunk in design.chunks(0, copies):
            losses = self.loss.value(chunk.features @ model.weights + model.intercept, self.targets.y[chunk.samples])
            total += losses.sum((0, 2)) @ row_weights[chunk.samples]
        return float(total)

    def _selection(self, spec: Candidates, options: list[_Option], best: _Option) -> Selection:
        """Describe the choice of ``best`` as a cross-validation would, with each candidate at its best checkpoint."""
        by_augmentation: dict[int, list[Scored]] = {}
        for option in options:
            by_augmentation.setdefault(option.augmentation_index, []).append(option.scored)
        grid = []  # by augmentation, and then by weight decay
        for index in range(len(spec.augmentations)):
            grid.append([_best_at(weight_decay, by_augmentation.get(index, [])) for weight_decay in spec.ridges])
        return Selection.of(best.augmentation_index, best.scored, by_augmentation, grid, self.judge, self.scheme)

    def fit(self, spec: Candidates) -> Fit:
        """Choose a spec's best option on the validation samples, and train it on all samples.

        If that training diverges, the candidate drops out, and the choice is made again.
        """
        options = self._options(spec)
        best = options[best_of([option.scored for option in options])]
        record = self.records[best.candidate]
        if (model := self._final_model(best)) is None:
            record.has_diverged = True
            return self.fit(spec)
        scores = self._scores_of(best.candidate, spec)
        losses, metrics = [float(scored.losses.sum()) for scored in scores], [scored.score for scored in scores]
        last_step = self.checkpoints[best.checkpoint]
        history = TrainingHistory(self.checkpoints, record.train_errors, losses, metrics, last_step)
        solution = Solution(model.weights, model.intercept, self._train_error(model, best.candidate), EndToEnd.name)
        selection = self._selection(spec, options, best)
        augmentation = spec.augmentations[best.augmentation_index]
        return Fit(spec, augmentation, selection.ridge, selection, solution, model.features, history)

    def warn_of_divergence(self) -> None:
        """Tell the user if any candidates have dropped out."""
        if diverged := [candidate for candidate, record in self.records.items() if record.has_diverged]:
            message = (
                f"{len(diverged)} of {len(self.records)} candidates diverged in training and dropped out, such as "
                f"{_describe(diverged[0])}. A lower trainer.lr may keep them in"
            )
            warnings.warn(message, NumericalWarning, stacklevel=2)


@dataclass(frozen=True)
class EndToEnd(Solver):
    """Trains the features together with the readout, on fresh copies at every step. A ridge is a weight decay here."""

    name = "adam"
    draws_copies = True
    cross_validates = False
    own_settings = {"copies": [math.inf], "ridge": [TUNED]}

    options: TrainerOptions

    @classmethod
    def configured(cls, training: Training) -> Self:
        return cls(training.trainer)

    def ridge_candidates(self, training: Training) -> list[float]:
        return self.options.weight_decay

    def tuning_keys(self, training: Training, tuned: WhatIsTuned) -> dict[str, Any]:
        return flatten({"trainer": self.options.model_dump()}) | training.tuning.strengths_in_effect(tuned)

    def check_settings(self, point: Point, ridges: Sequence[float]) -> None:
        """Accept every loss and weight decay: training stops after its steps, whether or not there is a minimum."""

    def check_model(
        self, kind: type[Design], examples: Callable[[], Design], own_methods: Mapping[str, list[Augmentation | None]]
    ) -> None:
        """Refuse features or augmentations that cut off the gradients, and sparse inputs."""
        design = examples()
        check_can_train(design.features, design.x[: self.options.batch_size])
        if not kind.has_dense_rows:
            raise ValueError("train_features=true needs dense inputs, but these are sparse, as bags of words are")
        for method, augmentations in own_methods.items():
            for augmentation in augmentations:
                if reason := why_gradients_stop(replace(design, augmentation=augmentation)):
                    raise ValueError(f"train_features=true cannot train through the method {method}, because {reason}")

    def peak_bytes(self, workload: Workload) -> float:
        """Estimate the memory of all candidates as one batched network. What a user's network needs is not known."""
        if not workload.size.has_matrix:
            return 0
        candidates = workload.count_augmentations() * workload.ridges
        dtype = getattr(torch, self.options.dtype)
        return end_to_end_bytes(workload.size, workload.outputs, self.options.batch_size, candidates, dtype)

    @torch.inference_mode(False)
    @torch.no_grad()
    def train(self, design: Design, targets: Targets, specs: Sequence[Candidates], loss: Loss = SQUARED) -> list[Fit]:
        """Train every candidate of the specs with the same steps and batches, and return the best of each spec.

        The one that does best on the validation samples is trained again on all samples, and stopped at the step at
        which it did best.
        """
        options = self.options
        default_steps = max(_LEAST_STEPS, _LEAST_EPOCHS * math.ceil(len(design.x) / options.batch_size))
        budget = Budget(options.steps or default_steps, options.batch_size, options.lr)
        design = replace(design, dtype=getattr(torch, options.dtype))
        fits: dict[int, Fit] = {}
        for width, positions in group_by(range(len(specs)), lambda position: specs[position].width).items():
            of_width = [specs[position] for position in positions]
            search = _Search(design.narrowed(width), targets.checked(), of_width, loss, budget)
            search.train_candidates()
            fits.update(zip(positions, map(search.fit, of_width), strict=True))
            search.warn_of_divergence()
        return [fits[position] for position in range(len(specs))]
