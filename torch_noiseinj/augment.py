"""The augmentations: modules that perturb a tensor in training mode and do nothing in eval mode."""

import math
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torch_noiseinj.checks import Array, check_choice, check_range, single


class Law(NamedTuple):
    """How one feature of one copy is distributed, given its clean pre-activation h.

    It is ``gain``·σ(h + ``std``·v) with v ~ N(0, 1), except that with probability ``drop`` it is
    dropped: to σ(0) if ``drops_to_rest``, else to 0. No augmentation has both ``std`` and ``drop``.
    """

    std: float = 0.0
    drop: float = 0.0
    gain: float = 1.0
    drops_to_rest: bool = False


class Augmentation(nn.Module):
    """Base class. ``level`` is the strength; the theory accepts an array of them, training only one."""

    method: ClassVar[str]
    stage: ClassVar[Literal["input", "preactivation", "features"]]
    level_name: ClassVar[str]
    level_bound: ClassVar[float]
    law_is_exact: ClassVar[bool] = True  # False: the law holds only as input_dim grows
    rescales: ClassVar[bool] = False

    def __init__(self, level: Any) -> None:
        super().__init__()
        self.level = level

    @property
    def level(self) -> float | Array:
        return self._level

    @level.setter
    def level(self, value: Any) -> None:
        array = check_range(self.level_name, value, below=self.level_bound)
        self._level = array if array.ndim else float(array)

    @property
    def strength(self) -> float:
        """The level, where it has to be one number."""
        return single(self.level_name, self.level)

    @classmethod
    def law(cls, level: float) -> Law:
        raise NotImplementedError

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """The randomness for a tensor of ``shape``. It does not depend on that tensor's dtype."""
        raise NotImplementedError

    def perturb(self, values: Tensor, draw: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, values: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if not self.training:
            return values
        if not values.is_floating_point():
            values = values.to(torch.get_default_dtype())
        return self.perturb(values, self.draw(values.shape, values.device, generator))

    def extra_repr(self) -> str:
        return f"{self.level_name}={self.level}"


class GaussianNoise(Augmentation):
    """Add independent Gaussian noise of standard deviation ``std`` to the inputs."""

    method = "noise"
    stage = "input"
    level_name = "std"
    level_bound = math.inf
    std = Augmentation.level

    def __init__(self, std: Any) -> None:
        super().__init__(std)

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(std=level)

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, device=device, generator=generator)

    def perturb(self, values: Tensor, draw: Tensor) -> Tensor:
        return torch.add(values, draw.to(values.dtype), alpha=self.strength)


class _Mask(Augmentation):
    level_name = "rate"
    level_bound = 1.0
    rate = Augmentation.level

    def __init__(self, rate: Any) -> None:
        super().__init__(rate)

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        return torch.rand(shape, dtype=torch.float32, device=device, generator=generator) >= self.strength

    def perturb(self, values: Tensor, draw: Tensor) -> Tensor:
        return torch.where(draw, values / (1 - self.strength) if self.rescales else values, 0)


class Dropout(_Mask):
    """The paper's dropout: zero each pre-activation with probability ``rate``, and never rescale."""

    method = "dropout"
    stage = "preactivation"

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(drop=level, drops_to_rest=True)


class InvertedDropout(_Mask):
    """``nn.Dropout`` on the features: zero each with probability ``rate``, and scale up the rest."""

    method = "inverted_dropout"
    stage = "features"
    rescales = True

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(drop=level, gain=1 / (1 - level))


class InputDropout(_Mask):
    """``nn.Dropout`` on the inputs."""

    method = "input_dropout"
    stage = "input"
    rescales = True
    law_is_exact = False

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(std=math.sqrt(level / (1 - level)))


AUGMENTATIONS: dict[str, type[Augmentation]] = {
    kind.method: kind for kind in (GaussianNoise, Dropout, InvertedDropout, InputDropout)
}
METHODS = ("none", *AUGMENTATIONS)


def make_augmentation(method: str, level: Any) -> Augmentation | None:
    check_choice("method", method, METHODS)
    return None if method == "none" else AUGMENTATIONS[method](level)


def check_augmentation(augmentation: Any) -> Augmentation | None:
    """Return the augmentation, or ``None`` if it changes nothing."""
    if augmentation is not None and not isinstance(augmentation, Augmentation):
        kinds = ", ".join(f"{kind.__name__}({kind.level_name})" for kind in AUGMENTATIONS.values())
        raise ValueError(f"augmentation must be {kinds} or None, got {augmentation!r}")
    if augmentation is None or (np.ndim(augmentation.level) == 0 and augmentation.level == 0):
        return None
    return augmentation


def law_of(augmentation: Augmentation | None) -> Law:
    return Law() if augmentation is None else augmentation.law(augmentation.strength)
