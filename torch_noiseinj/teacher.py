"""Teachers: the rules that label synthetic inputs."""

import functools
import math
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.special import ndtr

from torch_noiseinj._util.checks import check_choice, check_number
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import name_of, seeded
from torch_noiseinj._util.overrides import overridden
from torch_noiseinj._util.quadrature import LARGEST_EDGE_SHARE, REACH, normal_density, normal_rule, sign_changes, survey
from torch_noiseinj._util.user_code import Caller
from torch_noiseinj.activations import ACTIVATIONS, Function, call_elementwise

# For each teacher, E y², E[y·s] and E y, where y is the label without noise of a standard normal score s.
_CLEAN_MOMENTS = {
    "sign": (1.0, math.sqrt(2 / math.pi), 0.0),
    "relu": (0.5, 0.5, 1 / math.sqrt(2 * math.pi)),
    "identity": (1.0, 1.0, 0.0),
}
# A user's function is tried on a grid of scores. The shift is irrational, so that none lands on a round threshold.
_GRID_SIZE = 2**14
_GRID_SHIFT = math.sqrt(2) * 1e-4
_CLASSES_WITHIN = 5  # a staircase that goes on rising beyond this score, as rounding does, is a quantity


def _score_grid() -> Tensor:
    return torch.linspace(-REACH, REACH, _GRID_SIZE, dtype=torch.float64, device=CPU) + _GRID_SHIFT


