"""Converting between samples of any shape, or texts, and the flat rows of floats in which the fits hold them.

A user's network or augmentation gets the samples back in the shape and the dtype in which they were given.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_noiseinj._util.tensors import check_finite, is_sparse, real_tensor

LONGEST_TEXT = 4096  # characters; the rest of a text is cut off
_ID_DTYPES = (torch.int32, torch.int64)  # those in which a network may take the IDs of tokens
_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA

_LARGEST_NOISY_PIXEL = 16  # noise may take pixels beyond [0, 1], but larger values mean another scale
# Images seem to have been normalised if, in the first few of them, more than a share of the pixels lies more than a
# margin outside [0, 1].
_INSPECTED_IMAGES, _MOST_OUTLYING_SHARE, _PIXEL_MARGIN = 256, 0.25, 0.25

# New samples seem to be in another unit if their range is so many times wider, or narrower, than in training.
_TIMES_WIDER, _TIMES_NARROWER = 10, 100
_LEAST_VALUES_FOR_NARROW = 100  # a few values may lie close together by chance


class Form(NamedTuple):
    """The shape and the dtype of one sample, which are needed to turn flat rows back into the user's batch.

    For text the dtype is ``None``, and a row holds the Unicode code points of a text, padded with zeros. The dtype
    ``uint8`` marks images that a user's code gets as bytes. Their rows and batches still hold floats in [0, 1].
    """

    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @property
    def is_text(self) -> bool:
        return self.dtype is None

    @property
    def is_bytes(self) -> bool:
        """Whether the samples are images that a user's code gets as uint8."""
        return self.dtype == torch.uint8

    @property
    def is_continuous(self) -> bool:
        """Whether the samples are quantities, as floats and pixels are, and not text or integer IDs."""
        return self.dtype is not None and (self.dtype.is_floating_point or self.is_bytes)

    def batch(self, rows: Tensor) -> Any:
        """Turn flat ``rows`` into a new batch: a tensor of shape (n, *shape), or for text a list of strings."""
        if self.dtype is None:
            code_points = np.ascontiguousarray(rows.cpu().numpy(), np.uint32)
            return code_points.view(f"U{rows.shape[1]}")[:, 0].tolist()
        return rows.to(torch.float32 if self.is_bytes else self.dtype, copy=True).reshape(len(rows), *self.shape)

    def rows(self, batch: Any, like: Tensor) -> Tensor:
        """Flatten a ``batch`` of samples or texts into rows, with the dtype and the device of ``like``."""
        rows = text_rows(batch, self.shape[0]) if self.is_text else batch.reshape(len(batch), -1)
        return rows.to(like)


def text_length(texts: Any) -> int:
    """Return how many characters a row needs for these texts, with room for an augmentation to double the longest."""
    return min(2 * max(map(len, texts)) + 1, LONGEST_TEXT)


def text_rows(texts: Any, length: int | None = None) -> Tensor:
    """Encode texts as float32 rows of Unicode code points, each cut off or padded with zeros to ``length``."""
    texts = list(texts)
    length = length or text_length(texts)
    code_points = np.array(texts, f"U{length}").view(np.uint32)
    return torch.from_numpy(code_points.astype(np.float32).reshape(-1, length))


def are_texts(x: Any) -> bool:
    """Return whether ``x`` is a non-empty list, tuple, series or array that holds only strings."""
    if not isinstance(x, list | tuple | pd.Series | np.ndarray) or not len(x):
        return False
    return all(isinstance(sample, str) for sample in x)


