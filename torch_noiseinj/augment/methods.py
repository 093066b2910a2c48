"""The augmentations that runs and estimators know by name."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj.augment.base import Augmentation, Law, drawn_by
from torch_noiseinj.config.choices import choices_of

Kind = TypeVar("Kind", bound=type[Augmentation])

AUGMENTATIONS: dict[str, type[Augmentation]] = choices_of("methods")  # the registered classes, by their method's name
METHODS = ["none"]  # those names, after the one for plain ridge


def register(kind: Kind) -> Kind:
    """Make an augmentation class available to runs and estimators, under the name in its ``method``. A decorator."""
    if kind.candidates and any(other.level_name == kind.level_name for other in AUGMENTATIONS.values()):
        raise ValueError(
            f"{kind.__name__} sets candidates, the default of the key tuning.{kind.level_name}, but another "
            "augmentation already uses that key. Choose another level_name, or remove candidates to share the key"
        )
    AUGMENTATIONS[kind.method] = kind
    METHODS.append(kind.method)
    return kind


def make_augmentation(method: str, level: Any, **options: Any) -> Augmentation | None:
    """Return the augmentation with this ``method`` name at the strength ``level``. The name "none" gives None.

    ``options`` are further arguments of its class, such as the ``rate`` of "noise_dropout".
    """
    check_choice("method", method, METHODS)
    if method == "none" and options:
        raise ValueError(f"the method none perturbs nothing, so it takes no {' or '.join(options)}")
    if "distribution" in options:
        return NonGaussianNoise(level, **options)
    return None if method == "none" else AUGMENTATIONS[method](level, **options)


@register
class GaussianNoise(Augmentation):
    """Add independent Gaussian noise to the inputs. ``std`` is one number, or an array with one for each column."""

    method = "noise"
    stage = "input"
    level_name = "std"
    allows_column_strengths = True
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


# Each turns uniform numbers between -1 and 1 into numbers of the mean 0 and the variance 1.
DISTRIBUTIONS: dict[str, Callable[[Tensor], Tensor]] = choices_of("distribution")
DISTRIBUTIONS |= {
    "laplace": lambda uniform: uniform.sign() * torch.log1p(-uniform.abs().clamp(max=1 - 2**-24)) / -math.sqrt(2),
    "uniform": lambda uniform: math.sqrt(3) * uniform,
    "rademacher": lambda uniform: torch.where(uniform < 0, -1.0, 1.0),
}


class NonGaussianNoise(GaussianNoise):
    """Add independent noise of one of the ``DISTRIBUTIONS`` to the inputs."""

    def __init__(self, std: Any, distribution: str) -> None:
        super().__init__(std)
        self.distribution = distribution

    @property
    def title(self) -> str:
        return f"noise.distribution={self.distribution}"

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        uniform = 2 * torch.rand(shape, dtype=torch.float32, device=device, **drawn_by(generator)) - 1
        return DISTRIBUTIONS[self.distribution](uniform)


class _Mask(Augmentation):
    """The base of the dropouts, which set each entry to zero with probability ``rate``."""

    level_name = "rate"
    level_bound = 1.0
    rate = Augmentation.level

    def __init__(self, rate: Any) -> None:
        super().__init__(rate)

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Return a random mask that is true for the entries that dropout keeps."""
        return torch.rand(shape, dtype=torch.float32, device=device, **drawn_by(generator)) >= self.strength

    def perturb(self, values: Tensor, draw: Tensor) -> Tensor:
        """Zero the ``values`` where the mask ``draw`` is false, and if it ``rescales``, divide the rest by 1 - rate."""
        kept = values / (1 - self.strength) if self.rescales else values
        has_axis_of_copies = draw.ndim > values.ndim  # as when a fit makes many copies at once
        if has_axis_of_copies and values.device.type == "cpu":
            # NumPy allocates so large a result faster, as it asks for huge pages.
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
    """``nn.Dropout`` on the inputs: zero each with probability ``rate``, and scale up the rest."""

    method = "input_dropout"
    stage = "input"
    rescales = True
    distribution_is_exact = False

    @classmethod
    def law(cls, level: float) -> Law:
        """Return the distribution under Gaussian input noise of the same variance, which holds for many inputs."""
        return Law(std=math.sqrt(level / (1 - level)))


@register
class FeatureNoise(GaussianNoise):
    """Add independent Gaussian noise of standard deviation ``std`` to the features, after the activation."""

    method = "feature_noise"
    stage = "features"

    @classmethod
    def law(cls, level: float) -> Law:
        return Law(added=level)


@register
class HalfNoise(GaussianNoise):
    """Add Gaussian noise to the inputs of about half of the copies, so that the readout also sees clean ones."""

    method = "half_noise"

    def draw(self, shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
        """Return standard normal noise in which each row is zeroed with probability 1/2."""
        is_noisy = torch.rand(shape[0], *[1] * (len(shape) - 1), device=device, **drawn_by(generator)) < 0.5
        return is_noisy * super().draw(shape, device, generator)
