"""What a solver is: the way from the rows and the targets to a readout. The key ``solver`` chooses one by its name."""

from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

from torch_noiseinj.config.choices import choices_of
from torch_noiseinj.config.training import Training
from torch_noiseinj.fit.iterative.lbfgs import TOLERANCE
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import FitRequest, Solution
from torch_noiseinj.fit.solve import solve
from torch_noiseinj.losses import Loss


class Solver:
    """The base class of the solvers that a run can choose. A subclass sets ``name`` and defines ``solve``."""

    name: ClassVar[str]
    # Whether it trains on copies that it draws as it goes. Then ``copies=inf`` means fresh copies, which any
    # augmentation can give; but it cannot train on the theory's stand-ins for copies.
    draws_copies: ClassVar[bool] = False

    @classmethod
    def configured(cls, training: Training) -> Self:
        """Make the solver from a run's ``training`` settings. Its own keys are in the group that has its name."""
        return cls()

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
    """Finds the exact minimum: by the closed form where there is one, and else by L-BFGS to the ``tolerance``."""

    name = "closed_form"

    tolerance: float = TOLERANCE

    def solve(self, design: Design, targets: Targets, requests: list[FitRequest], loss: Loss) -> list[Solution]:
        return solve(design, targets, requests, loss, self.tolerance)
