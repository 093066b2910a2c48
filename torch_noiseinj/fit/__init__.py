"""The fits: tensors in, weights out.

``rows/`` makes the features of the copies, ``closed_form/`` and ``iterative/`` minimise a loss on them, and
``selection/`` chooses the augmentation and the ridge. A ``solver`` joins those steps, and ``end_to_end/`` has the one
that trains the features too. ``averaging/`` predicts held-out samples. ``ridge``, ``logistic`` and ``sgd`` hold the
public functions. A new solver subclasses ``Solver`` in a file of its own, which is imported here.
"""

from torch_noiseinj.config.training import Training
from torch_noiseinj.fit import sgd  # noqa: F401 (it registers its solver)
from torch_noiseinj.fit.end_to_end.trainer import EndToEnd
from torch_noiseinj.fit.solver import SOLVERS, Solver


def solver_for(training: Training, train_features: bool) -> Solver:
    """Return the solver of a run's points: the one that trains the features if they train, or else the run's choice."""
    return (EndToEnd if train_features else SOLVERS[training.solver]).configured(training)
