"""The fits: tensors in, weights out. A run uses the names that are listed here, and the estimates in ``memory``.

``rows/`` makes the features of the copies, ``closed_form/`` and ``iterative/`` minimise a loss on them, and
``selection/`` chooses the augmentation and the ridge. ``training`` joins those steps. ``end_to_end/`` takes its place
where the features train too. ``averaging/`` predicts from copies of a test input. ``ridge``, ``logistic`` and ``sgd``
hold the public functions. A new solver subclasses ``Solver`` in a file of its own, which is imported here.
"""

from torch_noiseinj.fit.averaging.exact import check_can_average
from torch_noiseinj.fit.end_to_end.trainer import train_end_to_end
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import check_has_limit, check_independent, is_approximate
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.scoring import HeldOut
from torch_noiseinj.fit.selection.jackknife import Jackknife
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.leave_one_out import usable_form
from torch_noiseinj.fit.selection.ridge_scale import RELATIVE_RIDGES, ridge_unit
from torch_noiseinj.fit.sgd import SGDSolver
from torch_noiseinj.fit.sizes import FOLDS, MOST_ROWS
from torch_noiseinj.fit.solution import FitRequest, Solution
from torch_noiseinj.fit.solver import SOLVERS, ClosedForm, Solver
from torch_noiseinj.fit.training import Candidates, Fit, train

__all__ = [
    "FOLDS",
    "MOST_ROWS",
    "RELATIVE_RIDGES",
    "SOLVERS",
    "Candidates",
    "ClosedForm",
    "Design",
    "Fit",
    "FitRequest",
    "HeldOut",
    "Jackknife",
    "SGDSolver",
    "Solution",
    "Solver",
    "Targets",
    "Validation",
    "check_can_average",
    "check_has_limit",
    "check_independent",
    "is_approximate",
    "ridge_unit",
    "train",
    "train_end_to_end",
    "usable_form",
]
