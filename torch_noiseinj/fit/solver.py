"""What a solver is: the way from the rows and the targets to a readout. The key ``solver`` chooses one by its name."""

from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

from torch_noiseinj.config.choices import choices_of
from torch_noiseinj.config.training import Training
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.lbfgs import TOLERANCE
from torch_noiseinj.fit.solve import solve
from torch_noiseinj.fit.solvers import Request, Solution
from torch_noiseinj.losses import Loss


class Solver:
    """Base class. A subclass sets ``name`` and defines ``solve``."""

    name: ClassVar[str]
    # Whether it trains on copies that it draws as it goes. Then ``copies=inf`` means fresh copies, which any
    # augmentation can give; but it cannot train on the theory's stand-ins for copies.
    draws_copies: ClassVar[bool] = False

    @classmethod
    def configured(cls, training: Training) -> Self:
        """The solver with its own keys of a run, which are the group that has its name."""
        return cls()

    def solve(self, design: Design, targets: Targets, requests: list[Request], loss: Loss) -> list[Solution]:
        """A solution for each request. All share the design's augmentation, and may share their work."""
        raise NotImplementedError


Kind = TypeVar("Kind", bound=type[Solver])

SOLVERS: dict[str, type[Solver]] = choices_of("solver")


def register(kind: Kind) -> Kind:
    SOLVERS[kind.name] = kind
    return kind


@register
@dataclass(frozen=True)
class ClosedForm(Solver):
    """The exact minimum: by the closed form where there is one, and else by L-BFGS to that ``tolerance``."""

    name = "closed_form"

    tolerance: float = TOLERANCE

    def solve(self, design: Design, targets: Targets, requests: list[Request], loss: Loss) -> list[Solution]:
        return solve(design, targets, requests, loss, self.tolerance)
