"""The augmentations that runs and estimators know by name."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj.augment.base import Augmentation, Law, drawn_by
from torch_noiseinj.config.choices import choices_of

Kind = TypeVar("Kind", bound=type[Augmentation])

AUGMENTATIONS: dict[str, type[Augmentation]] = choices_of("methods")
METHODS = ["none"]


def register(kind: Kind) -> Kind:
    if kind.candidates and any(each.level_name == kind.level_name for each in AUGMENTATIONS.values()):
        raise ValueError(
            f"{kind.__name__} has candidates, but tuning.{kind.level_name} is taken; use another level_name"
        )
    AUGMENTATIONS[kind.method] = kind
    METHODS.append(kind.method)
    return kind


def make_augmentation(method: str, level: Any) -> Augmentation | None:
    check_choice("method", method, METHODS)
    return None if method == "none" else AUGMENTATIONS[method](level)


@register
class GaussianNoise(Augmentation):
    """Add independent Gaussian noise to the inputs. ``std`` is one number, or an array with one for each column."""

    method = "noise"
    stage = "input"
    level_name = "std"
    takes_columns = True
    std = Augmentation.level

    def __init__(self, std: Any) -> None:
        super().__init__(std)

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(std=level)

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, device=device, **drawn_by(generator))

    def perturb(self, values: Tensor, draw: Tensor) -> Tensor:
        if self.per_column:
            return values + draw.to(values.dtype) * self.column_levels(values)
        return torch.add(values, draw.to(values.dtype), alpha=self.strength)


class _Mask(Augmentation):
    level_name = "rate"
    level_bound = 1.0
    rate = Augmentation.level

    def __init__(self, rate: Any) -> None:
        super().__init__(rate)

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        return torch.rand(shape, dtype=torch.float32, device=device, **drawn_by(generator)) >= self.strength

    def perturb(self, values: Tensor, draw: Tensor) -> Tensor:
        kept = values / (1 - self.strength) if self.rescales else values
        if draw.ndim > values.ndim and values.device.type == "cpu":
            # A fit's many copies. NumPy asks for huge pages, which makes so much fresh memory cheaper.
            return torch.from_numpy(draw.numpy() * kept.numpy())
        return draw.view(torch.uint8).to(values.dtype).mul_(kept)  # several times as fast as torch.where


@register
class Dropout(_Mask):
    """The paper's dropout: zero each pre-activation with probability ``rate``, and never rescale."""

    method = "dropout"
    stage = "preactivation"

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(drop=level, drops_to_rest=True)


@register
class InvertedDropout(_Mask):
    """``nn.Dropout`` on the features: zero each with probability ``rate``, and scale up the rest."""

    method = "inverted_dropout"
    stage = "features"
    rescales = True

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(drop=level, gain=1 / (1 - level))


@register
class InputDropout(_Mask):
    """``nn.Dropout`` on the inputs."""

    method = "input_dropout"
    stage = "input"
    rescales = True
    law_is_exact = False

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(std=math.sqrt(level / (1 - level)))


@register
class FeatureNoise(GaussianNoise):
    """The same noise as ``GaussianNoise``, added to the features."""

    method = "feature_noise"
    stage = "features"

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(added=level)


@register
class HalfNoise(GaussianNoise):
    """``GaussianNoise`` on about half of the copies, so that the readout also sees clean ones."""

    method = "half_noise"

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        chosen = torch.rand(shape[0], *[1] * (len(shape) - 1), device=device, **drawn_by(generator)) < 0.5
        return chosen * super().draw(shape, device, generator)