@dataclass(frozen=True)
class Teacher:
    """The rule that labels synthetic inputs, by applying a function to each sample's score.

    The score is a fixed linear function of the inputs, with variance 1. The first argument is ``"sign"``, ``"relu"``,
    ``"identity"``, or any elementwise function or module, such as ``torch.tanh``. That is then kept as ``function``,
    and ``name`` becomes its name.

    A function whose values are all ±1, such as ``sign``, is classification, and each label is flipped with probability
    ``flip_prob``. So is one with three or more whole numbers as its values, such as ``torch.bucketize`` gives, unless
    it has new ones beyond scores of ±5. Any other is regression, and gets Gaussian noise of standard deviation
    ``noise_std``. Training and test labels are equally noisy.
    """

    name: str = "sign"
    _: KW_ONLY
    flip_prob: float = 0.0
    noise_std: float = 0.0
    function: Function | None = field(default=None, repr=False)  # None for the built-in teachers

    if TYPE_CHECKING:  # the first argument may be a function, although the attribute ``name`` is always a text

        def __init__(
            self,
            name: str | Function = "sign",
            *,
            flip_prob: float = 0.0,
            noise_std: float = 0.0,
            function: Function | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        if callable(self.name):
            object.__setattr__(self, "function", self.name)
        if self.function is None:
            check_choice("teacher", self.name, _CLEAN_MOMENTS)
        else:
            self._adopt_function()
        check_number("flip_prob", self.flip_prob, below=0.5)
        check_number("noise_std", self.noise_std)
        if overridden(self, Teacher, ["__call__"]):  # a subclass with its own labels may use either kind of noise
            return
        if self.classifies and self.noise_std:
            raise ValueError(
                f"noise_std is for the relu and identity teachers, and others with real values. For noisy labels from "
                f"the teacher {self.name!r}, set flip_prob instead"
            )
        if not self.classifies and self.flip_prob:
            raise ValueError(
                f"flip_prob is for the sign teacher, and others whose labels are all ±1. For noisy labels from the "
                f"{self.name} teacher, set noise_std instead. If its labels are classes, let it return -1 and 1"
            )

    def _adopt_function(self) -> None:
        """Check the user's function, and name the teacher after it unless it was given a name of its own."""
        if isinstance(self.function, type):
            raise ValueError(f"the teacher is a class; pass an instance, {self.function.__name__}()")
        if not callable(self.function):
            raise ValueError(f"the teacher's function must be callable, such as torch.tanh, got {self.function!r}")
        if callable(self.name) or self.name in _CLEAN_MOMENTS:
            object.__setattr__(self, "name", name_of(getattr(self.function, "func", self.function)))
        with seeded(CPU, 0):
            labels = self._clean_labels(_score_grid())
        if not labels.isfinite().all():
            raise ValueError(
                f"the teacher {self.name} returned NaN or infinity. It must be finite for scores from {-REACH:g} to "
                f"{REACH:g}"
            )
        object.__setattr__(self, "_function_classifies", bool((labels.abs() == 1).all()))
        values = labels.unique()
        are_bounded = len(labels[_score_grid().abs() < _CLASSES_WITHIN].unique()) == len(values)
        if len(values) > 2 and are_bounded and not (values % 1).any() and not overridden(self, Teacher, ["__call__"]):
            object.__setattr__(self, "_classes", tuple(values.tolist()))

    @property
    def several_classes(self) -> tuple[float, ...]:
        """The labels in ascending order, if there are three or more classes. Otherwise it is empty."""
        return vars(self).get("_classes", ())

    def _clean_labels(self, scores: Tensor) -> Tensor:
        """Return the label for each of the ``scores``, without flips or noise."""
        if self.function is None:
            return ACTIVATIONS[self.name](scores)
        return call_elementwise(Caller("the teacher"), self.function, scores).detach()

    @property
    def _clean_labels_are_classes(self) -> bool:
        return self.name == "sign" if self.function is None else vars(self)["_function_classifies"]

    @property
    def classifies(self) -> bool:
        """Whether the labels are classes. A subclass that overrides ``__call__`` is called to find out."""
        if not overridden(self, Teacher, ["__call__"]):
            return self._clean_labels_are_classes or bool(self.several_classes)
        scores = torch.linspace(-4, 4, 100, dtype=torch.float64, device=CPU)  # an even number of them leaves out 0
        with seeded(CPU, 0):
            return bool((torch.as_tensor(self(scores)).abs() == 1).all())

    @property
    def class_changes(self) -> tuple[float, tuple[float, ...]]:
        """For a classifier, the class of the lowest scores, and the rising scores at which the class changes."""
        return (-1.0, (0.0,)) if self.function is None else self._class_changes_of_function

    @functools.cached_property
    def _class_changes_of_function(self) -> tuple[float, tuple[float, ...]]:
        """The user's function's class at the lowest scores, and the rising scores at which its class changes."""
        grid = _score_grid()
        with seeded(CPU, 0):
            lowest_class = float(self._clean_labels(grid)[0])
            return lowest_class, sign_changes(self._clean_labels, grid, f"the teacher {self.name}")

    @functools.cached_property
    def _moments_of_function(self) -> tuple[float, float, float]:
        """E y², E[y·s] and E y for the user's function without noise. Raises ``ValueError`` if they cannot be found."""
        if self._clean_labels_are_classes:
            lowest_class, changes = self.class_changes
            scores = torch.tensor(changes, dtype=torch.float64, device=CPU)
            # The label is a step function, whose jumps of 2 go up and down in turn. A jump at the score t adds
            # jump·φ(t) to E[y·s], and jump·P(s > t) to E y.
            jumps = scores.new_tensor([-2 * lowest_class * (-1) ** index for index in range(len(changes))])
            return 1.0, float(jumps @ normal_density(scores)), lowest_class + float(jumps @ ndtr(-scores))
        with seeded(CPU, 0):
            breaks, spacing = survey(self._clean_labels, f"the teacher {self.name}")
        scores, weights = normal_rule(spacing, torch.tensor(breaks, dtype=torch.float64, device=CPU))
        labels = self._clean_labels(scores)
        squares = weights * labels**2
        at_edge = squares[scores.abs() > REACH - 1].sum()  # if this matters, so does the part beyond the nodes
        if not at_edge <= LARGEST_EDGE_SHARE * squares.sum() < math.inf:
            raise ValueError(f"the teacher {self.name} grows too fast to integrate. Use one that grows more slowly")
        return float(squares.sum()), float(weights @ (labels * scores)), float(weights @ labels)

    @property
    def moments(self) -> tuple[float, float, float]:
        """E y², E[y·s] and E y, for the noisy label y of a standard normal score s. The paper calls them γ1, γ2, γ3."""
        square, slope, mean = _CLEAN_MOMENTS[self.name] if self.function is None else self._moments_of_function
        reliability = 1 - 2 * self.flip_prob
        return square + self.noise_std**2, reliability * slope, reliability * mean

    @property
    def noise_variance(self) -> float:
        """The variance of a label, given its input."""
        return 4 * self.flip_prob * (1 - self.flip_prob) + self.noise_std**2

    def __call__(self, scores: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return the label for each of the ``scores``, with this teacher's random flips or added noise."""
        labels, draw = self._clean_labels(scores), torch.empty_like(scores)
        if self.several_classes:  # a flip gives each of the other classes the same chance
            classes, chances = scores.new_tensor(self.several_classes), draw.uniform_(generator=generator)
            steps = torch.where(chances < self.flip_prob, 1 + chances / self.flip_prob * (len(classes) - 1), 0).long()
            return classes[(torch.searchsorted(classes, labels) + steps) % len(classes)]
        if self._clean_labels_are_classes:
            return torch.where(draw.uniform_(generator=generator) < self.flip_prob, -labels, labels)
        return labels + self.noise_std * draw.normal_(generator=generator)