def as_rows(name: str, x: Any, *, keeps_integers: bool = False) -> tuple[Tensor, Form]:
    """Flatten samples of any shape, or texts, into checked rows of floats. Return those and the samples' ``Form``.

    The rows are float32 where that loses nothing, and otherwise float64. In the form, integers become float32, unless
    ``keeps_integers`` says that int32 and int64 are IDs, which must keep their dtype.
    """
    if are_texts(x):
        rows = text_rows(x)
        return rows, Form((rows.shape[1],), None)
    values = real_tensor(name, x)
    if values.ndim < 2 or not values.numel():
        raise ValueError(f"{name} must have the shape (samples, ...) and not be empty, got {tuple(values.shape)}")
    row_dtype = torch.float64 if values.dtype in (torch.float64, *_ID_DTYPES) else torch.float32
    rows = check_finite(name, values.to(row_dtype).reshape(len(values), -1))
    keeps_dtype = values.is_floating_point() or (keeps_integers and values.dtype in _ID_DTYPES)
    return rows, Form(tuple(values.shape[1:]), values.dtype if keeps_dtype else torch.float32)


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Return whether the ``shape`` of one image is (height, width, channels), and cannot have its channels first."""
    return len(shape) == 3 and shape[-1] in _CHANNELS and shape[0] not in _CHANNELS


def is_image(shape: tuple[int, ...]) -> bool:
    """Return whether one sample's ``shape`` could be an image's: two axes, and perhaps 1, 3 or 4 channels."""
    return len(shape) == 2 or has_channels_last(shape) or (len(shape) == 3 and shape[0] in _CHANNELS)


def are_byte_images(x: Any) -> bool:
    """Return whether ``x``, a batch or a list of samples, holds uint8 samples in the shape of images."""
    if not isinstance(x, Tensor | np.ndarray | list | tuple) or not len(x) or is_sparse(x):
        return False
    return str(getattr(x[0], "dtype", None)).endswith("uint8") and is_image(tuple(x[0].shape))


def channels_first(images: Tensor) -> Tensor:
    """Return a batch of images as (n, channels, height, width), moving or adding the axis of the channels."""
    shape = tuple(images.shape[1:])
    if not is_image(shape):
        raise ValueError(
            "images must have the shape (n, height, width), (n, channels, height, width) or (n, height, width, "
            f"channels), with 1, 3 or 4 channels; got {tuple(images.shape)}"
        )
    if len(shape) == 2:
        return images[:, None]
    return images.movedim(-1, 1) if has_channels_last(shape) else images


def _seem_normalised(images: Tensor) -> bool:
    """Return whether so many pixels lie well outside [0, 1] that the images were probably standardised."""
    is_outlying = (images[:_INSPECTED_IMAGES] - 0.5).abs() > 0.5 + _PIXEL_MARGIN
    return float(is_outlying.float().mean()) > _MOST_OUTLYING_SHARE


def as_images(name: str, x: Any) -> Tensor:
    """Return images as a new float32 tensor (n, channels, height, width), with pixels on the scale of [0, 1].

    Whole numbers up to 255 are divided by 255. Other large values are refused, and images that seem to have been
    normalised cause a warning.
    """
    values = channels_first(real_tensor(name, x))
    images = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if values.dtype == torch.uint8:
        return images.div_(255)
    check_finite(name, images)
    is_whole = not values.is_floating_point() or not images.frac().any()
    largest = float(images.max()) if images.numel() else math.nan
    if is_whole and 1 < largest <= 255:
        images /= 255
    elif largest > _LARGEST_NOISY_PIXEL:
        raise ValueError(
            f"{name} reaches {largest:g}, but pixels must be in [0, 1], or whole numbers up to 255. Rescale the images"
        )
    elif _seem_normalised(images):
        warnings.warn(
            f"the pixels of {name} run from {float(images.min()):.3g} to {largest:.3g}, but are taken to be in [0, 1]. "
            "If you have normalised the images, give them without their normalisation",
            stacklevel=2,
        )
    return images


def scale_caution(name: str, rows: Tensor, span: tuple[float, float]) -> str | None:
    """Return a warning's text if the range of ``rows`` is far wider or narrower than in training, and else ``None``.

    ``span`` is the lowest and the highest value of the training samples. The text calls the rows ``name``.
    """
    low, high = map(float, rows.aminmax())
    width, training_width = high - low, span[1] - span[0]
    is_too_narrow = rows.numel() >= _LEAST_VALUES_FOR_NARROW and 0 < width < training_width / _TIMES_NARROWER
    is_too_wide = width > _TIMES_WIDER * training_width
    if not (is_too_narrow or is_too_wide):
        return None
    return (
        f"{name} run from {low:.3g} to {high:.3g}, but the training samples from {span[0]:.3g} to {span[1]:.3g}. "
        "They may be in different units; if so, scale them alike"
    )
