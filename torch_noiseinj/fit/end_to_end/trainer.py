"""Choosing a strength, a weight decay and a step to stop at on a validation part, and then training on all samples."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.modules import seeded
from torch_noiseinj._util.streams import Stream, derive_seed, numpy_stream
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.config.training import TrainerOptions
from torch_noiseinj.errors import NumericalError, NumericalWarning
from torch_noiseinj.features import Frozen
from torch_noiseinj.fit.averaging.held_out import HeldOutFeatures
from torch_noiseinj.fit.end_to_end.descent import Budget, Descent, TrainedModel
from torch_noiseinj.fit.end_to_end.learners import Candidate
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.judge import HeldOutJudge
from torch_noiseinj.fit.selection.nested import nested_score
from torch_noiseinj.fit.selection.ridge_search import Scored, best_of
from torch_noiseinj.fit.selection.search import Selection
from torch_noiseinj.fit.sizes import FOLDS
from torch_noiseinj.fit.solution import Solution, TrainingHistory
from torch_noiseinj.fit.training import Candidates, Fit
from torch_noiseinj.losses import Loss
from torch_noiseinj.samples.partitions import VALIDATION_PART, Units, divide
from torch_noiseinj.samples.sparse import take
from torch_noiseinj.samples.streamed import Rows

NAME = "adam"  # as measurements record their solver
_MOST_VALIDATION_ROWS = 2000  # about; more would cost time at every checkpoint, and hardly improve the choice
_LEAST_STEPS, _LEAST_EPOCHS = 500, 30  # of training, unless the steps are given
_CHECKPOINTS = 12  # at which training may stop
_COPIES_FOR_TRAINING_ERROR = 4


def validation_split(units: Units, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to train the candidates on, and those to compare them on: a fifth, or the latest fifth.

    They are divided like the folds of a cross-validation, so groups, times and repeats stay whole.
    """
    count = max(FOLDS, len(units.labels) // _MOST_VALIDATION_ROWS)
    parts = divide(units, min(count, units.size), numpy_stream(seed, Stream.FOLDS))
    if len(parts) < 2 or len(parts[-1]) < 2:
        raise ValueError(
            "train_features=true validates on a fifth of the training samples, and so needs about 10 of them or more"
            f"{'' if units.size == len(units.labels) else f', in several {units.noun}'}. A trial has "
            f"{len(units.labels)}; give more samples, or lower data.test_fraction"
        )
    return np.sort(np.concatenate(parts[:-1])), np.sort(parts[-1])


def checkpoints(steps: int) -> list[int]:
    """Return the steps at which training may stop. They lie closer together early on, where more changes."""
    return sorted({math.ceil(steps * number**2 / _CHECKPOINTS**2) for number in range(1, _CHECKPOINTS + 1)})


class _Inputs(NamedTuple):
    """How a job predicts the validation samples."""

    corrupted_id: int  # tells apart the tensors of corrupted inputs, which jobs may share
    test_copies: float

    @classmethod
    def of(cls, job: Candidates, candidate: Candidate) -> "_Inputs":
        return cls(id(job.corrupted), 0 if candidate.augmentation is None else job.test_copies)


@dataclass
class _Record:
    """What became of one candidate, at each checkpoint."""

    inputs: dict[_Inputs, Rows] = field(default_factory=dict)  # of the validation samples, for each job that has it
    scores: dict[_Inputs, list[Scored]] = field(default_factory=dict)
    train_errors: list[float] = field(default_factory=list)
    has_diverged: bool = False


class _Option(NamedTuple):
    """A candidate with a checkpoint to stop at."""

    row: int  # the position of its augmentation in the job
    candidate: Candidate
    checkpoint: int
    scored: Scored


def _candidates(job: Candidates) -> Iterator[tuple[int, Candidate]]:
    """Yield each of a job's candidates, after the position of its augmentation."""
    for row, augmentation in enumerate(job.augmentations):
        for weight_decay in job.ridges:
            yield row, Candidate(check_augmentation(augmentation), weight_decay)


def _describe(candidate: Candidate) -> str:
    return f"{candidate.augmentation or 'plain training'} with weight decay {candidate.weight_decay:g}"


class _Search:
    """Trains the candidates of jobs that have the same width, and makes each job's final fit."""

    def __init__(self, design: Design, targets: Targets, jobs: Sequence[Candidates], loss: Loss, budget: Budget):
        self.design, self.targets, self.loss, self.budget = design, targets, loss, budget
        self.checkpoints = checkpoints(budget.steps)
        validation = required("validation", jobs[0].validation)
        units = validation.units or Units(np.arange(len(design.x)))
        fitted, held_out = validation_split(units, design.seed)
        self.fitted = torch.from_numpy(fitted).to(design.x.device)
        self.judge = HeldOutJudge(targets, held_out, validation, loss, design.seed)
        self.records: dict[Candidate, _Record] = {}
        self._final_models: dict[tuple[Candidate, int], TrainedModel | None] = {}
        for job in jobs:
            x = take(design.x if job.corrupted is None else job.corrupted, self.judge.samples)
            for _, candidate in _candidates(job):
                self.records.setdefault(candidate, _Record()).inputs[_Inputs.of(job, candidate)] = x

    def _seeded(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a user's network draws the same numbers, as for its own dropout, in every run."""
        if isinstance(self.design.features, Frozen):
            return seeded(self.design.x.device, derive_seed(self.design.seed, Stream.BATCHES, 1))
        return contextlib.nullcontext()

    def train_candidates(self) -> None:
        """Train every candidate without the validation samples, and score it on those at each checkpoint."""
        design, targets = replace(self.design, x=take(self.design.x, self.fitted)), self.targets.subset(self.fitted)
        everyone = list(self.records)
        for candidates in [[one] for one in everyone] if isinstance(design.features, Frozen) else [everyone]:
            with self._seeded():
                descent = Descent(design, targets, candidates, self.loss, self.budget)
                for step in self.checkpoints:
                    self._record_checkpoint(descent, candidates, descent.advance_to(step))
                    if descent.has_diverged.all():
                        break

    def _record_checkpoint(self, descent: Descent, candidates: list[Candidate], train_errors: np.ndarray) -> None:
        """Score the candidates of a descent on the validation samples, and add that to their records."""
        scored_ways, outputs = [], []
        for position, candidate in enumerate(candidates):
            record = self.records[candidate]
            record.has_diverged = bool(descent.has_diverged[position])
            if record.has_diverged:
                continue
            record.train_errors.append(float(train_errors[position]))
            model = descent.model(position)
            for way, x in record.inputs.items():
                augmentation = candidate.augmentation if way.test_copies else None
                design = replace(self.design, features=model.features, augmentation=augmentation)
                features = HeldOutFeatures(design, x, way.test_copies, (Stream.FOLDS,))
                outputs.append(features.times(model.weights.to(design.dtype)).double() + model.intercept)
                scored_ways.append((candidate, way))
        if outputs:
            scores = self.judge([candidate.weight_decay for candidate, _ in scored_ways], torch.stack(outputs))
            for (candidate, way), scored in zip(scored_ways, scores, strict=True):
                self.records[candidate].scores.setdefault(way, []).append(scored)

    def _options(self, job: Candidates) -> list[_Option]:
        """Return every checkpoint of those of a job's candidates that have not diverged. Raise if all have."""
        options = [
            _Option(row, candidate, checkpoint, scored)
            for row, candidate in _candidates(job)
            if not self.records[candidate].has_diverged
            for checkpoint, scored in enumerate(self.records[candidate].scores[_Inputs.of(job, candidate)])
        ]
        if not options:
            _, example = next(_candidates(job))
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
        copies = _COPIES_FOR_TRAINING_ERROR if design.random else 1
        row_weights, total = self.targets.row_weights(copies), model.weights.new_zeros(())
        for chunk in design.chunks(0, copies):
            losses = self.loss.value(chunk.features @ model.weights + model.intercept, self.targets.y[chunk.samples])
            total += losses.sum((0, 2)) @ row_weights[chunk.samples]
        return float(total)

    def _selection(self, job: Candidates, options: list[_Option], best: _Option) -> Selection:
        """Describe the choice of ``best`` as a cross-validation would, with each candidate at its best checkpoint."""
        scores = np.full((len(job.augmentations), len(job.ridges)), np.nan)
        losses = np.full((*scores.shape, self.targets.y.shape[1]), np.nan)
        for (row, weight_decay), own in group_by(options, lambda option: (option.row, option.scored.ridge)).items():
            scored, column = own[best_of([option.scored for option in own])].scored, job.ridges.index(weight_decay)
            scores[row, column], losses[row, column] = scored.score, scored.losses
        kept_shares = self.judge.jackknife.kept_shares
        nested = nested_score([option.scored for option in options], kept_shares)
        by_row = {
            row: nested_score([option.scored for option in own], kept_shares)
            for row, own in group_by(options, lambda option: option.row).items()
        }
        weight_decay = best.candidate.weight_decay
        return Selection(best.row, weight_decay, best.scored.score, nested, scores, losses, by_row, VALIDATION_PART)

    def fit(self, job: Candidates) -> Fit:
        """Choose a job's best option on the validation samples, and train it on all samples."""
        options = self._options(job)
        best = options[best_of([option.scored for option in options])]
        record = self.records[best.candidate]
        if (model := self._final_model(best)) is None:
            record.has_diverged = True
            return self.fit(job)
        scores = record.scores[_Inputs.of(job, best.candidate)]
        history = TrainingHistory(
            self.checkpoints,
            record.train_errors,
            [float(scored.losses.sum()) for scored in scores],
            [scored.score for scored in scores],
            last_step=self.checkpoints[best.checkpoint],
        )
        solution = Solution(model.weights, model.intercept, self._train_error(model, best.candidate), NAME)
        selection = self._selection(job, options, best)
        return Fit(job.augmentations[best.row], selection.ridge, selection, solution, model.features, history)

    def warn_of_divergence(self) -> None:
        """Tell the user if any candidates have dropped out."""
        if diverged := [candidate for candidate, record in self.records.items() if record.has_diverged]:
            message = (
                f"{len(diverged)} of {len(self.records)} candidates diverged in training and dropped out, such as "
                f"{_describe(diverged[0])}. A lower trainer.lr may keep them in"
            )
            warnings.warn(message, NumericalWarning, stacklevel=2)


@torch.inference_mode(False)
@torch.no_grad()
def train_end_to_end(
    design: Design, targets: Targets, jobs: Sequence[Candidates], loss: Loss, options: TrainerOptions
) -> list[Fit]:
    """Do what ``train`` does, but train the features too. A job's ``ridges`` are weight decays; ``copies`` is ignored.

    Every candidate gets the same steps and the same batches. The one that does best on the validation samples is
    trained again on all samples, and stopped at the step at which it did best.
    """
    epoch_steps = math.ceil(len(design.x) / options.batch_size)
    budget = Budget(options.steps or max(_LEAST_STEPS, _LEAST_EPOCHS * epoch_steps), options.batch_size, options.lr)
    design = replace(design, dtype=getattr(torch, options.dtype))
    fits: dict[int, Fit] = {}
    for width, positions in group_by(range(len(jobs)), lambda position: jobs[position].width).items():
        search = _Search(design.narrowed(width), targets.checked(), [jobs[i] for i in positions], loss, budget)
        search.train_candidates()
        fits |= {position: search.fit(jobs[position]) for position in positions}
        search.warn_of_divergence()
    return [fits[position] for position in range(len(jobs))]
