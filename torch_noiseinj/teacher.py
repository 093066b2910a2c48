"""Teachers: the rules that label synthetic inputs."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_choice, check_number
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import seeded
from torch_noiseinj._util.overrides import overridden
from torch_noiseinj.activations import ACTIVATIONS

# For each teacher, E y², E[y·s] and E y, where y is the label without noise of a standard normal score s.
_CLEAN_MOMENTS = {
    "sign": (1.0, math.sqrt(2 / math.pi), 0.0),
    "relu": (0.5, 0.5, 1 / math.sqrt(2 * math.pi)),
    "identity": (1.0, 1.0, 0.0),
}


@dataclass(frozen=True)
class Teacher:
    """The rule that labels synthetic inputs, by applying the function ``name`` to each sample's score.

    The score is the projection of the inputs onto a fixed unit vector. ``sign`` is classification, and flips each label
    with probability ``flip_prob``. ``relu`` and ``identity`` are regression, and add Gaussian noise of standard
    deviation ``noise_std``. Training and test labels are equally noisy.
    """

    name: str = "sign"
    _: KW_ONLY
    flip_prob: float = 0.0
    noise_std: float = 0.0

    def __post_init__(self) -> None:
        check_choice("teacher", self.name, _CLEAN_MOMENTS)
        check_number("flip_prob", self.flip_prob, below=0.5)
        check_number("noise_std", self.noise_std)
        if overridden(self, Teacher, ["__call__"]):  # a subclass with its own labels may use either kind of noise
            return
        if self.classifies and self.noise_std:
            raise ValueError(
                "noise_std is for the relu and identity teachers. For noisy labels from the sign teacher, set "
                "flip_prob instead"
            )
        if not self.classifies and self.flip_prob:
            raise ValueError(
                f"flip_prob is for the sign teacher. For noisy labels from the {self.name} teacher, set noise_std "
                "instead"
            )

    @property
    def classifies(self) -> bool:
        """Whether the labels are the classes ±1. A subclass that overrides ``__call__`` is called to find out."""
        if not overridden(self, Teacher, ["__call__"]):
            return self.name == "sign"
        scores = torch.linspace(-4, 4, 100, dtype=torch.float64, device=CPU)  # an even number of them leaves out 0
        with seeded(CPU, 0):
            return bool((torch.as_tensor(self(scores)).abs() == 1).all())

    @property
    def moments(self) -> tuple[float, float, float]:
        """E y², E[y·s] and E y, for the noisy label y of a standard normal score s. The paper calls them γ1, γ2, γ3."""
        square, slope, mean = _CLEAN_MOMENTS[self.name]
        return square + self.noise_std**2, (1 - 2 * self.flip_prob) * slope, mean

    def __call__(self, scores: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return the label for each of the ``scores``, with this teacher's random flips or added noise."""
        labels, draw = ACTIVATIONS[self.name](scores), torch.empty_like(scores)
        if self.name == "sign":
            return torch.where(draw.uniform_(generator=generator) < self.flip_prob, -labels, labels)
        return labels + self.noise_std * draw.normal_(generator=generator)
