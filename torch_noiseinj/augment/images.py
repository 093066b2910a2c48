"""Shifts and flips, drawn anew for each image."""

from typing import Any

import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_probability
from torch_noiseinj.augment.base import Augmentation, drawn_by
from torch_noiseinj.augment.methods import register
from torch_noiseinj.samples.batches import has_channels_last


class _OnImages(Augmentation):
    stage = "input"
    needs_images = True

    def moved(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        """Of images as (n, channels, height, width)."""
        raise NotImplementedError

    def forward(self, values: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if not self.training:
            return values
        if values.ndim < 3:
            raise ValueError(f"{self.title} needs images, with a height and a width; got shape {tuple(values.shape)}")
        if has_channels_last(values.shape[1:]):
            return self.moved(values.movedim(-1, 1), generator).movedim(1, -1)
        return self.moved(values.reshape(len(values), -1, *values.shape[-2:]), generator).reshape(values.shape)


@register
class Shift(_OnImages):
    """Move each image by up to ``pixels``, up or down and left or right. Its edge fills the gap."""

    method = "shift"
    level_name = "pixels"
    candidates = (0, 1, 2)
    pixels = Augmentation.level

    def __init__(self, pixels: Any = 1) -> None:
        super().__init__(pixels)
        if (torch.as_tensor(self.level) % 1).any():
            raise ValueError(f"pixels must be a whole number, got {pixels}")

    def moved(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        reach, device = int(self.strength), images.device
        for axis in (2, 3):
            size, shape = images.shape[axis], [len(images), 1, 1, 1]
            shape[axis] = size
            offsets = torch.randint(-reach, reach + 1, (len(images), 1), device=device, **drawn_by(generator))
            sources = (torch.arange(size, device=device) - offsets).clamp(0, size - 1)
            images = images.gather(axis, sources.view(shape).expand_as(images))
        return images


@register
class Flip(_OnImages):
    """Mirror each image, left to right, with ``probability``."""

    method = "flip"
    level_name = "probability"
    candidates = (0, 0.5)
    probability = Augmentation.level

    def __init__(self, probability: Any = 0.5) -> None:
        super().__init__(probability)
        check_probability("probability", torch.as_tensor(self.level).max())

    def moved(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        chosen = torch.rand(len(images), 1, 1, 1, device=images.device, **drawn_by(generator)) < self.strength
        return torch.where(chosen, images.flip(-1), images)
