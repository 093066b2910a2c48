"""Select, then fit: the steps that a run's trials, its saved model and the estimators share."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.features import FeatureMap
from torch_noiseinj.fit.averaging.held_out import HeldOutInputs
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.leave_one_out import Predictor
from torch_noiseinj.fit.selection.search import Selection, select
from torch_noiseinj.fit.solution import FitRequest, Solution, TrainingHistory
from torch_noiseinj.fit.solver import ClosedForm, Solver
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.samples.streamed import Rows


class Candidates(NamedTuple):
    """One readout to train, with the augmentations and the ridges to choose from.

    Without ``validation`` nothing is chosen, so there must be exactly one of each.
    """

    width: int
    copies: float
    augmentations: Sequence[Augmentation | None]
    ridges: Sequence[float]
    validation: Validation | None = None
    corrupted: Rows | None = None  # the inputs from which held-out samples are predicted, if not the clean ones
    test_copies: float = 0  # over how many copies of those inputs the held-out predictions are averaged


class Fit(NamedTuple):
    """A trained readout, with the augmentation and the ridge that it used, and how they were chosen."""

    augmentation: Augmentation | None
    ridge: float
    selection: Selection | None
    solution: Solution
    features: FeatureMap | None = None  # if they were trained too; the readout then belongs to these
    history: TrainingHistory | None = None  # of that training


def _cross_validate(design: Design, targets: Targets, jobs: Sequence[Candidates], loss: Loss) -> dict[int, Selection]:
    """Cross-validate each job that has a ``validation``, and return the selections by the job's position.

    Jobs that differ only in their corrupted inputs and their test copies share all their fits. Consecutive jobs with
    the same width and the same held-out samples share their fit of plain ridge.
    """

    def fits_of(position: int) -> Hashable:
        job = jobs[position]
        return job.width, job.copies, tuple(job.augmentations), tuple(job.ridges), id(job.validation)

    selections: dict[int, Selection] = {}
    last_plain_fit, plain_predictors = None, dict[str, Predictor]()
    for positions in group_by(range(len(jobs)), fits_of).values():
        width, copies, augmentations, ridges, validation, *_ = jobs[positions[0]]
        if validation is None:
            continue
        plain_fit = width, validation.folds, id(validation.units), validation.form
        if plain_fit != last_plain_fit:
            last_plain_fit, plain_predictors = plain_fit, {}
        inputs = [HeldOutInputs(jobs[position].corrupted, jobs[position].test_copies) for position in positions]
        narrowed = design.narrowed(width)
        chosen = select(narrowed, targets, augmentations, ridges, copies, validation, loss, inputs, plain_predictors)
        selections.update(zip(positions, chosen, strict=True))
    return selections


def _augmentation_and_ridge(job: Candidates, selection: Selection | None) -> tuple[Augmentation | None, float]:
    """Return what ``selection`` chose for the job; without a selection, the job's only augmentation and ridge."""
    if selection is None:
        (augmentation,), (ridge,) = job.augmentations, job.ridges
        return augmentation, ridge
    return job.augmentations[selection.row], selection.ridge


def train(
    design: Design,
    targets: Targets,
    jobs: Sequence[Candidates],
    loss: Loss = SQUARED,
    solver: Solver | None = None,
) -> list[Fit]:
    """For each job, choose an augmentation and a ridge by cross-validation, and then fit a readout on all samples.

    The augmentation of ``design`` itself is ignored, and the default solver is the closed form. Jobs that end with the
    same augmentation object share one pass over the rows.
    """
    selections = _cross_validate(design, targets.checked(), jobs, loss)
    choices = [_augmentation_and_ridge(job, selections.get(position)) for position, job in enumerate(jobs)]
    augmentations = [check_augmentation(augmentation) for augmentation, _ in choices]
    requests = [FitRequest(job.width, job.copies, ridge) for job, (_, ridge) in zip(jobs, choices, strict=True)]
    solutions: dict[int, Solution] = {}
    for augmentation, positions in group_by(range(len(jobs)), augmentations.__getitem__).items():
        augmented = replace(design, augmentation=augmentation)
        solved = (solver or ClosedForm()).solve(augmented, targets, [requests[i] for i in positions], loss)
        solutions.update(zip(positions, solved, strict=True))
    return [Fit(*choice, selections.get(position), solutions[position]) for position, choice in enumerate(choices)]
