"""What a solver is: the way from the rows and the targets to a tuned readout. The key ``solver`` chooses one by name.

A run's trials, its saved model and the estimators all tune and fit through ``Solver.train``. A solver also says what it
can fit, how much memory that takes, and which keys change its results.

A *spec* is a ``Candidates``: it specifies one readout to train, by its width, its copies, and the augmentations and
ridges to choose from.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from torch import Tensor

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.config.choices import choices_of
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.training import Training, WhatIsTuned
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.features import FeatureMap
from torch_noiseinj.fit import memory
from torch_noiseinj.fit.averaging.held_out import CLEAN, HeldOutInputs
from torch_noiseinj.fit.closed_form.path import has_closed_form, solve_path
from torch_noiseinj.fit.closed_form.wide import is_wide
from torch_noiseinj.fit.iterative.lbfgs import TOLERANCE, solve_lbfgs
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.labelled import with_labels
from torch_noiseinj.fit.rows.moments import DEFAULT_TOLERANCE
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.calibration import Calibration
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.leave_one_out import Predictor
from torch_noiseinj.fit.selection.search import Selection, select
from torch_noiseinj.fit.sizes import FOLDS
from torch_noiseinj.fit.solution import FitRequest, Solution, TrainingHistory
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.samples.streamed import Rows

_TUNED_TOLERANCE = 1e-6  # of L-BFGS for a tuned softmax, whose ridge is itself known only to a factor of 3
Readout = tuple[Tensor, Tensor]  # the weights as (width, outputs), and the intercept


class Candidates(NamedTuple):
    """One readout to train, with the augmentations and the ridges to choose from.

    Without ``validation`` nothing is chosen, so there must be exactly one of each.
    """

    width: int
    copies: float
    augmentations: Sequence[Augmentation | None]
    ridges: Sequence[float]
    validation: Validation | None = None
    inputs: HeldOutInputs = CLEAN  # from which held-out samples are predicted

    @property
    def is_tuned(self) -> bool:
        """Whether its readout will be rescaled by what cross-validation finds, if it is a classifier."""
        return self.validation is not None and self.validation.calibrates


class Fit(NamedTuple):
    """A trained readout, with the augmentation and the ridge that it used, and how they were chosen."""

    spec: Candidates
    augmentation: Augmentation | None
    ridge: float
    selection: Selection | None
    solution: Solution
    features: FeatureMap | None = None  # if they were trained too; the readout then belongs to these
    history: TrainingHistory | None = None  # of that training

    @property
    def calibration(self) -> Calibration | None:
        """The map from the solution's outputs to logits, if this is a tuned classifier."""
        return None if self.selection is None else self.selection.calibration

    @property
    def readout(self) -> Readout:
        """The weights and the intercept by which it predicts: the solution's, with any calibration applied."""
        weights, intercept, calibration = self.solution.weights, self.solution.intercept, self.calibration
        return (weights, intercept) if calibration is None else (calibration.factor * weights, calibration(intercept))

    def design_from(self, design: Design) -> Design:
        """Return the ``design`` that this fit was given, with the chosen augmentation and any trained features."""
        features = self.features or design.features
        return replace(design, features=features, augmentation=check_augmentation(self.augmentation))

    def inputs_for(self, x: Rows) -> HeldOutInputs:
        """Return the new inputs ``x`` as this fit predicts from them: averaged, if it was tuned to be."""
        return self.spec.inputs._replace(x=x).under(check_augmentation(self.augmentation))


class Workload(NamedTuple):
    """What a solver needs to know in order to estimate its memory for one point of a run."""

    size: memory.FitSize
    outputs: int
    loss: Loss
    ridges: int  # that are tried
    is_validated: bool
    folds: int | None
    count_augmentations: Callable[[], int]  # that the point's panel tries, over all its methods
    test_samples: int  # that are generated


