"""What a model's image processor does to pixels, done in torch.

The processor itself rounds pixels to bytes and clips them, and so would distort the noise. Processors differ in many
details that their settings do not spell out. So the processor is run on test images, and torch takes its place only
with steps that give the same result.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from torch_noiseinj.samples.batches import channels_first

_MODES = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_USUAL_CROP = 224 / 256  # the share of the scaled image that ImageNet's customary centre crop keeps
_ROUNDING = 0.6 / 255  # the root mean square by which rounding to bytes, after each of two passes, may move pixels


class Resize(NamedTuple):
    """Scale to ``size``, which is the shorter side or else both sides, and then crop about the centre."""

    size: int | tuple[int, int]
    crop: tuple[int, int] | None
    mode: str

    def __call__(self, images: Tensor) -> Tensor:
        size: Any = self.size
        if isinstance(size, int):
            size = [int(side * size / min(images.shape[2:])) for side in images.shape[2:]]
        images = functional.interpolate(images, size, mode=self.mode, antialias=self.mode != "nearest-exact")
        for axis, side in enumerate(self.crop or (), 2):
            images = images.narrow(axis, (images.shape[axis] - side) // 2, side)
        return images


class Colours(NamedTuple):
    """An affine map of each pixel's channels. It covers the mean, the std, and another order such as BGR."""

    matrix: list[list[float]]  # (outputs, inputs)
    offset: list[float]

    def __call__(self, images: Tensor) -> Tensor:
        matrix, offset = images.new_tensor(self.matrix), images.new_tensor(self.offset)
        return torch.einsum("oc,nchw->nohw", matrix, images) + offset[:, None, None]


def interpolation_of(settings: dict[str, Any]) -> str:
    return _MODES.get(int(settings.get("resample", 2)), "bicubic")


def with_channels(images: Tensor, channels: int) -> Tensor:
    """A batch of images as (n, channels, height, width) in float32, without any alpha channel."""
    images = channels_first(images)[:, :3].float()
    return images.mean(1, keepdim=True) if channels == 1 else images.expand(-1, channels, -1, -1)


def _bounds(images: Tensor) -> tuple[Tensor, Tensor]:
    """For each image the range [0, 1], widened where noise has taken pixels beyond it."""
    axes = 1, 2, 3
    return images.amin(axes, keepdim=True).clamp(max=0), images.amax(axes, keepdim=True).clamp(min=1)


class ProcessorSteps:
    """From pixels in [0, 1] to a model's ``pixel_values``. With ``image_size``, that replaces the processor's size."""

    def __init__(self, processor: Any, channels: int, image_size: int | None) -> None:
        self.processor, self.channels, self.image_size = processor, channels, image_size
        self._resizes: dict[tuple[int, ...], Resize | None] = {}  # by the size of the images
        black_and_primaries = torch.eye(channels + 1, device="cpu")[:, 1:, None, None].expand(-1, -1, 64, 64)
        processed = self._processed(black_and_primaries)
        black, *primaries = processed[:, :, processed.shape[2] // 2, processed.shape[3] // 2]
        self.colours = Colours((torch.stack(primaries) - black).T.tolist(), black.tolist())

    def _processed(self, images: Tensor) -> Tensor:
        """What the processor itself makes of images in [0, 1]."""
        arrays = (255 * images).round().byte().movedim(1, -1).squeeze(-1).cpu().numpy()
        return self.processor([Image.fromarray(each) for each in arrays], return_tensors="pt")["pixel_values"].float()

    def _candidates(self, result: tuple[int, int]) -> Iterator[Resize]:
        """The usual ways to arrive at an image of the size ``result``."""
        settings = self.processor.to_dict()
        size = dict(settings.get("size") or {})
        sizes = [size.get("shortest_edge"), size.get("height") and (size["height"], size["width"]), min(result), result]
        shares, modes = (1, settings.get("crop_pct") or _USUAL_CROP), (interpolation_of(settings), *_MODES.values())
        for mode, share, each in itertools.product(dict.fromkeys(modes), shares, dict.fromkeys(filter(None, sizes))):
            scaled = int(each / share) if isinstance(each, int) else (int(each[0] / share), int(each[1] / share))
            yield Resize(scaled, result, mode)

    def _matching_resize(self, size: tuple[int, ...]) -> Resize | None:
        if self.image_size is not None:
            return Resize(self.image_size, (self.image_size,) * 2, interpolation_of(self.processor.to_dict()))
        # Middle greys, so that the processor has no overshoot to clip.
        probe = torch.from_numpy(np.random.default_rng(0).integers(80, 176, (1, self.channels, *size)) / 255).float()
        expected, tolerance = self._processed(probe), _ROUNDING * np.abs(self.colours.matrix).max()
        for resize in self._candidates((expected.shape[2], expected.shape[3])):
            with contextlib.suppress(RuntimeError, IndexError):  # it would crop more than there is
                if (self.colours(resize(probe)) - expected).square().mean().sqrt() <= tolerance:
                    return resize
        return None

    def __call__(self, images: Tensor) -> Tensor:
        images = with_channels(images, self.channels)
        if (size := tuple(images.shape[2:])) not in self._resizes:
            self._resizes[size] = self._matching_resize(size)
        low, high = _bounds(images)
        if (resize := self._resizes[size]) is not None:
            return self.colours(resize(images).clamp(low, high))
        # The processor is affine, so noisy pixels can be squeezed into its range, and stretched again afterwards.
        squeezed = self._processed((images - low) / (high - low)).to(images.device)
        black = self.colours(torch.zeros_like(images[:1, :, :1, :1]))
        return (high - low) * (squeezed - black) + self.colours(low.expand(-1, self.channels, 1, 1))
