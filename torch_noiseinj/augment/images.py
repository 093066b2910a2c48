"""Shifts and flips, drawn anew for each image."""

from typing import Any

import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_probability
from torch_noiseinj.augment.base import Augmentation, drawn_by
from torch_noiseinj.augment.methods import register
from torch_noiseinj.samples.batches import has_channels_last


class _OnImages(Augmentation):
    """The base of augmentations that move pixels. A subclass defines ``moved``, which gets the channels first."""

    stage = "input"
    needs_images = True

    def moved(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return a randomly transformed version of each of the ``images``, which are (n, channels, height, width)."""
        raise NotImplementedError

    def forward(self, values: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """In training mode, transform a batch of images, whose channels may be first, last or missing."""
        if not self.training:
            return values
        if values.ndim < 3:
            raise ValueError(
                f"{self.title} needs images, but got a batch of the shape {tuple(values.shape)}. Give each sample a "
                "height and a width, as in (n, channels, height, width)"
            )
        if has_channels_last(values.shape[1:]):
            return self.moved(values.movedim(-1, 1), generator).movedim(1, -1)
        images = values.reshape(len(values), -1, *values.shape[-2:])
        return self.moved(images, generator).reshape(values.shape)


@register
class Shift(_OnImages):
    """Move each image at random by up to ``pixels``, up or down and left or right. Its edge repeats to fill the gap."""

    method = "shift"
    level_name = "pixels"
    candidates = (0, 1, 2)
    pixels = Augmentation.level

    def __init__(self, pixels: Any = 1) -> None:
        super().__init__(pixels)
        if (torch.as_tensor(self.level) % 1).any():
            raise ValueError(f"pixels must be a whole number, got {pixels}")

    def moved(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        """Shift each of the (n, channels, height, width) ``images`` by random whole pixels, repeating its edge."""
        reach, device = int(self.strength), images.device
        for axis in (2, 3):  # the height, and then the width
            size = images.shape[axis]
            offsets = torch.randint(-reach, reach + 1, (len(images), 1), device=device, **drawn_by(generator))
            sources = (torch.arange(size, device=device) - offsets).clamp(0, size - 1)
            index_shape = [len(images), 1, 1, 1]
            index_shape[axis] = size
            images = images.gather(axis, sources.view(index_shape).expand_as(images))
        return images


@register
class Flip(_OnImages):
    """Mirror each image, left to right, with ``probability``."""

    method = "flip"
    level_name = "probability"
    strongest_level = 0.5
    candidates = (0, 0.5)
    probability = Augmentation.level

    def __init__(self, probability: Any = 0.5) -> None:
        super().__init__(probability)
        check_probability("probability", torch.as_tensor(self.level).max())

    def moved(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        """Mirror each of the (n, channels, height, width) ``images`` left to right, with this flip's probability."""
        is_flipped = torch.rand(len(images), 1, 1, 1, device=images.device, **drawn_by(generator)) < self.strength
        return torch.where(is_flipped, images.flip(-1), images)
