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

_MODES = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}  # torch's names for Pillow's resampling filters
_USUAL_CROP = 224 / 256  # the share of the scaled image that ImageNet's customary centre crop keeps
_ROUNDING = 0.6 / 255  # the root mean square by which rounding to bytes, after each of two passes, may move pixels
_FLAT_PROBE_SIDE = 64  # pixels, of the one-coloured images that show how the processor maps colours
_MIDDLE_GREYS = 80, 176  # the range of a random test image: far enough from 0 and 255 that no overshoot is clipped


class Resize(NamedTuple):
    """Scales a batch of images to ``size``, and then crops it about the centre to ``crop``, if that is set.

    ``size`` is the length of the shorter side, or else (height, width). ``mode`` is torch's interpolation mode.
    """

    size: int | tuple[int, int]
    crop: tuple[int, int] | None
    mode: str

    def __call__(self, images: Tensor) -> Tensor:
        """Scale and crop ``images`` of shape (n, channels, height, width)."""
        size: Any = self.size
        if isinstance(size, int):
            size = [int(side * size / min(images.shape[2:])) for side in images.shape[2:]]
        images = functional.interpolate(images, size, mode=self.mode, antialias=self.mode != "nearest-exact")
        for axis, side in enumerate(self.crop or (), 2):
            images = images.narrow(axis, (images.shape[axis] - side) // 2, side)
        return images


class Colours(NamedTuple):
    """An affine map of each pixel's channels. It can express a normalisation, and another order such as BGR."""

    matrix: list[list[float]]  # (outputs, inputs)
    offset: list[float]

    def __call__(self, images: Tensor) -> Tensor:
        """Multiply the channels of each pixel by ``matrix``, and add ``offset``."""
        matrix, offset = images.new_tensor(self.matrix), images.new_tensor(self.offset)
        return torch.einsum("oc,nchw->nohw", matrix, images) + offset[:, None, None]


def interpolation_of(settings: dict[str, Any]) -> str:
    """Return torch's interpolation mode for the ``settings`` of an image processor. An unknown filter gives bicubic."""
    return _MODES.get(int(settings.get("resample", 2)), "bicubic")


def with_channels(images: Tensor, channels: int) -> Tensor:
    """Return a batch of images as (n, ``channels``, height, width) in float32, without any alpha channel.

    Colours are averaged to give one channel, and a single channel is repeated to give several.
    """
    images = channels_first(images)[:, :3].float()
    return images.mean(1, keepdim=True) if channels == 1 else images.expand(-1, channels, -1, -1)


def _pixel_bounds(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return a lower and an upper bound for each image: 0 and 1, widened where noise has taken pixels beyond them."""
    axes = 1, 2, 3
    return images.amin(axes, keepdim=True).clamp(max=0), images.amax(axes, keepdim=True).clamp(min=1)


class ProcessorSteps:
    """Resizes and normalises images as a Hugging Face image ``processor`` does, but without clipping the noise.

    It turns pixels in [0, 1] into the model's ``pixel_values``. ``image_size``, if set, replaces the processor's size.
    """

    def __init__(self, processor: Any, channels: int, image_size: int | None) -> None:
        self.processor, self.channels, self.image_size = processor, channels, image_size
        self._resizes: dict[tuple[int, ...], Resize | None] = {}  # by the images' height and width
        self.colours = self._measured_colours()

    def _measured_colours(self) -> Colours:
        """Find the processor's affine map of colours, by running it on a black image and on one of each primary."""
        black_and_primaries = torch.eye(self.channels + 1, device="cpu")[:, 1:, None, None]
        processed = self._processed(black_and_primaries.expand(-1, -1, _FLAT_PROBE_SIDE, _FLAT_PROBE_SIDE))
        black, *primaries = processed[:, :, processed.shape[2] // 2, processed.shape[3] // 2]  # the central pixels
        return Colours((torch.stack(primaries) - black).T.tolist(), black.tolist())

    def _processed(self, images: Tensor) -> Tensor:
        """Run the processor itself on ``images`` in [0, 1], which must be rounded to bytes for it."""
        arrays = (255 * images).round().byte().movedim(1, -1).squeeze(-1).cpu().numpy()
        return self.processor(list(map(Image.fromarray, arrays)), return_tensors="pt")["pixel_values"].float()

    def _candidate_resizes(self, output_size: tuple[int, int]) -> Iterator[Resize]:
        """Yield the usual ways of scaling and cropping by which the processor may arrive at ``output_size``."""
        settings = self.processor.to_dict()
        declared = dict(settings.get("size") or {})
        declared_sides = declared.get("height") and (declared["height"], declared["width"])
        sizes = filter(None, [declared.get("shortest_edge"), declared_sides, min(output_size), output_size])
        kept_shares = 1, settings.get("crop_pct") or _USUAL_CROP  # of each side, after the crop
        modes = interpolation_of(settings), *_MODES.values()
        for mode, share, size in itertools.product(dict.fromkeys(modes), kept_shares, dict.fromkeys(sizes)):
            scaled = int(size / share) if isinstance(size, int) else (int(size[0] / share), int(size[1] / share))
            yield Resize(scaled, output_size, mode)

    def _matching_resize(self, size: tuple[int, ...]) -> Resize | None:
        """Find a ``Resize`` that reproduces the processor on a random test image of ``size``, or return ``None``.

        If the user has set ``image_size``, the result simply scales and crops to that.
        """
        if self.image_size is not None:
            return Resize(self.image_size, (self.image_size,) * 2, interpolation_of(self.processor.to_dict()))
        greys = np.random.default_rng(0).integers(*_MIDDLE_GREYS, size=(1, self.channels, *size))
        probe = torch.from_numpy(greys / 255).float()
        expected = self._processed(probe)
        tolerance = _ROUNDING * np.abs(self.colours.matrix).max()
        for resize in self._candidate_resizes((expected.shape[2], expected.shape[3])):
            with contextlib.suppress(RuntimeError, IndexError):  # this candidate crops more than there is
                if (self.colours(resize(probe)) - expected).square().mean().sqrt() <= tolerance:
                    return resize
        return None

    def __call__(self, images: Tensor) -> Tensor:
        """Resize and normalise ``images``, and return them as the model's ``pixel_values``.

        This is done in torch if some ``Resize`` reproduces the processor at this size, and otherwise by the processor.
        """
        images = with_channels(images, self.channels)
        if (size := tuple(images.shape[2:])) not in self._resizes:
            self._resizes[size] = self._matching_resize(size)
        if (resize := self._resizes[size]) is None:
            return self._processed_without_clipping(images)
        return self.colours(resize(images).clamp(*_pixel_bounds(images)))

    def _processed_without_clipping(self, images: Tensor) -> Tensor:
        """Run the processor itself on ``images`` whose noisy pixels may lie outside [0, 1], without clipping those.

        The processor is affine, so each image can be squeezed into [0, 1], and the result stretched again.
        """
        low, high = _pixel_bounds(images)
        squeezed = self._processed((images - low) / (high - low)).to(images.device)
        black = self.colours(torch.zeros_like(images[:1, :, :1, :1]))
        return (high - low) * (squeezed - black) + self.colours(low.expand(-1, self.channels, 1, 1))
