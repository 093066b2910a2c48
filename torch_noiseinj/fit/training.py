"""Select, then fit: the steps that a run's trials, its saved model and the estimators share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.leave_one_out import Predictor
from torch_noiseinj.fit.selection import Selection, Validation, select
from torch_noiseinj.fit.solver import ClosedForm, Solver
from torch_noiseinj.fit.solvers import Request, Solution
from torch_noiseinj.losses import SQUARED, Loss


class Candidates(NamedTuple):
    """One readout to train. Without ``validation`` it has one augmentation and one ridge."""

    width: int
    copies: float
    augmentations: Sequence[Augmentation | None]
    ridges: Sequence[float]
    validation: Validation | None = None
    corrupted: Tensor | None = None  # the inputs from which held-out samples are predicted, if not the clean ones


class Fit(NamedTuple):
    augmentation: Augmentation | None
    ridge: float
    selection: Selection | None
    solution: Solution


def _select(design: Design, targets: Targets, jobs: Sequence[Candidates], loss: Loss) -> dict[int, Selection]:
    """Jobs that differ only in their corruption share their fits, and others may share their plain fit."""
    found: dict[int, Selection] = {}
    last, shared = None, dict[str, Predictor]()
    alike = [(job.width, job.copies, tuple(job.augmentations), tuple(job.ridges), id(job.validation)) for job in jobs]
    for (width, copies, augmentations, ridges, _), members in group_by(range(len(jobs)), alike.__getitem__).items():
        if (validation := jobs[members[0]].validation) is not None:
            if (key := (width, validation.folds, id(validation.units), validation.form)) != last:
                last, shared = key, {}
            inputs, narrowed = [jobs[i].corrupted for i in members], design.narrowed(width)
            chosen = select(narrowed, targets, augmentations, ridges, copies, validation, loss, inputs, shared)
            found.update(zip(members, chosen, strict=True))
    return found


def _choice(job: Candidates, chosen: Selection | None) -> tuple[Augmentation | None, float, Selection | None]:
    if chosen is None:
        (augmentation,), (ridge,) = job.augmentations, job.ridges
        return augmentation, ridge, None
    return job.augmentations[chosen.row], chosen.ridge, chosen


def train(
    design: Design,
    targets: Targets,
    jobs: Sequence[Candidates],
    loss: Loss = SQUARED,
    solver: Solver | None = None,
) -> list[Fit]:
    """Do the jobs on ``design``, whose own augmentation is not used. The closed form is the default solver.

    Jobs that end with the same augmentation object share one pass over the rows.
    """
    selections = _select(design, targets.checked(), jobs, loss)
    choices = [_choice(job, selections.get(index)) for index, job in enumerate(jobs)]
    solutions: dict[int, Solution] = {}
    for augmentation, members in group_by(range(len(jobs)), lambda i: check_augmentation(choices[i][0])).items():
        requests = [Request(jobs[i].width, jobs[i].copies, choices[i][1]) for i in members]
        augmented = replace(design, augmentation=augmentation)
        found = (solver or ClosedForm()).solve(augmented, targets, requests, loss)
        solutions.update(zip(members, found, strict=True))
    return [Fit(*choice, solutions[index]) for index, choice in enumerate(choices)]
