"""The fits: tensors in, weights out. A run uses only the names that are listed here."""

from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.folds import FOLDS
from torch_noiseinj.fit.independent import check_independent, is_approximate
from torch_noiseinj.fit.jackknife import Jackknife
from torch_noiseinj.fit.leave_one_out import MOST_ROWS, usable_form
from torch_noiseinj.fit.marginal import check_has_limit
from torch_noiseinj.fit.ridge_scale import RELATIVE_RIDGES, ridge_unit
from torch_noiseinj.fit.scoring import HeldOut
from torch_noiseinj.fit.selection import Validation
from torch_noiseinj.fit.sgd import SGDSolver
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
    "HeldOut",
    "Jackknife",
    "SGDSolver",
    "Solver",
    "Targets",
    "Validation",
    "check_has_limit",
    "check_independent",
    "is_approximate",
    "ridge_unit",
    "train",
    "usable_form",
]