def _cross_validate(design: Design, targets: Targets, specs: Sequence[Candidates], loss: Loss) -> dict[int, Selection]:
    """Cross-validate each spec that has a ``validation``, and return the selections by the spec's position.

    Specs that differ only in their held-out ``inputs`` share all their fits. Consecutive specs with the same width
    and the same held-out samples share their fit of plain ridge.
    """

    def all_but_inputs(position: int) -> Hashable:
        spec = specs[position]
        return spec.width, spec.copies, tuple(spec.augmentations), tuple(spec.ridges), id(spec.validation)

    selections: dict[int, Selection] = {}
    plain_cache: dict[str, Predictor] = {}  # which ``select`` fills with its fits of plain ridge
    cached_settings = None  # for which those fits were made
    for positions in group_by(range(len(specs)), all_but_inputs).values():
        width, copies, augmentations, ridges, validation, _ = specs[positions[0]]
        if validation is None:
            continue
        plain_settings = width, validation.folds, id(validation.units), validation.form
        if plain_settings != cached_settings:
            plain_cache, cached_settings = {}, plain_settings
        inputs = [specs[position].inputs for position in positions]
        narrowed = design.narrowed(width)
        chosen = select(narrowed, targets, augmentations, ridges, copies, validation, loss, inputs, plain_cache)
        selections.update(zip(positions, chosen, strict=True))
    return selections


def _augmentation_and_ridge(spec: Candidates, selection: Selection | None) -> tuple[Augmentation | None, float]:
    """Return what ``selection`` chose for the spec; without a selection, the spec's only augmentation and ridge."""
    if selection is None:
        (augmentation,), (ridge,) = spec.augmentations, spec.ridges
        return augmentation, ridge
    return spec.augmentations[selection.row], selection.ridge  # the table of scores has a row for each augmentation


class Solver:
    """The base class of the solvers. A subclass sets ``name`` and defines ``solve``, or else all of ``train``."""

    name: ClassVar[str]
    # Whether it trains on copies that it draws as it goes. Then ``copies=inf`` means fresh copies, which any
    # augmentation can give; but it cannot train on the theory's stand-ins for copies.
    draws_copies: ClassVar[bool] = False
    # Whether it tunes by cross-validation, with the formulas for frozen features. If not, it holds out a part itself.
    cross_validates: ClassVar[bool] = True
    own_settings: ClassVar[Mapping[str, list[Any]]] = {}  # the swept keys that it sets itself, whatever a run lists

    @classmethod
    def configured(cls, training: Training) -> Self:
        """Make the solver from a run's ``training`` settings. Its own keys are in the group that has its name."""
        return cls()

    def ridge_candidates(self, training: Training) -> list[float] | Literal["auto"]:
        """Return the ridges among which it chooses where the ridge is tuned."""
        return training.tuning.ridge

    def tuning_keys(self, training: Training, tuned: WhatIsTuned) -> dict[str, Any]:
        """Return the keys that steer its tuning, with their values."""
        return training.tuning.keys_in_effect(tuned)

    def check_settings(self, point: Point, ridges: Sequence[float]) -> None:
        """Refuse a point whose loss, formulation, copies and ``ridges`` this solver cannot combine."""
        if self.draws_copies and point.formulation != "augmented":
            raise ValueError(
                f"solver={self.name} trains on real copies, so it cannot have formulation={point.formulation}. "
                "Leave one of the two keys out"
            )
        if point.loss == SQUARED.name:
            return
        if min(ridges) == 0:
            raise ValueError(f"loss={point.loss} needs a ridge above 0, without which its minimum may not exist")
        if point.formulation == "limiting":
            raise ValueError(
                f"formulation=limiting is for loss=squared, not for loss={point.loss}; leave one of them out"
            )
        if point.copies == math.inf and point.formulation != "augmented":
            raise ValueError(f"formulation={point.formulation} with loss={point.loss} needs a finite number of copies")

    def check_model(
        self, kind: type[Design], examples: Callable[[], Design], own_methods: Mapping[str, list[Augmentation | None]]
    ) -> None:
        """Refuse features, a ``kind`` of inputs, or augmentations of the user's own that this solver cannot train with.

        ``examples`` gives the design of a few samples, on which they can be tried.
        """

    def peak_bytes(self, workload: Workload) -> float:
        """Estimate the peak memory of tuning and fitting one point: in closed form, or for other losses by L-BFGS."""
        if workload.loss is not SQUARED:
            folds = (workload.folds or FOLDS) if workload.is_validated else 0
            fitting = memory.lbfgs_bytes(workload.size, workload.outputs, folds, workload.ridges)
        elif workload.is_validated:
            fitting = memory.selection_bytes(workload.size, workload.folds)
        else:
            fitting = memory.closed_form_bytes(workload.size)
        return fitting + memory.held_out_bytes(workload.size, workload.outputs, workload.ridges)

    def train(self, design: Design, targets: Targets, specs: Sequence[Candidates], loss: Loss = SQUARED) -> list[Fit]:
        """For each spec, choose an augmentation and a ridge by cross-validation, and fit a readout on all samples.

        The augmentation of ``design`` itself is ignored. Specs that end with the same augmentation object share one
        pass over the rows.
        """
        selections = _cross_validate(design, targets.checked(), specs, loss)
        choices = [_augmentation_and_ridge(spec, selections.get(position)) for position, spec in enumerate(specs)]
        augmentations = [check_augmentation(augmentation) for augmentation, _ in choices]
        requests = [FitRequest(spec.width, spec.copies, ridge) for spec, (_, ridge) in zip(specs, choices, strict=True)]
        solutions: dict[int, Solution] = {}
        groups = group_by(range(len(specs)), lambda position: (augmentations[position], specs[position].is_tuned))
        for (augmentation, is_tuned), positions in groups.items():
            augmented = with_labels(replace(design, augmentation=augmentation), targets)
            solver = self.for_tuned_fits(targets) if is_tuned else self
            solved = solver.solve(augmented, targets, [requests[position] for position in positions], loss)
            solutions.update(zip(positions, solved, strict=True))
        return [Fit(spec, *choices[i], selections.get(i), solutions[i]) for i, spec in enumerate(specs)]

    def for_tuned_fits(self, targets: Targets) -> "Solver":
        """Return the solver that makes the final fit of a tuned classifier."""
        return self

    def solve(self, design: Design, targets: Targets, requests: list[FitRequest], loss: Loss) -> list[Solution]:
        """Fit a readout for each request, and return them in order. They share the design, and may share their work."""
        raise NotImplementedError


SolverClass = TypeVar("SolverClass", bound=type[Solver])

SOLVERS: dict[str, type[Solver]] = choices_of("solver")


def register(solver_class: SolverClass) -> SolverClass:
    """Make a solver class available as ``solver=<its name>``. Use it as a class decorator."""
    SOLVERS[solver_class.name] = solver_class
    return solver_class


@register
@dataclass(frozen=True)
class ClosedForm(Solver):
    """Finds the exact minimum: in closed form for dense least squares, and otherwise by L-BFGS."""

    name = "closed_form"

    tolerance: float = TOLERANCE  # of L-BFGS
    limit_tolerance: float = DEFAULT_TOLERANCE  # the relative error in the covariance of infinitely many noisy copies
    pools: bool = False  # whether the log-loss of infinitely many copies is that of ``iterative/pooled.py``

    def for_tuned_fits(self, targets: Targets) -> Self:
        """Several classes keep the objective of their tuning, since sampling their logits is slow and no more exact."""
        return replace(self, pools=True, tolerance=_TUNED_TOLERANCE) if targets.y.shape[1] > 1 else self

    def solve(self, design: Design, targets: Targets, requests: list[FitRequest], loss: Loss) -> list[Solution]:
        """Fit a readout for each request. In closed form, first check that the largest request fits in memory."""
        if has_closed_form(design, loss):
            widest = max(requests)  # requests compare by their width, and then by their copies
            narrowed = design.narrowed(widest.width)
            size = narrowed.size(design.distinct_copies(widest.copies))
            is_in_span = design.needs_labels and size.samples < size.width
            size = size._replace(is_wide=is_in_span or is_wide(narrowed, widest.copies))
            memory.check_width_fits(memory.closed_form_bytes(size), size)
            solutions = solve_path(design, targets, requests, self.limit_tolerance)
        else:
            solutions = solve_lbfgs(design, targets, requests, loss, self.tolerance, pools=self.pools)
        if not all(math.isfinite(solution.train_error) for solution in solutions):
            raise NumericalError("the training error overflows; scale the inputs and the targets down")
        return solutions
